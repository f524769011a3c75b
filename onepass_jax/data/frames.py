"""Data frames of pandas, polars and Arrow, none of which is imported until one is met."""

from typing import Any, TypeAlias

import numpy as np

from onepass_jax.core.errors import InputError

Frame: TypeAlias = Any  # of pandas, or any table that has Arrow's stream interface
ArrowTable: TypeAlias = Any


def is_pandas(X: object) -> bool:
    # `__class__` sees through a proxy, such as formulaic's model matrix, and `type` does not.
    return hasattr(X.__class__, "iloc") and hasattr(X.__class__, "columns")


def is_frame(X: object) -> bool:
    """Every input passes here, and so this is where a frame that holds no rows yet is refused."""
    if hasattr(type(X), "sink_parquet"):
        raise InputError(
            "A LazyFrame is a query, with no rows yet. Call its collect(); or, if it is too large "
            "for that, its sink_parquet(path), and give that path."
        )
    return is_pandas(X) or (hasattr(type(X), "__arrow_c_stream__") and hasattr(type(X), "columns"))


def headings(frame: Frame) -> list[Any]:
    """The names of the columns, which pandas allows to be of any type."""
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def select(frame: Frame, names: list[Any]) -> Frame:
    return frame[names] if is_pandas(frame) else to_arrow(frame).select(names)


def has_text(frame: Frame) -> bool:
    """Whether the type of some column is neither a number nor a boolean."""
    if is_pandas(frame):
        others = [at for at, dtype in enumerate(frame.dtypes) if dtype.kind not in "biufc"]
        if not others or any(frame.dtypes.iloc[at] != np.dtype(object) for at in others):
            return bool(others)
        frame = frame.iloc[:, others]  # Python objects, which may be numbers
    return not all(map(holds_numbers, to_arrow(frame).schema.types))


def holds_numbers(kind: Any) -> bool:
    """Whether this Arrow type is of numbers or booleans."""
    from pyarrow import types

    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_null, types.is_boolean)
    return any(test(kind) for test in tests)


def with_named_ranges(values: Any) -> Any:
    """A pandas column of intervals or periods as categories with their names; else `values`."""
    dtype = getattr(values, "dtype", None)
    kind = str(getattr(getattr(dtype, "categories", None), "dtype", dtype))
    if not (kind.startswith(("interval", "period")) and hasattr(values, "iloc")):
        return values
    return values.astype("category").cat.rename_categories(str)


def _narrowed(column: Any) -> Any:
    """A polars column of 128-bit integers, as 64-bit ones if they fit, or else as floats."""
    fitted = column.cast(int, strict=False)
    return fitted if fitted.null_count() == column.null_count() else column.cast(float)


def to_arrow(frame: Frame) -> ArrowTable:
    """The columns under their own names, and with none where pandas merely numbers them."""
    import pyarrow as pa

    if hasattr(type(frame), "write_parquet"):  # polars has integers that Arrow lacks
        wide = [name for name, kind in frame.schema.items() if str(kind).endswith("Int128")]
        frame = frame.with_columns([_narrowed(frame[name]) for name in wide]) if wide else frame
    if not is_pandas(frame):
        return pa.table(frame)
    columns = []
    for name, column in frame.items():
        try:
            column = with_named_ranges(column)
            is_sparse = str(column.dtype).startswith("Sparse")
            columns.append(pa.array(column.to_numpy() if is_sparse else column, from_pandas=True))
        except (pa.ArrowException, OverflowError):  # mixed types, which a file would hold as text
            if column.dtype.kind != "O":
                raise InputError(
                    f"The column {name!r} holds {column.dtype}, not numbers or text. Convert it."
                ) from None
            columns.append(pa.array(column.astype("string"), from_pandas=True))
    is_numbered = headings(frame) == list(range(len(columns)))
    return pa.table(columns, names=["" if is_numbered else str(name) for name in frame.columns])


def to_numbers(frame: Frame) -> np.ndarray:
    """The cells as floats, with NaN for the missing. Text must spell numbers."""
    import pyarrow as pa

    table = to_arrow(frame)
    is_single = set(table.schema.types) == {pa.float32()}
    X = np.empty(table.shape, np.float32 if is_single else np.float64, order="F")
    for at, column in enumerate(table.columns):
        try:
            if not (holds_numbers(column.type) or "string" in str(column.type).partition("<")[0]):
                raise pa.ArrowInvalid
            X[:, at] = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            raise InputError(
                f"Column {headings(frame)[at]!r} of X does not hold numbers, as it must here. Drop "
                "or encode it; or give fit one whole frame, whose text columns become categories."
            ) from None
    return X
