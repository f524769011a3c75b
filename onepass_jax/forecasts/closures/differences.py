"""Slopes as central differences, for a step whose derivative says nothing or cannot be taken.

A sign has no slope, but its mean over the noise has. A difference over a width like the noise's
finds that slope from the points that lie near the jump.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.forecasts import moments
from onepass_jax.forecasts.closures.points import Closure
from onepass_jax.forecasts.moments import StateMoments

# In standard deviations. At a jump this makes a slope 1 to 2% too small, and a narrower width would
# leave too few points near it. A continuous step needs only to outweigh the tolerance of its loops.
_AT_A_JUMP, _ELSEWHERE = 0.2, 0.01


def widths(
    origin: np.ndarray,
    now: StateMoments,
    closure: Closure,
    point: slice,
    noise: np.ndarray,
    curvature: np.ndarray,
    jumps: bool = True,
) -> np.ndarray:
    """For each entry of x. `noise` and `curvature` are the diagonals of Cov g and of H."""
    centre = np.abs(origin + now.mean)
    sd = np.sqrt(np.abs(moments.diagonal(now.covariance)))
    # A late average moves by a billionth of a nudge, which must still be far above its rounding.
    found = np.where(closure.roles.positive, centre, np.maximum(sd, 1e-2 * centre)).ravel()
    # The parameters may have settled far within the noise, and still act only through the gradient.
    found[point] = np.maximum(found[point], np.sqrt(np.abs(noise)) / np.abs(curvature))
    return (_AT_A_JUMP if jumps else _ELSEWHERE) * found.reshape(sd.shape) + 1e-150


def resolved(
    mean: np.ndarray, widths: np.ndarray, closure: Closure, together: int = 0
) -> np.ndarray:
    """The part of the mean that points can see. A smaller one carries none of them over a jump.

    The caller takes the rest through the slope, so that a bias goes on falling to 0. Where
    entries act on each other, each array of `together` entries is seen as a whole.
    """
    squares = (mean / widths).reshape(-1, together or 1) ** 2
    shares = np.broadcast_to(-np.expm1(-squares.sum(axis=1, keepdims=True)), squares.shape)
    return np.where(closure.roles.positive, mean, mean * shares.reshape(mean.shape))


def central(
    function: Callable[[jax.Array], tuple[jax.Array, jax.Array]], widths: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """As `jax.jacfwd(function, has_aux=True)` at 0, by differences over these widths."""
    nudges = jnp.concatenate([jnp.diag(widths), -jnp.diag(widths), jnp.zeros_like(widths)[None]])

    def evaluate(_: jax.Array, nudge: jax.Array) -> tuple[jax.Array, jax.Array]:
        return function(nudge)[::-1]

    blank = jnp.zeros_like(jax.eval_shape(function, widths)[1])
    at_zero, values = jax.lax.scan(evaluate, blank, nudges)
    above, below = jnp.split(values[:-1], 2)
    return (above - below).T / (2 * widths), at_zero
