"""Feature templates in the syntax of CRF++."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onepass_jax.core.errors import InputError

_MACRO = re.compile(r"%x\[\s*([-+]?[0-9]{1,6})\s*,\s*([0-9]{1,6})\s*\]")
# The offsets that the talks' templates read together, in the column of words and in that of tags.
_OF_WORDS = [[-2], [-1], [0], [1], [2], [-1, 0], [0, 1]]
_OF_TAGS = [[i + j for j in range(size)] for size in (1, 2, 3) for i in range(-2, 4 - size)]


class Template(NamedTuple):
    """One line of a template file: macros (offset, column), with literal text around each."""

    literals: tuple[str, ...]
    macros: tuple[tuple[int, int], ...]

    @property
    def is_pair(self) -> bool:
        """Whether its weights are for pairs of neighbouring labels."""
        return self.literals[0].startswith("B")

    def spell(self, values: Sequence[str]) -> str:
        """The text with these values in place of the macros."""
        return "".join(a + b for a, b in zip(self.literals, [*values, ""], strict=True))

    def __str__(self) -> str:
        return self.spell([f"%x[{offset},{column}]" for offset, column in self.macros])


def default_templates(columns: int = 2) -> list[str]:
    """The talks' templates, for tokens that have this many columns before the label.

    They read words (column 0) singly within two places of the token and in pairs with it. Every
    other column is read as the talks read parts of speech: singly, in pairs and in triples within
    two places. The last template, `B`, gives the transitions.

    Examples:
        >>> default_templates(1)[-3:]
        ['U05:%x[-1,0]/%x[0,0]', 'U06:%x[0,0]/%x[1,0]', 'B']
        >>> len(default_templates()), len(default_templates(3))
        (20, 32)
    """
    lines = []
    for column in range(columns):
        for place, offsets in enumerate(_OF_TAGS if column else _OF_WORDS):
            # The talks number those of column 1 from 10 to 18 and from 20 to 22.
            number = 20 * column - 10 + place + (len(offsets) == 3) if column else place
            macros = "/".join(f"%x[{offset},{column}]" for offset in offsets)
            lines.append(f"U{number:02}:{macros}")
    return [*lines, "B"]


def parse_templates(lines: Iterable[str], *, columns: int, source: str) -> list[Template]:
    """Parse the lines of `source`, for tokens with this many columns before the label."""
    templates = []
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise InputError(f"{source}, line {number}: {line!r} is not a string.")
        line = line.strip()
        if line and not line.startswith("#"):
            templates.append(_parse(line, columns, f"{source}, line {number}"))
    if not templates:
        raise InputError(f"{source} holds no template. Write one a line, such as U00:%x[0,0].")
    return templates


def _parse(line: str, columns: int, place: str) -> Template:
    if line[0] not in "UB":
        raise InputError(
            f"{place}: {line[:80]!r} is not a template. Start it with U (weights for a label), "
            "B (for a pair of labels) or # (a comment)."
        )
    parts = _MACRO.split(re.sub(r"\s+#.*", "", line))
    literals = tuple(parts[::3])
    macros = tuple(zip(map(int, parts[1::3]), map(int, parts[2::3]), strict=True))
    # A macro that lost its % would otherwise pass for a constant, and the feature would vanish.
    if any(re.search(r"%|\[\s*[-+]?\d+\s*,", literal) for literal in literals):
        raise InputError(
            f"{place}: {line[:80]!r} has a malformed macro. Write %x[offset,column] with two "
            "whole numbers, such as %x[-1,0]."
        )
    for _, column in macros:
        if column >= columns:
            raise InputError(
                f"{place}: {line[:80]!r} reads column {column}, but the last column before the "
                f"label is {columns - 1}. Count columns from 0, and leave the label out."
            )
    return Template(literals, macros)
