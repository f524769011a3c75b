"""Where the chunks of a pass come from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import scipy.sparse

from onepass_jax.core.errors import InputError
from onepass_jax.linear.inputs import Chunk, as_chunk


class Source(NamedTuple):
    chunks: Callable[[], Iterable[Chunk]]  # starts a pass
    rows: int | None = None  # if known: for the progress bar
    repeatable: bool = True


def _stream(items: Iterable[Any], feature_names: list[str] | None) -> Iterator[Chunk]:
    first_row = 0
    for item in items:
        if not isinstance(item, tuple) or len(item) not in (2, 3):
            raise InputError("Give y beside X, or an iterable of (X, y) or (X, y, weights) tuples.")
        chunk = as_chunk(*item, first_row=first_row, feature_names=feature_names)
        first_row, feature_names = first_row + len(chunk.y), chunk.feature_names
        yield chunk


def as_source(
    X: Any, y: Any = None, sample_weight: Any = None, *, feature_names: list[str] | None = None
) -> Source:
    """Arrays or, without `y`, an iterable of chunks."""
    is_table = hasattr(X, "shape") or scipy.sparse.issparse(X) or not isinstance(X, Iterable)
    if y is not None or is_table:
        chunk = as_chunk(X, y, sample_weight, feature_names=feature_names)
        return Source(lambda: [chunk], rows=len(chunk.y))
    if sample_weight is not None:
        raise InputError("A stream carries its own weights. Make each chunk (X, y, weights).")
    return Source(lambda: _stream(X, feature_names), repeatable=not isinstance(X, Iterator))
