"""What `forecast` returns for a network."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from onepass_jax.core.formatting import number
from onepass_jax.core.tables import Table
from onepass_jax.forecasts.result import Forecasts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROWS = 10
_HEADINGS = ("t", "loss change", "from noise", "uncertainty")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class NetworkForecast:
    """How a network's loss moves from its checkpoint on. Arrays have an entry for each `t`.

    Attributes:
        problem: The problem's name.
        batch_size: The examples in a step.
        loss: The mean loss on the rows, at the checkpoint.
        t: The examples seen since.
        loss_change: The expected loss of the optimiser's estimate, less `loss`.
        from_noise: The part of that which the spread of the runs adds. A cool-down removes it.
        uncertainty: How far its checks find `loss_change` off, as a share of its size, or of
            `from_noise` if that is larger. It is a guide and not a bound. Above 12%, both are NaN.
        reason: Why some steps are NaN, or None if none is.

    Examples:
        >>> import optax, onepass_jax as op
        >>> X = np.random.default_rng(0).normal(size=(500, 4))
        >>> y = X[:, 0] + np.sin(9 * X[:, 1])
        >>> problem = op.problems.local_quadratic(
        ...     lambda w, x: x @ w, np.zeros(4), (X, y), loss="squared"
        ... )
        >>> found = op.forecast(problem, optax.sgd(0.1), steps=[5, 100], batch_size=32)
        >>> round(found.loss, 2), found.loss_change.round(2), found.reason
        (0.76, array([-0.34, -0.51]), None)
    """

    problem: str
    batch_size: int
    loss: float
    t: np.ndarray
    loss_change: np.ndarray
    from_noise: np.ndarray
    uncertainty: np.ndarray
    reason: str | None = None

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> Table:
        """The change at up to ten steps, as text that a notebook renders as a table."""
        shown = np.linspace(0, len(self.t) - 1, min(len(self.t), _MOST_ROWS)).round().astype(int)
        rows = [["step", *_HEADINGS]]
        rows += [[f"{self.t[i] // self.batch_size:,}", *self._cells(i)] for i in shown]
        title = f"{self.problem}: forecast from a loss of {number(self.loss)}"
        return Table.of(title, rows, text=(), notes=[*filter(None, [self.reason])])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the change of the loss against t, with its uncertainty."""
        from onepass_jax.plots.networks import plot_loss_changes

        return plot_loss_changes({"forecast": self._curve()}, self.problem, ax)

    def _cells(self, i: int) -> list[str]:
        parts = (
            "-" if np.isnan(x[i]) else number(x[i]) for x in (self.loss_change, self.from_noise)
        )
        return [f"{self.t[i]:,}", *parts, f"{min(self.uncertainty[i], 9.99):.0%}"]

    def _curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        size = np.maximum(np.abs(self.loss_change), self.from_noise)
        return self.t, self.loss_change, self.uncertainty * size


class NetworkForecasts(Forecasts):
    """The `NetworkForecast` of each of several methods."""

    def summary(self) -> Table:
        """Each method's change at its last step, as text that a notebook renders as a table."""
        rows, notes = [["method", *_HEADINGS]], []
        for name, each in self._each():
            last = int(np.argmax(each.t))
            rows.append([name, *each._cells(last)])
            notes += [f"{name}: {each.reason}"] if np.isnan(each.loss_change[last]) else []
        notes += [f"{name} has no forecast. {reason}" for name, reason in self.refused.items()]
        title = f"{each.problem}: forecasts from a loss of {number(each.loss)}"
        return Table.of(title, rows, text=(0,), notes=notes)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each method's change of the loss against t."""
        from onepass_jax.plots.networks import plot_loss_changes

        curves = {name: each._curve() for name, each in self._each()}
        return plot_loss_changes(curves, next(iter(self.values())).problem, ax)

    def _each(self) -> Iterator[tuple[str, NetworkForecast]]:
        return ((name, cast(NetworkForecast, each)) for name, each in self.items())
