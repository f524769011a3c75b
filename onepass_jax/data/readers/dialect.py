"""How a table of text was saved: its delimiter, title, header, decimal mark and kinds of column."""

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

from onepass_jax.core.errors import InputError, OnePassWarning
from onepass_jax.data import levels
from onepass_jax.data.readers.cells import (
    NUMBER_LIKE,
    column_of_cells,
    is_word,
    mostly_words,
)
from onepass_jax.data.readers.columns import loosely, unnamed
from onepass_jax.data.readers.opening import HEAD_BYTES, OpenFile
from onepass_jax.data.readers.reader import MISSING, Column, Options
from onepass_jax.data.schema import Schema

UNSURE = "?"  # in place of a decimal mark, where 1.200 or 1,200 may be over a thousand
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

_MISSING = frozenset(MISSING)

_DELIMITERS = "\t;,| "  # where two fit, the earlier: the commas of "1,5;2,5" are decimal marks
_SAMPLE_CELLS = 200_000
_TOP_ROWS = 50
_LATER_LINES, _LATER_CELLS = 500, 5000  # of a later part, whose columns have their kinds already

_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]*,\d+([eE][-+]?\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,100}")


class Dialect(NamedTuple):
    delimiter: str
    skipped_lines: int  # the title and the header
    columns: list[Column]
    decimal: str | None  # None: either, as the first rows have no fractions
    padded_quotes: bool  # as in `1, "a"`
    multiline: bool  # some quoted cell spans lines
    first_cells: collections.Counter  # how often each starts one of the first rows
    has_header: bool


class _Row(NamedTuple):
    cells: list[str]
    first_line: int  # counted from 0
    next_line: int


