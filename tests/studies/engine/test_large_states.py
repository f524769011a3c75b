"""Runs whose state holds a large matrix are stepped one after another."""

import jax
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.studies.engine import stepping


@pytest.mark.slow
def test_one_run_after_another_gives_what_all_at_once_gives(monkeypatch):
    problem = op.problems.gaussian_regression([4.0, 1.0, 0.5], eigenvectors="random")
    calls, run_by_run = [], stepping.run_by_run
    monkeypatch.setattr(stepping, "run_by_run", lambda *x: calls.append(1) or run_by_run(*x))

    def estimates():
        steps = op.scale_by_inverse_hessian(rank=2), optax.noisy_sgd(0.1, key=0)
        method = op.averaged(optax.chain(*steps), start=5)
        options = {"runs": 4, "steps": 230, "batch_size": 2, "forecast": False, "keep_paths": 4}
        return op.study(problem, {"a": method}, key=jax.random.key(0), **options)["a"].paths

    together = estimates()
    assert not calls
    monkeypatch.setattr(stepping, "_LARGE_MATRIX", 0)
    jax.clear_caches()  # an equal method would use the program that is already compiled
    np.testing.assert_allclose(estimates(), together, atol=1e-4)
    assert calls
