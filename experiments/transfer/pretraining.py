"""Unsupervised pre-training on MNIST, a layer at a time, and then tuning on few labels."""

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


def denoising_loss(network: Layers, key: jax.Array, x: Any) -> jax.Array:
    """Rebuild the input from a copy with 30% of it erased, relative to the input's size."""
    rebuilt = forward(network, x * jax.random.bernoulli(key, 0.7, x.shape) / 0.7)
    return jnp.mean((rebuilt - x) ** 2) / jnp.mean(x**2)


def digit_loss(network: Layers, _: jax.Array, x: Any, digits: Any) -> jax.Array:
    return log_loss(forward(network, x), digits)


def pretrained(blank: Layers, x: Any, key: jax.Array, steps: int) -> Layers:
    """Each hidden layer in turn learns to denoise the outputs of the one below."""
    network = []
    for layer, layer_key in zip(blank[:-1], jax.random.split(key, len(blank) - 1), strict=True):
        decoder_key, draws_key = jax.random.split(layer_key)
        both = [layer, *layers(decoder_key, *layer["w"].shape[::-1])]
        network.append(train(denoising_loss, TX, both, (x,), draws_key, steps=steps, batch=32)[0])
        x = jax.nn.relu(forward(network[-1:], x))
    return [*network, blank[-1]]


def run(quick: bool) -> Report:
    seeds, steps, sizes = (4, 2000, [300]) if quick else (6, 8000, [100, 300, 1000, 3000, 10_000])
    pixels, digits, writers = mnist()
    errors = collections.defaultdict(lambda: np.zeros((seeds, len(sizes))))
    for seed in range(seeds):
        start_key, unsupervised_key, key = jax.random.split(jax.random.key(seed), 3)
        rows, test = split(writers, seed)
        rows, test = np.random.default_rng(seed).permutation(rows)[:40_000], test[:10_000]
        blank, data = layers(start_key, *WIDTHS, 10), (pixels[rows], digits[rows])
        starts = {
            "random start": blank,
            "pre-trained": pretrained(blank, data[0], unsupervised_key, steps),
        }
        for name, start in starts.items():
            for column, size in enumerate(sizes):
                network = train(
                    digit_loss, TX, start, data, key, steps=steps // 4, batch=32, rows=size
                )
                wrong = np.argmax(forward(network, pixels[test]), 1) != digits[test]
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
