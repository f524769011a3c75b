"""Named data sets: found in the package, in ONEPASS_DATA or in the cache, or else downloaded."""

import ftplib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from onepass_jax.core.errors import InputError, check_choice
from onepass_jax.core.files import atomic_write
from onepass_jax.data.named.catalog import CATALOG, Download, Split
from onepass_jax.data.readers.opening import open_text

if TYPE_CHECKING:
    from onepass_jax.data.streams import Dataset

_BUNDLED = Path(__file__).parent / "bundled"
_COMPRESSED = ("", ".gz", ".bz2", ".xz")


def available() -> dict[str, str]:
    """The names that `load` and `fetch` take, each with a line about it.

    Examples:
        >>> list(available())
        ['a9a', 'alpha', 'conll2000', 'covtype', 'mnist', 'randhie', 'rcv1', 'webspam']
    """
    return {name: entry.summary for name, entry in CATALOG.items()}


def fetch(name: str, *, split: str = "train") -> Path:
    """The path of a data set's file, which is downloaded and prepared if need be.

    The folder `$ONEPASS_DATA/<name>/` is looked in first, and never written to. Its files may be
    compressed in any way, and are not checked. Downloads go to `$ONEPASS_CACHE/<name>/`, by default
    in the user's cache, and all but "alpha" and "webspam" are held against a checksum.

    None of the download addresses has been tried: they are as public sources record them.
    Downloading is tested over HTTP against a local server, and not over FTP, which "alpha" uses.
    Its server may be gone; if so, put `alpha_train.dat.bz2` and `alpha_train.lab.bz2` in
    `$ONEPASS_DATA/alpha/`. The preparation of "rcv1", "webspam", "alpha" and "covtype" is tested
    only on small imitations of their files.

    Examples:
        >>> fetch("randhie").name
        'randhie.csv.xz'
    """
    if path := find(name, split):
        return path
    wanted, folder = _split(name, split), _cache() / name
    folder.mkdir(parents=True, exist_ok=True)
    if wanted.prepare is None:
        for download in wanted.downloads:
            _download(download, name)
    else:
        sources = [_locate(name, [d.file]) or _download(d, name) for d in wanted.downloads]
        with atomic_write(folder / wanted.file) as out:
            wanted.prepare(sources, out)
    return folder / wanted.file


def load(name: str, *, split: str = "train") -> "Dataset":
    """Read a named data set, as `read` reads a file. `available` lists the names.

    For "conll2000", `X` is a list of sentences, each a list of (word, part of speech), and `y`
    holds their lists of tags. The rows of "alpha" go to the two splits in turn. "alpha", "covtype"
    and "mnist" are unscaled. In "rcv1", +1 is the topic CCAT, and the standard split is swapped, as
    in Bottou's talks. Of every 7 rows of "webspam", 5 are for training; it is too large to load on
    most machines, so stream it. The talks recompute RCV1's features and make their own splits of
    Alpha and Webspam, so their figures will not be met exactly.

    Examples:
        >>> health = load("randhie")
        >>> health.X.shape, health.feature_names[:2]
        ((20190, 9), ['lncoins', 'idp'])
    """
    from onepass_jax.data.schema import Schema
    from onepass_jax.data.streams import Dataset, read

    path = fetch(name, split=split)
    if name == "conll2000":
        with open_text(path) as file:
            texts = re.split(r"\n\s*\n", file.read().strip())
        sentences = [[line.split() for line in text.split("\n")] for text in texts]
        X = [[tuple(token[:-1]) for token in sentence] for sentence in sentences]
        return Dataset(X, [[token[-1] for token in sentence] for sentence in sentences], Schema())
    if width := CATALOG[name].libsvm_features:
        return read(path, schema=Schema(width, index_base=1))
    return read(path, target="mdvis" if name == "randhie" else None)


def find(name: str, split: str) -> Path | None:
    """The path of a data set's file, if it is on this machine and ready."""
    wanted = _split(name, split)
    if not wanted.downloads:
        return _BUNDLED / wanted.file
    if wanted.prepare:
        return _locate(name, [wanted.file])
    return _locate(name, [download.file for download in wanted.downloads])


def _split(name: str, split: str) -> Split:
    splits = CATALOG[check_choice("data set", name, CATALOG)].splits
    return splits[check_choice(f"{name} split", split, splits)]


def _cache() -> Path:
    import pooch

    return Path(os.environ.get("ONEPASS_CACHE") or pooch.os_cache("onepass_jax")).expanduser()


def _folders(name: str) -> Iterator[Path]:
    if local := os.environ.get("ONEPASS_DATA"):
        yield Path(local).expanduser() / name
    yield _cache() / name


def _locate(name: str, files: Sequence[str]) -> Path | None:
    """The first of these files, in the first folder that has them all, compressed in any way."""
    stems = [re.sub(r"\.(gz|bz2|xz)$", "", file) for file in files]
    for folder in _folders(name):
        for suffix in _COMPRESSED:
            if all((folder / (stem + suffix)).is_file() for stem in stems):
                return folder / (stems[0] + suffix)
    return None


def _download(download: Download, name: str) -> Path:
    """Pooch moves a file into place only when it is complete and has the right checksum."""
    import pooch

    try:
        path = pooch.retrieve(
            download.url,
            known_hash=download.sha256,
            fname=download.file,
            path=_cache() / name,
            progressbar=sys.stderr.isatty() or "ipykernel" in sys.modules,
        )
    except (EOFError, OSError, ValueError, ftplib.Error) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == HTTPStatus.NOT_FOUND and (suffix := download.former_suffix):
            file, url = (text.rpartition(".")[0] + suffix for text in (download.file, download.url))
            return _download(Download(file, url), name)
        raise InputError(
            f"Cannot download {download.url} ({error}). Try again, or put a copy of "
            f"{download.file} in the folder {name} under the folder named by ONEPASS_DATA."
        ) from error
    return Path(path)
