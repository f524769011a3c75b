"""What the readers of all formats share: their options, their output and their interface."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from onepass_jax.core.errors import InputError, check_choice
from onepass_jax.data.blocks import GROUP_ROLES, Block, Role
from onepass_jax.data.readers.opening import OpenFile
from onepass_jax.data.schema import Missing, Scale, Schema

Format = Literal["libsvm", "csv", "parquet", "npy", "npz", "idx"]
Decimal = Literal[".", ","]

MISSING = (
    *("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "\\N"),
    *("NaN", "nan", "NAN", "-nan", "null", "NULL"),
)
KEY_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")  # in a folder's name, such as year=2020
MAX_FEATURE_INDEX = 100_000_000  # six times Webspam's; so many weights take 800 MB


class Column(NamedTuple):
    name: str
    is_text: bool = False
    is_filler: bool = False  # row names, or an empty column with no name
    is_typed: bool = False  # so a missing cell is null, and the text "NA" is a word
    is_declared: bool = False  # its type says that it holds categories
    is_spelled: bool = False  # its numbers, such as 007, keep their spelling as classes
    is_code: bool = False  # as a feature, its numbers are categories, such as 02134
    is_long: bool = False  # it holds whole numbers with more digits than a float has
    has_na_code: bool = False  # it holds codes such as EU and AS, of which NA may be one
    is_blank: bool = False  # its first cells are all missing, and so say nothing of its kind


class AsPart(NamedTuple):
    """What the reader of one file among several is told of the others.

    Attributes:
        keys: The columns that the file's folders give it, each with its one cell.
        first: The reader of the first part, unless this is it.
        is_new: Whether the schema is being made of these parts.
        text: The columns that hold text in some later part.
    """

    keys: Sequence[tuple[Column, str]]
    first: "Reader | None"
    is_new: bool
    text: Collection[str]


class NoRows(Exception):
    """A part is empty, and so its columns need not agree with those of the others."""


@dataclasses.dataclass(frozen=True)
class Options:
    """How to read a file. `Stream` describes each field."""

    target: str | int | None = None
    format: Format | None = None
    header: bool | None = None
    ignore: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    missing: Missing | None = None
    scale: Scale | None = None
    index_base: int | None = None
    labelled: bool = True
    reference: Mapping[str, str] | None = None
    decimal: Decimal | None = None
    classifies: bool | None = None  # set by a fit: whether it takes the targets as classes
    side: Mapping[Role, str] = dataclasses.field(default_factory=dict)  # the columns to read
    may_lack: Collection[Role] = ()  # those of them that a file can do without
    # In place of such columns: a value for each row of a frame, or one for all the rows of a file.
    given: Mapping[Role, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)
    part: AsPart | None = None

    def __post_init__(self) -> None:
        if self.missing is not None:
            check_choice("missing", self.missing, get_args(Missing))
        if self.format is not None:
            check_choice("format", self.format, get_args(Format))
        if self.scale is not None:
            check_choice("scale", self.scale, get_args(Scale))
        if self.decimal is not None:
            check_choice("decimal", self.decimal, get_args(Decimal))
        if not isinstance(self.reference or {}, Mapping):
            raise InputError(
                f"reference must be like {{'city': 'Paris'}}, but is {self.reference!r}."
            )
        if self.index_base not in (None, 0, 1):
            raise InputError(f"index_base must be 0 or 1, but is {self.index_base!r}.")

    def refuse_columns(self, name: str, kind: str) -> None:
        for role, column in self.side.items():
            if role not in self.may_lack:
                raise InputError(
                    f"{name} is {kind}, with no named columns, but {role} is the column "
                    f"{column!r}. Give a CSV or Parquet file, or arrays."
                )
        if self.ignore or self.categorical or self.reference or self.header is not None:
            raise InputError(
                f"{name} is {kind}, with no named columns: leave out the options ignore, "
                "categorical, reference and header. If it is a table, say so with format csv."
            )


def locate_rows(name: str, start: int) -> Callable[[int], str]:
    """`Parsed.where` for a format with no lines."""
    return lambda row: f"{name}, row {start + row + 1}"


def refuse_infinity(
    values: np.ndarray, name_of: Callable[[int], str], where: Callable[[int], str]
) -> None:
    if (infinite := np.isinf(values)).any():
        row, column = np.argwhere(infinite)[0]
        raise InputError(
            f"{where(row)}: the value of {name_of(column)!r} is infinite or too large. "
            "Mend it, or mark it as missing."
        )


class Layout(NamedTuple):
    """The positions in one table of the columns that a schema asks for.

    Attributes:
        declared: The columns that are known to be meant as categories.
        literal: For a text column's position, those marks of a missing cell that are its levels.
        coded_target: Whether the target's numbers would lose digits as floats, as 007 does.
        side: The offsets, weights and groups.
        keys: The cell of each column that a part has from its folders. These are the last.
    """

    names: list[str]
    numeric: list[int]
    text: dict[str, int]
    target: int | None
    text_target: bool
    declared: frozenset[str]
    literal: dict[int, frozenset[str]]
    coded_target: bool
    side: dict[Role, int]
    keys: dict[int, str]

    @property
    def width(self) -> int:
        """The number of columns in the file itself."""
        return len(self.names) - len(self.keys)

    @property
    def used(self) -> list[int]:
        """Those of them that are read."""
        positions = [*self.numeric, *self.text.values(), self.target, *self.side.values()]
        return [at for at in dict.fromkeys(positions) if at is not None and at not in self.keys]

    @property
    def words(self) -> set[int | None]:
        """The columns whose cells are taken as they are spelled."""
        target = self.target if self.text_target else None
        return {*self.text.values(), target, *map(self.side.get, GROUP_ROLES)}


class Parsed(NamedTuple):
    block: Block
    where: Callable[[int], str]  # from a row of the block to "file, line 7"
    empty_rows: int = 0  # skipped, as they held nothing but delimiters


Task = Callable[[], Parsed]


class Reader:
    """One format. It cuts a file into tasks, which may run on any thread.

    Attributes:
        schema: The one given, or else a new one with the file's columns.
        layout: Where a table has that schema's columns.
        parts: How many parts can be read in any order; None if only from start to end.
        small_parts: Whether a part is a single task, so that a small buffer holds many.
        rows: The number of rows, where the format states it.
        columns: Those of a CSV or Parquet file.
        run_bytes: The memory that it takes to read a part that is not small.
        light_tasks: Whether a task is less work than handing it to another thread.
    """

    schema: Schema
    layout: Layout | None = None
    parts: int | None = None
    small_parts: bool = True
    rows: int | None = None
    columns: Sequence[Column] = ()
    run_bytes: int = 0
    light_tasks: bool = False

    def tasks(self, source: OpenFile, order: np.ndarray | None) -> Iterator[Task]:
        """The tasks for the parts in `order`, or for the whole file from its start."""
        raise NotImplementedError

    def count_tasks(self, order: np.ndarray | None) -> float:
        """About how many `tasks` there are, if the parts are not small."""
        raise NotImplementedError
