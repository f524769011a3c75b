"""An optimiser's path under the quadratic model: its system on the modes, and what that gives."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import Traced
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.network.recursion import System, follow
from onepass_jax.forecasts.network.system import Coefficients, LinearOptimiser
from onepass_jax.forecasts.trace.step import Settings
from onepass_jax.problems.models.network.model import Modes
from onepass_jax.theory.precision import float64_on_cpu

# Steps of Lanczos. Gradient descent needs about √(steps × gain × largest curvature) of them.
DEPTHS = (32, 64, 128)


class Path(NamedTuple):
    """At some steps. `mean` and `variance` have a column for each mode."""

    mean: np.ndarray
    variance: np.ndarray  # for each unit of a mode's noise
    loss_change: np.ndarray
    from_noise: np.ndarray

    @classmethod
    def of(cls, system: System, steps: np.ndarray) -> "Path":
        """`steps` increase. Where the gain is unstable, the figures may be NaN or infinite."""
        count = 32 * -(-len(steps) // 32)  # so that few sizes are compiled
        slots = np.full(len(system.matrix), count)
        slots[steps - 1] = np.arange(len(steps))
        with float64_on_cpu():
            mean, variance = np.asarray(follow(system, slots, count))[: len(steps)].swapaxes(0, 1)
        from_noise = variance @ (system.noise * system.curvatures) / 2
        return cls(mean, variance, system.loss_change(mean, variance), from_noise)

    def gap(self, error: np.ndarray) -> np.ndarray:
        """An error of the change, as a share of it, or of the noise's part if that is larger."""
        size = np.maximum(np.abs(self.loss_change), self.from_noise)
        return np.nan_to_num(np.abs(error) / (size + 1e-300), nan=np.inf, posinf=np.inf)


class Reduced:
    """An optimiser at concrete settings, with the subspace that it shares with its schedules."""

    def __init__(self, optimiser: LinearOptimiser, settings: Settings) -> None:
        self.optimiser = optimiser
        with float64_on_cpu():
            self.coefficients = optimiser.coefficients(dict(settings))
        for part in (part for each in self.coefficients for part in each[:2]):
            if not np.isfinite(part).all():
                raise InputError(
                    "The optimiser's gain or another of its coefficients is NaN or infinite, first "
                    f"in step {np.argwhere(~np.isfinite(part))[0, 0] + 1:,}. Check its schedule."
                )
        self.reduction = optimiser.reduction(self.coefficients)
        self.subspace = optimiser.model.subspace(self.reduction.scale, self.reduction.drifts)

    def system(self, modes: Modes) -> System:
        """On these modes of its subspace."""
        return System(
            *self.steps_of(self.coefficients),
            drifts=self.subspace.along(modes, self.reduction.drifts),
            curvatures=modes.curvatures,
            gradient=modes.gradient,
            noise=modes.noise.mean(axis=0) / self.optimiser.batch_size,
            growth=self.optimiser.model.at_checkpoint.growth,
        )

    def steps_of(self, coefficients: Sequence[Coefficients]) -> tuple[Traced, Traced, Traced]:
        """The first three fields of a `System`, which are all that the settings change."""
        main, drifts = coefficients[self.reduction.main], [each.drift for each in coefficients]
        join = np.concatenate if isinstance(main.drift, np.ndarray) else jnp.concatenate
        return main.matrix, main.read_out, join(drifts, axis=-1)
