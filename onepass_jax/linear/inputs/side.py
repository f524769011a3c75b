"""What goes with each row beside its features and target: its weight, offset and group."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.data.blocks import Role
from onepass_jax.data.frames import Frame, has_text, select
from onepass_jax.data.passes import Encoded
from onepass_jax.data.schema import Schema
from onepass_jax.data.streams import Stream, frame_of, with_side_columns
from onepass_jax.linear.inputs.arrays import Chunk, as_chunk
from onepass_jax.linear.inputs.series import check_indexes, own_column


class Side(NamedTuple):
    """Each is a value for every row, the name of a column, or None. One number stands for all.

    Attributes:
        may_lack: Those of the named columns that the rows can do without.
    """

    sample_weight: ArrayLike | None = None
    offset: ArrayLike | None = None
    groups: ArrayLike | None = None
    may_lack: tuple[Role, ...] = ()

    def _given(self) -> dict[Role, ArrayLike]:
        pairs = zip(self._fields, self[:3], strict=False)
        return {cast(Role, role): value for role, value in pairs if value is not None}

    def _changed(self, values: Mapping[Role, Any]) -> Self:
        return self._replace(**cast(dict[str, Any], values))

    @property
    def names(self) -> dict[Role, str]:
        return {role: value for role, value in self._given().items() if isinstance(value, str)}

    def by_name(self, frame: Frame | None, *, holds_target: bool = False) -> Self:
        """With its name in place of each Series that is a column of `frame`, and so no feature.

        Groups are often a feature too, as fixed effects or a trend, and to drop one would bias the
        rest. So they are named only where they are a whole table's numeric ids.
        """
        names = {role: own_column(frame, values) for role, values in self._given().items()}
        if names.get("groups") and (not holds_target or has_text(select(frame, [names["groups"]]))):
            del names["groups"]
        return self._changed({role: name for role, name in names.items() if name is not None})

    def to_learn(self, schema: Schema) -> Self:
        """With the columns that training had, where nothing is given in their place."""
        return self._changed({**schema.side, **self._given()})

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
            if rows is None and (np.ndim(value) or role == "groups"):
                raise InputError(
                    f"An array cannot be matched to the rows of a file. Give {role} as the name "
                    "of a column, or read the file into a frame."
                )
        count = 1 if rows is None else rows
        checked = as_chunk(np.empty((count, 0)), np.zeros(count), *Side()._changed(values)[:3])
        given = Side(checked.weights, checked.offset, checked.groups)._given()
        return with_side_columns(
            stream, self.names, {role: np.asarray(x) for role, x in given.items()}, self.may_lack
        )


def chunk_of(encoded: Encoded) -> Chunk:
    X, y, side = encoded
    return as_chunk(X, y, side.get("sample_weight"), side.get("offset"), side.get("groups"))
