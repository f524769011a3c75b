"""`tune`: the hyperparameters with the least forecast error at a horizon."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import optax

from onepass_jax.core.errors import InputError, check_count
from onepass_jax.core.formatting import number
from onepass_jax.forecasts.design import search
from onepass_jax.forecasts.design.objective import (
    LABELS,
    Budget,
    Objective,
    Quantity,
    as_factory,
    quantity_of,
    require_arguments,
    told,
)
from onepass_jax.forecasts.design.ranges import Range, Ranges, names_at_edge, ranges_of, settings_at
from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.forecasts.result import Forecast
from onepass_jax.methods.method import Factory, Method, as_method
from onepass_jax.problems import Problem
from onepass_jax.problems.problem import require_problem
from onepass_jax.theory import work

_CANDIDATES = 12  # the best settings are checked in turn, until one's forecast can be trusted
# With fewer ranges, compiling the gradient takes longer than the whole search. Among many
# parameters some always swing, which makes each forecast slow.
_GUIDED_FROM, _GUIDED_FROM_IF_LARGE, _LARGE = 3, 2, 500
_GUIDE_ERROR = 0.05  # beyond this, the guide has missed something, such as a pulse
_BATCH_SIZES = 10  # that a search typically tries


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tuned:
    """What `tune` returns.

    Attributes:
        hyperparameters: The best setting, by name.
        method: What the factory makes of it, to give to `study`. If the batch size was tuned, it is
            a `Method` that has that size.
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
        return f"<Tuned {self._described()}>"

    def _described(self) -> str:
        setting = ", ".join(
            f"{name}={number(x) if x % 1 else int(x)}" for name, x in self.hyperparameters.items()
        )
        errors = ", ".join(
            f"{label} {number(getattr(self.forecast, name)[-1])}"
            for name, label in LABELS.items()
            if hasattr(self.forecast, name)
        )
        edge = f"; at the end of its range: {', '.join(self.at_edge)}" if self.at_edge else ""
        return f"{setting}{': ' * bool(setting)}{errors} at t = {self.forecast.t[-1]:,}{edge}"

    def with_batch_size(self, size: int, within: Range | None) -> "Tuned":
        """As the result of a search in which the batch size varied."""
        is_at_edge = within is not None and size in (within.high, within.low) and size > 1
        return dataclasses.replace(
            self,
            hyperparameters={**self.hyperparameters, "batch_size": size},
            method=dataclasses.replace(as_method(self.method), batch_size=size),
            at_edge=self.at_edge + ("batch_size",) * is_at_edge,
        )


def tune(
    problem: Problem,
    factory: Factory | str,
    *,
    steps: int | None = None,
    batch_size: int | tuple[int, int] = 1,
    examples: int | None = None,
    minimize: Quantity | None = None,
    state: optax.OptState | None = None,
    **ranges: tuple[float, float],
) -> Tuned:
    """The hyperparameters whose forecast error is least at a horizon.

    It scatters settings over the ranges and refines the best, so it finds a local minimum. From
    three ranges on, or two in a large problem, it follows the gradient where there is one.
    Unstable settings are passed over, as are those whose forecast cannot be trusted.

    Args:
        problem: What to estimate.
        factory: Takes the hyperparameters by name, and returns a transform or a `Method`. If it
            does not branch on them, it is compiled once for all settings. It also gets `steps` and
            `batch_size`, if it names them. `"sgd"` and `"asgd"` stand for `op.sgd` and `op.asgd`.
        steps: The horizon. The default is the `Method`'s own.
        batch_size: The examples in a step, unless the `Method` has its own. With `examples`, it
            may be a range.
        examples: In place of `steps`: where t ends, whatever the batch size.
        minimize: `"squared_error"`, the default, or `"excess_risk"`. A network has only
            `"loss_change"`.
        state: The optimiser's state to go on from, as for `forecast`.
        **ranges: `(low, high)` for each of up to 40 hyperparameters. Two ints ask for whole
            numbers. A positive range is searched on a log scale, and any other on a linear one.
            Between 0 and 1, it is the logarithm of x/(1 − x), or of 1 − x if low is 0, which
            resolves a momentum near 1 as well as a small gain.

    Raises:
        InputError: If a range is empty, no setting is stable, or it would take over an hour.

    Examples:
        >>> import optax, onepass_jax as op
        >>> best = tune(op.problems.gaussian_mean(), optax.sgd, steps=50, learning_rate=(1e-3, 1.0))
        >>> round(best.hyperparameters["learning_rate"], 2)
        0.05
    """
    is_range = isinstance(batch_size, tuple | list)
    if not ranges and not is_range:
        raise InputError("tune needs a range, as in tune(problem, optax.sgd, learning_rate=(…)).")
    tracer = MethodTracer(require_problem(problem, "tune"))
    quantity = quantity_of(tracer.problem, minimize)
    tuner = Tuner(tracer, as_factory(factory), quantity, ranges_of(ranges), state)
    with work.shown("Search", unit=" steps"):
        if not is_range:
            return tuner.at(Budget(steps, examples, check_count("batch_size", batch_size)))
        if examples is None or steps is not None:
            raise InputError(
                "For a given number of steps, the largest batch is always the best. To tune the "
                "batch size, give examples= in place of steps=."
            )
        sizes = batch_sizes_of(batch_size, check_count("examples", examples))
        size = tuner.best_batch_size(examples, sizes, sizes.low)
        return tuner.at(Budget(None, examples, size)).with_batch_size(size, sizes)


