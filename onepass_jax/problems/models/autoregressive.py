"""The mean of an AR(1) series: the gradient is u plus noise that remembers its last value."""

import dataclasses
import functools

import numpy as np

from onepass_jax import theory
from onepass_jax.problems.models.base import GradientModel, as_matrix
from onepass_jax.problems.truth import Truth


@dataclasses.dataclass(frozen=True, eq=False)
class AutoregressiveNoise(GradientModel):
    """Each coordinate is its own series, with this standard deviation and correlation ρ."""

    mean: np.ndarray
    std: float
    correlation: float

    quadratic, additive_noise = True, True

    @functools.cached_property
    def truth(self) -> Truth:
        rho, identity = self.correlation, as_matrix(np.ones(len(self.mean)))
        long_run = self.std**2 * (1 + rho) / (1 - rho) * identity
        return Truth(self.mean, identity, long_run, memory=1 / (1 - abs(rho)))

    def hessian_square(self, middle: np.ndarray) -> np.ndarray:
        return middle

    def batch_curve(self, examples: np.ndarray) -> theory.Curve:
        inflation = theory.correlation_inflation(self.correlation, examples)
        variance = len(self.mean) * self.std**2 * inflation / examples
        return theory.Curve(variance, np.zeros(len(examples)), variance, variance / 2)
