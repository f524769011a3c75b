"""CSV and its kin. Arrow parses the cells; this finds the records and names the bad ones."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv

from onepass_jax.core.errors import InputError
from onepass_jax.data.readers.columns import arrange
from onepass_jax.data.readers.dialect import Dialect, sniff
from onepass_jax.data.readers.lines import MAX_LINE_BYTES, Lines, count_pieces, pieces
from onepass_jax.data.readers.opening import HEAD_BYTES, OpenFile, as_utf8
from onepass_jax.data.readers.quotes import Quotes
from onepass_jax.data.readers.reader import MISSING, Layout, NoRows, Options, Parsed, Reader, Task
from onepass_jax.data.readers.tables import rows_to_block, to_block
from onepass_jax.data.schema import Schema

_SCAN_BYTES = 2**20
# Arrow takes some microseconds for each column of each piece, and a piece of a wide table has few
# rows. From this width on, the csv module is the faster.
_WIDE = 2000
_FOOTNOTES = 5  # rows of one cell, which may follow the totals
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|sums?|summe|gesamt|average|mean):?", re.IGNORECASE
)


class DelimitedReader(Reader):
    layout: Layout

    def __init__(
        self, source: OpenFile, options: Options, schema: Schema | None, size: int
    ) -> None:
        first = options.part.first if options.part else None
        like = first._dialect if isinstance(first, DelimitedReader) else None
        self._dialect: Dialect = sniff(source, options, schema, like)
        dialect, self.columns = self._dialect, self._dialect.columns
        if options.part and not dialect.first_cells and len(source.head) < HEAD_BYTES:
            raise NoRows
        self.schema, self.layout = arrange(source.name, dialect.columns, options, schema)
        self._first_cells = [x.first_cells for x in (dialect, like) if x is not None]
        self._parts = None if dialect.multiline else count_pieces(source, size)
        self._path, self._size, self._quotes = source.path, size, Quotes(dialect)
        mark = re.escape(dialect.delimiter).encode()
        self._empty_row = re.compile(rb'\n(?:[ \t%b]|"")++(?=\r*\n)' % mark)
        self._is_part = options.part is not None
        self._quoted_cell = re.compile(rb'(?m)(^|%b) *+("(?:[^"]++|"")*+(?:"|\Z))' % mark)

    @functools.cached_property
    def parts(self) -> int | None:  # type: ignore[override]
        """A piece from the middle could start inside a cell, so the file is searched for those."""
        if self._parts is not None:
            with contextlib.closing(OpenFile(self._path)) as source:
                for piece in pieces(source, _SCAN_BYTES, None, self._dialect.skipped_lines):
                    if b'"' in piece.text and self._quotes.spans_lines(self._tidy(piece.text)):
                        return None
        return self._parts

    def tasks(self, source: OpenFile, order: np.ndarray | None) -> Iterator[Task]:
        held: Lines | None = None  # ends inside a quoted cell, in the row that starts at `start`
        start: int | None = None
        for piece in pieces(source, self._size, order, self._dialect.skipped_lines):
            lines = piece._replace(text=as_utf8(piece.text))
            if held is not None:
                lines = held._replace(text=held.text + lines.text, is_last=piece.is_last)
            if held is None or b'"' in piece.text:
                lines = lines._replace(text=self._tidy(lines.text))
                start = self._quotes.open_record(lines)
            held = None if start is None else lines
            if held is None:
                yield functools.partial(self._parse, lines)
            elif order is not None or len(held.text) > MAX_LINE_BYTES:
                break
        if held is not None:
            line = held.text.count(b"\n", 0, start)
            raise InputError(f"{held.where(line)}: a quote is opened and not closed. Close it.")

    def _tidy(self, text: bytes) -> bytes:
        """The same lines, without the spaces that Arrow would take for content."""
        if self._dialect.delimiter == " ":
            text = b"\n".join(b" ".join(line.split()) for line in text.split(b"\n"))
        if self._dialect.padded_quotes:
            text = self._quoted_cell.sub(rb"\1\2", text)  # whole cells, so nothing inside one
        return text

    def _parse(self, lines: Lines) -> Parsed:
        layout, decimal = self.layout, self._dialect.decimal
        if lines.is_last and layout.target is not None:
            self._refuse_totals(lines)
        if layout.width == 1:  # a blank line is then a missing cell, unless it ends the file
            rows = lines.text.rstrip() + b"\n" * bool(lines.text.strip())
            text = b"\n" + (rows if lines.is_last else lines.text)
            if not self._quotes.spans_lines(text):
                text = re.sub(rb"\n[ \t\r]*(?=\n)", b'\n""', text)
            blanked = lines.text.count(b"\n") - text.count(b"\n", 1)
        else:
            text, blanked = self._without_empty_rows(lines)
        where = functools.partial(self._where, lines, text)
        if layout.width >= _WIDE and not layout.keys and (cells := self._wide_cells(text)):
            return Parsed(rows_to_block(cells, layout, where, decimal), where, blanked)
        types = {str(position): pa.string() for position in layout.used}
        numeric = set(layout.used) - layout.words
        try:
            batch = self._cells(text, types | {str(at): pa.float64() for at in numeric}, where)
        except pa.ArrowInvalid:  # some number is not plainly written: look at it as text
            batch = self._cells(text, types, where)
        return Parsed(to_block(batch, layout, where, decimal), where, blanked)

    def _without_empty_rows(self, lines: Lines) -> tuple[bytes, int]:
        """The text after a line break, with its empty rows made blank; and their number.

        At prediction a row of empty cells stays, or the later predictions would be out of line
        with their rows. Those that end a lone file go, as spreadsheets pad a table with them.
        """
        text, mark = b"\n" + lines.text, self._dialect.delimiter.encode()
        if self.layout.target is not None:
            return self._empty_row.subn(b"\n", text)
        is_padded = lines.is_last and not self._is_part
        end, blanked = len(text.rstrip(b' \t\r\n"' + mark) if is_padded else text), 0

        def replaced(row: re.Match[bytes]) -> bytes:
            nonlocal blanked
            if row.start() < end and row[0].count(mark) == self.layout.width - 1:
                return row[0].replace(b" ", b"")
            blanked += 1
            return b"\n"

        return self._empty_row.sub(replaced, text), blanked

    def _refuse_totals(self, lines: Lines) -> None:
        blank = f' \t\r\n"{self._dialect.delimiter}'
        text = lines.text.decode().rstrip(blank)
        above, _, last = text.rpartition("\n")
        for _footnote in range(_FOOTNOTES):
            if above and self._dialect.delimiter not in last.strip(blank):
                text = above.rstrip(blank)
                above, _, last = text.rpartition("\n")
        word = last.lstrip(blank).partition(self._dialect.delimiter)[0].strip(blank)
        is_level = word in above or sum(counts[word] for counts in self._first_cells) > 1
        if _TOTAL.fullmatch(word) and not is_level:
            line = above.count("\n") + ("\n" in text)
            raise InputError(
                f"{lines.where(line)}: the last row starts with {word!r}, so it seems to sum up "
                "the others. Remove it; if it is data, move it up."
            )

    def _wide_cells(self, text: bytes) -> list[str] | None:
        """The cells, row after row; None if some row is odd, which Arrow then reads or names."""
        lines = io.StringIO(text.decode(), newline="")
        try:
            rows = list(filter(None, csv.reader(lines, delimiter=self._dialect.delimiter)))
        except csv.Error:
            return None
        is_even = all(len(row) == self.layout.width for row in rows)
        return list(itertools.chain.from_iterable(rows)) if is_even else None

    def _cells(
        self, text: bytes, types: dict[str, pa.DataType], where: Callable[[int], str]
    ) -> pa.RecordBatch:
        ragged = []

        def note(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        names = [str(position) for position in range(self.layout.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=len(text) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._dialect.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=note,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=MISSING,
                    decimal_point=self._dialect.decimal or ",",
                ),
            )
        except pa.ArrowInvalid:
            if not ragged:
                raise
            raise InputError(
                f"{where(ragged[0].number - 1)}: the row has {ragged[0].actual_columns} cells, "
                f"but the table has {len(names)} columns. Mend or remove the row; a cell that "
                f"holds {self._dialect.delimiter!r} needs quotes."
            ) from None
        return pa.record_batch([cells.combine_chunks() for cells in table], names=list(types))

    def _where(self, lines: Lines, text: bytes, row: int) -> str:
        records = self._quotes.record.finditer(text)
        starts = [found.start() for found in records if found[0].strip(b"\r\n")]
        start = starts[min(row, len(starts) - 1)] if starts else 1
        return lines.where(text.count(b"\n", 1, start))
