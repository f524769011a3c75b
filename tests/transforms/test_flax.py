"""The transforms in an ordinary Flax training loop, on mini-batches of a non-convex loss."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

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


def test_the_average_beats_a_noisy_iterate():
    params, state = train(op.averaged(optax.adam(0.05), start=1000))
    assert unexplained(op.averaged_params(state)) < min(unexplained(params), 0.01)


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


def train_nnx(tx, steps=3):
    """The model, its optimiser, and the parameters after each step of a loss |w|²/2."""
    model = nnx.Linear(2, 1, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer, path = nnx.Optimizer(model, tx, wrt=nnx.Param), []

    @nnx.jit
    def step(model, optimizer):
        def loss(params):
            return optax.tree.norm(params, squared=True) / 2

        optimizer.update(model, nnx.state(model), value_fn=loss)

    for _ in range(steps):
        step(model, optimizer)
        path.append({"kernel": model.kernel[...], "bias": model.bias[...]})
    return model, optimizer, path


@pytest.mark.parametrize("form", [lambda params: params, nnx.as_pure], ids=["variables", "arrays"])
def test_nnx_parameters_fill_the_holes_of_a_partial_average(form):
    def labels(params):
        return jax.tree.map_with_path(lambda path, _: path[0].key, params)

    tx = optax.partition({"kernel": op.asgd(0.5), "bias": optax.sgd(0.5)}, labels)
    model, optimizer, path = train_nnx(tx)
    with pytest.raises(op.InputError, match=r"averaged_params\(state, params\)"):
        op.averaged_params(optimizer.opt_state)
    params = form(nnx.state(model, nnx.Param))
    average = op.averaged_params(optimizer.opt_state, params)
    assert jax.tree.structure(average) == jax.tree.structure(params)
    nnx.update(model, average)
    np.testing.assert_allclose(model.kernel[...], np.mean([w["kernel"] for w in path], 0), 1e-6)
    np.testing.assert_array_equal(model.bias[...], path[-1]["bias"])


@pytest.mark.parametrize(
    "wrap",
    [
        op.inference.plug_in,
        op.inference.random_scaling,
        lambda tx: op.inference.batch_means(tx, batch_length=1),
        lambda tx: op.inference.bootstrap(tx, key=jax.random.key(0), copies=4),
    ],
    ids=["plug-in", "random scaling", "batch means", "bootstrap"],
)
def test_nnx_gives_the_average_and_intervals_around_it(wrap):
    model, optimizer, path = train_nnx(wrap(op.asgd(0.25)))
    lower, upper = op.inference.conf_int(optimizer.opt_state)
    nnx.update(model, op.averaged_params(optimizer.opt_state))
    mean = np.mean([w["kernel"] for w in path], 0)
    np.testing.assert_allclose(model.kernel[...], mean, 1e-6)
    np.testing.assert_allclose((lower["kernel"] + upper["kernel"]) / 2, mean, atol=1e-5)
    assert (lower["kernel"] < upper["kernel"]).all()
