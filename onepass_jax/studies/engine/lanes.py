"""A lane carries one method through the draws of a tile: begin, advance, observe.

A lane holds no state of its own, so threads share it. The state that it hands back and forth is
a pytree of arrays.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from onepass_jax.core.compiling import Needs, jitted
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.problems.truth import Truth
from onepass_jax.studies.engine import empirical, stepping
from onepass_jax.studies.engine.draws import Draws, Segment
from onepass_jax.studies.engine.one_run import Objective
from onepass_jax.studies.engine.stepping import Build
from onepass_jax.theory.derivatives import as_partial

# What is recorded of a tile at one step: arrays of shape (runs, d). They stay on the device until
# `tiles.fetch`, so that the host need not wait for them.
Observation = dict[str, np.ndarray | jax.Array]

# The steps in an accelerator's loops. Each length is compiled. The long one makes few calls, and
# the short one wastes few steps on reaching a record.
_LONG_LOOP, _SHORT_LOOP = 200, 20

# A probe takes a few steps from each of these values of a method's counters.
PROBED_COUNTS, PROBED_STEPS = (0, *(2**power for power in range(30))), 5


@dataclasses.dataclass(frozen=True)
class Tile:
    """What the lanes of some runs work on, all on one device."""

    draws: Draws
    objective: Objective
    device: Any

    def placed(self, shapes: Any) -> Any:
        """These shapes on the device. JAX compiles again for arrays that are placed otherwise."""
        sharding = jax.tree.leaves(self.objective)[0].sharding

        def place(leaf: Any) -> jax.ShapeDtypeStruct:
            kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
            return jax.ShapeDtypeStruct(
                kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type
            )

        return jax.tree.map(place, shapes)

    def blank_arguments(self, lane: "Lane") -> tuple[Any, ...]:
        """The shapes of a state and a segment, for compiling `advance`."""
        return *self.placed((lane.shapes(self), self.draws.block_shapes())), 0, 0


class Lane(Protocol):
    engine: ClassVar[str]  # what takes its steps: "xla" or "fused"

    @property
    def first_step(self) -> int:
        """The steps that `begin` consumes."""

    @property
    def record_steps(self) -> tuple[int, ...]:
        """After which steps to observe, in order. The last is the horizon."""

    def begin(self, tile: Tile) -> Any: ...

    def advance(self, tile: Tile, state: Any, segment: Segment) -> Any: ...

    def observe(self, tile: Tile, state: Any, step: int) -> Observation: ...

    def shapes(self, tile: Tile) -> Any:
        """The shapes and dtypes of the state."""

    def compile(self, tile: Tile) -> Needs:
        """Compile `advance` for a CPU."""

    def probe(self, tile: Tile) -> np.ndarray:
        """Numbers that differ if the method does, in rows of like size."""


@dataclasses.dataclass(frozen=True, eq=False)
class TransformLane:
    engine: ClassVar[str] = "xla"
    problem: Problem
    truth: Truth | None  # needed for a warm start from a batch fit
    record_steps: tuple[int, ...]
    first_step: int
    build: Build
    settings: Mapping[str, float]
    level: float

    def begin(self, tile: Tile) -> Any:
        start = self._warm_start(tile) if self.first_step else None
        return jitted(stepping.begin, "build")(*self._begin_arguments(tile, start))

    def advance(self, tile: Tile, state: Any, segment: Segment) -> Any:
        method = self.build, self.settings, tile.objective
        if not tile.draws.accelerated:
            return jitted(stepping.advance, "build")(*method, state, *segment)
        advance = jitted(stepping.advance_fixed, "build", "length")
        for first, last, length in _loops(segment, tile.draws.stretch_steps):
            state = advance(*method, state, segment.block, first, last, length)
        return state

    def observe(self, tile: Tile, state: Any, step: int) -> Observation:
        observe = jitted(stepping.observe, "build", "runs", "level")
        return observe(self.build, self.settings, state, tile.draws.runs, self.level)

    def shapes(self, tile: Tile) -> Any:
        start = np.zeros((self.problem.size, tile.draws.runs)) if self.first_step else None
        return jitted(stepping.begin, "build").eval_shape(*self._begin_arguments(tile, start))

    def compile(self, tile: Tile) -> Needs:
        method = self.build, self.settings, tile.objective
        return jitted(stepping.advance, "build").compile(*method, *tile.blank_arguments(self))

    def probe(self, tile: Tile) -> np.ndarray:
        """A transform is opaque, so see where a few steps lead with its counters at 0, 1, 2, 4…"""
        start = self.begin(tile)
        segment = Segment(tile.draws.block(0), 0, min(PROBED_STEPS, tile.draws.block_steps))
        rows = []
        for count in PROBED_COUNTS:
            state = jax.tree.map(functools.partial(_with_count, count), start)
            seen = self.observe(tile, self.advance(tile, state, segment), count)
            rows.append(np.concatenate([np.asarray(x)[:2].ravel() for x in seen.values()]))
        return np.array(rows)

    def _begin_arguments(self, tile: Tile, start: Any) -> tuple[Any, ...]:
        ids = tile.draws.first_run + np.arange(tile.draws.runs, dtype=np.int32)
        return self.build, self.settings, tile.objective, start, tile.draws.blank_block(), ids

    def _warm_start(self, tile: Tile) -> Any:
        if self.problem.first_guess is not None:
            examples = tile.draws.first_examples(self.first_step)
            return jitted(_guess_each_run)(as_partial(self.problem.first_guess), examples)
        assert self.truth is not None
        # A ridge worth less than one example, as so few of them need not have an optimum.
        ridge = np.linalg.eigvalsh(self.truth.invertible_hessian)[0], flatten(self.problem.init)
        quadratic = self.problem.model.quadratic
        return empirical.batch_optimum(
            tile.objective,
            self.truth,
            tile.draws,
            self.first_step,
            quadratic=quadratic,
            ridge=ridge,
        ).T


@dataclasses.dataclass(frozen=True, eq=False)
class BatchLane:
    """The sums at w* ride along with the other methods. They are all that least squares needs."""

    engine: ClassVar[str] = "xla"
    problem: Problem
    truth: Truth
    record_steps: tuple[int, ...]
    first_step: int = 0

    def begin(self, tile: Tile) -> Any:
        return jax.device_put(self.shapes(tile), tile.device)

    def advance(self, tile: Tile, state: Any, segment: Segment) -> Any:
        if not tile.draws.accelerated:
            add = jitted(empirical.add_segment)
            return add(tile.objective, state, self._optima(tile), *segment)
        add, length = jitted(empirical.add_block, "length"), tile.draws.block_steps
        for offset in range(segment.first // length * length, segment.last, length):
            state = add(tile.objective, state, self.truth.optimum, *segment, offset, length)
        return state

    def observe(self, tile: Tile, state: Any, step: int) -> Observation:
        quadratic = self.problem.model.quadratic
        optima = empirical.batch_optimum(
            tile.objective, self.truth, tile.draws, step, sums=state, quadratic=quadratic
        )
        return {"estimate": optima}

    def shapes(self, tile: Tile) -> Any:
        return empirical.Sums.zeros(tile.draws.runs, self.problem.size)

    def compile(self, tile: Tile) -> Needs:
        state, *segment = tile.blank_arguments(self)
        add = jitted(empirical.add_segment)
        return add.compile(tile.objective, state, self._optima(tile), *segment)

    def probe(self, tile: Tile) -> np.ndarray:
        return self.truth.optimum

    def _optima(self, tile: Tile) -> np.ndarray:
        return np.tile(self.truth.optimum, (tile.draws.runs, 1))


def _loops(segment: Segment, stretch_steps: int) -> Iterator[tuple[int, int, int]]:
    """The (first, last, length) of loops that cover the segment. Only the last may be cut short."""
    first, long, short = segment.first, *(min(n, stretch_steps) for n in (_LONG_LOOP, _SHORT_LOOP))
    while first < segment.last:
        length = long if segment.last - first >= long else short
        yield first, min(first + length, segment.last), length
        first += length


def _with_count(count: int, leaf: jax.Array) -> jax.Array:
    return leaf * 0 + count if leaf.dtype == np.int32 and not leaf.ndim else leaf


def _guess_each_run(first_guess: Any, examples: Any) -> jax.Array:
    def guess(own: Any) -> jax.Array:
        return ravel_pytree(first_guess(own))[0]

    with jax.default_matmul_precision("highest"):
        return jax.vmap(guess, in_axes=-1, out_axes=-1)(examples)
