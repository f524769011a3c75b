"""Holds a recursion against its paths, and starts it from them where it cannot start itself."""

import contextvars
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from onepass_jax.forecasts.closures import points
from onepass_jax.forecasts.closures.paths import Ensemble, Paths, Record
from onepass_jax.forecasts.dynamics import Dynamics
from onepass_jax.forecasts.moments import Errors, StateMoments
from onepass_jax.forecasts.recursions.interface import Start
from onepass_jax.forecasts.trace.step import Clock
from onepass_jax.forecasts.uncertainty import MOST_UNCERTAINTY, NO_ERROR
from onepass_jax.theory.precision import float64_on_cpu

_RECORDS_AN_OCTAVE = 5
_LATE_RECORDS = 4
_HELD_STATES = 2  # a step's limit depends on their chance errors only in the second order
# How many standard errors show a fault: at one step, of which there are many, and over an octave.
_AT_A_STEP, _OVER_AN_OCTAVE = 4, 3
_BOUNDED = 1e4  # times the first error: paths that stay below it have not blown up
# The tail of the first steps is read at these ranks, among runs that cost a sixteenth of the paths.
_FIRST_CYCLES, _TAIL_RANKS, _RUNS_FOR_A_TAIL = 4, np.array([16, 64, 256]), (2**11, 2**14)


