import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax import theory
from tests.designs import A_HET, SPECTRUM, A


def random_matrices(seed, size=3):
    factors = np.random.default_rng(seed).normal(size=(3, size, 3 * size))
    return factors @ factors.transpose(0, 2, 1) / (3 * size)


def test_reference_limits():
    for problem, plain, efficient in [(A, 65.3799, 40.8695), (A_HET, 85.3799, 60.8695)]:
        matrices = problem.hessian, problem.gradient_covariance
        assert np.trace(theory.sandwich(*matrices)) == pytest.approx(efficient, abs=1e-4)
        limit = theory.sgd_limit(*matrices, gain=10)
        assert np.trace(limit.covariance) == pytest.approx(plain, abs=1e-4)
    assert theory.condition_number(SPECTRUM) == pytest.approx(10)
    assert theory.excess_risk(A.hessian, A.efficient_covariance) == pytest.approx(5)


@given(st.integers(0, 2**31))
def test_limit_lies_within_the_bounds_and_above_the_sandwich(seed):
    h, g, b = random_matrices(seed)
    b = b * 0.7 / np.linalg.eigvals(b @ h).real.min()
    s, v = theory.sgd_limit(h, g, gain=b).covariance, theory.sandwich(h, g)
    lower, upper = theory.sgd_bounds(h, g, gain=b)
    assert lower <= np.trace(s) <= upper
    assert np.linalg.eigvalsh(s - v)[0] > -1e-8 * np.trace(s)
    scaled_newton = theory.sgd_limit(h, g, gain=1.5 * np.linalg.inv(h)).covariance
    np.testing.assert_allclose(scaled_newton, v * 1.5**2 / 2, atol=1e-8 * np.trace(v))


@pytest.mark.parametrize(("power", "scale"), [(0, 0.1), (0.6, 0.5), (1, 1.5), (1, 0.3), (1.5, 1)])
def test_each_row_of_the_gain_table_against_the_recursion(power, scale):
    h, g = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([[1.0, -0.3], [-0.3, 2.0]])
    b, t = scale * np.array([[1.0, 0.2], [-0.1, 1.3]]), np.array([10_000, 40_000])
    row = theory.sgd_limit(h, g, gain=b, power=power)
    schedule = op.gains.power_law(1.0, power=power)
    curve = theory.sgd_curve(
        h, g, [1, 1], learning_rate=schedule, matrix=b, steps=t, random_inputs=False
    )
    slope = -np.log(curve.variance[1] / curve.variance[0]) / np.log(4)
    assert slope == pytest.approx(row.rate, abs=0.02)
    if row.covariance is not None:
        assert curve.variance[1] * t[1] ** row.rate == pytest.approx(np.trace(row.covariance), 0.02)
    assert (row.covariance is None) == ((power, scale) in [(1, 0.3), (1.5, 1)])
    if power >= 1:
        shrinkage = np.sqrt(curve.squared_bias[1] / curve.squared_bias[0])
        assert shrinkage == pytest.approx(np.divide(*row.mean_decay(t[::-1])), rel=0.02)


@pytest.mark.parametrize(("fraction", "decay"), [(0.5, 0), (0, 3), (0.25, 1)])
def test_averaging_inflation_is_t_times_the_squared_weights(fraction, decay):
    t = 10**5
    weights = np.arange(1.0, t * (1 - fraction) + 1) ** decay
    expected = t * np.sum((weights / weights.sum()) ** 2)
    got = theory.averaging_inflation(start_fraction=fraction, decay=decay)
    assert got == pytest.approx(expected, rel=1e-4)


def test_constant_gain_inflation_against_the_recursion():
    eye = np.eye(5)
    curve = theory.sgd_curve(eye, eye, np.zeros(5), learning_rate=0.1, start=0, steps=[20_000])
    expected = theory.constant_gain_inflation(0.1, dimension=5)
    assert 20_000 * curve.squared_error[0] / 5 == pytest.approx(expected, rel=2e-3)


def test_autodiff_matrices_are_float64_on_a_pytree():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(10_000, 2)), rng.poisson(2.0, 10_000)
    params = {"bias": 0.3, "w": np.array([0.1, -0.2])}

    def loss(p, example):
        z = p["w"] @ example[0] + p["bias"]
        return jnp.exp(z) - example[1] * z

    design = np.column_stack([np.ones(len(x)), x])
    mean = np.exp(design @ [0.3, 0.1, -0.2])
    h, g = theory.hessian(loss, params, (x, y)), theory.gradient_covariance(loss, params, (x, y))
    np.testing.assert_allclose(h, (design.T * mean) @ design / len(x), rtol=1e-11)
    np.testing.assert_allclose(g, np.cov(design.T * (mean - y), bias=True), rtol=1e-11)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda w, x: jnp.abs(w - x) + w**2 / 2, "corner"),  # H is 1.8, and JAX says 1
        (lambda w, x: w * jax.lax.stop_gradient(w - x), "stop_gradient"),  # 1, and 0
    ],
)
def test_a_hessian_that_autodiff_gets_wrong_is_refused(loss, cause):
    with pytest.raises(op.InputError, match=cause):
        theory.hessian(loss, 0.0, np.random.default_rng(0).normal(size=5000))


def test_a_loss_may_close_over_numpy_arrays_and_hold_loops():
    weights = np.array([1.0, 2.0])

    @jax.jit
    def loss(w, x):
        total = jax.lax.fori_loop(0, 3, lambda _, s: s + jnp.sum(weights * (w - x) ** 2), 0.0)
        return total / 2 + jnp.sum(weights * w) + w[jnp.array([1, 1])].prod()

    before = loss(jnp.ones(2), 0.0)
    np.testing.assert_allclose(theory.hessian(loss, np.ones(2), np.zeros(4)), np.diag([3, 8]))
    assert jax.vmap(loss, (None, 0))(jnp.ones(2), jnp.zeros(1))[0] == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.sandwich([1.0, 0.0], [1.0, 1.0]), "singular"),
        (lambda: theory.sandwich([1.0, -1.0], [1.0, 1.0]), "indefinite"),
        (lambda: theory.sandwich([1.0, 1.0], [1.0]), "2 × 2"),
        (lambda: theory.sandwich([1.0, 1.0], [[1.0, 1.0], [0.0, 1.0]]), "symmetric"),
        (lambda: theory.sgd_limit(1.0, 1.0, gain=2.5, power=0), "unstable"),
        (lambda: theory.constant_gain_inflation(0.5, dimension=5), "stable only"),
        (lambda: theory.hessian(lambda w, x: (w * x) ** 2, 1.0, np.array([np.nan])), "NaN"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(op.InputError, match=message):
        call()


def test_bad_scaling_is_not_singularity():
    assert np.trace(theory.sandwich([1e12, 1e-6], [1e12, 1e-6])) == pytest.approx(1e6)
