"""What the readers of all formats share: their options, their output and their interface."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from onepass_jax.core.errors import InputError, check_choice
from onepass_jax.data.opening import Source

if TYPE_CHECKING:
    from onepass_jax.data.schema import Schema

FORMATS = ("libsvm", "csv", "parquet", "npy", "npz", "idx")
MAX_FEATURE_INDEX = 100_000_000
INDICATORS_KEPT_DENSE = 8  # for each text column; with more, the features are sparse


@dataclasses.dataclass(frozen=True)
class Options:
    """How to read a file. `Stream` describes each field."""

    target: str | int | None = None
    format: str | None = None
    header: bool | None = None
    ignore: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    missing: str = "drop"
    scale: str | None = None
    index_base: int | None = None
    labelled: bool = True

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("drop", "impute", "error"))
        if self.format is not None:
            check_choice("format", self.format, FORMATS)
        if self.scale is not None:
            check_choice("scale", self.scale, ("standard", "unit"))
        if self.index_base not in (None, 0, 1):
            raise InputError(f"index_base must be 0 or 1, but is {self.index_base!r}.")

    def refuse_columns(self, name: str, kind: str) -> None:
        if self.ignore or self.categorical or self.header is not None:
            raise InputError(
                f"{name} is {kind}, with no named columns: leave out the options ignore, "
                "categorical and header. If it is a table, say so with format csv."
            )


class Block(NamedTuple):
    """Parsed rows, before a schema turns them into features.

    Attributes:
        numbers: The numeric columns, dense with NaN for a missing cell, or CSR.
        words: The text columns by name, as Arrow arrays with null for a missing cell.
        target: Floats, or an Arrow array of text; None if it was not asked for.
        as_written: Whether the CSR indices are a LIBSVM file's own, still to be shifted.
    """

    numbers: Any
    words: dict[str, Any]
    target: Any
    as_written: bool = False

    @property
    def rows(self) -> int:
        return self.numbers.shape[0]

    @property
    def nbytes(self) -> int:
        """The memory that it takes, with what its indicator features may take."""
        X = self.numbers
        size = X.data.nbytes + X.indices.nbytes if sp.issparse(X) else X.nbytes
        size += sum(column.nbytes for column in self.words.values())
        return size + 8 * self.rows * (1 + INDICATORS_KEPT_DENSE * len(self.words))

    def select(self, keep: np.ndarray) -> "Block":
        """The rows where `keep` is true."""

        def column(values: Any) -> Any:
            return values[keep] if isinstance(values, np.ndarray) else values.filter(keep)

        words = {name: column(values) for name, values in self.words.items()}
        target = None if self.target is None else column(self.target)
        return Block(self.numbers[keep], words, target, self.as_written)


def join(blocks: Sequence[Block]) -> Block:
    """The rows of all the blocks, in new arrays."""
    first = blocks[0]
    return Block(
        stack([block.numbers for block in blocks]),
        {name: _chain([block.words[name] for block in blocks]) for name in first.words},
        None if first.target is None else _chain([block.target for block in blocks]),
        first.as_written,
    )


def stack(parts: Sequence[Any]) -> Any:
    """Stack dense arrays, or CSR arrays of any widths."""
    if not sp.issparse(parts[0]):
        return np.concatenate(parts)
    offsets = np.cumsum([0] + [part.nnz for part in parts])
    ends = [part.indptr[1:] + offset for part, offset in zip(parts, offsets, strict=False)]
    index_type = np.int32 if offsets[-1] < 2**31 else np.int64
    indptr = np.concatenate([[0], *ends], dtype=index_type)
    indices = np.concatenate([part.indices for part in parts], dtype=index_type)
    data = np.concatenate([part.data for part in parts])
    shape = (len(indptr) - 1, max(part.shape[1] for part in parts))
    return sp.csr_array((data, indices, indptr), shape=shape)


def _chain(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    import pyarrow as pa

    return pa.concat_arrays(parts)


def locate_rows(name: str, start: int) -> Callable[[int], str]:
    """`Parsed.where` for a format with no lines."""
    return lambda row: f"{name}, row {start + row + 1}"


def refuse_infinity(
    values: np.ndarray, name_of: Callable[[int], str], where: Callable[[int], str]
) -> None:
    if (infinite := np.isinf(values)).any():
        row, column = np.argwhere(infinite)[0]
        raise InputError(
            f"{where(row)}: the value of {name_of(column)!r} is infinite or too large. "
            "Mend it, or mark it as missing."
        )


class Parsed(NamedTuple):
    block: Block
    where: Callable[[int], str]  # from a row of the block to "file, line 7"
    empty_rows: int = 0  # skipped, as they held nothing but delimiters


Task = Callable[[], Parsed]


class Reader:
    """One format. It cuts a file into tasks, which may run on any thread.

    Attributes:
        schema: The one given, or else a new one with the file's columns.
        parts: How many parts can be read in any order; None if only from start to end.
        small_parts: Whether a part is a single task, so that a small buffer holds many.
        rows: The number of rows, where the format states it.
    """

    schema: "Schema"
    parts: int | None = None
    small_parts: bool = True
    rows: int | None = None

    def tasks(self, source: Source, order: np.ndarray | None) -> Iterator[Task]:
        """The tasks for the parts in `order`, or for the whole file from its start."""
        raise NotImplementedError
