"""The batch optimum of each run's own examples.

The examples are never stored: each Newton iteration draws them again. The search begins at w*,
which picks the right local optimum and saves iterations, but does not change where it ends.

The search is written once, for either kind of array. On a CPU it runs in NumPy, in float64. On an
accelerator it is compiled, and the host reads one flag after each pass over the examples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from onepass_jax.core.compiling import jitted
from onepass_jax.problems.truth import Truth
from onepass_jax.studies.engine.draws import Draws
from onepass_jax.studies.engine.one_run import Objective

_ITERATIONS = 40
# Stop at a Newton step this small, in squared standard errors. It is then still taken.
_TOLERANCE = 1e-4


class Sums(NamedTuple):
    """Of the loss and its derivatives over some examples. The runs come first."""

    value: Any
    gradient: Any
    hessian: Any

    @classmethod
    def zeros(cls, runs: int, size: int, xp: Any = np) -> "Sums":
        return cls(xp.zeros(runs), xp.zeros((runs, size)), xp.zeros((runs, size, size)))


class _Terms(NamedTuple):
    """What stays fixed during a search."""

    whitener: Any  # W, with WHW' = I for the true H
    noise: Any  # tr H⁻¹G, the size of a Newton decrement that is one standard error
    strength: Any  # of the ridge
    centre: Any
    flat_curvature: Any  # keeps the search off the directions along which the loss is flat
    quadratic: Any
    eps: Any  # of the sums' dtype


class _Search(NamedTuple):
    """Where each run's search stands. The runs come first."""

    points: Any  # the best so far
    sums: Sums  # at those, with the ridge
    stride: Any  # the share of a Newton step to try
    trials: Any  # the points to try next
    searching: Any
    optima: Any  # NaN until found


def add_segment(
    objective: Objective, sums: Sums, at: Any, block: Any, first: Any, last: Any
) -> Sums:
    """Add steps `first` to `last` (excluded) of a block, at each run's flat point in `at`."""
    flat_init, unravel = ravel_pytree(objective.init)
    steps, batch_size, runs = jax.tree.leaves(block)[0].shape[-3:]
    step = jnp.repeat(jnp.arange(steps), batch_size)
    counted = (first <= step) & (step < last)

    def of_one_run(flat: jax.Array, examples: Any) -> Sums:
        def each(function: Any, w: jax.Array) -> jax.Array:
            return jax.vmap(function, in_axes=(None, -1), out_axes=-1)(unravel(w), examples)

        def total(w: jax.Array) -> jax.Array:
            return jnp.sum(jnp.where(counted, each(objective.loss, w), 0))

        if objective.curvature is None:
            return Sums(*jax.value_and_grad(total)(flat), jax.hessian(total)(flat))
        factors = jnp.where(counted, each(objective.curvature, flat), 0)
        penalty = 0 if objective.l2 is None else jnp.sum(counted) * jnp.diag(objective.l2)
        return Sums(*jax.value_and_grad(total)(flat), factors @ factors.T + penalty)

    examples = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-3], -1, runs), block)
    with jax.default_matmul_precision("highest"):
        added = jax.vmap(of_one_run, in_axes=(0, -1))(at.astype(flat_init.dtype), examples)
    return jax.tree.map(jnp.add, sums, added)


def add_block(
    objective: Objective,
    sums: Sums,
    at: Any,
    stretch: Any,
    first: Any,
    last: Any,
    offset: Any,
    length: int,
) -> Sums:
    """`add_segment` at one point for all runs, for the block at `offset` in a stretch."""
    block = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, offset, length, -3), stretch)
    points = jnp.broadcast_to(at, sums.gradient.shape)
    return add_segment(objective, sums, points, block, first - offset, last - offset)


