"""Holds an optimiser's second moments at their mean, and measures what that leaves out.

The preconditioner's own code is fed gradients of the checkpoint's mean square, from the given
state on. Its factors are then taken to be a fixed vector, times one number for each step.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core import tracing
from onepass_jax.core.arrays import Traced
from onepass_jax.forecasts.network.optimiser import Preconditioner
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.problems.models.network.model import LocalQuadratic

# The step whose factors are the fixed vector: halfway to the few hundred for which the quadratic
# model usually holds. It is the same for every horizon, so that they all share one subspace.
_TYPICAL_STEP = 250
_KEPT = 8


class Held(NamedTuple):
    """The factor of parameter j at step t is about `factors[j] * levels[t]`.

    Attributes:
        factors: For the parameters that were asked about.
        levels: For each step.
        unevenness: For each step, the relative variance of the parameters' own levels.
        gain: For each step, how much of a real batch's gradient gets through, over the held share.
        noise: The same for its square.
        power: For each step, the p for which gradients that were all c times as large would have
            made the factor c^−p times as large. It is 1 for a fresh Adam, and less from a state.
    """

    factors: np.ndarray
    levels: np.ndarray
    unevenness: np.ndarray
    gain: np.ndarray
    noise: np.ndarray
    power: np.ndarray


_known: weakref.WeakKeyDictionary[LocalQuadratic, dict[str, Held]] = weakref.WeakKeyDictionary()


def hold(
    model: LocalQuadratic,
    step: TracedStep,
    clock: Clock,
    code: tuple[Preconditioner, str],
    places: np.ndarray,
    moments: np.ndarray,
    batch_size: int,
    steps: int,
) -> Held:
    """Call it in float64 mode, with the model's figures already found in the user's own mode.

    Args:
        model: The network.
        step: The optimiser.
        clock: Its first clock.
        code: The preconditioner, and its signature.
        places: Of its parameters, in the flat vector of all.
        moments: Their first second moments, in rows.
        batch_size: The examples in a step.
        steps: The horizon.
    """
    preconditioner, signature = code
    inputs: Sequence[jax.Array | None] = step.inputs(clock)
    read = [inputs[i] for i in sorted(preconditioner.reads)]
    key = tracing.digest(signature, read, places, moments, batch_size, steps)
    known = _known.setdefault(model, {})
    if key not in known:
        if len(known) == _KEPT:
            del known[next(iter(known))]
        sizes = np.sqrt(model.mean_squares(batch_size)[places])
        is_own = np.isin(model.watched, places)
        watched = np.searchsorted(places, model.watched[is_own])
        real = model.watched_gradients(batch_size)[:, is_own]
        follow = jax.jit(lambda *arrays: _follow(step, preconditioner, steps, *arrays))
        known[key] = Held(*map(np.asarray, follow(clock, moments, sizes, watched, real)))
    return known[key]


def _follow(
    step: TracedStep,
    preconditioner: Preconditioner,
    steps: int,
    clock: Clock,
    moments: jax.Array,
    sizes: jax.Array,
    watched: jax.Array,
    real: jax.Array,
) -> tuple[jax.Array, ...]:
    def advance(clock: Clock, moments: jax.Array, gradient: jax.Array) -> tuple[jax.Array, ...]:
        of_one = jax.vmap(lambda *x: preconditioner.step(step.inputs(clock), *x), (1, 0), (1, 0))
        return of_one(moments, gradient)

    def typical(t: jax.Array, sizes: jax.Array) -> jax.Array:
        return sizes * (1 - 2 * (t % 2))  # of both signs, for moments that are centred

    def of_all(t: jax.Array, carry: tuple[Clock, jax.Array]) -> tuple[Clock, jax.Array]:
        return step.tick(carry[0]), advance(carry[0], carry[1], typical(t, sizes))[0]

    late = jax.lax.fori_loop(0, _TYPICAL_STEP, of_all, (clock, moments))
    # A parameter that no row affects has a factor of 1/ε, or of infinity, and takes no step.
    factors = advance(late[0], late[1], sizes)[1]
    factors = jnp.where(jnp.isfinite(factors), factors, 0)
    if not len(watched):  # these parameters have next to no gradient
        return factors, *jnp.outer(jnp.array([1, 0, 1, 1, 0]), jnp.ones(steps))
    own_sizes = sizes[watched]
    real /= jnp.sqrt(jnp.mean((real / own_sizes) ** 2)) + 1e-300  # a sample's is a little off
    each = jnp.arange(len(watched))

    def of_watched(carry: tuple[Clock, jax.Array], t: jax.Array) -> tuple[Traced, jax.Array]:
        gradient = real[(t + each) % len(real), each]  # other batches for each, to average more
        usual = typical(t, own_sizes)
        moments, three = advance(*carry, jnp.concatenate([usual, gradient, usual / 2]))
        held, true, of_half = three.reshape(3, -1)
        levels, ratios = held / factors[watched], true / held
        shares = (gradient / own_sizes) ** 2
        found = [levels.mean(), levels.var() / levels.mean() ** 2]
        found += [(shares * ratios).mean(), (shares * ratios**2).mean()]
        found += [jnp.log2(of_half / held).mean()]
        return (step.tick(carry[0]), moments), jnp.stack(found)

    start = clock, jnp.tile(moments[:, watched], 3)
    return factors, *jax.lax.scan(of_watched, start, jnp.arange(steps))[1].T
