"""Chooses and takes the leaps inside one pure function, which JAX can transform.

Under `jit` no host sees the hyperparameters, and leaps that suit one gain are wrong for another. So
the leaps are chosen as they are taken. Their lengths are powers of two, and carry no derivative:
differentiating this function differentiates the replay of the leaps that it chose. It has loops of
no fixed length, so that takes forward mode.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from onepass_jax.core.arrays import Traced
from onepass_jax.forecasts.leaps import summation
from onepass_jax.forecasts.leaps.summation import EARLIER_POINTS, LONGEST_LEAP, PRODUCTS
from onepass_jax.forecasts.moments import Effect, Slope, StateMoments

_TOLERANCE = 1e-3  # as the host's, for the gap between a leap's end as extrapolated and as solved
_GROWS_BELOW = 0.1  # of the tolerance: doubling a leap multiplies that gap by about ten
_CORRECTIONS = 8
_SETTLED = 1e-3  # of the whole correction to a leap's end, by which the last may still move it


class Cycles(Protocol):
    """A recursion whose time counts the optimiser's cycles. All its arguments are traced."""

    def cycle(self, now: StateMoments, time: Traced) -> Effect: ...

    def is_smooth(
        self, first: Traced, last: Traced, reals: Traced, last_reals: Traced
    ) -> Traced | bool: ...

    def has_blown_up(self, now: StateMoments) -> Traced: ...

    def sizes(self) -> tuple[Traced, Traced]:
        """What the mean is measured from, and a square that counts as none."""


class _History(NamedTuple):
    """The last few points, stacked. The latest is the present."""

    times: Traced
    moments: StateMoments
    changes: StateMoments
    slope: Slope  # at the latest

    @property
    def now(self) -> StateMoments:
        return StateMoments(*(part[-1] for part in self.moments))

    def then(self, time: Traced, moments: StateMoments, effect: Effect) -> "_History":
        new = time, moments, effect.change
        kept = jax.tree.map(lambda old, x: jnp.concatenate([old[1:], x[None]]), self[:3], new)
        return _History(kept[0], kept[1], kept[2], effect.slope)


def leap_to(cycles: Cycles, first: StateMoments, stop: int) -> StateMoments:
    """The moments at the time `stop`, or where they have blown up."""
    origin, floor = jax.lax.stop_gradient(cycles.sizes())

    def goes_on(carry: tuple[_History, Traced]) -> Traced:
        return (carry[0].times[-1] < stop) & ~cycles.has_blown_up(carry[0].now)

    def attempt(carry: tuple[_History, Traced]) -> tuple[_History, Traced]:
        """A leap of 2^level cycles. If it proves too long, the history stays as it was."""
        history, level = carry
        level, time = _allowed_level(cycles, history, level, stop), history.times[-1]
        end, error = jax.lax.cond(
            level > 0,
            lambda: _leap(cycles, history, level, origin, floor),
            lambda: (history.now.plus(StateMoments(*(x[-1] for x in history.changes))), 0.0),
        )
        later = history.then(time + 2**level, end, cycles.cycle(end, time + 2**level))
        history = jax.tree.map(lambda new, old: jnp.where(error <= 1, new, old), later, history)
        return history, level + jnp.where(error <= 1, error < _GROWS_BELOW, -1)

    # The first leaps are single steps, which look at no earlier point.
    times, effect = jnp.arange(1 - EARLIER_POINTS, 1), cycles.cycle(first, jnp.asarray(0))
    stacked = jax.tree.map(lambda x: jnp.stack([x] * EARLIER_POINTS), (first, effect.change))
    carry = _History(times, stacked[0], stacked[1], effect.slope), jnp.zeros((), int)
    return jax.lax.while_loop(goes_on, attempt, carry)[0].now


