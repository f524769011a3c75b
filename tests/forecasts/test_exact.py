"""Linear optimisers on least squares, against closed forms, brute force and `sgd_curve`."""

import functools
import io
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.forecasts.extrapolation import errors_of
from onepass_jax.forecasts.leaps.on_host import Leaper
from onepass_jax.forecasts.moments import Effect, Slope, StateMoments
from tests.designs import A_HET, SMALL, A, schedule_x
from tests.forecasts.helpers import dynamics_of

slow = pytest.mark.slow
STEPS = np.unique(np.geomspace(1, 100_000, 30).astype(int))


def pulse(count):
    return jnp.where((count >= 20_000) & (count < 20_003), 0.2, 0.001)


@pytest.mark.parametrize(
    ("problem", "batch_size", "options"),
    [
        (A, 1, {"learning_rate": schedule_x(), "start": 200}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (A_HET, 8, {"learning_rate": op.gains.inverse_time(10, t0=50)}),
                (A, 1, {"learning_rate": op.gains.inverse_time(10)}),  # blows up, and recovers
                (A, 1, {"learning_rate": 0.35, "start": 0, "decay": 2}),  # nearly unstable
                (A, 2, {"learning_rate": optax.warmup_cosine_decay_schedule(0, 0.2, 500, 90_000)}),
                (A, 1, {"learning_rate": 0.01, "matrix": np.eye(10) + np.tri(10) / 10}),
                (SMALL, 1, {"learning_rate": pulse, "start": 0}),
            ]
        ),
    ],
)
def test_it_equals_sgd_curve_to_a_thousandth(problem, batch_size, options):
    tx = (op.asgd if "start" in options else op.sgd)(**options)
    found = op.forecast(problem, tx, steps=STEPS, batch_size=batch_size)
    matrices = problem.hessian, problem.gradient_covariance, problem.init - problem.optimum
    curve = op.theory.sgd_curve(*matrices, steps=STEPS, batch_size=batch_size, **options)
    assert found.exact
    np.testing.assert_array_equal(found.t, STEPS * batch_size)
    for name in ("squared_error", "variance", "excess_risk"):
        np.testing.assert_allclose(getattr(found, name), getattr(curve, name), 1e-3, 1e-14)


@slow
@pytest.mark.parametrize(("period", "steps"), [(2, 300), (7, 1000), (1000, 150_300)])
def test_no_leap_passes_over_a_pulse_that_recurs(period, steps):
    def gain(count):
        return jnp.where(count % period == 0, 0.25, 0.001)

    matrices = SMALL.hessian, SMALL.gradient_covariance, -np.ones(2)
    curve = op.theory.sgd_curve(*matrices, learning_rate=gain, steps=[steps])
    found = errors_of(dynamics_of(SMALL, optax.sgd(gain), 1), [steps])
    np.testing.assert_allclose(found.squared_error, curve.squared_error, rtol=1e-3)


LATE = 10**6
PULSES = {
    "comparisons": lambda t: (t >= LATE - 60) & (t < LATE - 10),
    "distance": lambda t: jnp.abs(t - (LATE - 35)) < 25,
    "one step": lambda t: t == LATE - 3,
    "remainder": lambda t: t % (LATE - 60) < 50,
    "bump": lambda t: jnp.exp(-(((t - (LATE - 35)) / 10) ** 2)),
    "knots": lambda t: jnp.interp(t, LATE - jnp.array([60, 35, 10]), jnp.array([0.0, 1.0, 0.0])),
}


def mean_by_single_steps(gains):
    """E(w − 1)² on the mean of N(1, 1), from w = 0."""
    error = 1.0
    for gain in gains.tolist():
        error = (1 - gain) ** 2 * error + gain**2
    return error


@pytest.mark.parametrize(
    "name", ["comparisons", *(pytest.param(name, marks=slow) for name in list(PULSES)[1:])]
)
def test_no_leap_passes_over_a_lone_late_pulse(name):
    def gain(count):
        return 0.002 + 0.7 * PULSES[name](count)

    expected = mean_by_single_steps(np.asarray(gain(jnp.arange(LATE)), float))
    found = errors_of(dynamics_of(op.problems.gaussian_mean(), optax.sgd(gain)), [LATE])
    assert expected > 50 * 0.002 / 2  # times the error with no pulse
    assert found.squared_error[0] == pytest.approx(expected, rel=1e-3)


