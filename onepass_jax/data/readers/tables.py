"""From Arrow columns to a block: numbers checked cell by cell, and text trimmed."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onepass_jax.core.errors import InputError
from onepass_jax.data.blocks import GROUP_ROLES, Block, Cells, Role
from onepass_jax.data.readers.cells import PLAIN_NUMBER
from onepass_jax.data.readers.dialect import MAYBE_THOUSANDS, UNSURE
from onepass_jax.data.readers.reader import KEY_NUMBER, MISSING, Layout, refuse_infinity
from onepass_jax.data.schema import MAX_LABEL_LENGTH
from onepass_jax.data.side_columns import ids_of_cells


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def to_block(
    batch: pa.RecordBatch, layout: Layout, where: Callable[[int], str], decimal: str | None = "."
) -> Block:
    """Convert a batch whose columns are named by their positions in the file."""
    for position, cell in layout.keys.items():
        is_number = position not in layout.words and KEY_NUMBER.fullmatch(cell)
        cells = pa.repeat(pa.scalar(float(cell) if is_number else cell), batch.num_rows)
        batch = batch.append_column(str(position), cells)

    def numbers(positions: list[int]) -> np.ndarray:
        if not positions or not batch.num_rows:
            return np.empty((batch.num_rows, len(positions)))
        chosen = batch.select([str(position) for position in positions])
        if set(chosen.schema.types) != {pa.float64()}:
            columns = [
                _to_floats(column, [layout.names[position]], where, decimal)
                for position, column in zip(positions, chosen.columns, strict=True)
            ]
            chosen = pa.record_batch(columns, names=chosen.schema.names)
        values = chosen.to_tensor(null_to_nan=True).to_numpy()
        refuse_infinity(values, lambda at: layout.names[positions[at]], where)
        return values

    return _block(numbers, lambda position: batch[str(position)], layout, where)


def rows_to_block(
    cells: list[str], layout: Layout, where: Callable[[int], str], decimal: str | None
) -> Block:
    """Convert cells that lie row after row, at no cost for each numeric column."""
    flat, width = pa.array(cells, pa.large_string()), len(layout.names)
    starts = np.arange(0, len(cells), width)

    def numbers(positions: list[int]) -> np.ndarray:
        chosen = flat.take((starts[:, None] + np.array(positions, int)).ravel())
        names = [layout.names[position] for position in positions]
        values = _to_floats(chosen, names, where, decimal).to_numpy(zero_copy_only=False)
        values = values.reshape(len(starts), len(positions))
        refuse_infinity(values, names.__getitem__, where)
        return values

    return _block(numbers, lambda position: flat.take(starts + position), layout, where)


def _block(
    numbers: Callable[[list[int]], np.ndarray],
    column: Callable[[int], pa.Array],
    layout: Layout,
    where: Callable[[int], str],
) -> Block:
    words = {name: to_levels(column(at), layout.literal[at]) for name, at in layout.text.items()}
    target = None
    if layout.target is not None and layout.text_target:
        target = to_words(column(layout.target), layout.literal[layout.target])
        too_long = pc.index(pc.greater(pc.utf8_length(target), MAX_LABEL_LENGTH), True).as_py()
        if too_long >= 0:
            raise InputError(
                f"{where(too_long)}: the label in {layout.names[layout.target]!r} is longer than "
                f"the limit of {MAX_LABEL_LENGTH} characters. Is that column the target?"
            )
    elif layout.target is not None:
        target = numbers([layout.target])[:, 0]
    side: dict[Role, Cells] = {}
    for role, at in layout.side.items():
        if role in GROUP_ROLES:
            cells = column(at)
            kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
            cells = to_levels(cells, layout.literal[at]) if is_text(kind) else _decoded(cells)
            side[role] = ids_of_cells(cells)
        else:
            side[role] = numbers([at])[:, 0]
        if role == "sample_weight" and (negative := side[role] < 0).any():
            row = int(negative.argmax())
            raise InputError(
                f"{where(row)}: the weight in {layout.names[at]!r} is {side[role][row]:g}, but "
                "must not be negative. Mend it, or leave the cell empty."
            )
    return Block(numbers(layout.numeric), words, target, side=side)


def to_words(column: pa.Array, literal: Collection[str] = ()) -> pa.Array:
    """Cells as trimmed text, with null for the missing. The marks in `literal` are words."""
    column = _decoded(column)
    marks = [mark for mark in MISSING if mark not in literal or not is_text(column.type)]
    words = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    missing = pc.is_in(words, pa.array(marks, pa.large_string()))
    return pc.if_else(missing, pa.scalar(None, pa.large_string()), words)


def to_levels(column: pa.Array, literal: Collection[str] = ()) -> pa.DictionaryArray:
    """`to_words` as a dictionary array, so that each spelling is dealt with once."""
    if not pa.types.is_dictionary(column.type) or len(column.dictionary) > len(column):
        column = _decoded(column)
        is_plain = column.type in (pa.string(), pa.large_string())
        if not is_plain:
            return to_words(column, literal).dictionary_encode()
        column = column.dictionary_encode()
    levels = to_words(column.dictionary, literal).dictionary_encode()
    return pa.DictionaryArray.from_arrays(
        levels.indices.take(column.indices), levels.dictionary, safe=False
    )


def _decoded(column: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(column.type):
        return column
    values = column.dictionary  # Arrow cannot pick from views of strings, as polars has them
    return (values.cast(pa.large_string()) if is_text(values.type) else values).take(column.indices)


def _to_floats(
    column: pa.Array, names: list[str], where: Callable[[int], str], decimal: str | None
) -> pa.Array:
    """`column` holds the cells of the columns `names`, row after row."""
    column = _decoded(column)
    if not is_text(column.type):
        return column.cast(pa.float64(), safe=False)
    cells = to_words(column)

    def named(at: int) -> tuple[str, str]:
        row, place = divmod(at, len(names))
        cell = cells[at].as_py()[:40]
        return cell, f"{where(row)}: {cell!r} in the numeric column {names[place]!r}"

    if decimal in (None, UNSURE):
        unsure = pc.match_substring_regex(cells, f"^{MAYBE_THOUSANDS.pattern}$")
        unsure = unsure if decimal else pc.and_(unsure, pc.match_substring(cells, "."))
        if (at := pc.index(unsure, True).as_py()) >= 0:
            raise InputError(
                f"{named(at)[1]} may be a fraction, or have a thousands separator. Remove such "
                "separators, or name the decimal mark with the option decimal."
            )
    plain = pc.replace_substring(cells, "−", "-")
    if decimal == ",":
        plain = pc.replace_substring(plain, ".", "?")  # it may separate thousands: do not guess
    if decimal != ".":
        plain = pc.replace_substring(plain, ",", ".")
    if (at := pc.index(pc.match_substring_regex(plain, PLAIN_NUMBER.pattern), False).as_py()) >= 0:
        cell, place = named(at)
        mark = "comma" if decimal == "," else "point"
        mend = "Mend the cell or leave it empty"
        if any(character.isdigit() for character in cell):
            mend = f"Write numbers with a decimal {mark}, and no thousands separator or unit"
        raise InputError(
            f"{place} is not a number. {mend}; if the column is not numeric, name it in the "
            "option categorical or ignore."
        )
    return plain.cast(pa.float64())
