"""Takes a study's plans to the engine: one pass over the draws for each batch size."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np

from onepass_jax.core.errors import OnePassWarning
from onepass_jax.inference.plug_in import Sandwich
from onepass_jax.methods.run_counts import runs_needed
from onepass_jax.methods.standard import without_newton
from onepass_jax.problems import Problem
from onepass_jax.problems.truth import Truth
from onepass_jax.studies.engine.checkpoints import Checkpoint
from onepass_jax.studies.engine.controls import ControlLane, has_controls
from onepass_jax.studies.engine.draws import RUNS_PER_BLOCK, Draws
from onepass_jax.studies.engine.fingerprints import Fingerprint
from onepass_jax.studies.engine.lanes import BatchLane, Lane, Tile, TransformLane
from onepass_jax.studies.engine.measuring.recording import Recording
from onepass_jax.studies.engine.measuring.statistics import Tally
from onepass_jax.studies.engine.one_run import Objective
from onepass_jax.studies.engine.pinning import PinnedBuild, pin_method
from onepass_jax.studies.engine.scheduler import Engine
from onepass_jax.studies.engine.stepping import Build
from onepass_jax.studies.fused.lane import fuse
from onepass_jax.studies.plan import Plan
from onepass_jax.studies.results.controlled import FEWEST_CONTROLLED_RUNS, Controls
from onepass_jax.transforms.preconditioners import HessianState
from onepass_jax.transforms.states import find_states

# From this many parameters on, the spare runs of a block cost more than compiling without them.
_LARGE_MODEL = 1000


class Outcome(NamedTuple):
    tally: Tally
    engine: str  # what took the steps
    controls: Controls | None


class _Pass(NamedTuple):
    """The plans of one batch size. The engine has a lane for each, and one for any controls."""

    plans: Sequence[Plan]
    engine: Engine
    checkpoint: Checkpoint | None

    @property
    def has_controls(self) -> bool:
        return isinstance(self.engine.lanes[-1], ControlLane)

    def run(self, runs: int, progress: bool | None, done: Sequence[Tally] = ()) -> list[Tally]:
        engine = dataclasses.replace(self.engine, runs=runs)
        return engine.run(checkpoint=self.checkpoint, progress=progress, done=done)

    def outcomes(self, tallies: Sequence[Tally]) -> Iterator[tuple[Hashable, Outcome]]:
        lanes, controls = self.engine.lanes, None
        if isinstance(last := lanes[-1], ControlLane):
            t = np.array(last.record_steps) * self.plans[0].batch_size
            controls = Controls.of(t, tallies[-1], last.bias_directions(self.engine.problem.init))
        for plan, tally, lane in zip(self.plans, tallies, lanes, strict=False):
            yield identity(plan), Outcome(tally, lane.engine, controls)


@dataclasses.dataclass(frozen=True)
class Job:
    """What all the methods of a study share. `truth` is None if the optimum is unknown."""

    problem: Problem
    truth: Truth | None
    recording: Recording
    key: jax.Array
    runs: int
    level: float
    fused: bool
    control: bool
    progress: bool | None

    def run(
        self,
        plans: Sequence[Plan],
        batch_size: int,
        folder: Path | None,
        seconds: float,
        fewest_runs: int,
    ) -> dict[Hashable, Outcome]:
        """By each plan's `identity`. Other batch sizes than the study's are saved in subfolders.

        With controls, `fewest_runs` come first. Their spread says how many of the rest are needed.
        """
        passes = []
        for size in sorted({plan.batch_size for plan in plans}):
            group = [plan for plan in plans if plan.batch_size == size]
            own = folder if folder is None or size == batch_size else folder / f"batch-size-{size}"
            passes.append(self._prepare(group, own, seconds))  # refuse before any work

        def outcomes(tallies: Sequence[Sequence[Tally]]) -> dict[Hashable, Outcome]:
            return dict(itertools.chain(*map(_Pass.outcomes, passes, tallies)))

        runs = fewest_runs if all(each.has_controls for each in passes) else self.runs
        tallies = [each.run(runs, self.progress) for each in passes]
        found = outcomes(tallies)
        if runs == self.runs:
            return found
        needed = max(_runs_for_verdict(plan, found[identity(plan)]) for plan in plans)
        if needed <= runs:
            return found
        runs = whole_blocks(min(needed, self.runs))
        return outcomes(
            [x.run(runs, self.progress, done) for x, done in zip(passes, tallies, strict=True)]
        )

    def _prepare(self, plans: Sequence[Plan], folder: Path | None, seconds: float) -> _Pass:
        problem, draws = self.problem, Draws.of(self.problem, self.key, plans[0].batch_size)
        if self.truth is None and problem.size >= _LARGE_MODEL and self.runs < RUNS_PER_BLOCK:
            draws = draws.narrowed(max(2, self.runs))  # a checkpoint's fingerprint is of two runs
        lanes = {plan.name: _lane(plan, problem, self.level) for plan in plans}
        engine = Engine(problem, self.truth, list(lanes.values()), draws, self.runs, self.recording)
        engine.check_memory()
        if self.truth is not None and (self.truth.has_corner or not self.truth.is_gradient):
            _warn_of_hessians(lanes, engine.first_tile(), without_newton(problem))
        checkpoint, control = None, self.control and self.runs >= FEWEST_CONTROLLED_RUNS
        if folder is not None:
            found = Fingerprint(problem, lanes, engine.first_tile(), self.level, self.recording)
            checkpoint = Checkpoint(folder, seconds, found)
            control &= checkpoint.check_folder()
        chosen = fuse(lanes, engine.first_tile()) if self.fused else list(lanes.values())
        if control and self.truth is not None and has_controls(problem, self.truth):
            records = sorted({step for plan in plans for step in plan.record_steps})
            chosen.append(ControlLane(self.truth, tuple(records)))
        return _Pass(plans, dataclasses.replace(engine, lanes=chosen), checkpoint)


def whole_blocks(runs: float) -> int:
    """The rest of a block of runs is free."""
    return RUNS_PER_BLOCK * math.ceil(runs / RUNS_PER_BLOCK)


def _runs_for_verdict(plan: Plan, outcome: Outcome) -> float:
    """How many give the last squared error the precision that a verdict needs."""
    tally, controls = outcome.tally, outcome.controls
    if controls is None or "covered" in tally.moments:  # the coverage of intervals has no control
        return math.inf
    errors = tally.runs.values["squared_error"][-1, :, 0]
    with np.errstate(all="ignore"):
        errors = controls.without_luck(plan.record_steps[-1] * plan.batch_size, errors)
        spread = errors.std(ddof=1) / errors.mean()
    return runs_needed(spread) if np.isfinite(spread) else 0  # no run undoes a divergence


def _warn_of_hessians(lanes: Mapping[str, Lane], tile: Tile, cause: str) -> None:
    for name, lane in lanes.items():
        if find_states(lane.shapes(tile), (HessianState, Sandwich)):
            message = (
                f"{name} takes H from second derivatives, and will get it wrong. {cause} Averaged "
                "SGD needs no H, nor do the intervals of random_scaling."
            )
            warnings.warn(message, OnePassWarning, stacklevel=5)


def identity(plan: Plan) -> Hashable:
    """Equal for plans whose runs are the same."""
    settings = tuple(plan.settings.items())
    return plan.build, settings, plan.batch_size, plan.first_step, plan.record_steps


def pinned(plans: Sequence[Plan], problem: Problem, key: jax.Array) -> list[Plan]:
    """Trace each of the user's methods anew, so that the engine compiles it again if it changed.

    A sweep is traced once, if its factory takes traced numbers. Else each setting stands alone.
    """
    builds: dict[Hashable, PinnedBuild | None] = {}

    def pin(plan: Plan) -> Plan:
        if plan.build is None or plan.is_standard:
            return dataclasses.replace(plan, pinned=plan.build)
        use = plan.build, plan.batch_size, *((k, type(v)) for k, v in plan.settings.items())
        if use not in builds:
            batch = Draws.of(problem, key, plan.batch_size).batch_shapes()
            try:
                builds[use] = pin_method(plan.build, plan.settings, Objective.of(problem), batch)
            except Exception:  # a factory may raise anything; another cause shows again below
                if not plan.settings:
                    raise
                builds[use] = None
        if (build := builds[use]) is None:
            return pin(plan.untraced())
        return dataclasses.replace(plan, pinned=cast(Build, build))

    return [pin(plan) for plan in plans]


def _lane(plan: Plan, problem: Problem, level: float) -> Lane:
    # The truth is not the sharpened one, so that the runs do not depend on the horizon.
    if plan.pinned is None:
        return BatchLane(problem, problem.truth(), plan.record_steps)
    truth = problem.truth() if plan.first_step and problem.first_guess is None else None
    return TransformLane(
        problem, truth, plan.record_steps, plan.first_step, plan.pinned, plan.settings, level
    )
