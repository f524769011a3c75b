"""How a file's columns become features: settled on the training file, and kept with the model."""

import collections
import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal

import numpy as np
import scipy.sparse as sp

from onepass_jax.core.arrays import Matrix, Sparse
from onepass_jax.core.errors import InputError
from onepass_jax.data import levels
from onepass_jax.data.blocks import INDICATORS_KEPT_DENSE, Block, Cells, Role, codes_of
from onepass_jax.data.description import Seen, describe
from onepass_jax.data.levels import MAX_CATEGORIES, MISSING_LEVEL, Levels
from onepass_jax.data.side_columns import ROLES

Scale = Literal["standard", "unit"]
Missing = Literal["drop", "impute", "category", "error"]

MAX_LABEL_LENGTH = 200  # NumPy gives every row the room of the longest label

REFERENCE = -1  # the code of the category that has no indicator
_UNSEEN = -2

Counted = Mapping[str, collections.Counter]  # what `count_levels` gave for each text column


@dataclasses.dataclass
class Schema:
    """The columns, categories and scaling of a training file, by which other files are read.

    The numeric columns are the first features. Each category of a text column follows as an
    indicator, except the column's reference level: all zeros stands for that one.
    `dataclasses.asdict` gives plain JSON, from which `Schema(**fields)` restores it.

    Attributes:
        width: The number of numeric features.
        columns: The names of all the training table's columns, to match a file with no header.
        numeric: The names of the numeric features, if they have any.
        categories: For each text column, each category's indicator, counted from 0, or -1.
        target: The target's column.
        labels: The text labels' spellings; None if the target is numeric.
        index_base: The LIBSVM index of the first feature.
        means: What stands in for a missing number.
        modes: What stands in for a missing category.
        scale: None, "standard" or "unit".
        deviations: The divisors of the scale "standard".
        shares: For each text column, the weights of the levels that stand in for an unseen one.
        missing_is_level: Whether a missing category is a level of its own.
        added: The numeric columns that came after the first fit. They are counted among the
            indicators, so that no older feature moves.
        seen: The training rows and targets, for `repr`.
        side: The columns of the offsets, weights and groups, which are not features.
        missing: What is done about a missing cell, in later files too unless they are told.
        folded: The text columns whose levels match in any case and spacing.
    """

    width: int = 0
    columns: list[str] | None = None
    numeric: list[str] | None = None
    categories: dict[str, Levels] = dataclasses.field(default_factory=dict)
    target: str | None = None
    labels: dict[str, str] | None = None
    index_base: int | None = None
    means: list[float] | None = None
    modes: dict[str, str] = dataclasses.field(default_factory=dict)
    scale: Scale | None = None
    deviations: list[float] | None = None
    shares: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    missing_is_level: bool = False
    added: dict[str, int] = dataclasses.field(default_factory=dict)
    seen: Seen | None = dataclasses.field(default=None, compare=False)
    side: dict[Role, str] = dataclasses.field(default_factory=dict)
    missing: Missing = "drop"
    folded: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.categories = {  # JSON gives plain dicts
            column: known if isinstance(known, Levels) else Levels(known)
            for column, known in self.categories.items()
        }

    def __repr__(self) -> str:
        numeric = self.width if self.numeric is None else [*self.numeric, *self.added]
        counts = {column: len(known) for column, known in self.categories.items()}
        side = {ROLES[role]: column for role, column in self.side.items()}
        text = describe(self.target, numeric, counts, side, self.seen)
        return text + (f"\nscale    {self.scale}" if self.scale else "")

    @property
    def features(self) -> int:
        """The number of features."""
        indicators = sum(max(len(known) - 1, 0) for known in self.categories.values())
        return self.width + len(self.added) + indicators

    @property
    def feature_names(self) -> list[str] | None:
        """Such as `["carat", "cut=Good"]`; None if the file names no columns."""
        if self.numeric is None:
            return None
        later = {index: column for column, index in self.added.items()} | {
            index: f"{column}={word or '(missing)'}"
            for column, known in self.categories.items()
            for word, index in known.items()
            if index != REFERENCE
        }
        return self.numeric + [later[index] for index in sorted(later)]

    def add_column(self, column: str, *, is_text: bool) -> None:
        """Take in a column that earlier rows lacked. In those, its features were all 0."""
        if is_text:
            self.categories[column] = Levels({MISSING_LEVEL: REFERENCE})
            self.folded.append(column)
        else:
            self.added[column] = self.features - self.width
            self.means = self.means and [*self.means, 0.0]
        self.columns = self.columns and [*self.columns, column]

    def spell_labels(self, classes: Iterable[str] = ()) -> None:
        """Spell the labels as in `classes`; but in lower case, where Yes would sort before no."""
        assert self.labels is not None
        self.labels.update({levels.find(self.labels, x) or levels.key(x): x for x in classes})
        answers = sorted(levels.ANY_CASE & self.labels.keys())
        if sorted(answers, key=self.labels.__getitem__) != answers:
            self.labels.update(zip(answers, answers, strict=True))

    def label(self, word: str) -> str:
        """A text label as the model spells it."""
        known = self.labels or {}
        return known.get(levels.find(known, word) or "", word)

    def require_numbers_only(self, name: str) -> None:
        if self.categories:
            raise InputError(
                f"{name} holds only numbers, but the training table had the text column "
                f"{next(iter(self.categories))!r}. Give a CSV or Parquet file with its columns."
            )

    def settle(self, sample: Sequence[Block], name: str, counted: Counted) -> None:
        """Take from a sample of the training rows all that later rows must not change."""
        for column, known in self.categories.items():
            counts = counted[column]
            merged = levels.merged(counts) if column in self.folded else counts
            if len(merged) < len(counts) and levels.is_case_meant(counts, merged):
                self.folded.remove(column)
            folds = column in self.folded
            counts = merged if folds else counts
            for reference in known:
                if Levels(counts).find(reference, folds=folds) is None:
                    raise InputError(
                        f"{name}: the reference level {reference!r} is not in the column "
                        f"{column!r}, whose commonest are {[x for x, _ in counts.most_common(5)]}."
                    )
            self.shares[column] = levels.shares(counts)
            if counts and not self.missing_is_level:
                self.modes[column] = max(sorted(counts), key=counts.__getitem__)
        self.grow(sample, name, counted)
        if self.labels is not None:
            self.spell_labels()
        dense = [block.numbers for block in sample if isinstance(block.numbers, np.ndarray)]
        if not dense:
            if self.scale == "standard":
                raise InputError(
                    f"{name} is sparse, and the scale 'standard' would make it dense. Use the "
                    "scale 'unit', or none."
                )
            return
        present = sum((~np.isnan(X)).sum(axis=0) for X in dense)
        totals = sum(np.nansum(X, axis=0, dtype=np.float64) for X in dense)
        means = np.asarray(totals / np.maximum(present, 1))
        self.means = means.tolist()
        if self.scale == "standard":
            squares = sum(np.nansum((X - means) ** 2, axis=0) for X in dense)
            deviations = np.sqrt(squares / np.maximum(present, 1))
            self.deviations = np.where(deviations > 1e-12 * abs(means), deviations, 1).tolist()

    def grow(self, blocks: Sequence[Block], name: str, counted: Counted | None = None) -> None:
        """Add the features that these training rows are the first to have."""
        for block in blocks:
            width = block.numbers.shape[1] - self._shift(block) - len(self.added)
            self.width = max(self.width, width)
        index = self.features - self.width
        for column, known in self.categories.items():
            if all(levels.are_known(known, block.words[column]) for block in blocks):
                continue
            counts = counted[column] if counted else self.count_levels(blocks, column, known)
            unknown, folds = counts.keys() - known.keys(), column in self.folded
            new = [x for x in unknown if not known or known.find(x, folds=folds) is None]
            new = list(levels.merged({x: counts[x] for x in new})) if folds else new
            if len(known) + len(new) > MAX_CATEGORIES:
                raise InputError(
                    f"{name}: the column {column!r} has more than the limit of "
                    f"{MAX_CATEGORIES:,} categories. Leave it out with the option ignore."
                )
            words = sorted(new, key=lambda word: (word == MISSING_LEVEL, word))
            if words and not known:
                known[words.pop(0)] = REFERENCE
            known.update({word: index + offset for offset, word in enumerate(words)})
            index += len(words)
        if self.labels is not None:
            for block in blocks:
                found = (
                    [] if block.target is None else block.target.unique().drop_null().to_pylist()
                )
                for label in found:
                    if levels.find(self.labels, label) is None:
                        self.labels[levels.key(label)] = label

    def count_levels(
        self, blocks: Sequence[Block], column: str, known: Container[str] = ()
    ) -> collections.Counter:
        cells = [block.words[column] for block in blocks]
        return levels.count(cells, with_missing=self.missing_is_level, known=known)

    def encode(self, block: Block, unseen: collections.Counter) -> tuple[Matrix, np.ndarray | None]:
        """The features and targets of a block, whose arrays it may change and reuse.

        `unseen` counts, by column, the cells that match no feature; by 0, the LIBSVM index 0.
        """
        if not isinstance(block.numbers, np.ndarray):
            X = self._shifted(block.numbers, self._shift(block), unseen)
        else:
            X = block.numbers.astype(np.result_type(block.numbers, np.float32), copy=False)
            if (gaps := np.isnan(X)).any():
                X = np.where(gaps, np.asarray(self.means or 0, X.dtype), X)
        if self.categories or self.added:
            X = self._with_indicators(X, block, unseen)
        return self.scaled(X), self.targets(block)

    def targets(self, block: Block) -> Cells:
        if block.target is None or isinstance(block.target, np.ndarray):
            return block.target
        coded = block.target.dictionary_encode()
        labels = [self.label(word) for word in coded.dictionary.to_pylist()]
        return np.array(labels, str)[coded.indices.to_numpy()]

    def scaled(self, X: Matrix) -> Matrix:
        """Features as the model is trained on them. `X` is left as it is."""
        if self.scale == "unit":
            products = X * X if isinstance(X, np.ndarray) else sp.csr_array(X).multiply(X)
            squares = np.asarray(products.sum(axis=1)).ravel()
            factors = 1 / np.sqrt(np.where(squares > 0, squares, 1))
            if isinstance(X, np.ndarray):
                return X * factors[:, None]
            data = X.data * np.repeat(factors, np.diff(X.indptr))
            return sp.csr_array((data, X.indices, X.indptr), shape=X.shape)
        if self.scale == "standard":
            numbers = X[:, : self.width]
            numbers = numbers if isinstance(numbers, np.ndarray) else numbers.toarray()
            means, deviations = np.array(
                [(self.means or [])[: self.width], self.deviations], X.dtype
            )
            parts: list = [(numbers - means) / deviations, X[:, self.width :]]
            return _sparse_hstack(parts) if sp.issparse(X) else np.hstack(parts)
        return X

    def lacks_index_zero(self, block: Block) -> bool:
        """Whether LIBSVM rows have the index 0, for which there is no feature."""
        return bool(self._shift(block)) and sp.csr_array(block.numbers).indices.min(initial=1) == 0

    def _shift(self, block: Block) -> int:
        return (self.index_base or 0) if block.as_written else 0

    def _shifted(self, X: Sparse, shift: int, unseen: collections.Counter) -> sp.csr_array:
        if shift and X.indices.min(initial=1) == 0:
            unseen[0] += int(np.count_nonzero(X.indices == 0))
            X = X[:, 1:]
        elif shift:
            X.indices -= 1
        X.resize((X.shape[0], self.width))
        return X

    def _with_indicators(self, X: np.ndarray, block: Block, unseen: collections.Counter) -> Matrix:
        found = np.empty((block.rows, len(self.categories)), np.int32)
        shape, averaged = (block.rows, self.features - self.width), []
        for position, (column, known) in enumerate(self.categories.items()):
            filler = self.modes.get(column, MISSING_LEVEL)
            cells, folds = block.words[column], column in self.folded
            spelled = [*cells.dictionary.to_pylist(), filler]
            words = (x if x in known else known.find(x, folds=folds) for x in spelled)
            lookup = [_UNSEEN if word is None else known[word] for word in words]
            found[:, position] = np.array(lookup, np.int32)[codes_of(cells)]
            if (strangers := found[:, position] == _UNSEEN).any():
                unseen[column] += int(strangers.sum())
                averaged.append(sp.csr_array(strangers[:, None]) @ self._average(column, shape[1]))
        is_dense = shape[1] <= INDICATORS_KEPT_DENSE * len(self.categories) + len(self.added)
        if not (is_dense or averaged or self.added):
            return _beside(X, found, shape[1])
        indicators = sum(averaged, _beside(X[:, :0], found, shape[1]))
        if self.added:
            places = sp.eye_array(shape[1], format="csr")[list(self.added.values())]
            X, indicators = (
                X[:, : self.width],
                indicators + sp.csr_array(X[:, self.width :]) @ places,
            )
        if is_dense:
            return np.hstack([X, indicators.toarray()])
        return _sparse_hstack([X, indicators])

    def _average(self, column: str, indicators: int) -> sp.csr_array:
        """The average level's indicators. With no shares on record, all levels weigh the same."""
        known, row = self.categories[column], np.zeros((1, indicators))
        shares = self.shares.get(column) or levels.shares(dict.fromkeys(known, 1))
        for word, share in shares.items():
            level = known.find(word, folds=column in self.folded)
            if (index := known.get(level or word, REFERENCE)) != REFERENCE:
                row[0, index] = share
        return sp.csr_array(row)


def _beside(X: np.ndarray, found: np.ndarray, indicators: int) -> sp.csr_array:
    """X, followed by the indicators that each row of `found` lists. It skips negative ones."""
    (rows, width), entries = X.shape, X.shape[1] + found.shape[1]
    values = np.concatenate([X, found >= 0], axis=1, dtype=float)
    columns = np.tile(np.arange(entries, dtype=np.int32), (rows, 1))
    columns[:, width:] = np.maximum(found + width, 0)
    starts = entries * np.arange(rows + 1, dtype=np.int32 if values.size < 2**31 else np.int64)
    arrays = values.ravel(), columns.ravel(), starts
    matrix = sp.csr_array(arrays, shape=(rows, width + indicators))
    matrix.eliminate_zeros()
    matrix.sort_indices()
    return matrix


def _sparse_hstack(parts: Sequence[Matrix]) -> sp.csr_array:
    return sp.hstack([sp.csr_array(part) for part in parts], format="csr")
