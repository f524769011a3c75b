import contextlib
import errno
import os
import stat
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from onepass_jax import InputError
from onepass_jax.core.files import atomic_write, discard_drafts, load_archive, save_archive


@pytest.fixture
def archive(tmp_path):
    path = tmp_path / "thing.bin"
    save_archive(path, kind="model", version=2, metadata={"é": 1}, arrays={"w": np.arange(500.0)})
    return path


WRITER = """
import sys
from onepass_jax.core.files import atomic_write
with atomic_write(sys.argv[1]) as file:
    print(flush=True)
    sys.stdin.read()
"""


def test_a_save_clears_the_draft_of_a_killed_writer_and_not_of_a_live_one(archive):
    command, pipe = [sys.executable, "-c", WRITER, archive], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        (draft,) = archive.parent.glob("*.part")
        with atomic_write(archive) as file:
            discard_drafts(archive)  # nor is this one's own draft taken
            file.write(b"new")
        assert (draft.exists(), archive.read_bytes()) == (True, b"new")
        writer.kill()
    with atomic_write(archive):
        pass
    assert list(archive.parent.iterdir()) == [archive]


def test_round_trip(archive):
    version, metadata, arrays = load_archive(archive, kind="model", newest_version=3)
    assert (version, metadata, list(arrays)) == (2, {"é": 1}, ["w"])
    np.testing.assert_array_equal(arrays["w"], np.arange(500.0))


def test_other_kinds_and_newer_versions_are_refused(archive):
    with pytest.raises(InputError, match="holds a model, not a study"):
        load_archive(archive, kind="study", newest_version=2)
    with pytest.raises(InputError, match="Upgrade"):
        load_archive(archive, kind="model", newest_version=1)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-40], lambda b: b[:2000] + b"!" + b[2001:]]
)
def test_damaged_archive_is_refused(archive, damage):
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        load_archive(archive, kind="model", newest_version=2)


def test_pickled_member_is_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", header=np.array([{}], dtype=object))
    with pytest.raises(InputError, match="pickle"):
        load_archive(tmp_path / "pickled.npz", kind="model", newest_version=1)


def test_interrupted_write_keeps_the_old_file(archive):
    def interrupted():
        with atomic_write(archive) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    before = archive.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert archive.read_bytes() == before
    assert list(archive.parent.iterdir()) == [archive]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # NumPy remarks on some of the damaged headers
def test_every_flipped_bit_is_refused_or_harmless(tmp_path):
    path = tmp_path / "thing.bin"
    # w is longer than zipfile reads ahead, so that a smaller shape stops before its checksum.
    arrays = {"w": np.arange(700.0), "b": np.arange(3)}
    save_archive(path, kind="model", version=1, metadata={"a": 1}, arrays=arrays)
    whole = path.read_bytes()
    numbers = whole.index(arrays["w"].tobytes())
    refused = 0
    for at in [*range(numbers + 1), *range(numbers + 8 * 700, len(whole))]:
        for bit in range(8):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            try:
                found = load_archive(path, kind="model", newest_version=1)
            except InputError:
                refused += 1
            else:
                assert found[:2] == (1, {"a": 1})
                assert {name: x.tolist() for name, x in found.arrays.items()} == {
                    name: x.tolist() for name, x in arrays.items()
                }
    assert refused > 8 * 3 * 128  # at least the three arrays' headers


def test_an_archive_that_numpy_2_0_wrote_opens(archive, tmp_path):
    with np.load(archive) as members, zipfile.ZipFile(tmp_path / "old", "w") as old:
        for name, array in {**members, "allow_pickle": np.array(False)}.items():
            with old.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    assert list(load_archive(tmp_path / "old", kind="model", newest_version=2).arrays) == ["w"]


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_replaced_file_keeps_its_mode(archive, mode):
    archive.chmod(mode)
    with atomic_write(archive) as file:
        assert not stat.S_IMODE(os.fstat(file.fileno()).st_mode) & ~mode
        file.write(b"new")
    assert (archive.read_bytes(), stat.S_IMODE(archive.stat().st_mode)) == (b"new", mode)


def test_a_pipe_is_not_replaced(tmp_path, onepass):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    for name in ("pipe", "link"):
        with pytest.raises(InputError, match="regular file"), atomic_write(tmp_path / name):
            pass
    before_any_work = onepass("fit", tmp_path / "absent.csv", "--model", tmp_path / "pipe")
    assert (before_any_work.status, "regular file" in before_any_work.stderr) == (2, True)
    assert (tmp_path / "pipe").is_fifo()


def test_a_failed_write_names_the_file_and_keeps_the_old_one(archive, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = archive.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*thing\.bin'"), atomic_write(archive):
        pass
    assert archive.read_bytes() == before
    assert list(archive.parent.iterdir()) == [archive]


def test_an_interrupt_as_a_member_is_opened_stays_an_interrupt(archive, monkeypatch):
    before, open_member, members = archive.read_bytes(), zipfile.ZipFile.open, []

    def interrupted(self, *arguments, **options):
        members.append((open_member(self, *arguments, **options), self))
        raise KeyboardInterrupt

    monkeypatch.setattr(zipfile.ZipFile, "open", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save_archive(archive, kind="model", version=2, metadata={}, arrays={})
    assert archive.read_bytes() == before
    assert list(archive.parent.iterdir()) == [archive]
    for each in members[0]:  # or they complain during a later test, when they are collected
        with contextlib.suppress(ValueError):
            each.close()
