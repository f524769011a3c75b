"""X'WX for sparse rows, at the cost of one addition for each pair of entries in a row.

In a table, nearly every pair has a common column in it: a number, or a level of a small factor.
Those pairs are added into a dense panel, with a row for every column and a column for each common
one. Only the pairs of two rare columns are left to SciPy's product, which is several times slower.
"""

import numpy as np
import scipy.sparse

from onepass_jax.compiled.compiler import kernel
from onepass_jax.core.arrays import Sparse

_MOST_COMMON = 192
_PANEL_ENTRIES = 2**21  # 16 MiB
_MANY_FULL = 24  # columns that most rows fill, from which on BLAS is faster for them


def sparse_gram(X: Sparse, weights: np.ndarray) -> Sparse:
    """Σ w·xx', for rows with no duplicate entries and weights of at least 0."""
    width, counts = X.shape[1], column_counts(X)
    full = np.flatnonzero(2 * counts > X.shape[0]).astype(X.indices.dtype)
    if len(full) >= _MANY_FULL:
        return _with_dense_columns(X, weights, full)
    # Clearing and reading the panel must not cost more than filling it.
    size = min(min(X.nnz, _PANEL_ENTRIES) // max(width, 1) + 4, _MOST_COMMON, width)
    common = np.sort(np.argpartition(-counts, size - 1)[:size]) if size else np.zeros(0, int)
    panel, diagonal = np.zeros((width, size)), np.zeros(width)
    slots = np.full(width, -1, np.int32)
    slots[common] = np.arange(size)
    crossing = _add_pairs(*_arrays(X), weights, slots, panel, diagonal)
    total = scipy.sparse.csr_array(_symmetric(panel, diagonal, common, slots), (width, width))
    total.has_canonical_format = True  # sorted matrices are added several times faster
    if not len(crossing):
        return total
    rare = scipy.sparse.csr_array(X[crossing])
    rare.data *= np.repeat(np.sqrt(weights[crossing]), np.diff(rare.indptr))
    rare.data[slots[rare.indices] >= 0] = 0
    rare.eliminate_zeros()
    return total + (rare.T @ rare).tocsr()


def column_counts(X: Sparse) -> np.ndarray:
    """The number of entries that each column stores."""
    return _counts(_arrays(X)[1], X.shape[1])


def column_sums(X: Sparse, values: np.ndarray) -> np.ndarray:
    """For each column, the sum of the `values` that stand for its stored entries."""
    return _sums(values, _arrays(X)[1], X.shape[1])


def _with_dense_columns(X: Sparse, weights: np.ndarray, full: np.ndarray) -> Sparse:
    Z, width = scipy.sparse.csr_array(X, copy=True), X.shape[1]
    Z.data *= np.repeat(np.sqrt(weights), np.diff(Z.indptr))
    dense, is_full = Z[:, full].toarray(), np.isin(np.arange(width), full)
    Z.data[is_full[Z.indices]] = 0
    Z.eliminate_zeros()
    crossed = Z.T @ dense
    crossed[full] = dense.T @ dense / 2
    half = scipy.sparse.csr_array(crossed)
    half = scipy.sparse.csr_array((half.data, full[half.indices], half.indptr), (width, width))
    return sparse_gram(Z, np.ones(len(weights))) + (half + half.T)


def _arrays(X: Sparse) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a kernel. Unsigned, the indices need no test of sign."""
    indices, starts = (x.view(f"u{x.itemsize}") for x in (X.indices, X.indptr))
    return X.data, indices, starts


@kernel
def _counts(indices: np.ndarray, width: int) -> np.ndarray:
    counts = np.zeros(width, np.int64)
    for j in indices:
        counts[j] += 1
    return counts


@kernel
def _sums(values: np.ndarray, indices: np.ndarray, width: int) -> np.ndarray:
    sums = np.zeros(width)
    for p in range(len(indices)):
        sums[indices[p]] += values[p]
    return sums


@kernel
def _add_pairs(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    slots: np.ndarray,
    panel: np.ndarray,
    diagonal: np.ndarray,
) -> np.ndarray:
    """Add each pair to `panel`, in one order. Returns the rows that have several rare entries.

    The square of a row's only rare entry goes to `diagonal`.
    """
    longest = 0
    for i in range(len(weights)):
        longest = max(longest, int(np.int64(starts[i + 1] - starts[i])))
    places, weighted = np.empty(longest, np.uint32), np.empty(longest)
    rare_places = np.empty(longest, np.uint64)
    crossing, found = np.empty(len(weights), np.int64), 0
    one = np.uint64(1)  # with unsigned counters, no index needs a test of its sign
    for i in range(len(weights)):
        count, rare = np.uint64(0), np.uint64(0)
        for p in range(starts[i], starts[i + 1]):
            j, x = indices[p], values[p]
            if slots[j] < 0:
                rare_places[rare] = p
                rare += one
            else:
                places[count], weighted[count] = slots[j], weights[i] * x
                count += one
                for q in range(count):
                    panel[j, places[q]] += x * weighted[q]
        for r in range(rare):
            j, x = indices[rare_places[r]], values[rare_places[r]]
            for q in range(count):
                panel[j, places[q]] += x * weighted[q]
            if rare == 1:
                diagonal[j] += weights[i] * x * x
        crossing[found] = i
        found += 1 if rare > 1 else 0
    return crossing[:found]


@kernel
def _symmetric(
    panel: np.ndarray, diagonal: np.ndarray, common: np.ndarray, slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted CSR arrays of the whole matrix. It writes into `panel`."""
    width, size = panel.shape
    for a in range(size):
        for b in range(a):
            panel[common[a], b] += panel[common[b], a]
            panel[common[b], a] = panel[common[a], b]
    starts, mirrored = np.zeros(width + 1, np.int32), np.zeros(size, np.int32)
    for j in range(width):
        if slots[j] < 0:
            count = 1 if diagonal[j] != 0 else 0
            for a in range(size):
                count += panel[j, a] != 0
                mirrored[a] += panel[j, a] != 0
            starts[j + 1] = count
    for a in range(size):
        for b in range(size):
            mirrored[a] += panel[common[a], b] != 0
        starts[common[a] + 1] = mirrored[a]
    for j in range(width):
        starts[j + 1] += starts[j]
    values, indices = np.empty(starts[width]), np.empty(starts[width], np.int32)
    # Row j of the panel is column j of the common rows, and so those are filled in order.
    ends = starts[:width].copy()
    for j in range(width):
        is_rare = slots[j] < 0
        owes_diagonal = is_rare and diagonal[j] != 0
        for a in range(size):
            value, k = panel[j, a], common[a]
            if value == 0:
                continue
            values[ends[k]], indices[ends[k]] = value, j
            ends[k] += 1
            if owes_diagonal and k > j:
                values[ends[j]], indices[ends[j]] = diagonal[j], j
                owes_diagonal = False
                ends[j] += 1
            if is_rare:
                values[ends[j]], indices[ends[j]] = value, k
                ends[j] += 1
        if owes_diagonal:
            values[ends[j]], indices[ends[j]] = diagonal[j], j
    return values, indices, starts
