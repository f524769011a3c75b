"""The minimum of a smooth cost, to the precision of float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.matrices import positive_definite

_ITERATIONS = 100
_HALVINGS = 60


class Cost(NamedTuple):
    """Functions of the flat parameters."""

    value: Callable[[np.ndarray], float]
    gradient: Callable[[np.ndarray], np.ndarray]
    hessian: Callable[[np.ndarray], np.ndarray]


def minimise(cost: Cost, start: np.ndarray) -> np.ndarray:
    """Newton's method with backtracking. The cost need not be convex, nor well scaled."""
    point, value = start, cost.value(start)
    if not np.isfinite(value):
        raise InputError(
            "The loss is NaN or infinite at init. Check the data for missing values, and start "
            "where the loss is defined."
        )
    for _ in range(_ITERATIONS):
        hessian = cost.hessian(point)
        step, units = _descent_step(cost.gradient(point), hessian)
        if np.linalg.norm(step * units) <= 1e-7 * np.linalg.norm(point * units):
            return point + step
        for _ in range(_HALVINGS):
            with np.errstate(all="ignore"):
                trial = cost.value(point + step)
            if trial <= value + 1e-14 * abs(value):
                break
            step = step / 2
        else:
            break
        if np.linalg.norm(step) <= 1e-12:  # an optimum at 0 has no scale to compare with
            return point + step
        point, value = point + step, trial
    if np.abs(hessian).max() > 1e-12 * np.abs(cost.hessian(start)).max():
        positive_definite("The Hessian H", hessian)  # a more exact cause, if there is one
    raise InputError(
        "The loss has no minimum that Newton's method can find. It may fall for ever, as on "
        "separable classes (add a penalty, l2 > 0), have the wrong sign, or have a kink (give the "
        "problem its optimum and hessian)."
    )


def _descent_step(gradient: np.ndarray, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Newton step with the eigenvalues made positive, and the parameters' natural units."""
    if not (np.isfinite(gradient).all() and np.isfinite(hessian).all()):
        raise InputError(
            "The loss's derivatives are NaN or infinite. Check the data for missing values, and "
            "that the loss is smooth (a norm or a square root is not, at 0)."
        )
    units = np.sqrt(np.abs(np.diag(hessian)))
    units[units == 0] = 1
    values, vectors = np.linalg.eigh(hessian / np.outer(units, units))
    along = vectors.T @ (gradient / units) / np.maximum(np.abs(values), 1e-10)
    return -(vectors @ along) / units, units
