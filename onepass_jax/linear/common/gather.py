"""Copying sparse rows in the order of learning, each after a 1 for the intercept."""

import numpy as np
import scipy.sparse

from onepass_jax.compiled.compiler import kernel
from onepass_jax.compiled.prefetch import prefetch_rows
from onepass_jax.core.arrays import Sparse
from onepass_jax.linear.common.rows import Rows, csr_arrays


def with_ones(rows: Rows, columns: int) -> Sparse:
    """(1, X) in float64, cut or padded to `columns`. It stores no zero and no duplicate."""
    if not (rows.sparse and rows.csr.has_canonical_format):
        rows = rows.with_matrix(rows.compressed())
    X = scipy.sparse.csr_array(_gather(*csr_arrays(rows), columns - 1), shape=(rows.size, columns))
    X.has_canonical_format = True  # which saves SciPy a look at every entry
    return X


@kernel
def _gather(
    values: np.ndarray, indices: np.ndarray, starts: np.ndarray, order: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    room = len(order)
    for row in order:
        room += int(np.int64(starts[row + 1] - starts[row]))
    data, columns = np.empty(room), np.empty(room, np.int32)
    ends, count = np.zeros(len(order) + 1, np.int32), 0
    for i, row in enumerate(order):
        prefetch_rows(values, indices, starts, order, i)
        data[count], columns[count] = 1.0, 0
        count += 1
        for p in range(starts[row], starts[row + 1]):
            data[count], columns[count] = values[p], indices[p] + 1
            count += (values[p] != 0) & (np.int64(indices[p]) < width)
        ends[i + 1] = count
    return data[:count], columns[:count], ends
