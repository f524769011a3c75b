"""The optima of a few hundred small data sets, for a warm start and for the batch optimum."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted_once
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.closures.batches import mean_gradient
from onepass_jax.forecasts.closures.examples import drawn
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.programs.program import gradient_program
from onepass_jax.theory import work
from onepass_jax.theory.precision import float64_on_cpu

_ITERATIONS = 40
_SETTLED = 1e-4  # the squared length of a last Newton step, in squared standard errors
_NUMBERS_AT_ONCE = 2**20  # of the derivatives of the examples' gradients


class Fits(NamedTuple):
    """Each array has a row for each data set."""

    estimates: np.ndarray
    gradients: np.ndarray  # the mean gradient of its examples at w*


def first_fits(problem: Problem, count: int, size: int, index: int) -> Fits:
    """Where a warm start begins: the problem's first guess, or an optimum under a slight ridge."""
    if problem.first_guess is None:
        ridge = np.linalg.eigvalsh(problem.hessian)[0] / size  # worth less than one example
        return next(optima(problem, count, size, index, ridge))
    examples, guess = drawn(problem, (count, size), index), problem.first_guess
    guesses = jax.jit(jax.vmap(lambda each: ravel_pytree(guess(each))[0]))(examples)
    program = gradient_program(problem.loss, problem.init, problem.source.example_shapes())
    with float64_on_cpu():
        of_each = jax.vmap(functools.partial(mean_gradient, program, problem.model.optimum))
        return Fits(np.asarray(guesses, np.float64), np.asarray(jax.jit(of_each)(examples)))


def optima(
    problem: Problem, count: int, size: int, index: int, ridge: float = 0.0, times: int = 1
) -> Iterator[Fits]:
    """Of data sets of `size` examples, then of others twice as large, and so on up to `times`.

    The `ridge` pulls each mean loss towards the problem's start.
    """
    if problem.model.has_corner:
        raise InputError("The loss has a corner, so Newton's method finds no optimum of a sample.")
    program = gradient_program(problem.loss, problem.init, problem.source.example_shapes())
    at_once = max(1, _NUMBERS_AT_ONCE // (size * problem.size**2))

    def of_one(both: tuple[jax.Array, PyTree]) -> tuple[jax.Array, jax.Array]:
        gradient, along = jax.linearize(lambda w: mean_gradient(program, w, both[1]), both[0])
        return gradient, jax.vmap(along, out_axes=1)(jnp.eye(problem.size))

    # A power of two divides the count, so that no remainder is compiled by itself.
    at_once = min(2 ** int(np.log2(at_once)), count & -count)
    compiled = jitted_once(lambda *both: jax.lax.map(of_one, both, batch_size=at_once))

    def derivatives(parts: list[PyTree], w: np.ndarray) -> list[np.ndarray]:
        work.count(1)
        with float64_on_cpu():
            found = [compiled(w, part) for part in parts]
        return [np.mean(each, axis=0) for each in zip(*found, strict=True)]

    indices = itertools.count(index)
    for multiple in range(1, times + 1):  # in parts of one shape, which is compiled once
        parts = [drawn(problem, (count, size), next(indices)) for _ in range(multiple)]
        of_parts = functools.partial(derivatives, parts)
        yield _by_newton(problem, of_parts, count, multiple * size, ridge)


def _by_newton(
    problem: Problem,
    derivatives: Callable[[np.ndarray], list[np.ndarray]],
    count: int,
    size: int,
    ridge: float,
) -> Fits:
    """From w*. `derivatives` gives each data set's gradient and Hessian, at its own row."""
    truth = problem.model.truth

    def newton_step(w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, hessian = derivatives(w)
        gradient = gradient + ridge * (w - flatten(problem.init))
        hessian = np.nan_to_num(hessian) + ridge * np.eye(problem.size)
        return gradient, -(np.linalg.pinv(hessian) @ np.nan_to_num(gradient)[..., None])[..., 0]

    def size_of(gradient: np.ndarray) -> np.ndarray:
        return np.abs(np.sum(gradient.T * np.linalg.solve(truth.hessian, gradient.T), axis=0))

    w, stride = np.tile(truth.optimum, (count, 1)), np.ones((count, 1))
    gradient, step = newton_step(w)
    at_optimum = gradient - ridge * (w - flatten(problem.init))
    settled = _SETTLED * np.trace(np.linalg.solve(truth.hessian, truth.gradient_covariance)) / size
    for _ in range(_ITERATIONS):
        if problem.model.quadratic or np.all(size_of(gradient) <= settled):
            return Fits(w + step, at_optimum)
        trial = w + stride * step
        tried = (trial, *newton_step(trial))
        is_better = (size_of(tried[1]) <= size_of(gradient))[:, None]
        w, gradient, step = (
            np.where(is_better, *x) for x in zip(tried, (w, gradient, step), strict=True)
        )
        stride = np.where(is_better, 1, stride / 4)
    raise InputError(f"Some samples of {size:,} examples have no optimum near w*.")
