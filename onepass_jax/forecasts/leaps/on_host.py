"""Chooses and takes the leaps in NumPy. The package's docstring has the method."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onepass_jax.forecasts.leaps import compiled_sums, summation
from onepass_jax.forecasts.leaps.summation import EARLIER_POINTS, LONGEST_LEAP, PRODUCTS, Product
from onepass_jax.forecasts.moments import Effect, Slope, StateMoments

_CORRECTIONS = 10  # of one leap's end; if they do not settle it, a shorter leap is cheaper
_SETTLED = 0.05  # the share of the tolerance by which the last correction may move a leap's end


class Point(NamedTuple):
    """Where a step's effect was evaluated."""

    time: int
    moments: StateMoments
    effect: Effect


class Stride(NamedTuple):
    """A step or a leap that was taken."""

    start: int
    end: int
    after: Callable[[int], StateMoments]  # the moments after this much of it


class Leaper:
    """Time counts the optimiser's cycles, which are single steps for most.

    Args:
        effect: Of one cycle, from the moments at a time.
        is_smooth: Whether the schedules allow a leap between two times, in which the clock's
            reals go from one value to another.
        first: The moments at the start.
        origin: What the mean is measured from, which sets the size of its rounding errors.
        floor: A square that counts as none.
        tolerance: For the relative gap between a leap's end as extrapolated and as solved. The
            leap's own error is ten or more times smaller.
        time: Of the start.
        curvatures: The diagonal of H, if the moments are in many blocks.
    """

    def __init__(
        self,
        effect: Callable[[StateMoments, int], Effect],
        is_smooth: Callable[[int, int, np.ndarray, np.ndarray], bool],
        first: StateMoments,
        origin: np.ndarray,
        floor: np.ndarray,
        tolerance: float,
        time: int = 0,
        curvatures: np.ndarray | None = None,
    ) -> None:
        self.time, self.now, self.tolerance = time, first, tolerance
        self._effect, self._is_smooth = effect, is_smooth
        self._origin, self._floor = origin, floor
        self._curvatures = curvatures
        self._points: list[Point] = []
        self._length = 1.0
        self._crawl = 1.0  # how many times further off the solution is than a correction moves

    @property
    def slope(self) -> Slope:
        """Of the latest cycle that was evaluated."""
        return self._points[-1].effect.slope

    def strides(self, stop: int) -> Iterator[Stride]:
        """Go on to the time `stop`."""
        while self.time < stop:
            length = int(min(self._length, self.time / LONGEST_LEAP))
            if stop - self.time < 2 * length:  # two even leaps: a very short last one fits badly
                length = stop - self.time if stop - self.time <= length else (stop - self.time) // 2
            while length > 1 and not self._schedules_allow(length):
                length //= 2
            stride = self._leap(length) if length > 1 else self._step()
            if stride is not None:
                yield stride

    def _schedules_allow(self, length: int) -> bool:
        reals, (change, slope) = self.now.reals, self._points[-1].effect
        if reals.size:
            powers = _squares(slope.of_reals, length)
            reals = reals + _summed(PRODUCTS[2], powers, change.reals[None], length, 1.0)
        return self._is_smooth(self.time, self.time + length, self.now.reals, reals)

    def _step(self) -> Stride:
        point = self._evaluated(self.now, self.time)
        self._points = [*(p for p in self._points if p.time < self.time), point][-EARLIER_POINTS:]
        self.time, self.now = self.time + 1, self.now.plus(point.effect.change)
        self._length = min(self._length * 1.25, 2)
        after = self.now
        return Stride(self.time - 1, self.time, lambda _: after)

    def _leap(self, length: int) -> Stride | None:
        """None if it was too long."""
        if self._points[-1].time < self.time:
            self._points = [*self._points[1:], self._evaluated(self.now, self.time)]
        leap = _Leap(self.time, self.now, self.slope, length, self._points)
        guess = latest = predicted = leap.through()(length)
        weights, tried, gaps = summation.inverse_sizes(self.now, predicted, self._floor), [], []
        # Only the leap's length is relaxed. An entry that is left unsolved would swing ever wider.
        error, loose = math.inf, weights
        if self._curvatures is not None:
            loose = summation.relaxed(weights, self.now, self._curvatures)
        for _ in range(_CORRECTIONS):
            end = self._evaluated(guess, self.time + length)
            path = leap.through(end)
            solved = path(length)
            error = _size(self._gap(solved, predicted, loose, length)) / self.tolerance
            gap = self._gap(solved, guess, weights, length)
            if not (error <= 1 and np.isfinite(gap).all()):
                break
            tried.append(solved)
            gaps.append(gap)
            if len(tried) > 1:
                moved = _size(self._gap(guess, latest, weights, length))
                crawl = moved / (_size(gap - gaps[-2]) or math.inf)
                self._crawl = min(max(crawl, 1, 0.9 * self._crawl), 1000)
            if self._crawl * _size(gap) <= _SETTLED * self.tolerance:
                stride = Stride(self.time, end.time, path)
                self.time, self.now, self._points = end.time, solved, [*self._points[1:], end]
                # The gap grows about as the length cubed; 0.85 keeps the next leap from failing.
                self._length = (length + 0.5) * min(2, 0.85 * max(error, 1e-6) ** -0.3)
                return stride
            latest, guess = guess, _extrapolated(tried, gaps)
        self._length = max(1, length * (np.clip(0.8 * error**-0.3, 0.2, 0.5) if error > 1 else 0.4))
        return None

    def _evaluated(self, at: StateMoments, time: int) -> Point:
        return Point(time, at, self._effect(at, time))

    def _gap(
        self, one: StateMoments, other: StateMoments, weights: StateMoments, length: int
    ) -> np.ndarray:
        gap = one.plus(other, -1)
        rounding = summation.rounding_of_mean(one.mean, self._origin, length)
        gap = gap._replace(mean=gap.mean - np.clip(gap.mean, -rounding, rounding))
        return np.concatenate([(x * w).ravel() for x, w in zip(gap, weights, strict=True)])


