"""A step that jumps, or whose Jacobian is costly, on Gaussian data: its slopes are regressions.

By Stein's lemma, the slope through the gradient is the step's regression on it, which needs no
derivative. The slope along the state is found by nudging each point in a random direction.

Where H is diagonal, and the step is the same when a row or a column of the parameters changes its
sign, as for signs, norms and Muon, no slope leads from one coordinate to another. The cost is O(d).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.closures import coordinatewise, differences, points
from onepass_jax.forecasts.closures.batches import mean_gradient
from onepass_jax.forecasts.moments import Linearisation, StateMoments
from onepass_jax.forecasts.recursions.approximate import ApproximateRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.forecasts.trace.symmetry import ignores_signs
from onepass_jax.problems import Problem
from onepass_jax.problems.models.gaussian import GaussianLeastSquares
from onepass_jax.programs.program import gradient_program
from onepass_jax.theory.precision import float64_on_cpu

# Pairs of points, times the operations in a step. Each coordinate's slope is then within a few per
# cent, and their mean within one.
_WORK_OF_POINTS = 2**20
_FEWEST_PAIRS, _MOST_PAIRS = 128, 2**13
_PAIRS_FOR_A_MATRIX = 256  # for each parameter; a regression's error is then a tenth of its size
_MOST_NUMBERS = 2**25  # in the points' examples: 256 MiB
_MOST_LASTING = 0.98  # a correlation from step to step: that of a cube of a momentum of 0.993
_COSTLY = 2000  # operations in a step's whole Jacobian; with fewer, derivatives are sharper


class _Nodes(NamedTuple):
    """Where the step is evaluated. The second half of the points mirrors the first."""

    examples: PyTree
    state: np.ndarray  # ξ for each pair, in the layout
    signs: np.ndarray  # (points, d)


class _Gradient(NamedTuple):
    """What is known of the gradient. Each is a vector over the coordinates."""

    optimum: np.ndarray
    error: np.ndarray  # Eu
    resolved: np.ndarray  # the part of that which the points can see
    variance: np.ndarray  # of the noise
    louder: np.ndarray  # times the noise at w*, which stands in for that of the unresolved error


class StatisticalLinearisation(ApproximateRecursion):
    """The means are taken on points that each have a batch of their own."""

    runs_paths = True

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        model = problem.model
        if not (isinstance(model, GaussianLeastSquares) and model.homoscedastic):
            return False
        is_aligned = step.point.start == 0 and set(step.sizes) == {problem.size}
        if step.reads_batch or step.held or not is_aligned or not model.efficient_limit:
            return False
        if model.diagonals is not None and not model.diagonals[1].all():
            return False
        is_costly = step.update.only(step.random).work * sum(step.sizes) > _COSTLY
        return step.jumps or (is_costly and not step.coordinatewise)

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        in_blocks = problem.model.diagonals is not None and (
            step.coordinatewise or ignores_signs(step, np.shape(problem.init))
        )
        of_step, numbers = step.update.only(step.random).work, batch_size * problem.example_size
        pairs = np.clip(_WORK_OF_POINTS / (of_step + numbers), _FEWEST_PAIRS, _MOST_PAIRS)
        self._pairs = int(max(pairs, 0 if in_blocks else _PAIRS_FOR_A_MATRIX * problem.size))
        if 2 * self._pairs * numbers > _MOST_NUMBERS:
            raise InputError(
                f"With {problem.size:,} parameters and batches of {batch_size:,}, the forecast of "
                "a step that jumps or mixes its entries is too large. Use fewer, or op.study."
            )
        exact, arrays = problem.model.affine_gradient(diagonal=in_blocks), len(step.sizes)
        assert exact is not None
        of_products = 4 * arrays**2 * problem.size ** (1 if in_blocks else 2)
        work = 2.0 * self._pairs * ((2 * arrays + 1) * of_step + 10 * numbers + of_products)
        super().__init__(problem, step, batch_size, exact.hessian, work)
        example, self._noise = problem.source.example_shapes(), exact.noise
        self._gradient = gradient_program(problem.loss, problem.init, example)
        self._nodes = [self._draw(which) for which in range(len(points.SHAPES))]
        self._compiled = self.jitted(self._linearised)

    def step_at(self, start: Start, clock: Clock) -> Step:
        closure, point, h = self.closure_of(start), self.traced.point, self.hessian
        own = 0 if self.blocked else point  # where the parameters are in the layout

        def diagonal(matrix: np.ndarray) -> np.ndarray:
            return np.abs(matrix if self.blocked else np.diag(matrix))

        def noise_at(error: np.ndarray, covariance: np.ndarray) -> np.ndarray:
            return diagonal(self._noise(error, covariance)) / self.batch_size

        def step(now: StateMoments) -> Linearisation:
            error, covariance = now.mean[own], now.covariance[own, own]
            noise = noise_at(error, covariance)
            widths = differences.widths(start.origin, now, closure, point, noise, diagonal(h))
            together = 0 if self.blocked and self.traced.coordinatewise else len(h)
            mean = differences.resolved(now.mean, widths, closure, together)
            unseen, least = (
                noise - noise_at(mean[own], covariance),
                noise_at(0 * error, 0 * covariance),
            )
            shares = unseen / least if self.blocked else unseen.sum() / least.sum()
            louder = np.sqrt(np.maximum(1 + shares, 0)) - 1
            gradient = _Gradient(start.origin[own], error, mean[own].copy(), noise, louder)
            # The gradient is taken care of apart, so the parameters' own nudges can be small.
            mean[own], widths[own] = now.mean[own], 1e-3 * widths[own]
            cloud = points.cloud(start.origin + mean, now.covariance, closure)
            found = self._compiled(clock, cloud, self._nodes[closure.which], gradient, widths)
            move, slope, left = map(np.asarray, found)
            return Linearisation(move + moments.times_vector(slope, now.mean - mean), slope, left)

        return step

    def _draw(self, which: int) -> _Nodes:
        """Points near ±1 would leave none at a jump, so both closures take normal ones."""
        problem, pairs, rng = self.problem, self._pairs, np.random.default_rng(which)
        examples = problem.examples(pairs * self.batch_size, which)
        examples = jax.tree.map(lambda leaf: np.array(leaf, np.float64), examples)

        def batched(*halves: np.ndarray) -> np.ndarray:
            return np.concatenate(halves).reshape(2 * pairs, self.batch_size, *halves[0].shape[1:])

        examples = jax.tree.map(batched, examples, problem.model.mirrored(examples))
        flips, signs = rng.choice([-1.0, 1.0], (2, pairs, problem.size))
        size = len(self.traced.sizes) * (1 if self.blocked else problem.size)
        state = points.standardised(points.SHAPES[0], np.full(pairs, 1 / pairs), size, rng)
        if self.blocked:  # each coordinate takes the points in an order of its own
            orders = rng.permuted(np.tile(np.arange(pairs), (problem.size, 1)), axis=1).T
            state = np.moveaxis(state[orders], -1, 1) * flips[:, None]
        with float64_on_cpu():
            return jax.device_put(_Nodes(examples, state, np.concatenate([signs, -signs])))

    def _linearised(
        self, clock: Clock, cloud: points.Cloud, nodes: _Nodes, known: _Gradient, widths: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The mean move, its slope, and the covariance of what that slope leaves."""
        x, growth = points.points(cloud, nodes.state, jnp.full(self._pairs, 1 / self._pairs))
        away, by_array = x - cloud.centre, widths.reshape(len(self.traced.sizes), -1)
        g = self._gradients(nodes.examples, known, away)
        nudges = [width * nodes.signs for width in (*by_array, by_array[0])]
        arrays, growths = self._arrays(x), self._arrays(growth)
        found = coordinatewise.moves(self.traced, clock, arrays, growths, g, nudges)
        each = jnp.stack(found.move, axis=1).reshape(x.shape)
        if self.blocked:
            direct = jnp.stack([jnp.stack(by).mean(axis=1) for by in found.by_state], axis=1)
        else:
            changes = [
                jnp.hstack(by) * jnp.tile(nudge, len(by))
                for by, nudge in zip(found.by_state, nudges, strict=False)
            ]
            direct = jnp.hstack(list(map(_regression, changes, nudges)))

        def less_direct(moves: jax.Array, at: jax.Array) -> jax.Array:
            return _centred(moves) - moments.times_vector(direct, _centred(at))

        if self.blocked:
            by_gradient = jnp.mean(less_direct(each, x) * _centred(g)[:, None], axis=0) / _variance(
                g
            )
            slope = direct.at[:, 0].add(by_gradient * self.hessian)
        else:
            by_gradient = _regression(less_direct(each, x), _centred(g))
            slope = direct.at[:, self.traced.point].add(by_gradient @ self.hessian)

        def through(gradients: jax.Array) -> jax.Array:
            return by_gradient * gradients[:, None] if self.blocked else gradients @ by_gradient.T

        # What is not linear in a momentum lasts for some steps, and so adds up to more than noise
        # that is new at each. A second step, on a neighbour's batch, shows how long it lasts.
        shifted = jax.tree.map(functools.partial(_rolled, self._pairs), nodes.examples)
        next_g = self._gradients(shifted, known, _centred(x + each))
        moves = jax.vmap(self.traced.move, (None, 0, 0))(clock, self._arrays(x + each), next_g)
        first = less_direct(each, x) - through(_centred(g))
        second = less_direct(jnp.stack(moves, axis=1).reshape(x.shape), x + each) - through(
            _centred(next_g)
        )
        lasting = (
            jnp.mean(first * second, axis=0)
            / jnp.sqrt(_variance(first))
            / jnp.sqrt(_variance(second))
        )
        lasting = jnp.clip(lasting, -_MOST_LASTING, _MOST_LASTING)
        left = _centred(each) - moments.times_vector(slope, away)
        left += (jnp.sqrt((1 + lasting) / (1 - lasting)) - 1) * first

        missed = through(self._pull(known.error) - g.mean(axis=0, keepdims=True))[0]
        noise = jnp.sum(left[:, :, None] * left[:, None], axis=0) if self.blocked else left.T @ left
        return each.mean(axis=0) + missed, slope, noise / len(left)

    def _gradients(self, examples: PyTree, known: _Gradient, away: jax.Array) -> jax.Array:
        """At each point, scaled so that their noise has its exact size."""
        u, of_one = (
            known.resolved + self._arrays(away)[0],
            functools.partial(mean_gradient, self._gradient),
        )
        g = jax.vmap(of_one)(known.optimum + u, examples)
        g += known.louder * jax.vmap(of_one, (None, 0))(known.optimum, examples)
        sampled = _variance(g - self._pull(u))
        shares = known.variance / sampled
        return g * jnp.sqrt(shares if self.blocked else known.variance.sum() / sampled.sum())

    def _pull(self, errors: jax.Array | np.ndarray) -> jax.Array:
        return jnp.multiply(errors, self.hessian) if self.blocked else jnp.dot(errors, self.hessian)

    def _arrays(self, x: jax.Array) -> list[jax.Array]:
        """From points in either layout to a list of arrays of shape (points, d)."""
        return self.traced.split(x.reshape(len(x), -1))


def _centred(values: jax.Array) -> jax.Array:
    return values - values.mean(axis=0)


def _rolled(pairs: int, values: jax.Array) -> jax.Array:
    """Each half by one place, so that the second still mirrors the first."""
    return jnp.roll(values.reshape(2, pairs, -1), 1, axis=1).reshape(values.shape)


def _variance(values: jax.Array) -> jax.Array:
    return jnp.var(values, axis=0) + 1e-300


def _regression(values: jax.Array, inputs: jax.Array) -> jax.Array:
    """The matrix M with values ≈ inputs·M', where the inputs' columns may have any units."""
    unit = jnp.abs(inputs).max(axis=0) + 1e-300
    scaled = inputs / unit
    gram = scaled.T @ scaled + 1e-12 * jnp.eye(len(unit))
    return jnp.linalg.solve(gram, scaled.T @ values).T / unit
