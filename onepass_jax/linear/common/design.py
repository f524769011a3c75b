"""Copies of rows that wait to be summed, dense or sparse, and a sample of those that were."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import scipy.sparse

from onepass_jax.linear.common.gather import with_ones
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows, padded
from onepass_jax.linear.common.sparse_gram import column_counts, column_sums

AnyMatrix: TypeAlias = Any  # dense or CSR, for algebra that takes both. SciPy declares no types

MOST_DENSE = 4097  # weights of a dense Gram matrix, which then takes 128 MiB
MOST_ENTRIES = 2**25  # of a sparse one, which then takes 384 MiB
_DENSE_SHARE = 0.1  # of entries not zero, past which dense products are the faster
_MOST_PARTS = 64  # of a list of rows, before they are joined
_BLOCK_ROWS, _BLOCK_ENTRIES = 2**16, 2**22  # the second takes 48 MiB
_ROWS_A_WEIGHT = 8


class Design(NamedTuple):
    """Rows in float64, whose first column is the intercept's."""

    X: AnyMatrix
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None = None  # added to each row's scores
    groups: np.ndarray | None = None
    summed_at: np.ndarray | None = None  # this and the rest: see `DesignSample`
    importance: np.ndarray | None = None
    priority: np.ndarray | None = None

    @classmethod
    def of(cls, rows: Rows, columns: int, *, dense: bool) -> Self:
        """The rows, cut or padded to `columns` with the intercept's."""
        X: AnyMatrix
        if dense:
            X = np.ones((rows.size, columns))
            X[:, 1:] = rows.dense(columns - 1)
        else:
            X = with_ones(rows, columns)
        return cls(X, rows.y, rows.weights, rows.offset)

    @property
    def size(self) -> int:
        return len(self.y)

    @property
    def entries(self) -> np.ndarray:
        """For each column, the number of rows in which it is not zero."""
        if isinstance(self.X, np.ndarray):
            return np.count_nonzero(self.X, axis=0)
        return column_counts(self.X)

    @property
    def squares(self) -> np.ndarray:
        """For each column, the sum of its squares."""
        if isinstance(self.X, np.ndarray):
            return np.einsum("ij,ij->j", self.X, self.X)
        return column_sums(self.X, self.X.data**2)

    def take(self, which: slice | np.ndarray) -> "Design":
        return Design._make(None if field is None else field[which] for field in self)

    def sparse(self) -> "Design":
        return self._replace(X=scipy.sparse.csr_array(self.X))

    def scaled(self, share: float) -> "Design":
        return self._replace(weights=share * self.weights)

    def middle(self) -> np.ndarray:
        """The median of each feature that is mostly not zero, and 0 for the other columns."""
        centre, full = np.zeros(self.X.shape[1]), np.flatnonzero(2 * self.entries > self.size)
        X = self.X[:, full]
        centre[full] = np.median(X if isinstance(X, np.ndarray) else X.toarray(), axis=0)
        centre[0] = 0
        return centre

    def typical_squares(self) -> tuple[np.ndarray, float]:
        """Each column's geometric mean of the squares that are not 0, and their number in a row."""
        X = scipy.sparse.csr_array(self.X[:256]) if isinstance(self.X, np.ndarray) else self.X
        counts = column_counts(X)
        logs = column_sums(X, np.log(abs(X.data))) / np.maximum(counts, 1)
        return np.exp(2 * logs) * (counts > 0), X.nnz / max(X.shape[0], 1)

    def less(self, centre: np.ndarray) -> "Design":
        """With `centre` taken off each row."""
        moved = np.flatnonzero(centre).astype(np.int32)
        if isinstance(self.X, np.ndarray) or not len(moved):
            return self._replace(X=self.X - centre) if len(moved) else self
        starts = np.arange(self.size + 1, dtype=np.int32) * len(moved)
        shift = (np.tile(centre[moved], self.size), np.tile(moved, self.size), starts)
        return self._replace(X=self.X - scipy.sparse.csr_array(shift, shape=self.X.shape))

    def scores(self, theta: np.ndarray, loss: Loss) -> np.ndarray:
        z = self.X @ theta
        return loss.scalar.capped(
            z if self.offset is None else z + self.offset[:, None], self.y[:, None]
        )


