"""Least squares on Gaussian examples: a mean, and a regression. Their fourth moments are known."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from onepass_jax import theory
from onepass_jax.problems.models.base import (
    AffineGradient,
    CurvatureFactor,
    GradientModel,
    as_matrix,
    checked,
)
from onepass_jax.problems.models.linear_loss import linear_curvature
from onepass_jax.problems.models.spectrum import Spectrum
from onepass_jax.problems.truth import Truth


@dataclasses.dataclass(frozen=True)
class GaussianGradient:
    """For x ~ N(0, H), E[xx'Mxx'] = 2HMH + tr(HM)H. Constant inputs add no noise of their own."""

    hessian: np.ndarray
    at_optimum: np.ndarray  # G, or its diagonal
    random_inputs: bool

    @property
    def work(self) -> float:
        return float(len(self.hessian) if self.hessian.ndim == 1 else 2 * len(self.hessian) ** 3)

    def noise(self, error: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        h = self.hessian
        if not self.random_inputs:
            return self.at_optimum
        if h.ndim == 1:
            square = covariance + error**2
            return self.at_optimum + h * (h * square + h @ square)
        square = covariance + error[:, None] * error
        return self.at_optimum + h @ square @ h + (h * square).sum() * h


class GaussianLeastSquares(GradientModel):
    """What a mean and a regression have in common."""

    gaussian, quadratic, is_gradient, has_corner = True, True, True, False

    @property
    @abc.abstractmethod
    def homoscedastic(self) -> bool:
        """Whether the noise is independent of the inputs."""

    @property
    def fisher(self) -> np.ndarray:
        return self.truth.hessian

    def affine_gradient(self, diagonal: bool) -> AffineGradient | None:
        matrices = self.diagonals if diagonal else self.truth[1:3]
        if matrices is None:
            return None
        return GaussianGradient(matrices[0].copy(), matrices[1].copy(), not self.additive_noise)

    def sgd_curve(self, start: np.ndarray, options: Mapping[str, Any]) -> theory.Curve | None:
        diagonals = self.diagonals if np.ndim(options.get("matrix", 1)) < 2 else None
        h, g = diagonals or self.truth[1:3]
        error = start - self.optimum
        return theory.sgd_curve(h, g, error, random_inputs=not self.additive_noise, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianMean(GaussianLeastSquares):
    """The gradient is w − x, for x ~ N(mean, diag(std²))."""

    mean: np.ndarray
    std: np.ndarray

    additive_noise, homoscedastic = True, True

    @functools.cached_property
    def truth(self) -> Truth:
        hessian, covariance = map(as_matrix, self.diagonals)
        return Truth(self.mean, hessian, covariance)

    @property
    def optimum(self) -> np.ndarray:
        return self.mean

    @property
    def diagonals(self) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(len(self.mean)), self.std**2

    def hessian_square(self, middle: np.ndarray) -> np.ndarray:
        return middle

    def spectrum(self, init: np.ndarray) -> Spectrum:
        (ones, variances), zeros = self.diagonals, np.zeros(len(init))
        return Spectrum(ones, init, self.mean, variances, zeros, zeros)

    def mirrored(self, examples: np.ndarray) -> np.ndarray:
        return 2 * self.mean - examples

    def batch_curve(self, examples: np.ndarray) -> theory.Curve:
        variance = self.efficient_limit / examples
        return theory.Curve(variance, np.zeros(len(examples)), variance, variance / 2)


class GaussianRegression(GaussianLeastSquares):
    """A regression with x ~ N(0, Σ), whose noise has the variance noise_std² + (noise_slope·x)².

    Attributes:
        weights: w*.
        eigenvalues: Of Σ.
        basis: Its eigenvectors, as columns. None stands for the axes.
    """

    weights: np.ndarray
    eigenvalues: np.ndarray
    basis: np.ndarray | None
    noise_std: float
    noise_slope: np.ndarray | None

    @property
    def root(self) -> np.ndarray:
        """R with RR' = Σ, or its diagonal."""
        return np.sqrt(self.eigenvalues) * (1 if self.basis is None else self.basis)

    @functools.cached_property
    def inputs(self) -> np.ndarray:
        """Σ, or its diagonal if it has nothing else."""
        return self.eigenvalues if self.basis is None else self.root @ self.root.T

    @property
    def efficient_limit(self) -> float:
        return float(np.sum(self._noise_by_mode / self.eigenvalues**2))

    @property
    def approximation_error(self) -> float:
        return self._noise[0] / 2

    def spectrum(self, init: np.ndarray) -> Spectrum:
        h, start, optimum = self.eigenvalues, *map(self._along_modes, (init, self.weights))
        return Spectrum(h, start, optimum, self._noise_by_mode, h**2, h)

    @functools.cached_property
    def truth(self) -> Truth:
        sigma, (variance, pull) = as_matrix(self.inputs), self._noise
        truth = Truth(self.weights, sigma, variance * sigma + 2 * np.outer(pull, pull))
        return truth if self.inputs.ndim == 1 else checked(truth)

    @property
    def optimum(self) -> np.ndarray:
        return self.weights

    @property
    def diagonals(self) -> tuple[np.ndarray, np.ndarray] | None:
        return (self.eigenvalues, self._noise_by_mode) if self.basis is None else None

    @property
    def homoscedastic(self) -> bool:
        return self.noise_slope is None

    @property
    def curvature(self) -> CurvatureFactor:
        return linear_curvature("squared")

    def hessian_square(self, middle: np.ndarray) -> np.ndarray:
        sigma = self.inputs
        if sigma.ndim == 1:
            return 2 * sigma[:, None] * middle * sigma + np.diag(sigma @ np.diag(middle) * sigma)
        return 2 * sigma @ middle @ sigma + np.vdot(sigma, middle) * sigma

    def mirrored(self, examples: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return examples[0], 2 * examples[0] @ self.weights - examples[1]

    def batch_curve(self, examples: np.ndarray) -> theory.Curve | None:
        if not self.homoscedastic:
            return None
        return theory.batch_curve(self.truth.hessian, noise_std=self.noise_std, steps=examples)

    @property
    def _noise(self) -> tuple[float, np.ndarray]:
        """The noise's mean variance, and Σ·noise_slope."""
        slope, sigma = self.noise_slope, self.inputs
        if slope is None:
            return self.noise_std**2, np.zeros(len(sigma))
        pull = sigma * slope if sigma.ndim == 1 else sigma @ slope
        return self.noise_std**2 + slope @ pull, pull

    @property
    def _noise_by_mode(self) -> np.ndarray:
        """The diagonal of G in the eigenbasis."""
        if self.noise_slope is None:
            return self.noise_std**2 * self.eigenvalues
        variance, pull = self._noise
        return variance * self.eigenvalues + 2 * self._along_modes(pull) ** 2

    def _along_modes(self, vector: np.ndarray) -> np.ndarray:
        return vector if self.basis is None else vector @ self.basis


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianInputs(GaussianRegression):
    """A Gaussian regression that is given by arrays."""

    weights: np.ndarray
    eigenvalues: np.ndarray
    basis: np.ndarray | None
    noise_std: float
    noise_slope: np.ndarray | None = None
