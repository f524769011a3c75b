"""Newton's method with conjugate gradients, on a quadratic plus the losses of some rows."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onepass_jax.linear.common import grams
from onepass_jax.linear.common.design import AnyMatrix, Design
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.gram.scored import scored

_MOST_STEPS = 60  # a guard only: a solve takes a few
_STALE = 12  # iterations of one solve, after which the preconditioner is worth making again
_ARMIJO = 1e-4  # the usual share of the promised decrease that a step must deliver
_LENGTHS = 0.5 ** np.arange(60)
_COLLINEAR = 1e-8  # a curvature, over its diagonal entry, under which a move counts as free
_ROUNDOFF = 1e-14  # some 50 ε, for the rounding of a long sum


class Quadratic(NamedTuple):
    """A sum of losses, by its value, gradient and Hessian at θ."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray
    hessian: AnyMatrix

    def bend(self, step: np.ndarray) -> np.ndarray:
        if isinstance(self.hessian, np.ndarray) and not self.hessian.diagonal().any():
            return np.zeros_like(step)  # no row has been folded in
        return (self.hessian @ step.ravel()).reshape(step.shape)

    def moved(self, step: np.ndarray) -> "Quadratic":
        bent = self.bend(step)
        value = self.value + float(np.vdot(self.gradient + bent / 2, step))
        return Quadratic(self.theta + step, value, self.gradient + bent, self.hessian)

    def folded(
        self, rows: Design, loss: Loss, z: np.ndarray, slope: np.ndarray, curvature: np.ndarray
    ) -> "Quadratic":
        """With a quadratic for each row, which has this slope and curvature at its score z at θ."""
        return Quadratic(
            self.theta,
            self.value + float(rows.weights @ loss.value(z, rows.y)),
            self.gradient + rows.X.T @ (rows.weights[:, None] * slope),
            self.hessian + grams.hessian(rows.X, loss, rows.weights, curvature),
        )


