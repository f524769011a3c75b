"""Take one tile of runs from where it stands to the horizon, drawing each block once."""

import bisect
import dataclasses
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax

from onepass_jax.core.read_ahead import prefetched
from onepass_jax.studies.engine.draws import Bookmark, Segment
from onepass_jax.studies.engine.lanes import Lane, Observation, Tile


@dataclasses.dataclass
class Progress:
    """Of one lane on one tile."""

    step: int
    state: Any
    observed: dict[int, Observation]

    def can_serve(self, lane: Lane) -> bool:
        """Whether it holds every record that the lane wants up to its step."""
        return all(step in self.observed for step in lane.record_steps if step <= self.step)


def begin(tile: Tile, lane: Lane) -> Progress:
    return Progress(lane.first_step, lane.begin(tile), {})


def advance(
    tile: Tile,
    lanes: Sequence[Lane],
    progress: Sequence[Progress],
    keep: Callable[[Observation], Observation] = lambda seen: seen,
    bookmark: Bookmark | None = None,
    has_spare_core: bool = False,
) -> Iterator[int]:
    """Update `progress` and `bookmark` in place. After each stretch, yield the steps behind."""
    unfinished = [
        (lane, at)
        for lane, at in zip(lanes, progress, strict=True)
        if at.step < lane.record_steps[-1]
    ]
    if not unfinished:
        return
    length, horizon = tile.draws.stretch_steps, max(lane.record_steps[-1] for lane, _ in unfinished)
    first = min(at.step for _, at in unfinished)
    stretches = tile.draws.stretches(first, horizon, bookmark or Bookmark())
    if has_spare_core and tile.draws.sequence is None:  # a bookmark must not get ahead of the lanes
        stretches = prefetched(_finished(stretches, tile, jax.enable_x64.value))
    for offset, stretch in stretches:
        for lane, at in unfinished:
            end = min(offset + length, lane.record_steps[-1])
            while at.step < end:
                next_record = lane.record_steps[bisect.bisect_right(lane.record_steps, at.step)]
                pause = min(end, next_record)
                segment = Segment(stretch, at.step - offset, pause - offset)
                at.state, at.step = lane.advance(tile, at.state, segment), pause
                if pause == next_record:
                    at.observed[pause] = keep(lane.observe(tile, at.state, pause))
        # Or Python would queue draws without bound. This does not wait for the steps just queued.
        jax.block_until_ready(stretch)
        yield min(offset + length, horizon)


def _finished(
    stretches: Iterator[tuple[int, Any]], tile: Tile, x64: bool
) -> Generator[tuple[int, Any], None, None]:
    """Draws each to the end on the thread that asks. JAX keeps both settings for each thread."""
    with jax.enable_x64(x64), jax.default_device(tile.device):
        yield from map(jax.block_until_ready, stretches)


def fetch(progress: Sequence[Progress]) -> None:
    """Bring to the host, all at once, whichever records are still on a device."""
    for at, observed in zip(
        progress, jax.device_get([at.observed for at in progress]), strict=True
    ):
        at.observed = observed
