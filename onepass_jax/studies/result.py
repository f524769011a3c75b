"""A study's results: as a table, a plot, a data frame or a file."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from onepass_jax.core.files import PathLike
from onepass_jax.core.tables import Table
from onepass_jax.studies import storage
from onepass_jax.studies.records import MethodResult

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StudyResult:
    """What `study` returns. `result[name]` is a method's `MethodResult`.

    Attributes:
        problem: The problem's name.
        runs: How many runs each method had.
        batch_size: The examples in a step.
        efficient_limit: tr H⁻¹GH⁻¹.
        methods: The `MethodResult`s by name.

    Examples:
        >>> import jax, onepass_jax as op
        >>> result = op.study(op.problems.gaussian_mean(), ["sgd"], steps=40, key=jax.random.key(0))
        >>> result.estimates["sgd"].shape, int(result["sgd"].t[-1])
        ((8064, 1), 40)
    """

    problem: str
    runs: int
    batch_size: int
    efficient_limit: float
    methods: Mapping[str, MethodResult]

    def __getitem__(self, name: str) -> MethodResult:
        if name not in self.methods:
            raise KeyError(f"No method {name!r} in this study. It has {list(self.methods)}.")
        return self.methods[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.methods)

    def __len__(self) -> int:
        return len(self.methods)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def estimates(self) -> dict[str, Any]:
        """Each method's final estimates, with the runs first: the average where there is one."""
        return {name: method.estimates for name, method in self.methods.items()}

    @property
    def passed(self) -> bool:
        """Whether there is a verdict, and every verdict is a pass."""
        return {method.verdict for method in self.methods.values()} - {None} == {"pass"}

    def summary(self) -> Table:
        """A row for each method, as text that a notebook renders as a table."""
        rows = [["method", "t", "t·MSE", "stderr", "exact", "limit", "ratio", "verdict"]]
        for method in self.methods.values():
            exact = method.t[-1] * method.exact.squared_error[-1] if method.exact else None
            verdict = ": ".join(filter(None, [method.verdict or "-", method.reason]))
            rows.append(
                [
                    method.name,
                    f"{method.t[-1]:,}",
                    _number(method.measured),
                    _number(method.stderr, digits=2),
                    _number(exact),
                    _number(method.limit),
                    _number(method.measured / method.limit if method.limit else None),
                    verdict,
                ]
            )
        title = f"{self.problem}: {self.runs:,} runs, tr H⁻¹GH⁻¹ = {_number(self.efficient_limit)}"
        return Table.of(title, rows, text=(0, 7))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw t·MSE against t, with 95% bands, the exact curves and the limits."""
        from onepass_jax.plots.rates import Rate, plot_rates  # matplotlib is slow to import

        rates = [
            Rate(
                label=method.name,
                t=method.t,
                squared_error=method.squared_error,
                stderr=method.squared_error_stderr,
                exact=method.exact.squared_error if method.exact else None,
                limit=method.limit,
            )
            for method in self.methods.values()
        ]
        return plot_rates(rates, efficient_limit=self.efficient_limit, title=self.problem, ax=ax)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each method and record, and a column for each swept hyperparameter."""
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError("to_pandas() needs pandas. Run: pip install pandas") from error

        def frame(method: MethodResult) -> "pd.DataFrame":
            measured = {
                "t": method.t,
                "squared_error": method.squared_error,
                "squared_error_stderr": method.squared_error_stderr,
                "excess_risk": method.excess_risk,
                "excess_risk_stderr": method.excess_risk_stderr,
                "squared_bias": np.sum(method.bias**2, axis=1),
                "variance": np.trace(method.covariance, axis1=1, axis2=2),
                "nonfinite": method.nonfinite,
                "exact": method.exact.squared_error if method.exact else np.nan,
                "limit": method.limit or np.nan,
                "verdict": method.verdict,
            }
            swept = {
                f"{name}_setting" if name in (*measured, "method") else name: value
                for name, value in method.hyperparameters.items()
            }
            return pd.DataFrame({"method": method.name, **swept, **measured})

        return pd.concat(map(frame, self.methods.values()), ignore_index=True)

    def save(self, path: PathLike) -> None:
        """Write everything to one file, atomically. `StudyResult.load` reads it."""
        storage.save(path, self)

    @classmethod
    def load(cls, path: PathLike) -> "StudyResult":
        """Read what `save` wrote. Parameters held in a class come back in a dict."""
        return cls(**storage.load(path))


def _number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "-"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
