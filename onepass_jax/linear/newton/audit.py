"""The answer of block proximal Newton: corrected by a sample of the folded rows, and judged.

`common/audit.py` makes the correction. This adds a second opinion on a fit that is all but perfect,
and names the cause of a large gap.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy

from onepass_jax.linear.common import audit
from onepass_jax.linear.common.hardness import folded_curvature
from onepass_jax.linear.common.learner import LARGE_GAP
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import DenseRows
from onepass_jax.linear.common.rule import Answer
from onepass_jax.linear.newton import maths
from onepass_jax.linear.newton.maths import FoldedRows, Rule
from onepass_jax.linear.newton.sample import AuditSample

_NEGLIGIBLE = 1e-3  # of the cost: a correction that saves less needs no new Hessian
_OVERSTATED = 5e-3  # of the cost: if the quadratic is too high by this, a second opinion is sought
_NEAR_PERFECT = 0.01  # of the cost with no features
_CLEARLY = 3.0  # times its own noise, which the second opinion must save to be heeded
_WORTH_THE_RISK = 0.1  # of the cost, which both must pass for θ to be let grow
# A row's target is as good as certain if its slope, which is the error in a probability or a
# count, is under the first. That is named as a cause if it holds for the second's share of rows.
_CERTAIN, _CERTAIN_SHARE = 0.01, 0.3
# Damping shrinks what a step seems to save by up to 10⁵, between a curvature that rounding hides
# and the damping itself.
_HIDDEN = 1e-5 * LARGE_GAP
# The signs that classes are all but separable. Each is a share of the sum of the losses, except the
# last, which is a mean loss. They are rules of thumb.
_FEW_ROWS_SHARE, _PENALTY_SHARE, _SMALL_LOSS = 0.25, 0.3, 0.05


class _Minimum(NamedTuple):
    """The cost is a sum over the rows. It and its gradient are at the summary's θ."""

    summary: FoldedRows[np.ndarray]
    lower: np.ndarray  # the Cholesky factor there
    cost: float
    gradient: np.ndarray
    unseen: float = 0.0  # what the rows outside the sample would save, by estimate
    overstated: float = 0.0  # and by how much their quadratics exceed their losses


def remainders_of(sample: AuditSample, loss: Loss, rounding: np.ndarray) -> audit.Remainders:
    folds, (X, y, weights, offset) = sample.folds, sample.rows
    then, z = loss.smoothed(folds.rounding[:, None]), folds.z
    curvature = folded_curvature(then, z, y, np.sqrt(3 * folds.variance))
    quadratics = z, then.value(z, y), then.slope(z, y), curvature
    return audit.Remainders(
        loss.smoothed(rounding), X, y, weights, offset, sample.others, *quadratics
    )


def _unfolded(summary: FoldedRows[np.ndarray], rows: audit.Remainders) -> FoldedRows[np.ndarray]:
    """The summary less the sampled rows' quadratics."""
    value, slope = rows.quadratics(summary.theta)
    return summary._replace(
        value=summary.value - rows.weights @ value,
        gradient=summary.gradient - rows.summed(rows.weights, slope),
        hessian=summary.hessian - rows.loss.hessian(rows.X, rows.weights, rows.curvature),
    )


def _saving(lower: np.ndarray, gradient: np.ndarray, rule: Rule[np.ndarray]) -> float:
    """What a Newton step promises."""
    return -float(np.vdot(maths.newton_step(lower, gradient, rule), gradient)) / 2


def _own_savings(
    lower: np.ndarray, X: np.ndarray, slopes: np.ndarray, rule: Rule[np.ndarray]
) -> np.ndarray:
    """About the `_saving` for the gradient of each row alone."""
    sketch = maths.sketch_of(lower, rule)
    draws = (X @ sketch.reshape(len(sketch), -1)).reshape(len(X), *sketch.shape[1:])
    moves = np.einsum("iks,ik->is", draws, slopes)
    return np.einsum("is,is->i", moves, moves) / 2


def _minimum(
    summary: FoldedRows[np.ndarray], held: DenseRows[np.ndarray], rule: Rule[np.ndarray]
) -> _Minimum:
    summary, lower = maths.finish(summary, held, rule)
    loss, penalty = rule.loss.smoothed(summary.rounding), rule.l2 * summary.mass
    cost, gradient = maths.cost_and_gradient(summary, held, loss, penalty)
    return _Minimum(summary, lower, float(cost), gradient)


class _Cost(audit.Cost):
    def __init__(
        self, found: _Minimum, held: DenseRows[np.ndarray], rule: Rule[np.ndarray]
    ) -> None:
        self._found, self._held, self._rule = found, held, rule

    def at(self, theta: np.ndarray) -> _Minimum:
        there, rule = maths.moved(self._found.summary, theta), self._rule
        loss, penalty = rule.loss.smoothed(there.rounding), rule.l2 * there.mass
        cost, gradient = maths.cost_and_gradient(there, self._held, loss, penalty)
        return _Minimum(there, self._found.lower, float(cost), gradient)

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return self.at(theta).gradient

    def inverse_times(self, vector: np.ndarray) -> np.ndarray:
        return -maths.newton_step(self._found.lower, vector, self._rule)

    def chance_saving(self, X: np.ndarray, slopes: np.ndarray) -> float:
        return float(_own_savings(self._found.lower, X, slopes, self._rule).sum())


