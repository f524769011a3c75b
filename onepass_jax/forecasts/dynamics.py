"""From a user's method to its recursion, which is compiled once for what the method computes."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable

import jax
import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.moments import Effect, Slope, StateMoments
from onepass_jax.forecasts.recursions import recursion_for, require_forecastable
from onepass_jax.forecasts.recursions.interface import Recursion, Start
from onepass_jax.forecasts.trace.analysis import OptimiserCode, analyse
from onepass_jax.forecasts.trace.step import Clock, Settings
from onepass_jax.methods.method import Factory, Method, as_method
from onepass_jax.problems import Problem
from onepass_jax.theory.precision import float64_on_cpu

_KEPT = 16  # recursions, of a few MB each: the methods of a study or two
_TYPICAL_EVALUATIONS = 500  # of a cycle, in a forecast that looks ahead to the last step

_recursions: collections.OrderedDict[Hashable, Recursion] = collections.OrderedDict()
_lock = threading.Lock()


class Dynamics:
    """A recursion with concrete settings: where it starts, and how its counters go."""

    def __init__(self, recursion: Recursion, settings: Settings) -> None:
        self.recursion = recursion
        with float64_on_cpu():
            self.start = recursion.first_moments({k: np.asarray(v) for k, v in settings.items()})
            self.counters = recursion.find_counters(self.start.clock)

    @functools.cached_property
    def starts(self) -> list[Start]:
        """The start under each closure. An exact recursion has one."""
        with float64_on_cpu():
            return self.recursion.closures(self.start, self.counters)

    @property
    def typical_work(self) -> float:
        """About how many multiplications a whole forecast takes."""
        closures = 1 if self.recursion.exact else 2
        return closures * _TYPICAL_EVALUATIONS * self.counters.period * self.recursion.work


class MethodTracer:
    """Traces methods on a snapshot of a problem, for the length of one public call.

    If a factory takes traced numbers, it is traced and compiled once for all its settings.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._shared: dict[Hashable, Recursion | None] = {}

    def dynamics(
        self,
        method: Method,
        batch_size: int,
        factory: Factory | None = None,
        settings: Settings | None = None,
    ) -> Dynamics:
        """Of this method, which `factory(**settings)` has made if those are given."""
        if factory is not None and settings:
            kinds = ((name, np.shape(x), np.result_type(x)) for name, x in settings.items())
            key = id(factory), batch_size, *kinds
            if key not in self._shared:
                try:
                    self._shared[key] = traced_recursion(
                        self.problem, factory, settings, batch_size
                    )
                except (TypeError, ValueError):  # it branches on them; another cause shows again
                    self._shared[key] = None
            if (recursion := self._shared[key]) is not None:
                return Dynamics(recursion, settings)
        return Dynamics(traced_recursion(self.problem, lambda: method, {}, batch_size), {})


def traced_recursion(
    problem: Problem, factory: Factory, settings: Settings, batch_size: int
) -> Recursion:
    """Trace the factory anew, and compile only if it computes something that is not yet known.

    Args:
        problem: A snapshot, which is another object once its functions have changed.
        factory: It gets traced settings.
        settings: Only their shapes and dtypes matter.
        batch_size: The examples in a step.
    """

    def build(**settings: jax.Array) -> Method:
        method = as_method(factory(**settings))
        if method.warm_start:
            raise InputError(
                "A warm start begins at a fit to a few examples, whose error is not known. "
                "Forecast the method without it, on a problem whose init is near the optimum."
            )
        return method

    require_forecastable(problem)
    code = OptimiserCode.of(problem, build, settings, batch_size)
    key = problem, code.digest, batch_size
    with _lock:
        recursion = _recursions.pop(key, None)
    recursion = recursion or recursion_for(problem, analyse(code, problem), batch_size)
    with _lock:
        _recursions[key] = recursion
        if len(_recursions) > _KEPT:
            _recursions.popitem(last=False)
    return recursion


def effect_at(recursion: Recursion, start: Start, clock: Clock) -> Callable[[StateMoments], Effect]:
    """What the step at this clock does to the moments. It is pure if the recursion is exact."""
    step, (reals, of_reals) = recursion.step_at(start, clock), recursion.move_reals(clock)

    def effect(now: StateMoments) -> Effect:
        found = step(now)
        jacobian = found.jacobian
        spread = moments.on_both_sides(jacobian, now.covariance) - now.covariance + found.noise
        return Effect(StateMoments(found.move, spread, reals), Slope(jacobian, of_reals))

    return effect
