"""The examples of a study. Each fixed block of steps and runs is keyed by its position.

So run i sees the same examples whatever the number of runs, the horizon, the tiles or the
devices, and any part of the stream can be drawn again instead of being stored.

A stretch is the consecutive blocks that one call draws: one on a CPU, many on an accelerator.

The examples of a chain, or of shuffled passes, are a sequence: each block follows from the state
that the one before left, and so they can be drawn again only from the start or from a `Bookmark`.
"""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted
from onepass_jax.core.errors import InputError
from onepass_jax.core.memory import require_memory
from onepass_jax.core.replay import bind, replay
from onepass_jax.problems import Problem
from onepass_jax.problems.sources import sequences
from onepass_jax.problems.sources.sequences import ExampleSequence

# These three fix which examples a key gives. Changing one changes every study's draws.
RUNS_PER_BLOCK = 128
_EXAMPLES_PER_BLOCK = 200
_NUMBERS_PER_RUN = 2**14  # long examples get fewer steps in a block


class Segment(NamedTuple):
    """Steps `first` to `last` (excluded) of arrays that end in (steps, batch, runs)."""

    block: Any
    first: int
    last: int


@dataclasses.dataclass
class Bookmark:
    """The state of a tile's sequence before this step; None if it has not begun, or is none."""

    step: int = 0
    state: PyTree = None


