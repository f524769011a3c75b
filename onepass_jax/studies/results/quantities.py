"""A method's errors and metrics by name, for whatever draws, compares or exports them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts import NetworkForecast
from onepass_jax.forecasts.uncertainty import MOST_UNCERTAINTY
from onepass_jax.studies.results.metric import Metric
from onepass_jax.studies.results.records import MethodResult

# An error or a metric; or, with an index, some entries of a metric that is an array.
Name = str | tuple[str, Any]


class Quantity(NamedTuple):
    """Arrays have a row for each record."""

    mean: np.ndarray
    stderr: np.ndarray | None = None
    runs: Metric | None = None  # if each run has a value of its own, and that was kept
    exact: np.ndarray | None = None
    forecast: np.ndarray | None = None  # NaN where it is uncertain


def quantities(method: MethodResult) -> dict[str, Quantity]:
    """Its errors, then its metrics."""
    found = {} if method.squared_error is None else dict(_errors(method))
    found |= {name: Quantity(x.mean, x.stderr, x) for name, x in method.metrics.items()}
    if isinstance(method.forecast, NetworkForecast):
        found["loss_change"] = found["loss_change"]._replace(forecast=method.forecast.loss_change)
    return found


def quantity(method: MethodResult, y: Name) -> Quantity:
    name, index = y if isinstance(y, tuple) and len(y) == 2 else (y, ())
    known = quantities(method)
    if not isinstance(name, str) or name not in known:
        raise InputError(f"The study did not record {y!r}. Choose one of: {', '.join(known)}.")
    whole = known[name]
    if index == ():
        return whole
    runs, at = whole.runs, index if isinstance(index, tuple) else (index,)
    refusal = f"{name} has the shape {whole.mean.shape[1:]}, and so no entry {index!r}."
    if runs is None:
        raise InputError(refusal)
    try:
        arrays = runs.mean[:, *at], runs.stderr[:, *at], runs.values[:, :, *at]
    except IndexError as error:
        raise InputError(refusal) from error
    part = Metric(runs.t, *arrays, runs.nonfinite)
    return Quantity(part.mean, part.stderr, part)


def default_name(method: MethodResult) -> str:
    """The squared error, or the first metric if the optimum is unknown."""
    return next(iter(quantities(method)))


def text_of(y: Name) -> str:
    return y if isinstance(y, str) else f"{y[0]}[{str(y[1]).strip('()')}]"


def entries(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """A name for each entry of an array, and its index. A number has one entry."""
    return {text_of((name, at)).replace(",]", "]") if at else name: at for at in np.ndindex(shape)}


def sweep_of(method: MethodResult) -> str:
    """The name that the user gave to its sweep, or else its own."""
    return method.name.rpartition("[")[0] if method.hyperparameters else method.name


def chosen(
    methods: Mapping[str, MethodResult], names: str | Sequence[str] | None
) -> list[MethodResult]:
    """A sweep's name stands for all its settings."""
    if names is None:
        return list(methods.values())
    found: dict[str, MethodResult] = {}
    for name in [names] if isinstance(names, str) else list(names) or [""]:
        matches = {k: x for k, x in methods.items() if name in (k, sweep_of(x))}
        if not matches:
            raise InputError(f"No method or sweep {name!r} in this study. It has {list(methods)}.")
        found |= {name: methods[name]} if name in methods else matches
    return list(found.values())


def _errors(method: MethodResult) -> Iterator[tuple[str, Quantity]]:
    with np.errstate(over="ignore"):
        measured = {
            "squared_error": (method.squared_error, method.squared_error_stderr),
            "excess_risk": (method.excess_risk, method.excess_risk_stderr),
            "squared_bias": (method.squared_bias, None),
            "variance": (method.variance, None),
        }
    for name, (mean, stderr) in measured.items():
        exact, forecast = method.exact and getattr(method.exact, name), None
        if method.forecast is not None:
            # A stored result may hold numbers at steps that cannot be trusted.
            is_trusted = method.forecast.uncertainty <= MOST_UNCERTAINTY
            forecast = np.where(is_trusted, getattr(method.forecast, name), np.nan)
        yield name, Quantity(mean, stderr, method.errors.get(name), exact, forecast)
