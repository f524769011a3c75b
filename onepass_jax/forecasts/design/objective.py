"""What a search minimises: one quantity of a factory's forecast, at one horizon."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onepass_jax.core.compiling import jitted_once
from onepass_jax.core.errors import InputError, check_choice
from onepass_jax.forecasts.dynamics import Dynamics, MethodTracer
from onepass_jax.forecasts.extrapolation import errors_of, extrapolate
from onepass_jax.forecasts.horizon import last_step, reported_steps
from onepass_jax.forecasts.leaps import planned
from onepass_jax.forecasts.network.differentiable import final_change
from onepass_jax.forecasts.network.forecast import forecast_network, is_network
from onepass_jax.forecasts.result import Forecast
from onepass_jax.forecasts.trace.step import Settings
from onepass_jax.forecasts.traced_cycles import TracedCycles
from onepass_jax.forecasts.trajectory import TooSlowError, UnstableError
from onepass_jax.methods.method import Factory, Method, as_method
from onepass_jax.methods.resuming import resumed_factory
from onepass_jax.problems import Problem
from onepass_jax.problems.models.network.model import LocalQuadratic
from onepass_jax.theory.precision import float64_on_cpu
from onepass_jax.transforms import optimizers

Quantity = Literal["squared_error", "excess_risk", "loss_change"]
Guide = Callable[[Settings], tuple[float, Mapping[str, np.ndarray]]]

LABELS = {"squared_error": "MSE", "excess_risk": "excess risk", "loss_change": "loss change"}
_STANDARD_FACTORIES = {"sgd": optimizers.sgd, "asgd": optimizers.asgd}
_MOST_WORK = 1e13  # multiplications, in a whole search: about an hour
_EVALUATIONS = 100  # of a step, in a typical forecast that stops at its horizon
_TOLERANCE = 6e-3  # of the leaps; it halves their number, and leaves errors of 0.1 to 0.3%
_SMALL_CHANGE = 1e-3  # of a network's loss; above it, a change is compared by its logarithm


class Budget(NamedTuple):
    """How long the runs are. With neither `steps` nor `examples`, the `Method` says."""

    steps: int | None
    examples: int | None
    batch_size: int


class Objective:
    """Of the settings. It is the logarithm of an error, so that searches stop at a relative change.

    Args:
        tracer: On the problem's snapshot.
        factory: Makes the method from the settings.
        quantity: What of the forecast to minimise.
        budget: The horizon.
        state: The optimiser's, to go on from.

    Attributes:
        refusal: Why the last setting that had no value had none.
    """

    def __init__(
        self,
        tracer: MethodTracer,
        factory: Factory,
        quantity: Quantity,
        budget: Budget,
        state: optax.OptState | None = None,
    ) -> None:
        self.problem, self.quantity, self.is_network = (
            tracer.problem,
            quantity,
            is_network(tracer.problem),
        )
        self._tracer, self._factory, self._budget = tracer, resumed_factory(factory, state), budget
        self.refusal = ""

    def dynamics(self, settings: Settings) -> Dynamics:
        method, batch_size, _ = self._prepared(settings)
        return self._tracer.dynamics(method, batch_size, self._factory, settings)

    def value(self, settings: Settings) -> float:
        """Infinite if it is unstable. A network's is checked too, as its model is most hopeful
        where it gives way."""
        passed_over = InputError if self.is_network else (UnstableError, TooSlowError)
        horizon = self._prepared(settings)[2]
        try:
            if self.is_network:
                return self.value_of(self.forecast(settings))
            errors = errors_of(self.dynamics(settings), [horizon], _TOLERANCE)
        except passed_over as error:
            self.refusal = str(error)
            return math.inf
        return math.log(getattr(errors, self.quantity)[0] + 1e-300)

    def value_of(self, found: Forecast) -> float:
        return float(self._compressed(getattr(found, self.quantity)[-1], np))

    def quantity_at(self, value: float) -> float:
        """The reverse of `value`."""
        return self._unit * math.sinh(value) if self.is_network else math.exp(value)

    def forecast(self, settings: Settings) -> Forecast:
        """With all its checks. It raises if the horizon cannot be trusted."""
        method, batch_size, horizon = self._prepared(settings)
        steps = reported_steps(horizon, None, 1)
        if self.is_network:
            change = forecast_network(self.problem, method, batch_size, steps)
            if np.isnan(change.loss_change[-1]):
                raise InputError(change.reason)
            return cast(Forecast, change)
        dynamics = self.dynamics(settings)
        first = min(dynamics.recursion.traced.warm_start + 1, horizon)
        return extrapolate(dynamics, [step for step in steps if step >= first]).forecast

    def require_time(self, settings: Settings, forecasts: int) -> None:
        if self.is_network:
            return
        dynamics = self.dynamics(settings)
        if (
            forecasts * _EVALUATIONS * dynamics.counters.period * dynamics.recursion.work
            > _MOST_WORK
        ):
            raise InputError(
                f"This search needs some {forecasts:,} forecasts of {self.problem.size:,} "
                "parameters, which would take over an hour. Use fewer ranges or budgets."
            )

    def guide(self, like: Settings) -> Guide | None:
        """A rough and unchecked value with its gradient, or None if the forecast has none."""
        _, batch_size, horizon = self._prepared(like)
        if self.is_network:
            try:
                change = final_change(self.problem, self._factory, like, batch_size, horizon)
            except (InputError, TypeError):  # a setting changes the second moments, or a branch
                return None
            both = jax.jit(
                jax.value_and_grad(lambda x: self._compressed(change(x).loss_change, jnp))
            )
            return lambda settings: jax.tree.map(np.float64, both(settings))
        dynamics = self.dynamics(like)
        recursion, counters = dynamics.recursion, dynamics.counters
        if (
            not (recursion.exact and dynamics.start.clock.settings)
            or recursion.traced.counts_by_settings
        ):
            return None

        def rough(settings: Settings) -> jax.Array:
            cycles = TracedCycles(recursion, counters, recursion.first_moments(settings))
            return jnp.log(getattr(cycles.after(horizon, planned.leap_to), self.quantity) + 1e-300)

        compiled = jitted_once(jax.value_and_grad(rough))

        def guide(settings: Settings) -> tuple[float, Mapping[str, np.ndarray]]:
            with float64_on_cpu():
                value, gradient = compiled(
                    {k: np.array(x, np.float64) for k, x in settings.items()}
                )
            return float(value), jax.tree.map(np.asarray, gradient)

        return guide

    def _prepared(self, settings: Settings) -> tuple[Method, int, int]:
        """The method, its batch size and its horizon."""
        method, (steps, examples, batch_size) = as_method(self._factory(**settings)), self._budget
        size = method.batch_size_or(batch_size)
        return (
            method,
            size,
            last_step(method.steps if steps is examples is None else steps, examples, size),
        )

    def _compressed(self, quantity: jax.Array | float, xp: ModuleType) -> jax.Array:
        return xp.arcsinh(quantity / self._unit) if self.is_network else xp.log(quantity + 1e-300)

    @functools.cached_property
    def _unit(self) -> float:
        model = cast(LocalQuadratic, self.problem.model)
        return _SMALL_CHANGE * abs(model.at_checkpoint.loss) or 1.0


def quantity_of(problem: Problem, minimize: str | None) -> Quantity:
    """What `minimize` names, or else the problem's default."""
    choices = ["loss_change"] if is_network(problem) else ["squared_error", "excess_risk"]
    return cast(Quantity, check_choice("minimize", minimize or choices[0], choices))


def as_factory(factory: Factory | str) -> Factory:
    if isinstance(factory, str):
        return _STANDARD_FACTORIES[check_choice("method to tune", factory, _STANDARD_FACTORIES)]
    if not callable(factory):
        raise InputError(
            "A search needs a function that makes a transform or a Method from hyperparameters, "
            f"such as optax.sgd, but got a {type(factory).__name__}, which has none left to choose."
        )
    return factory


def told(factory: Factory, **facts: int | None) -> Factory:
    """The factory, given those of the facts that it names as arguments."""
    try:
        names = inspect.signature(factory).parameters
    except ValueError:  # some built-in callables have no signature
        return factory
    given = {name: value for name, value in facts.items() if name in names and value is not None}
    return functools.partial(factory, **given) if given else factory


def require_arguments(factory: Factory, names: Collection[str]) -> None:
    try:
        inspect.signature(factory).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise InputError(
            f"The factory cannot be called with {', '.join(names) or 'no settings'}: {error}. Give "
            "a range for each of its arguments, or fix it with functools.partial."
        ) from error
    except ValueError:
        return
