import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import onepass_jax as op
from onepass_jax.inference import (
    batch_means,
    bootstrap,
    conf_int,
    covariance,
    critical_values,
    plug_in,
    random_scaling,
)
from onepass_jax.inference.efficiency import is_known_efficient
from tests.designs import SMALL

KEY = jax.random.key(0)
GAIN = op.gains.annealed(0.1, convexity=0.5, power=0.55)
ESTIMATORS = {
    "plug-in": lambda tx, **options: plug_in(tx, **options),
    "random scaling": lambda tx, **options: random_scaling(tx, **options),
    "batch means": lambda tx, **options: batch_means(tx, batch_length=20, **options),
    "bootstrap": lambda tx, **options: bootstrap(tx, key=KEY, copies=8, **options),
}
each_estimator = pytest.mark.parametrize("wrap", ESTIMATORS.values(), ids=ESTIMATORS)


def rows(count, dtype=np.float64):
    z = np.random.default_rng(0).normal(size=(count, 3))
    x = z[:, :2] @ [[1.0, 0.5], [0.0, 1.0]]
    return x.astype(dtype), (x.sum(axis=1) + z[:, 2] * (1 + np.abs(z[:, 0]))).astype(dtype)


def train(tx, x, y, loss=lambda residual: residual**2 / 2):
    def step(carry, row):
        params, state = carry

        def value_fn(p):
            return loss(p["w"] @ row[0] - row[1])

        updates, state = tx.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn)
        params = optax.apply_updates(params, updates)
        return (params, state), params["w"]

    params = {"w": jnp.zeros(x.shape[-1], x.dtype)}
    (_, state), path = jax.lax.scan(step, (params, tx.init(params)), (x, y))
    return state, path


def half_widths(state, level=0.95):
    lower, upper = conf_int(state, level)
    return (upper["w"] - lower["w"]) / 2


def test_critical_values_of_random_scaling():
    got = [critical_values.random_scaling(level) for level in (0.8, 0.9, 0.95, 0.98, 0.99)]
    np.testing.assert_allclose(got, [3.875, 5.323, 6.747, 8.613, 10.017], atol=1e-3)


