"""Columns that are combinations of earlier ones are left out, as R's `lm` and `glm` leave them."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from tests.linear.test_intervals import fit, misspecified, reference


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=op.OnePassWarning):
        return fit(*arguments, **options)


@pytest.mark.parametrize("options", [{}, {"method": "batch"}, {"intervals_for": range(7)}])
@pytest.mark.parametrize("loss", ["squared", "log"])
def test_the_rest_are_those_of_a_fit_without_them(loss, options):
    X, y = misspecified(loss, rows=9000)
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame = frame.assign(mix=2 * X[:, 1] - 50 * X[:, 0] + 7, unused=0.0, other=1 - X[:, 3])
    with pytest.warns(op.OnePassWarning, match=r"Left out.*: mix, unused, other\.") as caught:
        model = fit(frame, y, loss=loss, **options)
    assert len(caught) == 1
    expected = reference(X, y, loss)
    assert model.aliased == ["mix", "unused", "other"]
    assert not model.coef[4:].any()
    apart = (np.r_[model.coef[:4], model.intercept] - expected.params) / expected.bse
    np.testing.assert_allclose(apart, 0, atol=0.05)
    np.testing.assert_allclose(model.stderr[:7], [*expected.bse[:4], *3 * [np.nan]], rtol=0.01)
    assert model.summary().to_frame().loc["mix"].isna().all()
    assert "mix, unused, other" in model.summary()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), intercept=st.booleans())
def test_a_column_is_left_out_if_and_only_if_it_adds_no_rank(seed, intercept):
    rng = np.random.default_rng(seed)
    base = np.c_[rng.normal(size=(300, 3)), rng.random((300, 2)) < 0.3, np.ones(300)]
    plain = base @ (rng.integers(-2, 3, (6, 8)) * (rng.random((6, 8)) < 0.4))
    X, y = plain * 10.0 ** rng.integers(-3, 4, 8), base.sum(1) + rng.normal(size=300)
    model, ones = (
        quietly(X, y, loss="squared", fit_intercept=intercept),
        np.ones((300, int(intercept))),
    )
    ranks = [np.linalg.matrix_rank(np.c_[0 * y, ones, plain[:, :j]]) for j in range(9)]
    is_kept = np.diff(ranks) > 0
    assert model.aliased == [f"x{j}" for j in np.flatnonzero(~is_kept)]
    A = np.c_[X[:, is_kept], ones]
    influence = np.linalg.pinv(A / np.linalg.norm(A, axis=0)) / np.linalg.norm(A, axis=0)[:, None]
    errors = np.linalg.norm(influence * (y - A @ (influence @ y)), axis=1)
    np.testing.assert_allclose(model.stderr[~np.isnan(model.stderr)], errors, rtol=1e-4)
    np.testing.assert_allclose(model.predict(X), A @ (influence @ y), atol=1e-4)


def test_levels_that_repeat_another_columns_level_are_named_in_a_saved_model(tmp_path):
    """As in a table of customers, where each add-on has the level "no internet"."""
    rng = np.random.default_rng(0)
    internet = rng.choice(["cable", "dsl", "none"], 6000)
    frame = pd.DataFrame({"internet": internet, "tenure": rng.exponential(20, 6000)})
    for name in ("backup", "tv"):
        frame[name] = np.where(internet == "none", "none", rng.choice(["no", "yes"], 6000))
    y = frame["tenure"] / 20 + (internet == "none") > 1 + rng.logistic(size=6000)
    quietly(frame[:3000], y[:3000]).save(tmp_path / "model")
    model = op.LinearModel.load(tmp_path / "model")
    assert model.aliased == ["backup=none", "tv=none"]
    with pytest.warns(op.OnePassWarning, match="backup=none, tv=none"):
        model.partial_fit(frame[3000:], y[3000:])
    table = model.summary().to_frame().dropna()
    X = pd.get_dummies(frame, prefix_sep="=")[table.index[:-1]].to_numpy(float)
    expected = reference(X, y.to_numpy(), "log")
    np.testing.assert_allclose((table["coef"] - expected.params) / expected.bse, 0, atol=0.1)
    np.testing.assert_allclose(table["stderr"], expected.bse, rtol=0.01)


def test_each_class_leaves_out_the_same_columns():
    X, z = misspecified("squared", rows=4000)
    X, y = X[:, :3], np.digitize(z, [-0.5, 0.5])
    model, without = quietly(np.c_[X, X[:, 0] - X[:, 2]], y), fit(X, y)
    assert model.aliased == ["x3"]
    np.testing.assert_allclose(np.delete(model.stderr, 3, 1), without.stderr, rtol=0.01)
    np.testing.assert_allclose(
        (model.coef[:, :3] - without.coef) / without.stderr[:, :3], 0, 0, 0.1
    )


def test_a_sum_that_was_rounded_to_float32_is_left_out():
    X, y = misspecified("squared", rows=5000)
    X = np.c_[X[:, :2], X[:, :2].sum(1)].astype(np.float32)
    model, expected = quietly(X, y, loss="squared"), reference(X[:, :2], y, "squared")
    assert model.aliased == ["x2"]
    np.testing.assert_allclose(
        (model.coef[:2] - expected.params[:2]) / expected.bse[:2], 0, 0, 0.05
    )


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_a_column_that_the_fit_rests_on_stays_though_h_can_hardly_see_it(method):
    rng = np.random.default_rng(0)
    year, x = rng.integers(1990, 2021, 5000) * 1.0, rng.normal(size=5000)
    X, y = np.c_[year[:, None] ** np.arange(1, 5), x, 2 * x], ((year - 2005) / 10) ** 4 + x
    model = quietly(X, y + rng.normal(0, 0.1, 5000), loss="squared", method=method)
    assert model.aliased == ["x5"]
    np.testing.assert_allclose(model.predict(X), y, atol=0.03)

    is_safe = year > 2015  # no event has happened in these years
    y = ~is_safe & (x > rng.logistic(size=5000))
    model = quietly(X := np.c_[x, is_safe, 2 * x], y, method=method)
    assert model.aliased == ["x2"]
    assert model.predict_proba(X[is_safe])[:, 1].max() < 1e-3


def test_a_penalty_tells_columns_apart_and_only_a_constant_one_is_left_out():
    X, y = misspecified("squared", rows=5000)
    with pytest.warns(op.OnePassWarning) as caught:
        model = fit(np.c_[X[:, :2], 2 * X[:, 1], 0 * y + 3], y, loss="squared", l2=1e-6)
    assert model.aliased == ["x3"]
    assert "l2 alone" in str(caught[1].message)
    assert model.coef[2] == pytest.approx(2 * model.coef[1], rel=1e-3)


def test_with_no_residual_left_no_interval_is_finite():
    X = np.random.default_rng(0).normal(size=(6, 9))
    model = quietly(X[:, 1:], X[:, 0], loss="squared")
    assert model.aliased == ["x5", "x6", "x7"]
    assert not np.isfinite(model.stderr).any()
