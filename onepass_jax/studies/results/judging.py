"""Holds what a method's runs measured against its forecast, its exact curve and its claim.

A run has diverged if it is not finite, or if it ends with |u|² > |u₀|² + tr S while the error is
still growing. Otherwise it must be a thousand times as far out as is typical, and either have
stayed there since T/4 or exceed 100·runs times the mean error. So heavy-tailed noise is no
divergence.

In float32, steps smaller than the spacing s of the numbers near w* are lost: the running mean of
N(1000, 1) has twice its true error at 10⁵ steps. Rounding is blamed for an error that is over 5%
above theory's, if a variance of s²/12 a step can explain it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.forecasts import Forecast
from onepass_jax.forecasts.extrapolation import Extrapolation
from onepass_jax.methods.reference import Reference, trace
from onepass_jax.methods.run_counts import gaussian_spread
from onepass_jax.problems.parameters import flatten
from onepass_jax.problems.truth import Truth
from onepass_jax.studies import verdict
from onepass_jax.studies.plan import Plan
from onepass_jax.studies.predictions import Prediction, prospect
from onepass_jax.studies.results.records import MethodResult, at_records
from onepass_jax.studies.verdict import Z_99, Evidence, Verdict

_EXACT_SLACK, _APPROXIMATE_SLACK = 0.005, 0.10  # the relative errors of the two kinds of forecast
_HELD_FROM = 1000  # steps; in the first few, a sum of squares is too far from any assumed shape
_FAR_OUT = 1000  # times a typical squared error
_FALSE_ALARMS = 0.01  # the most that a stable method risks of being called diverged
_NO_NOISE = 1e-20  # of the squared size of w* and of the start's error
_HARMLESS_ROUNDING = 0.05  # as a share of the error
ROUNDING_REMEDY = "centre the data so that w* is near 0, or use float64 (JAX_ENABLE_X64=1)"
_MOST_BIAS = 0.05  # the share of the error beyond which a start may not be forgotten yet


def judged(
    result: MethodResult,
    finals: np.ndarray,
    plan: Plan,
    prediction: Prediction,
    reference: Reference,
    truth: Truth,
) -> MethodResult:
    """`finals` has each run's last estimate, flat."""
    found = prediction.extrapolation
    if found is not None:  # the batch optimum has no record before each run has an optimum
        found = found._replace(forecast=at_records(found.forecast, found.forecast.t >= result.t[0]))
    result = dataclasses.replace(
        result, forecast=found and found.forecast, no_forecast_because=prediction.why_not
    )
    start = np.sum((flatten(reference.problem.init) - truth.optimum) ** 2)
    v = reference.efficient_covariance
    claimed = v if plan.limit is None else plan.limit
    with np.errstate(all="ignore"):
        squares = np.sum((finals - truth.optimum) ** 2, axis=1)
    ceiling = start + trace(claimed)
    result = dataclasses.replace(result, diverged_runs=_diverged(result, squares, ceiling))
    # An estimated w* is itself off like a run of `optimum_samples` examples.
    offset = trace(v) * (1 + Z_99 * gaussian_spread(v)) if trace(v) else 0
    scale = start + truth.optimum @ truth.optimum
    has_noise = trace(v) > _NO_NOISE * scale
    # Rounding keeps a run from w* itself, but must not excuse an error as large as the noise's.
    unreachable = np.minimum(1e-10 * scale, 0.01 * trace(v) / result.t if has_noise else np.inf)
    rounding = _rounding_variance(result, reference, truth)
    harmless = np.minimum(rounding, _HARMLESS_ROUNDING * result.squared_error)
    floor = offset / truth.optimum_samples + unreachable + harmless
    if found is not None:
        follows = _follows(result, found.forecast, floor, truth)
        result = dataclasses.replace(result, follows_forecast=follows)
        # Heavy tails keep runs short of an exact forecast, which is right all the same.
        found = found if follows or (follows is None and found.forecast.exact) else None

    may_round = has_noise and plan.method is not None and not result.diverged
    if may_round and (why := _rounding(result, reference, truth, offset / truth.optimum_samples)):
        return dataclasses.replace(
            result,
            verdict=None if plan.rate is None and result.exact is None else "not-yet",
            reason=why,
            follows_forecast=False if result.follows_forecast is False else None,
        )

    runs = len(squares)
    if result.diverged:
        outcome = verdict.judge(
            Evidence(runs, result.diverged, math.inf, math.inf, math.inf, math.inf)
        )
    elif plan.rate is not None:
        if plan.limit is None and found and found.forecast.limit and trace(v):
            limit = v * found.forecast.limit / trace(v)
            result = dataclasses.replace(result, limit_covariance=limit)
        outcome = _of_claim(result, plan, found, offset, floor, truth)
    elif result.exact is not None:
        outcome = _of_exact_curve(result, result.exact.squared_error, floor, ceiling)
    else:
        return result
    return dataclasses.replace(result, verdict=outcome.outcome, reason=outcome.reason)


