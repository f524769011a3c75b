"""A few thousand weighted batches that stand for all that a problem can draw.

A plain sample would have an optimum of its own, whose error outweighs a forecast's after a few
thousand steps. So the batches are picked from a large pool, the rare and large ones more often,
and weighted to have the pool's means of clipped gradients and Hessians. What then remains of
the error in w*, H and G is taken out exactly, by a shift and two linear maps.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree, Traced
from onepass_jax.core.compiling import jitted_briefly
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.closures import probing
from onepass_jax.problems import Problem
from onepass_jax.programs.program import Program, gradient_program
from onepass_jax.theory.derivatives import count_rows
from onepass_jax.theory.precision import float64_on_cpu

_POOL_BATCHES = 2**16  # their means are within about 0.4% of the problem's
_POOL_FOR_A_BATCH = 64  # that is picked; a larger pool would tell those few nothing more
_POOL_NUMBERS = 2**22  # 32 MiB
_MATRIX_FEATURES_UP_TO = 12  # parameters; beyond, there would be more features than batches
_MOST_MISMATCH = 4  # the factor by which a sample's H or G may be off, in any direction


class Batches(NamedTuple):
    """A batch's gradient at w is taken to be mix·(∇ℓ(w* + stretch·(w − w*)) − shift)."""

    examples: PyTree  # arrays of shape (batches, batch size, ...)
    weights: np.ndarray
    optimum: np.ndarray
    shift: np.ndarray
    mix: np.ndarray
    stretch: np.ndarray


