"""`onepass predict`."""

import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from onepass_jax.cli.options import Decimal, Format, Header, as_cell
from onepass_jax.core.errors import InputError
from onepass_jax.core.progress import progress_bar
from onepass_jax.core.tables import printable


def predict(
    model: Annotated[Path, typer.Argument(help="A file that `onepass fit --model` wrote.")],
    file: Annotated[
        list[str],
        typer.Argument(help="The rows to predict: files or their folder; - for standard input."),
    ],
    probabilities: Annotated[
        bool,
        typer.Option("--probabilities", help="Print each class's probability, in sorted order."),
    ] = False,
    scores: Annotated[bool, typer.Option("--scores", help="Print the scores w·x + b.")] = False,
    offset: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Each row's offset.  [default: as in training]"),
    ] = None,
    no_offset: Annotated[
        bool, typer.Option("--no-offset", help="Take the offset as 0, to predict a rate.")
    ] = False,
    header: Header = None,
    file_format: Format = None,
    decimal: Decimal = None,
) -> None:
    """Print a prediction for each row of a file, one a line.

    The model knows how its training file was read. The target column may be absent, and a missing
    cell takes its column's training mean or commonest category.
    """
    if probabilities and scores:
        raise InputError("Give --probabilities or --scores, not both.")
    if offset is not None and no_offset:
        raise InputError("Give --offset or --no-offset, not both.")

    from onepass_jax.data import Stream
    from onepass_jax.linear import LinearModel
    from onepass_jax.linear.inputs.files import to_predict

    fitted = LinearModel.load(model)
    column = None if no_offset else offset or fitted.schema.side.get("offset")
    has_offset = fitted.settings["has_offset"]
    if has_offset != (no_offset or column is not None):
        raise InputError(
            f"{model} was fitted with an offset. Name its column with --offset, or add --no-offset."
            if has_offset
            else f"{model} was fitted with no offset. Leave out --offset and --no-offset."
        )
    compute = fitted.decision_function if scores else fitted.predict
    compute = fitted.predict_proba if probabilities else compute
    rows = Stream(file, header=header, format=cast(Any, file_format), decimal=cast(Any, decimal))
    on_terminal = sys.stdout.isatty()  # a file or a pipe gets the labels as they are
    spell = (lambda value: printable(as_cell(value))) if on_terminal else as_cell
    show = False if on_terminal else None
    with progress_bar(None, description="predicting", unit=" rows", show=show) as bar:
        for X, _, side in to_predict(rows, fitted.schema, column):
            found = compute(X, offset=0 if no_offset else side.get("offset"))
            columns = found.reshape(X.shape[0], -1).T.tolist()
            cells = zip(*(map(spell, column) for column in columns), strict=True)
            sys.stdout.write("\n".join(map("\t".join, cells)) + "\n")
            bar.update(X.shape[0])
