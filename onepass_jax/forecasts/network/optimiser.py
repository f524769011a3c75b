"""An optimiser's code, read as a linear step with at most one factor that is not linear.

Adam multiplies its momentum by 1/(√v + ε), and RMSprop the gradient. Such a factor is found where
a value that is linear in the gradients meets one that is not. The code is cut there: what leads to
the factor is the preconditioner, and the rest is linear once the factor is given.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core import tracing
from onepass_jax.core.errors import InputError
from onepass_jax.core.replay import bind
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.programs.facts import ELEMENTWISE, Facts, infer
from onepass_jax.programs.program import Program


class Preconditioner(NamedTuple):
    """The factor of one parameter, from its gradient and its second moments.

    Attributes:
        program: From the inputs of the step to the next second moments, and the cut value.
        held: The places of the second moments among those inputs.
        gradient: The place of the gradient.
        divides: Whether the step divides by the cut value.
        reads: All the inputs that it depends on, at this step or through earlier ones.
    """

    program: Program
    held: list[int]
    gradient: int
    divides: bool
    reads: frozenset[int]

    def step(
        self, inputs: Sequence[Any], moments: jax.Array, gradient: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The next second moments, and the factor. `inputs` has the clock."""
        given = dict(zip([*self.held, self.gradient], [*moments, gradient], strict=True))
        found = _on_one_parameter(self.program, inputs, given)
        return found[:-1], 1 / found[-1] if self.divides else found[-1]


class Group(NamedTuple):
    """Leaves of the parameters that have the same code.

    Attributes:
        columns: For each such leaf, the places of itself and of its linear state.
        held: For each, the places of its second moments.
        leaves: Their numbers among the parameters' leaves.
        update: From the inputs of the step, and the cut value last, to the first column.
        read: From the state and the settings to the estimate of the first leaf.
        gradient: The place of that leaf's gradient.
        preconditioner: None if the step is linear.
        signature: Of the preconditioner's code. It is the same for any shape of leaf.
    """

    columns: list[list[int]]
    held: list[list[int]]
    leaves: list[int]
    update: Program
    read: Program
    gradient: int
    preconditioner: Preconditioner | None
    signature: str

    def matrix(self, step: TracedStep, clock: Clock, factor: jax.Array) -> jax.Array:
        """[A b], for x' = Ax + b·gradient, where x is one parameter and its linear state."""
        places, inputs = [*self.columns[0], self.gradient], step.inputs(clock)
        cut = {}
        if self.preconditioner is not None:
            cut = {len(inputs): 1 / factor if self.preconditioner.divides else factor}

        def image(unit: jax.Array) -> jax.Array:
            given = dict(zip(places, unit, strict=True)) | cut
            return _on_one_parameter(self.update, inputs, given)

        return jax.vmap(image, out_axes=1)(jnp.eye(len(places)))

    def read_out(self, step: TracedStep, clock: Clock) -> jax.Array:
        """The r for which the estimate is r'x."""
        places = self.columns[0]
        inputs = step.inputs(clock)[: len(step.first.outvars)] + jax.tree.leaves(clock.settings)

        def image(unit: jax.Array) -> jax.Array:
            return _on_one_parameter(self.read, inputs, dict(zip(places, unit, strict=True)))[0]

        return jax.vmap(image)(jnp.eye(len(places)))


def groups_of(step: TracedStep) -> list[Group]:
    """Sort the leaves by their code, and cut the code of each group."""
    if not step.coordinatewise:
        _refuse(
            "This optimiser mixes the parameters or reads the loss, as Muon, LAMB and clipping by "
            "a norm do. Leave out a clip that is seldom reached."
        )
    count = len(step.first.outvars)
    columns = [
        [piece.leaf for piece in pieces if piece.leaf is not None]
        for pieces in zip(*step.layout.arrays, strict=True)
    ]
    roles = {i: f"array {a}" for column in columns for a, i in enumerate(column)}
    roles |= dict.fromkeys(_unused(step), "0")
    of_update = _signatures(step.update, roles | {count + i: "g" for i in range(len(columns))})
    of_read, alike = _signatures(step.read, roles), dict[tuple[str, ...], list[int]]()
    for leaf, column in enumerate(columns):
        code = (
            of_read[step.read.outvars[leaf]],
            *(of_update[step.update.outvars[i]] for i in column),
        )
        alike.setdefault(code, []).append(leaf)
    return [_group(step, [columns[i] for i in each], each, of_update) for each in alike.values()]


