"""`method="auto"` on the real sets. A warning fails a test, so these also show it to be quiet."""

import numpy as np
import pytest

import onepass_jax as op
from experiments.one_pass_table import TARGETS, main, median_excess, ours, worst_gap

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", TARGETS)
def test_one_pass_meets_the_targets_also_on_rows_sorted_by_label(task, name):
    given, target = task(name), TARGETS[name]
    order = np.argsort(given.y, kind="stable")
    runs = [ours(given._replace(X=given.X[order], y=given.y[order]))]
    runs += [ours(given, seed=seed) for seed in range(name != "mnist")]
    optimum = ours(given, method="batch")
    assert worst_gap(given, runs, optimum) <= target.test_loss
    assert 1e-6 > -median_excess(runs, optimum) >= -target.cost


# The optimum's errors take minutes to find: by method="batch", and for mnist by 65 steps of L-BFGS.
@pytest.mark.parametrize(("name", "optimum"), [("mnist", 0.072), ("news20", 0.1682)])
def test_many_classes_come_within_half_a_point_of_the_optimum(task, name, optimum):
    X, y, X_test, y_test, _, l2 = task(f"{name}, all classes")
    assert np.mean(op.fit(X, y, l2=l2).predict(X_test) != y_test) < optimum + 0.005


@pytest.mark.parametrize(
    ("name", "test_loss", "excess"), [("a9a", 0.352562, 0.005), ("rcv1_sample", 0.174483, 0.05)]
)
def test_the_hinge_nears_liblinears_optimum(task, name, test_loss, excess):
    X, y, X_test, y_test, *_ = task(name)
    model = op.fit(X, y, loss="hinge", l2=1e-4, fit_intercept=False)
    assert model.evaluate(X_test, y_test).loss < (1 + excess) * test_loss


def test_no_penalty_on_collinear_indicators(task):
    a9a = task("a9a")._replace(l2=0.0)
    assert abs(median_excess([ours(a9a)], ours(a9a, method="batch"))) < 0.1


def test_more_epochs_on_text_reach_the_optimum(task):
    X, y, *_ = task("rcv1_sample")
    assert op.fit(X, y, l2=1e-5, epochs=20).evaluate(X, y).cost < 1.001 * 0.152599


def test_separable_classes_with_a_fair_penalty_reach_the_optimum(task):
    X, y, *_ = task("mushrooms")
    one_pass, optimum = (op.fit(X, y, l2=1e-4, method=name) for name in ("auto", "batch"))
    assert one_pass.evaluate(X, y).cost < 1.001 * optimum.evaluate(X, y).cost


@pytest.mark.parametrize(
    ("name", "l2", "message"),
    [("mushrooms", 1e-6, "separable"), ("news20", 1e-7, "tiny")],
)
def test_the_known_weak_cases_warn(task, name, l2, message):
    with pytest.warns(op.OnePassWarning, match=message):
        op.fit(*task(name)[:2], l2=l2, epochs=1)


@pytest.mark.filterwarnings("ignore:Maximum number of iteration")
def test_the_table_prints(data_dir, capsys):
    pytest.importorskip("vowpalwabbit")
    main(["california_housing, unscaled"])
    row = capsys.readouterr().out.splitlines()[2].split(" | ")
    assert (row[1], row[4]) == ("diverges", "0 (0.01)")
