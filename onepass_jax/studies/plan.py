"""From the methods that a user names to what the engine runs and the verdict expects."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import optax

from onepass_jax import theory
from onepass_jax.core.errors import InputError, check_choice, check_count, check_length
from onepass_jax.core.matrices import symmetric_matrix
from onepass_jax.core.numbers import check_range
from onepass_jax.methods import standard
from onepass_jax.methods.entries import (
    Entry,
    Methods,
    entries_of,
    require_optimum,
    require_room_for_hessians,
    standard_method,
)
from onepass_jax.methods.method import ExactCurve, Limit, Method
from onepass_jax.methods.reference import Reference, trace
from onepass_jax.methods.resuming import resumed_entries
from onepass_jax.problems import Problem
from onepass_jax.studies.engine.draws import check_batch_fits
from onepass_jax.studies.engine.stepping import Build, FixedMethod

_GRID = (1, 1.5, 2, 2.5, 3, 4, 5, 7.5)
_MOST_STEPS = 2**31 - 1  # optax counts in int32
_MOST_RECORDS = 10**6


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """One column of a study's results."""

    name: str
    method: Method | None  # None is the batch optimum
    build: Build | None
    settings: Mapping[str, float]  # the arguments of `build`
    hyperparameters: Mapping[str, float]  # all that was swept
    batch_size: int
    first_step: int  # the steps of the warm start
    record_steps: tuple[int, ...]
    shown_steps: tuple[int, ...] | None  # if the user chose them; the verdict may need more
    limit: np.ndarray | None  # a matrix, or its diagonal
    rate: float | None  # None if nothing is claimed of the far future
    knows_shape: bool  # whether the limit was given as a matrix, and not just its trace
    exact: ExactCurve | None
    transient: bool
    is_standard: bool
    pinned: Build | None = None  # `build` as the engine runs it, once `running.pinned` has set it

    def untraced(self) -> "Plan":
        """With its settings built in, so that it is compiled by itself."""
        assert self.method is not None
        return dataclasses.replace(
            self, build=cast(Build, FixedMethod.of(self.method)), settings={}
        )


class Horizon(NamedTuple):
    """The checked arguments of `study` that say how long the runs are, and when to record."""

    steps: int | None
    examples: int | None
    record: tuple[int, ...] | None

    @classmethod
    def of(cls, steps: int | None, examples: int | None, record: Iterable[int] | None) -> "Horizon":
        if steps is not None and examples is not None:
            raise InputError("Give steps or examples, but not both: each sets the horizon.")
        steps = None if steps is None else check_count("steps", steps)
        examples = None if examples is None else check_count("examples", examples)
        if record is None:
            return cls(steps, examples, None)
        remedy = "Record less often, as with range(1000, steps + 1, 1000)."
        given = check_length("record", record, _MOST_RECORDS, remedy) if np.iterable(record) else []
        listed = np.ravel(given).tolist()
        if not listed:
            raise InputError(f"record must list steps, such as [10, 100], but is {record!r}.")
        chosen = tuple(sorted({check_count("Each step in record", step) for step in listed}))
        return cls(steps or (None if examples else chosen[-1]), examples, chosen)

    def steps_at(self, batch_size: int) -> int | None:
        if self.examples is None:
            return self.steps
        if self.examples < batch_size:
            raise InputError(
                f"examples is {self.examples:,}, which is less than one batch of {batch_size:,}. "
                "Use more examples, or smaller batches."
            )
        return self.examples // batch_size

    @property
    def typical_records(self) -> int:
        return len(self.record or _log_spaced(self.steps or self.examples or 10_000))


def make_plans(
    problem: Problem,
    reference: Reference | None,
    methods: Methods,
    horizon: Horizon,
    batch_size: int,
    state: optax.OptState | None = None,
) -> list[Plan]:
    """`reference` is None if the problem's optimum is unknown."""
    entries = resumed_entries(entries_of(reference, methods, batch_size), state)
    plans = [_plan(problem, reference, entry, horizon) for entry in entries]
    if horizon.record is None:
        return _with_common_records(plans)
    longest = max(plan.record_steps[-1] for plan in plans)
    if horizon.record[-1] > longest:
        raise InputError(
            f"record asks for step {horizon.record[-1]:,}, but the runs end at step {longest:,}. "
            "It counts steps, not examples."
        )
    return plans


def left_out(reference: Reference | None, methods: Methods, batch_size: int) -> dict[str, str]:
    """Why each standard method that the default would have had is missing."""
    if methods is not None or reference is None:
        return {}
    reasons = standard.standard_methods(reference.problem, batch_size, reference.diagonal).left_out
    return {name: why for name, why in reasons.items() if name != "natural_gradient"}


