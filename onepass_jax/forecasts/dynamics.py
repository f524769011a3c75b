"""From a user's method to its recursion, which is compiled once for what the method computes."""

import collections
import copy
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable

import jax
import numpy as np

from onepass_jax.core.arrays import namespace
from onepass_jax.core.errors import InputError, check_count
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.moments import Effect, Errors, Slope, StateMoments
from onepass_jax.forecasts.recursions import recursion_for, require_forecastable
from onepass_jax.forecasts.recursions.interface import Recursion, Start
from onepass_jax.forecasts.trace.analysis import OptimiserCode, analyse
from onepass_jax.forecasts.trace.step import Clock, Findings, Settings
from onepass_jax.methods.method import Factory, Method, as_method
from onepass_jax.problems import Problem
from onepass_jax.theory.precision import float64_on_cpu

_KEPT = 16  # recursions, of a few MB each: the methods of a study or two
_TYPICAL_EVALUATIONS = 500  # of a cycle, in a forecast that looks ahead to the last step

_recursions: collections.OrderedDict[Hashable, Recursion] = collections.OrderedDict()
_for_jumps: weakref.WeakKeyDictionary[Recursion, Recursion] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Dynamics:
    """A recursion with concrete settings: where it starts, and how its counters go."""

    def __init__(self, recursion: Recursion, settings: Settings) -> None:
        self.recursion, self._settings = recursion, {k: np.asarray(v) for k, v in settings.items()}
        with float64_on_cpu():
            self.start = recursion.first_moments(self._settings)
            self.counters = recursion.find_counters(self.start.clock)
        self.scale = float(recursion.error_scale(self.start))
        self.findings: Findings | None = None

    def tried_out(self) -> "Dynamics":
        """With its findings, and with the recursion that serves a jump if they show one."""
        found, recursion = copy.copy(self), self.recursion
        with float64_on_cpu():
            found.findings = findings = recursion.try_out(self.start, self.counters)
        if findings and findings.jumps and not recursion.traced.jumps:
            if recursion not in _for_jumps:
                step = dataclasses.replace(recursion.traced, findings=findings)
                _for_jumps[recursion] = recursion_for(recursion.problem, step, recursion.batch_size)
            found.recursion = _for_jumps[recursion]
            with float64_on_cpu():
                found.start = found.recursion.first_moments(self._settings)
        return found

    @functools.cached_property
    def starts(self) -> list[Start]:
        """The start under each closure, once it is tried out. An exact recursion has one."""
        with float64_on_cpu():
            return self.recursion.closures(self.start, self.findings)

    @property
    def first_errors(self) -> Errors:
        """Of the parameters, before any step."""
        recursion, mean = self.recursion, self.start.moments.mean
        error, h = mean.ravel()[recursion.traced.point], recursion.hessian
        risk = error @ (h * error if recursion.blocked else h @ error) / 2
        return Errors(error @ error, np.zeros(()), np.abs(risk))

    @property
    def typical_work(self) -> float:
        """About how many multiplications a whole forecast takes."""
        closures, paths = 1 if self.recursion.exact else 2, self.recursion.paths
        of_moments = closures * _TYPICAL_EVALUATIONS * self.counters.period * self.recursion.work
        return of_moments + (paths.work if paths else 0)


class MethodTracer:
    """Traces methods on a snapshot of a problem, for the length of one public call.

    If a factory takes traced numbers, it is traced and compiled once for all its settings.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._shared: dict[Hashable, Recursion | None] = {}
        self._factories: list[Factory] = []  # kept alive, so that no other gets one's id

    def dynamics(
        self,
        method: Method,
        batch_size: int,
        factory: Factory | None = None,
        settings: Settings | None = None,
    ) -> Dynamics:
        """Of this method, which `factory(**settings)` has made if those are given."""
        warm_start = -(-check_count("warm_start", method.warm_start, minimum=0) // batch_size)
        if factory is not None and settings:
            kinds = ((name, np.shape(x), np.result_type(x)) for name, x in settings.items())
            key = id(factory), batch_size, warm_start, *kinds
            if key not in self._shared:
                self._factories.append(factory)
                try:
                    self._shared[key] = traced_recursion(
                        self.problem, factory, settings, batch_size, warm_start
                    )
                except (TypeError, ValueError):  # it branches on them; another cause shows again
                    self._shared[key] = None
            if (recursion := self._shared[key]) is not None:
                return Dynamics(recursion, settings)
        recursion = traced_recursion(self.problem, lambda: method, {}, batch_size, warm_start)
        return Dynamics(recursion, {})


def traced_recursion(
    problem: Problem, factory: Factory, settings: Settings, batch_size: int, warm_start: int = 0
) -> Recursion:
    """Trace the factory anew, and compile only if it computes something that is not yet known.

    Args:
        problem: A snapshot, which is another object once its functions have changed.
        factory: It gets traced settings.
        settings: Only their shapes and dtypes matter.
        batch_size: The examples in a step.
        warm_start: The method's, in steps.
    """

    def build(**settings: jax.Array) -> Method:
        method = as_method(factory(**settings))
        if not warm_start and method.warm_start:
            raise InputError("A warm start cannot be differentiated. Use op.forecast or op.tune.")
        return method

    require_forecastable(problem)
    code = OptimiserCode.of(problem, build, settings, batch_size)
    key = problem, code.digest, batch_size, warm_start
    with _lock:
        recursion = _recursions.pop(key, None)
    recursion = recursion or recursion_for(problem, analyse(code, problem, warm_start), batch_size)
    with _lock:
        _recursions[key] = recursion
        if len(_recursions) > _KEPT:
            _recursions.popitem(last=False)
    return recursion


def effect_at(recursion: Recursion, start: Start, clock: Clock) -> Callable[[StateMoments], Effect]:
    """What the step at this clock does to the moments. It is pure if the recursion is exact."""
    if clock.reals.size:  # a float may count steps, and a leap's rounding must not flip its tests
        xp = namespace(clock.reals)
        whole = xp.round(clock.reals)
        rounding = xp.where(abs(whole - clock.reals) < 1e-11 * abs(whole), whole - clock.reals, 0)
        rounding = rounding if xp is np else jax.lax.stop_gradient(rounding)
        clock = clock._replace(reals=clock.reals + rounding)
    step, (reals, of_reals) = recursion.step_at(start, clock), recursion.move_reals(clock)

    def effect(now: StateMoments) -> Effect:
        found = step(now)
        jacobian = found.jacobian
        spread = moments.on_both_sides(jacobian, now.covariance) - now.covariance + found.noise
        return Effect(StateMoments(found.move, spread, reals), Slope(jacobian, of_reals))

    return effect
