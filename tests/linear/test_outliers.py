"""Huge cells, heavy tails and nearly collinear columns, in one pass and by the batch method."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn.linear_model import LogisticRegression

import onepass_jax as op
from onepass_jax.core.losses import LOSSES

ROWS = 20_000  # three times as many as are held or sampled
SLOPES = np.array([-0.5, 0.3, 1.0])


def drawn(z, loss, rng):
    if loss in ("poisson", "tweedie"):
        return rng.poisson(np.exp(z))
    if loss == "gamma":
        return rng.exponential(np.exp(z))
    if loss == "proportion":
        return rng.binomial(4, scipy.special.expit(z)) / 4
    noisy = z + rng.logistic(size=len(z))
    return noisy > 0 if LOSSES[loss].classifies else noisy


def clean(loss="log", rows=ROWS):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    return X, drawn(X @ SLOPES, loss, rng)


def deviance(model, X, y):
    """The cost, less that of perfect predictions."""
    loss = LOSSES[model.loss]
    return model.evaluate(X, y).cost - (0 if loss.classifies else loss.least_value(y).mean())


def excess(X, y, seeds=range(2), **options):
    """Of one pass over the batch method, with the seed that differs most."""
    best = deviance(op.fit(X, y, method="batch", **options), X, y)
    return max(abs(deviance(op.fit(X, y, seed=s, **options), X, y) / best - 1) for s in seeds)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "batch"])
@pytest.mark.parametrize(("cells", "value"), [(100, 999_999_999), (1, 1e12)])
@pytest.mark.parametrize("loss", ["log", "hinge", "poisson", "tweedie", "proportion"])
def test_huge_cells_that_agree_with_the_slope_leave_it_alone(loss, cells, value, method):
    X, y = clean(loss)
    spoiled = np.flatnonzero(y == 0)[:cells]
    rest = np.delete(np.arange(ROWS), spoiled)
    expected = op.fit(X[rest], y[rest], loss=loss, l2=0, method="batch").coef
    X[spoiled, 0] = value
    found = op.fit(X, y, loss=loss, l2=0, method=method).coef
    np.testing.assert_allclose(found, expected, atol=1 / ROWS**0.5)  # a standard error at most


@pytest.mark.parametrize(
    "options",
    [
        {"store": scipy.sparse.csr_array},
        {"method": "batch", "solver": "lbfgs"},
        {"epochs": 2},
        pytest.param({"engine": "jax"}, marks=pytest.mark.slow),
    ],
    ids=["sparse", "lbfgs", "epochs", "jax"],
)
@pytest.mark.filterwarnings("ignore:The lbfgs solver stopped short")
def test_placeholders_by_other_routes(options):
    X, y = clean()
    X[np.flatnonzero(~y)[:100], 0], options = 999_999_999, dict(options)
    usual = abs(X[:, 0]) < 10
    expected = LogisticRegression(C=1e9, tol=1e-8).fit(X[usual], y[usual]).coef_[0]
    found = op.fit(options.pop("store", np.array)(X), y, l2=0, **options).coef
    np.testing.assert_allclose(found, expected, atol=0.2 / ROWS**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("value", [6e4, 1e12])
@pytest.mark.parametrize("loss", [name for name in LOSSES if name != "poisson"])
def test_one_huge_cell_against_the_slope(loss, value):
    X, y = clean(loss)
    X[np.argsort(y)[-2000], 0] = value
    options = {"huber_delta": 2.0} if loss == "huber" else {}
    assert excess(X, y, loss=loss, **options) < 0.005


@pytest.mark.parametrize("sigma", [4, 5])
def test_the_interval_of_a_lognormal_column(sigma):
    rng = np.random.default_rng(0)
    x = np.exp(sigma * rng.normal(size=ROWS))
    model = op.fit(x[:, None], drawn(x / 2 - 1, "log", rng), l2=0, intervals="plug-in")
    assert model.stderr[0] < 0.02
    assert abs(model.coef[0] - 0.5) < 4 * model.stderr[0]


def test_a_weight_that_must_be_large_for_its_columns_spread():
    """The class is whether an amount is 0, so the steadying ridge must give way."""
    rng = np.random.default_rng(0)
    X = np.exp(2.5 * rng.normal(size=(ROWS, 4)))
    y = rng.random(ROWS) < 0.4
    X[y, 0] = 0
    X[~y & (rng.random(ROWS) < 0.02), 0] = 0
    assert excess(X, y, seeds=range(4), l2=1e-4) < 0.001


def test_rare_counts_on_heavy_tails():
    rng = np.random.default_rng(0)
    X = np.floor(np.exp(2 * rng.normal(size=(ROWS, 8)) - 3))
    y = rng.poisson(0.1 * (1 + X[:, 0]) / (1 + X[:, 1:4].sum(1)) ** 2)
    assert excess(X, y, seeds=range(4), loss="poisson") < 0.005


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_least_squares_on_the_powers_of_a_year(method):
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 5000).astype(float)
    scaled = ((year - 2005) / 15)[:, None] ** np.arange(5)
    y = scaled @ [0, 1, 0, -1, 2] + rng.normal(size=len(year))
    X = year[:, None] ** np.arange(1, 5)
    found = op.fit(X, y, loss="squared", l2=0, method=method).predict(X)
    np.testing.assert_allclose(found, scaled @ np.linalg.lstsq(scaled, y)[0], atol=1e-3)


def test_a_rotated_model_is_stored_and_goes_on(tmp_path):
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 9000).astype(float)
    X, y = year[:, None] ** np.arange(1, 5), drawn(((year - 2005) / 12) ** 4 - 1, "log", rng)
    op.fit(X[:5000], y[:5000], l2=0, shuffle=False).save(tmp_path / "model")
    resumed = op.LinearModel.load(tmp_path / "model").partial_fit(X[5000:], y[5000:])
    whole = op.fit(X, y, l2=0, shuffle=False)
    np.testing.assert_allclose(resumed.decision_function(X), whole.decision_function(X), atol=1e-3)


@pytest.mark.parametrize("method", ["auto", "batch"])
@pytest.mark.parametrize("loss", ["squared", "log"])
@pytest.mark.parametrize("first", [0, 9000])
def test_placeholders_in_several_columns_of_a_row(first, loss, method):
    """The oracle gets columns of the same span, in which each kind of row is huge in one only."""
    X, y = clean(loss)
    spoiled = first + np.flatnonzero(y[first:] > 0)[:20]
    X[spoiled[:10], :2] = X[spoiled[10:] + 3000] = 999_999_999
    apart, options = np.column_stack([X[:, :2] - X[:, 1:], X[:, 2]]), {"loss": loss, "l2": 0}
    best = deviance(op.fit(apart, y, method="batch", **options), apart, y)
    model = op.fit(X, y, method=method, shuffle=False, **options)
    assert deviance(model, X, y) == pytest.approx(best, rel=5e-3)
