import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import onepass_jax as op
from onepass_jax.linear.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::onepass_jax.OnePassWarning")


def chunks_of(X, y, length=700):
    return [
        (X[start : start + length], y[start : start + length]) for start in range(0, len(y), length)
    ]


def assert_same(first, second):
    for name in ("coef", "intercept", "covariance", "examples", "feature_names"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))
    first, second = ([line._replace(seconds=0) for line in m.history] for m in (first, second))
    assert first == second


@pytest.fixture
def limping(monkeypatch, tmp_path):
    """Fit, with Ctrl-C after every second chunk. Also gives the chunks that were learned from."""

    def run(data, **options):
        feed, learned = Trainer.feed, []

        def interrupted(self, chunk, **keywords):
            feed(self, chunk, **keywords)
            learned.append((self.passes, self.chunks))
            if len(learned) % 2 == 0:
                raise KeyboardInterrupt

        monkeypatch.setattr(Trainer, "feed", interrupted)
        for _ in range(200):
            try:
                saving = {"checkpoint": tmp_path / "state", "checkpoint_seconds": 0}
                return op.fit(data, **saving, **options), learned
            except KeyboardInterrupt:
                pass
        raise AssertionError("resuming makes no progress")

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "features"),
    [
        ({"intervals": "plug-in"}, 9),
        ({"method": "asgd", "protocol": "bottou", "track_cost": True}, 9),
        ({"l2": 0.01}, 1500),
    ],
    ids=["narrow", "asgd", "wide"],
)
def test_resuming_after_any_chunk_gives_the_uninterrupted_model(sample, limping, options, features):
    X, y = sample(rows=6000, features=features)
    chunks = chunks_of(X if features < 10 else scipy.sparse.csr_array(X), y)
    options = options | {"epochs": 3, "memory": 0.4 if features < 10 else 0.25}
    expected = op.fit(chunks, **options)
    resumed, learned = limping(chunks, **options)
    assert_same(resumed, expected)
    assert max(map(learned.count, learned)) == 2  # only the interrupted chunk is learned again


@pytest.mark.slow
def test_a_file_whose_categories_grow_resumes(limping, tmp_path):
    rng = np.random.default_rng(0)
    lines = (f"{rng.normal():.3f},k{row // 200},{rng.integers(2)}\n" for row in range(1500))
    (tmp_path / "table.csv").write_text("x,kind,label\n" + "".join(lines))
    stream, options = op.data.Stream(tmp_path / "table.csv", memory=0.1), {"method": "asgd"}
    expected = op.fit(stream, shuffle=False, **options)
    assert expected.feature_names[-1] == "kind=k7"
    assert_same(limping(stream, shuffle=False, **options)[0], expected)


def test_a_finished_fit_can_have_more_epochs(sample, tmp_path):
    X, y = sample()
    op.fit(X, y, checkpoint=tmp_path / "state")
    (tmp_path / ".state.0123abcd.part").touch()
    assert_same(op.fit(X, y, epochs=3, checkpoint=tmp_path / "state"), op.fit(X, y, epochs=3))
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda X, y: {"l2": 0.5}, "l2=None, and this one has 0.5"),
        (lambda X, y: {"epochs": 1}, "in epoch 2"),
        (lambda X, y: {"method": "batch"}, "Leave checkpoint out"),
        (lambda X, y: {"X": chunks_of(X[:, ::-1], y)}, "other rows"),
        (lambda X, y: {"X": chunks_of(X, 1 - y)}, "other rows"),
        (lambda X, y: {"X": chunks_of(X, y)[:-1]}, "other rows"),
        (lambda X, y: {"X": chunks_of(X, y) * 2}, "other rows"),
        (lambda X, y: {"X": chunks_of(X, y + 1)}, "classes="),
    ],
)
def test_other_settings_or_rows_are_refused_and_the_file_is_kept(sample, tmp_path, other, message):
    X, y = sample()
    call = {"X": chunks_of(X, y), "epochs": 2, "checkpoint": tmp_path / "state"}
    op.fit(**call)
    before = call["checkpoint"].read_bytes()
    with pytest.raises(op.InputError, match=message):
        op.fit(**call | other(X, y))
    assert call["checkpoint"].read_bytes() == before


def test_a_damaged_file_is_refused(sample, tmp_path):
    op.fit(*sample(), checkpoint=tmp_path / "state")
    data = bytearray((tmp_path / "state").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "state").write_bytes(data)
    with pytest.raises(op.InputError, match="damaged"):
        op.fit(*sample(), checkpoint=tmp_path / "state")


def test_format_version_1_still_resumes(tmp_path):
    row = np.arange(2400)
    chunks = chunks_of(np.c_[row % 7, row % 5 / 4], row % 3 > 0, length=1200)
    saved = shutil.copy(Path(__file__).with_name("checkpoint_v1.npz"), tmp_path)  # of one chunk
    resumed = op.fit(chunks, method="asgd", checkpoint=saved)
    np.testing.assert_allclose(
        resumed.coef, [0.009830504437318617, -0.08927523776433156], rtol=1e-6
    )
    assert_same(op.fit(chunks, method="asgd", checkpoint=saved), resumed)  # saved anew


SCRIPT = """
import signal
from onepass_jax.cli.app import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
main()
"""


@pytest.mark.slow
def test_real_kills_of_the_command_lose_nothing(sample, tmp_path):
    X, y = sample(rows=15_000)
    np.savetxt(tmp_path / "train.csv", np.c_[X, y], fmt="%.4f", delimiter=",")
    command = [sys.executable, "-c", SCRIPT, "fit", tmp_path / "train.csv", "--intervals"]
    command += ["--memory", "1"]
    state = tmp_path / "state"
    resumable = [*command, "--checkpoint", state, "--checkpoint-seconds", "0"]

    def stamp():
        return state.exists() and state.stat().st_mtime_ns

    for how in (signal.SIGKILL, signal.SIGINT):
        before = stamp()
        with subprocess.Popen(resumable, stderr=subprocess.DEVNULL) as process:
            # Strike once there is progress, while the next write is under way.
            while process.poll() is None and (stamp() == before or not [*tmp_path.glob(".*.part")]):
                time.sleep(0.0002)
            process.send_signal(how)
        assert process.returncode in (-signal.SIGKILL, 130)
    subprocess.run([*resumable, "--model", tmp_path / "resumed"], check=True)
    subprocess.run([*command, "--model", tmp_path / "whole"], check=True)
    assert_same(*(op.LinearModel.load(tmp_path / name) for name in ("resumed", "whole")))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("change", [np.flipud, np.negative])
def test_a_few_rows_changed_are_refused(sample, tmp_path, form, change):
    X, y = sample()
    op.fit(form(X), y, checkpoint=tmp_path / "state")
    X[1:3] = change(X[1:3])
    with pytest.raises(op.InputError, match="other rows"):
        op.fit(form(X), y, checkpoint=tmp_path / "state")


def test_the_same_rows_in_another_layout_resume(sample, tmp_path):
    X, y = sample()
    first = op.fit(X, y, checkpoint=tmp_path / "state")
    assert_same(op.fit(np.asfortranarray(X), y, checkpoint=tmp_path / "state"), first)
