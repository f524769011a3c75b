"""Under `jax.distributed`, each process runs a share of the tiles, and all get the whole tally."""

import io
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def my_share(tiles: Sequence[T]) -> Sequence[T]:
    return tiles[jax.process_index() :: jax.process_count()]


def is_first_process() -> bool:
    return jax.process_index() == 0


def gather(tree: T | None, like: T) -> list[T]:
    """Every process's pytree of arrays, less the Nones. Shapes may differ, and float64 survives."""
    buffer = io.BytesIO()
    np.savez(buffer, *jax.tree.leaves(tree), allow_pickle=False)
    mine = np.frombuffer(buffer.getvalue(), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(mine)))
    everyone = multihost_utils.process_allgather(np.pad(mine, (0, lengths.max() - len(mine))))
    found = []
    for data, length in zip(everyone, lengths, strict=True):
        with np.load(io.BytesIO(data[:length].tobytes())) as members:
            leaves = [members[f"arr_{i}"] for i in range(len(members))]
        if leaves:
            found.append(jax.tree.unflatten(jax.tree.structure(like), leaves))
    return found
