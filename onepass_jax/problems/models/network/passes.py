"""Sums over a network's rows at its checkpoint, taken in batches on JAX's default device.

Vectors of parameters are flat. J is the Jacobian of a row's scores, r the slope of its loss in the
scores and Λ the curvature there, so that its gradient is J'r and its Gauss-Newton matrix J'ΛJ.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.flatten_util import ravel_pytree

from onepass_jax.core.arrays import PyTree
from onepass_jax.theory.derivatives import count_rows

_NUMBERS_AT_ONCE = 2**22  # in all the arrays of one batch's forward pass
_MOST_AT_ONCE = 1024  # rows; a product of matrices gains nothing from more
_BLOCK = 8  # vectors that are taken together, in one compiled shape


class Network(Protocol):
    def __call__(
        self, params: PyTree, batch: PyTree, scores: jax.Array | None = None, /
    ) -> tuple[jax.Array, jax.Array]:
        """The scores of a batch `(inputs, targets)`, unless they are given, and each row's loss."""


def loss_of_one(network: Network, params: PyTree, example: PyTree) -> jax.Array:
    return network(params, as_batch(example))[1][0]


def as_batch(example: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], example)


class Sample(NamedTuple):
    """Rows, with weights whose sums estimate means over all rows."""

    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, importance: np.ndarray, size: int, rng: np.random.Generator) -> "Sample":
        """Without replacement, and each with a chance in proportion to its importance, up to 1."""
        total = len(importance)
        if total <= size:
            return cls(np.arange(total), np.full(total, 1 / total))
        ranked = np.sort(importance)[::-1]
        scales = (size - np.arange(size)) / np.cumsum(ranked[::-1])[::-1][:size]
        chances = np.minimum(1, importance * scales[np.argmax(scales * ranked[:size] <= 1)])
        order = rng.permutation(total)
        taken = np.diff(np.floor(rng.uniform() + np.cumsum(chances[order])), prepend=0) > 0
        rows = np.sort(order[taken])
        return cls(rows, 1 / (total * chances[rows]))


class Departures(NamedTuple):
    """Each row's figures at some displacements δ from the checkpoint: (displacements, rows)."""

    quadratic: np.ndarray  # (Jδ)'Λ(Jδ)/2
    remainder: np.ndarray  # the true loss, less the quadratic model's
    linear_remainder: np.ndarray  # the same, if the scores were linear in δ
    slope_square: np.ndarray  # |r|² there


