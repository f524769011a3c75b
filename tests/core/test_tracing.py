"""A trace shows what a function computes now, whatever JAX remembers of it."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onepass_jax.core.errors import InputError
from onepass_jax.core.tracing import pin, repeatable_trace, trace


def functions_that_read(held):
    def scaled(w):
        return w * held.scale

    def body(total, w):
        return total + scaled(w), None

    return {
        "plain": lambda w: jnp.sum(scaled(w)),
        "jit": jax.jit(lambda w: jnp.sum(scaled(w))),
        "scan": lambda w: jax.lax.scan(body, jnp.zeros(()), w)[0],
        "checkpoint": lambda w: jnp.sum(jax.checkpoint(scaled)(w)),
        "piecewise": lambda w: jnp.sum(jnp.piecewise(w, [w > 0], [scaled, 0.0])),
        "callback": lambda w: jnp.sum(
            jax.pure_callback(lambda x, s=float(held.scale): np.asarray(x) * s, w, w)
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "jit", "scan", "checkpoint", "piecewise", "callback"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_pinned_function_follows_an_edit(kind, in_place):
    held = types.SimpleNamespace(scale=np.array(1.0) if in_place else 1.0)
    function, w, kept = functions_that_read(held)[kind], jnp.ones(3), []
    for scale in (1.0, 2.0, 5.0, 1.0):
        if in_place:
            held.scale[...] = scale
        else:
            held.scale = scale
        kept.append(jax.jit(pinned := pin(function, trace(function, w))))
        assert kept[-1](w) == 3 * scale
        assert pin(function, trace(function, w)) is pinned


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_an_array_that_is_edited_in_place_is_read_anew(dtype):
    table, w = np.ones(3, dtype), jnp.ones(3)

    def function(w):
        return jnp.dot(table, w)

    users_own = jax.jit(function)
    assert users_own(w) == 3
    before = trace(function, w).digest
    table[1] = 5
    assert trace(function, w).digest != before
    assert jax.jit(pin(function, trace(function, w)))(w) == 7


def test_functions_that_compute_the_same_are_one_object_that_calls_the_latest():
    held, w = types.SimpleNamespace(scale=2.0), jnp.ones(())
    old, new = (lambda w: w * held.scale), (lambda w: w * 2.0)
    first = pin(old, trace(old, w))
    held.scale = 3.0
    assert pin(new, trace(new, w)) is first
    assert first(w) == 2


def test_draws_from_numpy_are_refused_and_those_of_jax_are_not():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    assert not repeatable_trace("It", lambda key: jax.random.gamma(key, 2.0), key).nested
    with pytest.raises(InputError, match="NumPy"):
        repeatable_trace("It", lambda key: jax.random.normal(key) + rng.normal(), key)
