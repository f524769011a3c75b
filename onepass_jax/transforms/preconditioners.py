"""Chain links that multiply the update by a matrix: fixed, inverse Hessian or inverse Fisher.

Matrices act on the parameters flattened as by `jax.flatten_util.ravel_pytree`.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.core.matrices import positive_definite, square_matrix
from onepass_jax.core.memory import require_memory
from onepass_jax.transforms.arguments import (
    Number,
    bind_keywords,
    check_range,
    is_traced,
    require_params,
)
from onepass_jax.transforms.curvature import InverseRoot, MeanCurvature
from onepass_jax.transforms.linalg import matvec

Fisher = ArrayLike | Callable[[Any], ArrayLike] | Literal["empirical"] | None

_DEFAULT_DAMPING = 1.0
_HESSIAN_ROWS_AT_ONCE = 64


class CurvatureState(NamedTuple):
    """Which keyword `update` will get is unknown at `init`, so there is room for either."""

    from_matrices: MeanCurvature
    from_factors: InverseRoot | None  # None in the diagonal form, which needs no inverse


class _Curvature(NamedTuple):
    """One step's curvature: F'F + diag(`penalty`) for the rows F of `factors`, or `matrix`."""

    factors: jax.Array | None = None
    penalty: jax.Array | None = None
    matrix: jax.Array | None = None  # only its diagonal, in the diagonal form


def scale_by_matrix(matrix: ArrayLike) -> optax.GradientTransformationExtraArgs:
    r"""Multiply the update by a fixed matrix B, for the step :math:`w - \eta_t B \nabla\ell`.

    Args:
        matrix: B, of shape (d, d); or its diagonal, of shape (d,); or a scalar.

    Examples:
        >>> tx = scale_by_matrix([[2.0, 1.0], [0.0, 1.0]])
        >>> tx.update(jnp.ones(2), tx.init(jnp.zeros(2)))[0]
        Array([3., 1.], dtype=float32)
    """
    gain: Any = matrix if is_traced(matrix) else np.asarray(matrix, np.float64)
    check_range("matrix", gain)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        flat, unravel = _ravel(updates)
        _check_size("The matrix", gain.shape, len(flat))
        cast = jnp.asarray(gain, flat.dtype)
        return unravel(matvec(cast, flat) if cast.ndim == 2 else cast * flat), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def scale_by_inverse_hessian(
    hessian: ArrayLike | None = None,
    *,
    damping: Number | None = None,
    forgetting: Number | None = None,
    diagonal: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Multiply the update by the inverse of the Hessian, given or estimated online.

    .. math:: g \mapsto \Big(\frac{\rho I + H_1 + \dots + H_t}{t}\Big)^{-1} g

    This inverts a mean, so the efficient gain to follow it is 1/t. H_t, the Hessian of this
    step's mean loss, comes from keywords of `update`:

    - `value_fn`: the loss on this batch as a function of the parameters, penalty included. Any
      loss will do, at O(d³) a step. Where the mean is indefinite, the damping grows until the
      step descends.
    - `curvature`: a factor v shaped like the parameters, with H_t = vv', at O(d²) a step. A
      leading axis holds a batch, whose vv' are averaged; a second holds several factors for each
      example, which are summed. It takes precedence over `value_fn`.
    - `l2`, beside `curvature`: λ of a penalty λ|w|²/2, which factors cannot carry. It is a
      number, or a pytree like the parameters.

    Args:
        hessian: A fixed H in place of the estimate.
        damping: ρ, a ridge that fades as 1/t. It biases the result by about ρH⁻¹(w₀ − w*)/t, so
            suit it to the data's scale. The default is 1, or 0 beside a fixed H, where it stays.
        forgetting: The share of the old estimate to drop at each step, for a moving target.
        diagonal: Keep only the diagonal: O(d) memory, but efficient only if H is diagonal.

    Examples:
        >>> tx, w = scale_by_inverse_hessian(damping=1.0), jnp.array(2.0)
        >>> float(tx.update(3 * w, tx.init(w), w, value_fn=lambda w: 1.5 * w**2)[0])  # 6 / (1 + 3)
        1.5
    """
    if hessian is not None:
        return _scale_by_fixed_inverse("hessian", hessian, damping, forgetting, diagonal)

    def measure(
        updates: Any, params: Any, *, curvature: Any = None, value_fn: Any = None, **keywords: Any
    ) -> _Curvature:
        if curvature is not None:
            return _from_factors(curvature, keywords.get("l2"), updates)
        if value_fn is None:
            raise InputError(
                "scale_by_inverse_hessian() needs the loss or its curvature. Call tx.update(grads, "
                "state, params, value_fn=loss_on_this_batch), or pass curvature=factors."
            )
        require_params(params, "scale_by_inverse_hessian")
        return _Curvature(matrix=_hessian(bind_keywords(value_fn, keywords), params, diagonal))

    return _scale_by_running_inverse(measure, damping, forgetting, diagonal)


