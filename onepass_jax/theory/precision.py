"""Evaluate a user's function in float64, whatever JAX's mode.

Tracing it under `jax.enable_x64` will not do. JAX (0.10.2) remembers the dtype that it gave each
NumPy array in a closure, so a function traced in both modes fails with mismatched dtypes. Here it
is traced in the caller's mode, and its operations are replayed in float64. Its own constants keep
the precision of that mode, as do its callbacks and its implicit solves.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from onepass_jax.core.errors import InputError
from onepass_jax.core.replay import bind, replay


def host_cpu() -> Any:
    """Where float64 work goes: the CPU, or the GPU if `JAX_PLATFORMS` leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        device = jax.local_devices()[0]
        if device.platform == "tpu":
            raise InputError(
                "This is computed in float64, which a TPU lacks, and JAX_PLATFORMS hides the CPU. "
                "Set JAX_PLATFORMS=tpu,cpu."
            ) from error
        return device


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """For the library's own functions, on the device of `host_cpu`."""
    with jax.enable_x64(True), jax.default_device(host_cpu()):
        yield


def float64_off_tpu() -> contextlib.AbstractContextManager[object]:
    """Float64 mode on the default device, or on the CPU if that is a TPU, which has no float64."""
    return float64_on_cpu() if jax.default_backend() == "tpu" else jax.enable_x64(True)


def call_in_float64(function: Callable[..., Any], *arguments: Any) -> np.ndarray:
    """`function(*arguments)`, for pytrees of arrays in and one array out."""
    leaves, structure = jax.tree.flatten(arguments)
    # A view is a new object, whose dtype JAX cannot remember from a trace in float32.
    leaves = [leaf if _is_key(leaf) else np.asarray(leaf).view() for leaf in leaves]
    specs = tuple((leaf.shape, traced_dtype(leaf)) for leaf in leaves)
    compiled = _compiled(function, structure, specs)
    with float64_on_cpu():
        return np.asarray(compiled(*leaves))


@functools.lru_cache(maxsize=32)
def _compiled(function: Any, structure: Any, specs: Any) -> Any:
    traced = jax.make_jaxpr(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))(
        *(jax.ShapeDtypeStruct(*spec) for spec in specs)
    )

    def run(*leaves: Any) -> jax.Array:
        inputs = [widened(leaf, dtype) for leaf, (_, dtype) in zip(leaves, specs, strict=True)]
        return replay(traced, inputs, constant=widened, apply=apply_in_float64)[0]

    return jax.jit(run)


def apply_in_float64(
    equation: Any, operands: list[Any], inside: Callable[..., list[Any]] | None = None
) -> list[Any]:
    """One operation of a trace, on float64 operands. `inside` replays those in a loop's body."""
    name, changed = equation.primitive.name, {}
    if name in ("scan", "while", "cond"):
        bodies = {
            key: jax.tree.map(functools.partial(_widened_body, inside or apply_in_float64), value)
            for key, value in equation.params.items()
            if key == "branches" or hasattr(value, "eqns")
        }
        return bind(equation, *operands, **bodies)
    if name in ("pure_callback", "io_callback"):
        changed["callback"] = functools.partial(_call_as_declared, equation)
    is_fixed = name in ("bitcast_convert_type", "custom_linear_solve", "call_hi_primitive")
    if changed or is_fixed or any(core.jaxprs_in_params(equation.params)):
        pairs = zip(operands, equation.invars, strict=True)
        narrow = (x if _is_key(x) else x.astype(v.aval.dtype) for x, v in pairs)
        return [widened(output, output.dtype) for output in bind(equation, *narrow, **changed)]
    dtypes = {name: x for name, x in equation.params.items() if isinstance(x, np.dtype)}
    return bind(equation, *operands, **{name: wide_dtype(dtype) for name, dtype in dtypes.items()})


def _widened_body(apply: Callable[..., list[Any]], body: Any) -> Any:
    inputs = [jax.ShapeDtypeStruct(aval.shape, wide_dtype(aval.dtype)) for aval in body.in_avals]
    return jax.make_jaxpr(lambda *xs: replay(body, xs, constant=widened, apply=apply))(*inputs)


def _call_as_declared(equation: Any, *arrays: Any) -> list[np.ndarray]:
    """A callback's results in the dtypes that it declared. In float32 mode JAX would round them."""
    results = zip(equation.params["callback"](*arrays), equation.outvars, strict=True)
    return [np.asarray(result, variable.aval.dtype) for result, variable in results]


def widened(value: Any, dtype: Any) -> Any:
    if _is_key(value):
        return value
    is_host_array = isinstance(value, np.ndarray)  # a copy, which JAX does not remember
    return jnp.asarray(np.array(value) if is_host_array else value, wide_dtype(dtype))


def wide_dtype(dtype: Any) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def traced_dtype(leaf: Any) -> Any:
    return leaf.dtype if _is_key(leaf) else jax.dtypes.canonicalize_dtype(leaf.dtype)


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.extended)
