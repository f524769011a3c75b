"""What summing rows at earlier estimates left out of H and G, judged by a sample of those rows.

Everything here is seen through a bread B, whose rows are the wanted rows of H⁻¹.
"""

from typing import NamedTuple

import numpy as np

from onepass_jax.linear.common import grams
from onepass_jax.linear.intervals.clusters import GroupSums
from onepass_jax.linear.intervals.sandwich import Sandwich

_TILE = 4096  # rows
_LEAST_SHARE = 0.1  # of the curvature that a correction may leave, lest noise make it negative


class Missed(NamedTuple):
    """What to add to BGB' and to the groups' gradients, and the noise of the sample in each."""

    spread: np.ndarray
    error: np.ndarray  # the standard error of each variance
    by_group: list[GroupSums]
    group_noise: np.ndarray  # the covariance that sampling adds to the groups' gradients


class Correction:
    """For a finished sandwich whose sample has rows."""

    def __init__(self, sandwich: Sandwich) -> None:
        assert sandwich.sums.sample is not None
        self._loss, (rows, before, self._counts) = (
            sandwich.loss,
            sandwich.sums.sample.drawn(sandwich.columns),
        )
        self._rows, self._squares = rows, sandwich.squares(rows)[:, None]
        both = sandwich.scores(rows), before
        self._slopes = [self._loss.slope(z, rows.y) for z in both]
        self._curvatures = [self._loss.curvature(z, rows.y) for z in both]

    def bread(self, bread: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        """The bread of the corrected H, given `inverse` = BHB'.

        Only the curvature along B's rows is corrected. Elsewhere it matters at second order, and
        the sample may be too thin for it.
        """
        if self._loss.scalar.is_quadratic:
            return bread
        weights = self._counts * self._rows.weights
        now, before = (
            bread @ (grams.hessian(self._rows.X, self._loss, weights, curvature) @ bread.T)
            for curvature in self._curvatures
        )
        sizes = np.sqrt(np.where(np.diag(inverse) > 0, np.diag(inverse), 1))
        values, vectors = np.linalg.eigh(inverse / np.outer(sizes, sizes))
        roots, vectors = np.sqrt(values[values > grams.DAMPING]), vectors[:, values > grams.DAMPING]
        whiten = (vectors / roots).T / sizes
        changes, turn = np.linalg.eigh(whiten @ (now - before) @ whiten.T)
        gains = 1 / np.maximum(1 + changes, _LEAST_SHARE) - 1
        colour = sizes[:, None] * vectors * roots
        return bread + (colour @ turn * gains @ turn.T @ whiten) @ bread

    def missed(self, bread: np.ndarray, dispersions: np.ndarray) -> Missed:
        """`dispersions` are the diagonal of BGB' over that of BHB'."""
        rows, weights = self._rows, self._rows.weights[:, None]
        spread, noise = np.zeros((2, len(bread), len(bread)))
        error, columns = np.zeros(len(bread)), np.ascontiguousarray(bread.T)
        pulls = [np.sqrt(self._squares) * slope for slope in self._slopes]
        roots = [np.sqrt(weights * curvature) for curvature in self._curvatures]
        change = weights * (self._slopes[0] - self._slopes[1])
        for start in range(0, rows.size, _TILE):
            at = slice(start, start + _TILE)
            X, counts = rows.X[at], self._counts[at]
            now, before, stiff, was_stiff, moved = (
                grams.outer(X, factors[at]) @ columns for factors in (*pulls, *roots, change)
            )
            spread += now.T * counts @ now - before.T * counts @ before
            effects = now**2 - before**2 - 2 * dispersions * (stiff**2 - was_stiff**2)
            error += counts * (counts - 1) @ effects**2
            noise += moved.T * (counts * (counts - 1)) @ moved
        by_group = []
        if rows.groups is not None:
            gradients = grams.outer(rows.X, self._counts[:, None] * change)
            by_group = [GroupSums(rows.groups, gradients, np.zeros(rows.size))]
        return Missed(spread, np.sqrt(error), by_group, noise)
