"""Where an optimiser takes its gradient, and which point it offers as its estimate.

For most optimisers both are the iterate. The exceptions are known by their states:

    op.averaged       the mean, whatever it wraps
    lookahead         the slow weights, or a mean kept inside it; the gradient is at the fast ones
    schedule_free     the evaluation point x; the iterate is y, where the gradient is taken
    sam               what its optimiser offers at the last point that was not adversarial
"""

import contextlib
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MechanicState, SAMState, ScheduleFreeState

from onepass_jax.core.errors import InputError
from onepass_jax.transforms.averaging import AverageState
from onepass_jax.transforms.states import (
    find_states,
    is_masked,
    require_last_in_chains,
    shaped_like,
)

_NAMES: dict[type, str] = {
    AverageState: "op.averaged",
    optax.LookaheadState: "optax.lookahead",
    ScheduleFreeState: "a schedule-free method",
    SAMState: "optax.contrib.sam",
    MechanicState: "optax.contrib.mechanize",
}

LOOKAHEAD_GOES_OUTSIDE = (
    "optax.lookahead keeps a fast and a slow copy of the parameters, which other transforms do not "
    "expect. Use it once, around the whole chain; only op.averaged and intervals may go around it."
)


def start(
    tx: optax.GradientTransformation, params: optax.Params
) -> tuple[optax.Params, optax.OptState]:
    """The first (params, state). `optax.lookahead` holds a fast and a slow copy of the params."""
    pair = optax.LookaheadParams.init_synced(params)
    outer = []
    # The pair is tried first, as lookahead logs a complaint about anything else. Another
    # transform may fail on it in any way, and a true fault shows again below.
    with contextlib.suppress(Exception):
        outer = find_states(jax.eval_shape(tx.init, pair), optax.LookaheadState)
    first = pair if outer else params
    state = tx.init(first)
    found = find_states(state, optax.LookaheadState)
    if found and (len(outer) != 1 or find_states(found[0].fast_state, optax.LookaheadState)):
        raise InputError(LOOKAHEAD_GOES_OUTSIDE)
    return first, state


def gradient_point(params: optax.Params) -> optax.Params:
    """The parameters that the loss is evaluated at."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def iterate_of(params: optax.Params) -> optax.Params:
    """The parameters themselves, or the slow ones of a lookahead pair."""
    return params.slow if isinstance(params, optax.LookaheadParams) else params


def estimate_of(state: optax.OptState, params: optax.Params) -> optax.Params:
    """The point that the optimiser offers, shaped like the problem's parameters.

    Under `optax.partition` each part offers its own. Two offers for one parameter are refused.
    """
    iterate, parts = iterate_of(params), _parts(state)

    def choose(now: jax.Array, *offers: Any) -> jax.Array:
        makers = [i for i, offer in enumerate(offers) if not is_masked(offer)]
        if len(makers) > 1:
            _refuse(parts[makers[0]], "beside", parts[makers[1]])
        return offers[makers[0]] if makers else now

    estimate = jax.tree.map(choose, iterate, *(_offer(part, iterate) for part in parts))
    require_last_in_chains(state, AverageState, _NAMES[AverageState])
    return estimate


def _parts(state: optax.OptState) -> list[Any]:
    """The outermost states whose estimate is not the iterate."""
    parts: list[Any] = []
    found: list[Any] = find_states(state, tuple(_NAMES))
    for part in found:
        if isinstance(part, MechanicState):  # it rescales the steps after the inner one took them
            _require_plain(part.base_optimizer_state, part)
        elif isinstance(part, SAMState) and part.cache is None:  # the opaque mode hides its detour
            parts += _parts(part.opt_state)
        else:
            parts.append(part)
    return parts


def _offer(part: Any, iterate: optax.Params) -> optax.Params:
    """One part's estimate, with a hole for each parameter that a mask keeps from it."""
    if isinstance(part, AverageState):
        if any(sam.cache is not None for sam in find_states(part.inner_state, SAMState)):
            raise InputError(
                "An average around optax.contrib.sam would take in its adversarial points. "
                "Average inside it, as in sam(op.averaged(tx), ...), or pass opaque_mode=True."
            )
        return shaped_like(iterate, iterate_of(part.average.value))

    if isinstance(part, optax.LookaheadState):
        for inner in _parts(part.fast_state):
            if not isinstance(inner, AverageState):
                _refuse(inner, "inside", part)
        return estimate_of(part.fast_state, iterate)

    if isinstance(part, ScheduleFreeState):
        _require_plain(part.base_optimizer_state, part)

        def evaluation_point(y: jax.Array, z: Any) -> Any:  # from y = b1·x + (1 − b1)·z
            return z if is_masked(z) else (y - (1 - part.b1) * z) / part.b1

        return jax.tree.map(evaluation_point, iterate, shaped_like(iterate, part.z))

    if find_states(part.opt_state, optax.LookaheadState):
        raise InputError(LOOKAHEAD_GOES_OUTSIDE)

    def before_the_detour(now: jax.Array, cached: Any) -> jax.Array:
        return now if is_masked(cached) else jnp.where(part.steps_since_sync == 0, now, cached)

    cache = shaped_like(iterate, part.cache)
    estimate = estimate_of(part.opt_state, jax.tree.map(before_the_detour, iterate, cache))
    return jax.tree.map(lambda x, cached: cached if is_masked(cached) else x, estimate, cache)


def _require_plain(inner_state: optax.OptState, outer: object) -> None:
    if find_states(inner_state, optax.LookaheadState):
        raise InputError(LOOKAHEAD_GOES_OUTSIDE)
    for inner in _parts(inner_state):
        _refuse(inner, "inside", outer)


def _refuse(first: object, relation: str, second: object) -> NoReturn:
    one, other = (
        next(name for kind, name in _NAMES.items() if isinstance(part, kind))
        for part in (first, second)
    )
    raise InputError(
        f"With {one} {relation} {other}, it is not clear which point is the estimate. Keep one of "
        "them, put a single op.averaged around the whole, or in a study say what to measure with "
        "op.Method(tx, estimate=...)."
    )
