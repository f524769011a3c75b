"""Takes a study's plans to the engine: one pass over the draws for each batch size."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import jax

from onepass_jax.core.errors import OnePassWarning
from onepass_jax.inference.plug_in import Sandwich
from onepass_jax.methods.standard import without_newton
from onepass_jax.problems import Problem
from onepass_jax.problems.truth import Truth
from onepass_jax.studies.engine.checkpoints import Checkpoint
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
from onepass_jax.transforms.preconditioners import HessianState
from onepass_jax.transforms.states import find_states

# From this many parameters on, the spare runs of a block cost more than compiling without them.
_LARGE_MODEL = 1000


class Outcome(NamedTuple):
    tally: Tally
    engine: str  # what took the steps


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
    progress: bool | None

    def run(
        self, plans: Sequence[Plan], batch_size: int, folder: Path | None, seconds: float
    ) -> dict[Hashable, Outcome]:
        """By each plan's `identity`. Other batch sizes than the study's are saved in subfolders."""
        passes = []
        for size in sorted({plan.batch_size for plan in plans}):
            group = [plan for plan in plans if plan.batch_size == size]
            own = folder if folder is None or size == batch_size else folder / f"batch-size-{size}"
            passes.append((group, *self._prepare(group, own, seconds)))  # refuse before any work
        outcomes = {}
        for group, engine, checkpoint in passes:
            tallies = engine.run(checkpoint=checkpoint, progress=self.progress)
            for plan, tally, lane in zip(group, tallies, engine.lanes, strict=True):
                outcomes[identity(plan)] = Outcome(tally, lane.engine)
        return outcomes

    def _prepare(
        self, plans: Sequence[Plan], folder: Path | None, seconds: float
    ) -> tuple[Engine, Checkpoint | None]:
        problem, draws = self.problem, Draws.of(self.problem, self.key, plans[0].batch_size)
        if self.truth is None and problem.size >= _LARGE_MODEL and self.runs < RUNS_PER_BLOCK:
            draws = draws.narrowed(max(2, self.runs))  # a checkpoint's fingerprint is of two runs
        lanes = {plan.name: _lane(plan, problem, self.level) for plan in plans}
        engine = Engine(problem, self.truth, list(lanes.values()), draws, self.runs, self.recording)
        engine.check_memory()
        if self.truth is not None and (self.truth.has_corner or not self.truth.is_gradient):
            _warn_of_hessians(lanes, engine.first_tile(), without_newton(problem))
        checkpoint = None
        if folder is not None:
            found = Fingerprint(problem, lanes, engine.first_tile(), self.level, self.recording)
            checkpoint = Checkpoint(folder, seconds, found)
            checkpoint.check_folder()
        if self.fused:
            engine = dataclasses.replace(engine, lanes=fuse(lanes, engine.first_tile()))
        return engine, checkpoint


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
