"""From the methods that a user names to what the engine runs and the verdict expects."""

import dataclasses
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from onepass_jax import theory
from onepass_jax.core.errors import InputError, check_choice, check_count, check_length
from onepass_jax.core.matrices import symmetric_matrix
from onepass_jax.core.memory import require_memory
from onepass_jax.core.numbers import check_range
from onepass_jax.problems import Problem
from onepass_jax.studies import standard
from onepass_jax.studies.engine.draws import RUNS_PER_BLOCK, check_batch_fits
from onepass_jax.studies.engine.stepping import Build, FixedMethod
from onepass_jax.studies.method import ExactCurve, Limit, Method, Sweep, as_method
from onepass_jax.studies.reference import Reference, trace

_GRID = (1, 1.5, 2, 2.5, 3, 4, 5, 7.5)
_MOST_STEPS = 2**31 - 1  # optax counts in int32
_MOST_RECORDS = 10**6
_FIRST_ORDER = ("sgd", "asgd")  # the standard methods that need nothing d × d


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


class _Entry(NamedTuple):
    """A method as the user gave it, or one setting of a sweep."""

    name: str
    given: Method | str
    batch_size: int
    build: Build | None = None
    settings: Mapping[str, float] = {}
    hyperparameters: Mapping[str, float] = {}


def make_plans(
    problem: Problem, reference: Reference | None, methods: Any, horizon: Horizon, batch_size: int
) -> list[Plan]:
    """`reference` is None if the problem's optimum is unknown."""
    entries = list(_expand(_by_name(reference, methods, batch_size), batch_size))
    plans = [_plan(problem, reference, entry, horizon) for entry in entries]
    if len({plan.name for plan in plans}) < len(plans):
        raise InputError(f"Two methods have one name: {[plan.name for plan in plans]}.")
    if horizon.record is None:
        return _with_common_records(plans)
    longest = max(plan.record_steps[-1] for plan in plans)
    if horizon.record[-1] > longest:
        raise InputError(
            f"record asks for step {horizon.record[-1]:,}, but the runs end at step {longest:,}. "
            "It counts steps, not examples."
        )
    return plans


def left_out(reference: Reference | None, methods: Any, batch_size: int) -> dict[str, str]:
    """Why each standard method that the default would have had is missing."""
    if methods is not None or reference is None:
        return {}
    reasons = standard.standard_methods(reference.problem, batch_size, reference.diagonal).left_out
    return {name: why for name, why in reasons.items() if name != "natural_gradient"}


def _plan(problem: Problem, reference: Reference | None, entry: _Entry, asked: Horizon) -> Plan:
    name, batch_size = entry.name, entry.batch_size
    check_batch_fits(problem, batch_size)
    onset, horizon = 0.0, asked.steps_at(batch_size)
    if isinstance(entry.given, str):
        method, onset, planned = _standard(reference, entry.given, batch_size)
        horizon = horizon or planned
    else:
        method = entry.given
    if method is not None and method.steps is not None:
        horizon = check_count(f"The steps of {name}", method.steps)
    if horizon is None:
        known = _require(reference, "Theory gives no horizon", "Pass steps=")
        horizon = standard.standard_methods(problem, batch_size, known.diagonal).default_steps

    if method is None:
        first, records = 0, _batch_records(problem, horizon, batch_size)
        claim: Limit = None if problem.structure.shuffled else "efficient"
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
        build=None if method is None else entry.build or cast(Build, FixedMethod.of(method)),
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


def _require(reference: Reference | None, what: str, remedy: str) -> Reference:
    if reference is None:
        raise InputError(f'{what}, as the problem has optimum="unknown". {remedy}.')
    return reference


def _standard(reference: Reference | None, name: str, batch_size: int) -> standard.Standard:
    check_choice("method", name, standard.NAMES)
    remedy = "Give a transform, such as op.asgd(0.1)"
    problem, diagonal = _require(reference, f"{name!r} cannot take its settings from H", remedy)
    if name not in _FIRST_ORDER:
        _require_hessians(problem, repr(name), 'Study "sgd", "asgd" or a diagonal method.')
    methods = standard.standard_methods(problem, batch_size, diagonal and name in _FIRST_ORDER)
    return methods.get(name)


