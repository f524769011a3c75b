"""Local minima in a box, of a cost that is infinite where a setting is unstable."""

import math
from collections.abc import Callable

import numpy as np
import scipy  # which loads each subpackage at its first use

Cost = Callable[[np.ndarray], float]
CostWithGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

_SCATTERED = 8  # points for each dimension, before the best is refined
_REFINEMENTS = 25  # at most, for each dimension and each simplex
_WALL = 1e3  # stands for an infinite cost; a finite one is a logarithm, and so is below 700
_SETTLED = 1e-3  # of a cost: a tenth of a per cent of an error
_ITERATIONS = 60
_ROUNDS = 8


def evaluations(size: int) -> int:
    """The most that `scattered` and `by_simplex` take together."""
    return max(1, size * (_SCATTERED + 2 * _REFINEMENTS))


def scattered(cost: Cost, size: int) -> np.ndarray:
    """The best of some points that are spread evenly over the unit cube."""
    return min(scipy.stats.qmc.Halton(size, scramble=False).random(_SCATTERED * size), key=cost)


def by_simplex(
    cost: Cost, start: np.ndarray, is_near: bool = False, restarts: bool = True
) -> np.ndarray:
    """Nelder and Mead's method in the unit cube."""
    size = len(start)
    # A simplex may collapse against an edge, so it starts anew.
    for reach in ((0.04, 0.02) if is_near else (0.12, 0.04))[: size if restarts else 1]:
        towards_middle = np.diag(np.where(start < 0.5, reach, -reach))
        options: dict[str, object] = {"initial_simplex": np.vstack([start, start + towards_middle])}
        options |= {"maxfev": _REFINEMENTS * size, "xatol": 4e-3, "fatol": _SETTLED}
        start = scipy.optimize.minimize(
            lambda x: min(cost(x), _WALL),
            start,
            method="Nelder-Mead",
            bounds=[(0, 1)] * size,
            options=options,
        ).x
    return start


def by_gradient(
    cost: CostWithGradient, start: np.ndarray, low: np.ndarray, high: np.ndarray, reach: np.ndarray
) -> np.ndarray:
    """L-BFGS within `reach` of the best point. That box moves on, or shrinks if it holds a wall."""
    best, least, has_hit = start, math.inf, False

    def finite(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, least, has_hit
        value, gradient = cost(x * reach)
        if not (math.isfinite(value) and np.isfinite(gradient).all()) or value > least + 5:
            has_hit = True
            return min(least + 5, _WALL), np.zeros_like(x)
        if value < least:
            best, least = x * reach, value
        return value, gradient * reach

    for _ in range(_ROUNDS):
        before, centre, has_hit = least, best / reach, False
        box = scipy.optimize.Bounds(
            np.maximum(low / reach, centre - 1), np.minimum(high / reach, centre + 1)
        )
        options = {"maxiter": _ITERATIONS, "ftol": _SETTLED / 300, "maxls": 8}
        scipy.optimize.minimize(
            finite, centre, jac=True, method="L-BFGS-B", bounds=box, options=options
        )
        is_inside = np.abs(best / reach - centre).max() < 0.999
        if (is_inside and not has_hit) or not before - least > _SETTLED:
            break
        reach = reach / 2 if is_inside else reach
    return best


def over_whole_numbers(cost: Callable[[int], float], low: int, high: int, near: float) -> int:
    """Downhill from `near`, by a factor of 4 and then by its roots, to within a fifth."""
    # On a grid, so that several searches ask for the same numbers and share their compilations.
    place, known = 4 * round(math.log2(min(max(near, low), high))), dict[int, float]()

    def number(at: int) -> int:
        return min(max(round(2 ** (at / 4)), low), high)

    def cost_at(at: int) -> float:
        if number(at) not in known:
            known[number(at)] = cost(number(at))
        return known[number(at)]

    if math.isinf(cost_at(place)):
        place = min(range(4 * int(math.log2(low)), 4 * int(math.log2(high)) + 8, 8), key=cost_at)
    for stride in (8, 4, 2, 1):
        for direction in (stride, -stride):
            while cost_at(place + direction) < cost_at(place) - _SETTLED / 10:
                place += direction
    return number(place)
