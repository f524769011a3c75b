"""Rank real windows of text above corrupted ones, then chunk CoNLL-2000 with few labels."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.breadth.evidence import curves, exceeds
from experiments.breadth.sets import masc
from experiments.report import Report, main, panels
from experiments.transfer.chunking import conll, encode, read_windows, window_network, windows
from experiments.transfer.networks import AVERAGED_ADAM, log_loss, train

WIDTH, WIDTHS = 5, (16, 64)


def ranking_loss(network: Any, key: jax.Array, words: Any) -> jax.Array:
    """The real window must score 1 more than one with a random word at its centre."""
    impostors = jax.random.randint(key, (len(words),), 0, len(network["table"]))
    corrupted = words.at[:, WIDTH // 2].set(impostors)
    real, fake = read_windows(network, jnp.stack([words, corrupted]))
    return jnp.mean(jax.nn.relu(1 - real + fake))


def chunk_loss(network: Any, _: jax.Array, words: Any, chunks: Any) -> jax.Array:
    return log_loss(read_windows(network, words), chunks)


def run(quick: bool) -> Report:
    seeds, steps, sizes = (3, 1500, [3000]) if quick else (5, 10_000, [1000, 3000, 10_000, 100_000])
    task, f1 = conll(), collections.defaultdict(lambda: np.zeros((seeds, len(sizes))))
    words, test = windows(task.train.words, WIDTH), windows(task.test.words, WIDTH)
    more_text = encode(masc().vocabulary, task.vocabulary)[masc().words]
    unlabelled = (np.concatenate([words, windows(more_text, WIDTH)]),)
    shape = len(task.vocabulary) + 1, WIDTH, *WIDTHS
    for seed in range(seeds):
        start_key, ranking_key, key = jax.random.split(jax.random.key(seed), 3)
        ranker = window_network(start_key, *shape, 1)
        ranker = train(
            ranking_loss, AVERAGED_ADAM, ranker, unlabelled, ranking_key, steps=steps, batch=256
        )
        blank = window_network(start_key, *shape, len(task.chunk_names))
        rng = np.random.default_rng(seed)
        rows = np.roll(np.arange(len(words)), rng.integers(len(words)))  # consecutive text
        starts = {
            "random start": blank,
            "words from ranking": blank | {"table": ranker["table"]},
            # The same vectors on the wrong words, in case their size alone matters.
            "the same, shuffled": blank | {"table": rng.permutation(ranker["table"])},
        }
        data = words[rows], task.train.chunks[rows]
        for name, start in starts.items():
            for column, size in enumerate(sizes):
                network = train(
                    chunk_loss,
                    AVERAGED_ADAM,
                    start,
                    data,
                    key,
                    steps=200 + size // 50,
                    batch=128,
                    rows=size,
                )
                f1[name][seed, column] = task.f1(np.argmax(read_windows(network, test), 1))

    figure, (ax,) = panels(1)
    curves(ax, sizes, f1, xscale="log", xlabel="labelled tokens", ylabel="test chunk F1 (%)")
    control = np.maximum(f1["random start"], f1["the same, shuffled"])
    claims = {
        f"{size} labels": exceeds(
            f"With {size:,} labelled tokens, ranking first beats the better of the two controls.",
            f1["words from ranking"][:, column],
            control[:, column],
            "F1",
        )
        for column, size in enumerate(sizes)
    }
    return Report(figure, claims, {"labels": sizes, "f1": f1})


if __name__ == "__main__":
    main(run, __file__)
