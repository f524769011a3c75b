"""The answer of block proximal Newton: corrected by a sample of the folded rows, and judged.

A folded row's remainder is its loss less the quadratic that replaced it. The sample estimates the
sum of all the remainders, which corrects θ. The noise of that estimate says how far off θ still is.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy

from onepass_jax.linear.common.hardness import folded_curvature
from onepass_jax.linear.common.learner import LARGE_GAP
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import DenseRows
from onepass_jax.linear.common.rule import Answer
from onepass_jax.linear.newton import maths
from onepass_jax.linear.newton.maths import Rule, Summary
from onepass_jax.linear.newton.sample import Sample

_NEGLIGIBLE = 1e-3  # of the cost: a correction that saves less needs no new Hessian
_MOST_STEPS = 8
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

    summary: Summary[np.ndarray]
    lower: np.ndarray  # the Cholesky factor there
    cost: float
    gradient: np.ndarray
    unseen: float = 0.0  # what the rows outside the sample would save, by estimate
    overstated: float = 0.0  # and by how much their quadratics exceed their losses


class Remainders:
    """Of the sampled rows, as a function of θ."""

    def __init__(self, sample: Sample, loss: Loss, rounding: np.ndarray) -> None:
        self.rows, self.loss, folds = sample.rows, loss.smoothed(rounding), sample.folds
        then, y = loss.smoothed(folds.rounding[:, None]), sample.rows.y
        self._z = z = folds.z
        self._value, self._slope = then.value(z, y), then.slope(z, y)
        self.curvature = folded_curvature(then, z, y, np.sqrt(3 * folds.variance))

    def _quadratics(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        move = z - self._z
        bent = self.loss.bend(self.curvature, move)
        return self._value + ((self._slope + bent / 2) * move).sum(1), self._slope + bent

    def at(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their weighted values and slopes."""
        rows, z = self.rows, self.rows.scores(theta)
        (value, slope), z = self._quadratics(z), self.loss.scalar.capped(z, rows.y[:, None])
        value, slope = self.loss.value(z, rows.y) - value, self.loss.slope(z, rows.y) - slope
        return rows.weights * value, rows.weights[:, None] * slope

    def unfolded(self, summary: Summary[np.ndarray]) -> Summary[np.ndarray]:
        """The summary less the rows' quadratics."""
        X, weights = self.rows.X, self.rows.weights
        value, slope = self._quadratics(self.rows.scores(summary.theta))
        return summary._replace(
            value=summary.value - weights @ value,
            gradient=summary.gradient - X.T @ (weights[:, None] * slope),
            hessian=summary.hessian - self.loss.hessian(X, weights, self.curvature),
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
    summary: Summary[np.ndarray], held: DenseRows[np.ndarray], rule: Rule[np.ndarray]
) -> _Minimum:
    summary, lower = maths.finish(summary, held, rule)
    loss, penalty = rule.loss.smoothed(summary.rounding), rule.l2 * summary.mass
    cost, gradient = maths.cost_and_gradient(summary, held, loss, penalty)
    return _Minimum(summary, lower, float(cost), gradient)


def _corrected(
    first: _Minimum,
    summary: Summary[np.ndarray],
    held: DenseRows[np.ndarray],
    sample: Sample,
    rule: Rule[np.ndarray],
) -> _Minimum:
    """The minimum with the remainders added, given the one without."""
    remainders = Remainders(sample, rule.loss, first.summary.rounding)
    X, others, itself = sample.rows.X, sample.others, 1
    values, slopes = remainders.at(first.summary.theta)
    found = _saving(first.lower, X.T @ ((1 + others)[:, None] * slopes), rule)
    if not found < _NEGLIGIBLE * (first.cost - sample.least):  # so hold the sampled rows again
        held, itself = held.followed_by(sample.rows), 0
        first = _minimum(remainders.unfolded(summary), held, rule)
        values, slopes = remainders.at(first.summary.theta)

    # What the sample says of the other rows is part signal and part noise. It is shrunk to its
    # share of signal, as in James and Stein's estimate. With many weights that is often none.
    lower, alone = first.lower, _own_savings(first.lower, X, slopes, rule)
    said, noise = _saving(lower, X.T @ (others[:, None] * slopes), rule), others**2 @ alone
    trust = 1 - noise / said if said > noise else 0.0
    counts, unseen = itself + trust * others, others @ alone + trust * noise

    def with_remainders(point: _Minimum, values: np.ndarray, slopes: np.ndarray) -> _Minimum:
        cost, gradient = point.cost + counts @ values, X.T @ (counts[:, None] * slopes)
        return _Minimum(
            point.summary, lower, cost, point.gradient + gradient, unseen, -others @ values
        )

    best, length = with_remainders(first, values, slopes), 1.0
    left, penalty = _saving(lower, best.gradient, rule), rule.l2 * summary.mass
    enough = max(1e-3 * left, unseen / 10)
    for _ in range(_MOST_STEPS):
        if not left > enough:
            break
        theta = best.summary.theta + length * maths.newton_step(lower, best.gradient, rule)
        there = maths.moved(first.summary, theta)
        cost, gradient = maths.cost_and_gradient(there, held, remainders.loss, penalty)
        trial = with_remainders(
            _Minimum(there, lower, float(cost), gradient), *remainders.at(theta)
        )
        # A row that stands for many can bend this cost down without end, so the gradient must fall.
        if trial.cost < best.cost and (saving := _saving(lower, trial.gradient, rule)) < left:
            best, left = trial, saving
        else:
            length /= 2
    return best


def _second_opinion(
    found: _Minimum,
    rows: DenseRows[np.ndarray],
    sample: Sample,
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


def _weighted(held: DenseRows[np.ndarray], sample: Sample | None) -> DenseRows[np.ndarray]:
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
    summary: Summary[np.ndarray],
    held: DenseRows[np.ndarray],
    sample: Sample | None,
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
