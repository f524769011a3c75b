"""Parameters on the host: checked, and turned into one vector and back."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError


def checked_params(name: str, params: PyTree) -> PyTree:
    """A pytree of finite floating-point NumPy arrays. A list of numbers is one array."""

    def is_numbers(node: object) -> bool:
        return isinstance(node, list) and all(isinstance(x, int | float) for x in node)

    def as_floats(leaf: ArrayLike) -> np.ndarray:
        array = np.array(leaf)
        return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(np.float64)

    params = jax.tree.map(as_floats, params, is_leaf=is_numbers)
    leaves = jax.tree.leaves(params)
    if not sum(leaf.size for leaf in leaves) or not all(np.isfinite(x).all() for x in leaves):
        raise InputError(f"{name} must hold at least one number, and no NaN or infinity.")
    return params


def vector(name: str, value: ArrayLike, size: int) -> np.ndarray:
    """`size` finite numbers, or one repeated."""
    array = np.asarray(value, np.float64)
    if array.shape not in ((), (size,)) or not np.isfinite(array).all():
        raise InputError(f"{name} must be one finite number or {size} of them, but is {array}.")
    return np.broadcast_to(array, size).copy()


def matrix(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Finite numbers of this shape, or one repeated."""
    array = np.asarray(value, np.float64)
    if array.shape not in ((), shape) or not np.isfinite(array).all():
        found = f"has the shape {array.shape}" if np.isfinite(array).all() else "is not finite"
        raise InputError(
            f"{name} must be one finite number or have the shape {shape}, but {found}."
        )
    return np.broadcast_to(array, shape).copy()


def flatten(params: PyTree) -> np.ndarray:
    """A pytree as one float64 vector, in the order of `ravel_pytree`."""
    return np.concatenate([np.ravel(np.asarray(x, np.float64)) for x in jax.tree.leaves(params)])


def unflatten(flat: np.ndarray, like: PyTree) -> PyTree:
    """The reverse of `flatten`, on the last axis: leading axes stay in front of each leaf."""
    leaves, structure = jax.tree.flatten(like)
    pieces = np.split(flat, np.cumsum([np.size(leaf) for leaf in leaves])[:-1], axis=-1)
    shapes = [flat.shape[:-1] + np.shape(leaf) for leaf in leaves]
    return jax.tree.unflatten(structure, map(np.reshape, pieces, shapes))


def count_numbers(tree: PyTree) -> int:
    """How many numbers a pytree of arrays, or of their shapes, holds."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def shapes_of(tree: PyTree) -> PyTree:
    """The shapes of a pytree's arrays, with the dtypes that JAX now gives them."""

    def shape(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(shape, tree)
