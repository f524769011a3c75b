"""The sum over a leap, compiled. On small matrices that is several times as fast as NumPy."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import Traced
from onepass_jax.core.compiling import jitted_briefly
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.leaps import summation
from onepass_jax.forecasts.leaps.summation import EARLIER_POINTS, PRODUCTS

# A forecast whose leaps are all shorter, on fewer numbers, saves less than compiling takes.
_LONG_LEAP, _MANY_NUMBERS = 256, 800
_LARGEST_DENSE = 32  # rows; beyond, NumPy is as fast, as it squares a matrix once for all its sums
_TERMS = EARLIER_POINTS + 1


def is_worth_it(jacobian: np.ndarray, length: int) -> bool:
    if not moments.is_blocked(jacobian):
        return length >= _LONG_LEAP and len(jacobian) <= _LARGEST_DENSE
    return length >= _LONG_LEAP or jacobian.size >= _MANY_NUMBERS


def summed(
    jacobian: np.ndarray, polynomials: list[np.ndarray], steps: int, spacing: float
) -> list[np.ndarray]:
    """The changes of the mean and of the covariance, as `on_host` sums them, in float64 mode."""
    padded = [np.concatenate([x, np.zeros((_TERMS - len(x), *x.shape[1:]))]) for x in polynomials]
    sums = _compiled(jacobian.shape)(jacobian, padded, steps, spacing)
    # Nothing comes of nothing, even where the powers of an unstable Jacobian overflow.
    return [np.asarray(total) if x.any() else x[0] for total, x in zip(sums, padded, strict=True)]


@functools.lru_cache(maxsize=16)  # by shape, so that old programs are dropped
def _compiled(shape: tuple[int, ...]) -> Callable[..., list[jax.Array]]:
    return jitted_briefly(lambda *arguments: _summed(*arguments), optimised=True)


def _summed(jacobian: Traced, polynomials: Traced, steps: Traced, spacing: Traced) -> Traced:
    def halved(carry: Traced) -> Traced:
        steps, step, position, power, polynomials, totals = carry
        is_odd, parts = steps % 2 == 1, list(zip(PRODUCTS, polynomials, totals, strict=False))
        totals = [
            jnp.where(is_odd, product(power, total) + _shifted(each, position)[0], total)
            for product, each, total in parts
        ]
        paired = [
            product(power, each) + jnp.stack(_shifted(each, step)) for product, each, _ in parts
        ]
        return (
            steps // 2,
            2 * step,
            position + is_odd * step,
            summation.squared(power),
            paired,
            totals,
        )

    start = steps, spacing, jnp.zeros(()), jacobian, polynomials, [0 * x[0] for x in polynomials]
    return jax.lax.while_loop(lambda carry: carry[0] > 0, halved, start)[-1]


def _shifted(polynomial: Traced, by: Traced) -> list[Traced]:
    """The coefficients of f(s + by), by Horner's rule."""
    terms = list(polynomial)
    for lowest in range(_TERMS - 1):
        for degree in reversed(range(lowest, _TERMS - 1)):
            terms[degree] = terms[degree] + by * terms[degree + 1]
    return terms
