"""The kernels of `sgd.py` for a model with an output for each class. `z` is scratch space."""

from typing import Any

import numpy as np

from onepass_jax.linear.kernels import simd
from onepass_jax.linear.kernels.compiler import helper, is_finite, lean_kernel, prefetch
from onepass_jax.linear.kernels.losses import row_loss
from onepass_jax.linear.kernels.products import CACHED_BYTES, prefetch_dense_rows, prefetch_rows
from onepass_jax.linear.kernels.schedule import Schedule, descend, plan_steps


@helper
def _to_moves(plan: Schedule, step: Any, loss: int, y: float, z: Any, bias: Any) -> float:
    """Turn W·x in `z` into W's moves along x. Return the loss, or NaN for a bad score."""
    for k in range(len(z)):
        z[k] = z[k] * step.unscale + bias[0, k]
        if not is_finite(z[k]):
            return np.nan
    value = row_loss(loss, z, y)
    for k in range(len(z)):
        z[k] = descend(plan, step, z[k], bias, k)
    return value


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
    steps: Any,
    z: Any,
) -> bool:
    W, U, step = table[0], table[-1], steps[0]
    for i, row in enumerate(order):
        front, back = prefetch_dense_rows(X, order, i)
        plan_steps(plan, weights[i:], tally, W, U, steps[:1])
        for k in range(len(z)):
            z[k] = simd.dot(W[k], X[row], front)
        tally[4] += weights[i] * _to_moves(plan, step, loss, y[i], z, bias)
        if not is_finite(tally[4]):
            return False
        for k in range(len(z)):
            simd.add_with_echo(W[k], U[k], X[row], z[k], -step.share * z[k], back)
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
    steps: Any,
    z: Any,
    moves: Any,
) -> bool:
    """`moves` has room for a feature's entries of `table`, and their type."""
    W, U, flat = table[:, 0], table[:, -1], table.reshape(table.size)
    outputs, stride, step = np.uint64(len(z)), np.uint64(len(moves)), steps[0]
    for i, row in enumerate(order):
        prefetch_rows(values, indices, starts, order, i)
        if table.nbytes > CACHED_BYTES and i + 1 < len(order):
            for p in range(starts[order[i + 1]], starts[order[i + 1] + 1]):
                prefetch(table, indices[p])
        plan_steps(plan, weights[i:], tally, W, U, steps[:1])
        z[:] = 0
        for p in range(starts[row], starts[row + 1]):
            x, at = values[p], indices[p] * stride
            for k in range(outputs):
                z[k] += flat[at + k] * x
        tally[4] += weights[i] * _to_moves(plan, step, loss, y[i], z, bias)
        if not is_finite(tally[4]):
            return False
        for k in range(outputs):
            moves[stride - outputs + k] = -step.share * z[k]
            moves[k] = z[k]
        for p in range(starts[row], starts[row + 1]):
            x, at = values[p], indices[p] * stride
            for k in range(stride):
                flat[at + k] += moves[k] * x
    return True
