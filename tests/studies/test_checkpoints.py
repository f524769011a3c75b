import dataclasses
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import onepass_jax as op
from onepass_jax.core import files
from onepass_jax.studies.engine import draws
from tests.designs import SMALL

KEY = jax.random.key(0)
METHODS = {
    "asgd": op.inference.bootstrap(op.asgd(0.1, start=200), key=KEY, copies=2),
    "warm": op.Method(op.newton(), warm_start=20),
    "batch": "batch",
}


def run(methods=METHODS, problem=SMALL, **options):
    return op.study(
        problem, methods, **{"runs": 130, "steps": 400, "key": KEY, "forecast": False} | options
    )


def assert_same(first, second):
    np.testing.assert_equal(dataclasses.asdict(first), dataclasses.asdict(second))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(checkpoint=folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "redone"),
    [({}, set()), ({"runs": 300}, {2}), ({"steps": 800}, set()), ({"steps": 500}, {0, 1})],
    ids=["the same", "more runs", "more steps", "steps whose quarter was not recorded"],
)
def test_extending_equals_running_afresh_and_does_only_what_is_new(
    folder, more, redone, monkeypatch
):
    expected, drawn, block = run(**more), set(), draws.Draws.block

    def spy(self, index):
        drawn.update(self.run_blocks.tolist() if index == 1 else [])
        return block(self, index)

    monkeypatch.setattr(draws.Draws, "block", spy)
    assert_same(run(checkpoint=folder, **more), expected)
    assert drawn == redone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"key": jax.random.key(1)}, "another key"),
        ({"batch_size": 2}, "another batch_size"),
        ({"level": 0.9}, "another level"),
        ({"problem": op.problems.gaussian_regression([1.0, 0.6])}, "another problem"),
        ({"problem": op.problems.gaussian_regression([1.0, 0.5], noise_std=2)}, "another sampler"),
        ({"methods": ["batch"]}, "of the methods"),
        ({"methods": METHODS | {"warm": op.newton()}}, "kind of method 'warm'"),
        (
            {
                "methods": METHODS
                | {"asgd": op.inference.bootstrap(op.asgd(0.1, start=210), key=KEY, copies=2)}
            },
            "setting of the method 'asgd'",
        ),
    ],
)
def test_other_settings_are_refused_and_nothing_is_overwritten(folder, other, message):
    before = {path: path.read_bytes() for path in folder.glob("*runs-*")}
    with pytest.raises(op.InputError, match=message):
        run(checkpoint=folder, **other)
    assert {path: path.read_bytes() for path in folder.glob("*runs-*")} == before


@pytest.mark.slow
def test_a_damaged_file_is_named(folder):
    path = folder / "runs-128-255.npz"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(op.InputError, match=r"runs-128-255.npz.*damaged"):
        run(checkpoint=folder)
    path.unlink()
    assert_same(run(checkpoint=folder), run())


def test_format_version_1_still_resumes(tmp_path):
    old = Path(__file__).parents[1] / "fixtures" / "study-checkpoint-v1"
    methods = {"asgd": op.asgd(0.1), "newton": op.newton()}
    options = {"methods": methods, "problem": op.problems.gaussian_mean(), "runs": 5, "steps": 8}
    resumed = run(checkpoint=shutil.copytree(old, tmp_path / "old"), **options)
    for name, expected in run(**options).estimates.items():
        np.testing.assert_allclose(resumed.estimates[name], expected, atol=1e-5)


@pytest.mark.slow
def test_a_plain_mean_hessian_of_version_1_is_converted(tmp_path):
    problem = op.Problem(
        loss=lambda w, z: (z[:2] @ w - z[2]) ** 2 / 2,
        sample=lambda key: 1 + jax.random.normal(key, (3,)),
        init=np.zeros(2),
        optimum="unknown",
    )
    options = {"methods": {"newton": op.newton()}, "problem": problem, "runs": 5}
    expected = run(steps=40, **options).estimates["newton"]
    run(steps=10, checkpoint=tmp_path, **options)
    path, kind = tmp_path / "runs-0-127.npz", "study checkpoint"
    _, metadata, arrays = files.load_archive(path, kind=kind, newest_version=99)
    # After the parameters come the mean's weight, the mean, and the count of steps.
    arrays["0 state 2"][0, 1] = arrays["0 state 2"][1, 0]
    arrays["0 state 3"] = np.int32(0)
    files.save_archive(path, kind=kind, version=1, metadata=metadata, arrays=arrays)
    resumed = run(steps=40, checkpoint=tmp_path, **options).estimates["newton"]
    np.testing.assert_allclose(resumed, expected, atol=1e-4)


SCRIPT = """
import signal, sys, jax, onepass_jax as op
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
problem = op.problems.gaussian_regression([1.0, 0.5])
options = {"checkpoint": sys.argv[2], "checkpoint_seconds": 0} if sys.argv[2:] else {}
methods = ["asgd", "batch"]
options["forecast"] = False
result = op.study(problem, methods, runs=300, steps=2000, key=jax.random.key(0), **options)
result.save(sys.argv[1])
"""


@pytest.mark.slow
def test_real_kills_lose_nothing(tmp_path):
    folder, command = tmp_path / "checkpoint", [sys.executable, "-c", SCRIPT]
    resumable = [*command, tmp_path / "resumed", folder]

    def files():
        return {(path.name, path.stat().st_mtime_ns) for path in folder.glob("runs-*.npz")}

    for how in (signal.SIGKILL, signal.SIGINT):
        before = files()
        with subprocess.Popen(resumable, stderr=subprocess.DEVNULL) as process:
            # Strike once there is progress, while the next write is under way.
            drafts = set(folder.glob(".*.part"))
            while process.poll() is None and (
                files() == before or set(folder.glob(".*.part")) <= drafts
            ):
                time.sleep(0.0005)
            process.send_signal(how)
        assert process.returncode == -how
    subprocess.run(resumable, check=True)
    subprocess.run([*command, tmp_path / "whole"], check=True)
    assert_same(*(op.StudyResult.load(tmp_path / name) for name in ("resumed", "whole")))
