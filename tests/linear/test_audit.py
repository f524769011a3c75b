"""The narrow rule's audit: its sample, its correction, `gap`, and the causes that it names."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.linear.common.rows import DenseRows
from onepass_jax.linear.newton import maths
from onepass_jax.linear.newton.sample import AuditSample
from tests.linear.test_outliers import clean, deviance, drawn


def sample_of(sizes, cuts, capacity):
    sample, summary = AuditSample.blank(1, 1), maths.blank(np.zeros((1, 1)))._replace(solved_mass=1)
    sample.capacity = capacity
    for part in np.split(np.arange(len(sizes)), sorted(cuts)):
        ones, column = np.ones(len(part)), sizes[part, None]
        found = sample.candidates(summary, part[0] if len(part) else 0, ones, column, column)
        sample.add([found], DenseRows(part[:, None], ones, ones).take)
    return sample


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.integers(0, 5000), max_size=6), st.integers(0, 100))
def test_the_sample_has_the_outliers_and_stands_for_the_rest_however_rows_come(cuts, seed):
    sizes = np.exp(2 * np.random.default_rng(seed).normal(size=5000))
    sample = sample_of(sizes, cuts, capacity=400)
    kept = sample.rows.X[:, 0].astype(int)
    np.testing.assert_array_equal(np.sort(kept), np.sort(sample_of(sizes, [], 400).rows.X[:, 0]))
    np.testing.assert_array_equal(sample.folds.z[:, 0], sizes[kept])
    assert set(np.argsort(sizes)[-10:]) <= set(kept)
    assert (1 + sample.others) @ sizes[kept] == pytest.approx(sizes.sum(), rel=4 / 400**0.5)


def test_rows_that_drift_end_within_a_quarter_of_a_standard_error():
    rng, rows = np.random.default_rng(0), 120_000
    X, month = rng.normal(size=(rows, 3)), 12 * np.arange(rows) // rows
    season = np.sin(month)
    y = drawn(X @ [1, 0.3, -0.5] + 0.15 * season * (1 + X[:, 0] + X[:, 1]) - 1, "log", rng)
    best = op.fit(X, y, l2=0, method="batch", intervals="plug-in")
    model = op.fit(((X[month == m], y[month == m]) for m in range(12)), l2=0, memory=0.5)
    errors = np.r_[model.coef - best.coef, model.intercept - best.intercept]
    assert abs(errors / best.stderr).max() < 0.25


@pytest.mark.parametrize("loss", ["log", "poisson", "gamma"])
def test_the_gap_is_of_the_size_of_the_true_excess(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 15))
    y = drawn(X.sum(1) / 3, loss, rng)
    best = deviance(op.fit(X, y, loss=loss, l2=1e-4, method="batch"), X, y)
    models = [op.fit(X, y, loss=loss, l2=1e-4, seed=seed) for seed in range(3)]
    true = sum(deviance(model, X, y) / best - 1 for model in models)
    assert 1 / 4 < sum(model.gap for model in models) / true < 4


def test_the_gap_of_each_method_is_stored(tmp_path):
    X, y = clean(rows=8000)
    gaps = {}
    for method in ("auto", "batch", "asgd"):
        model = op.fit(X, y, method=method)
        model.save(tmp_path / "model", resumable=False)
        gaps[method] = op.LinearModel.load(tmp_path / "model").gap
        assert gaps[method] == model.gap
    assert (0 < gaps["auto"] < 1e-4, gaps["batch"], gaps["asgd"]) == (True, 0, None)
    assert op.fit(X, y, epochs=4).gap < 1e-12
    assert op.fit(X, y, loss="squared").gap < 1e-12


def test_one_column_with_few_values_is_not_separable():
    """The held rows are then copies of one or two, which may all be on their side."""
    rng = np.random.default_rng(0)
    hour = rng.integers(5, 24, 60_000).astype(float)
    y = drawn(hour / 10 - 2.5, "log", rng)
    p = 1 / (1 + np.exp(2.5 - hour / 10))
    design = np.c_[hour, np.ones_like(hour)]
    stderr = np.sqrt(np.linalg.inv(design.T * (p * (1 - p)) @ design)[0, 0])
    with warnings.catch_warnings(action="error"):
        for seed in range(6):
            model = op.fit(hour[:, None], y, l2=0, seed=seed)
            assert abs(model.coef.item() - 0.1) < 4 * stderr


@pytest.mark.parametrize("method", ["asgd", "sgd"])
def test_sgd_warns_of_sorted_rows_unless_they_are_shuffled(method):
    X, y = clean(rows=4000)
    X, y = X[np.argsort(y)], np.sort(y)
    with pytest.warns(op.OnePassWarning, match="far from random order.*Shuffle them"):
        op.fit(X, y, method=method, shuffle=False)
    with warnings.catch_warnings(action="error"):
        op.fit(X, y, method=method)


def near_perfect(rng):
    X = rng.normal(size=(12_000, 10))
    X[:, 0] += 3 * np.sign(X[:, 0])
    return X * 100, X[:, 0] > 0, {}


def given_away_counts(rng):
    X = rng.normal(size=(12_000, 5))
    X[:, 0] = 100 * (X[:, 0] > -1.5)
    return X, 2.0 * (X[:, 0] == 0), {"loss": "poisson"}


def late_outlier(rng):
    X, y = clean("poisson", rows=40_000)
    X[30_000, 0], y[30_000] = 1e9, 2
    return X, y, {"loss": "poisson", "shuffle": False}


def sorted_by_a_feature(rng):
    X = np.sort(rng.normal(size=(40_000, 1)), axis=0)
    X = np.column_stack([X, rng.normal(size=(40_000, 30))])
    return X, drawn(3 * np.sign(X[:, 0]) * X[:, 1:].sum(1) / 5, "log", rng), {"shuffle": False}


def useless_hinge(rng):
    X = rng.normal(size=(30_000, 30))
    return X, rng.random(30_000) < 0.03, {"loss": "hinge"}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (near_perfect, "all but separable"),
        (given_away_counts, "all but certain"),
        (late_outlier, "has outliers"),
        (sorted_by_a_feature, "sorted by a feature"),
        (useless_hinge, "summary of the hinge"),
    ],
)
def test_a_fit_that_may_be_short_names_the_cause(make, cause):
    X, y, options = make(np.random.default_rng(0))
    with pytest.warns(op.OnePassWarning, match=cause):
        op.fit(X, y, epochs=1, **{"l2": 1e-4} | options)


def test_rare_events_that_the_sample_misses_raise_no_false_alarm():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(75_000, 10))
    y = drawn(X.sum(1) / 2 - 9.3, "log", rng)
    best = deviance(op.fit(X, y, method="batch"), X, y)
    with warnings.catch_warnings(action="error"):
        assert max(deviance(op.fit(X, y, seed=seed), X, y) for seed in range(4)) < 1.005 * best
