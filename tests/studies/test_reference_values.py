"""Simulated ratios t·E|u|²/tr S against reference values, exact or measured elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onepass_jax as op
from onepass_jax import Method, problems
from tests.designs import A_HET, A_LOG, A, assert_ratio, schedule_x

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
inverse_time, annealed = op.gains.inverse_time, op.gains.annealed
NEWTON = np.linalg.inv(A.hessian)


def efficient(tx, **options):
    return Method(tx, limit="efficient", **options)


def sgd_limit(gain):
    return lambda p: op.theory.sgd_limit(p.hessian, p.gradient_covariance, gain=gain)


def test_design_a():
    methods = {
        "sgd": Method.sgd(inverse_time(10, t0=50), limit=sgd_limit(10)),
        "oracle": efficient(op.newton(A.hessian, t0=10)),
        "newton": efficient(op.newton()),
        "batch": "batch",
        "asgd": Method.asgd(schedule_x(), limit="efficient"),
        "heavy": efficient(op.newton(A.hessian)),
        "1.2": Method.sgd(inverse_time(1.69, t0=20), matrix=NEWTON, limit="efficient"),
        "slow": Method.sgd(inverse_time(4, t0=30), limit="efficient"),
        "wild": Method.sgd(inverse_time(10), limit=sgd_limit(10)),
    }
    with pytest.warns(op.OnePassWarning, match="wild"):
        result = op.study(A, methods, runs=2048, steps=10_000, key=KEY)
    for name, ratio in {"sgd": 1.0047, "oracle": 1.016, "newton": 1.0011, "batch": 1.0011}.items():
        assert_ratio(result[name], ratio)
        assert result[name].verdict == "pass"
    assert_ratio(result["asgd"], 1.1402)
    assert 10_000 * result["batch"].excess_risk[-1] == pytest.approx(
        5, abs=4 * 10_000 * result["batch"].excess_risk_stderr[-1]
    )
    assert [result[name].verdict for name in ("asgd", "heavy")] == ["not-yet"] * 2
    assert [result[name].verdict for name in ("1.2", "slow", "wild")] == ["fail"] * 3


def test_design_a_averages_at_100_000_steps():
    methods = {
        "x": Method.asgd(schedule_x(), limit="efficient"),
        "0.6": Method.asgd(op.gains.power_law(0.5, power=0.6), limit="efficient"),
    }
    result = op.study(A, methods, runs=512, steps=100_000, key=KEY)
    assert_ratio(result["x"], 1.0381)
    assert_ratio(result["0.6"], 1.3279)


def test_design_a_proximal_mini_batches():
    method = efficient(op.averaged(op.proximal(op.gains.power_law(10, power=0.6))))
    result = op.study(A, {"it": method}, runs=512, steps=2000, batch_size=10, key=KEY)
    assert_ratio(result["it"], 1.048, 0.018)


def test_preconditioners_with_mini_batches():
    fisher = op.natural_gradient("empirical", damping=10)  # or its first steps overshoot
    start_near = problems.gaussian_regression(np.diag(A.hessian), init=1.0)
    methods = {"newton": efficient(op.newton(damping=0.1)), "empirical": efficient(fisher)}
    result = op.study(
        start_near, methods, runs=512, steps=4000, batch_size=8, key=KEY, forecast=False
    )
    assert_ratio(result["newton"], 1)
    assert_ratio(result["empirical"], 1, 0.01)


def test_design_a_het_needs_the_sandwich():
    methods = {
        "sgd": Method.sgd(inverse_time(10, t0=50), limit=sgd_limit(10)),
        "oracle": efficient(op.newton(A.hessian, t0=10)),
        "no sandwich": Method(op.newton(A.hessian, t0=10), limit=NEWTON),
    }
    result = op.study(A_HET, methods, steps=10_000, key=KEY)
    assert_ratio(result["sgd"], 1.0017)
    assert_ratio(result["oracle"], 1.0112)
    assert result["no sandwich"].verdict == "fail"


def test_design_a_log():
    asgd = op.asgd(op.gains.power_law(0.5 * 100 ** (2 / 3), power=2 / 3, t0=100), start=100)
    methods = {"newton": efficient(op.newton()), "asgd": efficient(asgd)}
    result = op.study(A_LOG, methods, runs=1536, steps=10_000, key=KEY)
    assert_ratio(result["newton"], 1.043, 0.007)
    assert_ratio(result["asgd"], 1.259, 0.021)


@pytest.mark.parametrize(
    ("make", "arguments", "ratio"),
    [
        (problems.gaussian_density, (2, 3), 1.017),
        (problems.gaussian_density, (10, 0.1), 1.0),
        (problems.poisson_density, (5,), 1.017),
        (problems.categorical_density, ([0.5, 0.3, 0.15, 0.05],), 0.993),
        (problems.gamma_density, (3, 2), 1.007),
        (problems.cauchy_density, (10,), 1.004),
    ],
    ids=["gaussian", "narrow", "poisson", "categorical", "gamma", "cauchy"],
)
def test_natural_gradient_reaches_cramer_rao(make, arguments, ratio):
    steps = 3000 if make is problems.gamma_density else 10_000  # its sampler is slow
    result = op.study(
        make(*arguments), ["natural_gradient"], runs=2048, steps=steps, key=KEY, forecast=False
    )
    assert_ratio(result["natural_gradient"], ratio, 0.016)


def test_natural_gradient_on_a_multivariate_gaussian_from_a_cold_start():
    sigma = 0.5 ** np.abs(np.subtract.outer(range(3), range(3)))
    problem = problems.multivariate_gaussian_density(np.ones(3), sigma)
    method = efficient(op.natural_gradient(problem.fisher, t0=1))
    assert_ratio(
        op.study(problem, {"it": method}, runs=768, steps=2000, key=KEY, forecast=False)["it"],
        0.992,
        0.016,
    )


def test_three_preconditioners_on_a_wrong_model():
    h, f, g = 1.70849, 0.5, 0.184724
    problem = op.Problem(
        loss=lambda w, x: jnp.log1p((x - w) ** 2),
        sample_block=lambda key, shape: 0.25 * jax.random.normal(key, shape),
        init=0.1,
        optimum=0.0,
    )
    methods = {
        "hessian": Method(op.newton(t0=10), limit=sgd_limit(1 / h)),
        "model": Method(op.natural_gradient(lambda w: f, t0=10), limit=sgd_limit(1 / f)),
        "empirical": Method(op.natural_gradient(t0=10), limit=sgd_limit(1 / g)),
    }
    result = op.study(problem, methods, steps=10_000, key=KEY)
    for name, limit in {"hessian": 0.06328, "model": 0.12665, "empirical": 0.30938}.items():
        assert result[name].limit == pytest.approx(limit, rel=0.01)
        assert_ratio(result[name], 1, limit=limit)
    assert result.passed


def test_randhie_least_squares():
    problem = problems.randhie()
    asgd = op.asgd(op.gains.power_law(0.3, power=0.5, t0=100), start=200)
    methods = {
        "newton": efficient(op.newton(), steps=10_000),
        "model": efficient(op.natural_gradient(problem.fisher, t0=30), steps=30_000),
        "asgd": efficient(asgd, steps=100_000),
        "empirical": efficient(op.natural_gradient("empirical"), steps=10_000),
    }
    result = op.study(problem, methods, key=KEY)
    for name, ratio in {"newton": 1.001, "model": 1.020, "asgd": 1.029}.items():
        assert_ratio(result[name], ratio, 0.002)
    assert result["empirical"].measured > 1.3 * result.efficient_limit


def test_randhie_poisson_reaches_the_sandwich_and_not_the_inverse_hessian():
    problem = problems.randhie(loss="poisson")
    assert np.trace(np.linalg.inv(problem.hessian)) == pytest.approx(4.159, abs=1e-3)
    result = op.study(problem, ["newton", "batch"], runs=640, steps=20_000, key=KEY, forecast=False)
    # From 6,000 float64 runs of a separate implementation, with the standard method's ridge of 565.
    assert_ratio(result["newton"], 1.024, 0.002)
    assert_ratio(result["batch"], 1)
