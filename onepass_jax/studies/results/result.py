"""A study's results: as a table, a plot, a data frame or a file."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onepass_jax.core.errors import InputError
from onepass_jax.core.files import PathLike
from onepass_jax.methods.reference import trace
from onepass_jax.studies.engine import hosts
from onepass_jax.studies.results import comparison, exports, figures, quantities, storage, summary
from onepass_jax.studies.results.records import MethodResult, Recorded

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StudyResult:
    """What `study` returns. `result[name]` is a method's `MethodResult`.

    Attributes:
        problem: The problem's name.
        runs: How many runs each method had.
        batch_size: The examples in a step, unless a method has its own.
        level: Of the confidence intervals.
        optimum: The w* that errors are measured from, shaped like the parameters.
            None if it is unknown.
        efficient_covariance: H⁻¹GH⁻¹. Without covariances its diagonal, and without w* None.
        methods: The `MethodResult`s by name.
        provenance: How it was made: the `key` as numbers and its `key_impl`, the `versions` of
            the libraries, the `dtype`, the `platform`, the kind of `device` and how many `devices`.
            Empty in a result that was saved before these were kept.
        left_out: Why the default methods lack `"newton"` or `"batch"`, by name.

    Examples:
        >>> import jax, onepass_jax as op
        >>> problem = op.problems.gaussian_mean()
        >>> result = op.study(problem, ["sgd"], steps=1000, key=jax.random.key(0))
        >>> result.estimates["sgd"].shape, int(result["sgd"].t[-1])
        ((256, 1), 1000)
    """

    problem: str
    runs: int
    batch_size: int
    level: float
    optimum: Any
    efficient_covariance: Recorded
    methods: Mapping[str, MethodResult]
    provenance: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)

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
    def efficient_limit(self) -> float:
        """tr H⁻¹GH⁻¹."""
        if self.efficient_covariance is None:
            raise InputError(f"{self.problem} has no efficient limit, as its optimum is unknown.")
        return trace(self.efficient_covariance)

    @property
    def estimates(self) -> dict[str, Any]:
        """Each method's final estimates, with the runs first: the average where there is one."""
        return {name: method.estimates for name, method in self.methods.items()}

    @property
    def passed(self) -> bool:
        """Whether there is a verdict, and every verdict is a pass."""
        return {method.verdict for method in self.methods.values()} - {None} == {"pass"}

    def summary(self) -> exports.StudyTable:
        """A row for each method, as text. It has `to_pandas`, `to_latex` and `to_markdown`."""
        limit = None if self.efficient_covariance is None else self.efficient_limit
        return summary.table(
            self.problem, self.runs, limit, list(self.methods.values()), self.left_out
        )

    def compare(
        self, first: str, second: str, y: quantities.Name | None = None, *, scaled: bool = False
    ) -> comparison.Comparison:
        """The difference and the ratio of two methods, with the errors of paired runs.

        Args:
            first: A method's name.
            second: Another's.
            y: `"squared_error"`, `"excess_risk"` or a metric's name. The default is the first that
                the study recorded.
            scaled: Whether to multiply the difference by t, as the study's table does.
        """
        y = y or quantities.default_name(self[first])
        return comparison.compare(self[first], self[second], y, scaled)

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        y: quantities.Name | None = None,
        x: str = "t",
        methods: str | Sequence[str] | None = None,
        scaled: bool | None = None,
        t: int | None = None,
        quantiles: tuple[float, float] | None = None,
    ) -> "Axes":
        """Draw an error or a metric, with 95% bands, the forecasts and the limits.

        The squared bias and the variance have no band, and nor has a method that diverged. Past
        seven methods, a sweep runs from light to dark, and the legend stands beside the axes.

        Args:
            ax: Where to draw. The default is a new figure.
            y: `"squared_error"`, `"excess_risk"`, `"squared_bias"`, `"variance"` or a metric's
                name; `(name, index)` picks from an array. The default is t·MSE or, if the optimum
                is unknown, the first metric.
            x: `"t"`, `"step"` or a swept hyperparameter. A method without it is drawn as a level.
            methods: The names of those to draw, or of their sweeps.
            scaled: Whether to multiply by t. A `y` that is named is by default not.
            t: The record to draw against a hyperparameter. The default is each method's last.
            quantiles: Draw the median run between these two, not the mean in its band.
        """
        chosen = quantities.chosen(self.methods, methods)
        if scaled is None:
            scaled = y is None and self.optimum is not None
        view = figures.View(y or quantities.default_name(chosen[0]), x, scaled, t, quantiles)
        return figures.curves(self, chosen, view, ax)

    def plot_coverage(self, ax: "Axes | None" = None, *, parameter: int = 0) -> "Axes":
        """Draw how often the intervals for one flattened parameter cover it, against t."""
        return figures.coverage(self, parameter, ax)

    def plot_length(self, ax: "Axes | None" = None, *, parameter: int = 0) -> "Axes":
        """Draw their mean length against t, over that of the interval from the true H⁻¹GH⁻¹."""
        return figures.length(self, parameter, ax)

    def plot_qq(self, ax: "Axes | None" = None, *, parameter: int = 0) -> "Axes":
        """Draw the final errors, each over its predicted sd, against normal quantiles."""
        return figures.qq(self, parameter, ax)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each method and record, and a column for each hyperparameter and metric.

        It needs the extra `pandas`.
        """
        return exports.frame(list(self.methods.values()))

    def to_xarray(self) -> "xr.Dataset":
        """The errors and metrics by `optimizer`, each swept hyperparameter, and `t`.

        A sweep is one `optimizer`. What was not run or recorded is NaN, but a method is repeated
        along a hyperparameter that it does not have.

        It needs the extra `xarray`.
        """
        attributes = {"problem": self.problem, "runs": self.runs, **self.provenance}
        return exports.dataset(list(self.methods.values()), attributes)

    def save(self, path: PathLike) -> None:
        """Write everything to one file, atomically. Of several hosts, only the first writes.

        The file is an archive of the kind `study result`. Its metadata is the tree of the result's
        fields, in which each container or array is `{"dict" | "list" | "tuple" | "array":
        contents}`.
        """
        if hosts.is_first_process():
            storage.save(path, self)

    @classmethod
    def load(cls, path: PathLike) -> "StudyResult":
        """Read what `save` wrote. Parameters held in a class come back in a dict."""
        return cls(**storage.load(path))
