"""A dot product and an axpy in explicit vector instructions.

LLVM's own loops take 32 entries at a time and finish one by one, which triples the time of a short
row. Here the last vector of `x` is loaded under a mask. `w` must have room for a whole last vector:
see `zeros`. Both arrays are contiguous, 1-D and of one type, and nothing is checked.

Each loop also prefetches half of `x`'s size in bytes from the address `upcoming`. Spread through
the arithmetic, the wait for a shuffled row overlaps with it; in one burst it does not.
"""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from onepass_jax.linear.kernels.compiler import emit_prefetch, intrinsic

LANES = 16
_INT32 = ir.IntType(32)
_FLAGS = ("reassoc", "contract", "nsz")


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros whose last axis is extended to whole vectors, each aligned with a cache line."""
    shape = (*shape[:-1], -(-shape[-1] // LANES) * LANES)
    size = int(np.prod(shape))
    room = np.zeros(size + LANES, dtype)
    skip = -room.ctypes.data % 64 // room.itemsize
    return room[skip : skip + size].reshape(shape)


def _splat(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANES)(None))


def _vectors(context: Any, builder: Any, types: Any, arguments: Any) -> Iterator[tuple[Any, ...]]:
    """Emit the loop, and then its tail. For each, yield w's address and the vectors of w and x."""
    w, x = (context.make_array(types[i])(context, builder, arguments[i]) for i in (0, 1))
    length = x.nitems
    lanes, vector = (
        length.type(LANES),
        ir.VectorType(context.get_data_type(types[0].dtype), LANES),
    )
    align = types[0].dtype.bitwidth // 8

    def address(array: Any, offset: Any) -> Any:
        return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

    rest = builder.urem(length, lanes)
    whole = builder.sub(length, rest)
    with cgutils.for_range_slice(builder, length.type(0), whole, lanes) as (offset, _):
        emit_prefetch(
            builder, builder.add(arguments[-1], builder.mul(offset, offset.type(align // 2)))
        )
        at = address(w, offset)
        yield at, builder.load(at, align=align), builder.load(address(x, offset), align=align)
    with builder.if_then(builder.icmp_unsigned("!=", rest, rest.type(0))):
        places = ir.VectorType(_INT32, LANES)([_INT32(lane) for lane in range(LANES)])
        mask = builder.icmp_signed("<", places, _splat(builder, builder.trunc(rest, _INT32)))
        operands = [address(x, whole), _INT32(align), mask, vector(None)]
        kind = ir.FunctionType(vector, [operand.type for operand in operands])
        name = f"llvm.masked.load.v{LANES}f{8 * align}.p0"
        tail = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)
        at = address(w, whole)
        yield at, builder.load(at, align=align), tail


@intrinsic
def dot(_: Any, w: Any, x: Any, upcoming: Any) -> Any:
    """w[:len(x)] @ x."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(w.dtype), LANES)
        total = cgutils.alloca_once(builder, vector)
        builder.store(vector(None), total)
        for _, left, right in _vectors(context, builder, signature.args, arguments):
            product = builder.fmul(left, right, flags=_FLAGS)
            builder.store(builder.fadd(builder.load(total), product, flags=_FLAGS), total)
        parts = [builder.extract_element(builder.load(total), _INT32(i)) for i in range(LANES)]
        while (half := len(parts) // 2) > 0:
            parts = [builder.fadd(parts[i], parts[i + half], flags=_FLAGS) for i in range(half)]
        return parts[0]

    return (w.dtype(w, x, numba.intp), generate) if w.dtype == x.dtype else None


@intrinsic
def add_multiple(_: Any, w: Any, x: Any, factor: Any, upcoming: Any) -> Any:
    """w[:len(x)] += factor·x."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        factors = _splat(builder, arguments[2])
        for at, left, right in _vectors(context, builder, signature.args, arguments):
            total = builder.fadd(left, builder.fmul(factors, right, flags=_FLAGS), flags=_FLAGS)
            builder.store(total, at, align=w.dtype.bitwidth // 8)

    return (numba.void(w, x, w.dtype, numba.intp), generate) if w.dtype == x.dtype else None
