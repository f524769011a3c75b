"""The exact error, at finite t, on least squares with Gaussian inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core import tracing
from onepass_jax.core.errors import InputError, check_count
from onepass_jax.core.matrices import positive_definite
from onepass_jax.core.memory import require_memory
from onepass_jax.theory.derivatives import as_partial
from onepass_jax.theory.limits import checked_matrices, positive_diagonal
from onepass_jax.theory.precision import call_in_float64, float64_on_cpu

_STEPS_AT_ONCE = 5000
_NUMBERS_AT_ONCE = 10**7  # steps times the size of a moment


class Curve(NamedTuple):
    """The expected error u = w − w* of an estimate, at each step asked for.

    Attributes:
        squared_error: E|u|², the sum of the next two.
        squared_bias: |Eu|², the talk's green term.
        variance: The trace of Cov u, its red term.
        excess_risk: E u'Hu / 2.

    Examples:
        >>> batch_curve([1.0], noise_std=1.0, steps=[12]).variance
        array([0.1])
    """

    squared_error: np.ndarray
    squared_bias: np.ndarray
    variance: np.ndarray
    excess_risk: np.ndarray


class _Moments(NamedTuple):
    """Of the iterate's error u and the average's error ū: Eu, Eū, Euu', Euū' and Eūū'."""

    mean: Any
    average_mean: Any
    square: Any
    cross: Any
    average_square: Any


