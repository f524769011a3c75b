"""A list of `l2`: each value's model and estimated test loss, and the choice among them."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression, RidgeCV

import onepass_jax as op
from onepass_jax.linear.auto.learner import Auto
from onepass_jax.sklearn import OnePassRegressor
from tests.linear import stored_later

VALUES = [1e-6, 1e-4, 1e-2, 1.0]


def rows(loss, size, width=40):
    """Weak weights, so that the penalty matters. Any two calls have the same truth."""
    truth = np.random.default_rng(0).normal(size=(width, 3)) / width**0.5
    rng = np.random.default_rng(size)
    X = rng.normal(size=(size, width))
    z = X @ truth
    return X, {
        "squared": z[:, 0] + 2 * rng.normal(size=size),
        "huber": z[:, 0] + 2 * rng.standard_t(3, size=size),
        "poisson": rng.poisson(np.exp(z[:, 0] / 2)),
        "gamma": rng.gamma(1, np.exp(z[:, 0] / 2)),
        "log": z[:, 0] > rng.logistic(size=size),
        "hinge": z[:, 0] > rng.logistic(size=size),
        "classes": (z + rng.gumbel(size=z.shape)).argmax(1),
    }[loss]


@pytest.mark.parametrize(("size", "tolerance"), [(300, 1e-6), (5000, 1e-3)])
def test_least_squares_gets_its_leave_one_out_error(size, tolerance):
    """At 5,000 rows the optimism is 1.6% of the loss, and the folded rows' part is estimated."""
    X, y = rows("squared", size)
    model = op.fit(X, y, loss="squared", l2=VALUES)
    peer = RidgeCV(size * np.array(VALUES), store_cv_results=True).fit(X, y)
    found = [each.estimated_test_loss for each in model.candidates]
    np.testing.assert_allclose(found, peer.cv_results_.mean(0) / 2, rtol=tolerance)
    assert model.l2 == pytest.approx(peer.alpha_ / size)
    np.testing.assert_allclose(model.coef, peer.coef_, atol=1e-7)


def test_each_value_gets_its_own_optimum_however_far_from_the_best():
    X, y = rows("log", 20_000, width=10)
    for l2, _, model in op.fit(3 * X, y, l2=[1e-6, 0.1, 1, 10]).candidates:
        peer = LogisticRegression(C=1 / (l2 * len(y)), tol=1e-8).fit(3 * X, y)
        assert np.linalg.norm(model.coef - peer.coef_) < 0.02 * np.linalg.norm(peer.coef_)


@pytest.mark.parametrize("name", ["log", "classes", "poisson", "gamma", "huber"])
def test_the_estimates_follow_the_loss_on_fresh_rows(name):
    (X, y), fresh, loss = rows(name, 3000), rows(name, 50_000), name.replace("classes", "log")
    weights = np.random.default_rng(0).integers(1, 4, len(y))
    model = op.fit(X, y, loss=loss, l2=VALUES, sample_weight=weights)
    estimates = np.array([each.estimated_test_loss for each in model.candidates])
    truths = np.array([each.model.evaluate(*fresh).loss for each in model.candidates])
    # A row's loss has a standard deviation of about its mean at most, and 3,000 rows give 2% of it.
    np.testing.assert_allclose(estimates, truths, rtol=0.08)
    assert model.evaluate(*fresh).loss < 1.005 * truths.min()
    assert estimates[0] > model.candidates[0].model.evaluate(X, y, sample_weight=weights).loss


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::onepass_jax.OnePassWarning")
@pytest.mark.parametrize("how", ["wide", "asgd", "hinge", "newton"])
def test_other_rules_give_the_models_of_separate_fits(how, monkeypatch):
    options = {"loss": "hinge"} if how == "hinge" else {} if how == "wide" else {"method": how}
    monkeypatch.setattr(Auto, "most_weights", 2 if how == "wide" else Auto.most_weights)
    (X, y), fresh = rows("log", 3000), rows("log", 50_000)
    model = op.fit(X, y, l2=VALUES[1:], **options)
    for l2, estimate, each in model.candidates:
        np.testing.assert_allclose(each.coef, op.fit(X, y, l2=l2, **options).coef, atol=1e-6)
        assert estimate == pytest.approx(each.evaluate(*fresh).loss, rel=0.1)
    assert model.l2 == min(model.candidates, key=lambda each: each.estimated_test_loss).l2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::onepass_jax.OnePassWarning")
