"""Mixing the chunks of an iterable, which may be sorted, through a buffer of bounded size."""

import itertools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse as sp

from onepass_jax.core.errors import OnePassWarning
from onepass_jax.data import pipeline
from onepass_jax.data.blocks import stack
from onepass_jax.linear.inputs.arrays import Chunk
from onepass_jax.linear.inputs.sources import Source
from onepass_jax.linear.settings import Settings

_COLUMNS = ("y", "weights", "offset", "groups")
_PIECE_OVERHEAD = 1000  # bytes of Python objects, which count where the chunks are tiny


def needs_buffer(source: Source, settings: Settings) -> bool:
    """Whether the source is an iterable, and its order is not to be kept."""
    is_iterable = source.rows is None and source.shuffled is None
    return is_iterable and settings.shuffle and settings.half_life is None


def buffered(source: Source, seed: int, memory: float = pipeline.DEFAULT_MEMORY) -> Source:
    """Chunks that fit in `memory` MiB become one. Others are mixed as the rows of a pipe are."""

    def shuffled(turn: int) -> Iterator[Chunk]:
        rng, check = np.random.default_rng([seed, turn, 0, 1]), pipeline.OrderCheck()
        # Chunks of different forms are not joined, so that the trainer can name the difference.
        for _, alike in itertools.groupby(_pieces(source, memory), _form):
            for chunk in _mixed(alike, memory, rng):
                yield chunk
                check.add(chunk.y)
        if check.looks_ordered and not turn:
            warnings.warn(
                f"The chunks look sorted by their labels, and {memory:g} MiB are too few to "
                "shuffle them, which harms a fit. Shuffle their rows first, or raise the option "
                "memory.",
                OnePassWarning,
                stacklevel=2,
            )

    return source._replace(shuffled=shuffled)


def _mixed(pieces: Iterator[Chunk], memory: float, rng: np.random.Generator) -> Iterator[Chunk]:
    buffer, size, _ = pipeline.sizes(memory)
    held, total = [], 0
    for piece in pieces:
        held.append(piece)
        if (total := total + _bytes(piece)) > buffer:
            break
    else:
        yield _joined(held)
        return
    # A class that is rare in the buffer may be absent from the first chunk that is drawn.
    targets: np.ndarray | None = np.unique(np.concatenate([np.unique(x.y) for x in held]))
    pieces = itertools.chain((held.pop() for _ in range(len(held))), pieces)
    for batch in pipeline.batches(pieces, _bytes, size=size, buffer=buffer, rng=rng):
        yield _joined(batch)._replace(buffered_targets=targets)
        targets = None


def _form(chunk: Chunk) -> tuple[bool, bool, bool]:
    return chunk.y.dtype.kind == "U", chunk.offset is None, chunk.groups is None


def _columns(chunk: Chunk) -> dict[str, np.ndarray]:
    return {name: x for name in _COLUMNS if (x := getattr(chunk, name)) is not None}


def _bytes(chunk: Chunk) -> int:
    X = chunk.X
    arrays = [X] if isinstance(X, np.ndarray) else [X.data, X.indices, X.indptr]
    return _PIECE_OVERHEAD + sum(array.nbytes for array in [*arrays, *_columns(chunk).values()])


def _pieces(source: Source, memory: float) -> Iterator[Chunk]:
    """They are copies if the iterable may fill the same arrays again for its next chunk."""
    kept = np.ascontiguousarray if source.is_held else np.ndarray.copy
    piece_bytes = max(pipeline.sizes(memory)[2], 8 * _PIECE_OVERHEAD)
    for chunk in source.chunks():
        step = max(1, len(chunk.y) * piece_bytes // _bytes(chunk))
        for start in range(0, len(chunk.y), step):
            rows = slice(start, start + step)
            columns = {name: kept(x[rows]) for name, x in _columns(chunk).items()}
            X = kept(chunk.X[rows]) if isinstance(chunk.X, np.ndarray) else chunk.X[rows]
            yield chunk._replace(X=X, first_row=chunk.first_row + start, **columns)  # type: ignore[arg-type]


def _joined(pieces: list[Chunk]) -> Chunk:
    """One chunk of all their rows. The list is emptied, which frees the pieces."""

    def chained(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
        if all(array is None for array in arrays):
            return None
        pairs = zip(arrays, pieces, strict=True)  # only weights can be absent from some
        return np.concatenate([np.ones(len(x.y)) if a is None else a for a, x in pairs])

    matrices, width = [x.X for x in pieces], max(x.X.shape[1] for x in pieces)
    if any(sp.issparse(X) for X in matrices):
        matrices = [X if sp.issparse(X) else sp.csr_array(X, dtype=float) for X in matrices]
    else:
        matrices = [
            X if X.shape[1] == width else np.pad(np.asarray(X), [(0, 0), (0, width - X.shape[1])])
            for X in matrices
        ]
    columns = {name: chained([getattr(x, name) for x in pieces]) for name in _COLUMNS}
    numbers = np.concatenate([x.first_row + np.arange(len(x.y)) for x in pieces])
    chunk = pieces[0]._replace(X=stack(matrices), first_row=numbers, **columns)  # type: ignore[arg-type]
    pieces.clear()
    return chunk
