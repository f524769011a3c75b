"""A run's chain, or its passes, go on across blocks, checkpoints, shapes, engines and hosts."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import onepass_jax as op
from onepass_jax.studies.engine import draws
from tests.studies.engine.test_accelerator_path import assert_same_runs, run

MEAN = {"loss": lambda w, x: (w - x) ** 2 / 2, "init": 0.0}
SAMPLE_MEAN = {"mean": op.sgd(op.gains.inverse_time())}
CHAIN = op.problems.autoregressive_mean(0.99)
# Its examples are u, u + 1, u + 2 and so on, for a u in (0, 1) of each run's own.
COUNTER = op.Problem(
    **MEAN, start=jax.random.uniform, transition=lambda key, x: (x, x + 1), optimum="unknown"
)


def passes(sampling):
    rows = np.arange(150.0) / 100
    return op.problems.from_data(rows, **MEAN, sampling=sampling)


@pytest.mark.parametrize(
    ("device", "batch_size"), [("cpu", 1), pytest.param("accelerator", 3, marks=pytest.mark.slow)]
)
def test_each_run_has_one_unbroken_chain(device, batch_size):
    found = run(device, SAMPLE_MEAN, COUNTER, steps=900 // batch_size, batch_size=batch_size)
    starts = found.estimates["mean"] - 899 / 2
    assert starts.min() > -0.01
    assert starts.max() < 1.01
    assert starts.std() == pytest.approx(12**-0.5, abs=0.04)
    assert not np.allclose(starts[:128], starts[128:256], atol=0.1)


@pytest.mark.slow
def test_a_stored_chain_goes_on_from_its_state(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "fixtures/study-chain-v2", tmp_path / "a")
    expected = run("cpu", SAMPLE_MEAN, CHAIN, runs=128, steps=800)
    take, blocks = draws.Draws.stretches, []

    def spy(self, first, stop, bookmark):
        for offset, stretch in take(self, first, stop, bookmark):
            blocks.extend([offset] if stop == 800 else [])
            yield offset, stretch

    with mock.patch.object(draws.Draws, "stretches", spy):
        found = run("cpu", SAMPLE_MEAN, CHAIN, runs=128, steps=800, checkpoint=folder)
    assert_same_runs(found, expected)
    assert blocks == [400, 600]


@pytest.mark.slow
@pytest.mark.parametrize("problem", [CHAIN, passes("reshuffle")], ids=["chain", "passes"])
def test_either_shape_resumes_the_other(problem, tmp_path):
    methods = {"warm": op.Method(op.sgd(0.1), warm_start=250), "batch": "batch"}
    methods["short"] = op.Method(op.sgd(0.2), steps=300)
    run("cpu", methods, problem, runs=128, steps=600, checkpoint=tmp_path)
    run("accelerator", methods, problem, steps=1000, checkpoint=tmp_path)
    methods["short"] = op.Method(op.sgd(0.2), steps=400)  # it is behind the saved state
    found = run("cpu", methods, problem, steps=2000, checkpoint=tmp_path)
    expected = run("cpu", methods, problem, steps=2000)
    for name in methods:
        np.testing.assert_allclose(found.estimates[name], expected.estimates[name], atol=1e-4)


@pytest.mark.slow
def test_a_checkpoint_of_another_order_is_refused(tmp_path):
    run("cpu", SAMPLE_MEAN, passes("reshuffle"), runs=128, steps=10, checkpoint=tmp_path)
    with pytest.raises(op.InputError, match="another sampling"):
        run("cpu", SAMPLE_MEAN, passes("shuffle-once"), runs=128, steps=10, checkpoint=tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("compiler")
def test_a_kernel_takes_a_chain_and_a_direction():
    problem, method = op.problems.temporal_difference(trajectory=True), {"asgd": op.asgd(0.1)}
    found = run("cpu", method, problem, runs=128, engine="fused")
    assert found["asgd"].engine == "fused"
    assert_same_runs(found, run("cpu", method, problem, runs=128))


HOST = """
import sys, jax, onepass_jax as op
address, index, path = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
problem, methods = op.problems.autoregressive_mean(0.99), {"mean": op.sgd(op.gains.inverse_time())}
op.study(problem, methods, runs=390, steps=1000, key=jax.random.key(0), forecast=False).save(path)
"""


@pytest.mark.slow
def test_two_hosts_give_the_chains_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, "-c", HOST, address, i, tmp_path / "result"] for i in "01"]
    hosts = [subprocess.Popen(x, env=os.environ | {"JAX_PLATFORMS": "cpu"}) for x in commands]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert_same_runs(op.StudyResult.load(tmp_path / "result"), run("cpu", SAMPLE_MEAN, CHAIN))
