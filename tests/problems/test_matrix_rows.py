"""`from_data` with several targets, and with many classes."""

import jax
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import onepass_jax as op
from onepass_jax.problems import from_data

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
Y = X @ RNG.normal(size=(3, 3)) + RNG.normal(size=(300, 3)) * (1 + abs(X[:, :1]))
LABELS = np.array(["a", "b", "c"])[Y.argmax(axis=1)]
FLAT = np.c_[X, np.full(300, 2.0), np.zeros(300)]


@pytest.mark.parametrize(
    ("x", "y", "loss", "l2"),
    [
        (X, Y, "squared", 0.1),
        (FLAT, Y, "squared", 0),
        (X, LABELS, "log", 0.1),
        (FLAT, LABELS, "log", 0),
    ],
)
def test_the_closed_forms_are_those_of_autodiff(x, y, loss, l2):
    problem = from_data((x, y), loss=loss, l2=l2, init=0.5)
    at, size = (problem.loss, problem.optimum, problem.source.rows), problem.size
    h, g = op.theory.hessian(*at), op.theory.gradient_covariance(*at)
    np.testing.assert_allclose(problem.hessian, h, atol=1e-8)
    np.testing.assert_allclose(problem.gradient_covariance, g, atol=1e-8)
    inverse = np.linalg.pinv(h, 1e-9)
    v, (compact, variances) = inverse @ g @ inverse, problem.model.compact_truth
    np.testing.assert_allclose(problem.efficient_covariance, v, atol=1e-6)
    np.testing.assert_allclose(variances, np.diag(v), atol=1e-6)
    np.testing.assert_allclose(np.eye(size)[None] @ compact.hessian, h[None], atol=1e-8)
    np.testing.assert_allclose(compact.hessian.diagonal(), np.diag(h), atol=1e-8)
    assert problem.efficient_limit == pytest.approx(np.trace(v), rel=1e-4)
    moved = (problem.optimum - 0.5).ravel()  # it has no part along a flat direction
    np.testing.assert_allclose(inverse @ h @ moved, moved, atol=1e-8)


@pytest.mark.parametrize("loss", ["squared", "log"])
def test_the_roughness_is_that_of_the_rows_own_hessians(loss):
    problem = from_data((X, Y if loss == "squared" else LABELS), loss=loss, l2=0.1)
    each = jax.jit(jax.vmap(jax.hessian(problem.loss), (None, 0)))
    hessians = np.reshape(each(problem.optimum, problem.source.rows), (300, 12, 12))
    middle = np.cov(np.random.default_rng(1).normal(size=(12, 20)))
    expected = np.mean(hessians @ middle @ hessians, axis=0)
    np.testing.assert_allclose(problem.hessian_square(middle), expected, atol=1e-4)


def test_the_optima_are_those_of_other_solvers():
    found = from_data((X, LABELS), loss="log", l2=1 / 300).optimum
    peer = LogisticRegression(tol=1e-10).fit(X, LABELS)
    np.testing.assert_allclose(found, np.vstack([peer.coef_.T, peer.intercept_]), atol=1e-5)
    least = np.linalg.lstsq(np.c_[FLAT, np.ones(300)], Y)[0]
    np.testing.assert_allclose(from_data((FLAT, Y)).optimum, least, atol=1e-10)


def test_the_units_of_the_columns_do_not_change_a_softmax():
    units = np.array([1e-4, 1.0, 1e5])
    plain, scaled = (from_data((x, LABELS), loss="log").optimum for x in (X, X * units))
    np.testing.assert_allclose(scaled[:3] * units[:, None], plain[:3], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_data((X, X.argmax(axis=1)), loss="log"), "separable.*l2"),
        (
            lambda: from_data((np.c_[X, (LABELS != "b") & (X[:, 0] > 1)], LABELS), loss="log"),
            "column 3",
        ),
        (lambda: from_data((X, Y[:, 0]), loss="log"), "not whole"),
        (lambda: from_data((0 * X, Y), fit_intercept=False), "0 everywhere"),
        (lambda: from_data((X, LABELS), loss="log", l2=1, groups=np.arange(300)), "column of ones"),
        (lambda: from_data((X, Y), loss="huber"), "Only the squared loss"),
        (lambda: from_data((X, Y), init=np.zeros(4)), r"shape \(4, 3\)"),
        (lambda: from_data((np.ones((300, 40)), np.arange(300)), loss="log"), "at most 10,000"),
        (lambda: op.forecast(from_data((FLAT, Y)), optax.adam(0.01), steps=9), "flat.*l2"),
        (lambda: op.forecast(from_data((FLAT, Y)), "batch", steps=9999), "flat.*l2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(op.InputError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "loss"), [(FLAT[:, 2:4], Y[:, :2], "squared"), (X[:, :2], LABELS, "log")]
)
def test_the_standard_methods_reach_their_limits_beside_flat_directions(x, y, loss):
    problem = from_data((x, y), loss=loss)
    result = op.study(
        problem, ["newton", "batch"], key=jax.random.key(0), runs=128, record=[2000], forecast=False
    )
    for name in ("newton", "batch"):
        last = result[name].t[-1] * result[name].squared_error[-1]
        assert last == pytest.approx(problem.efficient_limit, rel=0.45)  # over 4 standard errors


@pytest.mark.slow
def test_a_drift_along_a_flat_direction_is_no_error():
    """Adam moves the mean of the classes' parameters, which changes no probability."""
    problem = from_data((X, LABELS), loss="log")
    result = op.study(
        problem, optax.adam(0.1), key=jax.random.key(0), runs=4, steps=500, keep_paths=4
    )["method"]
    error = result.paths[:, -1] - problem.optimum
    centred = error - error.mean(axis=2, keepdims=True)
    assert np.sum(error**2) > 1.1 * np.sum(centred**2)
    assert result.squared_error[-1] == pytest.approx(np.sum(centred**2) / 4, rel=1e-4)
