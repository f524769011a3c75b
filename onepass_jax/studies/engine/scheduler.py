"""Spreads a study's tiles of runs over threads, devices and hosts.

Each tile goes from the first step to the last and is then reduced to sums, so memory grows
neither with the steps nor, but for a few numbers of each, with the runs. Tiles never talk to each
other, so a device needs only a thread to feed it.

On a CPU a tile is 128 runs, and there is a thread for each core. If half of the cores are spare,
they draw the examples. Steps that call LAPACK get one thread, because two can deadlock.

On an accelerator a tile is up to 32,768 runs, and the host waits only once for each stretch of
draws. Tiles and stretches shrink until the compiled sampler's memory is within `memory_budget`, or
until they are one block. A loop takes exactly 200 or 20 steps, unrolled 4 times, and those past a
record are discarded. Records reach the host together, when the tile ends or is saved. The batch
optimum is solved on the device in the study's precision, whereas a CPU solves it on the host in
float64. Samplers and steps get the highest precision for matrix products.
"""

import concurrent.futures
import dataclasses
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.memory import require_memory
from onepass_jax.core.progress import progress_bar
from onepass_jax.problems import Problem
from onepass_jax.problems.truth import Truth
from onepass_jax.studies.engine import hosts, tiles
from onepass_jax.studies.engine.checkpoints import Checkpoint
from onepass_jax.studies.engine.draws import RUNS_PER_BLOCK, Bookmark, Draws
from onepass_jax.studies.engine.lanes import Lane, Observation, Tile
from onepass_jax.studies.engine.measuring.recording import Recording
from onepass_jax.studies.engine.measuring.statistics import Tally
from onepass_jax.studies.engine.one_run import Objective

T = TypeVar("T")

# A CPU is fastest on what fits its cache. An accelerator needs many runs to keep it busy.
_ACCELERATOR_BLOCKS = 256
# For drawing a stretch, and for a tile's states. The next stretch is drawn while one is in use, and
# the steps have temporaries too, so on a small device each gets only a share of the memory.
_ACCELERATOR_BYTES, _SHARE_OF_DEVICE = 2**29, 1 / 8
_MOST_BLOCKS_PER_STRETCH = 32  # Ctrl-C, checkpoints and the progress bar wait for a stretch to end


def on_accelerator() -> bool:
    """Whether to shape the work for a GPU or TPU. That shape also runs on a CPU, for tests."""
    return jax.default_backend() != "cpu"


def memory_budget() -> int:
    """The bytes that drawing one stretch may take on an accelerator."""
    return int(min(_ACCELERATOR_BYTES, _SHARE_OF_DEVICE * _device_memory()))


def _device_memory() -> float:
    """The bytes that JAX may use on the smallest device; infinite if none says, as on a CPU."""
    statistics = [device.memory_stats() or {} for device in jax.local_devices()]
    return min(each.get("bytes_limit", math.inf) for each in statistics)


