"""Text that is probably not what a fit would take it for: dates, quantities and misspellings.

Naming a column in the option `categorical` says that its levels are meant as they stand.
"""

import collections
import itertools
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Mapping

from onepass_jax.core.errors import InputError, OnePassWarning
from onepass_jax.data import levels
from onepass_jax.data.readers.cells import PLAIN_NUMBER
from onepass_jax.data.readers.reader import MISSING
from onepass_jax.data.schema import Schema

_JUDGED_LEVELS = 1000  # the first of a column, which are enough to tell its kind
_MANY_NUMBERS = 10  # different ones; fewer may well be grades or codes
_FEW_AMOUNTS = 12  # so many, if they recur, are categories: 12 months, 36 months, 60 months
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    r"([a-z]{3,9},? )?"  # a weekday
    r"((1[89]|20)\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d)?\d\d"
    rf"|\d\d?(st|nd|rd|th|\.)?[- ]?{_MONTH}[-, ]*(\d\d)?\d\d"
    rf"|{_MONTH}[- ](\d\d?(st|nd|rd|th)?,? )?\d{{4}}"
    r"|(19|20)\d\d[-/](0[1-9]|1[0-2])|(19|20)\d{6}(?=T))"
    r"([T ,_].*)?",
    re.IGNORECASE,
)
_NUMBER = r"[-+−]?[.,]?\d[\d.,]*"
_ANY_NUMBER = re.compile(rf"{_NUMBER}([eE][-+]?\d+)?")
# A unit follows its number, and only a currency precedes it: Q1 and A11 are names.
_QUANTITY = re.compile(
    rf"-?(?P<before>[A-Z]{{0,2}}[^\w\s#]|Rs\.?|(?:USD|EUR|GBP|CHF|INR|JPY|CNY|CAD|AUD))?\s?"
    rf"(?P<number>{_NUMBER})(?P<after>\s?[^\d\s.,+-][^\d]{{0,11}}[23]?)?"
)
_NOT_A_UNIT = re.compile(r"st|nd|rd|th|[A-JLN-Z]")  # as in 2nd and 14C
_PLACEHOLDERS = {mark.casefold() for mark in MISSING} | {
    *("-", "--", "---", "–", "—", ".", "..", "...", "*", "_", "none", "nil", "n.a.", "n/d"),
    *("missing", "unknown", "#div/0!", "#value!", "#null!", "#ref!", "#num!"),
}
_SYNONYMS = {
    **dict.fromkeys(("yes", "true", "y", "t", "1", "1.0", "+1"), "yes"),
    **dict.fromkeys(("no", "false", "n", "f", "0", "0.0", "-1"), "no"),
}
_PLAIN_MARKS = {ord("’"): "'"} | dict.fromkeys(range(0x300, 0x370))


def check_column(file: str, column: str, counts: Mapping[str, int]) -> None:
    """Refuse a text column of dates or of numbers. `counts` are the cells of each level."""
    counts = {word: counts[word] for word in itertools.islice(counts, _JUDGED_LEVELS) if word}
    half = sum(counts.values()) / 2
    start = f"{file}: the column {column!r} holds"
    end = "If they are categories, name it in the option categorical; or else in ignore."

    dates = [word for word in counts if _DATE.fullmatch(word)]
    if sum(map(counts.__getitem__, dates)) > half:
        raise InputError(
            f"{start} dates, such as {dates[0][:40]!r}, and as categories they would say nothing "
            f"of a later date. Turn them into numbers, such as days since the first. {end}"
        )
    numbers = {word for word in counts if _ANY_NUMBER.fullmatch(word)}
    words = [word for word in counts if word not in numbers]
    placeholders = all(word.casefold() in _PLACEHOLDERS for word in words)
    if words and numbers and (placeholders or (len(words) <= 2 and len(numbers) >= _MANY_NUMBERS)):
        raise InputError(
            f"{start} numbers, and also {max(words, key=counts.__getitem__)[:40]!r}. If that marks "
            f"a missing number, leave those cells empty. {end}"
        )
    if not words and len(numbers) >= _MANY_NUMBERS:  # only a typed table leaves these as text
        odd = next((word for word in counts if not PLAIN_NUMBER.fullmatch(word)), min(numbers))
        raise InputError(
            f"{start} numbers stored as text, such as {odd[:40]!r}, which may have a thousands "
            f"separator or a decimal comma. Convert them. {end}"
        )
    if len(counts) <= min(_FEW_AMOUNTS, half):
        return
    by_unit = collections.defaultdict(list)
    for word in words:
        by_unit[_unit(word)].append(word)
    by_unit.pop(None, None)
    measured = [word for same in sorted(by_unit.values(), key=len)[-3:] for word in same]
    amounts = {re.sub(r"\D", "", word) for word in [*measured, *numbers]}
    if measured and len(amounts) > 2 and sum(counts[w] for w in [*measured, *numbers]) > half:
        raise InputError(
            f"{start} numbers with a unit, such as {measured[-1]!r}. Write them without it. {end}"
        )


def _unit(word: str) -> str | None:
    found = _QUANTITY.fullmatch(word)
    if found is None:
        return None
    before, after = found["before"] or "", found["after"] or ""
    is_money = before[-1:].isalpha() or before == "Rs."
    if before and not (is_money or unicodedata.category(before[-1]) == "Sc"):
        return None
    return None if _NOT_A_UNIT.fullmatch(after) else before + after.strip().lower() or None


def check_labels(file: str, schema: Schema) -> None:
    """Refuse two labels that are probably one."""
    if twins := _twins((schema.labels or {}).values()):
        raise InputError(
            f"{file}: the labels {twins[0]!r} and {twins[1]!r} in {schema.target!r} would be two "
            "classes. Spell each class in one way; if they do differ, name that column in the "
            "option categorical."
        )


def warn_of_spellings(file: str, schema: Schema, declared: Collection[str]) -> None:
    for column, known in schema.categories.items():
        if column not in declared and (twins := _twins(known)):
            warnings.warn(
                f"{file}: {twins[0]!r} and {twins[1]!r} in the column {column!r} count as two "
                "categories. Spell each in one way; if they do differ, name that column in the "
                "option categorical.",
                OnePassWarning,
                stacklevel=5,
            )


def warn_of_identifiers(file: str, schema: Schema, rows: int) -> None:
    for column, known in schema.categories.items():
        if len(known) > max(50, rows / 2):  # most of its cells occur just once
            warnings.warn(
                f"{file}: the text column {column!r} has {len(known):,} categories in {rows:,} "
                "rows. If it holds names, dates or free text, leave it out with the option ignore.",
                OnePassWarning,
                stacklevel=5,
            )


def _twins(words: Iterable[str]) -> tuple[str, str] | None:
    """Two words that fold alike, or differ only in accents, hyphens or a last dot; or yes and 1."""
    first: dict[str, str] = {}
    for word in words:
        loose = unicodedata.normalize("NFKD", levels.folded(word)).translate(_PLAIN_MARKS)
        loose = re.sub(r"(?<=[^\W\d])([_-]+(?=[^\W\d])|\.$)", "", loose)
        other = first.setdefault(_SYNONYMS.get(loose, loose), word)
        if other != word and max(len(other), len(word)) > 1:  # lone letters are codes: a is not A
            return other, word
    return None
