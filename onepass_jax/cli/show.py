"""`onepass show`."""

import csv
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onepass_jax.cli.options import as_cell
from onepass_jax.core.errors import InputError, check_level
from onepass_jax.core.tables import printable

if TYPE_CHECKING:
    from onepass_jax.linear import LinearModel

_FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet runs a cell that starts so


def show(
    model: Annotated[Path, typer.Argument(help="A file that `onepass fit --model` wrote.")],
    level: Annotated[
        float | None, typer.Option(help="The intervals' coverage.  [default: 0.95]")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print a model's coefficients by name, with their intervals if it has them."""
    if as_csv and as_json:
        raise InputError("Give --csv or --json, not both.")

    from onepass_jax.linear import LinearModel

    fitted = LinearModel.load(model)
    if level is not None and fitted.stderr is None:
        raise InputError(f"{model} has no intervals. Leave --level out, or fit with --intervals.")
    level = check_level(0.95 if level is None else level)
    if not (as_csv or as_json):
        return print(fitted.summary(level))
    for note in fitted.notes:  # the table has them below it
        print(f"warning: {printable(note)}", file=sys.stderr)
    if as_json:
        classes = None if fitted.classes is None else fitted.classes.tolist()
        facts = {"loss": fitted.loss, "l2": fitted.l2, "examples": fitted.examples}
        return print(json.dumps(facts | {"classes": classes, "estimates": records(fitted, level)}))
    columns, writer = fitted.estimates(level), csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*(map(_csv_cell, column) for column in columns.values()), strict=True))


def records(model: "LinearModel", level: float) -> list[dict[str, Any]]:
    """An object for each parameter. JSON has neither infinity nor NaN, so they become None."""
    columns = model.estimates(level)
    return [
        {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in zip(columns, row, strict=True)
        }
        for row in zip(*columns.values(), strict=True)
    ]


def _csv_cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if isinstance(value, float) and math.isnan(value) else as_cell(value)
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
