"""The sources of examples: independent draws, rows with replacement, a chain, and passes."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted
from onepass_jax.core.errors import InputError
from onepass_jax.problems.parameters import count_numbers
from onepass_jax.problems.sources import sequences
from onepass_jax.problems.sources.chains import Chains
from onepass_jax.problems.sources.sampling import fast_key, sample_each
from onepass_jax.problems.sources.sequences import ExampleSequence
from onepass_jax.problems.sources.shuffles import passes, rows_at
from onepass_jax.theory.derivatives import as_partial, count_rows
from onepass_jax.theory.precision import host_cpu

Sample = Callable[[jax.Array], PyTree]
SampleBlock = Callable[[jax.Array, tuple[int, ...]], PyTree]

_TRIAL_SHAPE = (2, 3)  # of a block that is traced to learn an example's shape


class Source(abc.ABC):
    """A run takes its examples from `sequence` if there is one, and else from `sample_block`."""

    @property
    def sample_block(self) -> Partial:
        """`sample_block(key, shape)` draws independent examples, with `shape` as the last axes."""
        return Partial(_no_independent_draws)

    @property
    def sequence(self) -> ExampleSequence | None:
        """How a run's examples follow each other, if they are not independent."""
        return None

    @property
    def rows(self) -> PyTree | None:
        """The whole population, where it is a data set."""
        return None

    @property
    def shuffled(self) -> bool:
        """Whether the examples are passes over rows, whose gradients add up to zero at w*."""
        return False

    @property
    def reshuffled(self) -> bool:
        """Whether each pass has a new order."""
        return False

    @abc.abstractmethod
    def examples(self, count: int, index: int = 0) -> PyTree:
        """A fixed sample, with an example in each row. Each `index` gives an independent one."""

    def example_shapes(self) -> PyTree:
        """The shapes and dtypes of one example's arrays."""

        def draw() -> PyTree:
            key, sequence = jax.random.key(0, impl="threefry2x32"), self.sequence
            if sequence is None:
                return self.sample_block(key, _TRIAL_SHAPE)
            state = sequences.begin(sequence, key, jnp.arange(_TRIAL_SHAPE[1]))
            return sequences.take(sequence, state, _TRIAL_SHAPE[0])[0]

        block = jax.eval_shape(draw)
        for leaf in jax.tree.leaves(block):
            if leaf.shape[-2:] != _TRIAL_SHAPE:
                raise InputError(
                    f"sample_block(key, {_TRIAL_SHAPE}) gave an array of shape {leaf.shape}. "
                    "Put the shape asked for last, after the example's own axes."
                )
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-2], x.dtype), block)


@dataclasses.dataclass(frozen=True, eq=False)
class IndependentDraws(Source):
    """Examples from a sampler, which draws a block of them at once."""

    draw: SampleBlock

    @classmethod
    def one_by_one(cls, sample: Sample) -> "IndependentDraws":
        return cls(Partial(sample_each, as_partial(sample)))

    @property
    def sample_block(self) -> Partial:
        return as_partial(self.draw)

    def examples(self, count: int, index: int = 0) -> PyTree:
        with jax.default_device(host_cpu()):
            draw = jitted(_draw_rows, "count")
            return jax.tree.map(np.asarray, draw(self.sample_block, index, count))


@dataclasses.dataclass(frozen=True, eq=False)
class RowsWithReplacement(Source):
    """The rows of a data set, each drawn with the same chance at every step."""

    table: PyTree

    @property
    def rows(self) -> PyTree:
        return self.table

    @property
    def sample_block(self) -> Partial:
        return Partial(_sample_rows, self.table)

    def examples(self, count: int, index: int = 0) -> PyTree:
        return IndependentDraws(self.sample_block).examples(count, index)


@dataclasses.dataclass(frozen=True, eq=False)
class ShuffledPasses(Source):
    """The rows of a data set in passes, in an order that is each run's own."""

    table: PyTree
    reshuffle: bool

    @property
    def rows(self) -> PyTree:
        return self.table

    @property
    def sequence(self) -> ExampleSequence:
        return passes(self.table, reshuffle=self.reshuffle)

    @property
    def shuffled(self) -> bool:
        return True

    @property
    def reshuffled(self) -> bool:
        return self.reshuffle

    def examples(self, count: int, index: int = 0) -> PyTree:
        return RowsWithReplacement(self.table).examples(count, index)


@dataclasses.dataclass(frozen=True, eq=False)
class MarkovChain(Source):
    """`start(key)` gives a state, and `transition(key, state)` an example and the next state."""

    start: sequences.Start
    transition: sequences.Transition

    @property
    def sequence(self) -> ExampleSequence:
        return sequences.chain(self.start, self.transition)

    def examples(self, count: int, index: int = 0) -> PyTree:
        chains = Chains(self.sequence, count_numbers(self.example_shapes()), index)
        return jax.tree.map(lambda leaf: leaf[:count], chains.burn_in().rows(count))


def sample_one(sample_block: SampleBlock, key: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[..., 0], sample_block(key, (1,)))


def _no_independent_draws(key: jax.Array, shape: tuple[int, ...]) -> PyTree:
    raise InputError(
        "This problem's examples follow a chain or a shuffle, so none is drawn by itself. "
        "problem.examples(n) gives some from their distribution."
    )


def _sample_rows(rows: PyTree, key: jax.Array, shape: tuple[int, ...]) -> PyTree:
    chosen = jax.random.randint(fast_key(key), shape, 0, count_rows(rows), jnp.int32)
    return rows_at(rows, chosen)


def _draw_rows(sample_block: SampleBlock, index: int, count: int) -> PyTree:
    # A key of its own, so that the truth is one thing whichever key a study is given.
    key = jax.random.fold_in(jax.random.key(0x7275_7468, impl="threefry2x32"), index)
    with jax.default_matmul_precision("highest"):  # as in a study, whichever device draws them
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), sample_block(key, (count,)))
