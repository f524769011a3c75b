"""`largest_stable`: the value of a hyperparameter at which the mean square begins to grow."""

import functools
from collections.abc import Callable

import numpy as np

from onepass_jax.core.errors import InputError, check_count
from onepass_jax.forecasts import stability
from onepass_jax.forecasts.design.objective import (
    Budget,
    Objective,
    as_factory,
    require_arguments,
    told,
)
from onepass_jax.forecasts.design.ranges import Range, ranges_of
from onepass_jax.forecasts.dynamics import Dynamics, MethodTracer
from onepass_jax.forecasts.extrapolation import extrapolate
from onepass_jax.forecasts.network.forecast import is_network
from onepass_jax.forecasts.trajectory import MomentTrajectory, UnstableError
from onepass_jax.forecasts.uncertainty import MOST_UNCERTAINTY
from onepass_jax.methods.method import Factory
from onepass_jax.problems import Problem
from onepass_jax.problems.problem import require_problem
from onepass_jax.theory import work
from onepass_jax.theory.precision import float64_on_cpu

_PRECISION = 5e-5  # of the edge, relatively
_MOST_HALVINGS = 60


def largest_stable(
    problem: Problem,
    factory: Factory | str,
    *,
    batch_size: int = 1,
    **one_range: tuple[float, float],
) -> float:
    """The largest value of one hyperparameter at which the mean squared error stays bounded.

    For a linear optimiser on least squares, that is where the spectral radius of the recursion of
    its second moments reaches 1, with any schedule at its last value. For others, it is where the
    forecast begins to blow up.

    Args:
        problem: What to estimate.
        factory: As for `tune`.
        batch_size: The examples in a step, unless the `Method` has its own.
        **one_range: `(low, high)` for the hyperparameter. It must be stable at low and not at high.

    Raises:
        InputError: If the edge is outside the range, or the forecasts near it cannot be trusted.

    Examples:
        >>> import optax, onepass_jax as op
        >>> problem = op.problems.gaussian_regression([1.0, 1.0, 1.0])
        >>> round(largest_stable(problem, optax.sgd, learning_rate=(0.01, 2.0)), 3)  # 2/(d + 2)
        0.4
    """
    if len(one_range) != 1:
        raise InputError(
            f"largest_stable needs one range, as in learning_rate=(0.1, 2), not {len(one_range)}."
        )
    ((name, within),) = ranges_of(one_range).items()
    tracer = MethodTracer(require_problem(problem, "largest_stable"))
    if is_network(tracer.problem):
        raise InputError("A network's curvature changes near its edge. Find that with op.study.")
    budget = Budget(1, None, check_count("batch_size", batch_size))
    build = told(as_factory(factory), batch_size=budget.batch_size)
    require_arguments(build, one_range)
    objective = Objective(tracer, build, "squared_error", budget)

    def is_stable_at(value: float, closure: int = 0) -> bool:
        return is_stable(objective.dynamics({name: value}), closure)

    with work.shown("Search", unit=" steps"):
        objective.require_time({name: within.at(0)}, _MOST_HALVINGS)
        if not is_stable_at(within.at(0)):
            raise InputError(f"{name} is unstable even at {within.low:g}. Lower the range.")
        if is_stable_at(within.at(1)):
            raise InputError(
                f"{name} is still stable at {within.high:g}. Raise the range, unless there is no "
                "edge: a gain that decays and a step of bounded size, such as Adam's, have none."
            )
        edge = last_stable(is_stable_at, within, _PRECISION)
        if not objective.dynamics({name: edge}).recursion.exact:
            margin = 1 + MOST_UNCERTAINTY
            if not is_stable_at(edge / margin, -1) or is_stable_at(
                min(edge * margin, within.high), -1
            ):
                raise InputError(
                    f"The edge is near {edge:.2g}, but a second approximation puts it over "
                    f"{MOST_UNCERTAINTY:.0%} away. Find it with op.study."
                )
    return edge


def last_stable(is_stable_at: Callable[[float], bool], within: Range, precision: float) -> float:
    """By bisection on the range's scale, whose low end is stable."""
    low, high, tried = 0.0, 1.0, functools.cache(is_stable_at)
    for _ in range(_MOST_HALVINGS):
        if within.at(high) - within.at(low) <= precision * min(
            abs(within.at(low)), abs(1 - within.at(low)) + 0.01
        ):
            break
        middle = (low + high) / 2
        low, high = (middle, high) if tried(within.at(middle)) else (low, middle)
    return within.at(low)


def is_linear(dynamics: Dynamics) -> bool:
    """Whether the second moments follow a linear recursion."""
    recursion = dynamics.recursion
    return recursion.traced.affine and (recursion.exact or recursion.problem.model.quadratic)


def is_stable(dynamics: Dynamics, closure: int = 0) -> bool:
    # A clock's reals, such as a sum of the gains, are known late only by following them.
    if not is_linear(dynamics) or dynamics.start.clock.reals.size:
        try:
            return extrapolate(dynamics, [dynamics.recursion.traced.warm_start + 1]).forecast.stable
        except UnstableError:
            return False
    start, counters = dynamics.starts[closure], dynamics.counters
    trajectory = MomentTrajectory(dynamics, start, tolerance=0.0, evaluations=np.inf)
    late = functools.partial(trajectory.cycle, time=counters.last_step // counters.period - 2)
    with float64_on_cpu(), np.errstate(all="ignore"):
        return stability.feedback_radius(late, start.moments, dynamics.scale) < 1
