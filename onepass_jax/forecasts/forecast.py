"""`forecast`: the error of any optax transform at any step, from its code."""

import warnings
from collections.abc import Mapping
from typing import TypeAlias, TypedDict, Unpack, cast, overload

import numpy as np
import optax
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError, OnePassWarning, check_count
from onepass_jax.core.progress import progress_bar
from onepass_jax.forecasts.batch import batch_forecast
from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.forecasts.extrapolation import extrapolate
from onepass_jax.forecasts.horizon import reported_steps
from onepass_jax.forecasts.network.forecast import forecast_network, is_network
from onepass_jax.forecasts.network.result import NetworkForecasts
from onepass_jax.forecasts.recursions import require_forecastable
from onepass_jax.forecasts.result import Forecast, Forecasts
from onepass_jax.methods.entries import Entry, One, entries_of, standard_method
from onepass_jax.methods.method import as_method
from onepass_jax.methods.reference import Reference
from onepass_jax.methods.resuming import resumed_entries
from onepass_jax.methods.sweeps import Sweep
from onepass_jax.problems import Problem
from onepass_jax.problems.problem import require_problem

Several: TypeAlias = Sweep | Mapping[str, One | Sweep] | list[str]

_LARGEST_IN_FULL = 500  # parameters; beyond, the standard gains come from H's diagonal if they can


class _Options(TypedDict, total=False):
    steps: int | ArrayLike | None
    batch_size: int
    examples: int | ArrayLike | None
    state: optax.OptState | None


