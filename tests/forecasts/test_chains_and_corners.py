"""Forecasts on chains, with no loss and at a corner; and the refusal of the rest."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.forecasts.extrapolation import errors_of
from onepass_jax.methods.standard import standard_methods
from tests.forecasts.helpers import dynamics_of

P, REWARDS = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([[1.0, -2.0], [0.0, 3.0]])
FEATURES = np.array([[1.0, 0.0], [0.5, 1.0]])
AVERAGED = op.asgd(op.gains.power_law(0.3, power=0.6))
MEAN = {"loss": lambda w, x: (w - x) ** 2 / 2, "init": 0.0}
slow = pytest.mark.slow


@pytest.mark.parametrize("batch_size", [1, pytest.param(7, marks=slow)])
def test_the_mean_of_an_autoregression(batch_size):
    problem, steps = op.problems.autoregressive_mean(0.99), np.array([1, 2, 50, 200, 10**4, 10**7])
    found = op.forecast(
        problem, op.sgd(op.gains.inverse_time()), steps=steps, batch_size=batch_size
    )
    expected = op.theory.correlation_inflation(0.99, found.t)
    np.testing.assert_allclose(found.t * found.squared_error, expected, rtol=1e-3)
    assert (found.exact, found.rate, found.limit) == (True, 1, pytest.approx(199, rel=1e-3))


@pytest.mark.parametrize(
    ("trajectory", "batch_size"),
    [(True, 1), pytest.param(True, 3, marks=slow), pytest.param(False, 1, marks=slow)],
)
def test_td_against_every_path(trajectory, batch_size):
    problem = op.problems.temporal_difference(P, REWARDS, features=FEATURES, trajectory=trajectory)
    steps, expected = 6 // batch_size, 0
    for states in itertools.product(range(2), repeat=7 if trajectory else 12):
        moves = np.array([states[:-1], states[1:]]) if trajectory else np.reshape(states, (2, -1))
        starts = moves[0, :1] if trajectory else moves[0]
        chance = np.prod(np.array([0.75, 0.25])[starts]) * np.prod(P[*moves])
        w = velocity = np.zeros(2)
        for i, j in np.split(moves, steps, axis=1):
            surprises = FEATURES[i] @ w - REWARDS[i, j] - 0.8 * FEATURES[j] @ w
            velocity = 0.5 * velocity + surprises @ FEATURES[i] / batch_size
            w = w - 0.2 * velocity
        expected += chance * np.sum((w - problem.optimum) ** 2)
    found = op.forecast(problem, optax.sgd(0.2, momentum=0.5), steps=[steps], batch_size=batch_size)
    assert found.exact
    assert found.squared_error[0] == pytest.approx(expected, rel=1e-5)


@slow
def test_averaged_td_on_a_trajectory_tends_to_the_long_run_limit():
    problem = op.problems.temporal_difference(P, REWARDS, features=FEATURES, trajectory=True)
    found = op.forecast(problem, AVERAGED, steps=10)
    assert (found.rate, found.limit) == (1, pytest.approx(problem.efficient_limit, rel=0.01))


@slow
def test_quantile_regression_follows_its_runs_from_afar_and_tends_to_its_limit():
    problem = op.problems.quantile_regression(
        [1, 0.3], quantile=0.8, eigenvectors="random", init=-2
    )
    methods = {"average": AVERAGED, "momentum": optax.sgd(0.03, momentum=0.8)}
    result = op.study(problem, methods, runs=2048, steps=2000, key=jax.random.key(0), forecast=True)
    for found in result.methods.values():
        gap = np.abs(found.squared_error - found.forecast.squared_error)
        assert np.all(gap <= 5 * found.squared_error_stderr + 0.02 * found.squared_error)
    assert result["average"].forecast.limit == pytest.approx(problem.efficient_limit, rel=0.01)


@slow
def test_a_loss_behind_stop_gradient_gets_the_forecast_of_td():
    def loss(w, example):
        here, reward, there = example
        return (w @ here - jax.lax.stop_gradient(reward + 0.8 * w @ there)) ** 2 / 2

    built_in = op.problems.temporal_difference(P, REWARDS, features=FEATURES)
    own = op.Problem(loss=loss, sample_block=built_in.sample_block, init=np.zeros(2), samples=2**17)
    found, exact = (op.forecast(each, op.sgd(0.05), steps=[100, 10**4]) for each in (own, built_in))
    np.testing.assert_allclose(found.squared_error, exact.squared_error, rtol=0.1)


@slow
def test_the_rounding_of_an_average_is_no_jump():
    problem = op.problems.logistic_regression(np.geomspace(1, 0.1, 10))
    setup = dynamics_of(problem, standard_methods(problem, 1).asgd.method, 1)
    assert errors_of(setup, [1]).squared_error == pytest.approx(10, rel=0.1)  # |w₀ − w*|²


def walk(key, x):
    return x, x / 2 + jax.random.normal(key)


@pytest.mark.parametrize(
    ("make", "method", "message"),
    [
        (lambda: op.Problem(**MEAN, start=jax.random.normal, transition=walk), AVERAGED, "chain"),
        (
            lambda: op.problems.from_data(([[0], [1]], [0, 2]), sampling="reshuffle"),
            AVERAGED,
            "pass",
        ),
        (lambda: op.problems.autoregressive_mean(0.5), optax.adam(0.1), "only a linear"),
        pytest.param(
            lambda: op.problems.quantile_regression([1]),
            optax.adam(0.1),
            "only a linear",
            marks=slow,
        ),
        pytest.param(
            lambda: op.Problem(
                loss=lambda w, x: jnp.abs(w - x),
                sample=jax.random.normal,
                init=1.0,
                optimum=0.0,
                samples=2**14,
            ),
            AVERAGED,
            "has a corner",
            marks=slow,
        ),
    ],
)
def test_what_has_no_forecast_says_why(make, method, message):
    with pytest.raises(op.InputError, match=message):
        op.forecast(make(), method, steps=10)
