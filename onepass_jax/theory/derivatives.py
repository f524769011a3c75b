"""H and G of any loss, by automatic differentiation over a set of examples, in float64."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from onepass_jax.core.errors import InputError
from onepass_jax.core.memory import require_memory
from onepass_jax.theory.precision import call_in_float64

Loss = Callable[[Any, Any], Any]

_ROWS_AT_ONCE = 8192


def hessian(loss: Loss, params: Any, examples: Any) -> np.ndarray:
    r"""The mean over the examples of :math:`\nabla^2 \ell`: H, if `params` is the optimum.

    Args:
        loss: `loss(params, example)`, a scalar.
        params: Any pytree. The matrix follows the order of `jax.flatten_util.ravel_pytree`.
        examples: A pytree of arrays with an example in each row.

    Examples:
        >>> hessian(lambda w, x: (w * x) ** 2 / 2, 0.0, np.array([1.0, 3.0]))
        array([[5.]])
    """
    return _finite("Hessian", mean_over(example_hessian, loss, params, examples))


def gradient_covariance(loss: Loss, params: Any, examples: Any) -> np.ndarray:
    r"""The covariance over the examples of :math:`\nabla \ell`: G, if `params` is the optimum.

    The arguments are those of `hessian`. The divisor is the number of examples.

    Examples:
        >>> gradient_covariance(lambda w, x: (w - x) ** 2 / 2, 0.0, np.array([1.0, 5.0]))
        array([[4.]])
    """
    mean = mean_over(example_gradient, loss, params, examples)
    return _finite("gradient", mean_over(_gradient_spread, loss, params, examples, mean))


def count_rows(examples: Any) -> int:
    """The common length of a pytree's arrays."""
    lengths = [np.shape(leaf)[0] if np.ndim(leaf) else 0 for leaf in jax.tree.leaves(examples)]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise InputError(
            "Each array must have one row for each example, and at least one row, but their "
            f"lengths are {lengths}. Pass NumPy or JAX arrays, not lists of numbers."
        )
    return lengths[0]


def as_partial(function: Callable[..., Any]) -> jax.tree_util.Partial:
    """The function as a pytree, so that the arrays bound to it reach `jit` as arguments."""
    is_partial = isinstance(function, jax.tree_util.Partial)
    return function if is_partial else jax.tree_util.Partial(function)  # type: ignore[return-value]


def mean_over(
    quantity: Callable[..., Any], loss: Loss, params: Any, examples: Any, *extra: Any
) -> Any:
    """The mean over the examples of `quantity(loss_of_flat_params, flat_params, *extra)`."""
    rows = count_rows(examples)
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    require_memory(
        64 * size**2, f"H and G for {size:,} parameters", "Study a model with fewer parameters."
    )
    chunk_rows = max(1, min(_ROWS_AT_ONCE, 2**23 // size**2))
    total = 0.0
    for first in range(0, rows, chunk_rows):
        chunk = jax.tree.map(operator.itemgetter(slice(first, first + chunk_rows)), examples)
        total += call_in_float64(_sum_of(quantity), as_partial(loss), params, chunk, extra)
    return total / rows


def example_value(loss: Callable[[jax.Array], jax.Array], flat: jax.Array) -> jax.Array:
    return loss(flat)


def example_gradient(loss: Callable[[jax.Array], jax.Array], flat: jax.Array) -> jax.Array:
    return jax.grad(loss)(flat)


def example_hessian(loss: Callable[[jax.Array], jax.Array], flat: jax.Array) -> jax.Array:
    return jax.hessian(loss)(flat)


def _gradient_spread(loss: Any, flat: jax.Array, mean: jax.Array) -> jax.Array:
    centred = jax.grad(loss)(flat) - mean
    return jnp.outer(centred, centred)


@functools.cache  # one function object for each quantity, so that it compiles once
def _sum_of(quantity: Callable[..., Any]) -> Callable[..., jax.Array]:
    def total(loss: Loss, params: Any, examples: Any, extra: Any) -> jax.Array:
        flat, unravel = ravel_pytree(params)
        each = jax.vmap(lambda row: quantity(lambda w: loss(unravel(w), row), flat, *extra))
        return jnp.sum(each(examples), axis=0)

    return total


def _finite(what: str, matrix: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrix).all():
        raise InputError(
            f"The loss's {what} is NaN or infinite on some examples. Check the data for missing "
            "values, and that the loss is smooth at these parameters."
        )
    return (matrix + matrix.T) / 2
