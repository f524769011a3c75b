"""How a problem follows the user's functions, which may compute something else at each call.

A snapshot is the same problem with its functions pinned to what they compute now. It owns the w*,
H and G that were found for them, and is replaced when a fresh trace shows that they have changed.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from onepass_jax.core import tracing
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.theory.derivatives import as_partial

Snapshot = TypeVar("Snapshot")
Function = Callable[..., Any]

# A sampler that tosses a NumPy coin gives the same trace by chance once in 2,048 such checks.
_FIRST_TRACES = 12
_DRAWING = ("sample", "sample_block", "start", "transition")
_FIRST_GUESS_ROWS = 100  # the fewest that a standard warm start takes


class Follower(Generic[Snapshot]):
    """Makes a problem's snapshots, and keeps the latest.

    Args:
        functions: The user's functions, by the name of their argument of `Problem`.
        make: Takes the pinned functions by those names, and returns the snapshot.
        shapes: Gives the shapes of the parameters and of one example, in JAX's present mode.
        given: The names of the arguments that state w*, H or G, and so cannot follow a change.
    """

    def __init__(
        self,
        functions: Mapping[str, Function],
        make: Callable[..., Snapshot],
        shapes: Callable[[], tuple[PyTree, PyTree]],
        given: tuple[str, ...] = (),
    ) -> None:
        self._functions, self._make, self._shapes, self._given = functions, make, shapes, given
        # By whether JAX is in float64 mode, in which the same functions have other traces.
        self._latest: dict[str, tuple[dict[str, str], Snapshot]] = {}
        self.snapshot(_FIRST_TRACES)

    def snapshot(self, traces_of_samplers: int = 2) -> Snapshot:
        pinned, digests, shapes = {}, {}, self._shapes()
        for name, function in self._functions.items():
            times = traces_of_samplers if name in _DRAWING else 2
            pinned[name], digests[name] = self._pinned(name, function, shapes, times)
        precision = "float64" if jax.enable_x64.value else "float32"
        before, snapshot = self._latest.get(precision, (digests, None))
        changed = [name for name in digests if digests[name] != before[name]]
        if self._given and (stale := set(changed) - {"fisher", "first_guess"}):
            raise InputError(
                f"The problem's {' and '.join(sorted(stale))} now computes something else than "
                "when it was made, as a global or an array that it reads has changed. So the "
                f"{' and '.join(self._given)} that it was given may not hold. Make it anew."
            )
        if snapshot is None or changed:
            # Copies, so that the snapshot's arrays stay those that its truth was found for.
            snapshot = self._make(**jax.tree.map(_copied, pinned))
            self._latest[precision] = digests, snapshot
        return snapshot

    def _pinned(
        self, name: str, function: Function, shapes: tuple[PyTree, PyTree], times: int
    ) -> tuple[Partial, str]:
        """Arrays that a `Partial` binds stay arguments, so that new values compile nothing."""
        bound, structure = jax.tree.flatten(as_partial(function))

        def call(bound: list[PyTree], *arguments: PyTree) -> PyTree:
            return jax.tree.unflatten(structure, bound)(*arguments)

        def use(bound: list[PyTree], key: jax.Array, params: PyTree, example: PyTree) -> PyTree:
            return self._use(name, Partial(call, bound), key, params, example)

        key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
        inputs = bound, key, *shapes
        with jax.default_matmul_precision("highest"):  # as in a study, whatever is set around
            traced = tracing.repeatable_trace(f"The problem's {name}", use, *inputs, times=times)
        return Partial(tracing.pin(call, traced, name), bound), tracing.digest(traced.digest, bound)

    def _use(
        self, name: str, function: Function, key: jax.Array, params: PyTree, example: PyTree
    ) -> PyTree:
        """Call the function as a study does, so that its trace shows all that a study uses."""
        match name:
            case "loss":
                return jax.value_and_grad(function)(params, example)
            case "network":
                batch = jax.tree.map(lambda leaf: jax.numpy.stack([leaf, leaf]), example)
                return jax.value_and_grad(lambda w: function(w, batch)[1].sum())(params)
            case "direction":
                return function(params, example)
            case "sample_block":
                return function(key, (2, 3))
            case "transition":  # twice, as a first state may be of another type than the later ones
                return function(key, function(key, self._functions["start"](key))[1])
            case "fisher":
                return function(params)
            case "first_guess":
                rows = jax.vmap(lambda: example, axis_size=_FIRST_GUESS_ROWS)()
                return function(rows)
        return function(key)


def _copied(leaf: PyTree) -> PyTree:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
