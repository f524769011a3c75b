"""Small networks as nested lists of arrays, and one loop that trains them with any transform."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import onepass_jax as op

Layers = list[dict[str, jax.Array]]
# For tables of words, where a rare word needs a larger gain than a frequent one.
AVERAGED_ADAM = op.averaged(optax.adam(0.01), decay=3)


def layers(key: jax.Array, *widths: int) -> Layers:
    return [
        {"w": jax.random.normal(jax.random.fold_in(key, i), (m, n)) / m**0.5, "b": jnp.zeros(n)}
        for i, (m, n) in enumerate(itertools.pairwise(widths))
    ]


def forward(network: Layers, x: jax.Array) -> jax.Array:
    """The last layer's scores, with a ReLU after each of the others."""
    for layer in network[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ network[-1]["w"] + network[-1]["b"]


def log_loss(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


@functools.partial(jax.jit, static_argnames=("loss", "tx", "batch"))
def train(
    loss: Callable[..., jax.Array],
    tx: optax.GradientTransformation,
    params: Any,
    data: tuple[Any, ...],
    key: jax.Array,
    *,
    steps: int,
    batch: int,
    rows: int | None = None,
) -> Any:
    """The averaged parameters, after steps on batches drawn from the first `rows` of `data`.

    The loss is `loss(params, key, *batch)`, with a new key at each step for any noise it needs.
    """

    def step(t: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        rows_key, noise_key = jax.random.split(jax.random.fold_in(key, t))
        drawn = jax.random.randint(rows_key, (batch,), 0, len(data[0]) if rows is None else rows)
        gradient = jax.grad(loss)(params, noise_key, *(array[drawn] for array in data))
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    return op.averaged_params(jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[1])
