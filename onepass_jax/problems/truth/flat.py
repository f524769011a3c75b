"""Directions along which a linear model's loss is flat, so that its optimum is a whole plane."""

import numpy as np
import scipy.linalg

_SINGULAR = 1e-10  # an eigenvalue of a matrix with a unit diagonal, as in `positive_definite`


def null_space(matrix: np.ndarray) -> np.ndarray:
    """Orthonormal columns. They are found at a unit diagonal, so that units do not matter."""
    units = np.sqrt(np.diag(matrix))
    units[units == 0] = 1
    values, vectors = np.linalg.eigh(matrix / np.outer(units, units))
    return np.linalg.qr(vectors[:, values <= _SINGULAR] / units[:, None])[0]


def curved_modes(hessian: np.ndarray, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising eigenvalues of H and its eigenvectors, without those in the span of `flat`."""
    flat, count = flat.astype(hessian.dtype), len(hessian) - flat.shape[1]
    lifted = 2 * np.linalg.norm(hessian) * flat @ flat.T  # above every other eigenvalue
    lifted += hessian
    values, vectors = scipy.linalg.eigh(lifted.T, overwrite_a=True, driver="evd")
    return values[:count].astype(np.float64), vectors[:, :count]


def pseudo_inverse(matrix: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """Of a matrix whose null space is `flat`. It is inverted at a unit diagonal."""
    units = np.sqrt(np.diag(matrix))
    units[units == 0] = 1
    scale, null = np.outer(units, units), np.linalg.qr(flat * units[:, None])[0]
    inverse = np.linalg.inv(matrix / scale + null @ null.T) / scale
    inverse -= flat @ (flat.T @ inverse)
    return inverse - inverse @ flat @ flat.T
