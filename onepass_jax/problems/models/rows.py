"""A data set as the population: w*, H, G and the fourth moments are sums over its rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree, namespace
from onepass_jax.core.losses import ScalarLoss
from onepass_jax.problems.models.base import (
    AffineGradient,
    CurvatureFactor,
    GradientModel,
    checked,
)
from onepass_jax.problems.models.linear_loss import linear_curvature
from onepass_jax.problems.models.row_modes import (
    RowModes,
    measure,
    one_score_chunks,
    parts_of,
    require_few_modes,
    start_factor,
)
from onepass_jax.problems.parameters import count_numbers, shapes_of, unflatten
from onepass_jax.problems.truth import Truth
from onepass_jax.problems.truth.optimum import Cost, minimise
from onepass_jax.problems.truth.population import hessian_square, naming_the_way_out, truth_of_rows
from onepass_jax.programs.program import gradient_program
from onepass_jax.theory import work
from onepass_jax.theory.derivatives import Loss, mean_over

# Up to this many parameters, the rows' fourth moments are summed once, into d⁴ numbers (3 MB).
_LARGEST_TENSOR = 24
_ROWS_AT_ONCE = 1024
# Beyond that, an exact step passes over the rows. Within these bounds a forecast takes under 10 s.
_LARGEST_EXACT, _MOST_EXACT_WORK = 64, 5e7  # parameters; and rows times their square
_LARGEST_SAMPLED = 128  # parameters; beyond, a forecast from sampled batches takes minutes


@dataclasses.dataclass(frozen=True, eq=False)
class Rows(GradientModel):
    """Any loss on any rows, by automatic differentiation.

    Attributes:
        least_squares: Whether the loss is known to be a sum of squares, whose Fisher is H.
    """

    name: str
    loss: Loss
    init: PyTree
    rows: PyTree
    least_squares: bool = False

    @functools.cached_property
    def truth(self) -> Truth:
        with naming_the_way_out(), work.shown(f"{self.name}: seeking w*, H and G"):
            truth = truth_of_rows(self.loss, self.init, self.rows)
        return checked(truth)

    @property
    def quadratic(self) -> bool:
        return self.least_squares

    @property
    def fisher(self) -> np.ndarray | None:
        return self.truth.hessian if self.least_squares else None

    def hessian_square(self, middle: np.ndarray) -> np.ndarray | None:
        if self.has_corner or not self.is_gradient:
            return None
        return mean_over(hessian_square, self.loss, self._params, self.rows, middle)

    def affine_gradient(self, diagonal: bool) -> AffineGradient | None:
        return None if diagonal else self._fourth_moments

    @functools.cached_property
    def _fourth_moments(self) -> "_FourthMoments | None":
        size = count_numbers(self.init)
        if size > _LARGEST_TENSOR:
            return None
        example = shapes_of(jax.tree.map(lambda leaf: leaf[0], self.rows))
        if gradient_program(self.loss, self.init, example).facts([0])[0].degree > 1:
            return None
        mean = np.column_stack([self.truth.hessian, np.zeros(size)]).ravel()
        products = mean_over(_products, self.loss, self._params, self.rows)
        return _FourthMoments.of(self.truth.hessian, products - np.outer(mean, mean))

    @property
    def _params(self) -> PyTree:
        return unflatten(self.optimum, self.init)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearRows(GradientModel):
    """A linear model with a smooth loss. Its closed forms spare the compilations of autodiff.

    Attributes:
        l2: The penalty of each parameter.
        start: Where the search for w* begins.
    """

    name: str
    x: np.ndarray
    y: np.ndarray
    loss: ScalarLoss
    l2: np.ndarray
    start: np.ndarray

    @functools.cached_property
    def truth(self) -> Truth:
        start = self.start
        if self.loss.has_straight_sides:  # far from y, there is no curvature to start on
            start = np.linalg.lstsq(self.x, self.y)[0]
        with work.shown(f"{self.name}: seeking w*, H and G"):
            w = minimise(Cost(self._value, self._gradient, self._hessian), start)
        slopes = self.loss.slope(self.x @ w, self.y)
        mean = slopes @ self.x / len(slopes)
        centred = (slopes[part, None] * self.x[part] - mean for part in parts_of(len(slopes)))
        covariance = sum((rows.T @ rows for rows in centred), np.zeros(())) / len(slopes)
        return checked(Truth(w, self._hessian(w), covariance))

    @property
    def quadratic(self) -> bool:
        return self.loss.is_quadratic

    @property
    def curvature(self) -> CurvatureFactor:
        return linear_curvature(self.loss, self.l2 if self.l2.any() else None)

    @property
    def fisher(self) -> np.ndarray | None:
        return self.truth.hessian if self.quadratic else None

    def hessian_square(self, middle: np.ndarray) -> np.ndarray:
        curvature, penalty = self.loss.curvature(self.x @ self.optimum, self.y), np.diag(self.l2)
        leverage = np.sum((self.x @ middle) * self.x, axis=1)
        mixed = self._gram(curvature) @ middle @ penalty
        return self._gram(curvature**2 * leverage) + mixed + mixed.T + penalty @ middle @ penalty

    def affine_gradient(self, diagonal: bool) -> AffineGradient | None:
        return self._affine_gradient if self.quadratic and not diagonal else None

    @property
    def has_row_modes(self) -> bool:
        rows, size = self.x.shape
        if self.quadratic:
            return not is_small_table(rows, size)
        return size > _LARGEST_SAMPLED and not self.loss.has_straight_sides

    @functools.cached_property
    def row_modes(self) -> RowModes:
        require_few_modes(self.x.shape[1], "columns")
        (h, basis), loss, y = np.linalg.eigh(self.truth.hessian), self.loss, self.y
        scores, third, factor = self.x @ self.optimum, None, 1.0
        init, optimum = self.start @ basis, self.optimum @ basis
        if not self.quadratic:
            third = (loss.curvature(scores + 1e-4, y) - loss.curvature(scores - 1e-4, y)) / 2e-4
            factor = start_factor(h, init - optimum, self._gradient(self.start) @ basis)
        slopes, curvature = loss.slope(scores, y)[:, None], loss.curvature(scores, y)
        with work.shown(f"{self.name}: measuring the modes of H"):
            chunks = one_score_chunks(self.x, h, basis, slopes, curvature, third)
            return measure(lambda: chunks, h, init[:, None], optimum[:, None], factor)

    @functools.cached_property
    def _affine_gradient(self) -> AffineGradient:
        residuals = self.x @ self.optimum - self.y
        return least_squares_gradient(self.truth.hessian, self.x, residuals[:, None])

    def _value(self, w: np.ndarray) -> float:
        return float(np.mean(self.loss.value(self.x @ w, self.y)) + self.l2 @ w**2 / 2)

    def _gradient(self, w: np.ndarray) -> np.ndarray:
        work.count(len(self.x))
        return self.loss.slope(self.x @ w, self.y) @ self.x / len(self.x) + self.l2 * w

    def _hessian(self, w: np.ndarray) -> np.ndarray:
        if self.quadratic:
            return self._plain_gram + np.diag(self.l2)
        return self._gram(self.loss.curvature(self.x @ w, self.y)) + np.diag(self.l2)

    @functools.cached_property
    def _plain_gram(self) -> np.ndarray:
        return self.x.T @ self.x / len(self.x)

    def _gram(self, weights: np.ndarray) -> np.ndarray:
        parts = ((self.x[part], weights[part]) for part in parts_of(len(self.x)))
        return sum(((x.T * each) @ x for x, each in parts), np.zeros(())) / len(self.x)


def is_small_table(rows: int, size: int) -> bool:
    """Whether the exact forecast of least squares takes only seconds."""
    return size <= _LARGEST_TENSOR or (
        size <= _LARGEST_EXACT and rows * size**2 <= _MOST_EXACT_WORK
    )


def least_squares_gradient(
    hessian: np.ndarray, x: np.ndarray, residuals: np.ndarray
) -> AffineGradient:
    """`residuals` has a column for each target."""
    size, targets = len(hessian), residuals.shape[1]
    if size > _LARGEST_TENSOR:
        return _RowByRow(hessian, x.view(), residuals, np.kron(x.T @ x / len(x), np.eye(targets)))
    products = mean = np.zeros(())
    for part in parts_of(len(x), _ROWS_AT_ONCE):
        slopes = np.kron(x[part, None], np.eye(targets))
        augmented = np.concatenate([slopes, residuals[part, :, None]], axis=2)
        each = (x[part, :, None, None] * augmented[:, None]).reshape(len(augmented), -1)
        products, mean = products + each.T @ each / len(x), mean + each.sum(axis=0) / len(x)
    # The penalty is the same in each row, and so adds no noise.
    return _FourthMoments.of(hessian, products - np.outer(mean, mean))


@dataclasses.dataclass(frozen=True)
class _FourthMoments:
    """A row's gradient is A(u, 1), for a d × (d + 1) matrix A. Cov A then says everything."""

    hessian: np.ndarray
    tensor: np.ndarray  # from the flat E(u, 1)(u, 1)' to the flat covariance of the gradient

    @classmethod
    def of(cls, hessian: np.ndarray, covariance: np.ndarray) -> "_FourthMoments":
        size = len(hessian)
        by_pairs = covariance.reshape(size, size + 1, size, size + 1).transpose(0, 2, 1, 3)
        return cls(hessian, by_pairs.reshape(size**2, -1))

    @property
    def work(self) -> float:
        return float(self.tensor.size)

    def noise(self, error: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        xp = namespace(covariance)
        augmented = xp.append(error, 1)
        square = augmented[:, None] * augmented + xp.pad(covariance, (0, 1))
        return (self.tensor @ square.ravel()).reshape(covariance.shape)


@dataclasses.dataclass(frozen=True)
class _RowByRow:
    """Least squares on many columns, which takes a pass over the rows for each step."""

    hessian: np.ndarray
    x: np.ndarray
    residuals: np.ndarray
    gram: np.ndarray

    @property
    def work(self) -> float:
        return 2.0 * self.x.size * self.x.shape[1]

    def noise(self, error: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        xp, x, (width, k) = (
            namespace(covariance),
            self.x,
            (self.x.shape[1], self.residuals.shape[1]),
        )
        residuals = self.residuals + x @ error.reshape(width, k)
        pulled = (x @ covariance.reshape(width, -1)).reshape(len(x), k, width, k)
        squares = residuals[:, :, None] * residuals[:, None] + xp.einsum("najb,nj->nab", pulled, x)
        each = (squares[:, :, None] * x[:, None, :, None]).reshape(len(x), -1)
        mean = (x.T @ residuals).ravel() / len(x)
        explained = mean[:, None] * mean + self.gram @ covariance @ self.gram
        return (x.T @ each).reshape(covariance.shape) / len(x) - explained


def _products(loss: jax.tree_util.Partial, flat: jax.Array) -> jax.Array:
    """The gradient is affine, so differences give its slope, even behind `stop_gradient`."""
    gradient = jax.grad(loss)
    slope = jax.vmap(gradient)(flat + jnp.eye(len(flat))) - gradient(flat)
    matrix = jnp.column_stack([slope.T, gradient(flat)]).ravel()
    return matrix[:, None] * matrix
