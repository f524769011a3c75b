"""A forecast for each method of a study, and what it says about the method's claim."""

import dataclasses
import functools
import math
import re
import weakref
from collections.abc import Hashable
from typing import NamedTuple, cast

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.formatting import power_law
from onepass_jax.forecasts import Forecast, batch
from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.forecasts.extrapolation import MOST_WORK, Extrapolation, extrapolate
from onepass_jax.forecasts.network.forecast import forecast_network
from onepass_jax.problems import Problem
from onepass_jax.studies.engine.pinning import PinnedBuild
from onepass_jax.studies.plan import Plan
from onepass_jax.studies.results.records import MethodResult
from onepass_jax.studies.verdict import TOLERANCE, Prospect

# Work is counted in multiplications, of which a core does some 2.5·10⁹ a second here. It is not
# timed, so that the same study has the same forecasts on every machine.
_ALWAYS_CHEAP = 2e10
_WORTH_IT_FOR_A_CLAIM = 8e10
_TIMES_THE_RUNS = 4

_MEASURE_IT = re.compile(r" [^.]*op\.study\.$")  # the last sentence of a refusal
_SAME_RATE = 0.03
# Ratios this near to 1, at the horizon and at a quarter of it, leave room for the runs' noise.
_LIKELY_TO_PASS, _LIKELY_TO_PASS_EARLY = 0.04, 0.10

_KEPT_FORECASTS = 256  # of one problem, as in a sweep; each takes a few kB


class Prediction(NamedTuple):
    extrapolation: Extrapolation | None = None
    why_not: str = ""


# By a problem's snapshot and a method's trace, so an edit of the user's code finds none.
_known: weakref.WeakKeyDictionary[Problem, dict[Hashable, Prediction]] = weakref.WeakKeyDictionary()


def predict(plan: Plan, tracer: MethodTracer, runs: int, wanted: bool | None) -> Prediction:
    """`wanted` is the `forecast` argument of `study`. A study that is run again reuses this."""
    if wanted is False:
        return Prediction()
    of_runs = 2.5 * runs * plan.record_steps[-1] * plan.batch_size * (20 + 8 * tracer.problem.size)
    least = _ALWAYS_CHEAP if plan.rate is None else _WORTH_IT_FOR_A_CLAIM
    allowed = None if wanted else max(least, _TIMES_THE_RUNS * of_runs)
    # A digest, and not the user's function, which may hold the problem and keep it alive.
    code = plan.pinned.digest if isinstance(plan.pinned, PinnedBuild) else plan.pinned
    warm_start = plan.method and plan.method.warm_start
    key = code, *plan.settings.items(), plan.batch_size, warm_start, plan.record_steps, allowed
    known = _known.setdefault(tracer.problem, {})
    try:
        known[key] = found = known.pop(key, None) or _predicted(plan, tracer, allowed)
    except Exception as error:  # the runs are done, and must not be lost to an extra
        return Prediction(why_not=_why_not(error))
    if len(known) > _KEPT_FORECASTS:
        known.pop(next(iter(known)), None)
    return found


def _predicted(plan: Plan, tracer: MethodTracer, allowed: float | None) -> Prediction:
    problem, steps, batch_size = tracer.problem, plan.record_steps, plan.batch_size
    if plan.method is None:
        work = batch.typical_work(problem)
        make = functools.partial(batch.batch_forecast, problem, steps, batch_size)
    else:
        dynamics = tracer.dynamics(plan.method, batch_size, plan.build, plan.settings)
        work = dynamics.typical_work
        make = functools.partial(extrapolate, dynamics, steps, allowed or MOST_WORK)
    if allowed is not None and work > allowed:
        return Prediction(why_not="It would take longer than the runs. Pass forecast=True.")
    return Prediction(make())


def with_network_forecast(result: MethodResult, plan: Plan, problem: Problem) -> MethodResult:
    """With the forecast of its `loss_change`, or why it has none at the horizon."""
    assert plan.method is not None
    try:
        found = forecast_network(problem, plan.method, plan.batch_size, plan.record_steps)
    except Exception as error:  # as in `predict`
        return dataclasses.replace(result, no_forecast_because=_why_not(error))
    why_not = found.reason if found.reason and np.isnan(found.loss_change[-1]) else ""
    return dataclasses.replace(result, forecast=cast(Forecast, found), no_forecast_because=why_not)


def _why_not(error: Exception) -> str:
    if not isinstance(error, InputError):
        return f"Its code could not be analysed: {error!r}"
    return _MEASURE_IT.sub("", str(error))


def prospect(found: Extrapolation, rate: float, limit: float, slack: float) -> Prospect:
    """Of the claim that E|u|² tends to limit·t^−rate. `slack` is how unsure H and G leave it."""
    forecast = found.forecast
    if not forecast.stable:
        return Prospect(refutation="the forecast blows up later on: the gain is unstable")
    t = np.concatenate([forecast.t, found.later_t])
    ratios = np.concatenate([forecast.squared_error, found.later_squared_error]) * t**rate / limit
    if forecast.rate is not None and forecast.limit is not None:
        final = forecast.limit / limit if forecast.rate == rate else ratios[-1]
        is_off = abs(final - 1) > TOLERANCE + 2 * found.limit_uncertainty + slack
        if is_off or abs(forecast.rate - rate) > _SAME_RATE:
            law, claim = power_law(forecast.rate, forecast.limit), power_law(rate, limit)
            return Prospect(refutation=f"the forecast tends to {law}, not {claim}")
    elif not len(found.later_t):
        return Prospect()
    needed = max(
        _first_within(t, ratios, _LIKELY_TO_PASS),
        4 * _first_within(t, ratios, _LIKELY_TO_PASS_EARLY),
    )
    return Prospect(steps_needed=needed / forecast.batch_size, last_ratio=float(ratios[-1]))


def _first_within(t: np.ndarray, ratios: np.ndarray, gap: float) -> float:
    """The first t from which the ratio stays this near to 1."""
    outside = np.flatnonzero(~(np.abs(ratios - 1) <= gap))
    if not len(outside):
        return 0.0
    return float(t[outside[-1] + 1]) if outside[-1] + 1 < len(t) else math.inf
