"""Least squares in the eigenbasis of H, where modes of nearly one eigenvalue can merge."""

from typing import NamedTuple

import numpy as np

_MOST_UNMERGED = 1024  # modes; merging would not leave many fewer
# Merged modes lie within this of each other, in log h. That moves a power of h, or e^(−2ηht) where
# it matters, by about its square over 10.
_WIDEST = 0.1
_FEWEST_BINS = 300  # a narrow spectrum gets narrower ones
_SLOWEST = (0.015 * np.arange(67)) ** 2  # edges above the least log h, where a late bias lives
_PHASE_BINS = 400  # even in √h: with momentum a mode swings at that rate, and a bin must keep step


class Spectrum(NamedTuple):
    """Each array has an entry for each mode, and one mode may stand for the sum of many.

    Along a mode with the eigenvalue h, one example's gradient is hu plus noise. If S is E u², that
    noise has the variance `noise` + `own`·S + `shared`·Σ hS. Gaussian inputs have own = h² and
    shared = h.

    Attributes:
        eigenvalues: h.
        init: w₀, along each mode.
        optimum: w*, along each mode.
        noise: G's diagonal.
        own: How a mode's own error adds to its noise.
        shared: How the excess risk adds to it.
    """

    eigenvalues: np.ndarray
    init: np.ndarray
    optimum: np.ndarray
    noise: np.ndarray
    own: np.ndarray
    shared: np.ndarray

    def merged(self) -> "Spectrum":
        """Some hundreds of modes with the same errors, to 0.5%, under any isotropic optimiser.

        The second moments are linear in the start's and in the noise, so each of those is merged by
        itself, at the mean eigenvalue that it weighs.
        """
        if len(self.eigenvalues) <= _MOST_UNMERGED:
            return self
        bins, error, zero = _bins(self.eigenvalues), self.init - self.optimum, np.zeros(1)

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(bins, values)

        def modes(weights: np.ndarray, *entries: np.ndarray) -> np.ndarray:
            """A mode for each bin with weight. `entries` are init, optimum, noise and shared."""
            mass = np.where(total(weights) > 0, total(weights), np.inf)
            h = total(weights * self.eigenvalues) / mass
            own = h**2 * total(weights * self.own / self.eigenvalues**2) / mass
            rows = np.stack(np.broadcast_arrays(h, *entries[:3], own, entries[3]))
            return rows[:, h > 0]

        # Weight decay acts on w itself, so the products of u₀ and w* are kept too, by two modes.
        size = np.sqrt(total(error**2))
        along = total(error * self.optimum) / np.where(size > 0, size, np.inf)
        share = (along / np.where(size > 0, size, np.inf))[bins]
        beside = (self.optimum - share * error) ** 2
        beside *= (total(beside) > 1e-20 * total(self.optimum**2))[bins]
        rest = np.sqrt(total(beside))
        parts = [
            modes(error**2, size + along, along, zero, zero),
            modes(beside, rest, rest, zero, zero),
        ]
        noise, shared = total(self.noise), total(self.shared)
        if np.allclose(self.noise * self.shared.sum(), self.shared * self.noise.sum(), atol=0):
            parts.append(
                modes((self.noise + self.shared) / self.eigenvalues, zero, zero, noise, shared)
            )
        else:
            parts.append(modes(self.noise / self.eigenvalues, zero, zero, noise, zero))
            parts.append(modes(self.shared / self.eigenvalues, zero, zero, zero, shared))
        return Spectrum(*np.hstack(parts))


def _bins(eigenvalues: np.ndarray) -> np.ndarray:
    """The number of each mode's bin."""
    logs = np.log(eigenvalues / eigenvalues.min())
    count = max(_FEWEST_BINS, int(logs.max() / _WIDEST))
    phases = np.linspace(1, np.exp(logs.max() / 2), _PHASE_BINS)
    # Where two of these grids would overlap, the finer alone is kept.
    edges, wanted = [0.0], [np.linspace(0, logs.max(), count + 1), _SLOWEST, 2 * np.log(phases)]
    while edges[-1] < logs.max():
        places = [(grid, np.searchsorted(grid, edges[-1], "right")) for grid in wanted]
        edges.append(edges[-1] + min(grid[i] - grid[i - 1] for grid, i in places if i < len(grid)))
    return np.searchsorted(edges, logs, "right")
