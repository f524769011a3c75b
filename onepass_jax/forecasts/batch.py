"""The forecast of the batch optimum, which takes no steps: tr V/t, and a term in 1/t²."""

from collections.abc import Sequence

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.closures import fits
from onepass_jax.forecasts.extrapolation import MOST_WORK, Extrapolation
from onepass_jax.forecasts.moments import Errors
from onepass_jax.forecasts.result import Forecast
from onepass_jax.forecasts.uncertainty import Check, combined, masked, relative_gap
from onepass_jax.problems import Problem
from onepass_jax.problems.models.base import refuse_flat_directions
from onepass_jax.theory import work

_DATA_SETS = 256  # of each size
_EXAMPLES = 100  # for each parameter, in the smaller data sets; the others have twice as many
_ITERATIONS = 5  # of Newton's method, typically
_FIRST_INDEX = 2**21  # of the problem's samples, beyond those of its truth and of any paths
_TOO_FEW = "so few examples leave the terms beyond 1/t² worth {}"
_SAMPLES_DIFFER = "the optima of two sizes of sample give curves that differ by {}"


def typical_work(problem: Problem) -> float:
    """About how many multiplications `batch_forecast` takes."""
    if problem.model.batch_curve(np.array([10 * problem.size])) is not None:
        return 0.0
    return 3.0 * _DATA_SETS * _EXAMPLES * _ITERATIONS * problem.size**2 * 4 * problem.example_size


def batch_forecast(problem: Problem, steps: Sequence[int], batch_size: int) -> Extrapolation:
    """In closed form on Gaussian data. Elsewhere some samples' optima give the second term."""
    if problem.source.sequence is not None:
        raise InputError("The batch optimum has a forecast only on independent examples.")
    if typical_work(problem) > MOST_WORK:
        raise InputError(f"With {problem.size:,} parameters, this forecast would take too long.")
    refuse_flat_directions(problem.model)
    t, places = np.unique(np.asarray(steps) * batch_size, return_inverse=True)
    checks, curve = [], problem.model.batch_curve(t)
    if curve is not None:
        errors = Errors(curve.squared_bias, curve.variance, curve.excess_risk)
    else:
        size = _EXAMPLES * problem.size
        with work.shown("Forecast", unit=" steps"):
            small, large = fits.optima(problem, _DATA_SETS, size, _FIRST_INDEX, times=2)
        first, other = _expansion(problem, t), _expansion(problem, t, small, size)
        errors = _expansion(problem, t, large, 2 * size)
        floor = Errors(*np.full(3, 1e-300))
        checks.append(Check(relative_gap(errors, other, floor), _SAMPLES_DIFFER))
        # A series whose second term is a share s of its first has a third of a few times s².
        checks.append(Check(4 * relative_gap(first, errors, floor) ** 2, _TOO_FEW))
        checks.append(Check(np.where(t < _EXAMPLES * problem.size / 2, np.inf, 0), _TOO_FEW))
    uncertainty, reason = combined(t, checks)
    errors, limit = masked(errors, uncertainty, reason), problem.efficient_limit
    found = Forecast(
        problem=problem.name,
        batch_size=batch_size,
        t=t[places],
        squared_error=errors.squared_error[places],
        squared_bias=errors.squared_bias[places],
        variance=errors.variance[places],
        excess_risk=errors.excess_risk[places],
        exact=curve is not None,
        uncertainty=uncertainty[places],
        rate=1.0,
        limit=limit,
        efficient_limit=limit,
        stable=True,
        reason=reason,
        risk_rate=1.0,
        risk_limit=float(np.sum(problem.hessian * problem.efficient_covariance) / 2),
        paths=0 if curve is not None else 2 * _DATA_SETS,
    )
    later = t[-1] * 2.0 ** np.arange(1, 32)
    excess = t[-1] ** 2 * errors.squared_error[-1] - t[-1] * limit
    return Extrapolation(found, later, limit / later + excess / later**2, 0.0)


def _expansion(
    problem: Problem, t: np.ndarray, found: fits.Fits | None = None, size: int = 0
) -> Errors:
    """With a second term if the optima of some samples of `size` examples are given."""
    h, v = problem.hessian, problem.efficient_covariance
    first, second, bias = np.array([np.trace(v), np.sum(h * v) / 2]), np.zeros(2), 0.0
    if found is not None:
        # The linear part of each error has the first term exactly, so its luck cancels.
        u, linear = (
            found.estimates - problem.model.optimum,
            -np.linalg.solve(h, found.gradients.T).T,
        )
        squares = [np.array([np.sum(x**2), np.sum(x @ h * x) / 2]) for x in (u, linear)]
        second = size * first * (squares[0] / (squares[1] + 1e-300) - 1)
        rest = size * (u - linear)
        bias = max(0.0, np.sum(rest.mean(axis=0) ** 2 - rest.var(axis=0) / (_DATA_SETS - 1)))
    squared_error, risk = first[:, None] / t + second[:, None] / t.astype(float) ** 2
    return Errors(bias / t**2.0, squared_error - bias / t**2.0, risk)
