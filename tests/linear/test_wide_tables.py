"""The Gram rule, against NumPy, statsmodels and the batch optimum."""

import contextlib
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.linear.auto.learner import Auto
from onepass_jax.linear.common import design, grams
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.sparse_gram import sparse_gram
from onepass_jax.linear.intervals.sandwich import Sandwich


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a few rows and levels go the way of many, and most rows are folded in."""
    monkeypatch.setattr(Auto, "most_weights", 30)
    monkeypatch.setattr(design, "_BLOCK_ROWS", 2048)


def table(rows, levels=(300, 6), seed=0):
    """Two numbers and some factors, which are all related; and a score for each row."""
    rng = np.random.default_rng(seed)
    hidden = rng.random(rows)
    codes = [(count * (hidden + rng.random(rows) / 2) % count).astype(int) for count in levels]
    effects = sum(
        rng.normal(0, 0.5, count)[code] for count, code in zip(levels, codes, strict=True)
    )
    numbers = rng.normal(size=(rows, 2)) + effects[:, None]
    parts = [
        scipy.sparse.eye_array(count, format="csr")[code][:, 1:]
        for count, code in zip(levels, codes, strict=True)
    ]
    X = scipy.sparse.hstack([scipy.sparse.csr_array(numbers * [1, 100] + [0, 2000]), *parts], "csr")
    return X, numbers @ [0.4, -0.2] + effects


def targets(z, loss, classes=2):
    rng = np.random.default_rng(1)
    if loss in ("squared", "huber"):
        return z + rng.normal(size=len(z)) * np.exp(z / 4) / 10
    if loss == "poisson":
        return rng.poisson(1000 * np.exp(z))
    if loss == "gamma":
        return rng.exponential(np.exp(z))
    return np.digitize(z + rng.logistic(size=len(z)), np.arange(classes - 1))


def excess(model, X, y, **options):
    """The share by which the cost is above the optimum's, measured from that of perfect scores."""
    best = op.fit(X, y, loss=model.loss, l2=model.l2, method="batch", **options)
    least = (y - y * np.log(np.maximum(y, 1))).mean() if model.loss == "poisson" else 0
    weights = {"sample_weight": options.get("sample_weight")}
    own, lowest = (each.evaluate(X, y, **weights).cost - least for each in (model, best))
    return own / lowest - 1


@pytest.mark.parametrize("order", ["random", "by target", "by level"])
def test_least_squares_is_exact_in_any_order(order):
    X, z = table(12_000, (1200, 6))
    y, level = targets(z, "squared"), X[:, 2:1201] @ np.arange(1199.0)
    at = np.argsort({"random": 0 * y, "by target": y, "by level": level}[order], kind="stable")
    model = op.fit(X[at], y[at], loss="squared", l2=1e-6, shuffle=False)
    A = scipy.sparse.hstack([X, np.ones((len(y), 1))])
    exact = np.linalg.solve(A.T @ A + np.diag(np.r_[[0.012] * X.shape[1], 0]), A.T @ y)
    assert (model.rule, model.gap) == ("gram-newton", 0)
    np.testing.assert_allclose(np.r_[model.coef, model.intercept], exact, atol=1e-6)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("loss", "classes"),
    [
        ("log", 2),
        ("poisson", 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("log", 3), ("gamma", 2), ("squared-hinge", 2), ("smooth-hinge", 3)]
        ),
    ],
)
def test_other_losses_end_near_the_optimum_and_know_how_near(loss, classes):
    X, z = table(25_000, (150, 6))
    y = targets(z, loss, classes)
    model = op.fit(X, y, loss=loss, l2=1e-5)
    assert model.rule == "gram-newton"
    assert model._state["learner.gram.sample.seen"] > 15_000
    true = excess(model, X, y)
    assert true < 0.001
    assert model.gap == pytest.approx(true, abs=1e-6, rel=2)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("epochs", [1, 3])
def test_weights_count_and_an_intercept_may_be_left_out(epochs):
    X, z = table(12_000)
    y, weights = targets(z, "log"), np.random.default_rng(0).exponential(size=len(z))
    options = {"sample_weight": weights, "fit_intercept": False}
    model = op.fit(X, y, epochs=epochs, **options)
    assert model.intercept == 0
    assert excess(model, X, y, **options) < (1e-3 if epochs == 1 else 1e-6)