def judged_without_optimum(result: MethodResult) -> MethodResult:
    """With no distance to judge by, only a run that is not finite has diverged."""
    if not result.diverged:
        return result
    reason = f"{result.diverged:,} of {len(result.diverged_runs):,} runs diverged"
    return dataclasses.replace(result, verdict="fail", reason=reason)


def _diverged(result: MethodResult, squares: np.ndarray, ceiling: float) -> np.ndarray:
    """A run beyond the ceiling has diverged, unless that is how a stable gain spreads them."""
    quarter = _record_near(result, 1 / 4)
    curves = [each.squared_error for each in (result.exact, result.forecast) if each is not None]
    curves = [curve for curve in curves if not np.isnan(curve[quarter])]
    late = result.errors["squared_error"].values[quarter:]  # of the first runs only
    late = np.nan_to_num(late, nan=np.inf, posinf=np.inf)
    if curves:
        early, last = curves[0][quarter], curves[0][-1]
    else:  # not the mean, which one large example can double
        early, last = np.quantile(late[[0, -1]], 0.9, axis=1, method="higher")
    is_growing = not last <= 2 * early or not np.isfinite(last)
    if is_growing and not (result.forecast is not None and result.forecast.stable):
        return ~(squares <= ceiling)
    typical = np.median(np.nan_to_num(squares, nan=np.inf))
    is_exact = result.exact is not None or (result.forecast is not None and result.forecast.exact)
    # Near the largest stable gain, an exact curve's own runs have tails that heavy.
    far = _FAR_OUT * (min(last, 100 * ceiling) + ceiling if is_exact else min(typical, ceiling))
    far = max(ceiling, far)

    # Heavy-tailed noise also throws runs that far, but they come back, and Markov's inequality
    # bounds how far any goes. Its mean is taken from the runs that end near w*.
    settled = late[:, late[-1] <= ceiling]
    mean = settled.mean() if settled.size else 0.0
    mean = min(max(mean, last if curves else 0.0), 100 * ceiling)
    stays_out = np.zeros(len(squares), bool)
    stays_out[: late.shape[1]] = (late > far).all(axis=0) & (late[-1] >= late[0] / 2)
    return stays_out | ~(squares <= max(far, len(squares) * mean / _FALSE_ALARMS))


