"""Block proximal Newton, as pure functions that run on NumPy and on JAX arrays.

Past rows are summed up in a quadratic, except for the few whose loss is least like one over the
range in which θ may still move. Those are held. From time to time the quadratic, the held rows and
the penalty are minimised together, and the held rows that have become easy are folded in too.

θ has the shape (columns, outputs), and an intercept is a column of ones. Costs are sums over rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onepass_jax.linear.hardness import folded_curvature, hardness, reach
from onepass_jax.linear.losses import Loss

SKETCH = 7  # random draws from the covariance, which stand in for it when rows are scored
KEEP, PACE = 1000, 4
_SCORE_VARIANCE = 50.0  # that the ridge of `solve` allows, as a prior
_TOLERANCE = 1e-3  # on the Newton decrement, in units of log-likelihood
_MAX_STEPS = 80


class Backend(NamedTuple):
    while_loop: Callable[..., Any]
    cholesky: Callable[[Any], Any]
    solve_lower: Callable[..., Any]  # as scipy.linalg.solve_triangular(lower=True)


class Rule(NamedTuple):
    loss: Loss
    l2: Any  # (columns, 1)
    free: Any  # (columns, 1): 0 where θ is held at zero
    keep: int  # rows kept through a solve
    capacity: int  # rows held at most
    pace: int  # a solve is due once the rows have grown by 1/pace
    backend: Backend


class Held(NamedTuple):
    """Rows not yet folded in. Empty places are all zeros."""

    X: Any
    y: Any
    weights: Any


class Summary(NamedTuple):
    theta: Any
    value: Any  # the quadratic's value, gradient and Hessian at θ
    gradient: Any
    hessian: Any
    sketch: Any  # (columns, outputs, SKETCH): RR' estimates the covariance of θ
    threshold: Any  # a row harder than this is held
    width: Any  # over which the hinge is rounded
    rows: Any
    mass: Any  # the sum of the rows' weights
    solved_mass: Any  # the value of `mass` at the last solve
    spread: Any  # Σ weight²/Σ weight over the rows held then: uneven weights add variance
    due: Any  # the value of `rows` at the next solve


def blank(theta: Any) -> Summary:
    xp, dtype = theta.__array_namespace__(), theta.dtype
    number, count = (
        functools.partial(xp.asarray, dtype=dtype),
        functools.partial(xp.asarray, dtype=int),
    )
    return Summary(
        theta=theta,
        value=number(0),
        gradient=xp.zeros_like(theta),
        hessian=xp.zeros((theta.size, theta.size), dtype),
        sketch=xp.zeros((*theta.shape, SKETCH), dtype),
        threshold=number(-1),
        width=number(0.5),
        rows=count(0),
        mass=number(0),
        solved_mass=number(0),
        spread=number(1),
        due=count(32),
    )


def fold(summary: Summary, loss: Loss, rows: Held) -> Summary:
    """Add the rows' second-order expansions at θ to the quadratic."""
    (X, y, weights), z = rows, rows.X @ summary.theta
    curvature = folded_curvature(loss, z, y, reach(X, summary.sketch))
    return summary._replace(
        value=summary.value + weights @ loss.value(z, y),
        gradient=summary.gradient + X.T @ (weights[:, None] * loss.slope(z, y)),
        hessian=summary.hessian + loss.hessian(X, weights, curvature),
    )


def _moved(summary: Summary, theta: Any) -> Summary:
    step = theta - summary.theta
    bent = (summary.hessian @ step.ravel()).reshape(step.shape)
    value = summary.value + ((summary.gradient + bent / 2) * step).sum()
    return summary._replace(theta=theta, value=value, gradient=summary.gradient + bent)


def cost_and_gradient(summary: Summary, held: Held, loss: Loss, penalty: Any) -> tuple[Any, Any]:
    theta, z = summary.theta, held.X @ summary.theta
    cost = summary.value + held.weights @ loss.value(z, held.y) + (penalty * theta**2).sum() / 2
    slopes = held.weights[:, None] * loss.slope(z, held.y)
    return cost, summary.gradient + held.X.T @ slopes + penalty * theta


