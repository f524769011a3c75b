"""Block proximal Newton, as pure functions that run on NumPy and on JAX arrays.

Past rows are summed up in a quadratic, except for the few whose loss is least like one over the
range in which θ may still move. Those are held. From time to time the quadratic, the held rows and
the penalty are minimised together, and the held rows that have become easy are folded in too.

Held rows are `DenseRows`, in which JAX's empty places are all zeros. θ has the shape
(columns, outputs), and an intercept is a column of ones. Costs are sums over rows.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Generic, NamedTuple

import numpy as np

from onepass_jax.core.arrays import Array, PyTree
from onepass_jax.linear.common.hardness import folded_curvature, hardness, reach, with_pull
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import DenseRows
from onepass_jax.linear.common.serialiser import StoredAs

SKETCH = 7  # random draws from the covariance, which stand in for it when rows are scored
KEEP, PACE = 1000, 4  # the defaults of `Rule`; docs/linear.md has the accuracy that they give
_TAILED = 100  # a column has outliers if its sum of squares is so many times its size
_FIRST_SOLVE = 32  # rows; with fewer, θ would be mostly noise
_FIRST_ROUNDING = 0.5  # of the hinge: half its margin
_SCORE_VARIANCE = 50.0  # that the ridge of `solve` allows: scores of ±7, or odds of 1,000 to 1
_MOST_PRICE = 2.0  # in log-likelihood, as for a weight two standard errors from its optimum
_TOLERANCE = 0.2  # on the Newton decrement, in log-likelihood, where a standard error is about 1
_ARMIJO = 1e-4  # the usual share of the promised decrease that a step must deliver
_MAX_STEPS = 80  # a guard only: a solve takes a few
_MAX_CRAWL = 400  # steps while an outlier leaves: each adds 1 to its score, and 10⁸⁰ needs 370
_GLANCE = 63  # rows from which a column's typical size is taken
_TINY = 1e-30  # as good as 0, and still a normal number in float32
_SETTLED_ROWS = 500  # to a weight, after which θ hardly moves between solves


class Backend(NamedTuple, Generic[Array]):
    while_loop: Callable[..., PyTree]  # as jax.lax.while_loop
    choose: Callable[[Array, PyTree, PyTree], PyTree]  # as `where`, for whole records
    cholesky: Callable[[Array], Array]
    solve_lower: Callable[..., Array]  # as scipy.linalg.solve_triangular(lower=True)


class Rule(NamedTuple, Generic[Array]):
    loss: Loss
    l2: Array  # (columns, 1)
    free: Array  # (columns, 1): 0 where θ is held at zero
    keep: int  # rows kept through a solve
    capacity: int  # rows held at most
    pace: int  # a solve is due once the rows have grown by 1/pace
    backend: Backend[Array]


class FoldedRows(NamedTuple, Generic[Array]):
    """All that is kept of the rows that were folded in, and of the last solve."""

    theta: Array
    value: Array  # the quadratic's value, gradient and Hessian at θ
    gradient: Array
    hessian: Array
    sketch: Array  # (columns, outputs, SKETCH): RR' estimates the covariance of θ
    threshold: Array  # a row harder than this is held
    rounding: Annotated[Array, StoredAs("width")]  # the distance over which a corner is rounded
    rows: Array  # their number, folded or held
    mass: Array  # the sum of the rows' weights
    solved_mass: Array  # the value of `mass` at the last solve
    spread: Array  # Σ weight²/Σ weight over the rows held then: uneven weights add variance
    due: Array  # the value of `rows` at the next solve


def blank(theta: Array) -> FoldedRows[Array]:
    xp, dtype = theta.__array_namespace__(), theta.dtype
    number, count = (
        functools.partial(xp.asarray, dtype=dtype),
        functools.partial(xp.asarray, dtype=int),
    )
    return FoldedRows(
        theta=theta,
        value=number(0),
        gradient=xp.zeros_like(theta),
        hessian=xp.zeros((theta.size, theta.size), dtype),
        sketch=xp.zeros((*theta.shape, SKETCH), dtype),
        threshold=number(-1),
        rounding=number(_FIRST_ROUNDING),
        rows=count(0),
        mass=number(0),
        solved_mass=number(0),
        spread=number(1),
        due=count(_FIRST_SOLVE),
    )


class Scored(NamedTuple, Generic[Array]):
    rows: DenseRows[Array]
    z: Array  # their scores at θ
    e: Array  # and the reach of each score

    def take(self: "Scored", which: Array) -> "Scored[Array]":
        return Scored(self.rows.take(which), self.z[which], self.e[which])


def scored(summary: FoldedRows[Array], rows: DenseRows[Array]) -> Scored[Array]:
    return Scored(rows, rows.scores(summary.theta), reach(rows.X, summary.sketch))


def fold(summary: FoldedRows[Array], loss: Loss, new: Scored[Array]) -> FoldedRows[Array]:
    """Add the rows' second-order expansions at θ to the quadratic."""
    X, y, weights, z = new.rows.X, new.rows.y, new.rows.weights, new.z
    curvature = folded_curvature(loss, z, y, new.e)
    return summary._replace(
        value=summary.value + weights @ loss.value(z, y),
        gradient=summary.gradient + X.T @ (weights[:, None] * loss.slope(z, y)),
        hessian=summary.hessian + loss.hessian(X, weights, curvature),
    )


