"""Columns so nearly collinear that sums of their products cannot tell them apart.

The powers of a year are such. They are centred and turned onto their principal axes before any
product is taken. A rotation leaves ‖w‖, and so the penalty `l2`, as it is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from onepass_jax.linear.common import products
from onepass_jax.linear.common.design import MOST_DENSE, AnyMatrix
from onepass_jax.linear.common.learner import HEAD_ROWS
from onepass_jax.linear.common.rows import Rows

# Of a column's length, the part that the others do not explain. Products keep only its square, in
# which Newton's damping of 10⁻¹¹ must be small. Under `_ROUNDING`, the column is truly collinear.
_NEARLY, _ROUNDING = 1e-4, 1e-13
_MOST_COLUMNS = 200  # that are factorised, which then takes a few hundredths of a second

_LONGEST = 100  # rows


class Rotation(NamedTuple):
    columns: np.ndarray
    axes: np.ndarray  # an orthogonal matrix, with a row for each of the columns

    def matrix(self, size: int, first: int = 0) -> AnyMatrix:
        """What turns rows of `size` entries, of which the features begin at place `first`."""
        places, others = first + self.columns, np.ones(size)
        others[places] = 0
        at = np.repeat(places, len(places)), np.tile(places, len(places))
        turned = scipy.sparse.csr_array((self.axes.ravel(), at), shape=(size, size))
        return scipy.sparse.csr_array(turned + scipy.sparse.diags_array(others))

    def of_rows(self, X: AnyMatrix) -> AnyMatrix:
        """Turn the rows of X, in place if it is dense."""
        if not isinstance(X, np.ndarray):
            return (X @ self.matrix(X.shape[1])).sorted_indices()
        X[:, self.columns] = X[:, self.columns] @ self.axes
        return X

    def undone(self, theta: np.ndarray) -> np.ndarray:
        """Turn θ back to the columns as they were given, in place."""
        theta[1 + self.columns] = self.axes @ theta[1 + self.columns]
        return theta

    def of_precision(self, precision: np.ndarray) -> np.ndarray:
        """From a prior's precision for each feature to that along each axis, in place."""
        precision[self.columns] = precision[self.columns] @ self.axes**2
        return precision

    def after(self, first: "Rotation | None") -> "Rotation":
        """The rotation that is `first`, and then this."""
        if first is None:
            return self
        columns = np.union1d(first.columns, self.columns)
        both = self.of_rows(first.of_rows(np.eye(1 + columns[-1])[columns]))
        return Rotation(columns, both[:, columns])


def principal_axes(X: np.ndarray) -> np.ndarray:
    """By Jacobi's method, which finds the small ones accurately, however unlike the units are."""
    return scipy.linalg.lapack.dgejsv(X, joba=0, jobu=3, jobv=0, jobr=0)[2]


def basis_for(rows: Rows, centre: bool) -> tuple[np.ndarray, Rotation | None]:
    """What to take off the columns, which is 0 unless `centre`; and then how to turn them."""
    offsets = products.far_offsets(rows) * centre
    return offsets, rotation_for(rows, offsets, centre)


def _telling(rows: Rows) -> Rows:
    """Rows from all over, and the longest: a placeholder in several columns ties them together."""
    if rows.size <= HEAD_ROWS:
        return rows
    tiles: Iterator[AnyMatrix] = (tile.matrix() for _, tile in rows.tiles())
    lengths = np.concatenate([(X**2).sum(1) for X in tiles])
    spaced = np.arange(HEAD_ROWS) * rows.size // HEAD_ROWS
    return rows.take(np.r_[spaced, np.argpartition(lengths, -_LONGEST)[-_LONGEST:]])


def _most_correlated(unit: np.ndarray, count: int) -> np.ndarray:
    """Of columns of length 1, the places of those that are nearest to another, in rising order."""
    rough = unit.astype(np.float32)
    cosines = abs(rough.T @ rough)
    np.fill_diagonal(cosines, 0)
    return np.sort(np.argsort(-cosines.max(0), kind="stable")[:count])


def rotation_for(rows: Rows, offsets: np.ndarray, centre: bool) -> Rotation | None:
    """It sets the `offsets` of the columns that it turns, which are mostly not zero."""
    spaced = rows.take(slice(None, None, -(-rows.size // HEAD_ROWS))).compressed()
    used, counts = np.unique(spaced.indices[spaced.data != 0], return_counts=True)
    columns = used[counts > spaced.shape[0] / 2]
    if len(columns) < 2:
        return None
    X = _telling(rows).matrix()[:, columns]
    X = X if isinstance(X, np.ndarray) else X.toarray()
    varies = (X[0] != X).any(0)
    columns, X = columns[varies], X[:, varies]
    most = min(_MOST_COLUMNS, len(X) // 2)
    if most < 2 or not 1 < len(columns) <= MOST_DENSE:
        return None
    # The origin is a row, as it obeys any relation between the columns; and not a mean, which one
    # outlier would drag away. Of the first few rows it is the one nearest their medians.
    some, lengths = X[:15], np.linalg.norm(X, axis=0)
    origin = some[(abs(some - np.median(some, axis=0)) / lengths).sum(1).argmin()] * centre
    X = X - origin
    spreads = np.linalg.norm(X, axis=0)
    if not (spreads.all() and np.isfinite(lengths).all()):  # their squares leave float64's range
        return None
    unit = X / spreads
    if len(columns) > most:
        kept = _most_correlated(unit, most)
        X, unit = X[:, kept], unit[:, kept]
        columns, origin, lengths = columns[kept], origin[kept], lengths[kept]
    if np.linalg.eigvalsh(unit.T @ unit)[0] > _NEARLY**2:
        return None
    # Rounding is in proportion to a column's length before centring.
    triangle, pivots = scipy.linalg.qr(X / lengths, mode="r", pivoting=True)
    independent = np.sort(pivots[abs(np.diag(triangle)) > _ROUNDING])
    unexplained = 1 / np.linalg.norm(np.linalg.pinv(unit[:, independent], rcond=0), axis=1)
    tangled = independent[unexplained < _NEARLY]
    if len(tangled) < 2:
        return None
    offsets[columns[tangled]] = origin[tangled]
    return Rotation(columns[tangled], principal_axes(X[:, tangled]))
