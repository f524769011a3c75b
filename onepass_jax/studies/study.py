"""`study`: run methods many times on the same draws, and judge them against theory."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import optax

from onepass_jax.core.compiling import forget_unused
from onepass_jax.core.errors import (
    InputError,
    OnePassWarning,
    check_choice,
    check_count,
    check_level,
)
from onepass_jax.core.files import PathLike
from onepass_jax.core.memory import require_memory
from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.forecasts.network.forecast import is_network
from onepass_jax.methods.entries import Methods
from onepass_jax.methods.reference import Reference, diagonal_of, trace
from onepass_jax.methods.run_counts import gaussian_spread, runs_needed
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import unflatten
from onepass_jax.problems.problem import require_problem
from onepass_jax.studies.engine.checkpoints import exclusive_use
from onepass_jax.studies.engine.draws import RUNS_PER_BLOCK, check_batch_fits, study_key
from onepass_jax.studies.engine.measuring.metrics import MetricFunction, gauges
from onepass_jax.studies.engine.measuring.recording import Recording
from onepass_jax.studies.engine.scheduler import covariances_fit
from onepass_jax.studies.plan import Horizon, Plan, left_out, make_plans
from onepass_jax.studies.predictions import predict, with_network_forecast
from onepass_jax.studies.results.judging import ROUNDING_REMEDY, judged, judged_without_optimum
from onepass_jax.studies.results.provenance import provenance
from onepass_jax.studies.results.records import MethodResult, as_asked, method_result
from onepass_jax.studies.results.result import StudyResult
from onepass_jax.studies.running import Job, identity, pinned, whole_blocks
from onepass_jax.transforms.arguments import check_range

# An estimated w* gets this many examples for each of a run's, so its error adds 0.2% on average.
_OPTIMUM_SAMPLES_PER_EXAMPLE = 500
_FEWEST_RUNS = 256  # by default; the checks of tails and of divergence gain nothing from a control
_RUNS_OF_A_NETWORK = 16  # they give the change of its loss to a few per cent


def study(
    problem: Problem,
    methods: Methods = None,
    *,
    key: jax.Array,
    runs: int | None = None,
    steps: int | None = None,
    batch_size: int = 1,
    level: float = 0.95,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 30.0,
    progress: bool | None = None,
    engine: Literal["xla", "fused"] = "xla",
    forecast: bool | None = None,
    examples: int | None = None,
    metrics: Mapping[str, MetricFunction] | None = None,
    record: Iterable[int] | None = None,
    keep_paths: int = 0,
    covariances: bool | None = None,
    state: optax.OptState | None = None,
    control: bool = True,
) -> StudyResult:
    r"""Measure :math:`t\,E|w_t - w^*|^2` for each method, and hold it against its limit.

    All methods see the same examples. Those of run i depend only on the problem, the key, the
    batch size and i. The arithmetic is float32 unless JAX's float64 mode is on.

    Each call traces its methods and metrics anew, so it follows an edit of a global, a helper or an
    array that they read. A study that computes the same as before compiles nothing, and keeps its
    forecasts. The programs of the last study and 32 more are kept, so memory levels off.

    If the optimum is unknown, only a run that is not finite counts as diverged. The standard error
    of the default `"loss"` is over the runs, and leaves out the error of its one sample of
    examples. Fewer than 128 runs cost as much as 128, except on such a problem with 1,000
    parameters or more.

    Args:
        problem: What to estimate. If its optimum is unknown, only the metrics are recorded.
        methods: A dict from names to optax transforms, `Method`s, `sweep`s or standard methods;
            or a list of standard methods. These are `"sgd"`, `"asgd"`, `"newton"`,
            `"natural_gradient"` and `"batch"`, and the default is all that the problem allows.
        key: A JAX random key.
        runs: The default is 256, and then as many more as each method's last squared error needs
            for a standard error of 1.6%, but no more than its claim needs without the control.
            If the optimum is unknown it is 128, and for a network 16.
        steps: The updates in a run, so that t ends at `steps * batch_size` examples. By default,
            each method runs until theory expects its limit to hold.
        batch_size: The examples in a step, whose gradients are averaged. A `Method` may have its
            own.
        level: Of the intervals, for methods from `op.inference`.
        checkpoint: A folder in which to keep the runs. The same call then resumes where it
            stopped, and a call with more runs or steps does only what is new. A folder of
            another study is refused, and one that is in use is waited for.
        checkpoint_seconds: How often runs under way are saved.
        progress: Whether to show a progress bar. The default is to, in a terminal or a notebook.
        engine: `"fused"` takes many steps in one CUDA kernel, or on a CPU in the same text compiled
            as C++. It gives the runs of `"xla"`, to rounding. A method that does not fit in a
            kernel runs on XLA, and `result[name].engine` says which each had.
        forecast: Whether to forecast each method's error, draw it, and judge claims with its help.
            The default is to, where that is cheap beside the runs.
        examples: In place of `steps`: where t ends, whatever a method's batch size.
        metrics: More to record, by name. `metric(estimate)` is written with `jax.numpy`, and gives
            a number or a small array. If the optimum is unknown, the default is `"loss"`: the mean
            loss on up to 4,096 fixed examples, drawn apart from the runs'. A problem of
            `local_quadratic` always has `"loss_change"`: the loss on all rows, less the first.
        record: The steps after which to record, besides the last. The default is eight a decade.
            If no horizon is given, the runs end at the last of them. There may be up to 10⁶.
        keep_paths: Of how many runs to keep the estimate at every record, as `result[name].paths`.
        covariances: Whether to record the error's d × d covariance. The default is to, if that
            fits in memory. Without it, `covariance` is None and limits are kept as their
            diagonals, so that with a diagonal H nothing d × d is made.
        state: The optimiser's state that every run goes on from, as for `forecast`.
        control: Whether to sharpen the squared error and the excess risk by control variates.
            They need independent examples, at least 64 runs, a w* that is not estimated from a
            sample, and an H that is diagonal, or is formed and has at most 1,000 rows. They are
            dropped if the runs' gradients show that w* is wrong, or if a checkpoint was begun
            without them.

    Examples:
        >>> import onepass_jax as op
        >>> problem = op.problems.gaussian_regression(eigenvalues=[1.0, 0.5])
        >>> result = study(problem, ["newton"], steps=1000, key=jax.random.key(0))
        >>> result["newton"].verdict, result["newton"].limit
        ('pass', 3.0)

    References:
        The rule for a verdict is the project's own.
    """
    problem = require_problem(problem, "study")
    batch_size = check_count("batch_size", batch_size)
    runs = None if runs is None else check_count("runs", runs)
    horizon = Horizon.of(steps, examples, record)
    keep_paths = check_count("keep_paths", keep_paths, minimum=0)
    level = check_level(level)
    check_choice("engine", engine, ("xla", "fused"))
    check_range("checkpoint_seconds", checkpoint_seconds, at_least=0)
    if control not in (True, False):
        raise InputError(f"control must be True or False, but is {control!r}.")
    study_key(key)  # checks it
    check_batch_fits(problem, batch_size)
    measures = gauges(problem, metrics)

    # Planning may make H, so guess first whether the covariances fit, and then count the records.
    in_full = _has_covariances(problem, covariances, horizon.typical_records)
    reference = Reference.of(problem, in_full)
    plans = make_plans(problem, reference, methods, horizon, batch_size, state)
    plans = pinned(plans, problem, key)
    distinct = {identity(plan): plan for plan in plans}
    records = sum(len(plan.record_steps) for plan in distinct.values())
    in_full = in_full and _has_covariances(problem, covariances, records)
    fewest_runs = runs or whole_blocks(max(_FEWEST_RUNS, keep_paths))
    runs = runs or (_RUNS_OF_A_NETWORK if is_network(problem) else _enough_runs(reference, plans))
    recording = Recording(measures, in_full, min(keep_paths, runs))
    require_memory(
        16 * runs * problem.size * len(plans)
        + 2 * records * recording.bytes_of_record(problem.size, runs),
        f"The estimates and records of {runs:,} runs",
        "Use fewer runs, records or kept paths, or smaller metrics.",
    )

    longest = max(plan.record_steps[-1] * plan.batch_size for plan in plans)
    samples = min(_OPTIMUM_SAMPLES_PER_EXAMPLE, max(runs, 100)) * longest
    truth = None if reference is None else reference.truth(samples)
    job = Job(
        problem, truth, recording, key, runs, level, engine == "fused", bool(control), progress
    )
    folder = None if checkpoint is None else Path(checkpoint)
    with contextlib.nullcontext() if folder is None else exclusive_use(folder):
        # Two names for one method, such as Newton and a linear model's natural gradient, run once.
        outcomes = job.run(
            list(distinct.values()), batch_size, folder, checkpoint_seconds, min(fewest_runs, runs)
        )

    claims_last = {identity(plan): plan for plan in sorted(plans, key=lambda p: p.rate is not None)}
    tracer = MethodTracer(problem)
    predictions = {
        which: predict(plan, tracer, runs, reference is not None and forecast)
        for which, plan in claims_last.items()
    }
    results = {}
    for plan in plans:
        tally, engine_used, controls = outcomes[identity(plan)]
        result = method_result(plan, tally, problem, measures, engine_used, controls)
        if reference is None or truth is None:
            result = judged_without_optimum(result)
            if forecast is not False and is_network(problem):
                result = with_network_forecast(result, plan, problem)
        else:
            prediction = predictions[identity(plan)]
            result = judged(result, tally.runs.finals, plan, prediction, reference, truth)
        for message in _doubts(plan, result):
            warnings.warn(message, OnePassWarning, stacklevel=2)
        results[plan.name] = as_asked(result, plan.shown_steps, in_full)
    efficient = None if reference is None else reference.efficient_covariance
    forget_unused()
    return StudyResult(
        problem=problem.name,
        runs=len(tally.runs.ids),
        batch_size=batch_size,
        level=level,
        optimum=None if truth is None else unflatten(truth.optimum, problem.init),
        efficient_covariance=efficient if in_full or efficient is None else diagonal_of(efficient),
        methods=results,
        provenance=provenance(key, problem.init),
        left_out=left_out(reference, methods, batch_size),
    )


def _has_covariances(problem: Problem, wanted: bool | None, records: int) -> bool:
    if wanted not in (None, True, False):
        raise InputError(f"covariances must be True, False or None, but is {wanted!r}.")
    if wanted and not problem.optimum_known:
        raise InputError("Errors have no covariances, as the optimum is unknown. Omit covariances.")
    if wanted is None:
        return problem.optimum_known and covariances_fit(problem.size, records)
    if wanted:
        what = f"The covariances of {problem.size:,} parameters, at {records:,} records,"
        require_memory(16 * records * problem.size**2, what, "Pass covariances=False.")
    return bool(wanted)


def _enough_runs(reference: Reference | None, plans: Sequence[Plan]) -> int:
    """Without control variates."""
    if reference is None:
        return RUNS_PER_BLOCK
    efficient = reference.efficient_covariance
    limits = [efficient if plan.limit is None else plan.limit for plan in plans]
    needed = max((runs_needed(gaussian_spread(s)) for s in limits if trace(s) > 0), default=1)
    if any(plan.limit is None and plan.rate is not None for plan in plans):
        needed = runs_needed(gaussian_spread(np.eye(1)))  # one slow direction may carry the error
    return whole_blocks(max(needed, _FEWEST_RUNS))


def _doubts(plan: Plan, result: MethodResult) -> Iterator[str]:
    if result.diverged:
        yield _divergence_message(plan, result)
        return
    if result.reason.endswith(ROUNDING_REMEDY):
        yield f"For {result.name}, {result.reason}."
    for name, metric in result.metrics.items():
        if (spoilt := np.flatnonzero(metric.nonfinite > result.nonfinite)).size:
            yield (
                f"The metric {name!r} is NaN or infinite in {metric.nonfinite[spoilt[0]]:,} runs "
                f"of {result.name} at t = {result.t[spoilt[0]]:,}, so its mean is infinite there. "
                "Check it for an overflow, or for a log or a root of a negative number."
            )


def _divergence_message(plan: Plan, result: MethodResult) -> str:
    count = f"{result.diverged:,} of {len(result.diverged_runs):,} runs of {result.name}"
    if plan.build is None:
        return f"{count} have no optimum, or a far one, on so few examples. Use more steps."
    how = "ended further from the optimum than they began"
    if result.nonfinite.any():
        how = f"diverged, the first to NaN or infinity by t = {result.t[result.nonfinite > 0][0]:,}"
    return (
        f"{count} {how}. The gain is probably unstable: lower it, or raise t0 or the damping. "
        "If that does not help, check that the loss and the sampler give no NaN."
    )
