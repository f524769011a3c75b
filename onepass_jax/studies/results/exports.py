"""A study's numbers for other tools: pandas, xarray, LaTeX and Markdown."""

import importlib
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from onepass_jax.core.memory import require_memory
from onepass_jax.core.tables import Table, printable
from onepass_jax.forecasts import NetworkForecast
from onepass_jax.studies.results.quantities import entries, quantities, sweep_of
from onepass_jax.studies.results.records import MethodResult

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# What Markdown obeys. An underscore within a word, or a bracket that makes no link, is only text.
_MARKUP = re.compile(r"[\\`*<>|$&~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]")
# What tabulate leaves to LaTeX: signs that its fonts lack, and a [ or * that would join a \\.
_LATEX = {"·": r"$\cdot$", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "³¹": "$^{31}$"}


class StudyTable(Table):
    """A table as text, which also gives its numbers in full, LaTeX and Markdown.

    Examples:
        >>> import jax, onepass_jax as op
        >>> result = op.study(op.problems.gaussian_mean(), ["sgd"], steps=40, key=jax.random.key(0))
        >>> result.summary().to_pandas()[["method", "t", "limit"]]
          method   t  limit
        0    sgd  40    1.0
    """

    _rows: list[list[str]]
    _alignment: list[str]
    _data: Mapping[str, Sequence[Any]]

    @classmethod
    def of_data(
        cls,
        title: str,
        rows: Sequence[Sequence[str]],
        data: Mapping[str, Sequence[Any]],
        *,
        text: Collection[int] = (),
        notes: Sequence[str] = (),
    ) -> "StudyTable":
        """As `Table.of`, with the columns of its data frame."""
        table = cls.of(title, rows, text=text, notes=notes)
        assert isinstance(table, StudyTable)
        table._rows, table._data = [list(map(printable, row)) for row in rows], data
        table._alignment = ["left" if j in text else "right" for j in range(len(rows[0]))]
        return table

    def to_pandas(self) -> "pd.DataFrame":
        """The numbers unrounded, with NaN where the table has a dash."""
        return _optional("pandas").DataFrame(self._data)

    def to_latex(self) -> str:
        """A `tabular`, for the `booktabs` package."""
        text = self._tabulated(self._rows, "latex_booktabs")
        return re.sub("|".join(map(re.escape, _LATEX)), lambda found: _LATEX[found[0]], text)

    def to_markdown(self) -> str:
        """A table of pipes, as GitHub and Jupyter render it."""
        rows = [[_MARKUP.sub(r"\\\g<0>", cell) for cell in row] for row in self._rows]
        return self._tabulated(rows, "pipe")

    def _tabulated(self, rows: list[list[str]], style: str) -> str:
        from tabulate import tabulate

        return tabulate(rows[1:], rows[0], style, disable_numparse=True, colalign=self._alignment)


def frame(methods: Sequence[MethodResult]) -> "pd.DataFrame":
    pandas = _optional("pandas")
    has_batches = len({method.batch_size for method in methods}) > 1

    def rows_of(method: MethodResult) -> "pd.DataFrame":
        measured: dict[str, Any] = {"t": method.t}
        for name, array in _by_record(method).items():
            stem = name.removesuffix("_stderr")
            for entry, at in entries(stem, array.shape[1:]).items():
                measured[entry + name[len(stem) :]] = array[:, *at]
        measured |= {"limit": method.limit or np.nan, "verdict": method.verdict}
        swept = ({"batch_size": method.batch_size} if has_batches else {}) | {
            unique(name, (*measured, "method"), "_setting"): value
            for name, value in method.hyperparameters.items()
        }
        return pandas.DataFrame({"method": method.name, **swept, **measured})

    return pandas.concat(map(rows_of, methods), ignore_index=True)


def dataset(methods: Sequence[MethodResult], attributes: Mapping[str, Any]) -> "xr.Dataset":
    xarray = _optional("xarray")
    recorded = [_by_record(method) for method in methods]
    likes = {name: array for each in recorded for name, array in each.items()}
    # Not "method", which is an argument of xarray's `sel`.
    settings: list[dict[str, Any]] = [
        {"optimizer": sweep_of(x), **_settings(x, likes)} for x in methods
    ]
    axes: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for each in settings for name in each):
        values = dict.fromkeys(each[name] for each in settings if name in each)
        axes[name] = list(values) if name == "optimizer" else sorted(values)
    t, grid = np.unique(np.concatenate([x.t for x in methods])), tuple(map(len, axes.values()))
    require_memory(
        8 * math.prod(grid) * len(t) * sum(array[0].size for array in likes.values()),
        f"A grid of {', '.join(axes)} and t",
        "Use to_pandas(), which has only the settings that were run.",
    )
    arrays = {name: np.full((*grid, len(t), *x.shape[1:]), np.nan) for name, x in likes.items()}
    limits, verdicts = np.full(grid, np.nan), np.full(grid, "", "U7")
    for method, setting, found in zip(methods, settings, recorded, strict=True):
        # A method is the same at every value of a hyperparameter that it does not have.
        at: Any = tuple(axes[x].index(setting[x]) if x in setting else slice(None) for x in axes)
        limits[at], verdicts[at] = method.limit or np.nan, method.verdict or ""
        for name, array in found.items():
            own_axes = (slice(None),) * (array.ndim - 1)
            arrays[name][at][..., np.searchsorted(t, method.t), *own_axes] = array

    def dimensions(name: str) -> list[str]:
        own = (f"{name.removesuffix('_stderr')}_axis_{i}" for i in range(likes[name].ndim - 1))
        return [*axes, "t", *own]

    variables = {name: (dimensions(name), array) for name, array in arrays.items()}
    variables |= {"limit": ([*axes], limits), "verdict": ([*axes], verdicts)}
    plain = {k: json.dumps(x) if isinstance(x, dict) else x for k, x in attributes.items()}
    return xarray.Dataset(variables, axes | {"t": t}, plain)


def unique(name: str, taken: Collection[str], suffix: str) -> str:
    """A user's name for a column, which must not replace another."""
    return unique(name + suffix, taken, suffix) if name in taken else name


def _settings(method: MethodResult, measured: Collection[str]) -> dict[str, float]:
    taken = (*measured, "optimizer", "method", "t", "limit", "verdict")
    return {unique(name, taken, "_setting"): x for name, x in method.hyperparameters.items()}


def _by_record(method: MethodResult) -> dict[str, np.ndarray]:
    """Every array that is exported with a row for each record."""
    found, missing = {}, np.full(len(method.t), np.nan)
    for name, each in quantities(method).items():
        if name not in method.metrics:
            found[name] = each.mean
            found |= {} if each.stderr is None else {f"{name}_stderr": each.stderr}
    found["nonfinite"] = method.nonfinite
    if method.squared_error is not None:
        found["exact"] = method.exact.squared_error if method.exact else missing
        found["forecast"] = method.forecast.squared_error if method.forecast else missing
    if isinstance(method.forecast, NetworkForecast):
        found["forecast"] = method.forecast.loss_change
    if method.coverage is not None and method.interval_length is not None:
        found["coverage"] = method.coverage.mean(axis=1)
        found["interval_length"] = method.interval_length.mean(axis=1)
    reserved = ["method", "optimizer", "t", "batch_size", "limit", "verdict"]
    reserved += ["coverage", "interval_length"]
    for name, metric in method.metrics.items():
        name = unique(name, (*found, *reserved), "_metric")
        found[name] = metric.mean
        found[unique(f"{name}_stderr", found, "_stderr")] = metric.stderr
    return found


def _optional(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"to_{package}() needs {package}. Run: pip install {package}") from error
