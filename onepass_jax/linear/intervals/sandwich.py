"""The sums behind plug-in intervals, H and G, gathered in the pass that learns.

They belong at the final θ, which is not known yet. So a row is summed at the estimate of its time,
unless it is among those whose scores are least certain, which wait until the end. A sample of the
summed rows is kept, by which `correction` makes up for the rest.

With `intervals_for`, the sums are as sparse as the rows. No row waits, but blocks are longer, and
each is summed at an estimate that has learned from it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, Self

import numpy as np
import scipy.sparse

from onepass_jax.compiled.blas import one_blas_thread
from onepass_jax.core.errors import InputError
from onepass_jax.linear.common import design, grams
from onepass_jax.linear.common.design import AnyMatrix, Design, DesignSample
from onepass_jax.linear.common.gather import with_ones
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows, padded
from onepass_jax.linear.common.serialiser import INLINE
from onepass_jax.linear.intervals.clusters import GroupSums
from onepass_jax.linear.intervals.parameters import TOO_LONG
from onepass_jax.linear.intervals.sparse_block import SparseBlock
from onepass_jax.linear.settings import Settings

BLOCK_ROWS = 4096  # summed at a time: enough for BLAS to run at full speed
# After so many rows, blocks are longer: each has a fixed cost, here and in the learner.
_LATE_ROWS, _LATE_BLOCK_ROWS, _LATE_BLOCK_ENTRIES = 2**17, 2**15, 2**21
_KEPT_ROWS = 2000  # that wait until the end
_SAMPLE_ROWS, _SAMPLE_ENTRIES = 2**15, 2**21  # at most; but long blocks have a larger sample
_THREADED_WEIGHTS = 256  # with fewer, a product takes a few milliseconds, and threads gain little
_MOST_ASIDE = 2**15  # columns for a thread; with more, two blocks at once take 100 MiB more
_GROWTH = 1.25  # of the number of rows, between two readings of the learner's estimate
_UNSEEN = 1e5  # the doubt in a direction that no row has taken yet, where 1 is usual

# Starts a pass over rows, each part with the ids of the groups of its whole matrix.
Parts = Callable[[], Iterable[tuple[Rows, np.ndarray | None]]]


@dataclasses.dataclass
class Sums:
    """Sums over rows x of weight w, where the loss has slope g and curvature h.

    Below, e is the score at which a row was summed less its score at `theta`. Where weights count
    as repeats, w² stands for the sum of the squared weights of a row's copies. With several
    classes, θ is flattened row by row.
    """

    centre: np.ndarray  # taken off the columns, so that a date does not drown in rounding
    theta: np.ndarray  # the latest estimate, for the centred columns
    gradient: np.ndarray  # Σ w·g·x
    skew: np.ndarray  # Σ w²g·x
    pull: np.ndarray  # Σ w·h·e·x
    entries: np.ndarray  # for each column, the number of rows in which it is not zero
    hessian: AnyMatrix  # Σ w·h·xx'
    spread: AnyMatrix  # Σ w²g²·xx'
    metric: np.ndarray  # M, such that |Mx|² is the variance of the score of x, up to a factor
    waiting: Annotated[Design, INLINE]  # `kept` centred rows; in older files, then those of `fresh`
    kept: int = 0
    mass: float = 0.0  # Σ w
    square_mass: float = 0.0  # Σ w²
    square_slope: float = 0.0  # Σ w·g²
    square_curvature: float = 0.0  # Σ w·h²
    drift: float = 0.0  # Σ w·h·e²
    rows: int = 0
    due: float = 0.0  # the value of `rows` at which to read the learner's estimate again
    unit: float | None = None  # the first weight; all are divided by it, to keep squares in range
    fresh: list[Design] = dataclasses.field(default_factory=list)  # the block being filled
    sample: DesignSample | None = None  # older files go on without one
    by_group: list[GroupSums] = dataclasses.field(default_factory=list)  # an id may be in several
    watched: np.ndarray | None = None  # with `intervals_for`, its columns of (1, X)

    @classmethod
    def blank(cls, watched: np.ndarray | None) -> Self:
        centre, theta, gradient, skew, pull, entries = np.zeros((6, 0))
        hessian, spread, metric, X = np.zeros((4, 0, 0))
        vectors = centre, theta, gradient, skew, pull, entries
        waiting, due = Design(X, np.zeros(0), np.zeros(0)), 0 if watched is None else BLOCK_ROWS
        return cls(
            *vectors,
            hessian,
            spread,
            metric,
            waiting,
            due=due,
            sample=DesignSample(),
            watched=watched,
        )


class Sandwich:
    """Adds rows to `Sums`. It replaces their arrays and never writes into them."""

    def __init__(self, settings: Settings, loss: Loss, sums: Sums) -> None:
        self.settings, self.loss, self.sums = settings, loss, sums
        self.is_wide = sums.watched is not None
        self._parts: Parts | None = None  # if `summed_at` made it
        self._last: list[Design] = []  # the rows that `finished` summed
        self._pool: ThreadPoolExecutor | None = None  # see `summing_aside`
        self._summing: Future[None] | None = None
        self._copying: Future[Design] | None = None  # of the latest of `pieces`

    @property
    def columns(self) -> int:
        return len(self.sums.centre)

    @property
    def has_small_products(self) -> bool:
        hessian = self.sums.hessian
        return not isinstance(hessian, np.ndarray) or len(hessian) < _THREADED_WEIGHTS

    @property
    def _room(self) -> int:
        """In the block."""
        rows = self.sums.rows
        if self.is_wide:
            return int(self.sums.due) - rows
        length = _LATE_BLOCK_ROWS if rows >= _LATE_ROWS else BLOCK_ROWS
        while length > BLOCK_ROWS and length * self.columns > _LATE_BLOCK_ENTRIES:
            length //= 2
        return length - rows % length

    @contextlib.contextmanager
    def summing_aside(self) -> Iterator[None]:
        """Within this, sparse rows are copied and summed on a thread, while the learner works.

        Sparse products use one core. `sums` is whole again at the end, and is as without a thread.
        """
        is_dense = isinstance(self.sums.hessian, np.ndarray)
        if self._pool is not None or is_dense or self.columns > _MOST_ASIDE:
            yield
            return
        with one_blas_thread(), ThreadPoolExecutor(1, "onepass-sums") as self._pool:
            try:
                yield
                self._wait()
            finally:
                self._pool = self._summing = self._copying = None

    def _wait(self) -> None:
        if self._summing is not None:
            self._summing.result()
            self._summing = None

    def pieces(self, rows: Rows) -> Iterator[Rows]:
        """Cut rows where blocks end, so that how they came in chunks changes nothing."""
        while rows.size:
            piece, rows = rows.take(slice(self._room)), rows.take(slice(self._room, None))
            if self._pool is not None:
                columns = max(self.columns, 1 + piece.width)
                self._copying = self._pool.submit(Design.of, piece, columns, dense=False)
            yield piece

    def add(
        self, piece: Rows, groups: np.ndarray | None, estimate: Callable[[], np.ndarray]
    ) -> None:
        """Take one of `pieces`, which the learner has just learned from.

        `groups` has an id, or a pair of ids, for each row of `piece.X`.
        """
        sums = self.sums
        self._wait()
        if not self._take(piece, groups):
            return
        rows = self._centred(may_be_sparse=sums.rows < sums.due)
        if sums.rows >= sums.due:
            self._move_to(estimate())
        if self.is_wide:
            self._plan_block()
            if self._pool is None:
                return self._sum_and_sample(rows)
            self._summing = self._pool.submit(self._sum_and_sample, rows)
            return None
        if sums.rows >= sums.due:
            self._measure(rows)
            sums.due = _GROWTH * sums.rows
        X = rows.X
        if isinstance(X, SparseBlock):
            doubt = X.squared_norms(sums.metric) * rows.weights
        else:
            sketch = X @ sums.metric.T
            doubt = np.einsum("ij,ij->i", sketch, sketch) * rows.weights
        order = np.argpartition(doubt, -_KEPT_ROWS)
        sums.waiting, sums.kept = rows.take(np.sort(order[-_KEPT_ROWS:])), _KEPT_ROWS
        ready = np.delete(np.arange(rows.size), order[-_KEPT_ROWS:])
        X = X.only(ready) if isinstance(X, SparseBlock) else X[ready]
        rows = rows._replace(X=None).take(ready)._replace(X=X)
        self._sample(rows, self._sum(rows), doubt[ready])

    def summed_at(self, theta: np.ndarray, parts: Parts) -> Self:
        """This blank sandwich, finished with every row summed at the final θ."""
        self._grow(len(theta) - 1)
        self._parts = parts
        for rows, groups in parts():
            for piece in self.pieces(rows):
                if self._take(piece, groups):
                    self._sum_waiting(theta)
                    self._plan_block()
        return self.finished(theta)

    def finished(self, theta: np.ndarray) -> Self:
        """A copy with the sums over all rows. More rows may still be added to this one."""
        copy = type(self)(self.settings, self.loss, dataclasses.replace(self.sums))
        copy._grow(len(theta) - 1)
        copy._parts, copy._last = self._parts, [copy._sum_waiting(theta)]
        return copy

    def rows_at_hand(self) -> Iterator[AnyMatrix]:
        """Centred rows of a finished sandwich: all, or else those that waited and the sample."""
        sums, is_dense = self.sums, isinstance(self.sums.hessian, np.ndarray)
        for rows, _ in self._parts() if self._parts else ():
            for _, tile in rows.tiles():
                yield Design.of(tile, self.columns, dense=is_dense).less(sums.centre).X
        for part in [] if self._parts else self._last + (sums.sample.parts if sums.sample else []):
            for start in range(0, part.size, BLOCK_ROWS):
                X = part.X[start : start + BLOCK_ROWS]
                yield design.resized(X, X.shape[0], self.columns)

    def hessian_of_columns(self) -> AnyMatrix:
        """H, summed over the classes."""
        hessian, outputs = self.sums.hessian, self.loss.outputs
        if outputs == 1:
            return hessian
        return sum(hessian[k::outputs, k::outputs] for k in range(outputs))

    def squares(self, rows: Design) -> np.ndarray:
        """w² for each row. A copy of a repeated row has the weight 1/unit."""
        each = 1 / (self.sums.unit or 1) if self.settings.frequency_weights else rows.weights
        return rows.weights * each

    def scores(self, rows: Design) -> np.ndarray:
        return rows.scores(self.sums.theta.reshape(self.columns, -1), self.loss)

    def _grow(self, width: int) -> None:
        """Make room for this many features."""
        sums, old, size = self.sums, self.columns, (1 + width) * self.loss.outputs
        if width < old:
            return
        sums.centre, sums.entries = padded(sums.centre, 1 + width), padded(sums.entries, 1 + width)
        sums.theta, sums.gradient, sums.skew, sums.pull = (
            padded(vector, size) for vector in (sums.theta, sums.gradient, sums.skew, sums.pull)
        )
        if self.is_wide and size > design.MOST_DENSE:
            self._make_sparse()
        sums.hessian, sums.spread = (
            design.resized(matrix, size, size) for matrix in (sums.hessian, sums.spread)
        )
        if not self.is_wide:
            sums.metric = padded(padded(sums.metric, 1 + width), 1 + width, axis=1)
            sums.metric[range(old, 1 + width), range(old, 1 + width)] = _UNSEEN

    def _make_sparse(self) -> None:
        sums = self.sums
        sums.hessian, sums.spread = map(scipy.sparse.csr_array, (sums.hessian, sums.spread))
        sums.waiting, *sums.fresh = (part.sparse() for part in (sums.waiting, *sums.fresh))

    def _take(self, piece: Rows, groups: np.ndarray | None) -> bool:
        """Count the rows, and add them to the block. Returns whether that is now full."""
        sums, is_full = self.sums, piece.size == self._room
        if sums.rows:
            self._check_groups(groups)
        self._grow(piece.width)
        if self.is_wide and not sums.rows:
            head = Design.of(piece.take(slice(BLOCK_ROWS // 16)), self.columns, dense=False)
            if not design.is_dense(head.entries, head.size, self.loss.outputs):
                self._make_sparse()
        sums.rows, sums.unit = sums.rows + piece.size, sums.unit or piece.weights[0]
        if self._copying is not None:
            rows, self._copying = self._copying.result(), None
        elif self._keeps_sparse(piece):
            X = with_ones(piece, self.columns)
            rows = Design(X, piece.y, piece.weights, piece.offset)
        else:
            rows = Design.of(piece, self.columns, dense=isinstance(sums.hessian, np.ndarray))
        repeats = self.settings.frequency_weights
        sums.entries = sums.entries + (rows.weights @ (rows.X != 0) if repeats else rows.entries)
        ids = None if groups is None else groups[piece.order]
        rows = rows._replace(weights=rows.weights / sums.unit, groups=ids)
        sums.fresh = design.appended(sums.fresh, rows)
        return is_full

    def _check_groups(self, groups: np.ndarray | None) -> None:
        earlier = [part.ids for part in self.sums.by_group] + [x.groups for x in self.sums.fresh]
        had, has = (
            "no groups" if ids is None else "groups" if ids.ndim == 1 else "two columns of groups"
            for ids in (earlier[0] if earlier else None, groups)
        )
        if had != has:
            raise InputError(
                f"The earlier rows had {had}, and these have {has}. Give all rows the same kind."
            )

    def _keeps_sparse(self, piece: Rows) -> bool:
        """Whether these rows should become part of a `SparseBlock`."""
        is_late = self.sums.rows > _LATE_ROWS and not self.is_wide and self.loss.outputs == 1
        return is_late and piece.mostly_zero and bool(piece.csr.has_canonical_format)

    def _plan_block(self) -> None:
        sums = self.sums
        length = design.block_rows(sums.entries / sums.entries[0], self.loss.outputs)
        sums.due = sums.rows + min(sums.rows, max(length, BLOCK_ROWS))

    def _centred(self, *, may_be_sparse: bool = False) -> Design:
        """Takes out all the rows that are not summed yet."""
        sums, waiting = self.sums, self.sums.waiting
        new = design.joined([waiting.take(slice(sums.kept, None)), *sums.fresh], self.columns)
        if not (self.is_wide or isinstance(new.X, np.ndarray)):
            if may_be_sparse:
                return self._as_sparse_block(new)
            new = new._replace(X=new.X.toarray())
        if not sums.mass and self.settings.fit_intercept:
            X = new.X
            # A constant column must become exactly zero.
            sums.centre = new.middle() if self.is_wide else X[0] + (X - X[0]).mean(0)
            sums.centre[0] = 0
        rows = design.joined([waiting.take(slice(sums.kept)), new.less(sums.centre)], self.columns)
        sums.waiting, sums.kept, sums.fresh = rows.take(np.arange(0)), 0, []
        return rows

    def _as_sparse_block(self, new: Design) -> Design:
        sums, kept = self.sums, self.sums.waiting.take(slice(self.sums.kept))
        X = SparseBlock.of(design.resized(kept.X, kept.size, self.columns), new.X, sums.centre)
        bare = [part._replace(X=np.empty((part.size, 0))) for part in (kept, new)]
        sums.kept, sums.fresh = 0, []
        return design.joined(bare, 0)._replace(X=X)

    def _sum_waiting(self, theta: np.ndarray) -> Design:
        rows = self._centred()
        self._move_to(theta)
        if rows.size:
            self._sum(rows)
        return rows

    def _move_to(self, estimate: np.ndarray) -> None:
        sums, theta = self.sums, padded(estimate.copy(), self.columns)
        theta[0] += sums.centre @ theta
        move = theta.ravel() - sums.theta
        bent = sums.hessian @ move
        sums.drift += move @ (bent - 2 * sums.pull)
        sums.pull, sums.theta = sums.pull - bent, theta.ravel()

    def _measure(self, rows: Design) -> None:
        """All the classes share one metric."""
        curvature = self.loss.curvature(self.scores(rows), rows.y)
        hessian = grams.gram(rows.X, np.sqrt(rows.weights * curvature.sum(1))[:, None])
        hessian += self.hessian_of_columns()
        sizes = np.sqrt(np.diag(hessian))
        sizes = np.where(sizes > 0, sizes, 1)
        values, vectors = np.linalg.eigh(hessian / np.outer(sizes, sizes))
        self.sums.metric = (vectors / np.sqrt(np.maximum(values, _UNSEEN**-2))).T / sizes

    def _sum_and_sample(self, rows: Design) -> None:
        self._sample(rows, self._sum(rows), self._watched_doubt(rows))

    def _watched_doubt(self, rows: Design) -> np.ndarray:
        """Each row's weight times its score's variance, were the watched columns unrelated."""
        assert self.sums.watched is not None
        watched = np.union1d(self.sums.watched, 0)
        sizes = self.sums.hessian.diagonal().reshape(self.columns, -1).sum(1)[watched]
        return rows.weights * (rows.X[:, watched] ** 2 @ (1 / np.where(sizes > 0, sizes, 1)))

    def _sample(self, rows: Design, z: np.ndarray, doubt: np.ndarray) -> None:
        if self.sums.sample is None:
            return
        curvature = self.loss.curvature(z, rows.y).sum(1)
        importance = doubt * (curvature + (curvature.mean() or 1))
        least = rows.size // 4 if self.is_wide else rows.size
        most = max(min(_SAMPLE_ROWS, _SAMPLE_ENTRIES * rows.size // rows.X.size), least)
        self.sums.sample.add(rows, z, importance, most)

    def _sum(self, rows: Design) -> np.ndarray:
        """Add the rows to the sums. Returns their scores."""
        sums, loss, X, weights, z = self.sums, self.loss, rows.X, rows.weights, self.scores(rows)
        slope, curvature = loss.slope(z, rows.y), loss.curvature(z, rows.y)
        pulls, squares = weights[:, None] * slope, self.squares(rows)[:, None]
        if isinstance(X, SparseBlock):
            factors = weights[:, None] * curvature, squares * slope**2, pulls, squares * slope
            hessian, spread, gradient, skew = X.sums(np.array(factors)[:, :, 0])
        else:
            hessian = grams.hessian(X, loss, weights, curvature)
            spread = grams.gram(X, np.sqrt(squares) * slope)
            gradient, skew = (X.T @ pulls).ravel(), (X.T @ (squares * slope)).ravel()
        sums.hessian, sums.spread = sums.hessian + hessian, sums.spread + spread
        if sums.hessian.size > design.MOST_ENTRIES:
            raise InputError(TOO_LONG)
        sums.gradient, sums.skew = sums.gradient + gradient, sums.skew + skew
        sums.mass += weights.sum()
        sums.square_mass += squares.sum()
        sums.square_slope += float(np.vdot(pulls, slope))
        sums.square_curvature += (weights @ curvature**2).sum()
        if rows.groups is not None:
            X = X[:] if isinstance(X, SparseBlock) else X
            new = GroupSums.merged([GroupSums(rows.groups, grams.outer(X, pulls), weights)])
            parts = [*sums.by_group, new]
            # Merging only once their rows have doubled keeps the work in proportion to the data.
            is_due = sum(len(part.ids) for part in parts) >= 2 * len(parts[0].ids)
            sums.by_group = [GroupSums.merged(parts)] if is_due else parts
        return z
