"""Series that are given beside a frame: whether their rows match, and whether they are its own."""

from typing import Any

from onepass_jax.core.errors import InputError
from onepass_jax.data import frames
from onepass_jax.data.frames import Frame


def check_indexes(**arguments: Any) -> None:
    """Refuse pandas objects whose indexes differ.

    They are not aligned, since `reset_index` on just one of them gives the same labels to other
    rows: neither labels nor positions can be trusted.
    """
    if isinstance(both := arguments.get("groups"), list | tuple) and len(both) == 2:
        arguments |= {"groups[0]": both[0], "groups[1]": both[1]}
    indexes = [(name, x.index) for name, x in arguments.items() if hasattr(x.__class__, "iloc")]
    for name, index in indexes[1:]:
        other, expected = indexes[0]
        if len(index) == len(expected) and not index.equals(expected):
            raise InputError(
                f"{other} and {name} have different indexes, so it is unclear which rows belong "
                f"together. To pair them by label, give {name}.loc[{other}.index]; to pair them by "
                f"position, give {name}.to_numpy()."
            )


def own_column(X: Any, values: Any) -> str | None:
    """The name of the column, if X is a frame and `values` is `X[name]`."""
    name = getattr(values, "name", None)
    if not (isinstance(name, str) and frames.is_frame(X) and name in frames.headings(X)):
        return None
    return name if type(X[name]) is type(values) and X[name].equals(values) else None


def without(X: Frame, *given: Any) -> Frame:
    """X without those of its own columns that are `given` as its target, weights or offset."""
    if not (taken := {own_column(X, values) for values in given} - {None}):
        return X
    rest = [name for name in frames.headings(X) if name not in taken]
    return frames.select(X, rest) if rest else X
