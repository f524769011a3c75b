"""Between typed state and the flat arrays that models and checkpoints store.

A record is a dataclass or a NamedTuple. Each field is stored under its name, a nested record's as
`outer.inner`, those of a list of records as `outer.0.inner`, and one that is None not at all. A
sparse matrix is stored as its CSR arrays. So the names of fields are the file format: to rename
one, keep its old name with `StoredAs`; to add one, give it a default, which old files get.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
import scipy.sparse

from onepass_jax.core.arrays import Matrix
from onepass_jax.core.errors import InputError

Record = TypeVar("Record")
Stored = dict[str, np.ndarray]
_SCALARS = (bool, int, float, str)
_CSR = (".data", ".indices", ".indptr", ".shape")


class StoredAs(NamedTuple):
    """How a field is stored, if not as usual: `Annotated[float, StoredAs("old_name")]`."""

    name: str | None = None
    packed: bool = False  # a NamedTuple of floats, as one vector


INLINE = StoredAs("")  # a nested record whose fields have no prefix
PACKED = StoredAs(packed=True)


class _Field(NamedTuple):
    name: str
    kind: Any  # its type, less `| None`
    key: str  # under which it is stored; of a nested record, the prefix of its fields
    nested: bool
    shape: tuple[int, ...] | None  # as stored: () for a number, (n,) if packed, None for an array
    required: bool
    listed: bool  # whether it is a list of records of that kind


@functools.cache
def _fields(record_type: Callable[..., object]) -> list[_Field]:
    fields, parameters = [], inspect.signature(record_type).parameters
    for name, kind in typing.get_type_hints(record_type, include_extras=True).items():
        how = StoredAs()
        if typing.get_origin(kind) is Annotated:
            kind, how = typing.get_args(kind)
        if type(None) in typing.get_args(kind):
            kind = typing.get_args(kind)[0]
        if listed := typing.get_origin(kind) is list:
            kind = typing.get_args(kind)[0]
        kind = typing.get_origin(kind) or kind  # a generic record is stored as its bare class
        nested = not how.packed and (hasattr(kind, "_fields") or dataclasses.is_dataclass(kind))
        key = name if how.name is None else how.name
        shape = (len(kind._fields),) if how.packed else () if kind in _SCALARS else None
        required = parameters[name].default is inspect.Parameter.empty
        key = f"{key}." if nested and key else key
        fields.append(_Field(name, kind, key, nested, shape, required, listed))
    return fields


def stored(record: Any, prefix: str = "") -> Stored:
    """A record's arrays and numbers by name. The arrays are not copied."""
    arrays: Stored = {}
    for field in _fields(record.__class__):
        if (value := getattr(record, field.name)) is None:
            continue
        if field.listed:
            for place, item in enumerate(value):
                arrays |= stored(item, f"{prefix}{field.key}{place}.")
        elif field.nested:
            arrays |= stored(value, prefix + field.key)
        elif scipy.sparse.issparse(value):
            for part in _CSR:
                arrays[prefix + field.key + part] = np.asarray(getattr(value, part[1:]))
        else:
            arrays[prefix + field.key] = np.asarray(value)
    return arrays


def restored(record_type: Callable[..., Record], arrays: Stored, prefix: str = "") -> Record:
    """A copy of the record that `stored` gave these arrays for."""
    values: dict[str, object] = {}
    for field in _fields(record_type):
        key = prefix + field.key
        if field.listed:
            places = {name[len(key) :].partition(".")[0] for name in arrays if name.startswith(key)}
            values[field.name] = [
                restored(field.kind, arrays, f"{key}{place}.") for place in range(len(places))
            ]
        elif field.nested and any(name.startswith(key) for name in arrays):
            values[field.name] = restored(field.kind, arrays, key)
        elif key + _CSR[0] in arrays:
            values[field.name] = _sparse(arrays, key)
        elif (array := arrays.get(key)) is None:
            if field.required:
                raise InputError(f"The saved state is damaged: it lacks {key}.")
        elif field.shape is None:
            values[field.name] = array.copy(order="K")
        elif array.shape != field.shape:
            raise _wrong_shape(key)
        else:
            values[field.name] = field.kind(*array.ravel().tolist())
    return record_type(**values)


def _sparse(arrays: Stored, key: str) -> scipy.sparse.csr_array:
    try:
        *parts, shape = (arrays[key + part] for part in _CSR)
        matrix = scipy.sparse.csr_array(tuple(parts), shape=tuple(shape), copy=True)
        matrix.check_format(full_check=True)  # as SciPy's products trust the indices
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The saved state is damaged: {key} is no sparse matrix.") from error
    return matrix


def check_shapes(expected: Mapping[str, tuple[Matrix, tuple[int, ...]]]) -> None:
    """Kernels rely on the shapes of a state, which may have come from a file."""
    for name, (array, shape) in expected.items():
        if array.shape != shape:
            raise _wrong_shape(name)


def _wrong_shape(name: str) -> InputError:
    return InputError(f"The saved state is damaged: {name} has the wrong shape.")
