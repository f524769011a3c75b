"""Users' arrays, checked and brought to one form without copying where that is possible."""

import contextlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from onepass_jax.core.arrays import Matrix
from onepass_jax.core.errors import InputError
from onepass_jax.core.memory import in_pieces
from onepass_jax.data import frames
from onepass_jax.data.frames import Frame
from onepass_jax.data.side_columns import group_ids
from onepass_jax.groups import encode_groups
from onepass_jax.linear.inputs.series import check_indexes

Features: TypeAlias = Any  # as users give them: a frame, a sparse matrix, or what NumPy takes
RowNumbers: TypeAlias = int | np.ndarray  # of a chunk's first row, or of each if they were mixed

_LARGEST_WEIGHT = np.float64(1e200)  # which leaves a factor of 10¹⁰⁰ for rows and losses


class Chunk(NamedTuple):
    """Checked rows. Only the values in X are yet to be looked at, by `check_finite`."""

    X: Matrix
    y: np.ndarray
    weights: np.ndarray | None = None
    first_row: RowNumbers = 0  # its place in a stream, for messages
    feature_names: list[str] | None = None
    offset: np.ndarray | None = None  # a known part of each row's score
    groups: np.ndarray | None = None  # an int64 id or a pair for each row, alike in every chunk
    buffered_targets: np.ndarray | None = None  # the distinct ones of the buffer that it came from

    @property
    def known_targets(self) -> np.ndarray:
        return self.y if self.buffered_targets is None else self.buffered_targets


def _row_number(first_row: RowNumbers, row: int) -> int:
    return first_row[row] if isinstance(first_row, np.ndarray) else first_row + row


def _check_compressed(X: scipy.sparse.sparray) -> None:
    """SciPy trusts its index arrays, and so do the kernels."""
    lines, width = X.shape if X.format == "csr" else X.shape[::-1]
    line = "row" if X.format == "csr" else "column"
    starts, stored = X.indptr, min(len(X.indices), len(X.data))
    if (
        starts.shape != (lines + 1,)
        or starts[0] != 0
        or starts[-1] > stored
        or (starts[1:] < starts[:-1]).any()
    ):
        raise InputError("X.indptr does not fit X's shape and entries. Build the matrix again.")
    indices = X.indices[: starts[-1]]
    unsigned = indices.view(f"u{indices.itemsize}")  # a negative index becomes a huge one
    limit = min(width, np.iinfo(indices.dtype).max + 1)
    if unsigned.size and max(in_pieces(lambda part: unsigned[part].max(), unsigned)) >= limit:
        at = int(np.argmax(unsigned >= limit))
        raise InputError(
            f"X has the index {indices[at]} in {line} {np.searchsorted(starts, at, 'right') - 1}, "
            f"outside 0 to {width - 1}. Correct the indices or the matrix's shape."
        )


def _sparse_matrix(X: scipy.sparse.sparray) -> Matrix:
    if X.format in ("csr", "csc"):
        _check_compressed(X)
    elif X.format == "coo":
        for name, indices, size in zip(("row", "column"), X.coords, X.shape, strict=True):
            if indices.size and not 0 <= indices.min() <= indices.max() < size:
                raise InputError(f"X has a {name} index outside 0 to {size - 1}. Correct it.")
    if X.format != "csr":
        X = X.tocsr()
        _check_compressed(X)
    if X.dtype in (np.float32, np.float64):
        return X
    return scipy.sparse.csr_array((X.data.astype(np.float64), X.indices, X.indptr), shape=X.shape)


def _frame_matrix(frame: Frame) -> Matrix:
    if not frames.is_pandas(frame) or frames.has_text(frame):
        return frames.to_numbers(frame)
    if any(dtype.kind == "c" for dtype in frame.dtypes):
        return frame.to_numpy(complex)  # to be refused as such an array is
    if all(str(dtype).startswith("Sparse") and dtype.fill_value == 0 for dtype in frame.dtypes):
        return frame.sparse.to_coo()
    if frame.dtypes.nunique() == 1 and isinstance(frame.dtypes.iloc[0], np.dtype):
        return frame.to_numpy()
    return frame.to_numpy(np.float64, na_value=np.nan)


def column_names(X: Frame) -> list[str] | None:
    """A frame's column names, if they are distinct strings."""
    names: list[Any] = frames.headings(X) if frames.is_frame(X) else [None]
    usable = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if usable else None