def urgency(
    summary: FoldedRows[Array], loss: Loss, z: Array, e: Array, y: Array, weights: Array
) -> Array:
    """The weighted hardness of rows. Those above the summary's threshold are held."""
    return weights * hardness(loss, z, y, with_pull(e, loss.slope(z, y), weights / summary.spread))


class ColumnSizes(NamedTuple, Generic[Array]):
    """Of each column, but no larger than most of its entries bear out, whatever its outliers."""

    square_mean: Array
    variance: Array
    sizes: Array  # the weighted sum of squares that those two imply
    tailed: Array  # whether the true sum is far larger


def moments(rows: DenseRows[Array]) -> ColumnSizes[Array]:
    """The limit on a standard deviation is three times the median distance from the median.

    That is taken among the entries that differ from it, so indicators, like normal columns, are
    well within the limit.
    """
    xp, X, mass = rows.X.__array_namespace__(), rows.X, rows.weights.sum()
    share = rows.weights / xp.maximum(mass, _TINY)
    mean = share @ X
    if not len(X):
        return ColumnSizes(mean, mean, mean, mean > 0)
    variance = share @ (X - mean) ** 2
    some = X[xp.arange(_GLANCE) * (rows.weights > 0).sum() // _GLANCE]
    median = xp.sort(some, axis=0)[_GLANCE // 2]
    distances = xp.sort(abs(some - median), axis=0)
    differing = (distances > 0).sum(0)
    typical = distances[_GLANCE - 1 - differing // 2, xp.arange(len(mean))]
    limit = xp.where(differing > 0, 3 * typical, xp.inf)
    limited = xp.minimum(abs(mean), abs(median) + limit) ** 2, xp.minimum(variance, limit**2)
    square = limited[0] + limited[1]
    return ColumnSizes(*limited, mass * square, mean**2 + variance > _TAILED * square)


def moved(summary: FoldedRows[Array], theta: Array) -> FoldedRows[Array]:
    step = theta - summary.theta
    bent = (summary.hessian @ step.ravel()).reshape(step.shape)
    value = summary.value + ((summary.gradient + bent / 2) * step).sum()
    return summary._replace(theta=theta, value=value, gradient=summary.gradient + bent)


def cost_and_gradient(
    summary: FoldedRows[Array], held: DenseRows[Array], loss: Loss, penalty: Array
) -> tuple[Array, Array]:
    theta, z = summary.theta, held.scores(summary.theta)
    cost = summary.value + held.weights @ loss.value(z, held.y) + (penalty * theta**2).sum() / 2
    slopes = held.weights[:, None] * loss.slope(z, held.y)
    return cost, summary.gradient + held.X.T @ slopes + penalty * theta


def damping(matrix: Array) -> float:
    """ε^0.7, or 10⁻¹¹ in float64, is far above a factor's rounding and far below any noise."""
    return float(np.finfo(matrix.dtype).eps) ** 0.7


def factor(hessian: Array, penalty: Array, rule: Rule[Array], sizes: Array) -> Array:
    """The Cholesky factor of the penalised Hessian, damped just enough for collinear columns.

    `sizes` are from the `moments` of some rows, for where there is no curvature.
    """
    xp, outputs = hessian.__array_namespace__(), rule.loss.outputs
    free = rule.free.repeat(outputs)
    scale = hessian.diagonal() + sizes.repeat(outputs)
    added = penalty.repeat(outputs) + damping(hessian) * scale
    added = xp.where((added > 0) & (free > 0), added, 1)
    return rule.backend.cholesky(hessian * free * free[:, None] + xp.diag(added))


def newton_step(lower: Array, gradient: Array, rule: Rule[Array]) -> Array:
    half = rule.backend.solve_lower(lower, (gradient * rule.free).ravel())
    return -rule.backend.solve_lower(lower, half, trans=1).reshape(gradient.shape)


class _Point(NamedTuple, Generic[Array]):
    theta: Array
    cost: Array
    gradient: Array


class _Trial(NamedTuple, Generic[Array]):
    """A turn of the line search."""

    length: Array  # of the step
    point: _Point[Array]


class _Descent(NamedTuple, Generic[Array]):
    """A turn of Newton's method."""

    point: _Point[Array]
    decrement: Array  # twice what the last step promised to save
    previous: Array  # that of the step before
    goal: Array  # the decrement at which to stop
    steps: Array


class _Round(NamedTuple, Generic[Array]):
    """The turns that shared a Cholesky factor."""

    descent: _Descent[Array]
    lower: Array
    diagonal: Array  # of the matrix that was factored
    # Whether a tailed column lost half its curvature. An outlier on its way to where its loss is
    # flat dwarfs the other rows until it is there, and a small decrement then means nothing.
    flattened: Array


def minimise(
    summary: FoldedRows[Array],
    held: DenseRows[Array],
    rule: Rule[Array],
    penalty: Array,
    columns: ColumnSizes[Array],
    tolerance: float,
) -> tuple[FoldedRows[Array], Array]:
    """Move θ to the minimum, by Newton's method. Also returns the last Cholesky factor."""
    xp, (loop, choose, *_) = held.X.__array_namespace__(), rule.backend
    loss, eps = rule.loss.smoothed(summary.rounding), float(np.finfo(held.X.dtype).eps)
    zero, base = xp.zeros_like(summary.value), summary._replace(value=0 * summary.value)
    sizes, is_curved = columns.sizes, not loss.scalar.is_quadratic
    tailed = columns.tailed[:, None] & is_curved
    least_bend = penalty + damping(penalty) * sizes[:, None]

    # Each loop below starts from a dummy, not from a first turn, which JAX would compile again.
    def at(theta: Array) -> _Point[Array]:
        return _Point(theta, *cost_and_gradient(moved(base, theta), held, loss, penalty))

    def step(lower: Array, now: _Descent[Array]) -> _Descent[Array]:
        """A step with Armijo halving. Its decrement is 0 if no step helps."""
        point, direction = now.point, newton_step(lower, now.point.gradient, rule)
        decrement = -(direction * point.gradient).sum()

        def helps(trial: _Trial[Array]) -> Array:
            roundoff = 16 * eps * abs(point.cost)  # the last four bits of a long sum
            return trial.point.cost <= point.cost - _ARMIJO * trial.length * decrement + roundoff

        trial = loop(
            lambda trial: ~helps(trial) & (trial.length > _TINY),
            lambda trial: _Trial(trial.length / 2, at(point.theta + trial.length / 2 * direction)),
            _Trial(2 + zero, point._replace(cost=xp.inf + zero)),
        )
        helped = helps(trial)
        best, decrement = choose(helped, trial.point, point), decrement * helped
        # ε^1.25 puts a floor under the goal, which after a vast first step is lost in rounding.
        first_goal = tolerance * xp.minimum(decrement, 1) + eps**1.25 * decrement
        goal = choose(now.steps > 0, now.goal, first_goal)
        return _Descent(best, decrement, now.decrement, goal, now.steps + 1)

    def round_of_steps(last: _Round[Array]) -> _Round[Array]:
        """Factor once, and reuse the factor while each step cuts the decrement tenfold."""
        first = last.descent
        curvature = loss.curvature(held.scores(first.point.theta), held.y)
        hessian = summary.hessian + loss.hessian(held.X, held.weights, curvature)
        lower = factor(hessian, penalty, rule, sizes)
        diagonal = xp.diagonal(hessian).reshape(summary.theta.shape) + least_bend

        def goes_on(now: _Descent[Array]) -> Array:
            is_fast = (now.goal < now.decrement) & (now.decrement < now.previous / 10)
            return (now.steps == first.steps) | is_fast

        # After a first step with a decrement above 100, the curvature is too old to reuse.
        start = first._replace(decrement=1e3 + zero)
        now = loop(goes_on, functools.partial(step, lower), start)
        return _Round(now, lower, diagonal, (tailed & (2 * diagonal < last.diagonal)).any())

    def is_unfinished(last: _Round[Array]) -> Array:
        now = last.descent
        is_short = (now.decrement > now.goal) & (now.steps < _MAX_STEPS)
        return is_short | (last.flattened & (now.steps < _MAX_CRAWL))

    def half_is_better(whole: _Point[Array], half: _Point[Array], turns: Array) -> Array:
        # The cost is convex, so halving θ saves at most θ·gradient/2. Under ½ a row is too little.
        may_help = ~((half.theta * half.gradient).sum() <= held.weights.sum()) & is_curved
        is_fine = (whole.cost <= half.cost) & xp.isfinite(whole.cost)
        did_help = ~is_fine & (abs(whole.theta).max() > _TINY)
        return (turns == 0) | choose(turns == 1, may_help, did_help)

    def halve(
        whole: _Point[Array], half: _Point[Array], turns: Array
    ) -> tuple[_Point[Array], _Point[Array], Array]:
        return half, at(half.theta / 2), turns + 1

    # One new row can make the cost so vast that Newton's method would crawl. Then start nearer 0.
    double = _Point(2 * summary.theta, zero, summary.gradient)
    whole, half, turns = loop(
        lambda carry: half_is_better(*carry), lambda carry: halve(*carry), (double, double, zero)
    )
    point = choose(turns == 1, half, whole)
    start = _Descent(point, zero + 1, zero, zero, xp.zeros_like(summary.rows))
    dummy = _Round(
        start, xp.zeros_like(summary.hessian), xp.full_like(point.theta, xp.inf), zero > 0
    )
    end = loop(is_unfinished, round_of_steps, dummy)
    return moved(summary, end.descent.point.theta), end.lower


@functools.lru_cache(maxsize=4)
def _signs(size: int) -> np.ndarray:
    """A fixed random matrix, whose first rows stay the same when it grows."""
    return np.sign(np.random.default_rng(0).random((size, SKETCH)) - 0.5) / SKETCH**0.5


def sketch_of(lower: Array, rule: Rule[Array]) -> Array:
    signs = lower.__array_namespace__().asarray(_signs(len(lower)), dtype=lower.dtype)
    draws = rule.backend.solve_lower(lower, signs, trans=1).reshape(len(rule.free), -1, SKETCH)
    if rule.loss.softmax:  # a move common to all classes changes no loss
        draws = draws - draws.mean(1, keepdims=True)
    return draws * rule.free[..., None]


def solve(
    summary: FoldedRows[Array], held: DenseRows[Array], rule: Rule[Array]
) -> tuple[FoldedRows[Array], DenseRows[Array], Scored[Array]]:
    """Minimise, then fold in all but the `keep` hardest rows. Returns those, then the others."""
    xp, X, y, weights = held.X.__array_namespace__(), held.X, held.y, held.weights
    share = weights / xp.maximum(weights.sum(), _TINY)
    square_mean, variance, *_ = columns = moments(held)
    # A column counts as constant if its values agree to about five digits.
    varying = xp.maximum((variance > 1e-9 * square_mean).sum(), 1).astype(X.dtype)
    # Early rows are often separable. A ridge, in each column's own units, keeps θ from running
    # off; it is no part of the answer.
    # A constant column, such as the intercept, gets 10⁻³: its part of a score may be about ±30.
    ridge = varying * variance / _SCORE_VARIANCE + 1e-3 * square_mean
    if rule.loss.scalar.classifies:  # if the mean loss stays under 0.1, θ must be let grow
        total = summary.value + weights @ rule.loss.value(held.scores(summary.theta), y)
        ridge = ridge * xp.clip(10 * total / summary.mass, 1e-4, 1)  # by up to 100 times
    # A ridge that holds a weight back against the evidence has rows folded in at the wrong θ. So it
    # gives way as a Student prior does, and no weight pays much over `_MOST_PRICE` for it.
    ridge = ridge / (1 + ridge * (summary.theta**2).mean(1) / (2 * _MOST_PRICE))
    penalty = xp.maximum(rule.l2 * summary.mass, ridge[:, None])
    spread = share @ weights * rule.loss.scalar.dispersion
    score_error = xp.sqrt(xp.minimum(1, varying / summary.rows))
    rounding = (_FIRST_ROUNDING * score_error).astype(X.dtype)
    summary = summary._replace(rounding=rounding, solved_mass=summary.mass, spread=spread)
    # One step is enough for least squares, whose rows fold in exactly at any θ.
    tolerance = 1 / _TINY if rule.loss.scalar.is_quadratic else _TOLERANCE
    summary, lower = minimise(summary, held, rule, penalty, columns, tolerance)

    summary = summary._replace(sketch=sketch_of(lower, rule) * xp.sqrt(spread))
    loss, at = rule.loss.smoothed(summary.rounding), scored(summary, held)
    scores = xp.where(weights > 0, urgency(summary, loss, at.z, at.e, y, weights), -1)
    order = xp.argsort(-scores, stable=True)
    kept, rest = order[: rule.keep], order[rule.keep :]
    folded = at.take(rest)
    summary = fold(summary, loss, folded)
    # The margin keeps rounding from deciding the fate of a copy of the row that set the threshold.
    threshold = 1.001 * xp.max(scores[rest], initial=-1) if rule.keep else summary.threshold
    gap = xp.maximum(
        xp.minimum(summary.rows, max(rule.keep, _FIRST_SOLVE)), summary.rows // rule.pace
    )
    if rule.keep:  # once θ has settled, the rows may double between solves
        gap = xp.where(
            summary.rows > max(4 * rule.keep, _SETTLED_ROWS * summary.theta.size), summary.rows, gap
        )
    # A solve may come before it is due, because no more rows can be held. `due` then stays as it
    # is, so that all the runs under a `vmap` go on solving at the same rows.
    due = xp.where(summary.rows < summary.due, summary.due, summary.rows + gap)
    summary = summary._replace(threshold=threshold, due=due)
    return summary, held.take(kept), folded


def finish(
    summary: FoldedRows[Array], held: DenseRows[Array], rule: Rule[Array]
) -> tuple[FoldedRows[Array], Array]:
    """The answer so far: `minimise` with the true penalty alone, and a sharper hinge."""
    penalty, columns = rule.l2 * summary.mass, moments(held)
    # Each turn starts near the next one's answer. The corner ends 125 times sharper.
    for _ in range(3 if rule.loss.scalar.has_corner else 0):
        summary, _ = minimise(summary, held, rule, penalty, columns, _TOLERANCE / 200)
        summary = summary._replace(rounding=summary.rounding / 5)
    return minimise(summary, held, rule, penalty, columns, float(np.finfo(held.X.dtype).eps))
