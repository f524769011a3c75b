"""The `onepass` command, and how errors and warnings become messages and an exit status.

The commands import the library inside their functions, so that `--help` loads neither JAX nor
Numba.
"""

import sys
import warnings
from typing import NoReturn

import typer

from onepass_jax.cli import crf
from onepass_jax.cli.data import data
from onepass_jax.cli.fit import fit
from onepass_jax.cli.predict import predict
from onepass_jax.cli.verify import verify
from onepass_jax.core.errors import DivergenceError, InputError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(verify)
app.command()(fit)
app.command()(predict)
app.command()(data)
app.add_typer(crf.app, name="crf")


@app.callback()
def _describe() -> None:
    """One-pass learning: verify its theory, and fit models to files."""


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _fail(error: Exception, status: int) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    """Run the command. Exit status: 0; 1 for no pass or a diverged fit; 2 for bad input."""
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        try:
            app(arguments, prog_name="onepass")
        except (InputError, OSError) as error:
            _fail(error, 2)
        except DivergenceError as error:
            _fail(error, 1)