def _array(array: Features) -> np.ndarray:
    """Masked entries become NaN, so that they are refused and not silently used."""
    masked = np.ma.isMaskedArray(array) and np.ma.is_masked(array)
    return array.astype(np.float64).filled(np.nan) if masked else np.asarray(array)


def as_matrix(X: Features, feature_names: list[str] | None = None) -> Matrix:
    """X as a 2-D array or a sound CSR matrix. A frame's columns are picked by `feature_names`."""
    names = column_names(X)
    if names is not None and feature_names is not None and names != feature_names:
        if missing := sorted(set(feature_names) - set(names)):
            raise InputError(f"X lacks the column {missing[0]!r}, which the model uses. Add it.")
        X = frames.select(X, feature_names)
    elif names is None and frames.is_frame(X) and {*(feature_names or ())} & {*frames.headings(X)}:
        raise InputError(
            "The columns of X cannot be matched by name, as some name is repeated or is not a "
            "string. Rename or drop that column."
        )
    try:
        if frames.is_frame(X) and X.shape[1]:
            X = _frame_matrix(X)
        if not scipy.sparse.issparse(X):
            X = _array(X)
            if X.dtype.kind in "OV" and X.ndim == 2:  # Python numbers, or JAX's bfloat16
                X = X.astype(np.float64)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"X must be a table of numbers, but: {error}.") from error
    if X.ndim != 2:
        raise InputError(
            f"X must have two axes (rows, features), but has shape {X.shape}. Use "
            "X.reshape(-1, 1) for one feature, or X.reshape(1, -1) for one row."
        )
    if X.dtype.kind not in "biuf":
        raise InputError(f"X holds {X.dtype}, not real numbers. Convert or encode it first.")
    return _sparse_matrix(X) if scipy.sparse.issparse(X) else X


def as_column(name: str, values: ArrayLike, rows: int | None = None) -> np.ndarray:
    """A vector of numbers or strings with no missing entry."""
    column = _array(frames.with_named_ranges(values))
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        raise InputError(f"{name} must have one value a row, but has shape {column.shape}.")
    if rows is not None and len(column) != rows:
        raise InputError(f"X has {rows:,} rows, but {name} has {len(column):,}. Make them match.")
    if column.dtype.kind in "OT":
        items = column.tolist()
        kind = (
            str
            if any(isinstance(item, str) for item in items)
            else (int, float, np.number, np.bool_)
        )
        for row, item in enumerate(items):
            if not isinstance(item, kind):
                raise InputError(
                    f"{name} is {item!r} in row {row}, but must be all numbers or all strings. "
                    "Drop or correct that row."
                )
        column = np.array(items)
    if column.dtype.kind == "S":
        column = np.char.decode(column)
    if column.dtype.kind not in "biufU":
        raise InputError(f"{name} holds {column.dtype}. Convert it to numbers or strings.")
    return column


def refuse_rows(
    bad: np.ndarray, name: str, values: np.ndarray, first_row: RowNumbers, why: str
) -> None:
    """Raise for the first row that is `bad`, if any."""
    if bad.any():
        row = int(np.argmax(bad))
        number = _row_number(first_row, row)
        raise InputError(f"{name} is {values[row].item()!r} in row {number}, but {why}")


def _for_each_row(name: str, values: ArrayLike, rows: int) -> ArrayLike:
    """One number stands for all."""
    if isinstance(values, str):
        raise InputError(
            f"{name} is the column {values!r}, but X is not one file or frame, and so has no named "
            "columns. Give a value for each row."
        )
    array = _array(values)
    return np.full(rows, array) if array.ndim == 0 else array


class TwoWays(NamedTuple):
    """Two columns of ids to cluster by. Each is a value for every row, or a column's name."""

    first: ArrayLike
    second: ArrayLike

    @classmethod
    def of(cls, groups: Any) -> "TwoWays | None":
        """From a frame or an array of two columns, or a pair of arrays; None from anything else."""
        if isinstance(groups, cls):
            return groups
        if getattr(groups, "shape", ())[1:] == (2,):
            if frames.is_frame(groups):  # by way of NumPy, long ids would be rounded to floats
                return cls(*(groups[name] for name in frames.headings(groups)))
            return cls(groups[:, 0], groups[:, 1])
        is_pair = isinstance(groups, list | tuple) and len(groups) == 2
        return cls(*groups) if is_pair and any(map(np.ndim, groups)) else None


