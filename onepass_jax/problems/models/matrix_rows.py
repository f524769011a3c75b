"""A linear model with a d × k matrix of parameters, on rows: several targets, or a softmax.

The loss may be flat along some directions: a constant column, or a shift of all classes at once.
w* is then the optimum nearest to the start, and errors leave those directions out.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
import scipy.linalg
import scipy.special

from onepass_jax.core.errors import InputError
from onepass_jax.problems.models.base import AffineGradient, GradientModel
from onepass_jax.problems.models.row_modes import (
    RowModes,
    Scores,
    measure,
    one_score_chunks,
    parts_of,
    start_factor,
)
from onepass_jax.problems.models.rows import is_small_table, least_squares_gradient
from onepass_jax.problems.truth import Truth
from onepass_jax.problems.truth.flat import curved_modes, null_space, pseudo_inverse
from onepass_jax.problems.truth.softmax import softmax_hessian, softmax_optimum
from onepass_jax.theory import work
from onepass_jax.theory.derivatives import require_room_for_matrices

_LARGEST_IN_FLOAT64 = 2000  # parameters of a softmax, whose H then takes 2 s to decompose
_FLOAT32_SPAN = 1e5  # of H's eigenvalues, within which float32 gets the least to about 1%
_MOST_ROTATED = 3e11  # multiplications, to turn a softmax's rows into H's eigenbasis: some seconds
_FEWEST_SAMPLED = 4096  # rows, which give the sum of G over a bin to a few per cent
_NUMBERS_AT_ONCE = 2**24


@dataclasses.dataclass(frozen=True)
class HessianProduct:
    """Stands for H in `errors @ H`, where H is too large to form."""

    product: Callable[[np.ndarray], np.ndarray]
    diagonal: Callable[[], np.ndarray]

    ndim, __array_ufunc__ = 2, None  # so that NumPy leaves the product to this class

    def __rmatmul__(self, errors: np.ndarray) -> np.ndarray:
        return self.product(errors)


@dataclasses.dataclass(frozen=True, eq=False)
class MatrixRows(GradientModel):
    """What the two have in common.

    Attributes:
        y: A column for each output; for classes, one-hot.
        l2: The penalty of each row of the parameters.
    """

    name: str
    x: np.ndarray
    y: np.ndarray
    l2: np.ndarray
    start: np.ndarray

    is_gradient, has_corner = True, False

    @property
    def outputs(self) -> int:
        return self.y.shape[1]

    @functools.cached_property
    def optimum(self) -> np.ndarray:
        if self._null.shape[1] == len(self.l2):
            raise InputError("X is 0 everywhere, so no parameter changes the loss. Check the data.")
        with work.shown(f"{self.name}: seeking w*"):
            w = self._any_optimum().ravel()
        return w + self._flat @ ((self.start.ravel() - w) @ self._flat)

    @property
    def flat_directions(self) -> np.ndarray | None:
        return self._flat if self._flat.size else None

    @functools.cached_property
    def truth(self) -> Truth:
        require_room_for_matrices(self.start.size)
        mean = (self.x.T @ self._slopes).ravel() / len(self.x)
        covariance = np.zeros((len(mean), len(mean)))
        with work.shown(f"{self.name}: summing H and G"):
            for part in parts_of(len(self.x)):
                each = self.x[part, :, None] * self._slopes[part, None]
                centred = each.reshape(len(each), -1) - mean
                covariance += centred.T @ centred / len(self.x)
            return Truth(self.optimum, self._hessian(), covariance, flat=self.flat_directions)

    @functools.cached_property
    def compact_truth(self) -> tuple[Truth, np.ndarray]:
        with work.shown(f"{self.name}: summing V"):
            variances = self._variances()
        h = HessianProduct(self._times_hessian, self._hessian_diagonal)
        return Truth(self.optimum, h, np.zeros(0), flat=self.flat_directions), variances  # type: ignore[arg-type]

    @property
    def has_compact_truth(self) -> bool:
        return True

    @property
    def efficient_limit(self) -> float:
        if not self.has_row_modes:
            return super().efficient_limit
        return float(np.sum(self.row_modes.noise / self.row_modes.eigenvalues**2))

    @functools.cached_property
    def _gram(self) -> np.ndarray:
        return self.x.T @ self.x / len(self.x)

    @functools.cached_property
    def _null(self) -> np.ndarray:
        """The mixes of the inputs that are 0 in every row, and have no penalty."""
        return null_space(self._gram + np.diag(self.l2))

    @property
    def _weights(self) -> np.ndarray:
        return self.optimum.reshape(self.start.shape)

    def _square(self, middle: np.ndarray, curvatures: Callable[[slice], np.ndarray]) -> np.ndarray:
        """E[H_z M H_z], where H_z = xx' ⊗ C + the penalty, for k × k `curvatures` C."""
        (width, k), penalty = self.start.shape, np.diag(self.l2.repeat(self.outputs))
        total = np.zeros((width, k * k * width))
        for part in parts_of(len(self.x), _NUMBERS_AT_ONCE // total.shape[1] + 1):
            x, c = self.x[part], curvatures(part)
            pulled = (x @ middle.reshape(width, -1)).reshape(len(x), k, width, k)
            inner = c @ np.einsum("najb,nj->nab", pulled, x) @ c
            total += x.T @ (inner[:, :, None] * x[:, None, :, None]).reshape(len(x), -1)
        mixed = (self.truth.hessian - penalty) @ middle @ penalty
        return (
            total.reshape(middle.shape) / len(self.x) + mixed + mixed.T + penalty @ middle @ penalty
        )

    @property
    @abc.abstractmethod
    def _flat(self) -> np.ndarray:
        """The flat directions, as orthonormal columns. There may be none."""

    @property
    @abc.abstractmethod
    def _slopes(self) -> np.ndarray:
        """The derivative of each row's loss in its scores, at w*."""

    @abc.abstractmethod
    def _any_optimum(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _hessian(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _times_hessian(self, errors: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _hessian_diagonal(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _variances(self) -> np.ndarray:
        """The diagonal of V."""


class SeveralTargets(MatrixRows):
    """Least squares. The targets share their modes, so nothing larger than d × d is decomposed."""

    quadratic = True

    @property
    def fisher(self) -> np.ndarray | None:
        return None if self._null.size else self._hessian()

    def hessian_square(self, middle: np.ndarray) -> np.ndarray:
        return self._square(middle, lambda _: np.eye(self.outputs))

    def affine_gradient(self, diagonal: bool) -> AffineGradient | None:
        return None if diagonal or not self._is_small else self._affine_gradient

    @property
    def has_row_modes(self) -> bool:
        return not self._is_small

    @functools.cached_property
    def row_modes(self) -> RowModes:
        with work.shown(f"{self.name}: measuring the modes of H"):
            h, basis = curved_modes(self._of_inputs, self._null)
            chunks = one_score_chunks(self.x, h, basis, self._slopes, np.ones(len(self.x)), None)
            return measure(lambda: chunks, h, basis.T @ self.start, basis.T @ self._weights)

    @property
    def _is_small(self) -> bool:
        return is_small_table(len(self.x), self.start.size) and not self._null.size

    @functools.cached_property
    def _affine_gradient(self) -> AffineGradient:
        return least_squares_gradient(self._hessian(), self.x, self._slopes)

    @property
    def _of_inputs(self) -> np.ndarray:
        """H for one target."""
        return self._gram + np.diag(self.l2)

    @functools.cached_property
    def _flat(self) -> np.ndarray:
        return np.kron(self._null, np.eye(self.outputs))

    @functools.cached_property
    def _slopes(self) -> np.ndarray:
        return self.x @ self._weights - self.y

    def _any_optimum(self) -> np.ndarray:
        inverse, w = pseudo_inverse(self._of_inputs, self._null), np.zeros(self.start.shape)
        for _ in range(2):  # the second step removes the rounding of the first
            pull = ((self.x @ w - self.y).T @ self.x).T / len(self.x)
            w -= inverse @ (pull + self.l2[:, None] * w)
        return w

    def _hessian(self) -> np.ndarray:
        require_room_for_matrices(self.start.size)
        return np.kron(self._of_inputs, np.eye(self.outputs))

    def _times_hessian(self, errors: np.ndarray) -> np.ndarray:
        by_output = errors.reshape(-1, *self.start.shape)
        return np.tensordot(by_output, self._of_inputs, (1, 0)).swapaxes(1, 2).reshape(errors.shape)

    def _hessian_diagonal(self) -> np.ndarray:
        return self._of_inputs.diagonal().repeat(self.outputs)

    def _variances(self) -> np.ndarray:
        inverse, count = pseudo_inverse(self._of_inputs, self._null), len(self.x)
        parts = (((self.x[p] @ inverse) ** 2).T @ self._slopes[p] ** 2 for p in parts_of(count))
        mean = inverse @ (self.l2[:, None] * self._weights)
        return np.maximum(sum(parts) / count - mean**2, 0).ravel()


class Softmax(MatrixRows):
    """The log loss of three or more classes, each with a column of parameters."""

    has_row_modes = True

    def hessian_square(self, middle: np.ndarray) -> np.ndarray:
        p = self._chances[:, :, None]
        return self._square(middle, lambda n: p[n] * (np.eye(self.outputs) - p[n].swapaxes(1, 2)))

    @functools.cached_property
    def row_modes(self) -> RowModes:
        (h, basis), error = self._modes, self.start.ravel() - self.optimum
        at_start = (scipy.special.softmax(self.x @ self.start, axis=1) - self.y).T @ self.x
        gradient = (at_start.T / len(self.x) + self.l2[:, None] * self.start).ravel()
        # The error is turned by itself, so that a start at w* stays there in float32.
        vectors = np.stack([error, self.optimum, gradient]).astype(basis.dtype) @ basis
        error, optimum, gradient = vectors.astype(np.float64)
        with work.shown(f"{self.name}: measuring the modes of H"):
            ends = (optimum + error)[:, None], optimum[:, None]
            return measure(self._chunks, h, *ends, start_factor(h, error, gradient))

    @functools.cached_property
    def _modes(self) -> tuple[np.ndarray, np.ndarray]:
        with work.shown(f"{self.name}: summing and decomposing H"):
            if self.start.size > _LARGEST_IN_FLOAT64:
                rough = softmax_hessian(self.x, self._chances, self.l2, rough=True)
                h, basis = curved_modes(rough, self._flat)
                if h[-1] < _FLOAT32_SPAN * h[0]:
                    return h, basis
            return curved_modes(self._hessian(), self._flat)

    @functools.cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their weights: all of them, or else a sample by their shares of H and G."""
        count, p = len(self.x), self._chances
        wanted = max(_FEWEST_SAMPLED, int(_MOST_ROTATED / self.start.size**2))
        if count <= wanted:
            return np.arange(count), np.full(count, 1 / count)
        sizes = np.einsum("ij,ij->i", self.x, self.x) * np.sum(self._slopes**2 + p * (1 - p), 1)
        chances = 0.9 * sizes / sizes.sum() + 0.1 / count
        # Evenly spaced draws, class by class, vary less than independent ones.
        order = np.lexsort((sizes, self.y.argmax(axis=1)))
        draws = np.searchsorted(np.cumsum(chances[order]), (np.arange(wanted) + 0.5) / wanted)
        rows, times = np.unique(order[draws], return_counts=True)
        return rows, times / (wanted * count * chances[rows])

    def _chunks(self) -> Iterator[Scores]:
        """With each row's scores measured from their mean, its Hessian is diag(p)."""
        (h, basis), (rows, weights) = self._modes, self._sample
        whitened = (basis / np.sqrt(h).astype(basis.dtype)).reshape(len(self.start), -1)
        for part in parts_of(len(rows), min(1024, _NUMBERS_AT_ONCE // whitened.shape[1] + 1)):
            x, p = self.x[rows[part]].astype(basis.dtype), self._chances[rows[part]]
            along = (x @ whitened).reshape(*p.shape, -1)
            along -= p[:, None].astype(basis.dtype) @ along
            yield Scores(along, -self.y[rows[part], :, None], p, p, weights[part])

    @functools.cached_property
    def _flat(self) -> np.ndarray:
        shift, free = np.full((self.outputs, 1), self.outputs**-0.5), np.eye(len(self.l2))
        contrasts = scipy.linalg.helmert(self.outputs).T
        return np.hstack([np.kron(self._null, contrasts), np.kron(free[:, self.l2 == 0], shift)])

    @functools.cached_property
    def _chances(self) -> np.ndarray:
        return scipy.special.softmax(self.x @ self._weights, axis=1)

    @functools.cached_property
    def _slopes(self) -> np.ndarray:
        return self._chances - self.y

    def _any_optimum(self) -> np.ndarray:
        return softmax_optimum(self.x, self.y, self.l2, self._gram, self._null)

    def _hessian(self) -> np.ndarray:
        return softmax_hessian(self.x, self._chances, self.l2)

    def _times_hessian(self, errors: np.ndarray) -> np.ndarray:
        h, basis = self._modes
        along = errors.reshape(-1, len(basis)).astype(basis.dtype) @ basis
        return ((along * h.astype(basis.dtype)) @ basis.T).reshape(errors.shape)

    def _hessian_diagonal(self) -> np.ndarray:
        h, basis = self._modes
        return np.einsum("ij,ij,j->i", basis, basis, h)

    def _variances(self) -> np.ndarray:
        (h, basis), (rows, weights) = self._modes, self._sample
        inverse, total = (basis / h.astype(basis.dtype)) @ basis.T, np.zeros(len(basis))
        for part in parts_of(len(rows)):
            each = self.x[rows[part], :, None] * self._slopes[rows[part], None]
            each = (each + self.l2[:, None] * self._weights).reshape(len(each), -1)
            total += weights[part] @ (each.astype(basis.dtype) @ inverse) ** 2
        return total
