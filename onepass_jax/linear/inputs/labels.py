"""From users' targets to the numbers that a `Loss` takes."""

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError, check_length
from onepass_jax.core.losses import LOSSES
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows
from onepass_jax.linear.inputs.arrays import Chunk, as_column, refuse_rows
from onepass_jax.linear.settings import Settings

MAX_CLASSES = 10_000  # more are surely a number or an id; their indices must also fit int16
FEW_CLASSES = 20  # more different numbers than this are far more often a quantity
_SLICE = 2**16  # rows at a time, so that their temporary arrays stay in the cache


def _distinct(y: np.ndarray) -> np.ndarray:
    """`np.unique`, without sorting or copying a long column of few values."""
    found = np.unique(y[:256])
    for start in range(0, len(y), _SLICE):
        part = y[start : start + _SLICE]
        found = np.union1d(found, part[~_among(part, found)])
        if len(found) > MAX_CLASSES:
            break
    return found


def _among(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    if (y.dtype.kind == "U") != (classes.dtype.kind == "U"):
        return np.zeros(len(y), bool)
    return (y == classes[0]) | (y == classes[1]) if len(classes) == 2 else np.isin(y, classes)


def loss_to_fit(loss: str, y: np.ndarray) -> str:
    """The log loss of more than two numbers, all from 0 to 1, is that of proportions."""
    if not LOSSES[loss].is_logistic or y.dtype.kind != "f" or not len(y):
        return loss
    return "proportion" if 0 <= y.min() <= y.max() <= 1 and len(_distinct(y)) > 2 else loss


def refuse_quantity(y: np.ndarray, name: str) -> None:
    """With no loss named, a column of prices must not become a hundred classes."""
    values = _distinct(y)
    if values.dtype.kind == "U":
        with contextlib.suppress(ValueError):  # numbers stored as text are numbers
            values = values.astype(float)
    if values.dtype.kind != "U" and len(values) > FEW_CLASSES:
        count = f"over {MAX_CLASSES:,}" if len(values) > MAX_CLASSES else f"{len(values):,}"
        raise InputError(
            f"{name} has {count} different numbers, and no loss is named. To predict a number, "
            'give loss="squared" or "poisson" (--loss squared, in a command); if they are classes '
            'or shares, give loss="log".'
        )


def check_classes(given: ArrayLike | None) -> None:
    """Refuse a range of too many classes before it is made into an array."""
    if isinstance(given, range):
        check_length("classes", given, MAX_CLASSES, "Name only the labels that y has.")


def find_classes(loss: str, first: Chunk, given: ArrayLike | None = None) -> np.ndarray | None:
    """The sorted classes: those `given`, or else those of the first chunk. None for regression."""
    if not LOSSES[loss].classifies:
        if given is not None:
            raise InputError(f'loss="{loss}" predicts numbers. Leave classes out, or use "log".')
        return None
    classes = _distinct(first.known_targets if given is None else as_column("classes", given))
    fractional = classes.dtype.kind == "f" and len(classes) > 2 and (classes % 1 != 0).any()
    if len(classes) > MAX_CLASSES or (fractional and given is None):
        raise InputError(
            f'y has fractions or over {MAX_CLASSES:,} values, but loss="{loss}" predicts a class. '
            'To predict a number, use loss="squared" or "poisson".'
        )
    present = classes
    if given is None and first.weights is not None and first.weights.any():
        present = _distinct(first.y[first.weights > 0])
    if len(present) < 2:
        raise InputError(
            f"y has only one class, {present.tolist()}, and a classifier needs two. If the others "
            "come later, name them all with classes=."
        )
    return classes


def loss_for(settings: Settings, classes: np.ndarray | None) -> Loss:
    return Loss(settings.scalar_loss, 1 if classes is None or len(classes) == 2 else len(classes))


def bad_targets(loss: str, classes: np.ndarray | None, y: np.ndarray) -> tuple[np.ndarray, str]:
    """Which targets the model cannot take, and why."""
    if classes is not None:
        shown = ", ".join(map(repr, classes[:10].tolist())) + ", ..." * (len(classes) > 10)
        why = f"the classes are {shown}. Correct it, or name every class with classes= in fit."
        if LOSSES[loss].is_logistic and classes.tolist() == [0, 1]:
            why += ' For shares, use loss="proportion".'
        return ~_among(y, classes), why
    if y.dtype.kind == "U":
        why = f'y holds text, and loss="{loss}" needs numbers. For classes, use "log".'
        return np.ones(len(y), bool), why
    return LOSSES[loss].bad_targets(y)


def check_offset(is_given: bool, settings: Settings) -> None:
    """A model has an offset in all its rows, or in none."""
    if settings.has_offset and not is_given:
        raise InputError(
            "This model is fitted with an offset, and these rows have none. Give offset= (0 to "
            "leave it out), or make each chunk or test set (X, y, weights or None, offset)."
        )
    if is_given and not settings.has_offset:
        raise InputError(
            "These rows have an offset, and the model's first rows had none. Leave it out, or fit "
            "again with an offset."
        )


def check_targets(chunk: Chunk, settings: Settings, classes: np.ndarray | None) -> None:
    """Refuse a chunk whose targets or offset the model cannot take."""
    check_offset(chunk.offset is not None, settings)
    if settings.has_offset and classes is not None and len(classes) > 2:
        raise InputError(
            f"An offset is part of a row's one score, but {len(classes)} classes have a score "
            "each. Leave it out, or fit one class against the rest."
        )
    bad, why = bad_targets(settings.loss, classes, chunk.y)
    refuse_rows(bad, "y", chunk.y, chunk.first_row, why)


def _encode(y: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Classes become small integers, which stay in the cache while a shuffle picks from them."""
    if classes is None:
        return y
    if len(classes) == 2:
        return (y == classes[1]).view(np.int8) * 2 - 1
    parts = np.split(y, range(_SLICE, len(y), _SLICE))
    return np.concatenate([np.searchsorted(classes, part).astype(np.int16) for part in parts])


def rows_of(
    chunk: Chunk, classes: np.ndarray | None, order: np.ndarray | None, length: int = _SLICE
) -> Iterator[Rows]:
    """The rows of positive weight, in `order` or else as stored, at most `length` at a time."""
    targets = _encode(chunk.y, classes)
    for start in range(0, len(chunk.y), length):
        stop = min(start + length, len(chunk.y))
        picked = np.arange(start, stop) if order is None else order[start:stop].astype(int)
        if chunk.weights is None:
            weights = np.ones(len(picked))
        else:
            weights = chunk.weights[picked].astype(np.float64)
            picked, weights = picked[weights > 0], weights[weights > 0]
        if len(picked):
            offset = None if chunk.offset is None else chunk.offset[picked].astype(np.float64)
            yield Rows(chunk.X, picked, targets[picked].astype(np.float64), weights, offset)
