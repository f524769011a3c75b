"""Follows a recursion beyond the horizon to the last step, for its law and its stability."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts import asymptote, stability
from onepass_jax.forecasts.asymptote import Law
from onepass_jax.forecasts.dynamics import Dynamics
from onepass_jax.forecasts.moments import Errors
from onepass_jax.forecasts.trace.counters import Counters
from onepass_jax.forecasts.trajectory import MomentTrajectory, UnstableError
from onepass_jax.forecasts.uncertainty import MOST_UNCERTAINTY, NO_ERROR
from onepass_jax.theory.precision import float64_on_cpu


class _Effort(NamedTuple):
    tolerance: float  # of the leaps
    evaluations: int  # of a cycle; a schedule that never settles would otherwise take for ever
    jitter: float  # that they leave in the errors, relatively


# The first keeps a limit within 0.3%, and the second well within the error of the approximation.
_EXACT_EFFORT, _APPROXIMATE_EFFORT = _Effort(3e-3, 2500, 1e-3), _Effort(4e-2, 400, 3e-3)


class FarFuture(NamedTuple):
    squared_error: np.ndarray  # empty if it could not be followed to the end
    law: Law | None
    risk_law: Law | None = None


UNKNOWN = FarFuture(np.zeros(0), None)


def later_steps(horizon: int, counters: Counters) -> np.ndarray:
    """Whole cycles that double up to the last step, from the horizon or else far enough back."""
    period = counters.period
    cycles = (counters.last_step // period - 2) // 2 ** np.arange(31)[::-1]
    return period * cycles[cycles >= max(1, min(horizon // period + 1, cycles[-7]))]


def look_ahead(
    trajectory: MomentTrajectory, known: Errors, later: np.ndarray, dynamics: Dynamics
) -> FarFuture:
    """`known` are the errors at the first few of the `later` steps."""
    recursion, found, rest = dynamics.recursion, [known], later[len(known.variance) :]
    effort = _EXACT_EFFORT if recursion.exact else _APPROXIMATE_EFFORT
    most = trajectory.period * effort.evaluations
    trajectory.evaluations_left = min(trajectory.evaluations_left, most)
    trajectory.leaper.tolerance = effort.tolerance
    try:
        for part in (rest[:-2], rest[-2:]):
            found.append(trajectory.through(part.tolist()).errors)
    except UnstableError:
        raise
    except InputError:  # too slow, or a schedule that was not written for so many steps
        _require_stable_end(trajectory, dynamics, int(later[-1]))
        return UNKNOWN
    _require_stable_end(trajectory, dynamics, int(later[-1]))
    errors = Errors(*map(np.concatenate, zip(*found, strict=True)))
    is_sampling_error = 0.01 * errors.variance[-1] < errors.squared_bias[-1] < recursion.resolution
    if len(later) < 7 or is_sampling_error:
        return FarFuture(errors.squared_error, None)
    t, least = later * float(recursion.batch_size), NO_ERROR * errors.excess_risk.max()
    risk = np.where(errors.excess_risk > least, errors.excess_risk, 0)[-7::2]
    risk_law = asymptote.settled_law(t[-7::2], 0 * risk, risk, effort.jitter)
    last_slope = trajectory.leaper.time, trajectory.leaper.slope.of_random
    if asymptote.is_still_forgetting(trajectory.quarter_slope or last_slope, last_slope):
        # Flat directions that stand still would pass for a limit, but not for a power of t.
        return FarFuture(
            errors.squared_error, None, risk_law if risk_law and risk_law.rate else None
        )
    # A step that is below the rounding of the parameters is lost, which leaves a bias.
    rounding = np.sum(dynamics.start.origin**2) * (1e-15 * (1 if recursion.exact else later)) ** 2
    bias = np.where(errors.squared_bias > rounding + 1e-6 * errors.variance, errors.squared_bias, 0)
    variance = np.where(errors.variance > NO_ERROR * trajectory.scale, errors.variance, 0)
    law = asymptote.settled_law(t[-7::2], bias[-7::2], variance[-7::2], effort.jitter)
    return FarFuture(errors.squared_error, law, risk_law)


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


def agreed_law(laws: Sequence[Law | None]) -> tuple[Law | None, float]:
    """The first law, if the second approximation finds nearly the same; and their gap."""
    if not laws or laws[0] is None or laws[-1] is None:
        return None, math.inf
    gap = abs(laws[-1].limit / laws[0].limit - 1)
    agree = abs(laws[-1].rate - laws[0].rate) <= 0.01 and gap <= 2.5 * MOST_UNCERTAINTY
    return (laws[0], gap) if agree else (None, math.inf)
