import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import log_loss

import onepass_jax as op
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows
from onepass_jax.linear.methods import METHODS
from onepass_jax.linear.settings import Settings

each_online_method = pytest.mark.parametrize("method", [m for m in METHODS if m != "batch"])


@each_online_method
@pytest.mark.parametrize("cut", [300, 1700])
def test_two_parts_in_turn_equal_the_whole_even_through_a_file(sample, tmp_path, method, cut):
    X, y = sample(rows=4000)
    whole = op.fit(X, y, method=method, shuffle=False)
    op.fit(X[:cut], y[:cut], method=method, shuffle=False).save(tmp_path / "model")
    model = op.LinearModel.load(tmp_path / "model").partial_fit(X[cut:], y[cut:])
    np.testing.assert_allclose(model.coef, whole.coef, atol=1e-9)
    assert (model.examples, len(model.history)) == (4000, 2)


@pytest.mark.parametrize("method", METHODS)
def test_chunks_that_grow_wider_and_change_storage_equal_the_whole(sample, method):
    X, y = sample(rows=4000)
    X[:700, 5:] = X[:2500, 7:] = 0
    chunks = [
        (X[:20, :5], y[:20]),
        (X[:0], y[:0]),
        (scipy.sparse.csr_array(X[20:700, :5]), y[20:700]),
        (X[700:2500, :7], y[700:2500]),
        (scipy.sparse.csr_array(X[2500:]), y[2500:]),
    ]
    whole = op.fit(X, y, method=method, shuffle=False)
    streamed = op.fit(iter(chunks), method=method, shuffle=False)
    np.testing.assert_allclose(streamed.coef, whole.coef, atol=1e-8)


def test_an_iterator_cannot_give_two_epochs(sample):
    with pytest.raises(op.InputError, match="only once"):
        op.fit(iter([sample()]), epochs=2)


@each_online_method
def test_a_failed_partial_fit_changes_nothing(sample, method):
    X, y = sample()
    model, twin = (op.fit(X, y, method=method, shuffle=False) for _ in range(2))
    with pytest.raises(op.InputError, match="row 1499"):
        model.partial_fit(np.vstack([X[1:], np.full(9, np.nan)]), y)
    np.testing.assert_array_equal(model.partial_fit(X, y).coef, twin.partial_fit(X, y).coef)


def test_the_seed_sets_the_order(sample):
    first, same, other = (op.fit(*sample(), method="sgd", seed=seed).coef for seed in (1, 1, 2))
    assert (first == same).all()
    assert (first != other).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_history_and_probabilities(sample, classes):
    X, y = sample(classes=classes)
    test = (X[:300], y[:300])
    model = op.fit(X, y, l2=0.01, method="asgd", epochs=3, test=test, track_cost=True)
    last, penalty = model.history[-1], 0.005 * (model.coef**2).sum()
    assert [epoch.epoch for epoch in model.history] == [1, 2, 3]
    assert 0 < model.history[0].seconds < last.seconds
    assert last.cost == pytest.approx(log_loss(y, model.predict_proba(X)) + penalty)
    assert last.test_loss == pytest.approx(log_loss(test[1], model.predict_proba(test[0])))
    assert last.test_error == np.mean(model.predict(test[0]) != test[1])
    np.testing.assert_allclose(model.decision_function(X), X @ model.coef.T + model.intercept)


def test_test_rows_may_have_fewer_or_unseen_features(sample):
    X, y = sample()
    model = op.fit(X, y)
    fewer = model.decision_function(scipy.sparse.csr_array(X[:, :4]))
    np.testing.assert_allclose(fewer, X[:, :4] @ model.coef[:4] + model.intercept)
    more = model.decision_function(scipy.sparse.csr_array(np.hstack([X, X])))
    np.testing.assert_allclose(more, model.decision_function(X))
    with pytest.raises(op.InputError, match="NaN in row 0, column 0"):
        model.predict(X * np.nan)


