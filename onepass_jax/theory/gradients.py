"""The gradients of some examples at points of one's choice, in float64, and their natural scale."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from onepass_jax.core.arrays import PyTree
from onepass_jax.theory import work
from onepass_jax.theory.derivatives import Loss, as_partial, count_rows
from onepass_jax.theory.precision import call_in_float64

_NUMBERS_AT_ONCE = 2**21
_MOST_TRIES, _LARGEST_FACTOR = 40, 30.0  # of a search for a step's length


class Gradients(NamedTuple):
    """Points are flat. `like` gives the parameters' form, and `examples` has one in each row."""

    loss: Loss
    like: PyTree
    examples: PyTree

    @property
    def rows(self) -> int:
        return count_rows(self.examples)

    def only(self, rows: slice | np.ndarray) -> "Gradients":
        return self._replace(examples=jax.tree.map(operator.itemgetter(rows), self.examples))

    def with_values(self, points: np.ndarray) -> np.ndarray:
        """Each example's loss, then its gradient, at one point or at a point of its own."""
        return self._call(_each, np.broadcast_to(points, (self.rows, points.shape[-1])))

    def each(self, points: np.ndarray) -> np.ndarray:
        return self.with_values(points)[:, 1:]

    def slopes(self, point: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """What JAX takes for the derivative of each example's gradient along its direction."""
        return self._call(_slopes, point, directions)

    def mean(self, point: np.ndarray) -> np.ndarray:
        at_once = max(1, _NUMBERS_AT_ONCE // len(point))
        parts = (self.only(slice(i, i + at_once)) for i in range(0, self.rows, at_once))
        return np.sum([part._call(_total, point) for part in parts], axis=0) / self.rows

    def differences(self, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Half the change in the mean gradient from point − step to point + step, in rows."""
        return np.array([self.mean(point + step) - self.mean(point - step) for step in steps]) / 2

    def whitener(self, point: np.ndarray) -> np.ndarray:
        """W, with which Wg has the second moment I. Its rows are also directions for the point."""
        # A little off the point, or gradients without any noise would have no scale.
        nudges = 1e-6 * np.random.default_rng(0).standard_normal((self.rows, len(point)))
        gradients = np.nan_to_num(self.each(point * (1 + nudges)), posinf=0, neginf=0)
        units = np.sqrt(np.mean(gradients**2, axis=0))
        units[~((units > 0) & (units < np.inf))] = 1
        values, vectors = np.linalg.eigh((gradients / units).T @ (gradients / units) / self.rows)
        return (vectors / np.sqrt(np.where(values > 1e-12, values, 1))) @ vectors.T / units

    def _call(self, function: Callable[..., jax.Array], *arguments: np.ndarray) -> np.ndarray:
        work.count(self.rows)
        like = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), self.like)
        return call_in_float64(function, as_partial(self.loss), like, self.examples, *arguments)


def length_for(change: Callable[[float], float], wanted: float) -> float:
    """The length of a step whose `change` is about as wanted. A NaN means that it is too long."""
    length, short, long = wanted, 0.0, np.inf
    for _ in range(_MOST_TRIES):
        found = change(length)
        if wanted / 1.3 <= found <= 1.3 * wanted:
            return length
        short, long = (length, long) if found < wanted else (short, length)
        if long < 1.1 * short:  # the change jumps past what is wanted
            return long
        factor = wanted / max(found, 1e-300) if np.isfinite(found) else 0
        length *= float(np.clip(factor, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR))
        if short and long < np.inf:
            length = float(np.sqrt(short * long))
    return length


def _of_flat(loss: Loss, like: PyTree) -> Callable[[jax.Array, PyTree], jax.Array]:
    unravel = ravel_pytree(like)[1]
    return lambda flat, example: loss(unravel(flat), example)


def _each(loss: Loss, like: PyTree, examples: PyTree, points: jax.Array) -> jax.Array:
    return jnp.column_stack(jax.vmap(jax.value_and_grad(_of_flat(loss, like)))(points, examples))


def _total(loss: Loss, like: PyTree, examples: PyTree, point: jax.Array) -> jax.Array:
    return jnp.sum(jax.vmap(jax.grad(_of_flat(loss, like)), (None, 0))(point, examples), axis=0)


def _slopes(
    loss: Loss, like: PyTree, examples: PyTree, point: jax.Array, directions: jax.Array
) -> jax.Array:
    gradient = jax.grad(_of_flat(loss, like))

    def slope(direction: jax.Array, example: PyTree) -> jax.Array:
        return jax.jvp(lambda flat: gradient(flat, example), (point,), (direction,))[1]

    return jax.vmap(slope)(directions, examples)
