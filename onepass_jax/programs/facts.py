"""What can be told of a value from the operations that lead to it, without computing it."""

from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

# Stands among the inputs that a value depends on, if it depends on random numbers.
RANDOM_NUMBERS = -1

# fmt: off
ADDITIVE = {"add", "add_any", "sub", "neg", "copy", "copy_p", "real", "conj", "select_n"}
REARRANGING = {
    "broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad",
    "reshape", "rev", "slice", "split", "squeeze", "stack", "transpose", "unstack",
}
_SUMMING = {"reduce_sum", "cumsum", "scatter-add"}
_CONTINUOUS = {
    "abs", "asinh", "atan", "cbrt", "clamp", "cos", "cosh", "div", "erf", "exp", "exp2", "expm1",
    "integer_pow", "log", "log1p", "logistic", "max", "min", "mul", "pow", "rsqrt", "sin", "sinh",
    "sqrt", "square", "tanh",
}
_JUMPING = {
    "and", "atan2", "ceil", "eq", "floor", "ge", "gt", "le", "lt", "ne", "not", "or", "rem",
    "round", "sign",
}
# fmt: on
ELEMENTWISE = ADDITIVE | _CONTINUOUS | _JUMPING | {"convert_element_type"}
_NEVER_JUMPING = (ELEMENTWISE - _JUMPING) | REARRANGING | _SUMMING | {"dot_general"}


class Facts(NamedTuple):
    """How a value depends on the inputs of a program, some of which are marked."""

    sources: frozenset[int] = frozenset()  # the inputs that it depends on
    degree: int = 0  # in the marked inputs: 0 is constant, 1 is affine, 2 is anything else
    mixes: bool = False  # an entry may depend on other entries than its own of a marked input
    may_jump: bool = False  # it may not be continuous in the marked inputs
    has_offset: bool = True  # it may be other than 0 where the marked inputs are 0

    @classmethod
    def of_input(cls, place: int, is_marked: bool) -> "Facts":
        return cls(frozenset([place]), int(is_marked), has_offset=not is_marked)

    @classmethod
    def of_constant(cls, value: object) -> "Facts":
        is_number = isinstance(value, int | float | np.ndarray | np.generic)
        return cls(has_offset=not is_number or bool(np.any(value)))  # type: ignore[call-overload]


def infer(equation: Any, operands: list[Facts]) -> list[Facts]:
    """The facts of an operation's results, from those of its operands."""
    name, result = equation.primitive.name, equation.outvars
    sources = frozenset().union(*(operand.sources for operand in operands))
    if _draws_random_numbers(equation):
        sources |= {RANDOM_NUMBERS}
    has_offset = _has_offset(equation, [operand.has_offset for operand in operands])
    if not any(operand.degree for operand in operands):
        return [Facts(sources, has_offset=has_offset)] * len(result)
    marked = [var for var, x in zip(equation.invars, operands, strict=True) if x.degree]
    keeps_shape = all(a.aval.shape == b.aval.shape for a in marked for b in result)
    keeps_place = name in ELEMENTWISE or name in REARRANGING - {"gather", "rev", "pad", "transpose"}
    rounds = name == "convert_element_type" and result[0].aval.dtype.kind != "f"
    facts = Facts(
        sources,
        2 if rounds else min(2, _degree(equation, [operand.degree for operand in operands])),
        any(operand.mixes for operand in operands) or not (keeps_place and keeps_shape),
        any(operand.may_jump for operand in operands) or rounds or name not in _NEVER_JUMPING,
        has_offset,
    )
    return [facts] * len(result)


def _degree(equation: Any, degrees: list[int]) -> int:
    name = equation.primitive.name
    if name in ADDITIVE | REARRANGING | _SUMMING or name == "convert_element_type":
        return max(degrees)
    if name in ("mul", "dot_general"):
        return sum(degrees)
    if name == "div" and not degrees[1]:
        return degrees[0]
    if name == "triangular_solve" and not degrees[0]:
        return degrees[1]
    if name == "integer_pow" and equation.params["y"] in (0, 1):
        return equation.params["y"] * degrees[0]
    return 2


def _has_offset(equation: Any, offsets: list[bool]) -> bool:
    name = equation.primitive.name
    if name == "integer_pow" and equation.params["y"] > 0:
        return offsets[0]
    if name == "select_n":
        return any(offsets[1:])
    if name in ADDITIVE | {"broadcast_in_dim", "convert_element_type"}:
        return any(offsets)
    return all(offsets) if name == "mul" else name != "div" or offsets[0]


def _draws_random_numbers(equation: Any) -> bool:
    inner = (each for body in core.jaxprs_in_params(equation.params) for each in body.eqns)
    return equation.primitive.name == "random_bits" or any(map(_draws_random_numbers, inner))
