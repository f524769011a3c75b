"""Leaps that are planned on the host from the horizon alone, and replayed in one `lax.scan`.

Each leap freezes the step at its middle. That is good to a per cent or so where the schedules are
smooth, and checks nothing. In return its gradient runs backwards, at a cost that does not grow with
the number of hyperparameters. A search is guided by it, and a forecast then judges what it found.
"""

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import Traced
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.leaps import summation
from onepass_jax.forecasts.leaps.in_jax import Cycles
from onepass_jax.forecasts.moments import StateMoments

# A leap is at most these shares of the time so far, of the time left, and of the whole.
_OF_PAST, _OF_FUTURE, _OF_WHOLE = 1 / 6, 1 / 4, 1 / 40
_OF_END = 0.6  # the noise in a leap is this blend of its ends'; a half would swing about
_MOST_FEEDBACK = 0.995  # beyond, the error then grows 200 times a leap, and not to infinity


def plan(stop: int) -> np.ndarray:
    """The times at which the leaps begin, and then `stop`. Each length is a power of two."""
    times = [0]
    while (now := times[-1]) < stop:
        most = min(_OF_PAST * now, _OF_FUTURE * (stop - now), _OF_WHOLE * stop)
        times.append(now + 2 ** int(np.log2(max(1, most))))
    return np.array(times)


def leap_to(cycles: Cycles, first: StateMoments, stop: int) -> StateMoments:
    """The moments at the time `stop`."""
    times = plan(stop)
    levels = np.log2(np.diff(times)).round().astype(int)
    doublings = np.arange(levels.max(initial=0))

    def leap(now: StateMoments, when: tuple[Traced, Traced]) -> tuple[StateMoments, None]:
        middle, is_doubled = when[0] + 2 ** when[1] // 2, doublings < when[1]

        def summed(product: summation.Product, jacobian: Traced, terms: Traced) -> Traced:
            """Of each term, added at every step of the leap and then carried to its end."""

            def double(carry: Traced, is_taken: Traced) -> tuple[Traced, None]:
                power, total = carry
                doubled = summation.squared(power), total + product(power, total)
                return jax.tree.map(lambda *x: jnp.where(is_taken, *x), doubled, carry), None

            return jax.lax.scan(double, (jacobian, terms), is_doubled)[0][1]

        reals = now.reals
        if reals.size:
            change, slope = cycles.cycle(now, middle)
            reals = reals + summed(moments.times_vector, slope.of_reals, change.reals)
        here = now._replace(reals=now.reals + (reals - now.reals) * (when[1] > 0) / 2)
        change, (jacobian, _) = cycles.cycle(here, middle)

        def noise(at: StateMoments) -> Traced:
            added = at.covariance + cycles.cycle(at, middle).change.covariance
            return added - moments.on_both_sides(jacobian, at.covariance)

        mean, before = now.mean + summed(moments.times_vector, jacobian, change.mean), noise(here)
        both = summed(moments.on_both_sides, jacobian, jnp.stack([change.covariance, before]))
        end = here._replace(mean=mean, covariance=now.covariance + both[0])
        # More error makes more noise, and that more error. The series is summed by its ratio.
        more = (
            noise(end) - before,
            noise(here._replace(covariance=now.covariance + both[1])) - before,
        )
        share = _OF_END * (when[1] > 0)
        sizes = [moments.diagonal(x).sum() for x in (more[1], before)]
        ratio = jnp.clip(
            share * sizes[0] / jnp.where(sizes[1] > 1e-150, sizes[1], 1), 0, _MOST_FEEDBACK
        )
        added = summed(moments.on_both_sides, jacobian, more[0]) * share / (1 - ratio)
        return StateMoments(mean, end.covariance + added, reals), None

    start = jax.tree.map(jnp.asarray, first)
    return jax.lax.scan(jax.checkpoint(leap, prevent_cse=False), start, (times[:-1], levels))[0]
