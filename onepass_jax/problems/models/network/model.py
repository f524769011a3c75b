"""L(w + δ) = L + g'δ + δ'Hδ/2, with the Gauss-Newton H and the gradient noise of the checkpoint."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.core.memory import require_memory
from onepass_jax.core.progress import progress_bar
from onepass_jax.problems.models.base import UnknownOptimum
from onepass_jax.problems.models.network.lanczos import BlockLanczos, orthonormal_rows
from onepass_jax.problems.models.network.passes import Network, Passes, Sample, loss_of_one

PROBES = 8  # of the noise; each is off by √(2/n) where n directions share it
# H comes from at most so many rows. Its error is about the directions that matter over that count.
_CURVATURE_ROWS = 16_384
_CHECKED_ROWS, _FEWEST_CHECKED_ROWS = 2048, 256  # they give the model's error to a few per cent
_SQUARED_SUMS = 512  # they give a gradient's mean square to 6%, and so Adam's gain to 3%
_WATCHED, _WATCHED_BATCHES = 256, 256  # parameters, and their gradients in so many batches
_RESOLVED, _MOST_RESOLVED = 0.01, 32  # a Ritz pair's residual over its value; how many are used
_KEPT = 3  # subspaces, such as those of SGD, of Adam, and of Adam from a state
_SAME = 1e-5  # float32 hardly tells vectors apart that differ by less


class AtCheckpoint(NamedTuple):
    """What one pass over all rows gives.

    Attributes:
        loss: L.
        gradient: g.
        slope_squares: |r|² of each row, where r is the slope of its loss in its scores.
        importance: Each row's part in the curvature and the noise.
        growth: The share by which E|r|², and so the noise, grows for each unit by which a shift
            of the scores raises the loss. For the squared loss it is 1/L.
    """

    loss: float
    gradient: np.ndarray
    slope_squares: np.ndarray
    importance: np.ndarray
    growth: float


class Modes(NamedTuple):
    """The model along the Ritz vectors of S·H·S, where δ = S·u and S² is a preconditioner."""

    curvatures: np.ndarray
    gradient: np.ndarray
    noise: np.ndarray  # the variance of one example's gradient, by each probe: (probes, modes)
    vectors: np.ndarray  # a column each, in the coordinates of the Lanczos basis


@dataclasses.dataclass(frozen=True, eq=False)
class LocalQuadratic(UnknownOptimum):
    """Everything is found on first use, from fixed seeds, and kept."""

    network: Network
    params: PyTree
    table: PyTree
    _subspaces: list["Subspace"] = dataclasses.field(default_factory=list)
    _watched: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def passes(self) -> Passes:
        return Passes(self.network, self.params, self.table)

    @functools.cached_property
    def at_checkpoint(self) -> AtCheckpoint:
        gradient, each = self.passes.survey(np.random.default_rng(0))
        (losses, squares, bent), curvatures = np.split(each.astype(float), [3])
        if not (np.isfinite(each).all() and np.isfinite(gradient).all()):
            rows = np.flatnonzero(~np.isfinite(each).all(axis=0))
            raise InputError(
                "At the checkpoint, the loss or its derivatives are NaN or infinite"
                f"{f', first in row {rows[0]}' if len(rows) else ''}. Check the model and the "
                "loss for an overflow, a target out of range, or a log or a root of 0."
            )
        if curvatures.min() < -1e-3 * np.abs(curvatures).max():  # well beyond rounding
            raise InputError(
                f"The loss is not convex in the scores, as in row {curvatures.min(0).argmin()}. "
                "If it ends in a softmax or a sigmoid of its own, use the log loss on the scores."
            )
        parts = np.abs(curvatures).mean(axis=0), np.sqrt(squares)
        # The constant keeps the rows in view that are easy now, and may not stay so.
        importance = sum((part / (part.mean() or 1) for part in parts), np.full(len(losses), 0.25))
        growth = 2 * bent.mean() / (curvatures.mean() * squares.mean() or np.inf)
        return AtCheckpoint(float(losses.mean()), gradient, squares, importance, float(growth))

    @property
    def loss_change(self) -> Partial:
        """From parameters to their true loss on all rows, less the checkpoint's."""
        change = functools.partial(_loss_change, self.passes.at_once)
        return Partial(change, self.network, self.table, self.at_checkpoint.loss)

    @functools.cached_property
    def curvature_rows(self) -> Sample:
        return Sample.of(self.at_checkpoint.importance, _CURVATURE_ROWS, np.random.default_rng(1))

    @functools.cached_property
    def checked_rows(self) -> Sample:
        """Fewer where a row has many positions, as a sentence has."""
        positions = math.prod(self.passes.scores_of_row[:-1])
        size = max(_FEWEST_CHECKED_ROWS, int(_CHECKED_ROWS / math.sqrt(positions)))
        return Sample.of(self.at_checkpoint.importance, size, np.random.default_rng(2))

    @functools.cached_property
    def probes(self) -> np.ndarray:
        """Vectors whose covariance is that of one example's gradient: sums with random signs."""
        (rows, weights), rng = self.curvature_rows, np.random.default_rng(3)
        signed = rng.choice([-1, 1], (PROBES, len(rows))) * np.sqrt(weights)
        sums = np.array(list(self.passes.gradients(np.tile(rows, (PROBES, 1)), signed)))
        return sums - np.outer(signed.sum(axis=1), self.at_checkpoint.gradient)

    @functools.cached_property
    def variances(self) -> np.ndarray:
        """Of each entry of one example's gradient. Every row counts, as an entry may be rare."""
        count, gradient = self.passes.count, self.at_checkpoint.gradient
        size, rng = math.ceil(count / _SQUARED_SUMS), np.random.default_rng(4)
        rows = np.resize(rng.permutation(count), (math.ceil(count / size), size))
        signs = rng.choice([-1.0, 1.0], rows.shape) * (np.arange(rows.size) < count).reshape(
            rows.shape
        )
        sums = zip(self.passes.gradients(rows, signs), signs.sum(axis=1), strict=True)
        return sum(((part - total * gradient) ** 2 for part, total in sums), 0 * gradient) / count

    def mean_squares(self, batch_size: int) -> np.ndarray:
        """Of each entry of a batch's gradient."""
        return self.at_checkpoint.gradient**2 + self.variances / batch_size

    @functools.cached_property
    def watched(self) -> np.ndarray:
        """Some parameters, each drawn in proportion to its part in the noise of Adam's steps."""
        sizes = np.sqrt(self.mean_squares(1)) + np.finfo(float).tiny
        return np.random.default_rng(5).choice(len(sizes), _WATCHED, p=sizes / sizes.sum())

    def watched_gradients(self, batch_size: int) -> np.ndarray:
        """Those parameters' gradients at the checkpoint, in random batches: (batches, watched)."""
        if batch_size not in self._watched:
            shape = _WATCHED_BATCHES, batch_size
            rows = np.random.default_rng(6).integers(self.passes.count, size=shape)
            gradients = self.passes.gradients(rows, np.full(shape, 1 / batch_size))
            self._watched[batch_size] = np.array([each[self.watched] for each in gradients])
        return self._watched[batch_size]

    def subspace(self, scale: np.ndarray, others: np.ndarray) -> "Subspace":
        """For the preconditioner `scale`², and so that it also holds the rows of `others`."""
        others = orthonormal_rows(others, _SAME)
        found = next((each for each in self._subspaces if each.serves(scale, others)), None)
        if found is None:
            found = Subspace(self, scale, others)
        else:
            self._subspaces.remove(found)
        self._subspaces[:] = [found, *self._subspaces[: _KEPT - 1]]
        return found


