"""Scores by group against pandas, and the cluster-robust G against statsmodels and a study."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import onepass_jax as op


def grouped_rows(count, largest):
    """Groups of unequal size, shuffled together. They share a noise term and the first input."""
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(count), rng.integers(1, largest + 1, count)))
    X = np.column_stack([rng.normal(size=count)[ids], rng.normal(size=len(ids))])
    y = X @ [1.0, -0.5] + rng.normal(size=count)[ids] + rng.normal(size=len(ids))
    return X, y, ids


def squared(w, row):
    return (row[0] @ w[:-1] + w[-1] - row[1]) ** 2 / 2


def logistic(w, row):
    score = row[0] @ w[:-1] + w[-1]
    return jnp.logaddexp(0, score) - row[1] * score


def test_scores_match_pandas():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"user": rng.choice(list("abcdefgh"), 300), "ok": rng.random(300) < 0.9})
    expected = table.groupby("user").ok.agg(["mean", "size"])
    scores = op.groups.scores(table.ok, table.user)
    assert scores.ids.tolist() == expected.index.tolist()
    assert scores.sizes.tolist() == expected["size"].tolist()
    np.testing.assert_allclose(scores.means, expected["mean"])
    assert scores.average == pytest.approx(table.ok.mean())
    assert scores.served(0.9).tolist() == expected.index[expected["mean"] >= 0.9].tolist()
    assert 0 < scores.breadth(0.9) == (expected["mean"] >= 0.9).mean() < 1


def test_a_group_at_exactly_the_level_is_served():
    correct = np.r_[np.arange(20) > 0, np.arange(19) > 0, np.arange(140) > 6]
    scores = op.groups.scores(correct, np.repeat([7, 8, 9], [20, 19, 140]))
    assert scores.served().tolist() == [7, 9]


@pytest.mark.parametrize(
    ("values", "groups", "message"),
    [
        ([], [], "a number for each row"),
        ([[1, 0]], [0], "a number for each row"),
        (["cat", "dog"], [0, 1], "predicted == true"),
        ([1, np.nan], [0, 1], "first in row 1"),
        ([1, 0], [0], "each of the 2 rows"),
        ([1, 0], [0, np.nan], "no id in row 1"),
        ([1, 0], ["ann", None], "none missing"),
        ([1, 0], pd.Series(["ann", None], dtype="string"), "none missing"),
    ],
)
def test_bad_rows_are_refused(values, groups, message):
    with pytest.raises(op.InputError, match=message):
        op.groups.scores(values, groups)


@pytest.mark.parametrize("level", [95, np.nan, "high"])
def test_bad_levels_are_refused(level):
    with pytest.raises(op.InputError, match=r"0\.95"):
        op.groups.scores([1, 0], [0, 1]).breadth(level)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "loss", "model"), [("squared", squared, sm.OLS), ("log", logistic, sm.Logit)]
)
def test_cluster_covariance_matches_statsmodels(name, loss, model):
    X, y, ids = grouped_rows(900, 20)  # more rows than one chunk
    y = y if name == "squared" else 1.0 * (y > 0)
    oracle = model(y, sm.add_constant(X, prepend=False))
    plain = oracle.fit(cov_type="HC0", disp=0)
    robust = oracle.fit(
        cov_type="cluster", cov_kwds={"groups": ids, "use_correction": False}, disp=0
    )

    at = loss, robust.params, (X, y)
    v = op.theory.sandwich(op.theory.hessian(*at), op.theory.gradient_covariance(*at, groups=ids))
    np.testing.assert_allclose(v / len(y), robust.cov_params(), rtol=1e-6)
    np.testing.assert_allclose(
        op.theory.effective_examples(*at, groups=ids), len(y) * (plain.bse / robust.bse) ** 2, 1e-6
    )
    problem = op.problems.from_data((X, y), loss=name, groups=ids)
    np.testing.assert_allclose(problem.optimum, robust.params, atol=1e-7)
    np.testing.assert_allclose(problem.efficient_covariance / 900, robust.cov_params(), rtol=1e-6)


def test_groups_leave_a_penalised_optimum_of_your_own_loss_alone():
    x = np.random.default_rng(0).exponential(size=60)
    ids = np.sqrt(np.arange(60)).astype(int).astype(str)

    def loss(params, x):  # padding with zeros would make this infinite
        return (params["mean"] - jnp.log(x)) ** 2 / 2

    problem = op.problems.from_data(x, loss=loss, init={"mean": 0.0}, l2=1.0, groups=ids)
    assert problem.optimum["mean"] == pytest.approx(np.log(x).mean() / 2)
    assert problem.hessian.item() == pytest.approx(2)
    sums = pd.Series(np.log(x) - np.log(x).mean()).groupby(ids).sum()
    assert problem.gradient_covariance.item() == pytest.approx(np.mean((sums / (60 / 8)) ** 2))


def test_too_few_groups_are_refused():
    x = np.array([1.0, 3.0, 1.0, 3.0])

    def loss(w, x):
        return (w - x) ** 2 / 2

    with pytest.raises(op.InputError, match="at least 2"):
        op.theory.gradient_covariance(loss, 2.0, x, groups=[0, 0, 0, 0])
    with pytest.raises(op.InputError, match="at least 2"):
        op.problems.from_data(x, loss=loss, init=0.0, groups=[0, 0, 0, 0])
    with pytest.raises(op.InputError, match="does not vary"):
        op.theory.effective_examples(loss, 2.0, x, groups=[0, 0, 1, 1])


@pytest.mark.slow
def test_prediction_and_coverage_hold_on_grouped_rows_where_the_plain_g_fails():
    X, y, ids = grouped_rows(300, 8)
    problem, runs, steps = op.problems.from_data((X, y), groups=ids), 2560, 1000
    methods = {"newton": op.Method(op.inference.plug_in(op.newton()), limit="efficient")}
    result = op.study(
        problem, methods, runs=runs, steps=steps, key=jax.random.key(0), forecast=False
    )
    newton = result["newton"]
    assert newton.measured == pytest.approx(problem.efficient_limit, abs=4 * newton.stderr)
    np.testing.assert_allclose(newton.coverage[-1], 0.95, atol=4 * np.sqrt(0.95 * 0.05 / runs))

    rows_seen = steps * len(y) / 300
    plain = np.diag(op.problems.from_data((X, y)).efficient_covariance) / rows_seen
    assert newton.measured / steps > 2 * plain.sum()
    covered = np.abs(newton.estimates - problem.optimum) < 1.96 * np.sqrt(plain)
    assert covered.mean(axis=0)[[0, 2]].max() < 0.8  # the shared input, and the intercept
