"""Steps that jump, mix or estimate curvature, against closed forms and against studies."""

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import onepass_jax as op
from tests.forecasts.helpers import dynamics_of

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:No forecast can be trusted")

ROTATED = op.problems.gaussian_regression([1, 0.5, 0.1], eigenvectors="random")
MATRIX = op.problems.gaussian_regression([1, 0.4, 0.15], outputs=2)
UNEVEN = op.problems.gaussian_regression([1, 0.5, 0.2], noise_slope=[1, 0, 0])
LOGISTIC = op.problems.logistic_regression([1, 0.5, 0.2])


def assert_follows(problem, method, steps, allowed, batch_size=1, runs=4096):
    """Each number that is given, and the last must be, within `allowed` and the runs' error."""
    found = op.forecast(problem, method, steps=steps, batch_size=batch_size)
    options = {"record": steps, "batch_size": batch_size, "runs": runs, "forecast": False}
    measured = op.study(problem, {"it": method}, key=jax.random.key(0), **options)["it"]
    for name in ("squared_error", "excess_risk"):
        mean, stderr = getattr(measured, name), getattr(measured, f"{name}_stderr")
        assert not np.any(np.abs(getattr(found, name) - mean) > allowed * mean + 3 * stderr)
    return found


@slow
def test_sign_sgd_settles_at_the_closed_form_in_fifty_dimensions():
    h, rate, noise = 1 / np.arange(1, 51), 0.01, 0.5
    problem = op.problems.gaussian_regression(h, noise_std=noise)
    found = op.forecast(problem, optax.sign_sgd(rate), steps=[10**5])
    c = np.pi / 8 * rate * np.sqrt(h).sum()
    assert found.excess_risk[0] == pytest.approx(c**2 + c * np.hypot(c, noise), rel=0.03)
    assert found.rate == 0


@slow
def test_averaged_sign_sgd_has_the_efficiency_of_a_median():
    tx = op.averaged(optax.sign_sgd(op.gains.power_law(0.3, power=0.6)))
    found = op.forecast(op.problems.gaussian_mean(), tx, steps=1000)
    assert (found.rate, found.limit) == (1, pytest.approx(np.pi / 2, rel=0.03))


@slow
@pytest.mark.parametrize(
    ("problem", "tx", "batch_size"),
    [
        pytest.param(ROTATED, optax.lion(0.002), 1, id="lion"),
        pytest.param(ROTATED, optax.noisy_sgd(0.01, eta=1.0, gamma=0.0, key=0), 1, id="noisy"),
        pytest.param(MATRIX, contrib.muon(0.005), 4, id="muon"),
        pytest.param(UNEVEN, optax.sign_sgd(0.01), 4, id="sign"),
    ],
)
def test_a_recursion_that_starts_itself_is_within_twelve_per_cent(problem, tx, batch_size):
    found = assert_follows(problem, tx, [100, 1000, 6000], 0.12, batch_size, runs=2048)
    assert found.paths
    assert not found.paths_until


@slow
@pytest.mark.parametrize(
    ("problem", "method"),
    [
        pytest.param(ROTATED, op.newton(diagonal=True, t0=30), id="diagonal"),
        pytest.param(ROTATED, op.proximal(0.1), id="proximal"),
        pytest.param(LOGISTIC, op.Method(op.newton(t0=100), warm_start=100), id="warm start"),
        pytest.param(op.problems.randhie(), "newton", id="newton"),
        pytest.param(LOGISTIC, op.natural_gradient("empirical"), id="empirical Fisher"),
    ],
)
def test_a_second_order_method_is_within_five_per_cent(problem, method):
    found = assert_follows(problem, method, [50 * problem.size, 2000, 10_000], 0.05, runs=2048)
    assert np.isfinite(found.squared_error).all()


@slow
def test_newton_follows_the_batch_optimum_and_says_that_it_ran_paths():
    problem, t = op.problems.gaussian_regression(np.geomspace(1, 0.1, 5)), np.array([250, 10**7])
    found = op.forecast(problem, op.newton(damping=1e-3), steps=t)
    np.testing.assert_allclose(found.squared_error, problem.efficient_limit / (t - 6), rtol=0.05)
    assert (found.rate, found.limit) == (1, pytest.approx(problem.efficient_limit, rel=0.02))
    assert "runs of its own" in str(found)


@slow
def test_the_batch_optimum_of_a_logistic_regression_is_above_its_limit_by_the_second_term():
    found = assert_follows(LOGISTIC, "batch", [200, 1000], 0.05)
    assert found.t[0] * found.squared_error[0] > 1.08 * LOGISTIC.efficient_limit


@slow
def test_a_flat_direction_hides_no_wrong_risk():
    problem = op.problems.gaussian_regression([1, 1e-8], optimum=[1, 100])
    assert_follows(problem, contrib.simplified_ademamix(0.002), [300, 3000], 0.12)


@slow
def test_the_paths_refute_a_recursion_that_is_wrong(monkeypatch):
    from onepass_jax.forecasts.recursions.quadrature import GaussianQuadrature

    step_at = GaussianQuadrature.step_at

    def too_noisy(*arguments):
        step = step_at(*arguments)
        return lambda now: (found := step(now))._replace(noise=1.3 * found.noise)

    monkeypatch.setattr(GaussianQuadrature, "step_at", too_noisy)
    with pytest.raises(op.InputError, match="off short runs of its own"):
        op.forecast(op.problems.gaussian_regression([1, 0.5, 0.3]), optax.adam(0.01), steps=10**5)


@slow
def test_the_paths_serve_where_a_recursion_is_wrong_for_a_while(monkeypatch):
    from onepass_jax.forecasts.recursions.sampled import SampledBatches

    method, step_at = op.Method(optax.adam(0.01), warm_start=20), SampledBatches.step_at

    def too_noisy_at_first(recursion, start, clock):
        step, factor = step_at(recursion, start, clock), 1.5 if clock.counters[0] < 1600 else 1
        return lambda now: (found := step(now))._replace(noise=factor * found.noise)

    monkeypatch.setattr(SampledBatches, "step_at", too_noisy_at_first)
    assert assert_follows(ROTATED, method, [1500, 4000], 0.12, runs=1024).paths_until == 1500


@slow
def test_no_mean_is_given_that_ever_rarer_runs_carry():
    # ACProp's second step is a ratio of two gradients, whose square has no mean. At this rate, the
    # runs that it throws far are too rare for the paths to meet one.
    with pytest.raises(op.InputError, match="ever rarer ones carry the mean"):
        op.forecast(ROTATED, contrib.acprop(1e-4), steps=[100])


def test_only_steps_that_ignore_signs_keep_coordinates_apart():
    from onepass_jax.forecasts.trace.symmetry import ignores_signs

    def traced(first):
        tx = optax.chain(first, optax.clip_by_global_norm(1.0), optax.sgd(0.1))
        return dynamics_of(ROTATED, tx).recursion.traced

    assert ignores_signs(traced(optax.identity()), (3,))
    assert not ignores_signs(traced(optax.stateless(lambda g, _: g - g.mean())), (3,))


def test_the_batch_optimum_on_gaussian_data_is_exact():
    found = op.forecast(ROTATED, "batch", steps=[10, 1000])
    assert found.exact
    np.testing.assert_allclose(found.squared_error, 13 / (found.t - 4))


@slow
def test_an_estimate_that_alternates_between_two_arrays_is_followed():
    tx = contrib.sam(optax.sgd(0.01), optax.chain(contrib.normalize(), optax.sgd(0.01)))
    assert_follows(ROTATED, tx, [100, 1000], 0.12, runs=1024)
