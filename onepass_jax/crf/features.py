"""From templates and a corpus to the rows of the weight matrix that each token uses.

An attribute is a template with its macros filled in, such as `U05:the/pound`. The weights form one
matrix with a column for each label. A `U` attribute owns one row; a `B` attribute owns a row for
each previous label, so the bare `B` is the transition matrix. All `U` rows come first.

No attribute is ever built as a string: it is a row of vocabulary indices, one for each macro.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onepass_jax.crf.corpus import Corpus
from onepass_jax.crf.templates import Template

ABSENT = -1


class Chains(NamedTuple):
    """Sentences as the kernels read them. Sentence i is the tokens `starts[i]:starts[i + 1]`."""

    starts: np.ndarray
    unary: np.ndarray  # (tokens, U templates): the attribute's row, or ABSENT
    pairs: np.ndarray  # (tokens, B templates): the first of the attribute's rows, or ABSENT
    labels: np.ndarray  # (tokens,); ABSENT where the model has no such label
    shared: bool  # whether all positions have the same transition matrix


@dataclass(frozen=True, eq=False)
class Features:
    """The attributes that have weights, and the labels that they are weights for."""

    templates: Sequence[Template]
    columns: int  # how many a token has, without its label
    vocabulary: Sequence[str]
    attributes: Sequence[np.ndarray]  # for each family of templates, (attributes, macros)
    labels: tuple[str, ...]

    @classmethod
    def learn(
        cls, corpus: Corpus, templates: Sequence[Template], min_count: int
    ) -> tuple["Features", Chains]:
        """Keep what occurs `min_count` times in a labelled corpus, and apply that to the corpus."""
        attributes, indices = [], []
        for family in families(templates):
            values = _fill(family, corpus.codes, corpus.starts)
            ids, distinct = _number_rows(values)
            usable = np.ones((len(family), len(corpus.codes)), bool)
            usable[:, corpus.starts[:-1]] = not family[0].is_pair  # a first token ends no pair
            counts = np.bincount(ids[usable.ravel()], minlength=distinct)
            kept = (counts >= min_count) | (not family[0].macros)
            example = np.empty(distinct, np.intp)
            example[ids] = np.arange(len(ids))
            attributes.append(values[example[kept]])
            indices.append(np.where(kept, np.cumsum(kept) - 1, ABSENT)[ids])
        labels = sorted(corpus.vocabulary[code] for code in np.unique(corpus.codes[:, -1]))
        features = cls(templates, corpus.columns - 1, corpus.vocabulary, attributes, tuple(labels))
        return features, features._chains(corpus, indices)

    def apply(self, corpus: Corpus) -> Chains:
        """Find the attributes in another corpus, with or without its labels."""
        codes = _look_up(corpus.vocabulary, self.vocabulary, len(self.vocabulary))[corpus.codes]
        indices = []
        for family, known in zip(families(self.templates), self.attributes, strict=True):
            values = np.concatenate([known, _fill(family, codes, corpus.starts)])
            ids, distinct = _number_rows(values)
            index = np.full(distinct, ABSENT)
            index[ids[: len(known)]] = np.arange(len(known))
            indices.append(index[ids[len(known) :]])
        return self._chains(corpus, indices)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weight matrix."""
        return self._first_rows()[-1], len(self.labels)

    def names(self) -> list[str]:
        """A name for each row of the weight matrix, spelled as in CRF++."""
        names = []
        for (template, *_), known in zip(families(self.templates), self.attributes, strict=True):
            suffixes = [f" after {label}" for label in self.labels] if template.is_pair else [""]
            for codes in known.tolist():
                name = template.spell([self._word(code) for code in codes])
                names += [name + suffix for suffix in suffixes]
        return names

    def _word(self, code: int) -> str:
        if code >= 0:
            return self.vocabulary[code]
        return f"_B{'-' if code % 2 else '+'}{(1 - code) // 2}"

    def _height(self, family: Sequence[Template]) -> int:
        """How many rows each attribute of this family owns."""
        return len(self.labels) if family[0].is_pair else 1

    def _first_rows(self) -> list[int]:
        groups = zip(families(self.templates), self.attributes, strict=True)
        return np.cumsum([0, *(self._height(f) * len(known) for f, known in groups)]).tolist()

    def _chains(self, corpus: Corpus, indices: Sequence[np.ndarray]) -> Chains:
        tokens = len(corpus.codes)
        blocks = [np.empty((0, tokens), np.int32)]
        groups = zip(families(self.templates), indices, self._first_rows(), strict=False)
        for family, index, first in groups:
            rows = np.where(index == ABSENT, ABSENT, first + self._height(family) * index)
            blocks.append(rows.astype(np.int32).reshape(len(family), tokens))
        pairs = [template for template in self.templates if template.is_pair]
        unary, pair_rows = np.split(np.concatenate(blocks), [len(self.templates) - len(pairs)])
        labels = np.full(tokens, ABSENT, np.int32)
        if corpus.columns > self.columns:
            labels = _look_up(corpus.vocabulary, self.labels, ABSENT)[corpus.codes[:, -1]]
        shared = not any(template.macros for template in pairs)
        return Chains(corpus.starts, unary.T.copy(), pair_rows.T.copy(), labels, shared)


def families(templates: Sequence[Template]) -> list[list[Template]]:
    """Group the templates that differ only in their macros: as in CRF++, they share attributes."""
    groups: dict[tuple[str, ...], list[Template]] = {}
    for template in sorted(templates, key=lambda template: template.is_pair):
        groups.setdefault(template.literals, []).append(template)
    return list(groups.values())


def _look_up(words: Sequence[str], known: Sequence[str], missing: int) -> np.ndarray:
    index = {word: code for code, word in enumerate(known)}
    return np.array([index.get(word, missing) for word in words], np.int32)


def _fill(family: Sequence[Template], codes: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """What the macros read at each token, template after template: (templates · tokens, macros).

    The place d tokens before a sentence reads 1 - 2d, and the place d tokens after it -2d.
    """
    tokens, lengths = len(codes), np.diff(starts)
    values = np.empty((len(family[0].macros), len(family), tokens), np.int32)
    for i, template in enumerate(family):
        for j, (offset, column) in enumerate(template.macros):
            values[j, i] = np.roll(codes[:, column], -offset)
            for inward in range(min(abs(offset), lengths.max(initial=0))):
                reached, beyond = lengths > inward, abs(offset) - inward
                if offset < 0:
                    values[j, i, starts[:-1][reached] + inward] = 1 - 2 * beyond
                else:
                    values[j, i, starts[1:][reached] - 1 - inward] = -2 * beyond
    return values.reshape(len(values), len(family) * tokens).T


def _number_rows(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Number the distinct rows from 0, in sorted order. Also returns how many there are."""
    ids, distinct = np.zeros(len(values), np.int64), 1
    for j, column in enumerate(values.T):
        digits, base = _number(column)
        ids, distinct = _number(ids * base + digits) if j else (digits, base)
    return ids, distinct


def _number(keys: np.ndarray) -> tuple[np.ndarray, int]:
    keys = keys.astype(np.int64) - keys.min(initial=0)
    span = keys.max(initial=0) + 1
    if span > 4 * len(keys):
        distinct, ids = np.unique(keys, return_inverse=True)
        return ids, len(distinct)
    seen = np.zeros(span, bool)  # a table is several times faster than a sort
    seen[keys] = True
    return (np.cumsum(seen) - 1)[keys], int(seen.sum())
