"""Quoted cells that span lines, told apart from two stray quotes with rows between them."""

import re

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.data.readers.cells import is_word
from onepass_jax.data.readers.dialect import Dialect
from onepass_jax.data.readers.lines import Lines

_QUOTE, _NEWLINE = b'"\n'


class Quotes:
    """A quote opens a cell only at that cell's start, as in Arrow: `12" single` is plain text.

    Attributes:
        record: Matches a row, with its newline.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._mark = dialect, dialect.delimiter.encode()
        mark = re.escape(self._mark)

        def row(quoted: bytes) -> bytes:
            cell = rb'(?:"(?:%b++|"")*+"|(?!"))[^%b\n]*+' % (quoted, mark)
            return rb"%b(?:%b%b)*+\n" % (cell, mark, cell)

        self.record = re.compile(row(rb'[^"]'))
        self._one_line_records = re.compile(rb"(?:%b)*+" % row(rb'[^"\n]'))
        self._quoted_cell = re.compile(
            rb'(?:\A|(?<=%b))"((?:[^"]++|"")*+)"([^%b\n]*)' % (mark, mark)
        )

    def spans_lines(self, text: bytes) -> bool:
        """Whether some line ends inside a quoted cell."""
        return not self._are_paired(text) and self._next_long(text, 0) < len(text)

    def open_record(self, lines: Lines) -> int | None:
        """Where the last row starts, if the text ends inside it. Stray quotes are refused."""
        text, start = lines.text, 0
        if self._are_paired(text):
            return None
        while (start := self._next_long(text, start)) < len(text):
            if not (found := self.record.match(text, start)):
                return start
            if self._has_stray_quotes(found[0]):
                first = text.count(b"\n", 0, start)
                raise InputError(
                    f"{lines.where(first)}: a quote opens here and closes "
                    f"{found[0].count(_NEWLINE) - 1:,} line(s) below, which would make one cell of "
                    'the rows between. Remove stray quotes and ditto marks, or write each as "" '
                    "inside a quoted cell."
                )
            start = found.end()
        return None

    def _next_long(self, text: bytes, start: int) -> int:
        found = self._one_line_records.match(text, start)
        return found.end() if found else start

    def _are_paired(self, text: bytes) -> bool:
        """A quick proof, for most files, that each quoted cell closes on its own line."""
        if _QUOTE not in text:
            return True
        codes = np.frombuffer(text, np.uint8)
        quotes, ends = np.flatnonzero(codes == _QUOTE), np.flatnonzero(codes == _NEWLINE)
        before = codes[quotes[::2] - 1]  # the text ends with a newline, so -1 serves for the first
        open_cells = (before == self._mark[0]) | (before == _NEWLINE) | (before == _QUOTE)
        return bool(open_cells.all()) and not (np.searchsorted(quotes, ends) % 2).any()

    def _has_stray_quotes(self, record: bytes) -> bool:
        cells = [cell for cell in self._quoted_cell.findall(record) if _NEWLINE in cell[0]]
        if any(after_quote.strip() for _, after_quote in cells):
            return True
        rows = [line.split(self._mark) for line in record.splitlines() if line.strip()]
        fit = [self._could_be_row(row) for row in rows]
        if not (fit[0] and fit[-1] and 2 * sum(fit) > len(fit)):
            return False
        # Lines of prose may fit by chance. Numbers in their places, or a ditto mark, do not.
        numbers = [row[at].strip() for row in (rows[0], rows[-1]) for at in self._numeric()]
        has_ditto = all(b'"' in map(bytes.strip, row) for row in (rows[0], rows[-1]))
        return has_ditto or len(rows) > 4 or (bool(numbers) and all(numbers))

    def _numeric(self) -> list[int]:
        columns = enumerate(self._dialect.columns)
        return [at for at, column in columns if not (column.is_text or column.is_filler)]

    def _could_be_row(self, cells: list[bytes]) -> bool:
        return len(cells) == len(self._dialect.columns) and not any(
            is_word(cells[at].strip(b' \t"').decode()) for at in self._numeric()
        )
