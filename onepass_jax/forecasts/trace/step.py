"""One step of a transform as a pure function, with its state sorted by what it depends on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onepass_jax.core.arrays import PyTree
from onepass_jax.forecasts.trace.layout import Layout
from onepass_jax.programs.program import Program

Settings = Mapping[str, ArrayLike]  # hyperparameters, by name


class Clock(NamedTuple):
    """The part of the state that no example affects, and so is the same in every run."""

    counters: PyTree  # integers and flags, as one int64 vector
    reals: PyTree  # such as a sum of the gains, as one vector
    settings: PyTree  # the hyperparameters that are arguments, and not constants of the code


@dataclasses.dataclass(frozen=True, eq=False)
class TracedStep:
    """x' = U(x, gradient, clock), where x is the parameters and the state that examples affect.

    State that the estimate never depends on, such as that of a confidence interval, is left out.
    Call the methods in float64 mode. `analysis.trace_step` makes one.

    Attributes:
        first: From the parameters' leaves and the settings to the leaves of (parameters, state).
        update: From those leaves, the gradient's, a batch's twice and the settings, to the next.
        read: From those leaves and the settings to the leaves of the estimate.
        layout: Where the leaves that examples affect are in x.
        counters: The places of the leaves that make up the clock's counters.
        reals: The same for its reals.
        point: Where in x the parameters are at which the gradient is taken.
        affine: Whether U is affine in x and the gradient.
        reads_batch: Whether it uses the keywords `example` or `value`.
        replaced: The array of x that holds the estimate, in place of what the optimiser keeps. A
            schedule-free estimate is a small difference of two noisy arrays, and its variance
            would otherwise be lost in their rounding.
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

    def move(
        self, clock: Clock, arrays: Sequence[jax.Array], gradient: jax.Array, batch: PyTree = None
    ) -> list[jax.Array]:
        """U(x) − x, as flat arrays."""
        inputs = self.inputs(clock, self._as_held(clock, arrays), gradient, batch)
        later = clock if self.replaced is None else self.tick(clock)
        new = self._arrays_of(later, self.update.only(self.random)(inputs))
        return [after - before for after, before in zip(new, arrays, strict=True)]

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
        batch: PyTree = None,
    ) -> list[jax.Array | None]:
        """The inputs of `update`, with None for those that are not given."""
        inputs: list[jax.Array | None] = [None] * len(self.update.invars)
        for places, vector in ((self.counters, clock.counters), (self.reals, clock.reals)):
            edges = np.cumsum([0, *(self.update.invars[i].aval.size for i in places)])
            for i, first, last in zip(places, edges, edges[1:], strict=False):
                inputs[i] = vector[first:last]
        for i, leaf in (self.layout.leaves_of(arrays) if len(arrays) else {}).items():
            inputs[i] = leaf
        given = [] if gradient is None else self._as_leaves(gradient) + jax.tree.leaves(batch)
        count, settings = len(self.first.outvars), jax.tree.leaves(clock.settings)
        inputs[count : count + len(given)] = given
        return inputs[: len(inputs) - len(settings)] + settings

    def _as_leaves(self, flat: jax.Array) -> list[jax.Array]:
        return jnp.split(flat, np.cumsum([leaf.aval.size for leaf in self.read.outvars])[:-1])

    def _clock_of(self, leaves: Sequence[jax.Array], settings: PyTree) -> Clock:
        count = len(self.counters)
        return Clock(joined(leaves[:count], np.int64), joined(leaves[count:], np.float64), settings)

    def _arrays_of(self, clock: Clock, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        """The arrays of x, from the leaves as the optimiser holds them."""
        arrays = self.layout.arrays_of(dict(zip(self.random, leaves, strict=True)))
        if self.replaced is not None:
            arrays[self.replaced] = self._read_out(clock, arrays)
        return arrays

    def _as_held(self, clock: Clock, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The arrays as the optimiser holds them."""
        held, at = list(arrays), self.replaced
        if at is not None:
            zeros = [jnp.zeros_like(array) for array in arrays]
            unit = self._read_out(clock, [*zeros[:at], zeros[at] + 1, *zeros[at + 1 :]])
            rest = self._read_out(clock, [*held[:at], zeros[at], *held[at + 1 :]])
            held[at] = (arrays[at] - rest) / (unit - self._read_out(clock, zeros))
        return held

    def _read_out(self, clock: Clock, arrays: Sequence[jax.Array]) -> jax.Array:
        leaves = self.inputs(clock, arrays)[: len(self.first.outvars)]
        return joined(self.read(leaves + jax.tree.leaves(clock.settings)), np.float64)


def joined(arrays: Sequence[jax.Array], dtype: type) -> jax.Array:
    """The arrays as one vector, which may be empty."""
    return jnp.concatenate([jnp.zeros(0, dtype), *(jnp.ravel(x).astype(dtype) for x in arrays)])
