"""How uncertain each step of an approximate forecast is, and why some cannot be trusted."""

from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.moments import Errors

MOST_UNCERTAINTY = 0.12  # a little over the 10% aimed at, as the second closure is an extreme
NO_ERROR = 1e-16  # times a typical squared error: float64 cannot tell less from 0


class Check(NamedTuple):
    """One way to find a forecast wrong.

    Attributes:
        gap: At each step, how far it finds the forecast off, relatively.
        finding: What a large gap shows, as a clause in which `{}` stands for the gap.
    """

    gap: np.ndarray
    finding: str


def relative_gap(one: Errors, other: Errors, floor: Errors) -> np.ndarray:
    """The largest over the quantities. Errors below `floor` are rounding, and count as none."""
    with np.errstate(all="ignore"):
        ratios = [
            (getattr(other, name) + getattr(floor, name))
            / (getattr(one, name) + getattr(floor, name))
            for name in ("squared_error", "excess_risk")
        ]
        # The bias and the variance are parts of the squared error, and are held to shares of it.
        split = abs(other.squared_bias - one.squared_bias) / (one.squared_error + floor.variance)
        gaps = [*(np.maximum(ratio, 1 / ratio) - 1 for ratio in ratios), split]
    return np.nan_to_num(np.max(gaps, axis=0), nan=np.inf, posinf=np.inf)


def masked(errors: Errors, uncertainty: np.ndarray, reason: str | None) -> Errors:
    """With NaN at the steps that cannot be trusted. If the last is one, it raises."""
    if uncertainty[-1] > MOST_UNCERTAINTY:
        raise InputError(f"{reason} Ask for other steps, or measure it with op.study.")
    return Errors(*np.where(uncertainty <= MOST_UNCERTAINTY, errors, np.nan))


def combined(t: np.ndarray, checks: list[Check]) -> tuple[np.ndarray, str | None]:
    """The uncertainty at each of the increasing `t`, and why it is too large wherever it is."""
    gaps = np.array([np.zeros(len(t)), *(check.gap for check in checks)])
    uncertainty = gaps.max(axis=0)
    untrusted = np.flatnonzero(uncertainty > MOST_UNCERTAINTY)
    if not len(untrusted):
        return uncertainty, None
    first, last = untrusted[[0, -1]]
    where = f"at t = {t[last]:,}"
    if first < last:
        where = f"at {len(untrusted):,} steps from t = {t[first]:,} to {t[last]:,}"
    gap = uncertainty[last]
    finding = checks[int(np.argmax(gaps[:, last])) - 1].finding
    finding = finding.format(f"{gap:.0%}" if gap < 9 else "a factor of over ten")
    return uncertainty, f"No forecast can be trusted {where}: {finding}."