@slow
def test_a_pulse_on_a_counter_that_is_a_float_is_seen():
    def update(gradient, time, params=None):
        return -(0.002 + 0.7 * PULSES["comparisons"](time)) * gradient, time + 1

    tx = optax.GradientTransformation(lambda _: jnp.zeros(()), update)
    expected = mean_by_single_steps(0.002 + 0.7 * PULSES["comparisons"](np.arange(LATE)))
    found = op.forecast(op.problems.gaussian_mean(), tx, steps=[LATE])
    assert found.squared_error[0] == pytest.approx(expected, rel=1e-3)


@slow
def test_a_counter_that_restarts_late_is_not_leapt_over():
    def update(gradient, count, params=None):
        return -gradient / (count + 1), jnp.where(count == 300_000, 0, count + 1)

    tx = optax.GradientTransformation(lambda _: jnp.zeros((), int), update)
    with pytest.raises(op.InputError, match="leave their cycle at step 300,000"):
        op.forecast(op.problems.gaussian_mean(), tx, steps=400_000)


def two_point_extrapolation():
    """A transform that a user wrote: step along twice this gradient less the one before."""

    def update(gradient, previous, params=None):
        return jax.tree.map(lambda g, p: -0.1 * (2 * g - p), gradient, previous), gradient

    return optax.GradientTransformation(optax.tree.zeros_like, update)


@pytest.mark.parametrize(
    "tx",
    [
        optax.lookahead(optax.sgd(0.1, momentum=0.5), 2, 0.5),
        pytest.param(two_point_extrapolation(), marks=slow),
        pytest.param(optax.MultiSteps(op.averaged(optax.sgd(0.2)), 2), marks=slow),
        pytest.param(optax.contrib.schedule_free_sgd(0.2, warmup_steps=2), marks=slow),
    ],
    ids=["lookahead", "user's", "MultiSteps", "schedule-free"],
)
def test_it_is_the_mean_over_every_sequence_of_rows(tx, x64):
    x, y = np.array([[1.0, 0.5], [-1.0, 2.0], [0.3, 1.0]]), np.array([1.0, -2.0, 0.5])
    problem = op.problems.from_data((x, y), fit_intercept=False, l2=0.1)

    def run(rows):
        w = jnp.zeros(2)
        is_pair = "lookahead" in tx.init.__qualname__
        params = optax.LookaheadParams.init_synced(w) if is_pair else w
        state = tx.init(params)
        for a, b in zip(*rows, strict=True):
            w = params.fast if is_pair else params
            updates, state = tx.update((w @ a - b) * a + 0.1 * w, state, params)
            params = optax.apply_updates(params, updates)
        if isinstance(state, optax.MultiStepsState):
            return op.averaged_params(state)
        if isinstance(state, optax.contrib.ScheduleFreeState):
            return optax.contrib.schedule_free_eval_params(state, params)
        return params.slow if is_pair else params

    every = np.array(list(itertools.product(range(3), repeat=5)))
    u = np.asarray(jax.jit(jax.vmap(run))((x[every], y[every]))) - problem.optimum
    found = op.forecast(problem, tx, steps=[5])
    assert found.exact
    assert found.squared_bias[0] == pytest.approx(np.sum(u.mean(0) ** 2), rel=1e-6)
    assert found.variance[0] == pytest.approx(u.var(0).sum(), rel=1e-6)
    assert found.excess_risk[0] == pytest.approx(np.mean(np.sum(u @ problem.hessian * u, 1)) / 2)


@slow
@pytest.mark.parametrize("columns", [3, 25])
def test_a_named_loss_and_your_own_give_one_forecast(columns):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, columns)), rng.exponential(size=200)
    named = op.problems.from_data((x, y), fit_intercept=False)
    own = op.problems.from_data(
        (x, y), loss=lambda p, z: (p["w"] @ z[0] - z[1]) ** 2 / 2, init={"w": np.zeros(columns)}
    )
    tx = optax.sgd(0.1 / columns, momentum=0.5)
    # Without the look ahead, which takes long where the rows are only sampled.
    each = [dynamics_of(problem, tx, 1) for problem in (named, own)]
    exact, other = (errors_of(dynamics, [3, 30, 100]) for dynamics in each)
    assert [dynamics.recursion.exact for dynamics in each] == [True, columns == 3]
    np.testing.assert_allclose(
        other.squared_error, exact.squared_error, 1e-4 if columns == 3 else 0.05
    )


