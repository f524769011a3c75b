"""`scaling_law`: how the least excess risk falls with the examples, or with the compute."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from onepass_jax.core.errors import InputError, check_count
from onepass_jax.core.formatting import number
from onepass_jax.core.tables import Table
from onepass_jax.forecasts.design import search
from onepass_jax.forecasts.design.objective import Budget, as_factory, quantity_of, told
from onepass_jax.forecasts.design.ranges import Range, Ranges, increasing_counts, ranges_of
from onepass_jax.forecasts.design.schedules import best_schedule
from onepass_jax.forecasts.design.tuning import Tuned, Tuner, batch_sizes_of
from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.forecasts.horizon import last_step
from onepass_jax.methods.method import Factory
from onepass_jax.problems import Problem
from onepass_jax.problems.problem import require_problem
from onepass_jax.theory import work
from onepass_jax.theory.derivatives import mean_over

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

BatchSize = int | tuple[int, int] | Callable[[int], int]

_MOST_DRIFT = 0.02  # of the exponent, from one pair of budgets to the next
_SIZES = 10  # that a search typically tries
_LOSS_SAMPLES = 2**16


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ScalingLaw:
    """What `scaling_law` returns. Arrays have an entry for each budget.

    Attributes:
        unit: What the budgets count: `"examples"` or `"compute"`.
        budgets: In increasing order.
        risk: The least excess risk. With compute, it includes what a model of that size leaves.
        tuned: The `Tuned` result, with its `method` and its `forecast`.
        settings: The best value of each hyperparameter. `batch_size` is among them if it varies,
            and with compute so are `size` and `examples`.

    Examples:
        >>> import optax, onepass_jax as op
        >>> mean = lambda: op.sgd(op.gains.inverse_time())
        >>> law = op.scaling_law(op.problems.gaussian_mean(), mean, examples=[10, 100, 1000])
        >>> law.risk.round(4), round(law.exponent, 2)
        (array([0.05  , 0.005 , 0.0005]), 1.0)
    """

    unit: str
    budgets: np.ndarray
    risk: np.ndarray
    tuned: Sequence[Tuned]
    settings: Mapping[str, np.ndarray]

    @property
    def exponent(self) -> float:
        """The r of risk ∝ budget^−r, over the last two budgets."""
        return -self._slopes(self.risk)[-1]

    @property
    def drift(self) -> float | None:
        """How far `exponent` is above that of the pair before. None with only two budgets."""
        slopes = self._slopes(self.risk)
        return slopes[-2] - slopes[-1] if len(slopes) > 1 else None

    @property
    def is_power_law(self) -> bool:
        """Whether the risk falls, with an exponent that drifts by at most 0.02."""
        return self.drift is not None and abs(self.drift) <= _MOST_DRIFT < self.exponent

    @property
    def exponents(self) -> dict[str, float]:
        """The e of setting ∝ budget^e, over the last three budgets, for each positive setting."""
        logs = np.log(self.budgets[-3:].astype(float))
        positive = {name: x[-3:] for name, x in self.settings.items() if np.all(x[-3:] > 0)}
        return {name: float(np.polyfit(logs, np.log(x), 1)[0]) for name, x in positive.items()}

    @property
    def at_edge(self) -> tuple[str, ...]:
        """The settings that are at an end of their range at some budget."""
        return tuple(dict.fromkeys(name for each in self.tuned for name in each.at_edge))

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> Table:
        """Each budget's setting and risk, as text that a notebook renders as a table."""
        rows, slopes = [[self.unit, *self.settings, "risk", "exponent"]], self._slopes(self.risk)
        for i, budget in enumerate(self.budgets):
            cells = (
                f"{x[i]:,}" if x.dtype.kind == "i" else number(x[i]) for x in self.settings.values()
            )
            local = f"{-slopes[i - 1]:.3f}" if i else ""
            rows.append([f"{int(budget):,}", *cells, number(self.risk[i]), local])
        return Table.of(
            f"{self.tuned[-1].forecast.problem}: scaling law", rows, text=(), notes=self._notes()
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the risk against the budget, with the power law through the last two."""
        from onepass_jax.plots.design import plot_scaling_law

        title = self.tuned[-1].forecast.problem
        return plot_scaling_law(self.budgets, self.risk, self.exponent, self.unit, title, ax)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each budget."""
        import pandas as pd

        return pd.DataFrame({self.unit: self.budgets, **self.settings, "risk": self.risk})

    def _slopes(self, values: np.ndarray) -> list[float]:
        return (
            np.diff(np.log(values + 1e-300)) / np.diff(np.log(self.budgets.astype(float)))
        ).tolist()

    def _notes(self) -> list[str]:
        notes = [f"The risk falls as {self.unit}^−{self.exponent:.3f}"]
        if self.drift is None:
            notes[0] += ". Two budgets cannot tell whether that is a power law."
        elif self.is_power_law:
            notes[0] += f", with a drift of {self.drift:+.3f}."
        else:
            notes[0] = (
                f"There is no power law yet: the exponent is {self.exponent:.3f}, with a "
                f"drift of {self.drift:+.3f}."
            )
        if self.exponents:
            powers = ", ".join(f"{name} {x:+.2f}" for name, x in self.exponents.items())
            notes.append(f"The exponents of the settings: {powers}.")
        if self.at_edge:
            notes.append(
                f"At the end of its range, so a wider one may do better: {', '.join(self.at_edge)}."
            )
        return notes


def scaling_law(
    problem: Problem | Callable[[int], Problem],
    factory: Factory | str,
    *,
    examples: Sequence[int] | None = None,
    compute: Sequence[int] | None = None,
    size: tuple[int, int] | None = None,
    batch_size: BatchSize = 1,
    schedule: bool = False,
    **ranges: tuple[float, float],
) -> ScalingLaw:
    """Tune for the excess risk at each budget, and find the power law by which it falls.

    Args:
        problem: What to estimate. With `compute`, a function from a size to a problem.
        factory: As for `tune`. It also gets `size`, if it names it.
        examples: From 2 to 50 budgets.
        compute: In their place, budgets of size × examples. The size is then tuned too. So that
            sizes compare, the risk includes the least loss of each; for `power_law`, that is the
            loss of the directions beyond `dim`, without the labels' noise.
        size: The range of sizes. By default it is any, searched from small ones up.
        batch_size: A number, a range to tune, or a function of the examples.
        schedule: Tune the whole curve of `learning_rate` at each budget, as `tune_schedule` does.
        **ranges: As for `tune`. With none, the one method is forecast at each budget.

    Examples:
        >>> import optax, onepass_jax as op
        >>> problem, gains = op.problems.gaussian_mean(), {"learning_rate": (1e-3, 1.0)}
        >>> law = scaling_law(problem, optax.sgd, examples=[100, 1000], **gains)
        >>> round(law.exponent, 1)  # the risk is about log(t)/4t
        0.9
    """
    if (examples is None) == (compute is None):
        raise InputError("Give examples or compute, and not both: each lists the budgets.")
    unit = "examples" if compute is None else "compute"
    budgets = increasing_counts(unit, examples if compute is None else compute, fewest=2)
    if (compute is not None) != callable(problem) or (size is not None and compute is None):
        raise InputError(
            "compute= goes with a function from a size to a problem, and examples= with a problem."
        )
    build, scales = as_factory(factory), ranges_of(ranges)
    with work.shown("Search", unit=" steps"):
        if callable(problem):
            sizes = Range.of("size", (1, budgets[-1] + 2) if size is None else size)

            @functools.cache
            def of_size(each: int) -> _AtOneSize:
                sized = told(build, size=each)
                return _AtOneSize(
                    problem(each), sized, scales, batch_size, schedule, _SIZES * len(budgets)
                )

            found, risk = _frontier(of_size, budgets, sizes)
        else:
            at = _AtOneSize(problem, build, scales, batch_size, schedule, len(budgets))
            at.require_countable(budgets[-1])
            found = [at.tuned(budget) for budget in budgets]
            risk = [each.forecast.excess_risk[-1] for each in found]
    settings = {
        k: np.array([each.hyperparameters[k] for each in found]) for k in found[0].hyperparameters
    }
    return ScalingLaw(unit, np.array(budgets), np.array(risk), found, settings)


class _AtOneSize:
    """Tunes for the excess risk on one problem, at any number of examples."""

    def __init__(
        self,
        problem: Problem,
        factory: Factory,
        ranges: Ranges,
        batch_size: BatchSize,
        schedule: bool,
        searches: int,
    ) -> None:
        tracer = MethodTracer(require_problem(problem, "scaling_law"))
        quantity = quantity_of(tracer.problem, "excess_risk")
        self._batch_size, self._near, self._schedule = batch_size, 1, schedule
        self._tuner = Tuner(tracer, factory, quantity, ranges)
        self._tuner.searches = searches
        self._budget = functools.cache(self._search_budget)
        self._with_schedule = functools.cache(
            lambda budget: best_schedule(tracer, factory, quantity, budget, ranges)
        )

    def require_countable(self, examples: int) -> None:
        if not isinstance(self._batch_size, tuple | list):
            last_step(None, examples, self._budget(examples).batch_size)

    def least(self, examples: int) -> float:
        """The least excess risk, with no check of it."""
        return math.exp(self._least(self._budget(examples)))

    def tuned(self, examples: int) -> Tuned:
        budget, given = self._budget(examples), self._batch_size
        found = self._with_schedule(budget) if self._schedule else self._tuner.at(budget)
        if isinstance(given, tuple | list):
            return found.with_batch_size(budget.batch_size, batch_sizes_of(given, examples))
        return found.with_batch_size(budget.batch_size, None) if callable(given) else found

    @functools.cached_property
    def least_loss(self) -> float:
        """What no number of examples removes."""
        problem = self._tuner.tracer.problem
        if (known := problem.model.approximation_error) is not None:
            return known
        rows = problem.source.rows or problem.examples(_LOSS_SAMPLES)
        return float(mean_over(lambda loss, w: loss(w), problem.loss, problem.optimum, rows))

    def _least(self, budget: Budget) -> float:
        if self._schedule:
            return math.log(self._with_schedule(budget).forecast.excess_risk[-1] + 1e-300)
        return self._tuner.least(budget)

    def _search_budget(self, examples: int) -> Budget:
        given = self._batch_size
        if isinstance(given, tuple | list):
            sizes = batch_sizes_of(given, examples)
            self._near = search.over_whole_numbers(
                lambda size: self._least(Budget(None, examples, size)),
                int(sizes.low),
                int(sizes.high),
                self._near,
            )
            return Budget(None, examples, self._near)
        size = max(1, round(given(examples))) if callable(given) else given
        return Budget(None, examples, check_count("batch_size", size))


def _frontier(
    of_size: Callable[[int], _AtOneSize], budgets: Sequence[int], sizes: Range
) -> tuple[list[Tuned], list[float]]:
    """The best size at each budget of compute, and its risk."""
    found, risks, near = [], [], budgets[0] ** (1 / 3)
    for budget in budgets:
        low, high = max(1, int(sizes.low)), min(int(sizes.high), budget)
        if low > high:
            raise InputError(f"size begins at {low:,}, which is more than a compute of {budget:,}.")

        def cost(size: int, budget: int = budget) -> float:
            return math.log(of_size(size).least(budget // size) + of_size(size).least_loss + 1e-300)

        near = size = search.over_whole_numbers(cost, low, high, near)
        best = of_size(size).tuned(budget // size)
        settings = {"size": size, "examples": budget // size, **best.hyperparameters}
        at_edge = best.at_edge + ("size",) * (size in (low, high))
        found.append(dataclasses.replace(best, hyperparameters=settings, at_edge=at_edge))
        risks.append(best.forecast.excess_risk[-1] + of_size(size).least_loss)
    return found, risks
