"""Follows a recursion to the horizon and on to the last step, and checks what it finds."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts import far_future
from onepass_jax.forecasts.dynamics import Dynamics
from onepass_jax.forecasts.far_future import FarFuture
from onepass_jax.forecasts.moments import Errors
from onepass_jax.forecasts.path_check import PathCheck
from onepass_jax.forecasts.recursions.interface import Start
from onepass_jax.forecasts.result import Forecast
from onepass_jax.forecasts.trajectory import MomentTrajectory, TooSlowError, UnstableError
from onepass_jax.forecasts.uncertainty import (
    MOST_UNCERTAINTY,
    NO_ERROR,
    Check,
    combined,
    masked,
    relative_gap,
)
from onepass_jax.theory import work

# Of a step: a minute or so on the smallest problem.
_MOST_EXACT_EVALUATIONS, _MOST_APPROXIMATE_EVALUATIONS = 200_000, 12_000
# Up to a horizon that the paths reach anyway: the work, and the fewest and most cycles for it.
_WORK_WORTH_TRYING, _CYCLES_WORTH_TRYING = 1e10, (400, 1500)
MOST_WORK = 2e12  # multiplications: some minutes
# Of the leaps. The first keeps the errors below 0.1%, and the second well below the closure's own.
_EXACT_TOLERANCE, _APPROXIMATE_TOLERANCE = 7e-4, 4e-2

_CLOSURES_DIFFER = "two approximations differ by {}, as where the gain or the error is large"
_PATHS_DIFFER = (
    "it is off short runs of its own by {}, so the optimiser's state is too far from normal for a "
    "mean and a covariance to follow"
)
_PATHS_SPREAD = "a few rare runs carry the mean, and leave it uncertain by {}"
_NO_MEAN = (
    "its first steps throw rare runs so far that ever rarer ones carry the mean, as when a step "
    "divides by one noisy gradient"
)
_RECORD_GROWS = (
    "this optimiser keeps the largest value so far, as AMSGrad does, and rare gradients go on "
    "raising that after the short runs that check it have ended"
)


class Extrapolation(NamedTuple):
    """A forecast, and how its squared error goes on after the last step that was asked for."""

    forecast: Forecast
    later_t: np.ndarray
    later_squared_error: np.ndarray
    limit_uncertainty: float


def errors_of(dynamics: Dynamics, steps: Sequence[int], tolerance: float = 0.0) -> Errors:
    """The errors at these increasing steps, under the first closure and with no check of it.

    The leaps take `tolerance`, if that is coarser than a forecast's.
    """
    own, dynamics = _own_steps(dynamics, steps, MOST_WORK), dynamics.tried_out()
    check, start = None, dynamics.starts[0]
    if dynamics.recursion.traced.starts_from_paths:
        check = _path_check(dynamics, own)
        start = check.starts(check.first_steps)[0] if check else start
    follower = _Follower(dynamics, start, check, MOST_WORK)
    follower.trajectory.leaper.tolerance = max(follower.trajectory.leaper.tolerance, tolerance)
    return follower.through(own)


def extrapolate(
    dynamics: Dynamics, steps: Sequence[int], most_work: float = MOST_WORK
) -> Extrapolation:
    """The forecast at these steps, with its uncertainty, its stability and its limit."""
    own, dynamics = _own_steps(dynamics, steps, most_work), dynamics.tried_out()
    _require_affordable(dynamics, max(most_work, MOST_WORK))  # a jump takes a costlier recursion
    with work.shown("Forecast", unit=" steps"):
        check = _path_check(dynamics, own)
        if check is None:
            return _from_starts(dynamics, None, own, most_work, dynamics.starts)
        if not dynamics.recursion.traced.starts_from_paths:
            try:
                return _from_starts(dynamics, check, own, most_work, dynamics.starts)
            except InputError:  # the first steps are often the only ones that no closure can take
                if check.has_no_mean or not check.is_bounded:
                    raise
            longer = check.paths.longer()
            if own.max() > check.length and check.paths.work < longer.work <= most_work:
                check = PathCheck(dynamics, longer, own)
        follow = functools.partial(_from_starts, dynamics, check, own, most_work)
        if not check.is_bounded:
            raise UnstableError(
                f"The gain is unstable: some runs have blown up by step {check.length:,}. Lower "
                "it, warm it up, or use larger batches."
            )
        try:
            return follow(check.starts(check.first_steps))
        except InputError as error:
            if own.max() <= check.length:
                return follow(check.starts([check.length]))
            if isinstance(error, UnstableError) and error.step <= check.length:
                raise InputError(
                    f"The approximation breaks down by step {error.step:,}, though short runs stay "
                    f"bounded. Ask for at most {check.length:,} steps, or use op.study."
                ) from error
            raise


class _Follower:
    """One closure's errors: the paths' own up to its start, and its recursion's from there."""

    def __init__(
        self, dynamics: Dynamics, start: Start, check: PathCheck | None, most_work: float
    ) -> None:
        recursion, self._check, self.start = dynamics.recursion, check, start
        most = _MOST_EXACT_EVALUATIONS if recursion.exact else _MOST_APPROXIMATE_EVALUATIONS
        evaluations = min(most, 2 * most_work / recursion.work)
        tolerance = _EXACT_TOLERANCE if recursion.exact else _APPROXIMATE_TOLERANCE
        self.trajectory = MomentTrajectory(dynamics, start, tolerance, evaluations)
        cycles = np.clip(_WORK_WORTH_TRYING / max(recursion.work, 1), *_CYCLES_WORTH_TRYING)
        self._worth_trying = cycles * self.trajectory.period

    def to_horizon(self, steps: np.ndarray, kept: Sequence[int], begun: int) -> Errors:
        """As `through`, but it soon gives up where the paths can serve instead."""
        trajectory, withheld = self.trajectory, 0.0
        if self._check is not None and steps[-1] <= self._check.length:
            withheld = max(0.0, trajectory.evaluations_left - self._worth_trying)
        trajectory.evaluations_left -= withheld
        errors = self.through(steps, kept, begun)
        trajectory.evaluations_left += withheld
        return errors

    def through(self, steps: np.ndarray, kept: Sequence[int] = (), begun: int = 0) -> Errors:
        """It leaves the moments at the steps `kept` in `self.kept`. Paths serve up to `begun`."""
        is_early = steps <= max(self.start.step, begun)
        errors, self.kept = self.trajectory.through(steps[~is_early].tolist(), kept)
        if self._check is None or not is_early.any():
            return errors
        record = self._check.record
        return _joined(_at(record.errors, record.steps, steps[is_early]), errors)


