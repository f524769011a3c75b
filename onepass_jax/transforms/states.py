"""Looking inside a nested optimiser state: its parts of some kind, and its random keys."""

import collections
import contextlib
import sys
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError

State = TypeVar("State")

_RAW_KEY_LENGTH = 2  # `jax.random.PRNGKey` gives two uint32


def find_states(state: optax.OptState, kind: type[State] | tuple[type[State], ...]) -> list[State]:
    """The outermost states of this kind in a nested optimiser state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def require_last_in_chains(state: optax.OptState, kind: type, name: str) -> None:
    """Refuse a wrapper of iterates that a later link of a chain follows, as it saw other iterates.

    Links that each have a mask are taken to move different parameters.
    """

    def is_chain(node: object) -> bool:
        return type(node) in (tuple, collections.OrderedDict)  # the second is of `named_chain`

    for chain in filter(is_chain, jax.tree.leaves(state, is_leaf=is_chain)):
        links = list(chain.values() if isinstance(chain, dict) else chain)
        for i, link in enumerate(links):
            later = [each for each in links[i + 1 :] if isinstance(each, tuple) or is_chain(each)]
            are_apart = all(isinstance(each, optax.MaskedState) for each in [link, *later])
            if later and not are_apart and find_states(link, kind):
                raise InputError(
                    f"Other links follow {name} in a chain, so it has not seen the true iterates. "
                    "Put it around the whole chain. If those links change no update, read only "
                    "its own part of the state, such as state[0]."
                )
            require_last_in_chains(link, kind, name)


def unboxed(tree: PyTree) -> PyTree:
    """`tree` without Flax NNX's variables, whose types differ between a model and its optimiser."""
    nnx = sys.modules.get("flax.nnx")  # a program that has not loaded it holds no such variable
    if nnx is None:
        return tree

    def content(node: Any) -> Any:
        is_box = isinstance(node, nnx.Variable)
        return jax.tree.leaves(node, is_leaf=lambda x: x is not node)[0] if is_box else node

    return jax.tree.map(content, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def shaped_like(params: optax.Params, kept: optax.Params) -> optax.Params:
    """A state's copy of the parameters, unflattened, and with a hole at each masked leaf."""
    flat, unravel = ravel_pytree(params)
    if isinstance(kept, jax.Array) and not isinstance(params, jax.Array):
        if kept.size != flat.size:
            raise InputError(
                "optax.flatten inside a mask hides which parameters an optimiser owns. "
                "Leave out one of the two."
            )
        return unravel(kept.ravel().astype(flat.dtype))

    def restore(part: Any, own: Any) -> Any:
        if is_masked(part):  # a mask may hide a whole subtree
            return jax.tree.map(lambda _: optax.MaskedNode(), own)
        return jnp.reshape(part, jnp.shape(own))

    return jax.tree.map(restore, kept, params, is_leaf=is_masked)


def with_own_keys(
    tx: optax.GradientTransformation, params: optax.Params, state: optax.OptState, number: jax.Array
) -> optax.OptState:
    """The first state of `tx`, with `number` folded into each of its keys, typed or old-style."""

    def fold(key: jax.Array, axes: int) -> jax.Array:
        if axes == 0:
            return jax.random.fold_in(key, number)
        return jax.vmap(lambda each: fold(each, axes - 1))(key)

    leaves, structure = jax.tree.flatten(state)
    for i, is_raw_key in enumerate(_raw_keys(tx, params, leaves)):
        leaf = leaves[i]
        if is_raw_key:
            leaves[i] = fold(leaf, leaf.ndim - 1)
        elif isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[i] = fold(leaf, leaf.ndim)
    return jax.tree.unflatten(structure, leaves)


def _raw_keys(
    tx: optax.GradientTransformation, params: optax.Params, leaves: list[Any]
) -> list[bool]:
    """An old-style key looks like a counter for two parameters, but does not grow with them."""
    found = [_looks_like_raw_key(leaf) for leaf in leaves]
    if any(found):
        larger = jax.tree.map(lambda leaf: jnp.pad(jnp.asarray(leaf), 1), params)
        with contextlib.suppress(TypeError, ValueError):  # it was built for one size only
            others = jax.tree.leaves(jax.eval_shape(tx.init, larger))
            found = [was and _looks_like_raw_key(x) for was, x in zip(found, others, strict=True)]
    return found


def _looks_like_raw_key(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return False
    return leaf.dtype == np.uint32 and leaf.shape[-1:] == (_RAW_KEY_LENGTH,)