def _group(
    step: TracedStep, columns: list[list[int]], leaves: list[int], signatures: dict[Any, str]
) -> Group:
    column, gradient = columns[0], len(step.first.outvars) + leaves[0]
    update, read = step.update.only(column), step.read.only(leaves[:1])
    marked, whole = [*column, gradient, *_unused(step)], update
    cut, divides = _first_factor(update, marked)
    if cut is not None:
        kept = [equation for equation in update.eqns if all(x is not cut for x in equation.outvars)]
        update = dataclasses.replace(update, invars=[*update.invars, cut], eqns=kept)
    facts = dict(zip(column, update.facts(marked), strict=True))
    linear = _sources({column[0], *read.facts()[0].sources}, facts)
    arrays = [a for a, i in enumerate(column) if i in linear]
    of_linear = [*(facts[column[a]] for a in arrays), *read.facts([*column, *_unused(step)])]
    if any(each.degree > 1 or each.has_offset for each in of_linear):
        _refuse("This optimiser is not linear, even with its second moments held.")

    held, preconditioner, signature = list[int](), None, ""
    if cut is not None:
        of_cut = dataclasses.replace(whole, outvars=[cut])
        reads = _sources(of_cut.facts()[0].sources, dict(enumerate(step.update.facts())))
        held = [a for a, i in enumerate(column) if i in reads]
        if column[0] in reads:
            _refuse(
                "This optimiser's second moments depend on the weights, as they do if a penalty is "
                "added to the gradient. Decay the weights afterwards, as optax.adamw does."
            )
        if not held:
            _refuse("This optimiser scales each gradient by itself, and keeps no second moments.")
        outputs = [*(whole.outvars[a] for a in held), cut]
        program = dataclasses.replace(whole, outvars=outputs).only(range(len(outputs)))
        places = [column[a] for a in held]
        preconditioner = Preconditioner(program, places, gradient, divides, frozenset(reads))
        clock = [step.update.outvars[i] for i in step.counters + step.reals if i in reads]
        signature = tracing.digest([signatures[x] for x in outputs + clock], divides)
    return Group(
        [[each[a] for a in arrays] for each in columns],
        [[each[a] for a in held] for each in columns],
        leaves,
        update.only(arrays),
        read,
        gradient,
        preconditioner,
        signature,
    )


def _unused(step: TracedStep) -> set[int]:
    """State that counts as 0, such as the rounding that a compensated mean carries over."""
    return set(range(len(step.first.outvars))) - {*step.random, *step.counters, *step.reals}


def _first_factor(program: Program, marked: Sequence[int]) -> tuple[Any, bool]:
    """The variable by which a linear value is multiplied, and whether it is divided instead."""
    found = []

    def apply(equation: Any, operands: list[Facts]) -> list[Facts]:
        name, degrees = equation.primitive.name, [operand.degree for operand in operands]
        if (name, degrees) in (("mul", [1, 2]), ("mul", [2, 1]), ("div", [1, 2])):
            found.append((equation.invars[degrees.index(2)], name == "div"))
        return infer(equation, operands)

    inputs = [Facts.of_input(i, i in marked) for i in range(len(program.invars))]
    program.interpret(inputs, lambda value, _: Facts.of_constant(value), apply)
    return found[0] if found else (None, False)


def _sources(start: Any, facts: dict[int, Facts]) -> set[int]:
    """These inputs, and all that they depend on through any number of steps."""
    found = set(start)
    while more := set().union(*(facts[i].sources for i in found if i in facts)) - found:
        found |= more
    return found


class _ByIdentity(dict[Any, str]):
    """A jaxpr's literals have no hash."""

    def __getitem__(self, variable: Any) -> str:
        return self.get(id(variable)) or tracing.digest(variable.val)


def _signatures(program: Program, roles: dict[int, str]) -> dict[Any, str]:
    """A digest of what each variable computes, in which leaves of one role count as the same."""
    names = [roles.get(i, f"input {i}") for i in range(len(program.invars))]
    found = _ByIdentity(zip(map(id, program.invars), names, strict=True))

    def apply(equation: Any, operands: list[str]) -> list[str]:
        signature = operands[0] if _repeats_a_scalar(equation) else ""
        signature = signature or tracing.digest(equation.primitive.name, equation.params, operands)
        results = [signature + "'" * i for i in range(len(equation.outvars))]
        found.update(zip(map(id, equation.outvars), results, strict=True))
        return results

    program.interpret(names, lambda value, _: tracing.digest(value), apply)
    return found


def _repeats_a_scalar(equation: Any) -> bool:
    return equation.primitive.name == "broadcast_in_dim" and not equation.invars[0].aval.shape


def _on_one_parameter(
    program: Program, inputs: Sequence[Any], scalars: dict[int, jax.Array]
) -> jax.Array:
    """The program's results, with a scalar in place of each array that is shaped like a leaf."""

    def apply(equation: Any, operands: list[jax.Array]) -> list[jax.Array]:
        name = equation.primitive.name
        if not any(operand.ndim for operand in operands):
            if name == "broadcast_in_dim":
                return operands[:1]
            if name in ELEMENTWISE:
                return bind(equation, *operands)
        pairs = zip(operands, equation.invars, strict=True)
        return bind(equation, *(jnp.broadcast_to(x, var.aval.shape) for x, var in pairs))

    def value(place: int) -> jax.Array | np.ndarray | None:
        if place in scalars:
            return scalars[place]
        given, aval = inputs[place], program.invars[place].aval
        if given is None:
            return np.zeros((), aval.dtype) if jnp.issubdtype(aval.dtype, jnp.floating) else None
        return jnp.reshape(given, aval.shape).astype(aval.dtype)

    values = [value(place) for place in range(len(program.invars))]
    results = program.interpret(values, lambda x, dtype: jnp.asarray(np.array(x), dtype), apply)
    if any(result.size != 1 for result in results):
        _refuse("This optimiser treats the entries of one array differently, or reshapes them.")
    return jnp.stack([result.reshape(()) for result in results])


def _refuse(cause: str) -> NoReturn:
    raise InputError(
        f"{cause} A network's forecast serves linear optimisers, and those that are linear once "
        "their second moments are held, such as Adam and RMSprop. Measure it with op.study."
    )
