"""Sums of gradients by group, for rows that are clustered by one column of ids or by two."""

from typing import NamedTuple, Self

import numpy as np
import scipy.sparse

from onepass_jax.linear.common import design
from onepass_jax.linear.common.design import AnyMatrix


class GroupSums(NamedTuple):
    ids: np.ndarray  # one for each group; or a pair, if the rows are clustered two ways
    gradients: AnyMatrix  # a row for each id: its part of `Sums.gradient`
    masses: np.ndarray  # and of `Sums.mass`

    @classmethod
    def merged(cls, parts: list["GroupSums"]) -> Self:
        """All the parts, with one row for each id."""
        ids, gradients, masses = zip(*parts, strict=True)
        distinct, places = _distinct(np.concatenate(ids))
        members = scipy.sparse.csr_array((np.ones(len(places)), (places, np.arange(len(places)))))
        stacked = design.stacked(gradients, max(part.shape[1] for part in gradients))
        return cls(distinct, members @ stacked, members @ np.concatenate(masses))

    def by_each_column(self) -> list["GroupSums"]:
        """The sums for each way of clustering. These sums must be merged."""
        if self.ids.ndim == 1:
            return [self]
        return [GroupSums.merged([self._replace(ids=ids)]) for ids in self.ids.T]


def _distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids or pairs, and the place of each row among them."""
    if ids.ndim == 1:
        return np.unique(ids, return_inverse=True)
    # Numbering the pairs is several times faster than `np.unique` along an axis.
    (first, i), (second, j) = map(_distinct, ids.T)
    pairs, places = _distinct(i * len(second) + j)
    return np.column_stack([first[pairs // len(second)], second[pairs % len(second)]]), places
