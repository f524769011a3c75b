"""Small networks as nested lists of arrays, and one loop that trains them with any transform.

NumPy makes the random draws, as JAX's would take longer to compile than these networks to train.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import onepass_jax as op

Layers = list[dict[str, Any]]
Loss = Callable[..., jax.Array]
# Averaged Adam suits tables of words, where a rare word needs a larger gain than a frequent one.
ADAM = op.averaged(optax.adam(0.01), decay=3)
_CHUNK = 50  # steps in one compiled call


def layers(rng: np.random.Generator, *widths: int) -> Layers:
    return [
        {"w": rng.standard_normal((m, n), np.float32) / m**0.5, "b": np.zeros(n, np.float32)}
        for m, n in itertools.pairwise(widths)
    ]


@jax.jit
def forward(network: Layers, x: Any) -> jax.Array:
    """The last layer's scores, with a ReLU after each of the others."""
    for layer in network[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ network[-1]["w"] + network[-1]["b"]


def log_loss(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def train(
    loss: Loss,
    tx: optax.GradientTransformation,
    params: Any,
    *data: np.ndarray,
    seed: int,
    steps: int,
    batch: int,
    corrupt: Callable[[np.random.Generator, np.ndarray], np.ndarray] | None = None,
) -> Any:
    """The averaged parameters after about `steps` steps on `loss(params, *rows of data)`.

    With `corrupt`, the loss also gets a freshly corrupted copy of its first array.
    """
    rng, carry = np.random.default_rng([seed, 1]), (params, _start(tx, params))
    for _ in range(round(steps / _CHUNK)):
        rows = rng.integers(len(data[0]), size=(_CHUNK, batch))
        batches = [array[rows] for array in data]
        if corrupt:
            batches.append(corrupt(rng, batches[0]))
        carry = jax.block_until_ready(_steps(loss, tx, carry, batches))
    return jax.device_get(op.averaged_params(carry[1]))


@functools.partial(jax.jit, static_argnums=0)
def _start(tx: optax.GradientTransformation, params: Any) -> Any:
    return tx.init(params)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _steps(loss: Loss, tx: optax.GradientTransformation, carry: Any, batches: Any) -> Any:
    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, *batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, carry, batches)[0]