@pytest.mark.usefixtures("small_blocks")
def test_storage_chunks_and_saving_change_nothing(tmp_path):
    X, z = table(9000, (60, 6))
    y, offset = targets(z, "poisson"), np.cos(z)
    options = {"loss": "poisson", "l2": 0, "shuffle": False, "intervals_for": [0, 1]}
    whole = op.fit(X.toarray(), y, offset=offset, **options)
    op.fit(X[:5001], y[:5001], offset=offset[:5001], **options).save(tmp_path / "model")
    parts = op.LinearModel.load(tmp_path / "model")
    parts.partial_fit(X[5001:], y[5001:], offset=offset[5001:])
    np.testing.assert_allclose(parts.coef, whole.coef, atol=1e-7)
    np.testing.assert_allclose(parts.conf_int(), whole.conf_int(), rtol=1e-6)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("options", [{"l2": 0}, {}, {"l2": 0, "method": "batch"}, {"epochs": 2}])
@pytest.mark.parametrize("levels", [300, 1500])
def test_the_powers_of_a_year_beside_a_factor_give_the_least_squares_fit(levels, options):
    rng = np.random.default_rng(0)
    year, level = rng.integers(1990, 2021, 6000) * 1.0, rng.integers(levels, size=6000)
    powers = ((year[:, None] - 2005) / 10) ** np.arange(1, 5)
    y = powers.sum(1) + rng.normal(size=levels)[level] + 0.3 * rng.normal(size=6000)
    factor = scipy.sparse.eye_array(levels, format="csr")[level]
    X = scipy.sparse.hstack([factor, year[:, None] ** np.arange(1, 5)], "csr")
    both = np.c_[powers, y]
    within = both - (factor.T @ both / np.maximum(factor.sum(0), 1)[:, None])[level]
    least = np.linalg.lstsq(within[:, :4], within[:, 4])[1][0]
    errors = op.fit(X, y, loss="squared", **options).predict(X) - y
    assert errors @ errors == pytest.approx(least, rel=1e-5)


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_the_powers_of_a_year_are_found_among_hundreds_of_numbers(method):
    rng = np.random.default_rng(0)
    year, others = rng.integers(1990, 2021, (1500, 1)) * 1.0, rng.normal(size=(1500, 210))
    powers = ((year - 2005) / 10) ** np.arange(5)
    y = powers.sum(1) + 0.3 * rng.normal(size=1500)
    least = np.linalg.lstsq(np.c_[others, powers], y)[1][0]
    X = np.c_[others, year ** np.arange(1, 5)]
    errors = op.fit(X, y, loss="squared", l2=0, method=method).predict(X) - y
    assert errors @ errors == pytest.approx(least, rel=1e-5)


def test_columns_that_rounding_cannot_tell_apart_are_doubted():
    X, z = table(6000)
    year = np.random.default_rng(0).integers(1990, 2021, 6000) * 1.0
    X = scipy.sparse.hstack([X, year[:, None] ** np.arange(1, 5)], "csr")
    y = targets(z + ((year - 2005) / 10) ** 4, "squared")
    order = np.argsort(year != 2005)  # the first rows then show nothing of it
    order = np.r_[np.tile(order[:100], 10), order]
    with pytest.warns(op.OnePassWarning, match="nearly collinear"):
        model = op.fit(X[order], y[order], loss="squared", l2=0, shuffle=False)
    assert model.gap is None


@pytest.mark.usefixtures("small_blocks")
def test_a_factor_within_another_changes_no_other_estimate():
    X, z = table(12_000)
    nested = scipy.sparse.hstack([X, X[:, 2:301] @ np.eye(4)[np.arange(299) % 4]], "csr")
    y = targets(z, "poisson")
    plain, both = (op.fit(Z, y, loss="poisson", l2=0, intervals_for=[0, 1]) for Z in (X, nested))
    np.testing.assert_array_less(abs(both.coef[:2] - plain.coef[:2]), plain.stderr / 4)
    assert abs(both.coef).max() < 3 * abs(plain.coef).max()


