"""Whether the second moments of a linear recursion grow, if its step stays as it is.

A step takes the covariance P to JPJ' + N(P), where N is the part of the gradient's noise that grows
with the error. Summed over all later steps, one dose of that noise leaves K(P) = Σ JˢN(P)Jˢ'. The
moments stay bounded if that sum converges and K's spectral radius is below 1. Near the edge they
change too slowly for any leap to tell, while the radius is still well conditioned.
"""

from collections.abc import Callable

import numpy as np

from onepass_jax.forecasts import moments
from onepass_jax.forecasts.leaps import summation
from onepass_jax.forecasts.moments import Effect, StateMoments

_DOUBLINGS = 31  # the sum runs over as many steps as optax can count
_MOST_ITERATIONS = 200
_PRECISION = 1e-6  # of the radius; rounding, summed over 2³¹ steps, is a fifth of this


def feedback_radius(
    cycle: Callable[[StateMoments], Effect], like: StateMoments, scale: float
) -> float:
    """The spectral radius of K, by power iteration. It is infinite if J itself is unstable.

    Args:
        cycle: The effect of a cycle of steps, which is affine in the moments.
        like: Gives the moments' shapes, and the clock's reals.
        scale: A typical squared error, so that rounding spoils nothing.
    """
    rest = like._replace(mean=np.zeros_like(like.mean), covariance=np.zeros_like(like.covariance))
    at_rest = cycle(rest)
    powers = [at_rest.slope.of_random]
    for _ in range(_DOUBLINGS - 1):
        powers.append(summation.squared(powers[-1]))
    if not np.abs(powers[-1]).max() < 1e30:  # a sum of the iterates grows, but only as a power
        return np.inf
    identity = np.eye(len(like.mean))
    covariance = rest.covariance + (identity[..., None] if like.mean.ndim == 2 else identity)
    radius = np.nan
    for _ in range(_MOST_ITERATIONS):
        covariance *= scale / moments.diagonal(covariance).sum()
        change = cycle(rest._replace(covariance=covariance)).change.covariance
        total = covariance + change - at_rest.change.covariance
        total -= moments.on_both_sides(powers[0], covariance)
        for power in powers:
            total += moments.on_both_sides(power, total)
        before, radius, covariance = radius, moments.diagonal(total).sum() / scale, total
        if not radius > _PRECISION or abs(radius - before) <= _PRECISION * radius:
            break
    return float(radius)


def is_unstable(cycle: Callable[[StateMoments], Effect], like: StateMoments, scale: float) -> bool:
    """Whether the second moments surely grow without bound. See `feedback_radius`."""
    return feedback_radius(cycle, like, scale) > 1 + 10 * _PRECISION
