"""Gives each method that can have one a kernel in place of XLA's loop, once the two agree.

The whole state is compared, on each architecture that the study will use. Rounding is taken to be
0.1% of an array's largest entry in float32.
"""

import dataclasses
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from onepass_jax.core.compiling import Needs, jitted
from onepass_jax.core.errors import OnePassWarning
from onepass_jax.core.runs_last import is_value
from onepass_jax.studies.engine import scheduler
from onepass_jax.studies.engine.draws import Segment
from onepass_jax.studies.engine.lanes import Lane, Tile, TransformLane
from onepass_jax.studies.fused import kernel, launch
from onepass_jax.studies.fused.statements import NoScalarFormError

_CHECKED_STEPS = 8
# A sign or a threshold can turn a rounding error into a jump, so a few runs may differ.
_LEAST_AGREEING = 0.95

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class FusedLane(TransformLane):
    """Its state is that of XLA's lane, so either can resume the other's checkpoint."""

    engine: ClassVar[str] = "fused"

    def advance(self, tile: Tile, state: Any, segment: Segment) -> Any:
        advance = jitted(kernel.advance, "build", "architecture")
        method = self.build, self.settings, tile.objective
        return advance(*method, state, *segment, launch.architecture_of(tile.device))

    def compile(self, tile: Tile) -> Needs:
        arguments = self.build, self.settings, tile.objective, *tile.blank_arguments(self)
        advance = jitted(kernel.advance, "build", "architecture")
        return advance.compile(*arguments, launch.architecture_of(tile.device))


def fuse(lanes: Mapping[str, Lane], tile: Tile) -> list[Lane]:
    """The lanes in order, each with a kernel if it can have one. `tile` is for trying them."""
    launch.require_compiler(tile.device)
    # A machine may hold GPUs of several architectures, and each gets a binary of its own.
    devices = {launch.architecture_of(device): device for device in reversed(jax.local_devices())}
    trials, chosen = [_moved(tile, device) for device in devices.values()], []
    for name, lane in lanes.items():
        try:
            lane = _checked_kernel(lane, trials)
        except NoScalarFormError as reason:
            _log.info("%s runs on XLA, as it needs %s.", name, reason)
        except (launch.CompilerError, _DisagreementError) as error:
            message = f"{name} runs on XLA, as its kernel failed: {str(error)[:500]}"
            warnings.warn(message, OnePassWarning, stacklevel=3)
        chosen.append(lane)
    return chosen


class _DisagreementError(Exception):
    """A kernel's first steps are not XLA's."""


def _moved(tile: Tile, device: Any) -> Tile:
    """The tile on that device, in the shape that the study takes there."""
    draws = tile.draws._replace(accelerated=scheduler.on_accelerator())
    constants = draws.sample_block, draws.sequence, draws.key, tile.objective
    sample_block, sequence, key, objective = jax.device_put(constants, device)
    draws = draws._replace(sample_block=sample_block, sequence=sequence, key=key)
    return dataclasses.replace(tile, draws=draws, objective=objective, device=device)


def _checked_kernel(lane: Lane, trials: Sequence[Tile]) -> FusedLane:
    if not isinstance(lane, TransformLane):
        raise NoScalarFormError("several passes over the examples")
    fused = FusedLane(
        **{field.name: getattr(lane, field.name) for field in dataclasses.fields(lane)}
    )
    for tile in trials:
        with jax.default_device(tile.device):
            _require_agreement(fused, lane, tile)
    return fused


def _require_agreement(fused: FusedLane, lane: TransformLane, tile: Tile) -> None:
    found = expected = lane.begin(tile)
    for block, first, last in tile.draws.segments(_CHECKED_STEPS):
        for part in (first, last // 2), (last // 2, last):  # to try a start within a block too
            found = fused.advance(tile, found, Segment(block, *part))
        expected = lane.advance(tile, expected, Segment(block, first, last))
    # The parameters also by themselves, or a huge number in the state could hide their errors.
    runs = tile.draws.runs
    agreeing = _agreeing(found, expected, runs) & _agreeing(found[0], expected[0], runs)
    if agreeing.mean() < _LEAST_AGREEING:
        raise _DisagreementError(
            f"after {_CHECKED_STEPS} steps, {np.sum(~agreeing)} of {len(agreeing)} runs differ "
            "from XLA's. Either the method magnifies rounding errors, or the kernel is wrong."
        )


def _agreeing(found: Any, expected: Any, runs: int) -> np.ndarray:
    """For each run, whether two states are the same but for rounding."""

    def by_run(state: Any) -> list[np.ndarray]:
        values = jax.tree.leaves(state, is_leaf=is_value)
        return [np.asarray(x.array).reshape(-1, runs if x.varies else 1) for x in values]

    def size(leaf: np.ndarray) -> np.ndarray:
        return np.abs(np.where(np.isfinite(leaf), leaf, 0)).max(axis=0, initial=0) + np.zeros(runs)

    ours, theirs = by_run(found), by_run(expected)
    floats = [leaf for leaf in theirs if leaf.dtype.kind == "f"]
    eps = max(np.finfo(leaf.dtype).eps for leaf in floats)
    # Some leaves hold nothing but the rounding errors of others, as in a compensated mean.
    noise = 8 * eps * np.max([size(leaf) for leaf in floats], axis=0)
    agreeing = np.ones(runs, bool)
    for a, b in zip(ours, theirs, strict=True):
        same = a == b
        if b.dtype.kind == "f":
            with np.errstate(all="ignore"):
                same = np.abs(a - b) <= 3 * np.sqrt(eps) * size(b) + noise
            same |= ~np.isfinite(a) & ~np.isfinite(b)
        agreeing &= same.all(axis=0)
    return agreeing
