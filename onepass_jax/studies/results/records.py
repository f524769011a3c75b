"""What a study measured for one method, and its verdict."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from onepass_jax import theory
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts import Forecast
from onepass_jax.methods.reference import diagonal_of, trace
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import unflatten
from onepass_jax.studies.engine.measuring.metrics import Gauge
from onepass_jax.studies.engine.measuring.statistics import Tally
from onepass_jax.studies.plan import Plan
from onepass_jax.studies.results.controlled import Controls
from onepass_jax.studies.results.metric import Metric
from onepass_jax.studies.verdict import Outcome

# An array that only some kinds of study leave as None, so that users of the others need no check.
Recorded: TypeAlias = np.ndarray | Any
Holder = TypeVar("Holder", Forecast, Metric)

_BY_RECORD = (
    *("t", "squared_error", "squared_error_stderr", "excess_risk", "excess_risk_stderr", "bias"),
    *("bias_stderr", "covariance", "variances", "nonfinite", "coverage", "interval_length"),
    "interval_length_stderr",
)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MethodResult:
    """One method's error u = w − w*, over the runs. Arrays have a row for each of `t`.

    No run is ever dropped: where one is not finite, the means are infinite. If the optimum is
    unknown there is no error, and all that is said of u is None.

    Attributes:
        name: The method's name in the study.
        hyperparameters: Its setting, if it is part of a sweep.
        t: The examples seen at each record.
        squared_error: The mean of |u|², sharpened by the control variates if there are any.
        squared_error_stderr: Its standard error.
        excess_risk: The mean of u'Hu/2: the excess risk on least squares, and to first order on
            other losses.
        excess_risk_stderr: Its standard error.
        bias: The mean of u, over the flattened parameters.
        bias_stderr: Its standard errors.
        covariance: The covariance matrix of u. None with `covariances=False`.
        nonfinite: How many runs held NaN or infinity.
        coverage: For a method from `op.inference`, the share of runs whose interval holds w*, by
            parameter. A run that has no interval yet does not cover. None for other methods.
        interval_length: The mean of upper − lower, by parameter.
        interval_length_stderr: Its standard errors.
        estimates: Each run's final estimate: a pytree like the parameters, with the runs first.
        diverged_runs: For each run, whether it ended not finite, or far beyond its start.
        limit_covariance: The predicted S, or None if there is no prediction. Without covariances,
            its diagonal.
        exact: The exact `theory.Curve`, or None if there is none.
        verdict: `"pass"`, `"fail"` or `"not-yet"`; None with no claim and no diverged run.
        reason: Why it is not a pass.
        engine: What took its steps: `"xla"` or `"fused"`.
        rate: The claimed power of 1/t.
        forecast: Its `Forecast` at each of `t`, or None. A network has a `NetworkForecast`.
        follows_forecast: Whether the runs are within their own error of it. None if there is no
            forecast, or heavy tails or too few runs leave that open.
        no_forecast_because: Why there is none.
        batch_size: The examples in its steps.
        variances: The variance of each flattened parameter.
        metrics: Each of the study's metrics by name, as a `Metric`.
        errors: `"squared_error"` and `"excess_risk"` as `Metric`s: the plain means, and each
            run's own value, for quantiles.
        controlled: The same two, with the luck of each run's draws taken off its value. Their
            means are `squared_error` and `excess_risk`. Empty without control variates.
        paths: The first `keep_paths` runs' estimates: a pytree like the parameters, with the runs
            first and the records second. None if none were kept.

    Examples:
        >>> import jax, onepass_jax as op
        >>> result = op.study(op.problems.gaussian_mean(), ["sgd"], steps=40, key=jax.random.key(0))
        >>> result["sgd"].limit, result["sgd"].diverged
        (1.0, 0)
    """

    name: str
    hyperparameters: Mapping[str, float]
    t: np.ndarray
    squared_error: Recorded
    squared_error_stderr: Recorded
    excess_risk: Recorded
    excess_risk_stderr: Recorded
    bias: Recorded
    bias_stderr: Recorded
    covariance: Recorded
    nonfinite: np.ndarray
    coverage: np.ndarray | None
    interval_length: np.ndarray | None
    interval_length_stderr: np.ndarray | None
    estimates: Any
    diverged_runs: np.ndarray
    limit_covariance: np.ndarray | None
    exact: theory.Curve | None
    verdict: Outcome | None
    reason: str
    engine: str = "xla"
    rate: float = 1.0
    forecast: Forecast | None = None
    follows_forecast: bool | None = None
    no_forecast_because: str = ""
    batch_size: int = 1
    variances: Recorded = None
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    errors: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    paths: Any = None
    controlled: Mapping[str, Metric] = dataclasses.field(default_factory=dict)

    @property
    def measured(self) -> float:
        """t·E|u|² at the horizon, with t to the power `rate`."""
        return self._scaled(self.squared_error)

    @property
    def stderr(self) -> float:
        """The standard error of `measured`."""
        return self._scaled(self.squared_error_stderr)

    @property
    def limit(self) -> float | None:
        """tr S, which `measured` should reach."""
        return None if self.limit_covariance is None else trace(self.limit_covariance)

    @property
    def squared_bias(self) -> Recorded:
        """|Eu|², as in a `Forecast`. It holds the runs' noise, `variance` over their number."""
        return None if self.bias is None else np.sum(self.bias**2, axis=1)

    @property
    def variance(self) -> Recorded:
        """The trace of Cov u, as in a `Forecast`."""
        return None if self.variances is None else np.sum(self.variances, axis=1)

    @property
    def diverged(self) -> int:
        """How many runs diverged."""
        return int(self.diverged_runs.sum())

    def _scaled(self, errors: np.ndarray | None) -> float:
        if errors is None:
            raise InputError(
                f"{self.name} has no error, as the optimum is unknown. "
                f"Read its metrics: {list(self.metrics)}."
            )
        return float(self.t[-1] ** self.rate * errors[-1])

    def __repr__(self) -> str:
        if self.squared_error is None:
            return f"<MethodResult {self.name!r}: {dict(self.metrics)}>"
        measured = f"{self.measured:.4g} ± {self.stderr:.2g}"
        scaled = "t·MSE" if self.rate == 1 else f"t^{self.rate:g}·MSE"
        return f"<MethodResult {self.name!r}: {scaled} = {measured}, verdict {self.verdict}>"


