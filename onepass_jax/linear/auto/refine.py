"""Epochs after the first: each is one step of a batch solver, from where the first pass ended.

A pass adds up the exact cost and gradient at θ. The narrow rule adds the Hessian too, and takes a
Newton step. The others take an L-BFGS step, preconditioned by their covariance. No step can be
checked before the next pass, so its length is tried on a sample of rows, and one that still raised
the cost is cut back. Memory does not depend on the number of rows.
"""

import dataclasses
import functools
from typing import Annotated, Self

import numpy as np

from onepass_jax.core.errors import DivergenceError
from onepass_jax.linear.common import products
from onepass_jax.linear.common.learner import TOO_LARGE
from onepass_jax.linear.common.rows import PackedRows, Rows, concatenate
from onepass_jax.linear.common.rule import SecondOrderRule
from onepass_jax.linear.common.serialiser import StoredAs

_SAMPLE_ROWS = 1000  # on which a step's length is tried, to within a few percent
_MEMORY = 6  # steps that L-BFGS remembers; each takes twice the room of θ
_LEAST_ROUNDING = 1e-4  # of a corner, which then changes no row's loss by more than that
_LENGTHS = 0.7 ** np.arange(60)  # from 1 down to 10⁻⁹


@dataclasses.dataclass
class RefinerState:
    """Costs are sums over rows, and θ is in the rule's own coordinates."""

    theta: np.ndarray  # where this pass measures
    best: np.ndarray  # the θ of the lowest cost so far
    best_gradient: np.ndarray
    steps: np.ndarray  # the last few moves of θ, for L-BFGS
    changes: np.ndarray  # and what each did to the gradient
    rounding: Annotated[float, StoredAs("width")]  # of the loss's corner
    gradient: np.ndarray  # at θ, of the losses in this pass so far
    hessian: np.ndarray  # likewise; empty for the wide rule
    cost: float = 0.0  # likewise
    mass: float = 0.0  # the sum of those rows' weights
    seen: int = 0  # and their number
    stride: int = 1  # one row in so many joins the sample
    sample: PackedRows | None = None
    best_cost: float = np.inf
    promise: float = np.inf  # what the last step should save, as a fraction of the cost
    least: float = 0.0  # the weighted sum of the rows' `least_value` in this pass
    gap: float | None = None  # `promise`, over the cost less `least`, if the step was Newton's

    @classmethod
    def blank(cls, theta: np.ndarray, rounding: float) -> Self:
        history, zeros = np.zeros((0, *theta.shape)), np.zeros_like(theta)
        return cls(theta, theta, zeros, history, history, rounding, zeros, np.zeros((0, 0)))


