"""Searches over forecasts, against closed forms and against a plain recursion in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.forecasts.design import curves, search
from onepass_jax.forecasts.design.ranges import Range

slow = pytest.mark.slow
H = 1 / np.arange(1.0, 21) ** 2
PROBLEM, MEAN = op.problems.gaussian_regression(H), op.problems.gaussian_mean()
GAINS = {"learning_rate": (1e-4, 2.0)}


def squares_after(gains, batch_size=1):
    """Each E u² of SGD on `PROBLEM`, a step at a time."""
    squares = np.ones(len(H))
    for gain in gains:
        noise = H * (1 + H * squares + H @ squares) / batch_size
        squares = (1 - gain * H) ** 2 * squares + gain**2 * noise
    return squares


def risk_after(gains, batch_size=1):
    return H @ squares_after(gains, batch_size) / 2


def least_over_peaks(unit, batch_size=1):
    def log_risk(log_peak):
        return np.log(risk_after(np.exp(log_peak) * unit, batch_size))

    return np.exp(
        scipy.optimize.minimize_scalar(log_risk, bounds=(-9, np.log(edge(batch_size)))).fun
    )


def edge(batch_size):
    """Σ ηh/(2b − (b + 1)ηh) = 1 for Gaussian inputs."""

    def excess(gain):
        return np.sum(gain * H / (2 * batch_size - (batch_size + 1) * gain * H)) - 1

    return scipy.optimize.brentq(excess, 1e-9, 2 * batch_size / (batch_size + 1) - 1e-12)


def running_mean():
    return op.sgd(op.gains.inverse_time())


@pytest.mark.parametrize("batch_size", [1, pytest.param(64, marks=slow)])
def test_the_edge_of_sgd_is_within_a_thousandth_of_the_closed_form(batch_size):
    found = op.largest_stable(PROBLEM, optax.sgd, batch_size=batch_size, learning_rate=(0.01, 5.0))
    assert found == pytest.approx(edge(batch_size), rel=1e-3)


@slow
def test_the_edge_of_heavy_ball_under_additive_noise():
    heavy_ball = functools.partial(optax.sgd, momentum=0.6)
    found = op.largest_stable(MEAN, heavy_ball, learning_rate=(0.1, 9.0))
    assert found == pytest.approx(2 * (1 + 0.6), rel=1e-3)
    for ends, cause in (((0.1, 1.0), "still stable"), ((4.0, 9.0), "unstable even")):
        with pytest.raises(op.InputError, match=cause):
            op.largest_stable(MEAN, heavy_ball, learning_rate=ends)


@slow
def test_the_gain_with_the_least_risk_is_not_that_with_the_least_squared_error():
    by_risk = op.tune(PROBLEM, optax.sgd, steps=500, minimize="excess_risk", **GAINS)
    assert by_risk.forecast.excess_risk[-1] == pytest.approx(
        least_over_peaks(np.ones(500)), rel=3e-3
    )
    by_error = op.tune(PROBLEM, optax.sgd, steps=500, **GAINS)
    assert by_error.forecast.excess_risk[-1] > 1.5 * by_risk.forecast.excess_risk[-1]
    assert "MSE" in repr(by_risk)
    assert "excess risk" in repr(by_error)


@slow
def test_the_gradient_finds_knots_as_good_as_a_plain_search_does():
    places, names = np.linspace(0, 300, 4), "abcd"

    def factory(**knots):
        values = jnp.array([knots[name] for name in names])
        return optax.sgd(lambda t: jnp.interp(t, places, values))

    ranges = dict.fromkeys(names, (1e-4, 0.5))
    best = op.tune(PROBLEM, factory, steps=300, minimize="excess_risk", **ranges)
    plain = scipy.optimize.minimize(
        lambda x: np.log(risk_after(np.interp(np.arange(300), places, np.exp(x)))),
        np.full(4, -3.0),
        bounds=[np.log(ranges["a"])] * 4,
    )
    assert best.forecast.excess_risk[-1] == pytest.approx(np.exp(plain.fun), rel=0.01)


@slow
def test_a_batch_size_is_tuned_for_a_fixed_gain_and_goes_with_the_method():
    options = {"examples": 4096, "minimize": "excess_risk"}
    best = op.tune(PROBLEM, lambda: optax.sgd(0.5), batch_size=(1, 1000), **options)
    least = min(risk_after([0.5] * (4096 // size), size) for size in range(2, 60))
    assert least <= best.forecast.excess_risk[-1] * 1.002 <= 1.02 * least
    assert best.method.batch_size == best.hyperparameters["batch_size"] == best.forecast.batch_size


@slow
def test_a_tuned_schedule_is_stable_and_beats_each_shape_at_its_best():
    steps, t = 1000, np.arange(1000)
    best = op.tune_schedule(PROBLEM, optax.sgd, steps=steps, minimize="excess_risk")
    gains = np.asarray(jax.vmap(best.schedule)(t))
    assert best.forecast.excess_risk[-1] == pytest.approx(risk_after(gains), rel=2e-3)
    assert gains.max() < edge(1)
    shapes = {"constant": np.ones(steps), "linear": 1 - t / steps}
    shapes["cosine"] = (1 + np.cos(np.pi * t / steps)) / 2
    for name, unit in shapes.items():
        assert best.baselines[name].value == pytest.approx(least_over_peaks(unit), rel=5e-3)
    assert risk_after(gains) < 0.99 * min(each.value for each in best.baselines.values())
    assert len(best.plot().lines) == 5


@slow
def test_a_study_confirms_a_schedule_and_a_momentum_that_were_tuned_on_real_data():
    problem, options = op.problems.randhie(), {"steps": 300, "batch_size": 4}
    best = op.tune_schedule(problem, optax.sgd, momentum=(0.0, 0.9), **options)
    constant = best.baselines["constant"]
    methods = {"tuned": best.method}
    methods["constant"] = optax.sgd(constant.schedule, constant.hyperparameters["momentum"])
    runs = op.study(problem, methods, runs=2048, key=jax.random.key(0), forecast=False, **options)
    for name, expected in (
        ("tuned", best.forecast.squared_error[-1]),
        ("constant", constant.value),
    ):
        assert (
            abs(runs[name].squared_error[-1] - expected) < 4 * runs[name].squared_error_stderr[-1]
        )
    assert runs["tuned"].squared_error[-1] < 0.8 * runs["constant"].squared_error[-1]


@slow
def test_a_scaling_law_says_whether_it_is_one_yet():
    law = op.scaling_law(MEAN, running_mean, examples=np.geomspace(10, 1000, 3))
    np.testing.assert_allclose(law.to_pandas()["risk"], [0.05, 0.005, 0.0005], rtol=1e-3)
    assert law.is_power_law
    assert len(law.plot().lines) == 2
    stuck = op.scaling_law(MEAN, optax.sgd, examples=[3, 30, 3000], learning_rate=(0.05, 1.0))
    assert "no power law yet" in str(stuck)
    assert stuck.at_edge == ("learning_rate",)


@slow
def test_the_compute_optimal_size_balances_what_is_left_out_against_the_noise():
    def of_size(size):
        return op.problems.power_law(size, capacity=1.0, source=1.0, noise_std=0.1)

    def risk(size, compute):
        h = 1 / np.arange(1.0, size + 1)
        squares = h.copy()
        for _ in range(compute // size):
            squares = (1 - 0.1 * h) ** 2 * squares + 0.01 * h * (0.01 + h * squares + h @ squares)
        return (h @ squares + np.pi**2 / 6 - h @ h) / 2

    budgets = [2000, 20_000]
    law = op.scaling_law(of_size, lambda: optax.sgd(0.1), compute=budgets, size=(4, 200))
    for budget, size, found in zip(budgets, law.settings["size"], law.risk, strict=True):
        assert found == pytest.approx(risk(size, budget), rel=2e-3)
        assert found < 1.02 * min(risk(each, budget) for each in range(4, 100, 3))


@slow
def test_the_critical_batch_size_is_where_the_examples_have_doubled():
    sizes, target = [1, 16, 256], 0.03
    found = op.critical_batch_size(PROBLEM, optax.sgd, target=target, batch_sizes=sizes, **GAINS)
    for size, steps in zip(sizes, found.steps, strict=True):
        fewer = min(steps - 1, int(0.96 * steps))
        assert (
            least_over_peaks(np.ones(steps), size)
            <= target
            < least_over_peaks(np.ones(fewer), size)
        )
    assert found.examples[1] < 2 * found.examples.min() < found.examples[2]
    assert 16 < found.critical < 256
    assert f"{found.critical:,.0f}" in str(found)
    assert len(found.plot().lines) == 3


@slow
def test_a_forecast_has_the_law_of_its_risk():
    found = op.forecast(op.problems.gaussian_mean(np.ones(3)), running_mean(), steps=10)
    assert (found.risk_rate, found.risk_limit) == (1, pytest.approx(1.5, rel=3e-3))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: op.tune(MEAN, optax.sgd, steps=9, learning_rate=(1.0, 1.0)), "low < high"),
        (lambda: op.tune(MEAN, optax.sgd, steps=9, minimize="risk", **GAINS), "excess_risk"),
        (lambda: op.tune(MEAN, optax.sgd, steps=9, batch_size=(1, 8), **GAINS), "examples="),
        (lambda: op.tune(MEAN, optax.sgd, steps=9, rate=(0.1, 1.0)), "cannot be called with rate"),
        (lambda: op.tune_schedule(MEAN, running_mean, steps=9), "learning_rate"),
        (lambda: op.tune_schedule(MEAN, optax.sgd, steps=10**10), "at most"),
        (lambda: op.largest_stable(MEAN, optax.sgd), "one range"),
        (lambda: op.scaling_law(MEAN, optax.sgd, examples=[10], **GAINS), "from 2 to 50"),
        (lambda: op.scaling_law(MEAN, optax.sgd, examples=range(1, 10**9), **GAINS), "2 to 50"),
        (lambda: op.scaling_law(MEAN, optax.sgd, examples=[9, 1e12], **GAINS), "at most"),
        (lambda: op.scaling_law(MEAN, optax.sgd, compute=[9, 99], **GAINS), "from a size"),
        (lambda: op.critical_batch_size(MEAN, "sgd", target=0, batch_sizes=[1]), "target"),
    ],
)
def test_a_bad_search_is_refused_at_once(call, cause):
    with pytest.raises(op.InputError, match=cause):
        call()


@given(st.floats(-10, 10), st.floats(1e-3, 10), st.floats(0.01, 0.99))
def test_a_range_rises_from_its_low_end_to_its_high_end(low, width, share):
    within = Range.of("it", (round(low, 6), round(low, 6) + width))
    assert within.at(0) == pytest.approx(within.low, abs=1e-9)
    assert within.at(1) == pytest.approx(within.high, abs=1e-9)
    assert within.low < within.at(share) < within.high


@given(st.integers(1, 2**31 - 1), st.floats(0, 1))
def test_a_curve_stays_between_its_knots_at_any_horizon(steps, share):
    depths = np.random.default_rng(steps).uniform(0, 25, curves.KNOTS)
    value = curves.as_schedule(1.0, curves.curve(depths), steps)(int(share * steps))
    assert depths.min() - 1e-9 <= -np.log(value) <= depths.max() + 1e-9


@given(st.floats(0, 13), st.floats(1, 10**4))
def test_the_search_over_whole_numbers_finds_a_valley_from_anywhere(log_best, near):
    found = search.over_whole_numbers(lambda x: abs(np.log2(x) - log_best), 1, 10**4, near)
    assert abs(np.log2(found) - log_best) <= (0.2 if log_best > 4 else 0.51)


@slow
def test_a_study_confirms_a_schedule_from_a_networks_checkpoint():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 4))
    y = x[:, 0] * x[:, 1] + rng.logistic(size=len(x)) > 0
    params = [rng.normal(size=(4, 8)) / 2, rng.normal(size=8) / 3]

    def model(params, inputs):
        return jnp.tanh(inputs @ params[0]) @ params[1]

    problem = op.problems.local_quadratic(model, params, (x, y), loss="log")
    options = {"steps": 100, "batch_size": 8}
    best = op.tune_schedule(problem, optax.sgd, **options)
    expected = best.forecast.loss_change[-1]
    assert expected <= min(each.value for each in best.baselines.values()) < 0
    runs = op.study(problem, {"it": best.method}, runs=256, key=jax.random.key(0), **options)["it"]
    change = runs.metrics["loss_change"]
    assert abs(change.mean[-1] - expected) < 0.15 * abs(change.mean[-1]) + 3 * change.stderr[-1]
