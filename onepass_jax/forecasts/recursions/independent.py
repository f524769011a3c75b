"""An affine optimiser on a quadratic loss: the moments follow an exact recursion.

With x' = x + a + Ax + Bg, and a gradient g = Hu + noise at the error u of the parameters in x,
the Jacobian is J = I + A + BH, and P' = JPJ' + B·Cov(noise)·B'.
"""

import numpy as np

from onepass_jax.forecasts import moments
from onepass_jax.forecasts.moments import Linearisation, StateMoments
from onepass_jax.forecasts.recursions.affine import AffineRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.problems import Problem
from onepass_jax.problems.models.base import AffineGradient


class IndependentExamples(AffineRecursion):
    """The problem's model gives H and the noise, as functions of the moments of u."""

    exact = True

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        is_independent = problem.source.sequence is None
        return step.affine and is_independent and _gradient(problem, step) is not None

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        gradient = _gradient(problem, step)
        assert gradient is not None
        super().__init__(problem, step, batch_size, gradient.hessian, gradient.work)
        self._gradient = gradient

    def step_at(self, start: Start, clock: Clock) -> Step:
        offset, of_state, of_gradient = self.affine_parts(clock, start.origin)
        point, h = self.traced.point, self.hessian
        if self.blocked:  # the parameters are the first array
            slope = of_state + (of_gradient * h)[:, None] * np.eye(len(of_state), 1)
        else:
            slope = of_state + of_gradient @ h @ self.selector(len(of_state))

        def step(now: StateMoments) -> Linearisation:
            if self.blocked:
                noise = self._gradient.noise(now.mean[0], now.covariance[0, 0])
                noise = moments.outer(of_gradient) * noise
            else:
                noise = self._gradient.noise(now.mean[point], now.covariance[point, point])
                noise = of_gradient @ noise @ of_gradient.T
            move = offset + moments.times_vector(slope, now.mean)
            return Linearisation(move, slope, noise / self.batch_size)

        return step


def _gradient(problem: Problem, step: TracedStep) -> AffineGradient | None:
    """By its diagonals, where both the optimiser and the problem keep coordinates apart."""
    by_diagonals = problem.model.affine_gradient(diagonal=True) if step.coordinatewise else None
    return by_diagonals or problem.model.affine_gradient(diagonal=False)