@slow
def test_a_schedule_free_variance_is_not_lost_in_rounding():
    found = op.forecast(A, optax.contrib.schedule_free_sgd(0.1), steps=[10**6, 10**8, 2 * 10**9])
    np.testing.assert_allclose(found.t * found.squared_error, found.limit, rtol=2e-3)


def sgd_row(gain, power):
    row = op.theory.sgd_limit(A.hessian, A.gradient_covariance, gain=gain, power=power)
    limit = None if row.covariance is None else np.trace(row.covariance)
    return op.sgd(op.gains.power_law(gain, power=power, t0=50)), row.rate, limit


@slow
@pytest.mark.parametrize(
    ("tx", "rate", "limit"),
    [
        sgd_row(10, 1),
        sgd_row(5.5, 1),  # still 9% short of its limit at step 2³¹
        sgd_row(3, 1),
        sgd_row(0.3, 0.6),
        sgd_row(0.3, 1.5),
        (op.asgd(op.gains.power_law(0.3, power=0.6)), 1, A.efficient_limit),
        (op.asgd(schedule_x(), decay=2), 1, 1.8 * A.efficient_limit),
        (optax.contrib.schedule_free_sgd(0.002), 1, A.efficient_limit * 100 / 19),
        (op.averaged(optax.adam(op.gains.power_law(0.1, power=0.6))), 1, A.efficient_limit),
    ],
)
def test_it_finds_limits_that_it_was_never_told(tx, rate, limit):
    found = op.forecast(A, tx, steps=[1000])
    assert found.rate == pytest.approx(rate, abs=0.005)
    assert limit is None or found.limit == pytest.approx(limit, rel=0.02)


@slow
@pytest.mark.parametrize(
    "tx",
    [
        op.sgd(op.gains.inverse_time(5, t0=50)),  # log(t)/t
        op.asgd(op.gains.power_law(0.3, power=0.9)),  # a transient that outlasts optax's counter
        op.asgd(op.gains.power_law(1e-8, power=0.6)),  # it has not begun to move
    ],
)
def test_a_curve_that_has_not_settled_has_no_limit(tx):
    found = op.forecast(A, tx, steps=100)
    assert (found.rate, found.limit) == (None, None)
    assert "no power of t" in repr(found)


@settings(max_examples=10)
@given(st.floats(0.01, 0.9), st.floats(0, 1), st.floats(0, 0.9), st.integers(2, 3000))
def test_leaps_reach_what_single_steps_do(gain, power, feedback, steps):
    def effect(now, time):
        eta = gain * (1 + time / 10) ** -power
        noise = eta**2 + feedback * eta * now.covariance
        change = StateMoments(-eta * now.mean, eta * (eta - 2) * now.covariance + noise, now.reals)
        return Effect(change, Slope(np.array([[1 - eta]]), np.zeros((0, 0))))

    now = first = StateMoments(np.ones(1), np.zeros((1, 1)), np.zeros(0))
    for time in range(steps):
        now = now.plus(effect(now, time).change)
    leaper = Leaper(effect, lambda *_: True, first, np.zeros(1), 1e-18, tolerance=7e-4)
    assert sum(1 for _ in leaper.strides(steps)) < 300
    error = now.mean**2 + now.covariance
    assert leaper.now.mean**2 + leaper.now.covariance == pytest.approx(error, rel=1e-3)


@slow
def test_a_vector_spectrum_needs_no_matrix():
    h = np.arange(1.0, 100_001) ** -1.5
    tracemalloc.start()
    curve = op.theory.sgd_curve(h, h, -np.ones(len(h)), learning_rate=0.1, steps=[3])
    problem = op.problems.gaussian_regression(h[:3000])
    found = op.forecast(problem, optax.sgd(0.1), steps=[3])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert curve.squared_bias[0] == pytest.approx(np.sum((1 - 0.1 * h) ** 6))
    assert found.squared_bias[0] == pytest.approx(np.sum((1 - 0.1 * h[:3000]) ** 6))
    assert peak < 8 * 3000**2


