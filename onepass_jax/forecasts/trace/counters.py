"""An optimiser's counters at any step, without counting up to it."""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np

from onepass_jax.core.arrays import namespace
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.trace.compiling import Compiled
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.forecasts.trace.survey import INTERVALS, Survey

LAST_STEP = 2**31 - 1  # optax counts in int32

_COUNTED = 2048  # steps that are counted out to find a cycle, of at most a quarter as many
_MOST_SURVEYS = 200  # three narrow a switch down to its step, so this allows for dozens of them


class Counters(NamedTuple):
    """Counters go up by the same amount in each cycle of steps, as those of MultiSteps do.

    Attributes:
        period: The steps in a cycle; 1 for most optimisers.
        last_step: Up to which step the counters keep to that cycle.
        counted: Their values in the first steps.
    """

    period: int
    last_step: int
    counted: np.ndarray

    def after(self, steps: int | np.ndarray | jax.Array) -> np.ndarray:
        """Their values after this many steps, which may be traced."""
        xp, counted = namespace(steps), self.counted
        cycles = xp.maximum(0, (steps - _COUNTED) // self.period + 1)
        gain = counted[-1] - counted[-1 - self.period]
        return xp.take(counted, steps - cycles * self.period, axis=0) + cycles[..., None] * gain

    def in_cycles(self, cycles: np.ndarray, later: int = 0) -> np.ndarray:
        """Their values at each step of these cycles, or that many steps later."""
        return self.after(cycles[:, None] * self.period + np.arange(self.period) + later)

    def require(self, steps: int) -> None:
        if steps > self.last_step:
            raise InputError(
                f"This optimiser's counters leave their cycle at step {self.last_step:,}, so a "
                "forecast cannot leap past it."
            )


class CycleFinder:
    """Finds the `Counters` of a step. It is compiled once for all the settings of a sweep."""

    def __init__(self, step: TracedStep, survey: Survey) -> None:
        self._has_counters, self._survey = bool(step.counters), survey
        self._count_out = Compiled(functools.partial(_count_out, step))

    def __call__(self, first: Clock) -> Counters:
        if not self._has_counters:
            return Counters(1, LAST_STEP, np.zeros((_COUNTED, 0), np.int64))
        counted = np.asarray(self._count_out(first))
        found = Counters(_period(counted[_COUNTED // 2 :]), LAST_STEP, counted)
        return found._replace(last_step=self._last_step(found, first))

    def _last_step(self, counters: Counters, first: Clock) -> int:
        """Narrow down each interval in which the counters' code switches, the earliest first."""
        period, reals = counters.period, np.tile(first.reals, (INTERVALS + 1, 1))
        waiting = [(_COUNTED // period - 1, LAST_STEP // period - 2)]
        for _ in range(_MOST_SURVEYS):
            if not waiting or waiting[-1][0] == waiting[-1][1]:  # the latter is a wrong cycle
                break
            nodes = np.geomspace(*waiting.pop(), INTERVALS + 1).round().astype(np.int64)
            found = self._survey(Clock(counters.in_cycles(nodes), reals, first.settings))
            is_wrong = np.any(found.next_counters != counters.in_cycles(nodes, 1), axis=(1, 2))
            switches = np.any(np.diff(found.counter_switches, axis=0), axis=1) | is_wrong[1:]
            doubtful = [
                (a, b)
                for a, b in itertools.compress(itertools.pairwise(nodes), switches)
                if b > a + 1
            ]
            waiting += sorted(doubtful + [(at, at) for at in nodes[is_wrong][:1]], reverse=True)
        return int(waiting[-1][0]) * period if waiting else LAST_STEP


def _count_out(step: TracedStep, clock: Clock) -> jax.Array:
    def turn(now: Clock, _: None) -> tuple[Clock, jax.Array]:
        return step.tick(now), now.counters

    return jax.lax.scan(turn, clock, length=_COUNTED)[1]


def _period(counters: np.ndarray) -> int:
    for period in range(1, len(counters) // 2 + 1):
        gains = counters[period:] - counters[:-period]
        if np.all(gains == gains[0]):
            return period
    raise InputError(
        f"This optimiser's counters follow no cycle of up to {len(counters) // 2} steps, so a "
        "forecast cannot leap ahead. Measure it with op.study."
    )
