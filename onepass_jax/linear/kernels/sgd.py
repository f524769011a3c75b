"""A pass of lazy SGD, averaged or not, over dense or sparse rows.

`table` holds W and, when averaging, U. `bias` holds the intercepts and their average. `tally` is
(steps, a, b, c, sum of losses); `z` and `moves` are scratch space. A kernel returns False at the
first score that is not finite. Any NaN or infinity in a row makes its score so, which saves a pass
to look for them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from onepass_jax.linear.kernels import lazy, simd
from onepass_jax.linear.kernels.compiler import (
    helper,
    is_finite,
    kernel,
    lean_kernel,
    prefetch,
    prefetch_range,
)
from onepass_jax.linear.kernels.losses import row_loss
from onepass_jax.linear.kernels.products import CACHED_BYTES, prefetch_rows
from onepass_jax.linear.lazy import C_LIMIT

SHORT_ROW_BYTES = 512


class Schedule(NamedTuple):
    l2: float
    eta0: float
    rate: float
    power: float
    average_start: float
    average_decay: float
    intercept_gain: float
    a_limit: float


@helper
def _gain(plan: Schedule, steps: float) -> float:
    # The two usual powers are spelt out, as pow() would be a third of a short row's step.
    if plan.power == 0.75:
        root = math.sqrt(1 + plan.rate * steps)
        return plan.eta0 / (root * math.sqrt(root))
    if plan.power == 1:
        return lazy.gain(plan.eta0, plan.rate, 1, steps)
    return lazy.gain(plan.eta0, plan.rate, plan.power, steps)


@helper
def _begin(plan: Schedule, tally: Any, W: Any, U: Any) -> float:
    """μ for the next step, after renormalising if that is due."""
    mu = lazy.average_weight(plan.average_start, plan.average_decay, tally[0])
    if tally[1] > plan.a_limit or tally[3] > C_LIMIT:
        tally[1], tally[2], tally[3] = lazy.renormalise(W, U, tally[1], tally[2], tally[3], mu)
    return mu


@helper
def _step(
    plan: Schedule, loss: int, y: float, weight: float, mu: float, z: Any, bias: Any, tally: Any
) -> float:
    """Turn W·x in `z` into W's move along x. Return U's share of it, or NaN for a bad score."""
    eta, unscale = _gain(plan, tally[0]), 1 / tally[1]
    for k in range(len(z)):
        z[k] = z[k] * unscale + bias[0, k]
        if not is_finite(z[k]):
            return math.nan
    a, b, c, share = lazy.advance(tally[1], tally[2], tally[3], eta * plan.l2, mu)
    tally[0], tally[1], tally[2], tally[3] = tally[0] + 1, a, b, c
    tally[4] += weight * row_loss(loss, z, y)
    for k in range(len(z)):
        bias[0, k] -= plan.intercept_gain * eta * weight * z[k]
        bias[1, k] += mu * (bias[0, k] - bias[1, k])
        z[k] *= -eta * weight * a
    return share


@lean_kernel
def dense_pass(
    X: Any,
    order: Any,
    y: Any,
    weights: Any,
    loss: int,
    plan: Schedule,
    table: Any,
    bias: Any,
    tally: Any,
    z: Any,
) -> bool:
    """`table` has the shape (1 or 2, outputs, whole vectors), so that SIMD runs along a row."""
    W, U = table[0], table[-1]
    size, start = X.shape[1] * X.itemsize, np.intp(X.ctypes.data)
    ahead = 2 + 2048 // (64 + size)
    for i, row in enumerate(order):
        later = order[min(i + ahead, len(order) - 1)]
        if size <= SHORT_ROW_BYTES:
            prefetch_range(X[later], 0, X.shape[1])
        upcoming, mu = start + later * size, _begin(plan, tally, W, U)
        for k in range(len(z)):
            z[k] = simd.dot(W[k], X[row], upcoming)
        share = _step(plan, loss, y[i], weights[i], mu, z, bias, tally)
        if math.isnan(share):
            return False
        for k in range(len(z)):
            if z[k] != 0:
                simd.add_multiple(W[k], X[row], z[k], upcoming + size // 2)
                if share != 0:
                    simd.add_multiple(U[k], X[row], -share * z[k], upcoming + size // 2)
    return True


@lean_kernel
def sparse_pass(
    values: Any,
    indices: Any,
    starts: Any,
    order: Any,
    y: Any,
    weights: Any,
    loss: int,
    plan: Schedule,
    table: Any,
    bias: Any,
    tally: Any,
    z: Any,
    moves: Any,
) -> bool:
    """`table` has the shape (features, 1 or 2, outputs), so that a feature is one cache miss."""
    real, outputs, one = table.dtype.type, np.uint64(table.shape[2]), np.uint64(1)
    W, U, flat = table[:, 0], table[:, -1], table.reshape(table.size)
    stride = np.uint64(table.shape[1]) * outputs
    for i, row in enumerate(order):
        prefetch_rows(values, indices, starts, order, i)
        if table.nbytes > CACHED_BYTES and i + 1 < len(order):
            for p in range(starts[order[i + 1]], starts[order[i + 1] + 1]):
                prefetch(table, indices[p])
        mu, first, last = _begin(plan, tally, W, U), starts[row], starts[row + 1]
        if outputs == 1:
            total = real(0)
            for p in range(first, last):
                total += flat[indices[p] * stride] * values[p]
            z[0] = total
        else:
            z[:] = 0
            for p in range(first, last):
                x, at = values[p], indices[p] * stride
                for k in range(outputs):
                    z[k] += flat[at + k] * x
        share = _step(plan, loss, y[i], weights[i], mu, z, bias, tally)
        if math.isnan(share):
            return False
        move, echo = real(z[0]), real(-share * z[0])
        if outputs > 1:
            for k in range(outputs):
                moves[stride - outputs + k] = -share * z[k]
                moves[k] = z[k]
            for p in range(first, last):
                x, at = values[p], indices[p] * stride
                for k in range(stride):
                    flat[at + k] += moves[k] * x
        elif stride == 2 and share != 0:
            for p in range(first, last):
                x, at = values[p], indices[p] * stride
                flat[at], flat[at + one] = flat[at] + move * x, flat[at + one] + echo * x
        elif move != 0:
            for p in range(first, last):
                flat[indices[p] * stride] += move * values[p]
    return True


@kernel
def read_out(table: Any, b: float, c: float, out: Any) -> None:
    """out ← (U + bW)/c, for a `table` laid out as in `sparse_pass`."""
    for j in range(len(table)):
        for k in range(table.shape[2]):
            U = table[j, 1, k] if table.shape[1] > 1 else 0.0
            out[j, k] = (U + b * table[j, 0, k]) * (1 / c)
