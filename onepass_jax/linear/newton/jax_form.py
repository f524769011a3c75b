"""Block proximal Newton, which `method="auto"` uses on narrow data, as an optax transform."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import optax
from jax.typing import ArrayLike

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError, check_count
from onepass_jax.core.losses import scalar_loss
from onepass_jax.linear.common.hardness import reach
from onepass_jax.linear.common.jax_rows import PaddedRows, batches
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import DenseRows, Rows, padded
from onepass_jax.linear.newton import maths
from onepass_jax.linear.newton.maths import Backend, FoldedRows, Rule, Scored
from onepass_jax.linear.newton.screening import Screened
from onepass_jax.theory.precision import float64_off_tpu
from onepass_jax.transforms.averaging import find_states

_solve_lower = functools.partial(jax.scipy.linalg.solve_triangular, lower=True)


def _choose(test: jax.Array, one: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, test), one, other)


JAX = Backend(jax.lax.while_loop, _choose, jnp.linalg.cholesky, _solve_lower)


class Buffered(NamedTuple):
    summary: FoldedRows[jax.Array]
    held: DenseRows[jax.Array]  # with `capacity` places
    filled: jax.Array


def _with_room(
    summary: FoldedRows[jax.Array], held: DenseRows[jax.Array], rule: Rule[jax.Array]
) -> Buffered:
    filled = (held.weights > 0).sum(dtype=summary.rows.dtype)

    def extend(part: jax.Array) -> jax.Array:
        return jnp.pad(part, [(0, rule.capacity - len(part))] + [(0, 0)] * (part.ndim - 1))

    return Buffered(summary, jax.tree.map(extend, held), filled)


def _judged(
    summary: FoldedRows[jax.Array], loss: Loss, row: DenseRows[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A row's score, its reach, and whether it must be held."""
    z, e = (row.X[:, None] * summary.theta).sum(0), reach(row.X, summary.sketch)
    wild = z if row.offset is None else z + row.offset
    z = loss.scalar.capped(wild)
    is_easy = maths.urgency(summary, loss, z, e, row.y, row.weights) <= summary.threshold
    return z, e, ~(is_easy & (z == wild).all())


@jax.default_matmul_precision("highest")
def update(
    rule: Rule[jax.Array],
    state: Buffered,
    x: jax.Array,
    y: jax.Array,
    weight: jax.Array,
    offset: jax.Array | None = None,
) -> tuple[Buffered, jax.Array]:
    """Hold or fold one row, and solve if that is due. Also returns the row's loss before."""
    summary, held, filled = state
    loss, row = rule.loss.smoothed(summary.rounding), DenseRows(x, y, weight, offset)
    z, _, hard = _judged(summary, loss, row)
    held = jax.tree.map(lambda places, part: places.at[filled].set(part * hard), held, row)
    easy = jax.tree.map(lambda part: (part * ~hard)[None], row)
    summary = maths.fold(summary, loss, maths.scored(summary, easy))
    summary = summary._replace(rows=summary.rows + 1, mass=summary.mass + weight)
    # Under vmap a `cond` would solve at every step. A loop runs only if some run needs it.
    state = jax.lax.while_loop(
        lambda state: (state.summary.rows == state.summary.due) | (state.filled == rule.capacity),
        lambda state: _with_room(*maths.solve(state.summary, state.held, rule)[:2], rule),
        Buffered(summary, held, filled + hard),
    )
    return state, rule.loss.value(z, y)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProximalNewtonState:
    buffered: Buffered
    l2: jax.Array
    loss: str = dataclasses.field(metadata={"static": True})
    keep: int = dataclasses.field(metadata={"static": True})

    @property
    def rule(self) -> Rule[jax.Array]:
        loss, free = (
            Loss.named(self.loss, self.buffered.summary.theta.shape[1]),
            jnp.ones_like(self.l2),
        )
        return Rule(loss, self.l2, free, self.keep, 2 * self.keep, maths.PACE, JAX)


