import pytest


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Write text or bytes to a file, and return its path. Property tests may share it."""
    folder = tmp_path_factory.mktemp("saved")

    def write(content, name="file"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return write