@pytest.mark.parametrize("start", [0, 37])
def test_random_scaling_and_batch_means_against_numpy(start, x64):
    x, y = rows(450)
    state, path = train(random_scaling(op.asgd(GAIN, start=start)), x, y)
    path = np.asarray(path)[start:]
    n, s = len(path), np.arange(1, len(path) + 1)[:, None]
    averages = np.cumsum(path, axis=0) / s
    r = np.sum(s**2 * (averages - averages[-1]) ** 2, axis=0) / n**2
    np.testing.assert_allclose(
        conf_int(state).upper["w"], averages[-1] + 6.7473 * np.sqrt(r / n), 1e-5
    )

    state, _ = train(batch_means(op.asgd(GAIN, start=start), batch_length=20, diagonal=False), x, y)
    means = path[: n // 20 * 20].reshape(-1, 20, 2).mean(axis=1)
    np.testing.assert_allclose(covariance(state), 20 * np.cov(means.T) / n, rtol=1e-9)
    contrast = conf_int(state, 0.9, contrasts=[1.0, -1.0])
    sd = np.sqrt(20 * np.var(means @ [1, -1], ddof=1) / n)
    np.testing.assert_allclose(contrast, scipy.stats.norm.interval(0.9, averages[-1] @ [1, -1], sd))


@pytest.mark.parametrize(
    ("tx", "inflation"),
    [(op.newton(), 1), (op.asgd(GAIN, start=10_000), 2), (op.asgd(GAIN, decay=2), 1.8)],
    ids=["newton", "late", "decaying"],
)
def test_plug_in_is_the_weighted_sandwich_of_the_path(tx, inflation, x64):
    x, y = rows(20_000)
    state, path = train(plug_in(tx), x, y)
    residual = np.sum(np.vstack([[0, 0], path[:-1]]) * x, axis=1) - y
    weights = np.arange(1, len(x) + 1) / (len(x) * (len(x) + 1) / 2)
    inverse = np.linalg.inv((x.T * weights) @ x)
    expected = inverse @ (x.T * weights * residual**2) @ x @ inverse * inflation / len(x)
    np.testing.assert_allclose(covariance(state), expected, rtol=5e-4)


def test_plug_in_widens_by_the_distance_to_a_newton_step_from_the_path(x64):
    x, y = rows(3000)
    state, path = train(plug_in(op.averaged(optax.sign_sgd(GAIN))), x, y)
    points = np.vstack([[0, 0], path[:-1]])
    gradients = x * (np.sum(points * x, axis=1) - y)[:, None]
    weights = np.arange(1, len(x) + 1) / (len(x) * (len(x) + 1) / 2)
    inverse = np.linalg.inv((x.T * weights) @ x)
    gap = np.mean(path, axis=0) - (points.mean(axis=0) - inverse @ gradients.mean(axis=0))
    sandwich = inverse @ (gradients.T * weights) @ gradients @ inverse / len(x)
    np.testing.assert_allclose(covariance(state), sandwich + np.outer(gap, gap), rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda gain: op.averaged(optax.sgd(gain, momentum=0.9, nesterov=True)), True),
        (lambda gain: op.asgd(op.gains.power_law(gain, power=0.9), matrix=np.eye(2)), True),
        (lambda gain: op.newton(t0=gain), True),
        (lambda gain: op.asgd(op.gains.inverse_time(gain, t0=100)), False),
        (lambda gain: op.asgd(op.gains.power_law(0.1, power=gain)), False),
        (lambda gain: op.averaged(optax.chain(optax.clip_by_global_norm(1), op.sgd(gain))), False),
        (lambda gain: op.averaged(optax.chain(optax.trace(0.9), optax.sign_sgd(gain))), False),
        (lambda gain: op.averaged(optax.noisy_sgd(gain, key=0)), False),
        (lambda gain: op.averaged(optax.chain(optax.add_decayed_weights(1), op.sgd(gain))), False),
        (lambda gain: op.averaged(op.newton(t0=gain)), False),
        (lambda gain: optax.chain(optax.clip(gain), op.newton()), False),
        (lambda gain: optax.chain(op.asgd(gain), optax.scale(2)), False),
    ],
)
def test_only_what_theory_covers_is_taken_for_efficient(make, expected):
    def check(gain):  # traced, as in a sweep
        tx, w = make(gain), jnp.zeros(2)
        assert is_known_efficient(tx, w, tx.init(w)) is expected

    jax.eval_shape(check, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plug-in", "random scaling", "batch means"])
def test_float32_widths_are_right_after_three_million_steps_far_from_zero(name):
    x = np.ones((3 * 10**6, 1), np.float32)
    y = np.random.default_rng(0).normal(10, 1, len(x)).astype(np.float32)
    tx = ESTIMATORS[name](op.asgd(0.5, start=50))
    single = np.asarray(half_widths(jax.jit(lambda x, y: train(tx, x, y)[0])(x, y)))
    with jax.enable_x64(True):
        double = jax.jit(lambda x, y: train(tx, x, y)[0])(np.float64(x), np.float64(y))
        np.testing.assert_allclose(single, half_widths(double), rtol=5e-3)


@pytest.mark.slow
@each_estimator
def test_wrappers_are_pure_and_leave_the_steps_alone(wrap, x64):
    x, y = rows(100, np.float32)
    tx = optax.chain(optax.identity(), wrap(op.asgd(GAIN)))
    (state, path), (bare, bare_path) = train(tx, x, y), train(op.asgd(GAIN), x, y)
    np.testing.assert_allclose(path, bare_path, atol=1e-6)
    chex.assert_trees_all_close(op.averaged_params(state), op.averaged_params(bare), atol=1e-6)
    assert half_widths(state).dtype == np.float32
    assert (half_widths(state, 0.5) < half_widths(state, 0.999)).all()

    full = wrap(op.asgd(GAIN), diagonal=False)
    mapped = jax.jit(jax.vmap(lambda x, y: half_widths(train(full, x, y)[0])))(x[None], y[None])
    np.testing.assert_allclose(mapped[0], half_widths(state), rtol=1e-3)


@each_estimator
def test_diagonal_forms_hold_no_matrix(wrap):
    tx = wrap(op.asgd(GAIN), diagonal=True)
    state = jax.eval_shape(tx.init, jnp.zeros(10**6))
    assert max(leaf.size for leaf in jax.tree.leaves(state)) <= 8 * 10**6
    assert jax.eval_shape(conf_int, state).lower.shape == (10**6,)


@each_estimator
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators(wrap, platform, assert_lowers):
    read_out = jax.jit(lambda x, y: conf_int(train(wrap(op.asgd(GAIN)), x, y)[0]))
    assert_lowers(read_out, platform, *rows(3, np.float32))


@pytest.mark.slow
def test_a_study_reports_coverage_and_length():
    methods = {
        "plug-in": plug_in(op.newton(damping=0.1)),
        "bootstrap": bootstrap(op.sgd(op.gains.inverse_time(4, t0=20)), key=KEY, copies=10),
        "bare": op.newton(),
    }
    result = op.study(
        SMALL, methods, runs=3000, steps=300, batch_size=4, level=0.8, key=KEY, forecast=False
    )
    for name in ("plug-in", "bootstrap"):
        np.testing.assert_allclose(result[name].coverage[-1], 0.8, atol=4.5 * np.sqrt(0.16 / 3000))
    expected = 2 * 1.2816 * np.sqrt(np.array([1, 2]) / 1200)
    np.testing.assert_allclose(result["plug-in"].interval_length[-1], expected, rtol=0.02)
    assert result["bare"].coverage is None
    assert "coverage" in result.summary()
    assert result.to_pandas().groupby("method").coverage.last().isna().tolist() == [
        True,
        False,
        False,
    ]

    assert (
        result.plot_coverage(parameter=1).lines[0].get_ydata()[-1]
        == result["plug-in"].coverage[-1, 1]
    )
    assert result.plot_length().lines[0].get_ydata()[-1] == pytest.approx(1, abs=0.02)
    quantiles = result.plot_qq(parameter=1).lines[0].get_ydata()
    assert scipy.stats.kstest(quantiles, "norm").pvalue > 1e-4


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (random_scaling(op.sgd(0.1)), "uniform average"),
        (random_scaling(op.asgd(0.1, decay=1)), "uniform average"),
        (batch_means(op.newton(), batch_length=5), "uniform average"),
        (random_scaling(op.averaged(op.sgd(0.1), forgetting=0.1)), "uniform average"),
        (plug_in(op.averaged(op.sgd(0.1), forgetting=0.1)), "no forgetting"),
        (plug_in(op.averaged(optax.contrib.dpsgd(0.1, 1.0, 1.0, key=0))), "random_scaling"),
        (plug_in(op.sgd(0.1)), "efficient method only"),
        (plug_in(op.natural_gradient()), "efficient method only"),
        (plug_in(op.newton(diagonal=True)), "efficient method only"),
    ],
)
def test_pairings_outside_the_theory_are_refused_even_under_jit(tx, message):
    with pytest.raises(op.InputError, match=message):
        jax.jit(tx.init)(jnp.zeros(2))


@pytest.mark.slow
def test_read_outs_without_an_answer_are_refused():
    x, y = rows(200, np.float32)
    kinked, _ = train(plug_in(op.asgd(GAIN)), x, y, loss=lambda r: jnp.maximum(0, 1 - r))
    with pytest.raises(op.InputError, match="hinge"):
        conf_int(kinked)
    assert np.isposinf(jax.jit(conf_int)(kinked).upper["w"]).all()
    with pytest.raises(op.InputError, match="collinear"):
        conf_int(train(plug_in(op.asgd(GAIN)), np.c_[x, x.sum(axis=1) / 3], y)[0])
    with pytest.raises(op.InputError, match="two batches"):
        conf_int(train(batch_means(op.asgd(GAIN), batch_length=150), x, y)[0])
    scaled, _ = train(random_scaling(op.asgd(GAIN)), x, y)
    for call, message in [
        (lambda: covariance(scaled), "estimates no covariance"),
        (lambda: conf_int(scaled, 95), "between 0 and 1"),
        (lambda: conf_int(scaled, contrasts=[1, 1]), "diagonal=False"),
        (lambda: conf_int(scaled.inner_state), "0 interval estimators"),
    ]:
        with pytest.raises(op.InputError, match=message):
            call()
