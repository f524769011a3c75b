"""A row's way in, step 2: settle the schema, on the start of the file or a sample from all over."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onepass_jax.core.progress import progress_bar
from onepass_jax.data import description, doubts, pipeline
from onepass_jax.data.blocks import Block
from onepass_jax.data.parts import Parts
from onepass_jax.data.pieces import DataFile, Piece, TargetRule, checked, total_gaps
from onepass_jax.data.readers.columns import named_target
from onepass_jax.data.schema import Schema


class Survey(NamedTuple):
    schema: Schema
    fits: bool  # within the limit
    rows: int | None  # exact if it fits, else an estimate; None for a pipe
    targets: np.ndarray  # the distinct ones in the sample


def survey(
    file: DataFile, limit: float, rule: TargetRule | None, *, is_new: bool, grows: bool
) -> tuple[Survey, Iterator[Piece] | None]:
    """Read up to `limit` bytes. If the schema `is_new`, its categories and means are theirs.

    If they were the start of the file, also returns the pass that has so begun, from its first
    piece: a pipe could not be read again, and a file need not be.
    """
    reader, schema = file.reader, file.reader.schema
    fits, begun = False, None

    def count_parts() -> int | None:
        """To know them may take a look at the whole file, which only training needs."""
        return reader.parts if grows or reader.layout is None else None

    is_in_parts = isinstance(reader, Parts)
    cells = (reader.rows or 0) * len(reader.layout.used) if reader.layout and is_in_parts else 0
    if max(file.size or 0, 8 * cells) <= limit or not count_parts():
        pieces = file.pieces(None)
        sample, fits = _take(checked(pieces, schema, rule), limit)
        begun = _resumed(sample, pieces)
    parts = None if fits else count_parts()
    if parts:
        sample, begun, order = (
            collections.deque(),
            None,
            pipeline.spread_order(parts, np.random.default_rng(0)),
        )
        with contextlib.closing(file.pieces(order)) as pieces:
            size = file.chunk_bytes if reader.small_parts else min(limit, file.buffer)
            sample, _ = _take(checked(pieces, schema, rule), size)

    gaps = total_gaps(sample)
    gaps.require_rows(file.name)
    rows: float | None = reader.rows
    if fits:
        rows = gaps.kept
    elif rows is not None:
        rows *= gaps.kept / (gaps.kept + gaps.dropped)
    elif (
        fraction := len(sample) / parts
        if parts and reader.small_parts
        else sample[-1].fraction_read
    ):
        rows = gaps.kept / fraction

    blocks = [piece.block for piece in sample if piece.block.rows]
    if schema.index_base is None and blocks[0].as_written:
        lowest = min(
            int(X.indices.min(initial=1)) for X, *_ in blocks if not isinstance(X, np.ndarray)
        )
        given = file.options.index_base
        schema = dataclasses.replace(schema, index_base=lowest if given is None else given)
    if is_new:
        schema.scale = file.options.scale
        _settle(file, schema, blocks, gaps.kept)
    targets = [np.unique(schema.targets(block)) for block in blocks if block.target is not None]
    distinct = np.unique(np.concatenate(targets or [np.empty(0)]))
    if is_new:
        by_default = reader.layout is not None and file.options.target is None
        names = schema.columns or []
        by_default &= named_target(names, range(len(names))) is None
        schema.seen = description.seen(
            gaps.kept, gaps.dropped, distinct, is_sample=not fits, default_target=by_default
        )
        if isinstance(reader, Parts):
            schema.seen["files"] = reader.files
    return Survey(schema, fits, None if rows is None else round(rows), distinct), begun


def _settle(file: DataFile, schema: Schema, blocks: list[Block], rows: int) -> None:
    layout = file.reader.layout
    counted = {column: schema.count_levels(blocks, column) for column in schema.categories}
    for column, counts in counted.items():
        if layout is not None and column not in layout.declared:
            doubts.check_column(file.name, column, counts)
    schema.settle(blocks, file.name, counted)
    if layout is not None and schema.target not in layout.declared:
        doubts.check_labels(file.name, schema)
    doubts.warn_of_identifiers(file.name, schema, rows)


def _resumed(held: collections.deque[Piece], rest: Iterator[Piece]) -> Iterator[Piece]:
    while held:
        yield held.popleft()  # which frees its memory
    yield from rest


def _take(pieces: Iterator[Piece], limit: float) -> tuple[collections.deque[Piece], bool]:
    """Pieces up to the first that passes `limit` bytes, and whether they are all there are."""
    taken: collections.deque[Piece] = collections.deque()
    with progress_bar(None, description="reading", unit=" rows") as bar:
        for piece in pieces:
            taken.append(piece)
            bar.update(piece.block.rows)
            limit -= piece.nbytes
            if limit < 0:
                return taken, False
    return taken, True
