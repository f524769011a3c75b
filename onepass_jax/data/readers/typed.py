"""Tables whose columns have types: what Parquet files and data frames share, and the frames."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onepass_jax.core.errors import InputError
from onepass_jax.data.blocks import GROUP_ROLES, ArrowArray
from onepass_jax.data.frames import ArrowTable, holds_numbers
from onepass_jax.data.readers.cells import PLAIN_NUMBER, column_of_cells
from onepass_jax.data.readers.columns import arrange, unnamed
from onepass_jax.data.readers.opening import OpenFile
from onepass_jax.data.readers.reader import (
    Column,
    Layout,
    Options,
    Parsed,
    Reader,
    Task,
    locate_rows,
)
from onepass_jax.data.readers.tables import is_text, to_block, to_words
from onepass_jax.data.schema import Schema

_FRAME_ROWS = 2**16  # in a task
_FIRST_CELLS = 64  # among which a column of words nearly always has one


def column_of(position: int, field: pa.Field, cells: ArrowArray | None = None) -> Column:
    """The kind of a column, by its type. Text holds numbers if all its `cells` spell one."""
    kind, name = _value_type(field), field.name or unnamed(position)
    is_declared = pa.types.is_dictionary(field.type)
    column = Column(name, is_text=is_declared or not holds_numbers(kind) or kind == pa.bool_())
    if cells is not None and is_text(field.type) and (numbers := _spelled_numbers(cells)):
        column = column_of_cells(name, numbers)
        column = column._replace(is_spelled=True, is_code=column.is_code or column.is_long)
    return column._replace(
        is_filler=field.name.startswith(("__index_level_", "Unnamed: 0")),
        is_typed=True,
        is_declared=is_declared,
        is_blank=kind == pa.null(),
    )


def _spelled_numbers(cells: ArrowArray) -> list[str]:
    """The distinct cells that are not missing; none if any of them is not a number."""
    for some in (cells[:_FIRST_CELLS], cells):
        words = to_words(some.cast(pa.large_string()).unique()).drop_null()
        if pc.any(pc.invert(pc.match_substring_regex(words, PLAIN_NUMBER.pattern))).as_py():
            return []
    return words.to_pylist()


def check_types(name: str, fields: pa.Schema, layout: Layout) -> None:
    """Refuse a column in use that holds neither numbers nor text."""
    as_categories = {at for column, at in layout.text.items() if column in layout.declared}
    as_categories |= {at for role, at in layout.side.items() if role in GROUP_ROLES}
    for position in layout.used:
        kind, remedy = _value_type(fields.field(position)), "Convert it"
        if pa.types.is_temporal(kind):
            remedy = "Turn it into numbers, such as days since the first; name it in categorical"
        is_meant = pa.types.is_temporal(kind) and position in as_categories
        if not (is_text(kind) or holds_numbers(kind) or is_meant):
            raise InputError(
                f"{name}: the column {layout.names[position]!r} holds {kind}, not numbers or "
                f"text. {remedy}, or leave it out with the option ignore."
            )


def convert(name: str, layout: Layout, batch: pa.RecordBatch, start: int) -> Parsed:
    """`batch` has the columns `layout.used`, in that order, from the row `start` on."""
    where = locate_rows(name, start)
    numbered = batch.rename_columns([str(position) for position in layout.used])
    return Parsed(to_block(numbered, layout, where), where)


def _value_type(field: pa.Field) -> pa.DataType:
    return field.type.value_type if pa.types.is_dictionary(field.type) else field.type


def frame_columns(table: ArrowTable, *, by_type: bool = False) -> list[Column]:
    """A frame's user has chosen its types: booleans are 0 and 1, as in a frame of numbers."""
    columns = []
    for at, field in enumerate(table.schema):
        column = column_of(at, field, None if by_type else table.column(at))
        columns.append(column._replace(is_text=False) if field.type == pa.bool_() else column)
    return columns


class FrameReader(Reader):
    layout: Layout

    def __init__(
        self, name: str, table: ArrowTable, options: Options, schema: Schema | None
    ) -> None:
        columns = frame_columns(table, by_type=schema is not None)
        self.schema, self.layout = arrange(name, columns, options, schema)
        check_types(name, table.schema, self.layout)
        self._batches = table.select(self.layout.used).to_batches(_FRAME_ROWS)
        self._name, self._given = name, options.given
        self._starts = np.cumsum([0] + [batch.num_rows for batch in self._batches]).tolist()
        self.rows, self.parts, self.small_parts = table.num_rows, len(self._batches), False

    def tasks(self, source: OpenFile | None, order: np.ndarray | None) -> Iterator[Task]:
        for at in range(len(self._batches)) if order is None else order.tolist():
            yield functools.partial(self._parsed, at)

    def _parsed(self, at: int) -> Parsed:
        start, stop = self._starts[at : at + 2]
        block, where, _ = convert(self._name, self.layout, self._batches[at], start)
        given = {role: values[start:stop] for role, values in self._given.items()}
        return Parsed(block._replace(side={**block.side, **given}), where)
