"""The compiled steps of an optax transform, on a tile of runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from onepass_jax.core.one_kernel import in_one_kernel
from onepass_jax.core.runs_last import (
    Value,
    for_each_run,
    is_value,
    map_runs,
    run_by_run,
    shared,
    varying,
)
from onepass_jax.methods.method import Method, as_method
from onepass_jax.studies.engine import one_run
from onepass_jax.studies.engine.one_run import Objective

# Makes the method from its hyperparameters. It is `jit`'s static argument, so a sweep compiles
# once. A user's must be pinned first, as equal ones share their programs.
Build = Callable[..., Any]

_UNROLLED_STEPS = 4  # in each turn of an accelerator's loop; more would take longer to compile
_LARGE_MATRIX = 4096  # entries of one run's; with more, its products are faster on their own


class FixedMethod(NamedTuple):
    """A `Build` with no hyperparameters, equal to any other of the same transform."""

    init: Any
    update: Any
    takes_keywords: bool
    estimate: Any

    @classmethod
    def of(cls, method: Method) -> "FixedMethod":
        tx = method.transform
        takes_keywords = isinstance(tx, optax.GradientTransformationExtraArgs)
        return cls(tx.init, tx.update, takes_keywords, method.estimate)

    def __call__(self, *_: Any, **__: Any) -> Method:
        plain, rich = optax.GradientTransformation, optax.GradientTransformationExtraArgs
        kind = rich if self.takes_keywords else plain
        return Method(kind(self.init, self.update), estimate=self.estimate)


def begin(
    build: Build, settings: Any, objective: Objective, start: Any, block: Any, ids: Any
) -> Any:
    """The first (params, state) of the runs `ids`, from flat starts (d, runs) or from `init`."""
    runs = len(ids)
    tx = as_method(build(**settings)).transform
    flat, unravel = ravel_pytree(objective.init)

    def initial(flat: jax.Array, run: jax.Array) -> Any:
        with jax.default_matmul_precision("highest"):
            return one_run.start(tx, unravel(flat), run)

    origin = shared(flat) if start is None else varying(start.astype(flat.dtype))
    carry = map_runs(initial, runs, origin, varying(ids))
    # Whatever never comes to differ between runs, such as a step counter, is kept only once.
    while True:
        after = _step(tx, objective, carry, block, 0)
        widened = jax.tree.map(lambda x, y: _widen(x, y, runs), carry, after, is_leaf=is_value)
        if _varying(widened) == _varying(carry):
            return widened
        carry = widened


def advance(
    build: Build, settings: Any, objective: Objective, carry: Any, block: Any, first: Any, last: Any
) -> Any:
    """Take the steps `first` to `last` (excluded) of a block."""
    tx = as_method(build(**settings)).transform

    def steps(objective: Objective, carry: Any, block: Any, first: Any, last: Any) -> Any:
        body = functools.partial(_next_carry, tx, objective, block)
        return jax.lax.fori_loop(first, last, body, carry)

    if not any(map(_is_large_matrix, jax.tree.leaves(carry, is_leaf=is_value))):
        return in_one_kernel(steps, objective, carry, block, first, last)

    def steps_of_one_run(carry: Any, own_block: Any) -> Any:
        def body(index: jax.Array, old: Any) -> Any:
            batch = jax.tree.map(lambda x: jnp.moveaxis(x[..., index, :], -1, 0), own_block)
            with jax.default_matmul_precision("highest"):
                new = one_run.step(tx, objective, old[0], old[1], batch)
            return jax.tree.map(_in_dtype_of, new, old)

        return jax.lax.fori_loop(first, last, body, carry)

    return run_by_run(steps_of_one_run, _runs(block), carry, varying(block))


def advance_fixed(
    build: Build,
    settings: Any,
    objective: Objective,
    carry: Any,
    block: Any,
    first: Any,
    last: Any,
    length: int,
) -> Any:
    """As `advance`, in a loop of exactly `length` steps. Those from `last` on are discarded.

    XLA runs a GPU's loops from the host. Unless the number of turns is a constant, the host waits
    for the device at every turn, to read whether the loop goes on.
    """
    tx = as_method(build(**settings)).transform

    def body(offset: jax.Array, old: Any) -> Any:
        new = _next_carry(tx, objective, block, jnp.minimum(first + offset, last - 1), old)
        return jax.tree.map(functools.partial(jax.lax.select, first + offset < last), new, old)

    return jax.lax.fori_loop(0, length, body, carry, unroll=_UNROLLED_STEPS)


def observe(
    build: Build, settings: Any, carry: Any, runs: int, level: float
) -> dict[str, jax.Array]:
    """What is recorded of each run, as arrays of shape (runs, d)."""
    of_one_run = functools.partial(one_run.observe, as_method(build(**settings)), level)
    with jax.default_matmul_precision("highest"):
        seen = for_each_run(map_runs(of_one_run, runs, *carry), runs)
    return jax.tree.map(jnp.transpose, seen)


def _next_carry(tx: Any, objective: Objective, block: Any, index: Any, old: Any) -> Any:
    new = _step(tx, objective, old, block, index)
    return jax.tree.map(lambda x, y: _widen(x, y, _runs(block)), new, old, is_leaf=is_value)


def _step(tx: Any, objective: Objective, carry: Any, block: Any, index: Any) -> Any:
    def batch_of(leaf: jax.Array) -> jax.Array:
        return jnp.moveaxis(jax.lax.dynamic_index_in_dim(leaf, index, leaf.ndim - 3, False), -2, 0)

    of_one_run = functools.partial(one_run.step, tx, objective)
    with jax.default_matmul_precision("highest"):
        return map_runs(of_one_run, _runs(block), *carry, varying(jax.tree.map(batch_of, block)))


def _widen(value: Value, other: Value, runs: int) -> Value:
    """`value`, in the dtype of `other`, and for each run if either is."""
    varies = value.varies or other.varies
    array = jnp.asarray(value.for_each_run(runs) if varies else value.array)
    return Value(_in_dtype_of(array, other.array), varies)


def _in_dtype_of(array: jax.Array, other: jax.Array) -> jax.Array:
    if jnp.issubdtype(jnp.asarray(array).dtype, jax.dtypes.extended):
        return array
    return jax.lax.convert_element_type(array, jnp.result_type(other))


def _is_large_matrix(value: Value) -> bool:
    *shape, runs = value.array.shape if value.varies else (1,)
    return len(shape) > 1 and min(shape) > 1 and value.array.size > _LARGE_MATRIX * runs


def _varying(carry: Any) -> list[bool]:
    return [value.varies for value in jax.tree.leaves(carry, is_leaf=is_value)]


def _runs(block: Any) -> int:
    return jax.tree.leaves(block)[0].shape[-1]
