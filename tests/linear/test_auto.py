"""`method="auto"` on made-up data, against the batch optimum."""

import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import log_loss

import onepass_jax as op
from onepass_jax.core.losses import LOSSES
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows
from onepass_jax.linear.methods import METHODS
from onepass_jax.linear.settings import Settings
from onepass_jax.linear.training.trainer import Trainer

ROWS = 12_000
doubts_allowed = pytest.mark.filterwarnings("ignore:.* probably not enough")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def targets(X, loss="log", strength=2.0, shift=0.0, classes=2):
    rng = np.random.default_rng(1)
    z = X @ rng.normal(size=(X.shape[1], classes))
    z = strength * (z - z.mean(0)) / z.std(0)
    if loss in ("squared", "huber"):
        return z[:, 0] + shift + rng.normal(size=len(z))
    if loss == "gamma":
        return rng.exponential(np.exp(z[:, 0] / 3 + shift))
    if loss == "proportion":
        return rng.binomial(4, 1 / (1 + np.exp(-z[:, 0] - shift))) / 4
    if loss in ("poisson", "tweedie"):
        return rng.poisson(np.exp(z[:, 0] / 3 + shift))
    z[:, 1] += shift
    return (z + rng.gumbel(size=z.shape)).argmax(1)


def one_hot(rows, fields=8, levels=200):
    frequency = 1 / np.arange(1, 1 + levels)
    drawn = np.random.default_rng(2).choice(levels, (rows, fields), p=frequency / frequency.sum())
    indices, starts = (drawn + levels * np.arange(fields)).ravel(), fields * np.arange(rows + 1)
    return scipy.sparse.csr_array((np.ones(indices.size), indices, starts))


def costs(X, y, epochs=1, **options):
    """Of auto's answer and of the optimum."""
    models = op.fit(X, y, epochs=epochs, **options), op.fit(X, y, method="batch", **options)
    return [m.evaluate(X, y, sample_weight=options.get("sample_weight")).cost for m in models]


def assert_as_good_as_batch(X, y, weights_fitted=None, **options):
    """Sampling puts the optimum about d/2n from the truth. One pass may add half of that.

    No quadratic suits the hinge, which is allowed half a per cent.
    """
    own, best = costs(X, y, **options)
    weights = options.get("sample_weight", np.ones(len(y)))
    rows = weights.sum() ** 2 / (weights**2).sum()
    allowed = (weights_fitted or 1 + X.shape[1]) / (4 * rows)
    assert abs(own - best) < (0.005 * best if options.get("loss") == "hinge" else allowed)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_reaches_the_optimum_on_unscaled_columns(loss):
    X = normal(ROWS, 10)
    y = targets(X, loss)
    assert_as_good_as_batch(X * np.logspace(-1, 7, 10) + np.logspace(9, 0, 10), y, loss=loss)


@pytest.mark.parametrize("loss", ["log", "hinge", "smooth-hinge", "poisson"])
def test_heavy_tails_and_uneven_weights_do_not_make_it_run_off(loss):
    X = normal(ROWS, 10)
    y = targets(X, loss)
    assert_as_good_as_batch(np.exp(2 * X), y, loss=loss)
    assert_as_good_as_batch(X, y, loss=loss, sample_weight=np.exp(3 * normal(ROWS, seed=3)))


@pytest.mark.parametrize(("loss", "shift"), [("log", -7), ("poisson", -5), ("poisson", 12)])
def test_rare_events_and_large_counts(loss, shift):
    X = normal(3 * ROWS, 10)
    assert_as_good_as_batch(X, targets(X, loss, strength=1.5, shift=shift), loss=loss)


def test_rare_indicators():
    X = scipy.sparse.csr_array(normal(ROWS, 40) > np.linspace(1, 4, 40), dtype=float)
    assert_as_good_as_batch(X, targets(X))


@pytest.mark.parametrize("loss", ["log", "hinge"])
def test_several_classes(loss):
    X = normal(ROWS, 6)
    assert_as_good_as_batch(X, targets(X, classes=4), weights_fitted=4 * 7, loss=loss)