class PathCheck:
    """The paths of one setting, from the first step.

    Attributes:
        steps: Where they are measured: at those that were asked for, and between them.
        length: Their last step.
        first_steps: Where the two closures begin, if they cannot take the steps before.
    """

    def __init__(self, dynamics: Dynamics, paths: Paths, asked: np.ndarray) -> None:
        self._dynamics, self.paths, period = dynamics, paths, dynamics.counters.period
        self.length = 8 * period * max(1, paths.length // (8 * period))
        # The later a recursion starts, the better its held state. The earlier, the more is checked.
        first = self.length if dynamics.recursion.traced.curvature else self.length // 4
        self.first_steps = first, first // 2
        octaves = np.arange(int(_RECORDS_AN_OCTAVE * np.log2(self.length))) / _RECORDS_AN_OCTAVE
        grid = np.round(self.length / 2**octaves).astype(int)
        self.steps = np.unique([1, *grid, *self.first_steps, *asked[asked <= self.length]])
        # They run beside the recursion, as both spend most of their time in XLA.
        thread = ThreadPoolExecutor(1)
        self._running = thread.submit(
            contextvars.copy_context().run, self._run, jax.enable_x64.value
        )
        thread.shutdown(wait=False)

    @property
    def record(self) -> Record:
        """What the paths measured at the `steps`."""
        return self._running.result()[0]

    @property
    def has_no_mean(self) -> bool:
        """Whether the first steps throw rare runs so far that no number of paths finds the mean."""
        return self._running.result()[1]

    def _run(self, in_float64: bool) -> tuple[Record, bool]:
        start = self._dynamics.start
        with jax.enable_x64(in_float64):  # the caller's mode, which a new thread does not inherit
            before = self.paths.first(start.clock, start.origin + start.moments.mean)
            record = self.paths.run(before, self.steps, {*self.first_steps, self.length})
            return record, self._has_heavy_tail(before)

    def _has_heavy_tail(self, before: Ensemble) -> bool:
        """Whether runs that are k times as rare have over k times the squared error.

        Dividing by one noisy gradient does that. The mean is then carried by runs that are rarer
        than any of the paths, and a step of bounded length takes for ever to bring those back.
        """
        if self._dynamics.recursion.traced.curvature:  # it takes back what its first steps did
            return False
        steps = _FIRST_CYCLES * self._dynamics.counters.period
        runs = self.paths.count * self.length // (16 * steps)
        if runs < _RUNS_FOR_A_TAIL[0] // _FIRST_CYCLES:  # a long cycle leaves too few to tell
            return False
        estimates = self.paths.many_estimates(before, steps, int(np.clip(runs, *_RUNS_FOR_A_TAIL)))
        with np.errstate(all="ignore"):
            squares = np.sum((estimates - np.median(estimates, axis=0)) ** 2, axis=1)
            tail = np.sort(squares)[-_TAIL_RANKS]
            is_heavy = np.all(np.diff(tail * _TAIL_RANKS) < 0)
        return bool(is_heavy and tail[-1] > NO_ERROR * self._dynamics.scale)

    @property
    def is_bounded(self) -> bool:
        return bool(self.record.errors.squared_error[-1] < _BOUNDED * self._dynamics.scale)

    def starts(self, steps: Sequence[int]) -> list[Start]:
        """Each closure begins from the paths at a step of its own, and with other held states."""
        found = []
        for start, step in zip(self._dynamics.starts, steps, strict=False):
            now, closure = self.record.ensembles[step], start.closure
            assert closure is not None
            x = np.asarray(now.x).reshape(-1, *start.origin.shape) - start.origin
            away = x - x.mean(axis=0)
            pattern = "pij,pkj->ikj" if start.origin.ndim == 2 else "pi,pk->ik"
            covariance = np.einsum(pattern, away, away) / (len(x) - 1)
            moments = StateMoments(x.mean(axis=0), covariance, np.asarray(now.clock.reals))
            if self._dynamics.recursion.traced.curvature:
                own = slice(closure.which * _HELD_STATES, (closure.which + 1) * _HELD_STATES)
                closure = closure._replace(held=[leaf[own] for leaf in now.held])
            start = start._replace(moments=moments, closure=closure, step=step)
            found.append(start._replace(moments=self._less_luck(start)))
        return found

    def gaps(self, errors: Errors, floor: Errors, after: int) -> np.ndarray:
        """How far these errors are from the paths', at the record's next steps beyond `after`."""
        is_later = np.flatnonzero(self.steps > after)[: len(errors.variance)]
        steps, squares = self.steps[is_later], self.record.squares[:, is_later]
        ratios = _ratios(squares, errors, floor)
        octaves = [ratios[:, (steps > step / 2) & (steps <= step)].mean(axis=1) for step in steps]
        over_octaves = np.moveaxis(np.reshape(octaves, (len(steps), *ratios.shape[::2])), 0, 1)
        # An octave tells more than one step, unless that step shows that the fault has passed.
        gap, stderr = _measured(ratios)
        return np.maximum(
            _gap(ratios, _AT_A_STEP), _gap(over_octaves, _OVER_AN_OCTAVE, gap + 2 * stderr)
        )

    def late_steps(self, horizon: int) -> np.ndarray:
        """Where paths begin anew before a far horizon, and then where they are compared."""
        period = self._dynamics.counters.period
        # Steps with curvature are costly, and their gains have mostly decayed by then.
        length = self.length // (16 if self._dynamics.recursion.traced.curvature else 2)
        first = max(self.length, horizon - length) // period * period
        if horizon < first + 2 * _LATE_RECORDS:
            return np.zeros(0, int)
        return np.array(
            [first, *np.linspace((first + horizon) // 2, horizon, _LATE_RECORDS, dtype=int)]
        )

    def late_gap(
        self, start: Start, late: np.ndarray, first: StateMoments, errors: Errors, floor: Errors
    ) -> float:
        """Paths that begin from the recursion's own moments must not leave its later errors."""
        assert start.closure is not None
        pairs, rng = self.paths.count // 2, np.random.default_rng(0)
        cloud = points.cloud(start.origin + first.mean, first.covariance, start.closure)
        draws = rng.normal(size=(pairs, *start.origin.shape))
        x = points.points(cloud, draws, np.full(pairs, 1 / pairs))[0]
        clock = Clock(self._dynamics.counters.after(late[0]), first.reals, start.clock.settings)
        held = self.record.ensembles[self.length].held
        before = self.paths.anew(clock, np.reshape(x, (2 * pairs, -1)), held)
        ratios = _ratios(self.paths.run(before, late[1:] - late[0]).squares, errors, floor)
        return float(_gap(ratios.mean(axis=1), _OVER_AN_OCTAVE))

    def _less_luck(self, start: Start) -> StateMoments:
        """The moments, scaled to the squared error that the paths have once their luck is out."""
        recursion, now = self._dynamics.recursion, start.moments
        clock = start.clock._replace(
            counters=self._dynamics.counters.after(start.step), reals=now.reals
        )
        with float64_on_cpu():
            plain = recursion.read_out(start, clock, now)
        wanted = self.record.errors.squared_error[self.steps == start.step][0]
        factor = (wanted - plain.squared_bias) / (plain.variance + 1e-300)
        return now._replace(covariance=now.covariance * np.clip(np.nan_to_num(factor), 0.8, 1.25))


def _ratios(squares: np.ndarray, errors: Errors, floor: Errors) -> np.ndarray:
    """Of each path's two errors to the forecast's, as (2, steps, paths)."""
    least = np.array([floor.squared_error, floor.excess_risk])[:, None, None]
    return (squares + least) / (
        np.array([errors.squared_error, errors.excess_risk])[..., None] + least
    )


def _measured(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far the logarithm of their mean over the last axis is from 0, and its standard error."""
    with np.errstate(all="ignore"):
        mean = ratios.mean(axis=-1)
        # A spread beyond that of one squared normal number is no excuse: rare runs carry the mean.
        spread = np.fmin(ratios.std(axis=-1) / mean, np.sqrt(2))
        gap = np.nan_to_num(np.abs(np.log(mean)), nan=np.inf, posinf=np.inf)
    return gap, spread / np.sqrt(ratios.shape[-1])


def _gap(ratios: np.ndarray, stderrs: float, most: np.ndarray | float = np.inf) -> np.ndarray:
    """For the worse of the two errors: all of a fault, and otherwise what chance leaves."""
    gap, stderr = _measured(ratios)
    gap, chance = np.minimum(gap, most), stderrs * stderr
    is_fault = gap > np.maximum(chance, np.log1p(MOST_UNCERTAINTY))
    with np.errstate(over="ignore"):
        return np.expm1(np.where(is_fault, gap, np.maximum(gap - chance, 0))).max(axis=0)