def _allowed_level(cycles: Cycles, history: _History, level: Traced, stop: int) -> Traced:
    """The largest, up to `level`, that the time so far, the time left and the schedules allow."""
    history = jax.lax.stop_gradient(history)
    time, reals = history.times[-1], history.now.reals
    most = jnp.clip(time // LONGEST_LEAP, 1, stop - time)

    def is_rough(level: Traced) -> Traced:
        change = history.changes.reals[-1:]
        last_reals = reals + _summed(PRODUCTS[2], history.slope.of_reals, change, level)
        return (level > 0) & jnp.logical_not(
            cycles.is_smooth(time, time + 2**level, reals, last_reals)
        )

    return jax.lax.while_loop(is_rough, lambda x: x - 1, jnp.minimum(level, 63 - jax.lax.clz(most)))


def _leap(
    cycles: Cycles, history: _History, level: Traced, origin: Traced, floor: Traced
) -> tuple[StateMoments, Traced]:
    """The leap's end, and its error as a share of the tolerance."""
    start, length, jacobians = history.now, 2**level, summation.jacobians(history.slope)
    nodes = (history.times - history.times[-1]) / length

    def remainder(moments: StateMoments, change: StateMoments) -> StateMoments:
        """What the frozen Jacobian leaves unexplained of a step's change."""
        parts = zip(PRODUCTS, jacobians, moments.plus(start, -1), change, strict=True)
        return StateMoments(*(step + away - times(j, away) for times, j, away, step in parts))

    def summed(polynomials: StateMoments) -> StateMoments:
        parts = zip(PRODUCTS, jacobians, polynomials, strict=True)
        return StateMoments(*(_summed(*part, level) for part in parts))

    to_quadratic = jnp.stack([_with_roots(jnp.delete(nodes, i), nodes[i]) for i in range(3)], 1)
    earlier = remainder(history.moments, history.changes)
    quadratic = StateMoments(*(summation.combined(to_quadratic, part) for part in earlier))
    predicted = start.plus(summed(quadratic))
    weights = jax.lax.stop_gradient(summation.inverse_sizes(start, predicted, floor))
    rounding = summation.rounding_of_mean(predicted.mean, origin, length) / _TOLERANCE
    weights = weights._replace(mean=1 / (1 / weights.mean + jax.lax.stop_gradient(rounding)))
    flat_weights, unflatten = ravel_pytree(weights)
    cubic = _with_roots(nodes, 1.0)  # adding it changes the remainder at the end alone

    def unsettled(correction: Traced) -> Traced:
        end = predicted.plus(unflatten(correction / flat_weights))
        at_end = remainder(end, cycles.cycle(end, history.times[-1] + length).change)
        missed = (x - each.sum(axis=0) for x, each in zip(at_end, quadratic, strict=True))
        terms: list[Traced] = [jnp.tensordot(cubic, x, 0) for x in missed]
        found = summed(StateMoments(*terms))
        return ravel_pytree(found)[0] * flat_weights - correction

    # The derivative is solved for as well. Near the edge of stability, that of the last few
    # corrections would be far from it.
    correction, has_settled = jax.lax.custom_root(
        unsettled,
        jnp.zeros_like(flat_weights),
        solve=_root,
        tangent_solve=lambda linear, b: _root(lambda x: linear(x) - b, jnp.zeros_like(b))[0],
        has_aux=True,
    )
    error = jnp.where(has_settled > 0, jnp.abs(correction).max() / _TOLERANCE, jnp.inf)
    return predicted.plus(unflatten(correction / flat_weights)), jax.lax.stop_gradient(error)


def _summed(
    product: summation.Product, jacobian: Traced, polynomial: Traced, level: Traced
) -> Traced:
    """e after 2^level steps of e' = Je + f(s), where the polynomial f takes s from 0 to 1."""
    if not polynomial.size:
        return polynomial[0]

    def pair(index: Traced, carry: tuple[Traced, Traced]) -> tuple[Traced, Traced]:
        power, polynomial = carry
        shift = summation.shifts(2.0 ** (index - level), len(polynomial))
        return summation.squared(power), summation.paired(product, power, polynomial, shift)

    return jax.lax.fori_loop(0, level, pair, (jacobian, polynomial))[1][0]


def _with_roots(roots: Traced, at: Traced | float) -> Traced:
    """The coefficients, lowest first, of the polynomial with these roots that is 1 at `at`."""
    polynomial = jnp.ones(1)
    for root in roots:
        polynomial = (jnp.pad(polynomial, (1, 0)) - root * jnp.pad(polynomial, (0, 1))) / (
            at - root
        )
    return polynomial


class _Search(NamedTuple):
    tries: Traced
    guess: Traced
    images: Traced  # each guess so far, plus its residual
    residuals: Traced
    has_settled: Traced


def _root(residual: Callable[[Traced], Traced], guess: Traced) -> tuple[Traced, Traced]:
    """Anderson's iteration of x + residual(x), and 1.0 if it has settled."""

    def improved(search: _Search) -> _Search:
        found = residual(search.guess)
        image, is_earlier = search.guess + found, jnp.arange(_CORRECTIONS)[:, None] < search.tries
        differences = (search.residuals - found) * is_earlier
        gram = differences @ differences.T
        ridge = jnp.diag(1e-10 * jnp.diag(gram) + 1e-300)
        shares = jnp.linalg.solve(gram + ridge, -differences @ found)
        guess = image + shares @ ((search.images - image) * is_earlier)
        # One correction cannot tell how slowly they crawl, as they do near the edge of stability.
        moved, size = jnp.abs(guess - search.guess).max(), jnp.abs(guess).max()
        has_settled = (search.tries > 0) & (moved <= _SETTLED * size + 1e-9 * _TOLERANCE)
        images, residuals = search.images.at[search.tries], search.residuals.at[search.tries]
        return _Search(
            search.tries + 1, guess, images.set(image), residuals.set(found), has_settled
        )

    def goes_on(search: _Search) -> Traced:
        return (
            ~search.has_settled & (search.tries < _CORRECTIONS) & jnp.isfinite(search.guess).all()
        )

    blank = jnp.zeros((_CORRECTIONS, len(guess)))
    first = _Search(jnp.zeros((), int), guess, blank, blank, jnp.asarray(False))
    last = jax.lax.while_loop(goes_on, improved, first)
    return last.guess, last.has_settled.astype(float)
