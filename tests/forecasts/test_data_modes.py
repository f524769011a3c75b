"""Forecasts on large tables, against the full recursion written out, and against runs."""

import jax
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.problems import from_data

STEPS = [5, 50, 200]


def table(kind, rows=250, width=70):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, width)) / np.arange(1, width + 1) ** 0.5 + 0.2
    if kind == "heavy":
        x *= rng.standard_t(3, (rows, 1))
    if kind == "sparse":
        x = 1.0 * (rng.random((rows, width)) < np.geomspace(0.4, 0.02, width))
    return x, x @ rng.normal(size=(width, 2)) + rng.normal(size=(rows, 2))


def sgd_risk(x, y, start, gain, batch_size=1, decay=0.0):
    """The exact excess risk at `STEPS`, from the whole second moment of each target's error."""
    h, risks = x.T @ x / len(x), np.zeros(max(STEPS) + 1)
    for target, first in zip(y.T, start.T, strict=True):
        best = np.linalg.lstsq(x, target)[0]
        mean, covariance = first - best, np.zeros_like(h)
        keep = (1 - gain * decay) * np.eye(len(h)) - gain * h
        for step in range(1, len(risks)):
            squares = (x @ (best + mean) - target) ** 2 + np.sum(x @ covariance * x, axis=1)
            noise = (x.T * squares) @ x / len(x) - h @ (covariance + np.outer(mean, mean)) @ h
            mean = keep @ mean - gain * decay * best
            covariance = keep @ covariance @ keep + gain**2 * noise / batch_size
            risks[step] += (mean @ h @ mean + np.vdot(h, covariance)) / 2
    return risks[STEPS]


@pytest.mark.filterwarnings("ignore::onepass_jax.OnePassWarning")
@pytest.mark.parametrize("kind", ["heavy", pytest.param("sparse", marks=pytest.mark.slow)])
def test_each_number_that_is_given_is_near_the_exact_one(kind):
    x, y = table(kind)
    problem, edge = from_data((x, y), fit_intercept=False), 2 / np.sum(x**2, axis=1).max()
    gains = [0.3 * edge, edge, 2 * edge, 4 * edge]
    sweep = op.sweep(optax.sgd, learning_rate=gains)
    found = op.forecast(problem, sweep, steps=STEPS)
    assert found.refused  # the sweep reaches past what can be forecast
    for gain, each in zip(gains, found.values(), strict=False):
        ratio = each.excess_risk / sgd_risk(x, y, np.zeros((70, 2)), gain)
        assert not each.exact
        assert np.nanmax(abs(ratio - 1)) < (0.02 if gain < edge else 0.1)


@pytest.mark.slow
def test_weight_decay_from_any_start_beside_flat_directions():
    x, y = table("dense")
    x[:, 5], x[:, 6] = 0, x[:, 7]
    start = np.random.default_rng(1).normal(size=(70, 2))
    problem = from_data((x, y), fit_intercept=False, init=start)
    tx = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.05))
    found = op.forecast(problem, tx, steps=STEPS, batch_size=4)
    np.testing.assert_allclose(found.excess_risk, sgd_risk(x, y, start, 0.05, 4, 0.1), rtol=0.02)


@pytest.mark.parametrize("width", [4, 14])
def test_a_small_table_with_several_targets_stays_exact(width):
    x, y = table("heavy", width=width)
    found = op.forecast(from_data((x, y), fit_intercept=False), optax.sgd(0.01), steps=STEPS)
    assert found.exact
    expected = sgd_risk(x, y, np.zeros((width, 2)), 0.01)
    np.testing.assert_allclose(found.excess_risk, expected, rtol=2e-3)


def classes(count, width):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, width)) / np.arange(1, width + 1) ** 0.5
    return x, np.argmax(x @ rng.normal(size=(width, count)) + rng.gumbel(size=(2000, count)), 1)


def test_a_softmax_has_no_forecast_until_it_is_near_its_optimum():
    problem = from_data(classes(4, 6), loss="log", l2=0.01)
    with pytest.warns(op.OnePassWarning, match="NaN"):
        found = op.forecast(problem, optax.sgd(0.02), steps=[30, 20_000])
    assert np.isnan(found.excess_risk).tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "width"), [(10, 16), (2, 140)])
def test_a_log_loss_near_its_optimum_follows_the_runs(count, width):
    data, options = classes(count, width), {"loss": "log", "l2": 0.003}
    problem = from_data(data, init=0.97 * from_data(data, **options).optimum, **options)
    methods = {"momentum": optax.sgd(0.02, 0.9), "average": op.averaged(optax.sgd(0.1))}
    options = {"record": [30, 300, 1000], "batch_size": 8, "covariances": False}
    runs = op.study(problem, methods, key=jax.random.key(0), runs=128, forecast=True, **options)
    for name in methods:
        found = runs[name]
        for error in ("excess_risk", "squared_error"):
            gap = abs(getattr(found.forecast, error) - getattr(found, error))
            assert (
                gap < 0.05 * getattr(found, error) + 4 * getattr(found, f"{error}_stderr")
            ).all()


@pytest.mark.slow
def test_a_study_of_many_targets_forms_neither_h_nor_g():
    x, _ = table("sparse")
    y = np.random.default_rng(1).normal(size=(250, 20))
    problem, options = from_data((x, y)), {"key": jax.random.key(0), "covariances": False}
    runs = op.study(problem, optax.sgd(0.05), runs=64, record=STEPS, forecast=True, **options)
    assert "truth" not in vars(problem.model)
    found = runs["method"]
    np.testing.assert_allclose(found.forecast.excess_risk, found.excess_risk, rtol=0.1)
    with pytest.raises(op.InputError, match="Give your own"):
        op.study(problem, **options)
