"""The differentiable forecast, against `forecast`, closed forms and differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op

pytestmark = pytest.mark.slow

SPECTRUM = np.geomspace(1, 0.02, 5)
AXES = op.problems.gaussian_regression(SPECTRUM)
STEPS = 20_000


def cosine(gain):
    return optax.sgd(optax.cosine_decay_schedule(gain / 10, STEPS), momentum=0.9)


CASES = {  # the problem, the factory, and gains over its stable range
    "sgd": (AXES, lambda gain: optax.sgd(gain), [1e-6, 1e-3, 0.1, 0.6, 0.607]),
    "cosine": (
        op.problems.gaussian_regression(SPECTRUM, eigenvectors="random"),
        cosine,
        [1e-4, 0.5],
    ),
    "schedule-free": (AXES, lambda gain: optax.contrib.schedule_free_sgd(gain), [1e-3, 0.5]),
    "MultiSteps": (
        op.problems.randhie(),
        lambda gain: optax.MultiSteps(op.asgd(gain, start=100), 3),
        [1e-4, 0.03],
    ),
    "trajectory": (
        op.problems.temporal_difference([[0.9, 0.1], [0.3, 0.7]], trajectory=True),
        lambda gain: op.sgd(op.gains.power_law(gain, power=0.5)),
        [0.01, 1.0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_the_forecast_over_the_stable_range_and_has_its_slope(name):
    problem, factory, gains = CASES[name]
    f = op.differentiable_forecast(problem, factory, steps=STEPS)
    found, slopes = jax.vmap(lambda x: jax.jvp(lambda y: f(gain=y), (x,), (x,)))(jnp.array(gains))
    for i, gain in enumerate(gains):
        step = 0.01 if name != "sgd" or gain < 0.5 else 3e-4  # the error is steep near the edge
        around = op.sweep(factory, gain=gain * np.array([1 - step, 1, 1 + step]))
        low, middle, high = op.forecast(problem, around, steps=[STEPS]).values()
        for quantity in ("squared_error", "excess_risk"):
            value = getattr(middle, quantity)[0]
            difference = (getattr(high, quantity)[0] - getattr(low, quantity)[0]) / (2 * step)
            assert getattr(found, quantity)[i] == pytest.approx(value, rel=0.005)
            assert getattr(slopes, quantity)[i] == pytest.approx(
                difference, rel=0.02, abs=value / 500
            )


def test_knots_and_a_late_pulse_in_float64(x64):
    times, steps = np.array([0.0, 700.0, 4000.0, 5000.0]), 5000

    def gains(knots, pulse, count):
        return jnp.interp(count, times, knots) + 0.5 * (abs(count - pulse) < 3)

    def by_single_steps(knots):
        def step(error, gain):
            return (1 - gain) ** 2 * error + gain**2, None

        return jax.lax.scan(step, 1.0, gains(knots, 4700.0, jnp.arange(steps)))[0]

    def factory(knots, pulse):
        return optax.sgd(lambda count: gains(knots, pulse, count))

    f = op.differentiable_forecast(op.problems.gaussian_mean(), factory, examples=steps)
    knots = jnp.array([0.0, 0.02, 0.004, 0.001])
    value, slope = jax.jit(jax.value_and_grad(lambda x: f(knots=x, pulse=4700).squared_error))(
        knots
    )
    expected, its_slope = jax.value_and_grad(by_single_steps)(knots)
    assert value.dtype == jnp.float64
    assert float(value) == pytest.approx(float(expected), rel=0.005)
    np.testing.assert_allclose(slope, its_slope, rtol=0.02, atol=1e-4 * np.abs(its_slope).max())


def test_an_unstable_gain_is_never_given_a_small_error():
    f = op.differentiable_forecast(
        op.problems.gaussian_regression(np.ones(3)), optax.sgd, steps=10**7
    )
    gains = 0.4 * jnp.array([1.0001, 1.001, 1.1, 5.0, 1e6, jnp.nan])  # the edge is 2/(d + 2)
    assert np.all(jax.vmap(lambda x: f(learning_rate=x).excess_risk)(gains) > 1e20)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda gain: optax.adam(gain), "approximate"),
        (lambda gain: optax.sgd(float(gain)), "jnp.where"),
        (optax.sgd(0.1), "needs a function"),
    ],
)
def test_what_it_cannot_serve_is_named(factory, message):
    with pytest.raises(op.InputError, match=message):
        op.differentiable_forecast(AXES, factory, steps=10)(gain=0.1)
