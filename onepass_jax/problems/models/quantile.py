"""A quantile regression on Gaussian inputs and noise, whose loss has a corner."""

import dataclasses
import functools

import numpy as np
import scipy

from onepass_jax.problems.models.base import GradientModel, as_matrix, checked
from onepass_jax.problems.truth import Truth


@dataclasses.dataclass(frozen=True, eq=False)
class QuantileCorner(GradientModel):
    """With f the noise's density at its quantile τ, H = fΣ and G = τ(1 − τ)Σ.

    Attributes:
        weights: w*.
        inputs: Σ, or its diagonal if it has nothing else.
    """

    weights: np.ndarray
    inputs: np.ndarray
    quantile: float
    noise_std: float

    has_corner, is_gradient = True, True

    @functools.cached_property
    def truth(self) -> Truth:
        hessian, covariance = map(as_matrix, self._matrices)
        truth = Truth(self.weights, hessian, covariance, has_corner=True)
        return truth if self.inputs.ndim == 1 else checked(truth)

    @property
    def optimum(self) -> np.ndarray:
        return self.weights

    @property
    def diagonals(self) -> tuple[np.ndarray, np.ndarray] | None:
        return self._matrices if self.inputs.ndim == 1 else None

    @property
    def _matrices(self) -> tuple[np.ndarray, np.ndarray]:
        tau, normal = self.quantile, scipy.stats.norm
        density = normal.pdf(normal.ppf(tau)) / self.noise_std
        return density * self.inputs, tau * (1 - tau) * self.inputs
