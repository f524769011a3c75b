"""Products with chosen rows of a CSR matrix, in float64, without copying them."""

from typing import Any

import numpy as np

from onepass_jax.linear.kernels.compiler import (
    helper,
    kernel,
    lean_kernel,
    prefetch,
    prefetch_address,
    prefetch_range,
)

AHEAD = 4  # rows between asking for a row and using it
CACHED_BYTES = 2**21  # a larger table of weights is prefetched too


@helper
def prefetch_rows(values: Any, indices: Any, starts: Any, order: Any, i: int) -> None:
    """Start to load the sparse rows that follow position `i`: shuffled, each is a cache miss."""
    if i + 2 * AHEAD < len(order):
        prefetch(starts, order[i + 2 * AHEAD])
        row = order[i + AHEAD]
        prefetch_range(indices, starts[row], starts[row + 1])
        prefetch_range(values, starts[row], starts[row + 1])


@helper
def prefetch_dense_rows(X: Any, order: Any, i: int) -> tuple[int, int]:
    """Start to load rows that follow. Return where the halves of one lie, for `simd` to fetch."""
    start, size, last = np.intp(X.ctypes.data), X.shape[1] * X.itemsize, len(order) - 1
    far = start + order[np.uint64(min(i + AHEAD, last))] * size
    prefetch_address(far)  # the two ends first, so that the row's pages are in the TLB
    prefetch_address(far + size - 1)
    front = start + order[np.uint64(min(i + AHEAD // 2, last))] * size
    return front, front + size // 2


@kernel
def times(values: Any, indices: Any, starts: Any, order: Any, W: Any) -> Any:
    """X[order] @ W. Features past the end of W have weight 0."""
    out = np.zeros((len(order), W.shape[1]))
    flat, known = W.ravel(), np.uint64(len(W))
    for i, row in enumerate(order):
        prefetch_rows(values, indices, starts, order, i)
        if W.shape[1] == 1:
            total = 0.0
            for p in range(starts[row], starts[row + 1]):
                total += values[p] * (flat[indices[p]] if indices[p] < known else 0.0)
            out[i, 0] = total
            continue
        for p in range(starts[row], starts[row + 1]):
            j, x = indices[p], values[p]
            if j >= known:
                out[i, 0] += 0 * x  # a NaN must still show
                continue
            for k in range(W.shape[1]):
                out[i, k] += x * W[j, k]
    return out


@kernel
def add_transposed(values: Any, indices: Any, starts: Any, order: Any, G: Any, out: Any) -> None:
    """out += X[order]' @ G."""
    flat = out.ravel()
    for i, row in enumerate(order):
        prefetch_rows(values, indices, starts, order, i)
        if G.shape[1] == 1:
            g = G[i, 0]
            for p in range(starts[row], starts[row + 1]):
                flat[indices[p]] += values[p] * g
            continue
        for p in range(starts[row], starts[row + 1]):
            j, x = indices[p], values[p]
            for k in range(G.shape[1]):
                out[j, k] += x * G[i, k]


@lean_kernel
def add_squares(values: Any, indices: Any, starts: Any, order: Any, G: Any, out: Any) -> None:
    """out += (X[order]²)' @ G. Duplicate entries are squared apart."""
    for i, row in enumerate(order):
        for p in range(starts[row], starts[row + 1]):
            for k in range(G.shape[1]):
                out[indices[p], k] += np.float64(values[p]) ** 2 * G[i, k]


@helper
def add_half_outer(values: Any, indices: Any, first: int, last: int, h: float, out: Any) -> None:
    """out += A, where A + A' = h·xx' for the row x stored from `first` to `last`."""
    for p in range(np.uint64(first), np.uint64(last)):
        line, x = out[indices[p]], h * values[p]
        line[indices[p]] += 0.5 * x * values[p]
        for q in range(p + np.uint64(1), np.uint64(last)):
            line[indices[q]] += x * values[q]


@lean_kernel
def add_half_gram(values: Any, indices: Any, starts: Any, order: Any, h: Any, out: Any) -> None:
    """out += A, where A + A' = X[order]' diag(h) X[order]."""
    for i, row in enumerate(order):
        prefetch_rows(values, indices, starts, order, i)
        add_half_outer(values, indices, starts[row], starts[row + 1], h[i], out)