def test_a_frames_columns_are_matched_by_name(sample):
    X, y = sample()
    frame = pd.DataFrame(X, columns=list("abcdefghi"))
    model = op.fit(frame, y)
    np.testing.assert_array_equal(model.predict(frame.iloc[:, ::-1]), model.predict(X))
    with pytest.raises(op.InputError, match="lacks the column 'c'"):
        model.predict(frame.drop(columns="c"))


def test_a_file_that_is_not_resumable_predicts_alike(sample, tmp_path):
    X, y = sample(classes=3)
    model = op.fit(X, np.array(["a", "b", "c"])[y])
    model.save(tmp_path / "model", resumable=False)
    loaded = op.LinearModel.load(tmp_path / "model")
    assert (loaded.predict(X) == model.predict(X)).all()
    assert (repr(loaded), loaded.history) == (repr(model), model.history)
    with pytest.raises(op.InputError, match="cannot go on"):
        loaded.partial_fit(X, y)


def test_a_version_1_file_opens_and_goes_on_learning():
    X = np.sin(np.arange(4000.0) ** 2).reshape(-1, 2)
    y = np.where(X[:, 0] > X[::-1, 1], "yes", "no")
    model = op.LinearModel.load(Path(__file__).with_name("model_v1.npz"))  # of the first 1,200
    whole = op.fit(X, y, l2=1e-4, method="asgd", shuffle=False)
    np.testing.assert_allclose(model.partial_fit(X[1200:], y[1200:]).coef, whole.coef)


@pytest.mark.slow
def test_a_second_process_finds_the_kernels_cached_and_needs_no_jax():
    script = """
import sys, numpy as np, onepass_jax as op
from onepass_jax.linear.sgd.kernels import dense_pass
op.fit(np.eye(4), [0, 1, 0, 1], method="asgd")
print(len(dense_pass.stats.cache_hits), len(dense_pass.stats.cache_misses), "jax" in sys.modules)
"""
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert runs[1].split() == ["1", "0", "False"]


@each_online_method
def test_the_current_estimate_is_the_answer_so_far_and_changes_nothing(sample, method):
    X, y = sample(rows=3000)
    X[:, 0] += 1000 * (method in ("auto", "newton"))  # which they take off
    rows = Rows(X, np.arange(3000), 2.0 * y - 1, np.ones(3000))
    learner = METHODS[method].start(
        Settings("log", 1e-4, method), Loss.named("log"), rows.take(np.s_[:1000])
    )
    learner.begin_pass(repeat=False)
    for start, stop in [(0, 1700), (1700, 3000)]:
        learner.learn(rows.take(np.s_[start:stop]))
        model = op.fit(X[:stop], y[:stop], l2=1e-4, method=method, shuffle=False)
        theta = learner.current_theta()[:, 0]
        skipped_audit = 0.05 * (method == "auto")  # a standard error of a score is about 0.3
        scores = theta[0] + X @ theta[1:], model.decision_function(X)
        np.testing.assert_allclose(*scores, atol=1e-7 + skipped_audit)


@pytest.mark.parametrize("width", [8, 10])
def test_a_dense_array_of_another_width_is_refused(sample, width):
    X, y = sample()
    model, other = op.fit(X, y), np.c_[np.arange(len(y)), X][:, :width]
    for call in (
        lambda: op.fit(X, y, test=(other, y)),
        lambda: op.fit([(X, y)], test=(other, y)),
        lambda: model.predict(other),
        lambda: model.predict(pd.DataFrame(other)),
        lambda: model.evaluate(other, y),
        lambda: model.evaluate([(other, y)]),
        lambda: model.partial_fit(other, y),
        lambda: model.partial_fit([(X, y), (other, y)]),
    ):
        with pytest.raises(op.InputError, match=f"{width} columns and the model has 9"):
            call()
    assert model.examples == len(y)
