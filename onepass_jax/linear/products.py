"""Products with rows, dense or sparse, in float64 and in bounded memory.

Parameters are a matrix θ of shape (1 + features, outputs). Its first row is the intercept, so that
new features extend it at the end; that is, each row x is read as (1, x).
"""

import numpy as np

from onepass_jax.linear.kernels import products as kernels
from onepass_jax.linear.losses import Loss
from onepass_jax.linear.rows import Rows, csr_arrays, padded, read_only


def scores(rows: Rows, theta: np.ndarray) -> np.ndarray:
    """(1, X) @ θ. A feature that only one of them has counts as zero."""
    if rows.sparse:
        z = kernels.times(*csr_arrays(rows.X), rows.order, read_only(theta[1:]))
    else:
        z = np.empty((rows.size, theta.shape[1]))
        W = padded(theta[1 : 1 + rows.width], rows.width)
        with np.errstate(invalid="ignore", over="ignore"):
            for where, tile in rows.tiles():
                np.matmul(tile.matrix(), W, out=z[where])
    z += theta[0]
    return z


def add_gradient(rows: Rows, slopes: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Add (1, X)' @ slopes to `out`, which is C-ordered and wide enough, and return it."""
    out[0] += slopes.sum(0)
    W = out[1 : 1 + rows.width]
    if rows.sparse:
        assert W.shape == (rows.width, slopes.shape[1])
        kernels.add_transposed(*csr_arrays(rows.X), rows.order, read_only(slopes), W)
    else:
        for where, tile in rows.tiles():
            W += (slopes[where].T @ tile.matrix()).T
    return out


def column_squares(rows: Rows) -> np.ndarray:
    """The sum of squares of each column."""
    total = np.zeros(rows.width)
    for _, tile in rows.tiles():
        X = tile.matrix()
        if rows.sparse:
            np.add.at(total, X.indices, X.data**2)
        else:
            total += np.einsum("ij,ij->j", X, X)
    return total


def _gram(rows: Rows, h: np.ndarray) -> np.ndarray:
    """(1, X)' diag(h) (1, X)."""
    gram = np.zeros((1 + rows.width, 1 + rows.width))
    if rows.sparse and rows.X.nnz < 0.2 * rows.X.shape[0] * rows.width:
        half = np.zeros((rows.width, rows.width))
        kernels.add_half_gram(*csr_arrays(rows.X), rows.order, read_only(h), half)
        gram[1:, 1:] = half + half.T
        gram[0] = gram[:, 0] = add_gradient(rows, h[:, None], np.zeros((len(gram), 1)))[:, 0]
        return gram
    for start in range(0, rows.size, 1024):
        where = slice(start, start + 1024)
        root = np.sqrt(h[where])
        factor = np.empty((len(root), len(gram)))
        factor[:, 0] = root
        np.multiply(rows.take(where).dense(rows.width), root[:, None], out=factor[:, 1:])
        gram += factor.T @ factor
    return gram


def hessian(rows: Rows, loss: Loss, curvature: np.ndarray) -> np.ndarray:
    """The Hessian of the weighted sum of losses, for θ flattened row by row."""
    size, outputs = 1 + rows.width, loss.outputs
    total = np.zeros((size, outputs, size, outputs))
    for k in range(outputs):
        total[:, k, :, k] = _gram(rows, rows.weights * curvature[:, k])
    flat = total.reshape(size * outputs, -1)
    for start in range(0, rows.size if loss.softmax else 0, 512):
        where = slice(start, start + 512)
        tile = rows.take(where)
        X = np.column_stack([np.ones(tile.size), tile.dense(rows.width)])
        root = np.sqrt(tile.weights)[:, None] * curvature[where]
        factor = (X[:, :, None] * root[:, None, :]).reshape(tile.size, -1)
        flat -= factor.T @ factor
    return flat


def far_offsets(rows: Rows) -> np.ndarray:
    """The mean of each column that lies far from zero, as a date does, and 0 for the others.

    Such a column is all but collinear with the intercept until its mean is taken off.
    """
    ones = np.ones((rows.size, 1))
    mean = add_gradient(rows, ones, np.zeros((1 + rows.width, 1)))[1:, 0] / rows.size
    return np.where(mean**2 > 0.9995 * column_squares(rows) / rows.size, mean, 0.0)
