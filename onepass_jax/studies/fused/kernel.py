"""A kernel that loads a run's state, takes it through many steps, and stores it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.runs_last import Value, is_value
from onepass_jax.methods.method import as_method
from onepass_jax.studies.engine import one_run
from onepass_jax.studies.engine.one_run import Objective
from onepass_jax.studies.engine.stepping import Build
from onepass_jax.studies.fused import launch
from onepass_jax.studies.fused.statements import (
    Expressions,
    NoScalarFormError,
    Statements,
    c_type,
    check_size,
    each,
)
from onepass_jax.studies.fused.translate import Written, translate

# A lone warp has nothing to do while it waits for memory, so it asks for its examples early.
_PREFETCH_STEPS = 8


class Kernel(NamedTuple):
    """Its arguments are `sizes`, then `inputs`, then an array for each leaf in `changed`.

    `sizes` holds the first step, the last (excluded), and how many steps and runs the examples
    have. So the kernel that was checked on a few runs is the very one that runs them all.
    """

    source: launch.Source
    inputs: list[jax.Array]
    changed: list[int]  # which leaves of the state it writes


def advance(
    build: Build,
    settings: Any,
    objective: Objective,
    carry: Any,
    block: Any,
    first: Any,
    last: Any,
    architecture: str,
) -> Any:
    """As `stepping.advance`. Raises `NoScalarFormError`, while tracing, if there is no kernel."""
    # JAX means to replace this, so only the fused engine may depend on it.
    from jax.experimental.buffer_callback import buffer_callback

    kernel = write(build, settings, objective, carry, block)
    values, structure = jax.tree.flatten(carry, is_leaf=is_value)
    if not kernel.changed:
        return carry
    steps, _, runs = jax.tree.leaves(block)[0].shape[-3:]
    sizes = jnp.array([first, last, steps, runs], jnp.int32)
    callback = launch.callback(kernel.source, architecture, runs)
    outputs = buffer_callback(callback, [values[i].array for i in kernel.changed])
    for i, array in zip(kernel.changed, outputs(sizes, *kernel.inputs), strict=True):
        values[i] = Value(array, values[i].varies)
    return jax.tree.unflatten(structure, values)


def write(build: Build, settings: Any, objective: Objective, carry: Any, block: Any) -> Kernel:
    """The kernel of this method, for arguments as `stepping.advance` takes them."""
    constants = [jnp.asarray(leaf) for leaf in jax.tree.leaves((settings, objective))]
    values, examples = jax.tree.leaves(carry, is_leaf=is_value), jax.tree.leaves(block)
    arrays, code = [value.array for value in values], Statements()
    inputs = {
        f"{kind}{i}": array
        for kind, group in (("constant", constants), ("old", arrays), ("example", examples))
        for i, array in enumerate(group)
        if array.size
    }
    parameters = [f"const {c_type(x.dtype)}* __restrict__ {name}" for name, x in inputs.items()]

    def examples_at(step: str) -> list[Expressions]:
        return [_batch_entries(f"example{i}", x.shape, step) for i, x in enumerate(examples)]

    fixed = [_constant_entries(f"constant{i}", x.shape) for i, x in enumerate(constants)]
    state = [code.copy(_entries(f"old{i}", x), x.array.dtype) for i, x in enumerate(values)]
    # Each step loads the next one's examples, so that it need not wait for its own.
    dtypes = [leaf.dtype for leaf in examples]
    coming = list(map(code.copy, examples_at("min(first, steps - 1)"), dtypes))
    code.lines.append("for (int t = first; t < last; t++) {")
    batch = list(map(code.copy, coming, dtypes))
    code.assign(coming, examples_at("min(t + 1, last - 1)"), dtypes)
    for entries in examples_at(f"min(t + {_PREFETCH_STEPS}, last - 1)"):
        code.lines += [f"PREFETCH(&{entry});" for entry in entries.flat]
    traced = _traced_step(build, (settings, objective), carry, block)
    new = translate(code, traced, [*fixed, *state, *batch])
    # A leaf that the step hands back untouched is never stored, and so takes no registers.
    changed = [i for i in range(len(state)) if not np.array_equal(new[i], state[i])]
    code.assign(
        [state[i] for i in changed], [new[i] for i in changed], [arrays[i].dtype for i in changed]
    )
    code.lines.append("}")
    for i in changed:
        guard = "" if values[i].varies else "if (run == 0) "
        pairs = zip(_entries(f"new{i}", values[i]).flat, state[i].flat, strict=True)
        code.lines += [f"{guard}{target} = {entry};" for target, entry in pairs]
        parameters.append(f"{c_type(arrays[i].dtype)}* __restrict__ new{i}")
    source = launch.Source(", ".join(parameters), "\n".join(code.lines))
    return Kernel(source, list(inputs.values()), changed)


def _traced_step(build: Build, constants: Any, carry: Any, block: Any) -> Any:
    """One run's step, from the leaves of the constants, the state and a batch to the state's."""

    def step(constants: Any, old: Any, batch: Any) -> Any:
        (settings, objective), (params, state) = constants, old
        new = one_run.step(as_method(build(**settings)).transform, objective, params, state, batch)
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), new, old)

    def of_one_run(value: Value) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(_own_shape(value), value.array.dtype)

    def of_one_step(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((leaf.shape[-2], *leaf.shape[:-3]), leaf.dtype)

    old = jax.tree.map(of_one_run, carry, is_leaf=is_value)
    return jax.make_jaxpr(step)(constants, old, jax.tree.map(of_one_step, block))


def _own_shape(value: Value) -> tuple[int, ...]:
    return value.array.shape[:-1] if value.varies else value.array.shape


def _numbered(write_entry: Callable[[int], str], shape: Sequence[int]) -> Expressions:
    check_size(shape)
    return each(write_entry, np.arange(math.prod(shape)).reshape(shape))


def _constant_entries(name: str, shape: Sequence[int]) -> Written:
    try:
        return _numbered(lambda i: f"{name}[{i}]", shape)
    except NoScalarFormError as reason:
        return reason


def _entries(name: str, value: Value) -> Expressions:
    """This run's entries of a leaf of the state."""
    place = " * runs + run" if value.varies else ""
    return _numbered(lambda i: f"{name}[{i}{place}]", _own_shape(value))


def _batch_entries(name: str, shape: Sequence[int], step: str) -> Expressions:
    """This run's batch, with the examples first, in an array that ends in (steps, batch, runs)."""

    def write_entry(number: int) -> str:
        row, example = divmod(number, shape[-2])
        return f"{name}[(({row}LL * steps + {step}) * {shape[-2]} + {example}) * runs + run]"

    return np.moveaxis(_numbered(write_entry, (*shape[:-3], shape[-2])), -1, 0)
