"""Block proximal Newton on a Gram matrix that is as sparse as the rows allow.

Rows gather in a block. When it is full, the cost is minimised over all the rows so far, and the
easiest are folded into a quadratic, so that a block of the hardest is left. For least squares all
are folded in, and nothing is lost.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from onepass_jax.core.errors import DivergenceError
from onepass_jax.linear.common import design
from onepass_jax.linear.common.design import AnyMatrix, Design
from onepass_jax.linear.common.learner import LARGE_GAP, TOO_LARGE
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.prior import Prior
from onepass_jax.linear.common.rows import Rows, first_reaching, less_offsets, padded
from onepass_jax.linear.common.rule import Answer, Learned, SecondOrderRule
from onepass_jax.linear.common.serialiser import check_shapes
from onepass_jax.linear.gram import audit, folding, limits
from onepass_jax.linear.gram.descent import Descent, Quadratic
from onepass_jax.linear.gram.state import FIRST_ROUNDING, FIRST_SOLVE, GramState
from onepass_jax.linear.settings import Settings

_LEAST_KEPT = 4  # rows for each weight of a dense matrix
_KEPT_TO_SAMPLED = 3  # rows that are held, for each in the sample of folded ones
_SCORE_VARIANCE = 5.0  # that the steadying ridge allows
# Where Newton's method stops, as a decrement for each weight, and each step's tolerance.
_ROUGHLY, _EXACTLY = (0.05, 0.03), (1e-8, 1e-6)
_HIDDEN = 1e-9  # of the cost: damping may shrink what a step promises a million times


class Gram(SecondOrderRule):
    """Works on a `GramState`."""

    name = "gram-newton"

    def __init__(
        self, settings: Settings, loss: Loss, prior: Prior | None, state: GramState
    ) -> None:
        super().__init__(settings, loss, prior)
        self.state = state
        self._answered: Descent | None = None  # until the state changes
        self._near: np.ndarray | None = None  # likewise: the last answer, for another penalty
        shape = (1 + self.width, loss.outputs)
        check_shapes(
            {
                "theta": (state.past.theta, shape),
                "gradient": (state.past.gradient, shape),
                "hessian": (state.past.hessian, (state.past.theta.size,) * 2),
                "entries": (state.entries, shape[:1]),
            }
        )

    @property
    def width(self) -> int:
        return len(self.state.centre) - 1

    @property
    def rows(self) -> int:
        return self.state.rows

    @property
    def mass(self) -> float:
        return self.state.mass

    @property
    def rounding(self) -> float:
        return self.state.rounding

    @property
    def minds_order(self) -> bool:
        return self.state.sample.seen > 0

    @property
    def room(self) -> int:
        """In the block."""
        return self.state.due - self.state.rows

    @property
    def _is_dense(self) -> bool:
        return isinstance(self.state.held.X, np.ndarray)

    @property
    def is_overgrown(self) -> bool:
        """Whether the rows have become too long, or the matrix too large, to go on with."""
        return self.room == 0 or self.state.past.hessian.size > design.MOST_ENTRIES

    def _precision(self, prior: Prior) -> np.ndarray:
        precision, rotation = super()._precision(prior), self.state.rotation
        return precision if rotation is None else rotation.of_precision(precision)

    def grow(self, width: int) -> None:
        """Add columns, as if they had been there all along and held zeros."""
        state, past, size = self.state, self.state.past, (1 + width) * self.loss.outputs
        if width <= self.width:
            return
        hessian = past.hessian
        if isinstance(hessian, np.ndarray) and size > design.MOST_DENSE:
            hessian = scipy.sparse.csr_array(hessian)
            state.held, *state.fresh = (part.sparse() for part in (state.held, *state.fresh))
            state.sample.parts = [part.sparse() for part in state.sample.parts]
        theta, gradient = padded(past.theta, 1 + width), padded(past.gradient, 1 + width)
        state.past = Quadratic(theta, past.value, gradient, design.resized(hessian, size, size))
        state.centre = padded(state.centre, 1 + width)
        state.entries = padded(state.entries, 1 + width)
        state.squares = padded(state.squares, 1 + width)

    def centred(self, rows: Rows) -> Rows:
        if rows.width > self.width:
            rows = rows.with_matrix(rows.matrix()[:, : self.width])
        if (rotation := self.state.rotation) is None:
            return less_offsets(rows, self.state.offsets)
        X = less_offsets(rows, self.state.centre[1:]).X
        return rows.with_matrix(rotation.of_rows(X))

    def uncentred(self, theta: np.ndarray) -> np.ndarray:
        theta, rotation = theta.copy(), self.state.rotation
        theta = theta if rotation is None else rotation.undone(theta)
        theta[0] -= self.state.centre @ theta
        if self.loss.softmax:  # only their differences matter
            theta -= theta.mean(1, keepdims=True)
        return theta

    def learn(self, rows: Rows) -> Learned:
        rows = rows.take(slice(self.room))
        count = first_reaching(rows, limits.widest(self.loss.outputs))
        losses = self._learn(rows.take(slice(count))) if count else 0.0
        return Learned(count, losses, count < rows.size or self.is_overgrown)

    def _learn(self, rows: Rows) -> float:
        """Take up to `room` rows in `limits`. Returns their weighted losses before learning."""
        self.grow(min(rows.width, limits.widest(self.loss.outputs)))
        state, self._answered, self._near = self.state, None, None
        centre = state.centre.copy()
        centre[0] = not self.settings.fit_intercept  # a column of zeros moves no intercept
        new = Design.of(rows, len(centre), dense=self._is_dense).less(centre)
        if state.rotation is not None:
            new = new._replace(X=new.X @ state.rotation.matrix(len(centre), first=1))
        if not np.isfinite(new.X.sum()):
            raise DivergenceError(TOO_LARGE)
        losses = float(
            new.weights @ self.loss.value(new.scores(state.past.theta, self.loss), new.y)
        )
        state.fresh, state.rows = design.appended(state.fresh, new), state.rows + new.size
        state.mass += float(new.weights.sum())
        state.least += float(new.weights @ self.loss.scalar.least_value(new.y))
        if state.rows == state.due:
            self._end_block()
        return losses

    def _unfolded(self) -> Design:
        return design.joined([self.state.held, *self.state.fresh], 1 + self.width)

    def _ridge(self, rows: Design, theta: np.ndarray) -> np.ndarray:
        """A prior's precision, in each column's own units, under which scores are moderate."""
        units, entries = rows.typical_squares()
        ridge = units * entries / _SCORE_VARIANCE
        if self.loss.scalar.classifies and rows.size:  # classes far apart need large scores
            scores = rows.X[-FIRST_SOLVE:] @ theta
            ridge /= max(1, 4 * scores.var() / _SCORE_VARIANCE)
        if self.loss.scalar.has_straight_sides and not self.loss.scalar.classifies:
            ridge *= np.fmin(self.loss.scalar.dispersion / rows.y.var(), 1)  # z has y's unit
        return ridge[:, None]

    def _descent(self, past: Quadratic, rows: Design, rounding: float, *, steady: bool) -> Descent:
        """A level's first rows would send its weight far off. A `steady` descent holds it back."""
        scalar, ridge = self.loss.scalar, self._ridge(rows, past.theta)
        penalty = np.maximum(self.penalty(self.mass), ridge * steady)
        # Of many classes, some have yet to come, and their intercepts would fall without end.
        penalty[0] = steady and self.loss.has_many_classes and self.settings.fit_intercept
        if scalar.is_quadratic:
            z = rows.scores(past.theta, self.loss)
            past = past.folded(
                rows, self.loss, z, self.loss.slope(z, rows.y), self.loss.curvature(z, rows.y)
            )
            return Descent(past, rows.take(slice(0)), self.loss, penalty, 0 * ridge)
        # Where a loss is straight, a weight can have a slope and no curvature.
        damping = ridge * (1e-3 if scalar.has_straight_sides or scalar.has_flat_side else 1e-8)
        descent = Descent(past, rows, self.loss.smoothed(rounding), penalty, damping)
        descent.retreat()
        return descent

    def _run(self, descent: Descent, goal: float, tolerance: float) -> Descent:
        used = np.count_nonzero(self.state.entries) or 1
        descent.run(max(goal, descent.at.least_goal) * used * self.loss.outputs, tolerance)
        return descent

    def _end_block(self) -> None:
        state, outputs, before = self.state, self.loss.outputs, self.state.entries
        for part in state.fresh:
            state.entries = state.entries + padded(part.entries, 1 + self.width)
            state.squares = state.squares + padded(part.squares, 1 + self.width)
        added = np.trim_zeros((state.entries - before)[1:], "b")
        if not limits.suits(added / sum(part.size for part in state.fresh), outputs, slack=2):
            return  # with no room, and so overgrown
        state.held, state.fresh, used = self._unfolded(), [], np.count_nonzero(state.entries)
        block = keep = design.block_rows(state.entries / state.rows, outputs)
        if not self.loss.scalar.is_quadratic:  # long rows too must be several to a weight
            keep = max(block, _LEAST_KEPT * min(int(used) * outputs, design.MOST_DENSE))
        state.due = state.rows + min(max(block, keep // 2), state.rows)
        state.rounding = FIRST_ROUNDING * min(1, used / state.rows) ** 0.5  # a score's error
        if easy := self._solve_and_pick(keep):
            z, slope, curvature = easy.expansion.swapaxes(0, 1)
            loss = self.loss.smoothed(state.rounding)
            state.past = state.past.folded(easy.rows, loss, z, slope, curvature)
            importance = easy.importance / np.sqrt(state.rows)  # early rows are folded worse
            state.sample.add(easy.rows, easy.expansion, importance, keep // _KEPT_TO_SAMPLED)

    def _solve_and_pick(self, keep: int) -> folding.Easy | None:
        """Move θ to the minimum, and take out the held rows that are not the `keep` hardest."""
        state = self.state
        if self.loss.has_many_classes and state.rows < min(keep, 4 * state.solved_rows):
            return None  # with nothing to fold, a solve serves only the progressive loss
        descent = self._descent(state.past, state.held, state.rounding, steady=True)
        state.past, state.held = descent.past, descent.rows
        # Least squares is solved only so that the progressive loss is that of a recent estimate.
        if descent.rows.size or self.settings.half_life or state.rows >= 1.5 * state.solved_rows:
            state.past, state.solved_rows = self._run(descent, *_ROUGHLY).past, state.rows
        if descent.rows.size <= keep:
            return None
        state.held, easy = folding.split(descent, keep)
        return easy

    def forget(self, share: float, span: int) -> None:
        state, (theta, value, gradient, hessian) = self.state, self.state.past
        self._answered = self._near = None
        state.past = Quadratic(theta, share * value, share * gradient, share * hessian)
        state.held, *state.fresh = (part.scaled(share) for part in (state.held, *state.fresh))
        state.sample.parts = [part.scaled(share) for part in state.sample.parts]
        state.mass, state.least = share * state.mass, share * state.least
        state.due = min(state.due, state.rows + span)

    def estimate(self) -> np.ndarray:
        state, is_quadratic = self.state, self.loss.scalar.is_quadratic
        if state.solved_rows == state.rows:
            return state.past.theta
        descent = self._descent(
            state.past, self._unfolded(), state.rounding, steady=not is_quadratic
        )
        return self._run(descent, *_ROUGHLY).past.theta

    def _minimum(self) -> Descent:
        """With the true penalty alone, and a hinge that ends 125 times sharper."""
        past, rows, rounding = self.state.past, self._unfolded(), self.state.rounding
        if self._near is not None:
            past = past.moved(self._near - past.theta)
        elif self.state.fresh and not (self.loss.scalar.is_quadratic or self.loss.has_many_classes):
            past = self._run(self._descent(past, rows, rounding, steady=True), *_ROUGHLY).past
        for _ in range(3 if self.loss.scalar.has_corner else 0):
            past = self._run(self._descent(past, rows, rounding, steady=False), *_ROUGHLY).past
            rounding /= 5
        return self._run(self._descent(past, rows, rounding, steady=False), *_EXACTLY)

    def _cost(self, descent: Descent) -> float:
        """Above that of perfect scores. Far from where they were folded, quadratics can sink."""
        rows = descent.rows
        least = float(rows.weights @ self.loss.scalar.least_value(rows.y))
        folded = max(descent.past.value - (self.state.least - least), 0)
        held = float(rows.weights @ descent.at.values) - least
        return folded + held + descent.price

    def _audited(self) -> tuple[Descent, float]:
        """The minimum, corrected by the sample; and the excess cost that is probably left."""
        descent, sample = self._minimum(), self.state.sample
        return descent, audit.correct(descent, sample) if sample.parts else 0.0

    def answer(self) -> Answer:
        descent, excess = self._audited()
        self._near = descent.past.theta if self.prior is not None else None
        # An exact fit leaves only rounding in the cost.
        cost = max(self._cost(descent), 1e-12 * descent.scale, np.finfo(float).tiny)
        gap = float((excess + descent.left) / cost)
        doubts = ["unsolved" if descent.left > excess else "thin"] * (gap > LARGE_GAP)
        is_free = self.loss.scalar.is_logistic and not (self.settings.l2 or self.prior)
        if is_free and self.loss.value(descent.z, descent.rows.y).max() < np.log(2):
            return Answer(descent.past.theta, ["unbounded"], None)  # every row is on its side
        if descent.hidden_saving() > _HIDDEN * cost:
            return Answer(descent.past.theta, ["collinear"], None)
        return Answer(descent.past.theta, doubts, gap, cost)

    def inverse_times(self, vector: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """With the Hessian at the first pass's answer."""
        if self._answered is None:
            self._near = None  # which a resumed fit would lack
            self._answered = self._audited()[0]
        vector = np.r_[vector[:1] * self.settings.fit_intercept, vector[1:]]
        return self._answered.afresh().inverse_times(vector, _EXACTLY[1])

    def solver(self, theta: np.ndarray, penalty: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        past, loss = self.state.past._replace(theta=theta), self.loss.smoothed(self.rounding)
        descent = Descent(past, self._unfolded(), loss, penalty, 0 * penalty)
        return lambda vector: descent.inverse_times(vector, _EXACTLY[1], exact=True)

    def handed_over(self) -> tuple[np.ndarray, AnyMatrix, Rows]:
        """For another rule: θ and the Hessian, for the centred columns, and the rows of the block.

        Those rows are in neither, and are taken off the state's counts.
        """
        state, columns = self.state, 1 + self.width
        descent = self._descent(
            state.past, design.joined([state.held], columns), self.rounding, steady=True
        )
        theta, hessian = self._run(descent, *_ROUGHLY).past.theta, descent.hessian()
        rest = design.joined([state.held.take(slice(0)), *state.fresh], columns)
        if state.rotation is not None:
            turn = state.rotation.matrix(columns, first=1)
            each = scipy.sparse.kron(turn, np.eye(self.loss.outputs), format="csr")
            theta, hessian = turn @ theta, each @ hessian @ each.T
            rest = rest._replace(X=rest.X @ turn.T)
        rest = rest.less(-state.centre)
        state.rows, state.mass = state.rows - rest.size, state.mass - float(rest.weights.sum())
        rows = Rows(rest.X[:, 1:], np.arange(rest.size), rest.y, rest.weights, rest.offset)
        return theta, hessian, rows

    def recentre(self, theta: np.ndarray) -> None:
        """Tilt the quadratic so that `theta`, found by other means, is the minimum."""
        state, self._answered, self._near = self.state, None, None
        rows, loss = self._unfolded(), self.loss.smoothed(state.rounding)
        gradient = rows.X.T @ (rows.weights[:, None] * loss.slope(rows.scores(theta, loss), rows.y))
        gradient += self.penalty(state.mass) * theta
        moved = state.past.moved(theta - state.past.theta)
        state.past, state.sample.parts = moved._replace(gradient=-gradient), []
