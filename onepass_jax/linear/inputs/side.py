"""What goes with each row beside its features and target: its weight, offset and group."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.data.blocks import GROUP_ROLES, Role
from onepass_jax.data.frames import Frame, has_text, headings, is_frame, select
from onepass_jax.data.passes import Encoded
from onepass_jax.data.readers.listing import is_paths
from onepass_jax.data.schema import Schema
from onepass_jax.data.streams import Stream, frame_of, with_side_columns
from onepass_jax.linear.inputs.arrays import Chunk, TwoWays, as_chunk, as_groups
from onepass_jax.linear.inputs.series import check_indexes, own_column

_MOST_NAMES = 4  # a longer list of text is taken for ids
_ROLES: tuple[Role, ...] = ("sample_weight", "offset", *GROUP_ROLES)


class Side(NamedTuple):
    """Each is a value for every row, the name of a column, or None. One number stands for all.

    Attributes:
        may_lack: Those of the named columns that the rows can do without.
    """

    sample_weight: ArrayLike | None = None
    offset: ArrayLike | None = None
    groups: Any = None  # as the others, or `TwoWays` of such
    may_lack: tuple[Role, ...] = ()

    @classmethod
    def beside(
        cls, X: object, weight: ArrayLike | None, offset: ArrayLike | None, groups: ArrayLike | None
    ) -> Self:
        """As users give them. As `groups`, a short list of text names columns, if X has any."""
        is_short = isinstance(groups, list | tuple) and 0 < len(groups) <= _MOST_NAMES
        listed = cast(list[Any], groups) if is_short else [None]
        are_ids = len(listed) == getattr(X, "shape", [None])[0]
        if is_frame(X):
            are_names = not are_ids or all(x in headings(X) for x in listed if isinstance(x, str))
        else:
            are_names = isinstance(X, Stream) or is_paths(X)
        if not (are_names and all(isinstance(name, str) for name in listed)):
            return cls(weight, offset, groups)
        if len(listed) > 2 or len(set(listed)) < len(listed):
            raise InputError(f"groups names {listed}. Give one column, or two different ones.")
        return cls(weight, offset, TwoWays(*listed) if len(listed) == 2 else listed[0])

    def _given(self) -> dict[Role, ArrayLike]:
        groups = TwoWays.of(self.groups) or (self.groups, None)
        pairs = zip(_ROLES, (self.sample_weight, self.offset, *groups), strict=True)
        return {role: value for role, value in pairs if value is not None}

    def _changed(self, values: Mapping[Role, Any]) -> Self:
        weight, offset, first, second = map({**self._given(), **values}.get, _ROLES)
        groups = first if second is None else TwoWays(cast(ArrayLike, first), second)
        return self._replace(sample_weight=weight, offset=offset, groups=groups)

    @property
    def names(self) -> dict[Role, str]:
        return {role: value for role, value in self._given().items() if isinstance(value, str)}

    def by_name(self, frame: Frame | None, *, holds_target: bool = False) -> Self:
        """With its name in place of each Series that is a column of `frame`, and so no feature.

        Groups are often a feature too, as fixed effects or a trend, and to drop one would bias the
        rest. So they are named only where they are a whole table's numeric ids.
        """
        names = {role: own_column(frame, values) for role, values in self._given().items()}
        for role in GROUP_ROLES:
            if (name := names.get(role)) and (not holds_target or has_text(select(frame, [name]))):
                del names[role]
        return self._changed({role: name for role, name in names.items() if name is not None})

    def to_learn(self, schema: Schema) -> Self:
        """With the columns that training had, where nothing is given in their place."""
        own = {*self._given(), *(() if self.groups is None else GROUP_ROLES)}
        return self._changed({role: name for role, name in schema.side.items() if role not in own})

    def to_evaluate(self, schema: Schema) -> Self:
        """Likewise; but rows to test on need no groups, and may have no weights."""
        may_lack: tuple[Role, ...] = ("sample_weight",) if self.sample_weight is None else ()
        return self.to_learn(schema)._replace(groups=None, may_lack=may_lack)

    def attached(self, stream: Stream) -> Stream:
        """The stream, whose chunks will have these."""
        values = {role: x for role, x in self._given().items() if role not in self.names}
        frame = frame_of(stream)
        check_indexes(X=frame, **cast(dict[str, Any], values))
        rows = None if frame is None else frame.shape[0]
        for role, value in values.items():
            if rows is None and (np.ndim(value) or role in GROUP_ROLES):
                raise InputError(
                    f"An array cannot be matched to the rows of a file. Give {role} as the name "
                    "of a column, or read the file into a frame."
                )
        count = 1 if rows is None else rows
        weights, offset = values.get("sample_weight"), values.get("offset")
        checked = as_chunk(np.empty((count, 0)), np.zeros(count), weights, offset)
        given = Side(checked.weights, checked.offset)._given()
        given |= {role: as_groups(values[role], count) for role in GROUP_ROLES if role in values}
        return with_side_columns(
            stream, self.names, {role: np.asarray(x) for role, x in given.items()}, self.may_lack
        )


def chunk_of(encoded: Encoded) -> Chunk:
    X, y, side = encoded
    return as_chunk(X, y, *Side()._changed(side)[:3])