def _spacing(reference: Reference, truth: Truth) -> tuple[np.ndarray, np.dtype]:
    """Of the floats near each coordinate of w*; and the coarsest of the parameters' dtypes."""
    leaves = jax.tree.leaves(reference.problem.init)
    kinds = [jnp.finfo(jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
    eps = np.repeat([float(kind.eps) for kind in kinds], [leaf.size for leaf in leaves])
    spacing = np.ldexp(eps, np.frexp(truth.optimum)[1] - 1) * (truth.optimum != 0)
    return spacing, max(kinds, key=lambda kind: float(kind.eps)).dtype


def _rounding_variance(result: MethodResult, reference: Reference, truth: Truth) -> np.ndarray:
    """The most that the rounding of the parameters adds to the squared error, at each record.

    Each step rounds them to the spacing s of the floats near w*, which adds a variance of s²/12.
    At worst, a method forgets none of that.
    """
    return result.t / result.batch_size * np.sum(_spacing(reference, truth)[0] ** 2) / 12


def _rounding(result: MethodResult, reference: Reference, truth: Truth, slack: float) -> str:
    """Name the rounding of the parameters, if it can explain an error that is above theory's."""
    t, curve = float(result.t[-1]), result.exact or result.forecast
    if curve is not None:
        expected = curve.squared_error[-1]
    else:
        expected = (result.limit or trace(reference.efficient_covariance)) / t**result.rate
    most = _rounding_variance(result, reference, truth)[-1]
    excess = result.squared_error[-1] - expected - slack - Z_99 * result.squared_error_stderr[-1]
    if not _HARMLESS_ROUNDING * expected < excess <= most:
        return ""
    spacing, dtype = _spacing(reference, truth)
    return (
        f"{dtype} rounding can explain an error {result.squared_error[-1] / expected:.3g} times "
        f"theory's, as numbers near w* are {spacing.max():.2g} apart: {ROUNDING_REMEDY}"
    )


def _follows(
    result: MethodResult, forecast: Forecast, floor: np.ndarray, truth: Truth
) -> bool | None:
    """Both errors are held to it, as a flat direction may be all of one and none of the other."""
    relative = _EXACT_SLACK if forecast.exact else _APPROXIMATE_SLACK + forecast.uncertainty
    first = 0 if forecast.exact else min(_HELD_FROM * forecast.batch_size, forecast.t[-1])
    is_held = (forecast.t >= first) & ~np.isnan(forecast.squared_error)
    answers, runs = set(), len(result.diverged_runs)
    for name, unit in (("squared_error", 1.0), ("excess_risk", abs(trace(truth.hessian)) / 2)):
        curve = getattr(forecast, name)
        slack = unit * floor + (relative + Z_99 * truth.limit_stderr) * curve
        arrays = getattr(result, name), getattr(result, f"{name}_stderr"), _spread(result, name)
        mean, stderr, spread, curve, slack = (x[is_held] for x in (*arrays, curve, slack))
        answers.add(verdict.compare(mean, stderr, spread, runs, curve, slack).follows)
    return False if False in answers else None if None in answers else True


def _of_exact_curve(
    result: MethodResult, curve: np.ndarray, floor: np.ndarray, ceiling: float
) -> Verdict:
    mean, stderr = result.squared_error, result.squared_error_stderr
    spread, runs = _spread(result, "squared_error"), len(result.diverged_runs)
    found = verdict.compare(mean, stderr, spread, runs, curve, floor + _EXACT_SLACK * curve)
    if not curve.max() <= 100 * ceiling:  # after a blow-up, runs too rare to be seen carry the mean
        is_short = found.departs & (mean < curve) & (np.argmax(curve) < len(curve) - 1)
        is_short &= curve[-1] < curve.max() / 100
        found = verdict.Comparison(found.departs & ~is_short, found.unclear | is_short)
    return verdict.judge_curve(result.t, mean, stderr, curve, found)


def _of_claim(
    result: MethodResult,
    plan: Plan,
    found: Extrapolation | None,
    offset: float,
    floor: np.ndarray,
    truth: Truth,
) -> Verdict:
    limit, runs = result.limit_covariance, len(result.diverged_runs)
    if limit is None:
        return Verdict("not-yet", "a rate alone is judged by a forecast's limit, and there is none")
    size = trace(limit)
    to_ratio = result.t.astype(float) ** result.rate / size
    ratio, last = to_ratio * result.squared_error, result.variances[-1]
    if result.covariance is not None:
        last = result.covariance[-1]
    tau = gaussian_spread(limit)
    if not plan.knows_shape and 0 < trace(last) < np.inf:
        tau = max(tau, gaussian_spread(last))
    bias = np.sum(result.bias[-1] ** 2 - 9 * result.bias_stderr[-1] ** 2)
    spread = _spread(result, "squared_error")[-1]
    plain_stderr = spread * result.squared_error[-1] / math.sqrt(runs)
    evidence = Evidence(
        runs=runs,
        diverged=0,
        mean=ratio[-1],
        early_mean=ratio[_record_near(result, 1 / 4)],
        sd=spread * ratio[-1],
        tau=tau,
        limit_stderr=truth.limit_stderr,
        optimum_slack=to_ratio[-1] * offset / truth.optimum_samples,
        exact_mean=None if result.exact is None else to_ratio[-1] * result.exact.squared_error[-1],
        transient=plan.transient
        or bias > _MOST_BIAS * result.squared_error[-1]
        or result.t[-1] < 16 * result.t[0],
        drift=np.abs(ratio[_record_near(result, 1 / 16) :] - ratio[-1]).max(),
        prospect=found and prospect(found, result.rate, size, Z_99 * truth.limit_stderr),
        shrinkage=result.squared_error_stderr[-1] / plain_stderr
        if 0 < plain_stderr < np.inf
        else 1,
        exact_slack=to_ratio[-1] * floor[-1] + _EXACT_SLACK * ratio[-1],
    )
    return verdict.judge(evidence)


def _spread(result: MethodResult, name: str) -> np.ndarray:
    """The sd of an error over its mean, which tells heavy tails. No control variate enters it."""
    plain = result.errors[name]
    with np.errstate(all="ignore"):
        spread = plain.stderr * math.sqrt(len(result.diverged_runs)) / plain.mean
    return np.where(plain.mean > 0, spread, 0)


def _record_near(result: MethodResult, share: float) -> int:
    return int(np.argmin(np.abs(result.t - share * result.t[-1])))
