"""Moving chunks from a file to a learner: threads, the shuffle buffer, and a check of the order."""

import collections
import math
import numbers
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from onepass_jax.core.errors import InputError

T = TypeVar("T")

DEFAULT_MEMORY = 256  # MiB of parsed rows that are held for shuffling

_CHUNKS_IN_MEMORY = 16  # a chunk is copied a few times on its way, so it is a small share
_PIECES_IN_CHUNK = 64  # so that a shuffled chunk draws on many places in the data
_MAX_PIECE_BYTES = 2**19  # so that a piece is parsed within a core's cache
_MAX_WORKERS = 4  # each holds two pieces in memory, and one learner takes all that they parse
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def sizes(memory: float) -> tuple[int, int, int]:
    """The bytes of the buffer, of a chunk and of a piece, for `memory` MiB."""
    if not (isinstance(memory, numbers.Real) and 0 < memory < math.inf):
        raise InputError(f"memory must be a positive number of MiB, but is {memory!r}.")
    buffer = int(memory * 2**20)
    chunk = max(1, buffer // _CHUNKS_IN_MEMORY)
    return buffer, chunk, min(max(chunk // _PIECES_IN_CHUNK, 256), _MAX_PIECE_BYTES)


def run_in_order(tasks: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
    """The tasks' results in their order, computed a few ahead on several threads."""
    workers = min(_MAX_WORKERS, os.cpu_count() or 1)
    with ThreadPoolExecutor(workers, "onepass-parse") as pool:
        running: collections.deque = collections.deque()
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def spread_order(count: int, rng: np.random.Generator) -> np.ndarray:
    """An order of the parts of a file in which every run of them is spread evenly over the file.

    So each chunk of a file sorted by label holds each label in nearly its true share, which a
    uniformly random order would not ensure.
    """
    points = (rng.random() + _GOLDEN_RATIO * np.arange(count)) % 1
    return np.argsort(np.argsort(points))


def batches(
    items: Iterable[T],
    size_of: Callable[[T], int],
    *,
    size: int,
    buffer: int,
    rng: np.random.Generator | None = None,
) -> Iterator[list[T]]:
    """Group items into batches of about `size`, drawn from a buffer: at random, if given `rng`.

    The last batch takes what would be a small, and so unrepresentative, one after it.
    """
    pool: list[T] = []
    held = 0

    def draw() -> list[T]:
        nonlocal held
        batch, floor = [], held - size
        while pool and held > floor:
            batch.append(pool.pop(0 if rng is None else int(rng.integers(len(pool)))))
            held -= size_of(batch[-1])
        return batch

    for item in items:
        pool.append(item)
        held += size_of(item)
        while held > max(buffer, 1.5 * size):
            yield draw()
    while held > 1.5 * size:
        yield draw()
    if pool:
        yield pool


class OrderCheck:
    """Whether the labels differ between chunks far more than in a random order."""

    _EXPLAINED_VARIANCE = 0.03  # by the chunks: about 0 in a random order, and 1 if sorted

    def __init__(self) -> None:
        self._pivot: float | str | None = None
        self._counts: list[tuple[int, int, int]] = []

    def add(self, y: np.ndarray) -> None:
        if self._pivot is None:
            self._pivot = np.sort(y[:1001])[len(y[:1001]) // 2]
        below, above = np.count_nonzero(y < self._pivot), np.count_nonzero(y > self._pivot)
        self._counts.append((len(y), int(below), int(above)))

    @property
    def looks_ordered(self) -> bool:
        """A χ² test of the shares below and above a typical label, which must also be large."""
        rows, *sides = np.array(self._counts, float).reshape(-1, 3).T
        freedom = len(rows) - 1
        for side in sides if freedom > 0 else ():
            share = side.sum() / rows.sum()
            if 0 < share < 1:
                excess = np.sum((side - share * rows) ** 2 / rows) / (share * (1 - share)) - freedom
                if excess > max(self._EXPLAINED_VARIANCE * rows.sum(), 10 * np.sqrt(2 * freedom)):
                    return True
        return False
