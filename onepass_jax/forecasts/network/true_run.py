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
_ALLOWED = 0.15  # what a network's forecast is held to
_MORE_RUNS = 5  # a run that refutes a forecast may be unlucky, so these then decide
_ELSEWHERE = (
    "runs of the true network go elsewhere than the quadratic model, which is uncertain by {}"
)


def of_a_true_run(reduced: Reduced, system: System, steps: np.ndarray, others: np.ndarray) -> Check:
    """At these increasing steps, together with the uncertainty that the `others` have found there.

    Each step has the gap of the next one at which the run is measured.
    """
    model, size = reduced.optimiser.model, reduced.optimiser.batch_size
    last = min(steps[-1], _MOST_STEPS, max(1, _MOST_EXAMPLES // size))
    tried = np.ceil(last / 3.0 ** np.arange(_TRIED)[::-1]).astype(int)
    distinct, places = np.unique(tried, return_inverse=True)
    path = Path(*(part[places] for part in Path.of(system, distinct)))

    def uncertainty(error: np.ndarray) -> np.ndarray:
        gaps = path.gap(np.maximum(error, 0)) * MOST_UNCERTAINTY / _ALLOWED
        return np.hypot(others, gaps[np.minimum(np.searchsorted(tried, steps), _TRIED - 1)])

    run, rng = functools.partial(_run, reduced, system, tried), np.random.default_rng(7)
    reached, is_open = [run(rng)], others <= MOST_UNCERTAINTY
    found = uncertainty(
        np.abs(_change(model, model.checked_rows, reached[0])[0] - path.loss_change)
    )
    if np.any(is_open & (found > MOST_UNCERTAINTY)):
        reached += [run(rng) for _ in range(_MORE_RUNS)]
        changes, of_rows = np.stack([_change(model, model.curvature_rows, x) for x in reached], 1)
        stderr = np.sqrt(changes.var(axis=0, ddof=1) / len(changes) + of_rows.mean(axis=0))
        found = uncertainty(np.abs(changes.mean(axis=0) - path.loss_change) - stderr)
    return Check(np.where(is_open, found, 0), _ELSEWHERE)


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
