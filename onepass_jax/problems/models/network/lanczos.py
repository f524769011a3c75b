"""Block Lanczos: a small subspace in which functions of a large matrix act on a few vectors.

After m steps, u'f(H)v is exact for any two vectors of the first block, and any polynomial f of a
degree below 2m (Golub and Meurant, 2010).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

# Of a product's length. What is left below it is rounding, as the vectors are kept in float32.
_ROUNDING = 2e-6


class RitzPairs(NamedTuple):
    """The eigenvalues of H within the subspace, largest first, and their vectors."""

    values: np.ndarray
    vectors: np.ndarray  # a column each, in the coordinates of the basis
    residuals: np.ndarray  # |Hv − hv|


class BlockLanczos:
    """Grows on demand. What it gives for a depth does not depend on how far it has grown.

    Args:
        product: From vectors, in rows, to their products with a symmetric H.
        start: The first block, in rows. They need not be independent.
    """

    def __init__(self, product: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> None:
        self._product = product
        self._blocks = [orthonormal_rows(start, _ROUNDING).astype(np.float32)]
        self._diagonal: list[np.ndarray] = []
        self._below: list[np.ndarray] = []

    @property
    def first_block(self) -> np.ndarray:
        return self._blocks[0]

    @property
    def depth(self) -> int:
        return len(self._diagonal)

    def step(self) -> None:
        """Multiply the last block by H, and add what is new in the products to the basis."""
        last = self._blocks[-1]
        rest = np.array(self._product(last) if len(last) else last, np.float32)
        longest = np.linalg.norm(rest, axis=1).max(initial=0)
        diagonal = np.float64(rest) @ last.T
        self._project_out(rest, self._blocks[-2:])
        self._project_out(rest, self._blocks)
        new = _spanning(rest.astype(float), _ROUNDING * longest).astype(np.float32)
        # A short vector's rounding has grown with it, and is no longer normal to the basis.
        self._project_out(new, self._blocks)
        new = _spanning(new.astype(float), 0.5)
        self._diagonal.append((diagonal + diagonal.T) / 2)
        self._below.append(new @ rest.T)
        self._blocks.append(new.astype(np.float32))

    def ritz_pairs(self, depth: int) -> RitzPairs:
        """Within the first so many blocks."""
        matrix, edge = scipy.linalg.block_diag(*self._diagonal[:depth]), 0
        for block in self._below[: depth - 1]:
            (rows, columns), middle = block.shape, edge + block.shape[1]
            matrix[middle : middle + rows, edge:middle], edge = block, edge + columns
        values, vectors = np.linalg.eigh(matrix)  # it reads the lower triangle
        residuals = np.linalg.norm(self._below[depth - 1] @ vectors[edge:], axis=0)
        return RitzPairs(np.maximum(values[::-1], 0), vectors[:, ::-1], residuals[::-1])

    def combined(self, coordinates: np.ndarray) -> np.ndarray:
        """The vectors that have these coordinates in the basis, in rows."""
        found, edge = np.zeros((len(coordinates), self._blocks[0].shape[1]), np.float32), 0
        for block in self._blocks:
            if edge < coordinates.shape[1]:
                found += np.float32(coordinates[:, edge : edge + len(block)]) @ block
            edge += len(block)
        return found

    @staticmethod
    def _project_out(vectors: np.ndarray, blocks: list[np.ndarray]) -> None:
        for block in blocks:
            vectors -= (vectors @ block.T) @ block


def orthonormal_rows(vectors: np.ndarray, tolerance: float) -> np.ndarray:
    """A basis of the rows' span. `tolerance` is relative to each row's own length."""
    lengths = np.linalg.norm(np.float64(vectors), axis=1, keepdims=True)
    return _spanning(vectors / np.where(lengths > 0, lengths, 1), tolerance)


def _spanning(vectors: np.ndarray, least: float) -> np.ndarray:
    """The right singular vectors whose values are above `least`."""
    squares, directions = np.linalg.eigh(vectors @ vectors.T)
    kept = squares > max(least**2, 1e-13 * squares.max(initial=0))  # eigh resolves no less
    return (directions[:, kept] / np.sqrt(squares[kept])).T @ vectors
