"""The interface of a gradient model, and the two models that know least."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from jax.tree_util import Partial

from onepass_jax import theory
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.core.memory import require_memory
from onepass_jax.problems.models.row_modes import RowModes
from onepass_jax.problems.models.spectrum import Spectrum
from onepass_jax.problems.truth.values import Truth, checked_matrices


class AffineGradient(Protocol):
    """One example's gradient is Hu plus noise, where u = w − w*. Both are known exactly.

    Where coordinates never meet, each matrix is given by its diagonal.
    """

    @property
    def hessian(self) -> np.ndarray:
        """H, or its diagonal."""

    @property
    def work(self) -> float:
        """About how many multiplications `noise` takes."""

    def noise(self, error: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Cov(g − Hu), where u has this mean and covariance. It takes JAX's arrays too."""


class CurvatureFactor(NamedTuple):
    """A linear model's example has the Hessian vv' + diag(l2), where v = factor(w, example)."""

    factor: Partial
    l2: np.ndarray | None


class GradientModel(abc.ABC):
    """What a problem knows of its own gradient. Studies and forecasts ask it, and nothing else.

    A model must give the `truth`. Every other answer has a default that claims nothing, and each
    that a model overrides buys speed or exactness.
    """

    @property
    @abc.abstractmethod
    def truth(self) -> Truth:
        """w* as a flat vector, with H and G as matrices."""

    def sharper_truth(self, samples: int) -> Truth:
        """The truth, with an estimated w* refined on this many examples."""
        return self.truth

    @property
    def has_optimum(self) -> bool:
        return True

    @property
    def optimum(self) -> np.ndarray:
        """w*, flat. A model that knows it outright gives it without making H."""
        return self.truth.optimum

    @property
    def diagonals(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The diagonals of H and G, if H has nothing else."""
        return None

    @property
    def flat_directions(self) -> np.ndarray | None:
        """Orthonormal columns along which the loss is flat, if there are any."""
        return None

    @property
    def has_compact_truth(self) -> bool:
        return False

    @property
    def compact_truth(self) -> tuple[Truth, np.ndarray]:
        """For many parameters: a truth with only products with H and no G; and V's diagonal."""
        raise NotImplementedError

    @property
    def efficient_covariance(self) -> np.ndarray:
        """H⁻¹GH⁻¹."""
        return theory.sandwich(self.truth.invertible_hessian, self.truth.gradient_covariance)

    @property
    def efficient_limit(self) -> float:
        """tr H⁻¹GH⁻¹."""
        if self.diagonals is not None:
            hessian, variances = self.diagonals
            return float(np.sum(variances / hessian**2))
        return float(np.trace(self.efficient_covariance))

    @property
    def approximation_error(self) -> float | None:
        """The loss at w* that a larger model might remove, if it is known in closed form."""
        return None

    @property
    def has_corner(self) -> bool:
        """Whether the gradient jumps, so that an example's own Hessian says nothing of H."""
        return self.truth.has_corner

    @property
    def is_gradient(self) -> bool:
        """Whether the steps descend a loss, as those of temporal differences do not."""
        return self.truth.is_gradient

    @property
    def quadratic(self) -> bool:
        """Whether the gradient is known to be affine in the parameters."""
        return False

    @property
    def additive_noise(self) -> bool:
        """Whether every example has the same Hessian, so that the noise does not grow with u."""
        return False

    @property
    def gaussian(self) -> bool:
        """Whether this is least squares on independent Gaussian examples, as `theory` assumes."""
        return False

    @property
    def outputs(self) -> int:
        """Of a linear model: how many scores share an example's inputs, on the last axis of w."""
        return 1

    @property
    def curvature(self) -> CurvatureFactor | None:
        """The form of an example's Hessian, if the model is linear."""
        return None

    @property
    def fisher(self) -> np.ndarray | None:
        """The Fisher information, where it is a fixed matrix."""
        return None

    def hessian_square(self, middle: np.ndarray) -> np.ndarray | None:
        """E[H_z' M H_z] for single examples' Hessians, if there is a better way than sampling."""
        return None

    def affine_gradient(self, diagonal: bool) -> AffineGradient | None:
        """The exact moments of the gradient, if there are any. They give an exact forecast.

        Args:
            diagonal: Give them by their diagonals, or None if coordinates meet in the noise.
        """
        return None

    def spectrum(self, init: PyTree) -> Spectrum | None:
        """The problem along H's eigenvectors, if they meet only in the excess risk."""
        return None

    @property
    def has_row_modes(self) -> bool:
        """Whether it has `row_modes`, and is too large for a better forecast than theirs."""
        return False

    @property
    def row_modes(self) -> RowModes:
        """A table along H's eigenvectors, with the fourth moments of its rows."""
        raise NotImplementedError

    def mirrored(self, examples: PyTree) -> PyTree | None:
        """Equally likely examples with the opposite gradient at w*, if the noise is symmetric."""
        return None

    def sgd_curve(self, start: np.ndarray, options: Mapping[str, object]) -> theory.Curve | None:
        """The exact error of SGD from `start`, with these options of `theory.sgd_curve`."""
        return None

    def batch_curve(self, examples: np.ndarray) -> theory.Curve | None:
        """The exact error of the optimum of so many examples."""
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class KnownTruth(GradientModel):
    """w*, H and G in closed form, and perhaps the form of an example's Hessian."""

    values: Truth
    factor: CurvatureFactor | None = None

    @functools.cached_property
    def truth(self) -> Truth:
        return checked(self.values)

    @property
    def curvature(self) -> CurvatureFactor | None:
        return self.factor


@dataclasses.dataclass(frozen=True, eq=False)
class UnknownOptimum(GradientModel):
    """Nothing is known or sought, as for a neural network."""

    name: str

    @property
    def has_optimum(self) -> bool:
        return False

    @property
    def truth(self) -> Truth:
        raise InputError(
            f'{self.name} has optimum="unknown", so it has no w*, H or G. Standard methods, '
            "limits, forecasts and decompositions need them. Give op.study your own optax "
            "transforms and steps, and it records their metrics."
        )


def refuse_flat_directions(model: GradientModel) -> None:
    """For the forecasts that invert H."""
    if model.flat_directions is not None:
        raise InputError(
            "The loss is flat along some mix of the parameters, so a forecast needs a linear "
            "optimiser that treats them all alike and has no warm start. For other methods, "
            "penalise every parameter: pass l2 > 0, fit_intercept=False and a column of ones."
        )


def checked(truth: Truth) -> Truth:
    """The same truth, after checking that H is stable and that G is a covariance."""
    h, g = checked_matrices(len(truth.optimum), truth.hessian, truth.gradient_covariance)
    assert h is not None
    assert g is not None
    return truth._replace(hessian=h, gradient_covariance=g)


def as_matrix(matrix: np.ndarray) -> np.ndarray:
    """A matrix in full, which may have been given by its diagonal."""
    if matrix.ndim == 2:
        return matrix
    require_memory(
        64 * len(matrix) ** 2,
        f"H and G as matrices, for {len(matrix):,} parameters,",
        "op.forecast needs neither, nor does op.study with covariances=False.",
    )
    return np.diag(matrix)
