"""Mode by mode and with merged modes, against the plain recursion written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.forecasts.extrapolation import errors_of
from onepass_jax.forecasts.recursions.spectral import SpectralModes
from tests.forecasts.helpers import dynamics_of

slow = pytest.mark.slow
STEPS = [1, 10, 30, 100, 300, 1000, 3000]
RNG = np.random.default_rng(0)


def unmerged(h, start, optimum, noise, gain, momentum, decay, batch_size):
    """E|u|² and the excess risk of heavy-ball SGD with weight decay, a step at a time."""
    w, v, ww, wv, vv, found = start, 0 * h, 0 * h, 0 * h, 0 * h, []
    for step in range(1, STEPS[-1] + 1):
        squares, k = ww + (w - optimum) ** 2, h + decay
        fresh = (noise + h**2 * squares + h * (h @ squares)) / batch_size
        v = momentum * v + k * w - h * optimum
        vv, wv = (
            momentum**2 * vv + 2 * momentum * k * wv + k**2 * ww + fresh,
            momentum * wv + k * ww,
        )
        w, ww, wv = w - gain * v, ww - 2 * gain * wv + gain**2 * vv, wv - gain * vv
        if step in STEPS:
            squares = ww + (w - optimum) ** 2
            found.append((squares.sum(), h @ squares / 2))
    return np.transpose(found)


def power_law(size):
    h, j = np.arange(1.0, size + 1) ** -1.5, np.arange(1.0, size + 1)
    problem = op.problems.power_law(size, capacity=1.5, source=0.4, noise_std=0.1)
    return problem, h, 0 * h, np.sqrt(j ** -(1 + 0.4 * 1.5) / h), 0.01 * h


def flat(size, noise_std):
    h, start, optimum = RNG.uniform(0.1, 1, size), *RNG.standard_t(3, (2, size))
    problem = op.problems.gaussian_regression(h, optimum=optimum, init=start, noise_std=noise_std)
    return problem, h, start, optimum, noise_std**2 * h


def rotated(size):
    h, slope = np.geomspace(1, 1e-3, size), RNG.normal(size=size)
    q = np.linalg.qr(RNG.normal(size=(size, size)))[0]
    problem = op.problems.gaussian_regression(h, eigenvectors=q, noise_slope=slope)
    return problem, h, 0 * h, q.sum(axis=0), np.diag(q.T @ problem.gradient_covariance @ q)


@pytest.mark.parametrize(
    ("make", "gain", "momentum", "decay", "batch_size"),
    [
        (lambda: power_law(5000), 0.02, 0.9, 0.0, 1),
        pytest.param(lambda: power_law(30_000), 0.5, 0.99, 1e-4, 256, marks=slow),
        pytest.param(lambda: flat(8000, 1.0), 0.05, 0.98, 0.01, 10**5, marks=slow),
        pytest.param(lambda: flat(8000, 0.0), 0.02, 0.0, 0.0, 1000, marks=slow),
        pytest.param(lambda: rotated(40), 0.01, 0.5, 0.1, 2, marks=slow),
    ],
)
def test_it_is_within_half_a_per_cent_of_every_mode_alone(make, gain, momentum, decay, batch_size):
    problem, *modes = make()
    tx = optax.chain(optax.add_decayed_weights(decay), optax.sgd(gain, momentum))
    dynamics = dynamics_of(problem, tx, batch_size)
    assert isinstance(dynamics.recursion, SpectralModes)
    found = errors_of(dynamics, STEPS)
    expected = unmerged(*modes, gain, momentum, decay, batch_size)
    np.testing.assert_allclose([found.squared_error, found.excess_risk], expected, rtol=0.005)


@slow
@pytest.mark.parametrize(
    ("tx", "is_isotropic"),
    [
        (optax.contrib.schedule_free_sgd(0.1), True),
        (optax.MultiSteps(op.asgd(0.1, start=5), 2), True),
        (optax.lookahead(optax.sgd(0.1, 0.5), 2, 0.5), True),
        (optax.chain(optax.scale(jnp.array([1.0, 2.0, 3.0])), optax.sgd(0.05)), False),
        (optax.stateless(lambda g, w: -0.1 * (g + w - 1)), False),  # it pulls towards (1, 1, 1)
        (optax.stateless(lambda g, w: -0.1 * (g + g[::-1] / 9)), False),
    ],
)
def test_isotropy_is_told_from_the_code(tx, is_isotropic, monkeypatch):
    def rotated():
        return op.problems.gaussian_regression([1.0, 0.5, 0.1], eigenvectors="random")

    dynamics = dynamics_of(rotated(), tx)
    assert isinstance(dynamics.recursion, SpectralModes) == is_isotropic
    monkeypatch.setattr(SpectralModes, "applies", lambda *_: False)
    dense = errors_of(dynamics_of(rotated(), tx), STEPS)
    np.testing.assert_allclose(errors_of(dynamics, STEPS)[1:], dense[1:], rtol=2e-3, atol=1e-15)


@slow
def test_a_billion_parameters_need_no_array_of_them():
    problem = op.problems.power_law(10**9, capacity=2.0, source=1.0)
    found = op.forecast(problem, optax.sgd(0.01), steps=[10**9])
    assert problem.init.strides == (0,)
    assert not {"eigenvalues", "weights"} & set(vars(problem.model))
    h = np.arange(1.0, 10**6) ** -2  # those that have settled carry all but 0.02% of the risk
    load = np.sum(0.01 * h / (2 - 0.02 * h) * -np.expm1(-2e7 * h))
    assert found.excess_risk[0] == pytest.approx(load / (1 - load) / 2, rel=2e-3)
    for call in (
        lambda: op.forecast(problem, optax.adam(0.01), steps=10),
        lambda: op.study(problem, {"it": optax.sgd(0.1)}, steps=10, key=jax.random.key(0)),
    ):
        with pytest.raises(op.InputError, match=r"MiB|GiB|TiB|GB"):
            call()


def test_random_features_have_the_moments_of_their_definition():
    key, j = jax.random.key(3), np.arange(1.0, 41)
    problem = op.problems.random_features(8, alpha=0.7, beta=0.4, latent_dim=40, key=key)
    w, variances = np.asarray(jax.random.normal(key, (40, 8)), float) / np.sqrt(8), j**-1.4
    hessian, pull = (w.T * variances) @ w, w.T @ (variances * j**-0.4)
    residual = variances @ j**-0.8 - pull @ np.linalg.solve(hessian, pull)
    np.testing.assert_allclose(problem.hessian, hessian, atol=1e-12)
    np.testing.assert_allclose(problem.optimum, np.linalg.solve(hessian, pull), rtol=1e-8)
    np.testing.assert_allclose(problem.gradient_covariance, residual * hessian, atol=1e-12)


@slow
@pytest.mark.parametrize(
    "problem",
    [
        op.problems.power_law(30, capacity=1.5, source=0.5),
        op.problems.random_features(10, alpha=1.0, beta=0.3, latent_dim=50, key=jax.random.key(1)),
    ],
    ids=str,
)
def test_a_study_follows_the_forecast(problem):
    methods = {"it": optax.sgd(0.02, momentum=0.5)}
    runs = op.study(problem, methods, steps=500, runs=1024, key=jax.random.key(0))["it"]
    gaps = np.abs(runs.excess_risk - runs.forecast.excess_risk)
    assert np.all(gaps < 4.5 * runs.excess_risk_stderr)


@slow
def test_an_optimum_far_along_flat_directions_spoils_no_risk():
    """Here |w*|² is 10²⁴, and nearly all the risk is in the first hundred directions."""
    steps, j = 5000, np.arange(1.0, 3001)
    h, squares = j**-4, j**1.8
    for gain in 0.5 * (1 - np.arange(steps) / steps):
        squares = (1 - gain * h) ** 2 * squares + gain**2 * h * (1 + h * squares + h @ squares)
    problem = op.problems.power_law(10**9, capacity=4.0, source=0.3)
    found = op.forecast(problem, optax.sgd(optax.linear_schedule(0.5, 0, steps)), steps=[steps])
    assert found.excess_risk[0] == pytest.approx(h @ squares / 2, rel=0.005)
