import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm

import onepass_jax as op
from onepass_jax.linear.common.design import DesignSample

FAMILIES = {
    "log": sm.families.Binomial,
    "squared": sm.families.Gaussian,
    "poisson": sm.families.Poisson,
}


def fit(X, y=None, **options):
    return op.fit(X, y, **{"l2": 0, "intervals": "plug-in"} | options)


def reference(X, y, loss, **options):
    model = sm.GLM(y > 0 if loss == "log" else y, np.c_[X, np.ones(len(y))], FAMILIES[loss]())
    return model.fit(**{"cov_type": "HC0", "tol": 1e-12} | options)


def misspecified(loss, rows=30_000, seed=0):
    """Correlated, uncentred columns and a rare indicator, for which H⁻¹ is not the covariance."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3)) @ np.triu(np.ones((3, 3)))
    X = np.c_[X, rng.random(rows) < 0.003]
    z = X @ [0.4, -0.3, 0.1, 0.5] + X[:, 0] * rng.normal(size=rows) / 2
    if loss == "log":
        y = (z + X[:, 0] ** 2 / 2 > rng.logistic(size=rows)) * 1.0
    else:
        y = z + rng.normal(size=rows) / 4 if loss == "squared" else rng.poisson(np.exp(z))
    return X * [1, 100, 0.01, 1] + [3, 0, 20, 0], y


@pytest.mark.parametrize("loss", FAMILIES)
def test_batch_equals_statsmodels_and_one_pass_is_close(loss):
    X, y = misspecified(loss)
    expected, batch = reference(X, y, loss), fit(X, y, loss=loss, method="batch")
    np.testing.assert_allclose(batch.covariance, expected.cov_params(), rtol=1e-3)
    gaps = (batch.conf_int(0.9) - expected.conf_int(0.1)) / expected.bse[:, None]
    np.testing.assert_allclose(gaps, 0, atol=0.01)
    one_pass = fit(X, y, loss=loss)
    np.testing.assert_allclose(one_pass.stderr, expected.bse, rtol=0.02)
    np.testing.assert_allclose(
        (one_pass.conf_int().mean(1) - expected.params) / expected.bse, 0, atol=0.5
    )
    np.testing.assert_allclose(one_pass.effective_examples, len(y))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["skin_nonskin", "skin_nonskin, unscaled", "diamonds, unscaled"])
def test_one_pass_on_real_data_is_close_to_hc0(task, name):
    data = task(name)
    X, y = np.r_[data.X, data.X_test], np.r_[data.y, data.y_test]
    expected, model = reference(X, y, data.loss), fit(X, y, loss=data.loss)
    np.testing.assert_allclose(model.stderr, expected.bse, rtol=0.02)
    assert (abs(model.conf_int().mean(1) - expected.params) < expected.bse / 2).all()


@pytest.mark.parametrize("intercept", [True, False])
def test_a_penalty_and_weights_enter_as_the_formula_says(intercept):
    rng = np.random.default_rng(0)
    X, w = rng.normal(1, 1, (3000, 2)), rng.exponential(size=3000)
    y = X @ [2, -1] + X[:, 0] * rng.normal(size=3000)
    with pytest.warns(op.OnePassWarning, match="penalty moves"):
        model = fit(X, y, loss="squared", l2=0.5, sample_weight=w, fit_intercept=intercept)
    A = np.c_[X, np.ones(3000)][:, : 2 + intercept]
    penalty = np.diag([0.5, 0.5, 0][: 2 + intercept])
    H = A.T * w @ A + w.sum() * penalty
    theta = np.linalg.solve(H, A.T * w @ y)
    errors = (A * (A @ theta - y)[:, None] + penalty @ theta) * w[:, None] @ np.linalg.inv(H)
    np.testing.assert_allclose(model.covariance, errors.T @ errors, rtol=1e-4)
    assert model.conf_int().shape == (2 + intercept, 2)


def test_chunks_storage_and_saving_midway_change_nothing(tmp_path):
    X, y = misspecified("log", rows=14_000)
    X[:5000, 3] = 0
    whole = fit(X, y, shuffle=False)
    cuts = [(X[:700, :3], y[:700]), (scipy.sparse.csr_array(X[700:5000, :3]), y[700:5000])]
    fit([*cuts, (X[5000:9000], y[5000:9000])], shuffle=False).save(tmp_path / "model")
    parts = op.LinearModel.load(tmp_path / "model").partial_fit(X[9000:], y[9000:])
    np.testing.assert_allclose(parts.conf_int(), whole.conf_int(), rtol=1e-5)


def test_more_epochs_count_each_row_once():
    X, y = misspecified("log", rows=10_000)
    np.testing.assert_allclose(fit(X, y, epochs=3).stderr, reference(X, y, "log").bse, rtol=0.01)


def clustered(loss, rows=9000, count=200):
    rng = np.random.default_rng(0)
    groups = rng.integers(count, size=rows)
    X = np.c_[rng.normal(size=count)[groups], rng.normal(size=rows)]
    y = X @ [0.5, 1] + rng.normal(size=count)[groups] + rng.normal(size=rows)
    return X, (y > 0) * 1.0 if loss == "log" else y, groups


@pytest.mark.parametrize(
    ("loss", "method"), [("log", "auto"), ("squared", "auto"), ("squared", "batch")]
)
def test_groups_give_the_cluster_covariance_of_statsmodels(loss, method):
    X, y, groups = clustered(loss)
    model = fit(X, y, loss=loss, method=method, groups=[f"user {group}" for group in groups])
    expected = reference(X, y, loss, cov_type="cluster", cov_kwds={"groups": groups})
    np.testing.assert_allclose(model.stderr, expected.bse, rtol=2e-3)
    effective = 9000 * (reference(X, y, loss).bse / expected.bse) ** 2
    np.testing.assert_allclose(model.effective_examples, effective, rtol=4e-3)
    assert "in 200 groups" in str(model.summary())


def test_groups_may_come_in_order_and_span_a_saved_model(tmp_path):
    """Most of these rows are summed before the last estimate, and are not in the sample."""
    X, y, groups = clustered("squared", rows=150_000)
    order = np.argsort(groups, kind="stable")
    X, y, groups = X[order], y[order], groups[order]
    first = fit(X[:70_001], y[:70_001], loss="squared", groups=groups[:70_001], shuffle=False)
    first.save(tmp_path / "model")
    model = op.LinearModel.load(tmp_path / "model")
    with pytest.raises(op.InputError, match="earlier rows had groups, and these have no"):
        model.partial_fit(X[70_001:], y[70_001:])
    model.partial_fit(X[70_001:], y[70_001:], groups=groups[70_001:].astype(str))
    expected = sm.OLS(y, np.c_[X, np.ones(len(y))]).fit("pinv", "cluster", {"groups": groups})
    np.testing.assert_allclose(model.stderr, expected.bse, rtol=0.02)
    assert "in 200 groups" in str(model.summary())


def test_a_checkpoint_keeps_the_groups_and_knows_them(tmp_path):
    X, y, groups = clustered("squared")
    options = {"loss": "squared", "checkpoint": tmp_path / "state"}
    first, again = (fit(X, y, groups=groups, **options) for _ in "ab")
    np.testing.assert_array_equal(first.stderr, again.stderr)
    with pytest.raises(op.InputError, match="other rows"):
        fit(X, y, groups=groups // 2, **options)


@pytest.mark.slow
def test_the_state_of_a_fit_with_groups_does_not_grow_with_the_rows():
    def size(rows):
        X, y, groups = clustered("squared", rows)
        return sum(part.nbytes for part in fit(X, y, loss="squared", groups=groups)._state.values())

    assert size(1_000_000) < 1.6 * size(100_000)  # the sample swings by a half


@pytest.mark.slow
def test_rare_counts_have_the_widths_of_hc0_in_any_order():
    rng = np.random.default_rng(0)
    level = rng.choice(20, 300_000, p=np.geomspace(1, 0.03, 20) / np.geomspace(1, 0.03, 20).sum())
    X = np.c_[rng.normal(size=(300_000, 2)), np.eye(20)[level, 1:]]
    y = rng.poisson(np.exp(X @ rng.normal(0, 0.3, 21) - 3.3))
    A = np.c_[X, np.ones(len(y))]
    for seed in range(4):
        model = fit(X, y, loss="poisson", seed=seed)
        mean = model.predict(X)
        errors = A * (mean - y)[:, None] @ np.linalg.inv(A.T * mean @ A)
        np.testing.assert_allclose(model.stderr, np.linalg.norm(errors, axis=0), rtol=0.02)


def test_sorted_rows_are_corrected_or_else_doubted(monkeypatch):
    X, y = misspecified("squared")
    X, y = X[np.argsort(y)], np.sort(y)
    model = fit(X, y, loss="squared", shuffle=False)
    np.testing.assert_allclose(model.stderr, reference(X, y, "squared").bse, rtol=1e-3)
    add = DesignSample.add  # a sample of 30 rows stands in for the usual one of far more rows
    monkeypatch.setattr(DesignSample, "add", lambda *given: add(*given[:-1], 30))
    with pytest.warns(op.OnePassWarning, match="moved far"):
        fit(X, y, loss="squared", shuffle=False)


def test_a_penalty_that_moves_an_estimate_by_half_a_standard_error_is_named():
    X, y = misspecified("log")
    X = X * [1, 1, 100, 1]
    free = reference(X, y, "log")
    with pytest.warns(op.OnePassWarning, match="penalty moves.*: x3\\. Pass l2=0"):
        model = fit(X, y, l2=2e-3)
    moves = abs(model.conf_int().mean(1) - free.params) / model.stderr
    assert (moves > 0.5).tolist() == [False, False, False, True, False]
    assert "penalty moves" in str(model.summary())
    fit(X, y, l2=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"method": "batch"}, {"intervals_for": [0, 1, "intercept"]}]
)
def test_three_classes_equal_statsmodels_multinomial_logit(options):
    rng = np.random.default_rng(0)
    X = rng.normal(loc=[5, 0], size=(9000, 2))
    scores = X @ rng.normal(0, 0.5, (2, 3)) + np.outer(X[:, 1] ** 2, [0.3, 0, 0])
    y = (scores - scores.mean(0) + rng.gumbel(size=scores.shape)).argmax(1)
    model = fit(X, np.array(list("abc"))[y], **options)
    expected = sm.MNLogit(y, np.c_[X, np.ones(len(y))]).fit(cov_type="HC0", disp=False)
    less_first = np.kron(np.c_[-np.ones(2), np.eye(2)], np.eye(3))
    errors = np.sqrt(np.diag(less_first @ model.covariance @ less_first.T))
    np.testing.assert_allclose(errors, expected.bse.T.ravel(), rtol=0.005)
    centres = model.conf_int().mean(2)
    np.testing.assert_allclose(
        (less_first @ centres.ravel() - expected.params.T.ravel()) / errors, 0, atol=0.25
    )
    np.testing.assert_allclose(
        (centres - np.c_[model.coef, model.intercept]) / model.stderr, 0, atol=1e-3
    )
    assert model.summary().to_frame().loc[("c", "intercept"), "stderr"] == model.stderr[2, 2]


def test_one_against_the_rest_gives_each_class_its_own_widths():
    X, y = misspecified("squared", rows=5000)
    y, options = np.digitize(y, [-0.5, 0.5]), {"loss": "squared-hinge", "method": "batch"}
    alone = [fit(X[:, :3], y == label, **options).stderr for label in range(3)]
    np.testing.assert_allclose(fit(X[:, :3], y, **options).stderr, alone, rtol=1e-3)


def test_doubtful_intervals_bring_a_warning():
    X, y = misspecified("squared")
    with pytest.warns(op.OnePassWarning, match="rows are few"):
        fit(X[:15, :3], y[:15], loss="squared")
    with pytest.warns(op.OnePassWarning, match="under 10 rows.*: x1\\."):
        fit(np.c_[X[:, 0], np.arange(len(y)) < 3], y, loss="squared")
    with pytest.warns(op.OnePassWarning, match="5 groups are few"):
        fit(X, y, loss="squared", groups=np.arange(len(y)) % 5)
    with pytest.warns(op.OnePassWarning, match="in one group"):
        assert np.isinf(fit(X, y, loss="squared", groups=np.zeros(len(y))).stderr).all()
    with pytest.warns(op.OnePassWarning, match="from the optimum"):
        fit(X[:, :1], y, loss="squared", method="asgd", eta0=1e-3)
    with pytest.warns(op.OnePassWarning, match="Did you mean 0.95"):
        fit(X, y, loss="squared").conf_int(0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "hinge"}, "curvature"),
        ({"method": "sgd"}, "plain SGD"),
        ({"X": np.eye(60, 341), "y": np.arange(60) % 3}, "3 classes.*at most 340 features"),
        ({"X": np.eye(60, 1025)}, "at most 1,024 features.*intervals_for"),
        ({"intervals_for": "x2"}, "'x2', which is none of the 2 features"),
        ({"intervals_for": ["intercep"]}, "Did you mean 'intercept'"),
        ({"intervals_for": []}, "is empty"),
        ({"intervals_for": [0.5]}, "A place in intervals_for"),
        ({"intervals": "bootstrap"}, "op.inference"),
        ({"intervals": None, "groups": np.arange(60)}, "groups is for"),
        ({"groups": np.arange(59)}, "each of the 60 rows"),
    ],
)
def test_what_theory_does_not_cover_is_refused(options, message):
    with pytest.raises(op.InputError, match=message):
        fit(**{"X": np.eye(60, 2), "y": np.arange(60) % 2} | options)


def test_a_model_without_intervals_says_how_to_get_them():
    model = fit(np.eye(3), [1, 2, 3], loss="squared", intervals=None)
    assert model.stderr is None
    with pytest.raises(op.InputError, match='intervals="plug-in"'):
        model.conf_int()


@pytest.mark.slow
def test_the_command_prints_them_for_a_streamed_file(onepass, tmp_path):
    X, y = misspecified("squared", rows=20_000)
    pd.DataFrame(X, columns=["a", "<b>", "c", "d"]).assign(y=y).to_csv(tmp_path / "t", index=False)
    command = ["fit", tmp_path / "t", "--loss", "squared", "--l2", 0, "--intervals"]
    report = onepass(*command, "--memory", 0.3, "--level", 0.9, "--json").stdout
    rows, expected = json.loads(report)["intervals"], reference(X, y, "squared")
    assert [row["name"] for row in rows] == ["a", "<b>", "c", "d", "intercept"]
    widths = [row["upper"] - row["lower"] for row in rows]
    np.testing.assert_allclose(widths, np.diff(expected.conf_int(0.1))[:, 0], rtol=0.05)
    text = onepass(*command, "--model", tmp_path / "model").stdout
    summary = op.LinearModel.load(tmp_path / "model").summary()
    assert summary in text
    assert "&lt;b&gt;" in summary._repr_html_()


def test_format_version_1_keeps_its_intervals_and_goes_on():
    x = np.arange(80.0)
    X, y = np.c_[np.sin(x)], np.cos(3 * x) + np.sin(x)
    model = op.LinearModel.load(Path(__file__).with_name("intervals_model_v1.npz"))
    np.testing.assert_allclose(model.stderr, reference(X[:40], y[:40], "squared").bse, rtol=1e-4)
    model.partial_fit(X[40:], y[40:])
    np.testing.assert_allclose(model.stderr, reference(X, y, "squared").bse, rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_weights_may_be_too_extreme_to_square(unit):
    X, y = misspecified("squared", rows=6000)
    weights = 1.0 + np.arange(len(y)) % 3
    plain, scaled = (fit(X, y, loss="squared", sample_weight=weights * u) for u in (1, unit))
    np.testing.assert_allclose(scaled.stderr, plain.stderr, rtol=1e-3)


@pytest.mark.parametrize("method", ["auto", "batch"])
@pytest.mark.parametrize("loss", ["log", "poisson"])
def test_a_category_with_no_finite_estimate_is_named(loss, method):
    X, y = misspecified(loss, rows=9000)
    with pytest.warns(op.OnePassWarning, match="No finite estimate.*: x3\\."):
        model = fit(X, np.where(X[:, 3], 0, y), loss=loss, method=method)
    assert np.isinf(model.stderr).tolist() == [False, False, False, True, False]


def test_an_exact_fit_is_not_taken_for_sorted_rows():
    X, _ = misspecified("squared", rows=9000)
    assert fit(X, X @ [1, 2, 3, 4], loss="squared").stderr.max() < 1e-3


def test_a_later_column_with_no_name_is_given_one():
    X, y = misspecified("squared", rows=500)
    model = fit(pd.DataFrame(X[:, :2], columns=["a", "b"]), y, loss="squared")
    lines = str(model.partial_fit(scipy.sparse.csr_array(X[:, :3]), y).summary()).splitlines()
    assert [line.split()[0] for line in lines[2:]] == ["a", "b", "x2", "intercept"]


def test_intervals_need_a_parameter():
    with pytest.raises(op.InputError, match="no feature and no intercept"):
        fit(np.empty((20, 0)), np.arange(20.0), loss="squared", fit_intercept=False)
