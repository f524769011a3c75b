"""The mean and the variance of each mode, step by step. It is pure, and needs float64 mode."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from onepass_jax.core.arrays import Traced


class System(NamedTuple):
    """x' = Ax + b·(g + h·u + noise) for each mode, where u is x's first entry plus the drift.

    Attributes:
        matrix: [A b], at each step.
        read_out: The estimate after each step is r'x, plus its drift.
        drift: Of the parameters before each step and of the estimate after it: (steps, 2, drifts).
        drifts: Each of those directions, along the modes.
        curvatures: h.
        gradient: g.
        noise: The variance of a batch's gradient at the checkpoint.
        growth: The noise grows by this share for each unit by which the loss does.
    """

    matrix: Traced
    read_out: Traced
    drift: Traced
    drifts: Traced
    curvatures: Traced
    gradient: Traced
    noise: Traced
    growth: Traced

    def loss_change(self, mean: Traced, variance: Traced) -> Traced:
        """Where the modes have this mean, and this variance for each unit of their noise."""
        return mean @ self.gradient + (mean**2 + variance * self.noise) @ self.curvatures / 2


@functools.partial(jax.jit, static_argnums=2)
def follow(system: System, slots: jax.Array, count: int) -> jax.Array:
    """The estimate's mean, and its variance for each unit of noise: (count, 2, modes).

    `slots` says for each step where its figures go. A slot of `count` or more is for none.
    """
    size, modes = system.read_out.shape[1], len(system.curvatures)

    def times(matrix: jax.Array, array: jax.Array) -> jax.Array:
        """Each mode has its own small matrix, on the last axis, where SIMD wants it."""
        return functools.reduce(jnp.add, (matrix[:, j, None] * array[j] for j in range(size)))

    def step(carry: tuple[jax.Array, ...], now: tuple[jax.Array, ...]) -> tuple[Traced, None]:
        (mean, covariance, found), (matrix, read_out, drift, slot) = carry, now
        of_state, of_gradient = matrix[:, :-1, None], matrix[:, -1, None]
        slope = of_state + of_gradient[:, None] * jnp.eye(size, 1) * system.curvatures
        of_point, of_estimate = drift @ system.drifts
        change = system.loss_change(mean[0] + of_point, covariance[0, 0])
        level = jnp.maximum(1 + system.growth * change, 0)
        push = of_gradient * (system.gradient + system.curvatures * of_point)
        mean = times(slope, mean[:, None])[:, 0] + push
        covariance = times(slope, times(slope, covariance).swapaxes(0, 1))
        covariance += level * of_gradient * of_gradient[:, None]
        variance = jnp.sum(jnp.outer(read_out, read_out)[..., None] * covariance, axis=(0, 1))
        figures = jnp.stack([jnp.sum(read_out[:, None] * mean, axis=0) + of_estimate, variance])
        return (mean, covariance, found.at[slot].set(figures, mode="drop")), None

    start = jnp.zeros((size, modes)), jnp.zeros((size, size, modes)), jnp.zeros((count, 2, modes))
    steps = system.matrix, system.read_out, system.drift, slots
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, steps)[0][2]
