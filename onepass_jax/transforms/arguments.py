"""Checks of what a transform is built from and called with."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from onepass_jax.core import numbers
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError

# A Python number, or a traced one: sweeps and `optax.inject_hyperparams` pass tracers.
Number = float | jax.Array


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def check_range(
    name: str, value: Any, *, above: float | None = None, at_least: float | None = None
) -> None:
    """Check a hyperparameter, unless it is traced and so has no value yet."""
    if not is_traced(value):
        numbers.check_range(name, value, above=above, at_least=at_least)


def require_transform(name: str, transform: Any) -> None:
    if not (hasattr(transform, "init") and hasattr(transform, "update")):
        raise InputError(
            f"{name} must be an optax transform, but is {transform!r}. "
            "If it is a factory, call it first: optax.adam(1e-3), not optax.adam."
        )


def require_params(params: Any, transform: str) -> None:
    if params is None:
        raise InputError(
            f"{transform}() needs the current parameters, and got params=None. "
            "Call tx.update(grads, state, params)."
        )


def is_half_precision(leaf: ArrayLike) -> bool:
    dtype = jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def require_full_precision(params: optax.Params, reason: str) -> None:
    """Refuse half precision, for this `reason`."""
    for leaf in filter(is_half_precision, jax.tree.leaves(params)):
        raise InputError(
            f"Some parameters are {jnp.result_type(leaf)}, and {reason}. Keep the parameters in "
            "float32, and cast them inside the model where speed calls for it."
        )


def require_real(tree: PyTree, name: str = "the parameters") -> None:
    """Curvature in complex numbers is not one d × d matrix, and they have no intervals."""
    if any(map(jnp.iscomplexobj, jax.tree.leaves(tree))):
        raise InputError(
            f"There are complex numbers in {name}, and this method is for real ones. Keep the real "
            "and the imaginary parts as separate real parameters, and join them in the loss."
        )


def bind_keywords(value_fn: Callable[..., Any], keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """Give `value_fn` those of the update's keywords that it names, as optax's line searches do."""
    named = list(inspect.signature(value_fn).parameters)[1:]
    return functools.partial(value_fn, **{key: keywords[key] for key in named if key in keywords})


def ravel(tree: Any) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
    """Flatten to at least float32: curvature is meaningless in half precision."""
    flat, unravel = ravel_pytree(tree)
    wide = flat.astype(jnp.promote_types(flat.dtype, jnp.float32))
    return wide, lambda vector: unravel(vector.astype(flat.dtype))
