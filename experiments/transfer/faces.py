"""Learn "same person?" on some of the Olivetti faces, then recognise new people from one image.

A network learns a distance between faces of 16×16 pixels from pairs, starting from the distance
between the pixels. Ten other people are then recognised. In the noisy variant, a tenth of the faces
are filed under a random person.

The faces are from AT&T Laboratories Cambridge, as cropped by Sam Roweis.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.io

import onepass_jax as op
from experiments.benchmarks.harness import data_folder
from experiments.breadth.evidence import curves, exceeds
from experiments.report import Report, main, panels
from experiments.transfer.networks import forward, layers, train

TX = op.asgd(op.gains.annealed(0.1, convexity=0.05, power=0.75), decay=3)


def olivetti() -> np.ndarray:
    """(40 people, 10 images, 16×16 pixels), centred, with a mean squared norm of 1."""
    faces = scipy.io.loadmat(data_folder() / "olivetti" / "olivettifaces.mat")["faces"]
    faces = faces.T.reshape(400, 16, 4, 16, 4).mean((2, 4), np.float32).reshape(40, 10, 256)
    faces -= faces.mean((0, 1))
    return faces / (16 * faces.std())


@jax.jit
def embed(params: Any, faces: Any) -> jax.Array:
    return faces + forward(params["layers"], 4 * faces)


def same_person_loss(params: Any, faces: Any, people: Any) -> jax.Array:
    """Over all pairs in the batch, with equal weight for the two answers."""
    codes = embed(params, faces)
    norms = jnp.sum(codes**2, axis=1)
    distances = norms[:, None] + norms - 2 * codes @ codes.T
    same, is_pair = people[:, None] == people, ~jnp.eye(len(people), dtype=bool)
    losses = optax.sigmoid_binary_cross_entropy(params["threshold"] - distances, same)
    return sum(jnp.sum(losses * m) / jnp.maximum(m.sum(), 1) for m in (same & is_pair, ~same)) / 2


def one_shot_accuracy(codes: Any) -> float:
    """Image k of each person is the only example, and the other nine are the test, for each k."""
    codes = np.asarray(codes)
    distances = np.sum((codes[:, :, None, None] - codes) ** 2, axis=-1)  # person, image, and again
    correct = distances.argmin(2) == np.arange(len(codes))[:, None, None]
    return 100 * correct[:, ~np.eye(10, dtype=bool)].mean()


def run(quick: bool) -> Report:
    seeds, steps, sizes = (10, 400, [30]) if quick else (20, 1000, [5, 10, 20, 30])
    faces = olivetti()
    accuracy = collections.defaultdict(lambda: np.zeros((seeds, len(sizes))))
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        new, known = np.split(rng.permutation(faces), [10])
        hidden, output = layers(rng, 256, 64, 256)
        # With a last layer of zeros, the codes start as the pixels.
        start = {
            "layers": [hidden, jax.tree.map(np.zeros_like, output)],
            "threshold": np.float32(1),
        }
        accuracy["pixels"][seed] = one_shot_accuracy(new)
        for column, size in enumerate(sizes):
            images, people = known[:size].reshape(10 * size, -1), np.arange(10 * size) // 10
            noisy = np.where(rng.random(len(people)) < 0.1, rng.permutation(people), people)
            for name, labels in ("same person?", people), ("10% of the faces misfiled", noisy):
                options = {"seed": seed, "steps": steps, "batch": 48}
                params = train(same_person_loss, TX, start, images, labels, **options)
                accuracy[name][seed, column] = one_shot_accuracy(embed(params, new))

    figure, (ax,) = panels(1)
    axis = "people in the auxiliary task"
    curves(ax, sizes, accuracy, xlabel=axis, ylabel="accuracy on 10 new people (%)")
    pixels, clean, noisy = (values[:, -1] for values in accuracy.values())
    claims = {
        "transfer": exceeds(
            "Pairs of 30 people help to recognise others.", clean, pixels, "% right"
        ),
        "noisy": exceeds("They help even if their labels are noisy.", noisy, pixels, "% right"),
    }
    return Report(figure, claims, {"people": sizes, "accuracy": accuracy})


if __name__ == "__main__":
    main(run, __file__)
