"""An isotropic linear optimiser on a large table, mode by mode in the eigenbasis of its H.

For least squares, the mean is exact, and so is the variance that G causes. What is approximated is
the noise that the error itself adds, which depends on how the modes are correlated. Other losses
are expanded around w*, and the second closure grows with the distance from there.
"""

import numpy as np

from onepass_jax.forecasts import moments
from onepass_jax.forecasts.closures import points
from onepass_jax.forecasts.moments import Linearisation, StateMoments
from onepass_jax.forecasts.recursions.affine import AffineRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.isotropy import is_isotropic, on_vector
from onepass_jax.forecasts.trace.step import Clock, Findings, TracedStep
from onepass_jax.problems import Problem


class DataModes(AffineRecursion):
    """The problem's model gives its `RowModes`."""

    exact = False

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        if not problem.model.has_row_modes or problem.source.sequence is not None:
            return False
        return is_isotropic(step)

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        self._modes = modes = problem.model.row_modes
        on_modes = on_vector(step, len(modes.eigenvalues))
        super().__init__(problem, on_modes, batch_size, modes.eigenvalues)
        self._first = modes.init - modes.optimum
        self._first_size = self._risks(self._first**2) + 1e-300
        shares = modes.from_rows / modes.eigenvalues + 1e-300
        self._share = modes.eigenvalues * shares / np.bincount(modes.bins, shares)[modes.bins]

    def init_and_optimum(self) -> np.ndarray:
        return np.stack([self._modes.init, self._modes.optimum])

    def closures(self, start: Start, findings: Findings | None) -> list[Start]:
        nonlinearity, first = self._modes.nonlinearity, start.moments
        if nonlinearity is not None:
            first = first._replace(mean=nonlinearity.start_factor * first.mean)
        roles = points.roles(
            np.zeros(start.origin.shape, bool), self.traced.sizes, self.traced.point
        )
        return [start, start._replace(moments=first, closure=points.Closure(1, roles))]

    def step_at(self, start: Start, clock: Clock) -> Step:
        offset, of_state, of_gradient = self.affine_parts(clock, start.origin)
        entry, is_second = moments.outer(of_gradient) / self.batch_size, start.closure is not None
        slope = of_state + (of_gradient * self.hessian)[:, None] * np.eye(len(offset), 1)
        nonlinearity = self._modes.nonlinearity

        def step(now: StateMoments) -> Linearisation:
            error, variances = now.mean[0], self._risks(now.covariance[0, 0])
            noise, push = self._noise(error, variances, is_second), offset
            if nonlinearity is not None:
                push = offset + of_gradient * np.sqrt(self.hessian) * (
                    nonlinearity.drift @ variances
                )
                if is_second:
                    typical = nonlinearity.score_variance
                    growth = _growth(typical @ self._risks(error**2), typical @ variances)
                    noise, push = growth * noise, growth * push
            return Linearisation(push + moments.times_vector(slope, now.mean), slope, entry * noise)

        return step

    def _risks(self, squares: np.ndarray) -> np.ndarray:
        """Twice each bin's excess risk on the rows."""
        return np.bincount(self._modes.bins, self._modes.from_rows * squares)

    def _noise(self, error: np.ndarray, variances: np.ndarray, is_second: bool) -> np.ndarray:
        """Of one example's gradient, along each mode."""
        modes = self._modes
        left = self._risks(error * self._first) / self._first_size
        rest, point = self._risks((error - left[modes.bins] * self._first) ** 2), np.append(1, left)
        added = modes.of_mean @ point @ point + modes.of_rest @ rest
        added += modes.of_variance[is_second] @ variances
        return modes.noise + self._share * added[modes.bins]


def _growth(squared_shift: float, variance: float) -> float:
    """How far the curvature may be off, where the scores have this shift and this variance.

    No derivative of these losses is much larger than their second. So the mean curvature on the way
    changes by at most half the shift, and half the variance. Half of that is taken, as the changes
    have both signs among the rows. Doubling is enough for a refusal.
    """
    return 1 + np.tanh((np.sqrt(abs(squared_shift)) + abs(variance)) / 4)