def _corrected(
    first: _Minimum,
    summary: FoldedRows[np.ndarray],
    held: DenseRows[np.ndarray],
    sample: AuditSample,
    rule: Rule[np.ndarray],
) -> _Minimum:
    """The minimum with the remainders added, given the one without."""
    remainders = remainders_of(sample, rule.loss, first.summary.rounding)
    missing = remainders.summed(1 + sample.others, remainders.at(first.summary.theta)[1])
    are_held = not _saving(first.lower, missing, rule) < _NEGLIGIBLE * (first.cost - sample.least)
    if are_held:  # the correction is large, so hold the sampled rows again
        held = held.followed_by(sample.rows)
        first = _minimum(_unfolded(summary, remainders), held, rule)
    cost = _Cost(first, held, rule)
    found = audit.correct(cost, first.summary.theta, remainders, are_held=are_held)
    there, values = cost.at(found.theta), remainders.at(found.theta)[0]
    total, overstated = there.cost + found.counts @ values, -sample.others @ values
    return _Minimum(there.summary, there.lower, total, found.gradient, found.unseen, overstated)


def _second_opinion(
    found: _Minimum,
    rows: DenseRows[np.ndarray],
    sample: AuditSample,
    rule: Rule[np.ndarray],
    is_fragile: bool,
) -> tuple[_Minimum, float]:
    """The minimum for `_weighted` rows alone, and the share that it saves, if that is clear.

    Where a loss falls for ever, its quadratic turns up again, and so holds θ back. That ruins a fit
    that is all but perfect, in which the rows outside the sample really count for next to nothing.
    """
    others, old = sample.others, found.summary
    empty = old._replace(value=0 * old.value, gradient=0 * old.gradient, hessian=0 * old.hessian)
    before, _ = maths.cost_and_gradient(empty, rows, rule.loss, rule.l2 * old.mass)
    least = rows.weights @ rule.loss.scalar.least_value(rows.y)
    expected = found.cost - sample.least - _CLEARLY * found.overstated
    if before - least < expected and not is_fragile:
        return found, 0.0  # the sample has missed some costly rows, such as rare events
    new = _minimum(empty, rows, rule)
    z = sample.rows.scores(new.summary.theta)
    slopes = sample.rows.weights[:, None] * rule.loss.slope(z, sample.rows.y)
    noise = (others + others**2) @ _own_savings(new.lower, sample.rows.X, slopes, rule)
    saved = float(before - new.cost)
    if not saved > _CLEARLY * noise:
        return found, 0.0
    return new, float((saved - noise) / max(new.cost - least, np.finfo(float).eps * saved))


def _let_grow(found: _Minimum, rows: DenseRows[np.ndarray], rule: Rule[np.ndarray]) -> np.ndarray:
    """The minimum for `_weighted` rows, where the quadratic resists every move but θ's growth.

    Growth keeps a row outside the sample on its side. Any other move could take it across, unseen.
    """
    old = found.summary
    bent = old.hessian @ old.theta.ravel()
    hessian = old.hessian - np.outer(bent, bent) / (bent @ old.theta.ravel() or 1.0)
    anchor = old._replace(value=0 * old.value, gradient=0 * old.gradient, hessian=hessian)
    return maths.finish(anchor, rows, rule)[0].theta


def _is_near_perfect(cost: float, rows: DenseRows[np.ndarray]) -> bool:
    """Beside the log loss of the classes' frequencies alone."""
    masses = np.bincount(np.unique(rows.y, return_inverse=True)[1], rows.weights)
    return bool(
        cost < _NEAR_PERFECT * scipy.special.entr(masses / masses.sum()).sum() * masses.sum()
    )


def _weighted(held: DenseRows[np.ndarray], sample: AuditSample | None) -> DenseRows[np.ndarray]:
    """The rows at hand, weighted to stand for all."""
    if sample is None or not len(sample.rows.y):
        return held
    return held.followed_by(sample.rows._replace(weights=(1 + sample.others) * sample.rows.weights))


def _is_lost_in_rounding(found: _Minimum, cost: float, rule: Rule[np.ndarray]) -> bool:
    """Whether the cost still falls along a direction in which only the damping gives it a bend."""
    step = maths.newton_step(found.lower, found.gradient, rule).ravel()
    saving = -step @ found.gradient.ravel() / 2
    damping = maths.damping(found.lower) * np.einsum("ij,ij->i", found.lower, found.lower)
    return bool(saving > _HIDDEN * cost and damping @ step**2 > saving / 2)