@pytest.mark.usefixtures("small_blocks")
def test_rows_sorted_by_class_are_doubted():
    X, z = table(20_000)
    y = targets(z, "log")
    with pytest.warns(op.OnePassWarning, match="far from random order"):
        op.fit(X[np.argsort(y)], np.sort(y), shuffle=False, epochs=1)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "log"])
def test_dense_correlated_columns_end_within_half_a_percent(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9000, 1100)) + rng.normal(size=(9000, 5)) @ rng.normal(size=(5, 1100))
    y = targets(X @ rng.normal(size=1100) / 80, loss)
    model = op.fit(X, y, loss=loss)
    assert model.rule == "gram-newton"
    assert excess(model, X, y) < 0.005


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("cause", ["entries", "long rows", "columns"])
def test_rows_that_outgrow_the_matrix_go_on_by_the_kalman_rule(cause, monkeypatch):
    X, z = table(12_000)
    y, late = targets(z, "log"), np.random.default_rng(0).random((12_000, 300)) < 0.2
    late[: 10_000 if cause == "columns" else 6000] = 0
    X = scipy.sparse.hstack([X, scipy.sparse.csr_array(late / 100)], "csr")
    monkeypatch.setattr(design, "MOST_DENSE", 30)
    name, value = {
        "entries": ("common.design.MOST_ENTRIES", 1000),
        "long rows": ("gram.limits._SHORT", 10),
        "columns": ("gram.limits._MOST_WEIGHTS", 400),
    }[cause]
    monkeypatch.setattr(f"onepass_jax.linear.{name}", value)
    model = op.fit(X, y, l2=1e-3, shuffle=False)
    assert (model.rule, model.gap) == ("implicit-kalman", None)
    assert model._state["learner.wide.rows"] == len(y)
    assert excess(model, X, y) < 0.005


@pytest.mark.usefixtures("kalman")
def test_a_regression_with_no_matrix_says_so_and_has_no_intervals():
    X, z = table(5000, (1200, 6))
    with pytest.warns(op.OnePassWarning, match="regression can end far above"):
        op.fit(X, z, loss="squared", l2=0.1, epochs=1)
    for rows in (2000, 5000):
        with pytest.raises(op.InputError, match="too long and varied"):
            op.fit(X[:rows], z[:rows], loss="squared", intervals_for=0)


@pytest.mark.parametrize("clustered", [False, True])
def test_named_columns_beside_an_absorbed_factor_have_the_intervals_of_statsmodels(clustered):
    rng = np.random.default_rng(0)
    firm, town = rng.permutation(np.arange(12_000) % 1500), rng.integers(3, size=12_000)
    x = rng.normal(size=12_000) + np.sin(firm)
    y = x + town + np.cos(firm) + np.sin(3 * firm) * x + rng.normal(size=12_000)
    frame = pd.DataFrame(
        {"x": x, "town": np.array(list("abc"))[town], "firm": [f"f{k}" for k in firm]}
    )
    frame["firm"] = frame["firm"].astype("category")
    options = {"intervals_for": ["town", "x"], "groups": firm if clustered else None}
    found = op.fit(frame, y, loss="squared", l2=0, **options).summary().to_frame()
    within = pd.DataFrame(np.c_[town == 1, town == 2, x, y])
    within = (within - within.groupby(firm).transform("mean")).to_numpy()
    kind = ("cluster", {"groups": firm}) if clustered else ("HC0",)
    expected = sm.OLS(within[:, 3], within[:, :3]).fit("pinv", *kind)
    # As in fixest, the levels take degrees of freedom, unless they lie within the groups.
    widened = 1 if clustered else (12_000 / (12_000 - 1503)) ** 0.5
    assert list(found.index) == ["town=b", "town=c", "x"]
    np.testing.assert_allclose(found["coef"], expected.params, atol=1e-7)
    np.testing.assert_allclose(found["stderr"], widened * expected.bse, rtol=0.005)


