"""One step of a transform as a pure function, with its state sorted by what it depends on."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onepass_jax.core.arrays import PyTree, Traced
from onepass_jax.forecasts.trace.layout import Layout
from onepass_jax.programs.program import Program

Settings = Mapping[str, ArrayLike]  # hyperparameters, by name


class Clock(NamedTuple):
    """The part of the state that no example affects, and so is the same in every run."""

    counters: PyTree  # integers and flags, as one int64 vector
    reals: PyTree  # such as a sum of the gains, as one vector
    settings: PyTree  # the hyperparameters that are arguments, and not constants of the code


class StepInputs(NamedTuple):
    """What a step may read beside x, the clock and the gradient."""

    batch: PyTree = None
    held: Sequence[PyTree] = ()  # the leaves of `TracedStep.held`
    antithetic: PyTree = None  # whether to negate the optimiser's own random numbers


_NOTHING_ELSE = StepInputs()


class Findings(NamedTuple):
    """What trying a step out shows, and its code does not."""

    positive: np.ndarray  # which entries of x are never negative, as sums of squares are
    jumps: bool = False  # as a sign does
    keeps_record: bool = False  # x has a running maximum, as AMSGrad's does


@dataclasses.dataclass(frozen=True, eq=False)
class TracedStep:
    """x' = U(x, gradient, clock), where x is the parameters and the state that examples affect.

    State that the estimate never depends on, such as that of a confidence interval, is left out.
    Call the methods in float64 mode. `analysis.analyse` makes one.

    Attributes:
        first: From the parameters' leaves and the settings to the leaves of (parameters, state).
        update: From those leaves, the gradient's, a batch's and the settings, to the next.
        read: From those leaves and the settings to the leaves of the estimate.
        layout: Where the leaves that examples affect are in x.
        counters: The places of the leaves that make up the clock's counters.
        reals: The same for its reals.
        point: Where in x the parameters are at which the gradient is taken.
        affine: Whether U is affine in x and the gradient.
        reads_batch: Whether it reads the examples or evaluates the loss, through a keyword.
        replaced: The array of x that holds the estimate, in place of what the optimiser keeps. A
            schedule-free estimate is a small difference of two noisy arrays, and its variance
            would otherwise be lost in their rounding.
        keys: The places of the optimiser's random keys.
        curvature: The places of its estimates of curvature. They soon stay near their limit, so a
            recursion holds them at values that some paths have reached.
        warm_start: How many steps' examples go to a first fit, before the optimiser begins.
        findings: They are kept here once they show a jump, which takes another recursion.
    """

    first: Program
    update: Program
    read: Program
    layout: Layout
    counters: tuple[int, ...]
    reals: tuple[int, ...]
    point: slice
    affine: bool
    reads_batch: bool
    replaced: int | None
    keys: tuple[int, ...]
    curvature: tuple[int, ...]
    warm_start: int
    findings: Findings | None = None

    @property
    def jumps(self) -> bool:
        return self.findings is not None and self.findings.jumps

    @property
    def held(self) -> tuple[int, ...]:
        """The places of the leaves that differ between runs, but have no mean and covariance."""
        return self.keys + self.curvature

    @property
    def starts_from_paths(self) -> bool:
        """Whether no recursion can take the first steps."""
        return bool(self.curvature or self.warm_start)

    @functools.cached_property
    def has_loop(self) -> bool:
        """Whether U searches or solves in a loop of no fixed length."""
        return any(each.primitive.name == "while" for each in self.update.only(self.random).eqns)

    @property
    def sizes(self) -> list[int]:
        """Of the arrays that make up x."""
        return self.layout.sizes

    @property
    def coordinatewise(self) -> bool:
        return self.layout.coordinatewise

    @property
    def random(self) -> list[int]:
        """The places of the leaves that x holds."""
        return [piece.leaf for piece in self.layout.pieces if piece.leaf is not None]

    @property
    def counts_by_settings(self) -> bool:
        """Whether a hyperparameter decides how the counters start or go on."""
        return any(
            facts.sources & self.settings_of(program)
            for program in (self.first, self.update)
            for facts in program.only(self.counters).facts()
        )

    def settings_of(self, program: Program) -> set[int]:
        """The places of the settings among the inputs of one of the three programs."""
        count = len(self.first.invars) - len(self.read.outvars)
        return set(range(len(program.invars) - count, len(program.invars)))

    def split(self, x: jax.Array) -> list[jax.Array]:
        return self.layout.split(x)

    def first_clock(self, settings: Settings) -> Clock:
        given = jax.tree.leaves(dict(settings))
        inputs = [None] * len(self.read.outvars) + given
        leaves = self.first.only(self.counters + self.reals)(inputs)
        return self._clock_of(leaves, dict(settings))

    def start(self, clock: Clock, params: jax.Array) -> jax.Array:
        """The flat x from which runs begin at these flat parameters."""
        inputs = [*self._as_leaves(params), *jax.tree.leaves(clock.settings)]
        leaves = self.first.only(self.random)(inputs)
        return jnp.concatenate(self._arrays_of(clock, leaves))

    def first_held(self, clock: Clock, params: Traced) -> list[jax.Array]:
        """The held leaves of a run that begins at these flat parameters."""
        inputs = [*self._as_leaves(params), *jax.tree.leaves(clock.settings)]
        return self.first.only(self.held)(inputs)

    def with_own_keys(self, held: Sequence[jax.Array], number: jax.Array) -> list[jax.Array]:
        """The held leaves, with `number` folded into each key."""

        def fold(key: jax.Array) -> jax.Array:
            is_one = key.ndim == (key.dtype == np.uint32)  # an old-style key is a pair of numbers
            return jax.random.fold_in(key, number) if is_one else jax.vmap(fold)(key)

        return [*map(fold, held[: len(self.keys)]), *held[len(self.keys) :]]

    def move(
        self,
        clock: Clock,
        arrays: Sequence[jax.Array],
        gradient: jax.Array,
        given: StepInputs = _NOTHING_ELSE,
    ) -> list[jax.Array]:
        """U(x) − x, as flat arrays."""
        new, _ = self.advance(clock, arrays, gradient, given, held=())
        return [after - before for after, before in zip(new, arrays, strict=True)]

    def advance(
        self,
        clock: Clock,
        arrays: Sequence[jax.Array],
        gradient: jax.Array,
        given: StepInputs,
        held: Sequence[int],
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """U(x) as flat arrays, and the next value of the leaves at the places `held`."""
        inputs = self.inputs(clock, self._as_stored(clock, arrays), gradient, given)
        leaves = self.update.only([*self.random, *held])(inputs, given.antithetic)
        later, count = clock if self.replaced is None else self.tick(clock), len(self.random)
        return self._arrays_of(later, leaves[:count]), leaves[count:]

    def tick(self, clock: Clock) -> Clock:
        """The clock after a step."""
        leaves = self.update.only(self.counters + self.reals)(self.inputs(clock))
        return self._clock_of(leaves, clock.settings)

    def estimate(self, clock: Clock, arrays: Sequence[jax.Array]) -> jax.Array:
        """What is measured, flat."""
        return self._read_out(clock, arrays) if self.replaced is None else arrays[self.replaced]

    def inputs(
        self,
        clock: Clock,
        arrays: Sequence[jax.Array] = (),
        gradient: jax.Array | None = None,
        given: StepInputs = _NOTHING_ELSE,
    ) -> list[jax.Array | None]:
        """The inputs of `update`, with None for those that are not given."""
        inputs: list[jax.Array | None] = [None] * len(self.update.invars)
        for places, vector in ((self.counters, clock.counters), (self.reals, clock.reals)):
            edges = np.cumsum([0, *(self.update.invars[i].aval.size for i in places)])
            for i, first, last in zip(places, edges, edges[1:], strict=False):
                inputs[i] = vector[first:last]
        for i, leaf in (self.layout.leaves_of(arrays) if len(arrays) else {}).items():
            inputs[i] = leaf
        for i, leaf in zip(self.held, given.held, strict=False):
            inputs[i] = leaf
        drawn = [] if gradient is None else self._as_leaves(gradient) + jax.tree.leaves(given.batch)
        count, settings = len(self.first.outvars), jax.tree.leaves(clock.settings)
        inputs[count : count + len(drawn)] = drawn
        return inputs[: len(inputs) - len(settings)] + settings

    def _as_leaves(self, flat: jax.Array) -> list[jax.Array]:
        return jnp.split(flat, np.cumsum([leaf.aval.size for leaf in self.read.outvars])[:-1])

    def _clock_of(self, leaves: Sequence[jax.Array], settings: PyTree) -> Clock:
        count = len(self.counters)
        return Clock(joined(leaves[:count], np.int64), joined(leaves[count:], np.float64), settings)

    def _arrays_of(self, clock: Clock, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        """The arrays of x, from the leaves as the optimiser stores them."""
        arrays = self.layout.arrays_of(dict(zip(self.random, leaves, strict=True)))
        if self.replaced is not None:
            arrays[self.replaced] = self._read_out(clock, arrays)
        return arrays

    def _as_stored(self, clock: Clock, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The arrays as the optimiser stores them."""
        stored, at = list(arrays), self.replaced
        if at is not None:
            zeros = [jnp.zeros_like(array) for array in arrays]
            unit = self._read_out(clock, [*zeros[:at], zeros[at] + 1, *zeros[at + 1 :]])
            rest = self._read_out(clock, [*stored[:at], zeros[at], *stored[at + 1 :]])
            stored[at] = (arrays[at] - rest) / (unit - self._read_out(clock, zeros))
        return stored

    def _read_out(self, clock: Clock, arrays: Sequence[jax.Array]) -> jax.Array:
        leaves = self.inputs(clock, arrays)[: len(self.first.outvars)]
        return joined(self.read(leaves + jax.tree.leaves(clock.settings)), np.float64)


def joined(arrays: Sequence[jax.Array], dtype: type) -> jax.Array:
    """The arrays as one vector, which may be empty."""
    return jnp.concatenate([jnp.zeros(0, dtype), *(jnp.ravel(x).astype(dtype) for x in arrays)])
