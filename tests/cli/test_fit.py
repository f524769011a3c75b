import bz2
import gzip
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import onepass_jax as op

COMMAND = [sys.executable, "-m", "onepass_jax", "fit"]
ROWS = b"".join(b"%d 1:%d 2:1\n" % (row % 2, row % 2 + row % 3) for row in range(600))


@pytest.fixture
def train(tmp_path):
    (tmp_path / "train.svm").write_bytes(ROWS)
    return tmp_path / "train.svm"


def test_a9a_reaches_the_known_optimum(onepass, data_dir):
    files = [data_dir / "a9a/a9a.bz2", "--test", data_dir / "a9a/a9a.t.bz2"]
    report = json.loads(onepass("fit", *files, "--method", "batch", "--l2", 1e-4, "--json").stdout)
    assert (report["examples"], report["features"]) == (32_561, 123)
    assert report["test_loss"] == pytest.approx(0.323835, abs=1e-5)
    assert report["test_error"] == pytest.approx(0.1502, abs=1e-4)


def test_a_table_with_text_and_missing_cells(onepass, data_dir, tmp_path):
    housing = data_dir / "california_housing/housing.csv.gz"
    arguments = ["fit", housing, "--target", "Median House Value", "--model", tmp_path / "model"]
    refused = onepass(*arguments)
    assert (refused.status, "--loss squared" in refused.stderr) == (2, True)
    status, stdout, stderr = onepass(*arguments, "--loss", "squared", "--scale", "standard")
    assert status == 0
    assert "left out 207 of 20,640 rows" in stderr
    assert stdout.split()[:6] == [
        "examples",
        "20,433",
        "features",
        "12",
        "target",
        "median_house_value",
    ]
    assert len(onepass("predict", tmp_path / "model", housing).stdout.splitlines()) == 20_640


def test_options_reach_the_fit(onepass, train, tmp_path):
    options = "--method sgd --loss hinge --l2 0.01 --epochs 2 --seed 3 --eta0 0.1 --no-intercept"
    onepass("fit", train, *options.split(), "--index-base", 0, "--model", tmp_path / "model")
    X, y = op.data.read_libsvm(train, index_base=0)
    expected = op.fit(
        X, y, method="sgd", loss="hinge", l2=0.01, epochs=2, seed=3, eta0=0.1, fit_intercept=False
    )
    np.testing.assert_array_equal(op.LinearModel.load(tmp_path / "model").coef, expected.coef)
    report = onepass("fit", train, "--method", "asgd", "--classes", "0, 1,2", "--json").stdout
    assert json.loads(report)["classes"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS + b"1 2:x\n", "line 601: the value"),
        (bz2.compress(ROWS)[:-10], "is truncated"),
        (b"", "line 1: the file is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary file"),
        (b"1 1:1\n1 2:1\n", "only one class"),
    ],
    ids=["malformed", "truncated", "empty", "binary", "one class"],
)
def test_bad_input_leaves_the_old_model(onepass, train, tmp_path, content, message):
    train.write_bytes(content)
    (tmp_path / "model").write_text("old")
    status, stdout, stderr = onepass("fit", train, "--model", tmp_path / "model")
    assert (status, stdout) == (2, "")
    assert str(train) in stderr
    assert message in stderr
    assert (tmp_path / "model").read_text() == "old"


def test_divergence_has_status_1(onepass, train):
    options = ["--loss", "squared", "--method", "sgd", "--eta0", 100, "--l2", 0]
    assert onepass("fit", train, *options).status == 1


@pytest.mark.parametrize(
    ("flag", "needed"), [("--level", "--intervals"), ("--checkpoint-seconds", "--checkpoint")]
)
def test_a_flag_that_would_do_nothing_is_refused(onepass, train, flag, needed):
    status, _, stderr = onepass("fit", train, flag, 0.9)
    assert status == 2
    assert f"Add {needed}" in stderr


def test_the_model_must_have_a_place_of_its_own(onepass, train, tmp_path):
    assert "would overwrite" in onepass("fit", train, "--model", train).stderr
    assert "folder that exists" in onepass("fit", train, "--model", tmp_path / "no/model").stderr
    assert train.read_bytes() == ROWS


