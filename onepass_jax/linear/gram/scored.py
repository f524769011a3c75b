"""The losses of some rows at their scores, and sums of their derivatives, each found once."""

import functools

import numpy as np

from onepass_jax.linear.common import grams
from onepass_jax.linear.common.design import Design
from onepass_jax.linear.common.losses import Loss, softmax_losses


class Scored:
    """Rows with the scores z. Gradients and products are in θ, and weighted."""

    # The least tolerance of a step of Newton's method, and the least decrement for each weight
    # that is worth another step after it.
    least_tolerance, least_goal = 0.0, 0.0

    def __init__(self, rows: Design, loss: Loss, z: np.ndarray) -> None:
        self.rows, self.loss, self.z = rows, loss, z

    @functools.cached_property
    def values(self) -> np.ndarray:
        return self.loss.value(self.z, self.rows.y)

    @functools.cached_property
    def slope(self) -> np.ndarray:
        return self.loss.slope(self.z, self.rows.y)

    @functools.cached_property
    def curvature(self) -> np.ndarray:
        return self.loss.curvature(self.z, self.rows.y)

    def gradient(self) -> np.ndarray:
        return self.rows.X.T @ (self.rows.weights[:, None] * self.slope)

    def hessian_times(self, move: np.ndarray) -> np.ndarray:
        bent = self.loss.bend(self.curvature, self.rows.X @ move)
        return self._transposed @ (self.rows.weights[:, None] * bent)

    @functools.cached_property
    def _transposed(self) -> np.ndarray:
        return self.rows.X.T  # which is slow to make of a sparse matrix

    def dispersion(self) -> float:
        """The mean squared slope over the mean curvature."""
        weights = self.rows.weights
        return weights @ np.square(self.slope).sum(1) / (weights @ self.curvature.sum(1))

    def tempered(self, step: np.ndarray) -> np.ndarray:
        """Newton's step, shortened where it is sure to overshoot."""
        return step

    def class_blocks(self) -> np.ndarray | None:
        """The Hessian's block for each class, if those alone should precondition it."""
        return None


class ManyClasses(Scored):
    """Softmax on dense rows, by thin products with the probabilities."""

    least_tolerance, least_goal = 0.02, 1e-3  # that step leaves about a millionth

    @functools.cached_property
    def _softmax(self) -> tuple[np.ndarray, np.ndarray]:
        return softmax_losses(self.z, self.rows.y)

    @functools.cached_property
    def values(self) -> np.ndarray:
        return self._softmax[0]

    @functools.cached_property
    def curvature(self) -> np.ndarray:
        return self._softmax[1]

    @functools.cached_property
    def _weighted(self) -> np.ndarray:
        return self.rows.X.T * self.rows.weights

    @functools.cached_property
    def _blocks(self) -> np.ndarray:
        return grams.class_blocks(self.rows.X, self.rows.weights, self.curvature)

    def gradient(self) -> np.ndarray:
        labels = self.rows.y.astype(np.intp)
        own = [np.bincount(labels, column, self.loss.outputs) for column in self._weighted]
        return self._weighted @ self.curvature - own

    def hessian_times(self, move: np.ndarray) -> np.ndarray:
        means = np.einsum("ij,ij->i", self.curvature @ move.T, self.rows.X)
        own = np.einsum("kij,jk->ik", self._blocks, move)
        return own - (self._weighted * means) @ self.curvature

    def dispersion(self) -> float:
        return 1.0

    def tempered(self, step: np.ndarray) -> np.ndarray:
        """One of many probabilities grows as exp(z), so a move of m should be log(1 + m).

        Else the class that overshoots most would set the length of the step for all.
        """
        squares = np.einsum("ik,kij,jk->k", step, self._blocks, step)
        moves = np.sqrt(squares / np.maximum(self.rows.weights @ self.curvature, 1e-300) + 1e-300)
        return step * np.log1p(moves) / moves

    def class_blocks(self) -> np.ndarray:
        return self._blocks


def scored(rows: Design, loss: Loss, z: np.ndarray) -> Scored:
    is_many = loss.has_many_classes and isinstance(rows.X, np.ndarray)
    return (ManyClasses if is_many else Scored)(rows, loss, z)
