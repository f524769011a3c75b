import bz2
import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from sklearn.datasets import load_svmlight_file

import onepass_jax as op
from onepass_jax import problems, theory
from tests.designs import A_HET, A_LOG

SIGMA = 0.5 ** np.abs(np.subtract.outer(range(3), range(3)))
BUILT_IN = {
    "mean": (lambda: problems.gaussian_mean([1.0, 2.0], noise_std=[1.0, 3.0]), 10),
    "heteroscedastic": (lambda: A_HET, 60.8695),
    "logistic": (lambda: A_LOG, 296.5505),
    "gaussian": (lambda: problems.gaussian_density(2, 3), 9.5),
    "multivariate": (lambda: problems.multivariate_gaussian_density(np.ones(3), SIGMA), 16.125),
    "poisson": (lambda: problems.poisson_density(5), 0.2),
    "categorical": (lambda: problems.categorical_density([0.5, 0.3, 0.15, 0.05]), 72),
    "gamma": (lambda: problems.gamma_density(3, 2), 3.9408),
    "cauchy": (lambda: problems.cauchy_density(10), 2),
    "randhie": (problems.randhie, 8.4907),
    "randhie-poisson": (lambda: problems.randhie(loss="poisson"), 27.864),
}


@pytest.mark.slow
@pytest.mark.parametrize(("make", "limit"), BUILT_IN.values(), ids=BUILT_IN)
def test_closed_forms_agree_with_the_sampler_and_the_reference(make, limit):
    problem, count = make(), 50_000
    assert np.trace(problem.efficient_covariance) == pytest.approx(limit, rel=3e-5)

    @jax.jit
    def derivatives(key):
        block, w = problem.sample_block(key, (count,)), jnp.asarray(problem.optimum)
        each = (jax.grad(problem.loss), jax.hessian(problem.loss))
        return [jax.vmap(f, (None, -1))(w, block) for f in each]

    g, h = map(np.float64, derivatives(jax.random.key(0)))
    outer = g[:, :, None] * g[:, None, :]
    for values, expected in [(g, 0), (h, problem.hessian), (outer, problem.gradient_covariance)]:
        tolerance = 5.5 * values.std(axis=0) / np.sqrt(count) + 1e-5
        assert (np.abs(values.mean(axis=0) - expected) <= tolerance).all()


@pytest.mark.parametrize(
    ("loss", "family"),
    [
        ("squared", sm.families.Gaussian),
        ("log", sm.families.Binomial),
        ("poisson", sm.families.Poisson),
    ],
)
def test_from_data_matches_statsmodels_on_unscaled_columns(loss, family):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(500, 3))
    x, y = z * [1e4, 1, 1e-3] + [0, 100, 0], rng.poisson(np.exp(z[:, 0] / 2 + z[:, 1] ** 2 / 4))
    y = (y > 1).astype(int) if loss == "log" else y
    design = np.column_stack([x, np.ones(500)])
    peer = sm.GLM(y, design, family()).fit(cov_type="HC0", tol=1e-12)
    labels = np.array(["no", "yes"])[y] if loss == "log" else y
    for inputs in (x, scipy.sparse.csr_array(x), pd.DataFrame(x)):
        problem = problems.from_data((inputs, pd.Series(labels)), loss=loss)
        np.testing.assert_allclose(problem.optimum, peer.params, rtol=1e-6)
        np.testing.assert_allclose(problem.efficient_covariance, 500 * peer.cov_params(), rtol=1e-5)


def test_the_penalty_spares_the_intercept_and_matches_autodiff():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 2)), rng.choice([-1.0, 1.0], 200, p=[0.2, 0.8])

    def loss(p, row):
        return jnp.logaddexp(0, -row["y"] * (row["x"] @ p["a"] + p["b"])) + 0.125 * p["a"] @ p["a"]

    named = problems.from_data((x, y), loss="log", l2=0.25)
    own = problems.from_data({"x": x, "y": y}, loss=loss, init={"a": np.zeros(2), "b": 0.0})
    np.testing.assert_allclose([*own.optimum["a"], own.optimum["b"]], named.optimum, atol=1e-10)
    np.testing.assert_allclose(own.efficient_covariance, named.efficient_covariance, atol=1e-9)
    np.testing.assert_allclose(own.hessian_square(SIGMA), named.hessian_square(SIGMA), atol=1e-9)


