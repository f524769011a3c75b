"""The step of block proximal Newton for a model with one output: fold a row in, or hold it.

`block_newton.py` defines it. `probes` holds θ and the sketch. A kernel lists the places of the
rows to hold in `hard`, and stops when that is full. It returns the rows used and the rows held, and
adds to `sums` the losses of all those rows and of the folded ones. A bad score makes the sums NaN.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from onepass_jax.linear.block_newton import SKETCH
from onepass_jax.linear.kernels import simd
from onepass_jax.linear.kernels.compiler import helper, is_finite, lean_kernel
from onepass_jax.linear.kernels.losses import (
    HINGE,
    LOG,
    POISSON,
    SMOOTH_HINGE,
    SQUARED,
    derivatives,
    scalar_loss,
)
from onepass_jax.linear.kernels.products import add_half_outer, prefetch_dense_rows, prefetch_rows
from onepass_jax.linear.losses import POISSON_CAP

_ROUNDING = 64 * float(np.finfo(float).eps)
_LOG_THIRD_DERIVATIVE = 0.0963  # at most


class Screen(NamedTuple):
    loss: int
    width: float
    threshold: float


@helper
def _hardness(screen: Screen, z: float, y: float, e: float, g: float, h: float) -> float:
    if screen.loss == HINGE:
        return e * (e / (e + abs(z - y) + screen.width)) ** 2
    e = min(e, 30.0) if screen.loss == POISSON else e
    misfit = abs(derivatives(screen.loss, screen.width, z + e, y)[0] - g - h * e)
    misfit += abs(derivatives(screen.loss, screen.width, z - e, y)[0] - g + h * e)
    return e * misfit * (misfit > _ROUNDING * (abs(g) + h * e))


@helper
def _assess(
    screen: Screen, z: float, variance: float, y: float, weight: float, sums: Any
) -> tuple[bool, float, float]:
    """Whether to hold the row, and its weighted slope and curvature."""
    loss, width, threshold = screen
    if not is_finite(z):
        sums[0] = math.nan
    z, e = min(z, POISSON_CAP) if loss == POISSON else z, math.sqrt(3 * variance)
    value, g = scalar_loss(loss, z, y)
    g, h = (g, abs(g) * (1 - abs(g))) if loss == LOG else derivatives(loss, width, z, y)
    sums[0] += weight * value
    surely_easy = loss == LOG and weight * _LOG_THIRD_DERIVATIVE * e**3 <= threshold
    if not surely_easy and not weight * _hardness(screen, z, y, e, g, h) <= threshold:
        return True, 0.0, 0.0
    if loss == HINGE:
        value = width * scalar_loss(LOG, (z - y) / width, y)[0]
    if loss in (HINGE, SMOOTH_HINGE):
        h = max(h, 2 * abs(g) * e / (e + abs(z - y) + (width if loss == HINGE else 1.0)) ** 2)
    sums[1] += weight * value
    return False, weight * g, weight * h


@helper
def _variance(probes: Any, x: Any) -> float:
    """The seven draws of the sketch are spelled out, so that they share one loop."""
    a = b = c = d = e = f = g = 0.0
    for j in range(len(x)):
        a, b, c = a + probes[1, j] * x[j], b + probes[2, j] * x[j], c + probes[3, j] * x[j]
        d, e, f = d + probes[4, j] * x[j], e + probes[5, j] * x[j], f + probes[6, j] * x[j]
        g += probes[SKETCH, j] * x[j]
    return a**2 + b**2 + c**2 + d**2 + e**2 + f**2 + g**2


@lean_kernel
def dense_screen(
    X: Any,
    order: Any,
    y: Any,
    weights: Any,
    screen: Screen,
    offsets: Any,
    probes: Any,
    gradient: Any,
    factors: Any,
    hard: Any,
    sums: Any,
) -> tuple[int, int]:
    """`probes` is (1 + SKETCH, columns). Row i of `factors` gets √h·(1, x), for BLAS to square."""
    held = 0
    for i, row in enumerate(order):
        x, (front, back) = factors[i], prefetch_dense_rows(X, order, i)
        x[0] = 1
        for j in range(X.shape[1]):
            x[1 + j] = X[row, j] - offsets[j]
        z = simd.dot(probes[0], x, front)
        variance = 0.0 if screen.loss == SQUARED else _variance(probes, x)
        is_hard, g, h = _assess(screen, z, variance, y[i], weights[i], sums)
        simd.add_multiple(gradient, x, g, back)
        root = math.sqrt(h)
        for j in range(len(x)):
            x[j] *= root
        hard[held], held = i, held + is_hard
        if held == len(hard):
            return i + 1, held
    return len(order), held


@lean_kernel
def sparse_screen(
    values: Any,
    indices: Any,
    starts: Any,
    order: Any,
    y: Any,
    weights: Any,
    screen: Screen,
    probes: Any,
    gradient: Any,
    half: Any,
    hard: Any,
    sums: Any,
    scores: Any,
) -> tuple[int, int]:
    """`probes` is (columns, 1 + SKETCH). The Hessian gained is `half` plus its transpose."""
    held, features, border, inner = 0, probes[1:], half[0, 1:], half[1:, 1:]
    slopes = gradient[1:]
    for i, row in enumerate(order):
        prefetch_rows(values, indices, starts, order, i)
        first, last = starts[row], starts[row + 1]
        for s in range(1 + SKETCH):
            scores[s] = probes[0, s]
        for p in range(first, last):
            j, value = indices[p], values[p]
            for s in range(1 + SKETCH):
                scores[s] += value * features[j, s]
        variance = 0.0
        for s in range(SKETCH):
            variance += scores[1 + s] ** 2
        is_hard, g, h = _assess(screen, scores[0], variance, y[i], weights[i], sums)
        gradient[0], half[0, 0] = gradient[0] + g, half[0, 0] + h / 2
        for p in range(first, last):
            slopes[indices[p]] += g * values[p]
            border[indices[p]] += h * values[p]
        if h != 0:
            add_half_outer(values, indices, first, last, h, inner)
        hard[held], held = i, held + is_hard
        if held == len(hard):
            return i + 1, held
    return len(order), held
