import bz2
import contextlib
import gzip
import io
import lzma
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onepass_jax import InputError
from onepass_jax.data.readers.opening import HEAD_BYTES, OpenFile, as_utf8, open_binary, open_text

CONTENT = b"".join(b"line %d\n" % (number * 7919 % 10007) for number in range(5000))


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("only.txt", content)
    return buffer.getvalue()


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zipped]


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
def test_compression_is_told_by_content(tmp_path, compress):
    (tmp_path / "misnamed.gz").write_bytes(compress(CONTENT))
    with open_binary(tmp_path / "misnamed.gz") as file:
        assert file.read() == CONTENT


def test_standard_input_may_be_compressed(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CONTENT))))
    with open_binary("-") as file:
        assert file.read() == CONTENT


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_truncated_archive_is_named(tmp_path, compress):
    (tmp_path / "cut").write_bytes(compress(CONTENT)[:-40])
    with pytest.raises(InputError, match=r"cut.*truncated"), open_binary(tmp_path / "cut") as file:
        file.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_saved(tmp_path, encoding, newline):
    text = "price in €\nZürich “old town”\n"
    (tmp_path / "text").write_bytes(text.replace("\n", newline).encode(encoding))
    with open_text(tmp_path / "text") as file:
        assert file.read() == text


def test_the_first_accent_may_come_after_the_head(tmp_path):
    (tmp_path / "late").write_bytes(b"plain\n" * (HEAD_BYTES // 5) + "café\n".encode("cp1252"))
    with open_text(tmp_path / "late") as file:
        assert file.read().endswith("plain\ncafé\n")


def test_a_head_may_end_inside_a_character(tmp_path):
    (tmp_path / "long").write_text("é " * HEAD_BYTES)
    with contextlib.closing(OpenFile(tmp_path / "long")) as source:
        assert source.head_text().startswith("é é")
        assert source.head.endswith("é".encode()[:1])


@given(st.text().map(lambda text: text.replace("\ufeff", "")), st.binary())
def test_utf8_stays_as_it_is_and_any_bytes_become_utf8(text, other):
    assert as_utf8(f"{text}\n".encode()).decode() == f"{text}\n"
    assert as_utf8(other + b"\n").decode().count("\n") == other.count(b"\n") + 1


@pytest.mark.parametrize("name", ["absent", ""])
def test_a_path_that_is_no_file(tmp_path, name):
    with pytest.raises(InputError, match="Cannot read"), open_binary(tmp_path / name):
        pass
