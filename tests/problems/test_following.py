"""A problem is frozen, and follows what its functions compute."""

import dataclasses
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op

slow = pytest.mark.slow
SAMPLES = 2**14
STDERR = SAMPLES**-0.5
LAM = 0.0


def ridge(w, x):
    return (w - x) ** 2 / 2 + LAM * w**2 / 2


def around_two(key):
    return 2 + jax.random.normal(key)


def test_new_and_old_problems_follow_a_global(monkeypatch):
    old = op.Problem(loss=ridge, sample=around_two, init=0.0, samples=SAMPLES)
    for lam in (0.0, 3.0):
        monkeypatch.setitem(ridge.__globals__, "LAM", lam)
        new = op.Problem(loss=ridge, sample=around_two, init=0.0, samples=SAMPLES)
        for problem in (new, old):
            assert problem.optimum == pytest.approx(2 / (1 + lam), abs=5 * STDERR)
            assert problem.hessian[0, 0] == pytest.approx(1 + lam)
    assert old.snapshot() is old.snapshot()


def edits_of(held):
    """Problems whose optimum is `held.at`, read in a different way by each."""

    def square(w, x):
        return (w - x) ** 2 / 2

    def transition(key, x):
        return x + held.at, 0.5 * x + jax.random.normal(key)

    standard = {"init": 0.0, "samples": SAMPLES}
    return {
        "sampler": lambda: op.Problem(
            loss=square, sample=lambda key: held.at + jax.random.normal(key), **standard
        ),
        "helper": lambda: op.Problem(
            loss=lambda w, x: held.helper(w, x), sample=jax.random.normal, **standard
        ),
        "jitted": lambda: op.Problem(
            loss=jax.jit(lambda w, x: square(w, x + held.at)), sample=jax.random.normal, **standard
        ),
        "array": lambda: op.Problem(
            loss=square,
            sample_block=lambda key, shape: jax.random.normal(key, shape) + jnp.sum(held.array),
            **standard,
        ),
        "bound array": lambda: op.Problem(
            direction=jax.tree_util.Partial(lambda at, w, x: w - x - jnp.sum(at), held.array),
            sample=jax.random.normal,
            **standard,
        ),
        "chain": lambda: op.Problem(
            loss=square, start=jax.random.normal, transition=transition, **standard
        ),
        "rows": lambda: op.problems.from_data(
            np.array([-1.0, 1.0]), loss=lambda w, x: square(w, x + held.at), init=0.0
        ),
    }


@slow
@pytest.mark.parametrize("kind", edits_of(None))
def test_the_truth_the_runs_and_the_forecast_follow_an_edit_together(kind):
    held, problem = types.SimpleNamespace(array=np.zeros(2)), None
    for at in (1.0, 3.0):
        held.at, held.array[0] = at, at
        held.helper = lambda w, x, at=at: (w - x - at) ** 2 / 2
        problem = problem or edits_of(held)[kind]()
        assert problem.optimum == pytest.approx(at, abs=10 * STDERR)
        options = {"steps": 100, "runs": 128, "key": jax.random.key(0)}
        runs = op.study(problem, {"it": optax.sgd(0.1)}, **options)["it"]
        assert runs.estimates.mean() == pytest.approx(at, abs=5 * runs.bias_stderr[-1, 0])
        if kind != "chain":
            assert runs.forecast.squared_bias[0] == pytest.approx((0.9 * at) ** 2, rel=0.1)


def test_a_given_optimum_cannot_follow_and_is_refused(monkeypatch):
    problem = op.Problem(loss=ridge, sample=around_two, init=0.0, optimum=2.0)
    monkeypatch.setitem(ridge.__globals__, "LAM", 1.0)
    with pytest.raises(op.InputError, match=r"loss now computes something else.*optimum"):
        op.forecast(problem, optax.sgd(0.1), steps=10)


@pytest.mark.parametrize("noise", [np.random.default_rng(0).normal, random.Random(0).random])
def test_a_sampler_that_also_draws_outside_jax_is_refused(noise):
    with pytest.raises(op.InputError, match="NumPy"):
        op.Problem(loss=ridge, sample=lambda key: around_two(key) + noise(), init=0.0)


def test_a_problem_cannot_be_changed_and_keeps_no_array_of_the_users():
    eigenvalues = np.array([1.0, 0.5])
    problem = op.problems.gaussian_regression(eigenvalues)
    eigenvalues[0] = 9
    assert problem.efficient_limit == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.name = "another"
    with pytest.raises(ValueError, match="read-only"):
        problem.init[0] = 1