class Refiner:
    """Works on a `RefinerState`, with what `rule` learned in the first pass."""

    def __init__(self, rule: SecondOrderRule, state: RefinerState) -> None:
        self.rule, self.state = rule, state

    @staticmethod
    def weight_bytes(epochs: int) -> int:
        """The peak for each weight of the wide rule, whose L-BFGS keeps a step more each epoch."""
        return 80 if epochs == 2 else 96 + 24 * min(epochs - 2, _MEMORY)

    def begin_pass(self, rows: int) -> None:
        state, size = self.state, self.state.theta.size * self.rule.sums_hessian
        state.cost, state.mass, state.seen, state.stride = 0.0, 0.0, 0, -(-rows // _SAMPLE_ROWS)
        state.gradient, state.hessian = np.zeros(state.theta.shape), np.zeros((size, size))
        state.sample, state.least = None, 0.0

    def learn(self, rows: Rows) -> None:
        state, loss = self.state, self.rule.loss.smoothed(self.state.rounding)
        for _, tile in rows.tiles():
            tile = self.rule.centred(tile)
            z = loss.scalar.capped(products.scores(tile, state.theta), tile.y[:, None])
            if not np.isfinite(z).all():
                raise DivergenceError(TOO_LARGE)
            state.cost += float(tile.weights @ loss.value(z, tile.y))
            products.add_gradient(
                tile, tile.weights[:, None] * loss.slope(z, tile.y), state.gradient
            )
            if state.hessian.size:
                state.hessian += products.hessian(tile, loss, loss.curvature(z, tile.y))
        state.least += float(rows.weights @ loss.scalar.least_value(rows.y))
        picked = rows.take(slice(-state.seen % state.stride, None, state.stride))
        if picked.size:
            earlier = [state.sample.unpacked()] if state.sample else []
            state.sample = PackedRows.of(concatenate([*earlier, picked]))
        state.seen, state.mass = state.seen + rows.size, state.mass + rows.weights.sum()

    def _remember(self, step: np.ndarray, change: np.ndarray) -> None:
        if np.vdot(step, change) > 0:
            state = self.state
            state.steps = np.concatenate([state.steps[1 - _MEMORY :], step[None]])
            state.changes = np.concatenate([state.changes[1 - _MEMORY :], change[None]])

    def _direction(self, gradient: np.ndarray) -> np.ndarray:
        """That of L-BFGS, which with no step to remember is Newton's."""
        pairs = list(zip(self.state.steps, self.state.changes, strict=True))
        inverse_times = functools.partial(self.rule.inverse_times, hessian=self.state.hessian)
        shares = []
        for step, change in reversed(pairs):
            shares.append(np.vdot(step, gradient) / np.vdot(step, change))
            gradient = gradient - shares[-1] * change
        direction = inverse_times(gradient)
        if pairs:
            step, change = pairs[-1]
            direction *= np.vdot(step, change) / np.vdot(change, inverse_times(change))
        for (step, change), share in zip(pairs, reversed(shares), strict=True):
            direction += (share - np.vdot(change, direction) / np.vdot(step, change)) * step
        return -direction

    def _length(self, direction: np.ndarray, slope: float, penalty: np.ndarray) -> float:
        """The slope along `direction` is exact. How the cost bends away from it is sampled."""
        state, loss = self.state, self.rule.loss.smoothed(self.state.rounding)
        assert state.sample is not None  # the first row of a pass is always in it
        sample = self.rule.centred(state.sample.unpacked())
        z, move = products.scores(sample, state.theta), products.times(sample, direction)
        z, weights = (
            loss.scalar.capped(z, sample.y[:, None]),
            sample.weights * state.mass / sample.weights.sum(),
        )
        level, tangent = loss.value(z, sample.y), (loss.slope(z, sample.y) * move).sum(1)
        stiffness = np.vdot(penalty * direction, direction) / 2

        def change(length: float) -> float:
            bend = loss.value(z + length * move, sample.y) - level - length * tangent
            return length * slope + length**2 * stiffness + weights @ bend

        scaled = self.rule.knows_curvature or len(state.steps)
        if scaled and change(1) <= 0.1 * slope:  # a fifth of what a quadratic would save
            return 1.0
        return _LENGTHS[np.argmin(np.nan_to_num([change(s) for s in _LENGTHS], nan=np.inf))]

    def _adapt_penalty(self) -> bool:
        """Let the default penalty follow θ, if that is the best so far. Returns whether it did."""
        state, before = self.state, self.rule.penalty(self.state.mass)
        cost = float(state.cost + np.vdot(before * state.theta, state.theta) / 2)
        if cost > state.best_cost or not self.rule.follows(state.theta, cost / state.mass):
            return False
        added = self.rule.penalty(state.mass) - before
        state.best_cost += float(np.vdot(added * state.best, state.best)) / 2
        state.best_gradient = state.best_gradient + added * state.best
        for step, change in zip(state.steps, state.changes, strict=True):
            change += added * step
        return True

    def end_pass(self) -> None:
        state, theta = self.state, self.state.theta
        if not state.seen:
            return
        has_moved = self._adapt_penalty()
        penalty = self.rule.penalty(state.mass)
        cost = state.cost + np.vdot(penalty * theta, theta) / 2
        gradient, step = state.gradient + penalty * theta, theta - state.best
        if not self.rule.sums_hessian and np.isfinite(state.best_cost):
            self._remember(step, gradient - state.best_gradient)
        if not cost <= state.best_cost + 1e-14 * abs(cost):  # some 50 ε, for the sum's rounding
            slope = np.vdot(state.best_gradient, step)
            lowest = -slope / (2 * (cost - state.best_cost - slope))  # of the parabola
            # The usual bounds on backtracking: at least halve the step, and keep a tenth of it.
            state.theta = state.best + np.clip(np.nan_to_num(lowest), 0.1, 0.5) * step
            return
        direction = self._direction(gradient)
        slope = float(np.vdot(gradient, direction))
        length = self._length(direction, slope, penalty)
        state.best, state.best_cost, state.best_gradient = theta, cost, gradient
        state.theta, state.promise = theta + length * direction, -slope / 2 / (abs(cost) or 1.0)
        state.promise = np.inf if has_moved else state.promise
        if self.rule.knows_curvature:
            state.gap = min(1.0, -slope / 2 / max(cost - state.least, -slope / 2 or 1.0))
        # Rounding a corner adds a cost in proportion to its width. Once a step promises only a
        # fiftieth of that width, a sharper corner would save more.
        settled = state.promise < 0.02 * state.rounding
        if self.rule.loss.scalar.has_corner and settled and state.rounding > _LEAST_ROUNDING:
            state.rounding, state.best_cost = state.rounding / 2, np.inf  # a new, sharper cost
