"""The implicit Kalman rule, which `method="auto"` uses on wide data, as a pure JAX pair."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from onepass_jax.core.losses import scalar_loss
from onepass_jax.linear import kalman
from onepass_jax.linear.lazy_jax import RowRule
from onepass_jax.linear.losses import Loss


class KalmanState(NamedTuple):
    table: jax.Array  # (features, 2, outputs): means, then variances; zeros in the block
    slots: jax.Array  # each feature's place in the block, or 0, which is the intercept's
    block_mean: jax.Array  # (outputs, places)
    block_covariance: jax.Array  # (outputs, places, places)
    precision: jax.Array  # of each feature's prior
    block_precision: jax.Array  # and of each place's
    rows: jax.Array
    mass: jax.Array  # the sum of the rows' weights
    due: jax.Array  # the value of `rows` at the next stage


def _tolerance(x: jax.Array) -> float:
    return max(kalman.TOLERANCE, 100 * float(jnp.finfo(x.dtype).eps))


def _scalar_steps(loss: Loss, m: jax.Array, v: jax.Array, y: Any) -> tuple[jax.Array, jax.Array]:
    """For each output, solve z = m − v·g(z) by bracketed Newton. Gives g and h/(1 + hv)."""

    def newton(root: jax.Array) -> tuple[jax.Array, jax.Array]:
        z = loss.capped(m - v * root)
        h = loss.curvature(z, y)
        return (loss.slope(z, y) - root) / (1 + v * h), h

    def unsettled(carry: Any) -> jax.Array:
        return jnp.abs(carry[1]) * v > _tolerance(m)

    def improve(carry: Any) -> Any:
        root, step, _, low, high, last, count = carry
        low, high = jnp.where(step > 0, root, low), jnp.where(step > 0, high, root)
        trusted = (low <= root + step) & (root + step <= high) & (jnp.abs(step) <= 0.75 * last)
        step = jnp.where(trusted, step, (low + high) / 2 - root) * unsettled(carry)
        return root + step, *newton(root + step), low, high, jnp.abs(step), count + 1

    g, zero = loss.slope(loss.capped(m), y), jnp.zeros_like(m)
    start = (zero, *newton(zero), jnp.minimum(g, 0), jnp.maximum(g, 0), 2 * jnp.abs(g), 0)
    root, step, h, *_ = jax.lax.while_loop(
        lambda carry: unsettled(carry).any() & (carry[-1] < kalman.MAX_STEPS), improve, start
    )
    return root + step, h / (1 + h * v)


def _softmax_step(loss: Loss, m: jax.Array, v: jax.Array, y: Any) -> tuple[jax.Array, jax.Array]:
    """Solve z = m − v·g(z) by damped Newton. Gives g and the diagonal of (H⁻¹ + v)⁻¹."""

    def cost(g: jax.Array) -> jax.Array:
        return loss.value(m - v * g, y) + (v * g**2).sum() / 2

    def improve(carry: Any) -> Any:
        g, _, _, count = carry
        p, residual = loss.curvature(m - v * g, y), loss.slope(m - v * g, y) - g
        a = p / (1 + p * v)
        step = residual - a * (v * residual - (a * v * residual).sum() / a.sum())
        reach, before = jnp.abs(v * step).max(), cost(g)
        length = jax.lax.while_loop(
            lambda length: (length * reach > 0.5) & ~(cost(g + length * step) <= before),
            lambda length: length / 2,
            jnp.ones_like(reach),
        )
        return g + length * step, a * (1 - a / a.sum()), reach, count + 1

    zero = jnp.zeros_like(m)
    return jax.lax.while_loop(
        lambda carry: (carry[2] > 1e4 * kalman.TOLERANCE) & (carry[3] < kalman.MAX_STEPS),
        improve,
        (zero, zero, jnp.ones_like(m[0]), 0),
    )[:2]


def update(
    loss: Loss, l2: Any, state: KalmanState, indices: Any, values: Any, y: Any, weight: Any = 1
) -> tuple[KalmanState, jax.Array]:
    rows = slice(None) if indices is None else indices
    values = jnp.asarray(values, state.table.dtype)
    x = jnp.zeros_like(state.block_mean[0]).at[state.slots[rows]].add(values).at[0].set(1)
    mean, variance, values = state.table[rows, 0], state.table[rows, 1], values[:, None]
    outside, inside = variance * values, (state.block_covariance * x).sum(2)  # u = Σx
    m = (mean * values).sum(0) + (state.block_mean * x).sum(1)
    v = weight * ((outside * values).sum(0) + jnp.maximum((inside * x).sum(1), 0))
    solve = _softmax_step if loss.softmax else _scalar_steps
    g, c = solve(loss.smoothed(kalman.HINGE_WIDTH), m, v, y)
    felt = c * ((loss.outputs == 1) | (c >= kalman.FAINT * (1 - c * v)))
    least = max(1e-12, float(jnp.finfo(m.dtype).eps))  # of a variance is left by a step
    lost = jnp.minimum(weight * c * outside**2, (1 - least) * variance)
    outer = inside[:, :, None] * inside[:, None]
    state = state._replace(
        table=state.table.at[rows].add(-jnp.stack([weight * g * outside, lost], axis=1)),
        block_mean=state.block_mean - weight * g[:, None] * inside,
        block_covariance=state.block_covariance - weight * felt[:, None, None] * outer,
        rows=state.rows + 1,
        mass=state.mass + weight,
    )

    def next_stage(state: KalmanState) -> KalmanState:
        due, level = kalman.next_stage(state.rows, l2 * state.mass)
        return _tightened(state, lambda now: jnp.maximum(level - now, 0))._replace(due=due)

    # Under vmap a `cond` would pay O(d) at every step.
    state = jax.lax.while_loop(lambda state: state.rows == state.due, next_stage, state)
    return state, loss.value(loss.capped(m), y)


def _tightened(state: KalmanState, change: Callable[[jax.Array], jax.Array]) -> KalmanState:
    """With `change(precision)` added to each precision of the prior."""
    added, inside = change(state.precision), change(state.block_precision)
    with jax.default_matmul_precision("highest"):
        mean, covariance = kalman.tightened_block(state.block_mean, state.block_covariance, inside)
    return state._replace(
        table=state.table / (1 + added[:, None, None] * state.table[:, 1:]),
        block_mean=mean,
        block_covariance=covariance,
        precision=state.precision + added,
        block_precision=state.block_precision + inside,
    )


def implicit_kalman(
    *, loss: str, l2: ArrayLike, block: ArrayLike, outputs: int = 1, precision: ArrayLike = 0.2
) -> RowRule:
    """A Kalman filter for a linear model's weights, at O(nnz + len(block)²) a row.

    With m = w·x, u = Σx and v = x·u, a step solves z = m − v·g(z) for the loss's slope g. Then
    w ← w − g(z)·u and Σ ← Σ − uu'·h/(1 + hv), where h is the loss's curvature at z.

    Args:
        loss: As for `fit`. Labels are ±1, or a class's index if `outputs` is above 1.
        l2: The penalty λ. The prior's precision follows tλ upwards.
        block: The features over which, with the intercept, Σ is dense. It is diagonal elsewhere.
        outputs: The number of classes, if more than two.
        precision: The prior's least precision: one number, or one for each feature. The default
            suits rows of unit norm.

    Examples:
        >>> rule = implicit_kalman(loss="log", l2=1e-4, block=[0])
        >>> row = jnp.array([0, 2]), jnp.array([0.6, -0.8])  # its indices and values
        >>> state, _ = jax.jit(rule.update)(rule.init(3), *row, 1)
        >>> jnp.sign(rule.weights(state)[0][:, 0]).astype(int).tolist()
        [1, 0, -1]
    """
    objective = Loss(scalar_loss(loss).name, outputs)

    def init(features: int, dtype: Any = float) -> KalmanState:
        members = jnp.asarray(block, jnp.int32)
        slots = (
            jnp.zeros(features, jnp.int32)
            .at[members]
            .set(1 + jnp.arange(len(members), dtype=jnp.int32))
        )
        prior = jnp.maximum(precision, jnp.full(features, l2 * kalman.FIRST_STAGE)).astype(dtype)
        inside = jnp.append(prior[0], prior[members])
        variances = (1 / inside).at[0].set(kalman.INTERCEPT_VARIANCE)
        return KalmanState(
            table=jnp.zeros((features, 2, outputs), dtype)
            .at[:, 1]
            .set(((slots == 0) / prior)[:, None]),
            slots=slots,
            block_mean=jnp.zeros((outputs, len(variances)), dtype),
            block_covariance=jnp.tile(jnp.diag(variances), (outputs, 1, 1)),
            precision=prior,
            block_precision=inside,
            rows=jnp.int32(0),
            mass=jnp.zeros((), dtype),
            due=jnp.int32(kalman.FIRST_STAGE),
        )

    def weights(state: KalmanState) -> tuple[jax.Array, jax.Array]:
        state = _tightened(state, functools.partial(kalman.final_change, l2 * state.mass))
        inside = state.block_mean.T[state.slots] * (state.slots > 0)[:, None]
        return state.table[:, 0] + inside, state.block_mean[:, 0]

    return RowRule(init, functools.partial(update, objective, l2), weights)
