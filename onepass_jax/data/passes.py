"""The passes over one file: its survey, its shuffled chunks, and the whole of it at once."""

import collections
import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError, OnePassWarning
from onepass_jax.core.files import PathLike
from onepass_jax.core.progress import progress_bar
from onepass_jax.data import pipeline
from onepass_jax.data.blocks import Block, Options, Task, join
from onepass_jax.data.formats import open_reader
from onepass_jax.data.gaps import Tally, handle_missing
from onepass_jax.data.opening import Source
from onepass_jax.data.schema import Schema

_CHUNKS_IN_MEMORY = 16
_PIECES_IN_CHUNK = 64
_MAX_PIECE_BYTES = 2**19


class Survey(NamedTuple):
    fits: bool  # in `memory`
    rows: int | None  # exact if it fits, else an estimate; None for a pipe
    targets: np.ndarray  # the distinct ones in the sample


class _Piece(NamedTuple):
    block: Block
    tally: Tally
    fraction_read: float | None


class Passes:
    """What a `Stream` does.

    Attributes:
        schema: The one given, or a new one. If it `grows`, it takes in each new feature.
        target_rule: Marks the targets to refuse, and says why, while their lines are known.
    """

    def __init__(
        self, path: PathLike, options: Options, schema: Schema | None, memory: float, *, grows: bool
    ) -> None:
        self._options, self._grows, self._is_new = options, grows, schema is None
        self.target_rule: Callable[[np.ndarray], tuple[np.ndarray, str]] | None = None
        self._memory = int(memory * 2**20)
        self._chunk_bytes = max(1, self._memory // _CHUNKS_IN_MEMORY)
        piece_bytes = min(max(self._chunk_bytes // _PIECES_IN_CHUNK, 256), _MAX_PIECE_BYTES)
        source = Source(path)
        try:
            self._reader = open_reader(source, self._options, schema, piece_bytes)
        except BaseException:
            source.close()
            raise
        self._path, self._size, self.name = path, source.size, source.name
        self._pipe = source if source.size is None else None
        if self._pipe is None:
            source.close()  # each pass opens the file anew

        self.repeatable, self.schema = source.size is not None, self._reader.schema
        if self._is_new:
            self.schema.scale = options.scale
        self._survey: Survey | None = None
        self._begun: tuple[collections.deque[_Piece], Iterator[_Piece]] | None = None
        self._warned = self.has_grown = False

    def survey(self, *, limit: float | None = None) -> Survey:
        """Read up to `limit` bytes, by default `memory` for training, and settle the schema.

        If the file is larger and its format allows, a sample from all over it is used instead.
        """
        if self._survey is not None:
            return self._survey
        limit = limit or (self._memory if self._grows else self._chunk_bytes)
        parts = self._reader.parts
        sample: Sequence[_Piece] = ()
        fits = False
        if not parts or (self._size or 0) <= limit:
            pieces = self._pieces(None)
            sample, fits = _take(pieces, limit)
            self._begun = sample, pieces
        rows: float | None = self._reader.rows
        if not fits and parts:
            self._begun, sample = None, ()
            order = pipeline.spread_order(parts, np.random.default_rng(0))
            with contextlib.closing(self._pieces(order)) as pieces:
                sample, _ = _take(pieces, self._chunk_bytes if self._reader.small_parts else limit)
        tally = _total(sample)
        tally.require_rows(self.name)
        if fits:
            rows = tally.kept
        elif rows is not None:
            rows *= tally.kept / (tally.kept + tally.dropped)
        elif fraction := len(sample) / parts if parts else sample[-1].fraction_read:
            rows = tally.kept / fraction

        blocks = [piece.block for piece in sample if piece.block.rows]
        self._settle(blocks, tally.kept)
        targets = [np.unique(self.schema.targets(b)) for b in blocks if b.target is not None]
        distinct = np.unique(np.concatenate(targets or [np.empty(0)]))
        self._survey = Survey(fits, None if rows is None else round(rows), distinct)
        return self._survey

    def _settle(self, sample: list[Block], rows: int) -> None:
        if self.schema.index_base is None and sample[0].as_written:
            lowest = min(int(block.numbers.indices.min(initial=1)) for block in sample)
            base = lowest if self._options.index_base is None else self._options.index_base
            self.schema = dataclasses.replace(self.schema, index_base=base)
        if self._is_new:
            self.schema.settle(sample, self.name)
            _warn_of_identifiers(self.schema, rows, self.name)

    def read(self) -> tuple[Any, Any]:
        """The whole file at once, whatever its size."""
        self.survey(limit=math.inf)
        pieces = list(self._all_pieces(None))
        tally, block = _total(pieces), self._joined(pieces)
        del pieces
        X, y = self.schema.encode(block, tally.unseen)
        self._finish(tally)
        return X, y

    def chunks(self, rng: np.random.Generator | None) -> Iterator[tuple[Any, Any]]:
        """One pass. With `rng`, each chunk draws on as much of the file as the format allows.

        The rows within a chunk are left for the caller to shuffle, which a learner does without
        a copy. The chunks depend only on the file, `memory` and the state of `rng`.
        """
        self.survey()
        tally, check = Tally(), pipeline.OrderCheck()
        with contextlib.closing(pipeline.prefetched(self._chunks(rng, tally))) as chunks:
            for X, y in chunks:
                if rng is not None and y is not None:
                    check.add(y)
                yield X, y
        if check.looks_ordered and not self._warned:
            warnings.warn(self.order_advice(), OnePassWarning, stacklevel=2)
        self._finish(tally)

    def order_advice(self) -> str:
        """What to do about a file that cannot be shuffled well enough."""
        remedy = "Save it as an uncompressed file, which can be read in any order; or shuffle"
        return (
            f"{self.name} looks sorted by its labels, and {self._memory / 2**20:g} MiB are too few "
            f"to shuffle it, which harms a fit. {'Shuffle' if self._reader.parts else remedy} its "
            "rows first (with shuf, say); or raise the option memory."
        )

    def _chunks(
        self, rng: np.random.Generator | None, tally: Tally
    ) -> Generator[tuple[Any, Any], None, None]:
        parts, order = self._reader.parts, None
        if rng is not None and parts and not self.survey().fits:
            order = pipeline.spread_order(parts, rng)
        needs_buffer = rng is not None and (order is None or not self._reader.small_parts)
        for batch in pipeline.batches(
            self._all_pieces(order),
            lambda piece: piece.block.nbytes,
            size=self._memory if needs_buffer and self.survey().fits else self._chunk_bytes,
            buffer=self._memory if needs_buffer else 0,
            rng=rng if needs_buffer else None,
        ):
            tally.add(_total(batch))
            block = self._joined(batch)
            batch.clear()
            if block.rows:
                yield self.schema.encode(block, tally.unseen)

    def _joined(self, pieces: Sequence[_Piece]) -> Block:
        block = join([piece.block for piece in pieces])
        if self._grows:
            features = self.schema.features
            self.schema.grow([block], self.name)
            self.has_grown |= self.schema.features > features
        return block

    def _finish(self, tally: Tally) -> None:
        tally.require_rows(self.name)
        if not self._warned:
            self._warned = True
            tally.warn(self.name, knows_means=self.schema.means is not None)

    def _all_pieces(self, order: np.ndarray | None) -> Iterator[_Piece]:
        """One pass, which in the file's own order takes up what the survey has read."""
        if order is None and self._begun is not None:
            (held, rest), self._begun = self._begun, None
            while held:
                yield held.popleft()
            yield from rest
        else:
            yield from self._pieces(order)

    def _pieces(self, order: np.ndarray | None) -> Generator[_Piece, None, None]:
        if self._size is None and self._pipe is None:
            raise InputError(
                f"{self.name} can be read only once. For more passes, save it to a file."
            )
        source, self._pipe = self._pipe or Source(self._path), None

        def complete(task: Task, fraction_read: float | None) -> _Piece:
            (block, where, _), tally = handle_missing(task(), self._options.missing, self.schema)
            if self.target_rule is not None and block.rows:
                y = self.schema.targets(block)
                bad, why = self.target_rule(y)
                if bad.any():
                    row = int(bad.argmax())
                    raise InputError(f"{where(row)}: the target is {y[row].item()!r}, but {why}")
            return _Piece(block, tally, fraction_read)

        with contextlib.closing(source):
            yield from pipeline.run_in_order(
                functools.partial(complete, task, source.fraction_read)
                for task in self._reader.tasks(source, order)
            )


def _take(pieces: Iterator[_Piece], limit: float) -> tuple[collections.deque[_Piece], bool]:
    """Pieces up to the first that passes `limit` bytes, and whether they are all there are."""
    taken: collections.deque[_Piece] = collections.deque()
    with progress_bar(None, description="reading", unit=" rows") as bar:
        for piece in pieces:
            taken.append(piece)
            bar.update(piece.block.rows)
            limit -= piece.block.nbytes
            if limit < 0:
                return taken, False
    return taken, True


def _total(pieces: Sequence[_Piece]) -> Tally:
    total = Tally()
    for piece in pieces:
        total.add(piece.tally)
    return total


def _warn_of_identifiers(schema: Schema, rows: int, name: str) -> None:
    for column, known in schema.categories.items():
        if len(known) > max(50, rows / 2):
            warnings.warn(
                f"{name}: the text column {column!r} has {len(known):,} categories in {rows:,} "
                "rows. If it holds names, dates or free text, leave it out with the option ignore.",
                OnePassWarning,
                stacklevel=5,
            )
