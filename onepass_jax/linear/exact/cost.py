"""The cost Σ λ·w²/2 + weighted mean loss over rows in memory, in the form batch solvers take."""

from collections.abc import Callable

import numpy as np
import scipy

from onepass_jax.linear.common import products
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows

_MATRIX_LIMIT = 1024  # parameters, past which the Hessian is not formed: it would take over 8 MiB
_FLAT = 1e-10  # added to a curvature that may be 0, as the intercept's; scaled ones are near 1


class BatchCost:
    """The cost as a function of a flat vector p, where θ = origin + scale·p row by row.

    A scale of 0 holds a row of θ at the origin; other scales precondition. `l2` has a λ for each
    feature.
    """

    def __init__(
        self,
        rows: Rows,
        loss: Loss,
        l2: np.ndarray,
        scale: np.ndarray,
        origin: np.ndarray | float = 0.0,
    ) -> None:
        self.rows = rows._replace(weights=rows.weights / rows.weights.sum())
        self.loss, self.scale, self.origin = loss, scale[:, None], origin
        self.penalty = np.r_[0.0, l2][:, None]

    def _move(self, params: np.ndarray) -> np.ndarray:
        return self.scale * params.reshape(len(self.scale), -1)

    def theta(self, params: np.ndarray) -> np.ndarray:
        return self.origin + self._move(params)

    def params(self, theta: np.ndarray) -> np.ndarray:
        return ((theta - self.origin) / np.where(self.scale > 0, self.scale, 1)).ravel()

    def at(self, theta: np.ndarray, z: np.ndarray) -> float:
        """The cost of θ, whose scores are z."""
        penalty = np.vdot(self.penalty * theta, theta) / 2
        return float(self.rows.weights @ self.loss.value(z, self.rows.y) + penalty)

    def value(self, params: np.ndarray) -> float:
        theta = self.theta(params)
        return self.at(theta, products.scores(self.rows, theta))

    def value_and_grad(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        theta, rows = self.theta(params), self.rows
        z = products.scores(rows, theta)
        slopes = rows.weights[:, None] * self.loss.slope(z, rows.y)
        gradient = products.add_gradient(rows, slopes, self.penalty * theta)
        return self.at(theta, z), (self.scale * gradient).ravel()

    def hessian(self, params: np.ndarray) -> "np.ndarray | scipy.sparse.linalg.LinearOperator":
        """A matrix if it is small, and otherwise an operator."""
        loss, rows = self.loss, self.rows
        curvature = loss.curvature(products.scores(rows, self.theta(params)), rows.y)
        if loss.scalar.has_flat_side:  # most rows are far from the corner, and add nothing
            near = np.flatnonzero(curvature.max(1) > 1e-9)  # within 20 to 30 roundings of it
            rows, curvature = rows.take(near), curvature[near]
        if len(params) <= _MATRIX_LIMIT:
            matrix = products.hessian(rows, loss, curvature)
            matrix[np.diag_indices(len(params))] += self.penalty.repeat(loss.outputs)
            scale = self.scale.repeat(loss.outputs)
            return scale[:, None] * matrix * scale

        def times(vector: np.ndarray) -> np.ndarray:
            move = self._move(vector)
            bent = rows.weights[:, None] * loss.bend(curvature, products.times(rows, move))
            product = self.scale * products.add_gradient(rows, bent, self.penalty * move)
            return product.ravel() + _FLAT * vector

        shape, operator = (len(params), len(params)), scipy.sparse.linalg.LinearOperator
        hessian = operator(shape, matvec=times, dtype=np.float64)
        inverse = self._rough_inverse(rows, curvature)
        hessian.preconditioner = operator(shape, matvec=inverse, dtype=np.float64)
        return hessian

    def solver(self, theta: np.ndarray, penalty: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The product with the inverse of the Hessian at θ, were this the penalty."""
        scale = (self.scale[:, 0] > 0) / np.sqrt(
            1 / np.where(self.scale > 0, self.scale, 1) ** 2 + penalty
        )[:, 0]
        other = BatchCost(self.rows, self.loss, penalty[1:, 0], scale, theta)
        hessian = other.hessian(np.zeros(theta.size))
        if isinstance(hessian, np.ndarray):
            hessian[np.diag_indices(theta.size)] += _FLAT

        def times(vector: np.ndarray) -> np.ndarray:
            right, rough = (other.scale * vector).ravel(), getattr(hessian, "preconditioner", None)
            return other._move(scipy.sparse.linalg.cg(hessian, right, rtol=1e-7, M=rough)[0])

        return times

    def _rough_inverse(self, rows: Rows, curvature: np.ndarray) -> Callable[..., np.ndarray]:
        """Of the Hessian, as if the columns were uncorrelated once their means are taken off."""
        h = rows.weights[:, None] * curvature
        if self.loss.softmax:  # alike for all classes, which leaves their common move alone
            h = (h * (1 - curvature)).mean(1, keepdims=True)
        free, total = self.scale > 0, h.sum(0) + _FLAT
        sums = products.add_gradient(rows, h, np.zeros((len(free), h.shape[1])))[1:]
        means, squares = sums / total * free[0], products.column_squares(rows, h)
        # Rare columns of text are collinear, so their curvature is more like λ than the diagonal;
        # the weight 10 changes only the speed. A difference under 10⁻¹² of its terms is rounding.
        spread = np.maximum(squares - means * sums, 1e-12 * squares) + 10 * self.penalty[1:]
        diagonal = np.vstack([total, np.where(spread > 0, spread, 1)])
        unscale = free / np.where(free, self.scale, 1)

        def times(vector: np.ndarray) -> np.ndarray:
            move = unscale * vector.reshape(len(free), -1)
            move[1:] -= means * move[0]
            move /= diagonal
            move[0] -= (means * move[1:]).sum(0)
            return (unscale * move).ravel()

        return times
