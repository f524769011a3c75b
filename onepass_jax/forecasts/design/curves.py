"""The shapes of schedule that `tune_schedule` compares, and the smooth curve that it bends."""

import math
from collections.abc import Callable

import numpy as np
import optax

from onepass_jax.core.arrays import Traced, namespace

KNOTS = 24
_RESOLVED = 3000  # the first and the last such part of the horizon get no knots of their own
_WIDTH = 0.6  # of a knot's reach, in spacings; a narrower one would leave ripples
_WARM_UP, _DECAY = 0.05, 0.2  # shares of the horizon


# Each takes the steps and the horizon, and has a peak of 1. With NumPy's steps it compiles nothing.
Shape = Callable[[Traced, int], Traced]


def _constant(t: Traced, steps: int) -> Traced:
    return namespace(t).ones_like(t, dtype=float)


def _linear(t: Traced, steps: int) -> Traced:
    return namespace(t).maximum(steps - t, 0) / steps


def _cosine(t: Traced, steps: int) -> Traced:
    return namespace(t).sin(np.pi / 2 * _linear(t, steps)) ** 2


def _warm_stable_decay(t: Traced, steps: int) -> Traced:
    xp, warm, decay = namespace(t), max(1.0, _WARM_UP * steps), max(1.0, _DECAY * steps)
    return xp.clip(xp.minimum((t + 1.0) / warm, (steps - t) / decay), 0, 1)


SHAPES: dict[str, Shape] = {
    "constant": _constant,
    "cosine": _cosine,
    "linear": _linear,
    "warm-up, stable, decay": _warm_stable_decay,
}


def knot_steps(steps: int) -> np.ndarray:
    """They are even in log(t/(T − t)), so a power law at either end is a straight line."""
    odds, margin = _knot_odds(steps), _margin(steps)
    return np.clip((odds * (steps + margin) - margin) / (1 + odds), 0, steps - 1)


def knot_weights(t: Traced, steps: int) -> Traced:
    """Each knot's share at the steps t, on the last axis."""
    xp, margin, knots = namespace(t), _margin(steps), _knot_odds(steps)
    t = xp.minimum(t, steps)
    ratios = ((t + margin) / (steps - t + margin))[..., None] / knots
    # A bell of products alone: a forecast would slow down wherever a difference changes its sign.
    power = max(1, round((_WIDTH * math.log(knots[1] / knots[0])) ** -2))
    weights = (2 / (ratios + 1 / ratios)) ** power
    return weights / weights.sum(axis=-1, keepdims=True)


def curve(depths: Traced) -> Shape:
    """`depths` has each knot's logarithm below 1. After the horizon the curve stays put."""
    return lambda t, steps: namespace(t).exp(-(knot_weights(t, steps) * depths).sum(axis=-1))


def as_schedule(peak: float, shape: Shape, steps: int) -> optax.Schedule:
    return lambda count: peak * shape(namespace(count).asarray(count), steps)


def _margin(steps: int) -> float:
    return max(1.0, steps / _RESOLVED)


def _knot_odds(steps: int) -> np.ndarray:
    most = 1 + steps / _margin(steps)
    return np.geomspace(1 / most, most, KNOTS)
