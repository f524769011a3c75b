"""What `forecast` returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.formatting import number, power_law
from onepass_jax.core.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROWS = 12


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Forecast:
    """The expected error u = w − w* of an optimiser's estimate. Arrays have an entry for each `t`.

    Attributes:
        problem: The problem's name.
        batch_size: The examples in a step.
        t: The examples seen.
        squared_error: E|u|², the sum of the next two.
        squared_bias: |Eu|².
        variance: The trace of Cov u.
        excess_risk: E u'Hu/2, as in a study.
        exact: Whether nothing is approximated: the optimiser is linear, and the loss quadratic.
        uncertainty: How far its checks find the errors off, relatively and at the most. It is a
            guide and not a bound, and is 0 if `exact`. Above 12%, the step's errors are NaN.
        rate: E|u|² tends to `limit`·t^−`rate`; a rate of 0 is a stationary error. Both are None
            if the error has settled on no such law by step 2³¹, where optax stops counting.
        limit: See `rate`.
        efficient_limit: tr H⁻¹GH⁻¹, the `limit` of an efficient method.
        stable: False if the error blows up some time after the last of `t`.
        reason: Why some steps are NaN, or None if none is.
        paths: How many short runs of its own it took, to check itself. 0 if `exact`.
        paths_until: Up to this t, its numbers are the means of those runs, from which its recursion
            then starts. It is 0 where the recursion can take the first steps.
        risk_rate: As `rate`, for the excess risk.
        risk_limit: As `limit`, for the excess risk.

    Examples:
        >>> import optax, onepass_jax as op
        >>> found = op.forecast(op.problems.gaussian_mean(), optax.sgd(0.5), steps=[1, 2])
        >>> found.squared_bias, found.variance, found.rate, round(found.limit, 4)
        (array([0.25  , 0.0625]), array([0.25  , 0.3125]), 0.0, 0.3333)
    """

    problem: str
    batch_size: int
    t: np.ndarray
    squared_error: np.ndarray
    squared_bias: np.ndarray
    variance: np.ndarray
    excess_risk: np.ndarray
    exact: bool
    uncertainty: np.ndarray
    rate: float | None
    limit: float | None
    efficient_limit: float
    stable: bool
    reason: str | None = None
    paths: int = 0
    paths_until: int = 0
    risk_rate: float | None = None
    risk_limit: float | None = None

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> Table:
        """The errors at up to a dozen steps, as text that a notebook renders as a table."""
        rows = [["t", "MSE", "bias²", "variance", "excess risk", "t·MSE", "uncertainty"]]
        for i in self._shown():
            errors = self.squared_error, self.squared_bias, self.variance, self.excess_risk
            values = [x[i] for x in (*errors, self.t * self.squared_error)]
            cells = ["-" if np.isnan(x) else number(x) for x in values]
            rows.append([f"{self.t[i]:,}", *cells, f"{min(self.uncertainty[i], 9.99):.0%}"])
        title = f"{self.problem}: {'exact' if self.exact else 'approximate'} forecast"
        title += f", tr H⁻¹GH⁻¹ = {number(self.efficient_limit)}"
        rows = [row[:-1] for row in rows] if self.exact else rows
        return Table.of(
            title,
            rows,
            text=(),
            notes=[self._fate(), *filter(None, [self._fate_of_risk(), self._paths(), self.reason])],
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the squared error against t, with its bias, its variance and its limit."""
        from onepass_jax.plots.forecasts import plot_forecast

        law = None if self.rate is None or self.limit is None else (self.rate, self.limit)
        parts = self.squared_bias, self.variance, self.uncertainty
        return plot_forecast(self.t, *parts, law, self.efficient_limit, self.problem, ax)

    def _shown(self) -> np.ndarray:
        places = np.arange(len(self.t))
        if len(places) <= _MOST_ROWS:
            return places
        is_power_of_ten = np.isin(self.t // self.batch_size, 10 ** np.arange(10))
        if is_power_of_ten.sum() >= 2:
            return np.union1d(places[is_power_of_ten], places[-1:])
        return np.linspace(0, places[-1], _MOST_ROWS).astype(int)

    def _fate_of_risk(self) -> str:
        if self.risk_rate is None or self.risk_limit is None:
            return ""
        return f"The excess risk tends to {power_law(self.risk_rate, self.risk_limit)}."

    def _paths(self) -> str:
        if self.paths_until:
            return (
                f"Up to t = {self.paths_until:,}, it is the mean of {self.paths} runs of its own."
            )
        return f"It was checked against {self.paths} short runs of its own." if self.paths else ""

    def _fate(self) -> str:
        if not self.stable:
            return "The gain is unstable: later on, the error blows up."
        if self.rate is None or self.limit is None:
            return "The MSE settles on no power of t by step 2³¹."
        text = f"The MSE tends to {power_law(self.rate, self.limit)}"
        if self.rate == 1 and self.efficient_limit:
            return f"{text}: {self.limit / self.efficient_limit:.2f} times the efficient limit."
        return f"{text}."


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Forecasts(Mapping[str, Forecast]):
    """The `Forecast` of each of several methods, by the names that a study would give them.

    Attributes:
        methods: Those that have a forecast.
        refused: Why each of the others has none, such as that its gain is unstable.
        hyperparameters: Each method's setting, if it is part of a sweep.

    Examples:
        >>> import optax, onepass_jax as op
        >>> rates = op.sweep(optax.sgd, learning_rate=[0.5, 2.5])
        >>> found = op.forecast(op.problems.gaussian_mean(), {"sgd": rates}, steps=100)
        >>> list(found), list(found.refused)
        (['sgd[learning_rate=0.5]'], ['sgd[learning_rate=2.5]'])
    """

    methods: Mapping[str, Forecast]
    refused: Mapping[str, str]
    hyperparameters: Mapping[str, Mapping[str, float]]

    def __getitem__(self, name: str) -> Forecast:
        if name in self.refused:
            raise InputError(f"{name} has no forecast. {self.refused[name]}")
        return self.methods[name]

    def __contains__(self, name: object) -> bool:
        return name in self.methods

    def __iter__(self) -> Iterator[str]:
        return iter(self.methods)

    def __len__(self) -> int:
        return len(self.methods)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> Table:
        """Each method's errors at its last step, as text that a notebook renders as a table."""
        rows = [["method", "t", "MSE", "excess risk", "t·MSE", "uncertainty", "tends to"]]
        for name, each in self.items():
            last = int(np.argmax(each.t))
            errors = each.squared_error, each.excess_risk, each.t * each.squared_error
            doubt = "exact" if each.exact else f"{each.uncertainty[last]:.0%}"
            fate = "-" if each.stable else "a blow-up"
            if each.rate is not None and each.limit is not None:
                fate = power_law(each.rate, each.limit)
            rows.append(
                [name, f"{each.t[last]:,}", *(number(x[last]) for x in errors), doubt, fate]
            )
        first = next(iter(self.values()))
        title = f"{first.problem}: forecasts, tr H⁻¹GH⁻¹ = {number(first.efficient_limit)}"
        notes = [f"{name} has no forecast. {reason}" for name, reason in self.refused.items()]
        return Table.of(title, rows, text=(0,), notes=notes)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each method's squared error against t, with the efficient limit."""
        from onepass_jax.plots.forecasts import plot_forecasts

        curves = {name: (x.t, x.squared_error, x.uncertainty) for name, x in self.items()}
        first = next(iter(self.values()))
        return plot_forecasts(curves, first.efficient_limit, first.problem, ax)
