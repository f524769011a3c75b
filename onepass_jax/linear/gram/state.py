"""What the Gram rule keeps between two rows."""

import dataclasses
from typing import Self

import numpy as np
import scipy.sparse

from onepass_jax.linear.common import design
from onepass_jax.linear.common.basis import Rotation, rotation_for
from onepass_jax.linear.common.design import Design, DesignSample
from onepass_jax.linear.common.rows import DenseRows, Rows, padded
from onepass_jax.linear.gram.descent import Quadratic

FIRST_SOLVE = 128  # rows
FIRST_ROUNDING = 0.5  # of the hinge: half its margin


@dataclasses.dataclass
class GramState:
    past: Quadratic  # the rows that were folded in, around the θ of the last solve
    held: Design  # the hardest rows at that solve
    centre: np.ndarray  # taken off (1, x); θ and all rows here are for what is left
    entries: np.ndarray  # for each column, the number of rows before `fresh` that have it
    squares: np.ndarray  # and the sum of its squares in them
    fresh: list[Design] = dataclasses.field(default_factory=list)  # the block being filled
    sample: DesignSample = dataclasses.field(default_factory=DesignSample)  # of the folded rows
    rounding: float = FIRST_ROUNDING
    rows: int = 0
    mass: float = 0.0  # the sum of the rows' weights
    least: float = 0.0  # and of their losses, were each score perfect
    due: int = FIRST_SOLVE  # the value of `rows` at which the block is full
    solved_rows: int = 0  # and at the last solve
    rotation: Rotation | None = None  # of some features, after the centre is taken off

    @classmethod
    def blank(cls, intercept: np.ndarray, first: Rows, *, centres: bool) -> Self:
        """For rows like these."""
        head = Design.of(first, 1 + first.width, dense=False)
        theta = padded(intercept[None], 1 + first.width)
        is_dense = design.is_dense(head.entries, head.size, len(intercept))
        empty = np.zeros if is_dense else scipy.sparse.csr_array
        past = Quadratic(theta, 0.0, np.zeros_like(theta), empty((theta.size, theta.size)))
        held = Design(empty((0, len(theta))), np.zeros(0), np.zeros(0))
        centre, size = head.middle() * centres, len(theta)
        rotation = rotation_for(first, centre[1:], centres)
        return cls(past, held, centre, np.zeros(size, int), np.zeros(size), rotation=rotation)

    @classmethod
    def taking_over(
        cls,
        past: Quadratic,
        held: DenseRows[np.ndarray],
        offsets: np.ndarray,
        rows: int,
        mass: float,
        *,
        intercept: bool,
    ) -> Self:
        """From a narrower rule, which summed up `rows` rows less `offsets` as `past` and `held`."""
        outputs, free = past.theta.shape[1], np.ones(past.theta.shape)
        free[0] = intercept
        hessian = past.hessian * np.outer(free, free)
        kept = Design(held.X * free[:, 0], *held[1:])
        count = rows / max(kept.size, 1)  # that each held row stands for
        entries, squares = np.ceil(count * kept.entries).astype(int), count * kept.squares
        if not design.is_dense(entries, rows, outputs):
            hessian, kept = scipy.sparse.csr_array(hessian), kept.sparse()
        past = past._replace(gradient=past.gradient * free, hessian=hessian)
        return cls(
            past,
            kept,
            np.r_[0, offsets],
            entries,
            squares,
            rows=rows,
            mass=mass,
            due=rows + FIRST_SOLVE,
        )

    @property
    def offsets(self) -> np.ndarray:
        """The centre of the features, up to the last one that is moved."""
        return np.trim_zeros(self.centre[1:], "b")
