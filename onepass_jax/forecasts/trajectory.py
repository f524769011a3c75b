"""Follows the moments through the steps on the host, and reads the errors off them."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.dynamics import Dynamics, effect_at
from onepass_jax.forecasts.leaps.on_host import Leaper
from onepass_jax.forecasts.moments import Effect, Errors, StateMoments
from onepass_jax.forecasts.recursions.interface import Start
from onepass_jax.forecasts.trace.schedules import are_smooth
from onepass_jax.forecasts.trace.step import Clock
from onepass_jax.theory import work
from onepass_jax.theory.precision import float64_on_cpu

# Times the larger of the first squared error and tr V. Errors far below this are seen in stable
# runs, as when a gain of 10/t blows up and then recovers.
BLOWN_UP = 1e30
_MANY = 50  # coordinates; each of fewer is cheap to follow closely, and may come to dominate


class UnstableError(InputError):
    """The error grows without bound.

    Attributes:
        step: By which it has blown up.
    """

    def __init__(self, message: str, step: float = math.inf) -> None:
        super().__init__(message)
        self.step = step


class TooSlowError(InputError):
    """The forecast has used up the evaluations that it was given."""


class Curve(NamedTuple):
    """The errors at several steps."""

    errors: Errors
    moments: dict[int, StateMoments]  # at those of the steps that were to be kept


class MomentTrajectory:
    """The moments on their way through the steps, under one closure.

    Attributes:
        evaluations_left: It raises `TooSlowError` after evaluating this many more steps.
        scale: The larger of the first squared error and tr V.
        quarter_slope: The time and the Jacobian, once it is a quarter of the way to the last step.
    """

    def __init__(
        self, dynamics: Dynamics, start: Start, tolerance: float, evaluations: float
    ) -> None:
        self._recursion, self._counters, self._start = dynamics.recursion, dynamics.counters, start
        self.evaluations_left, self.period = evaluations, dynamics.counters.period
        floor = self._recursion.least_error(dynamics.start)
        first = start.moments, start.origin, floor, tolerance, start.step // self.period
        hessian = self._recursion.hessian
        curvatures = hessian if self._recursion.blocked and len(hessian) >= _MANY else None
        self.leaper = Leaper(self._counted_cycle, self.is_smooth, *first, curvatures)
        self.scale = dynamics.scale
        self.quarter_slope: tuple[int, np.ndarray] | None = None
        self._quarter = (self._counters.last_step // self.period - 2) // 4
        self._previous_error = self.scale
        self._latest: tuple[bytes, Callable[[StateMoments], Effect]] | None = None

    def through(self, steps: Sequence[int], kept: Collection[int] = ()) -> Curve:
        """Go on through these steps, which increase and are not behind. `kept` are whole cycles."""
        found, moments, waiting = [], {}, list(steps[::-1])

        def read_out(at: StateMoments) -> None:
            if waiting[-1] in kept:
                moments[waiting[-1]] = at
            found.append(self._errors_at(at, waiting.pop()))

        last = max(steps, default=0)
        self._counters.require(last)
        with float64_on_cpu(), np.errstate(all="ignore"):
            while waiting and waiting[-1] // self.period == self.leaper.time:
                read_out(self.leaper.now)
            for stride in self.leaper.strides(last // self.period):
                self._check(self.leaper.now)
                if self.quarter_slope is None and stride.end >= self._quarter:
                    self.quarter_slope = stride.end, self.leaper.slope.of_random
                while waiting and waiting[-1] // self.period <= stride.end:
                    read_out(stride.after(waiting[-1] // self.period - stride.start))
        return Curve(Errors(*np.reshape(found, (-1, 3)).T), moments)

    def cycle(self, now: StateMoments, time: int) -> Effect:
        """What the cycle of steps at this time does to these moments."""
        effect = self._step(now, time * self.period)
        for step in range(time * self.period + 1, (time + 1) * self.period):
            effect = effect.then(self._step(now.plus(effect.change), step))
        return effect

    def is_smooth(self, first: int, last: int, reals: np.ndarray, last_reals: np.ndarray) -> bool:
        """Whether the schedules allow a leap from one cycle to another."""
        clock, survey = self._start.clock._replace(reals=reals), self._recursion.survey
        return bool(are_smooth(survey, self._counters, clock, first, last, last_reals))

    def _counted_cycle(self, now: StateMoments, time: int) -> Effect:
        self.evaluations_left -= self.period
        work.count(self.period)
        if self.evaluations_left < 0:
            raise TooSlowError(
                f"At step {time * self.period:,}, the forecast still cannot leap: the schedule or "
                "the error keeps changing quickly, as too large a gain may make it. Ask for fewer "
                "steps."
            )
        return self.cycle(now, time)

    def _check(self, now: StateMoments) -> None:
        error, step = self._recursion.point_error(now), self.leaper.time * self.period
        # A closure may give NaN on its way to blowing up, once the error is far beyond the start.
        if np.isnan(error) and (self._recursion.exact or self._previous_error < 1e3 * self.scale):
            raise InputError(
                f"The forecast of step {step:,} is NaN. The schedule may be, or the step has no "
                "slope there, or the gain is unstable. See what op.study makes of it."
            )
        self._previous_error = error
        if not error <= BLOWN_UP * self.scale:
            cause = "unstable" if self._recursion.exact else "unstable, or too large to forecast"
            raise UnstableError(
                f"The gain is {cause}: the error has blown up by step {step:,}. Lower it, warm it "
                "up, or use larger batches.",
                step,
            )

    def _step(self, now: StateMoments, step: int) -> Effect:
        clock = self._clock(step, now)
        time = clock.counters.tobytes() + clock.reals.tobytes()
        if self._latest is None or self._latest[0] != time:  # a leap evaluates its end repeatedly
            self._latest = time, effect_at(self._recursion, self._start, clock)
        return self._latest[1](now)

    def _clock(self, step: int, now: StateMoments) -> Clock:
        return Clock(self._counters.after(step), now.reals, self._start.clock.settings)

    def _errors_at(self, now: StateMoments, step: int) -> Errors:
        """From the moments at the start of the cycle that `step` is in."""
        for earlier in range(step - step % self.period, step):
            now = now.plus(self._step(now, earlier).change)
        return self._recursion.read_out(self._start, self._clock(step, now), now)
