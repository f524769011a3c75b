"""Rank real windows of text above corrupted ones, then chunk CoNLL-2000 with few labels.

A network ranks windows of five words, from 800,000 tokens of MASC and CoNLL-2000's training file.
Its word vectors then start a chunker that sees only words. Giving the vectors to the wrong words
shows that their scale is not what helps.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.breadth.evidence import curves, exceeds
from experiments.breadth.sets import masc
from experiments.report import Report, main, panels
from experiments.transfer.chunking import conll, encode, read_windows, window_network, windows
from experiments.transfer.networks import ADAM, log_loss, train

WORDS, WIDTH = 4000, 5


def with_random_centre(rng: np.random.Generator, words: np.ndarray) -> np.ndarray:
    impostors = rng.integers(WORDS, size=(*words.shape[:-1], 1))
    return np.where(np.arange(WIDTH) == WIDTH // 2, impostors, words)


def ranking_loss(network: Any, words: Any, corrupted: Any) -> jax.Array:
    real, fake = read_windows(network, jnp.stack([words, corrupted]))
    return jnp.mean(jax.nn.relu(1 - real + fake))


def chunk_loss(network: Any, words: Any, chunks: Any) -> jax.Array:
    return log_loss(read_windows(network, words), chunks)


def run(quick: bool) -> Report:
    seeds, steps, sizes = (5, 4000, [1000]) if quick else (5, 10_000, [1000, 3000, 10_000, 100_000])
    task, f1 = conll(WORDS), collections.defaultdict(lambda: np.zeros((seeds, len(sizes))))
    words, test = windows(task.train.words, WIDTH), windows(task.test.words, WIDTH)
    more_text = encode(masc().vocabulary, task.vocabulary)[masc().words]
    unlabelled = np.concatenate([words, windows(more_text, WIDTH)])
    shape = WORDS, WIDTH, 16, 64
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        blank = window_network(rng, *shape, len(task.chunk_names))
        options = {"seed": seed, "steps": steps, "batch": 256, "corrupt": with_random_centre}
        if seed == 0 or not quick:
            start = window_network(rng, *shape, 1)
            ranker = train(ranking_loss, ADAM, start, unlabelled, **options)
        rows = np.roll(np.arange(len(words)), rng.integers(len(words)))  # consecutive text
        starts = {
            "random start": blank,
            "words from ranking": blank | {"table": ranker["table"]},
            # The same vectors on the wrong words, in case their size alone matters.
            "the same, shuffled": blank | {"table": rng.permutation(ranker["table"])},
        }
        for name, start in starts.items():
            for column, size in enumerate(sizes):
                data = words[rows[:size]], task.train.chunks[rows[:size]]
                options = {"seed": seed, "steps": 200 + size // 100, "batch": 128}
                network = train(chunk_loss, ADAM, start, *data, **options)
                f1[name][seed, column] = task.f1(np.asarray(read_windows(network, test)).argmax(1))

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
