"""How the kernels are compiled, and the prefetch instruction."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

# Sums may be reordered, for SIMD. NaN and infinity keep their meaning: that is how bad input and
# divergence are noticed.
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_CACHE_LINE = 64


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it on disk if there is room to write."""
    try:
        return numba.njit(cache=True, nogil=True, **OPTIONS)(function)
    except RuntimeError:  # no folder for the cache, as in a read-only container
        return numba.njit(nogil=True, **OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function into the kernels that call it."""
    return numba.njit(forceinline=True, **OPTIONS)(function)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(function, [pointer, int32(0), int32(3), int32(1)])

    return numba.void(numba.intp), generate


@helper
def prefetch(array: Any, index: int) -> None:
    """Ask for the cache line of `array[index]`. It is a hint, harmless at any address."""
    _prefetch(numba.intp(array.ctypes.data) + numba.intp(index) * array.strides[0])


@helper
def prefetch_range(array: Any, start: int, stop: int) -> None:
    """Ask for every cache line of `array[start:stop]`."""
    base, stride = numba.intp(array.ctypes.data), array.strides[0]
    first = (base + numba.intp(start) * stride) & -_CACHE_LINE
    for address in range(first, base + numba.intp(stop) * stride, _CACHE_LINE):
        _prefetch(address)
