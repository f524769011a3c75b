import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.svm import SVC, LinearSVC

import onepass_jax as op
from onepass_jax.linear.settings import SOLVERS

L2, TIGHT = 0.01, {"tol": 1e-10, "max_iter": 100_000}


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_finds_the_weighted_optimum_and_records_its_way(sample, solver):
    X, y = sample()
    weights = np.arange(len(y)) % 3
    peer = LogisticRegression(C=1 / (L2 * weights.sum()), **TIGHT).fit(X, y, weights)
    model = op.fit(X, y, l2=L2, method="batch", solver=solver, sample_weight=weights, test=(X, y))
    np.testing.assert_allclose(model.coef, peer.coef_[0], atol=1e-4)
    costs = [epoch.cost for epoch in model.history]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] == pytest.approx(model.evaluate(X, y, sample_weight=weights).cost)
    assert model.history[-1].test_error == np.mean(model.predict(X) != y)


@pytest.mark.parametrize(
    ("loss", "classes", "features", "peer"),
    [
        ("squared", 2, 9, Ridge(alpha=L2 * 600)),
        ("poisson", 2, 9, PoissonRegressor(alpha=L2, **TIGHT)),
        ("hinge", 2, 9, SVC(kernel="linear", C=1 / (L2 * 600), tol=1e-7)),
        ("log", 4, 9, LogisticRegression(C=1 / (L2 * 600), **TIGHT)),
        ("log", 4, 400, LogisticRegression(C=1 / (L2 * 600), **TIGHT)),
        ("squared-hinge", 3, 9, LinearSVC(C=0.5 / (L2 * 600), fit_intercept=False, **TIGHT)),
    ],
)
def test_matches_scikit_learn(sample, loss, classes, features, peer):
    X, y = sample(loss, rows=600, features=features, classes=classes)
    peer.fit(X, y)
    options = {"loss": loss, "l2": L2, "fit_intercept": getattr(peer, "fit_intercept", True)}
    for store in (np.array, scipy.sparse.csr_array):
        model = op.fit(store(X), y, method="batch", **options)
        tolerance = 5e-3 if loss == "hinge" else 1e-5
        np.testing.assert_allclose(model.coef, peer.coef_.squeeze(), atol=tolerance)
        np.testing.assert_allclose(model.intercept, np.squeeze(peer.intercept_), atol=tolerance)


def test_a_column_of_dates_loses_no_accuracy(sample):
    X, y = sample()
    near, far = (op.fit(X + np.eye(9)[0] * shift, y, method="batch") for shift in (0, 1.7e9))
    np.testing.assert_allclose(far.coef, near.coef, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "cost"),
    [
        ("rcv1_sample", {"l2": 1e-4}, 0.301160),
        ("rcv1_sample", {"l2": 1e-4, "fit_intercept": False}, 0.301169),
        ("rcv1_sample", {}, 0.152599),
        ("rcv1_sample", {"fit_intercept": False}, 0.152726),
        ("rcv1_sample", {"l2": 1e-4, "fit_intercept": False, "loss": "hinge"}, 0.191554),
        ("a9a", {}, 0.324413),
        ("a9a", {"fit_intercept": False}, 0.324507),
        ("a9a", {"fit_intercept": False, "loss": "hinge"}, 0.351762),
        ("w8a", {}, 0.061230),
        ("ijcnn1", {}, 0.185258),
        ("mushrooms", {}, 0.012552),
        ("skin_nonskin", {}, 0.246121),
        ("news20", {}, 0.112932),
        ("mnist", {}, 0.325521),
        ("california_housing", {}, 0.243635),
        ("diamonds", {}, 0.008978),
        ("randhie", {}, -0.346448),
    ],
)
def test_reproduces_the_reference_optima(task, name, options, cost):
    X, y, _, _, loss, l2 = task(name)
    model = op.fit(X, y, method="batch", **({"loss": loss, "l2": l2} | options))
    assert model.evaluate(X, y).cost == pytest.approx(cost, abs=1e-4 if "loss" in options else 1e-6)
