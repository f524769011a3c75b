"""Sorts rows into those to hold and those to fold into the quadratic of block proximal Newton."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from onepass_jax.compiled import simd
from onepass_jax.compiled.losses import KernelLoss, for_kernels
from onepass_jax.linear.common import hardness, products
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import TILE_ENTRIES, Rows, csr_arrays, kernel_targets, read_only
from onepass_jax.linear.newton.kernels import dense_screen, sparse_screen
from onepass_jax.linear.newton.maths import SKETCH, FoldedRows, urgency


class Screened(NamedTuple):
    used: int  # rows, which end with the one that fills the room for hard rows
    hard: np.ndarray  # their places
    losses: float  # of all the rows used; NaN if a score was not finite
    value: float  # what the other rows add to the quadratic
    gradient: np.ndarray
    hessian: np.ndarray
    z: np.ndarray  # (used, outputs): the scores
    variance: np.ndarray  # and their variances


def _criteria(
    summary: FoldedRows[np.ndarray], loss: Loss
) -> tuple[KernelLoss, tuple[float, float]]:
    limits = float(summary.threshold), float(summary.spread)
    return for_kernels(loss.scalar, float(summary.rounding)), limits


def _probes(summary: FoldedRows[np.ndarray]) -> np.ndarray:
    return np.hstack([summary.theta, summary.sketch.reshape(len(summary.theta), -1)])


def dense(
    rows: Rows, offsets: np.ndarray, summary: FoldedRows[np.ndarray], loss: Loss, room: int
) -> Screened:
    X, size = rows.X, len(summary.theta)
    in_place = isinstance(X, np.ndarray) and X.flags.c_contiguous and X.flags.aligned
    in_place = in_place and X.dtype in (np.float32, np.float64) and rows.width == size - 1
    probes, gradient = simd.zeros((1 + SKETCH, size), float), simd.zeros((size,), float)
    probes[:, :size] = _probes(summary).T
    hard, hessian, losses, value = np.empty(room, np.int64), np.zeros((size, size)), 0.0, 0.0
    fixed, seen = (*_criteria(summary, loss), offsets, probes, gradient), np.empty((rows.size, 2))
    length = max(512, TILE_ENTRIES // max(size, 32))  # rows enough for BLAS to run at full speed
    shape, used, held = (min(length, rows.size), size), 0, 0
    buffers = [
        simd.zeros(shape, float) for _ in range(2 if size >= 32 and rows.size > length else 1)
    ]

    def square(factors: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            np.add(hessian, factors.T @ factors, out=hessian)

    # Squaring one tile's factors takes as long as screening the next, so the two overlap, unless
    # the rows are so short that handing a tile over costs more: under 32 columns, as a rule.
    with ThreadPoolExecutor(1) as pool:
        squaring = None
        while used < rows.size and held < room:
            tile = rows.take(slice(used, used + length))
            factors = buffers[used // length % len(buffers)]
            if not in_place:
                tile = tile.with_matrix(tile.dense(size - 1))
            given = (read_only(tile.array), tile.order, *kernel_targets(tile), *fixed)
            done, new, paid, folded = dense_screen(*given, factors, hard[held:], seen[used:])
            hard[held : held + new] += used
            used, held, losses, value = used + done, held + new, losses + paid, value + folded
            if squaring is not None:
                squaring.result()
            if used == rows.size or held == room or size < 32:
                square(factors[:done, :size])
            else:
                squaring = pool.submit(square, factors[:done, :size])
    sums = value, gradient[:size, None], hessian
    return Screened(used, hard[:held], losses, *sums, seen[:used, :1], seen[:used, 1:])


def sparse(rows: Rows, summary: FoldedRows[np.ndarray], loss: Loss, room: int) -> Screened:
    size, hard = 1 + rows.width, np.empty(room, np.int64)
    gradient, half, seen = np.zeros(size), np.zeros((size, size)), np.empty((rows.size, 2))
    given = (*csr_arrays(rows), *kernel_targets(rows), *_criteria(summary, loss))
    probes, scratch = np.ascontiguousarray(_probes(summary)), np.empty(1 + SKETCH)
    used, held, losses, value = sparse_screen(*given, probes, gradient, half, hard, seen, scratch)
    sums = value, gradient[:, None], half + half.T
    return Screened(used, hard[:held], losses, *sums, seen[:used, :1], seen[:used, 1:])


def several_outputs(rows: Rows, summary: FoldedRows[np.ndarray], loss: Loss, room: int) -> Screened:
    """Rows with several scores have no offset."""
    smooth, both = loss.smoothed(summary.rounding), products.times(rows, _probes(summary))
    z, draws = both[:, : loss.outputs], both[:, loss.outputs :].reshape(rows.size, -1, SKETCH)
    e = hardness.reach_of_draws(draws)
    scores = urgency(summary, smooth, z, e, rows.y, rows.weights)
    hard = np.flatnonzero(~(scores <= summary.threshold))[:room]
    used = hard[-1] + 1 if len(hard) == room else rows.size
    rows, z = rows.take(slice(used)), z[:used]
    losses = rows.weights @ loss.value(z, rows.y) if np.isfinite(z).all() else np.nan
    easy = rows._replace(weights=rows.weights.copy())
    easy.weights[hard] = 0
    slopes = easy.weights[:, None] * smooth.slope(z, easy.y)
    gradient = products.add_gradient(easy, slopes, np.zeros(summary.theta.shape))
    hessian = products.hessian(easy, smooth, hardness.folded_curvature(smooth, z, easy.y, e[:used]))
    value = easy.weights @ smooth.value(z, easy.y)
    return Screened(used, hard, losses, value, gradient, hessian, z, e[:used] ** 2 / 3)
