"""How the kernels are compiled, and the prefetch instruction."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numba.extending
from llvmlite import ir
from numba.core import cgutils

# Sums may be reordered, for SIMD. NaN and infinity keep their meaning: that is how bad input and
# divergence are noticed.
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_CACHE_LINE = 64


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls, and cache it on disk if there is room to write."""
    try:
        return numba.njit(cache=True, nogil=True, **OPTIONS, **options)(function)
    except RuntimeError:  # no folder for the cache, as in a read-only container
        return numba.njit(nogil=True, **OPTIONS, **options)(function)


def lean_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that makes no array, and so need not count references at every row."""
    return kernel(function, _nrt=False)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function into the kernels that call it."""
    return numba.njit(forceinline=True, **OPTIONS)(function)


def exact_helper(function: Callable[..., Any]) -> Any:
    """A `helper` whose sums stay in the order written."""
    return numba.njit(forceinline=True, fastmath={"contract"}, error_model="numpy")(function)


@helper
def is_finite(x: float) -> bool:
    """Numba's own `isfinite` tests x − x, which reordering turns into 0."""
    return abs(x) < math.inf


def intrinsic(typer: Callable[..., Any]) -> Any:
    """Numba's decorator, without the annotations that count the typing context as an argument."""
    return numba.extending.intrinsic(typer)


def emit_prefetch(builder: Any, address: Any) -> None:
    int32 = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), *map(int32, (0, 3, 1))])


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return numba.void(numba.intp), generate


@helper
def prefetch(array: Any, index: int) -> None:
    """Ask for the cache line of `array[index]`. It is a hint, harmless at any address."""
    prefetch_address(numba.intp(array.ctypes.data) + numba.intp(index) * array.strides[0])


@helper
def prefetch_range(array: Any, start: int, stop: int) -> None:
    """Ask for every cache line of `array[start:stop]`."""
    base, stride = numba.intp(array.ctypes.data), array.strides[0]
    first = (base + numba.intp(start) * stride) & -_CACHE_LINE
    for address in range(first, base + numba.intp(stop) * stride, _CACHE_LINE):
        prefetch_address(address)
