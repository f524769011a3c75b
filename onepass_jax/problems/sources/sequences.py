"""A run's examples in order. They depend on the run's key and their position, and on nothing else.

So they are the same for any batch size, however they are cut into blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.problems.sources.sampling import threefry, with_unrolled_hash
from onepass_jax.theory.derivatives import as_partial

Start = Callable[[jax.Array], PyTree]
Transition = Callable[[jax.Array, PyTree], tuple[PyTree, PyTree]]

_BEFORE_THE_FIRST = np.uint32(2**32 - 1)


class ExampleSequence(NamedTuple):
    """Two functions, for many runs at once. It is a pytree.

    Attributes:
        begin: From the runs' keys, as two words in an array (2, runs), to their first state.
        take: `take(state, count)` gives arrays that end in (count, runs), and the next state.
    """

    begin: Callable[[jax.Array], PyTree]
    take: Callable[[PyTree, int], tuple[PyTree, PyTree]]


def begin(sequence: ExampleSequence, key: jax.Array, runs: jax.Array) -> PyTree:
    """The first state of the runs with these numbers."""
    words = threefry(jax.random.key_data(key), jnp.uint32(0), runs.astype(jnp.uint32))
    with jax.default_matmul_precision("highest"):
        return sequence.begin(jnp.stack(words))


def take(sequence: ExampleSequence, state: PyTree, count: int) -> tuple[PyTree, PyTree]:
    with jax.default_matmul_precision("highest"):  # a GPU or TPU would keep three digits
        return sequence.take(state, count)


class _ChainState(NamedTuple):
    keys: jax.Array
    high: jax.Array  # the two words of the next example's position
    low: jax.Array
    own: PyTree  # with the runs first


def chain(start: Start, transition: Transition) -> ExampleSequence:
    """`start(key)` gives a state, and `transition(key, state)` an example and the next state."""
    start, transition = as_partial(start), as_partial(transition)
    return ExampleSequence(Partial(_begin, start, transition), Partial(_take, transition))


def _begin(start: Start, transition: Transition, keys: jax.Array) -> _ChainState:
    def first_state(key: jax.Array) -> PyTree:
        state = jax.tree.map(jnp.asarray, start(key))
        later = _next_state(transition, key, state)
        # A start of 0 may go on as a float, and a compiled loop needs one type.
        return jax.tree.map(lambda x, y: x if _is_key(x) else x.astype(y.dtype), state, later)

    own = jax.vmap(first_state)(_keys_at(keys, _BEFORE_THE_FIRST, _BEFORE_THE_FIRST))
    return _ChainState(keys, jnp.uint32(0), jnp.uint32(0), own)


def _take(transition: Transition, state: _ChainState, count: int) -> tuple[PyTree, _ChainState]:
    low = state.low + jnp.arange(count + 1, dtype=jnp.uint32)
    high = state.high + (low < state.low)

    one_step = with_unrolled_hash(lambda key, own: tuple(transition(key, own)))

    def step(own: PyTree, keys: jax.Array) -> tuple[PyTree, PyTree]:
        examples, own = jax.vmap(one_step, out_axes=(-1, 0))(keys, own)
        return own, examples

    keys = _keys_at(state.keys, high[:-1, None], low[:-1, None])
    own, examples = jax.lax.scan(step, state.own, keys)
    examples = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -2), examples)
    return examples, _ChainState(state.keys, high[-1], low[-1], own)


def _keys_at(keys: jax.Array, high: PyTree, low: PyTree) -> jax.Array:
    words = jnp.stack(threefry(keys, high, low), axis=-1)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _next_state(transition: Transition, key: jax.Array, state: PyTree) -> PyTree:
    """Its shapes and types, which must be those of `state`."""
    found = jax.eval_shape(transition, key, state)
    if not (isinstance(found, tuple | list) and len(found) == 2):
        raise InputError("transition(key, state) must return a pair: (example, next_state).")
    before, after = (jax.tree.map(lambda leaf: leaf.shape, each) for each in (state, found[1]))
    if before != after:
        raise InputError(
            f"start(key) gives a state of shape {before}, and transition one of shape {after}. "
            "They must be alike. Note the order: (example, next_state)."
        )
    return found[1]


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