@pytest.mark.parametrize("loss", ["log", "hinge", "squared", "poisson"])
def test_no_penalty_with_collinear_and_constant_columns(loss):
    X = normal(ROWS, 4)
    y, sign = targets(X, loss), X[:, 0] > 0
    X = np.column_stack([X, X @ normal(4, 3), sign, ~sign, np.full(ROWS, 7.0), np.zeros(ROWS)])
    assert_as_good_as_batch(X, y, loss=loss, l2=0)


def test_least_squares_is_exact_in_any_order_and_any_unit():
    X = normal(ROWS, 5)
    y = 1e9 * targets(X, "squared", shift=1000)
    ones, order = np.column_stack([X, np.ones(ROWS)]), np.argsort(y)
    model = op.fit(X[order], y[order], loss="squared", l2=0, shuffle=False)
    np.testing.assert_allclose([*model.coef, model.intercept], np.linalg.lstsq(ones, y)[0], 1e-8)


@pytest.mark.parametrize("rows", [12, 900])
def test_rows_that_can_all_be_held_give_the_optimum(rows):
    X = normal(rows, 20)
    own, best = costs(X, targets(X))
    assert own == pytest.approx(best, rel=1e-8)


@pytest.mark.parametrize(
    ("features", "rule"),
    [
        (1024, "block-newton"),
        (1025, "gram-newton"),
        pytest.param(4097, "implicit-kalman", marks=pytest.mark.slow),
    ],
)
@doubts_allowed
def test_the_width_chooses_the_rule(features, rule):
    assert op.fit(normal(20, features), normal(20), loss="squared", l2=10).rule == rule


@doubts_allowed
@pytest.mark.usefixtures("kalman")
def test_wide_rows_may_have_any_units_and_origins():
    X = normal(4000, 60)
    y = targets(X, classes=20)
    plain, moved = (
        op.fit(Z, y, l2=1e-8, epochs=1).evaluate(Z, y) for Z in (X, X * np.logspace(0, 5, 60) + 1e6)
    )
    assert moved.loss == pytest.approx(plain.loss, rel=0.01)
    assert plain.loss < 1.03 * op.fit(X, y, l2=1e-8, method="batch").evaluate(X, y).loss


@pytest.mark.slow
@doubts_allowed
def test_large_dense_columns_beside_sparse_ones():
    X, dense = one_hot(ROWS), normal(ROWS, 2)
    y = targets(scipy.sparse.hstack([X, dense / 2]))
    X = scipy.sparse.hstack([X, dense * [1e4, 1e6] + [0, 1.7e9]], format="csr")
    own, best = costs(X, y, l2=1e-3)
    assert own < 1.01 * best
    stored = [op.fit(Z, y[:1500]).decision_function(Z) for Z in (X[:1500], X[:1500].toarray())]
    np.testing.assert_allclose(*stored, atol=1e-6)


@pytest.mark.parametrize("make", [lambda: normal(ROWS, 10), lambda: one_hot(ROWS)])
def test_a_stream_of_unknown_length_equals_the_array(make):
    X = make()
    y, options = targets(X), {"l2": 1e-3, "shuffle": False}
    chunks = ((X[start : start + 777], y[start : start + 777]) for start in range(0, ROWS, 777))
    streamed, whole = op.fit(chunks, **options), op.fit(X, y, **options)
    np.testing.assert_allclose(streamed.coef, whole.coef, atol=1e-8)
    assert streamed.progressive_loss == pytest.approx(whole.progressive_loss)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["gram-newton", "implicit-kalman"])
def test_a_stream_that_outgrows_the_narrow_rule_keeps_what_it_learned(rule, request):
    if rule == "implicit-kalman":
        request.getfixturevalue("kalman")
    X = one_hot(ROWS).tolil()
    X[: ROWS - 500, 100:] = 0
    X = X.tocsr()
    y, options = targets(X[:, :100]), {"l2": 1e-3, "shuffle": False}
    own, best = costs(X, y, **options)
    assert op.fit(X, y, **options).rule == rule
    assert own < 1.005 * best


