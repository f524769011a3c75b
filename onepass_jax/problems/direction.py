"""A stand-in loss whose gradient is a given direction, so that all else can differentiate it."""

import functools

import jax
import jax.numpy as jnp

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.theory.derivatives import Loss, as_partial


def loss_along(direction: Loss) -> jax.tree_util.Partial:
    """The loss whose value is 0, and whose gradient is `direction(params, example)`."""
    return jax.tree_util.Partial(loss_of_direction, as_partial(direction))


@jax.custom_jvp
def loss_of_direction(direction: Loss, params: PyTree, example: PyTree) -> jax.Array:
    found = jax.eval_shape(direction, params, example)
    if jax.tree.map(jnp.shape, found) != jax.tree.map(jnp.shape, params):
        raise InputError(
            f"direction(params, example) must be shaped like the parameters, "
            f"{jax.tree.map(jnp.shape, params)}, but is {jax.tree.map(jnp.shape, found)}."
        )
    return jnp.zeros((), jnp.result_type(*jax.tree.leaves(params)))


@loss_of_direction.defjvp
def _along_direction(
    primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[jax.Array, jax.Array]:
    direction, params, example = primals
    terms = jax.tree.map(lambda h, move: jnp.sum(h * move), direction(params, example), tangents[1])
    zero = jnp.zeros((), jnp.result_type(*jax.tree.leaves(params)))
    return zero, functools.reduce(jnp.add, jax.tree.leaves(terms)).astype(zero.dtype)


def is_direction(loss: jax.tree_util.Partial) -> bool:
    return loss.func is loss_of_direction
