"""A short run of the true network, which checks the quadratic model as a whole.

The true loss along the forecast's path may be just as the model says, while true gradients lead
somewhere else that is lower. Only following them shows that. The run takes the optimiser's
coefficients as data, so another schedule compiles nothing.
"""

import functools

import numpy as np

from onepass_jax.forecasts.network.path import Path, Reduced
from onepass_jax.forecasts.network.recursion import System
from onepass_jax.forecasts.uncertainty import MOST_UNCERTAINTY, Check
from onepass_jax.problems.models.network.model import LocalQuadratic
from onepass_jax.problems.models.network.passes import Sample

_MOST_STEPS, _MOST_EXAMPLES = 2000, 2**18  # of the run, whatever the horizon
_TRIED = 3  # steps, of which each is a third of the next; nearer the start the model holds
_STDEVS = 2  # of the runs' mean, which are no fault
_ALLOWED = 0.15  # what a network's forecast is held to
_MORE_RUNS = 5  # a run that is further off may be unlucky, so these then decide
_ELSEWHERE = "runs of the true network go elsewhere than the quadratic model, by at least {}"


def of_a_true_run(reduced: Reduced, system: System, steps: np.ndarray) -> Check:
    """At these increasing steps. Each has the gap of the next step at which the run is measured."""
    model, size = reduced.optimiser.model, reduced.optimiser.batch_size
    last = min(steps[-1], _MOST_STEPS, max(1, _MOST_EXAMPLES // size))
    tried = np.ceil(last / 3.0 ** np.arange(_TRIED)[::-1]).astype(int)
    distinct, places = np.unique(tried, return_inverse=True)
    path = Path(*(part[places] for part in Path.of(system, distinct)))
    run, rng = functools.partial(_run, reduced, system, tried), np.random.default_rng(7)
    first = run(rng)
    change, chance = _change(model, model.checked_rows, first)[0], 0.0
    if np.any(path.gap(change - path.loss_change) > _ALLOWED):
        reached = [first, *(run(rng) for _ in range(_MORE_RUNS))]
        changes, of_rows = np.stack(
            [_change(model, model.curvature_rows, x) for x in reached], axis=1
        )
        of_runs = changes.var(axis=0, ddof=1) / len(changes)
        change, chance = changes.mean(axis=0), _STDEVS * np.sqrt(of_runs + of_rows.mean(axis=0))
    excess = np.maximum(np.abs(change - path.loss_change) - chance, 0)
    gaps = path.gap(excess) * MOST_UNCERTAINTY / _ALLOWED
    return Check(gaps[np.minimum(np.searchsorted(tried, steps), _TRIED - 1)], _ELSEWHERE)


def _run(
    reduced: Reduced, system: System, tried: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The displacements at the steps that are tried."""
    passes, reduction = reduced.optimiser.model.passes, reduced.reduction
    rows = rng.integers(passes.count, size=(tried[-1], reduced.optimiser.batch_size))
    coefficients = system.matrix, system.read_out, system.drift
    return passes.run(rows, coefficients, reduction.drifts, reduction.scale, tried)


def _change(model: LocalQuadratic, sample: Sample, displacements: np.ndarray) -> np.ndarray:
    """The true loss's, and its variance. The linear term is known, so it needs no sample."""
    found = model.passes.departures(sample, displacements)
    terms = (found.quadratic + found.remainder) * sample.weights
    variance = terms**2 @ np.maximum(1 - 1 / (sample.weights * model.passes.count), 0)
    return np.array([displacements @ model.at_checkpoint.gradient + terms.sum(axis=1), variance])
