"""A checksum of what a traced function does to the examples, by which a checkpoint knows an edit.

Unlike `core.tracing.digest`, it can be stored. It leaves out names and the order of statements,
and keeps a constant's size only to 1%, so another machine finds the same. It also leaves out how a
schedule is computed, as that may change at steps that are still to come.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from onepass_jax.core.replay import replay
from onepass_jax.core.tracing import digest


class _Term(NamedTuple):
    """A value in a trace, known by the operations that led to it."""

    checksum: str
    sees_examples: bool = False
    sees_counters: bool = False


_SCHEDULE = _Term("schedule", sees_counters=True)
_COMMUTING = {"add", "add_any", "mul", "max", "min"}
_MOST_ENTRIES = 1024  # of an array, from which its size is taken


def formula_of(jaxpr: Any, is_counter: Sequence[bool] = ()) -> str:
    """The checksum of a trace, of whose first inputs `is_counter` says which only count steps."""
    counters = {i for i, each in enumerate(is_counter) if each}
    inputs = [
        _SCHEDULE if i in counters else _Term(f"input {i}", sees_examples=True)
        for i in range(len(getattr(jaxpr, "jaxpr", jaxpr).invars))
    ]
    outputs = replay(jaxpr, inputs, constant=_constant, apply=_applied)
    return digest([each.checksum for each in outputs])


def _constant(value: Any, dtype: Any) -> _Term:
    """Its rough size says which constant is used where. `fingerprints` compares the exact ones."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    entries = array.flat[:: 1 + array.size // _MOST_ENTRIES].astype(complex)
    size = np.abs(entries[np.isfinite(entries)]).sum()
    # No decimal that a user types has a logarithm that lies halfway, where rounding could tip it.
    rough = round(100 * math.log(size)) if size else None
    signs = np.sign(entries.real) + 0.0 if array.size == 1 else None  # the sum turns −0 into 0
    return _Term(f"{array.shape} {signs} {rough}")


def _applied(equation: Any, operands: list[_Term]) -> list[_Term]:
    sees_examples = any(each.sees_examples for each in operands)
    sees_counters = any(each.sees_counters for each in operands)
    if sees_counters and not sees_examples:
        return [_SCHEDULE] * len(equation.outvars)
    name, params = equation.primitive.name, jax.tree.leaves(dict(equation.params))
    # The other parameters are names and devices, which change no result.
    numbers = [each for each in params if isinstance(each, int | float)]
    bodies = [formula_of(each) for each in params if hasattr(each, "eqns")]
    inputs = [each.checksum for each in operands]
    checksum = digest(name, numbers, bodies, sorted(inputs) if name in _COMMUTING else inputs)
    return [_Term(f"{checksum} {i}", sees_examples) for i in range(len(equation.outvars))]
