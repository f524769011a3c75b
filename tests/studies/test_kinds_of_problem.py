"""Studies of chains, passes, corners and steps with no loss, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.svm import LinearSVC

import onepass_jax as op

OPTIONS = {"key": jax.random.key(0), "forecast": False}
SAMPLE_MEAN = op.sgd(op.gains.inverse_time())
TD = op.problems.temporal_difference()
MEDIAN = op.problems.quantile_regression([1.0])
slow = pytest.mark.slow


def assert_near(method, expected, transient=0.0):
    assert abs(method.measured - expected) <= 4.5 * method.stderr + transient * expected
    assert method.stderr < 0.06 * expected


@slow
def test_the_mean_of_a_slow_series_has_the_long_run_variance():
    found = op.study(op.problems.autoregressive_mean(0.99), ["sgd"], runs=1024, **OPTIONS)["sgd"]
    expected = op.theory.correlation_inflation(0.99, found.t) / found.t
    np.testing.assert_allclose(found.squared_error, expected, rtol=5 * np.sqrt(2 / 1024))
    assert found.limit == pytest.approx(199)
    assert_near(found, 199, transient=0.01)


@slow
@pytest.mark.parametrize("sampling", ["reshuffle", "shuffle-once"])
def test_the_mean_of_passes_falls_as_one_over_t_squared(sampling):
    rows = np.random.default_rng(0).normal(size=70)
    problem = op.problems.from_data(
        rows, loss=lambda w, x: (w - x) ** 2 / 2, init=0.0, sampling=sampling
    )
    methods = {"mean": SAMPLE_MEAN, "batch": "batch", "sgd": "sgd"}
    result = op.study(problem, methods, runs=1024, steps=1400, **OPTIONS)
    for found in result["mean"], result["batch"]:
        expected = rows.var() * op.theory.shuffle_inflation(70, found.t) / found.t
        np.testing.assert_allclose(found.squared_error, expected, 5 * np.sqrt(2 / 1024), 1e-12)
    assert result["sgd"].limit is result["batch"].limit is None


@slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: op.problems.temporal_difference(discount=0.3),
        lambda: op.problems.temporal_difference(
            features=[[1, 0], [1, 1], [0, 1], [-1, 1], [0, -2]], discount=0.5, trajectory=True
        ),
        lambda: op.problems.quantile_regression([1.0, 0.5], quantile=0.7, init=-20.0),
    ],
    ids=["TD", "TD on a trajectory", "quantile from afar"],
)
def test_first_order_methods_reach_their_limits_and_the_rest_say_why(make, tmp_path):
    problem = make()
    result = op.study(problem, runs=768, steps=60_000, **OPTIONS)
    assert list(result) == ["sgd", "asgd"]
    gain = 1 / np.linalg.eigvals(problem.hessian).real.min()
    limit = op.theory.sgd_limit(problem.hessian, problem.gradient_covariance, gain=gain)
    assert_near(result["sgd"], np.trace(limit.covariance), transient=0.02)
    assert_near(result["asgd"], problem.efficient_limit, transient=0.1)
    result.save(tmp_path / "result")
    assert "Left out: newton, batch. The" in str(op.StudyResult.load(tmp_path / "result"))


@slow
def test_many_dimensions_at_a_corner_need_no_matrix():
    problem = op.problems.quantile_regression(1 / np.arange(1.0, 201))
    result = op.study(problem, runs=8, steps=100, covariances=False, **OPTIONS)
    assert result["asgd"].limit == pytest.approx(np.pi / 2 * 200 * 201 / 2)
    assert "truth" not in vars(problem.model)


@slow
def test_a_penalised_hinge_on_rows_has_the_optimum_of_an_svm():
    x, rng = np.random.default_rng(0).normal(size=(2000, 2)), np.random.default_rng(1)
    y = x.sum(axis=1) + rng.normal(size=2000) > 0
    with pytest.warns(op.OnePassWarning, match="has a corner"):
        problem = op.problems.from_data((x, y), loss="hinge", l2=0.1, fit_intercept=False)
    peer = LinearSVC(loss="hinge", C=1 / 200, fit_intercept=False, tol=1e-8).fit(x, y)
    np.testing.assert_allclose(problem.optimum, peer.coef_[0], atol=2e-3)
    found = op.study(problem, "sgd", runs=1024, steps=2000, **OPTIONS)["sgd"]
    assert_near(found, found.limit, transient=0.1)


@slow
def test_a_direction_without_an_optimum_records_its_norm():
    problem = op.Problem(
        direction=lambda w, x: w - x,
        sample=lambda key: 3 + 1e-3 * jax.random.normal(key),
        init=jnp.float32(0),
        optimum="unknown",
    )
    found = op.study(problem, op.sgd(0.5), runs=4, record=[1, 2], **OPTIONS)["method"]
    np.testing.assert_allclose(found.metrics["direction"].mean, [1.5, 0.75], atol=0.01)


@slow
def test_a_method_that_takes_hessians_is_warned_of_at_a_corner():
    with pytest.warns(op.OnePassWarning, match="second derivatives.*corner"):
        op.study(MEDIAN, op.inference.plug_in(op.asgd(0.1)), runs=4, steps=2, **OPTIONS)


@pytest.mark.parametrize(
    ("problem", "method", "message"),
    [
        (MEDIAN, "newton", "has a corner"),
        (TD, "batch", "descend no loss"),
        (MEDIAN, op.Method(SAMPLE_MEAN, warm_start=5), "corner.*first_guess"),
        (TD, optax.polyak_sgd(), "reads the loss"),
    ],
)
def test_what_cannot_work_says_why(problem, method, message):
    with pytest.raises(op.InputError, match=message):
        op.study(problem, method, steps=10, **OPTIONS)
