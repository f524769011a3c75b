"""The minimum of a smooth cost, to the precision of float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onepass_jax import batch
from onepass_jax.core.errors import InputError
from onepass_jax.core.matrices import positive_definite

_ITERATIONS, _LAST_STEPS = 100, 10
_APPROACH = 60  # iterations: a well-scaled loss needs some 30; Newton's method does the rest
_ROUNDOFF = 1e-14  # of a cost that is a sum over many rows, as a share of it


class Cost(NamedTuple):
    """Functions of the flat parameters."""

    value: Callable[[np.ndarray], float]
    gradient: Callable[[np.ndarray], np.ndarray]
    hessian: Callable[[np.ndarray], np.ndarray]


def minimise(cost: Cost, start: np.ndarray) -> np.ndarray:
    """`batch.newton`, to full precision. The cost need not be convex, nor well scaled."""
    if not np.isfinite(cost.value(start)):
        raise InputError(
            "The loss is NaN or infinite at init. Check the data for missing values, and start "
            "where the loss is defined."
        )

    def value_and_grad(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = cost.value(point), cost.gradient(point)
        if np.array_equal(point, start):
            _require_finite(gradient)
        return value if np.isfinite(gradient).all() else np.inf, gradient

    def convex_hessian(point: np.ndarray) -> np.ndarray:
        units, values, vectors = _decomposed(cost.hessian(point))
        return (vectors * values) @ vectors.T * np.outer(units, units)

    point, _, converged, _ = batch.newton(
        value_and_grad,
        start,
        hessian=convex_hessian,
        max_iterations=_ITERATIONS,
        tolerance=_ROUNDOFF,
    )
    # Within √ε of a minimum the cost is flat, so the last digits come from the gradient alone.
    hessian = cost.hessian(point)
    units, values, vectors = _decomposed(hessian)
    for _ in range(_LAST_STEPS if converged else 0):
        step = -vectors @ (vectors.T @ (cost.gradient(point) / units) / values) / units
        is_small = np.linalg.norm(step * units) <= 1e-7 * np.linalg.norm(point * units)
        if is_small or np.linalg.norm(step) <= 1e-12:  # an optimum at 0 has no scale
            return point + step
        point = point + step
    if np.abs(hessian).max() > 1e-12 * np.abs(cost.hessian(start)).max():
        positive_definite("The Hessian H", hessian)  # a more exact cause, if there is one
    raise InputError(
        "The loss has no minimum that Newton's method can find. It may fall for ever, as on "
        "separable classes (add a penalty, l2 > 0), or have the wrong sign."
    )


def approach(cost: Cost, start: np.ndarray) -> np.ndarray:
    """A point near the minimum, by gradients alone, from which Newton's method needs few steps."""
    if not np.isfinite([cost.value(start), *cost.gradient(start)]).all():
        return start  # `minimise` names the cause

    def both(point: np.ndarray) -> tuple[float, np.ndarray]:
        return cost.value(point), cost.gradient(point)

    point = batch.lbfgs(both, start, max_iterations=_APPROACH, tolerance=_ROUNDOFF).params
    return point if cost.value(point) <= cost.value(start) else start


def _require_finite(derivative: np.ndarray) -> None:
    if not np.isfinite(derivative).all():
        raise InputError(
            "The loss's derivatives are NaN or infinite. Check the data for missing values, and "
            "that the loss is smooth (a norm or a square root is not, at 0)."
        )


def _decomposed(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parameters' natural units; in those, the eigenvalues made positive, and the vectors."""
    _require_finite(hessian)
    units = np.sqrt(np.abs(np.diag(hessian)))
    units[units == 0] = 1
    values, vectors = np.linalg.eigh(hessian / np.outer(units, units))
    return units, np.maximum(np.abs(values), 1e-10), vectors
