"""The range of a hyperparameter, and the scale on which it is searched."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError

_MOST_RANGES, _MOST_SEARCHES = 40, 50
_AT_EDGE = 0.005  # of a range, on its scale


class Range(NamedTuple):
    """`tune` documents the scales."""

    low: float
    high: float
    is_whole: bool = False

    @classmethod
    def of(cls, name: str, given: object) -> "Range":
        ends = list(given) if isinstance(given, tuple | list | np.ndarray) else []
        are_numbers = all(isinstance(end, numbers.Real) and math.isfinite(end) for end in ends)
        if len(ends) != 2 or not are_numbers or not ends[0] < ends[1]:
            raise InputError(
                f"{name} must be a range (low, high) of two finite numbers with low < high, but is "
                f"{given!r}. Put a fixed value in the factory, as with functools.partial."
            )
        is_whole = all(isinstance(end, numbers.Integral) for end in ends) and ends[1] - ends[0] > 1
        return cls(float(ends[0]), float(ends[1]), is_whole)

    def at(self, share: float) -> float:
        """The value so far along the range, from 0 to 1."""
        low, high = self.low, self.high
        if low > 0 and high < 1:
            odds = (low / (1 - low)) ** (1 - share) * (high / (1 - high)) ** share
            value = odds / (1 + odds)
        elif low == 0 and high < 1:
            value = 1 - (1 - high) ** share
        elif low > 0:
            value = low * (high / low) ** share
        elif low == 0 and self.is_whole:
            value = (high + 1) ** share - 1
        else:
            value = low + (high - low) * share
        return round(value) if self.is_whole else min(max(float(value), low), high)

    def slope(self, share: float) -> float:
        """The derivative of `at`."""
        below, above = max(share - 1e-6, 0), min(share + 1e-6, 1)
        return (self.at(above) - self.at(below)) / (above - below)

    def is_at_edge(self, value: float) -> bool:
        return not self.at(_AT_EDGE) < value < self.at(1 - _AT_EDGE)


Ranges = Mapping[str, Range]


def ranges_of(given: Mapping[str, object]) -> dict[str, Range]:
    if len(given) > _MOST_RANGES:
        raise InputError(
            f"A search takes at most {_MOST_RANGES} ranges, not {len(given)}. For a whole "
            "schedule, use op.tune_schedule."
        )
    return {name: Range.of(name, each) for name, each in given.items()}


def increasing_counts(name: str, given: object, fewest: int) -> list[int]:
    """A list of whole numbers, at each of which a search is made. `np.geomspace` may give it."""
    if not isinstance(given, Collection) or not fewest <= len(given) <= _MOST_SEARCHES:
        raise InputError(f"{name} must list from {fewest} to {_MOST_SEARCHES} numbers.")
    if not all(isinstance(x, numbers.Real) and 1 <= float(x) < math.inf for x in given):
        raise InputError(f"{name} must list numbers of at least 1, but is {given!r}.")
    counts = sorted({round(x) for x in given})
    if len(counts) < len(given):
        raise InputError(f"{name} lists a number twice: {given!r}.")
    return counts


def settings_at(ranges: Ranges, shares: np.ndarray) -> dict[str, float]:
    return {name: each.at(x) for (name, each), x in zip(ranges.items(), shares, strict=True)}


def names_at_edge(ranges: Ranges, settings: Mapping[str, float]) -> tuple[str, ...]:
    return tuple(name for name, each in ranges.items() if each.is_at_edge(settings[name]))
