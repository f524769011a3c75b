"""Whether a step that mixes entries is the same when rows or columns change their signs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.theory.precision import float64_on_cpu

_STEPS = 12  # enough for a part of the step that comes only every few
_PATTERNS = 8  # of signs; all of them miss a pair of tied entries once in 128 times


def ignores_signs(step: TracedStep, shape: tuple[int, ...]) -> bool:
    """For parameters that are one array of this shape, by some steps on made-up gradients."""
    size, rng = int(np.prod(shape)), np.random.default_rng(0)
    if any(facts.mixes for facts in step.read.facts(step.random)):
        return False
    by_axis = [rng.choice([-1.0, 1.0], (_PATTERNS, length)) for length in shape]
    signs = np.array(
        [functools.reduce(np.multiply.outer, each) for each in zip(*by_axis, strict=True)]
    )
    signs = np.vstack([np.ones(size), signs.reshape(_PATTERNS, size)[1:]])
    params, gradients = rng.normal(size=size), rng.normal(size=(_STEPS, size))
    # Any values of the settings will do, as a symmetry lies in the code.
    kinds = [step.first.invars[i].aval for i in sorted(step.settings_of(step.first))]
    values = [np.full(x.shape, 0.5 if x.dtype.kind == "f" else 2, x.dtype) for x in kinds]

    def last_params(sign: jax.Array) -> jax.Array:
        def turn(carry: tuple[Clock, jax.Array], gradient: jax.Array) -> tuple[object, None]:
            clock, x = carry
            move = jnp.concatenate(step.move(clock, step.split(x), sign * gradient))
            return (step.tick(clock), x + move), None

        clock = step.first_clock({f"{i:09}": value for i, value in enumerate(values)})
        first = clock, step.start(clock, sign * params)
        return sign * jax.lax.scan(turn, first, gradients)[0][1][step.point]  # type: ignore[arg-type]

    with float64_on_cpu():
        moves = np.asarray(jax.jit(jax.vmap(last_params))(signs)) - params
    return bool(np.abs(moves - moves[0]).max() < 1e-6 * np.abs(moves).max())
