"""The optimum of a softmax regression, and its Hessian."""

import itertools

import numpy as np
import scipy.special

from onepass_jax.core.errors import InputError
from onepass_jax.problems.truth.flat import pseudo_inverse
from onepass_jax.theory import work

# Towards a separable class, a Newton step adds 1 to a margin. After 25, rounding would hide that.
_ITERATIONS, _ITERATIONS_WITH_PENALTY = 25, 100
_SETTLED = 1e-5  # the most that the last Newton step moves any score
_LEAST_WEIGHT = 1e-4  # times the mean: together, lighter rows hold less than this share of H
_ROWS_AT_ONCE = 8192
_NO_MINIMUM = "The loss has no minimum: it falls for ever, as {}. Add a penalty, or raise l2."


def softmax_optimum(
    x: np.ndarray, targets: np.ndarray, l2: np.ndarray, gram: np.ndarray, null: np.ndarray
) -> np.ndarray:
    """By Newton's method with conjugate gradients, which forms no Hessian.

    Args:
        x: The inputs.
        targets: One-hot rows.
        l2: The penalty of each input.
        gram: X'X/n.
        null: The null space of `gram` + diag(l2).
    """
    if not l2.any():
        _refuse_a_separating_column(x, targets)
    w, l2 = np.zeros((x.shape[1], targets.shape[1])), l2[:, None]
    scores = np.zeros(targets.shape)

    def value(scores: np.ndarray, w: np.ndarray) -> float:
        losses = -np.sum(scipy.special.log_softmax(scores, axis=1) * targets, axis=1)
        return losses.mean() + np.sum(l2 * w**2) / 2

    for _ in range(_ITERATIONS_WITH_PENALTY if l2.any() else _ITERATIONS):
        chances = scipy.special.softmax(scores, axis=1)
        gradient = ((chances - targets).T @ x).T / len(x) + l2 * w
        typical = np.mean(chances * (1 - chances)) * gram + np.diag(l2[:, 0])
        step = _newton_step(x, chances, l2, gradient, pseudo_inverse(typical, null))
        moves, before, length = x @ step, value(scores, w), 1.0
        if np.abs(moves).max() <= _SETTLED:
            return w + step
        while value(scores + length * moves, w + length * step) > before * (1 + 1e-13):
            length /= 2
        w, scores = w + length * step, scores + length * moves
    raise InputError(_NO_MINIMUM.format("some classes are separable"))


def softmax_hessian(
    x: np.ndarray, chances: np.ndarray, l2: np.ndarray, rough: bool = False
) -> np.ndarray:
    """A sum over pairs of classes. With `rough`, in float32 and without the lightest rows."""
    (rows, width), classes = x.shape, chances.shape[1]
    x = x.astype(np.float32) if rough else x
    hessian = np.zeros((width, classes, width, classes), x.dtype)
    for a, b in itertools.combinations(range(classes), 2):
        weights, block = chances[:, a] * chances[:, b] / rows, np.zeros((width, width))
        kept = np.flatnonzero(weights >= rough * _LEAST_WEIGHT * weights.mean())
        for part in np.array_split(kept, len(kept) // _ROWS_AT_ONCE + 1):
            scaled = x[part] * np.sqrt(weights[part, None]).astype(x.dtype)
            block += scaled.T @ scaled
        work.count(len(kept))
        hessian[:, a, :, b] = hessian[:, b, :, a] = -block
        hessian[:, a, :, a] += block
        hessian[:, b, :, b] += block
    hessian = hessian.reshape(width * classes, -1)
    hessian[np.diag_indices_from(hessian)] += l2.repeat(classes)
    return hessian


def _product(x: np.ndarray, chances: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """The Hessian of the mean loss, with no penalty, times a d × k matrix."""
    work.count(len(x))
    pulls = chances * (x @ vector)
    pulls -= chances * pulls.sum(axis=1, keepdims=True)
    return (pulls.T @ x).T / len(x)


def _newton_step(
    x: np.ndarray, chances: np.ndarray, l2: np.ndarray, gradient: np.ndarray, inverse: np.ndarray
) -> np.ndarray:
    """`inverse` preconditions each class. The step sums to 0 over the classes, as w* does."""

    def product(flat: np.ndarray) -> np.ndarray:
        vector = flat.reshape(gradient.shape)
        return (_product(x, chances, vector) + l2 * vector).ravel()

    def precondition(flat: np.ndarray) -> np.ndarray:
        vector = inverse @ flat.reshape(gradient.shape)
        return (vector - vector.mean(axis=1, keepdims=True)).ravel()

    # In the preconditioner's norm, which the units of the columns do not change.
    left = -gradient.ravel()
    step, direction = np.zeros_like(left), precondition(left)
    size = first = left @ direction
    for _ in range(10 * len(left)):
        if size <= min(0.1, max(np.sqrt(abs(first)), 1e-4)) * first:
            break
        pull = product(direction)
        length = size / (direction @ pull)
        step, left = step + length * direction, left - length * pull
        turned, previous = precondition(left), size
        size = left @ turned
        direction = turned + size / previous * direction
    return step.reshape(gradient.shape)


def _refuse_a_separating_column(x: np.ndarray, targets: np.ndarray) -> None:
    """A quick and common case, such as a pixel that one digit never touches."""
    least, most = x.min(axis=0), x.max(axis=0)
    has_constant = ((least == most) & (least != 0)).any()  # it can shift any column's least to 0
    may_separate = (least < most) & (has_constant | (least == 0))
    for label, members in enumerate(targets.T > 0):
        columns = np.flatnonzero(may_separate & (x[members].max(axis=0) == least))
        if len(columns):
            cause = f"column {columns[0]} rules out class number {label} wherever it rises"
            raise InputError(_NO_MINIMUM.format(cause))
