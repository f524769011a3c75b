"""Missing cells and unseen categories: what is done about them, and what the user is told."""

import collections
import dataclasses
import warnings

import numpy as np

from onepass_jax.core.errors import InputError, OnePassWarning
from onepass_jax.data.blocks import Cells
from onepass_jax.data.readers.columns import unnamed
from onepass_jax.data.readers.reader import Options, Parsed
from onepass_jax.data.schema import Schema
from onepass_jax.data.side_columns import ROLES


@dataclasses.dataclass
class GapCounts:
    """What befell the rows of one pass, or of a part of it."""

    kept: int = 0
    dropped: int = 0
    imputed: int = 0
    empty: int = 0  # counted only where a prediction for each row is expected
    missing: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    unseen: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def add(self, other: "GapCounts") -> None:
        self.kept += other.kept
        self.dropped += other.dropped
        self.imputed += other.imputed
        self.empty += other.empty
        self.missing.update(other.missing)

    def require_rows(self, name: str) -> None:
        if self.dropped and not self.kept:
            raise InputError(
                f"{name}: every row has a missing cell ({_listed(self.missing)}). Leave such "
                "columns out with the option ignore, or set the option missing to impute."
            )
        if not self.kept:
            raise InputError(f"{name}, line 1: the file has no rows of data. Check the path.")

    def warn(self, name: str, *, knows_means: bool) -> None:
        rows, unseen = self.kept + self.dropped, self.unseen.copy()
        notes = []
        if self.dropped:
            notes.append(
                f"left out {self.dropped:,} of {rows:,} rows for missing cells "
                f"({_listed(self.missing)}). To keep the rows that lack only a feature, set the "
                "option missing to impute or category."
            )
        if self.imputed:
            filler = "the training mean or commonest category" if knows_means else "0"
            notes.append(
                f"filled missing cells in {self.imputed:,} of {rows:,} rows with {filler} "
                f"({_listed(self.missing)})."
            )
        if self.empty:
            notes.append(
                f"skipped {self.empty:,} empty rows, which get no prediction. If they are rows of "
                "data, write NA in a cell of each."
            )
        if zeros := unseen.pop(0, 0):
            notes.append(
                f"ignored {zeros:,} values with the index 0, as the indices were settled to start "
                "at 1. If they start at 0 in every file, train with the index base 0."
            )
        if unseen:
            notes.append(
                f"categories that training did not have ({_listed(unseen)}) count as their "
                "column's average level. Check their spelling."
            )
        for note in notes:
            warnings.warn(f"{name}: {note}", OnePassWarning, stacklevel=4)


def _listed(counts: collections.Counter) -> str:
    commonest = [f"{count:,} in {column!r}" for column, count in counts.most_common(5)]
    return ", ".join(commonest + ["..."] * (len(counts) > 5))


def handle_missing(parsed: Parsed, options: Options, schema: Schema) -> tuple[Parsed, GapCounts]:
    """Refuse or drop rows with missing cells. Otherwise only those go that lack their target, or
    their offset, weight or group."""
    policy, side = options.missing or schema.missing, options.side
    block, where, empty = parsed
    empty = empty if block.target is None else 0
    words = {} if schema.missing_is_level else block.words
    gaps = {name: _nulls(cells) for name, cells in words.items() if cells.null_count}
    if isinstance(block.numbers, np.ndarray) and block.numbers.dtype.kind == "f":
        absent, names = np.isnan(block.numbers), [*(schema.numeric or ()), *schema.added]
        for at in np.flatnonzero(absent.any(axis=0)).tolist() if absent.any() else ():
            gaps[names[at] if names else unnamed(at)] = absent[:, at]
    no_target = np.zeros(block.rows, bool) if block.target is None else _nulls(block.target)
    if no_target.any():
        gaps[schema.target or "the target"] = no_target
    for role, cells in block.side.items():  # like a target, these are never made up
        if not (absent := _nulls(cells)).any():
            continue
        if block.target is None:
            raise InputError(
                f"{where(int(absent.argmax()))}: the {ROLES[role]} in {side[role]!r} is missing, "
                "and the row cannot be predicted without it. Fill it in, or remove the row."
            )
        gaps[side[role]], no_target = absent, no_target | absent
    if not gaps:
        return parsed, GapCounts(kept=block.rows, empty=empty)

    incomplete = np.logical_or.reduce(list(gaps.values()))
    if policy == "error":
        row = int(incomplete.argmax())
        column = next(name for name, absent in gaps.items() if absent[row])
        raise InputError(
            f"{where(row)}: the cell in {column!r} is missing. Fill it in, or set the option "
            "missing to drop or impute."
        )
    keep = ~(incomplete if policy == "drop" else no_target)
    counts = collections.Counter({name: int(absent.sum()) for name, absent in gaps.items()})
    kept = np.flatnonzero(keep)
    gap_counts = GapCounts(
        len(kept), block.rows - len(kept), int(incomplete[kept].sum()), empty, counts
    )
    return Parsed(block.select(keep), lambda row: where(kept[row])), gap_counts


def _nulls(column: Cells) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return np.isnan(column)
    return column.is_null().to_numpy(zero_copy_only=False)
