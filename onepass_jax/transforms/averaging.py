"""Polyak-Ruppert averaging of the iterates of any optax transform."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onepass_jax.core.errors import InputError
from onepass_jax.transforms.arguments import (
    Number,
    check_range,
    is_traced,
    require_params,
    require_transform,
)
from onepass_jax.transforms.keywords import with_keywords
from onepass_jax.transforms.roundoff import RoundoffState, carry_roundoff
from onepass_jax.transforms.running_mean import RunningMean
from onepass_jax.transforms.states import (
    find_states,
    is_masked,
    require_last_in_chains,
    shaped_like,
    unboxed,
)


class AverageState(NamedTuple):
    num_iterates: jax.Array  # int32 scalar; those before the start count too
    latest_weight: jax.Array  # μ_t; this and γ tell a wrapper what kind of average it is
    decay: Any
    average: RunningMean
    inner_state: optax.OptState
    roundoff: RoundoffState


class MovingAverageState(AverageState):
    """Its own class, so that a wrapper can tell a mean that never settles from one that does."""


def averaged(
    inner: optax.GradientTransformation,
    *,
    start: Number = 0,
    decay: Number = 0,
    forgetting: Number | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Step as `inner` does, and keep a mean of the iterates (Polyak and Juditsky, 1992).

    .. math:: \bar w_t = \bar w_{t-1} + \mu_t (w_t - \bar w_{t-1}), \qquad
        \mu_t = \frac{\gamma + 1}{\max(1, t - s) + \gamma}

    Read the mean with `averaged_params`. The wrapper must see the final update, so its mean is
    refused if other links of a chain follow it. Put it inside `optax.MultiSteps` and
    `optax.apply_if_finite`, or it counts the steps that they skip. For half-precision parameters
    the mean is kept in float32, and steps too small to move them are saved up until they do.

    The mean carries its rounding error along, so that it stays right in float32.

    Args:
        inner: Any optax transform.
        start: s. The mean covers the iterates after step s; until then it follows the iterate.
        decay: γ. Iterate t gets a weight that grows as t^γ: 0 is the uniform mean, and more
            forgets the start faster at the price of (γ+1)²/(2γ+1) times the variance. It is not
            the decay of a moving average: for that, give `forgetting`.
        forgetting: f, for an exponential moving average of about 1/f iterates, in which each
            weighs 1 − f times the next. The weights always sum to 1, so the start leaves no bias.

    Examples:
        >>> tx, w = averaged(optax.sgd(0.5)), jnp.array(8.0)
        >>> state = tx.init(w)
        >>> for _ in range(2):  # the gradient of w**2 / 2 is w, so the iterates are 4 and 2
        ...     updates, state = tx.update(w, state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> float(averaged_params(state))
        3.0

    References:
        [Polyak and Juditsky (1992)](https://doi.org/10.1137/0330046).
        For `decay`, [Shamir and Zhang (2013)](http://proceedings.mlr.press/v28/shamir13.pdf).
    """
    require_transform("What is averaged", inner)
    check_range("start", start, at_least=0)
    if not is_traced(start) and np.any((np.asarray(start) > 0) & (np.asarray(start) < 1)):
        raise InputError(
            f"start counts steps, but is {start}. For a share of the training, multiply it by the "
            "number of steps."
        )
    check_range("decay", decay, at_least=0)
    if forgetting is not None:
        _check_forgetting(forgetting, decay)
    state_class = AverageState if forgetting is None else MovingAverageState
    # In NumPy it stays a number that a wrapper can check, even under jit.
    recorded_decay = jnp.float32(decay) if is_traced(decay) else np.asarray(decay, np.float32)
    wrapped, carry = with_keywords(inner), carry_roundoff()

    def init(params: optax.Params) -> AverageState:
        return state_class(
            jnp.zeros((), jnp.int32),
            jnp.ones((), jnp.float32),
            recorded_decay,
            RunningMean.starting_at(params),
            wrapped.init(params),
            carry.init(params),
        )

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, AverageState]:
        require_params(params, "averaged")
        updates, inner_state = wrapped.update(updates, state.inner_state, params, **extra_args)
        updates, roundoff = carry.update(updates, state.roundoff, params)
        t = optax.safe_increment(state.num_iterates)
        count = jnp.maximum(t - start, 1).astype(float)
        if forgetting is None:
            weight = (decay + 1) / (count + decay)
        else:  # f / (1 − (1 − f)^count), without cancellation
            weight = jnp.where(
                count > 1, -forgetting / jnp.expm1(count * jnp.log1p(-forgetting)), 1
            )
        average = state.average.moved_towards(optax.apply_updates(params, updates), weight)
        kind = jnp.float32(weight), recorded_decay
        return updates, state_class(jnp.asarray(t), *kind, average, inner_state, roundoff)

    return optax.GradientTransformationExtraArgs(init, update)


def averaged_params(state: optax.OptState, params: optax.Params | None = None) -> Any:
    r"""The mean :math:`\bar w_t` that `averaged` keeps, however deep its state is nested.

    With Flax NNX, call `nnx.update(model, averaged_params(optimizer.opt_state))` once training
    ends. If only a part is averaged, pass `nnx.state(model, nnx.Param)` as `params`.

    Args:
        state: The state of a transform that contains `averaged`.
        params: The current parameters. They fill in what a mask left unaveraged, and give the
            shape back after `optax.flatten`.

    Examples:
        >>> tx = optax.apply_if_finite(averaged(optax.adam(0.1)), max_consecutive_errors=3)
        >>> averaged_params(tx.init({"w": jnp.ones(2)}))
        {'w': Array([1., 1.], dtype=float32)}
    """
    averages = [unboxed(found.average.value) for found in find_states(state, AverageState)]
    if not averages:
        raise InputError("This state holds no average. Wrap the optimiser: op.averaged(tx).")
    require_last_in_chains(state, AverageState, "op.averaged")
    if params is None:
        return jax.tree.map(_sole_average, *averages, is_leaf=is_masked)
    if isinstance(params, optax.LookaheadParams) and not isinstance(averages[0], type(params)):
        params = params.fast  # the average is inside the lookahead
    bare = unboxed(params)
    averages = [shaped_like(bare, average) for average in averages]
    filled = jax.tree.map(lambda now, *means: _sole_average(*means, default=now), bare, *averages)
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(filled))


def _check_forgetting(forgetting: Number, decay: Number) -> None:
    check_range("forgetting", forgetting, above=0)
    if not is_traced(forgetting) and np.any(np.asarray(forgetting) >= 1):
        raise InputError(
            f"forgetting is the share dropped at each step, so it must be below 1, but is "
            f"{forgetting}. To remember about n steps, pass 1/n."
        )
    if not is_traced(decay) and np.any(decay):
        raise InputError("decay and forgetting are two ways to weigh the iterates. Give only one.")


def _sole_average(*candidates: Any, default: Any = None) -> Any:
    owned = [candidate for candidate in candidates if not is_masked(candidate)]
    if len(owned) > 1:
        raise InputError(
            "This state holds several averages of one parameter. Keep a single op.averaged, "
            "around the whole chain, or pass only the part of the state that you mean."
        )
    if not owned and default is None:
        raise InputError(
            "A mask left some parameters unaveraged. Call op.averaged_params(state, params) to "
            "fill them in with their current values."
        )
    return owned[0] if owned else default
