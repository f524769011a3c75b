"""Scalar losses ℓ(z, y) of a linear model's score z, with their first two derivatives in z.

Each function works on NumPy and on JAX arrays, elementwise. The classification losses take
labels y of ±1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onepass_jax.core.errors import check_choice

Elementwise = Callable[[Any, Any], Any]


class ScalarLoss(NamedTuple):
    name: str
    value: Elementwise
    slope: Elementwise
    curvature: Elementwise
    classifies: bool


def _namespace(z: Any) -> Any:
    """`jax.numpy` for JAX arrays and tracers, else `numpy`, without importing JAX."""
    return z.__array_namespace__() if hasattr(z, "__array_namespace__") else np


def _like(z: Any, condition: Any) -> Any:
    xp = _namespace(z)
    return xp.where(condition, xp.ones_like(z), xp.zeros_like(z))


def _log_value(z: Any, y: Any) -> Any:
    return _namespace(z).logaddexp(0, -y * z)


def _log_slope(z: Any, y: Any) -> Any:
    xp = _namespace(z)
    margin, decay = y * z, xp.exp(-xp.abs(z))
    return -y * xp.where(margin > 0, decay, 1) / (1 + decay)


def _log_curvature(z: Any, y: Any) -> Any:
    xp = _namespace(z)
    decay = xp.exp(-xp.abs(z))
    return decay / (1 + decay) ** 2


def _shortfall(z: Any, y: Any) -> Any:
    return _namespace(z).maximum(1 - y * z, 0)


def _smooth_hinge_value(z: Any, y: Any) -> Any:
    gap = _shortfall(z, y)
    return _namespace(z).where(gap < 1, gap**2 / 2, gap - 0.5)


LOSSES = {
    loss.name: loss
    for loss in (
        ScalarLoss("log", _log_value, _log_slope, _log_curvature, classifies=True),
        ScalarLoss(
            "hinge",
            value=_shortfall,
            slope=lambda z, y: -y * _like(z, y * z <= 1),
            curvature=lambda z, y: _namespace(z).zeros_like(z),
            classifies=True,
        ),
        ScalarLoss(
            "squared-hinge",
            value=lambda z, y: _shortfall(z, y) ** 2 / 2,
            slope=lambda z, y: -y * _shortfall(z, y),
            curvature=lambda z, y: _like(z, y * z < 1),
            classifies=True,
        ),
        ScalarLoss(
            "smooth-hinge",
            value=_smooth_hinge_value,
            slope=lambda z, y: -y * _namespace(z).minimum(_shortfall(z, y), 1),
            curvature=lambda z, y: _like(z, (y * z > 0) & (y * z < 1)),
            classifies=True,
        ),
        ScalarLoss(
            "squared",
            value=lambda z, y: (z - y) ** 2 / 2,
            slope=lambda z, y: z - y,
            curvature=lambda z, y: _namespace(z).ones_like(z),
            classifies=False,
        ),
        ScalarLoss(
            "poisson",
            value=lambda z, y: _namespace(z).exp(z) - y * z,
            slope=lambda z, y: _namespace(z).exp(z) - y,
            curvature=lambda z, y: _namespace(z).exp(z),
            classifies=False,
        ),
    )
}


def scalar_loss(name: str) -> ScalarLoss:
    """Look a loss up by name."""
    return LOSSES[check_choice("loss", name, LOSSES)]
