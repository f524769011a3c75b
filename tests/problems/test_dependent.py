"""Markov chains and shuffled passes: their examples, and their long-run covariance."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import onepass_jax as op
from onepass_jax import problems, theory
from onepass_jax.problems.sources import sequences

MEAN = {"loss": lambda w, x: (w - x) ** 2 / 2, "init": 0.0}
take = jax.jit(sequences.take, static_argnums=2)


def autoregression(rho, start=jax.random.normal, **more):
    def transition(key, x):
        return x, rho * x + np.sqrt(1 - rho**2) * jax.random.normal(key)

    return op.Problem(**MEAN, start=start, transition=transition, **more)


def stream(problem, runs, *counts):
    state, parts = sequences.begin(problem.source.sequence, jax.random.key(0), jnp.arange(runs)), []
    for count in counts:
        examples, state = take(problem.source.sequence, state, count)
        parts.append(np.asarray(examples))
    return np.concatenate(parts, axis=-2)


def numbered_rows(count, sampling):
    return problems.from_data(np.arange(float(count)), **MEAN, sampling=sampling, optimum="unknown")


@pytest.mark.parametrize(
    "rho",
    [0.5, pytest.param(0.99, marks=pytest.mark.slow), pytest.param(-0.9, marks=pytest.mark.slow)],
)
def test_g_is_the_long_run_covariance_even_from_a_far_start(rho):
    problem = autoregression(rho, lambda key: 50, samples=2**17)
    truth, limit = problem.truth(), (1 + rho) / (1 - rho)
    assert truth.limit_stderr < 0.06
    assert problem.efficient_limit == pytest.approx(limit, rel=4.5 * truth.limit_stderr)
    assert abs(problem.optimum) < 4.5 * np.sqrt(limit / truth.optimum_samples)


def test_the_long_run_covariance_of_td_is_the_sum_over_lags():
    p, rewards = np.array([[0.9, 0.1, 0], [0, 0.8, 0.2], [0.3, 0, 0.7]]), np.array([1.0, 0, -2])
    features = np.array([[1.0, 0], [1, 1], [1, 3]])
    problem = problems.temporal_difference(p, rewards, features=features, trajectory=True)
    values, pairs = features @ problem.optimum, list(itertools.product(range(3), repeat=2))
    h = np.array([(values[i] - rewards[i] - 0.8 * values[j]) * features[i] for i, j in pairs])
    between = np.array([[(j == k) * p[k, m] for k, m in pairs] for _, j in pairs])
    chance = np.linalg.matrix_power(between, 500)[0]
    lags = [(h.T * chance) @ np.linalg.matrix_power(between, lag) @ h for lag in range(300)]
    np.testing.assert_allclose(problem.gradient_covariance, sum(lags) + sum(lags[1:]).T)


@pytest.mark.slow
def test_a_chain_is_the_same_however_it_is_cut_and_each_run_has_its_own():
    problem = problems.autoregressive_mean(0.9, mean=0.0)
    x = stream(problem, 4096, 3, 3)[0]
    np.testing.assert_allclose(x, stream(problem, 4096, 6)[0], atol=1e-5)
    expected = scipy.linalg.toeplitz(0.9 ** np.arange(6))
    np.testing.assert_allclose(np.cov(x), expected, atol=5 * np.sqrt(2 / 4096))


@pytest.mark.parametrize(
    "sampling", ["reshuffle", pytest.param("shuffle-once", marks=pytest.mark.slow)]
)
def test_each_pass_has_every_row_once(sampling):
    passes = stream(numbered_rows(37, sampling), 16, *[10] * 12)[:111].reshape(3, 37, 16)
    assert (np.sort(passes, axis=1) == np.arange(37)[:, None]).all()
    orders = np.unique(passes.swapaxes(1, 2).reshape(-1, 37), axis=0)
    assert len(orders) == (48 if sampling == "reshuffle" else 16)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 5, 1000])
def test_every_order_is_as_likely(rows):
    runs, x = 20_000, stream(numbered_rows(rows, "reshuffle"), 20_000, rows)
    if rows == 1:
        assert not x.any()
    elif rows <= 5:
        counts = np.unique(x, axis=1, return_counts=True)[1]
        assert len(counts) == len(list(itertools.permutations(range(rows))))
        assert scipy.stats.chisquare(counts).pvalue > 1e-5
    else:
        t = np.array([2, 32, 500, 999])
        variances = np.cumsum(x - (rows - 1) / 2, axis=0, dtype=float)[t - 1].var(axis=1)
        expected = t * (rows**2 - 1) / 12 * theory.shuffle_inflation(rows, t)
        np.testing.assert_allclose(variances, expected, 5 * np.sqrt(2 / runs))


def test_inflations_against_brute_force():
    for rho, t in itertools.product([-0.8, 0, 0.99], [1, 2, 7, 200]):
        total = scipy.linalg.toeplitz(float(rho) ** np.arange(t)).sum()
        assert theory.correlation_inflation(rho, t) == pytest.approx(total / t)
    assert theory.correlation_inflation(-0.5) == pytest.approx(1 / 3)
    rows, t = np.array([0.0, 1, 3, 8]), np.arange(1, 13)
    means = np.cumsum(np.tile(list(itertools.permutations(rows)), 3), axis=1) / t
    expected = t * means.var(axis=0) / rows.var()
    np.testing.assert_allclose(theory.shuffle_inflation(4, t), expected, atol=1e-12)


def test_a_chain_that_ignores_its_keys_is_warned_of():
    with pytest.warns(op.OnePassWarning, match="ignore their keys"):
        op.Problem(**MEAN, start=lambda key: 0.0, transition=lambda key, x: (x, -x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: op.Problem(**MEAN, start=jax.random.normal), "both start= and transition="),
        (lambda: autoregression(0.5, sample=jax.random.normal), "in one way"),
        (lambda: op.Problem(**MEAN, start=jax.random.normal, transition=lambda k, x: x), "a pair"),
        (lambda: autoregression(0.5).sample(jax.random.key(0)), "none is drawn by itself"),
        (lambda: problems.autoregressive_mean(1.0), "between -1 and 1"),
        (lambda: numbered_rows(3, "shuffle"), "shuffle-once"),
        (lambda: theory.shuffle_inflation(10, 0.5), "whole numbers"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(op.InputError, match=message):
        call()
