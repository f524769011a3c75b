"""Whether a linear step treats all parameters alike, and that step on a vector of any length.

Such a step commutes with rotations, so it can be followed along H's eigenvectors, on as many modes
as one likes. It is told from the code: every operation on the parameters' arrays is elementwise,
with coefficients that are scalars, and is the same for each leaf.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from onepass_jax.core import tracing
from onepass_jax.core.replay import bind
from onepass_jax.forecasts.trace.layout import Layout, Piece
from onepass_jax.forecasts.trace.step import TracedStep
from onepass_jax.programs.facts import ELEMENTWISE
from onepass_jax.programs.program import Program
from onepass_jax.theory.precision import float64_on_cpu


class _NotIsotropicError(Exception):
    pass


class _Value(NamedTuple):
    """An array of the old program, as the new one holds it."""

    array: jax.Array
    is_resized: bool = False  # it is shaped like a leaf of the parameters, and has the new length
    repeats_to: tuple[int, ...] | None = None  # it is this scalar, repeated to that shape


def is_isotropic(step: TracedStep) -> bool:
    """Whether the step is linear, and treats all parameters alike."""
    pieces = step.layout.pieces
    if not (step.affine and step.coordinatewise) or any(piece.leaf is None for piece in pieces):
        return False
    try:
        return _is_alike_and_homogeneous(_resized(step, [1] * len(step.read.outvars)))
    except _NotIsotropicError:
        return False


def on_vector(step: TracedStep, length: int) -> TracedStep:
    """An isotropic step, on so many parameters. Other leaves become empty."""
    return _resized(step, [length] + [0] * (len(step.read.outvars) - 1))


def _columns(step: TracedStep) -> list[list[int]]:
    """For each leaf of the parameters, the places of itself and of its state."""
    rows = [
        [piece.leaf for piece in array if piece.leaf is not None] for array in step.layout.arrays
    ]
    return list(map(list, zip(*rows, strict=True)))


def _resized(step: TracedStep, lengths: Sequence[int]) -> TracedStep:
    count, columns = len(step.first.outvars), _columns(step)
    of_state = {i: length for column, length in zip(columns, lengths, strict=True) for i in column}
    of_params = dict(enumerate(lengths))
    of_gradient = {count + i: length for i, length in of_params.items()}
    clock = [*step.counters, *step.reals]
    unused = set(range(count)) - {*of_state, *clock}
    arrays = tuple(tuple(Piece(i, of_state[i]) for i in row) for row in zip(*columns, strict=True))
    return dataclasses.replace(
        step,
        first=_resized_program(step.first, of_params, set(), of_state, clock),
        update=_resized_program(step.update, of_state | of_gradient, unused, of_state, clock),
        read=_resized_program(step.read, of_state, unused, of_params, []),
        layout=Layout(arrays, coordinatewise=True),
        point=slice(0, sum(lengths)),
    )


def _resized_program(
    program: Program,
    inputs: Mapping[int, int],
    zeros: set[int],
    outputs: Mapping[int, int],
    other_outputs: Sequence[int],
) -> Program:
    """`inputs` and `outputs` have the new length of each array, and the inputs `zeros` are 0."""
    kept = [*outputs, *other_outputs]

    def resized(*arrays: jax.Array) -> list[jax.Array]:
        values = [_Value(array, i in inputs) for i, array in enumerate(arrays)]
        for i in zeros:
            aval = program.invars[i].aval
            if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
                values[i] = _Value(jnp.zeros((), aval.dtype), repeats_to=aval.shape)
        found = program.only(kept).interpret(values, lambda x, t: _Value(jnp.asarray(x, t)), _apply)
        results = [jnp.zeros(())] * len(program.outvars)
        for i, value in zip(kept, found, strict=True):
            results[i] = _stretched(value, outputs[i]) if i in outputs else _in_full(value)
        return results

    shapes = [
        jax.ShapeDtypeStruct((inputs[i],) if i in inputs else var.aval.shape, var.aval.dtype)
        for i, var in enumerate(program.invars)
    ]
    with float64_on_cpu():
        traced = jax.make_jaxpr(resized)(*shapes)
    return Program.from_jaxpr(traced, program.digest, program.shapes)


def _apply(equation: Any, operands: list[_Value]) -> list[_Value]:
    name, shape = equation.primitive.name, equation.outvars[0].aval.shape
    resized = [value.array for value in operands if value.is_resized]
    if resized:
        if name not in ELEMENTWISE:
            raise _NotIsotropicError
        arrays = [_stretched(value, len(resized[0])) for value in operands]
        return [_Value(bind(equation, *arrays)[0], is_resized=True)]
    if shape and all(value.array.ndim == 0 for value in operands):
        if name == "broadcast_in_dim":
            return [_Value(operands[0].array, repeats_to=shape)]
        if name in ELEMENTWISE:
            return [_Value(bind(equation, *(x.array for x in operands))[0], repeats_to=shape)]
    return [_Value(array) for array in bind(equation, *map(_in_full, operands))]


def _stretched(value: _Value, length: int) -> jax.Array:
    if value.array.ndim and not value.is_resized:  # a coefficient for each parameter
        raise _NotIsotropicError
    return jnp.broadcast_to(value.array, (length,))


def _in_full(value: _Value) -> jax.Array:
    return jnp.broadcast_to(value.array, value.repeats_to) if value.repeats_to else value.array


def _is_alike_and_homogeneous(step: TracedStep) -> bool:
    """Whether each leaf has the same code, which takes 0 to 0. A constant drift has a direction."""
    count, forms = len(step.first.outvars), set()
    for leaf, column in enumerate(_columns(step)):
        form = []
        for program, own, outputs in (
            (step.first, [leaf], column),
            (step.update, [*column, count + leaf], column),
            (step.read, column, [leaf]),
        ):
            part = program.only(outputs)
            if any(facts.degree > 1 or facts.has_offset for facts in part.facts(own)):
                return False
            clock = () if program is step.first else step.counters + step.reals
            read = [*own, *clock, *sorted(step.settings_of(program))]
            form.append(dataclasses.replace(part, invars=[part.invars[i] for i in read]))
        forms.add(tracing.digest(form))
    return len(forms) == 1
