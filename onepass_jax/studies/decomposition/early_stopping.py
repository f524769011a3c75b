"""A training set, and where a solver stands when it first reaches each of some costs on it."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from onepass_jax import batch
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted
from onepass_jax.core.errors import InputError
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.problems.truth.optimum import Cost, minimise
from onepass_jax.studies.engine import one_run
from onepass_jax.studies.engine.draws import Draws
from onepass_jax.studies.engine.pinning import PinnedBuild, pin_method
from onepass_jax.theory.precision import call_in_float64
from onepass_jax.transforms import read_out

SOLVERS = ("gradient-descent", "conjugate-gradient", "lbfgs", "newton")
_STEPS_AT_ONCE = 1024

Visit = Callable[[np.ndarray, float, int], None]  # the parameters, their cost, the gradients so far


class TrainingSet(NamedTuple):
    """Examples on a leading axis. Their mean loss is a float64 function of the flat parameters."""

    problem: Problem
    rows: Any
    size: int

    @classmethod
    def draw(cls, problem: Problem, key: jax.Array, size: int) -> "TrainingSet":
        rows = jitted(_draw, "size")(problem.sample_block, key, size)
        return cls(problem, jax.tree.map(np.asarray, rows), size)

    def first(self, size: int) -> "TrainingSet":
        return TrainingSet(
            self.problem, jax.tree.map(lambda leaf: leaf[:size], self.rows), int(size)
        )

    def value_and_grad(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        both = call_in_float64(_value_and_grad, flat, *self._arguments())
        return float(both[0]), both[1:]

    def value(self, flat: np.ndarray) -> float:
        return self.value_and_grad(flat)[0]

    def hessian(self, flat: np.ndarray) -> np.ndarray:
        return call_in_float64(_hessian, flat, *self._arguments())

    def optimum(self) -> np.ndarray:
        cost = Cost(self.value, lambda flat: self.value_and_grad(flat)[1], self.hessian)
        try:
            return minimise(cost, flatten(self.problem.optimum))
        except InputError as error:
            raise InputError(
                f"A set of {self.size:,} examples has no optimum: use more. {error}"
            ) from error

    def _arguments(self) -> tuple[Any, Any, Any]:
        return self.problem.loss, self.problem.init, self.rows


class Stop(NamedTuple):
    params: np.ndarray
    gradients: float


class _Finished(Exception):
    pass


def pinned_solver(
    tx: optax.GradientTransformation, problem: Problem, key: jax.Array
) -> PinnedBuild:
    """A transform as it is now, for `stops`."""
    batch = Draws.of(problem, key, 1).batch_shapes()
    return pin_method(lambda: tx, {}, _objective(problem), batch)


def stops(
    solver: str | PinnedBuild, train: TrainingSet, costs: np.ndarray, passes: int, key: jax.Array
) -> list[Stop]:
    """The first iterate at or under each cost; or the last of all, with infinite `gradients`."""
    start = flatten(train.problem.init)
    found = [Stop(start, math.inf)] * len(costs)

    def visit(params: np.ndarray, cost: float, gradients: int) -> None:
        for i, target in enumerate(costs):
            if math.isinf(found[i].gradients):
                found[i] = Stop(params.copy(), gradients if cost <= target else math.inf)
        if cost <= costs.min() or gradients >= passes * train.size or not math.isfinite(cost):
            raise _Finished

    with contextlib.suppress(_Finished):
        visit(start, train.value(start), 0)
        if isinstance(solver, str):
            _run_batch_solver(solver, train, start, passes, visit)
        else:
            _run_transform(solver, train, key, visit)
    return found


def _run_batch_solver(
    name: str, train: TrainingSet, start: np.ndarray, passes: int, visit: Visit
) -> None:
    def report(params: np.ndarray, iteration: batch.Iteration) -> None:
        # The latest gradient has not been used yet.
        visit(params, iteration.cost, (iteration.evaluations - 1) * train.size)

    solve = getattr(batch, name.replace("-", "_"))
    if name == "newton":
        solve = functools.partial(solve, hessian=train.hessian)
    solve(train.value_and_grad, start, max_iterations=passes, tolerance=0, callback=report)


def _run_transform(build: PinnedBuild, train: TrainingSet, key: jax.Array, visit: Visit) -> None:
    params, rows = jax.tree.map(jnp.asarray, (train.problem.init, train.rows))
    carry, done = read_out.start(build().transform, params), 0
    while True:
        goal = done + max(1, done // 10)
        while done < goal:
            count = min(goal - done, _STEPS_AT_ONCE)
            arguments = build, _objective(train.problem), carry, rows, key, done % 2**31, count
            carry = jitted(_steps, "build")(*arguments)
            done += count
        flat = flatten(read_out.estimate_of(carry[1], carry[0]))
        visit(flat, train.value(flat), done)


def _objective(problem: Problem) -> one_run.Objective:
    return one_run.Objective(problem.init, problem.loss, curvature=None, l2=None)


@jax.default_matmul_precision("highest")
def _steps(
    build: PinnedBuild,
    objective: one_run.Objective,
    carry: PyTree,
    rows: PyTree,
    key: jax.Array,
    done: int,
    count: int,
) -> PyTree:
    tx, size = build().transform, len(jax.tree.leaves(rows)[0])
    order = jax.random.randint(jax.random.fold_in(key, done), (_STEPS_AT_ONCE,), 0, size)

    def step(index: jax.Array, carry: Any) -> Any:
        one_example = jax.tree.map(lambda leaf: leaf[order[index]][None], rows)
        return one_run.step(tx, objective, carry[0], carry[1], one_example)

    return jax.lax.fori_loop(0, count, step, carry)


@jax.default_matmul_precision("highest")  # as in a study: a GPU or TPU would keep three digits
def _draw(sample_block: Any, key: jax.Array, size: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), sample_block(key, (size,)))


def _mean_loss(flat: jax.Array, loss: Any, like: Any, rows: Any) -> jax.Array:
    return jnp.mean(jax.vmap(loss, in_axes=(None, 0))(ravel_pytree(like)[1](flat), rows))


def _value_and_grad(*arguments: Any) -> jax.Array:
    return jnp.hstack(jax.value_and_grad(_mean_loss)(*arguments))


def _hessian(*arguments: Any) -> jax.Array:
    return jax.hessian(_mean_loss)(*arguments)
