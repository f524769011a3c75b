"""Atomic writes, and the versioned archive in which models and results are stored.

An archive is a NumPy `.npz` file. Its member `header` holds UTF-8 JSON with the keys `kind`,
`version` and `metadata`; the other members are plain arrays. Nothing is ever pickled.
"""

import contextlib
import glob
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError

PathLike = str | os.PathLike[str]


class Archive(NamedTuple):
    version: int
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` only if the block ends without an error."""
    target = Path(path).resolve()  # write through a symbolic link, not over it
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def discard_drafts(path: PathLike) -> None:
    """Remove what `atomic_write` left beside `path` when its process was killed."""
    target = Path(path).resolve()
    for draft in target.parent.glob(f".{glob.escape(target.name)}.????????.part"):
        draft.unlink(missing_ok=True)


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
    members: dict[str, Any] = {name: np.asarray(array) for name, array in arrays.items()}
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, header=np.frombuffer(header, np.uint8), **members)


def load_archive(path: PathLike, *, kind: str, newest_version: int) -> Archive:
    """Read an archive of this `kind`, in any format version up to `newest_version`."""
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as members:
            arrays = dict(members)
        header = json.loads(arrays.pop("header").tobytes())
        found, version, metadata = header["kind"], int(header["version"]), header["metadata"]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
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
