"""The state that all four estimators share, and the read-outs of it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from onepass_jax.core.errors import InputError, check_level
from onepass_jax.transforms.arguments import (
    is_traced,
    ravel,
    require_full_precision,
    require_params,
    require_real,
)
from onepass_jax.transforms.averaging import AverageState
from onepass_jax.transforms.keywords import with_keywords
from onepass_jax.transforms.read_out import estimate_of, iterate_of
from onepass_jax.transforms.states import find_states, require_last_in_chains, unboxed


class Statistics(Protocol):
    """What an estimator keeps: a pytree, over the flattened parameters."""

    def spread(self) -> jax.Array:
        """A matrix, or its diagonal, whose square roots set the widths. Infinite if unknown."""

    def critical_value(self, level: float) -> float: ...

    def why_unknown(self) -> str:
        """Why the spread may be infinite, and what to do."""


class IntervalState(NamedTuple):
    estimate: Any
    statistics: Statistics
    inner_state: optax.OptState


class Step(NamedTuple):
    """What an estimator may look at, after the inner transform has stepped."""

    gradient: Any
    params: Any  # before the step
    iterate: Any  # after it
    estimate: Any
    inner_state: optax.OptState
    keywords: Mapping[str, Any]


class Interval(NamedTuple):
    """The ends of two-sided intervals.

    Examples:
        >>> lower, upper = Interval(9.8, 10.2)  # as `conf_int` returns it
        >>> lower < 10 < upper
        True
    """

    lower: Any
    upper: Any


def conf_int(
    state: optax.OptState, level: float = 0.95, *, contrasts: ArrayLike | None = None
) -> Interval:
    r"""An interval for each parameter of w*: the estimate ± a critical value times its spread.

    Where there is no interval yet, this raises; under `jit` or `vmap`, the ends are infinite.

    Args:
        state: The state of a transform that contains one of the four estimators.
        level: The probability with which each interval should cover its parameter.
        contrasts: A matrix C, for intervals on Cw* in place of w*. It needs a full form.

    Examples:
        >>> import onepass_jax as op
        >>> tx, w = op.inference.plug_in(op.newton(damping=1e-6)), jnp.array(0.0)
        >>> state, update = tx.init(w), jax.jit(tx.update)
        >>> for x in [9.0, 11.0] * 50:  # the mean is 10, and its standard error 0.1
        ...     updates, state = update(w - x, state, w, curvature=1.0)
        ...     w = optax.apply_updates(w, updates)
        >>> [round(float(end), 1) for end in conf_int(state, 0.95)]
        [9.8, 10.2]
    """
    found = _interval_state(state)
    spread = _checked_spread(found.statistics)
    centre, unravel = ravel(found.estimate)
    if contrasts is not None:
        rows = jnp.asarray(contrasts, centre.dtype)
        if spread.ndim == 1 or rows.shape[-1:] != centre.shape:
            raise InputError(
                f"contrasts needs a column for each of the {len(centre)} parameters, and an "
                "estimator made with diagonal=False."
            )
        variance = jnp.einsum("...i,ij,...j", rows, spread, rows, precision="highest")
        centre, unravel = jnp.sum(rows * centre, axis=-1), lambda ends: ends
        variance = jnp.where(jnp.isnan(variance), jnp.inf, variance)
    else:
        variance = spread if spread.ndim == 1 else jnp.diagonal(spread)
    half_width = found.statistics.critical_value(check_level(level)) * jnp.sqrt(variance)
    return Interval(unravel(centre - half_width), unravel(centre + half_width))


def covariance(state: optax.OptState) -> jax.Array:
    r"""The estimate's covariance over the flattened parameters, or its diagonal in that form.

    For an efficient method this estimates :math:`H^{-1} G H^{-1} / t`.

    Examples:
        >>> import onepass_jax as op
        >>> tx = op.inference.batch_means(op.averaged(optax.identity()), batch_length=1)
        >>> state = tx.init(0.0)
        >>> for iterate in [1.0, 2.0, 6.0]:
        ...     _, state = tx.update(iterate, state, 0.0)
        >>> round(float(covariance(state)[0]), 4)  # their variance, 7, over their number
        2.3333
    """
    statistics = _interval_state(state).statistics
    if not getattr(statistics, "is_covariance", True):
        raise InputError(
            "Random scaling gives intervals, but its spread stays random and estimates no "
            "covariance. Call conf_int, or use plug_in, batch_means or bootstrap."
        )
    return _checked_spread(statistics)


def with_statistics(
    name: str,
    inner: optax.GradientTransformation,
    start: Callable[[Any, optax.OptState], Statistics],
    add: Callable[[Any, Step], Statistics],
) -> optax.GradientTransformationExtraArgs:
    """Step as `inner` does, and keep `start(params, inner_state)` up to date with `add`."""
    wrapped = with_keywords(inner)

    def init(params: optax.Params) -> IntervalState:
        require_real(params)
        require_full_precision(params, f"their rounding can exceed the intervals of {name}()")
        inner_state = wrapped.init(params)
        estimate = jax.tree.map(jnp.array, estimate_of(inner_state, params))
        return IntervalState(estimate, start(params, inner_state), inner_state)

    def update(updates: Any, state: Any, params: Any = None, **keywords: Any) -> tuple[Any, Any]:
        require_params(params, name)
        moves, inner_state = wrapped.update(updates, state.inner_state, params, **keywords)
        iterate = iterate_of(optax.apply_updates(params, moves))
        estimate = estimate_of(inner_state, iterate)
        step = Step(updates, params, iterate, estimate, inner_state, keywords)
        return moves, IntervalState(estimate, add(state.statistics, step), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def whole_average(inner_state: optax.OptState, params: Any) -> AverageState | None:
    """The average, if there is one. It must cover all the parameters."""
    found = find_states(inner_state, AverageState)
    sizes = [optax.tree.size(iterate_of(each.average.value)) for each in found]
    if found and sizes != [optax.tree.size(iterate_of(params))]:
        raise InputError("Intervals need one op.averaged, around all of the parameters.")
    return found[0] if found else None


def outer(vector: jax.Array, like: jax.Array) -> jax.Array:
    """vv', or its diagonal if `like` is one."""
    return vector**2 if like.ndim == 1 else vector[:, None] * vector[None, :]


def _interval_state(state: optax.OptState) -> IntervalState:
    found = find_states(state, IntervalState)
    if len(found) != 1:
        raise InputError(
            f"This state holds {len(found)} interval estimators. Wrap the optimiser in exactly one "
            "of op.inference.plug_in, random_scaling, batch_means and bootstrap."
        )
    require_last_in_chains(state, IntervalState, "the interval estimator")
    return unboxed(found[0])


def _checked_spread(statistics: Statistics) -> jax.Array:
    spread = statistics.spread()
    known = jnp.isfinite(spread).all()
    if not is_traced(known) and not known:
        raise InputError(f"There is no interval: the run diverged, or {statistics.why_unknown()}")
    return jnp.where(known, spread, jnp.inf)
