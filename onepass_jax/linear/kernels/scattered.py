"""A dot product and an axpy between a sparse row and a flat table of weights.

Feature j's weight is `table[j * stride]`. Indices and strides are unsigned, and nothing is checked.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir

from onepass_jax.linear.kernels.compiler import exact_helper, helper, intrinsic, prefetch


class Row(NamedTuple):
    values: Any
    indices: Any


@helper
def row(values: Any, indices: Any, starts: Any, number: int) -> Row:
    """A row of a CSR matrix."""
    first, last = np.intp(starts[number]), np.intp(starts[number + 1])
    return Row(values[first:last], indices[first:last])


@exact_helper
def dot(table: Any, stride: int, x: Row) -> float:
    """Four sums in turn. Free to reorder them, LLVM would gather, which can take twice as long."""
    values, indices = x
    a = b = c = d = table.dtype.type(0)
    for four in range(len(values) // 4):
        a += table[indices[4 * four] * stride] * values[4 * four]
        b += table[indices[4 * four + 1] * stride] * values[4 * four + 1]
        c += table[indices[4 * four + 2] * stride] * values[4 * four + 2]
        d += table[indices[4 * four + 3] * stride] * values[4 * four + 3]
    for p in range(len(values) // 4 * 4, len(values)):
        a += table[indices[p] * stride] * values[p]
    return (a + b) + (c + d)


@intrinsic
def _add_to_pair(_: Any, table: Any, at: Any, x: Any, left: Any, right: Any) -> Any:
    """table[at] += left·x and table[at + 1] += right·x, with one load and one store."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, at, x, left, right = arguments
        pair, align = ir.VectorType(x.type, 2), table.dtype.bitwidth // 8

        def vector(*items: Any) -> Any:
            result = pair(None)
            for lane, item in enumerate(items):
                result = builder.insert_element(result, item, ir.IntType(32)(lane))
            return result

        start = context.make_array(table)(context, builder, array).data
        address = builder.bitcast(builder.gep(start, [at]), pair.as_pointer())
        moves = builder.fmul(vector(x, x), vector(left, right))
        builder.store(builder.fadd(builder.load(address, align=align), moves), address, align=align)

    return numba.void(table, numba.uint64, *[table.dtype] * 3), generate


@helper
def add_with_echo(table: Any, stride: int, x: Row, move: float, echo: float, upcoming: Any) -> None:
    """Add move·x to the weights and, if `stride` is 2, echo·x to the numbers beside them.

    Meanwhile fetch the weights of the features `upcoming`.
    """
    values, indices = x
    left, right = table.dtype.type(move), table.dtype.type(echo)
    for p in range(len(values)):
        if p < len(upcoming):
            prefetch(table, upcoming[p] * stride)
        if stride == 2:
            _add_to_pair(table, indices[p] * stride, values[p], left, right)
        else:
            table[indices[p]] += left * values[p]
