"""The number of cores changes which thread draws the examples, and nothing else."""

import threading

import jax
import numpy as np
import pytest

import onepass_jax as op
from onepass_jax.studies.engine import scheduler
from onepass_jax.studies.engine.draws import Draws


@pytest.mark.parametrize("x64", [False, True])
def test_a_spare_core_draws_the_same_examples(monkeypatch, x64):
    problem, stretch, drawers = op.problems.gaussian_mean(), Draws.stretch, []

    def watched(*arguments):
        drawers.append(threading.current_thread().name)
        return stretch(*arguments)

    def estimates(cores):
        monkeypatch.setattr(scheduler, "cores", lambda: cores)
        options = {"runs": 128, "steps": 700, "forecast": False, "control": False}
        with jax.enable_x64(x64):
            return op.study(problem, ["sgd"], key=jax.random.key(0), **options).estimates["sgd"]

    monkeypatch.setattr(Draws, "stretch", watched)
    np.testing.assert_array_equal(estimates(1), estimates(2))
    assert [name == "onepass-read" for name in drawers] == [False] * 4 + [True] * 4
