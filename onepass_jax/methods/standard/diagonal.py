"""The first-order standard methods, with nothing d × d."""

import functools

import numpy as np

from onepass_jax.methods.reference import Reference
from onepass_jax.methods.standard.regular import StandardMethods, require_noise
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten


class DiagonalMethods(StandardMethods):
    """For Gaussian or constant inputs with a diagonal H. Each matrix is held as its diagonal."""

    def __init__(self, problem: Problem, batch_size: int) -> None:
        self._problem, self._batch_size, self._model = problem, batch_size, problem.model
        reference = Reference(problem, diagonal=True)
        optimum, self._h, self._g = reference.truth()[:3]
        self._v, self._order = reference.efficient_covariance, np.argsort(self._h)
        self._spectrum, self._error = self._h[self._order], flatten(problem.init) - optimum
        self._warm_steps, self._warm_start, self._memory = 0, 0, 1.0
        require_noise(problem, self._h @ self._v, self._h @ self._error**2)

    def _sgd_limit(self, gain: float) -> np.ndarray:
        return gain**2 * self._g / (2 * gain * self._h - 1)

    @property
    def _error_by_eigenvalue(self) -> np.ndarray:
        return self._error[self._order]

    @property
    def _examples_for_h(self) -> float:
        return len(self._h) / self._model.outputs + 2 if not self._model.additive_noise else 1

    @functools.cached_property
    def _stable_gain(self) -> float:
        largest, total = self._spectrum[-1], self._h.sum() / self._model.outputs
        single = 2 * largest + total if not self._model.additive_noise else largest
        return float(self._batch_size / (single + (self._batch_size - 1) * largest))
