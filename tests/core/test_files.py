import numpy as np
import pytest

from onepass_jax import InputError
from onepass_jax.core.files import atomic_write, load_archive, save_archive


@pytest.fixture
def archive(tmp_path):
    path = tmp_path / "thing.bin"
    save_archive(path, kind="model", version=2, metadata={"é": 1}, arrays={"w": np.arange(500.0)})
    return path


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