def _from_starts(
    dynamics: Dynamics,
    check: PathCheck | None,
    asked: np.ndarray,
    most_work: float,
    starts: Sequence[Start],
) -> Extrapolation:
    """An approximation that is given one start alone does not go beyond it."""
    recursion, (ordered, places) = dynamics.recursion, np.unique(asked, return_inverse=True)
    horizon, begun = int(ordered[-1]), starts[0].step
    recorded = check.steps if check else ordered[:0]
    late = check.late_steps(horizon) if check else ordered[:0]
    # The limit is read from late steps, of which some may lie before the horizon.
    later = far_future.later_steps(recorded.max(initial=horizon), dynamics.counters)
    passed = later[later <= horizon]
    merged = np.unique([*ordered, *passed, *late, *recorded[recorded <= horizon]])
    followers = [_Follower(dynamics, start, check, most_work) for start in starts]
    curves = [followers[0].to_horizon(merged, late[:1].tolist(), begun)]

    largest = np.nanmax([*np.transpose(curves[0]), dynamics.first_errors], axis=0)
    floor = Errors(*NO_ERROR * largest + 1e-300)
    errors, checks = _at(curves[0], merged, ordered), []
    keeps_record = bool(dynamics.findings and dynamics.findings.keeps_record)
    if check is not None:
        known = functools.partial(_at, curves[0], merged)
        checks += _of_paths(check, followers[0], known, ordered, floor, keeps_record)
    if all(each.gap[-1] <= MOST_UNCERTAINTY for each in checks):  # or it is refused already
        for follower in followers[1:]:
            curves.append(follower.to_horizon(merged, (), begun))
            gap = relative_gap(errors, _at(curves[-1], merged, ordered), floor)
            checks.append(Check(gap, _CLOSURES_DIFFER))
    paths_until = begun
    if check is not None and begun:
        errors, checks, paths_until = _mended(check, ordered, errors, checks, begun)
    warm_start, batch_size = recursion.traced.warm_start, recursion.batch_size
    t, later_t = (ordered + warm_start) * batch_size, (later + warm_start) * batch_size
    uncertainty, reason = combined(t, checks)
    errors = masked(errors, uncertainty, reason)

    far = [far_future.UNKNOWN]
    try:
        goes_on = recursion.exact or (len(starts) > 1 and not keeps_record)
        if goes_on and _holds_to_the_end(followers[0], check, curves[0], merged, floor):
            far = [
                far_future.look_ahead(each.trajectory, _at(curve, merged, passed), later, dynamics)
                for each, curve in zip(followers, curves, strict=True)
            ]
    except UnstableError as error:
        if not (check and check.is_bounded and error.step <= check.length):
            if errors.squared_error[-1] > dynamics.scale:
                raise
            far = []
    law, limit_uncertainty = far_future.agreed_law([each.law for each in far])
    risk_law, _ = far_future.agreed_law([each.risk_law for each in far])
    found = Forecast(
        problem=recursion.problem.name,
        batch_size=batch_size,
        t=t[places],
        squared_error=errors.squared_error[places],
        squared_bias=errors.squared_bias[places],
        variance=errors.variance[places],
        excess_risk=errors.excess_risk[places],
        exact=recursion.exact,
        uncertainty=uncertainty[places],
        rate=law and law.rate,
        limit=law and law.limit,
        efficient_limit=recursion.problem.efficient_limit,
        stable=bool(far) and (check is None or check.is_bounded),
        reason=reason,
        risk_rate=risk_law and risk_law.rate,
        risk_limit=risk_law and risk_law.limit,
        paths=check.paths.count if check else 0,
        paths_until=paths_until and (paths_until + warm_start) * batch_size,
    )
    curve = _agreed_curve(far, float(floor.squared_error))
    is_after = later[: len(curve)] > horizon
    return Extrapolation(found, later_t[: len(curve)][is_after], curve[is_after], limit_uncertainty)


