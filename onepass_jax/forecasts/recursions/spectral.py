"""A linear optimiser that treats all parameters alike, mode by mode in the eigenbasis of H.

Each mode has a few moments of its own, and the modes meet only in the excess risk, which drives the
noise. Modes of nearly one eigenvalue are merged, so the cost does not grow with the dimension.
"""

import numpy as np

from onepass_jax.forecasts import moments
from onepass_jax.forecasts.moments import Linearisation, StateMoments
from onepass_jax.forecasts.recursions.affine import AffineRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.isotropy import is_isotropic, on_vector
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.problems import Problem

_FEW = 1024  # parameters along the axes, which are quicker to follow one by one than to merge


class SpectralModes(AffineRecursion):
    """The problem's model gives its `Spectrum`."""

    exact = True

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        if not (step.affine and step.coordinatewise) or problem.source.sequence is not None:
            return False
        if problem.size <= _FEW and problem.model.diagonals is not None:
            return False
        return problem.model.spectrum(problem.init) is not None and is_isotropic(step)

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        spectrum = problem.model.spectrum(problem.init)
        assert spectrum is not None
        self._modes = spectrum.merged()
        on_modes = on_vector(step, len(self._modes.eigenvalues))
        super().__init__(problem, on_modes, batch_size, self._modes.eigenvalues)

    def init_and_optimum(self) -> np.ndarray:
        return np.stack([self._modes.init, self._modes.optimum])

    def step_at(self, start: Start, clock: Clock) -> Step:
        offset, of_state, of_gradient = self.affine_parts(clock, start.origin)
        modes, entry = self._modes, moments.outer(of_gradient) / self.batch_size
        slope = of_state + (of_gradient * self.hessian)[:, None] * np.eye(len(offset), 1)

        def step(now: StateMoments) -> Linearisation:
            squares = now.mean[0] ** 2 + now.covariance[0, 0]  # the parameters are the first array
            noise = modes.noise + modes.own * squares + modes.shared * (self.hessian @ squares)
            return Linearisation(
                offset + moments.times_vector(slope, now.mean), slope, entry * noise
            )

        return step