class BatchPicker:
    """Picks the batches of a problem, and evaluates gradients on them."""

    def __init__(self, problem: Problem, batch_size: int) -> None:
        self._problem, self._batch_size = problem, batch_size
        self._in_float64 = jax.enable_x64.value  # the user's mode, in which alone to draw
        self.gradient = gradient_program(
            problem.loss, problem.init, problem.source.example_shapes()
        )
        of_batch = functools.partial(mean_gradient, self.gradient)

        def hessian(w: jax.Array, examples: PyTree, weights: jax.Array) -> jax.Array:
            return jax.jacfwd(lambda at: weights @ jax.vmap(of_batch, (None, 0))(at, examples))(w)

        def upper_triangle(w: jax.Array, batch: PyTree) -> jax.Array:
            return jax.jacfwd(of_batch)(w, batch)[np.triu_indices(problem.size)]

        self._gradients, self._hessian, self._hessians = (
            jitted_briefly(each, optimised=True)
            for each in (jax.vmap(of_batch), hessian, jax.vmap(upper_triangle))
        )

    def pick(self, count: int, which: int) -> Batches:
        """`count` batches, which is even. Each `which` gives an independent sample."""
        problem, truth, rng = self._problem, self._problem.truth(), np.random.default_rng(which)
        noise = truth.gradient_covariance / self._batch_size
        sd = np.sqrt(np.diag(problem.efficient_covariance))
        pool = self._pool(count, which, rng)
        optima = np.tile(truth.optimum, (count_rows(pool), 1))
        gradients = self.gradients_of(pool)(optima)
        if not np.isfinite(gradients).all():
            raise InputError("The loss's gradient is NaN or infinite on some examples.")
        if problem.model.curvature is None and self.gradient.facts([0])[0].may_jump:
            _refuse_a_corner(self.gradients_of(pool), optima, sd, rng)

        hessians = np.zeros((len(optima), 0))
        if problem.size <= _MATRIX_FEATURES_UP_TO:
            with float64_on_cpu():
                hessians = np.asarray(self._hessians(optima + 1e-9 * sd, pool))
        is_mirrored = problem.model.gaussian  # as the noise is symmetric
        chosen, weights = _by_importance(gradients, noise, count // (1 + is_mirrored), rng)
        weights = _calibrated(weights, chosen, _features(gradients, hessians, is_mirrored))
        examples, gradients = jax.tree.map(lambda x: x[chosen], pool), gradients[chosen]
        if is_mirrored:
            both = examples, problem.model.mirrored(examples)
            examples = jax.tree.map(lambda *parts: np.concatenate(parts), *both)
            gradients, weights = np.concatenate([gradients, -gradients]), np.tile(weights, 2) / 2

        shift = weights @ gradients
        mix = _matching(((gradients - shift).T * weights) @ (gradients - shift), noise, "G")
        with float64_on_cpu():  # a little off the optimum, where a maximum in the loss may tie
            slope = np.asarray(self._hessian(truth.optimum + 1e-9 * sd, examples, weights))
        _require_near(
            np.linalg.eigvals(np.linalg.solve(truth.hessian, np.nan_to_num(slope))).real, "H"
        )
        stretch = np.linalg.solve(mix @ slope, truth.hessian)
        return Batches(examples, weights, truth.optimum.copy(), shift, mix, stretch)

    def _pool(self, least: int, which: int, rng: np.random.Generator) -> PyTree:
        problem, rows, size = self._problem, self._problem.source.rows, self._batch_size
        affordable = _POOL_NUMBERS // (size * problem.example_size)
        count = max(least, min(_POOL_BATCHES, _POOL_FOR_A_BATCH * least, affordable))
        if rows is None:
            with jax.enable_x64(self._in_float64):
                examples = problem.examples(count * size, which)
        else:
            total = count_rows(rows)
            if total <= count * size:  # whole passes, so that each row has its true share
                count = total if size == 1 else count * size // total * total // size
                passes = np.tile(np.arange(total), -(-count * size // total))
                order = rng.permutation(passes)
            else:
                order = rng.permutation(total)
            examples = jax.tree.map(lambda leaf: leaf[order[: count * size]], rows)

        def batched(leaf: np.ndarray) -> np.ndarray:
            wide = np.array(leaf, np.float64 if leaf.dtype.kind == "f" else leaf.dtype)
            return wide.reshape(count, size, *leaf.shape[1:])

        return jax.tree.map(batched, examples)

    def gradients_of(self, pool: PyTree) -> Callable[[np.ndarray], np.ndarray]:
        def gradients(points: np.ndarray) -> np.ndarray:
            with float64_on_cpu():
                return np.asarray(self._gradients(points, pool))

        return gradients


def each_example(program: Program, w: jax.Array, batch: PyTree) -> jax.Array:
    return jax.vmap(lambda example: program([w, *jax.tree.leaves(example)])[0])(batch)


def mean_gradient(program: Program, w: Traced, batch: PyTree) -> jax.Array:
    return jnp.mean(each_example(program, w, batch), axis=0)


def _by_importance(
    gradients: np.ndarray, noise: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Some of the pool, evenly spread over small and large gradients, and their weights."""
    size = np.einsum("ij,ij->i", gradients @ np.linalg.pinv(noise, hermitian=True), gradients)
    chance = 1 + size / (size.mean() or 1)
    order = np.argsort(size)
    shares = np.cumsum(chance[order]) / chance.sum()
    places = np.searchsorted(shares, (np.arange(count) + rng.uniform()) / count)
    chosen = order[np.minimum(places, len(order) - 1)]
    return chosen, 1 / chance[chosen] / np.sum(1 / chance[chosen])


def _features(gradients: np.ndarray, hessians: np.ndarray, even_only: bool) -> Iterator[np.ndarray]:
    """What optimisers make of a batch: its gradient and its Hessian, shrunk where it is large."""
    sd = gradients.std(axis=0)
    sd[sd == 0] = 1
    g = gradients / sd
    norm = np.sum(gradients**2, axis=1, keepdims=True) / np.sum(sd**2)
    yield np.ones_like(norm)
    if not even_only:
        yield g
        yield from (g / np.sqrt(s + size) for s in (0.03, 0.5, 8) for size in (g**2, norm))
    squares = g**2
    if hessians.size:
        rows, columns = np.triu_indices(len(sd))
        squares = g[:, rows] * g[:, columns]
        yield from (hessians, hessians / (1 + 2 * norm), hessians / (1 + 100 * norm**2))
    yield from (squares, squares / (0.5 + norm))


def _calibrated(
    weights: np.ndarray, chosen: np.ndarray, features: Iterable[np.ndarray]
) -> np.ndarray:
    """The nearest weights under which the chosen batches have the pool's mean features."""
    parts = [(each[chosen], each.mean(axis=0), np.mean(each**2, axis=0)) for each in features]
    table, wanted, square = (np.hstack(each) for each in zip(*parts, strict=True))
    unit = np.sqrt(square) + 1e-300
    table, wanted = table / unit, wanted / unit
    # The ridge gives up on features that hardly any chosen batch has, and no weight moves far.
    for _ in range(4):
        gram = (table.T * weights) @ table + 1e-3 * np.eye(len(wanted))
        factors = 1 + table @ np.linalg.solve(gram, wanted - weights @ table)
        weights = weights * np.clip(factors, 0.5, 2)
    return weights / weights.sum()


def _matching(sampled: np.ndarray, true: np.ndarray, name: str) -> np.ndarray:
    """The T nearest to I with T·sampled·T' = true. Directions without noise stay as they are."""
    unit = np.sqrt(np.diag(true))
    unit[unit == 0] = 1
    values, vectors = np.linalg.eigh(true / np.outer(unit, unit))
    kept = values > 1e-10
    root = unit[:, None] * vectors[:, kept] * np.sqrt(values[kept])
    inverse = (vectors[:, kept] / np.sqrt(values[kept])).T / unit
    ratios, axes = np.linalg.eigh(np.nan_to_num(inverse @ sampled @ inverse.T))
    _require_near(ratios, name)
    return np.eye(len(true)) + root @ (axes * (ratios**-0.5 - 1)) @ axes.T @ inverse


def _require_near(ratios: np.ndarray, name: str) -> None:
    if not np.all((ratios > 1 / _MOST_MISMATCH) & (ratios < _MOST_MISMATCH)):
        raise InputError(
            f"On a sample of the examples, {name} is far from the problem's own. Rare or "
            f"heavy-tailed examples do that, and so does a wrong {name}. Measure it with op.study."
        )


def _refuse_a_corner(
    gradients: Callable[[np.ndarray], np.ndarray],
    optima: np.ndarray,
    sd: np.ndarray,
    rng: np.random.Generator,
) -> None:
    away = sd * rng.normal(size=optima.shape) / np.sqrt(len(sd))
    if probing.jumps(gradients, optima - away, optima + away):
        raise InputError(
            "The loss has a corner, as an absolute or hinge loss does, so its gradient jumps. "
            "A forecast follows slopes, and sees none in a jump. Measure it with op.study."
        )
