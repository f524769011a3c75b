import functools
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import onepass_jax as op
from onepass_jax.cli.fixed_costs import in_second_process

STANDARD = ["sgd", "asgd", "newton", "natural_gradient", "batch"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_with_no_arguments_every_method_reaches_its_limit(onepass, tmp_path):
    outcome = onepass("verify", "--json")
    studies = json.loads(outcome.stdout)["studies"]
    assert [s["efficient_limit"] for s in studies] == pytest.approx([40.8695, 8.4907], abs=1e-4)
    methods = [method for study in studies for method in study["methods"]]
    assert [method["method"] for method in methods] == 2 * STANDARD
    assert {method["verdict"] for method in methods} == {"pass"}
    assert outcome.status == 0
    assert (tmp_path / "onepass-verify" / "verify.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_csv_file(onepass, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2)) * [1000, 0.1]
    y = x @ [1e-3, 5] + rng.normal(size=400)
    np.savetxt("d.csv", np.c_[y, x], delimiter=",", header="price,a,b", comments="")
    design = np.c_[(x - x.mean(0)) / x.std(0), np.ones(400)]
    influence = np.linalg.pinv(design) * (y - design @ np.linalg.lstsq(design, y)[0])

    options = "--target", "price", "--steps", 600, "--runs", 60, "--out", "here/there"
    outcome = onepass("verify", "--data", "d.csv", *options, "--json")
    (study,) = json.loads(outcome.stdout)["studies"]
    assert study["efficient_limit"] == pytest.approx(400 * np.sum(influence**2))
    assert [method["method"] for method in study["methods"]] == STANDARD
    for method in study["methods"]:
        assert (method["steps"], method["diverged"], method["verdict"]) == (600, 0, "not-yet")
        assert method["measured"] == pytest.approx(method["limit"], rel=0.5)
    assert outcome.status == 1
    assert op.StudyResult.load(tmp_path / "here/there/data.npz").runs == 60


@pytest.mark.slow
def test_a_libsvm_file_with_two_labels_gets_the_log_loss(onepass, tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 2))
    (tmp_path / "d.svm").write_text("".join(f"{1 + (a > b)} 1:{a}\n" for a, b in rows))
    outcome = onepass("verify", "--data", "d.svm", "--l2", 0.01, "--steps", 300, "--runs", 10)
    assert outcome.stdout.startswith("d.svm, log loss: 10 runs")
    assert outcome.stdout.count("not-yet") == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--runs", 0], "--runs must be"),
        (["--problem", "nope"], "randhie"),
        (["--seed", -1], "--seed"),
        (["--l2", 1], "Add --data"),
        (["--data", "missing.csv"], "missing.csv"),
        (["--data", "twins.csv", "--target", "y"], "twins.csv: The Hessian H is singular"),
        (["--data", "twins.csv", "--target", "y", "--loss", "hinge"], "needs two classes"),
    ],
)
def test_bad_input_has_status_2(onepass, tmp_path, arguments, message):
    (tmp_path / "twins.csv").write_text("a,b,y\n1,1,3\n2,2,1\n4,4,2\n5,5,7\n")
    outcome = onepass("verify", *arguments)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert message in outcome.stderr


@pytest.mark.slow
def test_a_second_process_reports_only_success_and_ends_with_the_first(tmp_path, capfd):
    make_folder = functools.partial(os.mkdir, tmp_path / "made")
    for expected in True, False:  # the folder exists the second time
        with in_second_process(make_folder) as has_succeeded:
            assert has_succeeded() == expected
    with in_second_process(functools.partial(time.sleep, 10**4)):
        pass
    assert (tmp_path / "made").is_dir()
    assert capfd.readouterr() == ("", "")


def test_help_loads_neither_jax_nor_numba():
    command = [sys.executable, "-X", "importtime", "-m", "onepass_jax", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"jax", "numba", "matplotlib", "pyarrow", "scipy"}
