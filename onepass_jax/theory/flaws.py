"""Holds JAX's derivatives against differences, each example along a short segment of its own.

The same example stands on both sides of each comparison, so there is no sampling error to mistake
for a flaw, however heavy the tails. Curvature is none either: a flaw must stay as the step shrinks.
"""

from typing import NamedTuple

import numpy as np

from onepass_jax.theory.gradients import Gradients, length_for

MOST_PROBED = 2**15  # examples on which the derivatives are checked
_NEAR = 0.02  # how far a segment moves the gradients, in their standard deviations
_NEGLIGIBLE = 2e-3  # as a share of H
_SUSPECTS, _QUARTERINGS = 512, 9
_QUARTERS = np.linspace(0, 1, 5)


class Flaws(NamedTuple):
    corner: bool = False  # gradients jump
    hidden_slope: bool = False  # they have a slope that JAX's Hessian lacks
    no_loss: bool = False  # they are not the slope of the loss's value
    # The mean curvature over that of a given H, if the two surely differ.
    mismatch: float | None = None

    @property
    def spoil_hessian(self) -> bool:
        return self.corner or self.hidden_slope


@np.errstate(all="ignore")
def find_flaws(
    sample: Gradients, point: np.ndarray, hessian: np.ndarray | None = None, reach: float = _NEAR
) -> Flaws:
    """With a `hessian`, that is what is checked, and the loss is differentiated only once."""
    whitener = sample.whitener(point)
    unit = np.random.default_rng(0).standard_normal((sample.rows, len(point)))
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    directions = unit * np.random.default_rng(1).uniform(0.5, 1.5, (sample.rows, 1)) @ whitener

    def change(length: float) -> float:
        ends = [sample.each(point + side * length * directions) for side in (-1, 1)]
        return float(np.mean(_norms((ends[1] - ends[0]) @ whitener.T)) / 2)

    steps = length_for(change, reach) * directions
    along = np.array([sample.with_values(point + (2 * x - 1) * steps) for x in _QUARTERS])
    values, gradients = along[..., :1], along[..., 1:] @ whitener.T
    wide, narrow = _secants(gradients)
    total = np.nansum(_norms(wide))

    oddness = np.nan_to_num(_odd_quarter(gradients)[1])
    corner = False
    if oddness.sum() > _NEGLIGIBLE * total:
        suspects = np.argsort(oddness)[-_SUSPECTS:]
        jumps = _jumps(sample.only(suspects), point, steps[suspects], whitener)
        corner = bool(np.nansum(jumps) > _NEGLIGIBLE * total)

    # Where the value has no slope, as at an optimum without noise, the ends' slopes give a scale.
    slopes = np.sum(along[..., 1:] * steps, axis=-1, keepdims=True)
    no_loss = _differs(*_secants(values), slopes[2], np.nansum(np.abs(slopes[[0, -1]])) / 2)
    if hessian is None:
        hidden = _differs(wide, narrow, sample.slopes(point, steps) @ whitener.T, total)
        return Flaws(corner, hidden, no_loss)
    measured = np.sum(np.linalg.solve(whitener, wide.T).T * steps, axis=1)
    return Flaws(corner, False, no_loss, _mismatch(measured, np.sum(steps @ hessian * steps, 1)))


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i", vectors, vectors))


def _secants(along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The change for one step, from the whole segment and from its middle half."""
    return (along[4] - along[0]) / 2, along[3] - along[1]


def _differs(wide: np.ndarray, narrow: np.ndarray, slope: np.ndarray, total: float) -> bool:
    """Whether the slopes are off, on examples whose two secants agree with each other."""
    gap = _norms(narrow - slope)
    is_sure = _norms(wide - narrow) <= 0.02 * np.minimum(gap, _norms(narrow))
    return bool(gap[is_sure].sum() > _NEGLIGIBLE * total)


def _odd_quarter(along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each segment, the quarter whose change is least like the others', and by how much."""
    changes = np.diff(along, axis=0)
    median = (changes.sum(axis=0) - changes.max(axis=0) - changes.min(axis=0)) / 2
    gaps = _norms(changes - median)
    return np.argmax(gaps, axis=0), np.max(gaps, axis=0)


def _jumps(
    sample: Gradients, point: np.ndarray, steps: np.ndarray, whitener: np.ndarray
) -> np.ndarray:
    """Close in on the odd quarter. Only a jump keeps its size."""
    start, span = point - steps, 2 * steps
    for _ in range(_QUARTERINGS):
        along = np.array([sample.each(start + x * span) for x in _QUARTERS]) @ whitener.T
        which, size = _odd_quarter(along)
        start, span = start + which[:, None] * span / 4, span / 4
    return size


def _mismatch(measured: np.ndarray, expected: np.ndarray) -> float | None:
    """Where a few examples carry the curvature, their mean proves nothing."""
    carrying = np.sum(np.abs(measured)) ** 2 / np.sum(measured**2)
    ratio = measured.mean() / expected.mean()
    stderr = np.std(measured - ratio * expected) / np.sqrt(len(measured)) / expected.mean()
    return float(ratio) if carrying >= 100 and abs(ratio - 1) > 0.1 + 6 * stderr else None
