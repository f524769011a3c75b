"""Runs a study's lanes, a tile of runs at a time: compiled within a block, Python between blocks.

Each tile goes from the first step to the last and is then reduced to sums, so memory grows
neither with the steps nor, but for the final estimates, with the runs.
"""

import bisect
import concurrent.futures
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from onepass_jax.core.memory import require_memory
from onepass_jax.core.progress import progress_bar
from onepass_jax.problems import Problem
from onepass_jax.problems.population import Truth
from onepass_jax.studies.draws import RUNS_PER_BLOCK, Draws, Segment
from onepass_jax.studies.lanes import Lane, Observation, Tile
from onepass_jax.studies.statistics import Tally
from onepass_jax.studies.stepping import Objective


def run_lanes(
    problem: Problem,
    truth: Truth,
    lanes: Sequence[Lane],
    draws: Draws,
    *,
    runs: int,
    progress: bool | None,
) -> list[Tally]:
    """A tally of all the runs for each lane."""
    sample_block, key, objective = jax.device_put(
        (draws.sample_block, draws.key, Objective.of(problem))
    )
    draws = draws._replace(sample_block=sample_block, key=key)
    tiles = [
        Tile(draws._replace(run_blocks=np.arange(index, index + 1)), objective)
        for index in range(math.ceil(runs / RUNS_PER_BLOCK))
    ]
    threads = _safe_threads(problem, lanes, tiles[0])
    horizon = max(lane.record_steps[-1] for lane in lanes)
    bar = progress_bar(runs * horizon, description=problem.name, unit=" steps", show=progress)
    stop, lock, x64 = threading.Event(), threading.Lock(), jax.config.jax_enable_x64

    def work(tile: Tile) -> list[Tally]:
        counted = min(tile.draws.runs, runs - tile.draws.first_run)  # the last tile is padded

        def report(steps: int) -> None:
            if stop.is_set():
                raise concurrent.futures.CancelledError
            with lock:
                bar.update(counted * steps)

        with jax.enable_x64(x64):  # the setting may be local to the caller's thread
            observed = run_tile(tile, lanes, report)
        return [Tally.of(records, counted, truth) for records in observed]

    with bar, concurrent.futures.ThreadPoolExecutor(threads) as pool:
        try:
            # Merged in the tiles' order, so that the sums do not depend on which ends first.
            tallies = pool.map(work, tiles)
            total = next(tallies)
            for more in tallies:
                total = [a.merged(b) for a, b in zip(total, more, strict=True)]
            return total
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def run_tile(
    tile: Tile, lanes: Sequence[Lane], report: Callable[[int], None]
) -> list[list[Observation]]:
    """Take every lane to its horizon, drawing each block once for them all."""
    states = [lane.begin(tile) for lane in lanes]
    observed: list[list[Observation]] = [[] for _ in lanes]
    horizon, length = max(lane.record_steps[-1] for lane in lanes), tile.draws.block_steps
    for offset in range(0, horizon, length):
        block = tile.draws.block(offset // length)
        for i, lane in enumerate(lanes):
            step, end = max(offset, lane.first_step), min(offset + length, lane.record_steps[-1])
            while step < end:
                next_record = lane.record_steps[bisect.bisect_right(lane.record_steps, step)]
                pause = min(end, next_record)
                states[i] = lane.advance(
                    tile, states[i], Segment(block, step - offset, pause - offset)
                )
                if pause == next_record:
                    observed[i].append(lane.observe(tile, states[i], pause))
                step = pause
        jax.block_until_ready(block)  # or Python would queue blocks without bound
        report(min(length, horizon - offset))
    return observed


def _safe_threads(problem: Problem, lanes: Sequence[Lane], tile: Tile) -> int:
    """How many tiles to work on at once. Raises if they cannot fit in memory."""
    states, programs = zip(*(lane.lower(tile) for lane in lanes), strict=True)
    for program in programs:
        program.compile()  # once, here, and not in each thread
    # Two threads in batched LAPACK calls can deadlock (seen on jax 0.10.2).
    uses_lapack = any("lapack" in program.as_text() for program in programs)
    threads = 1 if uses_lapack else _cores()
    state_bytes = sum(_bytes(leaf) for leaf in jax.tree.leaves(states))
    record_bytes = 8 * problem.size**2 * sum(len(lane.record_steps) for lane in lanes)
    require_memory(
        (3 * state_bytes + 2 * record_bytes) * threads,
        f"A study of {problem.size:,} parameters with these methods",
        "Study fewer methods at once, or pass diagonal=True to the preconditioners.",
    )
    return threads


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
