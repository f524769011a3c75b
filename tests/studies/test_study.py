import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import onepass_jax as op
from onepass_jax.studies.engine.draws import Draws
from tests.designs import SMALL, assert_ratio

KEY = jax.random.key(0)
ASGD = op.asgd(op.gains.annealed(0.2, convexity=0.5, power=0.5), start=10)


def examples(problem, steps, batch_size=1):
    """What runs 0 to 127 see, with the runs first."""
    stream = Draws.of(problem, KEY, batch_size).first_examples(steps)
    return jax.tree.map(lambda leaf: np.moveaxis(np.float64(leaf), -1, 0), stream)


def test_gain_one_over_t_gives_the_sample_mean():
    problem, tx = op.problems.gaussian_mean([1.0, -2.0]), op.sgd(op.gains.inverse_time())
    result = op.study(
        problem, {"1/t": tx, "batch": "batch"}, runs=9, steps=130, key=KEY, forecast=False
    )
    for estimates in result.estimates.values():
        np.testing.assert_allclose(estimates, examples(problem, 130)[:9].mean(axis=1), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 7, 150])
def test_newton_and_the_batch_optimum_are_least_squares_on_the_same_draws(batch_size, x64):
    methods = {"newton": op.newton(damping=1e-9), "batch": "batch"}
    result = op.study(
        SMALL, methods, runs=4, steps=33, batch_size=batch_size, key=KEY, forecast=False
    )
    x, y = examples(SMALL, 33, batch_size)
    expected = [np.linalg.lstsq(x[run], y[run])[0] for run in range(4)]
    for name in methods:
        np.testing.assert_allclose(result.estimates[name], expected, atol=1e-7)
        assert result[name].t[-1] == 33 * batch_size


@pytest.mark.slow
def test_batch_optimum_of_a_penalised_log_loss_matches_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    problem = op.problems.from_data((x, x[:, 0] > rng.normal(size=300)), loss="log", l2=0.01)
    methods = {"batch": "batch", "newton": op.newton()}
    result = op.study(problem, methods, runs=3, steps=1000, key=KEY, forecast=False)
    xs, ys = examples(problem, 1000)
    for run in range(3):
        peer = LogisticRegression(C=0.1, tol=1e-10).fit(xs[run, :, :2], ys[run])
        expected = [*peer.coef_[0], *peer.intercept_]
        np.testing.assert_allclose(result.estimates["batch"][run], expected, atol=1e-4)


@pytest.mark.slow
def test_the_study_tells_newton_of_the_penalty():
    rng = np.random.default_rng(0)
    problem = op.problems.from_data((rng.normal(size=(300, 3)), rng.normal(size=300)), l2=2.0)
    method = op.Method(op.newton(), limit="efficient")
    assert_ratio(
        op.study(problem, {"it": method}, runs=2500, steps=600, key=KEY, forecast=False)["it"], 1
    )


def test_a_warm_start_fits_the_first_examples_and_goes_on_from_there():
    problem = op.problems.gaussian_mean([50.0], init=0.0)
    method = op.Method(op.sgd(op.gains.inverse_time(t0=131)), warm_start=130)
    result = op.study(problem, {"warm": method}, runs=5, steps=250, key=KEY, forecast=False)["warm"]
    # The first fit has a ridge worth one example at init.
    np.testing.assert_allclose(result.estimates, examples(problem, 250)[:5].sum(1) / 251, 1e-5)
    assert result.t[0] > 130


def test_a_run_depends_on_the_key_and_its_number_alone():
    few = op.study(SMALL, {"a": ASGD}, runs=3, steps=250, key=KEY, forecast=False)
    longer = op.Method(optax.sgd(0.1), steps=777)
    many = op.study(SMALL, {"b": longer, "a": ASGD}, runs=300, steps=250, key=KEY, forecast=False)
    other = op.study(SMALL, {"a": ASGD}, runs=3, steps=250, key=jax.random.key(1), forecast=False)
    np.testing.assert_array_equal(few.estimates["a"], many.estimates["a"][:3])
    assert len(np.unique(many.estimates["a"], axis=0)) == 300
    assert not np.allclose(few.estimates["a"], other.estimates["a"])
    assert (many["a"].t[-1], many["b"].t[-1]) == (250, 777)


