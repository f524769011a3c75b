"""Follows a recursion to the horizon and on to the last step, and checks what it finds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts import asymptote, stability
from onepass_jax.forecasts.asymptote import Law
from onepass_jax.forecasts.dynamics import Dynamics
from onepass_jax.forecasts.recursions.interface import Errors, Start
from onepass_jax.forecasts.result import Forecast
from onepass_jax.forecasts.trace.counters import Counters
from onepass_jax.forecasts.trajectory import MomentTrajectory, TooSlowError, UnstableError
from onepass_jax.forecasts.uncertainty import MOST_UNCERTAINTY, Check, combined, relative_gap
from onepass_jax.theory.precision import float64_on_cpu

_MOST_EVALUATIONS = 200_000  # of a step: a minute or so on the smallest problem
_MOST_WORK = 2e12  # multiplications: some minutes
_NO_ERROR = 1e-16  # times a typical squared error: float64 cannot tell less from 0

_CLOSURES_DIFFER = "two approximations differ by {}"
_RARE_GRADIENTS = "rare gradients may add {} to the error"


class _Effort(NamedTuple):
    """The leaps' tolerance up to the horizon and beyond it, and the cycles to spend beyond it."""

    tolerance: float
    far_tolerance: float
    far_evaluations: int  # a schedule that never settles would otherwise take for ever


# The first keeps the errors below 0.1%, and the second well below those of the approximation.
_EXACT_EFFORT, _APPROXIMATE_EFFORT = _Effort(7e-4, 3e-3, 2500), _Effort(4e-2, 4e-2, 400)


class Extrapolation(NamedTuple):
    """A forecast, and how its squared error goes on after the last step that was asked for."""

    forecast: Forecast
    later_t: np.ndarray
    later_squared_error: np.ndarray
    limit_uncertainty: float


class _FarFuture(NamedTuple):
    squared_error: np.ndarray  # empty if it could not be followed to the end
    law: Law | None


def errors_of(dynamics: Dynamics, steps: Sequence[int]) -> Errors:
    """The errors at these increasing steps, under the first closure and with no check of it."""
    _require_time(dynamics, _MOST_WORK)
    return _trajectory(dynamics, dynamics.starts[0], _MOST_WORK).through(steps).errors


def extrapolate(
    dynamics: Dynamics, steps: Sequence[int], most_work: float = _MOST_WORK
) -> Extrapolation:
    """The forecast at these steps, with its uncertainty, its stability and its limit."""
    _require_time(dynamics, most_work)
    recursion, batch_size = dynamics.recursion, dynamics.recursion.batch_size
    ordered, places = np.unique(steps, return_inverse=True)
    trajectories = [_trajectory(dynamics, start, most_work) for start in dynamics.starts]
    # The limit is read from late steps, of which some may lie before the horizon.
    later = _later_steps(int(ordered[-1]), dynamics.counters)
    passed = later[:-3][later[:-3] <= ordered[-1]]
    merged = np.union1d(ordered, passed)
    curves = [each.through(merged.tolist()) for each in trajectories]
    is_asked, scale = np.isin(merged, ordered), trajectories[0].scale
    errors, *others = (Errors(*np.array(curve.errors)[:, is_asked]) for curve in curves)
    known = [Errors(*np.array(curve.errors)[:, np.isin(merged, passed)]) for curve in curves]
    floor = _NO_ERROR * scale
    floors = Errors(*np.array([0, floor, floor * np.abs(recursion.hessian).max()]))
    checks = [Check(relative_gap(errors, other, floors), _CLOSURES_DIFFER) for other in others]
    checks.append(
        Check(curves[0].drift[is_asked] / (errors.squared_error + floor), _RARE_GRADIENTS)
    )
    uncertainty, reason = combined(ordered * batch_size, checks)
    if uncertainty[-1] > MOST_UNCERTAINTY:
        raise InputError(
            f"{reason} Try a smaller gain, larger batches or later steps; or use op.study."
        )
    errors = Errors(*np.where(uncertainty <= MOST_UNCERTAINTY, errors, np.nan))

    if later[len(passed)] <= ordered[-1]:  # they have gone past where slopes are needed
        trajectories = [_trajectory(dynamics, start, most_work) for start in dynamics.starts]
    try:
        far = [
            _look_ahead(*each, later, dynamics) for each in zip(trajectories, known, strict=True)
        ]
    except UnstableError:
        if errors.squared_error[-1] > scale:
            raise
        far = []
    law, limit_uncertainty = _agreed_law([each.law for each in far])
    found = Forecast(
        problem=recursion.problem.name,
        batch_size=batch_size,
        t=ordered[places] * batch_size,
        squared_error=errors.squared_error[places],
        squared_bias=errors.squared_bias[places],
        variance=errors.variance[places],
        excess_risk=errors.excess_risk[places],
        exact=recursion.exact,
        uncertainty=uncertainty[places],
        rate=law and law.rate,
        limit=law and law.limit,
        efficient_limit=recursion.problem.efficient_limit,
        stable=bool(far),
        reason=reason,
    )
    # The curve goes on only if the approximations agree all the way.
    length = min((len(each.squared_error) for each in far), default=0)
    curve, second = (far[i].squared_error[:length] if far else np.zeros(0) for i in (0, -1))
    kept = np.logical_and.accumulate(np.abs(second - curve) <= MOST_UNCERTAINTY * curve + floor)
    kept &= (later[:length] > ordered[-1]) & kept[-1:].all()
    return Extrapolation(found, later[:length][kept] * batch_size, curve[kept], limit_uncertainty)


