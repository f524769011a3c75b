"""`jax.jit`, with the compiler options that suit many small runs side by side."""

import functools
from collections.abc import Callable
from typing import Any

import jax

_CPU_OPTIONS: dict[str, Any] = {
    # XLA would hand sums to a library that is 20 times slower on arrays of these shapes.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # It would drop a sampler's barriers before fusing, and then draw each number several times.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # Drawing is a sixth faster with AVX-512, where there is any.
    "xla_cpu_prefer_vector_width": 512,
}


@functools.cache
def _options() -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    return {name: value for name, value in _CPU_OPTIONS.items() if _is_known(name, value)}


def _is_known(name: str, value: object) -> bool:
    """The options change only the speed, so a release of JAX that drops one must still work."""
    try:
        jax.jit(lambda x: x, compiler_options={name: value}).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def jitted(function: Callable[..., Any], *static_argnames: str) -> Any:
    """Made on first use, because asking for the backend at import would initialise it."""
    return jax.jit(function, static_argnames=static_argnames, compiler_options=_options() or None)
