"""Corners, steps with no loss, any basis and many dimensions: w*, H and G against closed forms."""

import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.stats import norm

import onepass_jax as op
from onepass_jax import problems, theory
from onepass_jax.core import progress

MEDIAN = {"loss": lambda w, x: jnp.abs(w - x), "sample": jax.random.normal, "init": 3.0}
# Not symmetric, and not even positive definite: only its eigenvalues make it stable.
A = np.array([[1.0, 3.0], [0.0, 0.5]])


def assert_limit(problem, expected):
    stderr = problem.truth().limit_stderr
    assert stderr < 0.05
    assert problem.efficient_limit == pytest.approx(expected, rel=4.5 * stderr)


def td_loss(w, example):
    here, reward, there = example
    return (w @ here - jax.lax.stop_gradient(reward + 0.8 * w @ there)) ** 2 / 2


def test_the_hinge_gets_the_curvature_of_its_corner():
    def slope(w):  # −E[z; z < 1/w] + 0.1w
        return norm.pdf(1 / w - 1) - norm.cdf(1 / w - 1) + 0.1 * w

    w = scipy.optimize.brentq(slope, 0.5, 2)
    h = 0.1 + norm.pdf(1 / w - 1) / w**3
    first, second = (norm(1).expect(lambda z, k=k: z**k, ub=1 / w) for k in (1, 2))
    assert (h, (second - first**2) / h**2) == pytest.approx((0.496, 0.776), abs=0.001)
    problem = op.Problem(
        loss=lambda w, z: jnp.maximum(0, 1 - w * z) + 0.05 * w**2,
        sample=lambda key: 1 + jax.random.normal(key),
        init=0.0,
        optimum=w,
        samples=2**17,
    )
    assert_limit(problem, (second - first**2) / h**2)


@pytest.mark.slow
def test_a_median_needs_nothing_given():
    problem = op.Problem(**MEDIAN, samples=2**17)
    assert_limit(problem, np.pi / 2)
    assert problem.optimum == pytest.approx(0, abs=4.5 * np.sqrt(np.pi / 2 / 2**17))


@pytest.mark.slow
def test_a_wrong_hessian_is_warned_of():
    with pytest.warns(op.OnePassWarning, match="times the curvature"):
        op.Problem(**MEDIAN, optimum=0.0, hessian=[[0.1]], samples=2**17).truth()


@pytest.mark.slow
def test_a_flat_direction_at_a_corner_is_refused():
    only_the_sum = {"loss": lambda w, x: jnp.abs(jnp.sum(w) - x), "init": np.array([1.0, 2.0])}
    with pytest.raises(op.InputError, match=r'singular.*optimum="unknown"'):
        op.Problem(**MEDIAN | only_the_sum, samples=2**14).truth()


@pytest.mark.slow
def test_only_stop_gradient_excuses_a_hessian_that_is_not_symmetric():
    td = problems.temporal_difference()
    given = {"sample_block": td.sample_block, "init": td.init, "samples": 1000}
    given |= {"optimum": td.optimum, "hessian": td.hessian}
    np.testing.assert_array_equal(op.Problem(loss=td_loss, **given).hessian, td.hessian)
    with pytest.raises(op.InputError, match="must be symmetric"):
        op.Problem(loss=lambda w, example: (w @ example[0] - example[1]) ** 2, **given).truth()


@pytest.mark.slow
def test_a_long_search_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    op.Problem(**MEDIAN, optimum=0.0, samples=2**14, name="median").truth()
    assert "median: seeking w*" in capsys.readouterr().err


@pytest.mark.slow
def test_tied_values_have_no_hessian():
    coin = MEDIAN | {"sample": lambda key: 1.0 * jax.random.bernoulli(key, 0.3)}
    with pytest.raises(op.InputError, match="tied values"):
        op.Problem(**coin, samples=2**14).truth()


@pytest.mark.slow
def test_td_has_the_bellman_solution_and_stop_gradient_hides_nothing():
    p, rewards = np.array([[0.1, 0.9, 0], [0, 0.2, 0.8], [0.7, 0, 0.3]]), np.array([1.0, 0, -2])
    built_in = problems.temporal_difference(p, rewards)
    np.testing.assert_allclose(built_in.optimum, np.linalg.solve(np.eye(3) - 0.8 * p, rewards))
    stationary = np.linalg.matrix_power(p, 500)[0]
    np.testing.assert_allclose(built_in.hessian, stationary[:, None] * (np.eye(3) - 0.8 * p))
    own = op.Problem(
        loss=td_loss, sample_block=built_in.sample_block, init=np.zeros(3), samples=2**16
    )
    assert_limit(own, built_in.efficient_limit)
    np.testing.assert_allclose(own.hessian, built_in.hessian, atol=0.01)


