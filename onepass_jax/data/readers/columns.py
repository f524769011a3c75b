"""Which column of a table is the target, which are features, and where another file has them."""

import collections
import difflib
import re
import unicodedata
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from onepass_jax.core.errors import InputError
from onepass_jax.data import levels
from onepass_jax.data.blocks import GROUP_ROLES, Role
from onepass_jax.data.readers.reader import MISSING, Column, Layout, Options
from onepass_jax.data.schema import REFERENCE, Schema
from onepass_jax.data.side_columns import ROLES

_TARGET_NAMES = ("target", "label", "class")


def unnamed(position: int) -> str:
    return f"column {position}"


def loosely(name: str) -> str:
    """A column's name without what people vary: letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def arrange(
    file: str, columns: Sequence[Column], options: Options, schema: Schema | None
) -> tuple[Schema, Layout]:
    """The schema, made from these columns unless it is given, and their layout."""
    named = any(x.name != unnamed(at) and not x.is_filler for at, x in enumerate(columns))
    columns, keys = list(columns), {}
    for column, cell in options.part.keys if options.part else ():
        if all(column.name != other.name for other in columns):
            keys[len(columns)] = cell
            columns.append(column)
    names = [column.name for column in columns]
    usable = [position for position, column in enumerate(columns) if not column.is_filler]
    if not usable:
        raise InputError(f"{file} has no columns with data. Check the path.")
    finder = _Finder(file, names)
    is_new = schema is None
    schema = schema or _new_schema(finder, columns, usable, options, keys)
    wanted = [*(schema.numeric or ()), *schema.added, *schema.categories]
    by_position = all(re.fullmatch(r"column \d+", name) for name in wanted)
    if schema.numeric is not None and (names == schema.columns or (named and not by_position)):
        positions = [finder.find(name) for name in wanted]
        side = _side(file, options, {x: finder.get(x) for x in options.side.values()})
        target = None
        if options.labelled and options.target is not None:
            target = finder.find(options.target)
        elif options.labelled and schema.target is not None:
            target = finder.find(schema.target)
        elif options.labelled:
            target = _default_target(names, sorted(set(usable) - {*positions, *side.values()}))
    else:
        positions, target, others = _match_positions(finder, usable, wanted, options, schema)
        by_order = {x: others.get(x) for x in schema.columns or ()}
        found = {x: by_order[x] if x in by_order else finder.get(x) for x in options.side.values()}
        side = _side(file, options, found)
    if options.labelled and target is None:
        raise InputError(f"{file} has the features but no target column. Add it.")
    numeric = positions[: len(positions) - len(schema.categories)]
    text = dict(zip(schema.categories, positions[len(numeric) :], strict=True))
    target = target if options.labelled else None
    declared = {column.name for column in columns if column.is_declared or column.is_code}
    declared |= {names[finder.find(name)] for name in options.categorical} if is_new else {*text}
    known: dict[int, Container[str]] = {
        at: schema.categories[name].keys() for name, at in text.items()
    }
    if target is not None and schema.labels is not None:
        known[target] = schema.labels.keys()
    for at in (side[role] for role in GROUP_ROLES if role in side):
        known.setdefault(at, MISSING if columns[at].is_typed else ())
    settles = is_new or (options.part is not None and options.part.is_new)
    literal = {}
    for at, words in known.items():
        marks = {
            mark for mark in MISSING[1:] if mark in words or (settles and columns[at].is_typed)
        }
        is_open = settles or names[at] in schema.folded or at in map(side.get, GROUP_ROLES)
        literal[at] = frozenset(marks | {"NA"} if is_open and columns[at].has_na_code else marks)
    is_coded = target is not None and (columns[target].is_spelled or columns[target].is_long)
    text_target = schema.labels is not None
    return schema, Layout(
        names,
        numeric,
        text,
        target,
        text_target,
        frozenset(declared),
        literal,
        is_coded,
        side,
        keys,
    )


def _side(file: str, options: Options, found: Mapping[str, int | None]) -> dict[Role, int]:
    side = {role: at for role, name in options.side.items() if (at := found[name]) is not None}
    for role in options.side.keys() - side.keys() - {*options.may_lack}:
        raise InputError(
            f"{file} has no column {options.side[role]!r}, which holds each row's {ROLES[role]}. "
            f"Add it, or name another as {role}."
        )
    return side


class _Finder:
    def __init__(self, file: str, names: list[str]) -> None:
        self.file, self.names = file, names
        self._exact, self._loose = collections.defaultdict(list), collections.defaultdict(list)
        for position, name in enumerate(names):
            self._exact[name].append(position)
            self._loose[loosely(name)].append(position)

    def get(self, column: str | int) -> int | None:
        """The position of a column given by name, or by number from 0."""
        if isinstance(column, str):
            matches = self._exact.get(column) or self._loose.get(loosely(column), [])
            if len(matches) > 1:
                raise InputError(
                    f"{self.file}: columns {matches[0]} and {matches[1]} of the header are both "
                    f"named {column!r}. Rename one."
                )
            if matches:
                return matches[0]
        if re.fullmatch(r"-?[0-9]+", str(column)) and -len(self.names) <= int(column) < len(
            self.names
        ):
            return int(column) % len(self.names)
        return None

    def find(self, column: str | int) -> int:
        if (position := self.get(column)) is not None:
            return position
        close = difflib.get_close_matches(str(column), self.names, n=1)
        shown = ", ".join(self.names[:20]) + (", ..." if len(self.names) > 20 else "")
        hint = f"Is it {close[0]!r}? " if close else ""
        raise InputError(
            f"{self.file} has no column {column!r}. {hint}Its columns, from 0, are: {shown}."
        )


def named_target(names: list[str], candidates: Iterable[int]) -> int | None:
    """The column whose name says that it is the target. A y that follows x is a coordinate."""
    loose = {position: loosely(names[position]) for position in candidates}
    named = [at for at, name in loose.items() if name in _TARGET_NAMES]
    ys = [at for at, name in loose.items() if name == "y" and loose.get(at - 1) != "x"]
    return max(named or ys, default=None)


def _default_target(names: list[str], candidates: list[int]) -> int | None:
    named = named_target(names, candidates)
    return max(candidates, default=None) if named is None else named


def _new_schema(
    finder: _Finder,
    columns: Sequence[Column],
    usable: list[int],
    options: Options,
    keys: Collection[int],
) -> Schema:
    find = finder.get if options.part else finder.find  # what is ignored may be in other parts only
    side = {role: finder.find(column) for role, column in options.side.items()}
    as_they_stand = {finder.find(column) for column in options.categorical}
    text = as_they_stand | {position for position in usable if columns[position].is_declared}
    also_feature = text & {*map(side.get, GROUP_ROLES)}
    ignored = {*map(find, options.ignore), *set(side.values()) - also_feature}
    text |= {finder.find(column) for column in (options.part.text if options.part else ())}
    text |= {position for position in usable if columns[position].is_text}
    kept = [position for position in usable if position not in ignored]
    target = named_target(finder.names, kept)
    if options.target is not None:
        target = finder.find(options.target)
    elif target is None and options.labelled:
        target = max({*kept} - {*keys, *also_feature}, default=None)
    for role, position in side.items():
        if position == target:
            raise InputError(
                f"{finder.file}: {finder.names[position]!r} cannot be both the target and {role}."
            )
    features = [position for position in kept if position != target]
    if (target is None and options.labelled) or not features:
        raise InputError(
            f"{finder.file}, line 1: there is no column for a feature beside the target. A table's "
            "cells are separated by commas, semicolons, tabs, bars or spaces, and a LIBSVM line "
            "reads like: -1 3:0.5 17:2"
        )
    text |= {position for position in features if columns[position].is_code}
    if target is not None and (
        (columns[target].is_spelled and options.classifies)
        or (columns[target].is_long and options.classifies is not False)
    ):
        text.add(target)
    numeric = [finder.names[position] for position in features if position not in text]
    categories = {finder.names[at]: levels.Levels() for at in features if at in text}
    for column, level in (options.reference or {}).items():
        if (name := finder.names[finder.find(column)]) not in categories:
            raise InputError(
                f"{finder.file}: {name!r} is not a text feature, so it has no reference level. If "
                "its numbers are categories, name it in the option categorical too."
            )
        categories[name][levels.key(str(level))] = REFERENCE
    return Schema(
        width=len(numeric),
        columns=finder.names,
        numeric=numeric,
        categories=categories,
        target=None if target is None else finder.names[target],
        labels={} if target in text else None,
        missing_is_level=options.missing == "category",
        side={role: finder.names[position] for role, position in side.items()},
        missing=options.missing or "drop",
        folded=[finder.names[at] for at in features if at in text - as_they_stand],
    )


def _match_positions(
    finder: _Finder, usable: list[int], wanted: list[str], options: Options, schema: Schema
) -> tuple[list[int], int | None, dict[str, int]]:
    """Without names on both sides, the file must have the training columns in their order.

    Returns the positions of the features, of the target, and of each training column.
    """
    if schema.columns is None:
        side = {finder.get(name) for name in options.side.values()}
        usable = [position for position in usable if position not in side]
        if len(usable) == schema.width:
            return usable, None, {}
        if len(usable) == schema.width + 1:
            target = _default_target(finder.names, usable)
            target = target if options.target is None else finder.find(options.target)
            return [position for position in usable if position != target], target, {}
    else:
        needed = {*wanted, schema.target}
        for kept in (set(schema.columns), needed | {*options.side.values()}, needed):
            for names in (kept, kept - {schema.target}):
                order = [name for name in schema.columns if name in names]
                if len(order) == len(usable):
                    at = dict(zip(order, usable, strict=True))
                    return [at[name] for name in wanted], at.get(schema.target or ""), at
    raise InputError(
        f"{finder.file} has {len(usable)} columns, but the training data had "
        f"{len(wanted) or schema.width} beside the target. Give the same columns in the same order."
    )