def resized(matrix: AnyMatrix, rows: int, columns: int) -> AnyMatrix:
    """With zeros added below and to the right. The entries of a sparse matrix are not copied."""
    if isinstance(matrix, np.ndarray):
        return padded(padded(matrix, rows), columns, axis=1)
    if matrix.shape == (rows, columns):
        return matrix
    starts = padded(matrix.indptr, rows + 1, fill=matrix.indptr[-1])
    return scipy.sparse.csr_array((matrix.data, matrix.indices, starts), shape=(rows, columns))


def stacked(matrices: Sequence[AnyMatrix], columns: int) -> AnyMatrix:
    """One above the other, padded to `columns`. It is sparse if any of them is."""
    if all(isinstance(X, np.ndarray) for X in matrices):
        return np.concatenate([resized(X, X.shape[0], columns) for X in matrices])
    parts = [resized(scipy.sparse.csr_array(X), X.shape[0], columns) for X in matrices]
    return scipy.sparse.vstack(parts, format="csr")


def joined(parts: Sequence[Design], columns: int) -> Design:
    """All the rows, padded to `columns`. A field that a part lacks counts as zero there."""
    parts = [part for part in parts if part.size] or parts[:1]
    if len(parts) == 1:
        return parts[0]._replace(X=resized(parts[0].X, parts[0].size, columns))

    def field(values: Sequence[np.ndarray | None]) -> np.ndarray | None:
        if all(value is None for value in values):
            return None
        pairs = zip(values, parts, strict=True)
        return np.concatenate([np.zeros(part.size) if v is None else v for v, part in pairs])

    matrices, *others = zip(*parts, strict=True)
    return Design._make([stacked(matrices, columns), *map(field, others)])


def appended(parts: list[Design], new: Design) -> list[Design]:
    """A list with one more part. Joining them every time would copy a block again and again."""
    parts = [*parts, new]
    return [joined(parts, new.X.shape[1])] if len(parts) > _MOST_PARTS else parts


def is_dense(entries: np.ndarray, rows: int, outputs: int) -> bool:
    """Whether to keep rows dense, given each column's `entries` in `rows` of them."""
    return len(entries) * outputs <= MOST_DENSE and entries.mean() > _DENSE_SHARE * rows


def block_rows(filled: np.ndarray, outputs: int) -> int:
    """How many rows to gather before summing them, if the columns fill these shares of the rows.

    A weight is pinned down by several rows, so a block has several for each, if there is room. It
    is a power of two, so that the blocks of a rule and of the sandwich end together.
    """
    wanted = max(_ROWS_A_WEIGHT * int(np.count_nonzero(filled)) * outputs, _BLOCK_ROWS)
    return 2 ** int(np.log2(max(min(wanted, _BLOCK_ENTRIES / max(filled.sum() * outputs, 1)), 1)))


@dataclasses.dataclass
class DesignSample:
    """A priority sample (Duffield, Lund and Thorup, 2007) of rows that were summed too early.

    Each has the scores at which it was summed, so that the sums can be corrected at the end. A
    row's chance is in proportion to its importance, up to 1.
    """

    parts: list[Design] = dataclasses.field(default_factory=list)
    threshold: float = 0.0  # the highest priority that was left out
    seen: int = 0

    def add(self, rows: Design, scores: np.ndarray, importance: np.ndarray, most: int) -> None:
        priority = importance / (1 - np.random.default_rng(self.seen).random(rows.size))
        rows = rows._replace(summed_at=scores, importance=importance, priority=priority)
        self.parts = appended(self.parts, rows.take(np.flatnonzero(priority > self.threshold)))
        self.seen += rows.size
        if sum(part.size for part in self.parts) > 1.5 * most:
            rows = joined(self.parts, rows.X.shape[1])
            assert rows.priority is not None
            self.threshold = float(np.partition(rows.priority, -most - 1)[-most - 1])
            self.parts = [rows.take(np.flatnonzero(rows.priority > self.threshold))]

    def drawn(self, columns: int) -> tuple[Design, np.ndarray, np.ndarray]:
        """The rows, the scores at which they were summed, and how many rows each stands for."""
        rows = joined(self.parts, columns)
        assert rows.summed_at is not None
        assert rows.importance is not None
        return rows, rows.summed_at, np.maximum(1, self.threshold / rows.importance)
