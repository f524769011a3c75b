"""Whether an optimiser's schedules are smooth enough to leap over, at every step of the leap.

A leap is cut into intervals. The schedules must fit a cubic at their ends, and nothing in their
code may switch within one, so not even a pulse of one step can hide. Around a switch the leaps
shrink until every step is an end.
"""

import numpy as np

from onepass_jax.core.arrays import namespace
from onepass_jax.forecasts.trace.counters import Counters
from onepass_jax.forecasts.trace.step import Clock
from onepass_jax.forecasts.trace.survey import INTERVALS, Survey

_SHORTEST = 8  # cycles that are looked at; any four points would lie on a cubic
_SMOOTH = 1e-3  # how far a schedule may stray from a cubic, relatively; an exact forecast's error
_NEGLIGIBLE = 1e-30  # a schedule that has decayed below this does nothing in 2³¹ steps
_KNOTS = np.array([0, 1, 3, 4]) * INTERVALS // 4  # where the cubic meets the schedule
_OTHERS = np.array([np.delete(np.arange(4), i) for i in range(4)])


def are_smooth(
    survey: Survey, counters: Counters, clock: Clock, first: int, last: int, last_reals: np.ndarray
) -> np.ndarray | bool:
    """Whether no schedule has a corner or a pulse from cycle `first` to `last`, included.

    Args:
        survey: Of the step.
        counters: Of the step.
        clock: The settings, and the reals at `first`. From here on, the arguments may be traced.
        first: The leap's start.
        last: Its end.
        last_reals: The reals at `last`. They are taken to go there in a straight line.
    """
    if not survey.has_schedules:
        return True
    xp = namespace(first)
    # The points that a short leap is extrapolated from lie before it, so those are looked at too.
    start = xp.maximum(0, xp.minimum(first, last - _SHORTEST))
    nodes = start + np.arange(INTERVALS + 1) * xp.maximum(last - start, _SHORTEST) // INTERVALS
    shares = ((nodes - first) / (last - first))[:, None]
    reals = clock.reals + shares * (last_reals - clock.reals)
    values, switches, *_ = survey(Clock(counters.in_cycles(nodes), reals, clock.settings))
    is_hidden = (switches[1:] != switches[:-1]) & (nodes[1:] - nodes[:-1] > 1)[:, None]

    values = values.reshape(len(nodes), -1).T
    values, knots = xp.where(xp.isfinite(values), values, 0), nodes[_KNOTS].astype(float)
    factors = (nodes - knots[:, None])[_OTHERS] / (knots[:, None] - knots[_OTHERS])[..., None]
    cubic = values[:, _KNOTS] @ factors.prod(axis=1)  # in Lagrange's form
    allowed = _SMOOTH * abs(values).max(axis=1) + _NEGLIGIBLE
    return (abs(values - cubic).max(axis=1) <= allowed).all() & ~is_hidden.any()
