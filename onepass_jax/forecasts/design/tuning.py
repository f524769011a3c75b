"""`tune`: the hyperparameters with the least forecast error at a horizon."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import numpy as np
import optax
import scipy.optimize
import scipy.stats

from onepass_jax.core.errors import InputError, check_choice, check_count
from onepass_jax.core.formatting import number
from onepass_jax.forecasts.dynamics import Dynamics, MethodTracer
from onepass_jax.forecasts.extrapolation import errors_of, extrapolate
from onepass_jax.forecasts.horizon import last_step, reported_steps
from onepass_jax.forecasts.network.forecast import forecast_network, is_network
from onepass_jax.forecasts.network.result import NetworkForecast
from onepass_jax.forecasts.result import Forecast
from onepass_jax.forecasts.trajectory import TooSlowError, UnstableError
from onepass_jax.methods.method import Factory, Method, as_method
from onepass_jax.methods.resuming import resumed_factory
from onepass_jax.problems import Problem
from onepass_jax.problems.problem import require_problem
from onepass_jax.transforms import optimizers

_STANDARD_FACTORIES = {"sgd": optimizers.sgd, "asgd": optimizers.asgd}
_SCATTERED = 8  # settings for each hyperparameter, before the best is refined
_REFINEMENTS = 25  # at most, for each hyperparameter
_CANDIDATES = 12  # the best settings are checked in turn, until one's forecast can be trusted


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tuned:
    """What `tune` returns.

    Attributes:
        hyperparameters: The best setting, by name.
        method: What the factory makes of it, to give to `study`.
        forecast: Its `Forecast`.
        at_edge: The names whose best value is an end of their range. A wider one may do better.

    Examples:
        >>> import optax, onepass_jax as op
        >>> problem = op.problems.gaussian_mean()
        >>> op.tune(problem, optax.sgd, steps=50, learning_rate=(0.2, 1.0)).at_edge
        ('learning_rate',)
    """

    hyperparameters: Mapping[str, float]
    method: optax.GradientTransformation | Method
    forecast: Forecast
    at_edge: tuple[str, ...]

    def __repr__(self) -> str:
        setting = ", ".join(f"{name}={value:.4g}" for name, value in self.hyperparameters.items())
        if isinstance(self.forecast, NetworkForecast):
            error = f"loss change {number(self.forecast.loss_change[-1])}"
        else:
            error = f"MSE {number(self.forecast.squared_error[-1])}"
        edge = f"; at the end of its range: {', '.join(self.at_edge)}" if self.at_edge else ""
        return f"<Tuned {setting}: {error} at t = {self.forecast.t[-1]:,}{edge}>"


class _Range(NamedTuple):
    low: float
    high: float
    is_whole: bool

    @classmethod
    def of(cls, name: str, given: object) -> "_Range":
        ends = list(given) if isinstance(given, tuple | list | np.ndarray) else []
        are_numbers = all(isinstance(end, numbers.Real) and math.isfinite(end) for end in ends)
        if len(ends) != 2 or not are_numbers or not ends[0] < ends[1]:
            raise InputError(
                f"tune needs {name} as a range (low, high) of two finite numbers, but got "
                f"{given!r}. Put a fixed value in the factory, as with functools.partial."
            )
        is_whole = all(isinstance(end, numbers.Integral) for end in ends) and ends[1] - ends[0] > 1
        return cls(float(ends[0]), float(ends[1]), is_whole)

    def at(self, share: float) -> float:
        low, high = self.low, self.high
        if low >= 0 and 0.9 <= high < 1 and (low == 0 or low >= 0.1):  # a momentum or a decay
            value = 1 - (1 - low) * ((1 - high) / (1 - low)) ** share
        elif low > 0:
            value = low * (high / low) ** share
        elif low == 0 and self.is_whole:
            value = (high + 1) ** share - 1
        else:
            value = low + (high - low) * share
        return round(value) if self.is_whole else min(max(float(value), low), high)


def tune(
    problem: Problem,
    factory: Factory | str,
    *,
    steps: int | None = None,
    batch_size: int = 1,
    examples: int | None = None,
    state: optax.OptState | None = None,
    **ranges: tuple[float, float],
) -> Tuned:
    """The hyperparameters whose forecast squared error is least after `steps`.

    It scatters settings over the ranges, and refines the best by Nelder and Mead's method, so it
    finds a local minimum. Unstable settings are passed over, as are those whose forecast cannot
    be trusted. For a network it minimises `loss_change`.

    Args:
        problem: What to estimate.
        factory: Takes the hyperparameters by name, and returns a transform or a `Method`. If it
            does not branch on them, it is compiled once for all settings. The names `"sgd"` and
            `"asgd"` stand for `op.sgd` and `op.asgd`.
        steps: The horizon. The default is the `Method`'s own.
        batch_size: The examples in a step, unless the `Method` has its own.
        examples: In place of `steps`: where t ends, whatever the batch size.
        state: The optimiser's state to go on from, as for `forecast`.
        **ranges: `(low, high)` for each hyperparameter. A positive range is searched on a log
            scale. Two ints ask for whole numbers.

    Examples:
        >>> import optax, onepass_jax as op
        >>> best = tune(op.problems.gaussian_mean(), optax.sgd, steps=50, learning_rate=(1e-3, 1.0))
        >>> round(best.hyperparameters["learning_rate"], 2)
        0.05
    """
    if not ranges:
        raise InputError("tune needs a range, as in tune(problem, optax.sgd, learning_rate=(…)).")
    tracer = MethodTracer(require_problem(problem, "tune"))
    build, batch_size = _as_factory(factory), check_count("batch_size", batch_size)
    scales = {name: _Range.of(name, given) for name, given in ranges.items()}
    errors: dict[tuple[float, ...], float] = {}
    going_on = resumed_factory(build, state)

    def method_at(values: tuple[float, ...]) -> tuple[Method, int, int]:
        """With its batch size and its horizon."""
        method = as_method(going_on(**dict(zip(scales, values, strict=True))))
        size = method.batch_size_or(batch_size)
        return (
            method,
            size,
            last_step(method.steps if steps is examples is None else steps, examples, size),
        )

    def prepared(values: tuple[float, ...]) -> tuple[Dynamics, int]:
        """The dynamics of a setting, and its horizon."""
        method, size, horizon = method_at(values)
        return tracer.dynamics(
            method, size, going_on, dict(zip(scales, values, strict=True))
        ), horizon

    def tuned(values: tuple[float, ...], found: Forecast) -> Tuned:
        best = dict(zip(scales, values, strict=True))
        at_edge = tuple(
            name
            for name, scale in scales.items()
            if not scale.at(0.005) < best[name] < scale.at(0.995)
        )
        return Tuned(best, build(**best), found, at_edge)

    if is_network(tracer.problem):
        return tuned(*_least_change(tracer.problem, list(scales.values()), method_at))

    def log_error(shares: np.ndarray) -> float:
        values = tuple(scale.at(x) for scale, x in zip(scales.values(), shares, strict=True))
        if values not in errors:
            try:
                dynamics, horizon = prepared(values)
                errors[values] = float(errors_of(dynamics, [horizon]).squared_error[0])
            except (UnstableError, TooSlowError):
                errors[values] = math.inf
        return math.log(errors[values] + 1e-300) if errors[values] < math.inf else 1e3

    _search(log_error, len(scales))
    refusal = "Every setting that was tried is unstable. Lower the range of the gain."
    for values in sorted((x for x in errors if errors[x] < math.inf), key=errors.__getitem__)[
        :_CANDIDATES
    ]:
        try:
            dynamics, horizon = prepared(values)
            found = extrapolate(dynamics, reported_steps(horizon, None, 1)).forecast
        except InputError as error:
            refusal = f"The best settings have no forecast. {error}"
            continue
        return tuned(values, found)
    raise InputError(refusal)


def _least_change(
    problem: Problem,
    scales: list[_Range],
    method_at: Callable[[tuple[float, ...]], tuple[Method, int, int]],
) -> tuple[tuple[float, ...], Forecast]:
    """Of a network. Every setting is checked, as the model is most hopeful where it gives way."""
    found: dict[tuple[float, ...], NetworkForecast] = {}
    refusals: dict[tuple[float, ...], str | None] = {}

    def change(shares: np.ndarray) -> float:
        values = tuple(scale.at(x) for scale, x in zip(scales, shares, strict=True))
        if values not in found and values not in refusals:
            method, size, horizon = method_at(values)
            try:
                each = forecast_network(problem, method, size, reported_steps(horizon, None, 1))
            except InputError as error:
                refusals[values] = str(error)
            else:
                if np.isnan(each.loss_change[-1]):
                    refusals[values] = each.reason
                else:
                    found[values] = each
        if values in refusals:
            return 1e3
        return math.asinh(found[values].loss_change[-1] / (1e-3 * abs(found[values].loss) or 1))

    _search(change, len(scales))
    if not found:
        raise InputError(f"No setting that was tried has a forecast. {refusals[min(refusals)]}")
    best = min(found, key=lambda values: found[values].loss_change[-1])
    return best, cast(Forecast, found[best])


def _as_factory(factory: Factory | str) -> Factory:
    if isinstance(factory, str):
        return _STANDARD_FACTORIES[check_choice("method to tune", factory, _STANDARD_FACTORIES)]
    if not callable(factory):
        raise InputError(
            "tune needs a function that makes a transform or a Method from hyperparameters, such "
            f"as optax.sgd, but got a {type(factory).__name__}, which has none left to choose."
        )
    return factory


def _search(cost: Callable[[np.ndarray], float], size: int) -> None:
    """Over the unit cube. `cost` remembers what it has seen."""
    scattered = scipy.stats.qmc.Halton(size, scramble=False).random(_SCATTERED * size)
    best = min(scattered, key=cost)
    for reach in (0.12, 0.04)[:size]:  # a simplex may collapse against an edge, so it starts anew
        towards_middle = np.diag(np.where(best < 0.5, reach, -reach))
        options: dict[str, object] = {"initial_simplex": np.vstack([best, best + towards_middle])}
        options |= {"maxfev": _REFINEMENTS * size, "xatol": 4e-3, "fatol": 1e-3}
        bounds = [(0, 1)] * size
        best = scipy.optimize.minimize(
            cost, best, method="Nelder-Mead", bounds=bounds, options=options
        ).x