def as_groups(groups: ArrayLike, rows: int) -> np.ndarray:
    """An int64 id for each row, the same as a file's column would give; or a pair of them."""
    if both := TwoWays.of(groups):
        return np.column_stack([_ids(column, rows) for column in both])
    shape: tuple[int, ...] = getattr(groups, "shape", ())
    if len(shape) > 1 and shape[1] > 2:
        raise InputError(f"groups has {shape[1]} columns. Give one, or two to cluster two ways.")
    return _ids(groups, rows)


def _ids(groups: ArrayLike, rows: int) -> np.ndarray:
    groups = _for_each_row("groups", groups, rows) if isinstance(groups, str) else groups
    if getattr(groups, "shape", ())[1:] == (1,):
        groups = np.asarray(groups)[:, 0]
    with contextlib.suppress(InputError):
        if len(ids := group_ids(groups)) == rows:
            return ids
    labels, places = encode_groups(groups, rows)  # names the fault, or takes what Arrow cannot
    return group_ids([str(label) for label in labels])[places]


def as_offset(offset: ArrayLike, rows: int, first_row: int = 0) -> np.ndarray:
    """A finite number for each row. One number stands for all."""
    column = as_column("offset", _for_each_row("offset", offset, rows), rows)
    if column.dtype.kind == "U":
        raise InputError("offset holds text. Convert it to numbers.")
    why = "must be finite. Drop or correct that row; an exposure of 0 has no logarithm."
    refuse_rows(~np.isfinite(column), "offset", column, first_row, why)
    return column


def as_chunk(
    X: Features,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    *,
    first_row: int = 0,
    feature_names: list[str] | None = None,
) -> Chunk:
    check_indexes(X=X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
    names = feature_names or column_names(X)
    X, weights = as_matrix(X, feature_names), None
    if y is None:
        raise InputError("y is missing. Give a target for each row of X.")
    y = as_column("y", y, X.shape[0])
    if y.dtype.kind == "f":
        refuse_rows(~np.isfinite(y), "y", y, first_row, "must be finite. Drop or correct that row.")
    if sample_weight is not None:
        sample_weight = _for_each_row("sample_weight", sample_weight, len(y))
        weights = as_column("sample_weight", sample_weight, len(y))
        if weights.dtype.kind == "U":
            raise InputError("sample_weight holds text. Convert it to numbers.")
        bad = ~np.isfinite(weights) | (weights < 0)
        refuse_rows(bad, "sample_weight", weights, first_row, "must be finite and not negative.")
        if weights.max(initial=0) > _LARGEST_WEIGHT:
            raise InputError(
                f"sample_weight reaches {weights.max():g}, so its sums could overflow. Divide it "
                "by its largest value, which changes no result."
            )
    offset = None if offset is None else as_offset(offset, len(y), first_row)
    ids = None if groups is None else as_groups(groups, len(y))
    return Chunk(X, y, weights, first_row, names, offset, ids)


def check_finite(X: Features, first_row: RowNumbers = 0) -> None:
    """Raise for the first NaN or infinity in X. Fits call it only once a score has gone wrong."""
    sparse = scipy.sparse.issparse(X)
    values = X.data[: X.indptr[-1], None] if sparse else X
    length = max(1, 2**20 // max(1, values.shape[1]))
    for start in range(0, len(values), length):
        found = np.argwhere(~np.isfinite(values[start : start + length]))
        if len(found):
            row, column = start + found[0, 0], found[0, 1]
            value = values[row, column]
            if sparse:
                row, column = np.searchsorted(X.indptr, row, "right") - 1, X.indices[row]
            number = _row_number(first_row, int(row))
            raise InputError(
                f"X has {'NaN' if np.isnan(value) else value} in row {number}, column "
                f"{column}, counting from 0. Drop that row or fill the value in."
            ) from None


def check_width(X: Matrix, width: int) -> None:
    """A sparse matrix is as wide as its last feature, but a dense one has every column."""
    if isinstance(X, np.ndarray) and X.shape[1] != width:
        raise InputError(
            f"X has {X.shape[1]} columns and the model has {width}. Give the columns of training, "
            "in their order; or a sparse matrix, in which those that either lacks count as zero."
        )