class Draws(NamedTuple):
    """The examples of one tile: some consecutive blocks of runs."""

    sample_block: Any
    key: jax.Array
    block_steps: int
    batch_size: int
    run_blocks: np.ndarray
    accelerated: bool = False  # whether they are drawn, and used, in the way that suits a GPU
    blocks_per_stretch: int = 1
    sequence: ExampleSequence | None = None  # in place of `sample_block`
    block_runs: int = RUNS_PER_BLOCK  # how many of a block's runs are taken

    @classmethod
    def of(cls, problem: Problem, key: jax.Array, batch_size: int) -> "Draws":
        examples = min(_EXAMPLES_PER_BLOCK, _NUMBERS_PER_RUN // problem.example_size)
        block_steps = max(1, examples // batch_size)
        draws = cls(problem.sample_block, study_key(key), block_steps, batch_size, np.arange(1))
        return draws._replace(sequence=problem.source.sequence)

    def narrowed(self, runs: int) -> "Draws":
        """Of only the first runs of the first block, which see the examples that they would."""
        sample_block = jax.tree_util.Partial(_first_runs(runs), self.sample_block)
        return self._replace(sample_block=sample_block, block_runs=runs)

    @property
    def runs(self) -> int:
        return self.block_runs * len(self.run_blocks)

    @property
    def first_run(self) -> int:
        return RUNS_PER_BLOCK * int(self.run_blocks[0])

    @property
    def stretch_steps(self) -> int:
        return self.block_steps * self.blocks_per_stretch

    def block(self, index: int) -> Any:
        if self.sequence is not None:
            return next(itertools.islice(self._blocks(), index, None))
        if self.accelerated:
            return jitted(draw_many, "shape", "count")(*self._arguments(index), 1)
        return jitted(draw, "shape", one_thread=True)(*self._arguments(index))

    def stretch(self, index: int) -> Any:
        count = self.blocks_per_stretch
        if count == 1:
            return self.block(index)
        return jitted(draw_many, "shape", "count")(*self._arguments(index * count), count)

    def stretches(self, first: int, stop: int, bookmark: Bookmark) -> Iterator[tuple[int, Any]]:
        """Each with its first step, to cover steps `first` to `stop`. It moves the bookmark."""
        length = self.stretch_steps
        if self.sequence is None:
            for offset in range(first // length * length, stop, length):
                yield offset, self.stretch(offset // length)
            return
        if bookmark.state is None or bookmark.step > first:
            bookmark.step, bookmark.state = 0, self.first_state()
        state = bookmark.state
        for offset in range(bookmark.step, stop, length):
            bookmark.step, bookmark.state = offset, state  # a lane may end inside this stretch
            stretch, state = jitted(go_on, "shape", one_thread=True)(
                self.sequence, state, (length, self.batch_size)
            )
            yield offset, stretch

    def stretch_bytes(self) -> int:
        """What drawing a stretch takes on an accelerator: the examples, and the temporaries.

        A sampler may need far more than it returns, so this compiles the program and asks XLA.
        """
        if self.sequence is None:
            arguments = *self._arguments(0), self.blocks_per_stretch
            program = jitted(draw_many, "shape", "count").lower(*arguments)
        else:
            arguments = self.sequence, self.first_state(), (self.stretch_steps, self.batch_size)
            program = jitted(go_on, "shape", one_thread=True).lower(*arguments)
        usage = program.compile().memory_analysis()
        return usage.temp_size_in_bytes + usage.output_size_in_bytes

    def first_state(self) -> PyTree:
        """Of the sequence."""
        return jitted(sequences.begin)(self.sequence, self.key, self._run_ids)

    def state_shapes(self) -> PyTree:
        return jitted(sequences.begin).eval_shape(self.sequence, self.key, self._run_ids)

    def block_shapes(self) -> PyTree:
        if self.sequence is None:
            return jitted(draw, "shape", one_thread=True).eval_shape(*self._arguments(0))
        arguments = self.sequence, self.state_shapes(), (self.block_steps, self.batch_size)
        return jitted(go_on, "shape", one_thread=True).eval_shape(*arguments)[0]

    def blank_block(self) -> Any:
        """Zeros that take no memory, for a caller that needs only the shapes of a block."""
        shapes = self.block_shapes()
        return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)

    def batch_shapes(self) -> PyTree:
        """The shapes of one run's examples in one step, with the examples first."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.batch_size, *x.shape[:-3]), x.dtype),
            self.blank_block(),
        )

    def segments(self, stop: int) -> Iterator[Segment]:
        """Steps 0 to `stop` (excluded), drawn again."""
        for first, block in zip(range(0, stop, self.block_steps), self._blocks(), strict=False):
            yield Segment(block, 0, min(self.block_steps, stop - first))

    def first_examples(self, steps: int) -> Any:
        """The examples of the first steps, in arrays of shape (examples, ..., runs)."""
        xp = jnp if self.accelerated else np

        def join(*blocks: Any) -> Any:
            stream = xp.concatenate(blocks, axis=-3)[..., :steps, :, :]
            return xp.moveaxis(stream.reshape(*stream.shape[:-3], -1, self.runs), -2, 0)

        return jax.tree.map(join, *(segment.block for segment in self.segments(steps)))

    @property
    def _run_ids(self) -> np.ndarray:
        return self.first_run + np.arange(self.runs)

    def _blocks(self) -> Iterator[Any]:
        singly = self._replace(blocks_per_stretch=1)
        return (block for _, block in singly.stretches(0, sys.maxsize, Bookmark()))

    def _arguments(self, index: int) -> tuple[Any, ...]:
        shape = self.block_steps, self.batch_size, RUNS_PER_BLOCK
        return self.sample_block, self.key, self.run_blocks, index, shape


@functools.cache  # the same function each time, so that it compiles once
def _first_runs(runs: int) -> Callable[..., PyTree]:
    return lambda sample_block, *arguments: jax.tree.map(
        lambda leaf: leaf[..., :runs], sample_block(*arguments)
    )


def draw(sample_block: Any, key: jax.Array, run_blocks: Any, index: Any, shape: Any) -> Any:
    def one_block(run_block: jax.Array) -> Any:
        own_key = jax.random.fold_in(jax.random.fold_in(key, run_block), index)
        with jax.default_matmul_precision("highest"):  # a GPU or TPU would keep three digits
            return sample_block(own_key, shape)

    if len(run_blocks) == 1:
        return one_block(run_blocks[0])
    blocks = jax.vmap(one_block, out_axes=-2)(run_blocks)
    return jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-2], -1), blocks)


def draw_many(
    sample_block: Any, key: jax.Array, run_blocks: Any, first: Any, shape: Any, count: int
) -> Any:
    """The `count` blocks from `first` on, joined along the steps.

    A sampler's barriers steer the fusion of loops on a CPU. On an accelerator each would send all
    the numbers to memory and back, so they are left out.
    """

    def all_blocks() -> Any:
        blocks = jax.vmap(lambda i: draw(sample_block, key, run_blocks, i, shape), out_axes=-4)(
            first + jnp.arange(count)
        )
        return jax.tree.map(lambda x: x.reshape(*x.shape[:-4], -1, *x.shape[-2:]), blocks)

    def apply(equation: Any, operands: list[Any]) -> list[Any]:
        is_barrier = equation.primitive.name == "optimization_barrier"
        return operands if is_barrier else bind(equation, *operands)

    traced, shapes = jax.make_jaxpr(all_blocks, return_shape=True)()
    leaves = replay(traced, [], constant=lambda value, _: value, apply=apply)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def go_on(sequence: ExampleSequence, state: PyTree, shape: tuple[int, int]) -> tuple[Any, PyTree]:
    """The next examples, with `shape` as their steps and batch; and the state after them."""
    examples, state = sequences.take(sequence, state, shape[0] * shape[1])
    return jax.tree.map(lambda x: x.reshape(*x.shape[:-2], *shape, x.shape[-1]), examples), state


def check_batch_fits(problem: Problem, batch_size: int) -> None:
    """A block holds at least one step, and drawing it takes some three times its size."""
    require_memory(
        12 * RUNS_PER_BLOCK * batch_size * max(1, problem.example_size),
        f"Batches of {batch_size:,} examples, which are drawn for {RUNS_PER_BLOCK} runs at once,",
        "Use a smaller batch_size.",
    )


def study_key(key: Any) -> jax.Array:
    """The user's key, as one of the kind that every sampler in `jax.random` accepts."""
    try:
        bits = jax.random.bits(key, (2,), jnp.uint32)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"key must be a single JAX random key, such as jax.random.key(0), but is {key!r}."
        ) from error
    return jax.random.wrap_key_data(bits, impl="threefry2x32")
