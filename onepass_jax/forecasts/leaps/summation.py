"""The sum of a linear recursion over a leap, and the scale on which its error is measured."""

import math
from collections.abc import Callable

import numpy as np

from onepass_jax.core.arrays import Traced, namespace
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.moments import Slope, StateMoments

Product = Callable[[np.ndarray, np.ndarray], np.ndarray]

EARLIER_POINTS = 3  # with the leap's end, they fix a cubic
LONGEST_LEAP = 3  # a leap is at most the time so far over this, so that 1/t is nearly a cubic
# How a Jacobian acts on each of the three parts of the moments.
PRODUCTS: tuple[Product, ...] = moments.times_vector, moments.on_both_sides, moments.times_vector

_DEGREES = np.arange(EARLIER_POINTS + 1)
_BINOMIALS = np.array([[math.comb(n, k) for n in _DEGREES] for k in _DEGREES])
_EXPONENTS = np.maximum(_DEGREES - _DEGREES[:, None], 0)
_SMALL_SHARE = 0.3  # of an even share; all such coordinates together then add less than the rest
_MOST_RELAXED = 1e-8  # so that a coordinate that begins to blow up is still followed
_EPSILON = float(np.finfo(np.float64).eps)


def jacobians(slope: Slope) -> tuple[np.ndarray, ...]:
    """The Jacobian for each of the three parts of the moments."""
    return slope.of_random, slope.of_random, slope.of_reals


def shifts(steps: np.ndarray, size: int) -> np.ndarray:
    """For each step, the matrix that takes `size` coefficients of f(s) to f(s + step)'s."""
    return _BINOMIALS[:size, :size] * steps[..., None, None] ** _EXPONENTS[:size, :size]


def paired(
    product: Product, power: np.ndarray, polynomial: np.ndarray, shift: np.ndarray
) -> np.ndarray:
    """Two steps of e' = Je + f(s) are one with J², and the polynomial Jf(s) + f(s + step)."""
    return product(power, polynomial) + combined(shift, polynomial)


def combined(weights: Traced, arrays: np.ndarray) -> np.ndarray:
    """Weighted sums over the first axis of `arrays`."""
    flat = weights @ arrays.reshape(len(arrays), arrays.size // len(arrays))
    return flat.reshape(weights.shape[:-1] + arrays.shape[1:])


def squared(matrix: np.ndarray) -> np.ndarray:
    """M², with its tiny entries set to 0, as subnormal numbers are a hundred times slower."""
    square = moments.times_matrix(matrix, matrix)
    return square * (abs(square) >= 1e-100)


def inverse_sizes(start: StateMoments, end: StateMoments, floor: np.ndarray) -> StateMoments:
    """One over the typical size of each entry within a leap."""
    xp = namespace(end.mean)
    variance = xp.maximum(*(abs(moments.diagonal(y.covariance)) for y in (start, end)))
    square = xp.maximum(start.mean**2, end.mean**2) + floor
    # A variance that is under a millionth of the squared mean need not be known to its last digit.
    return StateMoments(
        (variance + square) ** -0.5,
        moments.outer((variance + 1e-6 * square + floor) ** -0.5),
        1 / (xp.maximum(abs(start.reals), abs(end.reals)) + 1e-300),
    )


def relaxed(weights: StateMoments, now: StateMoments, curvatures: np.ndarray) -> StateMoments:
    """In blocks: a coordinate with next to no share in any error need not be known as closely."""
    variance = abs(moments.diagonal(now.covariance))
    parts = np.concatenate([variance, variance + now.mean**2])
    parts = np.concatenate([parts, parts * curvatures])
    shares = (parts / (parts.sum(axis=1, keepdims=True) + 1e-300)).max(axis=0)
    factor = np.clip(shares * len(shares) / _SMALL_SHARE, _MOST_RELAXED, 1)
    return weights._replace(mean=weights.mean * factor**0.5, covariance=weights.covariance * factor)


def rounding_of_mean(mean: np.ndarray, origin: np.ndarray, length: int) -> np.ndarray:
    """A step's move is a difference of two states, whose rounding a leap multiplies."""
    return 4 * _EPSILON * length * (abs(origin) + abs(mean))
