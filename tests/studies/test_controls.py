"""Control variates sharpen the errors, keep their means, and hide no wrong w*, H or G."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.gains import inverse_time
from onepass_jax.studies.engine.measuring import statistics
from onepass_jax.studies.results.controlled import Controls

KEY = jax.random.key(0)
FIXTURES = Path(__file__).parents[1] / "fixtures"
MEAN = op.problems.gaussian_mean([1.0, -1.0], noise_std=[1.0, 2.0])
RUNNING_MEAN = op.Method(op.sgd(inverse_time()), limit="efficient")
METHODS = {"mean": RUNNING_MEAN, "double": op.sgd(inverse_time(2.0, t0=1))}


def run(problem=MEAN, methods=METHODS, **options):
    return op.study(problem, methods, **{"key": KEY, "steps": 2000, "forecast": False} | options)


def doubled_gain_mse(steps):
    """With the gain 2/(t + 1), example i weighs 2i/(t(t + 1)), and tr G is 5."""
    return 5 * np.sum((2 * np.arange(1, steps + 1) / (steps * (steps + 1))) ** 2)


def own_mean(**given):
    truth = {"optimum": 0.0, "hessian": 1.0, "gradient_covariance": 1.0} | given
    return op.Problem(
        loss=lambda w, x: (w - x) ** 2 / 2, sample=jax.random.normal, init=0.0, **truth
    )


def test_the_means_are_sharper_and_right_and_the_plain_ones_are_kept():
    sharp, plain = run(runs=256), run(runs=256, control=False)
    for name, exact, saving in ("mean", 5 / 2000, 50), ("double", doubled_gain_mse(2000), 5):
        found, same = sharp[name], plain[name]
        assert abs(found.squared_error[-1] - exact) < 4.5 * found.squared_error_stderr[-1]
        assert abs(found.excess_risk[-1] - exact / 2) < 4.5 * found.excess_risk_stderr[-1]
        assert (same.stderr / found.stderr) ** 2 > saving
        assert not same.controlled
        np.testing.assert_array_equal(found.errors["squared_error"].mean, same.squared_error)
        np.testing.assert_array_equal(
            found.errors["excess_risk"].median, same.errors["excess_risk"].median
        )
        np.testing.assert_array_equal(found.estimates, same.estimates)
    assert (sharp["mean"].verdict, plain["mean"].verdict) == ("pass", "not-yet")

    gap, plain_gap = (result.compare("double", "mean") for result in (sharp, plain))
    assert abs(gap.ratio[-1] - doubled_gain_mse(2000) / (5 / 2000)) < 4.5 * gap.ratio_stderr[-1]
    assert gap.ratio[-1] == pytest.approx(sharp["double"].measured / sharp["mean"].measured)
    assert gap.ratio_stderr[-1] < plain_gap.ratio_stderr[-1] / 1.3


def test_the_controls_are_products_of_different_groups_of_examples(monkeypatch):
    """The running mean's path gives the examples back, and NumPy sums their pairs one by one."""
    seen, original = [], Controls.of.__func__
    monkeypatch.setattr(
        Controls, "of", classmethod(lambda *xs: seen.append(original(*xs)) or seen[-1])
    )
    h, steps = np.array([[2.0, 0.5], [0.5, 1.0]]), 435
    problem = op.Problem(
        loss=lambda w, x: (w - x) @ h @ (w - x) / 2,
        sample=lambda key: jax.random.normal(key, (2,)),
        **{"init": np.zeros(2), "optimum": np.zeros(2), "hessian": h, "gradient_covariance": h @ h},
    )
    method = op.newton(h, t0=0)
    paths = run(
        problem, {"mean": method}, steps=steps, record=range(1, steps), runs=64, keep_paths=1
    )
    totals = np.arange(1, steps + 1)[:, None] * paths["mean"].paths[0]
    groups = np.diff(totals[9::10], axis=0, prepend=0) / 10
    late = (np.arange(1, 44) / 43) ** 4
    expected = [
        np.sum(np.outer(left, right) * (groups @ norm @ groups.T) * (1 - np.eye(43))) / 43
        for left, right in ((late**0, late**0), (late**0, late), (late, late))
        for norm in (np.eye(2), h)
    ]
    np.testing.assert_allclose(seen[0].values[-1, 0, :6], expected, rtol=1e-3, atol=1e-5)


def test_the_product_of_a_bias_with_the_luck_is_taken_off_too():
    """The gain 1/(t + 1) counts the start as an example, so the error is (w₀ − w* + Σaᵢ)/(t + 1).

    Its cross term, 2(w₀ − w*)'Σaᵢ/(t + 1)², has over half of the squared error's variance.
    """
    far = op.problems.gaussian_mean([60.0, -60.0], noise_std=[1.0, 2.0])
    found = run(far, {"mean": op.sgd(inverse_time(t0=1))}, runs=256)["mean"]
    exact = (2 * 60**2 + 5 * 2000) / 2001**2
    assert abs(found.squared_error[-1] - exact) < 4.5 * found.squared_error_stderr[-1]
    assert (found.errors["squared_error"].stderr[-1] / found.squared_error_stderr[-1]) ** 2 > 50