def factor(hessian: Any, penalty: Any, rule: Rule, sizes: Any) -> Any:
    """The Cholesky factor of the penalised Hessian, damped just enough for collinear columns.

    `sizes` are the columns' sums of squares over some rows, for where there is no curvature.
    """
    xp, outputs = hessian.__array_namespace__(), rule.loss.outputs
    free = xp.repeat(rule.free[:, 0], outputs)
    scale = xp.diagonal(hessian) + xp.repeat(sizes, outputs)
    added = xp.repeat(penalty[:, 0], outputs) + float(np.finfo(hessian.dtype).eps) ** 0.7 * scale
    added = xp.where((added > 0) & (free > 0), added, 1)
    return rule.backend.cholesky(hessian * free * free[:, None] + xp.diag(added))


def newton_step(lower: Any, gradient: Any, rule: Rule) -> Any:
    half = rule.backend.solve_lower(lower, (gradient * rule.free).ravel())
    return -rule.backend.solve_lower(lower, half, trans=1).reshape(gradient.shape)


class _Point(NamedTuple):
    theta: Any
    cost: Any
    gradient: Any


def minimise(
    summary: Summary, held: Held, rule: Rule, penalty: Any, tolerance: float
) -> tuple[Summary, Any]:
    """Move θ to the minimum, by Newton's method. Also returns the last Cholesky factor."""
    xp, loop = held.X.__array_namespace__(), rule.backend.while_loop
    loss, eps = rule.loss.smoothed(summary.width), float(np.finfo(held.X.dtype).eps)
    sizes, base = held.weights @ held.X**2, summary._replace(value=0 * summary.value)

    zero = xp.zeros_like(summary.value)

    # Each loop below starts from a dummy, not from a first turn, which JAX would compile again.
    def at(theta: Any) -> _Point:
        return _Point(theta, *cost_and_gradient(_moved(base, theta), held, loss, penalty))

    def step(point: _Point, lower: Any) -> tuple[_Point, Any]:
        """A step with Armijo halving, and its decrement, which is 0 if no step helps."""
        direction = newton_step(lower, point.gradient, rule)
        decrement = -(direction * point.gradient).sum()

        def helps(length: Any, trial: _Point) -> Any:
            slack = 16 * eps * abs(point.cost)
            return trial.cost <= point.cost - 1e-4 * length * decrement + slack

        length, trial = loop(
            lambda tried: ~helps(*tried) & (tried[0] > 1e-18),
            lambda tried: (tried[0] / 2, at(point.theta + tried[0] / 2 * direction)),
            (2 + zero, point._replace(cost=xp.inf + zero)),
        )
        helped = helps(length, trial)
        best = _Point(*(xp.where(helped, *pair) for pair in zip(trial, point, strict=True)))
        return best, decrement * helped

    def round_of_steps(carry: Any) -> Any:
        """Factor once, and reuse the factor while each step is small and gains a digit."""
        point, _, _, goal, steps = carry
        curvature = loss.curvature(held.X @ point.theta, held.y)
        hessian = summary.hessian + loss.hessian(held.X, held.weights, curvature)
        lower = factor(hessian, penalty, rule, sizes)

        def turn(point: _Point, last: Any, _: Any, goal: Any, count: Any) -> Any:
            point, gain = step(point, lower)
            first_goal = tolerance * xp.minimum(gain, 1) + eps**1.25 * gain
            return point, gain, last, xp.where(count > 0, goal, first_goal), count + 1

        point, last, _, goal, steps = loop(
            lambda c: (c[4] == steps) | ((c[3] < c[1]) & (c[1] < c[2] / 10)),
            lambda c: turn(*c),
            (point, 1e3 + zero, zero, goal, steps),
        )
        return point, lower, last, goal, steps

    # One new row can make the cost so vast that Newton's method would crawl. Then start nearer 0.
    start = _Point(2 * summary.theta, zero, summary.gradient)
    point, *_ = loop(
        lambda c: (c[2] < 2) | (~(c[0].cost <= c[1].cost) & (abs(c[0].theta).max() > 1e-30)),
        lambda c: (c[1], at(c[1].theta / 2), c[2] + 1),
        (start, start, zero),
    )
    point, lower, *_ = loop(
        lambda carry: (carry[2] > carry[3]) & (carry[4] < _MAX_STEPS),
        round_of_steps,
        (point, xp.zeros_like(summary.hessian), zero + 1, zero, xp.zeros_like(summary.rows)),
    )
    return _moved(summary, point.theta), lower