def _of_paths(
    check: PathCheck,
    follower: _Follower,
    known: Callable[[np.ndarray], Errors],
    asked: np.ndarray,
    floor: Errors,
    keeps_record: bool,
) -> list[Check]:
    """What the paths find of the first closure, whose errors at any recorded step are `known`."""
    begun, late, is_beyond = follower.start.step, check.late_steps(asked[-1]), asked > check.length
    is_checked, gaps = (
        (check.steps > begun) & (check.steps <= asked[-1]),
        np.zeros(len(check.steps)),
    )
    gaps[is_checked] = check.gaps(known(check.steps[is_checked]), floor, begun)
    place = np.minimum(np.searchsorted(check.steps, asked), len(check.steps) - 1)
    # A recursion that starts from the paths is no surer than they are, even where it follows them.
    spread = 2 * check.record.stderr[place] if begun else np.zeros(len(asked))
    checks = [Check(np.full(len(asked), np.inf if check.has_no_mean else 0), _NO_MEAN)]
    checks += [Check(gaps[place], _PATHS_DIFFER), Check(spread, _PATHS_SPREAD)]
    checks.append(Check(np.where(is_beyond & keeps_record, np.inf, 0), _RECORD_GROWS))
    if len(late) and max(each.gap[-1] for each in checks) <= MOST_UNCERTAINTY:
        gap = check.late_gap(follower.start, late, follower.kept[late[0]], known(late[1:]), floor)
        # A variance forgets an early fault, but in a bias that still falls the two add up.
        errors = known(asked)
        carried = gaps[-1] * errors.squared_bias / (errors.squared_error + floor.squared_error)
        checks.append(Check(np.where(is_beyond, gap + carried, 0), _PATHS_DIFFER))
    return checks


