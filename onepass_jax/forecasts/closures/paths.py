"""A few hundred short runs of the traced step, which check a recursion and may start it.

Their length is set by their cost and never by the horizon. They share no code with the study
engine, and their examples are not a study's.
"""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted_briefly, jitted_once
from onepass_jax.forecasts.closures import fits
from onepass_jax.forecasts.closures.batches import mean_gradient
from onepass_jax.forecasts.closures.examples import drawn
from onepass_jax.forecasts.moments import Errors
from onepass_jax.forecasts.trace.step import Clock, StepInputs, TracedStep
from onepass_jax.problems import Problem
from onepass_jax.programs.program import gradient_program
from onepass_jax.theory import work
from onepass_jax.theory.precision import float64_on_cpu

_MOST_PATHS = 768  # the mean of one squared normal number is then within 5%
_LONGEST = 4096  # steps: four times what Adam's second moments remember
_VARIANCE = 1e-3  # that is aimed at, of the mean of the paths' errors, relatively
# Where that costs too much, there are only as many paths as that takes. Then they get shorter, then
# fewer, and then shorter again.
_SHORT, _FEWEST_PATHS, _SHORTEST = 1024, 32, 256
_WORK, _WORK_WITH_CURVATURE = 2e9, 1e10  # operations, of which a core does about 10⁹ a second
_WORK_OF_A_DRAW = 10
_TIMES_AS_LONG = 4  # at a second attempt, if their cost has cut them short
_STEPS_FOR_CURVATURE = 100  # for each parameter; an estimate's bias is then about 1%
_NUMBERS_AT_ONCE = 2**21  # of examples
_FIRST_INDEX = 2**20  # of the problem's samples, beyond those from which its truth is estimated


class Ensemble(NamedTuple):
    """Where the paths stand. Each array but the clock's has the paths first."""

    clock: Clock
    x: np.ndarray
    held: Sequence[PyTree]
    gradients: np.ndarray  # the sum of the batches' gradients at w*, which follows a path's luck
    batches: int  # in that sum


class Record(NamedTuple):
    """What the paths measured at some increasing steps."""

    steps: np.ndarray
    squares: np.ndarray  # (2, steps, paths): |u|² and u'Hu/2, less the luck of the draws
    squared_bias: np.ndarray
    ensembles: dict[int, Ensemble]  # at the steps that were to be kept

    @property
    def errors(self) -> Errors:
        squared_error, risk = self.squares.mean(axis=2)
        bias = np.minimum(self.squared_bias, squared_error)
        return Errors(bias, squared_error - bias, risk)

    @property
    def stderr(self) -> np.ndarray:
        """Relative, and the larger of the two errors'."""
        with np.errstate(all="ignore"):
            spread = self.squares.std(axis=2) / (self.squares.mean(axis=2) + 1e-300)
        spread = np.nan_to_num(spread, nan=np.inf, posinf=np.inf)
        return spread.max(axis=0) / np.sqrt(self.squares.shape[2])


