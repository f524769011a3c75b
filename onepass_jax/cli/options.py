"""What several commands share."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

from onepass_jax.core.errors import InputError

Header = Annotated[
    bool | None, typer.Option(help="Whether a table has a header.  [default: by content]")
]
Decimal = Annotated[
    str | None,
    typer.Option(metavar="MARK", help="A table's decimal mark: . or ,  [default: by content]"),
]
Format = Annotated[
    str | None,
    typer.Option("--format", help="libsvm, csv, parquet, npy, npz or idx.  [default: by content]"),
]


class WithParts(typer.core.TyperCommand):
    """A command whose argument may be many files."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A shell turns `--test a*.csv` into many words, and all but one would be trained on."""
        after = args[args.index("--test") + 1 :][:2] if "--test" in args else []
        rest = super().parse_args(ctx, args)
        if len(ctx.params["train"] or ()) > 1 and set(after[1:]) & set(ctx.params["train"]):
            raise InputError(
                f"{after[1]} follows --test {after[0]}, but would be trained on. Put the "
                "training files first, and give --test a folder, or a pattern in quotes."
            )
        return rest


def check_destination(model: Path, inputs: Sequence[str | Path | None]) -> None:
    """Before the work, so that a slip of the hand costs neither the fit nor the data."""
    if model.is_dir() or not model.resolve().parent.is_dir():
        raise InputError(f"Cannot write {model}. Give --model a file name in a folder that exists.")
    from onepass_jax.core.files import check_replaceable  # NumPy, which --help does not need
    from onepass_jax.data.readers.listing import files_in

    check_replaceable(model)
    for path in map(Path, (file for given in inputs if given for file in files_in(given))):
        is_linked = model.exists() and path.exists() and model.samefile(path)
        if is_linked or model.resolve() == path.resolve():
            raise InputError(
                f"{model} is one of the input files, and the model would overwrite it. Give "
                "--model another name."
            )


def check_exists(test: str | None) -> None:
    """A mistyped path is told at once, though the file is read only after the fit."""
    from onepass_jax.data.readers.listing import files_in

    try:
        if test is not None and test != "-":
            Path(files_in(test)[0]).stat()
    except OSError as error:
        raise InputError(f"Cannot read {test}: {error.strerror}. Check the path.") from error


@contextlib.contextmanager
def after_saving(model: Path | None) -> Iterator[None]:
    """Add to an error in the test file that the fit is not lost."""
    try:
        yield
    except InputError as error:
        if model is None:
            raise
        raise InputError(f"{error} The model is saved in {model}.") from error


def l2_values(listed: str | None) -> list[float] | None:
    """Numbers between commas. 0,01 is refused, as it may be one number with a decimal comma."""
    if listed is None:
        return None
    if re.search(r"(^|,)\s*\d+,0\d|^\s*0,\d+\s*$", listed):
        raise InputError(f"--l2 is {listed!r}. Write a decimal point, as in 0.01, or 0.0,1.0.")
    try:
        return [float(word) for word in listed.split(",")]
    except ValueError:
        raise InputError(f"--l2 must be like 0.001 or 1e-5,1e-4, but is {listed!r}.") from None


def as_cell(value: object) -> str:
    """A label or a number, in full and on one line. The label 1.0 is written 1."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return " ".join(str(value).splitlines())
