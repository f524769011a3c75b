"""A Gaussian regression whose spectrum is a power law, known by sums and not by arrays."""

import dataclasses
import functools

import numpy as np
import scipy.special

from onepass_jax.core.memory import require_memory
from onepass_jax.problems.models.gaussian import GaussianRegression
from onepass_jax.problems.models.spectrum import Spectrum

_GROWTH = 1.002  # of j within a group of modes. The first 500 are then each their own
_BYTES_OF_USE = 2000  # for each parameter, in a study's fewest runs or a forecast by coordinate


@dataclasses.dataclass(frozen=True, eq=False)
class PowerLaw(GaussianRegression):
    """h_j = j^−capacity and h_j·w*_j² = j^−(1 + source·capacity), for j from 1 to `dim`."""

    dim: int
    capacity: float
    source: float
    noise_std: float

    basis, noise_slope = None, None

    @functools.cached_property
    def eigenvalues(self) -> np.ndarray:  # type: ignore[override]
        return self._positions() ** -self.capacity

    @functools.cached_property
    def weights(self) -> np.ndarray:  # type: ignore[override]
        return self._positions() ** (self._power_of_optimum / 2)

    @property
    def efficient_limit(self) -> float:
        return float(self.noise_std**2 * self._sums(self.capacity).sum())

    @property
    def approximation_error(self) -> float:
        """What the directions beyond `dim` would explain."""
        return float(scipy.special.zeta(1 + self.source * self.capacity, self.dim + 1)) / 2

    def spectrum(self, init: np.ndarray) -> Spectrum:
        """The start is 0."""
        traces = self._sums(-self.capacity)
        h, optimum = traces / self._sums(0), np.sqrt(self._sums(self._power_of_optimum))
        return Spectrum(h, np.zeros_like(h), optimum, self.noise_std**2 * traces, h**2, traces)

    @property
    def _power_of_optimum(self) -> float:
        """w*_j² is j to this power."""
        return self.capacity - 1 - self.source * self.capacity

    def _positions(self) -> np.ndarray:
        require_memory(
            _BYTES_OF_USE * self.dim,
            f"Holding {self.dim:,} parameters one by one",
            "At this size, forecast a linear optimiser that treats all parameters alike, such as "
            "SGD with momentum and averaging. For a study or for Adam, lower dim.",
        )
        return np.arange(1.0, self.dim + 1)

    def _sums(self, power: float) -> np.ndarray:
        """Σ j^power over each group, by two-point Gauss quadrature for a sum over whole numbers."""
        count = int(np.log(self.dim + 1) / np.log(_GROWTH)) + 2
        edges = np.unique(np.geomspace(1, self.dim + 1, count).round())
        sizes, middles = np.diff(edges), (edges[:-1] + edges[1:] - 1) / 2
        spread = np.sqrt((sizes**2 - 1) / 12)
        return sizes * ((middles - spread) ** power + (middles + spread) ** power) / 2
