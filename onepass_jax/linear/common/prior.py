"""The default penalty: a normal prior on each weight, in the unit of its column.

It adds Σ precision·w²/2 to the sum of the losses, so beside their mean it fades as 1/n. A column's
unit comes from the first rows, or else from its first entry that is not zero. `LinearModel.l2`
states the rule.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse

from onepass_jax.core.arrays import Sparse
from onepass_jax.core.losses import Proportion, ScalarLoss
from onepass_jax.linear.common.learner import first_intercept
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows, used_columns
from onepass_jax.linear.settings import Settings

_SCORE_VARIANCE = 2.5**2  # for one unit of a column
_MOST_SPREAD = 100  # a column's variance over its typical squared distance: the rest is outliers
# A variance counts as at most so many times the part that the other columns leave unexplained.
# Else the prior would flatten what a year and its square tell apart.
_MOST_INFLATION = 10
_MOST_COMPARED = 200  # columns, which then takes a few hundredths of a second
_COLLINEAR = 1e-11  # a singular value, over the largest, that is only rounding
# Rows are text if they use this many columns, and a twentieth of them have over so many entries in
# columns that at most this share of the rows have; or so many more than twice the usual number.
_TEXT_COLUMNS, _TEXT_ENTRIES, _RARE_SHARE = 200, 8, 0.01
# A column is common if this share of the rows have it. `correction` needs so many other columns.
_COMMON_SHARE, _MANY_LEVELS = 0.05, 20
_PINNED, _LOOSE = 1e5, 1e-4  # precisions, over the rows' curvature and over the prior's
# A weight w pulls by at most this over w, so by half a standard error if it is 4 of them.
_TAIL = 2.0
_CROWDED_NOISE = 1e-2  # of the target's variance: far above rounding, and below most real noise
_SETTLED = 1.5  # the factor within which a precision does not follow a new answer
MOST_TRIALS = 30  # of following the answer. A guard only: it settles in a few

Solver = Callable[[np.ndarray], Callable[[np.ndarray], np.ndarray]]


class _Spreads(NamedTuple):
    """Of each column."""

    variance: np.ndarray
    differing: np.ndarray  # the share of rows that lack its usual value: 1 if it has none


def _sparse_spreads(X: Sparse, shares: np.ndarray) -> _Spreads:
    """For columns whose usual value is 0. `shares` are the rows' weights over their sum."""
    each = np.repeat(shares, np.diff(X.indptr))
    filled, mean, square, logs = (
        np.bincount(X.indices, each * values, X.shape[1])
        for values in (1, X.data, X.data**2, np.log(abs(X.data)))
    )
    limit = _MOST_SPREAD * filled * np.exp(2 * logs / filled)
    return _Spreads(np.minimum(square - mean**2, limit), filled)


def _dense_spreads(X: np.ndarray, shares: np.ndarray) -> _Spreads:
    """For columns that are not constant."""
    low, median, high = (shares @ (value == X) for value in np.quantile(X, [0, 0.5, 1], axis=0))
    differing = 1 - np.max([low, median * (median > 0.5), high], axis=0)
    distances = np.sort(abs(X - np.median(X, axis=0)), axis=0)
    middle = len(X) - 1 - np.count_nonzero(distances, axis=0) // 2
    limit = _MOST_SPREAD * differing * distances[middle, np.arange(X.shape[1])] ** 2
    X = X - shares @ X
    variance = shares @ X**2
    if 1 < X.shape[1] <= min(_MOST_COMPARED, len(X) / 3) and variance.all():
        unexplained = 1 / _inflation(X * np.sqrt(shares[:, None] / variance))
        limit = np.minimum(limit, _MOST_INFLATION * unexplained * variance)
    return _Spreads(np.minimum(variance, limit), differing)


def _inflation(X: np.ndarray) -> np.ndarray:
    """The variance inflation factors of columns of length 1. Exact relations do not count."""
    squares, axes = np.linalg.eigh(X.T @ X)
    if squares[0] < 1e-10:  # the products have lost its digits
        _, values, axes = np.linalg.svd(X, full_matrices=False)
        kept = values > _COLLINEAR * values[0]
        squares, axes = values[kept] ** 2, axes[kept].T
    return axes**2 @ (1 / squares)


def _is_text(X: Sparse) -> bool:
    """For rows with no empty column."""
    if X.shape[1] < _TEXT_COLUMNS:
        return False
    counts = np.bincount(X.indices)
    is_rare = (counts <= max(1, _RARE_SHARE * X.shape[0])) & (2 * counts < X.shape[0])
    ends = np.r_[0, np.cumsum(is_rare[X.indices])][X.indptr]
    lengths = np.diff(X.indptr)
    surplus = np.maximum(np.diff(ends), lengths - 2 * np.median(lengths))
    return bool(np.quantile(surplus, 0.95) > _TEXT_ENTRIES)


