"""Gram matrices of dense or sparse rows, and solving with them. Parameters are θ, flattened."""

import abc
from collections.abc import Callable

import numpy as np
import scipy  # loads scipy.linalg and scipy.sparse.linalg on first use

from onepass_jax.core.errors import DivergenceError
from onepass_jax.linear.common.design import AnyMatrix
from onepass_jax.linear.common.learner import TOO_LARGE
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.sparse_gram import sparse_gram

DAMPING = 1e-11  # of the diagonal: far above a factor's rounding, and far below any noise
_CORE = (96, 48, 24, 24)  # columns of a sparse matrix that are factored as a dense one, by turns
_TILE = 2048  # rows that are scaled, or made dense, at a time
_MOST_ITERATIONS = 1000


def outer(X: AnyMatrix, factors: np.ndarray) -> AnyMatrix:
    """Each row x as x ⊗ f, for its factors f. With the slopes, that is the row's gradient."""
    rows, outputs = factors.shape
    if isinstance(X, np.ndarray):
        return (X[:, :, None] * factors[:, None]).reshape(rows, X.shape[1] * outputs)
    values = X.data[:, None] * np.repeat(factors, np.diff(X.indptr), axis=0)
    places = X.indices[:, None] * outputs + np.arange(outputs, dtype=X.indices.dtype)
    arrays = values.ravel(), places.ravel(), X.indptr * outputs
    return scipy.sparse.csr_array(arrays, shape=(rows, X.shape[1] * outputs))


def gram(X: AnyMatrix, factors: np.ndarray) -> AnyMatrix:
    """Z'Z, for Z = `outer(X, factors)`."""
    if not isinstance(X, np.ndarray):
        if factors.shape[1] == 1:
            return sparse_gram(X, np.square(factors[:, 0]))
        return sparse_gram(outer(X, factors), np.ones(len(factors)))
    total = np.zeros((X.shape[1] * factors.shape[1],) * 2)
    for start in range(0, len(X), _TILE):
        scaled = outer(X[start : start + _TILE], factors[start : start + _TILE])
        total += scaled.T @ scaled
    return total


def by_class(X: AnyMatrix, factors: np.ndarray) -> AnyMatrix:
    """`gram` without the entries that join two outputs."""
    outputs = factors.shape[1]
    if outputs == 1:
        return gram(X, factors)
    blocks = [gram(X, factors[:, [k]]) for k in range(outputs)]
    if isinstance(X, np.ndarray):
        return sum(
            np.kron(block, np.diag(one)) for block, one in zip(blocks, np.eye(outputs), strict=True)
        )
    order = np.arange(X.shape[1] * outputs).reshape(outputs, -1).T.ravel()
    return scipy.sparse.block_diag(blocks, "csr")[order][:, order]


