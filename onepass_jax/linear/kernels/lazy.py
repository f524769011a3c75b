"""The scales of lazy averaged SGD (see `linear/lazy.py`) for use inside kernels."""

from typing import Any

from onepass_jax.linear import lazy
from onepass_jax.linear.kernels.compiler import helper

gain = helper(lazy.gain)
average_weight = helper(lazy.average_weight)
_growth = helper(lazy.growth)


@helper
def advance(
    a: float, b: float, c: float, shrink: float, mu: float
) -> tuple[float, float, float, float]:
    """The scales after a step with `shrink` = ηλ, and U's share of that step.

    With the new a, the caller does W −= ηag and U += share·ηag.
    """
    a += _growth(a, shrink)
    if mu >= 1:
        return a, 1 / a, 1.0, 0.0
    weight = _growth(c, mu)
    return a, b + weight / a, c + weight, b


@helper
def renormalise(W: Any, U: Any, a: float, b: float, c: float, mu: float) -> tuple[float, ...]:
    """Fold the scales into the 2-D arrays W and U, before a step of weight `mu`; return a, b, c."""
    for i in range(W.shape[0]):
        for j in range(W.shape[1]):
            if mu < 1:
                U[i, j] = (U[i, j] + b * W[i, j]) / c
            W[i, j] /= a
    return 1.0, 0.0, 1.0
