"""The mean and covariance that a forecast carries, and their algebra in two layouts.

In the dense layout x is a vector of n numbers, and matrices are n × n. Where coordinates never
meet, x has the shape (k, d), and a matrix (k, k, d): a small block for each coordinate. All of it
takes NumPy's arrays or JAX's.
"""

from typing import NamedTuple

import numpy as np

from onepass_jax.core.arrays import Traced, namespace


class StateMoments(NamedTuple):
    """Of x, the random part of (parameters, state); or a change in them."""

    mean: np.ndarray  # measured from the state of a run that starts at the optimum
    covariance: np.ndarray
    reals: np.ndarray  # of the clock

    def plus(self, other: "StateMoments", times: float = 1.0) -> "StateMoments":
        return StateMoments(
            *(mine + times * theirs for mine, theirs in zip(self, other, strict=True))
        )


class Slope(NamedTuple):
    """The Jacobians of a step: a change in the moments is multiplied by these."""

    of_random: np.ndarray
    of_reals: np.ndarray


class Effect(NamedTuple):
    """What a step, or a cycle of steps, does to the moments."""

    change: StateMoments
    slope: Slope

    def then(self, later: "Effect") -> "Effect":
        slopes = map(times_matrix, later.slope, self.slope)
        return Effect(self.change.plus(later.change), Slope(*slopes))


class Linearisation(NamedTuple):
    """A step near the mean: x' = x + move + slope·(x − mean) + noise that x does not explain."""

    move: np.ndarray
    slope: np.ndarray
    noise: np.ndarray  # its covariance

    @property
    def jacobian(self) -> np.ndarray:
        identity = np.eye(len(self.slope))
        return self.slope + (identity[..., None] if is_blocked(self.slope) else identity)


class Errors(NamedTuple):
    """Of the estimate, at one step or at each of several."""

    squared_bias: np.ndarray
    variance: np.ndarray
    excess_risk: np.ndarray

    @property
    def squared_error(self) -> np.ndarray:
        return self.squared_bias + self.variance


def is_blocked(matrix: np.ndarray) -> bool:
    return matrix.ndim == 3


def times_vector(matrix: Traced, vectors: Traced) -> Traced:
    """Mv. Here and below, the second argument may have leading axes."""
    if matrix.ndim == 2:
        return vectors @ matrix.T
    if type(matrix) is type(vectors) is np.ndarray:
        return np.einsum("ijb,...jb->...ib", matrix, vectors)
    # XLA fuses these few terms into one loop. Its batched products and its sums are slower.
    return sum(matrix[:, j] * vectors[..., j : j + 1, :] for j in range(len(matrix)))


def times_matrix(matrix: Traced, others: Traced) -> Traced:
    """MA."""
    if matrix.ndim == 2:
        return matrix @ others
    if type(matrix) is type(others) is np.ndarray:
        return np.einsum("ijb,...jkb->...ikb", matrix, others)
    return sum(matrix[:, j, None] * others[..., j : j + 1, :, :] for j in range(len(matrix)))


def on_both_sides(matrix: np.ndarray, others: np.ndarray) -> np.ndarray:
    """MAM'."""
    return times_vector(matrix, times_matrix(matrix, others))


def diagonal(matrix: np.ndarray) -> np.ndarray:
    """Shaped like a vector of the layout."""
    return namespace(matrix).diagonal(matrix, axis1=0, axis2=1).T


def outer(vector: np.ndarray) -> np.ndarray:
    """vv', in either layout."""
    return vector[:, None] * vector[None]


def as_stack(matrix: np.ndarray) -> np.ndarray:
    """With the blocks first, as `numpy.linalg` takes them. A dense matrix is one block."""
    return np.moveaxis(matrix, -1, 0) if is_blocked(matrix) else matrix[None]
