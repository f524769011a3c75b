"""Data files as sources of chunks."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.core.losses import LOSSES
from onepass_jax.data import levels
from onepass_jax.data.frames import is_frame
from onepass_jax.data.passes import Encoded, Passes
from onepass_jax.data.readers.listing import is_paths
from onepass_jax.data.schema import Schema
from onepass_jax.data.streams import Stream, copy_for_fit, passes_of
from onepass_jax.linear.inputs import frames, labels
from onepass_jax.linear.inputs.arrays import Chunk, as_column
from onepass_jax.linear.inputs.side import Side, chunk_of
from onepass_jax.linear.inputs.sources import Data, Source
from onepass_jax.linear.methods import learner_class
from onepass_jax.linear.settings import Settings

_EXACT = 2**53  # whole numbers from here on share their floats


def is_file(X: Data) -> bool:
    return isinstance(X, Stream) or is_paths(X)


def holds_targets(X: Data, y: ArrayLike | None, target: str | int | None) -> bool:
    """Whether X is a file, or a frame in which `target` is a column."""
    return is_file(X) or (is_frame(X) and y is None and target is not None)


def as_stream(
    X: Data, y: ArrayLike | None, side: Side, memory: float | None = None, **options: Any
) -> Stream:
    """`memory` and `options` are those of `Stream`, for a bare path or a frame."""
    if y is not None:
        raise InputError(
            "A file holds its own targets. Leave out y, and name a table's target column with "
            "target=."
        )
    options |= {} if memory is None else {"memory": memory}
    if not isinstance(X, Stream):
        options |= {"memory": frames.WHOLE} if is_frame(X) else {}
        X = Stream(X, **options)
    elif options:
        raise InputError(f"X is a Stream, which has its own options. Give {min(options)} to it.")
    return side.attached(X)


def to_predict(X: Data, schema: Schema, offset: str | None) -> Iterator[Encoded]:
    """Chunks that have every row of a file or a frame, with the column `offset`."""
    stream = as_stream(X, None, Side(offset=offset))
    return passes_of(stream, schema, missing="impute", labelled=False).chunks(None)


def plain_schema(width: int, names: list[str] | None, classes: np.ndarray | None) -> Schema:
    """The schema by which a model fitted to arrays reads a file."""
    if classes is None or classes.dtype.kind != "U":
        return Schema(width, numeric=names)
    spellings = {levels.key(label): label for label in classes.tolist()}
    return Schema(width, numeric=names, labels=spellings if len(spellings) == len(classes) else {})


def surveyed(stream: Stream, loss: str, classes: ArrayLike | None) -> tuple[Stream, str]:
    """For a first fit: a copy of the stream with its schema settled, and the loss to fit."""
    classifies = LOSSES[loss].classifies
    words = None if classes is None else as_column("classes", classes)
    are_words = words is None or words.dtype.kind == "U"
    stream = copy_for_fit(stream, classifies=classifies and are_words)
    rule = None if classifies else functools.partial(labels.bad_targets, loss, None)
    schema, _, _, targets = passes_of(stream).survey(rule)
    if classes is None and (suited := labels.loss_to_fit(loss, targets)) != loss:
        return surveyed(stream, suited, None)
    if schema.seen is not None:
        schema.seen["classifies"] = classifies
    if words is not None and are_words and schema.labels is not None:
        schema.spell_labels(words.tolist())
    return stream, loss


def refuse_quantity(stream: Stream) -> None:
    """`labels.refuse_quantity` for a stream that has been `surveyed`."""
    passes = passes_of(stream)
    schema, _, _, targets = passes.survey()
    labels.refuse_quantity(targets, f"{passes.name}: the target {schema.target or 'label'!r}")


def training_source(
    stream: Stream, settings: Settings, classes: ArrayLike | None, schema: Schema | None = None
) -> Source:
    """A file that fits in memory is one chunk, and gives just the model that its arrays give.

    Without a model's `schema`, the stream must have been `surveyed`.
    """
    rule = None
    if schema is not None or not LOSSES[settings.loss].classifies:  # else the survey finds classes
        known = None if schema is None or classes is None else np.asarray(classes)
        rule = functools.partial(labels.bad_targets, settings.loss, known)
    if schema is None:
        passes = passes_of(stream)
        if classes is not None and (given := as_column("classes", classes)).dtype.kind == "U":
            classes = [passes.survey().schema.label(word) for word in given.tolist()]
    else:
        passes = passes_of(stream, schema, grows=True)
    survey = passes.survey(rule)
    if survey.fits or learner_class(settings).holds_rows:
        chunk = chunk_of(passes.read(rule))
        classes = _classes(passes, settings.loss, classes, chunk.y)
        return Source(lambda: [chunk], len(chunk.y), schema=survey.schema, classes=classes)

    if classes is None and LOSSES[settings.loss].classifies and len(survey.targets) < 2:
        raise InputError(
            f"All the rows read so far have one label. {passes.order_advice()} If the other label "
            "is merely rare, name both with the option classes."
        )
    classes = _classes(passes, settings.loss, classes, survey.targets)
    rule = functools.partial(labels.bad_targets, settings.loss, classes)

    def shuffled(turn: int) -> Iterator[Chunk]:
        # The fourth word keeps these draws apart from those of the order within each chunk.
        rng = np.random.default_rng([settings.seed, turn, 0, 1])
        return _checked(passes.chunks(rng, rule))

    return Source(
        lambda: _checked(passes.chunks(None, rule)),
        repeatable=passes.repeatable,
        estimated_rows=survey.rows,
        shuffled=shuffled if settings.shuffle else None,
        schema=survey.schema,
        classes=classes,
    )


def held_out_source(
    stream: Stream, settings: Settings, classes: np.ndarray | None, schema: Schema
) -> Source:
    """A file to evaluate on. Its start is checked now, but encoded only when it is first needed.

    By then a schema that grows with a long training file is complete.
    """
    passes = passes_of(stream, schema)
    rule = functools.partial(labels.bad_targets, settings.loss, classes)
    if passes.survey(rule).fits or learner_class(settings).holds_rows:
        return Source(functools.cache(lambda: [chunk_of(passes.read(rule))]))
    return Source(lambda: _checked(passes.chunks(None, rule)), repeatable=passes.repeatable)


def _checked(chunks: Iterator[Encoded]) -> Iterator[Chunk]:
    return (chunk_of(chunk) for chunk in chunks)


def _classes(
    passes: Passes, loss: str, given: ArrayLike | None, y: np.ndarray
) -> np.ndarray | None:
    try:
        if LOSSES[loss].classifies and y.dtype.kind == "f" and abs(y).max() >= _EXACT:
            raise InputError(
                "labels of so many digits cannot be told apart as numbers. Name the column in the "
                "option categorical, or number the classes from 0."
            )
        classes = labels.find_classes(loss, Chunk(np.empty((len(y), 0)), y), given)
        if given is None and classes is not None and classes.dtype.kind == "U":
            rows = passes.survey().rows or 0
            if rows and len(classes) > max(labels.FEW_CLASSES, 0.8 * rows):
                raise InputError(
                    f"{rows:,} rows have {len(classes):,} different labels, such as "
                    f"{str(classes[0])[:40]!r}. Check the target and the file's format; if these "
                    "are the classes, name them with the option classes."
                )
        return classes
    except InputError as error:
        target = passes.survey().schema.target
        column = "" if target is None else f", column {target!r}"
        raise InputError(f"{passes.name}{column}: {error}") from None
