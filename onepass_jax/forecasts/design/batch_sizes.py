"""`critical_batch_size`: the steps and the examples that reach a target risk, by batch size."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.formatting import number
from onepass_jax.core.numbers import check_number
from onepass_jax.core.tables import Table
from onepass_jax.forecasts.design.objective import Budget, as_factory, quantity_of
from onepass_jax.forecasts.design.ranges import increasing_counts, ranges_of
from onepass_jax.forecasts.design.tuning import Tuned, Tuner
from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.forecasts.trace.counters import LAST_STEP
from onepass_jax.methods.method import Factory
from onepass_jax.problems import Problem
from onepass_jax.problems.problem import require_problem
from onepass_jax.theory import work

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_PRECISION = 0.02  # of the steps, relatively
_FIRST_STEPS = 1000
_HORIZONS = 4  # that a search typically tries, for each batch size
_MOST_FACTOR = 30  # from one horizon to the next


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CriticalBatchSize:
    """What `critical_batch_size` returns. Arrays have an entry for each batch size.

    Attributes:
        target: The excess risk to reach.
        batch_sizes: In increasing order.
        steps: The fewest that reach it, to within 2%.
        tuned: The `Tuned` result for those steps.

    Examples:
        >>> import onepass_jax as op
        >>> running_mean = lambda: op.sgd(op.gains.inverse_time())
        >>> problem, sizes = op.problems.gaussian_mean(), [1, 10, 100]
        >>> found = op.critical_batch_size(problem, running_mean, target=0.0251, batch_sizes=sizes)
        >>> found.steps.tolist(), found.examples.tolist()
        ([20, 2, 1], [20, 20, 100])
    """

    target: float
    batch_sizes: np.ndarray
    steps: np.ndarray
    tuned: Sequence[Tuned]

    @property
    def examples(self) -> np.ndarray:
        """The examples in those steps."""
        return self.steps * self.batch_sizes

    @property
    def critical(self) -> float | None:
        """The batch size that needs twice the fewest examples. None if it is beyond the list."""
        cheapest = int(np.argmin(self.examples))
        sizes, examples = self.batch_sizes[cheapest:], self.examples[cheapest:]
        if examples.max() < 2 * examples[0]:
            return None
        last = int(np.argmax(examples >= 2 * examples[0]))
        # Past it the steps level off, so the examples are nearly linear in the batch size.
        return float(
            np.interp(2 * examples[0], examples[last - 1 : last + 1], sizes[last - 1 : last + 1])
        )

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> Table:
        """Each batch size's steps and setting, as text that a notebook renders as a table."""
        columns = self._columns()
        cells = (
            [f"{x:,}" if isinstance(x, int) else number(x) for x in each]
            for each in columns.values()
        )
        notes = [
            f"The critical batch size is about {self.critical or 0:,.0f}: "
            "it needs twice the fewest examples."
        ]
        if self.critical is None:
            notes = [
                "No batch size needs twice the fewest examples, so the critical one is larger."
            ]
        if at_edge := dict.fromkeys(name for each in self.tuned for name in each.at_edge):
            notes.append(
                f"At the end of its range, so a wider one may do better: {', '.join(at_edge)}."
            )
        title = f"{self.tuned[0].forecast.problem}: to an excess risk of {number(self.target)}"
        return Table.of(title, [list(columns), *zip(*cells, strict=True)], text=(), notes=notes)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the steps against the batch size, with perfect scaling and the critical size."""
        from onepass_jax.plots.design import plot_batch_sizes

        title = self.tuned[0].forecast.problem
        return plot_batch_sizes(self.batch_sizes, self.steps, self.critical, title, ax)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each batch size."""
        import pandas as pd

        return pd.DataFrame(self._columns())

    def _columns(self) -> dict[str, list[float]]:
        counts = {"batch_size": self.batch_sizes, "steps": self.steps, "examples": self.examples}
        names = (name for name in self.tuned[0].hyperparameters if name != "batch_size")
        settings = {name: [each.hyperparameters[name] for each in self.tuned] for name in names}
        return {name: x.tolist() for name, x in counts.items()} | settings


def critical_batch_size(
    problem: Problem,
    factory: Factory | str,
    *,
    target: float,
    batch_sizes: Sequence[int],
    **ranges: tuple[float, float],
) -> CriticalBatchSize:
    """The fewest steps that reach an excess risk at each batch size, with the method tuned at each.

    Up to the critical size, doubling the batch halves the steps. Beyond it, examples are wasted.

    Args:
        problem: What to estimate.
        factory: As for `tune`.
        target: The excess risk to reach.
        batch_sizes: Up to 50 of them.
        **ranges: As for `tune`.

    Raises:
        InputError: If no setting reaches the target in 2³¹ steps.

    Examples:
        >>> import optax, onepass_jax as op
        >>> found = critical_batch_size(
        ...     op.problems.gaussian_regression([1.0, 0.1]),
        ...     optax.sgd,
        ...     target=0.01,
        ...     batch_sizes=[1, 16, 256],
        ...     learning_rate=(1e-3, 2.0),
        ... )  # doctest: +SKIP

    References:
        [McCandlish et al. (2018)](https://arxiv.org/abs/1812.06162).
    """
    tracer, target = (
        MethodTracer(require_problem(problem, "critical_batch_size")),
        check_number("target", target, above=0),
    )
    sizes, quantity = (
        increasing_counts("batch_sizes", batch_sizes, fewest=1),
        quantity_of(tracer.problem, "excess_risk"),
    )
    tuner = Tuner(tracer, as_factory(factory), quantity, ranges_of(ranges))
    tuner.searches, steps, found = _HORIZONS * len(sizes), list[int](), []
    with work.shown("Search", unit=" steps"):
        for i, size in enumerate(sizes):
            # The steps go on falling as they have done, and at first in proportion.
            power = (
                math.log(steps[-1] / steps[-2]) / math.log(sizes[i - 1] / sizes[i - 2])
                if i > 1
                else -1
            )
            guess = steps[-1] * (size / sizes[i - 1]) ** min(power, 0) if i else _FIRST_STEPS
            steps.append(_fewest_steps(tuner, size, math.log(target), math.ceil(guess)))
            found.append(tuner.at(Budget(steps[-1], None, size)).with_batch_size(size, None))
    return CriticalBatchSize(target, np.array(sizes), np.array(steps), found)


def _fewest_steps(tuner: Tuner, batch_size: int, target: float, steps: int) -> int:
    """By secants in the logarithms, between a horizon that is too short and one that will do."""
    short, enough, slope, before = 0, math.inf, -1.0, None
    while enough - short > max(1, _PRECISION * short):
        if short >= LAST_STEP:
            raise InputError(
                f"With batches of {batch_size:,}, no setting reaches the target in {LAST_STEP:,} "
                "steps. Raise the target, or let the gain be smaller."
            )
        gap = tuner.least(Budget(steps, None, batch_size)) - target
        if gap == math.inf:
            tuner.at(Budget(steps, None, batch_size))  # it raises, and says why
        short, enough = (steps, enough) if gap > 0 else (short, steps)
        if before is not None:
            slope = min((gap - before[1]) / math.log(steps / before[0]), -0.01)
        before, most = (steps, gap), math.log(_MOST_FACTOR)
        # A little past the target, so that the next horizon closes the bracket.
        stride = min(max(-gap / slope, -most), most) + math.copysign(0.4 * _PRECISION, gap)
        steps = int(min(max(round(steps * math.exp(stride)), short + 1), enough - 1, LAST_STEP))
    return int(enough)
