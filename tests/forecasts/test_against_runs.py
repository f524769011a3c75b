"""Forecasts against the study engine, with which they share no code."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
GAUSSIAN = op.problems.gaussian_regression(np.geomspace(1, 0.2, 4))
LOGISTIC = op.problems.logistic_regression(np.geomspace(1, 0.3, 3))
RANDHIE = op.problems.randhie()
WARM_STABLE_DECAY = optax.join_schedules(
    [
        optax.linear_schedule(0, 0.01, 100),
        optax.constant_schedule(0.01),
        optax.linear_schedule(0.01, 0, 400),
    ],
    [100, 1600],
)
LINEAR = {
    "nesterov": optax.sgd(optax.warmup_cosine_decay_schedule(0, 0.002, 100, 2000), 0.9, True),
    "schedule-free": optax.contrib.schedule_free_sgd(0.01),
    "lookahead": optax.lookahead(optax.sgd(WARM_STABLE_DECAY), 5, 0.5),
    "MultiSteps": optax.MultiSteps(op.averaged(optax.sgd(0.03)), 3),
}
ADAPTIVE = {
    "adam": optax.adam(0.01),
    "adamw": optax.adamw(WARM_STABLE_DECAY, weight_decay=0.05),
    "rmsprop": optax.rmsprop(0.01),
    "adagrad": optax.adagrad(0.5),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.02)),
}


def measured(problem, tx, batch_size=1, steps=2000):
    options = {"steps": steps, "batch_size": batch_size, "forecast": False}
    return op.study(problem, {"it": tx}, runs=4096, key=KEY, **options)["it"]


@pytest.mark.parametrize(
    ("problem", "batch_size", "name"),
    [
        (GAUSSIAN, 1, "nesterov"),
        (GAUSSIAN, 8, "MultiSteps"),
        (RANDHIE, 1, "lookahead"),
        (RANDHIE, 8, "schedule-free"),
    ],
)
def test_the_exact_class_is_within_the_runs_own_error_at_every_record(problem, batch_size, name):
    runs = measured(problem, LINEAR[name], batch_size)
    found = op.forecast(problem, LINEAR[name], steps=runs.t // batch_size, batch_size=batch_size)
    assert found.exact
    for error in ("squared_error", "excess_risk"):
        mean, stderr = getattr(runs, error), getattr(runs, f"{error}_stderr")
        assert np.all(np.abs(getattr(found, error) - mean) <= 4.5 * stderr + 1e-5 * mean)
        assert np.all(stderr < 0.03 * mean)


@pytest.mark.parametrize(
    ("problem", "batch_size", "name"),
    [
        (GAUSSIAN, 1, "clipped"),
        (GAUSSIAN, 1, "adamw"),
        (RANDHIE, 1, "adam"),
        (RANDHIE, 8, "rmsprop"),
        (LOGISTIC, 1, "adagrad"),
        (LOGISTIC, 8, "adam"),
        (LOGISTIC, 1, "MultiSteps"),
    ],
)
def test_the_rest_is_within_ten_per_cent_from_step_1000(problem, batch_size, name):
    tx = (LINEAR | ADAPTIVE)[name]
    runs = measured(problem, tx, batch_size)
    late = runs.t >= 1000 * batch_size
    found = op.forecast(problem, tx, steps=runs.t[late] // batch_size, batch_size=batch_size)
    assert not found.exact
    np.testing.assert_allclose(found.squared_error, runs.squared_error[late], rtol=0.10)
    assert np.all(runs.squared_error_stderr[late] < 0.02 * runs.squared_error[late])


def test_the_bias_of_a_constant_gain_off_least_squares_is_forecast():
    problem, tx = op.problems.logistic_regression([1.0], optimum=2.0), op.asgd(0.5)
    runs, found = measured(problem, tx, steps=5000), op.forecast(problem, tx, steps=[5000])
    assert found.squared_bias[0] > 2 * found.variance[0]
    assert found.squared_bias[0] == pytest.approx(runs.bias[-1, 0] ** 2, rel=0.2)


CORNER = op.Problem(
    loss=lambda w, x: jnp.abs(w - x) + w**2 / 20,
    sample=jax.random.normal,
    **{"init": 1.0, "optimum": 0.0, "hessian": 0.898, "gradient_covariance": 1.0},
)


@pytest.mark.parametrize(
    ("problem", "tx", "reason"),
    [
        (GAUSSIAN, optax.amsgrad(0.01), "largest value so far|too far from normal"),
        (CORNER, optax.sgd(0.01), "corner"),
        (GAUSSIAN, optax.contrib.acprop(0.01), "rare runs|too far from normal"),
    ],
)
def test_what_has_no_forecast_is_refused_with_the_reason(problem, tx, reason):
    with pytest.raises(op.InputError, match=reason):
        op.forecast(problem, tx, steps=[10_000])


def test_a_step_that_cannot_be_trusted_is_nan_with_the_reason():
    with pytest.warns(op.OnePassWarning, match="No forecast can be trusted at t = 300"):
        found = op.forecast(RANDHIE, ADAPTIVE["adam"], steps=[300, 2000])
    assert found.uncertainty[0] > 0.12 > found.uncertainty[1]
    for errors in (found.squared_error, found.excess_risk, found.variance, found.squared_bias):
        assert np.isnan(errors).tolist() == [True, False]
    assert found.reason in str(found)


def test_tuning_beats_a_grid_of_ten():
    def momentum(learning_rate, momentum):
        return optax.sgd(optax.linear_schedule(learning_rate, 0, 300), momentum)

    ranges = {"learning_rate": (1e-3, 1.0), "momentum": (0.0, 0.95)}
    best = op.tune(GAUSSIAN, momentum, steps=300, **ranges)
    grid = op.sweep(momentum, learning_rate=np.geomspace(1e-3, 0.2, 5), momentum=[0.0, 0.5])
    methods = {"tuned": best.method, "grid": grid}
    result = op.study(GAUSSIAN, methods, runs=8192, steps=300, key=KEY, forecast=False)
    squares = {name: np.sum((w - 1.0) ** 2, axis=1) for name, w in result.estimates.items()}
    tuned = squares.pop("tuned")
    assert len(squares) == 10
    for other in squares.values():  # on the same draws, so the difference has its own error
        assert np.mean(other - tuned) > 3 * np.std(other - tuned) / np.sqrt(8192)
    assert best.forecast.squared_error[-1] == pytest.approx(tuned.mean(), rel=0.05)


def test_tuning_finds_a_known_optimum_even_if_the_factory_branches():
    def sgd(gain):
        return op.sgd(op.gains.inverse_time(float(gain), t0=3))

    best = op.tune(op.problems.gaussian_mean(0.0), sgd, steps=10**5, gain=(0.6, 3.0))
    assert best.hyperparameters["gain"] == pytest.approx(1, abs=0.03)  # c²/(2c − 1) is least there
    assert not best.at_edge
    with pytest.raises(op.InputError, match="unstable"):
        op.tune(GAUSSIAN, optax.sgd, steps=1000, learning_rate=(2.0, 5.0))
    with pytest.raises(op.InputError, match="range"):
        op.tune(GAUSSIAN, optax.sgd, steps=1000, learning_rate=0.1)
