"""The default penalty has no unit, spares what the rows determine, and keeps the rest finite."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import onepass_jax as op
from tests.linear.test_outliers import drawn

slow = pytest.mark.slow
METHODS = ["auto", "batch", "newton"]


def shops(rows, levels, loss, spread=1.0):
    """Popular shops charge more. The price is the first column."""
    rng = np.random.default_rng(0)
    shop = rng.integers(levels, size=rows)
    appeal = rng.normal(size=levels)[shop]
    price = appeal + spread * rng.normal(size=rows)
    z = 2 * appeal - 0.5 * price
    y = z + rng.normal(size=rows) if loss == "squared" else drawn(z / 2, loss, rng)
    factor = scipy.sparse.eye_array(levels, format="csr")[shop]
    return scipy.sparse.hstack([price[:, None], factor], "csr"), y, price, shop


def absorbed_slope(y, x, level, loss):
    """The unpenalised slope beside a factor, and its standard error, by Newton's method."""
    y, slope, effects = y.astype(float), 0.0, np.zeros(level.max() + 1)
    for _ in range(25):
        z = slope * x + effects[level]
        mean = {"squared": z, "log": scipy.special.expit(z), "poisson": np.exp(np.minimum(z, 30))}
        h = {"squared": 1 + 0 * z, "log": mean["log"] * (1 - mean["log"])}.get(loss, mean[loss])
        residual, total = y - mean[loss], np.bincount(level, h) + 1e-12
        centre = np.bincount(level, h * x) / total
        within = x - centre[level]
        step = within @ residual / (h @ within**2)
        slope += step
        effects += np.clip(np.bincount(level, residual) / total - centre * step, -1, 1)
    return slope, (h @ within**2) ** -0.5


@pytest.mark.parametrize("loss", ["squared", "log", "poisson"])
@pytest.mark.parametrize(
    ("rows", "levels", "method"),
    [
        (24_000, 1200, "auto"),
        pytest.param(100_000, 5000, "auto", marks=slow),
        pytest.param(100_000, 5000, "batch", marks=slow),
        pytest.param(8000, 400, "auto", marks=slow),
    ],
)
def test_a_large_factor_does_not_bias_a_column_that_goes_with_it(rows, levels, method, loss):
    X, y, price, shop = shops(rows, levels, loss)
    slope, error = absorbed_slope(y, price, shop, loss)
    assert abs(op.fit(X, y, loss=loss, method=method).coef[0] - slope) < error / 2


@pytest.mark.parametrize("loss", ["log", "poisson"])
@pytest.mark.parametrize("method", ["auto", pytest.param("batch", marks=slow)])
def test_nor_one_that_hardly_varies_within_a_level(loss, method):
    X, y, price, shop = shops(24_000, 1200, loss, spread=0.07)
    slope, error = absorbed_slope(y, price, shop, loss)
    assert abs(op.fit(X, y, loss=loss, method=method).coef[0] - slope) < error / 2


