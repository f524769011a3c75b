"""Claims are judged with the forecast's help: no true one fails, and no false one passes."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.gains import annealed, inverse_time, power_law
from tests.designs import SMALL

KEY = jax.random.key(0)
slow = pytest.mark.slow


def row(problem, gain, power):
    return op.theory.sgd_limit(problem.hessian, problem.gradient_covariance, gain=gain, power=power)


def true_claims(problem):
    """(transform, S, rate), each from a closed form. Some are far from their limit at t = 2,000."""
    v, h = problem.efficient_covariance, np.linalg.eigvalsh(problem.hessian)
    first = 1 / (h.sum() + 2 * h[-1])
    gentle = annealed(first, convexity=h[0], power=0.6)
    return [
        (op.asgd(gentle), v, 1),
        (op.asgd(power_law(first, power=0.6)), v, 1),
        (op.asgd(power_law(first / 10, power=0.8)), v, 1),
        (op.asgd(gentle, decay=1), v * 4 / 3, 1),
        (op.averaged(optax.sgd(power_law(first / 10, power=0.6), momentum=0.9)), v, 1),
        (op.newton(problem.hessian, t0=len(h) + 1), v, 1),
        (op.newton(), v, 1),
        *(
            (
                op.sgd(power_law(c, power=p, t0=(c / first) ** (1 / p))),
                row(problem, c, p).covariance,
                p,
            )
            for c, p in [(1 / h[0], 1), (0.55 / h[0], 1), (first, 0.6)]
        ),
    ]


@slow
@pytest.mark.parametrize(
    "problem",
    [
        op.problems.gaussian_regression([1.0, 0.5, 0.1]),
        op.problems.gaussian_regression([1.0, 0.7, 0.4], noise_slope=[0, 0, 1.0]),
        op.problems.gaussian_mean([1.0, 2.0, 3.0], noise_std=[1.0, 1.5, 2.0]),
    ],
    ids=["regression", "heteroscedastic", "mean"],
)
def test_of_thirty_true_claims_none_fails_and_of_sixty_false_ones_none_passes(problem):
    methods = {
        f"{factor} {i}": op.Method(tx, limit=factor * s, rate=rate)
        for i, (tx, s, rate) in enumerate(true_claims(problem))
        for factor in (1, 0.8, 1.2)
    }
    for seed in range(2):
        result = op.study(problem, methods, steps=2000, key=jax.random.key(seed))
        true, low, high = ([result[f"{f} {i}"].verdict for i in range(10)] for f in (1, 0.8, 1.2))
        assert "fail" not in true, result
        assert "pass" not in low + high, result
        assert "pass" in true, result
        assert (low + high).count("fail") >= 14, result


@slow
def test_a_transient_is_not_yet_and_a_wrong_limit_is_named(tmp_path):
    problem, tx = op.problems.gaussian_regression([1.0, 0.1]), op.asgd(power_law(0.3, power=0.6))
    methods = {"true": op.Method(tx, limit="efficient"), "false": op.Method(tx, limit=8.0)}
    result = op.study(problem, methods, runs=256, steps=2000, key=KEY)
    true, false = result["true"], result["false"]
    assert true.measured > 10 * true.limit
    assert (true.verdict, true.follows_forecast) == ("not-yet", True)
    needed = int(true.reason.split()[-2].replace(",", ""))
    near = op.forecast(problem, tx, steps=[needed // 4, needed])
    assert (near.t * near.squared_error / 11).tolist() == pytest.approx([1.14, 1.02], abs=0.1)
    assert false.verdict == "fail"
    assert "tends to 11.0" in false.reason
    lines = [np.asarray(line.get_ydata()) for line in result.plot().lines]
    assert any(np.array_equal(y, true.t * true.forecast.squared_error) for y in lines)

    blind = op.study(problem, methods, runs=256, steps=2000, key=KEY, forecast=False)
    assert [(blind[name].verdict, blind[name].forecast) for name in blind] == [
        ("not-yet", None)
    ] * 2


@slow
def test_each_row_of_the_gain_table_is_verified():
    problem = op.problems.gaussian_mean([0.0, 0.0])
    rows = {
        "constant": (0.1, 0),
        "0.6": (0.5, 0.6),
        "1/t": (2, 1),
        "small": (0.3, 1),
        "2": (1, 2),
    }
    methods = {
        name: op.Method(op.sgd(power_law(c, power=p, t0=1)), limit=row(problem, c, p))
        for name, (c, p) in rows.items()
    }
    tx, s = methods["0.6"].transform, row(problem, 0.5, 0.6).covariance
    wrong = {"no rate": op.Method(tx, limit=s), "too slow": op.Method(tx, rate=0.5)}
    result = op.study(problem, methods | wrong, steps=4000, batch_size=2, key=KEY)
    assert [result[name].verdict for name in result] == ["pass"] * 5 + ["fail"] * 2, result
    assert [result[name].rate for name in rows] == pytest.approx([0, 0.6, 1, 0.6, 0])
    assert "/t^0.6" in result["no rate"].reason


def test_an_exact_curve_is_judged_with_no_limit_and_a_wide_spread_is_no_divergence():
    problem = op.problems.gaussian_mean(init=1.0)  # the runs start at the optimum, and spread out
    right = op.Method.sgd(1.2)
    wrong = dataclasses.replace(right, exact=op.Method.sgd(1.0).exact)
    methods = {"right": right, "wrong": wrong, "bare": right.transform}
    result = op.study(problem, methods, runs=4096, steps=50, key=KEY, forecast=False)
    assert result["right"].exact.squared_error[-1] == pytest.approx(1.5)
    assert [result[name].verdict for name in result] == ["pass", "fail", None]
    assert [result[name].diverged for name in result] == [0, 0, 0]


@slow
def test_the_table_says_when_runs_leave_the_forecast_and_why_there_is_none():
    lying = op.Problem(
        loss=lambda w, x: (w - x) ** 2 / 2,
        sample=jax.random.normal,
        **{"init": 0.0, "optimum": 0.0, "hessian": 1.0, "gradient_covariance": 2.0},
    )
    methods = {
        "sgd": op.sgd(inverse_time()),
        "size": op.Method(op.sgd(0.1), estimate=lambda _, w: abs(w)),
    }
    result = op.study(lying, methods, runs=1024, steps=100, key=KEY)
    assert result["sgd"].follows_forecast is False
    assert " NO " in repr(result)
    assert "No forecast for size. A forecast needs an estimate that is linear" in repr(result)


def test_format_version_2_still_opens():
    old = op.StudyResult.load(Path(__file__).parents[1] / "fixtures" / "study-v2.npz")
    slowly = old["slowly"]
    assert (slowly.rate, slowly.engine, slowly.forecast.rate) == (0.6, "xla", 0.6)
    limit = np.trace(row(SMALL, 0.3, 0.6).covariance)
    assert slowly.forecast.limit == pytest.approx(limit, rel=0.01)
    assert old["newton"].forecast is None
    assert "curvature" in old["newton"].no_forecast_because
