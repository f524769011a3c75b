"""Sentences of tokens in columns, held as integers."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from onepass_jax.core.errors import InputError

Token = tuple[str, ...]
Word = TypeVar("Word", bound=Hashable)


class Corpus(Sequence[list[Token]]):
    """A compact list of sentences. A sentence is a list of tokens, and a token a tuple of strings.

    `read_columns` returns one. A slice, or an array of indices, gives another corpus.

    Examples:
        >>> corpus = as_corpus([[("Dogs", "N"), ("bark", "V")], [("Stop", "V")]])
        >>> corpus[1], corpus[:1], corpus.column(-1)
        ([('Stop', 'V')], Corpus(sentences=1, tokens=2, columns=2), [['N', 'V'], ['V']])
    """

    def __init__(
        self, vocabulary: Sequence[str], codes: np.ndarray, starts: np.ndarray, origin: str
    ) -> None:
        self.vocabulary = vocabulary
        self.codes = codes  # (tokens, columns), indices into the vocabulary
        self.starts = starts  # sentence i is the tokens starts[i]:starts[i + 1]
        self.origin = origin  # where the first token stands, for error messages

    @property
    def columns(self) -> int:
        """How many strings each token has."""
        return self.codes.shape[1]

    def column(self, index: int) -> list[list[str]]:
        """One column of each sentence. The labels are column -1."""
        return self.split([self.vocabulary[code] for code in self.codes[:, index].tolist()])

    def split(self, per_token: Any) -> list[Any]:
        """Cut a list or array with an entry for each token into sentences."""
        return [per_token[start:stop] for start, stop in itertools.pairwise(self.starts.tolist())]

    def __len__(self) -> int:
        return len(self.starts) - 1

    @overload
    def __getitem__(self, index: int) -> list[Token]: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> "Corpus": ...
    def __getitem__(self, index: int | slice | np.ndarray) -> "list[Token] | Corpus":
        first, stop = self.starts[:-1][index], self.starts[1:][index]
        if np.ndim(first) == 0:
            rows = self.codes[int(first) : int(stop)].tolist()
            return [tuple(self.vocabulary[code] for code in row) for row in rows]
        starts = np.concatenate([[0], np.cumsum(stop - first)])
        tokens = np.arange(starts[-1]) + np.repeat(first - starts[:-1], stop - first)
        return Corpus(self.vocabulary, self.codes[tokens], starts, self.origin)

    def __repr__(self) -> str:
        return f"Corpus(sentences={len(self)}, tokens={len(self.codes)}, columns={self.columns})"


def encode(words: Iterable[Word]) -> tuple[list[Word], np.ndarray]:
    """The distinct words in order of appearance, and each word's index among them."""
    index: dict[Word, int] = defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(index.__getitem__, words), np.int32)
    return list(index), codes


def as_corpus(sentences: Iterable[Iterable[str | Sequence[str]]]) -> Corpus:
    """Convert nested lists. A token with one column may be a bare string."""
    if isinstance(sentences, Corpus):
        return sentences
    tokens: list[Sequence[str]] = []
    starts = [0]
    for number, sentence in enumerate(sentences):
        if isinstance(sentence, str) or not isinstance(sentence, Iterable):
            raise InputError(
                f"Sentence {number} is {sentence!r}, not a list of tokens. Split it into tokens, "
                "or wrap a single sentence in a list."
            )
        for token in sentence:
            tokens.append(_cells(token, number))
            if len(tokens[-1]) != len(tokens[0]):
                raise InputError(
                    f"Sentence {number} has the token {token!r}, but the first token has "
                    f"{len(tokens[0])} columns. Give every token the same columns."
                )
        starts.append(len(tokens))
    vocabulary, codes = encode(itertools.chain.from_iterable(tokens))
    codes = codes.reshape(len(tokens), len(tokens[0]) if tokens else 0)
    return Corpus([str(word) for word in vocabulary], codes, np.array(starts), "The sentences")


def _cells(token: object, number: int) -> Sequence[str]:
    cells = tuple(token) if isinstance(token, tuple | list | np.ndarray) else (token,)
    if not cells or not all(isinstance(cell, str) for cell in cells):
        raise InputError(
            f"Sentence {number} has the token {token!r}. A token must be a string or a tuple of "
            "strings; convert other values with str()."
        )
    return cells
