"""Any optimiser on any smooth loss: a mean over fixed batches, each at two points."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.closures import coordinatewise, differences, points, probing
from onepass_jax.forecasts.closures.batches import Batches, BatchPicker, each_example, mean_gradient
from onepass_jax.forecasts.moments import Linearisation, StateMoments
from onepass_jax.forecasts.recursions.approximate import ApproximateRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.step import Clock, StepInputs, TracedStep
from onepass_jax.problems import Problem
from onepass_jax.problems.models.base import refuse_flat_directions
from onepass_jax.programs.program import Program
from onepass_jax.theory.derivatives import count_rows
from onepass_jax.theory.precision import float64_on_cpu

_BATCHES = 2048  # with their weights calibrated, means over so many are within a few per cent
_BATCHES_WITH_CURVATURE = 256  # such a step is nearly linear, and a batch's H and G are made exact
_TIMES_FOR_A_JUMP = 4  # as many batches, since only those near the jump tell its slope
_RESOLUTION = 1e-4  # times tr V: several times the error of the optimum of a pool of batches
_MOST_NUMBERS = 2**27  # in the derivatives of a step on all the batches
# Derivatives that are taken at once. If so few stay in the cache, a step is three times as fast.
_IN_CACHE, _FEWEST_POINTS = 2**17, 16


class _Nodes(NamedTuple):
    """Where the step is evaluated."""

    batches: Batches
    state: np.ndarray  # ξ for each batch
    numbers: np.ndarray  # from which each batch gets random keys of its own


class SampledBatches(ApproximateRecursion):
    """The last resort: it needs nothing of the problem but its examples, w*, H and G."""

    runs_paths = True

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        return problem.source.sequence is None and not problem.model.has_corner

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        state, curvature = sum(step.sizes), problem.model.curvature
        self._count = 2 * max(
            _BATCHES // max(2, batch_size // 8), 12 * problem.size, 2 * state, 128
        )
        if step.curvature:
            self._count = max(_BATCHES_WITH_CURVATURE, 24 * problem.size, 4 * state)
        rows = problem.source.rows
        if rows is not None and batch_size == 1 and not (step.coordinatewise or step.reads_batch):
            # A norm ties rare columns to all the others, which takes more rows to get right.
            self._count = max(self._count, min(4 * _BATCHES, count_rows(rows) // 2 * 2))
        is_fast = step.coordinatewise and curvature is not None
        numbers = self._count * (batch_size * problem.example_size + state)
        numbers *= len(step.sizes) + 1 if is_fast else state
        if numbers > _MOST_NUMBERS:
            raise InputError(
                f"With {state:,} numbers of state and batches of {batch_size:,}, this forecast is "
                "too large. Many parameters need a diagonal H and a coordinate-wise optimiser, "
                "and large batches a linear optimiser or Gaussian inputs."
            )
        if step.jumps:
            times = min(_TIMES_FOR_A_JUMP, _MOST_NUMBERS // numbers)
            self._count, numbers = times * self._count, times * numbers
        refuse_flat_directions(problem.model)
        work = 50.0 * numbers + 8.0 * self._count * state**2
        super().__init__(problem, step, batch_size, work=work)
        self.resolution = 0.0 if step.affine else _RESOLUTION * problem.efficient_limit
        self._picker, self._factor = BatchPicker(problem, batch_size), None
        if is_fast and curvature is not None:
            example, self._l2 = problem.source.example_shapes(), curvature.l2
            self._factor = Program.of(curvature.factor, np.zeros(problem.size), example).only([0])
        self._compiled = self.jitted(self._by_coordinate if is_fast else self._in_full)
        self._samples: dict[int, _Nodes] = {}

    def step_at(self, start: Start, clock: Clock) -> Step:
        closure = self.closure_of(start)
        nodes, truth = self._sample(closure.which), self.problem.model.truth
        jumps, has_loop = self.traced.jumps, self.traced.has_loop

        def step(now: StateMoments) -> Linearisation:
            mean, widths = now.mean, None
            if jumps or has_loop:
                point, h = self.traced.point, truth.hessian
                risk = np.sum(h * (now.covariance + np.outer(mean, mean))[point, point])
                noise = np.diag(truth.gradient_covariance + h * abs(risk)) / self.batch_size
                widths = differences.widths(
                    start.origin, now, closure, point, noise, np.diag(h), jumps
                )
                mean = differences.resolved(mean, widths, closure) if jumps else mean
            cloud = points.cloud(start.origin + mean, now.covariance, closure)
            found = self._compiled(clock, cloud, nodes, closure.held, widths)
            move, slope, left = map(np.asarray, found)
            return Linearisation(move + slope @ (now.mean - mean), slope, left)

        return step

    def example_batches(self) -> probing.ExampleBatches:
        apart = self._count // probing.STREAMS
        examples = self._sample(0).batches.examples
        batches = jax.tree.map(lambda leaf: np.array(leaf)[::apart][: probing.STREAMS], examples)
        variances = np.diag(self.problem.efficient_covariance) / self.problem.size
        return probing.ExampleBatches(
            batches, self._picker.gradients_of(batches), np.sqrt(variances)
        )

    def _sample(self, which: int) -> _Nodes:
        if which not in self._samples:
            count, jumps = self._count, self.traced.jumps
            batches, rng = self._picker.pick(count, which), np.random.default_rng(which)
            if jumps:  # a correction would give a sign to an entry of the gradient that is 0
                same = np.eye(self.problem.size)
                batches = batches._replace(shift=0 * batches.shift, mix=same, stretch=same)
            # A batch and its mirror image share their points, so that they cancel exactly.
            copies = 2 if self.problem.model.gaussian else 1
            weights = copies * batches.weights[: count // copies]
            # Points near ±1 would leave none at a jump, so there the paths alone check the shape.
            shape = points.SHAPES[0 if jumps else which]
            state = points.standardised(shape, weights, sum(self.traced.sizes), rng)
            numbers = np.tile(np.arange(len(state)), copies)
            with float64_on_cpu():
                nodes = _Nodes(batches, np.tile(state, (copies, 1)), numbers)
                self._samples[which] = jax.device_put(nodes)
        return self._samples[which]

    def _gradients(
        self, x: jax.Array, examples: PyTree, batches: Batches
    ) -> tuple[jax.Array, jax.Array]:
        """At each point, on its own batch; and where the loss was evaluated for it."""
        w = batches.optimum + (x[:, self.traced.point] - batches.optimum) @ batches.stretch.T
        raw = jax.vmap(functools.partial(mean_gradient, self._picker.gradient))(w, examples)
        return (raw - batches.shift) @ batches.mix.T, w

    def _in_full(
        self,
        clock: Clock,
        cloud: points.Cloud,
        sample: _Nodes,
        held: Sequence[PyTree],
        widths: jax.Array | None,
    ) -> tuple[jax.Array, ...]:
        """Every batch meets each of the `held` states, so that no chance ties the two."""
        step, batches, states = self.traced, sample.batches, len(held[0]) if held else 1
        (x, growth), size = points.points(cloud, sample.state, batches.weights), sum(step.sizes)
        weights, antithetic = jnp.tile(batches.weights, 2) / 2, jnp.arange(len(x)) >= len(x) // 2

        def move(held: PyTree, one: jax.Array, gradient: jax.Array, *drawn: PyTree) -> jax.Array:
            batch, number, is_antithetic = drawn
            given = StepInputs(batch, step.with_own_keys(held, number), is_antithetic)
            return jnp.concatenate(step.move(clock, step.split(one), gradient, given))

        def add_part(total: jax.Array, part: PyTree) -> tuple[jax.Array, jax.Array]:
            weights, (x, growth, examples, *drawn) = part

            def mean_move(nudge: jax.Array) -> tuple[jax.Array, jax.Array]:
                at = x + growth * nudge
                arguments = at, self._gradients(at, examples, batches)[0], examples, *drawn

                def at_each_point(state: PyTree) -> jax.Array:
                    return jax.vmap(functools.partial(move, state))(*arguments)

                each = jax.vmap(at_each_point, axis_size=states, out_axes=1)(held)
                return weights @ each.mean(axis=1), each

            if widths is None:
                slope, each = jax.jacfwd(mean_move, has_aux=True)(jnp.zeros(size))
            else:
                slope, each = differences.central(mean_move, widths)
            return total + slope, each

        nodes = x, growth, *_twice((batches.examples, sample.numbers)), antithetic
        parts = _in_parts(weights, nodes, max(_FEWEST_POINTS, _IN_CACHE // (states * size**2)))
        slope, each = jax.lax.scan(add_part, jnp.zeros((size, size)), parts)
        each, away = each.reshape(-1, size)[: len(x) * states], x - cloud.centre
        return _linearised(each, slope, away.repeat(states, 0), weights.repeat(states) / states)

    def _by_coordinate(
        self,
        clock: Clock,
        cloud: points.Cloud,
        sample: _Nodes,
        held: Sequence[PyTree],
        widths: jax.Array | None,
    ) -> tuple[jax.Array, ...]:
        """For a linear model, whose examples have the Hessians vv' + diag(l2)."""
        assert self._factor is not None
        step, size, batches = self.traced, self.problem.size, sample.batches
        x, growth = points.points(cloud, sample.state, batches.weights)
        weights, examples = jnp.tile(batches.weights, 2) / 2, _twice(batches.examples)
        gradients, w = self._gradients(x, examples, batches)
        v = jax.vmap(functools.partial(each_example, self._factor))(w, examples)
        by_array = None if widths is None else step.split(widths)
        if by_array is not None:
            # An entry of the gradient is a residual times an input, so its width is that input's.
            h = np.diag(self.problem.model.truth.hessian)
            by_array.append(by_array[0] * jnp.sqrt(h * (jnp.mean(v**2, axis=1) + 1e-3 * h)))
        arrays, growths = step.split(x), step.split(growth)
        found = coordinatewise.moves(step, clock, arrays, growths, gradients, by_array)

        mixed, l2, rows = v @ batches.mix.T, self._l2, []
        for i, by_gradient in enumerate(found.by_gradient):
            weighted = (weights[:, None] * by_gradient)[:, None] * mixed
            through_loss = weighted.reshape(-1, size).T @ v.reshape(-1, size) / v.shape[1]
            if l2 is not None:
                through_loss += (weights @ by_gradient)[:, None] * batches.mix * np.array(l2)
            rows.append([jnp.diag(weights @ column[i]) for column in found.by_state])
            rows[-1][step.point.start // size] += through_loss @ batches.stretch
        return _linearised(jnp.hstack(found.move), jnp.block(rows), x - cloud.centre, weights)


def _twice(tree: PyTree) -> PyTree:
    """For the points ξ, and again for the points −ξ."""
    return jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), tree)


def _in_parts(weights: jax.Array, nodes: PyTree, most: int) -> tuple[jax.Array, PyTree]:
    """Equal parts of at most so many points. Repeats of no weight fill up the last ones."""
    count, parts = len(weights), math.ceil(len(weights) / most)
    places = np.arange(parts * math.ceil(count / parts)).reshape(parts, -1)
    weights, nodes = jax.tree.map(lambda leaf: leaf[places % count], (weights, nodes))
    return weights * (places < count), nodes


def _linearised(
    each: jax.Array, slope: jax.Array, away: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean move, its slope, and the covariance of what that slope leaves."""
    move = weights @ each
    left = each - move - away @ slope.T
    return move, slope, (left.T * weights) @ left
