"""Means and covariances over runs, gathered a tile at a time, in float64."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Quantiles and correlations need each run's own values. Those of further runs enter only the means.
MOST_KEPT_RUNS = 2**17


class RunMoments(NamedTuple):
    """A mean and a centred sum of products, for each record. Two merge without cancellation."""

    runs: int
    mean: np.ndarray  # (records, k)
    products: np.ndarray  # (records, k, k), or just the diagonals: (records, k)

    @classmethod
    def of(cls, values: np.ndarray, *, full: bool = False) -> "RunMoments":
        """From an array of shape (records, runs, k)."""
        mean = values.mean(axis=1)
        centred = values - mean[:, None]
        if full:
            return cls(values.shape[1], mean, centred.transpose(0, 2, 1) @ centred)
        return cls(values.shape[1], mean, np.einsum("trk,trk->tk", centred, centred))

    def merged(self, other: "RunMoments") -> "RunMoments":
        runs, gap = self.runs + other.runs, other.mean - self.mean
        between = gap[:, :, None] * gap[:, None, :] if self.is_full else gap**2
        products = self.products + other.products + between * (self.runs * other.runs / runs)
        return RunMoments(runs, self.mean + gap * (other.runs / runs), products)

    @property
    def is_full(self) -> bool:
        return self.products.ndim == 3

    @property
    def covariance(self) -> np.ndarray:
        """Infinite for a single run, which tells nothing of the spread."""
        if self.runs == 1:
            return np.full_like(self.products, np.inf)
        return self.products / (self.runs - 1)

    @property
    def stderr(self) -> np.ndarray:
        spread = self.covariance
        return np.sqrt((np.diagonal(spread, 0, 1, 2) if self.is_full else spread) / self.runs)


class Runs(NamedTuple):
    """What is kept of single runs, in the order of their ids. The last two hold only the first."""

    ids: np.ndarray
    finals: np.ndarray  # the last estimates: (runs, d)
    values: dict[str, np.ndarray]  # of each error and metric: (records, runs, k)
    paths: np.ndarray  # the estimates: (records, runs, d)

    @classmethod
    def joined(cls, parts: Sequence["Runs"]) -> "Runs":
        def join(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
            ids = [part.ids[: x.shape[axis]] for part, x in zip(parts, arrays, strict=True)]
            return np.concatenate(arrays, axis).take(np.argsort(np.concatenate(ids)), axis)

        if len(parts) == 1:
            return parts[0]
        return cls(
            join([part.ids for part in parts], 0),
            join([part.finals for part in parts], 0),
            {name: join([part.values[name] for part in parts], 1) for name in parts[0].values},
            join([part.paths for part in parts], 1),
        )


class Tally(NamedTuple):
    """All that is kept of one method's runs."""

    moments: dict[str, RunMoments]  # of each of the `values`, and of what `Recording.reduce` summed
    nonfinite: dict[str, np.ndarray]  # in how many runs each of the `values` is, at each record
    parts: list[Runs]  # one for each tile, as joining them at every merge would take quadratic time

    @classmethod
    def of(cls, reduced: Mapping[str, np.ndarray], ids: np.ndarray, finals: np.ndarray) -> "Tally":
        """From what `Recording.reduce` gave for the runs `ids`."""

        def named(kind: str) -> dict[str, np.ndarray]:
            return {key.removeprefix(kind): x for key, x in reduced.items() if key.startswith(kind)}

        values, products = named("values of "), named("products of ")
        moments = {
            name: RunMoments(len(ids), mean, products[name])
            for name, mean in named("mean of ").items()
        }
        with np.errstate(all="ignore"):
            moments |= {name: RunMoments.of(x) for name, x in values.items()}
        nonfinite = {name: np.sum(~np.isfinite(x).all(axis=2), 1) for name, x in values.items()}
        nonfinite["estimate"] = reduced["nonfinite"]
        kept = {name: x[:, : max(0, MOST_KEPT_RUNS - ids[0])].copy() for name, x in values.items()}
        return cls(moments, nonfinite, [Runs(ids, finals, kept, reduced["paths"])])

    def merged(self, other: "Tally") -> "Tally":
        with np.errstate(all="ignore"):
            return Tally(
                {name: mine.merged(other.moments[name]) for name, mine in self.moments.items()},
                {name: mine + other.nonfinite[name] for name, mine in self.nonfinite.items()},
                self.parts + other.parts,
            )

    def joined(self) -> "Tally":
        """With all its runs in one part."""
        return self._replace(parts=[Runs.joined(self.parts)])

    @property
    def runs(self) -> Runs:
        return Runs.joined(self.parts)