class Subspace:
    """The Krylov space of S·H·S from the gradient, the probes of the noise, and some others."""

    def __init__(self, model: LocalQuadratic, scale: np.ndarray, others: np.ndarray) -> None:
        self.scale, self._others = scale, others
        self._passes, self._rows = passes, rows = model.passes, model.curvature_rows
        start = scale * np.vstack([model.at_checkpoint.gradient, model.probes])
        self._lanczos = BlockLanczos(
            lambda block: scale * passes.products(rows, scale * block), np.vstack([start, others])
        )
        self._start = start @ self._lanczos.first_block.T
        self._modes: dict[int, Modes] = {}

    def serves(self, scale: np.ndarray, others: np.ndarray) -> bool:
        """Whether it is what these would give. Only the span of `others` matters."""
        if len(others) != len(self._others) or not np.allclose(scale, self.scale, _SAME, 0):
            return False
        return bool(np.linalg.norm(others - others @ self._others.T @ self._others) <= _SAME)

    def modes(self, depth: int) -> Modes:
        """After so many steps of Lanczos."""
        if depth not in self._modes:
            self._grow(depth)
            values, vectors, residuals = self._lanczos.ritz_pairs(depth)
            along = self._start @ vectors[: self._start.shape[1]]
            gradient, noise = along[0], along[1:] ** 2
            resolved = _resolved(values, residuals)
            if len(resolved):  # a few directions may hold most of the noise, and probes miss that
                directions = self.displacements(vectors[:, resolved].T)
                squares = self._passes.mean_squares(self._rows, directions)
                noise[:, resolved] = np.maximum(squares - gradient[resolved] ** 2, 0)
            self._modes[depth] = Modes(values, gradient, noise, vectors)
        return self._modes[depth]

    def along(self, modes: Modes, vectors: np.ndarray) -> np.ndarray:
        """Rows that lie in the span of `others`, along the modes."""
        first = self._lanczos.first_block
        return vectors @ first.T @ modes.vectors[: len(first)]

    def displacements(self, coordinates: np.ndarray) -> np.ndarray:
        """The δ that have these coordinates in the Lanczos basis, in rows."""
        return self._lanczos.combined(coordinates) * np.float32(self.scale)

    def _grow(self, depth: int) -> None:
        width, size = self._lanczos.first_block.shape
        require_memory(
            4 * size * min(size, (depth + 8) * width),
            f"{depth * width:,} vectors of {size:,} parameters",
            "Forecast a smaller network, or only some layers: close over the others in the model.",
        )
        left = max(0, depth - self._lanczos.depth)
        with progress_bar(left * width, description="Curvature", unit=" products") as bar:
            for _ in range(left):
                self._lanczos.step()
                bar.update(width)


def _loss_change(
    at_once: int, network: Network, table: PyTree, first: float, params: PyTree
) -> jax.Array:
    losses = jax.lax.map(lambda row: loss_of_one(network, params, row), table, batch_size=at_once)
    return (losses - first).mean()


def _resolved(values: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The Ritz vectors that stand for themselves alone.

    A block finds only so many copies of a repeated eigenvalue, which then stand for all of them.
    """
    neighbours = np.sum(np.abs(values - values[:, None]) <= 2 * _RESOLVED * values, axis=0)
    is_resolved = (residuals <= _RESOLVED * values) & (neighbours < PROBES)
    return np.flatnonzero(is_resolved)[:_MOST_RESOLVED]