def _require_hessians(problem: Problem, what: str, remedy: str) -> None:
    needed = 12 * RUNS_PER_BLOCK * problem.size**2
    require_memory(needed, f"{what}, with a Hessian of {problem.size:,}² for each run,", remedy)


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
        _require(reference, f"{name} cannot start from a batch fit", remedy)
        _require_hessians(problem, f"The warm start of {name}", f"{remedy}.")
        if cause := standard.without_newton(problem):
            raise InputError(f"{name} cannot start from a batch fit. {cause} {remedy}.")
    return first


def _by_name(reference: Reference | None, methods: Any, batch_size: int) -> Mapping[str, Any]:
    if methods is None:
        remedy = 'Give your own, such as {"adam": optax.adam(1e-3)}'
        problem, diagonal = _require(reference, "There are no standard methods", remedy)
        available = _FIRST_ORDER if diagonal else None
        methods = available or standard.standard_methods(problem, batch_size).available
    if isinstance(methods, Method | Sweep) or hasattr(methods, "init"):
        return {"sweep" if isinstance(methods, Sweep) else "method": methods}
    if isinstance(methods, str):
        methods = [methods]
    if isinstance(methods, list | tuple) and all(isinstance(name, str) for name in methods):
        methods = {name: name for name in methods}
    if not (isinstance(methods, Mapping) and methods and all(isinstance(k, str) for k in methods)):
        raise InputError(
            'methods must be a dict from names to transforms, such as {"mine": optax.sgd(0.1)}, '
            f"or a list of some of {standard.NAMES}, but is {methods!r}."
        )
    return methods


def _expand(methods: Mapping[str, Any], batch_size: int) -> Iterator[_Entry]:
    for name, given in methods.items():
        if isinstance(given, Sweep):
            yield from _swept(name, given, batch_size)
        else:
            yield _entry(name, given, batch_size)


def _entry(name: str, given: Any, batch_size: int) -> _Entry:
    if isinstance(given, str):
        return _Entry(name, given, batch_size)
    method = as_method(given)
    if method.batch_size is not None:
        batch_size = check_count(f"The batch_size of {name}", method.batch_size)
    return _Entry(name, method, batch_size)


def _swept(name: str, sweep: Sweep, batch_size: int) -> Iterator[_Entry]:
    labels = [",".join(f"{k}={v:g}" for k, v in each.items()) for each in sweep.settings]
    if len(set(labels)) < len(labels):
        labels = [",".join(f"{k}={v!r}" for k, v in each.items()) for each in sweep.settings]
    sets_batch = "batch_size" in sweep.settings[0] and not _takes_batch_size(sweep.factory)
    for label, each in zip(labels, sweep.settings, strict=True):
        settings = {k: v for k, v in each.items() if not (sets_batch and k == "batch_size")}
        made = as_method(sweep.factory(**settings)) if callable(sweep.factory) else sweep.factory
        entry = _entry(f"{name}[{label}]", made, batch_size)._replace(hyperparameters=each)
        if sets_batch or ("batch_size" in each and made.batch_size is None):
            entry = entry._replace(batch_size=check_count("batch_size", each["batch_size"]))
        yield entry._replace(build=sweep.factory, settings=settings) if settings else entry


def _takes_batch_size(factory: Any) -> bool:
    if not callable(factory):
        return False
    parameters = inspect.signature(factory).parameters
    return "batch_size" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _resolve_claim(
    limit: Limit, rate: float | None, reference: Reference | None, batch_size: int
) -> tuple[np.ndarray | None, float | None, bool]:
    """S, the rate, and whether the shape of S is known."""
    if limit is None and rate is None:
        return None, None, False
    reference = _require(reference, "No claim can be judged", "Omit limit and rate")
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
    steps = _log_spaced(horizon, _GRID if problem.structure.quadratic else (1,))
    return tuple(t for t in steps if t * batch_size >= 10 * problem.size or t >= horizon // 4)


def _exact_batch(problem: Problem, steps: np.ndarray, batch_size: int) -> theory.Curve | None:
    h, t = problem.hessian, steps * batch_size
    if problem.structure.inputs == "constant" or problem.structure.correlation is not None:
        rho = problem.structure.correlation or 0.0
        share = theory.correlation_inflation(rho, t) / theory.correlation_inflation(rho)
        variance = np.trace(problem.efficient_covariance) * share / t
        risk = theory.excess_risk(h, problem.efficient_covariance) * share / t
        return theory.Curve(variance, np.zeros(len(t)), variance, risk)
    if problem.structure.noise_std is not None:
        return theory.batch_curve(h, noise_std=problem.structure.noise_std, steps=t)
    return None
