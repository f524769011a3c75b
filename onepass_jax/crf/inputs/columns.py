"""Reading files in the CoNLL column format, and writing them back with one more column."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.files import PathLike
from onepass_jax.crf.inputs.corpus import OUTSIDE, Corpus, new_index, starts_of
from onepass_jax.crf.inputs.on_disk import DiskCorpus, Scratch
from onepass_jax.data.readers.lines import pieces
from onepass_jax.data.readers.opening import OpenFile, as_utf8, display_name

_BLOCK_BYTES = 2**18
_MARKER = b"-DOCSTART-"
_COLUMN_NAME = re.compile(
    r"#?(words?|tokens?|form|((pos|chunk|ner|ne|bio|iob)[-_]?)?(tags?|labels?)|pos|chunks?|ner)",
    re.IGNORECASE,
)
_COMMENT = re.compile(rb"\s*#\s+(?P<word>[A-Za-z][\w.]+)[\s:=]")
_COMMENT_WORDS = (b"sent", b"doc", b"newdoc", b"text", b"id")


def read_columns(path: PathLike) -> Corpus:
    r"""Read sentences from a file with a token a line and a blank line after each sentence.

    Tabs or spaces separate the columns, and the label, if any, is the last. Where every line has
    its columns between tabs, a column may hold spaces, and lines that start with `#` and have no
    tab may precede a sentence as comments. A `-DOCSTART-` line counts as a blank one.

    The result is a compact list of sentences. It takes slices and arrays of indices, and its
    `column(-1)` gives the labels.

    Args:
        path: A text file in UTF-8, UTF-16 or Windows-1252, which may be compressed with gzip, bzip2
            or xz; or "-" for standard input.

    Raises:
        InputError: The file holds no token, its lines differ in their number of columns, or a
            header or a comment would become a token.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "train.txt")
        ...     _ = path.write_text("Dogs N\nbark V\n\nStop V\n")
        ...     list(read_columns(path))
        [[('Dogs', 'N'), ('bark', 'V')], [('Stop', 'V')]]
    """
    return ColumnFile(path).corpus[:]


class _Block(NamedTuple):
    """Lines that hold whole sentences.

    They are bytes, because those split at ASCII blanks only: a no-break space can be a token.
    """

    first: int  # the lines of the file before these
    lines: list[bytes]
    tokens: list[int]  # which of them are tokens

    @property
    def starts(self) -> np.ndarray:
        """Where each sentence starts among the tokens, and where the last one ends."""
        return np.flatnonzero(np.diff([-2, *self.tokens, len(self.lines) + 1]) > 1)


class ColumnFile:
    """The lines of a file, and the corpus that they hold. Both are kept in scratch files.

    What separates the columns, and whether there are comments, depends on all the lines. So they
    are read twice, which a pipe would not allow.
    """

    def __init__(self, path: PathLike) -> None:
        self._name, self._text, self._ends = display_name(path), Scratch(), [0]
        self._has_comments = False
        tokens = untabbed = 0
        all_may_be_comments = True
        for lines in _whole_sentences(path):
            self._text.append(text := b"\n".join(lines))
            self._ends.append(self._text.size)
            found = _token_lines(lines, text)
            plain = [i for i in found if b"\t" not in lines[i].lstrip()] if b"\t" in text else found
            all_may_be_comments &= all(_may_be_comment(lines, i) for i in plain)
            tokens, untabbed = tokens + len(found), untabbed + len(plain)
        if not tokens:
            raise InputError(f"{self._name} holds no token. Check the path.")
        self._has_comments = 0 < untabbed < tokens and all_may_be_comments
        self._tabbed = self._has_comments or 2 * untabbed < tokens
        try:
            self.corpus, suspects = self._parse(bytes.split)
        except InputError:
            if not self._tabbed:
                raise
            self.corpus, suspects = self._parse(_tab_cells)
        suspects.refuse(self._name)

    def with_column(self, values: Callable[[Corpus], Iterable[Iterable[str]]]) -> Iterator[bytes]:
        """The lines in UTF-8, each token's with its value appended after the file's separator."""
        separator, done = b"\t" if self._tabbed else b" ", 0
        for block in self._blocks():
            sentences = self.corpus[done : done + len(block.starts) - 1]
            done += len(sentences)
            found = itertools.chain.from_iterable(values(sentences))
            added = dict(zip(block.tokens, found, strict=True))
            for number, line in enumerate(block.lines):
                if number in added or _is_marker(line):
                    line += separator + added.get(number, OUTSIDE).encode()
                yield line + b"\n"

    def _blocks(self) -> Iterator[_Block]:
        first = 0
        for start, stop in itertools.pairwise(self._ends):
            lines = (text := self._text.read(start, stop)).split(b"\n")
            tokens = _token_lines(lines, text)
            if self._has_comments:
                tokens = [i for i in tokens if b"\t" in lines[i].lstrip()]
            yield _Block(first, lines, tokens)
            first += len(lines)

    def _parse(self, split: Callable[[bytes], list[bytes]]) -> tuple[DiskCorpus, "_Suspects"]:
        index, stored, suspects = new_index(), Scratch(), _Suspects()
        lengths: list[np.ndarray] = []
        labels, usual, origin = set(), (0, 0), ""
        for block in (block for block in self._blocks() if block.tokens):
            widths: list[int] = []
            rows = (split(block.lines[i]) for i in block.tokens)
            cells = itertools.chain.from_iterable(_measured(rows, widths))
            codes = np.fromiter(map(index.__getitem__, cells), np.int32)
            if not origin:  # the commonest width counts: the first line may be the odd one
                at = np.bincount(widths)[widths].argmax()
                usual = widths[at], block.first + block.tokens[at]
                origin = f"{self._name}, line {block.first + block.tokens[0] + 1}"
            self._check_widths(block, np.array(widths), *usual)
            suspects.add(block, is_first=not lengths)
            stored.append(codes.tobytes())
            labels.update(np.unique(codes.reshape(len(widths), -1)[:, -1]).tolist())
            lengths.append(np.diff(block.starts))
        words, starts = [word.decode() for word in index], starts_of(np.concatenate(lengths))
        last_column = [words[code] for code in sorted(labels)]
        return DiskCorpus(words, stored, starts, last_column, origin), suspects

    def _check_widths(self, block: _Block, widths: np.ndarray, width: int, example: int) -> None:
        if (widths != width).any():
            odd = (widths != width).argmax()
            text = block.lines[block.tokens[odd]].decode()[:80]
            raise InputError(
                f"{self._name}, line {block.first + block.tokens[odd] + 1}: {text!r} has "
                f"{widths[odd]} column(s), but line {example + 1} has {width}. Give every token "
                "the same columns, and remove any title or comment. If a column holds spaces, "
                "separate all with tabs."
            )


class _Suspects:
    """Headers and comments with as many columns as the tokens. Their "label" gives them away."""

    def __init__(self) -> None:
        self._labels: set[bytes] = set()  # of all other tokens
        self._first: dict[bytes | None, tuple[int, bytes, str]] = {}  # by label; None if certain

    def add(self, block: _Block, *, is_first: bool) -> None:
        _, lines, tokens = block
        odd = {}
        names = lines[tokens[0]].decode().split() if is_first else []
        if len(names) > 1 and sum(map(bool, map(_COLUMN_NAME.fullmatch, names))) > len(names) / 2:
            odd[tokens[0]] = "header"
        openers = (tokens[start] for start in block.starts[:-1].tolist())
        odd |= {i: "comment" for i in openers if _COMMENT.match(lines[i])}
        self._labels.update(lines[i].rsplit(None, 1)[-1] for i in tokens if i not in odd)
        for i, kind in odd.items():
            comment = _COMMENT.match(lines[i])
            is_plain = comment is not None and comment["word"].startswith(_COMMENT_WORDS)
            label = None if is_plain else lines[i].split()[-1]
            self._first.setdefault(label, (block.first + i, lines[i], kind))

    def refuse(self, name: str) -> None:
        for label, (number, line, kind) in self._first.items():
            if label is None or (self._labels and label not in self._labels):
                raise InputError(
                    f"{name}, line {number + 1}: {line.decode()[:80]!r} looks like a {kind}, and "
                    "would be read as a token. Remove it."
                )


def _whole_sentences(path: PathLike) -> Iterator[list[bytes]]:
    """A file's lines, in lists that end where a sentence does."""
    held: list[bytes] = []
    with contextlib.closing(OpenFile(path)) as source:
        source.head_text()  # refuses a binary file
        for piece in pieces(source, _BLOCK_BYTES, None):
            lines = [line.rstrip() for line in as_utf8(piece.text).split(b"\n")[:-1]]
            ends = (i for i in range(len(lines))[::-1] if not lines[i] or _is_marker(lines[i]))
            if cut := 0 if piece.is_last else next(ends, -1) + 1:
                yield held + lines[:cut]
                held = []
            held += lines[cut:]
    if held:
        yield held


def _token_lines(lines: list[bytes], text: bytes) -> list[int]:
    numbers = list(itertools.compress(itertools.count(), lines))
    return [i for i in numbers if not _is_marker(lines[i])] if _MARKER in text else numbers


def _measured(rows: Iterable[list[bytes]], widths: list[int]) -> Iterator[list[bytes]]:
    for row in rows:
        widths.append(len(row))
        yield row


def _may_be_comment(lines: list[bytes], number: int) -> bool:
    """Whether the line starts with #, and is not inside a sentence. Elsewhere # is a token."""
    before = lines[number - 1] if number else b""
    return lines[number].startswith(b"#") and (b"\t" not in before or _is_marker(before))


def _is_marker(line: bytes) -> bool:
    return line.lstrip().startswith(_MARKER)


def _tab_cells(line: bytes) -> list[bytes]:
    return [cell for cell in map(bytes.strip, line.split(b"\t")) if cell]