@pytest.mark.parametrize("method", METHODS)
def test_a_column_in_small_units_keeps_its_slope(method):
    rng = np.random.default_rng(0)
    rate = 0.05 + 0.005 * rng.normal(size=(5000, 1))
    y = 200 * rate[:, 0] + rng.normal(size=5000)
    exact = sm.OLS(y, sm.add_constant(rate)).fit()
    model = op.fit(rate, y, loss="squared", method=method)
    assert abs(model.coef[0] - exact.params[1]) < exact.bse[1] / 20
    assert model.l2 is None


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_large_weights_and_exact_fits_are_not_held_back(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    y = drawn(X @ [30, 1], "log", rng)
    exact = sm.Logit(y, sm.add_constant(X)).fit(disp=False)
    assert (abs(op.fit(X, y, method=method).coef - exact.params[1:]) < exact.bse[1:] / 2).all()
    line = op.fit(X[:20], X[:20] @ [2, 3], loss="squared", method=method)
    np.testing.assert_allclose(line.coef, [2, 3], rtol=1e-6)


def mixed_table(loss, rows=900):
    """A number, an indicator, an amount that is mostly 0, and one that only late rows have."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 4)) * (rng.random((rows, 4)) < [1, 0.3, 0.2, 0.02])
    X[:, 1], X[: rows * 2 // 3, 3] = X[:, 1] != 0, 0
    return X, drawn(X @ [1, -1, 0.5, 0.5] / 2, loss, rng)


@pytest.mark.parametrize("method", ["auto", "batch"])
@pytest.mark.parametrize("loss", ["log", "squared", "poisson", pytest.param("huber", marks=slow)])
def test_neither_units_nor_storage_change_a_prediction(loss, method):
    X, y = mixed_table(loss, rows=1800)
    other = X * [1e-5, 1e4, -300, 1e-4] + [7, 0, 0, 0]
    options = {"loss": loss, "method": method, "shuffle": False}
    scores = [
        op.fit(Z, y, **options).decision_function(Z)
        for Z in (X, other, scipy.sparse.csr_array(other))
    ]
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-4)  # a standard error is 0.05


def test_the_unit_of_y_changes_nothing():
    X, y = mixed_table("squared", rows=30)
    small, large = (op.fit(X, unit * y, loss="squared").coef / unit for unit in (1e-6, 1e6))
    np.testing.assert_allclose(small, large, rtol=1e-9)


@pytest.mark.parametrize("loss", ["log", "squared"])
def test_parts_and_a_saved_model_give_the_whole(loss, tmp_path):
    X, y = mixed_table(loss, rows=3000)
    model = op.fit(X[:300], y[:300], loss=loss, shuffle=False)
    for part in np.split(np.arange(300, 3000), [900, 1900]):
        model.save(tmp_path / "model")
        model = op.LinearModel.load(tmp_path / "model").partial_fit(X[part], y[part])
    whole = op.fit(X, y, loss=loss, shuffle=False)
    np.testing.assert_allclose(model.coef, whole.coef, rtol=1e-7)
    assert model.evaluate(X, y).cost == pytest.approx(whole.evaluate(X, y).cost)


def test_the_penalty_fades_as_one_over_the_rows():
    X, y = np.array([[-1.0], [1.0]] * 2).repeat([3, 1, 1, 3], axis=0), np.arange(8) >= 4
    prices = []
    for copies in (10, 100):
        scores = op.fit(np.tile(X, (copies, 1)), np.tile(y, copies)).evaluate(X, y)
        prices.append(copies * 8 * (scores.cost - scores.loss))
    # The indicator's unit is a variance of 1 over the half of the rows that differ.
    np.testing.assert_allclose(prices, 2 / 2.5**2 * np.log(3) ** 2 / 2, rtol=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_separable_classes_and_more_columns_than_rows_predict_well(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 100))
    y = X[:, :50].sum(1) > 0
    few, narrow = op.fit(X[:60], y[:60], method=method), op.fit(X[:300], y[:300], method=method)
    assert narrow.evaluate(X[300:], y[300:]).loss < few.evaluate(X[300:], y[300:]).loss < np.log(2)


@slow
def test_hundreds_of_classes_end_at_the_optimum():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 3))
    y = np.argsort(np.argsort(X.sum(1) + rng.normal(size=5000))) * 900 // 5000
    model = op.fit(X, y, loss="log", l2=1e-4)
    peer = LogisticRegression(C=1 / (5000 * 1e-4), tol=1e-6, max_iter=1000).fit(X, y)
    least = log_loss(y, peer.predict_proba(X)) + 1e-4 / 2 * np.square(peer.coef_).sum()
    assert model.evaluate(X, y).cost == pytest.approx(least, rel=1e-4)
    default = op.fit(X, y, loss="log")
    assert default.passes == 1
    assert default.evaluate(X, y).loss < least


def test_intervals_and_sgd_have_no_penalty():
    X, y = mixed_table("log")
    for options in {"intervals": "plug-in"}, {"method": "asgd"}:
        model = op.fit(X[:, :3], y, **options)
        assert model.l2 == 0
        np.testing.assert_array_equal(model.coef, op.fit(X[:, :3], y, l2=0, **options).coef)


@slow
@pytest.mark.parametrize(
    "name",
    [
        "rcv1_sample",
        "news20",
        "a9a",
        "w8a",
        "ijcnn1",
        "skin_nonskin",
        "mnist",
        "california_housing, unscaled",
        "diamonds, unscaled",
        "randhie",
    ],
)
def test_one_pass_on_real_data_predicts_as_well_as_a_fixed_penalty(task, name):
    X, y, *test, loss, _ = task(name)
    model, fixed = op.fit(X, y, loss=loss), op.fit(X, y, loss=loss, l2=1e-4)
    assert model.passes == 1
    assert model.evaluate(*test).deviance < 1.03 * fixed.evaluate(*test).deviance
