"""Evaluate a traced JAX function one operation at a time, with a rule of the caller's."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax.extend import core

T = TypeVar("T")

# Calls whose bodies are replayed in place. The result can be evaluated, but has lost any custom
# derivative, so differentiate before tracing.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CALLS |= {"checkpoint": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


def replay(
    traced: Any,
    inputs: Sequence[T],
    *,
    constant: Callable[[Any, Any], T],
    apply: Callable[[Any, list[T]], Sequence[T]],
) -> list[T]:
    """Run a jaxpr with `apply(equation, operands)`, and `constant(value, dtype)`."""
    jaxpr = getattr(traced, "jaxpr", traced)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
        known[variable] = constant(value, variable.aval.dtype)

    def read(atom: Any) -> T:
        is_literal = isinstance(atom, core.Literal)
        return constant(atom.val, atom.aval.dtype) if is_literal else known[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if equation.primitive.name in _CALLS and not is_search(equation):
            body = equation.params[_CALLS[equation.primitive.name]]
            outputs: Sequence[T] = replay(body, operands, constant=constant, apply=apply)
        else:
            outputs = apply(equation, operands)
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def bind(equation: Any, *arrays: Any, **changed_params: Any) -> list[Any]:
    """Apply an equation's operation to other arrays."""
    params = equation.primitive.get_bind_params(equation.params | changed_params)
    outputs = equation.primitive.bind(*arrays, **params)
    return list(outputs) if equation.primitive.multiple_results else [outputs]


def is_search(equation: Any) -> bool:
    """Whether this is `jnp.searchsorted`. It stays one operation, which is known to be monotone."""
    return equation.primitive.name == "jit" and equation.params["name"] == "searchsorted"
