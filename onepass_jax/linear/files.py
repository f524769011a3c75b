"""Data files as sources of chunks."""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.losses import LOSSES
from onepass_jax.data.passes import Passes
from onepass_jax.data.schema import Schema
from onepass_jax.data.streams import Stream, passes_of
from onepass_jax.linear import labels
from onepass_jax.linear.inputs import Chunk, as_chunk
from onepass_jax.linear.methods import learner_class
from onepass_jax.linear.settings import Settings
from onepass_jax.linear.sources import Source


def is_file(X: Any) -> bool:
    return isinstance(X, str | os.PathLike | Stream)


def as_stream(X: Any, *beside: Any, **options: Any) -> Stream:
    """`beside` are the arguments that go with arrays only; `options` apply to a bare path."""
    if any(argument is not None for argument in beside):
        raise InputError(
            "A file holds its own targets, and no weights. Leave out y and sample_weight, and "
            "name a table's target column with target=."
        )
    return X if isinstance(X, Stream) else Stream(X, **options)


def plain_schema(width: int, names: list[str] | None, classes: np.ndarray | None) -> Schema:
    """The schema by which a model fitted to arrays reads a file."""
    text_labels = classes is not None and classes.dtype.kind == "U"
    return Schema(width, numeric=names, labels={} if text_labels else None)


def training_source(
    stream: Stream, settings: Settings, classes: Any, schema: Schema | None = None
) -> Source:
    """A file that fits in memory is one chunk, and gives just the model that its arrays give."""
    passes = passes_of(stream, schema, grows=True)
    passes.target_rule = None
    if schema is not None or not LOSSES[settings.loss].classifies:  # else the classes come first
        known = None if schema is None else classes
        passes.target_rule = functools.partial(labels.bad_targets, settings.loss, known)
    survey = passes.survey()
    if survey.fits or learner_class(settings).holds_rows:
        chunk = as_chunk(*passes.read())
        classes = _classes(passes, settings.loss, classes, chunk.y)
        return Source(lambda: [chunk], len(chunk.y), schema=passes.schema, classes=classes)

    if classes is None and LOSSES[settings.loss].classifies and len(survey.targets) < 2:
        raise InputError(
            f"All the rows read so far have one label. {passes.order_advice()} If the other label "
            "is merely rare, name both with the option classes."
        )
    classes = _classes(passes, settings.loss, classes, survey.targets)
    passes.target_rule = functools.partial(labels.bad_targets, settings.loss, classes)

    def shuffled(turn: int) -> Iterator[Chunk]:
        # The fourth word keeps these draws apart from those of the order within each chunk.
        return _checked(passes.chunks(np.random.default_rng([settings.seed, turn, 0, 1])))

    return Source(
        lambda: _checked(passes.chunks(None)),
        repeatable=passes.repeatable,
        estimated_rows=survey.rows,
        shuffled=shuffled if settings.shuffle else None,
        schema=passes.schema,
        classes=classes,
    )


def held_out_source(
    stream: Stream, settings: Settings, classes: np.ndarray | None, schema: Schema
) -> Source:
    """A file to evaluate on. Its start is checked now, but encoded only when it is first needed.

    By then a schema that grows with a long training file is complete.
    """
    passes = passes_of(stream, schema)
    passes.target_rule = functools.partial(labels.bad_targets, settings.loss, classes)
    if passes.survey().fits or learner_class(settings).holds_rows:
        return Source(functools.cache(lambda: [as_chunk(*passes.read())]))
    return Source(lambda: _checked(passes.chunks(None)), repeatable=passes.repeatable)


def _checked(chunks: Iterable[tuple[Any, Any]]) -> Iterator[Chunk]:
    return (as_chunk(X, y) for X, y in chunks)


def _classes(passes: Passes, loss: str, given: Any, y: np.ndarray) -> np.ndarray | None:
    try:
        return labels.find_classes(loss, Chunk(np.empty((len(y), 0)), y), given)
    except InputError as error:
        column = "" if passes.schema.target is None else f", column {passes.schema.target!r}"
        raise InputError(f"{passes.name}{column}: {error}") from None
