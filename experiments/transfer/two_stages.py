"""Words to parts of speech to chunks: two networks trained independently, in turn, or together."""

import collections
from typing import Any

import jax
import numpy as np

from experiments.breadth.evidence import dots, exceeds
from experiments.report import Report, main, panels
from experiments.transfer.chunking import conll, read_windows, window_network, windows
from experiments.transfer.networks import AVERAGED_ADAM, Layers, forward, layers, log_loss, train


@jax.jit
def tag_probabilities(tagger: Any, words: Any) -> jax.Array:
    return jax.nn.softmax(read_windows(tagger, words))


@jax.jit
def chunk_scores(chunker: Layers, tags: Any) -> jax.Array:
    """From the probabilities of the parts of speech at five places."""
    return forward(chunker, tags.reshape(len(tags), -1))


def tagger_loss(tagger: Any, _: jax.Array, words: Any, tags: Any) -> jax.Array:
    return log_loss(read_windows(tagger, words), tags)


def chunker_loss(chunker: Layers, _: jax.Array, tags: Any, chunks: Any) -> jax.Array:
    return log_loss(chunk_scores(chunker, tags), chunks)


def global_loss(both: Any, key: jax.Array, words: Any, chunks: Any) -> jax.Array:
    return chunker_loss(both[1], key, tag_probabilities(both[0], words), chunks)


def run(quick: bool) -> Report:
    seeds, size, steps = (3, 30_000, 200) if quick else (6, 100_000, 1000)
    task, f1 = conll(), collections.defaultdict(list)
    one_hot = np.eye(task.parts_of_speech, dtype=np.float32)
    words, test_words = (windows(t.words, 3)[around(t.words)] for t in (task.train, task.test))
    tags, chunks = task.train.parts_of_speech, task.train.chunks

    for seed in range(seeds):
        tagger_key, chunker_key, key = jax.random.split(jax.random.key(seed), 3)

        def fit(loss: Any, start: Any, *data: Any, rounds: int, key: jax.Array = key) -> Any:
            return train(loss, AVERAGED_ADAM, start, data, key, steps=rounds * steps, batch=128)

        # Each stage has its own text, so the second sees the errors that the first makes on new text.
        offset = np.random.default_rng(seed).integers(len(tags))
        first, second = (offset + np.arange(2 * size).reshape(2, size)) % len(tags)
        blank_tagger = window_network(tagger_key, len(task.vocabulary) + 1, 3, 16, len(one_hot))
        blank = layers(chunker_key, 5 * len(one_hot), 64, len(task.chunk_names))
        tagger = fit(tagger_loss, blank_tagger, words[first, 2], tags[first], rounds=1)
        outputs = tag_probabilities(tagger, words[second])
        true_tags = one_hot[windows(tags, 5)[second]]
        # Every chunker takes two rounds of steps in all.
        independent = fit(chunker_loss, blank, true_tags, chunks[second], rounds=2)
        sequential = fit(chunker_loss, blank, outputs, chunks[second], rounds=2)
        halfway = tagger, fit(chunker_loss, blank, outputs, chunks[second], rounds=1)
        tuned = fit(global_loss, halfway, words[second], chunks[second], rounds=1)
        scratch = fit(global_loss, (blank_tagger, blank), words[second], chunks[second], rounds=2)

        guesses = tag_probabilities(tagger, test_words)
        for name, chunker, inputs in [
            ("independent, passing tags", independent, one_hot[np.argmax(guesses, -1)]),
            ("independent", independent, guesses),
            ("sequential", sequential, guesses),
            ("sequential, then global", tuned[1], tag_probabilities(tuned[0], test_words)),
            ("global from scratch", scratch[1], tag_probabilities(scratch[0], test_words)),
        ]:
            f1[name].append(task.f1(np.argmax(chunk_scores(chunker, inputs), -1)))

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
