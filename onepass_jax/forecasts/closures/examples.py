"""The examples on which a forecast runs its paths and its fits."""

import math

import jax
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.problems import Problem
from onepass_jax.theory.derivatives import count_rows


def drawn(problem: Problem, shape: tuple[int, ...], index: int) -> PyTree:
    """Independent examples, with these leading axes. Each `index` gives another sample."""
    count, table = math.prod(shape), problem.source.rows
    if table is None:
        rows = problem.examples(count, index)
    else:  # NumPy picks rows faster than a sampler does, and compiles nothing
        chosen = np.random.default_rng(index).integers(count_rows(table), size=count)
        rows = jax.tree.map(lambda leaf: np.take(np.asarray(leaf), chosen, axis=0), table)
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), rows)
