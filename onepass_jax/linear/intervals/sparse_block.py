"""A block of centred rows that are mostly zero before centring, as a table's indicators are.

Its products are those of the dense matrix, at a cost for each pair of entries that are not zero.
"""

import copy
import dataclasses
from typing import Self

import numpy as np

from onepass_jax.compiled.compiler import kernel, lean_kernel
from onepass_jax.core.arrays import Sparse

_ROUNDING = float(np.finfo(float).eps)


@dataclasses.dataclass
class SparseBlock:
    """The rows `order` of a matrix that has `kept` above `new` less `rest`. Indexing gives arrays.

    A column with an entry in every row may lie far from zero, as a date does. So its centre is
    taken off its entries, and only that of the others is left to `rest`.
    """

    kept: np.ndarray
    new: Sparse
    rest: np.ndarray
    order: np.ndarray

    @classmethod
    def of(cls, kept: np.ndarray, new: Sparse, centre: np.ndarray) -> Self:
        """`kept` is centred already, and `new` is from `with_ones`."""
        new, shift = copy.copy(new), np.zeros(len(centre))
        new.data = _shifted(new.data, new.indices, new.shape[0], centre, shift)
        return cls(kept, new, centre - shift, np.arange(len(kept) + new.shape[0]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.order), len(self.rest)

    @property
    def size(self) -> int:
        return len(self.order) * len(self.rest)

    def only(self, which: np.ndarray) -> Self:
        return dataclasses.replace(self, order=self.order[which])

    def __getitem__(self, which: np.ndarray | slice) -> np.ndarray:
        places = self.order[which] - len(self.kept)
        X, is_new = np.empty((len(places), len(self.rest))), places >= 0
        X[~is_new] = self.kept[places[~is_new]]
        X[is_new] = self.new[places[is_new]].toarray() - self.rest
        return X

    def __matmul__(self, theta: np.ndarray) -> np.ndarray:
        return np.concatenate([self.kept @ theta, self.new @ theta - self.rest @ theta])[self.order]

    def squared_norms(self, metric: np.ndarray) -> np.ndarray:
        """|Mx|² for each row."""
        sketch, columns = self.kept @ metric.T, metric.T.copy()
        columns[0] -= metric @ self.rest
        norms = _quadratic_forms(*self._arrays(), columns @ columns.T)
        return np.concatenate([np.einsum("ij,ij->i", sketch, sketch), norms])[self.order]

    def sums(self, factors: np.ndarray) -> tuple[np.ndarray, ...]:
        """For the four rows f of `factors`: Σ f·xx' for the first two, and Σ f·x for the others."""
        kept, size = self.kept, len(self.rest)
        each = np.zeros((4, len(kept) + self.new.shape[0]))
        each[:, self.order] = factors
        old, new = each[:, : len(kept)], np.ascontiguousarray(each[:, len(kept) :])
        summed = np.flatnonzero(old.any(axis=0))  # most go on waiting
        kept, old = kept[summed], old[:, summed]
        halves, vectors = np.zeros((size, size, 2)), np.zeros((size, 2))
        _add_products(*self._arrays(), new, halves, vectors)
        centring = np.eye(size)  # x - rest is linear in x, as its first entry is 1
        centring[:, 0] -= self.rest
        grams = (
            centring @ (half + half.T) @ centring.T + kept.T * f @ kept
            for half, f in zip(halves.T, old, strict=False)
        )
        return *grams, *((centring @ vectors).T + old[2:] @ kept)

    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a kernel. Unsigned, the indices need no test of sign."""
        indices, starts = (x.view(f"u{x.itemsize}") for x in (self.new.indices, self.new.indptr))
        return self.new.data, indices, starts


@kernel
def _shifted(
    values: np.ndarray, indices: np.ndarray, rows: int, centre: np.ndarray, shift: np.ndarray
) -> np.ndarray:
    """The values less `shift`, which is filled in with the centre of each full column."""
    counts, result = np.zeros(len(centre), np.int64), np.empty(len(values))
    for index in indices:
        counts[index] += 1
    for j in range(len(centre)):
        shift[j] = centre[j] if counts[j] == rows else 0.0
    for p in range(len(values)):
        result[p] = values[p] - shift[indices[p]]
    return result


@kernel
def _quadratic_forms(
    values: np.ndarray, indices: np.ndarray, starts: np.ndarray, matrix: np.ndarray
) -> np.ndarray:
    """x'Ax for each row, where A is semi-definite. None is below the size of its rounding."""
    forms = np.empty(len(starts) - 1)
    for i in range(len(forms)):
        diagonal, below = 0.0, 0.0
        for p in range(starts[i], starts[i + 1]):
            x, j = values[p], indices[p]
            diagonal += x * x * matrix[j, j]
            for q in range(starts[i], p):
                below += x * values[q] * matrix[j, indices[q]]
        forms[i] = max(diagonal + 2 * below, _ROUNDING * diagonal)
    return forms


@lean_kernel
def _add_products(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    factors: np.ndarray,
    halves: np.ndarray,
    vectors: np.ndarray,
) -> None:
    """Each of the two matrices is its part of `halves` plus the transpose."""
    for i in range(len(starts) - 1):
        for p in range(starts[i], starts[i + 1]):
            x, j = values[p], indices[p]
            first, second = factors[0, i] * x, factors[1, i] * x
            for q in range(starts[i], p):
                other, k = values[q], indices[q]
                halves[j, k, 0] += first * other
                halves[j, k, 1] += second * other
            halves[j, j, 0] += 0.5 * first * x
            halves[j, j, 1] += 0.5 * second * x
            vectors[j, 0] += factors[2, i] * x
            vectors[j, 1] += factors[3, i] * x