class Descent:
    """Minimises `past` + the losses of `rows` + Σ penalty·θ²/2, from `past.theta`.

    `damping` is added to the Hessian alone, so it shortens steps and moves no minimum.
    """

    def __init__(
        self, past: Quadratic, rows: Design, loss: Loss, penalty: np.ndarray, damping: np.ndarray
    ) -> None:
        self.past, self.rows, self.loss, self.penalty = past, rows, loss, penalty
        self._added = np.broadcast_to(penalty + damping, past.theta.shape).ravel()
        self.go_to(past)
        self.last_step = np.zeros_like(past.theta)
        self.left = np.inf  # what the last step promised to save, or 0 if it was the last needed
        self._solver: grams.ConjugateGradients | None = None

    @property
    def z(self) -> np.ndarray:
        return self.at.z

    @property
    def price(self) -> float:
        return float(np.vdot(self.penalty * self.past.theta, self.past.theta)) / 2

    @property
    def scale(self) -> float:
        """About the sum of the squared scores, beside which the cost is rounded."""
        return float(np.square(self.solver.scale * self.past.theta.ravel()).sum())

    def afresh(self) -> "Descent":
        """A copy that has yet to solve anything, and so does not depend on what this one has."""
        twin = copy.copy(self)
        twin._solver = None
        return twin

    def draws(self, count: int) -> np.ndarray:
        """Random moves of θ, side by side, whose squares add up to about its covariance."""
        return self.solver.draws(count).reshape(len(self.past.theta), -1)

    def hessian(self) -> AnyMatrix:
        """Of the losses at θ."""
        rows, past = self.rows, self.past.hessian
        if not rows.size:
            return past
        return past + grams.hessian(rows.X, self.loss, rows.weights, self.at.curvature)

    @property
    def solver(self) -> grams.ConjugateGradients:
        if self._solver is not None:
            return self._solver
        if (blocks := self.at.class_blocks()) is None:
            self._solver = grams.Solver(self.hessian(), self._added, self.loss)
        else:
            places = np.arange(self.past.theta.size).reshape(self.past.theta.shape).T
            blocks = blocks + self.past.hessian[places[:, :, None], places[:, None]]
            self._solver = grams.ClassSolver(blocks, self._added, self.loss)
        return self._solver

    def inverse_times(
        self, vector: np.ndarray, tolerance: float, *, exact: bool = False
    ) -> np.ndarray:
        """The inverse of the Hessian at θ, times a vector shaped as θ.

        Unless it is `exact`, the vector is a gradient, and is no more accurate than the cost.
        """
        is_stale = self._solver is not None and self._solver.iterations > _STALE
        if self.rows.size and (is_stale or self.at.class_blocks() is not None):
            self._solver = None
        solver = self.solver
        times = self._times(self._added + grams.DAMPING * solver.scale**2)
        noise = 0.0 if exact else _ROUNDOFF * self.scale**0.5
        return solver.solve(times, vector.ravel(), tolerance, noise).reshape(vector.shape)

    def _times(self, added: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The product of a flat vector with the Hessian at θ plus diag(`added`)."""

        def times(flat: np.ndarray) -> np.ndarray:
            move = flat.reshape(self.past.theta.shape)
            return (self.past.bend(move) + self.at.hessian_times(move)).ravel() + added * flat

        return times

    def projector(self, places: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From a gradient to the part of it that moves the parameters at `places`."""
        moves, times = self.solver.moves_of(places), self._times(self._added)
        forces = np.empty_like(moves)
        for j, move in enumerate(moves.T):
            forces[:, j] = times(move)
        values, vectors = np.linalg.eigh(moves.T @ forces)  # at most about 1, as moves are scaled
        vectors = vectors[:, values > _COLLINEAR] / np.sqrt(values[values > _COLLINEAR])
        return lambda g: (forces @ (vectors @ (g.ravel() @ moves @ vectors))).reshape(g.shape)

    def go_to(self, past: Quadratic) -> None:
        self.past = past
        self.at = scored(self.rows, self.loss, self.rows.scores(past.theta, self.loss))

    def _advance(self, step: np.ndarray, lengths: np.ndarray, least_saving: float) -> float:
        """Move by the first of `lengths` that saves its share of `least_saving`, and return it."""
        past, rows, loss = self.past, self.rows, self.loss
        slope = np.vdot(past.gradient + self.penalty * past.theta, step)
        stiffness = np.vdot(past.bend(step) + self.penalty * step, step) / 2
        move, before = rows.X @ step, self.at.values
        roundoff = _ROUNDOFF * (rows.weights @ abs(before))
        for length in lengths:
            trial = scored(rows, loss, self.z + (move if length == 1 else length * move))
            change = length * slope + length**2 * stiffness + rows.weights @ (trial.values - before)
            if change < roundoff - length * least_saving:
                self.last_step = length * step
                self.past, self.at = past.moved(self.last_step), trial
                if not loss.softmax:  # its scores may have to be capped
                    self.go_to(self.past)
                return length
        return 0.0

    def retreat(self) -> None:
        """One new row can make the cost so vast that Newton's method would crawl. Go nearer 0."""
        for _ in _LENGTHS:
            step = -self.past.theta / 2
            step[0] = 0
            if not step.any() or not self._advance(step, _LENGTHS[:1], 1.0):
                return

    def gradient(self) -> np.ndarray:
        return self.past.gradient + self.at.gradient() + self.penalty * self.past.theta

    def step(self, tolerance: float) -> float:
        """A step of Newton's method. Returns its decrement, which is twice what it promised."""
        gradient = self.gradient()
        step = -self.inverse_times(gradient, max(tolerance, self.at.least_tolerance))
        if np.vdot(gradient, tempered := self.at.tempered(step)) < 0:
            step = tempered
        decrement = -float(np.vdot(gradient, step))
        return decrement if self._advance(step, _LENGTHS, _ARMIJO * decrement) else 0.0

    def hidden_saving(self) -> float:
        """What a step promises, if it is the solver's damping that cuts that step short.

        The true saving is then far larger, along columns that rounding can hardly tell apart.
        """
        gradient = self.gradient()
        step = self.inverse_times(gradient, 1e-3)
        decrement = float(np.vdot(gradient, step))
        damped = grams.DAMPING * np.square(self.solver.scale * step.ravel()).sum()
        return decrement / 2 if 2 * damped > decrement else 0.0

    def run(self, goal: float, tolerance: float) -> None:
        """Step until the decrement is under `goal`, where one standard error is about 1."""
        for _ in range(_MOST_STEPS):
            self.left = self.step(tolerance) / 2
            # Targets may be less noisy than the loss supposes, as they are in small units.
            dispersion = np.fmin(self.at.dispersion(), self.loss.scalar.dispersion)
            if 2 * self.left <= goal * max(dispersion, _ROUNDOFF):
                self.left *= self.solver.gave_up
                return
