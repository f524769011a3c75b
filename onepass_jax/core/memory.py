"""Large arrays: refuse at once what cannot fit in memory, and share out the waits for the rest."""

import math
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from onepass_jax.core.errors import InputError

T = TypeVar("T")

_PIECE_BYTES, _MOST_PIECES = 2**24, 4

_ASSUMED_BYTES = 16 * 2**30  # where the system does not say


def physical_memory() -> int:
    """This machine's memory, in bytes."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_BYTES


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Raise if `what`, which takes `needed` bytes, is larger than the machine's memory."""
    if needed > physical_memory():
        raise InputError(
            f"{what} would take {needed / 2**30:,.0f} GiB, and this machine has "
            f"{physical_memory() / 2**30:,.0f} GiB of memory. {remedy}"
        )


def in_pieces(work: Callable[[slice], T], array: np.ndarray) -> list[T]:
    """`work` on slices that cover `array`'s first axis, on several threads if it is large.

    One core cannot draw all the bandwidth of the memory, and least of all of pages not yet used.
    """
    pieces = min(array.nbytes // _PIECE_BYTES, _MOST_PIECES, os.cpu_count() or 1)
    if pieces < 2:
        return [work(slice(None))]
    edges = np.linspace(0, len(array), pieces + 1).astype(int).tolist()
    with ThreadPoolExecutor(pieces, "onepass-memory") as pool:
        return list(pool.map(work, map(slice, edges, edges[1:])))


def touched(zeros: np.ndarray) -> np.ndarray:
    """New zeros, once the system has given them their pages, which it does only at first use."""
    flat = zeros.reshape(-1)
    in_pieces(lambda part: flat[part][:: mmap.PAGESIZE // flat.itemsize].fill(0), flat)
    return zeros


def reserve(shape: tuple[int, ...]) -> Future[np.ndarray] | None:
    """Float64 zeros that get their pages in the background; None if they are too few to matter."""
    if 8 * math.prod(shape) < 2 * _PIECE_BYTES:
        return None
    pool = ThreadPoolExecutor(1, "onepass-memory")
    future = pool.submit(np.full, shape, 0.0)
    pool.shutdown(wait=False)
    return future
