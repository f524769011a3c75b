"""Words to parts of speech to chunks: two networks trained independently, in turn, or together.

One network tags parts of speech from words, and a second finds chunks from five of its outputs.
Each has its own 100,000 tokens of CoNLL-2000. The second learns from the file's tags (independent)
or from the first's outputs (sequential), and takes 2,000 steps in every case. At the quick size, of
30,000 tokens and 400 steps, the stages beat global training from scratch.
"""

import collections
import functools
from typing import Any

import jax
import numpy as np

from experiments.breadth.evidence import dots, exceeds
from experiments.report import Report, main, panels
from experiments.transfer.chunking import conll, read_windows, window_network, windows
from experiments.transfer.networks import ADAM, Layers, forward, layers, log_loss, train


@jax.jit
def tag_probabilities(tagger: Any, words: Any) -> jax.Array:
    return jax.nn.softmax(read_windows(tagger, words))


@jax.jit
def chunk_scores(chunker: Layers, tags: Any) -> jax.Array:
    """From the probabilities of the parts of speech at five places."""
    return forward(chunker, tags.reshape(len(tags), -1))


def tagger_loss(tagger: Any, words: Any, tags: Any) -> jax.Array:
    return log_loss(read_windows(tagger, words), tags)


def chunker_loss(chunker: Layers, tags: Any, chunks: Any) -> jax.Array:
    return log_loss(chunk_scores(chunker, tags), chunks)


def global_loss(both: Any, words: Any, chunks: Any) -> jax.Array:
    return chunker_loss(both[1], tag_probabilities(both[0], words), chunks)


def run(quick: bool) -> Report:
    seeds, size, steps = (3, 30_000, 200) if quick else (6, 100_000, 1000)
    task, f1 = conll(), collections.defaultdict(list)
    one_hot = np.eye(task.parts_of_speech, dtype=np.float32)
    words, test_words = (windows(t.words, 3)[around(t.words)] for t in (task.train, task.test))
    tags, chunks = task.train.parts_of_speech, task.train.chunks

    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        fit = functools.partial(train, seed=seed, batch=128)
        # Each stage has its own text, so the second sees the first's errors on new text.
        offset = rng.integers(len(tags))
        first, second = (offset + np.arange(2 * size).reshape(2, size)) % len(tags)
        blank_tagger = window_network(rng, len(task.vocabulary) + 1, 3, 16, len(one_hot))
        blank = layers(rng, 5 * len(one_hot), 64, len(task.chunk_names))
        tagger = fit(tagger_loss, ADAM, blank_tagger, words[first, 2], tags[first], steps=steps)
        outputs = np.asarray(tag_probabilities(tagger, words[second]))
        true_tags = one_hot[windows(tags, 5)[second]]
        # Every chunker takes as many steps in all.
        independent = fit(chunker_loss, ADAM, blank, true_tags, chunks[second], steps=2 * steps)
        sequential = fit(chunker_loss, ADAM, blank, outputs, chunks[second], steps=2 * steps)
        halfway = tagger, fit(chunker_loss, ADAM, blank, outputs, chunks[second], steps=steps)
        tuned = fit(global_loss, ADAM, halfway, words[second], chunks[second], steps=steps)
        scratch = fit(
            global_loss, ADAM, (blank_tagger, blank), words[second], chunks[second], steps=2 * steps
        )

        guesses = np.asarray(tag_probabilities(tagger, test_words))
        for name, chunker, inputs in [
            ("independent, passing tags", independent, one_hot[np.argmax(guesses, -1)]),
            ("independent", independent, guesses),
            ("sequential", sequential, guesses),
            ("sequential, then global", tuned[1], tag_probabilities(tuned[0], test_words)),
            ("global from scratch", scratch[1], tag_probabilities(scratch[0], test_words)),
        ]:
            f1[name].append(task.f1(np.asarray(chunk_scores(chunker, inputs)).argmax(1)))

    figure, (ax,) = panels(1)
    figure.set_size_inches(6, 2.6)
    dots(ax, f1, xlabel="chunk F1 on the test file (%)")
    best_independent = np.maximum(f1["independent"], f1["independent, passing tags"])
    claims = {
        "sequential": exceeds(
            "Sequential training beats independent training.",
            f1["sequential"],
            best_independent,
            "F1",
        ),
        "global": exceeds(
            "Global training after it is better still.",
            f1["sequential, then global"],
            f1["sequential"],
            "F1",
        ),
        "stages": exceeds(
            "The stages' own labels beat training on chunks alone.",
            f1["sequential, then global"],
            f1["global from scratch"],
            "F1",
        ),
    }
    return Report(figure, claims, {"f1": f1})


def around(tokens: np.ndarray) -> np.ndarray:
    """The five places around each token."""
    return windows(np.arange(len(tokens)), 5)


if __name__ == "__main__":
    main(run, __file__)