def batch_sizes_of(given: object, examples: int) -> Range:
    sizes = Range.of("batch_size", given)
    low, high = (check_count("batch_size", end) for end in given)  # type: ignore[attr-defined]
    if low > examples:
        raise InputError(f"batch_size begins at {low:,}, which is more than {examples:,} examples.")
    return sizes._replace(high=min(high, examples))


class _Searched(NamedTuple):
    objective: Objective
    factory: Factory
    values: dict[tuple[float, ...], float]  # of each point of the cube that was tried


class Tuner:
    """Tunes one factory on one problem, at budget after budget, each from the last one's best.

    Attributes:
        searches: How many more are to come, for the limit on the work.
    """

    def __init__(
        self,
        tracer: MethodTracer,
        factory: Factory,
        quantity: Quantity,
        ranges: Ranges,
        state: optax.OptState | None = None,
    ) -> None:
        self.tracer, self.quantity, self.searches = tracer, quantity, 1
        self._factory, self._ranges, self._state = factory, ranges, state
        self._near: np.ndarray | None = None
        self._near_budget = Budget(None, None, 1)
        self._searched: dict[Budget, _Searched] = {}

    def least(self, budget: Budget) -> float:
        """The least value that a search finds, with no check of it."""
        return min(self._search(budget).values.values())

    def at(self, budget: Budget) -> Tuned:
        """The best setting whose forecast can be trusted."""
        objective, factory, values = self._search(budget)
        refusal = f"No setting that was tried is stable and has a forecast. {objective.refusal}"
        finite = sorted((x for x in values if values[x] < math.inf), key=values.__getitem__)
        for shares in finite[:_CANDIDATES]:
            settings = settings_at(self._ranges, np.array(shares))
            try:
                found = objective.forecast(settings)
            except InputError as error:
                refusal = f"The best settings have no forecast. {error}"
                continue
            return Tuned(
                settings, factory(**settings), found, names_at_edge(self._ranges, settings)
            )
        raise InputError(refusal)

    def best_batch_size(self, examples: int, sizes: Range, near: float) -> int:
        self.searches *= _BATCH_SIZES if not self._searched else 1

        def least(size: int) -> float:
            return self.least(Budget(None, examples, size))

        return search.over_whole_numbers(least, int(sizes.low), int(sizes.high), near)

    def _search(self, budget: Budget) -> _Searched:
        if budget in self._searched:
            return self._searched[budget]
        ranges, size = self._ranges, len(self._ranges)
        steps = budget.steps or (budget.examples and budget.examples // budget.batch_size)
        facts = {"steps": steps, "batch_size": budget.batch_size}
        factory = told(self._factory, **{k: x for k, x in facts.items() if k not in ranges})
        require_arguments(factory, ranges)
        objective = Objective(self.tracer, factory, self.quantity, budget, self._state)
        middle = settings_at(ranges, np.full(size, 0.5))
        objective.require_time(middle, self.searches * search.evaluations(size))
        values: dict[tuple[float, ...], float] = {}
        by_setting: dict[tuple[float, ...], float] = {}

        def cost(shares: np.ndarray) -> float:
            settings = settings_at(ranges, shares)
            if (key := tuple(settings.values())) not in by_setting:
                by_setting[key] = values[tuple(shares)] = objective.value(settings)
            return by_setting[key]

        fewest = _GUIDED_FROM_IF_LARGE if objective.problem.size >= _LARGE else _GUIDED_FROM
        is_guided = size >= fewest and not any(each.is_whole for each in ranges.values())
        if not size:
            cost(np.zeros(0))
        elif not (is_guided and self._follow_gradient(objective, cost, middle)):
            # The last best setting is always tried, but far from its budget it may mislead.
            is_near = (
                self._near is not None and cost(self._near) < math.inf and self._is_like(budget)
            )
            if not is_near:
                search.scattered(cost, size)
            if min(values.values()) < math.inf:
                search.by_simplex(cost, np.array(min(values, key=values.__getitem__)), is_near)
        if min(values.values()) < math.inf:
            self._near, self._near_budget = np.array(min(values, key=values.__getitem__)), budget
        self._searched[budget] = _Searched(objective, factory, values)
        return self._searched[budget]

    def _is_like(self, budget: Budget) -> bool:
        """Whether this budget is within a factor of 2 of the last one."""
        pairs = zip(budget, self._near_budget, strict=True)
        return all(0.5 <= (now or 1) / (before or 1) <= 2 for now, before in pairs)

    def _follow_gradient(
        self, objective: Objective, cost: search.Cost, like: Mapping[str, float]
    ) -> bool:
        """Whether there is a gradient, and it has led to a setting that the forecast bears out."""
        guide, ranges = objective.guide(like), self._ranges
        if guide is None:
            return False

        def guided(shares: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = guide(settings_at(ranges, shares))
            slopes = [
                gradient[name] * ranges[name].slope(x)
                for name, x in zip(ranges, shares, strict=True)
            ]
            return math.inf if math.isnan(value) else value, np.array(slopes)

        size = len(ranges)
        start = search.scattered(lambda x: guided(x)[0], size) if self._near is None else self._near
        if not guided(start)[1].all():  # a setting acts only by a jump, as a step's place does
            return False
        best = search.by_gradient(guided, start, np.zeros(size), np.ones(size), np.full(size, 0.25))
        return abs(cost(best) - guided(best)[0]) <= _GUIDE_ERROR
