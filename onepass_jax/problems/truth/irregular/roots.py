"""Where the mean gradient is zero, found with no value of a loss and no second derivative."""

from collections.abc import Callable

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.problems.truth.irregular.differences import jacobian, steps_for
from onepass_jax.theory.gradients import Gradients

_ITERATIONS, _REFINEMENTS, _PATIENCE = 60, 30, 4
# Of a secant, and of a mean gradient that counts as zero, in standard deviations of one gradient.
_REACH, _EXACT = 0.1, 1e-10

Mean = Callable[[np.ndarray], np.ndarray]


@np.errstate(all="ignore")
def find_root(sample: Gradients, start: np.ndarray) -> np.ndarray:
    """Newton's steps where they help, and else a search downhill."""
    point, gradient = start, sample.mean(start)
    if not np.isfinite(gradient).all():
        raise InputError("The gradient is NaN or infinite at init. Start where it is defined.")
    first = np.linalg.norm(gradient)
    best, least, failures = start, np.inf, 0
    for _ in range(_ITERATIONS):
        whitener = sample.whitener(point)
        size = float(np.linalg.norm(whitener @ gradient))
        if size <= _EXACT or np.linalg.norm(gradient) <= 1e-14 * first:
            return point
        # At a corner the mean gradient is a staircase, which need not touch zero.
        failures = 0 if size < 0.7 * least else failures + 1
        if size < least:
            best, least = point, size
        if failures >= _PATIENCE and least <= _sampling_error(sample.rows, len(point)):
            break
        slope = jacobian(sample, point, steps_for(sample, point, whitener, _REACH))
        moved = _newton(sample.mean, point, gradient, slope, whitener)
        if moved is None:
            moved = _downhill(sample.mean, point, -whitener.T @ (whitener @ gradient))
        point, gradient = moved, sample.mean(moved)
        if not np.isfinite(gradient).all():
            break
    if least <= _sampling_error(sample.rows, len(point)):
        return best
    raise InputError(
        "Found no point where the mean gradient is zero. There may be none, or it may jump past "
        "zero, as with tied values or an L1 penalty. Check its sign, or start nearer."
    )


@np.errstate(all="ignore")
def refine_root(sample: Gradients, mean: Mean, count: int, rough: np.ndarray) -> np.ndarray:
    """From the root of `sample` to that of `mean`, which is over `count` examples."""
    whitener = sample.whitener(rough)
    slope = jacobian(sample, rough, steps_for(sample, rough, whitener, _REACH))
    point, gradient = rough, mean(rough)
    for _ in range(_REFINEMENTS):
        if np.linalg.norm(whitener @ gradient) <= 0.01 * _sampling_error(count, len(point)):
            break
        moved = _newton(mean, point, gradient, slope, whitener)
        if moved is None:
            break
        point, gradient = moved, mean(moved)
    return point


def _sampling_error(count: int, size: int) -> float:
    return float(np.sqrt(size / count))


def _newton(
    mean: Mean, point: np.ndarray, gradient: np.ndarray, slope: np.ndarray, whitener: np.ndarray
) -> np.ndarray | None:
    """None if no part of the step makes the gradient clearly smaller."""
    if not np.isfinite(slope).all():
        return None
    in_units = np.linalg.lstsq(whitener @ slope @ whitener.T, whitener @ gradient)[0]
    step, size = whitener.T @ in_units, np.linalg.norm(whitener @ gradient)
    for share in (1, 1 / 2, 1 / 4, 1 / 8):
        if np.linalg.norm(whitener @ mean(point - share * step)) < (1 - share / 4) * size:
            return point - share * step
    return None


def _downhill(mean: Mean, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """To where the mean gradient no longer points against the direction."""
    short, long, length = 0.0, np.inf, 1.0
    for _ in range(60):
        is_short = mean(point + length * direction) @ direction < 0
        short, long = (length, long) if is_short else (short, length)
        if long <= (1 + 1e-3) * short:
            break
        length = 4 * short if long == np.inf else (short + long) / 2 if short else long / 4
    return point + short * direction