def method_result(
    plan: Plan,
    tally: Tally,
    problem: Problem,
    gauges: Mapping[str, Gauge],
    engine: str,
    controls: Controls | None,
) -> MethodResult:
    """The measurements, which `judging` completes."""
    steps, runs, nonfinite = np.array(plan.record_steps), tally.runs, tally.nonfinite["estimate"]
    early = int(np.argmin(np.abs(steps - steps[-1] // 4)))
    kept = 0
    if plan.build is None and nonfinite[:early].any():  # some runs had no optimum yet
        kept = np.flatnonzero(nonfinite[:early])[-1] + 1
    t = steps[kept:] * plan.batch_size

    def recorded(name: str, statistic: str) -> Recorded:
        if name not in tally.moments:
            return None
        with np.errstate(all="ignore"):
            array = getattr(tally.moments[name], statistic)[kept:]
        return np.where(np.isfinite(array), array, np.inf)

    def metric(name: str, shape: tuple[int, ...]) -> Metric:
        arrays = recorded(name, "mean"), recorded(name, "stderr"), runs.values[name][kept:]
        mean, stderr, values = (array.reshape(array.shape[:-1] + shape) for array in arrays)
        return Metric(t, mean, stderr, values, tally.nonfinite[name][kept:])

    errors: dict[str, Metric] = {
        name: metric(name, ()) for name in ("squared_error", "excess_risk") if name in runs.values
    }
    controlled = {name: controls.applied(x) for name, x in errors.items()} if controls else {}
    squared_error, excess_risk = map((errors | controlled).get, ("squared_error", "excess_risk"))
    spread = recorded("error", "covariance")
    is_full = spread is not None and spread.ndim == 3
    paths = runs.paths[kept:].swapaxes(0, 1)
    return MethodResult(
        name=plan.name,
        hyperparameters=dict(plan.hyperparameters),
        t=t,
        squared_error=squared_error and squared_error.mean,
        squared_error_stderr=squared_error and squared_error.stderr,
        excess_risk=excess_risk and excess_risk.mean,
        excess_risk_stderr=excess_risk and excess_risk.stderr,
        bias=recorded("error", "mean"),
        bias_stderr=recorded("error", "stderr"),
        covariance=spread if is_full else None,
        nonfinite=nonfinite[kept:],
        coverage=recorded("covered", "mean"),
        interval_length=recorded("length", "mean"),
        interval_length_stderr=recorded("length", "stderr"),
        estimates=unflatten(runs.finals, problem.init),
        diverged_runs=~np.isfinite(runs.finals).all(axis=1),
        limit_covariance=plan.limit,
        exact=plan.exact(problem, steps[kept:], plan.batch_size) if plan.exact else None,
        verdict=None,
        reason="",
        engine=engine,
        rate=1.0 if plan.rate is None else plan.rate,
        batch_size=plan.batch_size,
        variances=np.diagonal(spread, 0, 1, 2).copy() if is_full else spread,
        metrics={
            name: metric(f"metric {index}", gauge.shape)
            for index, (name, gauge) in enumerate(gauges.items())
        },
        errors=errors,
        controlled=controlled,
        paths=unflatten(paths, problem.init) if len(paths) else None,
    )


def as_asked(result: MethodResult, steps: Sequence[int] | None, covariances: bool) -> MethodResult:
    """Without what only the verdict needed: records at other steps, and a whole matrix S."""
    if not covariances and result.limit_covariance is not None:
        result = dataclasses.replace(result, limit_covariance=diagonal_of(result.limit_covariance))
    if steps is None:
        return result
    shown = np.isin(result.t // result.batch_size, steps)
    arrays = {name: getattr(result, name) for name in _BY_RECORD}
    return dataclasses.replace(
        result,
        **{name: array[shown] for name, array in arrays.items() if array is not None},
        exact=result.exact and theory.Curve(*(array[shown] for array in result.exact)),
        forecast=result.forecast and at_records(result.forecast, shown),
        metrics={name: at_records(each, shown) for name, each in result.metrics.items()},
        errors={name: at_records(each, shown) for name, each in result.errors.items()},
        controlled={name: at_records(each, shown) for name, each in result.controlled.items()},
        paths=jax.tree.map(lambda leaf: leaf[:, shown], result.paths),
    )


def at_records(holder: Holder, chosen: np.ndarray) -> Holder:
    arrays: dict[str, Any] = {
        k: x[chosen] for k, x in vars(holder).items() if isinstance(x, np.ndarray)
    }
    return dataclasses.replace(holder, **arrays)
