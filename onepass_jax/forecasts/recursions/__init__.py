"""One step of the moments, a file for each kind of problem and optimiser. `interface` is the start.

This file lists them, and says why none applies where that is so.
"""

from typing import NoReturn

from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.recursions.autoregressive import AutoregressiveExamples
from onepass_jax.forecasts.recursions.data_modes import DataModes
from onepass_jax.forecasts.recursions.finite_chain import FiniteChainExamples
from onepass_jax.forecasts.recursions.independent import IndependentExamples
from onepass_jax.forecasts.recursions.interface import Recursion
from onepass_jax.forecasts.recursions.quadrature import GaussianQuadrature
from onepass_jax.forecasts.recursions.quantile import QuantileRegression
from onepass_jax.forecasts.recursions.sampled import SampledBatches
from onepass_jax.forecasts.recursions.spectral import SpectralModes
from onepass_jax.forecasts.recursions.statistical import StatisticalLinearisation
from onepass_jax.forecasts.trace.step import TracedStep
from onepass_jax.problems import Problem

# The first that applies is taken, so the exact and the cheap come first.
RECURSIONS: tuple[type[Recursion], ...] = (
    SpectralModes,
    DataModes,
    IndependentExamples,
    AutoregressiveExamples,
    FiniteChainExamples,
    QuantileRegression,
    StatisticalLinearisation,
    GaussianQuadrature,
    SampledBatches,
)


def require_forecastable(problem: Problem) -> None:
    """Raise if this problem has no forecast, whatever the optimiser."""
    if not problem.optimum_known:
        _refuse('A forecast is of the distance to w*, and this problem has optimum="unknown".')
    if problem.source.shuffled:
        _refuse("A forecast needs independent examples, and the rows of a pass are not.")


def recursion_for(problem: Problem, step: TracedStep, batch_size: int) -> Recursion:
    for kind in RECURSIONS:
        if (kind.runs_paths or not step.starts_from_paths) and kind.applies(problem, step):
            return kind(problem, step, batch_size)
    is_chain = problem.source.sequence is not None
    if step.warm_start or not step.affine:
        where = "On dependent examples" if is_chain else "At a corner of the loss"
        _refuse(f"{where}, only a linear optimiser with no warm start has a forecast.")
    if is_chain:
        _refuse(
            "The examples follow a Markov chain, and a forecast knows only the built-in chains."
        )
    _refuse(
        "The loss has a corner, as an absolute or hinge loss does, so its gradient jumps. "
        "A forecast follows slopes, and sees none in a jump."
    )


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"{cause} Measure it with op.study.")
