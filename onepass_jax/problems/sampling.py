"""Random numbers for the built-in problems. Drawing them is most of the cost of a study."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def fast_key(key: jax.Array) -> jax.Array:
    """A Philox key: it draws twice as fast on a CPU as JAX's default."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="philox4x32")


def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal numbers. The barrier stops XLA from drawing the bits once for each use."""
    one = np.ones((), jnp.result_type(float))
    uniform = jax.random.uniform(key, shape, minval=np.nextafter(-one, one), maxval=one)
    return math.sqrt(2) * jax.lax.erf_inv(jax.lax.optimization_barrier(uniform))
