"""Random numbers, quickly. Drawing them is most of the cost of a study."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.replay import bind, replay
from onepass_jax.core.runs_last import for_each_run, map_runs, varying

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)


def fast_key(key: jax.Array) -> jax.Array:
    """A Philox key: `jax.random` draws twice as fast from it on a CPU as from its default."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="philox4x32")


def threefry(
    key: jax.Array | tuple[jax.Array, ...], left: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32-20 (Salmon et al., 2011), the hash behind JAX's default keys.

    On a CPU, JAX runs its rounds as a loop over whole arrays. Written out, they stay in vector
    registers and fuse with what follows, which is six times as fast.
    """
    schedule = key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY
    left, right = left + schedule[0], right + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = left ^ (right << bits | right >> (32 - bits))
        left, right = left + schedule[group % 3], right + (schedule[(group + 1) % 3] + group)
    return left, right


def _sine(angle: jax.Array) -> jax.Array:
    """Taylor's series, exact to rounding within ±π/2. XLA's own sine is not vectorised."""
    terms, total = 6 if angle.dtype == jnp.float32 else 11, jnp.zeros_like(angle)
    for k in reversed(range(terms)):
        total = total * angle**2 + (-1) ** k / math.factorial(2 * k + 1)
    return angle * total


def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal numbers, by Box and Muller's transform. They reach out to ±6.66.

    A key gives the same numbers in float32 and float64, but for rounding.
    """
    size = math.prod(shape)
    pairs = jnp.arange((size + 1) // 2, dtype=jnp.uint32)
    first, second = threefry(jax.random.bits(key, (2,), jnp.uint32), jnp.uint32(0), pairs)
    # By way of signed integers, as only those have a vector conversion on every CPU.
    uniform = ((first >> 1).astype(jnp.int32).astype(float) + 0.5) * 2.0**-31
    angle = (second.astype(jnp.int32).astype(float) + 0.5) * (math.pi * 2.0**-32)
    signed = jnp.where(first & 1, uniform, -uniform)  # the sign picks a half of the circle
    # The barriers make three short loops, whose turns a CPU can overlap. A loop has one output,
    # so a complex number carries both halves of the hash, or XLA would compute it twice.
    both = jax.lax.optimization_barrier(jax.lax.complex(signed, angle))
    radius = jnp.copysign(jnp.sqrt(-2 * jnp.log(abs(both.real))), both.real)
    radius, angle = jax.lax.optimization_barrier(radius), both.imag
    numbers = jnp.stack([radius * _sine(math.pi / 2 - abs(angle)), abs(radius) * _sine(angle)])
    return jax.lax.optimization_barrier(numbers).ravel()[:size].reshape(shape)


def sample_each(
    sample: Callable[[jax.Array], PyTree], key: jax.Array, shape: tuple[int, ...]
) -> PyTree:
    """A `sample_block` from a user's `sample`: each example has a key of its own."""
    count = math.prod(shape)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    keys = with_unrolled_hash(lambda key: jax.random.split(key, count))(key)
    examples = for_each_run(map_runs(with_unrolled_hash(sample), count, varying(keys)), count)
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[:-1] + shape), examples)


def with_unrolled_hash(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, in which `jax.random` gives its usual numbers by way of `threefry` above."""

    def unrolled(*arguments: PyTree) -> PyTree:
        # A function of its own, as JAX would remember the trace of a sampler that has changed.
        traced, like = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)
        inputs = jax.tree.leaves(arguments)
        leaves = replay(traced, inputs, constant=lambda value, _: value, apply=_apply_unrolled)
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    return unrolled


def _apply_unrolled(equation: Any, operands: list[Any]) -> list[Any]:
    """The barriers keep XLA from hashing again, or inverting again, for each use of a number."""
    name, barrier = equation.primitive.name, jax.lax.optimization_barrier
    if name == "erf_inv":
        return barrier(bind(equation, *operands))
    if name not in ("random_split", "random_fold_in", "random_bits") or not _is_usual(operands[0]):
        return bind(equation, *operands)
    if name == "random_fold_in":
        counts = operands[1]
    else:
        shape = equation.params["shape"]
        counts = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    words = jax.random.key_data(operands[0])
    left, right = threefry(barrier((words[0], words[1])), jnp.uint32(0), counts)
    if name != "random_bits":
        words = jnp.stack(barrier((left, right)), axis=-1)
        return [jax.random.wrap_key_data(words, impl="threefry2x32")]
    dtype = equation.outvars[0].aval.dtype
    if dtype == np.uint64:
        return [barrier(left.astype(dtype) << 32 | right.astype(dtype))]
    return [barrier((left ^ right).astype(dtype))]


def _is_usual(key: jax.Array) -> bool:
    """Whether it is one key of JAX's default kind, which hashes the positions 0, 1, 2…"""
    is_threefry = str(jax.random.key_impl(key)) == "threefry2x32"
    return is_threefry and not key.ndim and jax.threefry_partitionable.value
