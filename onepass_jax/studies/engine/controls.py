"""Control variates: numbers of each run that follow the luck of its draws, and have a mean of 0.

With aᵢ = H⁻¹g(w*, zᵢ), an efficient method's error is close to the mean of the aᵢ. So its squared
error follows |Σaᵢ|² − Σ|aᵢ|², which holds only products of different steps. On independent draws
the mean of that is 0 whatever H and G are, so it cannot make a wrong limit look right.

A method that forgets weighs the late steps more. So the sums are also taken with the weights
(i/t)⁴. The two sums give three products, and each is taken in two norms: the plain one, and H's.

An average keeps a bias along H⁻¹(w₀ − w*), and its squared error holds the product of that bias
with the mean of the aᵢ. At the horizon, that product is a control too, in both norms.

To save work, i counts groups of about ten examples, and a group counts once it is complete.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import Needs, jitted
from onepass_jax.core.one_kernel import in_one_kernel
from onepass_jax.core.runs_last import for_each_run, map_runs, shared, varying
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.problems.truth import Truth
from onepass_jax.studies.engine.draws import Segment
from onepass_jax.studies.engine.lanes import Observation, Tile
from onepass_jax.studies.engine.one_run import Objective, batch_loss

_POWERS = (0, 4)
_PAIRS = np.array([(0, 0), (0, 1), (1, 1)]).T  # of the weighted sums that are multiplied
COUNT = 2 * _PAIRS.shape[1]
_EXAMPLES_PER_GROUP = 10
# Beyond this size, a group's product with a full H⁻¹ costs more than its first-order steps.
_LARGEST_FULL = 1000


class Sums(NamedTuple):
    """Weighted sums over the groups so far. The runs come last."""

    gradients: Any  # (powers, d, runs)
    influences: Any  # of the aᵢ, likewise
    squares: Any  # of |aᵢ|² and aᵢ'Haᵢ: (pairs, 2, runs)


class State(NamedTuple):
    groups: Any
    sums: Sums
    roundoff: Sums  # what the sums were too coarse to absorb


class Anchor(NamedTuple):
    """Where the gradients are taken, and what turns them into the aᵢ."""

    optimum: Any
    inverse: Any  # H⁻¹, or its diagonal if that is all of it


def has_controls(problem: Problem, truth: Truth) -> bool:
    """Whether the gradients at w* are independent with a mean of 0, and cheap to turn into aᵢ."""
    if problem.source.sequence is not None or truth.optimum_samples < np.inf:
        return False
    if truth.has_corner and problem.source.rows is not None:  # some rows may sit on the corner
        return False
    if not isinstance(truth.hessian, np.ndarray):  # it is known only by its products
        return False
    return problem.size <= _LARGEST_FULL or _diagonal(truth.hessian) is not None


@dataclasses.dataclass(frozen=True, eq=False)
class ControlLane:
    """Rides along with the methods. Its `estimate` is the mean of the aᵢ."""

    engine: ClassVar[str] = "xla"
    truth: Truth
    record_steps: tuple[int, ...]
    first_step: int = 0
    _anchors: dict[Any, Anchor] = dataclasses.field(default_factory=dict)  # on each device

    def begin(self, tile: Tile) -> State:
        return jax.device_put(self.shapes(tile), tile.device)

    def shapes(self, tile: Tile) -> State:
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        vectors = np.zeros((len(_POWERS), len(self.truth.optimum), tile.draws.runs), dtype)
        zeros = Sums(vectors, vectors, np.zeros((_PAIRS.shape[1], 2, tile.draws.runs), dtype))
        return State(np.int32(0), zeros, zeros)

    def advance(self, tile: Tile, state: State, segment: Segment) -> State:
        add, length = jitted(add_steps, "length", one_thread=True), tile.draws.block_steps
        for offset in range(segment.first // length * length, segment.last, length):
            state = add(tile.objective, self._anchor_on(tile), state, *segment, offset, length)
        return state

    def observe(self, tile: Tile, state: State, step: int) -> Observation:
        return jitted(read, one_thread=True)(state)

    def compile(self, tile: Tile) -> Needs:
        arguments = tile.objective, self._anchor_on(tile), *tile.blank_arguments(self), 0
        add = jitted(add_steps, "length", one_thread=True)
        return add.compile(*arguments, tile.draws.block_steps)

    def probe(self, tile: Tile) -> np.ndarray:
        return self.truth.optimum

    def bias_directions(self, init: PyTree) -> np.ndarray:
        """The direction of an average's bias, and its product with H, as two columns."""
        offset, inverse = flatten(init) - self.truth.optimum, np.asarray(self._anchor.inverse)
        return np.stack([inverse * offset if inverse.ndim == 1 else inverse @ offset, offset], 1)

    def _anchor_on(self, tile: Tile) -> Anchor:
        if tile.device not in self._anchors:
            self._anchors[tile.device] = jax.device_put(self._anchor, tile.device)
        return self._anchors[tile.device]

    @functools.cached_property
    def _anchor(self) -> Anchor:
        hessian = self.truth.invertible_hessian
        diagonal = _diagonal(hessian)
        inverse = np.linalg.inv(hessian) if diagonal is None else 1 / diagonal
        return Anchor(self.truth.optimum, inverse)


