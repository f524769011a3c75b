"""Parsed rows, on their way from a reader to a schema."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

from onepass_jax.core.arrays import Matrix

ArrowArray: TypeAlias = Any  # Arrow is imported only for files that need it
Cells: TypeAlias = Any  # a column: numbers in NumPy, or text in an `ArrowArray`
Role = Literal["offset", "sample_weight", "groups", "second_groups"]  # of a side column
GROUP_ROLES: tuple[Role, ...] = ("groups", "second_groups")  # the second, to cluster two ways

INDICATORS_KEPT_DENSE = 8  # for each text column; with more, sparse features take far less room


class Block(NamedTuple):
    """Parsed rows, before a schema turns them into features.

    Attributes:
        numbers: The numeric columns, dense with NaN for a missing cell, or CSR.
        words: The text columns by name, as Arrow dictionary arrays with null for a missing cell.
        target: Floats, or an Arrow array of text; None if it was not asked for.
        as_written: Whether the CSR indices are a LIBSVM file's own, still to be shifted.
        side: Offsets and weights as floats, and the ids of groups as an Arrow array.
    """

    numbers: Matrix
    words: dict[str, ArrowArray]
    target: Cells
    as_written: bool = False
    side: Mapping[Role, Cells] = {}

    @property
    def rows(self) -> int:
        return self.numbers.shape[0]

    @property
    def nbytes(self) -> int:
        """The memory that it takes, with what its indicator features may take."""
        X = self.numbers
        size = X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes
        size += sum(map(_spelled_bytes, self.words.values()))
        return size + 8 * self.rows * (1 + len(self.side) + INDICATORS_KEPT_DENSE * len(self.words))

    def select(self, keep: np.ndarray | slice) -> "Block":
        """A copy of the rows where `keep` is true, or of a slice."""
        rows = np.arange(self.rows)[keep]

        def column(values: Cells) -> Cells:
            if isinstance(values, np.ndarray):
                return values[rows]
            return _chain([values[keep]]) if isinstance(keep, slice) else values.filter(keep)

        words = {name: column(values) for name, values in self.words.items()}
        target = None if self.target is None else column(self.target)
        side = {role: column(values) for role, values in self.side.items()}
        X = self.numbers
        X = X.take(rows, axis=0) if isinstance(X, np.ndarray) else X[rows]
        return Block(X, words, target, self.as_written, side)


def codes_of(words: ArrowArray) -> np.ndarray:
    """Each cell's place in the column's dictionary; -1 if it is missing."""
    return (words.indices.fill_null(-1) if words.null_count else words.indices).to_numpy()


def _spelled_bytes(words: ArrowArray) -> int:
    """The size of a text column with each cell spelled out. Where chunks end depends on it."""
    text, rows = words.dictionary, len(words)
    ends = np.frombuffer(text.buffers()[1], np.int64, len(text) + 1) if len(text) else np.zeros(1)
    counts = np.bincount(
        words.indices.drop_null() if words.null_count else codes_of(words), minlength=len(text)
    )
    return int(counts @ (ends[1:] - ends[:-1])) + 8 * rows + (rows + 7) // 8


def join(blocks: Sequence[Block]) -> Block:
    """The rows of all the blocks, in new arrays."""
    first = blocks[0]
    return Block(
        stack([block.numbers for block in blocks]),
        {name: _chain([block.words[name] for block in blocks]) for name in first.words},
        None if first.target is None else _chain([block.target for block in blocks]),
        first.as_written,
        {role: _chain([block.side[role] for block in blocks]) for role in first.side},
    )


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Stack dense arrays, or CSR arrays of any widths."""
    parts = [X for X in matrices if not isinstance(X, np.ndarray)]
    if not parts:
        return np.concatenate([np.asarray(X) for X in matrices])
    offsets = np.cumsum([0] + [part.nnz for part in parts])
    ends = [part.indptr[1:] + offset for part, offset in zip(parts, offsets, strict=False)]
    index_type = np.int32 if offsets[-1] < 2**31 else np.int64
    indptr = np.concatenate([[0], *ends], dtype=index_type)
    indices = np.concatenate([part.indices for part in parts], dtype=index_type)
    data = np.concatenate([part.data for part in parts])
    shape = (len(indptr) - 1, max(part.shape[1] for part in parts))
    return sp.csr_array((data, indices, indptr), shape=shape)


def _chain(parts: Sequence[Cells]) -> Cells:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    import pyarrow as pa

    return pa.concat_arrays(parts)
