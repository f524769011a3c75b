"""What the approximate recursions share: each is followed under two closures."""

import functools
from collections.abc import Callable

import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted_briefly, jitted_once
from onepass_jax.forecasts.closures import points, probing
from onepass_jax.forecasts.recursions.interface import Recursion, Start
from onepass_jax.forecasts.trace.counters import Counters
from onepass_jax.forecasts.trace.step import Findings

_BRIEF = 2e7  # multiplications in a step; a few hundred such take about as long as compiling one


class ApproximateRecursion(Recursion):
    """It needs concrete settings, as it tries the step out to learn what each part of x is."""

    exact = False

    def try_out(self, start: Start, counters: Counters) -> Findings | None:
        if self.traced.affine or self.traced.findings is not None:
            return self.traced.findings
        return self._probe(counters, start.clock, start.origin.ravel())

    def closures(self, start: Start, findings: Findings | None) -> list[Start]:
        step, origin = self.traced, start.origin
        positive = findings.positive if findings else np.zeros(origin.size, bool)
        roles = points.roles(positive.reshape(origin.shape), step.sizes, step.point)
        first = step.first_held(start.clock, origin.ravel()[step.point]) if step.keys else []
        held = [leaf[None] for leaf in first]
        closures = (points.Closure(i, roles, held) for i in range(len(points.SHAPES)))
        return [start._replace(closure=closure) for closure in closures]

    def example_batches(self) -> probing.ExampleBatches | None:
        """Batches of the problem's own to try the step on, beside made-up gradients."""
        return None

    def jitted(self, step: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return jitted_briefly(step, optimised=True) if self.work <= _BRIEF else jitted_once(step)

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