class _Leap:
    """The recursion e' = Je + f(s) for the change e since a leap's start, s steps into it."""

    def __init__(
        self, time: int, start: StateMoments, slope: Slope, length: int, earlier: Sequence[Point]
    ) -> None:
        self._time, self._start, self._length = time, start, length
        self._is_compiled = compiled_sums.is_worth_it(slope.of_random, length)
        of_random = _squares(slope.of_random, 1 if self._is_compiled else length)
        of_reals = _squares(slope.of_reals, length)
        self._parts = list(zip(PRODUCTS, (of_random, of_random, of_reals), strict=True))
        self._earlier = [(point.time, self._forcing(point)) for point in earlier]

    def _forcing(self, point: Point) -> list[np.ndarray]:
        """f at this point, for each part of the moments."""
        away = point.moments.plus(self._start, -1)
        parts = zip(self._parts, point.effect.change, away, strict=True)
        return [change + e - apply(powers[0], e) for (apply, powers), change, e in parts]

    def through(self, end: Point | None = None) -> Callable[[int], StateMoments]:
        """The moments after some steps. f is the polynomial through the earlier points and this."""
        known = self._earlier if end is None else [*self._earlier, (end.time, self._forcing(end))]
        times, forcings = zip(*known, strict=True)
        shares = (np.array(times) - self._time) / self._length
        to_polynomial = np.linalg.inv(np.vander(shares, increasing=True))
        polynomials = [
            summation.combined(to_polynomial, np.array(part))
            for part in zip(*forcings, strict=True)
        ]

        def after(steps: int) -> StateMoments:
            sums, spacing = [], 1 / self._length
            if self._is_compiled:
                sums = compiled_sums.summed(self._parts[0][1][0], polynomials[:2], steps, spacing)
            for (apply, powers), polynomial in list(zip(self._parts, polynomials, strict=True))[
                len(sums) :
            ]:
                sums.append(_summed(apply, powers, polynomial, steps, spacing))
            return self._start.plus(StateMoments(*sums))

        return after


def _summed(
    apply: Product,
    powers: Sequence[np.ndarray],
    polynomial: np.ndarray,
    steps: int,
    spacing: float,
) -> np.ndarray:
    """e after `steps` steps, by pairing them again and again. An odd one is taken by itself."""
    total, position, degrees = np.zeros_like(polynomial[0]), 0.0, np.arange(len(polynomial))
    if not polynomial.any():
        return total
    spacings = spacing * 2.0 ** np.arange(len(powers))
    shifts = summation.shifts(spacings, len(polynomial))
    for power, shift, step in zip(powers, shifts, spacings.tolist(), strict=True):
        if steps % 2:
            forcing = summation.combined(position**degrees, polynomial)
            total = apply(power, total) + forcing if position else forcing
            position += step
        steps //= 2
        if not steps:
            break
        polynomial = summation.paired(apply, power, polynomial, shift)
    return total


def _squares(matrix: np.ndarray, steps: int) -> list[np.ndarray]:
    """J, J², J⁴ and so on, as far as `steps` needs."""
    powers = [matrix]
    while len(powers) < steps.bit_length() and matrix.size:
        powers.append(summation.squared(powers[-1]))
    return powers


def _size(gap: np.ndarray) -> float:
    return float(np.abs(gap).max())


def _extrapolated(tried: Sequence[StateMoments], gaps: Sequence[np.ndarray]) -> StateMoments:
    """Anderson's guess at a fixed point. Near the largest stable gain, plain iteration crawls."""
    guess = tried[-1]
    if len(tried) > 1:
        differences = np.stack([gaps[-1] - gap for gap in gaps[:-1]], axis=1)
        shares = np.linalg.lstsq(differences, gaps[-1], rcond=1e-8)[0]
        for share, earlier in zip(shares, tried, strict=False):
            guess = guess.plus(earlier.plus(tried[-1], -1), share)
    return guess
