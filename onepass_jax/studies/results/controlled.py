"""Sharper means of the errors, by regression on the control variates of `engine/controls`."""

from typing import NamedTuple

import numpy as np
import scipy.special

from onepass_jax.studies.engine.measuring.statistics import Tally
from onepass_jax.studies.results.metric import Metric

FEWEST_CONTROLLED_RUNS = 64  # eight for each coefficient
_MOST_VARIANCE = 0.8  # of the plain mean's; a smaller gain may be chance
_LEAST_EIGENVALUE = 1e-5  # of the controls' correlations; below it lies float32's rounding
_FALSE_ALARMS = 1e-4  # the chance that a true w* is taken for a wrong one


class Controls(NamedTuple):
    """Of the draws that the methods of one batch size saw. Arrays have a row for each of `t`."""

    t: np.ndarray
    values: np.ndarray  # of the runs that are kept: (records, runs, controls)
    mean: np.ndarray  # over all the runs
    runs: int

    @classmethod
    def of(cls, t: np.ndarray, tally: Tally, bias_directions: np.ndarray) -> "Controls | None":
        """None if the gradients at w* do not have a mean of 0.

        A wrong w* adds as much to the controls as to the errors, so they would hide it.
        """
        influences = tally.runs.finals.astype(np.float64)
        runs, size = influences.shape
        if not np.isfinite(influences).all():
            return None
        spread = influences.std(axis=0, ddof=1)
        stderr = np.maximum(spread, 1e-4 * spread.max()) / np.sqrt(runs)  # 0 but for rounding
        critical = -scipy.special.stdtrit(runs - 1, _FALSE_ALARMS / (2 * size))
        if (np.abs(influences.mean(axis=0)) > critical * stderr).any():
            return None
        products, along = tally.runs.values["controls"], influences @ bias_directions
        # Each run's mean of the aᵢ is kept only at the last record, so the others get zeros.
        linear = np.zeros((*products.shape[:2], along.shape[1]))
        linear_mean = np.zeros((len(t), along.shape[1]))
        linear[-1], linear_mean[-1] = along[: products.shape[1]], along.mean(axis=0)
        mean = np.hstack([tally.moments["controls"].mean, linear_mean])
        return cls(t, np.concatenate([products, linear], axis=2), mean, runs)

    def applied(self, plain: Metric) -> Metric:
        """An error whose values have each run's luck taken off, at the records where that helps."""
        values, mean, stderr = plain.values.copy(), plain.mean.copy(), plain.stderr.copy()
        for i, row in enumerate(np.searchsorted(self.t, plain.t)):
            controls = self.values[row]
            luck, slopes = _regression(values[i], controls)
            if slopes.any() and np.isfinite(mean[i]):
                # Any runs that are not kept are known only by their sums.
                further = self.runs * self.mean[row] - controls.sum(axis=0)
                values[i] -= luck
                mean[i] -= (luck.sum() + further @ slopes) / self.runs
                stderr[i] = values[i].std(ddof=1) / np.sqrt(self.runs)
        return Metric(plain.t, mean, stderr, values, plain.nonfinite)

    def without_luck(self, t: int, errors: np.ndarray) -> np.ndarray:
        """Each run's error at one record, as in `applied`."""
        return errors - _regression(errors, self.values[np.searchsorted(self.t, t)])[0]


@np.errstate(all="ignore")
def _regression(errors: np.ndarray, controls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part of each run's error that its controls explain, and the slopes of all the runs.

    Each run's part has the slopes of the other runs. Those are independent of its controls, so
    the part has a mean of exactly 0, however few the runs are. Both are 0 where they do not help.
    """
    units = controls.std(axis=0)
    nothing = np.zeros_like(errors), np.zeros_like(units)
    if not (units.any() and np.isfinite(units).all()):
        return nothing
    units[units == 0] = 1  # a control that is always 0 gets no slope
    standard = (controls - controls.mean(axis=0)) / units
    sizes, axes = np.linalg.eigh(standard.T @ standard)
    is_used = sizes > _LEAST_EIGENVALUE * len(errors)
    whitener = axes[:, is_used] / np.sqrt(sizes[is_used]) / units[:, None]
    whitened = controls @ whitener
    centred = whitened - whitened.mean(axis=0)
    slopes = errors @ centred
    residuals = errors - errors.mean() - centred @ slopes
    leverages = 1 / len(errors) + np.sum(centred**2, axis=1)
    without_own = slopes - centred * (residuals / (1 - leverages))[:, None]
    luck = np.sum(without_own * whitened, axis=1)
    helps = np.var(errors - luck) < _MOST_VARIANCE * np.var(errors) and luck.mean() < errors.mean()
    return (luck, whitener @ slopes) if helps else nothing
