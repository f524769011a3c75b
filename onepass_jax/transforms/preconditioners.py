"""Chain links that multiply the update by a matrix: fixed, inverse Hessian or inverse Fisher.

Matrices act on the parameters flattened as by `jax.flatten_util.ravel_pytree`.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from onepass_jax.core.errors import InputError, check_count
from onepass_jax.core.matrices import positive_definite, square_matrix
from onepass_jax.core.memory import require_memory
from onepass_jax.transforms.arguments import (
    Number,
    check_range,
    is_traced,
    ravel,
    require_params,
    require_real,
)
from onepass_jax.transforms.curvature import DecorrelatedMean, InverseRoot, MeanCurvature
from onepass_jax.transforms.linalg import matvec, zeros_for_matrix
from onepass_jax.transforms.measures import (
    Curvature,
    from_factors,
    hessian_products,
    measure_hessian,
)
from onepass_jax.transforms.sketches import LowRankMean

Fisher = ArrayLike | Callable[[Any], ArrayLike] | Literal["empirical"] | None

_DEFAULT_DAMPING = 1.0
# An estimated diagonal could come out near 0, and the step would be huge. So step t adds this many
# standard errors over √t. That lifts the mean by 3 of its own standard errors, and fades with them.
_STDERRS_ADDED = 1.5


class CurvatureState(NamedTuple):
    """Which keyword `update` will get is unknown at `init`, so there is room for either."""

    from_matrices: MeanCurvature
    from_factors: InverseRoot | None  # None in the diagonal form, which needs no inverse


class HessianState(CurvatureState):
    """Its own class, so that a wrapper can tell Newton's method from the natural gradient."""


