"""The losses for use inside kernels. `linear/losses.py` defines them."""

import math
from typing import Any

from onepass_jax.linear.kernels.compiler import helper
from onepass_jax.linear.losses import POISSON_CAP

NAMES = ("log", "hinge", "squared-hinge", "smooth-hinge", "squared", "poisson")
LOG, HINGE, SQUARED_HINGE, SMOOTH_HINGE, SQUARED, POISSON = range(6)


@helper
def split_loss(loss: int, z: float, y: float) -> tuple[float, float, float]:
    """The slope, and the value as v and d in v + log(1 + d). Only the log loss has a d."""
    if loss == LOG:
        decay = math.exp(-abs(z))
        return -y * (decay if y * z > 0 else 1.0) / (1 + decay), max(-y * z, 0.0), decay
    if loss == SQUARED:
        return z - y, 0.5 * (z - y) ** 2, 0.0
    if loss == POISSON:
        mean = math.exp(z)
        return mean - y, mean - y * z, 0.0
    gap = 1 - y * z
    if gap < 0:
        return 0.0, 0.0, 0.0
    if loss == HINGE:
        return -y, gap, 0.0
    if loss == SMOOTH_HINGE and gap > 1:
        return -y, gap - 0.5, 0.0
    return -y * gap, 0.5 * gap**2, 0.0


@helper
def sum_logs(decays: Any, weights: Any) -> float:
    """Σ weight·log(1 + d) for d in [0, 1], by the series of 2 atanh(d/(2 + d)): it vectorises."""
    total = 0.0
    for i in range(len(weights)):
        ratio, series = decays[i] / (2 + decays[i]), 0.0
        for power in range(31, 0, -2):
            series = series * (ratio * ratio) + 2 / power
        total += weights[i] * ratio * series
    return total


@helper
def scalar_loss(loss: int, z: float, y: float) -> tuple[float, float]:
    """The value and the slope."""
    slope, value, decay = split_loss(loss, z, y)
    return value + math.log(1 + decay) if loss == LOG else value, slope


@helper
def derivatives(loss: int, width: float, z: float, y: float) -> tuple[float, float]:
    """The slope and the curvature, with the hinge rounded over `width`."""
    if loss == SQUARED:
        return z - y, 1.0
    if loss == POISSON:
        mean = math.exp(min(z, POISSON_CAP))
        return mean - y, mean
    if loss in (SQUARED_HINGE, SMOOTH_HINGE):
        inside = y * z < 1 and (loss == SQUARED_HINGE or y * z > 0)
        return scalar_loss(loss, z, y)[1], 1.0 if inside else 0.0
    sharpness = 1 / width if loss == HINGE else 1.0
    margin = (y * z - 1) * sharpness if loss == HINGE else y * z
    decay = math.exp(-abs(margin))
    likely = 1 / (1 + decay)
    return -y * (decay if margin > 0 else 1.0) * likely, decay * likely**2 * sharpness


@helper
def row_loss(loss: int, z: Any, y: float) -> float:
    """The loss of a row with the scores `z`, which are replaced by the slopes."""
    if len(z) == 1:
        value, z[0] = scalar_loss(loss, z[0], y)
        return value
    total = 0.0
    if loss != LOG:
        for k in range(len(z)):
            value, z[k] = scalar_loss(loss, z[k], 1.0 if k == y else -1.0)
            total += value
        return total
    top, own = z[0], 0.0
    for k in range(len(z)):
        top, own = max(top, z[k]), z[k] if k == y else own
    for k in range(len(z)):
        z[k] = math.exp(z[k] - top)
        total += z[k]
    for k in range(len(z)):
        z[k] = z[k] / total - (k == y)
    return top - own + math.log(total)