class Paths:
    """Runs an optimiser's traced step on a problem's own examples, in float64.

    Args:
        problem: A snapshot.
        step: The optimiser's.
        batch_size: The examples in a step.
        hessian: H, or its diagonal.

    Attributes:
        count: How many paths there are.
        length: The most steps that they take.
        work: About how many operations that is.
    """

    def __init__(
        self, problem: Problem, step: TracedStep, batch_size: int, hessian: np.ndarray
    ) -> None:
        self._problem, self._step, self._batch_size, self._h = problem, step, batch_size, hessian
        example = problem.source.example_shapes()
        self._gradient = gradient_program(problem.loss, problem.init, example)
        of_example = 2 * self._gradient.work + _WORK_OF_A_DRAW * problem.example_size
        each = step.update.only([*step.random, *step.held]).work + batch_size * of_example
        affordable = (_WORK_WITH_CURVATURE if step.curvature else _WORK) / each
        h = np.abs(hessian if hessian.ndim == 1 else np.linalg.eigvals(hessian))
        dimension = min(x.sum() ** 2 / np.sum(x**2) for x in (h, 1 / h))  # of the two errors
        enough = np.clip(2 / (dimension * _VARIANCE), _FEWEST_PATHS, _MOST_PATHS)
        length = np.clip(affordable / enough, _SHORT, _LONGEST)
        if step.curvature:
            length = max(_LONGEST, _STEPS_FOR_CURVATURE * problem.size // batch_size)
        # Most steps with curvature are nearly efficient, and their luck is taken out.
        most = -(-enough // 32) * 32 if step.curvature else _MOST_PATHS
        self.count = int(np.clip(affordable / length // 32 * 32, _FEWEST_PATHS, most))
        if not step.curvature:
            length = np.clip(affordable / self.count, _SHORTEST, length)
        self.length, self.work = int(length), each * self.count * length
        numbers = self.count * batch_size * problem.example_size
        self._block = int(np.clip(_NUMBERS_AT_ONCE // numbers, 1, _SHORTEST))
        self._compiled = jitted_once(self._take_steps)
        start_of_each = jax.vmap(self._start_of_one, in_axes=(None, 0, 0))
        self._compiled_start = jitted_briefly(start_of_each, optimised=False)

    def longer(self) -> "Paths":
        """The same paths at a greater cost, or themselves if they have their full length."""
        if self.length >= _LONGEST:
            return self
        found = copy.copy(self)
        found.length = min(_TIMES_AS_LONG * self.length, _LONGEST)
        found.work = self.work * found.length / self.length
        return found

    def first(self, clock: Clock, x: np.ndarray) -> Ensemble:
        """Before the first step. `x` is where a run begins that has no warm start."""
        step, size = self._step, self._step.warm_start * self._batch_size
        x, held = np.tile(x.ravel(), (self.count, 1)), []
        params, gradients = x[:, step.point], np.zeros((self.count, self._problem.size))
        if size:
            params, gradients = fits.first_fits(self._problem, self.count, size, _FIRST_INDEX - 1)
        if size or step.held:
            with float64_on_cpu():
                x, held = self._compiled_start(clock, params, np.arange(self.count))
        return Ensemble(clock, np.asarray(x), held, gradients * step.warm_start, step.warm_start)

    def anew(self, clock: Clock, x: np.ndarray, held: Sequence[PyTree]) -> Ensemble:
        """From other points, at another time."""
        return Ensemble(clock, x, held, np.zeros((self.count, self._problem.size)), 0)

    def run(self, now: Ensemble, steps: np.ndarray, kept: Collection[int] = ()) -> Record:
        """Take the paths through these increasing numbers of steps, which are positive."""
        squares, biases, ensembles, taken = [], [], {}, 0
        for stop in steps.tolist():
            while taken < stop:
                block, first = divmod(taken, self._block)
                if not first:
                    examples = self._examples(block)
                last = min(self._block, first + stop - taken)
                with float64_on_cpu():
                    clock, x, held, gradients, estimates = self._compiled(
                        now[:4], examples, first, last
                    )
                now = Ensemble(clock, x, held, gradients, now.batches + last - first)
                taken += last - first
                work.count(last - first)
            with np.errstate(all="ignore"):
                u = np.asarray(estimates) - self._problem.model.optimum
                squares.append(self._controlled(u, now))
                biases.append(np.sum(u.mean(axis=0) ** 2 - u.var(axis=0) / (self.count - 1)))
            if stop in kept:
                ensembles[stop] = now
        return Record(steps, np.stack(squares, axis=1), np.maximum(biases, 0), ensembles)

    def many_estimates(self, before: Ensemble, steps: int, least: int) -> np.ndarray:
        """Of at least so many runs of a few steps, which the paths take again on other examples."""
        found, now, examples = [], before[:4], functools.lru_cache(1)(self._examples)
        for step in range(-(-least // self.count) * steps):
            block, first = divmod(step, self._block)
            batches = examples(block)
            with float64_on_cpu():
                *now, estimates = self._compiled(tuple(now), batches, first, first + 1)
            if (step + 1) % steps == 0:
                found.append(np.asarray(estimates))
                now = before[:4]
        return np.concatenate(found)

    def _examples(self, block: int) -> PyTree:
        shape = self._block, self.count, self._batch_size
        return jax.device_put(drawn(self._problem, shape, _FIRST_INDEX + block))

    def _squares(self, u: np.ndarray) -> np.ndarray:
        pulls = u * self._h if self._h.ndim == 1 else u @ self._h
        return np.stack([np.sum(u**2, axis=1), np.sum(u * pulls, axis=1) / 2])

    def _controlled(self, u: np.ndarray, now: Ensemble) -> np.ndarray:
        """An efficient error is nearly H⁻¹ times the mean gradient, whose mean square is known."""
        squares, sums = self._squares(u), np.asarray(now.gradients)
        lucky = sums / self._h if self._h.ndim == 1 else np.linalg.solve(self._h, sums.T).T
        control = self._squares(lucky) - now.batches / self._batch_size * self._limits[:, None]
        centred = control - control.mean(axis=1, keepdims=True)
        share = np.sum(squares * centred, axis=1) / (np.sum(centred**2, axis=1) + 1e-300)
        found = squares - np.maximum(share, 0)[:, None] * control
        return np.where(found.mean(axis=1, keepdims=True) > 0, found, squares)

    @functools.cached_property
    def _limits(self) -> np.ndarray:
        """tr V and tr HV/2."""
        problem, diagonals = self._problem, self._problem.model.diagonals
        if self._h.ndim == 1 and diagonals is not None:
            return np.array([problem.efficient_limit, np.sum(diagonals[1] / self._h) / 2])
        risk = np.sum(self._h * problem.efficient_covariance) / 2
        return np.array([problem.efficient_limit, risk])

    def _start_of_one(self, clock: Clock, params: jax.Array, number: jax.Array) -> PyTree:
        step = self._step
        return step.start(clock, params), step.with_own_keys(step.first_held(clock, params), number)

    def _take_steps(self, now: PyTree, examples: PyTree, first: int, last: int) -> PyTree:
        """The steps `first` to `last` (excluded) of a block, and the estimates after them."""
        step, optimum = self._step, jnp.array(self._problem.model.optimum.copy())

        def of_one(clock: Clock, path: PyTree, batch: PyTree) -> PyTree:
            arrays, held, gradients = path
            gradient = mean_gradient(self._gradient, jnp.concatenate(arrays)[step.point], batch)
            moved = step.advance(clock, arrays, gradient, StepInputs(batch, held), step.held)
            return *moved, gradients + mean_gradient(self._gradient, optimum, batch)

        def turn(index: jax.Array, carry: PyTree) -> PyTree:
            batches = jax.tree.map(lambda leaf: leaf[index], examples)
            return step.tick(carry[0]), jax.vmap(of_one, (None, 0, 0))(carry[0], carry[1], batches)

        clock, x, held, gradients = now
        carry = clock, (step.split(x), list(held), gradients)
        clock, (arrays, held, gradients) = jax.lax.fori_loop(first, last, turn, carry)
        estimates = jax.vmap(step.estimate, (None, 0))(clock, arrays)
        return clock, jnp.concatenate(arrays, axis=1), held, gradients, estimates