@pytest.mark.slow
def test_a_direction_over_a_pytree():
    def direction(w, noise):
        return dict(zip("ab", A @ jnp.array([w["a"] - 1, w["b"] + 2]) + noise, strict=True))

    problem = op.Problem(
        direction=direction,
        sample=lambda key: jax.random.normal(key, (2,)),
        init={"a": 0.0, "b": 0.0},
        samples=2**16,
    )
    np.testing.assert_allclose(problem.hessian, A, atol=1e-6)
    assert_limit(problem, np.sum(np.linalg.inv(A) ** 2))
    assert problem.optimum == pytest.approx({"a": 1, "b": -2}, abs=4.5 * np.sqrt(37 / 2**16))


def test_limits_take_a_jacobian_that_is_not_symmetric():
    g, inverse = np.array([[2.0, 1.0], [1.0, 3.0]]), np.linalg.inv(A)
    np.testing.assert_allclose(theory.sandwich(A, g), inverse @ g @ inverse.T)
    np.testing.assert_allclose(
        theory.sgd_limit(A, g, gain=inverse).covariance, inverse @ g @ inverse.T
    )
    covariance, steps = np.zeros((2, 2)), 20_000
    for t in range(20, steps):
        shrink = np.eye(2) - 4 / t * A
        covariance = shrink @ covariance @ shrink.T + (4 / t) ** 2 * g
    np.testing.assert_allclose(theory.sgd_limit(A, g, gain=4).covariance, steps * covariance, 2e-3)
    with pytest.raises(op.InputError, match="Check the sign"):
        theory.sandwich(-A, g)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda **more: problems.gaussian_regression(**more, noise_slope=[1, 0, 0.5]),
        problems.logistic_regression,
        lambda **more: problems.quantile_regression(**more, quantile=0.8, noise_std=2),
    ],
)
def test_rotated_closed_forms_agree_with_the_sampler(make):
    spectrum, basis = np.linalg.eigh(0.7 ** np.abs(np.subtract.outer(range(3), range(3))))
    problem, count = make(eigenvalues=spectrum, eigenvectors=basis), 100_000
    nudge, w = np.array([0.1, -0.05, 0.02]), problem.optimum

    @jax.jit
    def draw(key):
        block, each = (
            problem.sample_block(key, (count,)),
            jax.vmap(jax.grad(problem.loss), (None, -1)),
        )
        return block[0].T, each(w, block), (each(w + nudge, block) - each(w - nudge, block)) / 2

    x, g, change = map(np.float64, draw(jax.random.key(0)))
    for values, expected in [
        (x[:, :, None] * x[:, None], basis * spectrum @ basis.T),
        (g, 0),
        (g[:, :, None] * g[:, None], problem.gradient_covariance),
        (change, problem.hessian @ nudge),
    ]:
        assert np.all(np.abs(values.mean(0) - expected) <= 5 * values.std(0) / np.sqrt(count))


def test_a_random_basis_keeps_the_spectrum():
    h = problems.gaussian_regression([3.0, 2.0, 0.1], eigenvectors="random").hessian
    np.testing.assert_allclose(np.linalg.eigvalsh(h), [0.1, 2, 3])
    assert np.abs(np.triu(h, 1)).max() > 0.1


@pytest.mark.slow
def test_a_diagonal_spectrum_makes_no_matrix():
    h = 1 / np.arange(1.0, 10_001)
    tracemalloc.start()
    found = [
        problems.gaussian_regression(h),
        problems.quantile_regression(h),
        op.Problem(
            loss=lambda w, x: h @ (w - x) ** 2 / 2,
            sample=lambda key: jax.random.normal(key, h.shape),
            init=np.ones_like(h),
            optimum=np.zeros_like(h),
            hessian=h,
            gradient_covariance=h**2,
        ),
    ]
    limits = [each.efficient_limit for each in found]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25
    assert limits == pytest.approx([np.sum(1 / h), np.pi / 2 * np.sum(1 / h), 10_000])


WIDE = np.ones(10**6)
WIDE_MEAN = {"loss": lambda w, x: jnp.sum((w - x) ** 2), "sample": jax.random.normal, "init": WIDE}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: problems.gaussian_regression(WIDE).hessian, "GiB.*covariances=False"),
        (lambda: problems.gaussian_regression(WIDE, eigenvectors="random"), "GiB"),
        (lambda: problems.logistic_regression(WIDE), "GiB"),
        (lambda: op.Problem(**WIDE_MEAN).optimum, 'GiB.*optimum="unknown"'),
        (lambda: op.Problem(**WIDE_MEAN, hessian=WIDE), "GiB"),
        (lambda: theory.sandwich(WIDE, WIDE), "GiB"),
        (lambda: problems.gaussian_regression(np.eye(2)), "eigenvectors=Q"),
        (lambda: problems.gaussian_regression([1, 2], eigenvectors=A), "orthogonal"),
        (lambda: problems.quantile_regression([1], quantile=50), "between 0 and 1"),
        (lambda: problems.temporal_difference(np.eye(2)), "reachable"),
        (lambda: problems.temporal_difference(A), "sum 1"),
        (lambda: problems.temporal_difference(features=np.ones((5, 2))), "singular"),
        (lambda: op.Problem(**MEDIAN, direction=jnp.subtract), "not both"),
        (lambda: op.Problem(direction=jnp.dot, sample=lambda k: A[0], init=A[1]), "shaped like"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(op.InputError, match=message):
        call()
