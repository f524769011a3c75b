"""A traced function as a flat list of float64 operations."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from onepass_jax.core import tracing
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.replay import bind, replay
from onepass_jax.programs.facts import REARRANGING, Facts, infer
from onepass_jax.theory.derivatives import Loss
from onepass_jax.theory.precision import (
    apply_in_float64,
    float64_on_cpu,
    traced_dtype,
    wide_dtype,
    widened,
)

T = TypeVar("T")

_TYPICAL_TURNS = 4  # of a loop that searches or solves


@dataclasses.dataclass(frozen=True)
class Program:
    """From a list of arrays to a list of arrays. Call it under `float64_on_cpu`."""

    invars: Sequence[Any]  # these five are as in a jaxpr, whose parts JAX gives no public types
    constvars: Sequence[Any]
    consts: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]
    digest: str  # of the trace that it was made from
    shapes: PyTree  # of that trace's results

    @classmethod
    def of(cls, function: Callable[..., PyTree], *arguments: PyTree, what: str = "") -> "Program":
        """Trace `function` on the leaves of `arguments`, in the caller's precision, and widen it.

        Its derivatives are then those of what it computes, whatever `stop_gradient` or a custom
        rule would have JAX believe. It keeps copies of its constants, so it never changes. If
        `what` names the function, it is refused unless a second trace is the same.
        """
        specs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(np.shape(x), traced_dtype(_typed(x))), arguments
        )
        traced = tracing.repeatable_trace(what, function, *specs, times=2 if what else 1)
        with float64_on_cpu():
            wide = [
                jax.ShapeDtypeStruct(x.shape, wide_dtype(x.dtype)) for x in jax.tree.leaves(specs)
            ]
            flat = jax.make_jaxpr(lambda *xs: _flattened(traced.jaxpr, xs))(*wide)
        return cls.from_jaxpr(flat, traced.digest, traced.shapes)

    @classmethod
    def from_jaxpr(cls, closed: Any, digest: str, shapes: PyTree) -> "Program":
        """From a closed jaxpr that is already flat and in float64."""
        code = closed.jaxpr
        return cls(
            code.invars, code.constvars, closed.consts, code.eqns, code.outvars, digest, shapes
        )

    def __call__(
        self, inputs: Sequence[ArrayLike | None], antithetic: ArrayLike | None = None
    ) -> list[jax.Array]:
        """An input that is None is all zeros.

        Where `antithetic` is true, each random bit is flipped, which negates a normal draw.
        """

        def apply(equation: Any, operands: list[jax.Array]) -> list[jax.Array]:
            results = bind(equation, *operands)
            if antithetic is not None and equation.primitive.name == "random_bits":
                return [jnp.where(antithetic, ~results[0], results[0])]
            return results

        return self.interpret(self.typed(inputs), _constant, apply)

    @property
    def work(self) -> float:
        """About how many arithmetic operations a call takes."""
        return _work(self.eqns)

    def typed(self, inputs: Sequence[ArrayLike | None]) -> list[jax.Array | None]:
        """The inputs in the shapes and dtypes that it takes, and None for those never read."""
        read = {id(atom) for each in self.eqns for atom in each.invars} | set(map(id, self.outvars))
        pairs = zip(inputs, self.invars, strict=True)
        return [_as(x, var.aval) if id(var) in read else None for x, var in pairs]

    def only(self, outputs: Sequence[int]) -> "Program":
        """With just these outputs, and the operations that they need."""
        outvars = [self.outvars[i] for i in outputs]
        needed, kept = set(map(id, outvars)), []
        for equation in reversed(self.eqns):
            if any(id(var) in needed for var in equation.outvars):
                kept.append(equation)
                needed.update(map(id, equation.invars))
        return dataclasses.replace(self, eqns=kept[::-1], outvars=outvars)

    def facts(self, marked: Collection[int] = ()) -> list[Facts]:
        """Of each output. In doubt, a value is taken to be nonlinear, mixing and jumping."""
        inputs = [Facts.of_input(i, i in marked) for i in range(len(self.invars))]
        return self.interpret(inputs, lambda value, _: Facts.of_constant(value), infer)

    def coefficients(self, varying: Collection[int], unknown: Collection[int]) -> "Program":
        """All that is computed from the inputs `varying` before it meets an `unknown` one.

        For an optimiser's counters and its gradient, these are its gain and its other schedules.
        """
        varies, is_unknown = ({id(self.invars[i]) for i in each} for each in (varying, unknown))
        before_broadcast, used = {}, list(self.outvars)
        for equation in self.eqns:
            read, written = set(map(id, equation.invars)), set(map(id, equation.outvars))
            if read & is_unknown:
                is_unknown |= written
                used += equation.invars
            elif read & varies:
                varies |= written
                if equation.primitive.name == "broadcast_in_dim":
                    before_broadcast[id(equation.outvars[0])] = equation.invars[0]
        found = {id(var): before_broadcast.get(id(var), var) for var in used if id(var) in varies}
        return dataclasses.replace(self, outvars=list(found.values())).only(range(len(found)))

    def interpret(
        self,
        inputs: Sequence[Any],
        constant: Callable[[Any, np.dtype], T],
        apply: Callable[[Any, list[T]], Sequence[T]],
    ) -> list[T]:
        """Go through the operations with values of the caller's own kind, as `replay` does."""
        return replay(self, inputs, constant=constant, apply=apply)


def _work(equations: Sequence[Any]) -> float:
    total = 0.0
    for equation in equations:
        name, params = equation.primitive.name, equation.params
        size = sum(var.aval.size for var in equation.outvars)
        if bodies := list(core.jaxprs_in_params(params)):
            turns = params.get("length", _TYPICAL_TURNS if name == "while" else 1)
            size = turns * sum(_work(body.eqns) for body in bodies)
        elif name == "dot_general":
            summed, shape = params["dimension_numbers"][0][0], equation.invars[0].aval.shape
            size *= math.prod(shape[axis] for axis in summed)
        total += 0 if name in REARRANGING else size
    return total


def _constant(value: ArrayLike, dtype: np.dtype) -> jax.Array:
    return jnp.asarray(value, dtype)


def _typed(leaf: Any) -> Any:
    return leaf if hasattr(leaf, "dtype") else np.asarray(leaf)


def _as(value: Any, like: Any) -> Any:
    if value is None:
        return jnp.zeros(like.shape, like.dtype)
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.extended)
    return value if is_key else jnp.reshape(widened(value, like.dtype), like.shape)


def _flattened(traced: Any, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    return replay(traced, inputs, constant=widened, apply=_apply_flat)


def _apply_flat(equation: Any, operands: list[jax.Array]) -> list[jax.Array]:
    name = equation.primitive.name
    if name in ("stop_gradient", "optimization_barrier"):
        return operands
    if name == "is_finite":  # a forecast is of runs that stay finite
        return [jnp.ones(operands[0].shape, bool)]
    if name == "cond":
        branches = [_flattened(body, operands[1:]) for body in equation.params["branches"]]
        return [jax.lax.select_n(operands[0], *each) for each in zip(*branches, strict=True)]
    return apply_in_float64(equation, operands, _apply_flat)


def gradient_program(loss: Loss, params: PyTree, example: PyTree) -> Program:
    """From the flat parameters and one example's arrays to the flat gradient."""

    def gradient(flat: jax.Array, example: PyTree) -> jax.Array:
        start, unravel = ravel_pytree(params)
        return jax.grad(lambda w: loss(unravel(w), example))(flat.astype(start.dtype))

    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    return Program.of(gradient, np.zeros(size), example).only([0])
