"""Reading files in the CoNLL column format, and writing them back with one more column."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.files import PathLike
from onepass_jax.crf.corpus import Corpus, encode
from onepass_jax.crf.scores import OUTSIDE
from onepass_jax.data.opening import display_name, open_text

_DOCUMENT_START = b"-DOCSTART-"


def read_columns(path: PathLike) -> Corpus:
    r"""Read sentences from a file with a token a line and a blank line after each sentence.

    Tabs or spaces separate the columns, and the label, if any, is the last. Where every line has
    its columns between tabs, a column may hold spaces. A `-DOCSTART-` line counts as a blank one.

    Args:
        path: A text file, which may be compressed, or "-" for standard input.

    Raises:
        InputError: The file holds no token, or its lines differ in their number of columns.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "train.txt")
        ...     _ = path.write_text("Dogs N\nbark V\n\nStop V\n")
        ...     list(read_columns(path))
        [[('Dogs', 'N'), ('bark', 'V')], [('Stop', 'V')]]
    """
    return ColumnFile(path).corpus


class ColumnFile:
    """The lines of a file, and the corpus that they hold."""

    def __init__(self, path: PathLike) -> None:
        self._name = display_name(path)
        # As bytes, because they split at ASCII blanks only: a no-break space can be a token.
        with open_text(path) as file:
            self._lines = [line.encode().rstrip() for line in file]
        try:
            self.corpus = self._parse(bytes.split)
        except InputError:
            tabbed = [b"\t" in line.lstrip() for line in self._lines if _is_token(line)]
            if 2 * sum(tabbed) <= len(tabbed):
                raise
            self.corpus = self._parse(_tab_cells)

    def with_column(self, values: Iterable[str]) -> Iterator[bytes]:
        """The lines in UTF-8, each token's with its value appended after the file's separator."""
        values = iter(values)
        separator = b"\t" if b"\t" in next(filter(_is_token, self._lines)) else b" "
        for line in self._lines:
            if line:
                line += separator + (next(values) if _is_token(line) else OUTSIDE).encode()
            yield line + b"\n"

    def _parse(self, split: Callable[[bytes], list[bytes]]) -> Corpus:
        widths: list[int] = []

        def rows() -> Iterator[list[bytes]]:
            for line in self._lines:
                cells = split(line) if _is_token(line) else []
                widths.append(len(cells))
                yield cells

        vocabulary, codes = encode(itertools.chain.from_iterable(rows()))
        numbers = np.flatnonzero(widths)
        if not len(numbers):
            raise InputError(f"{self._name} holds no token. Check the path.")
        width = self._check_widths(np.array(widths)[numbers], numbers)
        starts = np.flatnonzero(np.diff(numbers, prepend=-2, append=numbers[-1] + 2) > 1)
        origin = f"{self._name}, line {numbers[0] + 1}"
        return Corpus(
            [word.decode() for word in vocabulary], codes.reshape(-1, width), starts, origin
        )

    def _check_widths(self, widths: np.ndarray, numbers: np.ndarray) -> int:
        counts = np.bincount(widths)
        width = widths[counts[widths].argmax()]  # the commonest: the first line may be the odd one
        if (widths != width).any():
            odd, usual = (widths != width).argmax(), (widths == width).argmax()
            text = self._lines[numbers[odd]].decode()[:80]
            raise InputError(
                f"{self._name}, line {numbers[odd] + 1}: {text!r} has {widths[odd]} column(s), but "
                f"line {numbers[usual] + 1} has {width}. Give every token the same columns, and "
                "remove any title or comment. If a column holds spaces, separate all with tabs."
            )
        return int(width)


def _is_token(line: bytes) -> bool:
    return bool(line) and not line.lstrip().startswith(_DOCUMENT_START)


def _tab_cells(line: bytes) -> list[bytes]:
    return [cell for cell in map(bytes.strip, line.split(b"\t")) if cell]
