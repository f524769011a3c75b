"""An exact recursion whose settings are traced, and its errors at a horizon."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from onepass_jax.core.arrays import Traced
from onepass_jax.forecasts.dynamics import effect_at
from onepass_jax.forecasts.leaps.in_jax import Cycles
from onepass_jax.forecasts.moments import Effect, StateMoments
from onepass_jax.forecasts.recursions.interface import Recursion, Start
from onepass_jax.forecasts.trace.counters import Counters
from onepass_jax.forecasts.trace.schedules import are_smooth
from onepass_jax.forecasts.trace.step import Clock
from onepass_jax.forecasts.trajectory import BLOWN_UP

Leap = Callable[[Cycles, StateMoments, int], StateMoments]


class FinalError(NamedTuple):
    """What a differentiable forecast returns. It is a pytree of JAX scalars.

    Attributes:
        squared_error: E|u|² at the horizon, where u = w − w*.
        excess_risk: E u'Hu/2 there.
    """

    squared_error: jax.Array
    excess_risk: jax.Array


class TracedCycles(NamedTuple):
    """An exact recursion from a start that may be traced, as the leaps in JAX take it."""

    recursion: Recursion
    counters: Counters
    start: Start

    def after(self, steps: int, leap_to: Leap) -> FinalError:
        cycles, rest = divmod(steps, self.counters.period)
        now = leap_to(self, self.start.moments, cycles)
        if rest:
            now = now.plus(self._steps(now, jnp.asarray(steps - rest), rest).change)
        errors = self.recursion.read_out(self.start, self._clock(jnp.asarray(steps), now), now)
        found = errors.squared_error, errors.excess_risk
        is_lost = self.has_blown_up(now) | jnp.isnan(errors.squared_error)
        return FinalError(*(jnp.where(is_lost, jnp.inf, x) for x in found))

    def cycle(self, now: StateMoments, time: Traced) -> Effect:
        return self._steps(now, time * self.counters.period, self.counters.period)

    def is_smooth(self, first: Traced, last: Traced, reals: Traced, last_reals: Traced) -> Traced:
        clock = jax.lax.stop_gradient(self.start.clock._replace(reals=reals))
        return are_smooth(self.recursion.survey, self.counters, clock, first, last, last_reals)

    def has_blown_up(self, now: StateMoments) -> Traced:
        ceiling = BLOWN_UP * self.recursion.error_scale(self.start)
        return jnp.logical_not(self.recursion.point_error(now) <= ceiling)

    def sizes(self) -> tuple[Traced, Traced]:
        return self.start.origin, self.recursion.least_error(self.start)

    def _steps(self, now: StateMoments, first: Traced, count: int) -> Effect:
        def step(at: StateMoments, index: Traced) -> Effect:
            effect = effect_at(self.recursion, self.start, self._clock(first + index, at))(at)
            return jax.tree.map(jnp.asarray, effect)

        def one_more(index: Traced, effect: Effect) -> Effect:
            return effect.then(step(now.plus(effect.change), index))

        effect = step(now, jnp.asarray(0))
        return jax.lax.fori_loop(1, count, one_more, effect) if count > 1 else effect

    def _clock(self, step: Traced, now: StateMoments) -> Clock:
        return Clock(self.counters.after(step), now.reals, self.start.clock.settings)
