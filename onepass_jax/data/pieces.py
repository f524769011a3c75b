"""A row's way in, step 1: open its file, and parse it in pieces. Missing cells are dealt with."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.data import pipeline
from onepass_jax.data.blocks import Block
from onepass_jax.data.frames import Frame, is_frame, to_arrow
from onepass_jax.data.gaps import GapCounts, handle_missing
from onepass_jax.data.parts import Parts
from onepass_jax.data.readers import listing
from onepass_jax.data.readers.formats import open_reader
from onepass_jax.data.readers.opening import OpenFile
from onepass_jax.data.readers.reader import Options, Reader, Task
from onepass_jax.data.schema import Schema

TargetRule = Callable[[np.ndarray], tuple[np.ndarray, str]]  # marks targets to refuse; says why


class Piece(NamedTuple):
    block: Block
    nbytes: int  # the block's, which take some work to count
    gaps: GapCounts
    fraction_read: float | None  # of the file, when this piece was cut from it
    where: Callable[[int], str] | None  # names a row's line; None once the targets are checked


class DataFile:
    """A file, a set of parts or a frame, whose format and columns are known.

    Attributes:
        size: In bytes; None for a pipe, which can be read only once.
        memory, chunk_bytes: The bytes of parsed rows that may be held, and that make a chunk.
    """

    def __init__(
        self, path: listing.Paths | Frame, options: Options, schema: Schema | None, memory: float
    ) -> None:
        self.options = options
        self.memory, self.chunk_bytes, piece_bytes = pipeline.sizes(memory)
        self.reader: Reader | Parts
        self.size: int | None
        self._path: str | None = None
        self._pipe: OpenFile | None = None
        if is_frame(path):
            from onepass_jax.data.readers.typed import FrameReader

            self.name, self.size = "the frame", 0
            self.reader = FrameReader(self.name, to_arrow(path), options, schema)
            return
        parts = listing.parts_of(path, None if schema is None else schema.columns or ())
        if len(parts) > 1 or parts[0].keys:
            self.reader = Parts(parts, options, schema, piece_bytes, self.memory)
            self.name, self.size = listing.name_of(path), self.reader.size
            return
        self._path = parts[0].path
        source = OpenFile(self._path)
        try:
            self.reader = open_reader(source, options, schema, piece_bytes)
        except BaseException:
            source.close()
            raise
        self.size, self.name = source.size, source.name
        self._pipe = source if source.size is None else None
        if self._pipe is None:
            source.close()  # each pass opens the file anew

    @property
    def buffer(self) -> int:
        """The bytes for shuffling pieces. Parts that are read side by side take the other half."""
        return self.memory // 2 if isinstance(self.reader, Parts) else self.memory

    def pieces(self, order: np.ndarray | None) -> Generator[Piece, None, None]:
        """The reader's parts in `order`, or else the whole file from its start."""
        if self.size is None and self._pipe is None:
            raise InputError(
                f"{self.name} can be read only once. For more passes, save it to a file."
            )

        def complete(task: Task, fraction_read: float | None) -> Piece:
            parsed, gaps = handle_missing(task(), self.options, self.reader.schema)
            block, given = parsed.block, self.options.given
            same = {x: np.full(block.rows, given[x][0]) for x in given if x not in block.side}
            block = block._replace(side={**block.side, **same})
            return Piece(block, block.nbytes, gaps, fraction_read, parsed.where)

        def run(tasks: Iterable[Callable[[], Piece]]) -> Iterator[Piece]:
            return (t() for t in tasks) if self.reader.light_tasks else pipeline.run_in_order(tasks)

        if isinstance(self.reader, Parts):
            with contextlib.closing(self.reader.tasks(order)) as pairs:
                yield from run(functools.partial(complete, *x) for x in pairs)
            return
        if self._path is None:
            tasks = self.reader.tasks(None, order)  # type: ignore[arg-type]
            yield from run(functools.partial(complete, t, None) for t in tasks)
            return
        source, self._pipe = self._pipe or OpenFile(self._path), None
        with contextlib.closing(source):
            yield from run(
                functools.partial(complete, task, source.fraction_read)
                for task in self.reader.tasks(source, order)
            )


def checked(pieces: Iterable[Piece], schema: Schema, rule: TargetRule | None) -> Iterator[Piece]:
    """Refuse a bad target by its line. Then let go of `where`, which holds the piece's text."""
    for piece in pieces:
        if rule is not None and piece.where is not None and piece.block.rows:
            y = schema.targets(piece.block)
            bad, why = rule(y)
            if bad.any():
                row = int(bad.argmax())
                raise InputError(f"{piece.where(row)}: the target is {y[row].item()!r}, but {why}")
        yield piece._replace(where=None)


def total_gaps(pieces: Iterable[Piece]) -> GapCounts:
    total = GapCounts()
    for piece in pieces:
        total.add(piece.gaps)
    return total
