"""The sandwich's bread: the rows of H⁻¹ for the parameters that get intervals."""

import numpy as np

from onepass_jax.core.errors import DivergenceError
from onepass_jax.linear.common import grams
from onepass_jax.linear.common.design import AnyMatrix
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.intervals.sandwich import Sandwich

_COLLINEAR = 1e-11  # an eigenvalue of H with a unit diagonal: columns that agree to 5 digits
_TOLERANCE = 1e-9  # of a solve with a sparse H


def uncentring(sandwich: Sandwich, shown: np.ndarray) -> np.ndarray:
    """The weights of these columns of (1, X), as sums of those of the centred columns."""
    contrasts = np.zeros((len(shown), sandwich.columns))
    contrasts[np.arange(len(shown)), shown] = 1
    contrasts[shown == 0] -= sandwich.sums.centre
    return contrasts


def solved(
    sandwich: Sandwich, penalty: np.ndarray, contrasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Contrasts times the penalised H's pseudo-inverse, and which reach into its null space.

    `contrasts` are of columns. The results have them for one class after another.
    """
    loss, hessian = sandwich.loss, sandwich.sums.hessian
    # Softmax settles only differences between classes, so each is measured from their mean.
    classes = np.eye(loss.outputs) - loss.softmax / loss.outputs
    contrasts = np.vstack([np.kron(contrasts, row) for row in classes])
    free = slice(0 if sandwich.settings.fit_intercept else loss.outputs, None)
    given = hessian[free, free] if free.start else hessian, penalty[free], contrasts[:, free]
    bread = np.zeros_like(contrasts)
    if sandwich.is_wide:
        rows, reaches = solved_by_column(*given, loss)
        bread[~reaches, free] = rows[~reaches]
    else:
        bread[:, free], reaches = _solved_at_once(*given)
    return bread, reaches


def _solved_at_once(
    hessian: np.ndarray, penalty: np.ndarray, contrasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    hessian = hessian + np.diag(penalty)
    sizes = np.sqrt(np.diag(hessian))
    sizes = np.where(sizes > 0, sizes, 1e-6 * (sizes.max() or 1))  # small, for an empty column
    values, vectors = np.linalg.eigh(hessian / np.outer(sizes, sizes))
    null, turned = values < _COLLINEAR, contrasts / sizes @ vectors
    # Directions of H that count as null are known only to about √_COLLINEAR, well under 10⁻⁴.
    reaches = np.linalg.norm(turned[:, null], axis=1) > 1e-4 * np.linalg.norm(turned, axis=1)
    return (turned[:, ~null] / values[~null]) @ vectors[:, ~null].T / sizes, reaches


def solved_by_column(
    hessian: AnyMatrix, penalty: np.ndarray, contrasts: np.ndarray, loss: Loss
) -> tuple[np.ndarray, np.ndarray]:
    """H is damped a little. A contrast reaches into the null space if that makes its variance.

    The solution for such a contrast lies almost wholly in the null space.
    """
    solver, bread = grams.Solver(hessian, penalty, loss), np.zeros_like(contrasts)
    is_empty, damping = hessian.diagonal() + penalty == 0, _COLLINEAR * solver.scale**2
    bread[:, is_empty] = contrasts[:, is_empty]
    reaches = np.count_nonzero(bread, axis=1) > 0
    for j in np.flatnonzero(~reaches):
        bread[j] = row = solver.solve(
            lambda v: hessian @ v + (penalty + damping) * v, contrasts[j], _TOLERANCE
        )
        reaches[j] = damping @ row**2 > 0.1 * (row @ contrasts[j])
        if solver.gave_up and not reaches[j]:
            raise DivergenceError(
                "The solver for the intervals did not converge, as when few rows link the levels "
                "of two large factors. Raise l2, or merge levels."
            )
    return bread, reaches