def sgd_curve(
    hessian: ArrayLike,
    gradient_covariance: ArrayLike,
    initial_error: ArrayLike,
    *,
    learning_rate: float | Callable[[Any], Any],
    steps: ArrayLike,
    matrix: ArrayLike | None = None,
    start: int | None = None,
    decay: float = 0.0,
    batch_size: int = 1,
    random_inputs: bool = True,
) -> Curve:
    r"""The exact error of plain or averaged SGD on least squares with Gaussian inputs.

    With :math:`A = I - \eta_t BH`, the second moment M of the error follows

    .. math:: M \leftarrow AMA' + \frac{\eta_t^2}{b} B (HMH + \mathrm{tr}(HM) H + G) B'

    and the average's moments follow from it. The noise must be symmetric given the input. A step
    costs O(d) if B commutes with H, else O(d³). An unstable gain gives infinity.

    Where the first steps are unstable, rare runs carry the mean, and any simulation falls short of
    the curve.

    Args:
        hessian: H, the inputs' covariance, or its diagonal: then nothing d × d is made.
        gradient_covariance: G, or its diagonal.
        initial_error: w₀ − w*.
        learning_rate: η_t, a number or an optax schedule.
        steps: The step numbers at which to report.
        matrix: The gain matrix B. The default is the identity.
        start: Report on the average that begins after this step, not on the iterate.
        decay: γ of that average, as in `op.averaged`.
        batch_size: b, the examples in a step.
        random_inputs: False if every example has the Hessian H, as when estimating a mean.

    Examples:
        >>> curve = sgd_curve(
        ...     1.0, 4.0, 3.0, learning_rate=lambda count: 1 / (count + 1.0), steps=[1, 10],
        ...     random_inputs=False,
        ... )
        >>> curve.squared_error.round(6)  # the sample mean: σ² / t
        array([4. , 0.4])
    """
    h, g, b, error = _in_eigenbasis(
        hessian, gradient_covariance, 1.0 if matrix is None else matrix, initial_error
    )
    if start is None and decay:
        raise InputError("decay belongs to an average. Pass start=0 too.")
    wanted = _checked_steps(steps)
    noise_scale = 1 / check_count("batch_size", batch_size)

    square = error**2 if h.ndim == 1 else np.outer(error, error)
    schedule = _pinned(learning_rate) if callable(learning_rate) else np.float64(learning_rate)
    moments = _Moments(error, error, square, square, square)
    found = np.empty((3, len(wanted)))
    at_once = int(np.clip(_NUMBERS_AT_ONCE // square.size, 1, _STEPS_AT_ONCE))
    for first in range(0, wanted.max(), at_once):
        t = np.arange(first, first + at_once) + 1
        gains = call_in_float64(_gains, schedule, t - 1)
        since = np.ones(len(t)) if start is None else np.maximum(t - start, 1)
        with float64_on_cpu():
            moments, traces = _recurse(
                moments, (gains, (decay + 1) / (since + decay)), h, g, b, noise_scale, random_inputs
            )
        here = (wanted > first) & (wanted <= t[-1])
        found[:, here] = np.asarray(traces)[wanted[here] - first - 1].T
    squared_error, squared_bias, risk = np.where(np.isfinite(found), found, np.inf)
    finite_bias = np.where(np.isfinite(squared_error), squared_bias, 0)
    return Curve(squared_error, squared_bias, squared_error - finite_bias, risk)


def batch_curve(hessian: ArrayLike, *, noise_std: float, steps: ArrayLike) -> Curve:
    r"""The exact error :math:`\sigma^2 \mathrm{tr}(H^{-1}) / (t - d - 1)` of least squares.

    It holds for Gaussian inputs and noise of constant variance, and is infinite for t ≤ d + 1.

    Examples:
        >>> batch_curve([1.0, 0.5], noise_std=1.0, steps=[3, 103]).squared_error
        array([ inf, 0.03])
    """
    h = positive_definite("H", hessian)
    spare = _checked_steps(steps) - len(h) - 1
    scale = np.where(spare > 0, noise_std**2 / np.maximum(spare, 1), np.inf)
    variance = scale * np.trace(np.linalg.inv(h))
    return Curve(variance, np.zeros_like(variance), variance, scale * len(h) / 2)


def _in_eigenbasis(
    hessian: ArrayLike, gradient_covariance: ArrayLike, gain: ArrayLike, initial_error: ArrayLike
) -> tuple[np.ndarray, ...]:
    """H, G, B and the first error in H's eigenbasis: just the diagonals, if B is diagonal there."""
    error = np.atleast_1d(np.asarray(initial_error, np.float64))
    g, b = np.asarray(gradient_covariance, np.float64), np.asarray(gain, np.float64)
    size = len(np.atleast_1d(hessian))
    if error.shape != (size,) or not np.isfinite(error).all():
        raise InputError(f"initial_error must be {size} finite numbers, but is {error}.")
    are_diagonals = np.ndim(hessian) == 1 and g.shape == (size,) and b.shape in ((), (size,))
    if are_diagonals and np.isfinite(g).all() and np.isfinite(b).all():
        return positive_diagonal("H", hessian), g, np.broadcast_to(b, size), error

    require_memory(64 * size**2, f"A curve of {size:,} parameters", "Give H and G as diagonals.")
    h, g, b = checked_matrices(positive_definite("H", hessian), gradient_covariance, gain)
    spectrum, basis = np.linalg.eigh(h)
    g, b, error = basis.T @ g @ basis, basis.T @ b @ basis, basis.T @ error
    if np.abs(b - np.diag(np.diag(b))).max() <= 1e-12 * np.abs(b).max():
        return spectrum, np.diag(g), np.diag(b), error
    return np.diag(spectrum), g, b, error


def _pinned(schedule: Callable[..., Any]) -> jax.tree_util.Partial:
    """The schedule as it is now, so that no program from before an edit of it is reused."""
    arrays, structure = jax.tree.flatten(as_partial(schedule))

    def gain(arrays: list[Any], count: jax.Array) -> jax.Array:
        return jax.tree.unflatten(structure, arrays)(count)

    traced = tracing.trace(gain, arrays, np.zeros((), int))
    return jax.tree_util.Partial(tracing.pin(gain, traced, "schedule"), arrays)


def _gains(schedule: Any, counts: jax.Array) -> jax.Array:
    gains = jax.vmap(schedule)(counts) if callable(schedule) else schedule
    return jnp.broadcast_to(gains, counts.shape).astype(float)


def _checked_steps(steps: ArrayLike) -> np.ndarray:
    if not np.size(steps):
        raise InputError("steps is empty. List the step numbers at which to report.")
    return np.array([check_count("Each of steps", t) for t in np.ravel(steps).tolist()])


@functools.partial(jax.jit, static_argnames="random_inputs")
def _recurse(
    moments: _Moments, schedule: Any, h: Any, g: Any, b: Any, noise_scale: Any, random_inputs: bool
) -> tuple[_Moments, jax.Array]:
    """Run the recursion on full matrices or, where they close, on their diagonals."""
    full = h.ndim == 2
    times: Any = jnp.matmul if full else jnp.multiply
    trace: Any = jnp.trace if full else jnp.sum
    identity = jnp.eye(len(h)) if full else 1.0

    def both_sides(outer: Any, inner: Any) -> Any:
        return times(times(outer, inner), outer.T)

    def step(old: _Moments, gains: Any) -> tuple[_Moments, jax.Array]:
        eta, mu = gains
        a = identity - eta * times(b, h)
        noise = g
        if random_inputs:
            noise = g + both_sides(h, old.square) + trace(times(h, old.square)) * h
        mean = times(a, old.mean)
        square = both_sides(a, old.square) + eta**2 * noise_scale * both_sides(b, noise)
        carried = (1 - mu) * times(a, old.cross)
        new = _Moments(
            mean=mean,
            average_mean=(1 - mu) * old.average_mean + mu * mean,
            square=square,
            cross=carried + mu * square,
            average_square=(1 - mu) ** 2 * old.average_square
            + mu * (carried + carried.T + mu * square),
        )
        risk = trace(times(h, new.average_square)) / 2
        return new, jnp.stack([trace(new.average_square), jnp.sum(new.average_mean**2), risk])

    return jax.lax.scan(step, moments, schedule)