def _mended(
    check: PathCheck, asked: np.ndarray, errors: Errors, checks: list[Check], begun: int
) -> tuple[Errors, list[Check], int]:
    """The paths also serve up to the last step at which a recursion that they began is refuted.

    Where the error falls steeply, a recursion that is a little early is far off, and then recovers.
    """
    of_recursion = [each.finding in (_PATHS_DIFFER, _CLOSURES_DIFFER) for each in checks]
    gaps = np.array([each.gap for each in checks])[of_recursion].max(axis=0)
    if gaps[-1] > MOST_UNCERTAINTY:
        return errors, checks, begun
    until = int(asked[(gaps > MOST_UNCERTAINTY) & (asked <= check.length)].max(initial=begun))
    is_early = asked <= until
    early = _at(check.record.errors, check.steps, asked[is_early])
    checks = [
        each._replace(gap=np.where(is_early & is_moot, 0, each.gap))
        for each, is_moot in zip(checks, of_recursion, strict=True)
    ]
    return _joined(early, _at(errors, asked, asked[~is_early])), checks, until


def _holds_to_the_end(
    follower: _Follower, check: PathCheck | None, known: Errors, steps: np.ndarray, floor: Errors
) -> bool:
    """Whether the paths still bear the recursion out where they end, after the last of `steps`."""
    if check is None or max(steps[-1], follower.start.step) >= check.length:
        return True
    recorded, begun = check.steps, follower.start.step
    before = _at(known, steps, recorded[(recorded > begun) & (recorded <= steps[-1])])
    try:
        after = follower.through(recorded[recorded > max(begun, steps[-1])])
    except UnstableError:
        raise
    except InputError:
        return False
    return bool(check.gaps(_joined(before, after), floor, begun)[-1] <= MOST_UNCERTAINTY)


def _agreed_curve(far: Sequence[FarFuture], least: float) -> np.ndarray:
    """The squared error at the later steps, if the closures agree all the way."""
    length = min((len(each.squared_error) for each in far), default=0)
    first, second = (far[i].squared_error[:length] if far else np.zeros(0) for i in (0, -1))
    return (
        first if np.all(np.abs(second - first) <= MOST_UNCERTAINTY * first + least) else first[:0]
    )


def _require_affordable(dynamics: Dynamics, most_work: float) -> None:
    if dynamics.typical_work > most_work:
        raise TooSlowError(
            "This forecast would take too long, with so many numbers of state. Many parameters "
            "need a diagonal H and a coordinate-wise optimiser. Use fewer, or op.study."
        )


def _own_steps(dynamics: Dynamics, steps: Sequence[int], most_work: float) -> np.ndarray:
    """The optimiser's, which begin after a warm start. It raises if they would take too long."""
    _require_affordable(dynamics, most_work)
    warm_start = dynamics.recursion.traced.warm_start
    if min(steps) <= warm_start:
        raise InputError(
            f"The warm start takes the first {warm_start:,} steps. Ask for later ones."
        )
    return np.asarray(steps) - warm_start


def _path_check(dynamics: Dynamics, steps: np.ndarray) -> PathCheck | None:
    paths = dynamics.recursion.paths
    return None if paths is None else PathCheck(dynamics, paths, steps)


def _at(errors: Errors, steps: np.ndarray, wanted: np.ndarray) -> Errors:
    return Errors(*np.array(errors)[:, np.searchsorted(steps, wanted)])


def _joined(first: Errors, second: Errors) -> Errors:
    return Errors(*map(np.concatenate, zip(first, second, strict=True)))
