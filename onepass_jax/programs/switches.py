"""Shows where a function of time may do something between two times that its values there hide.

A pulse has to be made of something: a comparison that flips, a difference that passes through 0, a
remainder that wraps, a sine that turns, an index that moves. Each such switch is monotone in what
feeds it, so it shows at the ends of an interval even where the function's own values do not. If no
switch differs between two close times, the function is smooth between them.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from onepass_jax.core.replay import bind, is_search
from onepass_jax.programs.facts import ELEMENTWISE, REARRANGING
from onepass_jax.programs.program import Program

_COMPARING = {"eq", "ge", "gt", "le", "lt", "max", "min", "ne"}
_CROSSING_ZERO = {"add", "add_any", "cumsum", "dot_general", "log", "reduce_sum", "sub"}
_ROUNDING = {"ceil", "floor", "round"}
_INDEXING = {"dynamic_slice": 1, "dynamic_update_slice": 2, "gather": 1}  # the first index's place
_MULTIPLIER = 6364136223846793005  # Knuth's, for a hash of 64 bits


def with_switches(
    program: Program, inputs: Sequence[ArrayLike | None], varying: Collection[int]
) -> tuple[list[jax.Array], jax.Array]:
    """The outputs, and a hash of the state of every switch that the inputs `varying` feed."""
    signature = jnp.zeros((), jnp.int64)

    def apply(
        equation: Any, operands: list[tuple[jax.Array, bool]]
    ) -> list[tuple[jax.Array, bool]]:
        nonlocal signature
        values, varies = [value for value, _ in operands], any(each for _, each in operands)
        results = bind(equation, *values)
        for state in _switches(equation, values, results) if varies else ():
            weights = 2 * jnp.arange(state.size) + 1 if state.ndim else 1
            signature = signature * _MULTIPLIER + jnp.sum(state.ravel().astype(jnp.int64) * weights)
        return [(result, varies) for result in results]

    tagged = [(x, i in varying) for i, x in enumerate(program.typed(inputs))]
    outputs = program.interpret(tagged, lambda x, dtype: (jnp.asarray(x, dtype), False), apply)
    return [value for value, _ in outputs], signature


def _switches(
    equation: Any, operands: list[jax.Array], results: list[jax.Array]
) -> list[jax.Array]:
    """Whole numbers that stay the same for as long as this operation stays smooth."""
    name, result = equation.primitive.name, results[0]
    is_whole = jnp.issubdtype(result.dtype, jnp.integer)
    if name in _COMPARING:
        return [(operands[0] > operands[1]).astype(int) - (operands[0] < operands[1])]
    if name == "clamp":
        return [operands[1] > operands[0], operands[1] > operands[2]]
    if name in _CROSSING_ZERO:
        return [result < 0]
    if name in ("sin", "cos"):
        return [jnp.floor(operands[0] / (math.pi / 2))]
    if name == "rem":
        return [operands[0] // operands[1]]
    if name in _INDEXING:
        return operands[_INDEXING[name] :]
    was_real = jnp.issubdtype(operands[0].dtype, jnp.floating)
    rounds = name == "div" or (name == "convert_element_type" and was_real)
    if name in _ROUNDING or (rounds and is_whole) or is_search(equation):
        return [result]
    if name in ELEMENTWISE | REARRANGING and not (is_whole and name in ("and", "or")):
        return []
    # Nothing is known of this operation, so any change of its operands counts as a switch.
    return [jax.lax.bitcast_convert_type(x.astype(jnp.float64), jnp.int64) for x in operands]
