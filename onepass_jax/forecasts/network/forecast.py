"""A network's forecast at concrete settings, with its checks."""

from collections.abc import Sequence

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.network.checks import checks, tried_steps
from onepass_jax.forecasts.network.path import DEPTHS, Path, Reduced
from onepass_jax.forecasts.network.result import NetworkForecast
from onepass_jax.forecasts.network.system import LinearOptimiser, traced_code
from onepass_jax.forecasts.network.true_run import of_a_true_run
from onepass_jax.forecasts.uncertainty import MOST_UNCERTAINTY, combined
from onepass_jax.methods.method import Method
from onepass_jax.problems import Problem
from onepass_jax.problems.models.network.model import LocalQuadratic

_CONVERGED = 0.03  # between a depth and three quarters of it, which is far less accurate
_MOST_LISTED = 2000  # steps; each keeps two numbers for every mode


def is_network(problem: Problem) -> bool:
    """Whether this is a problem of `local_quadratic`."""
    return isinstance(problem.model, LocalQuadratic)


def forecast_network(
    problem: Problem, method: Method, batch_size: int, listed: Sequence[int]
) -> NetworkForecast:
    """Of a snapshot, at these steps. Raises if none of them can be trusted."""
    asked = np.unique(listed)
    if len(asked) > _MOST_LISTED:
        raise InputError(
            f"A network's forecast reports at most at {_MOST_LISTED:,} steps, not {len(asked):,}."
        )
    code = traced_code(problem, lambda: method, {}, batch_size)
    optimiser = LinearOptimiser(problem, code, {}, batch_size, int(asked[-1]))
    tried = tried_steps(asked)
    steps = np.union1d(asked, tried)
    with np.errstate(all="ignore"):  # an unstable gain overflows, and is reported
        reduced = Reduced(optimiser, {})
        for depth in DEPTHS:
            modes = reduced.subspace.modes(depth)
            system = reduced.system(modes)
            path = Path.of(system, steps)
            coarse = Path.of(reduced.system(reduced.subspace.modes(3 * depth // 4)), steps)
            of_lanczos = path.gap(coarse.loss_change - path.loss_change)
            found = checks(reduced, modes, system, path, steps, np.isin(steps, tried), of_lanczos)
            # More depth is of use only where nothing else stands in the way.
            others = np.sqrt(np.maximum(sum(x.gap for x in found) ** 2 - of_lanczos**2, 0))
            if not np.any((of_lanczos > _CONVERGED) & (others <= 2 * MOST_UNCERTAINTY)):
                break
        others = np.sum([each.gap for each in found], axis=0)
        if count := np.max(np.flatnonzero(others <= MOST_UNCERTAINTY) + 1, initial=0):
            run = of_a_true_run(reduced, system, steps[:count], others[:count])
            found.append(run._replace(gap=np.pad(run.gap, (0, len(steps) - len(run.gap)))))
    at = np.searchsorted(steps, asked)
    uncertainty, reason = combined(asked * batch_size, [x._replace(gap=x.gap[at]) for x in found])
    is_trusted = uncertainty <= MOST_UNCERTAINTY
    if not is_trusted.any():
        raise InputError(
            f"{reason} Try a smaller gain, larger batches or fewer steps; or use op.study."
        )
    change, from_noise = (
        np.where(is_trusted, x[at], np.nan) for x in (path.loss_change, path.from_noise)
    )
    order = np.searchsorted(asked, listed)
    return NetworkForecast(
        problem=problem.name,
        batch_size=batch_size,
        loss=optimiser.model.at_checkpoint.loss,
        t=asked[order] * batch_size,
        loss_change=change[order],
        from_noise=from_noise[order],
        uncertainty=uncertainty[order],
        reason=reason,
    )
