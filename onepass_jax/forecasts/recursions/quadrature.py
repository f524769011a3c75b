"""A coordinate-wise optimiser on Gaussian inputs with a diagonal H, at a cost of O(d).

Given the error u, coordinate j of a batch's gradient is h·q·u + √(hq/b)·s·r. There q is a χ²
number with b degrees of freedom, over b; r is standard normal; and s² is the variance of the
residual that the other coordinates and the noise leave. Gauss's rules integrate over q and r.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from onepass_jax.core.compiling import jitted_once
from onepass_jax.forecasts.closures import coordinatewise, points
from onepass_jax.forecasts.moments import Linearisation, StateMoments
from onepass_jax.forecasts.recursions.approximate import ApproximateRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.problems import Problem
from onepass_jax.problems.models.gaussian import GaussianLeastSquares

# By the most coordinates that they serve: the pairs of points for each array of x, and the nodes
# for (q, r) under each closure. Those differ, so that the closures' gap shows their error too.
_RULE_SIZES = {
    128: (4, [(4, 24), (6, 16)]),
    2000: (2, [(3, 8), (4, 6)]),
    math.inf: (1, [(2, 3), (3, 2)]),
}


class _Rule(NamedTuple):
    """The product of the rules for the state, q and r."""

    state: np.ndarray  # (pairs of points, k)
    chi_square: np.ndarray  # this and the rest: (noise points,)
    normal: np.ndarray
    weights: np.ndarray


class GaussianQuadrature(ApproximateRecursion):
    """The means over x are taken on a few points for each coordinate."""

    runs_paths = True

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        model = problem.model
        is_known = isinstance(model, GaussianLeastSquares) and model.homoscedastic
        return step.coordinatewise and not step.jumps and is_known and model.diagonals is not None

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        assert problem.model.diagonals is not None
        hessian, self._at_optimum = problem.model.diagonals
        super().__init__(problem, step, batch_size, hessian)
        self._random_inputs = not problem.model.additive_noise
        self._rules = [self._rule(each, len(step.sizes)) for each in points.SHAPES]
        self._compiled = jitted_once(functools.partial(_integrals, step))
        nodes = 2 * len(self._rules[0].state) * len(self._rules[0].weights)
        self.work += 20.0 * nodes * problem.size * len(step.sizes) ** 2

    def step_at(self, start: Start, clock: Clock) -> Step:
        h, closure = self.hessian, self.closure_of(start)

        def step(now: StateMoments) -> Linearisation:
            variance = self._at_optimum
            if self._random_inputs:
                shares = h * (now.mean[0] ** 2 + np.abs(now.covariance[0, 0]))
                shares = shares.reshape(-1, self.problem.model.outputs)  # each has its own residual
                variance = variance + h * np.maximum(shares.sum(axis=0) - shares, 0).ravel()
            noise, rule = np.sqrt(variance / self.batch_size), self._rules[closure.which]
            cloud = points.cloud(start.origin + now.mean, now.covariance, closure)
            found = self._compiled(clock, cloud, rule, start.origin[0], h, noise)
            return Linearisation(*map(np.asarray, found))

        return step

    def _rule(self, shape: points.Shape, arrays: int) -> _Rule:
        each, counts = next(x for most, x in _RULE_SIZES.items() if len(self.hessian) <= most)
        pairs, rng = each * arrays, np.random.default_rng(shape.bell_shaped)
        half = points.standardised(shape, np.ones(pairs) / pairs, arrays, rng)
        of_squares, of_normal = counts[not shape.bell_shaped]
        squares = _chi_square_rule(self.batch_size, of_squares)
        normals, weights = _normal_rule(of_normal)
        nodes = itertools.product(
            zip(*squares, strict=True) if self._random_inputs else [(1.0, 1.0)],
            zip(normals, weights / weights.sum(), strict=True),
        )
        columns = np.array([(q, r, of_q * of_r) for (q, of_q), (r, of_r) in nodes]).T
        return _Rule(half, *columns)


def _normal_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Hermite if there are few nodes. Even spacing copes better with a clipped gradient."""
    if count <= 8:
        return np.polynomial.hermite_e.hermegauss(count)
    nodes = np.linspace(-4.2, 4.2, count)
    weights = np.exp(-(nodes**2) / 2)
    return nodes / np.sqrt(weights @ nodes**2 / weights.sum()), weights


def _chi_square_rule(degrees: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Laguerre nodes and weights for χ²/degrees. SciPy's overflow for a large batch."""
    k, shape = np.arange(count), degrees / 2
    nodes, vectors = scipy.linalg.eigh_tridiagonal(2 * k + shape, np.sqrt(k * (k + shape - 1))[1:])
    return nodes / shape, vectors[0] ** 2


def _integrals(
    step: TracedStep,
    clock: Clock,
    cloud: points.Cloud,
    rule: _Rule,
    optimum: jax.Array,
    hessian: jax.Array,
    noise: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean move, its slope, and the covariance of what that slope leaves."""
    x, growth = points.points(cloud, rule.state, jnp.ones(len(rule.state)) / len(rule.state))
    arrays, growths = list(jnp.moveaxis(x, 1, 0)), list(jnp.moveaxis(growth, 1, 0))
    away = x - cloud.centre

    def at_node(q: points.Numbers, r: points.Numbers) -> tuple[jax.Array, jax.Array]:
        gradients = hessian * q * (arrays[0] - optimum) + jnp.sqrt(q) * r * noise
        found = coordinatewise.moves(step, clock, arrays, growths, gradients)
        by_state = [jnp.stack(column).mean(axis=1) for column in found.by_state]
        by_state[0] += jnp.stack(found.by_gradient).mean(axis=1) * hessian * q
        return jnp.stack(found.move, axis=1), jnp.stack(by_state, axis=1)

    each_move, slopes = jax.vmap(at_node)(rule.chi_square, rule.normal)
    weights = rule.weights[:, None, None, None]
    move, slope = jnp.sum(weights * each_move, axis=0).mean(axis=0), jnp.sum(weights * slopes, 0)
    left = each_move - move - jnp.sum(slope * away[:, None], axis=2)
    products = (weights * left)[:, :, :, None] * left[:, :, None]
    return move, slope, jnp.sum(products, axis=(0, 1)) / len(x)