@overload
def forecast(problem: Problem, method: One, **options: Unpack[_Options]) -> Forecast: ...
@overload
def forecast(problem: Problem, method: Several, **options: Unpack[_Options]) -> Forecasts: ...
def forecast(
    problem: Problem,
    method: One | Several,
    *,
    steps: int | ArrayLike | None = None,
    batch_size: int = 1,
    examples: int | ArrayLike | None = None,
    state: optax.OptState | None = None,
) -> Forecast | Forecasts:
    r"""The expected error :math:`E|w_t - w^*|^2` of an optimiser, from its code.

    The transform's code is traced and differentiated, which gives a recursion for the mean and
    the covariance of its parameters and state. For a linear optimiser on least squares that is
    exact: SGD, momentum, averages, schedule-free SGD, weight decay, with any schedule. Otherwise
    it is an approximation, which checks each of its numbers. A step that is uncertain by over 12%
    is NaN, and the result's `reason` says why.

    On a problem of `local_quadratic` it gives a `NetworkForecast`, of the change of the loss.

    An approximation takes its means over points with that mean and covariance, at which sums of
    squares are log-normal and the rest is normal given them. On Gaussian inputs the examples are
    integrated by quadrature. Elsewhere a few thousand weighted batches stand for them, corrected to
    have exactly the problem's w*, H and G. Some cases need more:

    - A sign has no slope, but its mean over the noise has. On Gaussian data that slope is the
      step's regression on the gradient (Stein's lemma), and elsewhere a difference over a fifth of
      the noise.
    - An estimate of curvature is held at values that some short runs have reached.
    - The batch optimum has the error tr V/t + c/t², with c from the optima of 512 samples.
    - On a built-in chain, the state also holds what the examples remember: the last noise of an
      AR(1) series, or a copy of itself for each state of a finite chain. That is exact again.
    - In quantile regression each gradient jumps, but their mean and covariance are smooth, and are
      known in closed form.

    The recursion is summed over many steps at once: its Jacobian is frozen, a cubic in t is fitted
    to the remainder, and the result is summed by repeated squaring. These leaps shrink to single
    steps wherever a comparison, a remainder or an index in a schedule's code switches, so no pulse
    is missed. A schedule that keeps restarting has no `limit`. Otherwise `rate` and `limit` are
    read off the curve between the steps 2²⁵ and 2³¹.

    The cost is O(d) on Gaussian inputs with a diagonal H, for steps that ignore the signs of rows
    and columns, as the usual first-order ones do. Otherwise it is O(n³), for n numbers of state.

    Args:
        problem: What to estimate.
        method: What `study` takes: an optax transform, a `Method`, or the name of a standard
            method, such as `"asgd"`. A `sweep`, a dict of methods or a list of names gives
            `Forecasts`, which prints and plots them together.
        steps: The steps at which to report, or the last of them, for eight a decade up to it. The
            default is the `Method`'s own horizon, or the one that a study gives a standard method.
        batch_size: The examples in a step, so that t is `steps * batch_size`. A `Method` may have
            its own.
        examples: In place of `steps`: the values of t at which to report, or the last of them.
        state: The optimiser's state to go on from, as a checkpoint holds it. A schedule in it goes
            on from its count, and one that replaces a constant gain starts at 0.

    Raises:
        InputError: If the gain is unstable, or the last step cannot be trusted; the message says
            why. Shuffled passes have no forecast, nor has a chain or a loss with a corner that is
            not built in.

    Examples:
        >>> import onepass_jax as op
        >>> problem = op.problems.gaussian_regression([1.0, 0.5])
        >>> found = forecast(problem, op.asgd(op.gains.power_law(0.3, power=0.6)), steps=10**6)
        >>> found.exact, found.rate, round(found.limit, 2)  # Polyak and Juditsky: tr H⁻¹GH⁻¹
        (True, 1.0, 3.0)

    References:
        The method is the project's own. The case of additive noise is the model of
        [Zhang et al. (2019)](https://arxiv.org/abs/1907.04164).
    """
    problem, batch_size = (
        require_problem(problem, "forecast"),
        check_count("batch_size", batch_size),
    )
    if not is_network(problem):
        require_forecastable(problem)
    if steps is not None or examples is not None:
        reported_steps(steps, examples, 1)  # checks them before anything slow is done
    is_one = hasattr(method, "init") or not isinstance(method, Sweep | Mapping | list | tuple)
    if is_one and not isinstance(method, str):
        method = as_method(method)
    names_one = isinstance(method, str) or not is_one
    reference = Reference.of(problem, problem.size <= _LARGEST_IN_FULL) if names_one else None
    entries = resumed_entries(entries_of(reference, method, batch_size), state)
    tracer = MethodTracer(problem)
    if is_one:
        return _of_entry(entries[0], tracer, reference, steps, examples)

    found, refused = {}, {}
    with progress_bar(len(entries), description="Forecasts", unit=" methods") as bar:
        for entry in entries:
            try:
                found[entry.name] = _of_entry(entry, tracer, reference, steps, examples)
            except InputError as error:
                refused[entry.name] = str(error)
            bar.update()
    if not found:
        name, reason = next(iter(refused.items()))
        raise InputError(f"None of these methods has a forecast. Of {name}: {reason}")
    settings = {entry.name: entry.hyperparameters for entry in entries if entry.name in found}
    return (NetworkForecasts if is_network(problem) else Forecasts)(found, refused, settings)


def _of_entry(
    entry: Entry,
    tracer: MethodTracer,
    reference: Reference | None,
    steps: int | ArrayLike | None,
    examples: int | ArrayLike | None,
) -> Forecast:
    own_steps: int | None
    if isinstance(entry.given, str):
        method, _, own_steps = standard_method(reference, entry.given, entry.batch_size)
    else:
        method, own_steps = entry.given, entry.given.steps
    if steps is None and examples is None:
        steps = own_steps
    listed = reported_steps(steps, examples, entry.batch_size)
    listed_each = np.iterable(examples if steps is None else steps)
    if method is None:
        found = batch_forecast(tracer.problem, listed, entry.batch_size).forecast
    elif is_network(tracer.problem):
        change = forecast_network(tracer.problem, method, entry.batch_size, listed)
        if np.isnan(change.loss_change if listed_each else change.loss_change[-1]).any():
            warnings.warn(f"{change.reason} It is NaN there.", OnePassWarning, stacklevel=3)
        return cast(Forecast, change)
    else:
        dynamics = tracer.dynamics(method, entry.batch_size, entry.factory, entry.settings)
        if not listed_each:
            first = min(dynamics.recursion.traced.warm_start + 1, listed[-1])
            listed = [step for step in listed if step >= first]
        found = extrapolate(dynamics, listed).forecast
    if found.reason and listed_each:
        warnings.warn(f"{found.reason} Its errors are NaN there.", OnePassWarning, stacklevel=3)
    return found
