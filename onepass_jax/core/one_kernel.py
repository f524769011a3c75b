"""Compiles a function of small arrays as one CPU kernel, and not as a kernel for each operation.

On a few thousand numbers, starting a kernel takes as long as running it. One kernel gives the same
numbers about twice as fast, and compiles three times as fast. XLA does this to the tiniest loops
by itself, and an attribute asks for it elsewhere. After jax 0.10 the attribute gains nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from onepass_jax.core.arrays import PyTree

_MOST_NUMBERS = 2**15  # in any array that it makes; separate kernels are faster on more
_DTYPES = frozenset(["bool", "int32", "int64", "uint32", "float32", "float64"])
# Anything else might need XLA's runtime, as a sort or a callback does, which a kernel cannot call.
_OPERATIONS = frozenset(
    ["abs", "add", "add_any", "and", "broadcast_in_dim", "ceil", "clamp", "concatenate",
     "convert_element_type", "copy", "cos", "cumsum", "custom_jvp_call", "div", "dynamic_slice",
     "dynamic_update_slice", "eq", "exp", "expm1", "floor", "gather", "ge", "gt", "integer_pow",
     "iota", "is_finite", "jit", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne",
     "neg", "not", "or", "pad", "pow", "reduce_and", "reduce_max", "reduce_min", "reduce_or",
     "reduce_sum", "rem", "reshape", "rsqrt", "scan", "select_n", "sign", "sin", "slice", "split",
     "sqrt", "square", "squeeze", "stack", "stop_gradient", "sub", "tanh", "transpose", "while"]
)  # fmt: skip


def in_one_kernel(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, within a function that is being compiled."""
    if jax.default_backend() != "cpu" or jax.__version_info__[:2] != (0, 10):
        return function(*arguments)
    from jax.experimental.xla_metadata import set_xla_metadata

    call = jax.jit(lambda *xs: function(*xs))  # a new function, of which JAX has no old trace
    if not _fits(call.trace(*arguments).jaxpr.jaxpr):
        return call(*arguments)
    return set_xla_metadata(call(*arguments), xla_cpu_small_call="true", inlineable="false")


def _fits(jaxpr: Any) -> bool:
    return all(
        equation.primitive.name in _OPERATIONS
        and all(_is_small(result.aval) for result in equation.outvars)
        and all(map(_fits, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _is_small(array: Any) -> bool:
    return array.size <= _MOST_NUMBERS and str(array.dtype) in _DTYPES
