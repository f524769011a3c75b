"""Stretching the inputs loses nothing, and a classifier knows it, but the clusters change.

MNIST's first 20 principal components are stretched along random axes. The clusters are those of
k-means, and the classifier is an unpenalised logistic regression. With no stretch, the clusters
differ only by k-means' starts.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.metrics import adjusted_rand_score

import onepass_jax as op
from experiments.breadth.evidence import curves, exceeds, plus_minus
from experiments.breadth.sets import mnist, principal_components, split
from experiments.report import Claim, Report, main, panels
from experiments.transfer.networks import train

TX = op.asgd(op.gains.annealed(2.0, convexity=0.01, power=0.75), decay=3)
DIMENSION = 20


@jax.jit
def squared_distances(centres: Any, x: Any) -> jax.Array:
    return jnp.sum((x[:, None] - centres) ** 2, axis=-1)


@jax.jit
def k_means_loss(centres: Any, x: Any) -> jax.Array:
    return squared_distances(centres, x).min(1).mean() / 2


def clusters(x: np.ndarray, test: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The test rows' clusters, by the best of five runs of k-means with ten centres."""
    found = [
        train(k_means_loss, TX, rng.choice(x, 10, replace=False), x, seed=seed, steps=500, batch=64)
        for seed in rng.integers(2**31, size=5)
    ]
    best = min(found, key=lambda centres: float(k_means_loss(centres, x)))
    return np.asarray(squared_distances(best, test)).argmin(1)


def run(quick: bool) -> Report:
    seeds, size, stretches = (4, 1500, [1, 100]) if quick else (8, 8000, [1, 3, 10, 30, 100])
    pixels, digits, writers = mnist()
    plain = principal_components(pixels, DIMENSION)
    found = collections.defaultdict(lambda: np.zeros((seeds, len(stretches))))
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        rows, test = (rng.permutation(part)[:size] for part in split(writers, seed))
        rotation = np.linalg.qr(rng.normal(size=(DIMENSION, DIMENSION)))[0]
        original = clusters(plain[rows], plain[test], rng)
        for column, stretch in enumerate(stretches):
            x = plain @ (rotation * np.geomspace(1, 1 / stretch, DIMENSION))
            # Other starts than the original's: a stretch of 1 shows what those alone change.
            new = clusters(x[rows], x[test], rng)
            model = op.fit(x[rows], digits[rows], l2=0, method="batch")
            found["the original clusters"][seed, column] = adjusted_rand_score(original, new)
            found["the digits"][seed, column] = adjusted_rand_score(digits[test], new)
            found["error"][seed, column] = 100 * np.mean(model.predict(x[test]) != digits[test])

    errors, (figure, axes) = found.pop("error"), panels(2)
    axis = {"xscale": "log", "xlabel": "largest stretch over smallest"}
    curves(axes[0], stretches, found, ylabel="adjusted Rand index", ylim=(0, 1), **axis)
    axes[0].set_title("k-means: agreement with ...")
    curves(axes[1], stretches, {"": errors}, ylabel="test error (%)", ylim=(0, 20), **axis)
    axes[1].set_title("Logistic regression")
    agreement, change = found["the original clusters"], np.ptp(errors, axis=1).max()
    claims = {
        "clusters": exceeds(
            "Clustering is not invariant.",
            agreement[:, 0],
            agreement[:, -1],
            "agreement with the original clusters, before and after the stretch",
        ),
        "classes": Claim(
            "The classifier's error is invariant, to 0.1 of a point.",
            bool(change < 0.1),
            f"error in %: {plus_minus(errors[:, 0])}; the largest change is {change:.3f}",
        ),
    }
    return Report(figure, claims, {"stretches": stretches, "agreement": found, "errors": errors})


if __name__ == "__main__":
    main(run, __file__)