def test_the_records_are_the_statistics_of_the_estimates():
    options = {"runs": 300, "key": KEY, "forecast": False, "control": False}
    whole = op.study(SMALL, {"a": ASGD}, steps=250, **options)["a"]
    u = np.float64(op.study(SMALL, {"a": ASGD}, steps=62, **options).estimates["a"]) - 1
    (at,) = np.flatnonzero(whole.t == 62)
    squares, risks = np.sum(u**2, axis=1), u**2 @ [0.5, 0.25]
    for name, values in [("squared_error", squares), ("excess_risk", risks), ("bias", u)]:
        np.testing.assert_allclose(getattr(whole, name)[at], values.mean(axis=0))
        stderr = values.std(axis=0, ddof=1) / np.sqrt(300)
        np.testing.assert_allclose(getattr(whole, f"{name}_stderr")[at], stderr)
    np.testing.assert_allclose(whole.covariance[at], np.cov(u.T))


@pytest.mark.slow
def test_mini_batch_runs_follow_the_exact_curve():
    method = op.Method.asgd(0.2, start=5, decay=1, matrix=[[1.0, 0.3], [0.0, 1.5]])
    result = op.study(
        SMALL, {"it": method}, runs=8000, steps=100, batch_size=3, key=KEY, forecast=False
    )["it"]
    gap = result.squared_error - result.exact.squared_error
    assert np.abs(gap / result.squared_error_stderr).max() < 4.5
    assert (result.squared_error_stderr < 0.03 * result.squared_error).all()


def test_a_constant_that_is_20_per_cent_off_does_not_pass():
    tx = op.newton()
    methods = {str(f): op.Method(tx, limit=f * 3.0) for f in (0.8, 1 / 1.2, 1.0, 1.2, 1.25)}
    result = op.study(SMALL, methods, steps=1000, key=KEY, forecast=False)
    assert [name for name in result if result[name].verdict == "pass"] == ["1.0"]


@pytest.mark.slow
def test_a_sweep_equals_separate_methods_and_compiles_once(compiled):
    def factory(gain, start):
        return op.Method.asgd(gain, start=start)

    swept = {"a": op.sweep(factory, gain=[0.05, 0.1], start=[0, 20])}
    result = op.study(SMALL, swept, runs=10, steps=50, key=KEY, forecast=False)
    assert compiled.count("advance") == 1
    alone = op.study(SMALL, {"a": factory(0.05, 20)}, runs=10, steps=50, key=KEY, forecast=False)[
        "a"
    ]
    np.testing.assert_allclose(result.estimates["a[gain=0.05,start=20]"], alone.estimates, 1e-5)
    assert len(result.to_pandas().groupby(["gain", "start"])) == 4


def test_each_program_of_a_study_is_compiled_once(compiled):
    problem = op.problems.gaussian_regression(np.linspace(1, 2, 7))  # of no other test's size
    op.study(problem, {"a": ASGD, "b": "batch"}, runs=256, steps=300, key=KEY, forecast=False)
    names = "draw", "begin", "advance", "observe", "add_segment", "add_steps", "read"
    assert {name: compiled.count(name) for name in names} == dict.fromkeys(names, 1)


@pytest.mark.slow
def test_repeating_a_study_compiles_nothing(compiled):
    op.study(SMALL, runs=64, steps=200, key=KEY)
    op.study(SMALL, {"a": ASGD}, runs=64, steps=200, key=KEY)
    other_key = jax.random.key(1)
    compiled.clear()
    op.study(SMALL, runs=200, steps=300, key=other_key)
    op.study(SMALL, {"b": ASGD}, runs=200, steps=300, key=other_key)
    assert not compiled


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(0.05),
        optax.polyak_sgd(0.1),
        pytest.param(optax.lbfgs(), marks=pytest.mark.slow),
        optax.noisy_sgd(0.1, key=0),
    ],
    ids=["adam", "polyak", "lbfgs", "noisy"],
)
def test_any_optax_optimiser_is_a_method(tx):
    result = op.study(
        SMALL, {"it": tx}, runs=50, steps=200, batch_size=20, key=KEY, forecast=False
    )["it"]
    assert result.squared_error[-1] < 0.5
    assert result.verdict is None


def test_a_random_optimiser_is_independent_between_runs():
    tx = optax.chain(optax.set_to_zero(), optax.add_noise(1e-4, 0.0, key=0))
    estimates = op.study(SMALL, {"it": tx}, runs=130, steps=1, key=KEY, forecast=False).estimates[
        "it"
    ]
    assert len(np.unique(estimates, axis=0)) == 130


def test_a_read_out_chooses_what_is_measured():
    methods = {"iterate": op.Method(op.asgd(0.1), estimate=lambda state, w: w), "sgd": op.sgd(0.1)}
    result = op.study(SMALL, methods, runs=5, steps=50, key=KEY, forecast=False)
    np.testing.assert_allclose(result.estimates["iterate"], result.estimates["sgd"], rtol=1e-5)


