"""Passes over rows in a random order that is computed, not stored: a keyed permutation.

A place in the pass is written as two digits, and a Feistel network adds a hash of each to the
other in turn. A result past the last row goes through it again (Black and Rogaway, 2002).
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onepass_jax.core.arrays import PyTree
from onepass_jax.problems.sources.sampling import threefry
from onepass_jax.problems.sources.sequences import ExampleSequence
from onepass_jax.theory.derivatives import count_rows

_ROUND_PAIRS = 6
_SMALLEST_BASE = 4  # of a digit; smaller ones mix too slowly


class _Place(NamedTuple):
    keys: jax.Array
    epoch: jax.Array
    offset: jax.Array


def passes(rows: PyTree, *, reshuffle: bool) -> ExampleSequence:
    """Each run has an order of its own, and with `reshuffle` a new one for each pass."""
    return ExampleSequence(Partial(_begin), Partial(_take, rows, np.uint32(reshuffle)))


def rows_at(rows: PyTree, chosen: jax.Array) -> PyTree:
    """The chosen rows, with the axes of `chosen` last."""
    drawn = range(chosen.ndim)
    return jax.tree.map(
        lambda leaf: jnp.moveaxis(
            jnp.asarray(leaf).at[chosen].get(mode="promise_in_bounds"),
            tuple(drawn),
            tuple(axis - chosen.ndim for axis in drawn),
        ),
        rows,
    )


def permuted(key: tuple[jax.Array, jax.Array], places: jax.Array, size: int) -> jax.Array:
    """Where the permutation of 0, ..., size − 1 that has these two words of key sends `places`."""
    high = max(_SMALLEST_BASE, math.isqrt(size - 1) + 1)
    network = functools.partial(_feistel, key, high, max(_SMALLEST_BASE, -(-size // high)))
    return jax.lax.while_loop(
        lambda found: jnp.any(found >= size),
        lambda found: jnp.where(found >= size, network(found), found),
        network(places),
    )


def _begin(keys: jax.Array) -> _Place:
    return _Place(keys, jnp.uint32(0), jnp.uint32(0))


def _take(rows: PyTree, reshuffle: jax.Array, state: _Place, count: int) -> tuple[PyTree, _Place]:
    size = count_rows(rows)
    ahead, places = jnp.divmod(state.offset + jnp.arange(count + 1, dtype=jnp.uint32), size)
    epochs = state.epoch + reshuffle * ahead
    key = threefry(state.keys, jnp.uint32(0), epochs[:-1, None])
    chosen = permuted(key, places[:-1, None], size).astype(jnp.int32)
    return rows_at(rows, chosen), _Place(state.keys, epochs[-1], places[-1])


def _feistel(key: tuple[jax.Array, jax.Array], high: int, low: int, places: jax.Array) -> jax.Array:
    def plus_hash(digit: jax.Array, base: int, other: jax.Array, turn: int) -> jax.Array:
        total = digit + ((_mixed(key, other + (turn << 16)) >> 16) * base >> 16)
        return jnp.where(total >= base, total - base, total)

    left, right = jnp.divmod(places, low)
    for pair in range(_ROUND_PAIRS):
        left = plus_hash(left, high, right, 2 * pair)
        right = plus_hash(right, low, left, 2 * pair + 1)
    return left * low + right


def _mixed(key: tuple[jax.Array, jax.Array], word: jax.Array) -> jax.Array:
    """Two rounds of multiplying and shifting, with the constants of MurmurHash3's finaliser."""
    word = (word ^ key[0]) * np.uint32(0x85EBCA6B)
    word = ((word ^ word >> 15) + key[1]) * np.uint32(0xC2B2AE35)
    return (word ^ word >> 13) * np.uint32(0x85EBCA6B)
