"""The Gram rule's side of the audit in `common/audit.py`."""

import copy

import numpy as np

from onepass_jax.linear.common import audit
from onepass_jax.linear.common.design import AnyMatrix, Design, DesignSample
from onepass_jax.linear.gram.descent import Descent

_TOLERANCE = 1e-3  # of each solve: far less than the sample's noise
_COMMON, _FEW = 0.02, 0.1  # a column's share of the rows; and such columns' share of all


class _Cost(audit.Cost):
    def __init__(self, descent: Descent, sampled: Design) -> None:
        is_common = sampled.entries > _COMMON * sampled.size
        is_common &= is_common.mean() < _FEW
        self._common_part = descent.projector(
            np.flatnonzero(is_common.repeat(descent.loss.outputs))
        )
        self._descent = descent

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        there = copy.copy(self._descent)
        there.go_to(there.past.moved(theta - there.past.theta))
        return there.gradient()

    def inverse_times(self, vector: np.ndarray) -> np.ndarray:
        return self._descent.inverse_times(vector, _TOLERANCE)

    def chance_saving(self, X: AnyMatrix, slopes: np.ndarray) -> float:
        signs = np.random.default_rng(0).choice([-1, 1], (len(slopes), 1))
        return self.saving(X.T @ (signs * slopes))

    def well_sampled(self, gradient: np.ndarray) -> np.ndarray:
        """Among many rare levels, the few common columns have many rows in the sample."""
        return self._common_part(gradient)


def correct(descent: Descent, sample: DesignSample) -> float:
    """Move `descent` from its minimum to the corrected one. Returns the excess cost left."""
    folded, loss = descent.past, descent.loss
    rows, expansion, counts = sample.drawn(len(folded.theta))
    z, slope, curvature = expansion.swapaxes(0, 1)
    quadratics = z, loss.value(z, rows.y), slope, curvature
    remainders = audit.Remainders(
        loss, rows.X, rows.y, rows.weights, rows.offset, counts - 1, *quadratics
    )
    cost = _Cost(descent, rows)
    found = audit.correct(cost, folded.theta, remainders)
    moved = folded.moved(found.theta - folded.theta)
    tilt = found.gradient - cost.gradient(found.theta)
    descent.go_to(moved._replace(gradient=moved.gradient + tilt))
    return found.left + found.unseen
