"""`engine="jax"`: runs the pure JAX rules on a learner's state, a padded tile of rows at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.linear import block_newton_jax, kalman_jax
from onepass_jax.linear.block_newton import Held, Rule, Summary
from onepass_jax.linear.block_newton_jax import Buffered
from onepass_jax.linear.kalman_jax import KalmanState
from onepass_jax.linear.kernels.schedule import Schedule
from onepass_jax.linear.lazy_jax import LazyASGDState, lazy_asgd
from onepass_jax.linear.lazy_table import LazyTable
from onepass_jax.linear.learner import State
from onepass_jax.linear.losses import Loss
from onepass_jax.linear.rows import Rows, padded

_TILE_ENTRIES = 2**18


class Tile(NamedTuple):
    size: Any  # rows past this one are padding
    rows: tuple[Any, Any, Any, Any]  # indices (None if dense), values, y, weights


def tiles(rows: Rows, width: int, dtype: Any) -> Iterator[Tile]:
    """The rows in a few fixed shapes, as each new shape is compiled. Dense ones get `width`."""
    if rows.sparse:
        lengths = rows.X.indptr[rows.order + 1] - rows.X.indptr[rows.order]
        width = 2 ** int(lengths.max()).bit_length()
    length = max(1, min(4096, _TILE_ENTRIES // max(1, width)))
    for start in range(0, rows.size, length):
        part, indices = rows.take(slice(start, start + length)), None
        if rows.sparse:
            X = part.matrix()
            stored = np.arange(width) < padded(np.diff(X.indptr), length)[:, None]
            indices, values = np.zeros(stored.shape, np.int32), np.zeros(stored.shape)
            indices[stored], values[stored] = X.indices, X.data
        else:
            values = part.dense(width)
        floats = (padded(array, length).astype(dtype) for array in (values, part.y, part.weights))
        yield Tile(part.size, (indices, *floats))  # type: ignore[arg-type]


def scan_tile(update: Callable[..., Any], state: Any, tile: Tile) -> tuple[Any, jax.Array]:
    """Apply a rule to each row of `tile`. Returns the state and each row's loss."""

    def step(i: jax.Array, carry: Any) -> Any:
        state, value = update(carry[0], *jax.tree.map(lambda array: array[i], tile.rows))
        return state, carry[1].at[i].set(value)

    return jax.lax.fori_loop(0, tile.size, step, (state, jnp.zeros_like(tile.rows[2])))


@functools.partial(jax.jit, static_argnames="loss", donate_argnames="state")
def _sgd_tile(state: LazyASGDState, tile: Tile, options: dict[str, Any], loss: Loss) -> Any:
    return scan_tile(lazy_asgd(loss=loss.name, outputs=loss.outputs, **options).update, state, tile)


def sgd_pass(state: State, loss: Loss, plan: Schedule, rows: Rows) -> bool:
    """What the kernels of `kernels/sgd.py` do."""
    table, bias, tally = state["table"], state["bias"], state["tally"]
    options = {name: value for name, value in plan._asdict().items() if name != "a_limit"}
    scales, intercept = tally[1:4].astype(table.dtype), bias.astype(table.dtype)
    with jax.enable_x64(table.dtype == np.float64):
        arrays = (padded(table, 2, axis=1), scales, tally[1:4] - scales)
        current = LazyASGDState(
            jnp.array(min(tally[0], 2**31 - 1), jnp.int32),
            LazyTable(*(jnp.array(array, table.dtype) for array in arrays)),
            jnp.array([*intercept, bias[1] - intercept[1]], table.dtype),
        )
        for tile in tiles(rows, len(table), table.dtype):
            current, losses = _sgd_tile(current, tile, options, loss)
            tally[0] += tile.size
            tally[4] += np.asarray(losses, np.float64) @ tile.rows[3]
        _, (vectors, scales, roundoff), intercept = jax.device_get(current)
    table[:], tally[1:4] = vectors[:, : table.shape[1]], scales.astype(np.float64) + roundoff
    bias[:] = intercept[:2]
    bias[1] += intercept[2]
    return bool(np.isfinite(tally).all() and np.isfinite(table).all())


@functools.partial(jax.jit, static_argnames="fixed", donate_argnames="state")
def _newton_tile(state: Buffered, tile: Tile, l2: Any, free: Any, fixed: Rule) -> Any:
    rule = fixed._replace(l2=l2, free=free)

    def update(state: Buffered, _: None, x: Any, y: Any, weight: Any) -> Any:
        return block_newton_jax.update(rule, state, jnp.append(jnp.ones(1), x), y, weight)

    return scan_tile(update, state, tile)


def newton_pass(
    summary: Summary, held: Held, rule: Rule, rows: Rows
) -> tuple[Summary, Held, float]:
    """What `Narrow.learn` does. Also returns the weighted sum of the losses."""
    fixed, total = rule._replace(l2=None, free=None, backend=block_newton_jax.JAX), 0.0
    roomy = Held(*(padded(part, rule.capacity) for part in held))
    with jax.enable_x64(True):
        state = jax.tree.map(jnp.array, Buffered(summary, roomy, np.array(len(held.y))))  # type: ignore[arg-type]
        for tile in tiles(rows.with_matrix(rows.dense(rows.width)), rows.width, np.float64):
            state, losses = _newton_tile(state, tile, rule.l2, rule.free, fixed)
            total += float(losses @ tile.rows[3])
        summary, held, filled = jax.tree.map(np.array, state)
    return summary, Held(*(part[:filled] for part in held)), total


@functools.partial(jax.jit, static_argnames="loss", donate_argnames="state")
def _kalman_tile(state: KalmanState, tile: Tile, l2: Any, loss: Loss) -> Any:
    return scan_tile(functools.partial(kalman_jax.update, loss, l2), state, tile)


def kalman_pass(state: State, slots: np.ndarray, loss: Loss, l2: float, rows: Rows) -> float:
    """What `Wide.learn` does."""
    names, total = [name for name in KalmanState._fields if name != "slots"], 0.0
    with jax.enable_x64(True):
        arrays = {name: jnp.array(np.asarray(state[name])) for name in names}
        current = KalmanState(slots=jnp.array(slots, jnp.int32), **arrays)
        for tile in tiles(rows, len(slots), np.float64):
            current, losses = _kalman_tile(current, tile, l2, loss)
            total += float(losses @ tile.rows[3])
        state |= {name: np.array(getattr(current, name))[()] for name in names}
    return total if np.isfinite(state["block_mean"]).all() else np.nan
