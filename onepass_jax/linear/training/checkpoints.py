"""A fit's checkpoint: the trainer between two chunks, and digests of the chunks before them."""

import dataclasses
import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash

from onepass_jax.core.errors import InputError
from onepass_jax.core.files import PathLike, discard_drafts, load_archive, save_archive
from onepass_jax.linear.inputs.arrays import Chunk
from onepass_jax.linear.settings import FIXED_L2, Settings
from onepass_jax.linear.training.epochs import Epoch
from onepass_jax.linear.training.trainer import Trainer

_KIND, _VERSION = "fit checkpoint", 4  # each adds state that an older reader would pass over
_TILE_BYTES = 2**20
# For the settings that are newer than a checkpoint.
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Settings)}
_DEFAULTS["buffered"] = False
_REMEDY = "Run the fit as it was first run, or give it another checkpoint file."


class Checkpoint:
    """Resuming reads the chunks that were learned again, which proves them the same.

    `epochs` has the numbers of passes that the fit may make.

    Attributes:
        trainer, history: As saved, or else as given. The caller goes on with these.
    """

    def __init__(
        self,
        path: PathLike,
        seconds: float,
        trainer: Trainer,
        epochs: range,
        l2_is_given: bool,
        **measures: bool,
    ) -> None:
        self._path, self._seconds, self._epochs = Path(path), seconds, epochs
        self.trainer, self._saved_at = trainer, -math.inf
        self.history: list[Epoch] = []
        self._digests: list[tuple[int, int]] = []  # for each pass, its chunks and their checksum
        classes = None if trainer.classes is None else trainer.classes.tolist()
        self._settings = dataclasses.asdict(trainer.settings) | measures | {"classes": classes}
        if self._path.exists():
            self._load(l2_is_given)
        discard_drafts(path)

    def has_begun(self, number: int) -> bool:
        return number < len(self._digests)

    def unlearned(self, number: int, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """What is left of a pass. The trainer must learn each chunk before it takes the next."""
        chunks, count, checksum = iter(chunks), 0, 0
        if not self.has_begun(number):
            self._digests.append((0, 0))
        ended = number < self.trainer.passes
        while (ended or count < self._digests[number][0]) and (chunk := next(chunks, None)):
            count, checksum = count + 1, _checksum(chunk, checksum)
        if (count, checksum) != self._digests[number]:
            raise InputError(
                f"{self._path} is of a fit to other rows, or to these in other chunks. {_REMEDY}"
            )
        unsaved = False
        with ThreadPoolExecutor(1, "onepass-checksum") as beside_learning:
            for chunk in chunks:
                pending = beside_learning.submit(_checksum, chunk, checksum)
                yield chunk
                count, checksum = self._digests[number] = count + 1, pending.result()
                unsaved = time.monotonic() < self._saved_at + self._seconds
                if not unsaved:
                    self._save()
        if unsaved and number >= self._epochs[0] - 1:
            self._save()

    def _save(self) -> None:
        history = [epoch._asdict() for epoch in self.history]
        metadata = {"settings": self._settings, "digests": self._digests, "history": history}
        arrays = self.trainer.state()
        save_archive(self._path, kind=_KIND, version=_VERSION, metadata=metadata, arrays=arrays)
        self._saved_at = time.monotonic()

    def _load(self, l2_is_given: bool) -> None:
        _, metadata, arrays = load_archive(self._path, kind=_KIND, newest_version=_VERSION)
        try:
            written = _DEFAULTS | metadata["settings"]
            if not l2_is_given and written["l2"] == FIXED_L2:  # the default up to version 3
                self.trainer.settings.l2, self.trainer.settings.default_penalty = FIXED_L2, False
                self._settings |= {"l2": FIXED_L2, "default_penalty": False}
            saved = {name: written.get(name) for name in self._settings}
            if not self._settings["test"]:  # test scores in the history so far do no harm
                saved["test"] = False
            if saved == self._settings:
                self.trainer = Trainer.restore(self.trainer.settings, self.trainer.classes, arrays)
            self._digests = [(count, checksum) for count, checksum in metadata["digests"]]
            self.history = [Epoch(**epoch) for epoch in metadata["history"]]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self._path} is damaged ({error}). Delete it.") from error
        wanted = dict(self._settings)
        for settings in saved, wanted:  # as `fit` takes it
            settings["l2"] = None if settings.pop("default_penalty") else settings["l2"]
        for name, value in wanted.items():
            if saved[name] != value:
                raise InputError(
                    f"{self._path} is of a fit with {name}={saved[name]!r}, and this one has "
                    f"{value!r}. {_REMEDY}"
                )
        if len(self._digests) > self._epochs[-1]:
            raise InputError(
                f"{self._path} is in epoch {len(self._digests)}, and this fit has only "
                f"{self._epochs[-1]}. {_REMEDY}"
            )


def allows_buffer(path: PathLike | None) -> bool:
    """False for a checkpoint that learned from an iterable's own chunks, and so must go on so."""
    if path is None or not Path(path).exists():
        return True
    metadata = load_archive(path, kind=_KIND, newest_version=_VERSION).metadata
    return bool(metadata.get("settings", {}).get("buffered"))


def _checksum(chunk: Chunk, before: int) -> int:
    """XXH3 of the shape, then of every array in C order, with the checksum `before` as its seed."""
    X = chunk.X
    digest = xxhash.xxh3_64(np.array(X.shape, np.int64).data, seed=before)
    arrays = [X] if isinstance(X, np.ndarray) else [X.data, X.indices, X.indptr]
    columns = chunk.y, chunk.weights, chunk.offset, chunk.groups
    arrays += [column for column in columns if column is not None]
    for array in arrays:
        length = max(1, _TILE_BYTES // max(1, array[:1].nbytes))  # a strided array is copied
        for start in range(0, len(array), length):
            digest.update(array[start : start + length].ravel().view(np.uint8).data)
    return digest.intdigest()
