"""What the approximate recursions share: each is followed under two closures."""

import functools

import numpy as np

from onepass_jax.forecasts.closures import points, probing
from onepass_jax.forecasts.recursions.interface import Recursion, Start
from onepass_jax.forecasts.trace.counters import Counters


class ApproximateRecursion(Recursion):
    """It needs concrete settings, as it tries the step out to learn what each part of x is."""

    exact = False

    def closures(self, start: Start, counters: Counters) -> list[Start]:
        step, positive = self.traced, np.zeros(start.origin.size, bool)
        if not step.affine:
            positive = self._probe.positive_entries(counters, start.clock, start.origin.ravel())
        roles = points.roles(positive.reshape(start.origin.shape), step.sizes, step.point)
        return [start._replace(closure=points.Closure(i, roles)) for i in range(len(points.SHAPES))]

    def example_batches(self) -> probing.ExampleBatches | None:
        """Batches of the problem's own to try the step on, beside made-up gradients."""
        return None

    @staticmethod
    def closure_of(start: Start) -> points.Closure:
        assert start.closure is not None, "The start must be one of those that `closures` gives."
        return start.closure

    @functools.cached_property
    def _probe(self) -> probing.Probe:
        diagonals = self.problem.model.diagonals if self.blocked else None
        noise = np.diag(self.problem.gradient_covariance) if diagonals is None else diagonals[1]
        size = np.sqrt(noise / self.batch_size) + (not noise.any())
        return probing.Probe(self.traced, size, self.example_batches())
