"""Does t·E|u|² reach the predicted tr S? docs/studies.md states the rule and its error rates."""

import math
from typing import Literal, NamedTuple

import numpy as np

Outcome = Literal["pass", "fail", "not-yet"]

Z_99 = 2.58
_TOLERANCE = 0.10
_EARLY_TOLERANCE = 0.15
_HEAVY_TAILS = 1.5
_CLOSING_IN = 0.75
_RUNS_PER_TAU_SQUARED = 4000
_EXACT_CURVE_STDERRS = 5


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str


class Evidence(NamedTuple):
    """Of the ratio z = t|u|²/tr S over the runs, at the horizon T and at T/4."""

    runs: int
    diverged: int
    mean: float
    early_mean: float
    sd: float
    tau: float  # what sd/mean would be if the errors were Gaussian
    limit_stderr: float = 0.0  # relative, where S is estimated
    optimum_slack: float = 0.0  # how much an estimated w* may add to the mean
    exact_mean: float | None = None
    transient: bool = False  # theory itself says that T is too early


def gaussian_spread(limit: np.ndarray) -> float:
    """τ: the sd of |u|² over its mean, for Gaussian errors of covariance S."""
    return math.sqrt(2 * np.sum(limit**2)) / float(np.trace(limit))


def runs_needed(tau: float) -> int:
    return math.ceil(_RUNS_PER_TAU_SQUARED * tau**2 - 1e-6)


def judge(evidence: Evidence) -> Verdict:
    runs, diverged, mean, early_mean, sd, tau = evidence[:6]
    if diverged:
        return Verdict("fail", f"{diverged:,} of {runs:,} runs diverged")
    if _leaves_exact_curve(evidence):
        return Verdict("fail", f"the exact curve has a ratio of {evidence.exact_mean:.3g} here")

    stderr = math.hypot(sd / math.sqrt(runs), mean * evidence.limit_stderr)
    margin = Z_99 * stderr + evidence.optimum_slack
    gap, early_gap = abs(mean - 1), abs(early_mean - 1)
    heavy_tails = not sd <= _HEAVY_TAILS * tau * mean
    if gap + margin <= _TOLERANCE and early_gap <= _EARLY_TOLERANCE and not heavy_tails:
        return Verdict("pass", "")
    if gap - margin > _TOLERANCE and gap > _CLOSING_IN * early_gap and not evidence.transient:
        return Verdict("fail", f"the ratio is {mean:.3g} and is not closing in on 1")

    if runs < runs_needed(tau) and gap - margin <= _TOLERANCE:
        return Verdict("not-yet", f"too few runs: use at least {runs_needed(tau):,}")
    if heavy_tails:
        return Verdict("not-yet", "heavy tails: a few runs carry the mean; use more steps")
    if Z_99 * evidence.limit_stderr + evidence.optimum_slack > _TOLERANCE / 2:
        return Verdict("not-yet", "w*, H and G are too uncertain: give the problem more samples")
    return Verdict(
        "not-yet",
        f"a transient: the ratio went from {early_mean:.3g} to {mean:.3g}; use more steps",
    )


def _leaves_exact_curve(evidence: Evidence) -> bool:
    """With heavy tails the runs may rightly fall short of the curve, so those are not judged."""
    exact, mean, sd = evidence.exact_mean, evidence.mean, evidence.sd
    if exact is None or not math.isfinite(exact) or not sd <= _HEAVY_TAILS * evidence.tau * mean:
        return False
    stderr = max(sd, evidence.tau * exact) / math.sqrt(evidence.runs)
    return abs(mean - exact) > _EXACT_CURVE_STDERRS * stderr
