"""Several Gaussian regressions that share their inputs, with a d × k matrix of parameters.

In the order of `ravel`, H and G are those of one output, times the identity in a Kronecker product.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from onepass_jax import theory
from onepass_jax.problems.models.gaussian import GaussianInputs, GaussianLeastSquares
from onepass_jax.problems.models.spectrum import Spectrum
from onepass_jax.problems.truth import Truth
from onepass_jax.theory.derivatives import require_room_for_matrices


@dataclasses.dataclass(frozen=True)
class _SharedInputs:
    """Isserlis's theorem, for the gradient x(x'U − noise) at the d × k error U."""

    hessian: np.ndarray
    at_optimum: np.ndarray  # G, or its diagonal
    outputs: int

    @property
    def work(self) -> float:
        return float(len(self.hessian) if self.hessian.ndim == 1 else 2 * len(self.hessian) ** 3)

    def noise(self, error: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        h, k = self.hessian, self.outputs
        if h.ndim == 1:
            risks = (h * (covariance + error**2)).reshape(-1, k)
            return self.at_optimum + h * (risks + risks.sum(axis=0)).ravel()
        sigma, square = h[::k, ::k], covariance + error[:, None] * error
        by_output = (len(sigma), k) * 2
        between = (sigma[:, None, :, None] * square.reshape(by_output)).sum(axis=(0, 2))
        swapped = (h @ square @ h).reshape(by_output).swapaxes(0, 2)
        shared = sigma[:, None, :, None] * between[:, None]
        return self.at_optimum + (swapped + shared).reshape(h.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianOutputs(GaussianLeastSquares):
    """Given the inputs, the noise of each output is independent of the others'.

    Attributes:
        single: The regression of the first output.
        weights: w*, with a column for each output.
    """

    single: GaussianInputs
    weights: np.ndarray

    @property
    def outputs(self) -> int:
        return self.weights.shape[1]

    @functools.cached_property
    def truth(self) -> Truth:
        require_room_for_matrices(self.weights.size)
        h, g = (np.kron(each, np.eye(self.outputs)) for each in self.single.truth[1:3])
        return Truth(self.optimum, h, g)

    @property
    def optimum(self) -> np.ndarray:
        return self.weights.ravel()

    @property
    def diagonals(self) -> tuple[np.ndarray, np.ndarray] | None:
        if (found := self.single.diagonals) is None:
            return None
        return found[0].repeat(self.outputs), found[1].repeat(self.outputs)

    @property
    def efficient_limit(self) -> float:
        return self.outputs * self.single.efficient_limit

    @property
    def homoscedastic(self) -> bool:
        return self.single.homoscedastic

    def affine_gradient(self, diagonal: bool) -> _SharedInputs | None:
        matrices = self.diagonals if diagonal else self.truth[1:3]
        if matrices is None:
            return None
        return _SharedInputs(matrices[0].copy(), matrices[1].copy(), self.outputs)

    def spectrum(self, init: np.ndarray) -> Spectrum:
        """An output's risk adds only to its own noise. In their sum, that is a kth of it to all."""
        modes = [each.spectrum(start) for each, start in zip(self._each, init.T, strict=True)]
        joined = Spectrum(*np.hstack(modes))
        return joined._replace(shared=joined.shared / self.outputs)

    def hessian_square(self, middle: np.ndarray) -> np.ndarray:
        h = self.truth.hessian
        spread = _SharedInputs(h, np.zeros_like(h), self.outputs).noise(np.zeros(len(h)), middle)
        return spread + h @ middle @ h

    def mirrored(self, examples: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return examples[0], 2 * examples[0] @ self.weights - examples[1]

    def sgd_curve(self, start: np.ndarray, options: Mapping[str, Any]) -> theory.Curve | None:
        if np.ndim(options.get("matrix", 1)):  # it may mix the outputs
            return None
        starts = start.reshape(self.weights.shape).T
        curves = [each.sgd_curve(w, options) for each, w in zip(self._each, starts, strict=True)]
        return theory.Curve(*np.sum(np.array(curves), axis=0))

    def batch_curve(self, examples: np.ndarray) -> theory.Curve | None:
        curve = self.single.batch_curve(examples)
        return curve and theory.Curve(*self.outputs * np.array(curve))

    @property
    def _each(self) -> list[GaussianInputs]:
        return [dataclasses.replace(self.single, weights=column) for column in self.weights.T]
