"""Parquet, through Arrow. Its row groups can be read in any order."""

import contextlib
import functools
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from onepass_jax.core.errors import InputError
from onepass_jax.data.readers.columns import arrange
from onepass_jax.data.readers.opening import OpenFile
from onepass_jax.data.readers.reader import NoRows, Options, Parsed, Reader, Task
from onepass_jax.data.readers.tables import is_text
from onepass_jax.data.readers.typed import check_types, column_of, convert
from onepass_jax.data.schema import Schema

# So many rows and tasks are converted at once, as Arrow takes some microseconds for each column.
_FEWEST_ROWS, _FEWEST_TASKS = 256, 4
_SMALL_DICTIONARY = 2**14  # bytes; Arrow copies it for each batch
_SAMPLE_ROWS = 2**14  # that tell whether a column of text holds numbers
_INT128, _WHOLE_DECIMAL = pa.binary(16), pa.decimal128(38, 0)  # which have the same bytes
_PAGE_BYTES = 2**21  # for a column that is being read: a page and a dictionary, as most write them


class ParquetReader(Reader):
    small_parts, light_tasks = False, True

    def __init__(
        self, source: OpenFile, options: Options, schema: Schema | None, size: int
    ) -> None:
        self._name, self._coded = source.name, list[str]()
        self._metadata: pq.FileMetaData | None = None  # in place of the file's own
        # The index is at the end of the file, so a pipe or an archive has to be held whole.
        self._piped = source.stream.read() if source.size is None else None
        with self._open(source) as file:
            fields, groups = file.schema_arrow, range(file.num_row_groups)
            row_names = _row_names(fields)
            self._starts = np.cumsum([0] + [file.metadata.row_group(at).num_rows for at in groups])
            if options.part and not self._starts[-1]:
                raise NoRows
            blank = _blank_columns(file.metadata.row_group(0)) if options.part else ()
            self._coded = _few_levels(file.metadata.row_group(0)) if groups else []
            text = [field.name for field in fields if is_text(field.type)] if schema is None else []
            sample = next(file.iter_batches(_SAMPLE_ROWS, columns=text), None) if text else None
        fields, categorical = self._with_int128(fields), _pandas_categories(fields)
        sampled = {} if sample is None else dict(zip(sample.schema.names, sample, strict=True))
        columns = []
        for position, field in enumerate(fields):
            column = column_of(position, field, sampled.get(field.name))
            columns.append(
                column._replace(
                    name=field.name,
                    is_filler=column.is_filler or field.name in row_names,
                    is_blank=column.is_blank or field.name in blank,
                    is_declared=column.is_declared or field.name in categorical,
                )
            )
        self.columns = columns
        self.schema, self.layout = arrange(source.name, columns, options, schema)
        check_types(source.name, fields, self.layout)
        self._names = [self.layout.names[position] for position in self.layout.used]
        self._convert = functools.partial(convert, source.name, self.layout)
        self.rows, self.parts = int(self._starts[-1]), len(groups) if source.seekable else None
        self._batch_rows = max(1, size // (8 * len(self._names)))
        cells = int(np.diff(self._starts).max(initial=1))
        self.run_bytes = len(self._names) * min(_PAGE_BYTES, 2**16 + 16 * cells)

    def count_tasks(self, order: np.ndarray | None) -> float:
        rows = np.diff(self._starts)
        return max(1, np.ceil((rows if order is None else rows[order]) / self._batch_rows).sum())

    @contextlib.contextmanager
    def _open(self, source: OpenFile) -> Iterator[pq.ParquetFile]:
        content = (
            source.path if source.seekable else pa.BufferReader(self._piped or source.stream.read())
        )
        try:
            with self._file(content) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
            raise InputError(
                f"{self._name} is a truncated or damaged Parquet file ({error}). Copy it again."
            ) from error

    def _file(self, content: str | pa.BufferReader) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(
                content,
                metadata=self._metadata,
                read_dictionary=self._coded,
                pre_buffer=False,
                buffer_size=2**16,
                page_checksum_verification=True,
            )
        except pa.ArrowNotImplementedError as error:
            if self._metadata is not None or "more than 64 bits" not in str(error):
                raise InputError(
                    f"{self._name} uses a part of Parquet that is not read ({error}). Save it with "
                    "plain columns of numbers and text."
                ) from error
        self._metadata = _without_arrow_types(content)
        return self._file(content)

    def _with_int128(self, fields: pa.Schema) -> pa.Schema:
        """Without their Arrow types, polars' 128-bit integers are bytes. They become decimals."""
        if self._metadata is None:
            return fields
        return pa.schema(x.with_type(_WHOLE_DECIMAL) if x.type == _INT128 else x for x in fields)

    def tasks(self, source: OpenFile, order: np.ndarray | None) -> Iterator[Task]:
        step = self._batch_rows
        rows = step * max(-(-_FEWEST_ROWS // step), _FEWEST_TASKS)
        with self._open(source) as file:
            for group in range(file.num_row_groups) if order is None else order.tolist():
                start = int(self._starts[group])
                for batch in file.iter_batches(rows, [group], self._names, use_threads=False):
                    batch.validate(full=True)
                    if self._metadata is not None:
                        fields = self._with_int128(batch.schema)
                        views = [x.view(kind) for x, kind in zip(batch, fields.types, strict=True)]
                        batch = pa.record_batch(views, fields)
                    whole = self._convert(batch.select(self._names), start)
                    for first in range(0, batch.num_rows, step):
                        yield functools.partial(_part, whole, first, step)
                    start += batch.num_rows


def _part(whole: Parsed, first: int, rows: int) -> Parsed:
    keep = slice(first, first + rows)
    return Parsed(whole.block.select(keep), lambda row: whole.where(first + row))


def _without_arrow_types(content: str | pa.BufferReader) -> pq.FileMetaData:
    """The file's footer, with the key of its Arrow schema renamed so that Arrow passes over it."""
    with (
        pa.OSFile(content) if isinstance(content, str) else contextlib.nullcontext(content) as file
    ):
        length = 8 + int.from_bytes(file.read_at(4, file.size() - 8), "little")
        footer = file.read_at(length, file.size() - length)
    return pq.read_metadata(pa.BufferReader(footer.replace(b"ARROW:schema", b"other:schema")))


def _pandas_categories(fields: pa.Schema) -> set[str]:
    """Parquet itself keeps the categorical type only for text."""
    columns = (fields.pandas_metadata or {}).get("columns", ())
    return {x.get("field_name") for x in columns if x.get("pandas_type") == "categorical"}


def _few_levels(group: pq.RowGroupMetaData) -> list[str]:
    """The text columns that are stored as codes into a short list. They stay codes."""
    return [
        column.path_in_schema
        for column in map(group.column, range(group.num_columns))
        if column.physical_type == "BYTE_ARRAY"
        and column.has_dictionary_page
        and column.data_page_offset - column.dictionary_page_offset < _SMALL_DICTIONARY
    ]


def _blank_columns(group: pq.RowGroupMetaData) -> set[str]:
    columns = map(group.column, range(group.num_columns))
    counted = (column for column in columns if column.is_stats_set)
    return {x.path_in_schema for x in counted if x.statistics.null_count == group.num_rows}


def _row_names(fields: pa.Schema) -> list[object]:
    """The columns in which pandas stored its index, and any with no name."""
    return ["", *(fields.pandas_metadata or {}).get("index_columns", ())]