def sniff(
    source: OpenFile, options: Options, schema: Schema | None, first: Dialect | None = None
) -> Dialect:
    """Settle the dialect on the head of a file, which is to be read by `schema` if one is given.

    `first` is the dialect of the first part, if this file is a later one.
    """
    text = source.head_text()
    if len(source.head) == HEAD_BYTES:
        text = text[: text.rfind("\n") + 1]
        if not text:
            raise InputError(
                f"{source.name}, line 1: a table's first line is longer than the limit of "
                f"{HEAD_BYTES // 2**20} MiB. Check that the file has one example a line."
            )
    sample = text if first is None else "\n".join(text.split("\n", _LATER_LINES)[:_LATER_LINES])
    delimiter = _delimiter(sample)
    rows = _rows(sample, delimiter, max_cells=_SAMPLE_CELLS if first is None else _LATER_CELLS)
    if first is not None and not first.has_header:
        options = dataclasses.replace(options, header=False)
    if not rows:
        raise InputError(
            f"{source.name}, line 1: no row of a table can be read. The file is empty, or a quote "
            "is not closed."
        )
    width = _usual_width(rows)[0]
    heading, body = _top(source.name, rows, width, options, schema)
    cells = _by_column(body, width)
    names = _names(source.name, heading, cells)
    columns = [
        column_of_cells(name or unnamed(position), cells[position], text)._replace(
            is_filler=bool(re.fullmatch(r"Unnamed: 0(\.\d+)?", name))
            or (not name and not any(cells[position]) and (bool(heading) or position == width - 1))
            or (not name and heading is not None and position == 0),
        )
        for position, name in enumerate(names)
    ]
    numbers = [cells[at] for at, column in enumerate(columns) if not column.is_text]
    start = heading.next_line if heading else body[0].first_line
    if width == 1 and heading is None and body[0] is rows[0]:
        start = 0  # in a single column, a blank line is a missing cell
    is_alike = first is not None and first.delimiter == delimiter
    decimal = first.decimal if first and is_alike else _decimal_mark(numbers, delimiter)
    return Dialect(
        delimiter,
        start,
        columns,
        options.decimal or decimal,
        padded_quotes=delimiter != " " and f'{delimiter} "' in text,
        multiline=any(row.next_line - row.first_line > 1 for row in body),
        first_cells=collections.Counter(next(filter(None, row.cells)) for row in body),
        has_header=heading is not None,
    )


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """Let the csv module take any cell that fits in the head. Its limit is one for the process."""
    limit = csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _rows(text: str, delimiter: str, *, max_cells: int, max_rows: int = 2**62) -> list[_Row]:
    lines = (line.strip(" ").replace("\r", " ") for line in io.StringIO(text))
    if delimiter == " ":
        lines = (re.sub(r" +\n", "\n", line.replace("\t", " ")).lstrip(" ") for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    line = total = 0
    with _long_cells():
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(_Row(stripped, line, reader.line_num))
            line, total = reader.line_num, total + len(cells)
            if len(rows) >= max_rows or (total > max_cells and len(rows) >= _TOP_ROWS):
                break
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows with it. Later rows count for more."""
    votes: collections.Counter = collections.Counter()
    for weight, row in enumerate(rows[:_TOP_ROWS], start=1):
        votes[len(row.cells)] += weight
    width, count = votes.most_common(1)[0] if votes else (0, 0)
    return width, count / max(votes.total(), 1)


def _delimiter(text: str) -> str:
    """Of those that split most rows alike, the one that sets the most numbers free."""

    def merit(delimiter: str) -> tuple[int, int, float]:
        rows = _rows(text, delimiter, max_cells=0, max_rows=_TOP_ROWS)
        width, share = _usual_width(rows)
        numbers = sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in _all_cells(rows[-5:]))
        if width < 2 or (delimiter == " " and not numbers):  # words have spaces of their own
            return int(delimiter == ","), 0, 0
        return (3, numbers, share) if share > 0.8 and delimiter != " " else (2, 0, share)

    return max(_DELIMITERS, key=merit)


def _by_column(rows: list[_Row], width: int) -> list[tuple[str, ...]]:
    full = [row.cells for row in rows if len(row.cells) == width]
    return list(zip(*full, strict=True)) if full else [()] * width


def _top(
    name: str, rows: list[_Row], width: int, options: Options, schema: Schema | None
) -> tuple[_Row | None, list[_Row]]:
    """The header, if there is one, and the rows of data. What lies above them is a title."""
    mentioned = [options.target, *options.ignore, *options.categorical, *options.side.values()]
    if schema is not None:
        mentioned += [*(schema.numeric or ()), *schema.categories]
    known = {loosely(x) for x in mentioned if isinstance(x, str) and not NUMBER_LIKE.fullmatch(x)}
    header = options.header
    if header is None and schema is not None and schema.columns:
        first = next((row for row in rows if len(row.cells) == width), rows[0])
        if set(first.cells) >= set(schema.columns) - {schema.target}:
            return first, rows[rows.index(first) + 1 :]
        if schema.columns == [unnamed(position) for position in range(len(schema.columns))]:
            header = _is_unexpected_header(name, first, rows, schema)
        elif not schema.numeric and _has_level(first, schema):  # words alone look like a header
            header = bool(known & set(map(loosely, first.cells)))
    heading, body = _guess_top(name, rows, width, header, known)
    if heading is not None:
        return heading, body
    numeric = [
        not mostly_words(cells) and any(cells) for cells in _by_column(body[:_TOP_ROWS], width)
    ]
    start = rows.index(body[0])
    while start and not _is_title(rows[start - 1], numeric, schema, is_sure=header is False):
        start -= 1
    return None, rows[start:]


def _is_title(row: _Row, numeric: list[bool], schema: Schema | None, *, is_sure: bool) -> bool:
    """Whether a row above the data cannot be one of its rows. Else it is read, or refused."""
    if len(row.cells) != len(numeric):
        return any(map(is_word, row.cells)) and not _has_level(row, schema)
    return not is_sure and numeric[0] and is_word(row.cells[0]) and not any(row.cells[1:])


def _has_level(row: _Row, schema: Schema | None) -> bool:
    if schema is None:
        return False
    columns: list[Collection[str]] = [*schema.categories.values(), schema.labels or {}]
    return any(levels.find(known, cell) for known in columns for cell in row.cells)


def _is_unexpected_header(name: str, first: _Row, rows: list[_Row], schema: Schema) -> bool:
    """After training with no header, a row is data unless it has names where numbers belong."""
    below = _by_column(rows[rows.index(first) + 1 :][:_TOP_ROWS], len(first.cells))
    numeric = [
        at for at, cells in enumerate(below) if set(cells) - _MISSING and not mostly_words(cells)
    ]
    if not (schema.numeric and numeric) or _has_level(first, schema):
        return False
    if not all(is_word(first.cells[at]) for at in numeric):
        return False
    warnings.warn(
        f"{name}: line {first.first_line + 1} is taken for a header and gets no prediction, though "
        "the training file had none. Say which it is with the option header.",
        OnePassWarning,
        stacklevel=2,
    )
    return True


def _guess_top(
    name: str, rows: list[_Row], width: int, header: bool | None, known: set[str]
) -> tuple[_Row | None, list[_Row]]:
    below = _by_column(rows[min(len(rows) // 2, _TOP_ROWS) :][: 4 * _TOP_ROWS], width)
    numeric = [
        at for at in range(width) if set(below[at]) - _MISSING and not mostly_words(below[at])
    ]

    def is_data(row: _Row) -> bool:
        if not numeric:
            return len(row.cells) == width and sum(map(bool, row.cells)) > min(1, width - 1)
        if len(row.cells) != width:
            return sum(map(bool, row.cells)) > 1 and not any(map(is_word, row.cells))
        present = [row.cells[at] for at in numeric if row.cells[at] not in _MISSING]
        if not present:
            has_marks = any(row.cells[at] for at in numeric)
            return has_marks or any(cell in below[at] for at, cell in enumerate(row.cells) if cell)
        return not any(map(is_word, present))

    start = next((at for at, row in enumerate(rows[:_TOP_ROWS]) if is_data(row)), 0)
    filled = [sum(map(bool, row.cells)) for row in rows[: start + 1]]
    above = [at for at in range(start) if filled[at] > 1 or len(rows[at].cells) == width <= 2]
    named = [at for at in (*above, start) if known & set(map(loosely, rows[at].cells))]
    best = max(named or above or [start], key=filled.__getitem__)
    if header is None and not named:
        cells = rows[best].cells
        header = best < start or _heads_its_columns(cells, rows[best + 1 :], bool(numeric))
        if best < start and len(cells) == width and cells[0]:
            words = [cells[at] for at in numeric if is_word(cells[at])]
            if 0 < len(words) <= sum(bool(NUMBER_LIKE.fullmatch(cells[at])) for at in numeric):
                raise InputError(
                    f"{name}, line {rows[best].first_line + 1}: this may be a header, or data with "
                    f"the stray word {words[0]!r}. Mend the cell, or say which with the option "
                    "header."
                )
        if not header and _counts_columns(rows[best], rows[best + 1 :], numeric):
            raise InputError(
                f"{name}, line {rows[best].first_line + 1}: this may be a header whose names are "
                f"numbers, such as {cells[numeric[-1]]}, or data. Say which with the option header."
            )
    return (None, rows[best:]) if header is False else (rows[best], rows[best + 1 :])


def _heads_its_columns(cells: list[str], body: list[_Row], has_numbers: bool) -> bool:
    """Whether a row that could be data is a header: pandas' 0, 1, 2, ..., or words all its own."""
    counted = cells if cells[0] else cells[1:]
    if len(cells) > 2 and counted == [str(number) for number in range(len(counted))]:
        # In a table of small whole numbers, such a row is more likely to be data.
        return len(cells) > 9 or not cells[0] or not all(map(str.isdigit, _all_cells(body)))
    columns = zip(cells, _by_column(body, len(cells)), strict=True)
    return not has_numbers and not any(cell in below for cell, below in columns if cell)


def _counts_columns(first: _Row, body: list[_Row], numeric: list[int]) -> bool:
    """Whether a row's numbers are years, or run like 1, 2, 3 beside a word, unlike those below."""

    def run(row: _Row) -> list[int]:
        cells = [row.cells[at] for at in numeric if len(row.cells) == len(first.cells)]
        numbers = [int(cell) for cell in cells if _WHOLE_NUMBER.fullmatch(cell)]
        steps = {after - before for before, after in itertools.pairwise(numbers)}
        return numbers if len(numbers) == len(cells) and len(steps) < 2 and 0 not in steps else []

    numbers, body = run(first), body[:_TOP_ROWS]
    if not numbers or not body:
        return False
    columns = zip(first.cells, _by_column(body, len(first.cells)), strict=True)
    words = [cell not in below for cell, below in columns if is_word(cell)]
    runs = [found for row in body if (found := run(row))]
    if all(1900 <= number <= 2100 for number in numbers):
        are_years = not any(1800 <= found[0] <= 2200 for found in runs)
        return are_years and all(words) and (len(numbers) > 1 or bool(words and runs))
    return len(numbers) > 2 and abs(numbers[1] - numbers[0]) == 1 and any(words) and not runs


def _all_cells(rows: list[_Row]) -> list[str]:
    return [cell for row in rows[:_TOP_ROWS] for cell in row.cells]


def _names(name: str, heading: _Row | None, cells: list[tuple[str, ...]]) -> list[str]:
    width = len(cells)
    if heading is None:
        return [""] * width
    names = list(heading.cells)
    if names[0].startswith("#") and (names[0][1:2] == " " or len(names) == width + 1):
        names[0] = names[0][1:].strip()  # NumPy's savetxt
        names = names if names[0] else names[1:]
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) == width - 1:  # a delimiter ends each row, or R left out the row names' header
        if not any(cells[-1]):
            return [*names, ""]
        if len(set(cells[0])) == len(cells[0]) and not any("." in cell for cell in cells[0]):
            return ["", *names]
    if len(names) != width:
        raise InputError(
            f"{name}, line {heading.first_line + 1}: the header has {len(names)} names, but most "
            f"rows have {width} cells. Name every column, and quote cells that hold the delimiter."
        )
    return [" ".join(name.split()) for name in names]


def _decimal_mark(columns: list[tuple[str, ...]], delimiter: str) -> str | None:
    """The mark that some number proves; "1,234" alone proves nothing."""
    numbers = {cell for cells in columns for cell in cells}
    commas = [cell for cell in numbers if "," in cell and _DECIMAL_COMMA.fullmatch(cell)]
    if not commas and delimiter == ",":
        return "."
    points = [cell for cell in numbers if _DECIMAL_POINT.fullmatch(cell)]
    sure_commas, sure_points = (
        sum(not MAYBE_THOUSANDS.fullmatch(cell) for cell in cells) for cells in (commas, points)
    )
    if sure_commas or sure_points:
        return "," if sure_commas > sure_points else "."
    if (points and delimiter == ";") or (delimiter != "," and any(map(_has_thousands, columns))):
        return UNSURE
    if delimiter == ";":
        return "," if commas else None
    return "."


def _has_thousands(cells: Collection[str]) -> bool:
    """Whether 500 stands beside 1.200: who writes no fraction in one pads none in the other."""
    is_padded = any(cell.endswith("0") and MAYBE_THOUSANDS.fullmatch(cell) for cell in cells)
    return is_padded and any(map(_WHOLE_NUMBER.fullmatch, cells))
