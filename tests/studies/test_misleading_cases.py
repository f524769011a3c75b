"""Heavy tails, rounding, absurd sizes and odd names get a true result or a clear refusal."""

import io
import itertools
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import onepass_jax as op

KEY = jax.random.key(0)
MEAN = op.problems.gaussian_mean()
RUNNING_MEAN = op.sgd(op.gains.inverse_time())


def mean_of(sample, mean, variance):
    truth = {"optimum": mean, "hessian": [[1.0]], "gradient_covariance": [[variance]]}
    return op.Problem(loss=lambda w, x: (w - x) ** 2 / 2, sample=sample, init=0.0, **truth)


@pytest.mark.slow
@pytest.mark.parametrize("forecast", [None, False])
def test_heavy_tailed_noise_is_no_divergence_and_an_unstable_gain_is(forecast):
    problem = mean_of(lambda k: jnp.exp(2 * jax.random.normal(k)), np.e**2, np.e**8 - np.e**4)
    methods = {
        "slow": op.sgd(0.05),
        "fast": op.sgd(0.5),
        "mean": RUNNING_MEAN,
        "wild": op.sgd(2.01),
    }
    with pytest.warns(op.OnePassWarning, match="runs of wild"):
        result = op.study(problem, methods, steps=1000, key=KEY, forecast=forecast)
    assert [result[name].diverged for name in ("slow", "fast", "mean")] == [0, 0, 0]
    assert result["wild"].diverged > 0.99 * result.runs


@pytest.mark.slow
def test_a_few_runs_that_are_lost_for_good_have_diverged():
    """An example past 3.5 throws a run to where the loss is flat: 1 − Φ(3.5)¹⁰⁰ = 2.3% of them."""

    def update(grads, state, params, *, example, **_):
        return jnp.where(params > 10, 0, -0.01 * grads + 20 * (example[0] > 3.5)), state

    tx = optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)
    with pytest.warns(op.OnePassWarning, match="further from the optimum"):
        result = op.study(
            mean_of(jax.random.normal, 0.0, 1.0), tx, steps=100, key=KEY, forecast=False
        )
    lost = result["method"].estimates > 10
    assert result["method"].diverged
    assert not result["method"].diverged_runs[~lost].any()


@pytest.mark.slow
def test_float32_rounding_is_named_where_it_matters():
    problem = mean_of(lambda key: 1000 + jax.random.normal(key), 1000.0, 1.0)
    methods = {"claim": op.Method(RUNNING_MEAN, limit="efficient"), "plain": RUNNING_MEAN}
    methods |= {"short": op.Method(RUNNING_MEAN, steps=2000), "constant": op.sgd(0.05)}
    with pytest.warns(op.OnePassWarning, match="For (claim|plain), float32 rounding"):
        result = op.study(problem, methods, steps=10**5, runs=512, key=KEY)
    assert [result[name].verdict for name in methods] == ["not-yet", None, None, None]
    assert [bool(result[name].follows_forecast) for name in methods] == [False, False, True, True]
    assert ["float64" in result[name].reason for name in methods] == [True, True, False, False]


def test_a_factory_that_takes_the_batch_size_runs_with_it():
    methods = {"swept": op.sweep(lambda batch_size: op.sgd(1.0), batch_size=[10])}
    result = op.study(MEAN, methods, steps=2, runs=128, key=KEY, forecast=False)
    found = result["swept[batch_size=10]"]
    assert found.t[-1] == 20
    assert (
        abs(found.squared_error[-1] - 1 / 10) < 5 * np.sqrt(2 / 128) / 10
    )  # the last batch's mean


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: op.study(MEAN, key=KEY, steps=range(10**9)), "steps must be a whole number"),
        (lambda: op.study(MEAN, key=KEY, record=range(10**9)), "record has more than"),
        (lambda: op.study(MEAN, key=KEY, record=itertools.count(1)), "record has more than"),
        (lambda: op.sweep(op.sgd, learning_rate=range(10**9)), "learning_rate has more than"),
        (lambda: op.sweep(dict, **dict.fromkeys("abc", range(1000))), "not 1,000,000,000"),
        (lambda: op.fit([[0], [1]], [0, 1], classes=range(10**9)), "classes has more than"),
    ],
)
def test_a_billion_values_are_refused_before_they_are_listed(call, message):
    with pytest.raises(op.InputError, match=message):
        call()


@pytest.mark.slow
def test_control_characters_in_names_leave_every_svg_valid():
    odd = "\x00\uffff"
    problem = op.problems.from_data((np.c_[[0.0, 1, 2, 3]], [1.0, 4, 4, 7]), name=odd)
    methods = {
        odd: op.sweep(lambda **gain: op.inference.plug_in(op.asgd(gain[odd])), **{odd: [0.1, 0.2]})
    }
    options = {"steps": 20, "runs": 4, "key": KEY, "forecast": False}
    result = op.study(problem, methods, metrics={odd: jnp.sum}, **options)
    for axes in (
        result.plot(),
        result.plot(x=odd, y=odd),
        result.plot_coverage(),
        result.plot_length(),
        result.plot_qq(),
        result.compare(*result, odd).plot(),
        op.forecast(problem, op.sgd(0.1), steps=10).plot(),
    ):
        axes.figure.savefig(file := io.BytesIO(), format="svg")
        plt.close(axes.figure)
        ElementTree.fromstring(file.getvalue())
        assert rb"\x00\uffff" in file.getvalue()
