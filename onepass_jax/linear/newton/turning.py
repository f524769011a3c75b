"""Rotates the narrow rule's columns in mid-pass, ahead of a row that is huge in several of them.

Such a row, as one full of placeholders, would swamp those columns' sums of products, and with them
all that tells the columns apart. After the rotation it is huge in one column only.
"""

import numpy as np

from onepass_jax.linear.common.basis import Rotation, principal_axes
from onepass_jax.linear.common.rows import DenseRows
from onepass_jax.linear.newton.maths import FoldedRows

_ODD_SCORE = 100.0  # times a typical one: only rows with such a score are looked at
_SWAMPING = 1e5  # times a column's sum of squares so far; from 10⁸ the damping would hide the rest
_GLANCE = 63  # held rows, from which the typical score is taken


def odd_places(
    z: np.ndarray, summary: FoldedRows[np.ndarray], held: DenseRows[np.ndarray]
) -> np.ndarray:
    """Which of the scores z are far larger than those of the held rows."""
    if not len(held.y):
        return np.zeros(0, int)
    some = abs(held.X[-_GLANCE:, 1:] @ summary.theta[1:]).max(1)
    limit = _ODD_SCORE * np.sort(some)[len(some) // 2] + np.finfo(float).tiny
    if max(z.max() - summary.theta[0].min(), summary.theta[0].max() - z.min()) <= limit:
        return np.zeros(0, int)
    return np.flatnonzero((abs(z - summary.theta[0]) > limit).any(1))


def swamped(
    X: np.ndarray, summary: FoldedRows[np.ndarray], held: DenseRows[np.ndarray]
) -> np.ndarray:
    """For each entry of the rows X, whether it dwarfs its column so far."""
    folded = summary.hessian.diagonal().reshape(summary.theta.shape).sum(1)
    squares = (folded + held.weights @ held.X**2)[1:]
    return (_SWAMPING * squares < X**2) & (squares > 0)


def rotation_for(x: np.ndarray, columns: np.ndarray, held: DenseRows[np.ndarray]) -> Rotation:
    """One that takes the row x, in these columns, onto one axis."""
    X = np.vstack([x[columns], held.X[:, 1 + columns], np.zeros((len(columns),) * 2)])
    return Rotation(columns, principal_axes(X))


def turned(summary: FoldedRows[np.ndarray], turn: np.ndarray) -> FoldedRows[np.ndarray]:
    """The summary in which θ is turn @ θ, for an orthogonal matrix."""
    each = np.kron(turn, np.eye(summary.theta.shape[1]))
    return summary._replace(
        theta=turn @ summary.theta,
        gradient=turn @ summary.gradient,
        hessian=each @ summary.hessian @ each.T,
        sketch=np.tensordot(turn, summary.sketch, 1),
    )