@pytest.mark.usefixtures("small_blocks")
def test_a_column_that_a_factor_absorbs_is_left_out():
    X, z = table(6000)
    more = scipy.sparse.hstack([X, (X[:, 2:301] @ np.cos(np.arange(299)))[:, None]], "csr")
    y, options = targets(z, "squared"), {"loss": "squared", "l2": 0}
    with pytest.warns(op.OnePassWarning, match="Left out.*: x306\\."):
        model = op.fit(more, y, intervals_for=[0, 306], **options)
    without = op.fit(X, y, intervals_for=0, **options)
    np.testing.assert_allclose(model.stderr, [*without.stderr, np.nan], rtol=1e-3)
    np.testing.assert_allclose(model.coef, [*without.coef, 0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_common_columns_are_within_a_quarter_of_a_standard_error_among_many_levels():
    X, z = table(300_000, (8000, 6))
    y = np.random.default_rng(0).poisson(np.exp(z))
    with warnings.catch_warnings(action="ignore"):  # a few levels have no count above 0
        own, best = (
            op.fit(X, y, loss="poisson", l2=0, intervals_for=[0, 1], method=method)
            for method in ("auto", "batch")
        )
    np.testing.assert_array_less(abs(own.coef - best.coef)[:2], best.stderr / 4)
    np.testing.assert_allclose(own.stderr, best.stderr, rtol=0.02)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), columns=st.integers(1, 300), outputs=st.sampled_from([1, 3]))
def test_sparse_hessians_and_their_solver_equal_dense_algebra(seed, columns, outputs):
    rng, loss = np.random.default_rng(seed), Loss.named("log", outputs)
    X = rng.normal(size=(200, columns)) * (rng.random((200, columns)) < 4 / columns)
    weights, shares = rng.random(200), rng.dirichlet(np.ones(3), 200)[:, :outputs]
    inner = shares[:, :, None] * (np.eye(outputs) - (outputs > 1) * shares[:, None])
    expected = np.einsum("n,ni,nkl,nj->ikjl", weights, X, inner, X, optimize=True)
    expected = expected.reshape(columns * outputs, -1)
    hessian = grams.hessian(scipy.sparse.csr_array(X), loss, weights, shares)
    np.testing.assert_allclose(hessian.toarray(), expected, atol=1e-12)
    right, ridge = expected @ rng.normal(size=len(expected)), np.full(len(expected), 0.01)
    found = grams.Solver(hessian, ridge, loss).solve(
        lambda v: hessian @ v + ridge * v, right, 1e-12
    )
    np.testing.assert_allclose(found, np.linalg.solve(expected + np.diag(ridge), right), atol=1e-7)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(0, 400),
    columns=st.integers(1, 400),
    full=st.sampled_from([0, 3, 30]),
    entries=st.sampled_from([0.5, 3, 20]),
)
def test_a_sparse_gram_matrix_is_the_dense_one_and_is_sorted(seed, rows, columns, full, entries):
    rng = np.random.default_rng(seed)
    shares = rng.permutation(np.where(np.arange(columns) < full, 0.9, entries / columns))
    X = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < shares)
    weights = rng.random(rows) * (rng.random(rows) < 0.9)
    found = sparse_gram(scipy.sparse.csr_array(X), weights)
    np.testing.assert_allclose(found.toarray(), X.T * weights @ X, atol=1e-11)
    if found.has_canonical_format:  # which is set without a look, and SciPy's sums trust it
        arrays = found.data, found.indices, found.indptr
        assert scipy.sparse.csr_array(arrays, found.shape).has_canonical_format


@pytest.mark.usefixtures("small_blocks")
def test_summing_on_a_thread_changes_nothing_and_hides_no_error(monkeypatch):
    X, z = table(20_000)
    y = targets(z, "squared")

    def covariance():
        chunks = [(X[:9000], y[:9000]), (X[9000:], y[9000:])]
        return op.fit(chunks, loss="squared", l2=0, intervals_for=[0, 1], shuffle=False).covariance

    threads, add = set(), Sandwich._sum_and_sample

    def watched(*given):
        threads.add(threading.current_thread().name)
        add(*given)

    monkeypatch.setattr(Sandwich, "_sum_and_sample", watched)
    aside = covariance()
    assert len(threads) == 2
    with monkeypatch.context() as patch:
        patch.setattr(Sandwich, "summing_aside", lambda _: contextlib.nullcontext())
        np.testing.assert_array_equal(covariance(), aside)

    def fails_aside(*given):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError
        add(*given)

    monkeypatch.setattr(Sandwich, "_sum_and_sample", fails_aside)
    with pytest.raises(MemoryError):
        covariance()