def scale_by_inverse_fisher(
    fisher: Fisher = None,
    *,
    damping: Number | None = None,
    forgetting: Number | None = None,
    diagonal: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Multiply the update by the inverse of a Fisher information, :math:`g \mapsto F^{-1} g`.

    Followed by the gain 1/t, this is Amari's natural gradient. It reaches the Cramér-Rao bound
    if the model is right.

    Args:
        fisher: Where F comes from.

            - A function of the parameters, or a fixed matrix: the model's Fisher information.
            - `None`: the running mean of the `curvature` factors given to `update`, as for
              `scale_by_inverse_hessian`. Without that keyword, it is the empirical Fisher.
            - `"empirical"`: the running mean of b·gg', where g is the incoming update and b the
              `batch_size` keyword of `update` (default 1). It estimates the gradient covariance
              G, and loses the 1/t rate once an eigenvalue of H⁻¹G reaches 2.
        damping: ρ, a ridge that fades as 1/t. The default is 1 for a running mean, else 0.
        forgetting: The share of the old estimate to drop at each step. A function's value is
            not averaged over steps unless this is given.
        diagonal: Keep only the diagonal. A function may then return just that.

    Examples:
        >>> tx = scale_by_inverse_fisher(lambda log_mean: jnp.exp(log_mean))  # a Poisson model
        >>> log_mean = jnp.log(4.0)
        >>> float(tx.update(jnp.array(2.0), tx.init(log_mean), log_mean)[0])
        0.5
    """
    if callable(fisher):
        return _scale_by_model_fisher(fisher, damping, forgetting, diagonal)
    if fisher is not None and not isinstance(fisher, str):
        return _scale_by_fixed_inverse("fisher", fisher, damping, forgetting, diagonal)
    if fisher not in (None, "empirical"):
        raise InputError(f'fisher must be a function, a matrix or "empirical", not {fisher!r}.')

    def measure(
        updates: Any, params: Any, *, curvature: Any = None, batch_size: Any = 1, **keywords: Any
    ) -> _Curvature:
        if fisher is None and curvature is not None:
            return _from_factors(curvature, keywords.get("l2"), updates)
        check_range("batch_size", batch_size, at_least=1)
        flat = _ravel(updates)[0]
        return _Curvature(factors=(flat * jnp.sqrt(jnp.asarray(batch_size, flat.dtype)))[None])

    return _scale_by_running_inverse(measure, damping, forgetting, diagonal)


def _scale_by_running_inverse(
    measure: Callable[..., _Curvature],
    damping: Number | None,
    forgetting: Number | None,
    diagonal: bool,
) -> optax.GradientTransformationExtraArgs:
    ridge = _DEFAULT_DAMPING if damping is None else damping
    check_range("damping", ridge, above=0)
    _check_forgetting(forgetting)

    def init(params: optax.Params) -> CurvatureState:
        mean = _empty_mean(params, diagonal)
        root = None if diagonal else InverseRoot.empty(len(mean.mean), mean.mean.dtype, ridge)
        return CurvatureState(mean, root)

    def update(updates: Any, state: Any, params: Any = None, **keywords: Any) -> tuple[Any, Any]:
        flat, unravel = _ravel(updates)
        factors, penalty, matrix = measure(updates, params, **keywords)
        # The estimate takes in this step's curvature first; the stale inverse can overshoot badly.
        if factors is not None and not diagonal:
            root = state.from_factors.add(factors, penalty, ridge, forgetting)
            return unravel(root.solve(flat)), state._replace(from_factors=root)
        if factors is not None:
            matrix = jnp.sum(factors**2, axis=0) + (0 if penalty is None else penalty)
        mean = state.from_matrices.add(matrix, forgetting)
        return unravel(mean.solve(flat, ridge)), state._replace(from_matrices=mean)

    return optax.GradientTransformationExtraArgs(init, update)


def _scale_by_model_fisher(
    fisher: Callable[[Any], ArrayLike],
    damping: Number | None,
    forgetting: Number | None,
    diagonal: bool,
) -> optax.GradientTransformationExtraArgs:
    ridge = 0.0 if damping is None else damping
    check_range("damping", ridge, at_least=0)
    _check_forgetting(forgetting)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        require_params(params, "scale_by_inverse_fisher")
        flat, unravel = _ravel(updates)
        with jax.default_matmul_precision("highest"):
            matrix = jnp.asarray(fisher(params), flat.dtype)
        _check_size("The result of fisher(params)", matrix.shape, len(flat))
        if matrix.ndim < 2:
            matrix = jnp.broadcast_to(matrix, flat.shape)
        if matrix.ndim != state.mean.ndim:
            matrix = jnp.diag(matrix)
        state = state.add(matrix, forgetting)
        if forgetting is None:
            state = state._replace(mean=matrix)
        return unravel(state.solve(flat, ridge)), state

    return optax.GradientTransformationExtraArgs(lambda p: _empty_mean(p, diagonal), update)


def _scale_by_fixed_inverse(
    name: str, matrix: Any, damping: Number | None, forgetting: Number | None, diagonal: bool
) -> optax.GradientTransformationExtraArgs:
    if forgetting is not None:
        raise InputError(f"A fixed {name} has nothing to forget. Leave out forgetting or {name}.")
    ridge: Any = 0.0 if damping is None else damping
    check_range("damping", ridge, at_least=0)
    traced = is_traced(matrix) or is_traced(ridge)
    xp: Any = jnp if traced else np
    matrix = xp.asarray(matrix, float)
    if diagonal and matrix.ndim == 2:
        matrix = xp.diag(matrix if traced else square_matrix(name, matrix))
    if matrix.ndim < 2:
        check_range(f"The diagonal of {name}", matrix + ridge, above=0)
        return scale_by_matrix(1 / (matrix + ridge))
    damped = (matrix if traced else square_matrix(name, matrix)) + ridge * xp.eye(len(matrix))
    return scale_by_matrix(xp.linalg.inv(damped if traced else positive_definite(name, damped)))


def _ravel(tree: Any) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
    """Flatten to at least float32: curvature is meaningless in half precision."""
    flat, unravel = ravel_pytree(tree)
    wide = flat.astype(jnp.promote_types(flat.dtype, jnp.float32))
    return wide, lambda vector: unravel(vector.astype(flat.dtype))


def _empty_mean(params: optax.Params, diagonal: bool) -> MeanCurvature:
    flat = _ravel(params)[0]
    size = len(flat)
    if not diagonal:
        require_memory(
            4 * size**2 * flat.dtype.itemsize,  # the two forms, and the update's temporaries
            f"A full curvature matrix for {size:,} parameters",
            "Pass diagonal=True, or precondition only a part of them with optax.masked.",
        )
    return MeanCurvature.empty((size,) if diagonal else (size, size), flat.dtype)


def _hessian(value_fn: Callable[[Any], Any], params: optax.Params, diagonal: bool) -> jax.Array:
    flat, unravel = _ravel(params)
    with jax.default_matmul_precision("highest"):
        gradient = jax.grad(lambda w: value_fn(unravel(w)))
        if not diagonal:
            return jax.jacfwd(gradient)(flat)

        def entry(j: jax.Array) -> jax.Array:
            axis = (jnp.arange(len(flat)) == j).astype(flat.dtype)
            return jnp.sum(jax.jvp(gradient, (flat,), (axis,))[1] * axis)

        return jax.lax.map(entry, jnp.arange(len(flat)), batch_size=_HESSIAN_ROWS_AT_ONCE)


def _from_factors(curvature: Any, l2: Any, updates: Any) -> _Curvature:
    leaves, structure = jax.tree.flatten(updates)
    dtype = _ravel(updates)[0].dtype
    if jax.tree.structure(curvature) != structure:
        raise InputError(
            f"curvature must be a pytree like the parameters, {structure}, but is "
            f"{jax.tree.structure(curvature)}. Inside optax.masked or optax.partition, pass "
            "mask_compatible_extra_args=True."
        )
    factors = jax.tree.leaves(curvature)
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
        return _Curvature(factors=rows)
    for strength in jax.tree.leaves(l2):
        check_range("l2", strength, at_least=0)
    penalty = jax.tree.map(
        lambda strength, leaf: jnp.full(jnp.shape(leaf), strength, dtype),
        jax.tree.broadcast(l2, updates),
        updates,
    )
    return _Curvature(factors=rows, penalty=ravel_pytree(penalty)[0])


def _check_size(what: str, shape: tuple[int, ...], size: int) -> None:
    if shape not in ((), (size,), (size, size)):
        raise InputError(
            f"{what} has shape {shape}, but there are {size} parameters. "
            f"Give a ({size}, {size}) matrix, or its diagonal."
        )


def _check_forgetting(forgetting: Number | None) -> None:
    if forgetting is not None and not is_traced(forgetting) and not 0 <= forgetting < 1:
        raise InputError(
            f"forgetting is the share dropped at each step, so it must be in [0, 1), but is "
            f"{forgetting}. To remember about n steps, pass 1/n."
        )
