"""A sample of the rows that block proximal Newton has folded in, for its audit.

It is a priority sample: it keeps the rows of the highest size/u, where u is spread evenly over
(0, 1]. A row's size is its leverage, so an outlier is in for certain, and any other stands for
cutoff/size rows. Nothing in it depends on how the rows came in chunks.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple, Self

import numpy as np

from onepass_jax.linear.common.rows import DenseRows
from onepass_jax.linear.common.serialiser import INLINE, check_shapes
from onepass_jax.linear.newton.maths import FoldedRows

_FEWEST, _MOST, _ENTRIES = 1000, 5000, 2**19  # rows in a sample; between those, 4 MiB of them
_GOLDEN = (5**0.5 - 1) / 2  # its multiples, less their whole parts, spread evenly over any period


class Folds(NamedTuple):
    """How some rows were folded in."""

    z: np.ndarray  # (rows, outputs): at which scores
    variance: np.ndarray  # of those scores, then
    rounding: np.ndarray  # of the loss's corner, then
    size: np.ndarray
    priority: np.ndarray


@dataclasses.dataclass
class AuditSample:
    capacity: int
    rows: DenseRows[np.ndarray]
    folds: Annotated[Folds, INLINE]
    cutoff: float = 0.0  # the highest priority that was left out
    least: float = 0.0  # the weighted sum of `least_value` over all rows, in the sample or not
    is_whole: bool = True  # whether it was drawn from all the folded rows

    @classmethod
    def blank(cls, columns: int, outputs: int) -> Self:
        folds = Folds(*np.zeros((2, 0, outputs)), *np.zeros((3, 0)))
        return cls(min(max(_ENTRIES // columns, _FEWEST), _MOST), DenseRows.empty(columns), folds)

    def check(self, columns: int, outputs: int) -> None:
        count = len(self.folds.size)
        check_shapes({"X": (self.rows.X, (count, columns)), "z": (self.folds.z, (count, outputs))})

    @property
    def others(self) -> np.ndarray:
        """For each row, the number of rows outside the sample that it stands for."""
        return np.maximum(self.cutoff / self.folds.size - 1, 0)

    def candidates(
        self,
        summary: FoldedRows[np.ndarray],
        first: int,
        weights: np.ndarray,
        z: np.ndarray,
        variance: np.ndarray,
    ) -> tuple[np.ndarray, Folds]:
        """The places of the rows that may get in. Their numbers, from `first`, draw their u."""
        # A variance falls as 1/t. Early rows are folded further from the answer, but if the rows
        # drift, so are late ones: the root of t serves both.
        size = weights * np.einsum("ik->i", variance) * float(summary.solved_mass) ** 0.5
        turns = _GOLDEN * np.arange(first, first + len(size), dtype=float)
        u = np.floor(turns) + 1 - turns
        places = np.flatnonzero(size > self.cutoff * u)
        size, rounding = size[places], np.full(len(places), summary.rounding)
        return places, Folds(z[places], variance[places], rounding, size, size / u[places])

    def add(
        self,
        candidates: list[tuple[np.ndarray, Folds]],
        copy: Callable[[np.ndarray], DenseRows[np.ndarray]],
    ) -> None:
        """Let the best in, in place of the worst. `copy` gives the rows at some of their places."""
        places = np.concatenate([places for places, _ in candidates])
        folds = Folds._make(map(np.concatenate, zip(*(f for _, f in candidates), strict=True)))
        count, new = len(self.folds.size), np.flatnonzero(folds.priority > self.cutoff)
        total = min(count + len(new), self.capacity)
        freed = np.zeros(0, int)
        if surplus := count + len(new) - total:
            both = np.concatenate([self.folds.priority, folds.priority[new]])
            out = np.argpartition(both, surplus - 1)[:surplus]
            self.cutoff = float(both[out[-1]])
            new, freed = np.delete(new, out[out >= count] - count), out[out < count]
        if not len(new):
            return

        def put(old: np.ndarray | None, values: np.ndarray) -> np.ndarray:
            array = values[:0] if old is None else old
            array[freed] = values[: len(freed)]
            return np.concatenate([array, values[len(freed) :]]) if total > count else array

        pairs = zip(self.rows, copy(places[new]), strict=True)
        self.rows = DenseRows._make(None if part is None else put(old, part) for old, part in pairs)
        self.folds = Folds._make(map(put, self.folds, (part.take(new, 0) for part in folds)))

    def forget(self, share: float) -> None:
        """Multiply every weight so far by `share`."""
        folds, self.rows = self.folds, self.rows._replace(weights=share * self.rows.weights)
        size = np.maximum(share * folds.size, np.finfo(float).tiny)  # it is divided by
        self.folds = folds._replace(size=size, priority=share * folds.priority)
        self.cutoff, self.least = share * self.cutoff, share * self.least
