"""Steps that are too small for half-precision parameters, saved up until they count."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.transforms.arguments import is_half_precision


class RoundoffState(NamedTuple):
    """In float32, the part of the steps so far that each half-precision parameter has not taken."""

    roundoff: PyTree  # None for the other parameters, which so add no array to a state


def carry_roundoff() -> optax.GradientTransformationExtraArgs:
    """The last link of a chain: what rounding would take from a step is added to the next one.

    A bfloat16 weight near 1 ignores any step under 0.002, so a falling gain would stop it far from
    the optimum. This is Kahan's summation. Parameters of full precision are left as they are.
    """

    def init(params: optax.Params) -> RoundoffState:
        def zeros(leaf: jax.Array) -> jax.Array | None:
            return jnp.zeros_like(leaf, jnp.float32) if is_half_precision(leaf) else None

        return RoundoffState(jax.tree.map(zeros, params))

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if not jax.tree.leaves(state):
            return updates, state
        if params is None:
            raise InputError(
                "Half-precision parameters lose small steps in rounding, which can be made up for "
                "only if they are given. Call tx.update(grads, state, params)."
            )
        pairs = jax.tree.map(_carried, params, updates, state.roundoff)
        moves = jax.tree.map(lambda _, pair: pair[0], params, pairs)
        return moves, RoundoffState(jax.tree.map(lambda _, pair: pair[1], params, pairs))

    return optax.GradientTransformationExtraArgs(init, update)


def _carried(
    param: jax.Array, step: jax.Array, roundoff: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """The step to take, and the new roundoff."""
    if roundoff is None:
        return step, None

    def rounded(x: jax.Array) -> jax.Array:
        # XLA may skip a cast to a narrower type and back, so the digits are dropped explicitly.
        digits = jax.lax.reduce_precision(x, 8, jnp.finfo(param.dtype).nmant)
        return digits.astype(param.dtype).astype(jnp.float32)

    start, wanted = param.astype(jnp.float32), step.astype(jnp.float32) + roundoff
    move = rounded(rounded(start + wanted) - start)
    return move.astype(step.dtype), wanted - (rounded(start + move) - start)
