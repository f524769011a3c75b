"""The default δ of the Huber loss, from the size of the noise in the first chunk."""

import dataclasses

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.losses import HUBER_SCALES
from onepass_jax.linear.common.rows import Rows
from onepass_jax.linear.evaluation import checked_scores
from onepass_jax.linear.inputs import labels
from onepass_jax.linear.inputs.arrays import Chunk, check_finite
from onepass_jax.linear.settings import Settings
from onepass_jax.linear.training.trainer import Trainer

_FITTED_ROWS = 10_000, 100_000  # of the trial fits: few to come near δ, then more to settle it
_MEASURED_ROWS = 2**20  # residuals, whose median is then known to a thousandth
_MEDIAN_SIZE = 0.6744897501960817  # of a standard normal variable
_MOST_TRIALS, _SETTLED = 12, 0.002  # δ has settled once a trial changes it by this share


def _spread_over(rows: Rows, most: int) -> Rows:
    if rows.size <= most:
        return rows
    return rows.take(np.sort(np.random.default_rng(0).choice(rows.size, most, replace=False)))


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    if np.ptp(weights) == 0:
        return float(np.median(values))
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def huber_delta(first: Chunk, settings: Settings) -> float:
    """1.345 standard deviations of the noise, told from the median residual of a Huber fit.

    That fit needs δ itself, so the two are found in turn, as Huber's own method does.
    """
    labels.check_targets(first, settings, None)
    check_finite(first.X)  # here, as a trial fit would name the row by its place in the sample
    rows = next(labels.rows_of(first, None, None, len(first.y)), None)
    if rows is None:
        raise InputError("The first rows all have the weight 0. Drop them, or give huber_delta.")
    rows = _spread_over(rows, _MEASURED_ROWS)
    y = rows.y if rows.offset is None else rows.y - rows.offset
    sizes = abs(y - _median(y, rows.weights))
    delta = _median(sizes, rows.weights) or float(sizes.mean()) or 1.0
    least = 1e-6 * delta  # where most rows are fitted exactly, δ would shrink without end
    trial = Settings(settings.loss, settings.l2, "auto", fit_intercept=settings.fit_intercept)
    trial.has_offset, trial.default_penalty = settings.has_offset, settings.default_penalty
    for size in sorted({min(size, rows.size) for size in _FITTED_ROWS}):
        few = _spread_over(rows, size)
        for _ in range(_MOST_TRIALS):
            trainer = Trainer(dataclasses.replace(trial, huber_delta=delta), None)
            trainer.begin_pass(repeat=False)
            trainer.feed(Chunk(few.matrix(), few.y, few.weights, offset=few.offset), last=True)
            z = checked_scores(rows, trainer.end_pass(lambda *_: None).theta)[:, 0]
            noise = _median(abs(rows.y - z), rows.weights) / _MEDIAN_SIZE
            before, delta = delta, max(HUBER_SCALES * noise, least)
            if abs(delta - before) <= _SETTLED * delta:
                break
    return delta
