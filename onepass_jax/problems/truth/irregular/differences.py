"""H as the change in the mean gradient between two points, on common draws.

At a corner, only the examples whose corner lies between the points contribute. A wide step is then
biased and a narrow one noisy, so the widest is taken that agrees with all narrower ones (Lepski's
method), and its gap to the next counts as part of its error.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.theory.gradients import Gradients, length_for

# Steps are measured by how far they move the mean gradient, in standard deviations of one gradient.
_SMOOTH_STEP = 1e-3
_WIDTHS = 6
_FEWEST_CORNERS = 20  # for each parameter, between the ends of a step
_UNSETTLED = 0.3


class Measured(NamedTuple):
    by_group: np.ndarray  # (groups, d, d)
    bias: float  # about how far off their mean may be, relatively


def steps_for(
    sample: Gradients, point: np.ndarray, whitener: np.ndarray, reach: float
) -> np.ndarray:
    """A step in each row. Together they suit any scaling and any correlation of the parameters."""

    def change(direction: np.ndarray, length: float) -> float:
        return float(
            np.linalg.norm(whitener @ sample.differences(point, length * direction[None])[0])
        )

    return np.array([length_for(functools.partial(change, row), reach) * row for row in whitener])


def jacobian(sample: Gradients, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.linalg.solve(steps, sample.differences(point, steps)).T


@np.errstate(all="ignore")
def measure_hessian(
    sample: Gradients,
    groups: Callable[[], Iterable[Gradients]],
    count: int,
    point: np.ndarray,
    has_corner: bool,
) -> Measured:
    """`sample` sets the steps, and the `count` examples of `groups()` are measured."""
    widest = 1.6 * count**-0.2 if has_corner else _SMOOTH_STEP
    widths = 0.5 ** np.arange(_WIDTHS if has_corner else 1)
    widths = widths[(widths >= 0.5) | (widths * widest * count >= _FEWEST_CORNERS * len(point))]
    steps = steps_for(sample, point, sample.whitener(point), widest)
    found = np.array([[jacobian(group, point, x * steps) for x in widths] for group in groups()])
    if not np.isfinite(found).all():
        raise InputError("The gradient is NaN or infinite on some examples, near the optimum.")
    if not has_corner:
        return Measured(found[:, 0], 0.0)

    sizes = np.einsum("ij,gwji->wg", np.linalg.pinv(found[:, 0].mean(axis=0)), found) / len(point)
    for width in range(len(widths) - 1):
        gaps = sizes[width + 1 :] - sizes[width]
        if np.all(np.abs(gaps.mean(axis=1)) <= 2.5 * gaps.std(axis=1) / np.sqrt(len(found) - 1)):
            break
    bias = abs(gaps[0].mean()) / max(abs(sizes[width].mean()), 1e-300)
    if bias > _UNSETTLED:
        raise InputError(
            "The mean gradient has no slope at the optimum, so there is no H: it changes by "
            f"{bias:.0%} when the step is halved. The examples are too few, or many share one "
            "corner, as with tied values or an L1 penalty at 0. Add noise, or round the corner."
        )
    return Measured(found[:, width], float(bias))


def secant_square(
    sample: Gradients, point: np.ndarray, covariance: np.ndarray, middle: np.ndarray
) -> np.ndarray:
    """E[J'MJ], for each example's secant J over the error that one example leaves.

    At a corner, narrower secants grow without bound, but no gain is large enough to feel those.
    """
    values, vectors = np.linalg.eigh(covariance)
    steps = (vectors * np.sqrt(np.maximum(values, 1e-12 * values[-1]) + 1e-30)).T
    sample = sample.only(slice(max(256, 2**23 // len(point) ** 2)))
    for _ in range(8):  # until they stay where the gradient is defined
        changes = np.array([sample.each(point + x) - sample.each(point - x) for x in steps]) / 2
        if np.isfinite(changes).all():
            break
        steps = steps / 4
    columns = np.tensordot(np.linalg.inv(steps), changes, 1)
    return np.tensordot(columns @ middle, columns, ((1, 2), (1, 2))) / sample.rows