def _score_has_unit(loss: ScalarLoss) -> bool:
    """Whether the score is in y's unit."""
    return not loss.classifies and (loss.is_quadratic or loss.has_straight_sides)


def _dispersion(loss: Loss, head: Rows, shares: np.ndarray) -> float:
    """A bound on the noise's variance, from a model with no features. The losses scale with it."""
    if loss.scalar.classifies:
        return 1.0
    z = np.full(head.size, first_intercept(loss, head, least_mean=1e-30))
    z = loss.scalar.capped(z if head.offset is None else z + head.offset)
    bend = float(shares @ loss.scalar.curvature(z, head.y))
    most = bend if loss.scalar.needs_start else 1.0  # amounts have a unit, and counts have none
    found = float(shares @ loss.scalar.slope(z, head.y) ** 2) / bend
    return min(found, most) if found > 1e-20 * most else most


@dataclasses.dataclass
class Prior:
    """For weights that are divided by their mean in the first rows."""

    columns: np.ndarray  # the features that have a unit of their own
    precision: np.ndarray  # of each one's weight, before `noise`; 0 if it was constant at first
    since: np.ndarray  # the number of rows before the one that showed its unit
    shared: float  # the precision of all the other features, which is 0 in a table
    later: float  # in a table, a later feature's precision over the square of its first entry
    full: int  # the number of features that are mostly not zero
    crowded: float  # what their precision gains where they outnumber the rows, as a multiple
    repeats: float  # the number of observations that a row stands for
    common: np.ndarray  # the features that `correction` frees from the others' prior
    target_variance: float = 0.0  # for least squares, whose noise the fit itself tells
    noise: float = 1.0  # its variance over that of the target
    squares: np.ndarray | None = None  # of the common features' weights, in the answer so far
    rows: int = 0  # that were looked at

    @classmethod
    def of(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        """From the first rows, whose squares must be finite."""
        scalar, shares, X = (
            loss.scalar,
            head.weights / head.weights.sum(),
            scipy.sparse.csr_array(head.compressed()),
        )
        X.eliminate_zeros()
        used, X = used_columns(X)
        filled = np.bincount(X.indices, np.repeat(shares, np.diff(X.indptr)), len(used))
        is_full = filled > 0.501
        dense, sparse = X[:, is_full].toarray(), X[:, ~is_full]
        varies = (dense != dense[0]).any(0)
        columns = [used[is_full][~varies], used[is_full][varies]]
        spreads = [_dense_spreads(dense[:, varies], shares)]
        row_square = 0.0
        if _is_text(X):
            squares = scipy.sparse.csr_array(sparse).power(2).sum(1)
            row_square = float(np.median(squares[squares > 0]))
        else:
            columns.append(used[~is_full])
            spreads.append(_sparse_spreads(sparse, shares))
        variance, differing = map(np.concatenate, zip(*spreads, strict=True))

        # Where a weight can run off for want of rows, an indicator counts as it is. Elsewhere it
        # counts by its variance, so that a large factor is absorbed as it is with no penalty.
        may_run_off = scalar.classifies or scalar.has_endless_tail
        units = variance / np.maximum(differing, 1e-12) if may_run_off else variance
        are_counts = settings.frequency_weights or isinstance(scalar, Proportion)
        repeats = max(1.0, float(head.weights.mean())) if are_counts else 1.0
        # A whole row moves a score in y's unit by one standard deviation of y at most.
        target_variance, whole_row = 0.0, 1.0
        if _score_has_unit(scalar):
            y = head.y if head.offset is None else head.y - head.offset
            spread, whole_row = float(shares @ (y - shares @ y) ** 2), _SCORE_VARIANCE
            dispersion = 1.0 if scalar.is_quadratic else scalar.dispersion / (spread or np.inf)
            dispersion, target_variance = min(dispersion, 1) or 1.0, spread * scalar.is_quadratic
        else:
            dispersion = _dispersion(loss, head, shares)
        is_common = is_full if row_square else (filled > _COMMON_SHARE) & may_run_off
        strength, count = dispersion / _SCORE_VARIANCE / repeats, sum(map(len, columns))
        return cls(
            columns=np.concatenate(columns).astype(np.int64),
            precision=strength * np.r_[np.zeros(count - len(units)), units],
            since=np.zeros(count, np.int64),
            shared=strength * whole_row * row_square,
            later=strength if may_run_off else strength / head.size,
            full=int(is_full.sum()),
            crowded=whole_row * int(varies.sum()),
            repeats=repeats,
            common=used[is_common].astype(np.int64),
            target_variance=target_variance,
        )

    def look_at(self, rows: Rows) -> None:
        """Take the unit of each feature that these rows, which come next, are the first to have."""
        before, self.rows = self.rows, self.rows + rows.size
        if self.shared or np.count_nonzero(self.columns < rows.width) == rows.width:
            return
        is_new = np.ones(rows.width, bool)
        is_new[self.columns[self.columns < rows.width]] = False
        found = [(self.columns, self.precision, self.since)]
        for where, tile in rows.tiles():
            places, columns, entries = _entries_in(tile, is_new)
            columns, first = np.unique(columns, return_index=True)
            squares = np.square(entries[first], dtype=float)
            found.append((columns, self.later * squares, before + where.start + places[first]))
            is_new[columns] = False
            if not is_new.any():
                break
        self.columns, self.precision, self.since = map(np.concatenate, zip(*found, strict=True))

    def after(self, rows: int, width: int) -> np.ndarray:
        """The precision of each of `width` features, once there have been so many rows."""
        own = self.precision * (self.since < max(rows, 1))
        # With too few rows to tell the full columns apart, they share one prior, as words do.
        own[: self.full] *= 1 + self.crowded * self._crowding(rows)
        precision, inside = np.full(width, self.shared), self.columns < width
        precision[self.columns[inside]] = own[inside]
        return precision

    def _crowding(self, rows: int) -> float:
        """Near 1 while the full columns outnumber the rows, and soon after near 0."""
        return 1 / (1 + (rows * self.repeats / max(self.full, 1)) ** 8)

    def _common_rows(self, theta: np.ndarray) -> np.ndarray:
        return 1 + self.common[self.common < len(theta) - 1]

    def _squares_in(self, theta: np.ndarray) -> np.ndarray | None:
        if self.target_variance:  # the noise is then small wherever a weight is large
            return None
        return (theta[self._common_rows(theta)] ** 2).mean(1, keepdims=True)

    def penalty(self, precision: np.ndarray, theta: np.ndarray | None = None) -> np.ndarray:
        """For each row of θ, given the features' `precision` in θ's coordinates.

        A common feature's prior gives way to a large weight, as Student's does: to that in `theta`,
        or else in the answer that it last followed.
        """
        penalty = np.r_[0, self.noise * precision][:, None]
        squares = self.squares if theta is None else self._squares_in(theta)
        if squares is not None:
            rows = self._common_rows(penalty)[: len(squares)]
            penalty[rows] /= 1 + penalty[rows] * squares * self.repeats / _TAIL
        return penalty

    def correction(
        self, theta: np.ndarray, penalty: np.ndarray, mass: float, solver: Solver
    ) -> np.ndarray:
        """The move from the penalised optimum θ that frees the common features of the rare ones.

        Each level of a large factor is shrunk a little, and a feature that goes with the levels
        makes up for it: a bias that more levels do not lessen. So the common features are moved to
        where their slope is zero once the rare ones are profiled out, and the rare ones follow. A
        feature that the levels absorb has no such slope, and stays.

        `solver(p)` multiplies by the inverse of the losses' Hessian plus diag(p).
        """
        own, common = np.zeros_like(penalty), self._common_rows(theta)
        own[common] = penalty[common]
        rare = penalty - own
        if not own.any() or np.count_nonzero(rare) < _MANY_LEVELS:
            return np.zeros_like(theta)
        # The move has a prior of its own, with a standard deviation of 1 on the score.
        loose = _SCORE_VARIANCE * own + _LOOSE * rare
        profiled = solver(loose)
        move = profiled(rare * theta)
        move = move - profiled(loose * move)  # less the part that only the priors decide
        pins = _PINNED * mass * self.repeats * own / self.noise
        return solver(pins + rare)(pins * move)

    def follows(
        self, precision: np.ndarray, theta: np.ndarray, mean_cost: float, rows: int
    ) -> bool:
        """Adapt to an answer for so many rows, if the penalty changes much. Returns whether it did.

        The noise of least squares is told from its cost. Where the weights outnumber the rows that
        can vanish, and rounding would then choose among the exact fits, so it has a floor.
        """
        if self.target_variance:
            least = max(1e-12, _CROWDED_NOISE * self._crowding(rows))
            noise = float(np.clip(2 * mean_cost / self.target_variance, least, 1))
            has_moved = max(noise / self.noise, self.noise / noise) > _SETTLED
            self.noise = noise if has_moved else self.noise
            return has_moved
        if not len(self.common):
            return False
        old, new = self.penalty(precision), self.penalty(precision, theta)
        has_moved = bool((np.maximum(old, new) > _SETTLED * np.minimum(old, new)).any())
        self.squares = self._squares_in(theta) if has_moved else self.squares
        return has_moved

    def forget_answers(self) -> None:
        """Before new rows, so that an answer on the way changes no later one."""
        self.noise, self.squares = 1.0, None


def _entries_in(rows: Rows, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the column and the value of each entry in the `wanted` columns, row by row."""
    if not rows.sparse:
        columns = np.flatnonzero(wanted)
        X = rows.array[np.ix_(rows.order, columns)]
        places, among = np.nonzero(X)
        return places, columns[among], X[places, among]
    X = rows.compressed()
    at = np.flatnonzero(wanted[X.indices] & (X.data != 0))
    return np.searchsorted(X.indptr, at, "right") - 1, X.indices[at], X.data[at]
