"""One step's curvature, from the keywords of `update`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from onepass_jax.core.errors import InputError
from onepass_jax.transforms.arguments import check_range, ravel, require_params, require_real
from onepass_jax.transforms.masks import loss_of, masked_like
from onepass_jax.transforms.sketches import Products, estimate_diagonal

# Up to this many parameters, a product for each costs little more than the 24 of an estimate.
_LARGEST_EXACT_DIAGONAL = 64


class Curvature(NamedTuple):
    """F'F + diag(`penalty`) for the rows F of `factors`; or else `matrix`."""

    factors: jax.Array | None = None
    penalty: jax.Array | None = None
    matrix: jax.Array | None = None  # only its diagonal, in the diagonal form
    stderr: jax.Array | None = None  # of a diagonal that is estimated

    def summed(self, diagonal: bool) -> jax.Array:
        if self.factors is None:
            assert self.matrix is not None
            return self.matrix
        penalty = jnp.zeros_like(self.factors[0]) if self.penalty is None else self.penalty
        if diagonal:
            return jnp.sum(self.factors**2, axis=0) + penalty
        return jnp.matmul(self.factors.T, self.factors, precision="highest") + jnp.diag(penalty)


def measure_hessian(
    transform: str,
    diagonal: bool,
    updates: Any,
    params: Any,
    keywords: Mapping[str, Any],
    basis: jax.Array | None = None,
    *,
    seed: jax.Array,
) -> Curvature:
    """The factors that were given, or else the Hessian H of `value_fn`: B'HB, with a `basis` B.

    A long diagonal is estimated from random vectors, so `seed` must change from step to step.
    """
    if keywords.get("curvature") is not None:
        return from_factors(keywords["curvature"], keywords.get("l2"), updates)
    gradient, flat = _gradient(transform, params, keywords)
    times = hessian_products(transform, params, keywords)
    with jax.default_matmul_precision("highest"):
        if basis is not None:
            return Curvature(matrix=times(basis.T) @ basis)
        if not diagonal:
            return Curvature(matrix=jax.jacfwd(gradient)(flat))
    if len(flat) <= _LARGEST_EXACT_DIAGONAL:
        axes = jnp.eye(len(flat), dtype=flat.dtype)
        return Curvature(matrix=jnp.sum(times(axes) * axes, axis=1))
    estimate, stderr = estimate_diagonal(times, len(flat), flat.dtype, seed)
    return Curvature(matrix=estimate, stderr=stderr)


def hessian_products(transform: str, params: optax.Params, keywords: Mapping[str, Any]) -> Products:
    """Multiplies by the Hessian of `value_fn`, which it never forms."""
    gradient, flat = _gradient(transform, params, keywords)

    def times(rows: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jax.vmap(lambda row: jax.jvp(gradient, (flat,), (row,))[1])(rows)

    return times


def _gradient(
    transform: str, params: optax.Params, keywords: Mapping[str, Any]
) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
    """The gradient of `value_fn` as a function of a flat vector, and the parameters as one."""
    if keywords.get("value_fn") is None:
        raise InputError(
            f"{transform}() needs the loss or its curvature. Call tx.update(grads, state, params, "
            "value_fn=loss_on_this_batch), or pass curvature=factors."
        )
    require_params(params, transform)
    loss, (flat, unravel) = loss_of(params, keywords["value_fn"], keywords), ravel(params)
    return jax.grad(lambda w: loss(unravel(w))), flat


def from_factors(curvature: Any, l2: Any, updates: Any) -> Curvature:
    require_real(curvature, "curvature")
    leaves, structure = jax.tree.flatten(updates)
    dtype = ravel(updates)[0].dtype
    factors, given = jax.tree.flatten(masked_like(updates, curvature))
    if given != structure:  # type: ignore[operator]
        raise InputError(
            f"curvature must be a pytree like the parameters, {structure}, but is {given}."
        )
    leading = jnp.shape(factors[0])[: max(0, jnp.ndim(factors[0]) - jnp.ndim(leaves[0]))]
    for factor, leaf in zip(factors, leaves, strict=True):
        if jnp.shape(factor) != leading + jnp.shape(leaf):
            raise InputError(
                f"curvature has shape {jnp.shape(factor)} for a parameter of shape "
                f"{jnp.shape(leaf)}. Give each the parameter's shape, after the same batch axes."
            )
    rows = jnp.concatenate([jnp.reshape(f, (math.prod(leading), -1)) for f in factors], axis=1)
    rows = rows.astype(dtype) / math.sqrt(leading[0] if leading else 1)
    if l2 is None:
        return Curvature(factors=rows)
    for strength in jax.tree.leaves(l2):
        check_range("l2", strength, at_least=0)
    penalty = jax.tree.map(
        lambda strength, leaf: jnp.full(jnp.shape(leaf), strength, dtype),
        jax.tree.broadcast(masked_like(updates, l2), updates),
        updates,
    )
    return Curvature(factors=rows, penalty=ravel_pytree(penalty)[0])