def scale_by_matrix(matrix: ArrayLike) -> optax.GradientTransformationExtraArgs:
    r"""Multiply the update by a fixed matrix B, for the step :math:`w - \eta_t B \nabla\ell`.

    Args:
        matrix: B, of shape (d, d); or its diagonal, of shape (d,); or a scalar.

    Examples:
        >>> tx = scale_by_matrix([[2.0, 1.0], [0.0, 1.0]])
        >>> tx.update(jnp.ones(2), tx.init(jnp.zeros(2)))[0]
        Array([3., 1.], dtype=float32)
    """
    require_real(matrix, "matrix")
    gain: Any = matrix if is_traced(matrix) else np.asarray(matrix, np.float64)
    check_range("matrix", gain)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        flat, unravel = ravel(updates)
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
    rank: int | None = None,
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
    - `all_params`, beside `value_fn` under `optax.masked`: the parameters before the mask.

    To keep O(d²), `l2` is added in advance, d times one coordinate's share at each step. So the
    matrix is never too small, and is at most dλ too large. For float32's sake, factors update a
    square root of the inverse. The Hessian of `value_fn` is measured in a basis that decorrelates
    it, which is checked at steps 1, 2, 4, 8… and about doubles the cost of a step.

    Args:
        hessian: A fixed H in place of the estimate.
        damping: ρ, a ridge that fades as 1/t. It biases the result by about ρH⁻¹(w₀ − w*)/t, so
            suit it to the data's scale. The default is 1, or 0 beside a fixed H, where it stays.
        forgetting: The share of the old estimate to drop at each step; the damping is kept. Use it
            with a constant gain, for a network or a moving target.
        diagonal: Keep only the diagonal: O(d) memory, but efficient only if H is diagonal. Past
            64 parameters, the diagonal of `value_fn` is estimated from 24 Hessian-vector products.
            That is exact if the Hessian is diagonal or has rank 8 or less, and otherwise its noise
            averages out over the steps.
        rank: k. Keep H along its k largest directions, and its mean size in all the others, at
            O(dk) a step. That is not H⁻¹, so put it inside `op.averaged`, with a slow gain that
            starts near b/d for batches of b examples, and at ½ at most. From `value_fn`, a step
            takes k + 1 Hessian-vector products.

    Examples:
        >>> tx, w = scale_by_inverse_hessian(damping=1.0), jnp.array(2.0)
        >>> float(tx.update(3 * w, tx.init(w), w, value_fn=lambda w: 1.5 * w**2)[0])  # 6 / (1 + 3)
        1.5

    References:
        [Bottou and LeCun (2005)](http://leon.bottou.org/papers/bottou-lecun-2004a).
        The estimate of a long diagonal builds on
        [Bekas, Kokiopoulou and Saad (2007)](https://doi.org/10.1016/j.apnum.2007.01.003).
        The rule for `rank` is the project's own.
    """
    if rank is not None:
        if hessian is not None or diagonal:
            raise InputError("rank, diagonal and a fixed hessian exclude each other. Give one.")
        return _scale_by_low_rank_inverse(check_count("rank", rank), damping, forgetting)
    if hessian is not None:
        return _scale_by_fixed_inverse("hessian", hessian, damping, forgetting, diagonal)

    measure = functools.partial(measure_hessian, "scale_by_inverse_hessian", diagonal)
    return _scale_by_running_inverse(HessianState, measure, damping, forgetting, diagonal)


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

    The outer product of a batch's mean gradient estimates G/b, so the empirical Fisher needs
    `batch_size`. Each example's own gradient, passed as `curvature`, is better still.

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

    References:
        [Amari (1998)](https://doi.org/10.1162/089976698300017746).
    """
    if callable(fisher):
        return _scale_by_model_fisher(fisher, damping, forgetting, diagonal)
    if fisher is not None and not isinstance(fisher, str):
        return _scale_by_fixed_inverse("fisher", fisher, damping, forgetting, diagonal)
    if fisher not in (None, "empirical"):
        raise InputError(f'fisher must be a function, a matrix or "empirical", not {fisher!r}.')

    def measure(updates: Any, params: Any, keywords: Any, seed: jax.Array) -> Curvature:
        if fisher is None and keywords.get("curvature") is not None:
            return from_factors(keywords["curvature"], keywords.get("l2"), updates)
        batch_size = keywords.get("batch_size", 1)
        check_range("batch_size", batch_size, at_least=1)
        flat = ravel(updates)[0]
        return Curvature(factors=(flat * jnp.sqrt(jnp.asarray(batch_size, flat.dtype)))[None])

    return _scale_by_running_inverse(CurvatureState, measure, damping, forgetting, diagonal)


def _scale_by_running_inverse(
    state_class: type[CurvatureState],
    measure: Callable[..., Curvature],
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
        return state_class(mean, root)

    def update(updates: Any, state: Any, params: Any = None, **keywords: Any) -> tuple[Any, Any]:
        flat, unravel = ravel(updates)
        needs_basis = flat.dtype == jnp.float32 and len(flat) > 1 and not diagonal
        if needs_basis and state_class is HessianState and keywords.get("curvature") is None:
            return update_in_a_basis(updates, state, params, keywords)
        weight = state.from_matrices.weight
        # With forgetting the weight settles, and no longer tells one step from another.
        curvature = measure(
            updates, params, keywords, seed=weight if forgetting is None else jnp.sum(flat)
        )
        # The estimate takes in this step's curvature first; the stale inverse can overshoot badly.
        if curvature.factors is not None and not diagonal:
            root = state.from_factors.add(curvature.factors, curvature.penalty, ridge, forgetting)
            return unravel(root.solve(flat)), state._replace(from_factors=root)
        summed = curvature.summed(diagonal)
        if curvature.stderr is not None:
            summed += _STDERRS_ADDED * curvature.stderr * jax.lax.rsqrt(weight + 1)
        mean = state.from_matrices.add(summed, forgetting)
        return unravel(mean.solve(flat, ridge)), state._replace(from_matrices=mean)

    def update_in_a_basis(updates: Any, state: Any, params: Any, keywords: Any) -> tuple[Any, Any]:
        flat, unravel = ravel(updates)
        weight, packed = state.from_matrices

        def with_this_step(mean: DecorrelatedMean) -> DecorrelatedMean:
            curvature = measure(updates, params, keywords, mean.basis, seed=weight)
            return mean.add(curvature.summed(False), forgetting)

        def with_new_basis(packed: jax.Array) -> jax.Array:
            mean = DecorrelatedMean.unpack(weight, packed)
            return mean.in_basis_for(with_this_step(mean).projected, ridge).pack().mean

        # A mean changes ever more slowly, so a new basis at steps 1, 2, 4, 8… keeps up with it.
        count = optax.safe_increment(state.from_factors.num_added)
        packed = jax.lax.cond(count & (count - 1) == 0, with_new_basis, lambda same: same, packed)
        mean = with_this_step(DecorrelatedMean.unpack(weight, packed))
        counted = state.from_factors._replace(num_added=count)
        return unravel(mean.solve(flat, ridge)), state_class(mean.pack(), counted)

    return optax.GradientTransformationExtraArgs(init, update)


def _scale_by_low_rank_inverse(
    rank: int, damping: Number | None, forgetting: Number | None
) -> optax.GradientTransformationExtraArgs:
    ridge = _DEFAULT_DAMPING if damping is None else damping
    check_range("damping", ridge, above=0)
    _check_forgetting(forgetting)

    def init(params: optax.Params) -> LowRankMean:
        require_real(params)
        flat = ravel(params)[0]
        require_memory(
            6 * min(rank, len(flat)) * flat.size * flat.dtype.itemsize,
            f"A rank of {rank:,} for {len(flat):,} parameters",
            "Lower the rank.",
        )
        return LowRankMean.empty(len(flat), rank, flat.dtype)

    def update(updates: Any, state: Any, params: Any = None, **keywords: Any) -> tuple[Any, Any]:
        flat, unravel = ravel(updates)
        if keywords.get("curvature") is None:
            times = hessian_products("scale_by_inverse_hessian", params, keywords)
            mean = state.add_products(times, forgetting)
        else:
            given = from_factors(keywords["curvature"], keywords.get("l2"), updates)
            mean = state.add_factors(given.factors, given.penalty, forgetting)
        return unravel(mean.solve(flat, ridge)), mean.turned_if_due(ridge, forgetting)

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
        flat, unravel = ravel(updates)
        with jax.default_matmul_precision("highest"):
            information = fisher(params)
        require_real(information, "fisher(params)")
        matrix = jnp.asarray(information, flat.dtype)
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
    require_real(matrix, name)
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


def _empty_mean(params: optax.Params, diagonal: bool) -> MeanCurvature:
    zeros = zeros_for_matrix(params, diagonal)
    return MeanCurvature(jnp.zeros((), zeros.dtype), zeros)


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
