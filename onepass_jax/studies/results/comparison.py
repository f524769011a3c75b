"""Two methods against each other, run by run."""

import dataclasses
import warnings
from typing import TYPE_CHECKING

import numpy as np

from onepass_jax.core.errors import InputError, OnePassWarning
from onepass_jax.core.formatting import number
from onepass_jax.studies.results import figures
from onepass_jax.studies.results.exports import StudyTable
from onepass_jax.studies.results.quantities import Name, entries, quantity, text_of
from onepass_jax.studies.results.records import MethodResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIELDS = ("difference", "difference_stderr", "ratio", "ratio_stderr")
_MOST_ROWS = 12


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `StudyResult.compare` returns. Arrays have a row for each of `t`.

    Run i of both methods saw the same examples, so the standard errors come from each run's own
    difference. Where a run is not finite, they are infinite.

    The standard errors are for one record at a time, and are too small if a few runs carry the
    mean. They use the first 131,072 runs.

    Attributes:
        first: One method's name.
        second: The other's.
        quantity: What is compared.
        t: The examples seen, at each record that both have.
        difference: The first's mean less the second's.
        difference_stderr: Its standard error.
        ratio: The first's mean over the second's.
        ratio_stderr: Its standard error, by the delta method. That needs the second's mean to be
            many of its own standard errors from zero.

    Examples:
        >>> import jax, onepass_jax as op
        >>> methods = {"fast": op.sgd(0.4), "slow": op.sgd(0.2)}
        >>> problem, key = op.problems.gaussian_mean(), jax.random.key(0)
        >>> result = op.study(problem, methods, runs=2000, steps=50, key=key, forecast=False)
        >>> found = result.compare("fast", "slow")  # each settles at η/(2 − η)
        >>> bool(abs(found.ratio[-1] - 2.25) < 4 * found.ratio_stderr[-1])
        True
    """

    first: str
    second: str
    quantity: str
    t: np.ndarray
    difference: np.ndarray
    difference_stderr: np.ndarray
    ratio: np.ndarray
    ratio_stderr: np.ndarray

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self) -> StudyTable:
        """Up to a dozen records as a table. Its data frame has them all."""
        places = entries("", self.ratio.shape[1:])
        columns = {"t": np.repeat(self.t, len(places)).tolist()}
        if self.ratio.ndim > 1:
            columns["entry"] = list(places) * len(self.t)
        labels = list(columns.values())
        columns |= {name: getattr(self, name).ravel().tolist() for name in _FIELDS}
        rows = [[*list(columns)[: len(labels)], "difference", "stderr", "ratio", "stderr"]]
        shown = np.unique(np.linspace(len(self.t) - 1, 0, _MOST_ROWS).round())
        for i in np.flatnonzero(np.isin(np.arange(self.ratio.size) // len(places), shown)):
            cells = (number(columns[name][i], 2 if "stderr" in name else 4) for name in _FIELDS)
            rows.append([f"{labels[0][i]:,}", *(label[i] for label in labels[1:]), *cells])
        return StudyTable.of_data(
            f"{self.quantity}: {self.first} against {self.second}", rows, columns
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the ratio against t, with its 95% band."""
        names = f"{self.first} / {self.second}", self.quantity.removeprefix("t·")
        return figures.ratio(*names, self.t, self.ratio, self.ratio_stderr, ax)


def compare(first: MethodResult, second: MethodResult, y: Name, scaled: bool) -> Comparison:
    t, *places = np.intersect1d(first.t, second.t, return_indices=True)
    if not len(t):
        raise InputError(
            f"{first.name} and {second.name} have no record at the same t. Give the study "
            "examples=, a multiple of both batch sizes, so that they end together."
        )
    means, values = [], []
    for method, rows in zip((first, second), places, strict=True):
        runs = quantity(method, y).runs
        if runs is None:
            raise InputError(
                f"A comparison needs each run's own {text_of(y)}, and this result has none. The "
                "bias and the variance belong to no one run, and files before version 3 kept none."
            )
        if isinstance(y, str):
            runs = method.controlled.get(y, runs)
        means.append(runs.mean[rows])
        values.append(runs.values[rows])

    def stderr(of_runs: np.ndarray) -> np.ndarray:
        """Past the runs whose values are kept, the spread is that of the kept."""
        squares = np.sum((of_runs - of_runs.mean(axis=1, keepdims=True)) ** 2, axis=1)
        found = np.sqrt(squares / (of_runs.shape[1] - 1) / len(first.diverged_runs))
        return np.where(np.isfinite(found + means[0] + means[1]), found, np.inf)

    with np.errstate(all="ignore"):
        difference, ratio = means[0] - means[1], means[0] / means[1]
        difference_stderr = stderr(values[0] - values[1])
        ratio_stderr = stderr((values[0] - ratio[:, None] * values[1]) / means[1][:, None])
    if (undefined := np.isnan(ratio).reshape(len(t), -1).any(axis=1)).any():
        message = (
            f"At t = {t[undefined][0]:,}, {text_of(y)} is zero for both {first.name} and "
            f"{second.name}, or infinite for both, so their ratio is NaN there."
        )
        warnings.warn(message, OnePassWarning, stacklevel=3)
    scale = t.reshape(-1, *(1,) * (ratio.ndim - 1)) if scaled else 1
    name = "t·" * scaled + text_of(y)
    both = scale * difference, scale * difference_stderr
    return Comparison(first.name, second.name, name, t, *both, ratio, ratio_stderr)
