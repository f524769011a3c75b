"""Small dense linear algebra for use inside a step.

Products with vectors are written elementwise. That keeps full precision on GPUs and TPUs, and under
`vmap` it lets SIMD run across the runs, unlike batched BLAS and LAPACK calls on tiny matrices.
"""

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from onepass_jax.core.memory import require_memory
from onepass_jax.transforms.arguments import Number, ravel, require_real

_LARGEST_UNROLLED = 16


def zeros_for_matrix(params: object, diagonal: bool) -> jax.Array:
    """A d × d matrix for the d parameters, or its diagonal."""
    require_real(params)
    flat = ravel(params)[0]
    size = len(flat)
    if not diagonal:
        require_memory(
            4 * size**2 * flat.dtype.itemsize,  # a state holds two, and an update makes two more
            f"A full matrix for {size:,} parameters",
            "Pass diagonal=True, or rank=k to scale_by_inverse_hessian, or wrap only a part of "
            "them with optax.masked.",
        )
    return jnp.zeros((size,) if diagonal else (size, size), flat.dtype)


def next_weight(weight: jax.Array, forgetting: Number | None) -> jax.Array:
    """The total weight of a running mean, after one more step."""
    kept = weight if forgetting is None else weight * (1 - forgetting)
    return (kept + 1).astype(weight.dtype)


def matvec(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.sum(matrix * vector[None, :], axis=1)


def vecmat(vector: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.sum(vector[:, None] * matrix, axis=0)


def solve_positive(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """M⁻¹v for a symmetric M, or NaN if M is not positive definite."""
    size = len(vector)
    if size > _LARGEST_UNROLLED:
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), vector)
    # Gauss-Jordan elimination, which drops each column as it is cleared.
    rows = jnp.concatenate([matrix, vector[:, None]], axis=1)
    for j in range(size):
        pivot = rows[j, 0]
        scaled = rows[j, 1:] / jnp.where(pivot > 0, pivot, jnp.nan)
        cleared = rows[:, 1:] - rows[:, :1] * scaled[None, :]
        rows = jnp.where((jnp.arange(size) == j)[:, None], scaled[None, :], cleared)
    return rows[:, 0]


def _solve_in_a_loop(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """As `solve_positive`. As a loop, it keeps the compiled step short."""
    if len(vector) > _LARGEST_UNROLLED:
        return solve_positive(matrix, vector)

    def eliminate(j: jax.Array, rows: jax.Array) -> jax.Array:
        scaled = rows[j] / jnp.where(rows[j, j] > 0, rows[j, j], jnp.nan)
        cleared = rows - rows[:, j, None] * scaled[None, :]
        return jnp.where((jnp.arange(len(vector)) == j)[:, None], scaled[None, :], cleared)

    rows = jnp.concatenate([matrix, vector[:, None]], axis=1)
    return jax.lax.fori_loop(0, len(vector), eliminate, rows)[:, -1]


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


def solve_damped(
    matrix: jax.Array, vector: jax.Array, damping: jax.Array, basis: jax.Array | None = None
) -> jax.Array:
    """(M + sI)⁻¹v, where s is `damping` if M has no negative eigenvalue.

    Otherwise s grows until the result is a descent direction no longer than 2|v|/s, as in the
    Levenberg-Marquardt method. With a `basis` B, `matrix` is B'MB in place of M.
    """
    identity = jnp.eye(len(vector), dtype=vector.dtype) if basis is None else matmul(basis.T, basis)
    size = jnp.sum(jnp.abs(matrix))

    def solve(shift: jax.Array) -> jax.Array:
        if basis is None:
            return solve_positive(matrix + shift * identity, vector)
        return matvec(basis, _solve_in_a_loop(matrix + shift * identity, vecmat(vector, basis)))

    def is_unsafe(attempt: tuple[jax.Array, jax.Array]) -> jax.Array:
        shift, solution = attempt
        bounded = jnp.sum((shift * solution) ** 2) <= 4 * jnp.sum(vector**2)
        # No shift cures input that is not finite, and it must show.
        return ~bounded & jnp.isfinite(size + shift + jnp.sum(vector)) & (size > 0)

    def shift_more(attempt: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        limits = jnp.finfo(vector.dtype)
        shift = jnp.maximum(4 * attempt[0], limits.eps * size + limits.tiny)
        return shift, solve(shift)

    return jax.lax.while_loop(is_unsafe, shift_more, (damping, solve(damping)))[1]