def test_randhie_reference_values():
    for loss, risk in [("squared", 6.8028), ("poisson", 71.793)]:
        problem = problems.randhie(loss=loss)
        assert 2 * theory.excess_risk(
            problem.hessian, problem.efficient_covariance
        ) == pytest.approx(risk, 2e-5)


def test_a9a_reference_values(data_dir):
    x, y = load_svmlight_file(io.BytesIO(bz2.decompress((data_dir / "a9a/a9a.bz2").read_bytes())))
    problem = problems.from_data((x, y), loss="log", l2=1e-4)
    assert np.trace(problem.efficient_covariance) == pytest.approx(110_227, rel=1e-5)
    assert 2 * theory.excess_risk(problem.hessian, problem.efficient_covariance) == pytest.approx(
        81.794, 1e-5
    )


@pytest.mark.slow
def test_estimates_of_a_non_convex_problem_lie_within_their_stated_uncertainty():
    problem = op.Problem(
        loss=lambda w, x: jnp.log1p((x - w) ** 2),
        sample=lambda key: 3 + 0.25 * jax.random.normal(key),
        init=0.0,
        samples=100_000,
    )
    limit, truth = 0.184724 / 1.70849**2, problem.truth()
    assert 0.003 < truth.limit_stderr < 0.012
    assert problem.efficient_covariance[0, 0] == pytest.approx(limit, rel=4.5 * truth.limit_stderr)
    assert problem.optimum == pytest.approx(3, abs=4 * np.sqrt(limit / 100_000))
    assert problem.truth(10**6).optimum[0] == pytest.approx(3, abs=4 * np.sqrt(limit / 10**6))


X, Y = np.random.default_rng(0).normal(size=(30, 2)), np.arange(30.0)


def own(loss, **more):
    return op.Problem(
        **{"loss": loss, "sample": jax.random.normal, "init": np.zeros(2), "samples": 1000} | more
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: problems.from_data((X[:, [0, 1, 0]], Y)), r"singular.*\[0, 2\].*l2"),
        (lambda: problems.from_data((np.c_[X, np.ones(30)], Y), scale="standard"), "singular"),
        (lambda: problems.from_data((np.where(Y[:, None] == 7, np.nan, X), Y)), "X has NaN.*row 7"),
        (lambda: problems.from_data((X, np.where(Y == 3, np.inf, Y))), "y has NaN.*row 3"),
        (lambda: problems.from_data((X, X[:, 0] > 0), loss="log"), "separable"),
        (lambda: problems.from_data((X, Y), loss="hinge"), "two classes"),
        (lambda: problems.from_data((X, -Y), loss="poisson"), "negative"),
        (lambda: problems.from_data((X, Y), loss="cubic"), "squared, log, poisson"),
        (lambda: problems.from_data((X, Y[1:])), "shape"),
        (lambda: problems.from_data((scipy.sparse.csr_array((30, 10**6)), Y)), "GiB"),
        (lambda: problems.from_data(X, loss=lambda w, x: w @ x), "init"),
        (lambda: problems.gaussian_regression([1.0, 0.0]), "singular"),
        (lambda: problems.gaussian_regression([1.0, -1.0]), "indefinite"),
        (lambda: problems.categorical_density([0.5, 0.6]), "sum 1"),
        (lambda: own(lambda w, x: (w[0] - x) ** 2).hessian, "singular"),
        (lambda: own(lambda w, x: (w[0] - x) ** 2 - w[1] ** 2).hessian, "indefinite"),
        (lambda: own(lambda w, x: jnp.sum((w - jnp.log(x)) ** 2)).optimum, "NaN"),
        (lambda: own(lambda w, x: (w - x) ** 2), "one number"),
        (lambda: own(jnp.sum, sample=None), "sample="),
        (lambda: own(jnp.sum, sample_block=lambda k, s: jnp.zeros((*s, 4))), "last"),
        (lambda: own(jnp.sum, optimum=np.zeros(3)), "shaped like init"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(op.InputError, match=message):
        call()


def test_a_sampler_that_ignores_its_key_is_warned_of():
    with pytest.warns(op.OnePassWarning, match="ignores its key"):
        op.Problem(loss=lambda w, x: (w - x) ** 2, sample=lambda key: 0.5, init=0.0)