def batch_optimum(
    objective: Objective,
    truth: Truth,
    draws: Draws,
    steps: int,
    *,
    sums: Sums | None = None,
    quadratic: bool = False,
    ridge: tuple[float, np.ndarray] | None = None,
) -> Any:
    """Each run's minimum of the summed loss of its first steps; NaN where it has none.

    Args:
        objective: The loss.
        truth: Gives the start of the search, and the scale on which to judge convergence.
        draws: The examples.
        steps: How many steps of them.
        sums: Their sums at w*, if these are already known.
        quadratic: Whether one Newton step is exact.
        ridge: (ρ, c) adds ρ|w − c|²/2 to the sum.
    """
    dtype = jax.tree.leaves(objective.init)[0].dtype
    strength, centre = ridge or (0.0, 0.0)
    terms = _Terms(
        np.linalg.inv(np.linalg.cholesky(truth.invertible_hessian)),
        np.trace(np.linalg.solve(truth.invertible_hessian, truth.gradient_covariance)),
        strength,
        centre,
        steps * truth.flat_curvature,
        quadratic,
        float(np.finfo(dtype).eps),
    )
    xp, run = (jnp, jitted) if draws.accelerated else (np, _in_numpy)

    def sums_at(points: Any) -> Sums:
        total = Sums.zeros(draws.runs, len(truth.optimum), xp)
        for segment in draws.segments(steps):
            total = jitted(add_segment)(objective, total, points, *segment)
        return total

    start = truth.optimum.astype(dtype).astype(np.float64)
    points = xp.broadcast_to(start, (draws.runs, len(start)))
    search = run(begin_search)(terms, points, sums or sums_at(points))
    for _ in range(_ITERATIONS - 1):
        if quadratic or not search.searching.any():
            break
        search = run(continue_search)(terms, search, sums_at(search.trials))
    return search.optima


def begin_search(terms: _Terms, points: Any, sums: Sums) -> _Search:
    xp, runs = points.__array_namespace__(), len(points)
    sums, unknown = _with_ridge(terms, points, sums), xp.full_like(points, np.nan)
    return _aimed(terms, _Search(points, sums, xp.ones(runs), points, xp.ones(runs, bool), unknown))


def continue_search(terms: _Terms, search: _Search, sums: Sums) -> _Search:
    """Given the sums at the trial points, move to those that are no worse, and aim again."""
    xp = search.points.__array_namespace__()
    old, new = search.sums, _with_ridge(terms, search.trials, sums)
    better = new.value <= old.value + 100 * terms.eps * xp.abs(old.value)

    def chosen(trial: Any, best: Any) -> Any:
        return xp.where(better.reshape(-1, *(1,) * (best.ndim - 1)), trial, best)

    points, sums = jax.tree.map(chosen, (search.trials, new), (search.points, old))
    stride = xp.where(better, 1, search.stride / 4)
    return _aimed(terms, search._replace(points=points, sums=sums, stride=stride))


def _in_numpy(function: Callable[..., _Search]) -> Callable[..., _Search]:
    def run(terms: _Terms, state: Any, sums: Sums) -> _Search:
        with np.errstate(all="ignore"):
            return function(terms, state, Sums(*(np.asarray(x, np.float64) for x in sums)))

    return run


def _with_ridge(terms: _Terms, points: Any, sums: Sums) -> Sums:
    xp, pull = points.__array_namespace__(), points - terms.centre
    return Sums(
        sums.value + terms.strength * xp.sum(pull**2, axis=1) / 2,
        sums.gradient + terms.strength * pull,
        sums.hessian + terms.strength * xp.eye(points.shape[1]) + terms.flat_curvature,
    )


def _aimed(terms: _Terms, search: _Search) -> _Search:
    """End the searches that have settled, and choose the next trial points of the others."""
    xp, points, sums = search.points.__array_namespace__(), search.points, search.sums
    with jax.default_matmul_precision("highest"):
        step, is_minimum = _newton_step(sums, terms.whitener, terms.eps)
        rounding = 4 * terms.eps**2 * xp.einsum("ri,rii->r", points**2, xp.abs(sums.hessian))
    decrement = -xp.sum(sums.gradient * step, axis=1)
    is_small = decrement <= _TOLERANCE * terms.noise + rounding
    settled = search.searching & (terms.quadratic | is_small)
    searching = search.searching & ~settled & xp.isfinite(decrement)
    return search._replace(
        trials=xp.where(searching[:, None], points + search.stride[:, None] * step, points),
        searching=searching,
        optima=xp.where((settled & is_minimum)[:, None], points + step, search.optima),
    )


def _newton_step(sums: Sums, whitener: Any, eps: Any) -> tuple[Any, Any]:
    """A descent step, and whether the Hessian is positive definite beyond its rounding."""
    xp = sums.hessian.__array_namespace__()
    usable = xp.isfinite(sums.hessian).all(axis=(1, 2))
    hessian = xp.where(usable[:, None, None], sums.hessian, 0)
    values, vectors = xp.linalg.eigh(whitener @ hessian @ whitener.T)
    floor = 100 * eps * xp.abs(values).max(axis=1, keepdims=True) + np.finfo(values.dtype).tiny
    along = xp.einsum("rij,ri->rj", vectors, sums.gradient @ whitener.T)
    step = xp.einsum("rij,rj->ri", vectors, along / xp.maximum(xp.abs(values), floor))
    return -step @ whitener, (values > floor).all(axis=1)
