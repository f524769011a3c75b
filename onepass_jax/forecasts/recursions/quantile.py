"""An affine optimiser on a quantile regression with Gaussian inputs and noise.

Each example's gradient jumps, but their mean is smooth. At the error u, let s² = σ² + u'Σu, and let
c be the noise's shift. By Stein's lemma, the mean gradient is fΣu with f = φ(c/s)/s, and its second
moment (τ² + (1 − 2τ)Φ(c/s))Σ − (1 − 2τ)(cf/s²)Σuu'Σ. Only the shape of u is assumed.
"""

import numpy as np
import scipy.special

from onepass_jax.forecasts.closures import points
from onepass_jax.forecasts.moments import Linearisation, StateMoments
from onepass_jax.forecasts.recursions.affine import AffineRecursion
from onepass_jax.forecasts.recursions.approximate import ApproximateRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.problems import Problem
from onepass_jax.problems.models.base import as_matrix
from onepass_jax.problems.models.quantile import QuantileCorner

_PAIRS = 512  # of points for u, and two more for each parameter; their means are then within 1%


class QuantileRegression(AffineRecursion, ApproximateRecursion):
    """The means over u are taken on points with its mean and covariance."""

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        return step.affine and isinstance(problem.model, QuantileCorner)

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        model, pairs = problem.model, _PAIRS + 2 * problem.size
        assert isinstance(model, QuantileCorner)
        super().__init__(problem, step, batch_size, work=20.0 * pairs * problem.size**2)
        self._tau, self._std, self._inputs = (
            model.quantile,
            model.noise_std,
            as_matrix(model.inputs),
        )
        self._halves = [
            points.standardised(
                shape, np.full(pairs, 1 / pairs), problem.size, np.random.default_rng(i)
            )
            for i, shape in enumerate(points.SHAPES)
        ]

    def step_at(self, start: Start, clock: Clock) -> Step:
        offset, of_state, of_gradient = self.affine_parts(clock, start.origin)
        half, point = self._halves[self.closure_of(start).which], self.traced.point

        def step(now: StateMoments) -> Linearisation:
            values, vectors = np.linalg.eigh(np.nan_to_num(now.covariance[point, point]))
            away = np.vstack([half, -half]) @ (vectors * np.sqrt(np.abs(values))) @ vectors.T
            gradient, hessian, noise = self._gradients(now.mean[point], away)
            move = offset + of_state @ now.mean + of_gradient @ gradient
            slope = of_state + of_gradient @ hessian @ self.selector(len(of_state))
            return Linearisation(move, slope, of_gradient @ noise @ of_gradient.T)

        return step

    def _gradients(self, centre: np.ndarray, away: np.ndarray) -> tuple[np.ndarray, ...]:
        """Over the errors centre + away: a batch's mean gradient, its slope, and what is left."""
        tau, inputs = self._tau, self._inputs
        pulls = (centre + away) @ inputs
        s = np.sqrt(self._std**2 + np.sum(pulls * (centre + away), axis=1))
        z = self._std * scipy.special.ndtri(tau) / s
        f = np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * s)

        def mean_of(of_inputs: np.ndarray, of_pulls: np.ndarray) -> np.ndarray:
            return of_inputs.mean() * inputs + (pulls.T * of_pulls) @ pulls / len(pulls)

        hessian, means = mean_of(f, f * (z**2 - 1) / s**2), f[:, None] * pulls
        square = tau**2 + (1 - 2 * tau) * scipy.special.ndtr(z)
        within = mean_of(square, -(1 - 2 * tau) * z * f / s - f**2)
        left = means - means.mean(axis=0) - away @ hessian
        return means.mean(axis=0), hessian, within / self.batch_size + left.T @ left / len(left)
