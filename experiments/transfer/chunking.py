"""CoNLL-2000 as two long runs of tokens, and a network that reads windows of words.

The data is by Tjong Kim Sang and Buchholz.
"""

import collections
import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

import onepass_jax as op
from experiments.transfer.networks import forward, layers

_BREAK = ("", "", "O")  # a token between sentences
UNKNOWN = 0


class Tokens(NamedTuple):
    words: np.ndarray
    parts_of_speech: np.ndarray
    chunks: np.ndarray


class Chunking(NamedTuple):
    train: Tokens
    test: Tokens
    vocabulary: dict[str, int]
    parts_of_speech: int
    chunk_names: np.ndarray

    def f1(self, predicted: Any) -> float:
        """Of labels for the test tokens. Whatever is predicted between sentences is ignored."""
        predicted = np.where(self.test.words == self.vocabulary[""], self.test.chunks, predicted)
        true, found = (
            self.chunk_names[labels].tolist() for labels in (self.test.chunks, predicted)
        )
        return op.crf.chunk_scores([true], [found]).f1


def _plain(word: str) -> str:
    return re.sub(r"\d+", "0", word.lower())


def encode(words: Iterable[str], vocabulary: dict[str, int]) -> np.ndarray:
    return np.array([vocabulary.get(_plain(word), UNKNOWN) for word in words])


@functools.cache
def conll(size: int = 4000) -> Chunking:
    """The vocabulary has `size` entries: the unknown word, and the commonest in training."""
    files = [op.crf.read_columns(op.data.fetch("conll2000", split=s)) for s in ("train", "test")]
    train, test = ([t for sentence in file for t in (*sentence, _BREAK)] for file in files)
    words, tags, chunks = zip(*train, *test, strict=True)
    common = collections.Counter(map(_plain, words[: len(train)])).most_common(size - 1)
    vocabulary = {word: place for place, (word, _) in enumerate(common, UNKNOWN + 1)}
    (tag_names, tags), (chunk_names, chunks) = (
        np.unique(column, return_inverse=True) for column in (tags, chunks)
    )
    parts = np.split(np.array([encode(words, vocabulary), tags, chunks]), [len(train)], axis=1)
    return Chunking(Tokens(*parts[0]), Tokens(*parts[1]), vocabulary, len(tag_names), chunk_names)


def windows(values: np.ndarray, width: int) -> np.ndarray:
    """For each token, the `width` values centred on it. The ends of the text wrap around."""
    return np.column_stack([np.roll(values, width // 2 - i) for i in range(width)])


def window_network(
    rng: np.random.Generator, words: int, width: int, *widths: int
) -> dict[str, Any]:
    """A table with a vector of `widths[0]` numbers for each word, and layers on `width` of them."""
    return {
        "table": 0.1 * rng.standard_normal((words, widths[0]), np.float32),
        "layers": layers(rng, width * widths[0], *widths[1:]),
    }


@jax.jit
def read_windows(network: dict[str, Any], words: Any) -> jax.Array:
    return forward(network["layers"], network["table"][words].reshape(*words.shape[:-1], -1))
