"""Many copies of a Markov chain, run on the host's CPU to sample its stationary distribution."""

import collections
import math
from collections.abc import Iterator

import jax
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted
from onepass_jax.problems.sources import sequences
from onepass_jax.problems.sources.sequences import ExampleSequence
from onepass_jax.theory import work
from onepass_jax.theory.precision import host_cpu

BURN_IN = 1024  # steps, at the least
CHAINS = 1024
SHORTEST_BLOCK = 16  # steps; each block is a multiple of it
_NUMBERS_AT_ONCE, _NUMBERS_KEPT = 2**21, 2**26  # 16 MiB and 512 MiB of float64


class Chains:
    """Independent chains, side by side, with a key of their own. Each `index` gives others."""

    def __init__(self, sequence: ExampleSequence, numbers: int, index: int = -1) -> None:
        """`numbers` is the size of an example and its gradient."""
        self._sequence, self.age = sequence, 0
        fitting = math.log2(_NUMBERS_AT_ONCE / (CHAINS * numbers))
        self.at_once = int(np.clip(2 ** math.floor(fitting), SHORTEST_BLOCK, 256))
        self.most_kept = max(1, _NUMBERS_KEPT // (CHAINS * numbers))
        with jax.default_device(host_cpu()):
            key = jax.random.fold_in(jax.random.key(0x6368_6169, impl="threefry2x32"), index + 1)
            self._state = jitted(sequences.begin)(sequence, key, np.arange(CHAINS))

    def blocks(self, steps: int) -> Iterator[PyTree]:
        """At least this many more steps, in arrays that end in (steps, chains)."""
        for _ in range(-(-steps // self.at_once)):
            with jax.default_device(host_cpu()):
                take = jitted(sequences.take, "count")
                block, self._state = take(self._sequence, self._state, self.at_once)
            self.age += self.at_once
            work.count(self.at_once * CHAINS)
            yield jax.tree.map(np.asarray, block)

    def burn_in(self) -> "Chains":
        collections.deque(self.blocks(BURN_IN), maxlen=0)
        return self

    def rows(self, count: int) -> PyTree:
        """At least `count` examples, one in each row. Row i is of chain i modulo their number."""
        steps = -(-count // CHAINS)

        def joined(*leaves: np.ndarray) -> np.ndarray:
            whole = np.concatenate(leaves, axis=-2)[..., :steps, :]
            return np.moveaxis(whole.reshape(*whole.shape[:-2], -1), -1, 0)

        return jax.tree.map(joined, *self.blocks(steps))
