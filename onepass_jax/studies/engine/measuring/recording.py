"""From the estimates of a tile's runs to what a study keeps of them.

A tile holds its estimates until it ends, and so does its checkpoint, which can then serve any
metric. Where the parameters are too many for that, each record is reduced as soon as it is made.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.problems.parameters import flatten
from onepass_jax.problems.truth import Truth
from onepass_jax.studies.engine.lanes import Observation, Tile
from onepass_jax.studies.engine.measuring.metrics import Gauge
from onepass_jax.studies.engine.measuring.statistics import MOST_KEPT_RUNS, RunMoments

_MOST_HELD_PARAMETERS = 100
# Two threads in batched LAPACK calls, as for an eigenvalue, can deadlock on a CPU.
_READING = threading.Lock()
_PROBE_DISTANCES = np.array([0, 0.01, 0.03, 0.1, 0.3, 1])


@dataclasses.dataclass(frozen=True)
class Recording:
    """What is wanted of the runs.

    Attributes:
        metrics: By name.
        covariances: Whether the errors' whole covariance matrices are.
        paths: Of how many runs every recorded estimate is.
    """

    metrics: Mapping[str, Gauge] = dataclasses.field(default_factory=dict)
    covariances: bool = True
    paths: int = 0

    def reduces_at_once(self, size: int) -> bool:
        return not self.covariances and size > _MOST_HELD_PARAMETERS

    def reduce(
        self, records: Sequence[Observation], tile: Tile, truth: Truth | None, runs: int
    ) -> dict[str, np.ndarray]:
        """Arrays with a row for each record, for `Tally.of`. The study has `runs` runs in all."""
        first = tile.draws.first_run
        counted = min(tile.draws.runs, runs - first)  # the last tile is padded
        # In C order, whether they come from a lane or a checkpoint, so that sums round alike.
        seen = {
            kind: np.array([np.asarray(x[kind])[:counted] for x in records]) for kind in records[0]
        }
        estimates = seen["estimate"]
        reduced = {
            "paths": estimates[:, : max(0, self.paths - first)].copy(),
            "nonfinite": np.sum(~np.isfinite(estimates).all(axis=2), axis=1),
        }
        if "controls" in seen:  # they are no method's, and have neither errors nor metrics
            return reduced | {"values of controls": seen["controls"].astype(np.float64)}
        for index, gauge in enumerate(self.metrics.values()):
            with contextlib.nullcontext() if tile.draws.accelerated else _READING:
                # With the last tile's padding, so that all tiles share one program.
                read = [gauge.read(tile.objective.init, x["estimate"][:runs]) for x in records]
                values = np.array(jax.device_get(read), np.float64)
            reduced[f"values of metric {index}"] = values[:, :counted]
        if truth is not None:
            with np.errstate(all="ignore"):  # diverged runs are counted, and spoil every mean
                reduced |= self._errors(seen, truth)
        return reduced

    def probe(self, init: PyTree) -> dict[str, np.ndarray]:
        """What reduced records depend on, in numbers. Metrics are opaque, so they are tried."""
        start = flatten(init)
        points = start + np.outer(_PROBE_DISTANCES, np.sin(1 + np.arange(len(start))))
        return {"set of metrics or keep_paths": np.array([len(self.metrics), self.paths])} | {
            f"metric {name!r} in place {index}": np.asarray(gauge.read(init, points))
            for index, (name, gauge) in enumerate(self.metrics.items())
        }

    def bytes_of_record(self, size: int, runs: int) -> int:
        """What one record of all of a study's runs keeps."""
        numbers = 2 + sum(math.prod(gauge.shape) for gauge in self.metrics.values())
        return 8 * (numbers * min(runs, MOST_KEPT_RUNS) + size * self.paths)

    def _errors(self, seen: Mapping[str, np.ndarray], truth: Truth) -> dict[str, np.ndarray]:
        u = seen["estimate"] - truth.optimum
        if truth.flat is not None:
            u -= u @ truth.flat @ truth.flat.T
        pulled = u * truth.hessian if truth.hessian.ndim == 1 else u @ truth.hessian
        squares = np.einsum("trd,trd->tr", u, u)
        reduced = {
            "values of squared_error": squares[..., None],
            "values of excess_risk": np.einsum("trd,trd->tr", pulled, u)[..., None] / 2,
            "nonfinite": np.sum(~np.isfinite(squares), axis=1),
        }
        summed = {"error": RunMoments.of(u, full=self.covariances)}
        if "lower" in seen:
            length = np.float64(seen["upper"]) - seen["lower"]
            inside = (seen["lower"] <= truth.optimum) & (truth.optimum <= seen["upper"])
            summed["covered"] = RunMoments.of(inside & np.isfinite(length))
            summed["length"] = RunMoments.of(length)
        for name, moments in summed.items():
            reduced |= {f"mean of {name}": moments.mean, f"products of {name}": moments.products}
        return reduced
