"""Columns that go with each row, beside its features and target: its offset, weight and group."""

import functools
import re

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.data import levels
from onepass_jax.data.blocks import ArrowArray, Role

ROLES: dict[Role, str] = {
    "offset": "offset",
    "sample_weight": "weight",
    "groups": "group",
    "second_groups": "group 2",
}

_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,18})(\.0+)?")
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?")


def group_ids(labels: ArrayLike | ArrowArray) -> np.ndarray:
    """An int64 for each label, which is the same in every chunk, file and process.

    A whole number is its own id, however it is stored. Other labels are hashed: among a million of
    them, the chance that any two share an id is 3 in 10⁸.

    Examples:
        >>> group_ids([7, 12]).tolist(), group_ids(["7.0", "12"]).tolist()
        ([7, 12], [7, 12])
    """
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "i" and labels.ndim == 1:
        return labels.astype(np.int64, copy=False)
    import pyarrow as pa

    try:
        cells = labels if isinstance(labels, pa.Array) else pa.array(labels, from_pandas=True)
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        ids = ids_of_cells(cells)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise InputError(
            f"groups must be ids of one type, with none missing ({error}). Give each row an id."
        ) from error
    if ids.null_count:
        row = ids.is_null().index(True).as_py()
        raise InputError(f"groups has no id in row {row}. Give it one, or drop the row.")
    return ids.to_numpy()


def ids_of_cells(cells: ArrowArray) -> ArrowArray:
    """`group_ids` from Arrow to Arrow, with null for a missing label."""
    import pyarrow as pa

    if pa.types.is_signed_integer(cells.type):
        return cells.cast(pa.int64())
    coded = cells.dictionary_encode()
    if pa.types.is_floating(coded.dictionary.type):  # Arrow would write a long number as 1e+15
        numbers = coded.dictionary.to_pylist()
        ids = [
            _id(f"{x + 0:.0f}" if x.is_integer() else repr(x)) if x == x else None for x in numbers
        ]
    else:
        ids = list(map(_id, coded.dictionary.cast(pa.large_string()).to_pylist()))
    return pa.array(ids, pa.int64()).take(coded.indices)


@functools.lru_cache(2**15)
def _id(label: str) -> int:
    label = levels.key(label.strip())
    if (whole := _WHOLE_NUMBER.fullmatch(label)) and abs(number := int(whole[1])) < 2**63:
        return number
    if time := _TIME.fullmatch(label):  # a day is one group as text, as a date and as a timestamp
        label = f"{time[1]} {time[2]}{time[3] or ''}".removesuffix(" 00:00:00")
    return xxhash.xxh3_64_intdigest(label.encode()) - 2**63
