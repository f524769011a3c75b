"""The implicit (proximal) gradient step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
import optax
from jax.flatten_util import ravel_pytree

from onepass_jax.core.errors import InputError
from onepass_jax.transforms.arguments import (
    check_range,
    require_full_precision,
    require_params,
    require_real,
)
from onepass_jax.transforms.masks import loss_of

_SHORTEST_STRIDE = 2.0**-60  # with a large gain, the first trial can be off by many powers of ten


class ProximalState(NamedTuple):
    num_steps: jax.Array  # int32 scalar


class _Search(NamedTuple):
    iteration: jax.Array
    step: jax.Array
    done: jax.Array


def proximal(
    learning_rate: optax.ScalarOrSchedule, *, iterations: int | jax.Array = 50
) -> optax.GradientTransformationExtraArgs:
    r"""The implicit step, which on a convex loss is stable for any gain.

    .. math:: w_t = \arg\min_w\ C_t(w) + \frac{|w - w_{t-1}|^2}{2\eta_t}

    C_t is the mean loss on one example or a mini-batch: pass it to `update` as `value_fn`. The
    minimum is found by Newton's method with conjugate gradients, so no d × d matrix is formed.
    Whatever earlier links add to the gradient, such as weight decay, is stepped explicitly.

    Args:
        learning_rate: η_t, a number or a schedule.
        iterations: The most Newton iterations in a step. One solves least squares.

    Examples:
        >>> tx, w = proximal(3.0), jnp.array(8.0)  # an explicit step would overshoot to -16
        >>> updates, _ = tx.update(w, tx.init(w), w, value_fn=lambda w: w**2 / 2)
        >>> round(float(w + updates), 4)
        2.0

    References:
        [Bottou's one-pass talk](https://leon.bottou.org/slides/onepass/onepass.pdf);
        [Toulis and Airoldi (2017)](https://doi.org/10.1214/16-AOS1506).
    """
    check_range("iterations", iterations, at_least=1)
    if not callable(learning_rate):
        check_range("learning_rate", learning_rate, at_least=0)

    def init(params: optax.Params) -> ProximalState:
        require_real(params)
        require_full_precision(params, "proximal() cannot minimise a loss on so coarse a grid")
        return ProximalState(jnp.zeros((), jnp.int32))

    def update(
        updates: Any, state: Any, params: Any = None, *, value_fn: Any = None, **keywords: Any
    ) -> tuple[optax.Updates, ProximalState]:
        require_params(params, "proximal")
        if value_fn is None:
            raise InputError(
                "proximal() minimises the loss on the batch, so it needs that loss. "
                "Call tx.update(grads, state, params, value_fn=loss_on_this_batch)."
            )
        loss = loss_of(params, value_fn, keywords)
        start, unravel = ravel_pytree(params)
        gain = learning_rate(state.num_steps) if callable(learning_rate) else learning_rate
        with jax.default_matmul_precision("highest"):
            step = _implicit_step(
                lambda w: loss(unravel(w)),
                start,
                ravel_pytree(updates)[0],
                jnp.asarray(gain, start.dtype),
                iterations,
            )
        return unravel(step), ProximalState(jnp.asarray(optax.safe_increment(state.num_steps)))

    return optax.GradientTransformationExtraArgs(init, update)


def _implicit_step(
    loss: Callable[[jax.Array], jax.Array],
    start: jax.Array,
    gradient: jax.Array,
    gain: jax.Array,
    iterations: int | jax.Array,
) -> jax.Array:
    eps = float(jnp.finfo(start.dtype).eps)
    explicit_part = gradient - jax.grad(loss)(start)

    def objective(step: jax.Array) -> jax.Array:  # times η, so that η = 0 is no special case
        return gain * (loss(start + step) + jnp.sum(explicit_part * step)) + jnp.sum(step**2) / 2

    def newton_iteration(search: _Search) -> _Search:
        slope, hessian_times = jax.linearize(jax.grad(objective), search.step)
        direction, _ = jax.scipy.sparse.linalg.cg(hessian_times, -slope, tol=eps**0.75)
        descends = jnp.sum(direction * slope) < 0  # it may not, if the loss is not convex
        move = _backtrack(objective, search.step, jnp.where(descends, direction, -slope), eps)
        step = search.step + move
        # Convergence is quadratic, so after a move of √eps the rest is rounding.
        negligible = eps**0.5 * jnp.linalg.norm(step) + eps * jnp.linalg.norm(start)
        return _Search(search.iteration + 1, step, ~(jnp.linalg.norm(move) > negligible))

    return jax.lax.while_loop(
        lambda search: ~search.done & (search.iteration < iterations),
        newton_iteration,
        _Search(jnp.int32(0), jnp.zeros_like(start), jnp.bool_(False)),
    ).step


def _backtrack(
    objective: Callable[[jax.Array], jax.Array], point: jax.Array, direction: jax.Array, eps: float
) -> jax.Array:
    """Halve the move until it no longer raises the objective by more than rounding."""
    value = objective(point)
    ceiling = value + 16 * eps * jnp.abs(value)

    def is_too_long(stride: jax.Array) -> jax.Array:
        return ~(objective(point + stride * direction) <= ceiling) & (stride > _SHORTEST_STRIDE)

    return direction * jax.lax.while_loop(is_too_long, lambda s: s / 2, jnp.ones((), point.dtype))
