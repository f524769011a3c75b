"""The levels of a text column: which spellings are one level, and what the average level is."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

import numpy as np

from onepass_jax.data.blocks import ArrowArray, codes_of

MAX_CATEGORIES = 1_000_000  # to a column; their names then take some 100 MB
MISSING_LEVEL = ""  # no cell is spelled so, as an empty one is missing
ANY_CASE = frozenset(("yes", "no", "true", "false"))

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(\.0+)?")
_SPACING = re.compile(r"(?<!\d) | (?!\d)|[\u200b\ufeff\xad]")  # 1 23 is not 12 3
_FEW_LETTERS = 6  # that are typed in both cases, as grades or sexes may be
_AVERAGED_LEVELS = 128  # at most, as a row with an unseen level holds an entry for each


def key(word: str) -> str:
    """The spelling under which a new level is kept."""
    return word.lower() if word.lower() in ANY_CASE else unicodedata.normalize("NFC", word)


def find(known: Container[str], word: str) -> str | None:
    """The known level that `word` spells. 7 is 7.0, as pandas writes it in a column with gaps."""
    if (word := key(word)) in known:
        return word
    whole = _WHOLE_NUMBER.fullmatch(word)
    spellings = [whole[1] + zeros for zeros in ("", ".0", ".00")] if whole else []
    return next((spelling for spelling in spellings if spelling in known), None)


def folded(word: str) -> str:
    """A level without what people vary: letter case, spacing, width and encoding.

    Examples:
        >>> {folded(word) for word in ("São Paulo", "SÃO\\xa0PAULO", "Ｓãopaulo", "SÃ£o Paulo")}
        {'sãopaulo'}
    """
    if not word.isascii():
        import ftfy

        word = unicodedata.normalize("NFKC", ftfy.fix_encoding(word))
    word = word.casefold()
    if " " in word or not word.isprintable():
        word = _SPACING.sub("", " ".join(word.split())) or word
    return whole[1] if "." in word and (whole := _WHOLE_NUMBER.fullmatch(word)) else word


class Levels(dict[str, int]):
    """The indicator of each level of a column. Levels may be added, but not removed."""

    def __init__(self, known: Mapping[str, int] | Iterable[tuple[str, int]] = ()) -> None:
        super().__init__(known)
        self._by_folded: dict[str, str] = {}  # made when it is first needed
        self._indexed = 0

    def find(self, word: str, *, folds: bool) -> str | None:
        """The level that `word` spells; if it `folds`, in any case and spacing."""
        if (level := find(self, word)) is not None or not folds:
            return level
        for level in itertools.islice(reversed(self), len(self) - self._indexed):
            self._by_folded[folded(level)] = level
            if level.isdigit():  # a spreadsheet drops the zeros of 02134
                self._by_folded.setdefault(level.lstrip("0") or "0", level)
        self._indexed = len(self)
        return self._by_folded.get(folded(word))


def merged(counts: Mapping[str, int]) -> collections.Counter:
    """The cells of each folded level, under its commonest spelling."""
    if len(set(map(folded, counts))) == len(counts):  # as is usual, and far quicker
        return collections.Counter(counts)
    spellings = collections.defaultdict(list)
    for word in counts:
        spellings[folded(word)].append(word)
    found: collections.Counter = collections.Counter()
    for same in spellings.values():
        name = min(same, key=lambda word: (-counts[word], len(word), word))
        found[name] = sum(map(counts.__getitem__, same))
    return found


def are_known(known: Container[str], cells: ArrowArray) -> bool:
    """A quick test that no cell is missing or of a new level. It may say no needlessly."""
    words = cells.dictionary
    is_short = not cells.null_count and len(words) <= len(cells) // 8
    return is_short and all(word in known for word in words.to_pylist())


def is_case_meant(words: Collection[str], merged: Collection[str]) -> bool:
    """Whether only case divides the levels, as in AA, Aa, aa; or a to z are beside A to Z."""
    letters = [
        word for word in words if len(word) == 1 and word.islower() and word.upper() in words
    ]
    is_single = len(merged) == 1 + (MISSING_LEVEL in merged)
    return is_single or len(letters) > _FEW_LETTERS


def count(
    columns: Sequence[ArrowArray], *, with_missing: bool = False, known: Container[str] = ()
) -> collections.Counter:
    """The cells of each level that is not `known`, in the order in which the levels first occur."""
    import pyarrow as pa

    cells = pa.concat_arrays(columns)
    codes = codes_of(cells)
    found = pa.array(codes if with_missing else codes[codes >= 0]).value_counts()
    found = found[: 2 * MAX_CATEGORIES]  # enough to pass the limit, and no more Python strings
    codes, sizes = (field.to_numpy() for field in found.flatten())
    words = cells.dictionary.take(pa.array(codes, mask=codes < 0)).fill_null(MISSING_LEVEL)
    counts: collections.Counter = collections.Counter()
    for word, size in zip(words.to_pylist(), sizes.tolist(), strict=True):
        if word not in known:
            level = (_WHOLE_NUMBER.fullmatch(word) and find(counts, word)) or key(word)
            counts[level] = counts.get(level, 0) + size
    return counts


def shares(counts: Mapping[str, int]) -> dict[str, float]:
    """The weights of the levels in the average one. They do not depend on the levels' names.

    Of many levels, those at evenly spaced ranks stand for all, with the cells ranked by how common
    their level is.

    Examples:
        >>> shares({"a": 1, "b": 3})
        {'b': 0.75, 'a': 0.25}
    """
    ranked = sorted(counts, key=counts.__getitem__, reverse=True)
    weights = np.array([counts[word] for word in ranked], float)
    if len(ranked) > _AVERAGED_LEVELS:
        ranks = (np.arange(_AVERAGED_LEVELS) + 0.5) * weights.sum() / _AVERAGED_LEVELS
        weights = np.bincount(np.searchsorted(weights.cumsum(), ranks))
    total = weights.sum()
    return {ranked[at]: float(weights[at] / total) for at in np.flatnonzero(weights)}
