"""Rows as learners see them: an order into a matrix that has been checked, and not copied."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from onepass_jax.core.arrays import Array, Matrix, Sparse

TILE_ENTRIES = 2**17  # 1 MiB of float64
_SPARSE_SHARE = 0.3  # of entries not zero: a tenth of the products, each far slower than BLAS's


class Rows(NamedTuple):
    X: Matrix  # a 2-D ndarray of any real type and layout, or CSR of float32 or float64
    order: np.ndarray  # int64 row numbers of X
    y: np.ndarray  # float64, as `Loss` takes it; y[i] belongs to X[order[i]]
    weights: np.ndarray  # float64 and positive, in the same order
    offset: np.ndarray | None = None  # float64, likewise: a known part of each row's score

    @property
    def size(self) -> int:
        return len(self.order)

    @property
    def width(self) -> int:
        return self.X.shape[1]

    @property
    def sparse(self) -> bool:
        return not isinstance(self.X, np.ndarray)

    @property
    def csr(self) -> Sparse:
        """X, where it is known to be sparse."""
        assert not isinstance(self.X, np.ndarray)
        return self.X

    @property
    def array(self) -> np.ndarray:
        """X, where it is known to be dense."""
        assert isinstance(self.X, np.ndarray)
        return self.X

    @property
    def mostly_zero(self) -> bool:
        """Whether products of pairs of entries are faster one by one than by dense algebra."""
        return self.sparse and self.csr.nnz < _SPARSE_SHARE * self.X.shape[0] * self.width

    def take(self, which: slice | np.ndarray) -> "Rows":
        offset = None if self.offset is None else self.offset[which]
        return Rows(self.X, self.order[which], self.y[which], self.weights[which], offset)

    def with_matrix(self, X: Matrix) -> "Rows":
        """The same targets for a matrix that holds just these rows, in order."""
        return self._replace(X=X, order=np.arange(self.size))

    def matrix(self, dtype: DTypeLike = np.float64) -> Matrix:
        """Just these rows. It may be a view of X, so do not write to it."""
        if not isinstance(self.X, np.ndarray):
            X = scipy.sparse.csr_array(self.X[self.order], dtype=dtype)
            X.sum_duplicates()
            return X
        if self.size and (np.diff(self.order) == 1).all():
            return self.X[self.order[0] : self.order[-1] + 1].astype(dtype, copy=False)
        picked = self.X.take(self.order, 0) if self.X.flags.c_contiguous else self.X[self.order]
        return picked.astype(dtype, copy=False)

    def compressed(self) -> Sparse:
        """A copy of these rows as a float64 CSR matrix with no duplicate entries."""
        X = self.matrix()
        if not isinstance(X, np.ndarray):
            return X
        stored = X != 0
        starts = np.r_[0, np.cumsum(stored.sum(1))].astype(np.int32)
        indices = np.broadcast_to(np.arange(self.width, dtype=np.int32), X.shape)[stored]
        return scipy.sparse.csr_array((X[stored], indices, starts), shape=X.shape)

    def dense(self, width: int) -> np.ndarray:
        """These rows in float64, cut or padded to `width` columns. It may be a view of X."""
        X = self.matrix()[:, :width] if self.width > width else self.matrix()
        return padded(X if isinstance(X, np.ndarray) else X.toarray(), width, axis=1)

    def tiles(self) -> Iterator[tuple[slice, "Rows"]]:
        """Pieces small enough to copy, each with its place among these rows."""
        per_row = self.csr.nnz / max(1, self.X.shape[0]) if self.sparse else self.width
        length = max(16, int(TILE_ENTRIES / max(8, per_row)))
        for start in range(0, self.size, length):
            where = slice(start, start + length)
            yield where, self.take(where)


class DenseRows(NamedTuple, Generic[Array]):
    """A copy of some rows, each after a 1 for the intercept."""

    X: Array
    y: Array
    weights: Array
    offset: Array | None = None

    @staticmethod
    def empty(columns: int) -> "DenseRows[np.ndarray]":
        return DenseRows(np.zeros((0, columns)), np.zeros(0), np.zeros(0))

    def take(self: "DenseRows", which: slice | Array) -> "DenseRows[Array]":
        return DenseRows._make(None if array is None else array[which] for array in self)

    def scores(self: "DenseRows", theta: Array) -> Array:
        """Xθ plus each row's offset, for θ of shape (columns,) or (columns, outputs)."""
        z = self.X @ theta
        return z if self.offset is None else (z.T + self.offset).T

    def followed_by(self: "DenseRows", other: "DenseRows[np.ndarray]") -> "DenseRows[np.ndarray]":
        if not len(self.y):
            return other
        return DenseRows._make(map(_joined, zip(self, other, strict=True)))


