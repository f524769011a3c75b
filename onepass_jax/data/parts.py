"""Many files as one: their columns are matched by name, and a shuffled pass draws on all."""

import contextlib
import dataclasses
import functools
import heapq
import re
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.data.readers.columns import loosely, unnamed
from onepass_jax.data.readers.formats import detect_format, open_reader
from onepass_jax.data.readers.listing import Part
from onepass_jax.data.readers.opening import HEAD_BYTES, OpenFile
from onepass_jax.data.readers.reader import (
    KEY_NUMBER,
    AsPart,
    Column,
    Format,
    NoRows,
    Options,
    Reader,
    Task,
)
from onepass_jax.data.schema import Schema

Progress = tuple[Task, float | None]  # with the fraction of the data that has been read by then

_MOST_OPEN = 32  # runs that are read side by side
_LEAST_ROOM = 64 * 2**20  # for them, whatever the option `memory`


class Parts:
    """The files of one data set. It has the attributes of a `Reader`.

    If every file can be read in any order, `parts` counts the small pieces of all. Otherwise it
    counts runs: row groups, and files that must be read from their start. Several runs are then
    open at once, and each gives pieces in proportion to its length.

    Attributes:
        size: Of all the files, in bytes.
        files: How many of them have rows.
    """

    def __init__(
        self, parts: Sequence[Part], options: Options, schema: Schema | None, size: int, memory: int
    ) -> None:
        self._files = _open_all(parts, options, schema, size)
        readers = [file.reader for file in self._files]
        self.schema, self.layout = readers[0].schema, readers[0].layout
        self.size = sum(file.size for file in self._files)
        rows = [reader.rows for reader in readers if reader.rows is not None]
        self.rows = sum(rows) if len(rows) == len(readers) else None
        each = max(x.reader.run_bytes or min(20 * x.size, 2 * HEAD_BYTES) for x in self._files)
        self._at_once = int(np.clip(max(memory // 2, _LEAST_ROOM) // each, 1, _MOST_OPEN))
        self.files, self.light_tasks = len(readers), all(x.light_tasks for x in readers)

    @functools.cached_property
    def small_parts(self) -> bool:
        return all(file.reader.small_parts and file.reader.parts for file in self._files)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """For each file, the number of its first part."""
        counts = [file.reader.parts if self.small_parts else file.runs for file in self._files]
        return np.cumsum([0, *(count or 1 for count in counts)])

    @property
    def parts(self) -> int:
        return int(self._starts[-1])

    def tasks(self, order: np.ndarray | None) -> Generator[Progress, None, None]:
        """The tasks for the parts in `order`, or for all the files, each from its start."""
        if order is None:
            yield from self._in_turn([[(file, None)] for file in self._files])
            return
        owners = np.searchsorted(self._starts, order, "right") - 1
        places = zip(owners.tolist(), (order - self._starts[owners]).tolist(), strict=True)
        if self.small_parts:
            for done, (at, piece) in enumerate(places, 1):
                file = self._files[at]
                for task in file.reader.tasks(file.closed, np.array([piece])):
                    yield task, done / len(order)
            return
        runs = [(self._files[at], run if self._files[at].runs else None) for at, run in places]
        turns = np.array_split(np.arange(len(runs)), -(-len(runs) // self._at_once))
        yield from self._in_turn([[runs[at] for at in turn] for turn in turns])

    def _in_turn(self, turns: list[list[tuple["_File", int | None]]]) -> Iterator[Progress]:
        """The runs of each turn are read side by side, so that they end together."""
        done = 0.0
        for turn in turns:
            share = sum(file.size / (1 if run is None else file.runs or 1) for file, run in turn)
            with contextlib.ExitStack() as stack:
                runs = [stack.enter_context(contextlib.closing(f.run(run))) for f, run in turn]
                for task, fraction in heapq.merge(*runs, key=lambda pair: pair[1]):
                    yield task, (done + fraction * share) / self.size
            done += share


class _File:
    """A part with its reader. It is open only while it is read."""

    def __init__(self, source: OpenFile, reader: Reader) -> None:
        self.reader, self.size, self.name = reader, source.size or 0, source.name
        self.closed = source
        source.release()
        self.runs = None if reader.small_parts else reader.parts

    def run(self, group: int | None) -> Generator[tuple[Task, float], None, None]:
        """The tasks of a row group or of the whole file, each with the fraction that it ends at."""
        if self.runs:
            order = None if group is None else np.array([group])
            total = self.reader.count_tasks(order)
            for done, task in enumerate(self.reader.tasks(self.closed, order)):
                yield task, (done + 0.5) / total
            return
        with contextlib.closing(OpenFile(self.closed.path)) as source:
            for task in self.reader.tasks(source, None):
                yield task, source.fraction_read or 0.0


def _open_all(
    parts: Sequence[Part],
    options: Options,
    schema: Schema | None,
    size: int,
    text: Sequence[str] = (),
) -> list[_File]:
    """The parts that have rows. The first settles the columns, and the others must agree."""
    keys = _key_columns(parts)
    files: list[_File] = []
    later = options
    for part in parts:
        with contextlib.closing(OpenFile(part.path)) as source:
            if source.size is None:
                raise InputError(f"{source.name} is a pipe, and so cannot be a part. Save it.")
            if not source.head.strip(b'\xef\xbb\xbf\xff\xfe\0\r\n\t "'):
                continue
            first = files[0] if files else None
            kind = options.format or _format_of(source, first, schema)
            if kind is None:
                continue
            cells = [(column, part.keys[column.name]) for column in keys]
            as_part = AsPart(cells, first.reader if first else None, schema is None, text)
            own = dataclasses.replace(later, format=kind, part=as_part)
            try:
                reader = open_reader(source, own, first.reader.schema if first else schema, size)
            except NoRows:
                continue
            files.append(_File(source, reader))
        if first is None:
            later = _for_later_parts(options, reader)
    if not files:
        raise InputError(f"{parts[0].path} and any other parts have no rows. Check the path.")
    if schema is None and files[0].reader.layout is not None:
        if late := _text_that_comes_late(files):
            return _open_all(parts, options, schema, size, late)
        _refuse_other_columns(files, options)
    return files


def _key_columns(parts: Sequence[Part]) -> list[Column]:
    for part in parts:
        if odd := part.keys.keys() ^ parts[0].keys.keys():
            raise InputError(
                f"Only one of {parts[0].path} and {part.path} lies in a folder {min(odd)}=..., "
                "which gives it that column. Put every part in such a folder."
            )
    cells = {name: {part.keys[name] for part in parts} - {""} for name in parts[0].keys}
    return [
        Column(name, is_text=not all(map(KEY_NUMBER.fullmatch, found)), is_typed=True)
        for name, found in cells.items()
    ]


def _format_of(source: OpenFile, first: _File | None, schema: Schema | None) -> Format | None:
    """None for a file of nothing but comments."""
    kind = detect_format(source, schema)
    if kind == "libsvm" and not re.search(r"(?m)^ *[^#\s]", source.head_text()):
        return None if len(source.head) < HEAD_BYTES else kind
    if kind not in ("csv", "parquet", "libsvm"):
        raise InputError(
            f"{source.name} is an array or an archive, but parts must be CSV, Parquet or LIBSVM. "
            "Move it, or give a pattern such as *.csv."
        )
    if first is None or (kind == "libsvm") == (first.reader.layout is None):
        return kind
    if kind == "csv" and not re.search(r"[^-+.0-9\s]", source.head_text()):
        return "libsvm"  # labels with no feature
    raise InputError(
        f"{source.name} is not in the format of {first.name}: one is a table, and one is LIBSVM. "
        "Move it, or give a pattern that matches just the parts."
    )


def _for_later_parts(options: Options, first: Reader) -> Options:
    """A column's number holds for the first part only, so the others are given its name."""
    if (layout := first.layout) is None:
        return options
    target = options.target
    if target is not None and layout.target is not None:
        target = layout.names[layout.target]
    side = {role: layout.names[at] for role, at in layout.side.items()}
    return dataclasses.replace(options, target=target, side=side, may_lack=())


def _text_that_comes_late(files: list[_File]) -> list[str]:
    """The columns that hold codes in a later part, or text if they are empty in the first."""
    text = {loosely(x.name) for file in files for x in file.reader.columns if x.is_text}
    schema, columns = files[0].reader.schema, files[0].reader.columns
    blank = [column.name for column in columns if column.is_blank and loosely(column.name) in text]
    codes = {loosely(x.name) for file in files for x in file.reader.columns if x.is_code}
    late = [*blank, *(column.name for column in columns if loosely(column.name) in codes)]
    return [name for name in late if name in (schema.numeric or ())]


def _refuse_other_columns(files: list[_File], options: Options) -> None:
    def names(file: _File) -> dict[str, str]:
        return {loosely(x.name): x.name for x in file.reader.columns if not x.is_filler}

    ignored = {
        loosely(x): x for x in options.ignore if isinstance(x, str) and x.strip("-0123456789")
    }
    seen = first = {*map(loosely, files[0].reader.schema.columns or ())}
    for file in files:
        found = names(file)
        seen = seen | {loosely(column.name) for column in file.reader.columns}
        is_named = any(x.name != unnamed(at) for at, x in enumerate(file.reader.columns))
        other = [name for key, name in found.items() if key not in first and key not in ignored]
        if other and is_named:
            raise InputError(
                f"{file.name} has the column {other[0]!r}, which {files[0].name} lacks. Give "
                "every part the same columns, or leave that one out with the option ignore."
            )
    if unknown := ignored.keys() - seen:
        raise InputError(
            f"Neither {files[0].name} nor another part has the column {ignored[min(unknown)]!r}, "
            "which is to be ignored. Check its name."
        )
