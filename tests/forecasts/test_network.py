"""A network's forecast, against dense NumPy recursions and against plain runs."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.problems.models.network.passes import Passes

FIXTURES = Path(__file__).parents[1] / "fixtures"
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_stored_study_keeps_its_forecast():
    method = op.StudyResult.load(FIXTURES / "study-v4-network.npz")["method"]
    assert isinstance(method.forecast, op.NetworkForecast)
    np.testing.assert_allclose(method.forecast.loss_change, [-0.085994706, -0.310113428])
    np.testing.assert_allclose(method.metrics["loss_change"].mean, [-0.08441555, -0.317503236])


@pytest.mark.slow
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


def clipped(gain):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(gain))


def penalised(gain):
    return optax.chain(optax.add_decayed_weights(0.1), optax.adam(gain))


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (clipped, "mixes the parameters"),
        (optax.lion, "is not linear"),
        (penalised, "depend on the weights"),
        (lambda _: optax.sgd(1.0), "unstable"),
        (lambda _: optax.sgd(lambda t: jnp.sqrt(5.0 - t)), "NaN or infinite, first in step 7"),
    ],
)
def test_what_has_no_forecast_is_refused_with_its_cause(factory, cause):
    with pytest.raises(op.InputError, match=cause):
        forecast(factory(0.01))


def test_a_state_of_another_optimiser_is_refused():
    with pytest.raises(op.InputError, match=r"ScaleByAdamState.*TraceState"):
        forecast(optax.sgd(0.01, 0.9), state=optax.adam(0.1).init(PARAMS))


@pytest.mark.parametrize(
    ("model", "y", "loss", "cause"),
    [
        (linear, Y, "log", "from 0 to 1"),
        (lambda _, x: x, np.full(ROWS, 5), "log", "from 0 to 4"),
        (lambda _, x: x, Y, "squared", "do not fit"),
        (linear, np.where(np.arange(ROWS) == 7, np.nan, Y), "squared", "row 7"),
        (lambda w, x: linear(w, x - x.mean(0)), Y, "squared", "rest of its batch"),
        (linear, Y, lambda z, y: jnp.sum((z - y) ** 2), "not their sum"),
        (linear, Y[:, None], lambda z, y: (z - y) ** 2, "broadcast"),
    ],
)
def test_a_bad_network_is_refused_where_it_is_given(model, y, loss, cause):
    with pytest.raises(op.InputError, match=cause):
        op.problems.local_quadratic(model, PARAMS, (X, y), loss=loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.005, 0.8, nesterov=True),
        op.averaged(optax.sgd(0.03)),
        optax.contrib.schedule_free_sgd(0.03),
        optax.lookahead(optax.sgd(0.03), 5, 0.5),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.02)),
        optax.partition({"b": optax.set_to_zero(), "w": optax.sgd(0.02)}, {"b": "b", "w": "w"}),
        optax.partition({"b": optax.sgd(0.05), "w": optax.sgd(0.01)}, {"b": "b", "w": "w"}),
        optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, 5, STEPS)),
        optax.rmsprop(0.001, 0.99, momentum=0.5),
    ],
    ids=["nesterov", "mean", "free", "lookahead", "decay", "frozen", "layers", "adam", "rmsprop"],
)
def test_optimisers_follow_their_runs(tx):
    options = {"record": [STEPS], "batch_size": BATCH, "runs": 512, "key": jax.random.key(0)}
    method = op.study(least_squares(), tx, **options)["method"]
    runs, found = method.metrics["loss_change"], method.forecast
    assert not method.no_forecast_because
    slack = 4 * runs.stderr + (found.uncertainty + 0.01) * np.abs(runs.mean)
    assert np.abs(found.loss_change - runs.mean) <= slack


@pytest.mark.slow
def test_the_steps_at_which_the_weights_have_gone_far_are_refused():
    problem = op.problems.local_quadratic(
        lambda w, x: jnp.tanh(x @ w), np.full(5, 0.01), (X, 3 * np.sign(X[:, 0])), loss="squared"
    )
    with pytest.warns(op.OnePassWarning, match="travel too far"):
        found = op.forecast(problem, optax.sgd(0.002), steps=1000, batch_size=64)
    assert np.isfinite(found.loss_change[:3]).all()
    assert np.isnan(found.loss_change[-1])
    np.testing.assert_array_equal(np.isnan(found.loss_change), found.uncertainty > 0.12)
    assert found.reason in found.summary()
    np.testing.assert_array_equal(found.plot().lines[0].get_ydata(), found.loss_change)


@pytest.mark.slow
def test_schedules_share_the_products_and_an_edited_global_does_not(monkeypatch):
    scale, counts = [1.0], []
    problem = op.problems.local_quadratic(
        lambda w, x: scale[0] * linear(w, x), PARAMS, (X, Y), loss="squared"
    )
    products = Passes.products
    monkeypatch.setattr(Passes, "products", lambda *x: counts.append(1) or products(*x))

    def change(gain):
        tx = optax.adamw(gain, weight_decay=0.1, mask={"b": False, "w": True})
        return op.forecast(problem, tx, steps=[STEPS], batch_size=BATCH).loss_change[0]

    first, needed = change(0.002), len(counts)
    change(optax.warmup_cosine_decay_schedule(0, 0.004, 5, STEPS))
    assert len(counts) == needed > 0
    scale[0] = 1.5
    assert change(0.002) < 1.5 * first < 0


@pytest.mark.slow
def test_many_outputs_and_many_rows_give_the_closed_form():
    """Each eigenvalue is repeated more often than a block has vectors, and H has a sample."""
    rng, gain, curvatures = np.random.default_rng(1), 0.05, np.array([1.0, 0.5, 0.2])
    x, y = rng.normal(size=(20_000, 3)) * curvatures**0.5, rng.normal(size=(20_000, 40))
    problem = op.problems.local_quadratic(
        lambda w, x: x @ w, np.linalg.lstsq(x, y)[0], (x, y), loss="squared"
    )
    found = op.forecast(problem, optax.sgd(gain), steps=[2000], batch_size=32)
    settled = 40 * np.sum(gain * curvatures / (2 - gain * curvatures)) / (2 * 32)
    assert found.loss_change[0] == pytest.approx(settled, rel=0.15)  # 8 probes of 40 directions


@pytest.mark.slow
def test_a_way_down_that_the_model_does_not_see_is_refused():
    """At a saddle of a·b, no loss along the model's path differs, and true runs slide off it."""
    x = rng.normal(size=(2000, 2))
    y = 0.3 * x[:, 0] + x[:, 1] + 0.1 * rng.normal(size=len(x))

    def model(w, inputs):
        return w[0] * inputs[:, 0] + w[1] * w[2] * inputs[:, 1]

    problem = op.problems.local_quadratic(model, np.array([0, 1e-5, 1e-5]), (x, y), loss="squared")
    with pytest.warns(op.OnePassWarning, match="go elsewhere"):
        found = op.forecast(problem, optax.sgd(0.05), steps=[30, 400], batch_size=64)
    assert np.isnan(found.loss_change).tolist() == [False, True]