@doubts_allowed
@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("make", [lambda: normal(6000, 10), lambda: one_hot(6000)])
@pytest.mark.slow
def test_a_state_restored_in_the_middle_of_a_pass_goes_on_exactly(make, repeat):
    X, settings = make(), Settings("hinge", 1e-3, "auto")
    rows = Rows(X, np.arange(6000), 2.0 * targets(X) - 1, np.ones(6000))
    learner = METHODS["auto"].start(settings, Loss.named("hinge"), rows.take(np.s_[:1000]))
    trainer = Trainer(settings, np.arange(2), learner)
    learner.begin_pass(repeat=False)
    if repeat:
        learner.learn(rows)
        learner.end_pass(print)
        learner.begin_pass(repeat=True)
    learner.learn(rows.take(np.s_[:3333]))
    twin = Trainer.restore(settings, trainer.classes, trainer.state()).learner
    for each in (learner, twin):
        each.learn(rows.take(np.s_[3333:]))
    np.testing.assert_array_equal(twin.end_pass(print).theta, learner.end_pass(print).theta)


@pytest.mark.parametrize("make", [lambda: normal(5000, 10), lambda: one_hot(5000)])
@pytest.mark.usefixtures("kalman")
@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(make):
    X = make()
    y, peaks = targets(X), []
    for chunks in (1, 6, 60):  # the first may compile
        tracemalloc.start()
        op.fit(((X, y) for _ in range(chunks)), l2=1e-3, shuffle=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 54 * 5000  # under a byte a row


@pytest.mark.slow
@doubts_allowed
@pytest.mark.parametrize(
    ("wide", "loss", "classes", "epochs", "tolerance"),
    [
        (False, "log", 2, 8, 1e-10),
        (False, "log", 3, 12, 1e-10),
        (False, "hinge", 2, 12, 1e-4),
        (True, "log", 2, 25, 1e-6),
        (True, "poisson", 2, 25, 1e-4),
    ],
)
@pytest.mark.usefixtures("kalman")
def test_more_epochs_converge_even_from_sorted_rows(wide, loss, classes, epochs, tolerance):
    X = one_hot(6000) if wide else normal(6000, 8)
    y = targets(X, loss, classes=classes)
    order = np.argsort(y, kind="stable")
    own, best = costs(X[order], y[order], epochs, loss=loss, l2=1e-3, shuffle=False)
    assert own == pytest.approx(best, abs=tolerance)


def test_the_progressive_loss_is_a_little_above_the_test_loss():
    X = normal(10 * ROWS, 10)
    y = targets(X)
    model = op.fit(X[: 5 * ROWS], y[: 5 * ROWS])
    held_out = log_loss(y[5 * ROWS :], model.predict_proba(X[5 * ROWS :]))
    assert model.progressive_loss == pytest.approx(held_out, abs=4 * 0.6 * (2 / 5 / ROWS) ** 0.5)


@pytest.mark.parametrize("make", [lambda: normal(ROWS, 10), lambda: one_hot(ROWS)])
@pytest.mark.usefixtures("kalman")
def test_ordered_rows_warn_unless_they_are_shuffled(make):
    X = make()
    y = targets(X)
    X, y = X[np.argsort(y)], np.sort(y)
    with pytest.warns(op.OnePassWarning, match="far from random order.*Shuffle them"):
        op.fit(X, y, l2=1e-3, shuffle=False, epochs=1)
    with warnings.catch_warnings(action="error"):
        op.fit(X, y, l2=1e-3)


def test_separable_classes_warn():
    X = normal(ROWS, 10)
    X[:, 0] += np.sign(X[:, 0]) / 2
    with pytest.warns(op.OnePassWarning, match="no finite optimum.*Set l2"):
        model = op.fit(X, X[:, 0] > 0, l2=0)
    assert model.evaluate(X, X[:, 0] > 0).error == 0
    with pytest.warns(op.OnePassWarning, match="all but separable.*Raise l2"):
        own, best = costs(X, X[:, 0] > 0, l2=1e-7)
    assert own < 1.01 * best


@pytest.mark.parametrize("l2", [1e-8, 0])
@pytest.mark.usefixtures("kalman")
def test_a_tiny_penalty_on_wide_rows_warns_and_still_predicts_well(l2):
    X = one_hot(4000, levels=2000)
    y = targets(X)
    with pytest.warns(op.OnePassWarning, match="l2 is tiny.*Raise l2"):
        model = op.fit(X[:2000], y[:2000], l2=l2, epochs=1)
    assert model.evaluate(X[2000:], y[2000:]).loss < 0.9 * np.log(2)