class Passes:
    """Compiles each pass once. None has a loop, in which a CPU convolves 4 times slower."""

    def __init__(self, network: Network, params: PyTree, table: PyTree) -> None:
        self._table, self.count = table, count_rows(table)
        self._point, unravel = ravel_pytree(jax.tree.map(jnp.asarray, params))
        self._network = lambda flat, *arguments: network(unravel(flat), *arguments)
        self._compiled = functools.cache(lambda f: jax.jit(functools.partial(f, self._network)))
        traced = jax.make_jaxpr(self._network)(self._point, self._rows(np.zeros(2, int)))
        self.scores_of_row = traced.out_avals[0].shape[1:]
        numbers = sum(_sizes(traced.jaxpr)) / 2 - self._point.size
        self.at_once = int(np.clip(_NUMBERS_AT_ONCE / max(numbers, 1), 8, _MOST_AT_ONCE))

    def survey(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The mean gradient, and rows of each example's loss, |r|², |Λv|² and v'Λv for random v."""
        gradient, found = np.zeros(self._point.size), []
        for rows, weights in self._batches(Sample(np.arange(self.count), np.ones(self.count))):
            directions = rng.standard_normal((2, len(rows), *self.scores_of_row), np.float32)
            part, each = self._run(_survey, rows, weights, directions)
            gradient += part
            found.append(each)
        return gradient / self.count, np.concatenate(found, axis=1)[:, : self.count]

    def gradients(self, rows: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
        """For each row of the two arrays, that weighted sum of those examples' gradients."""
        for sample in map(Sample, rows, weights):
            parts = (self._run(_gradient, *each) for each in self._batches(sample))
            yield sum(parts, np.zeros(self._point.size))

    def products(self, sample: Sample, vectors: np.ndarray) -> np.ndarray:
        """Hv, for each row v."""
        on_device = jnp.asarray(vectors, self._point.dtype)
        batches = self._batches(sample)
        return np.asarray(
            sum(self._call(_products, *each, on_device).block_until_ready() for each in batches)
        )

    def mean_squares(self, sample: Sample, vectors: np.ndarray) -> np.ndarray:
        """The mean square of an example's gradient along each row of `vectors`."""
        found = []
        for block in np.resize(
            vectors, (math.ceil(len(vectors) / _BLOCK), _BLOCK, self._point.size)
        ):
            on_device = jnp.asarray(block, self._point.dtype)
            found.append(
                sum(self._run(_mean_squares, *x, on_device) for x in self._batches(sample))
            )
        return np.concatenate(found)[: len(vectors)]

    def departures(self, sample: Sample, displacements: np.ndarray) -> Departures:
        on_device = jnp.asarray(displacements, self._point.dtype)
        found = [self._run(_departures, *each, on_device) for each in self._batches(sample)]
        return Departures(*np.concatenate(found, axis=-1, dtype=float)[..., : len(sample.rows)])

    def run(
        self,
        rows: np.ndarray,
        coefficients: Sequence[np.ndarray],
        drifts: np.ndarray,
        scale: np.ndarray,
        steps: np.ndarray,
    ) -> np.ndarray:
        """The estimate's δ after these steps of a linear optimiser, with a batch in each of `rows`.

        Its state x moves as [A b]·(x, scale·gradient), and δ is scale·(r'x + drift·drifts). The
        `coefficients` have [A b], r, and the drifts before and after it, for each step.
        """
        dtype, found = self._point.dtype, {}
        fixed = jnp.asarray(drifts, dtype), jnp.asarray(scale, dtype)
        matrix, read_out, drift = (np.asarray(each[: len(rows)], dtype) for each in coefficients)
        x = jnp.zeros((read_out.shape[1], self._point.size), dtype)
        for step, batch in enumerate(rows):
            x = self._call(_step, batch, x, matrix[step], drift[step, 0], *fixed)
            if step + 1 in steps:
                found[step + 1] = scale * (read_out[step] @ np.asarray(x) + drift[step, 1] @ drifts)
        return np.array([found[step] for step in steps])

    def _batches(self, sample: Sample) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All of one size, so that a pass is compiled once. Weights of 0 fill the last."""
        count = math.ceil(len(sample.rows) / self.at_once)
        spare = -len(sample.rows) % count
        rows, weights = np.pad(sample.rows, (0, spare), "edge"), np.pad(sample.weights, (0, spare))
        return zip(rows.reshape(count, -1), weights.reshape(count, -1), strict=True)

    def _rows(self, rows: np.ndarray) -> PyTree:
        return jax.tree.map(lambda column: column[rows], self._table)

    def _call(self, function: Callable[..., PyTree], rows: np.ndarray, *more: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):
            return self._compiled(function)(self._point, self._rows(rows), *more)

    def _run(self, function: Callable[..., PyTree], rows: np.ndarray, *more: PyTree) -> PyTree:
        return jax.device_get(self._call(function, rows, *more))


def _sizes(jaxpr: core.Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield from (getattr(variable.aval, "size", 0) for variable in equation.outvars)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _sizes(inner)


class _Linearised:
    """The network on one batch, around the checkpoint."""

    def __init__(self, network: Network, point: jax.Array, batch: PyTree) -> None:
        self.losses = lambda scores: network(point, batch, scores)[1]
        self.slopes = jax.grad(lambda scores: self.losses(scores).sum())
        self.scores, self.push = jax.linearize(lambda w: network(w, batch)[0], point)
        self.slope, self.curve = jax.linearize(self.slopes, self.scores)
        self._pull = jax.linear_transpose(self.push, point)

    def pull(self, weights: jax.Array, scores: jax.Array) -> jax.Array:
        return self._pull((weights * scores.T).T.astype(scores.dtype))[0]


def _dots(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum((a * b).reshape(len(a), -1), axis=1)


def _survey(
    network: Network, point: jax.Array, batch: PyTree, weights: jax.Array, directions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    at = _Linearised(network, point, batch)
    pairs = [(v, at.curve(v)) for v in directions.astype(at.scores.dtype)]
    squares = _dots(at.slope, at.slope), sum(_dots(bent, bent) for _, bent in pairs) / len(pairs)
    each = jnp.stack([at.losses(at.scores), *squares, *(_dots(*pair) for pair in pairs)])
    return at.pull(weights, at.slope), each


def _gradient(network: Network, point: jax.Array, batch: PyTree, weights: jax.Array) -> jax.Array:
    return jax.grad(lambda w: weights @ network(w, batch)[1])(point)


def _step(
    network: Network,
    point: jax.Array,
    batch: PyTree,
    x: jax.Array,
    matrix: jax.Array,
    drift: jax.Array,
    drifts: jax.Array,
    scale: jax.Array,
) -> jax.Array:
    here = point + scale * (x[0] + sum(a * b for a, b in zip(drift, drifts, strict=True)))
    gradient = scale * jax.grad(lambda w: network(w, batch)[1].mean())(here)
    return matrix[:, -1:] * gradient + sum(matrix[:, i, None] * x[i] for i in range(len(x)))


def _products(
    network: Network, point: jax.Array, batch: PyTree, weights: jax.Array, vectors: jax.Array
) -> jax.Array:
    at = _Linearised(network, point, batch)
    return jax.vmap(lambda v: at.pull(weights, at.curve(at.push(v))))(vectors)


def _mean_squares(
    network: Network, point: jax.Array, batch: PyTree, weights: jax.Array, vectors: jax.Array
) -> jax.Array:
    at = _Linearised(network, point, batch)
    return jax.vmap(lambda v: weights @ _dots(at.slope, at.push(v)) ** 2)(vectors)


def _departures(
    network: Network, point: jax.Array, batch: PyTree, _: jax.Array, displacements: jax.Array
) -> jax.Array:
    at = _Linearised(network, point, batch)

    def of_one(displacement: jax.Array) -> jax.Array:
        shift, (scores, losses) = at.push(displacement), network(point + displacement, batch)
        quadratic, slope = _dots(shift, at.curve(shift)) / 2, at.slopes(scores)
        model = at.losses(at.scores) + _dots(at.slope, shift) + quadratic
        return jnp.stack(
            [quadratic, losses - model, at.losses(at.scores + shift) - model, _dots(slope, slope)]
        )

    return jnp.stack([of_one(each) for each in displacements], axis=1)
