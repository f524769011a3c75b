"""A study's table: a row for each method."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onepass_jax import theory
from onepass_jax.core.formatting import number
from onepass_jax.forecasts import Forecast, NetworkForecast
from onepass_jax.studies.results.exports import StudyTable, unique
from onepass_jax.studies.results.quantities import entries
from onepass_jax.studies.results.records import MethodResult

_FOLLOWS = {True: "yes", False: "NO", None: "unclear"}
_MOST_ENTRIES = 3  # of a metric that is an array, for it to be shown


class _Column(NamedTuple):
    heading: str
    value: Callable[[MethodResult], Any]  # None is a dash
    written: Callable[[Any], str] = number
    key: str = ""  # in the data frame, if that is not the heading


_two_digits = functools.partial(number, digits=2)
_three_digits = functools.partial(number, digits=3)


def table(
    problem: str,
    runs: int,
    efficient_limit: float | None,
    methods: Sequence[MethodResult],
    left_out: Mapping[str, str],
) -> StudyTable:
    """Columns that would say nothing of any method are left out."""
    has_batches = len({method.batch_size for method in methods}) > 1
    has_engines = any(method.engine != "xla" for method in methods)
    columns = [
        _Column("method", lambda m: m.name, str),
        _Column("batch", lambda m: m.batch_size if has_batches else None, "{:,}".format),
        _Column("t", lambda m: int(m.t[-1]), "{:,}".format),
        *([] if efficient_limit is None else _errors(methods)),
        _Column("coverage", lambda m: _mean_at_horizon(m.coverage), _three_digits),
        _Column("length", lambda m: _mean_at_horizon(m.interval_length), _three_digits),
        *_metrics(methods[0]),
        _Column("forecast change", _forecast_change, key="forecast"),
        _Column("engine", lambda m: m.engine if has_engines else None, str),
    ]
    cells: list[list[str]] = []
    data: dict[str, list[Any]] = {}
    for heading, value, written, key in columns:
        values = [value(method) for method in methods]
        if any(x is not None for x in values):
            cells.append([heading, *("-" if x is None else written(x) for x in values)])
            data[unique(key or heading, (*data, "verdict", "reason"), "_metric")] = values
    for name in dict.fromkeys(name for method in methods for name in method.hyperparameters):
        settings = [method.hyperparameters.get(name) for method in methods]
        data[unique(name, (*data, "verdict", "reason"), "_setting")] = settings
    data |= {"verdict": [m.verdict for m in methods], "reason": [m.reason for m in methods]}
    verdicts = [": ".join(filter(None, [m.verdict or "-", m.reason])) for m in methods]
    if efficient_limit is not None or set(verdicts) != {"-"}:
        cells.append(["verdict", *verdicts])
    rows, text = (
        list(zip(*cells, strict=True)),
        (0, len(cells) - 1 if cells[-1][0] == "verdict" else 0),
    )
    title = f"{problem}: {runs:,} runs"
    if efficient_limit is not None:
        title += f", tr H⁻¹GH⁻¹ = {number(efficient_limit)}"
    lacking = collections.defaultdict(list)
    for method in methods:
        if method.no_forecast_because:
            lacking[method.no_forecast_because].append(method.name)
    notes = [f"No forecast for {', '.join(names)}. {why}" for why, names in lacking.items()]
    for why in dict.fromkeys(left_out.values()):
        notes.append(f"Left out: {', '.join(x for x in left_out if left_out[x] == why)}. {why}")
    return StudyTable.of_data(title, rows, data, text=text, notes=notes)


def _errors(methods: Sequence[MethodResult]) -> list[_Column]:
    other_rates = any(method.rate != 1 for method in methods)
    return [
        _Column("rate", lambda m: m.rate if other_rates else None, "{:.3g}".format),
        _Column("t^rate·MSE" if other_rates else "t·MSE", lambda m: m.measured, key="measured"),
        _Column("stderr", lambda m: m.stderr, _two_digits),
        _Column("exact", lambda m: None if _forecast_is_exact_curve(m) else _scaled(m, m.exact)),
        _Column("forecast", lambda m: _scaled(m, m.forecast)),
        _Column("follows", lambda m: m.forecast and _FOLLOWS[m.follows_forecast], str),
        _Column("limit", lambda m: m.limit),
        _Column("ratio", lambda m: m.measured / m.limit if m.limit else None),
    ]


def _metrics(like: MethodResult) -> Iterator[_Column]:
    def last(name: str, statistic: str, at: tuple[int, ...], method: MethodResult) -> float:
        return float(getattr(method.metrics[name], statistic)[-1, *at])

    for name, metric in like.metrics.items():
        if metric.mean[-1].size <= _MOST_ENTRIES:
            for entry, at in entries(name, metric.mean.shape[1:]).items():
                mean, stderr = (functools.partial(last, name, x, at) for x in ("mean", "stderr"))
                yield _Column(entry, mean)
                yield _Column("stderr", stderr, _two_digits, f"{entry}_stderr")


def _forecast_change(method: MethodResult) -> float | None:
    if not isinstance(method.forecast, NetworkForecast) or method.no_forecast_because:
        return None
    return float(method.forecast.loss_change[-1])


def _scaled(method: MethodResult, curve: theory.Curve | Forecast | None) -> float | None:
    return None if curve is None else float(method.t[-1] ** method.rate * curve.squared_error[-1])


def _forecast_is_exact_curve(method: MethodResult) -> bool:
    if method.exact is None or method.forecast is None:
        return False
    return bool(np.allclose(method.exact.squared_error, method.forecast.squared_error, 2e-3, 0))


def _mean_at_horizon(by_parameter: np.ndarray | None) -> float | None:
    return None if by_parameter is None else float(by_parameter[-1].mean())
