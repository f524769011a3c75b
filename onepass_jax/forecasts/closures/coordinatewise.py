"""A step that treats each coordinate alone, at many points, with its slopes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from onepass_jax.forecasts.trace.step import Clock, TracedStep


class Moves(NamedTuple):
    """Each is a list over the k arrays of x, of arrays of shape (points, d)."""

    move: list[jax.Array]
    by_state: list[list[jax.Array]]  # first over the array that was nudged
    by_gradient: list[jax.Array]


def moves(
    step: TracedStep,
    clock: Clock,
    arrays: Sequence[jax.Array],
    growth: Sequence[jax.Array],
    gradients: jax.Array,
    widths: Sequence[jax.Array] | None = None,
) -> Moves:
    """k + 1 derivatives do, where a full Jacobian would take (k + 1)d.

    With `widths`, one for each array and then the gradient's, they are central differences.
    """
    inputs = [*arrays, gradients]

    def move(inputs: list[jax.Array]) -> list[jax.Array]:
        return jax.vmap(lambda *each: step.move(clock, each[:-1], each[-1]))(*inputs)

    def along(nudged: int, direction: jax.Array) -> list[jax.Array]:
        def of_one(array: jax.Array) -> list[jax.Array]:
            return move([*inputs[:nudged], array, *inputs[nudged + 1 :]])

        if widths is None:
            return jax.jvp(of_one, (inputs[nudged],), (direction,))[1]
        nudges = jnp.stack([direction, -direction]) * widths[nudged]
        return [
            (x[0] - x[1]) / (2 * widths[nudged]) for x in jax.vmap(of_one)(inputs[nudged] + nudges)
        ]

    by_state = [along(i, direction) for i, direction in enumerate(growth)]
    return Moves(move(inputs), by_state, along(len(arrays), jnp.ones_like(gradients)))