def _require_time(dynamics: Dynamics, most_work: float) -> None:
    if dynamics.typical_work > most_work:
        raise TooSlowError(
            "This forecast would take too long. Many parameters need a diagonal H and a "
            "coordinate-wise optimiser; otherwise use fewer of them, or op.study."
        )


def _effort(dynamics: Dynamics) -> _Effort:
    return _EXACT_EFFORT if dynamics.recursion.exact else _APPROXIMATE_EFFORT


def _trajectory(dynamics: Dynamics, start: Start, most_work: float) -> MomentTrajectory:
    evaluations = min(_MOST_EVALUATIONS, 2 * most_work / dynamics.recursion.work)
    return MomentTrajectory(dynamics, start, _effort(dynamics).tolerance, evaluations)


def _later_steps(horizon: int, counters: Counters) -> np.ndarray:
    """Whole cycles that double up to the last step, from the horizon or else far enough back."""
    period = counters.period
    cycles = (counters.last_step // period - 2) // 2 ** np.arange(31)[::-1]
    return period * cycles[cycles >= max(1, min(horizon // period + 1, cycles[-7]))]


def _look_ahead(
    trajectory: MomentTrajectory, known: Errors, later: np.ndarray, dynamics: Dynamics
) -> _FarFuture:
    """`known` are the errors at the first few of the `later` steps."""
    recursion, effort, found, slopes = dynamics.recursion, _effort(dynamics), [known], []
    most = trajectory.period * effort.far_evaluations
    trajectory.evaluations_left = min(trajectory.evaluations_left, most)
    trajectory.leaper.tolerance = effort.far_tolerance
    try:
        for part in (later[len(known.variance) : -2], later[-2:]):
            found.append(trajectory.through(part.tolist()).errors)
            slopes.append((trajectory.leaper.time, trajectory.leaper.slope.of_random))
    except UnstableError:
        raise
    except InputError:  # too slow, or a schedule that was not written for so many steps
        _require_stable_end(trajectory, dynamics, int(later[-1]))
        return _FarFuture(np.zeros(0), None)
    _require_stable_end(trajectory, dynamics, int(later[-1]))
    errors = Errors(*map(np.concatenate, zip(*found, strict=True)))
    is_sampling_error = 0.01 * errors.variance[-1] < errors.squared_bias[-1] < recursion.resolution
    if len(later) < 7 or is_sampling_error or asymptote.is_still_forgetting(*slopes):
        return _FarFuture(errors.squared_error, None)
    # A step that is below the rounding of the parameters is lost, which leaves a bias.
    rounding = np.sum(dynamics.start.origin**2) * (1e-15 * (1 if recursion.exact else later)) ** 2
    bias = np.where(errors.squared_bias > rounding + 1e-6 * errors.variance, errors.squared_bias, 0)
    variance = np.where(errors.variance > _NO_ERROR * trajectory.scale, errors.variance, 0)
    t = later * float(recursion.batch_size)
    law = asymptote.settled_law(t[-7::2], bias[-7::2], variance[-7::2])
    return _FarFuture(errors.squared_error, law)


def _require_stable_end(trajectory: MomentTrajectory, dynamics: Dynamics, last_step: int) -> None:
    """Just beyond the edge of stability, the error grows too slowly for the leaps to blow up."""
    now, last = trajectory.leaper.now, last_step // trajectory.period
    if not dynamics.recursion.traced.affine or not np.isfinite(now.covariance).all():
        return

    def grows(time: int) -> bool:
        return stability.is_unstable(lambda at: trajectory.cycle(at, time), now, trajectory.scale)

    with float64_on_cpu(), np.errstate(all="ignore"):
        # One step of a schedule that keeps restarting says nothing of the whole.
        is_settled = trajectory.is_smooth(last - last // 8, last, now.reals, now.reals)
        is_linear = dynamics.recursion.exact or dynamics.recursion.problem.model.quadratic
        if is_linear and is_settled and grows(last) and grows(trajectory.leaper.time):
            raise UnstableError(
                "The gain is unstable: the error grows without bound, though slowly. Lower it, "
                "or use larger batches."
            )


def _agreed_law(laws: Sequence[Law | None]) -> tuple[Law | None, float]:
    """The first law, if the second approximation finds nearly the same; and their gap."""
    if not laws or laws[0] is None or laws[-1] is None:
        return None, math.inf
    gap = abs(laws[-1].limit / laws[0].limit - 1)
    agree = abs(laws[-1].rate - laws[0].rate) <= 0.01 and gap <= 2.5 * MOST_UNCERTAINTY
    return (laws[0], gap) if agree else (None, math.inf)