def proximal_newton(
    *, loss: str, l2: ArrayLike = 0.0, keep: int = maths.KEEP
) -> optax.GradientTransformationExtraArgs:
    """Block proximal Newton for a linear model z = x·params: the rule of `fit` for few features.

    It keeps a quadratic for the rows so far, except for those whose loss is least like one, and
    minimises the two together from time to time. Its covariance tends to
    H⁻¹GH⁻¹/t. Call it as `tx.update(grads, state, params, example=(x, y))`, with a leading batch
    axis on x and y, as a study does; `grads` is not used. The parameters move only at those times,
    so read the answer with `proximal_newton_params`. The batch size changes no result, and a study
    is far faster with a large one.

    A row's score may still move by about √3 of its standard error, and by the row's own pull. If
    its loss is nearly quadratic over that range, its second-order expansion is added to the
    quadratic; otherwise the row is held. A solve comes when the rows have grown by a quarter
    (later, doubled), or when 2·`keep` are held. So least squares is exact in any order, and so is
    any smooth loss on up to `keep` rows. A small ridge steadies the early solves, and is dropped
    for the answer. The hinge's corner is smoothed over a width that falls as 1/√t. `fit` adds an
    audit and rotates collinear columns; this transform does neither.

    Args:
        loss: As for `fit`. Labels are ±1, or a class's index if `params` is (features, classes).
        l2: The penalty λ: one number, or one for each feature, so that an intercept can have 0.
        keep: The rows kept through a solve. Twice as many are held just before one.

    Examples:
        >>> tx, w = proximal_newton(loss="squared", keep=4), jnp.zeros(1)
        >>> _, state = tx.update(w, tx.init(w), w, example=(jnp.ones((2, 1)), jnp.array([1, 4])))
        >>> proximal_newton_params(state).round(4).tolist()
        [2.5]

        A study judges it as this method, and compiles for about half a minute:

        >>> import onepass_jax as op
        >>> tx = proximal_newton(loss="log", keep=100)
        >>> method = op.Method(tx, limit="efficient", estimate=proximal_newton_params)

    References:
        This rule is the project's own.
    """
    name, keep = scalar_loss(loss).name, check_count("keep", keep)

    def init(params: jax.Array) -> ProximalNewtonState:
        if getattr(params, "ndim", None) not in (1, 2):
            raise InputError("params must be one array: (features,) or (features, classes).")
        theta = jnp.array(params).reshape(len(params), -1)
        penalty = jnp.broadcast_to(jnp.asarray(l2, theta.dtype), len(theta))[:, None]
        shapes = [(2 * keep, len(theta)), 2 * keep, 2 * keep]
        held, summary = (
            DenseRows(*(jnp.zeros(s, theta.dtype) for s in shapes)),
            maths.blank(theta),
        )
        buffered = Buffered(summary, held, jnp.zeros_like(summary.rows))
        return ProximalNewtonState(buffered, penalty, name, keep)

    def step(
        updates: jax.Array,
        state: ProximalNewtonState,
        params: jax.Array | None = None,
        *,
        example: tuple[jax.Array, jax.Array] | None = None,
        **_: object,
    ) -> tuple[jax.Array, ProximalNewtonState]:
        if params is None or example is None:
            raise InputError(
                "proximal_newton reads the rows themselves. Call "
                "tx.update(grads, state, params, example=(x, y))."
            )
        x, y = (jnp.asarray(part, params.dtype) for part in example)
        rows = (x.reshape(-1, len(params)), y.ravel(), jnp.ones_like(y.ravel()))
        buffered, _ = jax.lax.scan(lambda s, row: update(state.rule, s, *row), state.buffered, rows)
        move = buffered.summary.theta.reshape(params.shape) - params
        return move, dataclasses.replace(state, buffered=buffered)

    return optax.GradientTransformationExtraArgs(init, step)


@jax.default_matmul_precision("highest")
def proximal_newton_params(state: optax.OptState, params: jax.Array | None = None) -> jax.Array:
    """The answer of `proximal_newton` for all the rows so far. It suits `Method(estimate=...)`.

    Examples:
        >>> tx, w = proximal_newton(loss="squared", keep=4), jnp.zeros(1)
        >>> updates, state = tx.update(w, tx.init(w), w, example=(jnp.ones((1, 1)), jnp.array([3])))
        >>> updates.tolist(), proximal_newton_params(state).round(4).tolist()  # w waits for a solve
        ([0.0], [3.0])
    """
    found = find_states(state, ProximalNewtonState)
    if len(found) != 1:
        raise InputError(f"This state holds {len(found)} states of proximal_newton, not one.")
    (only,) = found
    theta = maths.finish(only.buffered.summary, only.buffered.held, only.rule)[0].theta
    return theta[:, 0] if theta.shape[1] == 1 else theta


@functools.partial(jax.jit, static_argnames="loss")
@jax.default_matmul_precision("highest")
def _screen(
    summary: FoldedRows[jax.Array], batch: PaddedRows, room: int, loss: Loss
) -> tuple[jax.Array, ...]:
    X = jnp.column_stack([jnp.ones(len(batch.y)), batch.values])
    rows = DenseRows(X, *jax.tree.map(jnp.asarray, (batch.y, batch.weights, batch.offset)))
    smooth = loss.smoothed(summary.rounding)
    z, e, hard = jax.vmap(functools.partial(_judged, summary, smooth))(rows)
    used = (jnp.arange(len(X)) < batch.size) & (jnp.cumsum(hard) - hard < room)
    easy = jax.tree.map(lambda part: (part.T * (used & ~hard)).T, rows)
    added = maths.fold(maths.blank(summary.theta), smooth, maths.scored(summary, easy))
    losses = (used * rows.weights) @ loss.value(z, rows.y)
    return used.sum(), used & hard, losses, added.value, added.gradient, added.hessian, z, e**2 / 3


def screen(rows: Rows, summary: FoldedRows[np.ndarray], loss: Loss, room: int) -> Screened:
    """For `engine="jax"`: what `update` does short of solving, to a batch of the first rows."""
    batch = next(batches(rows.with_matrix(rows.dense(rows.width)), rows.width, np.float64))
    with float64_off_tpu():
        found = jax.tree.map(np.array, _screen(summary, batch, room, loss))
    used, hard, losses, value, gradient, hessian, z, variance = found
    sums = float(losses) if np.isfinite(losses) else np.nan, float(value), gradient, hessian
    return Screened(int(used), np.flatnonzero(hard), *sums, z[:used], variance[:used])


@functools.partial(jax.jit, static_argnames="fixed")
@jax.default_matmul_precision("highest")
def _solve(
    summary: FoldedRows, held: DenseRows, l2: jax.Array, free: jax.Array, fixed: Rule
) -> tuple[FoldedRows, DenseRows, Scored]:
    return maths.solve(summary, held, fixed._replace(l2=l2, free=free))


def solve(summary: FoldedRows, held: DenseRows, rule: Rule) -> tuple[FoldedRows, DenseRows, Scored]:
    """For `engine="jax"`: `maths.solve`, from NumPy's arrays to NumPy's."""
    fixed = rule._replace(l2=None, free=None, backend=JAX)
    roomy = jax.tree.map(lambda part: padded(part, rule.capacity), held)
    with float64_off_tpu():
        solved = _solve(summary, roomy, rule.l2, rule.free, fixed)
    summary, kept, folded = jax.tree.map(np.array, solved)
    return summary, kept.take(kept.weights > 0), folded.take(folded.rows.weights > 0)
