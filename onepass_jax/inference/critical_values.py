"""How many spreads a two-sided interval extends on either side."""

import functools
import math

import scipy
import scipy.special

from onepass_jax.core.numbers import normal_quantile

normal = normal_quantile


def student(level: float, degrees_of_freedom: int) -> float:
    return float(scipy.special.stdtrit(degrees_of_freedom, (1 + level) / 2))


@functools.cache
def random_scaling(level: float) -> float:
    """Of W(1) over the root mean square of the Brownian bridge of W."""

    def tail(value: float) -> float:
        def integrand(angle: float) -> float:
            z = value / math.sin(angle)
            return math.sqrt(2 * z * math.exp(-z) / -math.expm1(-2 * z))  # √(z / sinh z)

        return 2 / math.pi * scipy.integrate.quad(integrand, 0, math.pi / 2, epsabs=0)[0]

    return scipy.optimize.brentq(lambda value: tail(value) - (1 - level), 1e-12, 200)