def _separation(found: _Minimum, rows: DenseRows[np.ndarray], rule: Rule[np.ndarray]) -> str | None:
    """Whether the classes are "separable", or so wholly that the weights are "unbounded"."""
    theta, mass, loss = found.summary.theta, found.summary.mass, rule.loss
    penalty = rule.l2 * mass
    price = (penalty * theta**2).sum() / 2
    total = found.cost - price
    is_small = total < _SMALL_LOSS * mass
    if is_small and not rule.l2.any() and len(rows.y):
        worst = loss.value(rows.scores(theta), rows.y).max()
        if loss.scalar.is_logistic and worst < np.log(2):  # all are on their side
            return "unbounded"
        if worst < 1e-6:  # a hinge at 0, but for rounding, is at its optimum
            return None
    # The effective number of weights: each costs the fit about ½ in loss, by its own noise.
    sketch = maths.sketch_of(found.lower, rule)
    settled = (1 - penalty * (sketch**2).sum(2))[rows.X.any(0)].sum()
    rests_on_l2 = is_small and price > _PENALTY_SHARE * total
    return "separable" if rests_on_l2 or settled > _FEW_ROWS_SHARE * total else None


def _cause(found: _Minimum, rows: DenseRows[np.ndarray], rule: Rule[np.ndarray]) -> str:
    """Why a fit that is short of the optimum may be so."""
    loss, z = rule.loss, rows.scores(found.summary.theta)
    if loss.scalar.classifies and (separation := _separation(found, rows, rule)):
        return separation
    if loss.scalar.has_endless_tail:
        is_certain = abs(loss.slope(z, rows.y)).sum(1) < _CERTAIN
        if np.average(is_certain, weights=rows.weights) > _CERTAIN_SHARE:
            return "certain"
    if maths.moments(rows).tailed.any():
        return "outliers"
    return "corner" if loss.scalar.has_corner else "moved"


def answer(
    summary: FoldedRows[np.ndarray],
    held: DenseRows[np.ndarray],
    sample: AuditSample | None,
    rule: Rule[np.ndarray],
    for_intervals: bool,
) -> Answer:
    """θ for the rows so far, the reasons to doubt it, and its gap if that can be told."""
    loss, has_folded = rule.loss.scalar, summary.rows > len(held.y)
    found = first = _minimum(summary, held, rule)
    rows = functools.partial(_weighted, held, sample)
    if sample is not None and len(sample.rows.y):
        found = _corrected(first, summary, held, sample, rule)
    # An exact fit costs only rounding, which is well under this share of its scores' squares.
    floor = 1e-10 * np.sum((first.lower.T @ found.summary.theta.ravel()) ** 2)
    cost = max(found.cost - (sample.least if sample else 0), floor + np.finfo(float).tiny)
    gap = float((_saving(found.lower, found.gradient, rule) + found.unseen) / cost)

    if sample and sample.cutoff and loss.has_endless_tail:  # so some rows are out of sight
        # In a fit that is all but perfect, even one of them can hold θ back.
        is_fragile = (
            loss.classifies
            and cost < _NEAR_PERFECT * summary.mass
            and _is_near_perfect(cost, rows())
        )
        gain = 0.0
        if sample.is_whole and (is_fragile or found.overstated > _OVERSTATED * cost):
            other, gain = _second_opinion(found, rows(), sample, rule, is_fragile)
            # There is then no gap, as nothing tells how the unsampled rows fare.
            if gain > _WORTH_THE_RISK and (is_fragile or found.overstated > _WORTH_THE_RISK * cost):
                separation = _separation(other, rows(), rule) if loss.classifies else None
                return Answer(_let_grow(found, rows(), rule), [separation or "certain"])
        if is_fragile and (separation := _separation(found, rows(), rule)):
            return Answer(found.summary.theta, [separation])
        gap = max(gap, gain)

    theta, is_audited = found.summary.theta, sample is not None or loss.is_quadratic
    if loss.classifies and not (is_audited and rule.l2.any()):
        separation = _separation(found, rows(), rule)
        if separation == "unbounded" or (separation and has_folded and not is_audited):
            return Answer(theta, [separation])
    if not is_audited:
        return Answer(theta, [])
    if _is_lost_in_rounding(first, cost, rule):
        return Answer(theta, ["collinear"])
    if not gap < LARGE_GAP and not (loss.has_flat_side and cost < 1e-6 * summary.mass):
        return Answer(theta, [_cause(found, rows(), rule)], gap if np.isfinite(gap) else None)
    # An error of k standard errors in each weight costs k²/2 a weight, times the noise's variance.
    noise = max(loss.dispersion, 2 * cost / summary.mass) * summary.spread / loss.dispersion
    is_astray = for_intervals and 2 * gap * cost > 0.5**2 * theta.size * noise
    return Answer(theta, [_cause(found, rows(), rule)] if is_astray else [], gap, cost)
