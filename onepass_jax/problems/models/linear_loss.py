"""The loss of a linear model on an example (x, y), and its curvature factor."""

import functools
from typing import Literal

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


def outputs_loss(loss: Literal["squared", "log"], l2: np.ndarray | None = None) -> Partial:
    """The same for a d × k matrix w: squares summed over k targets, or softmax on a class's number.

    `l2` has an entry for each row of w.
    """
    return Partial(_squares if loss == "squared" else _softmax, l2)


def linear_curvature(loss: str | ScalarLoss, l2: np.ndarray | None = None) -> CurvatureFactor:
    return CurvatureFactor(Partial(_functions(scalar_loss(loss))[1]), l2)


def _squares(l2: jax.Array | None, w: jax.Array, example: Example) -> jax.Array:
    x, y = example
    return jnp.sum((jnp.sum(w * x[:, None], axis=0) - y) ** 2) / 2 + _penalty(l2, w)


def _softmax(l2: jax.Array | None, w: jax.Array, example: Example) -> jax.Array:
    x, y = example
    logs = jax.nn.log_softmax(jnp.sum(w * x[:, None], axis=0))
    return _penalty(l2, w) - jnp.sum(jnp.where(jnp.arange(len(logs)) == y, logs, 0))


def _penalty(l2: jax.Array | None, w: jax.Array) -> jax.Array | float:
    return 0.0 if l2 is None else jnp.sum(l2[:, None] * w**2) / 2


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