@pytest.mark.slow
def test_your_own_problem_on_a_pytree_gets_verdicts():
    scale = np.array([1.0, 2.0])

    def sample(key):
        z = jax.random.normal(key, (3,))
        return {"x": scale * z[:2], "y": 3 + z[0] + z[2]}

    problem = op.Problem(
        loss=lambda p, z: (p["w"] @ z["x"] + p["b"] - z["y"]) ** 2 / 2,
        sample=sample,
        init={"w": jnp.zeros(2), "b": 0.0},
        samples=2**18,
    )
    assert (
        "natural_gradient"
        not in op.study(problem, runs=1, steps=200, key=KEY, forecast=False).methods
    )
    result = op.study(problem, ["newton", "batch"], runs=2560, steps=2000, key=KEY, forecast=False)
    assert result.estimates["newton"]["w"].shape == (2560, 2)
    assert_ratio(result["batch"], 1, limit=2.25)
    assert_ratio(result["newton"], 1, 0.01, limit=2.25)


def test_diverged_runs_are_counted_and_spoil_the_mean():
    methods = {"wild": op.Method.sgd(3.0, limit="efficient"), "bare": optax.sgd(3.0), "ok": ASGD}
    with pytest.warns(op.OnePassWarning, match="20 of 20 runs of .* diverged.*unstable"):
        result = op.study(SMALL, methods, runs=20, steps=500, key=KEY)
    for name in ("wild", "bare"):
        assert (result[name].verdict, result[name].diverged) == ("fail", 20)
        assert result[name].measured == np.inf
    assert result["ok"].diverged == 0
    assert "20 of 20 runs diverged" in result.summary()
    assert "wild (diverged)" in [text.get_text() for text in result.plot().get_legend().texts]


@pytest.mark.slow
def test_one_nan_among_many_runs_is_not_averaged_away():
    problem = op.Problem(
        loss=lambda w, x: (w - x) ** 2 / 2,
        sample=lambda key: jnp.where((x := jax.random.normal(key)) > 3.7, jnp.nan, x),
        **{"init": 1.0, "optimum": 0.0, "hessian": 1.0, "gradient_covariance": 1.0},
    )
    with pytest.warns(op.OnePassWarning, match="NaN"):
        result = op.study(problem, {"it": op.sgd(0.1)}, runs=1000, steps=100, key=KEY)["it"]
    assert 0 < result.nonfinite[-1] == np.isnan(result.estimates).sum() < 50
    assert (result.measured, result.verdict) == (np.inf, "fail")


@pytest.mark.slow
def test_lapack_steps_do_not_deadlock():
    script = (
        "import jax, numpy as np, onepass_jax as op\n"
        "problem = op.problems.gaussian_regression(np.ones(20))\n"
        "tx = op.natural_gradient(lambda w: np.eye(20) * (1 + w @ w), t0=20)\n"
        "print(op.study(problem, {'it': tx}, runs=512, steps=100, key=jax.random.key(0)).runs)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=200)
    assert done.stdout.strip() == b"512"


def test_long_runs_show_progress(monkeypatch, capsys):
    monkeypatch.setattr("onepass_jax.core.progress._QUIET_SECONDS", 0)
    op.study(SMALL, {"a": ASGD}, runs=3, steps=250, key=KEY, forecast=False, progress=True)
    assert "Gaussian regression" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"runs": 0}, "runs must be a whole number of at least 1"),
        ({"steps": 2.5}, "steps must be"),
        ({"steps": 2**31}, "at most"),
        ({"batch_size": -1}, "batch_size"),
        ({"runs": 10**13}, "fewer runs"),
        ({"key": 0}, r"jax.random.key\(0\)"),
        ({"methods": {}}, "dict from names"),
        ({"methods": ["adam"]}, "natural_gradient"),
        ({"methods": {"a": optax.adam}}, "call it first"),
        ({"methods": {"a": op.Method(ASGD, limit="best")}}, "efficient"),
        ({"methods": {"a": op.Method(ASGD, warm_start=10)}}, "more than 10"),
        ({"methods": {"a": op.Method(ASGD, estimate=lambda w, state: w)}}, "order"),
        ({"problem": (1, 2)}, "from_data"),
        ({"problem": op.problems.gaussian_mean(noise_std=0), "methods": None}, "no gradient noise"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(op.InputError, match=message):
        op.study(**{"problem": SMALL, "methods": {"a": ASGD}, "steps": 10, "key": KEY} | arguments)