def test_a_stream_that_grows_wide_is_still_judged():
    X, y = rows("log", 6000, width=5)
    rare = scipy.sparse.random_array((3000, 2000), density=0.002, rng=0)
    late = scipy.sparse.hstack([scipy.sparse.csr_array(X[3000:]), rare], format="csr")
    model = op.fit([(X[:3000], y[:3000]), (late, y[3000:])], l2=[1e-3, 10], shuffle=False)
    assert model.l2 == 1e-3
    assert [each.model.coef.shape for each in model.candidates] == [(2005,)] * 2


def test_chunks_change_nothing_and_the_winner_goes_on(tmp_path):
    X, y = rows("log", 6000, width=10)
    whole = op.fit(X[:4000], y[:4000], l2=VALUES, shuffle=False)
    chunks = [(X[at], y[at]) for at in np.split(np.arange(4000), [300, 1700])]
    parts = op.fit(chunks, l2=VALUES[::-1], shuffle=False)
    np.testing.assert_allclose([c[:2] for c in parts.candidates], [c[:2] for c in whole.candidates])
    whole.save(tmp_path / "m")
    later = op.LinearModel.load(tmp_path / "m").partial_fit(X[4000:], y[4000:])
    np.testing.assert_allclose(later.coef, op.fit(X, y, l2=whole.l2).coef, atol=3e-3)
    assert whole.partial_fit(X[4000:], y[4000:]).candidates == []
    twice = op.fit(X[:4000], y[:4000], l2=VALUES, shuffle=False, epochs=2)
    assert twice.l2 == parts.l2
    np.testing.assert_allclose(twice.coef, parts.coef, atol=3e-3)


def test_on_the_command_line_and_in_scikit_learn(onepass, tmp_path):
    X, y = rows("squared", 300)
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(tmp_path / "a.csv", index=False)
    command = "fit", tmp_path / "a.csv", "--loss", "squared", "--l2"
    report = json.loads(onepass(*command, "1e-4,0.3,100", "--json").stdout)
    model = OnePassRegressor(l2=[1e-4, 0.3, 100]).fit(X, y).model_
    assert report["l2"] == model.l2 == 0.3
    found = [each["estimated_test_loss"] for each in report["candidates"]]
    assert found == pytest.approx([each.estimated_test_loss for each in model.candidates])
    assert "estimated test loss" in onepass(*command, "1e-4,0.3").stdout
    assert "decimal point" in onepass(*command, "0,01").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l2": []}, "0 values"),
        ({"l2": [1, -1]}, "l2 must be"),
        ({"method": "batch"}, "A list of l2"),
        ({"intervals": "plug-in"}, "A list of l2"),
        ({"half_life": 100}, "A list of l2"),
    ],
)
def test_what_cannot_choose_says_so(options, message):
    with pytest.raises(op.InputError, match=message):
        op.fit(np.eye(2), [0, 1], **{"l2": VALUES} | options)


@pytest.mark.filterwarnings("ignore::onepass_jax.OnePassWarning")
@pytest.mark.parametrize("loss", ["log", "squared"])
def test_rows_that_are_fitted_exactly_do_not_make_zero_win(loss):
    X, y = rows(loss, 60, width=200)
    zero, *others = op.fit(X, y, loss=loss, l2=[0, 1e-2, 1]).candidates
    assert zero.model.evaluate(X, y).loss < 1e-4
    assert zero.estimated_test_loss > 0.8 * min(each.estimated_test_loss for each in others)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::onepass_jax.OnePassWarning")
def test_a_wide_table_gives_the_models_of_separate_fits():
    X, y = stored_later.rows_of("gram", slice(None))
    model = op.fit(X, y, loss="poisson", l2=[1e-5, 1e-2, 10])
    assert model.l2 == 1e-2  # the levels are noise, and the first column is not
    alone = op.fit(X, y, loss="poisson", l2=1e-2)
    assert model.rule == alone.rule != "block-newton"
    np.testing.assert_allclose(model.coef, alone.coef, atol=1e-4)