@pytest.mark.slow
def test_the_default_has_the_runs_that_the_precision_needs():
    assert run(methods={"mean": RUNNING_MEAN}).runs == 256
    forgetful = {"constant": op.sgd(0.5)}
    most = run(methods=forgetful, steps=100, control=False).runs
    assert most == 5504  # 4000τ², with τ² = 2(1 + 16)/25, in whole blocks
    found = run(methods=forgetful, steps=100)
    assert most / 2 < found.runs <= most
    whole = run(methods=forgetful, steps=100, runs=found.runs)
    np.testing.assert_array_equal(found["constant"].estimates, whole["constant"].estimates)
    np.testing.assert_allclose(found["constant"].squared_error, whole["constant"].squared_error)


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [{"gradient_covariance": 0.8}, {"gradient_covariance": 1.2}, {"hessian": 1.1}],
    ids=str,
)
def test_no_claim_passes_with_a_wrong_g_or_h(given):
    found = run(own_mean(**given), {"mean": RUNNING_MEAN})["mean"]
    assert abs(found.measured - 1) < 4.5 * found.stderr < 0.08
    assert found.verdict == "fail"


def test_a_wrong_optimum_is_not_hidden():
    found = run(own_mean(optimum=0.015), {"mean": RUNNING_MEAN}, runs=512)["mean"]
    assert not found.controlled
    assert abs(found.measured - (1 + 2000 * 0.015**2)) < 4.5 * found.stderr
    assert found.verdict != "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: op.problems.autoregressive_mean(0.5),
        lambda: op.Problem(loss=lambda w, x: (w - x) ** 2 / 2, sample=jax.random.normal, init=0.0),
    ],
    ids=["a chain", "an estimated optimum"],
)
def test_there_is_none_where_its_mean_is_not_surely_zero(make):
    assert not run(make(), {"sgd": op.sgd(0.1)}, steps=50, runs=128)["sgd"].controlled


def test_runs_beyond_those_that_are_kept_count_too(monkeypatch):
    whole = run(runs=1024)["mean"]
    monkeypatch.setattr(statistics, "MOST_KEPT_RUNS", 256)
    part = run(runs=1024)["mean"]
    assert part.controlled["squared_error"].values.shape[1] == 256
    assert part.measured == pytest.approx(whole.measured, abs=2 * whole.stderr)
    assert part.stderr == pytest.approx(whole.stderr, rel=0.3)


@pytest.mark.slow
def test_a_checkpoint_goes_on_with_its_controls_or_with_plain_means(tmp_path):
    whole = run(runs=256)["double"]
    run(runs=128, steps=1003, checkpoint=tmp_path / "sharp")
    resumed = run(runs=256, checkpoint=tmp_path / "sharp")["double"]
    np.testing.assert_allclose(resumed.squared_error, whole.squared_error, rtol=1e-4)
    assert not run(runs=256, checkpoint=tmp_path / "sharp", control=False)["double"].controlled

    run(runs=128, steps=1003, checkpoint=tmp_path / "plain", control=False)
    plain = run(runs=256, checkpoint=tmp_path / "plain")["double"]
    np.testing.assert_array_equal(plain.squared_error, whole.errors["squared_error"].mean)


def test_the_stored_result_and_checkpoint_with_controls_open(tmp_path):
    """`run(runs=128, steps=200)` wrote both."""
    stored = op.StudyResult.load(FIXTURES / "study-v5.npz")["mean"]
    assert stored.squared_error[-1] == stored.controlled["squared_error"].mean[-1]
    assert abs(stored.measured - 5) < 4.5 * stored.stderr
    assert stored.squared_error_stderr[-1] < stored.errors["squared_error"].stderr[-1] / 2

    shutil.copytree(FIXTURES / "study-checkpoint-v4", tmp_path / "old")
    resumed, whole = (
        run(runs=128, steps=400, checkpoint=x)["mean"] for x in (tmp_path / "old", None)
    )
    assert resumed.controlled
    np.testing.assert_allclose(resumed.squared_error, whole.squared_error, rtol=1e-3)


def test_a_forecast_is_reused_only_for_the_same_code():
    gain = [0.1]
    methods = {"sgd": optax.sgd(lambda count: jnp.asarray(gain[0]))}
    for gain[0] in (0.1, 0.1, 0.5):
        found = run(methods=methods, steps=400, runs=2, forecast=True)["sgd"].forecast
        assert found.squared_error[-1] == pytest.approx(5 * gain[0] / (2 - gain[0]), rel=2e-3)
        found.squared_error[:] = 0


@pytest.mark.slow
@pytest.mark.parametrize(("runs", "keys"), [(128, 100), (1024, 40)])
@pytest.mark.parametrize("name", ["gaussian", "randhie"])
def test_intervals_cover_the_exact_curve(name, runs, keys):
    problem = (
        op.problems.randhie() if name == "randhie" else op.problems.gaussian_regression([1, 0.3])
    )
    methods, steps = ["sgd", "asgd"], [250, 500, 1000, 2000]
    exact, shares = op.forecast(problem, methods, steps=steps), []
    assert all(exact[method].exact for method in methods)
    for seed in range(keys):
        result = run(problem, methods, record=steps, runs=runs, key=jax.random.key(seed))
        shares.append(
            np.mean(
                [
                    abs(getattr(result[m], y) - getattr(exact[m], y))
                    <= 1.96 * getattr(result[m], f"{y}_stderr")
                    for m in methods
                    for y in ("squared_error", "excess_risk")
                ]
            )
        )
    assert result["sgd"].squared_error_stderr[-1] < result["sgd"].errors["squared_error"].stderr[-1]
    print(f"coverage {np.mean(shares):.3f} ± {np.std(shares) / np.sqrt(keys):.3f}")
    assert np.mean(shares) + 2 * np.std(shares) / np.sqrt(keys) >= 0.92
