"""The search behind `tune_schedule`: each standard shape's best peak, and then a free curve."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from onepass_jax.core.arrays import Traced
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.design import curves, edge, search
from onepass_jax.forecasts.design.curves import KNOTS, SHAPES
from onepass_jax.forecasts.design.objective import Budget, Objective, Quantity
from onepass_jax.forecasts.design.ranges import Range, Ranges, settings_at
from onepass_jax.forecasts.dynamics import Dynamics, MethodTracer
from onepass_jax.forecasts.leaps import planned
from onepass_jax.forecasts.trace.step import Settings
from onepass_jax.methods.method import Factory, Method

CURVE = "curve"

_BELOW_EDGE = 0.95  # of the largest stable gain; nearer to it, the noise is over 20 times as large
_EDGE_PRECISION = 0.005
_ANY_GAIN = Range(1e-30, 1e30)
_SPAN = 1e8  # from the least peak that is tried to the largest
_NETWORK_PEAKS = Range(1e-6, 10.0)
_OVER_BEST_PEAK = 4  # the most that a curve may rise, where no edge bounds it
_DEEPEST = 25  # the logarithm by which a knot may lie below the peak
_ROUGHNESS = 1e-4  # its weight; it only settles the knots that do not matter
_BENDS = 5  # the numbers that shape a curve, where there is no gradient to move all the knots
_MOST_BEND = 4  # of the logarithm, up or down
_GUIDE_ERROR = 0.03  # of a value; it is more only near the edge of stability
_BACKING_OFF = 0.7 ** np.arange(12)


class Candidate(NamedTuple):
    """A schedule, with the settings of the other hyperparameters."""

    shape: str  # one of `SHAPES`, or `CURVE`
    peak: float
    shares: np.ndarray  # of the other ranges
    depths: np.ndarray = np.zeros(KNOTS)

    @property
    def unit(self) -> curves.Shape:
        """Its schedule, for a `peak` of 1."""
        return curves.curve(self.depths.copy()) if self.shape == CURVE else SHAPES[self.shape]


Valued = tuple[Candidate, float]


class ScheduleSearch:
    """Where the forecast has a gradient, that proposes candidates. The forecast judges them all.

    Attributes:
        objective: Of the `settings` of any candidate, so that it is compiled once for them all.
    """

    def __init__(
        self,
        tracer: MethodTracer,
        factory: Factory,
        quantity: Quantity,
        budget: Budget,
        ranges: Ranges,
        state: optax.OptState | None,
    ) -> None:
        assert budget.steps is not None
        steps = self.steps = budget.steps
        self.others = {name: each for name, each in ranges.items() if name != "learning_rate"}
        self._given, self._middle = ranges.get("learning_rate"), np.full(len(self.others), 0.5)

        def of_any(
            _peaks: Traced, _depths: Traced, **others: Traced
        ) -> optax.GradientTransformation | Method:
            shapes = [*SHAPES.values(), curves.curve(_depths)]

            def schedule(t: Traced) -> Traced:
                return sum(
                    _peaks[i] * shape(jnp.asarray(t), steps) for i, shape in enumerate(shapes)
                )

            return factory(learning_rate=schedule, **others)

        def of_table(_gains: Traced, **others: Traced) -> optax.GradientTransformation | Method:
            def schedule(t: Traced) -> Traced:
                return jnp.asarray(_gains)[jnp.sum(t >= self._times[1:-1])]

            return factory(learning_rate=schedule, **others)

        self.objective = Objective(tracer, of_any, quantity, budget, state)
        like = self.settings(Candidate("constant", 1e-3, self._middle))
        self.objective.require_time(like, 4 * search.evaluations(1 + len(self.others)))
        self._times, self._guide = planned.plan(steps), None
        is_network = self.objective.is_network
        has_gradient = is_network or self.objective.dynamics(like).recursion.exact
        if has_gradient and not any(each.is_whole for each in self.others.values()):
            like = {
                "_gains": np.full(len(self._times) - 1, 1e-3),
                **settings_at(self.others, self._middle),
            }
            self._guide = Objective(tracer, of_table, quantity, budget, state).guide(like)
        self._at = (self._times[:-1] + self._times[1:]) // 2
        self._edges: dict[tuple[float, ...], float | None] = {}

    def settings(self, candidate: Candidate) -> Settings:
        peaks = candidate.peak * (np.array([*SHAPES, CURVE]) == candidate.shape)
        return {
            "_peaks": peaks,
            "_depths": candidate.depths,
            **settings_at(self.others, candidate.shares),
        }

    def value(self, candidate: Candidate) -> float:
        return self.objective.value(self.settings(candidate))

    def best_of_each_shape(self) -> dict[str, Valued]:
        """With its value. A shape that has no stable peak is left out."""
        peaks, found, near = self._peaks(), {}, None
        for shape in ("linear", *(name for name in SHAPES if name != "linear")):

            def candidate(shares: np.ndarray, shape: str = shape) -> Candidate:
                return Candidate(shape, peaks.at(shares[0]), shares[1:])

            best = self._best_shares(shape, peaks, near)
            near, top = best if near is None else near, self._stable(candidate(best))
            for factor in _BACKING_OFF:
                if (value := self.value(lower := top._replace(peak=factor * top.peak))) < math.inf:
                    found[shape] = lower, value
                    break
        if not found:
            raise InputError(
                f"No schedule that was tried is stable and has a forecast. {self.objective.refusal}"
            )
        return {shape: found[shape] for shape in SHAPES if shape in found}

    def curves_from(self, shapes: Mapping[str, Valued]) -> Iterator[Valued]:
        """The best curve from the best shape, and safer ones if the guide was too hopeful."""
        start = min(shapes.values(), key=lambda each: each[1])[0]
        peak = self._edge(start.shares) or _OVER_BEST_PEAK * start.peak
        if self.objective.is_network:  # its forecast has been trusted up to here
            peak = max(each.peak for each, _ in shapes.values())
        peak = min(peak, self._given.high if self._given else math.inf)
        gains = start.peak * SHAPES[start.shape](curves.knot_steps(self.steps), self.steps)
        first = start._replace(
            shape=CURVE, peak=peak, depths=_within(np.log(peak / (gains + 1e-300)))
        )
        best = self._stable(self._bent(first) if self._guide is None else self._descended(first))
        yield best, (value := self.value(best))
        hoped = self._guided(self._gains(best), best.shares)[0] if self._guide else math.inf
        if value > hoped + _GUIDE_ERROR:
            halfway = (first.depths + best.depths) / 2, (first.shares + best.shares) / 2
            for each in (
                *(best._replace(depths=np.maximum(best.depths, least)) for least in (0.05, 0.3)),
                self._stable(best._replace(depths=halfway[0], shares=halfway[1])),
            ):
                yield each, self.value(each)

    def _gains(self, candidate: Candidate) -> np.ndarray:
        """In each of the guide's leaps."""
        return candidate.peak * candidate.unit(self._at, self.steps)

    def _peaks(self) -> Range:
        """Where to look for a shape's peak."""
        if self._given or self.objective.is_network:
            return self._given or _NETWORK_PEAKS
        if largest := self._edge(self._middle):
            high = largest * (100 if self.others else 1)  # other settings may move the edge
        else:  # an adaptive gain is a distance, and no step need be longer than the whole way
            like = self.settings(Candidate("constant", 1e-3, self._middle))
            high = 10 * max(1, math.sqrt(self.objective.dynamics(like).scale))
        return Range(high / _SPAN, high)

    def _edge(self, shares: np.ndarray) -> float | None:
        """Nearly the largest stable constant gain at these other settings, for a linear step."""

        def dynamics(gain: float) -> Dynamics:
            return self.objective.dynamics(self.settings(Candidate("constant", gain, shares)))

        if (key := tuple(shares)) not in self._edges:
            self._edges[key] = None
            if not self.objective.is_network and edge.is_linear(dynamics(1e-3)):
                found = edge.last_stable(
                    lambda x: edge.is_stable(dynamics(x)), _ANY_GAIN, _EDGE_PRECISION
                )
                self._edges[key] = _BELOW_EDGE * found if found < _ANY_GAIN.high / 2 else None
        return self._edges[key]

    def _stable(self, candidate: Candidate) -> Candidate:
        """Cut off at the edge."""
        largest = self._edge(candidate.shares) or math.inf
        if candidate.shape != CURVE:
            return candidate._replace(peak=min(candidate.peak, largest))
        least = max(0.0, math.log(candidate.peak / largest)) if largest < math.inf else 0.0
        return candidate._replace(depths=np.maximum(candidate.depths, least))

    def _best_shares(self, shape: str, peaks: Range, near: np.ndarray | None) -> np.ndarray:
        """Of the peak, and of the other ranges."""
        size, unit = (
            1 + len(self.others),
            SHAPES[shape](self._at, self.steps),
        )
        known: dict[tuple[float, ...], float] = {}

        def guided(shares: np.ndarray) -> tuple[float, np.ndarray]:
            value, by_gain, by_share = self._guided(peaks.at(shares[0]) * unit, shares[1:])
            return value, np.append(by_gain @ unit * peaks.slope(shares[0]), by_share)

        def cost(shares: np.ndarray) -> float:
            if (key := tuple(shares)) not in known:
                candidate = Candidate(shape, peaks.at(shares[0]), shares[1:])
                known[key] = self.value(candidate) if self._guide is None else guided(shares)[0]
            return known[key]

        is_near = near is not None and cost(near) < math.inf
        start = near if near is not None and is_near else search.scattered(cost, size)
        if self._guide is None:
            return search.by_simplex(cost, start, is_near)
        reach = np.append(0.1, np.full(size - 1, 0.25))
        return search.by_gradient(guided, start, np.zeros(size), np.ones(size), reach)

    def _guided(
        self, gains: np.ndarray, shares: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The rough value, and its gradient by the gain in each leap and by the shares."""
        assert self._guide is not None
        value, gradient = self._guide({"_gains": gains, **settings_at(self.others, shares)})
        slopes = [
            gradient[name] * each.slope(x)
            for (name, each), x in zip(self.others.items(), shares, strict=True)
        ]
        return math.inf if math.isnan(value) else value, gradient["_gains"], np.array(slopes)

    def _descended(self, first: Candidate) -> Candidate:
        weights, bends = (
            curves.knot_weights(self._at, self.steps),
            np.diff(np.eye(KNOTS), 2, axis=0),
        )

        def cost(x: np.ndarray) -> tuple[float, np.ndarray]:
            gains, bent = first.peak * np.exp(-weights @ x[:KNOTS]), bends @ x[:KNOTS]
            value, by_gain, by_share = self._guided(gains, x[KNOTS:])
            by_depth = 2 * _ROUGHNESS * bent @ bends - (by_gain * gains) @ weights
            return value + _ROUGHNESS * bent @ bent, np.append(by_depth, by_share)

        start, is_knot = (
            np.append(first.depths, first.shares),
            np.arange(KNOTS + len(self.others)) < KNOTS,
        )
        high, reach = np.where(is_knot, _DEEPEST, 1.0), np.where(is_knot, 8, 0.25)
        best = search.by_gradient(cost, start, np.zeros(len(start)), high, reach)
        return first._replace(depths=best[:KNOTS], shares=best[KNOTS:])

    def _bent(self, first: Candidate) -> Candidate:
        """With no gradient, a few numbers raise or lower whole stretches of the curve."""
        places = np.linspace(0.2, 0.8, _BENDS) * (KNOTS - 1)

        def candidate(x: np.ndarray) -> Candidate:
            bend = np.interp(np.arange(KNOTS), places, 2 * _MOST_BEND * (x[:_BENDS] - 0.5))
            return first._replace(depths=_within(first.depths + bend), shares=x[_BENDS:])

        start = np.append(np.full(_BENDS, 0.5), first.shares)
        return candidate(
            search.by_simplex(lambda x: self.value(candidate(x)), start, restarts=False)
        )


def _within(depths: np.ndarray) -> np.ndarray:
    return np.clip(depths, 0, _DEEPEST)
