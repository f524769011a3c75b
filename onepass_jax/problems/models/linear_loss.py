"""The loss of a linear model on an example (x, y), and its curvature factor."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onepass_jax.core.losses import ScalarLoss, scalar_loss
from onepass_jax.problems.models.base import CurvatureFactor
from onepass_jax.theory.derivatives import Loss

Example = tuple[jax.Array, jax.Array]


def linear_loss(loss: str | ScalarLoss, l2: np.ndarray | None = None) -> Partial:
    """ℓ(w·x, y) + Σ l2·w²/2, as `loss(params, example)`."""
    return Partial(_functions(scalar_loss(loss))[0], l2)


def linear_curvature(loss: str | ScalarLoss, l2: np.ndarray | None = None) -> CurvatureFactor:
    return CurvatureFactor(Partial(_functions(scalar_loss(loss))[1]), l2)


@functools.cache  # the same function objects each time, so that problems share compilations
def _functions(scalar: ScalarLoss) -> tuple[object, Loss]:
    def loss(l2: jax.Array | None, w: jax.Array, example: Example) -> jax.Array:
        x, y = example
        value = scalar.value(jnp.sum(w * x), y)
        return value if l2 is None else value + jnp.sum(l2 * w**2) / 2

    def curvature(w: jax.Array, example: Example) -> jax.Array:
        x, y = example
        return jnp.sqrt(scalar.curvature(jnp.sum(w * x), y)) * x

    return loss, curvature