@pytest.mark.slow
def test_a_compressed_pipe_and_no_jax():
    script = "import atexit, sys; atexit.register(lambda: print('jax' in sys.modules)); "
    script += "from onepass_jax.cli.app import main; main(['fit', '-', '--method=asgd', '--json'])"
    done = subprocess.run(
        [sys.executable, "-c", script], input=gzip.compress(ROWS), capture_output=True, check=True
    )
    report, imported_jax = done.stdout.splitlines()
    assert (json.loads(report)["examples"], imported_jax) == (600, b"False")


@pytest.mark.slow
def test_an_interrupt_in_mid_stream_leaves_the_old_model(tmp_path):
    (tmp_path / "model").write_text("old")
    command = [*COMMAND, "-", "--method=asgd", "--memory=4", "--model", tmp_path / "model"]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        process.stdin.write(ROWS * 1500)  # returns once nearly all is read; the pipe stays open
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_model_is_saved_before_the_test_file_is_read(onepass, train, tmp_path):
    test, model = tmp_path / "test.svm", tmp_path / "model"
    command = ["fit", train, "--method=batch", "--test", test, "--json"]
    assert "Cannot read" in onepass(*command, "--model", model).stderr
    assert not model.exists()  # a wrong path is told before the fit

    test.write_bytes(ROWS + b"1 2:x\n")
    status, stdout, stderr = onepass(*command, "--model", model)
    assert (status, stdout) == (2, "")
    assert "line 601" in stderr
    assert f"saved in {model}" in stderr
    assert op.LinearModel.load(model).examples == 600

    test.write_bytes(b"1 1:3\n0 1:2 2:1\n0 2:1\n")
    during, after = (
        json.loads(onepass(*command, *more).stdout) for more in ([], ["--model", model])
    )
    assert after | {"seconds": 0} == during | {"seconds": 0}
    assert op.LinearModel.load(model).history[-1].test_loss == during["test_loss"] > 0


def test_a_checkpoint_that_holds_test_scores_is_resumed(onepass, train, tmp_path):
    model = op.fit(train, method="asgd", test=train, checkpoint=tmp_path / "saved")
    options = ["--method=asgd", "--test", train, "--checkpoint", tmp_path / "saved", "--json"]
    report = json.loads(onepass("fit", train, *options).stdout)
    assert report["test_loss"] == model.history[-1].test_loss


def test_a_terminal_gets_no_escapes_and_a_pipe_the_labels_whole(onepass, tmp_path, monkeypatch):
    table, model = tmp_path / "table.csv", tmp_path / "model"
    table.write_text("x,y\x1b[2J\n0,a\x1b[31m\n1,b\n")
    report = onepass("fit", table, "--method=batch", "--model", model).stdout
    assert "\x1b" not in report
    assert r"y\x1b[2J" in report
    assert onepass("predict", model, table).stdout == "a\x1b[31m\nb\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert onepass("predict", model, table).stdout == "a\\x1b[31m\nb\n"


def test_it_begins_by_saying_what_was_read(onepass, train, tmp_path):
    train.write_text("age,city,visits\n1,a,0\n2,b,1\n3,c,2\n4,a,3\n,a,1\n")
    options = ["--method=batch", "--reference", "city=b", "--model", tmp_path / "model"]
    said = onepass("fit", train, *options).stderr.split("\n\n")[0]
    assert said.splitlines() == [
        "target   visits (the last column, as none was named): 4 classes: 0, 1, 2, 3. If these are "
        "counts, use --loss poisson",
        "numeric  age",
        "text     city (3 levels)",
        "rows     4 kept, 1 dropped for missing cells",
    ]
    model = op.LinearModel.load(tmp_path / "model")
    assert (str(model.schema), model.feature_names) == (said, ["age", "city=a", "city=c"])
    said = onepass("fit", train, "--method=batch", "--target=visits", "--loss=poisson").stderr
    assert said.startswith("target   visits: numbers from 0 to 3\n")


def test_classes_may_be_spelled_otherwise_than_in_the_file(onepass, train):
    train.write_text("x,y\n1,no\n2,yes\n")
    report = onepass("fit", train, "--method=batch", "--classes=No,Yes", "--json").stdout
    assert json.loads(report)["classes"] == ["No", "Yes"]
