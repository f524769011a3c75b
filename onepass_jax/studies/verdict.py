"""Does E|u|² reach the claimed tr S·t^−rate? docs/studies.md states the rule."""

import math
from typing import Literal, NamedTuple

import numpy as np

from onepass_jax.methods.run_counts import runs_needed

Outcome = Literal["pass", "fail", "not-yet"]

Z_99 = 2.58
TOLERANCE = 0.10
_EARLY_TOLERANCE = 0.15
_HEAVY_TAILS = 1.5
_CURVE_STDERRS = 5  # some forty records are looked at, and a mean of squares is skewed
_FEWEST_RUNS = 30  # with fewer, a standard error is itself too unsure to hold against a curve
_FLAT = 0.15  # of its gap, that a ratio which is off may move while t grows 16-fold
_WIDEST_GAUSSIAN = math.sqrt(2)  # τ in one dimension


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str


class Prospect(NamedTuple):
    """What a forecast that the runs follow says about a claim."""

    refutation: str = ""  # set if it tends to something else
    steps_needed: float | None = None  # for a pass; infinite if the forecast ends before that
    last_ratio: float = 1.0  # at the forecast's far end


class Evidence(NamedTuple):
    """Of the ratio z = t^rate·|u|²/tr S over the runs, at the horizon T and at T/4."""

    runs: int
    diverged: int
    mean: float
    early_mean: float
    sd: float
    tau: float  # what sd/mean would be if the errors were Gaussian
    limit_stderr: float = 0.0  # relative, where S is estimated
    optimum_slack: float = 0.0  # how much an estimated w* may add to the mean
    exact_mean: float | None = None
    transient: bool = False  # T is too early for theory, or the start is not yet forgotten
    drift: float = 0.0  # the most that the mean ratio differs from `mean`, from T/16 on
    prospect: Prospect | None = None
    shrinkage: float = 1.0  # the standard error of `mean`, over that of a plain mean
    exact_slack: float = 0.0  # how far `exact_mean` may itself be off


def judge(evidence: Evidence) -> Verdict:
    runs, diverged, mean, early_mean, sd, tau = evidence[:6]
    prospect = evidence.prospect
    if diverged:
        return Verdict("fail", f"{diverged:,} of {runs:,} runs diverged")
    if _leaves_exact_curve(evidence):
        return Verdict("fail", f"the exact curve has a ratio of {evidence.exact_mean:.3g} here")
    if prospect is not None and prospect.refutation:
        return Verdict("fail", prospect.refutation)

    noise = evidence.shrinkage * sd / math.sqrt(runs)
    stderr = math.hypot(noise, mean * evidence.limit_stderr)
    margin = Z_99 * stderr + evidence.optimum_slack
    gap, early_gap = abs(mean - 1), abs(early_mean - 1)
    heavy_tails = not sd <= _HEAVY_TAILS * tau * mean
    only_crosses = prospect is not None and abs(prospect.last_ratio - 1) > TOLERANCE + margin
    is_near = gap + margin <= TOLERANCE and early_gap <= _EARLY_TOLERANCE
    if is_near and not heavy_tails and not only_crosses:
        return Verdict("pass", "")
    is_off = gap - margin > TOLERANCE
    if prospect is None or prospect.steps_needed is None:
        # Without a forecast, only an error that has stopped changing is surely no transient.
        drift = max(evidence.drift, abs(mean - early_mean))
        is_flat = drift <= min(_FLAT * gap + Z_99 * math.sqrt(2) * noise, gap / 3)
        if is_off and is_flat and not evidence.transient and not heavy_tails:
            return Verdict("fail", f"the ratio is {mean:.3g} and is not closing in on 1")
    elif is_off or only_crosses or early_gap - margin > _EARLY_TOLERANCE:
        return Verdict("not-yet", _what_is_needed(prospect))

    if runs < (needed := runs_needed(evidence.shrinkage * tau)) and not is_off:
        return Verdict("not-yet", f"too few runs: use at least {needed:,}")
    if heavy_tails:
        return Verdict("not-yet", "heavy tails: a few runs carry the mean; use more steps")
    if Z_99 * evidence.limit_stderr + evidence.optimum_slack > TOLERANCE / 2:
        return Verdict("not-yet", "w*, H and G are too uncertain: give the problem more samples")
    if prospect is not None and prospect.steps_needed is not None:
        return Verdict("not-yet", _what_is_needed(prospect))
    return Verdict(
        "not-yet",
        f"perhaps a transient: the ratio went from {early_mean:.3g} to {mean:.3g}; use more steps",
    )


class Comparison(NamedTuple):
    """Of the runs' mean squared error with a curve, at each record."""

    departs: np.ndarray
    unclear: np.ndarray  # the runs fall short of it, but heavy tails or few runs would do that

    @property
    def follows(self) -> bool | None:
        return False if self.departs.any() else None if self.unclear.any() else True


def compare(
    mean: np.ndarray,
    stderr: np.ndarray,
    spread: np.ndarray,
    runs: int,
    curve: np.ndarray,
    slack: np.ndarray,
) -> Comparison:
    """`spread` is the runs' sd over their mean, and `slack` the curve's own absolute error."""
    with np.errstate(all="ignore"):
        # A mean that is low by chance has a low standard error too.
        error = stderr * np.clip(np.nan_to_num(curve / mean), 1, 1.5)
        is_apart = ~(np.abs(mean - curve) <= _CURVE_STDERRS * error + slack)
        is_heavy = spread > _HEAVY_TAILS * _WIDEST_GAUSSIAN
    unclear = (is_apart & is_heavy & (mean < curve)) | (runs < _FEWEST_RUNS)
    return Comparison(is_apart & ~unclear, unclear)


def judge_curve(
    t: np.ndarray, mean: np.ndarray, stderr: np.ndarray, curve: np.ndarray, found: Comparison
) -> Verdict:
    """Of the claim that the runs follow an exact curve."""
    if found.departs.any():
        at = np.flatnonzero(found.departs)[-1]
        values = f"the MSE is {mean[at]:.4g}, and the exact curve has {curve[at]:.4g}"
        return Verdict("fail", f"at t = {t[at]:,} {values}")
    if found.unclear[-1] or not Z_99 * stderr[-1] <= TOLERANCE * max(mean[-1], curve[-1]):
        return Verdict("not-yet", "too few runs to hold against the exact curve")
    return Verdict("pass", "")


def _what_is_needed(prospect: Prospect) -> str:
    if prospect.steps_needed is None or math.isinf(prospect.steps_needed):
        return f"the forecast's ratio is still {prospect.last_ratio:.3g} at 2³¹ steps"
    if not prospect.steps_needed:
        return "the runs are too noisy: use more of them"
    scale = 10 ** max(0, math.floor(math.log10(prospect.steps_needed)) - 1)
    return f"a transient: it needs about {math.ceil(prospect.steps_needed / scale) * scale:,} steps"


def _leaves_exact_curve(evidence: Evidence) -> bool:
    """With heavy tails the runs may rightly fall short of the curve, so those are not judged."""
    exact, mean, sd = evidence.exact_mean, evidence.mean, evidence.sd
    if exact is None or not math.isfinite(exact) or not sd <= _HEAVY_TAILS * evidence.tau * mean:
        return False
    stderr = evidence.shrinkage * max(sd, evidence.tau * exact) / math.sqrt(evidence.runs)
    return abs(mean - exact) > _CURVE_STDERRS * stderr + evidence.exact_slack