@functools.lru_cache(maxsize=4)
def _signs(size: int) -> np.ndarray:
    """A fixed random matrix, whose first rows stay the same when it grows."""
    return np.sign(np.random.default_rng(0).random((size, SKETCH)) - 0.5) / SKETCH**0.5


def sketch_of(lower: Any, rule: Rule) -> Any:
    signs = lower.__array_namespace__().asarray(_signs(len(lower)), dtype=lower.dtype)
    draws = rule.backend.solve_lower(lower, signs, trans=1).reshape(len(rule.free), -1, SKETCH)
    if rule.loss.softmax:  # a move common to all classes changes no loss
        draws = draws - draws.mean(1, keepdims=True)
    return draws * rule.free[..., None]


def solve(summary: Summary, held: Held, rule: Rule) -> tuple[Summary, Held]:
    """Minimise, then fold in all but the `keep` hardest rows, which are returned."""
    xp, (X, y, weights) = held.X.__array_namespace__(), held
    share = weights / xp.maximum(weights.sum(), 1e-30)
    mean = share @ X
    variance = share @ (X - mean) ** 2
    varying = xp.maximum((variance > 1e-9 * mean**2).sum(), 1).astype(X.dtype)
    # Early rows are often separable. A ridge, in each column's own units, keeps θ from running
    # off; it is no part of the answer.
    ridge = varying * variance / _SCORE_VARIANCE + 1e-3 * mean**2
    if rule.loss.classifies:  # it gives way if they stay separable
        total = summary.value + weights @ rule.loss.value(X @ summary.theta, y)
        ridge = ridge * xp.clip(10 * total / summary.mass, 1e-4, 1)
    penalty = xp.maximum(rule.l2 * summary.mass, ridge[:, None])
    spread = share @ weights
    width = 0.5 * xp.sqrt(xp.minimum(1, varying / summary.rows))  # about the error of a score
    summary = summary._replace(width=width.astype(X.dtype), solved_mass=summary.mass, spread=spread)
    summary, lower = minimise(summary, held, rule, penalty, _TOLERANCE)

    summary = summary._replace(sketch=sketch_of(lower, rule) * xp.sqrt(spread))
    loss, e = rule.loss.smoothed(summary.width), reach(X, summary.sketch)
    scores = xp.where(weights > 0, weights * hardness(loss, X @ summary.theta, y, e), -1)
    order = xp.argsort(-scores, stable=True)
    kept, rest = order[: rule.keep], order[rule.keep :]
    summary = fold(summary, loss, Held(X[rest], y[rest], weights[rest]))
    # The margin keeps rounding from deciding the fate of a copy of the row that set the threshold.
    threshold = 1.001 * xp.max(scores[rest], initial=-1) if rule.keep else summary.threshold
    gap = xp.maximum(xp.minimum(summary.rows, max(rule.keep, 32)), summary.rows // rule.pace)
    if rule.keep:  # with so many rows to a weight, θ hardly moves any more
        gap = xp.where(
            summary.rows > max(4 * rule.keep, 500 * summary.theta.size), summary.rows, gap
        )
    # An early solve, for want of room, moves no date: runs under `vmap` then stay in step.
    due = xp.where(summary.rows < summary.due, summary.due, summary.rows + gap)
    summary = summary._replace(threshold=threshold, due=due)
    return summary, Held(X[kept], y[kept], weights[kept])


def finish(summary: Summary, held: Held, rule: Rule) -> tuple[Summary, Any]:
    """The answer so far: `minimise` with the true penalty alone, and a sharper hinge."""
    penalty = rule.l2 * summary.mass
    for _ in range(3 if rule.loss.name == "hinge" else 0):
        summary, _ = minimise(summary, held, rule, penalty, _TOLERANCE)
        summary = summary._replace(width=summary.width / 5)
    return minimise(summary, held, rule, penalty, float(np.finfo(held.X.dtype).eps))
