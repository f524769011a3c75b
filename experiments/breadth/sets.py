"""Tagged words from MASC, and MNIST's digits with their writers. Both come from $ONEPASS_DATA.

MASC is by Nancy Ide and the American National Corpus. It is split by line, and tagged with 42 parts
of speech by one pass of averaged SGD. A word is served if 95% of its test tokens get the right tag.

MNIST is by LeCun, Cortes and Burges, and its writers are from Yadav and Bottou's QMNIST. Its
training file is read at 14×14 pixels, and split by writer.
"""

import functools
import re
import zipfile
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import onepass_jax as op
from experiments.benchmarks.harness import data_folder


class Text(NamedTuple):
    """An entry for each token. `words` are places in `vocabulary`, which ignores letter case."""

    vocabulary: np.ndarray
    words: np.ndarray
    capitalised: np.ndarray
    tags: np.ndarray
    lines: np.ndarray
    spoken: np.ndarray


@functools.cache
def masc() -> Text:
    """The corpus, less tokens with no tag or one that occurs under 100 times."""
    with zipfile.ZipFile(data_folder() / "masc" / "masc_tagged.zip") as archive:
        names = sorted(n for n in archive.namelist() if re.search(r"(spoken|written)/.+txt$", n))
        lines = [(n, line) for n in names for line in archive.read(n).decode().splitlines()]
    words: dict[str, int] = {}
    tags: dict[str, int] = {}
    rows = [
        (
            words.setdefault(word.lower(), len(words)),
            word[0].isupper(),
            tags.setdefault(tag, len(tags)),
            number,
            "spoken/" in name,
        )
        for number, (name, line) in enumerate(lines)
        for word, _, tag in (token.rpartition("_") for token in line.split())
        if word and tag
    ]
    table = np.array(rows)
    table = table[np.bincount(table[:, 2])[table[:, 2]] >= 100]
    return Text(np.array(list(words), object), *table.T)


@functools.cache
def tagging_features(*, context: bool = True, columns: int | None = None) -> scipy.sparse.csr_array:
    """Indicators of the word and, with `context`, of its spelling and its two neighbours.

    With `columns`, they are hashed into so few that words must compete for the weights.
    """
    text = masc()
    fields = [text.words]
    if context:
        fields += [np.roll(text.words, 1), np.roll(text.words, -1), text.capitalised]
        for letters in (1, 2, 3):
            endings = [word[-letters:] for word in text.vocabulary]
            fields.append(np.unique(endings, return_inverse=True)[1][text.words])
    starts = np.cumsum([0, *(field.max() + 1 for field in fields)])
    indices = np.column_stack(fields) + starts[:-1]
    if columns:
        indices = np.random.default_rng(0).integers(columns, size=starts[-1])[indices]
    pointers = np.arange(0, indices.size + 1, len(fields))
    X = scipy.sparse.csr_array(
        (np.ones(indices.size, np.float32), indices.ravel(), pointers),
        (len(indices), columns or starts[-1]),
    )
    X.sum_duplicates()
    return X


def fit_tagger(X: scipy.sparse.csr_array, rows: np.ndarray, **options: Any) -> op.LinearModel:
    """One pass of averaged SGD on the softmax loss, over these tokens."""
    tags = masc().tags
    return op.fit(X[rows], tags[rows], method="asgd", l2=1e-6, classes=np.unique(tags), **options)


def by_word(
    model: op.LinearModel, X: scipy.sparse.csr_array, rows: np.ndarray
) -> op.groups.GroupScores:
    """The accuracy on each word among these tokens."""
    return op.groups.scores(model.predict(X[rows]) == masc().tags[rows], masc().words[rows])


def split(groups: np.ndarray, seed: int, test_share: float = 0.2) -> tuple[np.ndarray, np.ndarray]:
    """Training rows and test rows that share no group, with the groups in a random order."""
    ids, codes = np.unique(groups, return_inverse=True)
    places = np.random.default_rng(seed).permutation(len(ids))[codes]
    order = np.argsort(places, kind="stable")
    is_test = places[order] < test_share * len(ids)
    return order[~is_test], order[is_test]


@functools.cache
def mnist() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The 60,000 training images at 14×14 pixels in [0, 1], their digits, and their writers."""
    digits = op.data.load("mnist")
    pixels = np.asarray(digits.X, np.float32).reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255
    writers = np.loadtxt(data_folder() / "mnist" / "qmnist-train-labels.tsv.gz", int, usecols=2)
    return pixels.reshape(-1, 196), digits.y.astype(int), writers


def principal_components(X: np.ndarray, count: int) -> np.ndarray:
    """The rows along their `count` widest directions, scaled to a mean variance of 1."""
    centred = X - X.mean(0)
    scores = centred @ np.linalg.eigh(centred.T @ centred)[1][:, : -count - 1 : -1]
    return scores / scores.std()
