"""`jax.jit`, with the compiler options that suit many small runs side by side."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# On a CPU, XLA hands sums to a library that is 20 times slower on arrays of this shape.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


@functools.cache
def _options() -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    try:
        jax.jit(lambda x: x, compiler_options=_CPU_OPTIONS).lower(0).compile()
    except jax.errors.JaxRuntimeError:  # the option is experimental, and a release may drop it
        return {}
    return _CPU_OPTIONS


@functools.cache
def jitted(function: Callable[..., Any], *static_argnames: str) -> Any:
    """Made on first use, because asking for the backend at import would initialise it."""
    return jax.jit(function, static_argnames=static_argnames, compiler_options=_options() or None)
