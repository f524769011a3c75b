"""Unsupervised pre-training on MNIST, a layer at a time, and then tuning on few labels.

Two hidden layers of 128 ReLUs are trained in turn as denoising autoencoders with tied weights, on
40,000 digits. Then the whole network is tuned for 2,000 steps. The result depends on the
autoencoder: with untied weights, in a smaller trial, pre-training did harm.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import onepass_jax as op
from experiments.breadth.evidence import curves, exceeds
from experiments.breadth.sets import mnist, split
from experiments.report import Report, main, panels
from experiments.transfer.networks import Layers, forward, layers, log_loss, train

WIDTHS = 196, 128, 128
TX = op.asgd(op.gains.annealed(0.2, convexity=0.01, power=0.75), decay=3)


def erased(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    return x * (rng.random(x.shape, np.float32) > 0.3) / 0.7


def denoising_loss(params: Any, x: Any, corrupted: Any) -> jax.Array:
    """Rebuild the input through the layer's own weights, transposed."""
    layer, bias = params
    rebuilt = forward([layer, {"w": layer["w"].T, "b": bias}], corrupted)
    return jnp.mean((rebuilt - x) ** 2) / jnp.mean(x**2)


def digit_loss(network: Layers, x: Any, digits: Any) -> jax.Array:
    return log_loss(forward(network, x), digits)


def pretrained(blank: Layers, x: np.ndarray, **options: int) -> Layers:
    """Each hidden layer in turn learns to denoise the outputs of the one below."""
    network = []
    for layer in blank[:-1]:
        start = layer, x.mean(0)
        network.append(train(denoising_loss, TX, start, x, corrupt=erased, **options)[0])
        x = np.maximum(forward(network[-1:], x), 0)
    return [*network, blank[-1]]


def run(quick: bool) -> Report:
    seeds, steps, sizes = (6, 2000, [100]) if quick else (6, 8000, [100, 300, 1000, 3000, 10_000])
    pixels, digits, writers = mnist()
    errors = collections.defaultdict(lambda: np.zeros((seeds, len(sizes))))
    for seed in range(seeds):
        rng, (rows, test) = np.random.default_rng(seed), split(writers, seed)
        rows, test = rng.permutation(rows)[:40_000], test[:10_000]
        blank, options = layers(rng, *WIDTHS, 10), {"seed": seed, "batch": 32}
        tuned = pretrained(blank, pixels[rows], steps=steps, **options)
        for name, start in ("random start", blank), ("pre-trained", tuned):
            for column, size in enumerate(sizes):
                data = pixels[rows[:size]], digits[rows[:size]]
                network = train(digit_loss, TX, start, *data, steps=steps // 4, **options)
                wrong = np.asarray(forward(network, pixels[test])).argmax(1) != digits[test]
                errors[name][seed, column] = 100 * wrong.mean()

    figure, (ax,) = panels(1)
    curves(ax, sizes, errors, xscale="log", xlabel="labelled digits", ylabel="test error (%)")
    claims = {
        f"{size} labels": exceeds(
            f"With {size:,} labels, a random start errs more than a pre-trained one.",
            errors["random start"][:, column],
            errors["pre-trained"][:, column],
            "error in %",
        )
        for column, size in enumerate(sizes)
    }
    return Report(figure, claims, {"labels": sizes, "errors": errors})


if __name__ == "__main__":
    main(run, __file__)
