"""A step's schedules, its switches and its next counters, at many times at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import Traced
from onepass_jax.forecasts.trace.compiling import Compiled
from onepass_jax.forecasts.trace.step import Clock, TracedStep, joined
from onepass_jax.programs.switches import with_switches

# Each survey has this many intervals, so that it is compiled once. In a leap of at most a third of
# the time so far, each is 0.03% of that time.
INTERVALS = 1024


class Readings(NamedTuple):
    """Each array has the times first, and then the steps of a cycle."""

    schedules: Traced
    schedule_switches: Traced
    next_counters: Traced
    counter_switches: Traced


class Survey:
    """A schedule is any number in the step that changes with the clock, such as its gain.

    It is compiled once for all the settings of a sweep.
    """

    def __init__(self, step: TracedStep) -> None:
        self._step, self._varying = step, step.counters + step.reals
        after_the_state = range(len(step.first.outvars), len(step.update.invars))
        drawn = {*step.random, *step.held, *after_the_state} - step.settings_of(step.update)
        outputs = step.update.only([*step.random, *step.reals])
        self._schedules = outputs.coefficients(self._varying, drawn)
        self.has_schedules = bool(self._schedules.outvars)
        of_cycle = jax.vmap(self._at, in_axes=(Clock(0, None, None),))
        self._compiled = Compiled(jax.vmap(of_cycle, in_axes=(Clock(0, 0, None),)), INTERVALS)

    def __call__(self, clocks: Clock) -> Readings:
        """The counters have the times and the steps of a cycle first, and the reals the times."""
        return self._compiled(clocks)

    def _at(self, clock: Clock) -> Readings:
        step, inputs = self._step, self._step.inputs(clock)
        schedules, of_schedules = with_switches(self._schedules, inputs, self._varying)
        counters, of_counters = with_switches(
            step.update.only(step.counters), inputs, step.counters
        )
        values = joined([jnp.sum(x, dtype=float) for x in schedules], np.float64)
        return Readings(values, of_schedules, joined(counters, np.int64), of_counters)
