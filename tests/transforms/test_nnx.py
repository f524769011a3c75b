"""The transforms under Flax NNX, whose variables wrap the parameters."""

import jax
import numpy as np
import optax
import pytest

import onepass_jax as op

# NNX reads JAX's private names, and so cannot be imported until Flax catches up with a new JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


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


@pytest.mark.slow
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
