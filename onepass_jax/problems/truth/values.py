"""w*, H and G: as a user gives them, and as they are known in the end."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.core.matrices import symmetric_matrix
from onepass_jax.problems.parameters import checked_params, flatten
from onepass_jax.theory.derivatives import require_room_for_matrices
from onepass_jax.theory.limits import positive_diagonal, stable_matrix


class Truth(NamedTuple):
    """What the runs are measured against, and how well it is known."""

    optimum: np.ndarray  # flat
    hessian: np.ndarray
    gradient_covariance: np.ndarray
    optimum_samples: float = np.inf  # w* is off by an error of covariance V / this
    limit_stderr: float = 0.0  # of tr V, relative
    has_corner: bool = False  # gradients jump, so an example's own Hessian says nothing of H
    is_gradient: bool = True  # False if the steps descend no loss. H need not be symmetric then
    memory: float = 1.0  # about how many examples a chain takes to forget its state
    # Orthonormal columns along which the loss is flat. Errors leave them out.
    flat: np.ndarray | None = None

    @property
    def flat_curvature(self) -> np.ndarray | float:
        """A typical curvature along the flat directions, and none along any other."""
        if self.flat is None:
            return 0.0
        return np.trace(self.hessian) / len(self.hessian) * self.flat @ self.flat.T

    @property
    def invertible_hessian(self) -> np.ndarray:
        """No gradient has a part along a flat direction, so this acts on them as H⁺ would."""
        return self.hessian if self.flat is None else self.hessian + self.flat_curvature


class Given(NamedTuple):
    """What the user knows of the truth, flat."""

    optimum: np.ndarray | None
    hessian: np.ndarray | None
    gradient_covariance: np.ndarray | None

    @property
    def diagonals(self) -> tuple[np.ndarray, np.ndarray] | None:
        h, g = self.hessian, self.gradient_covariance
        return None if h is None or g is None or h.ndim > 1 else (h, g)

    def in_full(self) -> "Given":
        return (
            self if self.diagonals is None else Given(self.optimum, *map(np.diag, self.diagonals))
        )


def checked_truth(
    init: PyTree, optimum: PyTree, hessian: ArrayLike | None, covariance: ArrayLike | None
) -> Given:
    """H and G stay vectors, if both are given by their diagonals and w* is given too."""
    size = len(flatten(init))
    if optimum is not None:
        optimum = checked_params("optimum", optimum)
        if jax.tree.map(np.shape, optimum) != jax.tree.map(np.shape, init):
            raise InputError(
                f"optimum must be shaped like init, {jax.tree.map(np.shape, init)}, "
                f"but is {jax.tree.map(np.shape, optimum)}."
            )
        optimum = flatten(optimum)
        if np.shape(hessian) == np.shape(covariance) == (size,):  # type: ignore[arg-type]
            variances = np.array(covariance, np.float64)
            if not np.all((variances >= 0) & (variances < np.inf)):
                raise InputError("gradient_covariance must hold finite variances of at least 0.")
            return Given(optimum, positive_diagonal("The Hessian H", np.array(hessian)), variances)
    return Given(optimum, *checked_matrices(size, hessian, covariance))


def checked_matrices(
    size: int, hessian: ArrayLike | None, covariance: ArrayLike | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """H and G in full, after checking that H is stable and that G is a covariance."""
    if hessian is not None or covariance is not None:
        require_room_for_matrices(size)
    h = None if hessian is None else stable_matrix("The Hessian H", hessian, size)
    g = None if covariance is None else symmetric_matrix("gradient_covariance", covariance, size)
    if g is not None and np.linalg.eigvalsh(g)[0] < -1e-6 * np.abs(g).max():
        raise InputError("gradient_covariance has a negative eigenvalue, so it is none.")
    return h, g
