"""A sampled step is differentiated a few points at a time, and must count each point once."""

import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.forecasts.recursions import sampled
from onepass_jax.problems.problem import require_problem
from onepass_jax.theory.precision import float64_on_cpu


def test_a_step_in_uneven_parts_has_the_slope_and_the_noise_of_sgd(monkeypatch):
    monkeypatch.setattr(sampled, "_IN_CACHE", 1)
    monkeypatch.setattr(sampled, "_FEWEST_POINTS", 37)
    rng, gain = np.random.default_rng(0), 0.125
    X, y = rng.normal(size=(301, 3)) * [1, 2, 0.5], rng.normal(size=301)
    optimum = np.linalg.lstsq(X, y, rcond=None)[0]
    problem = op.problems.from_data(
        (X, y), loss=lambda w, row: (row[0] @ w - row[1]) ** 2 / 2, init=optimum
    )
    # A bound that is never reached leaves SGD as it is, but calls for the sampled recursion.
    method = op.Method(optax.chain(optax.clip_by_global_norm(1e6), optax.sgd(gain)))
    dynamics = MethodTracer(require_problem(problem, "forecast")).dynamics(method, 1).tried_out()
    assert isinstance(dynamics.recursion, sampled.SampledBatches)
    start = dynamics.starts[0]
    with float64_on_cpu():
        found = dynamics.recursion.step_at(start, start.clock)(start.moments)
    gradients = X * (X @ optimum - y)[:, None]
    assert found.jacobian == pytest.approx(np.eye(3) - gain * X.T @ X / len(X), abs=1e-6)
    assert found.noise == pytest.approx(gain**2 * gradients.T @ gradients / len(X), abs=1e-6)