def test_it_prints_plots_and_keeps_the_order_of_the_steps():
    rows = np.ones((2, 1)), np.array([1.0, 5.0])  # their variance is 4
    problem = op.problems.from_data(rows, fit_intercept=False, name="<b>$\\bad{")
    tx = op.sgd(op.gains.inverse_time())
    found = op.forecast(problem, op.Method(tx), steps=[2**31 - 1, 10, 1e4], batch_size=2)
    np.testing.assert_allclose(found.squared_error, 4 / found.t, rtol=1e-3)  # the sample mean
    assert found.t.tolist() == [2**32 - 2, 20, 20_000]
    assert "/t: 1.00 times the efficient limit" in repr(found)
    assert "<b>" not in found._repr_html_()
    ax = found.plot()
    ax.figure.savefig(io.BytesIO())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 4 / np.sort(found.t), rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "whole number"),
        ({"steps": []}, "empty"),
        ({"steps": 2**31}, "at most"),
        ({"steps": range(1, 10**9)}, "at most"),
        ({"steps": None}, "steps or examples"),
        ({"examples": 10}, "not both"),
        ({"steps": None, "examples": 3, "batch_size": 4}, "less than one batch"),
        ({"method": "adam"}, "Unknown method"),
        ({"batch_size": 0.5}, "batch_size"),
        ({"method": optax.adam}, "call it first"),
        ({"method": op.Method(optax.sgd(0.1), warm_start=10)}, "warm start"),
        ({"method": op.Method(op.asgd(0.1), estimate=lambda w, state: w)}, "order"),
        ({"method": optax.sgd(1.0), "steps": 1000}, "unstable"),
        ({"problem": (1, 2)}, "from_data"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(op.InputError, match=message):
        op.forecast(**{"problem": SMALL, "method": optax.sgd(0.1), "steps": 10} | arguments)


@slow
def test_the_edge_of_stability_is_where_theory_has_it():
    problem = op.problems.gaussian_regression(np.ones(3))  # stable below 2/(d + 2)
    assert op.forecast(problem, optax.sgd(0.39), steps=10).limit == pytest.approx(23.4, rel=0.01)
    with pytest.raises(op.InputError, match="unstable"):
        op.forecast(problem, optax.sgd(0.41), steps=10)
    warming = op.forecast(problem, optax.sgd(optax.linear_schedule(0, 1.0, 1000)), steps=100)
    assert not warming.stable
    assert "unstable" in repr(warming)


@pytest.mark.parametrize("share", [1.001, pytest.param(0.999, marks=slow)])
@pytest.mark.parametrize("eigenvectors", [None, pytest.param("random", marks=slow)])
def test_a_gain_just_beyond_the_edge_is_not_called_stable(share, eigenvectors):
    h = np.array([1.0, 0.5, 0.1])  # at the edge, Σ ηh/(2 − 2ηh) = 1
    edge = scipy.optimize.brentq(lambda eta: np.sum(eta * h / (2 - 2 * eta * h)) - 1, 0, 0.99)
    problem = op.problems.gaussian_regression(h, eigenvectors=eigenvectors)
    assert op.forecast(problem, optax.sgd(share * edge), steps=[2]).stable == (share < 1)


def _looped(kind, w, x):
    def add(total, pair):
        return total + (pair[0] - pair[1]) ** 2 / 2, None

    if kind == "scan":
        return jax.lax.scan(add, 0.0, (w, x))[0]
    if kind == "fori_loop":
        return jax.lax.fori_loop(0, 2, lambda i, total: add(total, (w[i], x[i]))[0], 0.0)
    return jax.checkpoint(lambda w: jnp.sum((w - x) ** 2) / 2)(w)


@slow
@pytest.mark.parametrize("kind", ["scan", "fori_loop", "checkpoint"])
def test_a_loss_may_hold_loops(kind):
    rows = np.random.default_rng(0).normal(size=(500, 2))
    problem = op.problems.from_data(rows, loss=functools.partial(_looped, kind), init=np.zeros(2))
    found = op.forecast(problem, optax.sgd(0.1), steps=[1000])
    assert found.squared_error[0] == pytest.approx(rows.var(0).sum() * 0.1 / 1.9, rel=0.01)
