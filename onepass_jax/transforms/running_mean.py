"""A running mean that stays right in float32."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class RunningMean(NamedTuple):
    """A pytree's mean. Uncompensated, it would stall near a million float32 steps."""

    value: Any
    roundoff: Any  # what `value` was too coarse to absorb

    @classmethod
    def starting_at(cls, tree: Any) -> "RunningMean":
        # A copy, since one buffer cannot be donated twice; half precision is too coarse to keep.
        value = jax.tree.map(
            lambda x: jnp.array(x, jnp.promote_types(jnp.result_type(x), jnp.float32)), tree
        )
        return cls(value, jax.tree.map(jnp.zeros_like, value))

    def moved_towards(self, tree: Any, weight: Any) -> "RunningMean":
        """mean + weight·(tree − mean). A weight of 1 forgets the old mean exactly."""
        restart = weight == 1

        def move(mean: jax.Array, roundoff: jax.Array, x: jax.Array) -> jax.Array:
            return (x - mean - roundoff) * jnp.asarray(weight, mean.dtype) + roundoff

        moves = jax.tree.map(move, self.value, self.roundoff, tree)
        value = jax.tree.map(lambda m, d, x: jnp.where(restart, x, m + d), self.value, moves, tree)
        roundoff = jax.tree.map(
            lambda new, old, d: jnp.where(restart, 0, d - (new - old)), value, self.value, moves
        )
        return RunningMean(value, roundoff)
