"""Where the chunks of a pass come from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.data.schema import Schema
from onepass_jax.data.streams import Dataset
from onepass_jax.linear.inputs import series
from onepass_jax.linear.inputs.arrays import Chunk, as_chunk, check_width, column_names
from onepass_jax.linear.inputs.side import Side

Data: TypeAlias = Any  # `Features`, a path, a `Stream`, a `Dataset`, or an iterable of chunks


class Source(NamedTuple):
    chunks: Callable[[], Iterable[Chunk]]  # starts a pass
    rows: int | None = None  # if known exactly
    repeatable: bool = True
    estimated_rows: int | None = None  # for the progress bar
    shuffled: Callable[[int], Iterable[Chunk]] | None = None  # starts a pass in the nth order
    schema: Schema | None = None  # of a file or a frame
    classes: np.ndarray | None = None  # where they are known from more than the first chunk
    is_held: bool = False  # whether all chunks exist at once, so that none reuses another's arrays

    def to_learn(self, turn: int) -> Iterable[Chunk]:
        """The chunks of a training pass. They depend only on the source, the seed and `turn`."""
        return self.chunks() if self.shuffled is None else self.shuffled(turn)

    def of_width(self, width: int) -> "Source":
        """The same chunks, of which a dense one is refused unless it has `width` columns."""

        def checked() -> Iterator[Chunk]:
            for chunk in self.chunks():
                check_width(chunk.X, width)
                yield chunk

        return self._replace(chunks=checked)


def _stream(items: Data, feature_names: list[str] | None) -> Iterator[Chunk]:
    first_row, learns_names = 0, feature_names is None
    for item in items:
        if not isinstance(item, tuple) or len(item) not in (2, 3, 4, 5):
            raise InputError(
                "Give y beside X, or an iterable of (X, y) or (X, y, weights) tuples. A fourth "
                "item is the offset, and a fifth the groups."
            )
        if learns_names:
            item = series.without(*item[:4]), *item[1:]
        new = set(column_names(item[0]) or ()) - set(feature_names or ())
        if learns_names and feature_names and new:
            raise InputError(
                f"The chunk at row {first_row:,} has the column {min(new)!r}, which the first one "
                "lacks. Give every frame the same columns, with DataFrame.reindex."
            )
        chunk = as_chunk(*item, first_row=first_row, feature_names=feature_names)
        first_row, feature_names = first_row + len(chunk.y), chunk.feature_names
        yield chunk


def as_source(
    X: Data, y: ArrayLike | None, side: Side, feature_names: list[str] | None = None
) -> Source:
    """Arrays or, without `y`, a data set or an iterable of chunks."""
    if isinstance(X, Dataset) and y is None:
        return as_source(X.X, X.y, side)._replace(schema=X.schema)
    is_table = hasattr(X, "shape") or scipy.sparse.issparse(X) or not isinstance(X, Iterable)
    if y is not None or is_table:
        chunk = as_chunk(X, y, *side[:3], feature_names=feature_names)
        return Source(lambda: [chunk], rows=len(chunk.y))
    if side.sample_weight is not None:
        raise InputError("A stream carries its own weights. Make each chunk (X, y, weights).")
    if side.offset is not None:
        raise InputError(
            "A stream carries its own offset. Make each chunk (X, y, weights or None, offset)."
        )
    if side.groups is not None:
        raise InputError(
            "A stream carries its own groups. Make each chunk (X, y, weights or None, offset or "
            "None, groups)."
        )
    repeatable, is_held = not isinstance(X, Iterator), type(X) in (list, tuple)
    return Source(lambda: _stream(X, feature_names), repeatable=repeatable, is_held=is_held)
