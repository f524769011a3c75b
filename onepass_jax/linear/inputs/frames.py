"""Data frames that go through a schema, as files do. A frame of numbers can be an array instead."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.arrays import Matrix
from onepass_jax.core.errors import InputError
from onepass_jax.data import frames
from onepass_jax.data.frames import Frame
from onepass_jax.data.readers.columns import loosely
from onepass_jax.data.schema import Schema
from onepass_jax.data.streams import Stream, passes_of
from onepass_jax.linear.inputs.arrays import Chunk, as_chunk, column_names
from onepass_jax.linear.inputs.series import check_indexes
from onepass_jax.linear.inputs.side import Side, chunk_of
from onepass_jax.linear.inputs.sources import Data, Source, as_source

WHOLE = 2**30  # MiB: a frame is in memory already, so it is one chunk
_ROW = "(row number)"  # stands in for a target given apart, to tell which rows were kept


def needs_schema(X: Data, schema: Schema | None) -> bool:
    """Whether X is a frame of a table's columns, and not of the features themselves."""
    if not frames.is_frame(X):
        return False
    if schema is None:
        return frames.has_text(X)
    names = column_names(X)
    if names is None:
        return frames.has_text(X) or (schema.columns is not None and X.shape[1] != schema.features)
    if schema.categories and not schema.scale and set(names) >= set(schema.feature_names or ()):
        return set(names) >= schema.categories.keys()
    return bool(schema.scale or schema.categories or schema.added or schema.columns)


def features(frame: Frame, schema: Schema) -> Matrix:
    """A row of features for each row of the frame."""
    if not frame.shape[0]:
        return np.empty((0, schema.features))
    stream = Stream(frame, schema=schema, missing="impute", labelled=False, memory=WHOLE)
    return passes_of(stream).read()[0]


def source(
    X: Data,
    y: ArrayLike | None,
    side: Side,
    schema: Schema | None,
    *,
    grows: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Source:
    """Like `as_source`, but a frame is read by `schema`, or settles a new one if that is None.

    The source has a schema if that was so. If it `grows`, that is a copy with the new levels.
    `options` are those of `Stream` about a table's columns.
    """
    names = None if schema is None else schema.feature_names
    if options and not frames.is_frame(X):
        raise InputError(
            f"{min(options)} is for the columns of one file or frame, and X is neither. Leave it "
            "out, or make X a frame."
        )
    if needs_schema(X, schema) or ((side.names or options) and frames.is_frame(X)):
        chunk, schema = _chunk(X, y, side, schema, grows, options=options)
        return Source(lambda: [chunk], len(chunk.y), schema=schema)
    plain = as_source(X, y, side, names)
    if schema is None or plain.rows is not None:
        return plain

    def encoded() -> Iterator[Data]:
        for item in X:
            if isinstance(item, tuple) and len(item) in (2, 3, 4, 5):
                frame, targets, own = *item[:2], Side(*item[2:])
                if grows and with_new_columns(frame, targets, own, schema) is not schema:
                    raise InputError(
                        "One of these frames has a column that the model lacks. To add it, give "
                        "that frame to partial_fit by itself; or else drop it."
                    )
                if needs_schema(frame, schema):
                    chunk = _chunk(frame, targets, own, schema, grows=False, learns=grows)[0]
                    item = chunk.X, chunk.y, chunk.weights, chunk.offset, chunk.groups
            yield item

    return plain._replace(chunks=lambda: as_source(encoded(), None, Side(), names).chunks())


def _chunk(
    frame: Frame,
    y: ArrayLike | None,
    side: Side,
    schema: Schema | None,
    grows: bool,
    learns: bool = False,
    options: Mapping[str, Any] | None = None,
) -> tuple[Chunk, Schema]:
    if y is None:
        raise InputError("y is missing. Give a target for each row, or name a column as target=.")
    if schema is not None:
        side = side.to_learn(schema) if grows or learns else side.to_evaluate(schema)
    check_indexes(X=frame, y=y, sample_weight=side[0], offset=side[1], groups=side[2])
    y = as_chunk(np.empty((frame.shape[0], 0)), y).y
    table = frames.to_arrow(frame)
    heading = "" if column_names(frame) is None else _ROW
    table = table.append_column(heading, [np.arange(table.num_rows, dtype=float)])
    numbered = None
    if schema is not None:  # as if training had had the row numbers last, in place of its target
        columns = schema.columns and [*(x for x in schema.columns if x != schema.target), _ROW]
        numbered = dataclasses.replace(schema, target=_ROW, labels=None, columns=columns)
    options = dict(options or {})
    for name in options.keys() & {"categorical", "ignore"}:  # -1 is not to be the row numbers
        listed = [options[name]] if isinstance(options[name], str | int) else options[name]
        options[name] = [x - 1 if isinstance(x, int) and x < 0 else x for x in listed]
    stream = side.attached(Stream(table, target=-1, memory=WHOLE, **options))
    passes = passes_of(stream, numbered, grows=grows)
    encoded, read = passes.read(), passes.survey().schema
    if schema is None:
        read.target, read.columns = None, (read.columns or [])[:-1]
        read.labels = {} if y.dtype.kind == "U" else None
        assert read.seen is not None
        read.seen["distinct"] = 0  # those were the row numbers
    else:
        read.target, read.labels, read.columns = schema.target, schema.labels, schema.columns
    return chunk_of(encoded._replace(y=y[np.asarray(encoded.y, int)])), read


def with_new_columns(X: Data, y: ArrayLike | None, side: Side, schema: Schema) -> Schema:
    """A copy of `schema` with the columns of this frame that are new to it; itself if none is."""
    names = column_names(X)
    if names is None or schema.numeric is None or "column 0" in (schema.columns or ()):
        return schema
    old = [*(schema.columns or ()), *(schema.feature_names or ()), *schema.categories]
    same = loosely if schema.columns else str  # a frame of numbers is matched by its exact names
    known = set(map(same, [*old, str(getattr(y, "name", "")), *side.by_name(X).names.values()]))
    new = [name for name in names if same(name) not in known and name[:10] != "Unnamed: 0"]
    # The target may still be among the columns, and must not become a feature.
    new = [name for name in new if not np.array_equal(np.asarray(X[name]), np.asarray(y))]
    if not new:
        return schema
    from onepass_jax.data.readers.typed import frame_columns  # which imports Arrow

    schema, columns = copy.deepcopy(schema), frame_columns(frames.to_arrow(frames.select(X, new)))
    for name, column in zip(new, columns, strict=True):
        is_text = column.is_text or column.is_code
        if is_text or schema.columns or schema.categories:
            schema.add_column(name, is_text=is_text)
        else:
            schema.numeric, schema.width = [*(schema.numeric or ()), name], schema.width + 1
    return schema
