"""Averaged SGD for a linear model, at O(nnz) a step, as a pure JAX init/update pair."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from onepass_jax.core.losses import scalar_loss
from onepass_jax.linear import lazy, lazy_table
from onepass_jax.linear.losses import Loss


class RowRule(NamedTuple):
    """A rule that learns from one row at a time.

    Attributes:
        init: `init(features, dtype=float)` gives the state.
        update: `update(state, indices, values, y, weight=1)` gives the next state and the row's
            loss before learning from it. Pad a sparse row with values of 0 at any valid index.
        weights: `weights(state)` gives the coefficients, of shape (features, outputs), and the
            intercepts.
    """

    init: Callable[..., Any]
    update: Callable[..., tuple[Any, jax.Array]]
    weights: Callable[[Any], tuple[jax.Array, jax.Array]]


class LazyASGDState(NamedTuple):
    steps: jax.Array
    table: lazy_table.LazyTable
    intercept: jax.Array  # the iterate, its average, and what that was too coarse to absorb


def lazy_asgd(
    *,
    loss: str,
    l2: ArrayLike,
    eta0: ArrayLike,
    outputs: int = 1,
    power: ArrayLike = 0.75,
    rate: ArrayLike | None = None,
    average_start: ArrayLike = 0,
    average_decay: ArrayLike = 0,
    intercept_gain: ArrayLike = 1.0,
) -> RowRule:
    """Averaged SGD whose step, penalty and average included, touches only a row's features.

    Step t + 1 has the gain η = eta0/(1 + rate·t)^power, where `rate` is l2·eta0 unless given:
    w ← (1 − η·l2)w − η∇ℓ. It needs eta0·l2 < 1. The intercept has the gain intercept_gain·η and no
    penalty. The average is that of `averaged(start=average_start, decay=average_decay)`.

    Every number may be traced, so the rule can be built inside `jax.vmap`. Labels are ±1, or a
    class's index if `outputs` is above 1. For a dense row, pass `indices=None`.

    Examples:
        >>> def run(eta0):
        ...     rule = lazy_asgd(loss="squared", l2=0.0, eta0=eta0, intercept_gain=0)
        ...     state, _ = rule.update(rule.init(3), jnp.array([2]), jnp.array([1.0]), 4.0)
        ...     return rule.weights(state)[0][:, 0]
        >>> jax.jit(jax.vmap(run))(jnp.array([0.25, 0.5])).tolist()
        [[0.0, 0.0, 1.0], [0.0, 0.0, 2.0]]
    """
    objective = Loss(scalar_loss(loss).name, outputs)
    rate = l2 * eta0 if rate is None else rate

    def init(features: int, dtype: Any = float) -> LazyASGDState:
        table = lazy_table.init(jnp.zeros((features, outputs), dtype))
        return LazyASGDState(jnp.zeros((), jnp.int32), table, jnp.zeros((3, outputs), dtype))

    def update(
        state: LazyASGDState, indices: Any, values: jax.Array, y: ArrayLike, weight: ArrayLike = 1
    ) -> tuple[LazyASGDState, jax.Array]:
        dtype, (bias, average, roundoff) = state.intercept.dtype, state.intercept
        steps, values = state.steps.astype(dtype), jnp.asarray(values, dtype)[:, None]
        eta = lazy.gain(eta0, rate, power, steps).astype(dtype)
        mu = lazy.average_weight(average_start, average_decay, steps).astype(dtype)
        rows = slice(None) if indices is None else indices
        table = lazy_table.renormalise(state.table, mu)
        z = (values * lazy_table.iterate(table, rows)).sum(0) + bias
        move = -eta * weight * objective.slope(z, y)
        table = lazy_table.step(table, rows, values * move, eta * l2, mu)
        bias = bias + intercept_gain * move
        shift = mu * (bias - average) + roundoff
        moved = average + shift
        intercept = jnp.stack([bias, moved, shift - (moved - average)]).astype(dtype)
        count = state.steps + (state.steps < jnp.iinfo(jnp.int32).max)
        return LazyASGDState(count, table, intercept), objective.value(z, y)

    def weights(state: LazyASGDState) -> tuple[jax.Array, jax.Array]:
        return lazy_table.average(state.table), state.intercept[1]

    return RowRule(init, update, weights)
