"""A model's estimates by name: as columns, as a table to read, and as a frame."""

import math
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from onepass_jax.core.tables import Table
from onepass_jax.linear.intervals.covariance import Intervals

if TYPE_CHECKING:
    import pandas

Columns: TypeAlias = dict[str, list[Any]]  # by heading, with an entry for each parameter

_FORMATS = {"coef": ".6g", "stderr": ".4g", "z": ".2f", "p": ".3f", "lower": ".6g", "upper": ".6g"}


class CoefficientTable(Table):
    """The text of a table of estimates."""

    _columns: Columns

    def to_frame(self) -> "pandas.DataFrame":
        """The numbers in full, indexed by name; or by class and name, for more than two classes."""
        import pandas

        labels = [heading for heading in self._columns if heading not in _FORMATS]
        return pandas.DataFrame(self._columns).set_index(labels)


def interval_columns(intervals: Intervals, estimates: np.ndarray, level: float) -> Columns:
    """The estimates with their tests. What is not defined is NaN, as for a column that is left out.

    The statistic is under "z" even where it is held against Student's t.
    """
    errors, (lower, upper) = intervals.stderr, intervals.bounds(estimates, level).T
    z = estimates / np.where((errors > 0) & (errors < math.inf), errors, math.nan)
    columns = {"coef": np.where(np.isnan(errors), math.nan, estimates), "stderr": errors, "z": z}
    columns |= {"p": intervals.p_values(z), "lower": lower, "upper": upper}
    return {key: values.tolist() for key, values in columns.items()}


def table(
    title: str, columns: Columns, level: float, intervals: Intervals | None
) -> CoefficientTable:
    """With the headings that statsmodels has."""
    tail = (1 - level) / 2
    notes = intervals.doubts if intervals else []
    statistic = "t" if intervals and intervals.groups else "z"
    headings = {"name": "", "stderr": "std err", "z": statistic, "p": f"P>|{statistic}|"}
    headings |= {"lower": f"[{tail:g}", "upper": f"{1 - tail:g}]"}

    def cells(key: str) -> list[str]:
        if key not in _FORMATS:
            return [" ".join(str(value).splitlines()) for value in columns[key]]
        return ["" if math.isnan(value) else format(value, _FORMATS[key]) for value in columns[key]]

    rows = list(zip(*([headings.get(key, key), *cells(key)] for key in columns), strict=True))
    text = [place for place, key in enumerate(columns) if key not in _FORMATS]
    summary = cast(CoefficientTable, CoefficientTable.of(title, rows, text=text, notes=notes))
    summary._columns = columns
    return summary
