"""H and G of any loss, by automatic differentiation over a set of examples, in float64."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.core.memory import require_memory
from onepass_jax.groups import encode_groups
from onepass_jax.theory import work
from onepass_jax.theory.precision import call_in_float64

Loss = Callable[[Any, Any], Any]

_ROWS_AT_ONCE = 8192


def automatic_hessian(loss: Loss, params: Any, examples: Any) -> np.ndarray:
    """The mean of the examples' Hessians, as JAX finds them. `flaws` says whether that is H."""
    return _finite("Hessian", mean_hessian(loss, params, examples))


def gradient_covariance(
    loss: Loss, params: Any, examples: Any, *, groups: ArrayLike | None = None
) -> np.ndarray:
    r"""The covariance over the examples of :math:`\nabla \ell`: G, if `params` is the optimum.

    The arguments are those of `hessian`. The divisor is the number of examples, n.

    `groups` holds an id for each example, and makes G cluster-robust: only different groups need
    be independent. With :math:`s_k` the sum of group k's centred gradients,
    :math:`G = \sum_k s_k s_k' / n`, so the optimum's covariance is still H⁻¹GH⁻¹/n. There is no
    correction for few groups.

    Examples:
        >>> loss, x = lambda w, x: (w - x) ** 2 / 2, np.array([1.0, 1.0, 5.0, 5.0])
        >>> gradient_covariance(loss, 0.0, x)
        array([[4.]])
        >>> gradient_covariance(loss, 0.0, x, groups=list("aabb"))
        array([[8.]])
    """
    mean = mean_over(example_gradient, loss, params, examples)
    each = _in_chunks(_each_of(example_gradient), loss, params, examples)
    if groups is None:
        centred = (gradients - mean for _, gradients in each)
        total = sum((rows.T @ rows for rows in centred), np.zeros(()))
        return _finite("gradient", total / count_rows(examples))
    ids, codes = encode_groups(groups, count_rows(examples), fewest=2)
    sums = np.zeros((len(ids), len(mean)))
    for rows, gradients in each:
        np.add.at(sums, codes[rows], gradients - mean)
    return _finite("gradient", sums.T @ sums / len(codes))


def count_rows(examples: Any) -> int:
    """The common length of a pytree's arrays."""
    lengths = [np.shape(leaf)[0] if np.ndim(leaf) else 0 for leaf in jax.tree.leaves(examples)]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise InputError(
            "Each array must have one row for each example, and at least one row, but their "
            f"lengths are {lengths}. Pass NumPy or JAX arrays, not lists of numbers."
        )
    return lengths[0]


def require_room_for_matrices(size: int) -> None:
    require_memory(
        64 * size**2, f"H and G for {size:,} parameters", "Study a model with fewer parameters."
    )


def as_partial(function: Callable[..., Any]) -> jax.tree_util.Partial:
    """The function as a pytree, so that the arrays bound to it reach `jit` as arguments."""
    is_partial = isinstance(function, jax.tree_util.Partial)
    return function if is_partial else jax.tree_util.Partial(function)  # type: ignore[return-value]


def mean_over(
    quantity: Callable[..., Any], loss: Loss, params: Any, examples: Any, *extra: Any
) -> Any:
    """The mean over the examples of `quantity(loss_of_flat_params, flat_params, *extra)`."""
    holds_matrix = quantity not in (example_value, example_gradient)
    chunks = _in_chunks(_sum_of(quantity), loss, params, examples, *extra, square=holds_matrix)
    return sum(total for _, total in chunks) / count_rows(examples)


def mean_hessian(loss: Loss, params: Any, examples: Any) -> np.ndarray:
    """The Hessian of the mean loss. No example's own is formed, which would be far slower."""
    chunks = _in_chunks(_hessian_of_sum, loss, params, examples, square=True)
    return sum((total for _, total in chunks), np.zeros(())) / count_rows(examples)


def example_value(loss: Callable[[jax.Array], jax.Array], flat: jax.Array) -> jax.Array:
    return loss(flat)


def example_gradient(loss: Callable[[jax.Array], jax.Array], flat: jax.Array) -> jax.Array:
    return jax.grad(loss)(flat)


def _hessian_of_sum(loss: Loss, params: Any, examples: Any, extra: Any) -> jax.Array:
    flat, unravel = ravel_pytree(params)
    return jax.hessian(lambda w: jnp.sum(jax.vmap(loss, (None, 0))(unravel(w), examples)))(flat)


def _in_chunks(
    function: Callable[..., jax.Array],
    loss: Loss,
    params: Any,
    examples: Any,
    *extra: Any,
    square: bool = False,
) -> Iterator[tuple[slice, Any]]:
    """Some rows at a time, and the function's value on them. A `square` one takes d² a row."""
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    require_room_for_matrices(size)
    chunk_rows = max(1, min(_ROWS_AT_ONCE, 2**23 // size ** (1 + square)))
    for first in range(0, count_rows(examples), chunk_rows):
        rows = slice(first, first + chunk_rows)
        chunk = jax.tree.map(operator.itemgetter(rows), examples)
        work.count(count_rows(chunk))
        yield rows, call_in_float64(function, as_partial(loss), params, chunk, extra)


@functools.cache  # one function object for each quantity, so that it compiles once
def _each_of(quantity: Callable[..., Any]) -> Callable[..., jax.Array]:
    def each(loss: Loss, params: Any, examples: Any, extra: Any) -> jax.Array:
        flat, unravel = ravel_pytree(params)
        of_rows = jax.vmap(lambda row: quantity(lambda w: loss(unravel(w), row), flat, *extra))
        return of_rows(examples)

    return each


@functools.cache
def _sum_of(quantity: Callable[..., Any]) -> Callable[..., jax.Array]:
    return lambda *arguments: jnp.sum(_each_of(quantity)(*arguments), axis=0)


def _finite(what: str, matrix: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrix).all():
        raise InputError(
            f"The loss's {what} is NaN or infinite on some examples. Check the data for missing "
            "values, and that the loss is smooth at these parameters."
        )
    return (matrix + matrix.T) / 2