def _joined(parts: Sequence[Any]) -> np.ndarray | None:
    """The arrays end to end, for a field that all rows have or none has."""
    return None if all(part is None for part in parts) else np.concatenate(parts)


def padded(array: np.ndarray, length: int, axis: int = 0, fill: float = 0.0) -> np.ndarray:
    """`array`, extended with `fill` if it is shorter than `length` along `axis`."""
    if array.shape[axis] >= length:
        return array
    shape = (*array.shape[:axis], length, *array.shape[axis:][1:])
    larger = np.full(shape, fill, array.dtype)  # np.pad takes ten times as long on a small array
    larger[tuple(map(slice, array.shape))] = array
    return larger


def less_offsets(rows: Rows, offsets: np.ndarray) -> Rows:
    """With `offsets` taken off the first columns. Sparse rows stay sparse."""
    if not len(offsets):
        return rows
    width, moved = max(rows.width, len(offsets)), np.flatnonzero(offsets)
    if not rows.sparse:
        return rows.with_matrix(rows.dense(width) - padded(offsets, width))
    X, starts = rows.compressed(), np.arange(rows.size + 1) * len(moved)
    X.resize((rows.size, width))
    shift = (np.tile(offsets[moved], rows.size), np.tile(moved, rows.size), starts)
    return rows.with_matrix(X - scipy.sparse.csr_array(shift, shape=X.shape))


def first_reaching(rows: Rows, column: int) -> int:
    """The place of the first row with an entry at `column` or beyond, else the number of rows."""
    for where, tile in rows.tiles() if rows.width > column else ():
        reaching = (tile.matrix()[:, max(column, 0) :] != 0).sum(1)
        if reaching.any():
            return where.start + int(np.argmax(reaching > 0))
    return rows.size


def float_type(X: Matrix) -> type:
    return np.float32 if X.dtype == np.float32 else np.float64


def read_only(array: np.ndarray) -> np.ndarray:
    """Numba compiles anew for read-only arrays (JAX's, pandas'), so it is given only those."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def csr_arrays(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For a kernel: values, indices, row starts and order. Unsigned, they need no test of sign."""
    X = rows.csr
    indices = read_only(X.indices).view(f"u{X.indices.itemsize}")
    starts = read_only(X.indptr.astype(X.indices.dtype, copy=False)).view(indices.dtype)
    return read_only(X.data), indices, starts, rows.order


def kernel_targets(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a kernel: y, weights and offset. The last is empty if the rows have none."""
    return rows.y, rows.weights, np.zeros(0) if rows.offset is None else rows.offset


def concatenate(parts: list[Rows]) -> Rows:
    """A copy of all the rows, as wide as the widest."""
    width = max(part.width for part in parts)
    matrices: list[Any] = [part.matrix(float_type(part.X)) for part in parts]
    if any(part.sparse for part in parts):
        matrices = [scipy.sparse.csr_array(X) for X in matrices]
        for X in matrices:
            X.resize((X.shape[0], width))
        X = scipy.sparse.vstack(matrices, format="csr")
    else:
        X = np.concatenate([padded(X, width, axis=1) for X in matrices])
    y = np.concatenate([part.y for part in parts])
    weights = np.concatenate([part.weights for part in parts])
    return Rows(X, np.arange(len(y)), y, weights, _joined([part.offset for part in parts]))


def used_columns(X: Sparse) -> tuple[np.ndarray, Sparse]:
    """The columns in which a CSR matrix has entries, and the matrix of just those."""
    columns, indices = np.unique(X.indices, return_inverse=True)
    arrays = (X.data, indices.astype(X.indices.dtype), X.indptr)
    return columns, scipy.sparse.csr_array(arrays, shape=(X.shape[0], len(columns)))


class PackedRows(NamedTuple):
    """Rows as the plain arrays of a CSR matrix, which can be stored."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    width: int
    y: np.ndarray
    weights: np.ndarray
    dense: bool | None = None  # whether to unpack them dense, as those kernels round differently
    offset: np.ndarray | None = None

    @classmethod
    def of(cls, rows: Rows, dense: bool | None = None) -> Self:
        X = scipy.sparse.csr_array(rows.matrix(float_type(rows.X)))
        return cls(
            X.data, X.indices, X.indptr, rows.width, rows.y, rows.weights, dense, rows.offset
        )

    def unpacked(self) -> Rows:
        size = len(self.y)
        X = scipy.sparse.csr_array((self.data, self.indices, self.indptr), shape=(size, self.width))
        X.check_format(full_check=True)
        offset = None if self.offset is None else self.offset.reshape(size)
        X = X.toarray() if self.dense else X
        return Rows(X, np.arange(size), self.y, self.weights.reshape(size), offset)