def covariances_fit(size: int, records: int) -> bool:
    """Whether every thread has room for so many covariance matrices."""
    try:
        require_memory(16 * records * size**2 * _most_threads(), "Covariances", "")
    except InputError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Engine:
    problem: Problem
    truth: Truth | None
    lanes: Sequence[Lane]
    draws: Draws
    runs: int
    recording: Recording = dataclasses.field(default_factory=Recording)

    def run(
        self, *, checkpoint: Checkpoint | None, progress: bool | None, done: Sequence[Tally] = ()
    ) -> list[Tally]:
        """A tally of all the runs for each lane. `done` may have those of the first runs."""
        sizes = self.runs, len(self.lanes), self._horizon
        hosts.meet(np.array([*jax.random.key_data(self.draws.key).tolist(), *sizes], np.uint32))
        # Several hosts might not see the same files, and must agree on the tiles.
        alone = jax.process_count() == 1
        everyone = self.tiles(checkpoint.saved_runs() if checkpoint and alone else ())
        first = len(done[0].runs.ids) if done else 0
        if not any(tile.draws.first_run == first for tile in everyone):
            done, first = (), 0  # they end within a tile, which takes no longer with them
        everyone = [tile for tile in everyone if tile.draws.first_run >= first]
        # With more processes than tiles, an idle one still learns the shapes from a tile.
        mine = hosts.my_share(everyone)
        total = self._run_tiles(mine or everyone[:1], checkpoint if mine else None, progress)
        total = _joined(total)
        shares = [total] if alone else hosts.gather(total if mine else None, like=total)
        return _joined(functools.reduce(_merged, [list(done), *shares] if done else shares))

    def check_memory(self, compiled_bytes: int = 0) -> None:
        """`compiled_bytes` is what a step needs beside its arguments, once that is known."""
        tile, size = self.first_tile(), self.problem.size
        records = sum(len(lane.record_steps) for lane in self.lanes)
        needed = 3 * _bytes([lane.shapes(tile) for lane in self.lanes]) + compiled_bytes
        needed += 3 * _bytes(tile.draws.blank_block()) + self._record_bytes(tile)
        needed += 8 * records * size**2 * self.recording.covariances
        require_memory(
            needed * min(_most_threads(), self._blocks),
            f"A study of {size:,} parameters with these methods",
            "Study fewer methods at once, use smaller batches or fewer records, or pass "
            "diagonal=True to the preconditioners.",
        )

    def first_tile(self) -> Tile:
        """The first block of runs in the CPU's shape, on any device, for trying a few steps."""
        return self._first_tile

    @functools.cached_property
    def _first_tile(self) -> Tile:
        return self._place(jax.local_devices()[0], self.draws)(np.arange(1))

    def tiles(self, saved: Sequence[range] = ()) -> list[Tile]:
        """Tiles that cover the runs. Runs that were `saved` together stay together."""
        width, draws = self._accelerators_shape() if on_accelerator() else (1, self.draws)
        places = [self._place(device, draws) for device in jax.local_devices()]
        return [
            places[index // jax.process_count() % len(places)](run_blocks)
            for index, run_blocks in enumerate(_cut(self._blocks, width, saved))
        ]

    @property
    def _blocks(self) -> int:
        return math.ceil(self.runs / RUNS_PER_BLOCK)

    @property
    def _horizon(self) -> int:
        return max(lane.record_steps[-1] for lane in self.lanes)

    def _accelerators_shape(self) -> tuple[int, Draws]:
        """The blocks of runs in a tile, and draws whose stretches are within the budget.

        One block is compiled first, as a GPU's compiler tries its kernels on arrays of full size.
        """
        budget, tile = memory_budget(), self.first_tile()

        def drawing_bytes(width: int, count: int) -> int:
            draws = tile.draws._replace(run_blocks=np.arange(width), blocks_per_stretch=count)
            with jax.default_device(tile.device):
                return draws.stretch_bytes()

        block = drawing_bytes(1, 1)
        if block > (memory := _device_memory()):
            raise InputError(
                f"Drawing one block of examples for {RUNS_PER_BLOCK} runs would take "
                f"{block / 2**30:,.2f} GiB, and the device has {memory / 2**30:,.2f} GiB. "
                "Use a smaller batch_size, or a sampler that needs less memory."
            )
        held = _bytes([lane.shapes(tile) for lane in self.lanes]) + self._record_bytes(tile)
        width = self._even_width(min(_ACCELERATOR_BLOCKS, budget // (block + held)))
        needed = math.ceil(self._horizon / self.draws.block_steps)
        most = max(1, min(_MOST_BLOCKS_PER_STRETCH, budget // (width * block), 2 * needed - 1))
        count = 2 ** int(math.log2(most))  # so that most horizons share their compiled programs
        # XLA fuses each shape in its own way, so many blocks may take more than as many times one.
        while width * count > 1 and drawing_bytes(width, count) > budget:
            width, count = (width, count // 2) if count > 1 else (self._even_width(width // 2), 1)
        if jax.process_count() > 1:  # hosts may differ in their devices, but not in their tiles
            mine = np.array(width)
            width = int(np.min(hosts.gather(mine, like=mine)))
        return width, self.draws._replace(accelerated=True, blocks_per_stretch=count)

    def _even_width(self, most: int) -> int:
        """At most `most` blocks, if that is one or more, and as many tiles on each device."""
        devices = jax.device_count()
        rounds = math.ceil(self._blocks / (devices * max(1, most)))
        return math.ceil(self._blocks / (devices * rounds))

    def _place(self, device: Any, draws: Draws) -> Callable[[np.ndarray], Tile]:
        constants = draws.sample_block, draws.sequence, jax.random.key_data(draws.key)
        on_host = jax.tree.map(np.asarray, (*constants, Objective.of(self.problem)))
        sample_block, sequence, key_data, objective = jax.device_put(on_host, device)
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        placed = draws._replace(sample_block=sample_block, sequence=sequence, key=key)
        return lambda blocks: Tile(placed._replace(run_blocks=blocks), objective, device)

    def _record_bytes(self, tile: Tile) -> int:
        """Of the estimates that a block of runs holds."""
        held = sum(len(lane.record_steps) for lane in self.lanes)
        if self.recording.reduces_at_once(self.problem.size):
            held = 4  # one record, and its errors in float64
        return held * tile.draws.runs * _bytes(tile.objective.init)

    def _run_tiles(
        self, mine: Sequence[Tile], checkpoint: Checkpoint | None, progress: bool | None
    ) -> list[Tally]:
        threads = self._prepare(mine[0])
        spare = not mine[0].draws.accelerated and threads >= 2 * len(mine)
        show = progress if hosts.is_first_process() else False
        steps = self._horizon * sum(map(self._counted, mine))
        bar = progress_bar(steps, description=self.problem.name, unit=" steps", show=show)
        stop, lock, on_device = threading.Event(), threading.Lock(), _in_callers_mode()

        def work(tile: Tile) -> list[Tally]:
            shown = 0

            def report(step: int) -> None:
                nonlocal shown
                with lock:
                    bar.update(self._counted(tile) * (step - shown))
                shown = step

            return on_device(tile, lambda: self._run_tile(tile, checkpoint, stop, report, spare))

        with bar, concurrent.futures.ThreadPoolExecutor(threads) as pool:
            try:
                # Merged in the tiles' order, so that the sums do not depend on which ends first.
                return functools.reduce(_merged, pool.map(work, mine))
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)

    def _run_tile(
        self,
        tile: Tile,
        checkpoint: Checkpoint | None,
        stop: threading.Event,
        report: Callable[[int], None],
        has_spare_core: bool,
    ) -> list[Tally]:
        ids = tile.draws.first_run + np.arange(self._counted(tile))
        basis = np.append(len(ids), [] if self.truth is None else self.truth.optimum)
        at_once = self.recording.reduces_at_once(self.problem.size)

        def reduce(records: Sequence[Observation]) -> dict[str, Any]:
            return self.recording.reduce(records, tile, self.truth, self.runs)

        def keep(seen: Observation) -> Observation:
            return reduce([seen]) if at_once and "estimate" in seen else seen

        def tally(lane: Lane, at: tiles.Progress) -> Tally:
            records, horizon = [at.observed[t] for t in lane.record_steps], lane.record_steps[-1]
            if at_once:
                last = lane.observe(tile, at.state, horizon)
                reduced = {kind: np.concatenate([x[kind] for x in records]) for kind in records[0]}
            else:
                last, reduced = records[-1], reduce(records)
            return Tally.of(reduced, ids, np.array(last["estimate"])[: len(ids)])

        saved, bookmark = [None] * len(self.lanes), Bookmark()
        if checkpoint:
            saved = checkpoint.load(tile, self.lanes, basis, bookmark)
        progress = []
        for lane, at in zip(self.lanes, saved, strict=True):
            if at is None or (at_once and at.step > lane.record_steps[-1]):
                at = tiles.begin(tile, lane)  # reduced records have no estimates to end on
            at.observed = {step: keep(seen) for step, seen in at.observed.items()}
            progress.append(at)
        saved_at, unsaved = time.monotonic(), False
        for step in tiles.advance(tile, self.lanes, progress, keep, bookmark, has_spare_core):
            report(step)
            stopping, unsaved = stop.is_set(), True
            if checkpoint and (stopping or time.monotonic() - saved_at >= checkpoint.seconds):
                checkpoint.save(tile, progress, basis, bookmark)
                saved_at, unsaved = time.monotonic(), False
            if stopping:
                raise concurrent.futures.CancelledError
        if checkpoint and unsaved:
            checkpoint.save(tile, progress, basis, bookmark)
        tiles.fetch(progress)
        return list(map(tally, self.lanes, progress))

    def _counted(self, tile: Tile) -> int:
        return min(tile.draws.runs, self.runs - tile.draws.first_run)  # the last tile is padded

    def _prepare(self, tile: Tile) -> int:
        """Compile what threads share, and say how many tiles to run at once."""
        if tile.draws.accelerated:
            return jax.local_device_count()
        on_device, compilers = _in_callers_mode(), (lane.compile for lane in self.lanes)
        with concurrent.futures.ThreadPoolExecutor(cores()) as pool:
            drawn = pool.submit(on_device, tile, lambda: tile.draws.block(0))
            needs = list(pool.map(lambda each: on_device(tile, lambda: each(tile)), compilers))
            drawn.result()
        self.check_memory(max(each.temporary_bytes for each in needs))
        # Two threads in batched LAPACK calls can deadlock (seen on jax 0.10.2).
        return 1 if any(each.calls_lapack for each in needs) else cores()


def _in_callers_mode() -> Callable[[Tile, Callable[[], T]], T]:
    """Does work on a tile's device from any thread. JAX keeps both settings for each thread."""
    x64 = jax.enable_x64.value

    def on_device(tile: Tile, work: Callable[[], T]) -> T:
        with jax.enable_x64(x64), jax.default_device(tile.device):
            return work()

    return on_device


def _cut(blocks: int, width: int, saved: Sequence[range]) -> Iterator[np.ndarray]:
    """Each tile's blocks of runs: those of a saved tile, or else up to a multiple of `width`."""
    ends = {
        runs.start // RUNS_PER_BLOCK: runs.stop // RUNS_PER_BLOCK
        for runs in sorted(saved, key=len)  # of two with one start, the wider wins
        if runs and not runs.start % RUNS_PER_BLOCK and not len(runs) % RUNS_PER_BLOCK
    }
    first = 0
    while first < blocks:
        limit = (first // width + 1) * width
        end = ends.get(first) or next((i for i in range(first + 1, limit) if i in ends), limit)
        yield np.arange(first, end)
        first = end


def _merged(first: list[Tally], second: list[Tally]) -> list[Tally]:
    return [a.merged(b) for a, b in zip(first, second, strict=True)]


def _joined(tallies: list[Tally]) -> list[Tally]:
    return [tally.joined() for tally in tallies]


def _most_threads() -> int:
    return jax.local_device_count() if on_accelerator() else cores()


def _bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