def add_steps(
    objective: Objective,
    anchor: Anchor,
    state: State,
    stretch: PyTree,
    first: Any,
    last: Any,
    offset: Any,
    length: int,
) -> State:
    """Add the groups of the block at `offset` that end in steps `first` to `last` (excluded)."""
    block = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, offset, length, -3), stretch)
    batch_size, runs = jax.tree.leaves(block)[0].shape[-2:]
    most = max(1, _EXAMPLES_PER_GROUP // batch_size)
    width = max(steps for steps in range(1, most + 1) if length % steps == 0)
    dtype, ends = state.sums.squares.dtype, np.arange(width - 1, length, width)
    groups, weights, decays = in_one_kernel(_weights, state, ends, first, last, offset)
    with jax.default_matmul_precision("highest"):
        gradients = _gradients(objective, anchor.optimum, block).astype(dtype)
        gradients = gradients.reshape(-1, len(ends), width, runs).mean(axis=2)
        influences = _times(anchor.inverse, gradients)
        squares = jnp.stack([jnp.sum(influences * x, axis=0) for x in (influences, gradients)])
    added = jax.tree.map(_weighted, weights, Sums(gradients, influences, squares))
    return State(groups, *in_one_kernel(_compensated, state, decays, added))


def _weights(state: State, ends: Any, first: Any, last: Any, offset: Any) -> tuple[Any, Sums, Sums]:
    """The new count of groups, the weights of a block's, and the factors of the sums so far."""
    dtype, counted = state.sums.squares.dtype, (first <= offset + ends) & (offset + ends < last)
    groups = state.groups + jnp.sum(counted, dtype=jnp.int32)
    numbers = state.groups + jnp.cumsum(counted, dtype=jnp.int32)
    shares = jnp.append(numbers, state.groups).astype(dtype) / jnp.maximum(groups, 1).astype(dtype)
    powers = jnp.stack([shares**power for power in _POWERS])
    both = powers[:, :-1] * counted, powers[:, -1, None, None]
    weights, decays = (Sums(x, x, x[_PAIRS[0]] * x[_PAIRS[1]]) for x in both)
    return groups, weights, decays


def _compensated(state: State, decays: Sums, added: Sums) -> tuple[Sums, Sums]:
    """The new sums, and their roundoff."""
    kept = jax.tree.map(jnp.multiply, decays, state.sums)
    moves = jax.tree.map(jnp.add, added, state.roundoff)
    sums = jax.tree.map(jnp.add, kept, moves)
    roundoff = jax.tree.map(lambda move, new, old: move - (new - old), moves, sums, kept)
    return sums, roundoff


def read(state: State) -> dict[str, jax.Array]:
    """The mean of the aᵢ and the controls, with the runs first."""
    return in_one_kernel(_read, state)


def _read(state: State) -> dict[str, jax.Array]:
    gradients, influences, squares = state.sums
    left, count = influences[_PAIRS[0]], jnp.maximum(state.groups, 1).astype(squares.dtype)
    products = [jnp.sum(left * right[_PAIRS[1]], axis=1) for right in (influences, gradients)]
    controls = (jnp.stack(products, axis=1) - squares).reshape(COUNT, -1) / count
    controls = jnp.where(state.groups > 1, controls, 0)  # one group leaves only rounding errors
    return {"estimate": influences[0].T / count, "controls": controls.T}


def _gradients(objective: Objective, optimum: jax.Array, block: PyTree) -> jax.Array:
    """Of each step's batch at w*, with the shape (d, steps, runs)."""
    flat_init, unravel = ravel_pytree(objective.init)
    steps, _, runs = jax.tree.leaves(block)[0].shape[-3:]

    def of_batch(point: jax.Array, batch: PyTree) -> jax.Array:
        return ravel_pytree(jax.grad(batch_loss, 1)(objective, unravel(point), batch))[0]

    batches = jax.tree.map(
        lambda x: jnp.moveaxis(x, -2, 0).reshape(x.shape[-2], *x.shape[:-3], -1), block
    )
    at = shared(optimum.astype(flat_init.dtype))
    found = for_each_run(map_runs(of_batch, steps * runs, at, varying(batches)), steps * runs)
    return found.reshape(-1, steps, runs)


def _weighted(weights: jax.Array, terms: jax.Array) -> jax.Array:
    """From (rows, groups) and (k, groups, runs) to (rows, k, runs)."""
    return jnp.sum(weights[:, None, :, None] * terms, axis=2)


def _times(matrix: jax.Array, vectors: jax.Array) -> jax.Array:
    if matrix.ndim == 1:
        return matrix[:, None, None] * vectors
    return jnp.tensordot(matrix, vectors, 1)


def _diagonal(matrix: np.ndarray) -> np.ndarray | None:
    """None if the matrix has more than its diagonal."""
    if matrix.ndim == 1:
        return matrix
    diagonal = np.diagonal(matrix)
    return diagonal if np.count_nonzero(matrix) == np.count_nonzero(diagonal) else None
