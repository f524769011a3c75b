"""An affine optimiser on gradients Hu + e, where the noise e is an AR(1) series. It is exact.

The last example's noise joins x as d more numbers. Given those, the next batch is independent of
the past, and so the recursion of the moments closes again.
"""

import numpy as np

from onepass_jax.core.arrays import namespace
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.moments import Linearisation
from onepass_jax.forecasts.recursions.affine import AffineRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.problems import Problem
from onepass_jax.problems.models.autoregressive import AutoregressiveNoise


class AutoregressiveExamples(AffineRecursion):
    """The series starts from its stationary distribution."""

    exact = True

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        return step.affine and isinstance(problem.model, AutoregressiveNoise)

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        model, b = problem.model, batch_size
        assert isinstance(model, AutoregressiveNoise)
        size, rho = problem.size, model.correlation
        super().__init__(problem, step, b, work=size**3.0, extra=size)
        self._noise = model.std**2 * np.eye(size)
        # Of the pair (a batch's mean e, its last e): its slope on the e before, and what is left.
        with_last = (1 - rho**b) / (b * (1 - rho))
        of_mean = (1 + rho - 2 * rho * with_last) / (b * (1 - rho))
        self._carried = np.array([rho * with_last, rho**b])
        left = np.array([[of_mean, with_last], [with_last, 1]]) - moments.outer(self._carried)
        self._fresh = np.kron(left, self._noise)

    def extra_covariance(self, error: np.ndarray) -> np.ndarray:
        return self._noise

    def step_at(self, start: Start, clock: Clock) -> Step:
        size, own = len(self._noise), sum(self.traced.sizes)
        offset, of_state, of_gradient = self.affine_parts(clock, start.origin[:own])
        xp, identity, zeros = namespace(offset), np.eye(size), np.zeros((size, own))
        entry = xp.block([[of_gradient, zeros.T], [0 * identity, identity]])
        of_state = of_state + of_gradient @ self.hessian @ self.selector(own)
        of_noise = entry @ np.kron(self._carried[:, None], identity) - np.eye(
            own + size, size, -own
        )
        slope = xp.hstack([xp.vstack([of_state, zeros]), of_noise])
        offset, noise = xp.pad(offset, (0, size)), entry @ self._fresh @ entry.T
        return lambda now: Linearisation(offset + slope @ now.mean, slope, noise)
