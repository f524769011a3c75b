"""A row's way in, step 3: join a file's pieces into chunks, and encode them by its schema."""

import contextlib
import copy
import math
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onepass_jax.core.arrays import Matrix
from onepass_jax.core.errors import InputError, OnePassWarning
from onepass_jax.core.read_ahead import prefetched
from onepass_jax.data import doubts, pipeline
from onepass_jax.data.blocks import Block, Role, join
from onepass_jax.data.gaps import GapCounts
from onepass_jax.data.pieces import DataFile, Piece, TargetRule, checked, total_gaps
from onepass_jax.data.schema import Schema
from onepass_jax.data.survey import Survey, survey


class Encoded(NamedTuple):
    X: Matrix
    y: np.ndarray | None  # if targets were asked for
    side: dict[Role, np.ndarray]


class Passes:
    """The passes over one file. Its survey comes first, and is made once.

    Args:
        is_new: Whether the schema is this file's own, and not one that was given.
        grows: Whether the schema takes in each new feature, as it does in training.
    """

    def __init__(self, file: DataFile, *, is_new: bool, grows: bool) -> None:
        self._file, self._is_new, self._grows = file, is_new, grows
        self.name, self.repeatable = file.name, file.size is not None
        self.layout = file.reader.layout
        self._survey: Survey | None = None
        self._begun: Iterator[Piece] | None = None
        self._warned = self.has_grown = False

    def survey(self, rule: TargetRule | None = None, *, limit: float | None = None) -> Survey:
        """Settle the schema on `limit` bytes: by default the memory if it grows, else a chunk."""
        if self._survey is None:
            limit = limit or (self._file.memory if self._grows else self._file.chunk_bytes)
            self._survey, self._begun = survey(
                self._file, limit, rule, is_new=self._is_new, grows=self._grows
            )
        return self._survey

    def handed_over(self) -> "Passes":
        """The same passes with a schema of their own. They go on with any pass that has begun."""
        schema, other = copy.deepcopy(self.survey().schema), copy.copy(self)
        other._survey, self._begun = self.survey()._replace(schema=schema), None
        return other

    def read(self, rule: TargetRule | None = None) -> Encoded:
        """The whole file at once, whatever its size."""
        schema = self.survey(rule, limit=math.inf).schema
        pieces = list(self._pieces(None, rule))
        gaps, block = total_gaps(pieces), self._joined(pieces)
        del pieces
        encoded = _encoded(schema, block, gaps)
        self._finish(gaps)
        return encoded

    def chunks(
        self, rng: np.random.Generator | None, rule: TargetRule | None = None
    ) -> Iterator[Encoded]:
        """One pass. With `rng`, each chunk draws on as much of the file as the format allows.

        The rows within a chunk are left for the caller to shuffle, which a learner does without
        a copy. The chunks depend only on the file, `memory` and the state of `rng`.
        """
        self.survey(rule)
        gaps, check = GapCounts(), pipeline.OrderCheck()
        with contextlib.closing(prefetched(self._chunks(rng, rule, gaps))) as chunks:
            for chunk in chunks:
                if rng is not None and chunk.y is not None:
                    check.add(chunk.y)
                yield chunk
        if check.looks_ordered and not self._warned:
            warnings.warn(self.order_advice(), OnePassWarning, stacklevel=2)
        self._finish(gaps)

    def order_advice(self) -> str:
        """What to do about a file that cannot be shuffled well enough."""
        remedy = "Save it as an uncompressed file, which can be read in any order; or shuffle"
        remedy, memory = "Shuffle" if self._file.reader.parts else remedy, self._file.memory / 2**20
        return (
            f"{self.name} looks sorted by its labels, and {memory:g} MiB are too few to shuffle "
            f"it, which harms a fit. {remedy} its rows first (with shuf, say); or raise the option "
            "memory."
        )

    def _chunks(
        self, rng: np.random.Generator | None, rule: TargetRule | None, gaps: GapCounts
    ) -> Generator[Encoded, None, None]:
        order = None
        if rng is not None and not self.survey().fits and (parts := self._file.reader.parts):
            order = pipeline.spread_order(parts, rng)
        needs_buffer = rng is not None and (order is None or not self._file.reader.small_parts)
        buffer, schema = self._file.buffer if needs_buffer else 0, self.survey().schema
        buffer = self._file.memory if needs_buffer and self.survey().fits else buffer
        for batch in pipeline.batches(
            self._pieces(order, rule),
            lambda piece: piece.nbytes,
            size=buffer if needs_buffer and self.survey().fits else self._file.chunk_bytes,
            buffer=buffer,
            rng=rng if needs_buffer else None,
        ):
            gaps.add(total_gaps(batch))
            block = self._joined(batch)
            batch.clear()
            if block.rows:
                yield _encoded(schema, block, gaps)

    def _joined(self, pieces: Sequence[Piece]) -> Block:
        block, schema = join([piece.block for piece in pieces]), self.survey().schema
        if self._grows:
            if self._file.options.index_base is None and schema.lacks_index_zero(block):
                raise InputError(
                    f"{self.name} has the index 0, but the first rows of training had none, and "
                    "so the indices were settled to start at 1. Train with the index base 0."
                )
            features = schema.features
            schema.grow([block], self.name)
            self.has_grown |= schema.features > features
        return block

    def _finish(self, gaps: GapCounts) -> None:
        gaps.require_rows(self.name)
        if self._warned:
            return
        self._warned, schema = True, self.survey().schema
        if self._is_new and schema.seen is not None:
            schema.seen.update({"rows": gaps.kept, "dropped": gaps.dropped, "is_sample": False})
        gaps.warn(self.name, knows_means=schema.means is not None)
        if self._is_new and self.layout is not None:
            doubts.warn_of_spellings(self.name, schema, self.layout.declared)

    def _pieces(self, order: np.ndarray | None, rule: TargetRule | None) -> Iterator[Piece]:
        """One pass, which in the file's own order takes up the one that the survey began."""
        begun = None
        if order is None:
            begun, self._begun = self._begun, None
        return checked(begun or self._file.pieces(order), self.survey().schema, rule)


def _encoded(schema: Schema, block: Block, gaps: GapCounts) -> Encoded:
    side = {role: np.asarray(cells) for role, cells in block.side.items()}
    return Encoded(*schema.encode(block, gaps.unseen), side)
