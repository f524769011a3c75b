"""A network's forecast, against dense NumPy recursions and against plain runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op

ROWS, BATCH, STEPS = 400, 16, 40
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 5)) * [2, 1, 0.7, 0.5, 0.2]
Y = X @ rng.normal(size=5) + 1 + 3 * rng.normal(size=ROWS)
DESIGN = np.column_stack([np.ones(ROWS), X])
START = np.linalg.lstsq(DESIGN, Y)[0] + 0.3 * rng.normal(size=6)
PARAMS = {"b": START[:1], "w": START[1:]}
RESIDUALS = DESIGN @ START - Y
H, EACH = DESIGN.T @ DESIGN / ROWS, RESIDUALS[:, None] * DESIGN
G, COVARIANCE, LOSS = EACH.mean(0), np.cov(EACH.T, bias=True), np.mean(RESIDUALS**2) / 2
COOLING = np.linspace(1, 0, STEPS + 1)[:-1]


def linear(params, x):
    return x @ params["w"] + params["b"]


@functools.cache
def least_squares():
    return op.problems.local_quadratic(linear, PARAMS, (X, Y), loss="squared")


def dense_change(gains, *, momentum=0.0, scale=1.0, decay=0.0, velocity=0.0):
    """v ← momentum·v + gradient, w ← w − gain·(scale·v + decay·w), with noise ∝ the loss."""
    eye, zero = np.eye(6), np.zeros((6, 6))
    mean, spread = np.r_[np.zeros(6), velocity + np.zeros(6)], np.zeros((12, 12))

    def change():
        return G @ mean[:6] + (mean[:6] @ H @ mean[:6] + np.sum(H * spread[:6, :6])) / 2

    for gain in gains:
        first = np.block([[eye, zero], [H, momentum * eye]])
        second = np.block([[eye - gain * decay * eye, -gain * scale * eye], [zero, eye]])
        noise = np.block([[zero, zero], [zero, COVARIANCE / BATCH]]) * (1 + change() / LOSS)
        spread = second @ (first @ spread @ first.T + noise) @ second.T
        mean = second @ (first @ mean + np.r_[np.zeros(6), G])
        mean[:6] -= gain * decay * START
    return change()


def forecast(tx, **options):
    found = op.forecast(least_squares(), tx, steps=[STEPS], batch_size=BATCH, **options)
    return found.loss_change[0]


def test_a_schedule_goes_on_from_the_momentum_of_a_constant_gain():
    velocity = np.linspace(-6, 6, 6)
    state = optax.TraceState({"b": velocity[:1], "w": velocity[1:]}), optax.EmptyState()
    tx = optax.sgd(optax.linear_schedule(0.02, 0, STEPS), 0.8)
    expected = dense_change(0.02 * COOLING, momentum=0.8, velocity=velocity)
    assert forecast(tx, state=state) == pytest.approx(expected, rel=1e-3)
    assert abs(dense_change(0.02 * COOLING, momentum=0.8) / expected - 1) > 0.01


def test_adamw_with_a_mask_is_preconditioned_by_the_mean_squares():
    tx = optax.adamw(0.003, b1=0.0, weight_decay=0.5, mask={"b": False, "w": True})
    scale = (G**2 + np.diag(COVARIANCE) / BATCH) ** -0.5
    expected = dense_change([0.003] * STEPS, scale=scale, decay=np.r_[0, [0.5] * 5])
    assert forecast(tx) == pytest.approx(expected, rel=0.02)


def test_the_gradient_in_a_schedules_knots():
    def factory(knots):
        return optax.sgd(lambda t: jnp.interp(t, jnp.array([0.0, 20, 40]), knots), 0.5)

    def expected(knots):
        return dense_change(np.interp(np.arange(STEPS), [0, 20, 40], knots), momentum=0.5)

    f = op.differentiable_forecast(least_squares(), factory, steps=STEPS, batch_size=BATCH)
    both = jax.jit(jax.value_and_grad(lambda knots: f(knots=knots).loss_change))
    knots = np.array([0.03, 0.02, 0.005])
    value, slopes = both(knots)
    differences = [(expected(knots + e) - expected(knots - e)) / 2e-6 for e in 1e-6 * np.eye(3)]
    assert value == pytest.approx(expected(knots), rel=1e-3)
    np.testing.assert_allclose(slopes, differences, rtol=2e-3)
    value, slopes = both(1000 * knots)
    assert value == np.inf
    assert not slopes.any()


def test_a_study_runs_the_true_network_from_the_state_and_keeps_the_forecast(tmp_path):
    velocity = np.linspace(-20, 20, 6)
    state = optax.TraceState({"b": velocity[:1], "w": velocity[1:]}), optax.EmptyState()
    options = {"record": [3, STEPS], "batch_size": BATCH, "state": state, "runs": 128}
    result = op.study(least_squares(), optax.sgd(0.005, 0.8), key=jax.random.key(0), **options)
    result.save(tmp_path / "result.npz")
    for each in (result, op.StudyResult.load(tmp_path / "result.npz")):
        method = each["method"]
        runs, expected = method.metrics["loss_change"], method.forecast.loss_change
        exact = [dense_change([0.005] * t, momentum=0.8, velocity=velocity) for t in (3, STEPS)]
        np.testing.assert_allclose(expected, exact, rtol=1e-3)
        assert (np.abs(runs.mean - expected) < 5 * runs.stderr).all()
        assert "forecast change" in each.summary()
        np.testing.assert_array_equal(each.to_pandas()["forecast"], expected)
    assert any(np.array_equal(line.get_ydata(), expected) for line in each.plot().lines)


@pytest.mark.slow
def test_tune_finds_the_least_change():
    best = op.tune(
        least_squares(), optax.sgd, steps=STEPS, batch_size=BATCH, learning_rate=(1e-4, 2.0)
    )
    least = min(dense_change([gain] * STEPS) for gain in np.geomspace(1e-3, 0.1, 200))
    assert best.forecast.loss_change[-1] == pytest.approx(least, rel=2e-3)
    assert "loss change -0." in repr(best)