def class_blocks(X: np.ndarray, weights: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """For each output, Σ weight·h·xx'. The shape is (outputs, columns, columns)."""
    width, weighted = X.shape[1], weights[:, None] * X
    at_once = max(1, 64 // width)  # columns, as a thinner product waits for memory
    parts = (outer(X[:, j : j + at_once], weighted) for j in range(0, width, at_once))
    return np.vstack([part.T @ curvature for part in parts]).T.reshape(-1, width, width)


def hessian(X: AnyMatrix, loss: Loss, weights: np.ndarray, curvature: np.ndarray) -> AnyMatrix:
    """`Loss.hessian`, which is sparse if X is."""
    if isinstance(X, np.ndarray) and loss.outputs > 1:
        return loss.hessian(X, weights, curvature)
    total = by_class(X, np.sqrt(weights[:, None] * curvature))
    return total - gram(X, np.sqrt(weights)[:, None] * curvature) if loss.softmax else total


class ConjugateGradients(abc.ABC):
    """Conjugate gradients for matrices near H, with a preconditioner M.

    Softmax is blind to a move common to all classes, so no solution has any part of that.
    """

    def __init__(self, diagonal: np.ndarray, loss: Loss) -> None:
        if not np.isfinite(diagonal).all():
            raise DivergenceError(TOO_LARGE)
        self.scale, self._loss = np.sqrt(np.where(diagonal > 0, diagonal, 1)), loss
        self.iterations = 0  # of the last solve

    @abc.abstractmethod
    def _roughly(self, vector: np.ndarray) -> np.ndarray:
        """M⁻¹ times a vector."""

    @abc.abstractmethod
    def draws(self, count: int) -> np.ndarray:
        """R, with this many columns, such that RR' estimates M⁻¹."""

    def moves_of(self, places: np.ndarray) -> np.ndarray:
        """For those of `places` that M has in full, a move of each alone among them."""
        return np.zeros((len(self.scale), 0))

    def _signs(self, count: int) -> np.ndarray:
        signs = np.random.default_rng(0).random((len(self.scale), count))
        return np.sign(signs - 0.5) / np.sqrt(count)

    def _balanced(self, vector: np.ndarray) -> np.ndarray:
        if not self._loss.softmax:
            return vector
        by_class = vector.reshape(-1, self._loss.outputs)
        return (by_class - by_class.mean(1, keepdims=True)).ravel()

    def solve(
        self,
        times: Callable[[np.ndarray], np.ndarray],
        right: np.ndarray,
        tolerance: float,
        noise: float = 0.0,
    ) -> np.ndarray:
        """v such that times(v) = right, to this share of `right`/scale, or else to `noise`."""
        scale, shape, self.iterations = self.scale, (len(right),) * 2, 0

        def scaled(vector: np.ndarray) -> np.ndarray:
            self.iterations += 1
            return self._balanced(times(vector / scale)) / scale

        operator = scipy.sparse.linalg.LinearOperator
        found, _ = scipy.sparse.linalg.cg(
            operator(shape, scaled, dtype=float),
            self._balanced(right) / scale,
            rtol=tolerance,
            atol=noise,
            maxiter=_MOST_ITERATIONS,
            M=operator(shape, lambda vector: scale * self._roughly(scale * vector), dtype=float),
        )
        return found / scale

    @property
    def gave_up(self) -> bool:
        return self.iterations >= _MOST_ITERATIONS


class ClassSolver(ConjugateGradients):
    """For many classes. M has H's `blocks`, one for each class, and nothing that joins two."""

    def __init__(self, blocks: np.ndarray, added: np.ndarray, loss: Loss) -> None:
        diagonal = np.einsum("kjj->jk", blocks).ravel() + added
        super().__init__(diagonal, loss)
        added = np.where(diagonal > 0, added + DAMPING * diagonal, 1).reshape(-1, len(blocks)).T
        scale = self.scale.reshape(-1, len(blocks)).T[..., None]
        matrices = (blocks + added[..., None] * np.eye(blocks.shape[1])) / scale / scale.mT
        values, vectors = np.linalg.eigh(matrices)
        self._roots = vectors / scale / np.sqrt(np.maximum(values, DAMPING))[:, None]

    def _roughly(self, vector: np.ndarray) -> np.ndarray:
        half = np.einsum("kjs,jk->ks", self._roots, vector.reshape(-1, len(self._roots)))
        return self._balanced(np.einsum("kjs,ks->jk", self._roots, half).ravel())

    def draws(self, count: int) -> np.ndarray:
        signs = self._signs(count).reshape(len(self._roots), -1, count)
        return (self._roots @ signs).swapaxes(0, 1).reshape(-1, count)


class Solver(ConjugateGradients):
    """For H = `matrix` + diag(`added`).

    M is H itself if that is dense. Else it is H on the rows and columns of the core, which meet
    most others, and a diagonal elsewhere, large enough that M ⪰ H. The levels of a factor never
    meet in a row, so beside one large factor M is H again.
    """

    def __init__(self, matrix: AnyMatrix, added: np.ndarray, loss: Loss) -> None:
        H, diagonal = matrix, matrix.diagonal() + added
        super().__init__(diagonal, loss)
        added = np.where(diagonal > 0, added + DAMPING * diagonal, 1)
        if isinstance(H, np.ndarray):
            self._core, self._inverse, schur = np.arange(len(H)), np.zeros(len(H)), H.copy()
            self._border = scipy.sparse.csr_array(H.shape)
        else:
            self._core = _core_of(H)
            self._border, outside = H[self._core].T.tocsr(), 1 / self.scale
            outside[self._core] = 0
            sizes = scipy.sparse.csr_array((abs(H.data), H.indices, H.indptr), shape=H.shape)
            self._inverse = (outside > 0) / (added + self.scale * (sizes @ outside))  # Gershgorin
            schur = self._border[self._core].toarray()
            schur -= sparse_gram(self._border, self._inverse).toarray()
        self._core_rows = self._border.T  # a view, which is slow to make
        self._lower = _cholesky(schur, added[self._core], self.scale[self._core] ** 2)

    def _extended(self, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """Back-substitution, from the core to the rest."""
        whole = outside - (self._inverse * (self._border @ inside).T).T
        whole[self._core] = inside
        return whole

    def _roughly(self, vector: np.ndarray) -> np.ndarray:
        outside = self._inverse * vector
        right = vector[self._core] - self._core_rows @ outside
        inside = scipy.linalg.cho_solve((self._lower, True), right, check_finite=False)
        return self._balanced(self._extended(inside, outside))

    def moves_of(self, places: np.ndarray) -> np.ndarray:
        """For each of `places` in the core, a move of it alone among them. Others follow."""
        inside = np.flatnonzero(np.isin(self._core, places))
        scale = self.scale[self._core[inside]]
        unit = np.eye(len(self._core))[:, inside] * scale
        inverse = scipy.linalg.cho_solve((self._lower, True), unit, check_finite=False)
        moves = np.linalg.solve((scale[:, None] * inverse[inside]).T, inverse.T).T
        return self._extended(moves, np.zeros(1))

    def draws(self, count: int) -> np.ndarray:
        signs = self._signs(count)
        inside = scipy.linalg.solve_triangular(
            self._lower, signs[self._core], lower=True, trans=1, check_finite=False
        )
        return self._extended(inside, np.sqrt(self._inverse)[:, None] * signs)


def _core_of(H: AnyMatrix) -> np.ndarray:
    """The columns that meet most others. Each turn counts only those that are not yet taken.

    So a rare level of a small factor comes before a common level of a large one, and what is left
    of H is as near to diagonal as can be.
    """
    pattern = scipy.sparse.csr_array((np.ones(H.nnz), H.indices, H.indptr), shape=H.shape)
    is_left, fullness = np.ones(H.shape[0]), np.diff(H.indptr) / (H.shape[0] + 1)
    for count in _CORE:
        scores = np.where(is_left, pattern @ is_left + fullness, -1)
        is_left[np.argsort(-scores, kind="stable")[:count]] = 0
    return np.flatnonzero(is_left == 0)


def _cholesky(matrix: np.ndarray, added: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """Of `matrix` + diag(`added`). It writes into `matrix`."""
    for extra in np.logspace(-10, 0, 11):  # rounding may have eaten the damping
        matrix[np.diag_indices(len(matrix))] += added
        lower, failed = scipy.linalg.lapack.dpotrf(matrix.T, lower=True)
        if not failed:
            return lower
        added = extra * diagonal
    raise DivergenceError("The curvature is lost in rounding. Standardise the columns.")
