"""Atomic writes, and the versioned archive in which models and results are stored.

An archive is a NumPy `.npz` file. Its member `header` holds UTF-8 JSON with the keys `kind`,
`version` and `metadata`; the other members are plain arrays. Nothing is ever pickled.
"""

import contextlib
import errno
import functools
import glob
import json
import os
import secrets
import stat
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError

PathLike = str | os.PathLike[str]

_OUT_OF_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


class Archive(NamedTuple):
    version: int
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]


def check_replaceable(path: PathLike) -> None:
    """Refuse a path that `atomic_write` could not fill, or whose owner it would destroy."""
    given = Path(path)
    if given.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    if given.exists() and not given.is_file():
        raise InputError(
            f"Cannot write {path}: it is a pipe, a socket or a device, and saving would replace "
            "it. Give the name of a regular file."
        )
    if not given.resolve().parent.is_dir():
        raise InputError(f"Cannot write {path}: its folder does not exist. Create it first.")


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` only if the block ends without an error.

    A file that is replaced hands on its permissions. An `OSError` of the writing names `path`.
    The drafts that killed writers left beside `path` are removed.
    """
    check_replaceable(path)
    discard_drafts(path)
    target = Path(path).resolve()  # write through a symbolic link, not over it
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    # Never more open than the old file, even for a moment.
    opener = functools.partial(os.open, mode=0o666 if mode is None else mode)
    with _claim(draft):
        try:
            with open(draft, "xb", opener=opener) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if mode is not None and stat.S_IMODE(draft.stat().st_mode) != mode:
                draft.chmod(mode)  # the umask took some away
            draft.replace(target)
        except OSError as error:
            if error.errno in _OUT_OF_ROOM or str(error.filename) == str(draft):
                raise OSError(error.errno, error.strerror, os.fspath(path)) from error
            raise
        except ValueError as error:
            # zipfile refuses to close while a member is open, which would hide a Ctrl-C.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise
        finally:
            with contextlib.suppress(OSError):  # it is gone, or was never made
                draft.unlink()


def discard_drafts(path: PathLike) -> None:
    """Remove what `atomic_write` left beside `path` when its process was killed."""
    target = Path(path).resolve()
    for draft in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.part"):
        with _claim(draft) as is_abandoned, contextlib.suppress(OSError):
            if is_abandoned:
                draft.unlink()


@contextlib.contextmanager
def _claim(draft: Path) -> Iterator[bool]:
    """Hold the lock of a draft, and yield whether it could be had.

    A writer has it from before its draft exists until after it is gone, and the system frees it if
    the writer is killed. Where there are no locks, writing goes on and no draft is removed.
    """
    import filelock  # which is slow to import

    lock = filelock.FileLock(draft.with_suffix(".lock"), blocking=False)
    with contextlib.suppress(OSError, NotImplementedError):  # a Timeout is an OSError
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            lock.release()
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()


@contextlib.contextmanager
def exclusive(path: PathLike, on_wait: Callable[[], object]) -> Iterator[None]:
    """Wait until no other such block has `path`, so that each reads what the last one wrote.

    The lock is the empty file `.NAME.lock` beside it.
    """
    import filelock

    check_replaceable(path)
    target = Path(path).resolve()
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        on_wait()
        held = lock.acquire()
    with held:
        yield


def save_archive(
    path: PathLike,
    *,
    kind: str,
    version: int,
    metadata: Mapping[str, Any],
    arrays: Mapping[str, ArrayLike],
) -> None:
    """Write an archive atomically, under exactly the name given."""
    header = json.dumps({"kind": kind, "version": version, "metadata": dict(metadata)}).encode()
    members = {"header": np.frombuffer(header, np.uint8), **arrays}
    # Not `np.savez`, which before NumPy 2.2 cannot be told not to pickle.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def load_archive(path: PathLike, *, kind: str, newest_version: int) -> Archive:
    """Read an archive of this `kind`, in any format version up to `newest_version`."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    try:
        with file:
            arrays = _read_members(file)
        header = json.loads(arrays.pop("header").tobytes())
        found, version, metadata = header["kind"], int(header["version"]), header["metadata"]
    except MemoryError:
        raise
    except Exception as error:  # one flipped bit can send zipfile or NumPy down any of their paths
        raise InputError(
            f"{path} is not a {kind} saved by onepass_jax, or it is damaged ({error}). "
            "Check the path, or save it again."
        ) from error
    if found != kind:
        raise InputError(f"{path} holds a {found}, not a {kind}. Check the path.")
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this onepass_jax reads up to "
            f"{newest_version}. Upgrade onepass-jax to open it."
        )
    return Archive(version, metadata, arrays)


def _read_members(file: IO[bytes]) -> dict[str, np.ndarray]:
    """Every array, each held against its checksum. `np.load` lets some damage through."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as member:
                try:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                except MemoryError:
                    if archive.testzip():
                        raise ValueError(f"{entry.filename} fails its checksum") from None
                    raise
                # The sum is checked at a member's end, which a damaged shape stops short of.
                if member.read(1):
                    raise ValueError(f"{entry.filename} is longer than its array")
            arrays[entry.filename.removesuffix(".npy")] = array
    if min(len(arrays), 0xFFFF) != _promised_members(file):
        raise ValueError("some of its arrays are missing")
    arrays.pop("allow_pickle", None)  # `np.savez` of NumPy 2.0 and 2.1 stored its own keyword
    return arrays


def _promised_members(file: IO[bytes]) -> int:
    """The count in a zip file's last record. A damaged length hides members from zipfile."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - 2**17))
    tail = file.read()
    record = tail.rindex(b"PK\x05\x06", 0, -18)  # 18 bytes follow the signature
    return int.from_bytes(tail[record + 10 : record + 12], "little")
