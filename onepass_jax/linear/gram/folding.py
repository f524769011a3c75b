"""Which rows to fold into the quadratic, and the parabola that stands in for each one's loss."""

from typing import NamedTuple

import numpy as np

from onepass_jax.linear.common import hardness
from onepass_jax.linear.common.design import Design
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.gram.descent import Descent

_DRAWS = 7  # from the covariance, which stand in for it when rows are ranked
_LARGEST_BLUR = 3.0  # of a score, past which three points no longer stand for a normal curve


class Easy(NamedTuple):
    rows: Design
    expansion: np.ndarray  # (rows, 3, outputs): each one's score, and the slope and curvature there
    importance: np.ndarray  # of sampling each


def split(descent: Descent, keep: int) -> tuple[Design, Easy]:
    """The `keep` rows whose losses are least like a parabola, and the others."""
    rows, loss, z = descent.rows, descent.loss, descent.z
    spread = loss.scalar.dispersion * (rows.weights @ rows.weights) / rows.weights.sum()
    blur = _blur(descent) * np.sqrt(spread)
    reach = hardness.with_pull(blur, loss.slope(z, rows.y), rows.weights / spread)
    reach += abs(rows.X @ descent.last_step)
    scores = rows.weights * hardness.hardness(loss, z, rows.y, reach)
    order = np.argsort(-scores, kind="stable")
    kept, easy = np.sort(order[:keep]), np.sort(order[keep:])
    z, weights = z[easy], rows.weights[easy]
    expansion = np.stack([z, *_averaged(loss, z, rows.y[easy], blur[easy], reach[easy])], axis=1)
    # Hard rows are sampled more. Every row has a fair chance, as sorted rows can send θ far beyond
    # any reach.
    relative = np.nan_to_num(scores[easy] / scores[easy].mean(), posinf=0)
    return rows.take(kept), Easy(
        rows.take(easy), expansion, weights + 3 * relative * weights.mean()
    )


def _blur(descent: Descent) -> np.ndarray:
    """√3 standard errors of each score, for noise of variance 1."""
    rows, loss = descent.rows, descent.loss
    draws = (rows.X @ descent.draws(_DRAWS)).reshape(rows.size, loss.outputs, _DRAWS)
    if loss.softmax:  # a move common to all classes changes no loss
        draws -= draws.mean(1, keepdims=True)
    return hardness.reach_of_draws(draws)


def _averaged(
    loss: Loss, z: np.ndarray, y: np.ndarray, blur: np.ndarray, reach: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The slope and curvature to fold, averaged over where the score may end.

    `blur` is √3 standard errors, at which Gauss-Hermite's three points lie. Once the rows have
    tripled, the score has moved by 0.8 of a standard error.
    """
    slope, curvature = loss.slope(z, y), hardness.folded_curvature(loss, z, y, reach)
    if loss.softmax:
        return slope, curvature
    step = np.minimum(0.8 * blur, _LARGEST_BLUR * loss.scalar.bend)
    return (
        (4 * slope + loss.slope(z + step, y) + loss.slope(z - step, y)) / 6,
        (4 * curvature + loss.curvature(z + step, y) + loss.curvature(z - step, y)) / 6,
    )
