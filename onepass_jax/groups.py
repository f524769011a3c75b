"""Scores for each user, word or category, and breadth: the share of them that is served well."""

import numbers
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError

__all__ = ["GroupScores", "scores"]


class GroupScores(NamedTuple):
    """What `scores` returns: the sorted ids, each group's number of rows, and its mean score.

    Examples:
        >>> scores([1, 1, 0, 1], ["a", "a", "b", "b"]).breadth()
        0.5
    """

    ids: np.ndarray
    sizes: np.ndarray
    means: np.ndarray

    @property
    def average(self) -> float:
        """The mean over all rows, in which large groups count for more."""
        return float(np.average(self.means, weights=self.sizes))

    def served(self, level: float = 0.95) -> np.ndarray:
        """The ids of the groups whose mean is at least `level`."""
        if not isinstance(level, numbers.Real) or np.isnan(level):
            raise InputError(f"level must be a number, such as 0.95, but is {level!r}.")
        if level > 1 >= self.means.max():
            raise InputError(f"level is {level}, but no mean is above 1. For 95%, pass 0.95.")
        return self.ids[self.means >= level]

    def breadth(self, level: float = 0.95) -> float:
        """The share of the groups whose mean is at least `level`. Each counts once."""
        return len(self.served(level)) / len(self.ids)


def scores(values: ArrayLike, groups: ArrayLike) -> GroupScores:
    """The mean score of each group. Pass `predicted == true` for accuracies.

    A group of under 20 rows reaches 95% only with no error at all, so compare breadths on the
    same rows.

    Groups also matter to error bars, as only different groups may be independent. `op.fit`,
    `op.problems.from_data` and `op.theory.effective_examples` take `groups=` for that.

    Args:
        values: A score for each row, where more is better.
        groups: The id of each row's group: numbers or strings, in any order.

    Examples:
        >>> by_user = scores([True, True, True, False, True], ["ann", "ann", "ann", "bo", "bo"])
        >>> by_user.means, by_user.average, by_user.breadth(0.95), by_user.served().tolist()
        (array([1. , 0.5]), 0.8, 0.5, ['ann'])
    """
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"values must be numbers ({error}). Pass predicted == true.") from error
    if array.ndim != 1 or not len(array):
        raise InputError(f"values must hold a number for each row, but has shape {array.shape}.")
    if not np.isfinite(array).all():
        row = np.flatnonzero(~np.isfinite(array))[0]
        raise InputError(f"values has NaN or infinity, first in row {row}. Drop those rows.")
    ids, codes = encode_groups(groups, len(array))
    sizes = np.bincount(codes)
    return GroupScores(ids, sizes, np.bincount(codes, array) / sizes)


def encode_groups(groups: ArrayLike, rows: int, *, fewest: int = 1) -> tuple[np.ndarray, ...]:
    """The sorted ids, and each row's place among them."""
    try:
        array = np.asarray(groups)
        ids, codes = np.unique(array, return_inverse=True)
        missing = np.flatnonzero(array != array)  # NaN and NaT; None cannot be sorted
    except (TypeError, ValueError) as error:
        raise InputError(
            f"groups must be ids of one type, with none missing ({error}). Give each row an id."
        ) from error
    if array.shape != (rows,):
        raise InputError(
            f"groups must hold an id for each of the {rows:,} rows, but has shape {array.shape}."
        )
    if len(missing):
        raise InputError(f"groups has no id in row {missing[0]}. Give it one, or drop the row.")
    if len(ids) < fewest:
        raise InputError(
            f"The spread between groups takes at least {fewest} of them, but there is {len(ids)}. "
            "Check the ids, or leave groups out."
        )
    return ids, codes
