"""What the spelling of its cells says of a column: numbers, words or codes."""

import collections
import re
from collections.abc import Sequence

from onepass_jax.data.readers.reader import MISSING, Column

PLAIN_NUMBER = re.compile(r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$")
# Wider than what is read as a number, so that a column of "$1,200" or "15%" is refused with its
# reason and does not become a thousand categories.
NUMBER_LIKE = re.compile(
    r"['(]?[-+−]?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s?[%$€£]?[-)]?|[-+]?inf(inity)?",
    re.IGNORECASE,
)

_MISSING = frozenset(MISSING)
_PADDED = re.compile(r"(?m)^0[0-9]+$")
_LONG = re.compile(r"(?m)^[-+]?[0-9]{16,}$")
_SIGN_OR_FRACTION = re.compile(r"(?m)^[-+−]|[.,]")
_SHORT_CODE = re.compile(r"[A-Z]{2,5}")


def is_word(cell: str) -> bool:
    return cell not in _MISSING and not NUMBER_LIKE.fullmatch(cell)


def mostly_words(cells: Sequence[str]) -> bool:
    """Whether words outnumber numbers."""
    counts = collections.Counter(cell for cell in cells if cell not in _MISSING)
    words = sum(count for cell, count in counts.items() if is_word(cell))
    return 2 * words > counts.total()


def column_of_cells(name: str, cells: Sequence[str], text: str = "") -> Column:
    """`text` is that of the file, which still has the quotes."""
    present, is_text = set(cells) - _MISSING, mostly_words(cells)
    joined = "\n".join(present)
    padded = _PADDED.findall(joined)
    # Codes are padded to a width, so a 07 beside a 7 is merely a number that was typed so.
    is_code = bool(padded) and min(map(len, padded)) == min(map(len, present))
    return Column(
        name,
        is_text=is_text,
        is_spelled=bool(padded),
        is_code=is_code and not is_text and not _SIGN_OR_FRACTION.search(joined),
        is_long=bool(_LONG.search(joined)) and "." not in joined,
        has_na_code=is_text and _could_include_na(present, text),
        is_blank=not present,
    )


def _could_include_na(words: set[str], text: str) -> bool:
    """Whether NA would be one more of these codes. R quotes its words, and not a missing one."""
    if not all(map(_SHORT_CODE.fullmatch, words)):
        return False
    pairs = [word for word in words if len(word) == 2 and word != "NO"]
    return bool(pairs) and (f'"{min(pairs)}"' not in text or '"NA"' in text)
