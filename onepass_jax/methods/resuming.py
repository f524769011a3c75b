"""A method that goes on from a checkpoint's optimiser state."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.methods.entries import Entry
from onepass_jax.methods.method import Factory, Method, as_method
from onepass_jax.transforms.keywords import with_keywords

_GAINS = (optax.EmptyState, optax.ScaleByScheduleState)  # of a constant gain, and of a schedule


def resumed(method: optax.GradientTransformation | Method, state: optax.OptState | None) -> Method:
    """The method, with `state` in place of what its `init` gives.

    A schedule in the state goes on from its count. One that replaces a constant gain starts at 0.
    """
    method = as_method(method)
    if state is None:
        return method
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(state) if _is_real(x)):
        raise InputError("state holds NaN or infinity. Go on from an earlier checkpoint.")
    tx = with_keywords(method.transform)
    transform = tx._replace(init=lambda params: _grafted(tx.init(params), state))
    return dataclasses.replace(method, transform=transform, exact=None)


def resumed_factory(factory: Factory, state: optax.OptState | None) -> Factory:
    """As `resumed`, for each method that the factory makes."""
    return factory if state is None else lambda **settings: resumed(factory(**settings), state)


def resumed_entries(entries: list[Entry], state: optax.OptState | None) -> list[Entry]:
    """As `resumed`. The settings of a sweep still share one factory."""
    if state is None:
        return entries
    factories = {id(x.factory): x.factory and resumed_factory(x.factory, state) for x in entries}

    def of_one(entry: Entry) -> Entry:
        if isinstance(entry.given, str):
            raise InputError(f"state= needs the transform that it belongs to, not {entry.given!r}.")
        given = resumed(entry.given, state)
        return entry._replace(given=given, factory=factories[id(entry.factory)])

    return [of_one(entry) for entry in entries]


def _is_real(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _grafted(fresh: optax.OptState, given: optax.OptState) -> optax.OptState:
    def is_gain(node: PyTree) -> bool:
        return isinstance(node, _GAINS)

    def part(own: PyTree, other: PyTree) -> PyTree:
        if is_gain(own) and is_gain(other):
            return jax.tree.map(part, own, other) if type(own) is type(other) else own
        if is_gain(own) or jnp.shape(own) != np.shape(other):
            raise ValueError("another shape")
        return jnp.asarray(other, jnp.result_type(own))

    try:
        return jax.tree.map(part, fresh, given, is_leaf=is_gain)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"state does not belong to this optimiser and these parameters. It holds "
            f"{_outline(given)}, and the optimiser keeps {_outline(fresh)}. Pass the state of the "
            "same optimiser, whose gain alone may differ, or leave it out for a fresh one."
        ) from error


def _outline(state: optax.OptState) -> str:
    parts = jax.tree.leaves(state, is_leaf=lambda node: type(node) is not tuple)
    numbers = sum(np.size(leaf) for leaf in jax.tree.leaves(state))
    return f"{numbers:,} numbers in {', '.join(type(part).__name__ for part in parts)}"
