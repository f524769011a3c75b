"""Three small Flax networks, their data, and checkpoints of them."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import onepass_jax as op
from experiments.transfer.chunking import conll
from onepass_jax.core.arrays import PyTree

_WORDS, _LENGTH = 128, 12


class Perceptron(nn.Module):
    width: int = 32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.relu(nn.Dense(self.width)(x)))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(8, (4, 4), strides=2, padding="VALID")(x))
        x = nn.relu(nn.Conv(16, (3, 3), padding="VALID")(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    """One causal block, which predicts the next word."""

    width: int = 16

    @nn.compact
    def __call__(self, words: jax.Array) -> jax.Array:
        places = self.param("places", nn.initializers.normal(0.1), (_LENGTH, self.width))
        x = nn.Embed(_WORDS, self.width)(words) + places
        x += nn.SelfAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(words))
        x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(_WORDS)(nn.LayerNorm()(x))


class Checkpoint(NamedTuple):
    params: PyTree
    state: optax.OptState


def digits(rows: int, *, halved: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """MNIST as vectors, or as images of 14 × 14."""
    x, y = op.data.load("mnist")
    x = np.float32(x[:rows] / x[:rows].max())
    return x.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4)) if halved else x, np.int32(y[:rows])


def text(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Stretches of CoNLL-2000, and the word that follows each of their words."""
    words = np.int32(conll(_WORDS).train.words[: rows * _LENGTH + 1])
    return words[:-1].reshape(rows, -1), words[1:].reshape(rows, -1)


def log_loss(network: nn.Module, params: PyTree, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(network.apply(params, x), y).mean()


def stepper(network: nn.Module, tx: optax.GradientTransformation) -> Callable[..., Checkpoint]:
    """One step of training on a batch."""

    def step(now: Checkpoint, x: jax.Array, y: jax.Array) -> Checkpoint:
        gradient = jax.grad(log_loss, 1)(network, now.params, x, y)
        updates, state = tx.update(gradient, now.state, now.params)
        return Checkpoint(optax.apply_updates(now.params, updates), state)

    return step


def trained(
    network: nn.Module,
    data: tuple[np.ndarray, np.ndarray],
    tx: optax.GradientTransformation,
    steps: int,
    batch_size: int,
) -> Checkpoint:
    """From a random start."""
    step = stepper(network, tx)

    @jax.jit
    def train(x: jax.Array, y: jax.Array, batches: jax.Array) -> Checkpoint:
        params = network.init(jax.random.key(0), x[:1])
        start = Checkpoint(params, tx.init(params))
        return jax.lax.scan(lambda now, i: (step(now, x[i], y[i]), None), start, batches)[0]

    batches = np.random.default_rng(0).integers(len(data[0]), size=(steps, batch_size))
    return jax.device_get(train(*data, batches))
