"""The compiled steps of an optax transform, on a tile of runs."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from onepass_jax.core.errors import InputError
from onepass_jax.inference.intervals import IntervalState, conf_int
from onepass_jax.problems import Problem
from onepass_jax.studies.method import Method, as_method
from onepass_jax.studies.runs_last import Value, for_each_run, is_value, map_runs, shared, varying
from onepass_jax.transforms.averaging import estimate_of, find_states

# Makes the method from its hyperparameters. It is `jit`'s static argument, so a sweep, or a study
# that is repeated, compiles once.
Build = Callable[..., Any]


# Optax's line searches refuse a keyword that is not their own unless `value_fn` names it.
_SIGNATURE = inspect.signature(lambda w, obj_fn, grad_fn, example, batch_size, curvature, l2: None)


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


class Objective(NamedTuple):
    """What a step needs of the problem, as a pytree."""

    init: Any
    loss: Any
    curvature: Any
    l2: Any

    @classmethod
    def of(cls, problem: Problem) -> "Objective":
        return cls(problem.init, problem.loss, problem._structure.curvature, problem._structure.l2)


def begin(
    build: Build, settings: Any, objective: Objective, start: Any, block: Any, ids: Any
) -> Any:
    """The first (params, state) of the runs `ids`, from flat starts (d, runs) or from `init`."""
    runs = len(ids)
    tx = as_method(build(**settings)).transform
    flat, unravel = ravel_pytree(objective.init)

    def initial(flat: jax.Array, run: jax.Array) -> Any:
        params = unravel(flat)
        return params, jax.tree.map(lambda leaf: _own_key(leaf, run), tx.init(params))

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
    tx, runs = as_method(build(**settings)).transform, _runs(block)

    def body(index: jax.Array, old: Any) -> Any:
        new = _step(tx, objective, old, block, index)
        return jax.tree.map(lambda x, y: _widen(x, y, runs), new, old, is_leaf=is_value)

    return jax.lax.fori_loop(first, last, body, carry)


def observe(
    build: Build, settings: Any, carry: Any, runs: int, level: float
) -> dict[str, jax.Array]:
    """What is recorded of each run, as arrays of shape (d, runs)."""
    read_out = as_method(build(**settings)).estimate or estimate_of

    def of_one_run(params: Any, state: Any) -> dict[str, jax.Array]:
        estimate = read_out(state, params)
        if jax.tree.map(jnp.shape, estimate) != jax.tree.map(jnp.shape, params):
            raise InputError(
                "estimate(state, params) must return a pytree like the parameters, but its "
                f"shapes are {jax.tree.map(jnp.shape, estimate)}. Note the order of its arguments."
            )
        seen = {"estimate": estimate}
        if find_states(state, IntervalState):
            seen |= conf_int(state, level)._asdict()
        return {name: ravel_pytree(tree)[0] for name, tree in seen.items()}

    return for_each_run(map_runs(of_one_run, runs, *carry), runs)


def _step(tx: Any, objective: Objective, carry: Any, block: Any, index: Any) -> Any:
    def of_one_run(params: Any, state: Any, batch: Any) -> Any:
        def value_fn(w: Any, **_: Any) -> jax.Array:
            return jnp.mean(_each_example(objective.loss, w, batch))

        value, grads = jax.value_and_grad(value_fn)(params)
        # Every keyword that optax or this library gives a meaning. Unused ones compile to nothing.
        keywords = {
            "value": value,
            "grad": grads,
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": lambda w, _: jax.grad(value_fn)(w),
            "example": batch,
            "batch_size": len(jax.tree.leaves(batch)[0]),
        }
        if objective.curvature is not None:
            keywords["curvature"] = _each_example(objective.curvature, params, batch)
            keywords["l2"] = objective.l2
        value_fn.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **keywords)
        return optax.apply_updates(params, updates), state

    def batch_of(leaf: jax.Array) -> jax.Array:
        return jnp.moveaxis(jax.lax.dynamic_index_in_dim(leaf, index, leaf.ndim - 3, False), -2, 0)

    with jax.default_matmul_precision("highest"):
        return map_runs(of_one_run, _runs(block), *carry, varying(jax.tree.map(batch_of, block)))


def _each_example(function: Callable[[Any, Any], Any], params: Any, batch: Any) -> Any:
    if len(jax.tree.leaves(batch)[0]) > 1:
        return jax.vmap(function, in_axes=(None, 0))(params, batch)
    return function(params, jax.tree.map(lambda leaf: leaf[0], batch))[None]


def _own_key(leaf: Any, run: jax.Array) -> Any:
    """A random optimiser gets a key for each run, or the runs would not be independent."""
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.fold_in(leaf, run) if is_key and not leaf.ndim else leaf


def _widen(value: Value, other: Value, runs: int) -> Value:
    """`value`, in the dtype of `other`, and for each run if either is."""
    varies = value.varies or other.varies
    array = jnp.asarray(value.for_each_run(runs) if varies else value.array)
    if not jnp.issubdtype(array.dtype, jax.dtypes.extended):
        array = jax.lax.convert_element_type(array, jnp.result_type(other.array))
    return Value(array, varies)


def _varying(carry: Any) -> list[bool]:
    return [value.varies for value in jax.tree.leaves(carry, is_leaf=is_value)]


def _runs(block: Any) -> int:
    return jax.tree.leaves(block)[0].shape[-1]
