"""The narrow rule's answers for many values of `l2`, each found from its neighbour's.

The rule's quadratic is true only near the θ at which rows were folded into it, and another `l2` may
lie far from there. So, as in its audit, the sampled rows count with their true losses, and their
remainders stand for those of the other rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from onepass_jax.linear.newton import maths
from onepass_jax.linear.newton.audit import remainders_of
from onepass_jax.linear.newton.narrow import Narrow

_MOST_STEPS, _MOST_HALVINGS = 60, 40  # guards only
_TOLERANCE = 1e-5  # of the cost: a step that promises less is the last
_FAR_TOLERANCE = 1e-2  # of the losses' excess over the best test loss: a loser needs less care
# Of a column's sum of squares. With no penalty at all, a row that is fitted exactly would seem
# so even when it is left out.
_LEAST_PENALTY = 1e-9


class Point(NamedTuple):
    theta: np.ndarray
    losses: float  # summed over all rows, without the penalty
    gradient: np.ndarray  # of those
    folded: np.ndarray  # the Hessian of the rows that were folded in, perhaps at an earlier θ
    held: np.ndarray  # that of the others


class Path:
    def __init__(self, rule: Narrow) -> None:
        state, self._rule, self._loss = rule.state, rule.rule, rule.loss
        self._summary, self._held = state.summary, state.held
        self._sizes = maths.moments(state.held).sizes
        self._least = state.sample.least if state.sample else 0.0
        self._remainders = None
        if state.sample is not None and len(state.sample.rows.y):
            self._remainders = remainders_of(state.sample, rule.loss, state.summary.rounding)
            self._counts = 1 + state.sample.others
        theta, hessian = state.summary.theta, state.summary.hessian
        blank = Point(theta, 0.0, theta, hessian, hessian)
        self._start = self._with_hessians(self._at(theta, blank))

    def _at(self, theta: np.ndarray, near: Point) -> Point:
        """With the Hessians of a point that is near."""
        there, no_penalty = maths.moved(self._summary, theta), np.zeros(())
        losses, gradient = maths.cost_and_gradient(there, self._held, self._loss, no_penalty)
        if self._remainders is not None:
            values, slopes = self._remainders.at(theta)
            # A remainder below 0 that stood for many could bend the cost down without end.
            counts = np.where(values > 0, self._counts, 1)
            losses = losses + counts @ values
            gradient = gradient + self._remainders.summed(counts, slopes)
        return Point(theta, float(losses), gradient, near.folded, near.held)

    def _folded_hessian(self, theta: np.ndarray) -> np.ndarray:
        """Where a remainder bends down it counts as straight, which keeps this positive."""
        if self._remainders is None:
            return self._summary.hessian
        rows, loss = self._remainders, self._loss
        curvature = loss.curvature(loss.scalar.capped(rows.scores(theta)), rows.y)
        now, then = (
            (h * (1 - h) if loss.softmax else h).sum(1)
            for h in (curvature, self._remainders.curvature)
        )
        more = np.flatnonzero(now > 1.1 * then)
        weights = (self._counts * rows.weights)[more] * (1 - then[more] / now[more])
        return self._summary.hessian + loss.hessian(rows.X[more], weights, curvature[more])

    def _held_hessian(self, theta: np.ndarray) -> np.ndarray:
        held, loss = self._held, self._loss
        curvature = loss.curvature(loss.scalar.capped(held.scores(theta)), held.y)
        return loss.hessian(held.X, held.weights, curvature)

    def _minimum(self, point: Point, l2: float, best: float) -> tuple[Point, np.ndarray]:
        """Newton's method. It keeps a Hessian while each step cuts the promise tenfold."""
        penalty = np.maximum(l2 * self._summary.mass, _LEAST_PENALTY * self._sizes[:, None])
        penalty[0] = 0

        def cost(point: Point) -> float:
            return point.losses + float((penalty * point.theta**2).sum()) / 2

        def factor(point: Point) -> np.ndarray:
            return maths.factor(point.folded + point.held, penalty, self._rule, self._sizes)

        def newton(point: Point, lower: np.ndarray) -> tuple[np.ndarray, float]:
            gradient = point.gradient + penalty * point.theta
            step = maths.newton_step(lower, gradient, self._rule)
            return step, -float(np.vdot(step, gradient)) / 2

        lower, before = factor(point), np.inf
        for _ in range(_MOST_STEPS):
            step, promise = newton(point, lower)
            behind = max(point.losses - best * self._summary.mass, 0)
            enough = _TOLERANCE * (cost(point) - self._least) + _FAR_TOLERANCE * behind
            if promise > max(before / 10, enough):
                point = self._with_hessians(point)
                lower = factor(point)
                step, promise = newton(point, lower)
            trials = (self._at(point.theta + step / 2**k, point) for k in range(_MOST_HALVINGS))
            better = next((trial for trial in trials if cost(trial) <= cost(point) + enough), None)
            point, before = better or point, promise
            if better is None or not promise > enough:
                break
        if self._loss.scalar.is_quadratic:
            return point, lower
        point = point._replace(held=self._held_hessian(point.theta))  # for true leverages
        return point, factor(point)

    def _with_hessians(self, point: Point) -> Point:
        theta = point.theta
        return point._replace(folded=self._folded_hessian(theta), held=self._held_hessian(theta))

    def through(
        self, values: list[float], judge: Callable[[Point, np.ndarray], float]
    ) -> Iterator[tuple[float, np.ndarray, float]]:
        """Each value, its θ and its test loss, outwards from the rule's own value.

        `judge` estimates that loss from a minimum and the Cholesky factor there.
        """
        own, best = self._rule.l2[-1, 0], np.inf
        for side in [v for v in values if v >= own], [v for v in values[::-1] if v < own]:
            point = self._start
            for l2 in side:
                point, lower = self._minimum(point, l2, best)
                test_loss = judge(point, lower)
                best = min(best, test_loss)
                yield l2, point.theta, test_loss
