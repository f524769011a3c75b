"""Tries a step on made-up gradients, to see what its code does not show."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted_briefly
from onepass_jax.forecasts.trace.counters import Counters
from onepass_jax.forecasts.trace.step import Clock, Findings, StepInputs, TracedStep

STREAMS = 32  # of made-up gradients; a signed entry then stays positive in all once in 2³² times
_CYCLES = 8  # the first half lets the state fill, and the second shows a running maximum
_HALVINGS = 20  # of a segment; more would bring its ends within rounding of each other
_ROUNDING = 16 * np.finfo(np.float64).eps
_JUMP = 2e-3  # a smooth function keeps 2^-20 of its change, give or take a factor of 100


class ExampleBatches(NamedTuple):
    """`STREAMS` batches of the problem's examples."""

    batches: PyTree
    gradients: Callable[[np.ndarray], np.ndarray]  # of each, at its own row of parameters
    spread: np.ndarray  # of the parameters, over which a gradient changes by about its own size


class Probe:
    """`gradient_size` is that of a typical gradient's entries."""

    def __init__(
        self, step: TracedStep, gradient_size: np.ndarray, real: ExampleBatches | None
    ) -> None:
        self._step, self._gradient_size, self._real = step, gradient_size, real
        self._batches = real and real.batches

        def move(clock: Clock, x: jax.Array, gradient: jax.Array, batch: PyTree) -> jax.Array:
            given = StepInputs(batch, step.first_held(clock, x[step.point]))
            return jnp.concatenate(step.move(clock, step.split(x), gradient, given))

        of_streams = jax.vmap(move, in_axes=(Clock(0, None, None), 0, 0, 0))
        self._move = jitted_briefly(of_streams, optimised=True)

    def __call__(self, counters: Counters, first: Clock, origin: np.ndarray) -> Findings:
        rng, size = np.random.default_rng(0), len(self._gradient_size)
        # Gradients both far below and far above any threshold that the optimiser may have.
        scales = np.geomspace(1e-2, 1e2, STREAMS // 2).repeat(2)[:, None] * self._gradient_size
        x, positive = np.tile(origin, (STREAMS, 1)), np.ones(len(origin), bool)
        moves = []
        for step in range(_CYCLES * counters.period):
            clock = first._replace(counters=counters.after(np.full(STREAMS, step)))
            gradients = scales * rng.normal(size=(STREAMS, size))
            moves.append(np.asarray(self._move(clock, x, gradients, self._batches)))
            x = x + moves[-1]
            positive &= ~np.any(x < 0, axis=0)
        keeps_record = _keeps_record(np.sum(np.reshape(moves, (_CYCLES, -1, *x.shape)), axis=1))
        sizes = [piece.size for piece in self._step.layout.pieces]
        edges = np.cumsum(sizes)[:-1]
        # A copy of positive parameters is no sum of squares.
        is_copy = [
            part.any() and np.isin(part, origin[self._step.point]).all()
            for part in np.split(origin, edges)
        ]
        by_leaf = [part.all() for part in np.split(positive, edges)] & ~np.array(is_copy)
        positive = np.repeat(by_leaf, sizes) & np.any(x != origin, axis=0)
        positive[self._step.point] = False
        for phase in range(counters.period):
            cycles = np.geomspace(_CYCLES, counters.last_step // counters.period - 2, STREAMS)
            steps = rng.permutation(cycles.astype(int)) * counters.period + phase
            clock = clock._replace(counters=counters.after(steps))
            if self._jumps(clock, x, scales * rng.normal(size=(STREAMS, size)), origin, rng):
                return Findings(positive, True, keeps_record)
        return Findings(positive, False, keeps_record)

    def _jumps(
        self,
        clock: Clock,
        x: np.ndarray,
        gradients: np.ndarray,
        origin: np.ndarray,
        rng: np.random.Generator,
    ) -> bool:
        def move(both: np.ndarray) -> np.ndarray:
            state, gradient = both[:, : x.shape[1]], both[:, x.shape[1] :]
            return np.asarray(self._move(clock, state, gradient, self._batches))

        both, real = np.hstack([x, gradients]), self._real
        twins = both[np.arange(STREAMS) ^ 1]
        # A late move of an average is so small that the rounding of x makes a staircase of it.
        rounding = _ROUNDING * np.maximum(np.abs(both), np.abs(twins))[:, : x.shape[1]]
        if jumps(move, both, twins, rounding):
            return True
        if real is None:
            return False
        # One example's gradient keeps its direction and passes through 0, as no made-up one does.
        centre, away = origin[self._step.point], real.spread * rng.normal(size=gradients.shape)
        return jumps(
            lambda w: move(np.hstack([x, real.gradients(w)])),
            centre - away,
            centre + away,
            rounding,
        )


def _keeps_record(moves: np.ndarray) -> bool:
    """From the moves of x in each cycle and stream. A record rises in some, and else stands."""
    in_later_cycles = moves[_CYCLES // 2 :]
    is_mixed = np.any(in_later_cycles > 0, axis=1) & np.any(in_later_cycles == 0, axis=1)
    return bool(np.any(np.all(moves >= 0, axis=(0, 1)) & np.any(is_mixed, axis=0)))


def jumps(
    function: Callable[[np.ndarray], np.ndarray],
    low: np.ndarray,
    high: np.ndarray,
    rounding: np.ndarray | float = 0.0,
) -> bool:
    """Whether `function` jumps between a row of `low` and that of `high`, found by bisection."""
    at_low, at_high = function(low), function(high)
    unit = np.abs(at_low) + np.abs(at_high) + np.abs(function((low + high) / 2))
    unit = np.where(unit > 1e-9 * unit.max(axis=1, keepdims=True), unit, np.inf)

    def change(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.nan_to_num((np.abs(first - second) - rounding) / unit).max(axis=1, keepdims=True)

    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        at_middle = function(middle)
        left = change(at_low, at_middle) >= change(at_middle, at_high)
        low, at_low = np.where(left, low, middle), np.where(left, at_low, at_middle)
        high, at_high = np.where(left, middle, high), np.where(left, at_middle, at_high)
    # A steep but continuous place may catch one row. A jump catches many.
    return bool(np.count_nonzero(change(at_low, at_high) > _JUMP) > 2)
