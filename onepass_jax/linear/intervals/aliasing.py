"""Leaving out each column that is a linear combination of earlier ones, as R's `lm` does.

A move of θ along the null space of the rows changes no score. One such move sets the weights of the
aliased columns to 0, and the others are then those of a fit without them. The intercept counts as
the first column. With `intervals_for`, those not named come first too, as fixest's factors do.
"""

from typing import NamedTuple

import numpy as np

from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.intervals import bread
from onepass_jax.linear.intervals.sandwich import Sandwich

# All these are for columns that are centred, and scaled to give H a unit diagonal.
_WEAK = 1e-6  # an eigenvalue of H, under which the rows are asked whether its direction is null
_ROUNDING = 1e-13  # of such an eigenvalue
_RESIDUALS = (1e-6, 1e-10)  # that a dependence may leave: among float32 columns, and float64 ones
_INVOLVED = 1e-4  # a column's least part in a dependence
_HARMLESS = 25  # the χ² of the change to the scores, for each column that is left out


class Aliasing(NamedTuple):
    is_aliased: np.ndarray  # for each column that is shown
    contrasts: np.ndarray  # the weights that are left, as sums of those of the centred columns
    move: np.ndarray  # to add to the θ of the centred columns


def left_out(sandwich: Sandwich, shown: np.ndarray) -> Aliasing:
    """Which of the columns `shown` to leave out, and what that does to the others."""
    contrasts, hessian = bread.uncentring(sandwich, shown), sandwich.hessian_of_columns()
    theta = sandwich.sums.theta.reshape(sandwich.columns, -1)
    sizes = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1))
    directions, residuals = _residuals(
        sandwich, _weak_directions(sandwich, contrasts, sizes), sizes
    )
    scaled = contrasts / sizes
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True)
    for tolerance in _RESIDUALS:
        null = directions[:, residuals < tolerance]
        is_aliased = _last_involved(scaled @ null, np.argsort(-shown))
        # A column of `shifts` adds 1 to the weight of one aliased column, and 0 to the others'.
        lengths = np.linalg.norm(contrasts[is_aliased] / sizes, axis=1)
        shifts = null @ np.linalg.pinv(scaled[is_aliased] @ null) / lengths / sizes[:, None]
        move = -shifts @ (contrasts[is_aliased] @ theta)
        if _is_harmless(sandwich, move, int(is_aliased.sum())):
            contrasts = contrasts - contrasts @ shifts @ contrasts[is_aliased]
            contrasts[is_aliased] = 0
            # The rounding that is left on a constant column would count as depending on it.
            contrasts[:, shown[is_aliased & (hessian.diagonal()[shown] == 0)]] = 0
            return Aliasing(is_aliased, contrasts, move)
    return Aliasing(np.zeros(len(shown), bool), contrasts, np.zeros_like(theta))


def _weak_directions(sandwich: Sandwich, contrasts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Orthonormal moves of the scaled weights, whose span holds the null space that matters."""
    hessian, first = sandwich.hessian_of_columns(), int(not sandwich.settings.fit_intercept)
    if sandwich.settings.l2:  # the penalty tells apart all but the constant columns
        empty = np.flatnonzero((hessian.diagonal() == 0) & contrasts.any(axis=0))
        return (np.arange(len(sizes))[:, None] == empty).astype(float)
    hessian, sizes = hessian[first:, first:], sizes[first:]
    if sandwich.is_wide:
        loss = Loss(sandwich.loss.scalar)
        rows, reaches = bread.solved_by_column(hessian, 0 * sizes, contrasts[:, first:], loss)
        weak = np.linalg.qr((rows[reaches] * sizes).T)[0]
    else:
        values, vectors = np.linalg.eigh(hessian / np.outer(sizes, sizes))
        weak = vectors[:, values < _WEAK]
    return np.pad(weak, [(first, 0), (0, 0)])


def _residuals(
    sandwich: Sandwich, weak: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The span of `weak` by its principal directions, and how far each moves a typical score.

    H alone cannot tell. It squares a residual, and it is blind to rows where the loss has no
    curvature left, such as those of a category with one class only. So rows are looked at too.
    """
    hessian, moves = sandwich.hessian_of_columns(), weak / sizes[:, None]
    values, vectors = np.linalg.eigh(moves.T @ (hessian @ moves))
    root, count = np.zeros((0, len(values))), 0
    for X in sandwich.rows_at_hand():
        root = np.asarray(np.linalg.qr(np.vstack([root, X @ moves]), mode="r"))
        count += X.shape[0]
    of_hessian = (vectors * np.sqrt(np.where(values > _ROUNDING, values, 0))).T
    both = np.vstack([root * sizes[0] / np.sqrt(max(count, 1)), of_hessian])
    _, residuals, turn = np.linalg.svd(both, full_matrices=False)
    return weak @ turn.T, residuals


def _last_involved(parts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Which columns are the last of some dependence, given their `parts` in a basis of those."""
    is_last, used = np.zeros(len(parts), bool), np.zeros((0, parts.shape[1]))
    for j in order:
        rest = parts[j] - used @ parts[j] @ used
        rest -= used @ rest @ used  # the first pass leaves rounding errors along `used`
        if (length := np.linalg.norm(rest)) > _INVOLVED:
            is_last[j], used = True, np.vstack([used, rest / length])
    return is_last


def _is_harmless(sandwich: Sandwich, move: np.ndarray, count: int) -> bool:
    """Whether the scores change by no more than noise.

    The powers of a year agree to 8 digits, and yet the fit may rest on how they differ.
    """
    sums, squares, rows = sandwich.sums, 0.0, 0
    for X in sandwich.rows_at_hand():
        squares, rows = squares + float(np.square(X @ move).sum()), rows + X.shape[0]
    curvature = float(sandwich.hessian_of_columns()[0, 0])
    rounding = 1e-12 * sums.theta @ (sums.hessian @ sums.theta)  # all there is in an exact fit
    change = squares / max(rows, 1) * curvature
    noise = sums.square_slope * sums.mass / sums.rows
    return bool(change * curvature <= _HARMLESS * count * noise + abs(rounding) * curvature)
