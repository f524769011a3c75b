"""The transforms in an ordinary Flax training loop, on mini-batches of a non-convex loss."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op

NOISE, BATCH = 0.1, 16
MODEL = nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(1)])


def predict(params, x):
    return MODEL.apply(params, x)[..., 0]


def truth(x):
    return jnp.tanh(x[..., 0] - x[..., 1]) + 0.5 * jnp.tanh(2 * x[..., 1])


def train(tx, curvature=False):
    def step(carry, key):
        params, state = carry
        z = jax.random.normal(key, (BATCH, 3))
        x, y = z[:, :2], truth(z) + NOISE * z[:, 2]

        def loss(params):
            return jnp.mean((predict(params, x) - y) ** 2) / 2

        keywords = {"value_fn": loss, "batch_size": BATCH}
        if curvature:
            keywords["curvature"] = jax.vmap(jax.grad(predict), (None, 0))(params, x)
        updates, state = tx.update(jax.grad(loss)(params), state, params, **keywords)
        return (optax.apply_updates(params, updates), state), None

    params = MODEL.init(jax.random.key(0), jnp.zeros(2))
    keys = jax.random.split(jax.random.key(1), 1500)
    return jax.lax.scan(step, (params, tx.init(params)), keys)[0]


def unexplained(params):
    x = np.random.default_rng(0).normal(size=(2000, 2))
    return float(jnp.mean((predict(params, x) - truth(x)) ** 2) / jnp.var(truth(x)))


@pytest.mark.slow
def test_the_average_beats_a_noisy_iterate():
    params, state = train(op.averaged(optax.adam(0.05), start=1000))
    assert unexplained(op.averaged_params(state)) < min(unexplained(params), 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("link", "curvature"),
    [
        (op.scale_by_inverse_hessian(damping=10.0, forgetting=0.01), False),
        (op.scale_by_inverse_hessian(damping=10.0, forgetting=0.01, diagonal=True), False),
        (op.scale_by_inverse_fisher(damping=10.0, forgetting=0.01), True),
        (op.scale_by_inverse_fisher("empirical", damping=10.0, forgetting=0.01), False),
    ],
    ids=["hessian", "diagonal hessian", "model fisher", "empirical fisher"],
)
def test_preconditioners_fit_a_network(link, curvature):
    params, _ = train(optax.chain(link, optax.scale_by_learning_rate(0.02)), curvature)
    assert unexplained(params) < 0.05
