"""What the recursions of affine optimisers share: the a, A and B of x' = x + a + Ax + Bg."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.forecasts.recursions.interface import Recursion
from onepass_jax.forecasts.trace.compiling import Compiled
from onepass_jax.forecasts.trace.step import Clock, TracedStep


class AffineRecursion(Recursion):
    def affine_parts(self, clock: Clock, origin: np.ndarray) -> tuple[np.ndarray, ...]:
        """a, A and B, with x measured from `origin`, in the recursion's layout."""
        return self._parts(clock, origin)

    @functools.cached_property
    def _parts(self) -> Callable[[Clock, np.ndarray], tuple[np.ndarray, ...]]:
        parts = functools.partial(_in_blocks if self.blocked else _dense, self.traced)
        return Compiled(parts, sum(self.traced.sizes) ** (1 if self.blocked else 2))


def _dense(step: TracedStep, clock: Clock, origin: jax.Array) -> tuple[jax.Array, ...]:
    def move(x: jax.Array, gradient: jax.Array) -> jax.Array:
        return jnp.concatenate(step.move(clock, step.split(x), gradient))

    zero = jnp.zeros_like(origin[step.point])
    return move(origin, zero), *jax.jacfwd(move, argnums=(0, 1))(origin, zero)


def _in_blocks(step: TracedStep, clock: Clock, origin: jax.Array) -> tuple[jax.Array, ...]:
    """One derivative along all the coordinates at once gives a column of each one's block."""

    def move(both: jax.Array) -> jax.Array:
        return jnp.stack(step.move(clock, list(both[:-1]), both[-1]))

    at = jnp.concatenate([origin, jnp.zeros_like(origin[:1])])
    offset, along = jax.linearize(move, at)
    directions = jnp.broadcast_to(jnp.eye(len(at))[..., None], (len(at), *at.shape))
    slopes = jax.vmap(along, out_axes=1)(directions)
    return offset, slopes[:, :-1], slopes[:, -1]