def _plan(problem: Problem, reference: Reference | None, entry: Entry, asked: Horizon) -> Plan:
    name, batch_size = entry.name, entry.batch_size
    check_batch_fits(problem, batch_size)
    onset, horizon = 0.0, asked.steps_at(batch_size)
    if isinstance(entry.given, str):
        method, onset, planned = standard_method(reference, entry.given, batch_size)
        horizon = horizon or planned
    else:
        method = entry.given
    if method is not None and method.steps is not None:
        horizon = check_count(f"The steps of {name}", method.steps)
    if horizon is None:
        known = require_optimum(reference, "Theory gives no horizon", "Pass steps=")
        horizon = standard.standard_methods(problem, batch_size, known.diagonal).default_steps

    if method is None:
        first, records = 0, _batch_records(problem, horizon, batch_size)
        claim: Limit = None if problem.source.shuffled else "efficient"
        limit, rate, knows_shape = _resolve_claim(claim, None, reference, batch_size)
        exact: ExactCurve | None = _exact_batch
    else:
        first = _warm_steps(problem, reference, name, method, horizon, batch_size)
        records = tuple(t for t in _log_spaced(horizon) if t > first)
        limit, rate, knows_shape = _resolve_claim(method.limit, method.rate, reference, batch_size)
        exact = None if first or reference is None else method.exact
    shown = None
    if asked.record is not None:
        shown = (*(t for t in asked.record if first < t < horizon), horizon)
        judged_at = () if reference is None else (horizon // 16, horizon // 4)
        least = min(records) if method is None else first + 1
        records = tuple(sorted({*shown, *(t for t in judged_at if t >= least)}))
    return Plan(
        name=name,
        method=method,
        build=None if method is None else entry.factory or cast(Build, FixedMethod.of(method)),
        settings=entry.settings,
        hyperparameters=entry.hyperparameters,
        batch_size=batch_size,
        first_step=first,
        record_steps=records,
        shown_steps=shown,
        limit=limit,
        rate=rate,
        knows_shape=knows_shape,
        exact=exact,
        transient=horizon < onset,
        is_standard=isinstance(entry.given, str),
    )


def _warm_steps(
    problem: Problem,
    reference: Reference | None,
    name: str,
    method: Method,
    horizon: int,
    batch_size: int,
) -> int:
    first = -(-check_count("warm_start", method.warm_start, minimum=0) // batch_size)
    if first >= horizon:
        raise InputError(
            f"{name} starts from a fit to the first {method.warm_start:,} examples, so "
            f"steps must be more than {first:,}, but is {horizon:,}."
        )
    if first and problem.first_guess is None:
        remedy = "Omit warm_start, or give the problem first_guess="
        require_optimum(reference, f"{name} cannot start from a batch fit", remedy)
        require_room_for_hessians(problem, f"The warm start of {name}", f"{remedy}.")
        if cause := standard.without_newton(problem):
            raise InputError(f"{name} cannot start from a batch fit. {cause} {remedy}.")
    return first


def _resolve_claim(
    limit: Limit, rate: float | None, reference: Reference | None, batch_size: int
) -> tuple[np.ndarray | None, float | None, bool]:
    """S, the rate, and whether the shape of S is known."""
    if limit is None and rate is None:
        return None, None, False
    reference = require_optimum(reference, "No claim can be judged", "Omit limit and rate")
    claim: Any = limit(reference.problem) if callable(limit) else limit
    if isinstance(claim, theory.SgdLimit):
        if rate is not None and not math.isclose(rate, claim.rate):
            raise InputError(f"This limit has the rate {claim.rate:g}, not {rate:g}. Omit rate.")
        rate, claim = claim.rate, claim.covariance
        if claim is not None:  # it counts steps, and a batch divides the noise
            claim = claim * batch_size ** (rate - 1)
    if claim is None:
        return None, None if rate is None else float(rate), False
    knows_shape = isinstance(claim, str) or np.ndim(claim) > 0
    efficient = reference.efficient_covariance
    if isinstance(claim, str):
        check_choice("limit", claim, ["efficient"])
        claim = efficient
    elif np.ndim(claim) == 0:  # only a trace: suppose the shape of V
        claim = efficient * float(claim) / (trace(efficient) or 1)
    if reference.diagonal and np.shape(claim) == efficient.shape:
        matrix = check_range("limit", claim).astype(np.float64)
    else:
        matrix = symmetric_matrix("limit", claim, len(efficient))
    if not trace(matrix) > 0:
        raise InputError(
            "A limit must be positive, and without gradient noise (G = 0) there is none. "
            "Pass limit=None to measure without a verdict."
        )
    return matrix, 1.0 if rate is None else float(rate), knows_shape


def _log_spaced(horizon: int, grid: tuple[float, ...] = _GRID) -> list[int]:
    """The same steps for every horizon, and the two that its verdict needs."""
    if horizon > _MOST_STEPS:
        raise InputError(f"steps must be at most {_MOST_STEPS:,}. Use a larger batch_size.")
    steps = {int(digit * 10**power) for power in range(10) for digit in grid}
    return sorted({t for t in steps if t < horizon} | {max(1, horizon // 4), horizon})


def _with_common_records(plans: Sequence[Plan]) -> list[Plan]:
    """Methods of different batch sizes also record where they have seen equally many examples."""
    sizes = {plan.batch_size for plan in plans}
    if len(sizes) == 1:
        return list(plans)
    unit = math.lcm(*sizes)
    ends = {plan.record_steps[-1] * plan.batch_size // unit for plan in plans}
    common = {unit * count for count in (*_log_spaced(max(1, *ends)), *ends)}

    def extended(plan: Plan) -> Plan:
        least, last = plan.record_steps[0], plan.record_steps[-1]
        more = (t // plan.batch_size for t in common if least < t // plan.batch_size < last)
        return dataclasses.replace(plan, record_steps=tuple(sorted({*plan.record_steps, *more})))

    return [extended(plan) for plan in plans]


def _batch_records(problem: Problem, horizon: int, batch_size: int) -> tuple[int, ...]:
    """Too few examples have no optimum, and off least squares each record costs several passes."""
    steps = _log_spaced(horizon, _GRID if problem.model.quadratic else (1,))
    return tuple(t for t in steps if t * batch_size >= 10 * problem.size or t >= horizon // 4)


def _exact_batch(problem: Problem, steps: np.ndarray, batch_size: int) -> theory.Curve | None:
    return problem.model.batch_curve(steps * batch_size)
