"""From a path, or "-" for standard input, to decompressed bytes or to text."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import json
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from onepass_jax.core.errors import InputError
from onepass_jax.core.files import PathLike

HEAD_BYTES = 4 * 2**20  # looked at to tell a file's format; a table's first line must fit

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_DAMAGE = (EOFError, OSError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1e]")


def as_utf8(text: bytes) -> bytes:
    """Whole lines in UTF-8 or Windows-1252, as UTF-8 with no byte-order marks."""
    if text.isascii():
        return text
    text = text.replace(codecs.BOM_UTF8, b"")
    with contextlib.suppress(UnicodeDecodeError):  # ten times as fast as ftfy finds UTF-8
        text.decode()
        return text
    import ftfy

    return ftfy.guess_bytes(text)[0].encode()


def display_name(path: PathLike) -> str:
    """What a message calls the file."""
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


class _Lookahead(io.RawIOBase):
    """A stream whose first bytes can be seen before they are read, even if it is a pipe."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name = stream, name
        self.position = 0
        self.head = self._read(HEAD_BYTES)

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self.head[self.position : self.position + len(buffer)] or self._read(len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except _DAMAGE as error:
            raise InputError(
                f"{self._name} is truncated or damaged ({error}). Download or copy it again."
            ) from error


class OpenFile:
    """An open file, decompressed if its first bytes say gzip, bzip2, xz or a zip of one file.

    Attributes:
        name: What messages call it.
        stream: The decompressed bytes.
        head: The first `HEAD_BYTES` of them, which `stream` also yields.
        size: Its size on disk, or None for a pipe.
        seekable: Whether `stream` holds the very bytes on disk, so any part can be read at will.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = path = os.fspath(path)
        self.name = display_name(path)
        with contextlib.ExitStack() as stack:
            try:
                file = _standard_input() if path == "-" else stack.enter_context(_open(path))
            except OSError as error:
                raise InputError(
                    f"Cannot read {self.name}: {error.strerror}. Check the path."
                ) from error
            self.size = Path(path).stat().st_size if path != "-" and file.seekable() else None
            self._stored = content = _Lookahead(file, self.name)
            if self.size is not None and (member := self._only_member(stack)):
                content = _Lookahead(member, self.name)
            for magic, decompress in _DECOMPRESSORS.items():
                if re.match(magic, content.head):
                    content = _Lookahead(decompress(io.BufferedReader(content)), self.name)
                    break
            self.head, self.stream = content.head, io.BufferedReader(content)
            self.seekable = self.size is not None and content is self._stored
            self.close = stack.pop_all().close

    def release(self) -> None:
        """Let go of the content. What is left serves a reader that seeks by the file's path."""
        for name in ("head", "stream", "_stored", "_head_text"):
            vars(self).pop(name, None)

    def _only_member(self, stack: contextlib.ExitStack) -> IO[bytes] | None:
        if not self._stored.head.startswith(b"PK\x03\x04"):
            return None
        try:
            file = stack.enter_context(_open(self.path))
            archive = zipfile.ZipFile(file)
            names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
            return archive.open(names[0]) if len(names) == 1 else None
        except (*_DAMAGE, RuntimeError, ValueError) as error:
            raise InputError(
                f"Cannot unzip {self.name}: it is truncated, damaged or locked ({error}). "
                "Copy it again, or unpack it first."
            ) from error

    @property
    def fraction_read(self) -> float | None:
        """How far `stream` has come through the file, if that is known."""
        if not (self.size and self._stored.position):
            return None
        if self.seekable:
            return self.stream.tell() / self.size
        delivered = min(1, self.stream.tell() / len(self.head))
        return self._stored.position / self.size * delivered

    @property
    def encoding(self) -> str:
        """UTF-8, UTF-16 or UTF-32, by the byte-order mark or the pattern of zero bytes.

        A file is cut into lines before any is decoded, which needs the width of a newline.
        """
        return json.detect_encoding(self.head)

    def head_text(self) -> str:
        """The head as text with "\\n" for every line end; an error if it is not text."""
        text = self._head_text
        if control := _CONTROL_CHARACTERS.search(text, 0, 2**16):
            line = text.count("\n", 0, control.start()) + 1
            raise InputError(
                f"{self.name}, line {line}: this is a binary file of an unknown kind, not text. "
                "Check the path. Of compressed files, gzip, bzip2 and xz are read."
            )
        return text

    @functools.cached_property
    def _head_text(self) -> str:
        text = as_bytes(self.lines(io.BytesIO(self.head)).read())
        if len(self.head) == HEAD_BYTES:  # half a character would not pass for UTF-8
            text = text.rstrip(bytes(range(0x80, 0x100)))
        return as_utf8(text).decode()

    def text(self) -> str:
        """All of `stream` as text, with no byte-order mark and "\\n" for every line end."""
        self.head_text()
        return as_utf8(as_bytes(self.lines(self.stream).read())).decode()

    def lines(self, stream: IO[bytes]) -> io.TextIOWrapper:
        """`stream`, to be cut into lines of any encoding and ending, and given to `as_bytes`."""
        errors = "surrogateescape" if self.encoding.startswith("utf-8") else "replace"
        is_doubled = b"\r\r\n" in self.head.replace(b"\0", b"")  # twice translated for Windows
        return io.TextIOWrapper(stream, self.encoding, errors, "\n" if is_doubled else None)


def as_bytes(lines: str) -> bytes:
    """What `OpenFile.lines` gave, with "\\n" for every line end, and ready for `as_utf8`."""
    return lines.encode(errors="surrogateescape").replace(b"\r\n", b"\n").replace(b"\r\n", b"\n")


def _standard_input() -> IO[bytes]:
    # A buffer of our own: Python aborts at exit if a thread is waiting in that of `sys.stdin`.
    raw = getattr(sys.stdin.buffer, "raw", None)
    return sys.stdin.buffer if raw is None else open(raw.fileno(), "rb", closefd=False)


def _open(path: PathLike) -> IO[bytes]:
    return Path(path).open("rb")


@contextlib.contextmanager
def open_binary(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield the decompressed bytes of a file, or of standard input for "-"."""
    with contextlib.closing(OpenFile(path)) as source:
        yield source.stream


@contextlib.contextmanager
def open_text(path: PathLike) -> Iterator[IO[str]]:
    """Like `open_binary`, for text in UTF-8, UTF-16 or Windows-1252, with any line ends."""
    with contextlib.closing(OpenFile(path)) as source:
        yield io.StringIO(source.text())
