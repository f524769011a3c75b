"""`tune_schedule`: the whole curve of the learning rate with the least forecast error."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import optax

from onepass_jax.core.errors import InputError, check_count
from onepass_jax.core.formatting import number
from onepass_jax.core.tables import Table
from onepass_jax.forecasts.design import curves
from onepass_jax.forecasts.design.objective import (
    LABELS,
    Budget,
    Quantity,
    as_factory,
    quantity_of,
    require_arguments,
    told,
)
from onepass_jax.forecasts.design.ranges import Ranges, names_at_edge, ranges_of, settings_at
from onepass_jax.forecasts.design.schedule_search import Candidate, ScheduleSearch
from onepass_jax.forecasts.design.tuning import Tuned
from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.forecasts.horizon import last_step
from onepass_jax.methods.method import Factory, as_method
from onepass_jax.problems import Problem
from onepass_jax.problems.problem import require_problem
from onepass_jax.theory import work
from onepass_jax.transforms.states import find_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOTTED = 400  # steps


class Baseline(NamedTuple):
    """A standard shape of schedule at its best.

    Attributes:
        schedule: An optax schedule.
        hyperparameters: Its peak as `learning_rate`, and its own best setting of the others.
        value: What it leaves of the quantity that was minimised.
    """

    schedule: optax.Schedule
    hyperparameters: Mapping[str, float]
    value: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TunedSchedule(Tuned):
    """What `tune_schedule` returns: a `Tuned`, whose `learning_rate` is the schedule's peak.

    Attributes:
        schedule: An optax schedule. After the horizon it keeps its last value.
        minimized: The name of the quantity.
        baselines: The best `"constant"`, `"cosine"`, `"linear"` and `"warm-up, stable, decay"`
            schedule. The last warms up for 5% of the steps, and decays for 20%. A shape is missing
            if none of its forecasts can be trusted.

    Examples:
        >>> import optax, onepass_jax as op
        >>> best = op.tune_schedule(op.problems.gaussian_mean(), "sgd", steps=200)  # doctest: +SKIP
        >>> best.baselines["constant"].value, best.plot()  # doctest: +SKIP
    """

    schedule: optax.Schedule
    minimized: Quantity
    baselines: Mapping[str, Baseline]

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> Table:
        """How far above it each standard shape is, as text that a notebook renders as a table."""
        least = getattr(self.forecast, self.minimized)[-1]
        names = list(next(iter(self.baselines.values()), self).hyperparameters)
        rows = [["schedule", "peak", *names[1:], LABELS[self.minimized], "above"]]
        own = Baseline(self.schedule, self.hyperparameters, least)
        for name, each in {"tuned": own, **self.baselines}.items():
            above = "" if each is own else f"{max(each.value - least, 0) / (abs(least) or 1):.1%}"
            settings = (number(each.hyperparameters[x]) for x in names)
            rows.append([name, *settings, number(each.value), above])
        title = f"{self.forecast.problem}: the best schedule"
        return Table.of(title, rows, text=(0,), notes=[f"Tuned: {self._described()}."])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the schedule against the steps, with the standard shapes at their best."""
        from onepass_jax.plots.design import plot_schedules

        t = _telling_steps(self.forecast.t[-1] // self.forecast.batch_size)
        schedules = {"tuned": self.schedule} | {k: x.schedule for k, x in self.baselines.items()}
        gains = {name: np.asarray(schedule(t)) for name, schedule in schedules.items()}
        return plot_schedules(t, gains, self.forecast.problem, ax)


def tune_schedule(
    problem: Problem,
    factory: Factory | str,
    *,
    steps: int | None = None,
    batch_size: int = 1,
    examples: int | None = None,
    minimize: Quantity | None = None,
    state: optax.OptState | None = None,
    **ranges: tuple[float, float],
) -> TunedSchedule:
    """The curve of the learning rate whose forecast error is least at a horizon.

    It tunes four standard shapes, and then bends the best of them, as a smooth curve through 24
    knots. An exact forecast or a network's moves them all by its gradient. An approximate one has
    none, so five numbers bend the curve, more slowly. A linear optimiser's gain stays below 95%
    of its `largest_stable` one. If no curve beats the best shape, that shape is the result.

    Args:
        problem: What to estimate.
        factory: Takes a schedule as `learning_rate`, as `optax.sgd` and `optax.adam` do, and
            otherwise is as for `tune`.
        steps: The horizon.
        batch_size: The examples in a step, unless the `Method` has its own.
        examples: In place of `steps`: where t ends.
        minimize: As for `tune`.
        state: The optimiser's state to go on from, as for `forecast`. Its gain must be constant.
        **ranges: Other hyperparameters to tune along with it, as for `tune`. A range for
            `learning_rate` bounds the peak.

    Examples:
        >>> import optax, onepass_jax as op
        >>> problem = op.problems.gaussian_mean(30.0)  # far from the start, so that 1/t is best
        >>> best = tune_schedule(problem, optax.sgd, steps=200)
        >>> print(f"{200 * best.forecast.squared_error[-1]:.1f} {best.schedule(99):.2f}")
        1.0 0.01
    """
    tracer = MethodTracer(require_problem(problem, "tune_schedule"))
    budget = Budget(steps, examples, check_count("batch_size", batch_size))
    quantity = quantity_of(tracer.problem, minimize)
    with work.shown("Search", unit=" steps"):
        return best_schedule(
            tracer, as_factory(factory), quantity, budget, ranges_of(ranges), state
        )


def best_schedule(
    tracer: MethodTracer,
    factory: Factory,
    quantity: Quantity,
    budget: Budget,
    ranges: Ranges,
    state: optax.OptState | None = None,
) -> TunedSchedule:
    steps = last_step(budget.steps, budget.examples, budget.batch_size)
    factory = told(factory, steps=steps, batch_size=budget.batch_size)
    require_arguments(factory, {"learning_rate": None, **ranges})
    if "learning_rate" in ranges and ranges["learning_rate"].low <= 0:
        raise InputError("The range of learning_rate bounds a peak, so it must be positive.")
    like = settings_at(ranges, np.full(len(ranges), 0.5)) | {"learning_rate": lambda _: 1.0}
    size = as_method(factory(**like)).batch_size_or(budget.batch_size)
    steps = last_step(budget.steps, budget.examples, size)
    if any(part.count for part in find_states(state, optax.ScaleByScheduleState)):
        raise InputError(
            "state holds the count of a schedule, from which the new one would go on. Put "
            "optax.EmptyState() in its place, as a constant gain has, so that it starts at 0."
        )
    search = ScheduleSearch(tracer, factory, quantity, Budget(steps, None, size), ranges, state)
    shapes = search.best_of_each_shape()
    tried = [*search.curves_from(shapes), *shapes.values()]

    def with_peak(candidate: Candidate) -> tuple[optax.Schedule, dict[str, float]]:
        schedule = curves.as_schedule(candidate.peak, candidate.unit, steps)
        peak = float(np.max(schedule(_telling_steps(steps))))
        return schedule, {"learning_rate": peak, **settings_at(search.others, candidate.shares)}

    def is_trusted(candidate: Candidate) -> bool:
        settings = search.settings(candidate)
        if search.objective.is_network or search.objective.dynamics(settings).recursion.exact:
            return True
        try:
            return search.objective.forecast(settings) is not None
        except InputError:
            return False

    refusal = ""
    for candidate, value in sorted(tried, key=lambda each: each[1]):
        if value == math.inf:
            break
        try:
            found = search.objective.forecast(search.settings(candidate))
        except InputError as error:
            refusal = str(error)
            continue
        baselines = {
            shape: Baseline(*with_peak(each), search.objective.quantity_at(value))
            for shape, (each, value) in shapes.items()
            if is_trusted(each)
        }
        schedule, settings = with_peak(candidate)
        method = factory(**settings | {"learning_rate": schedule})
        at_edge = names_at_edge(ranges, settings)
        return TunedSchedule(settings, method, found, at_edge, schedule, quantity, baselines)
    raise InputError(f"The best schedules have no forecast. {refusal}")


def _telling_steps(steps: int) -> np.ndarray:
    """Evenly spread, and close together at both ends."""
    both = np.linspace(0, steps - 1, _PLOTTED), curves.knot_steps(steps)
    return np.unique(np.concatenate(both).round().astype(np.int32))
