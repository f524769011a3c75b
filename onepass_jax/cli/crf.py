"""`onepass crf fit` and `onepass crf tag`."""

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from onepass_jax.cli.options import after_saving, check_destination, check_exists
from onepass_jax.core.errors import OnePassWarning
from onepass_jax.core.tables import printable

app = typer.Typer(
    help="Label sequences with a linear-chain conditional random field.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
def fit(
    train: Annotated[
        str,
        Argument(
            help="A token a line with its label last, and a blank line after each sentence. "
            "It may be compressed, or - for standard input."
        ),
    ],
    test: Annotated[str | None, Option(metavar="FILE", help="Report scores on this file.")] = None,
    model: Annotated[Path | None, Option(metavar="FILE", help="Save the model here.")] = None,
    method: Annotated[str, Option(help="auto, sgd, asgd, or batch (also called lbfgs).")] = "auto",
    epochs: Annotated[
        int | None, Option(help="Passes; 1 by default. For batch, a limit on the iterations.")
    ] = None,
    templates: Annotated[
        Path | None,
        Option(metavar="FILE", help="Templates in CRF++'s syntax; the default reads all columns."),
    ] = None,
    min_count: Annotated[int, Option(help="Drop attributes that occur less often.")] = 3,
    c: Annotated[float, Option("--c", "-c", help="The penalty is |w|^2 / 2c.")] = 1.0,
    eta0: Annotated[float | None, Option(help="SGD's first gain; searched for by default.")] = None,
    average_start: Annotated[
        int | None, Option(help="For asgd: average uniformly after this many steps.")
    ] = None,
    shuffle: Annotated[bool, Option(help="Take the sentences in random order.")] = True,
    seed: Annotated[int, Option(help="The seed of that order.")] = 0,
    engine: Annotated[str, Option(help="auto, numba or jax.")] = "auto",
    history: Annotated[bool, Option("--history", help="Measure after every epoch.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train on a file in the CoNLL column format.

    The JSON object has sentences, tokens, classes, parameters, method, epochs, eta0, seconds,
    train_cost and train_loss. --test adds each score with the prefix test_, and --history adds
    history. A bad line in the test file costs no fit: that file is read after --model is saved or,
    with --history or no --model, before the training.
    """
    from onepass_jax import crf
    from onepass_jax.crf.inputs.columns import ColumnFile
    from onepass_jax.crf.model import check_labelled

    if model is not None:
        check_destination(model, [train, test, templates])
    check_exists(test)
    corpus = ColumnFile(train).corpus
    # The model is saved before the test file is read, unless the history needs that file.
    tests_last = model is not None and not history
    held_out = None if test is None or tests_last else ColumnFile(test).corpus
    if held_out is not None and corpus.columns > 1:
        check_labelled(held_out, corpus.columns - 1)
    fitted = crf.fit(
        corpus,
        templates=templates,
        min_count=min_count,
        c=c,
        method=cast(Any, method),  # `fit` checks it
        epochs=epochs,
        shuffle=shuffle,
        seed=seed,
        engine=cast(Any, engine),
        test=held_out if history else None,
        track_cost=history,
        eta0=eta0,
        average_start=average_start,
    )
    if model is not None:
        fitted.save(model)
    last = fitted.history[-1]
    result: dict[str, Any] = {
        "sentences": len(corpus),
        "tokens": int(corpus.starts[-1]),
        "classes": list(fitted.classes),
        "parameters": fitted.weights.size,
        "method": fitted.method,
        "epochs": last.epoch,
        "eta0": fitted.eta0,
        "seconds": last.seconds,
        "train_cost": last.cost,
        "train_loss": last.train_loss,
    }
    if test is not None:
        with after_saving(model):
            evaluation = fitted.evaluate(test if held_out is None else held_out)
        result |= {f"test_{name}": value for name, value in evaluation._asdict().items()}
        if unseen := evaluation.unseen_labels:
            warnings.warn(
                f"{test} has {len(unseen)} label(s) not seen in training: {', '.join(unseen[:5])}"
                f"{', ...' if len(unseen) > 5 else ''}. They count as errors, and their sentences "
                "are left out of the test cost and loss.",
                OnePassWarning,
                stacklevel=1,
            )
    if history:
        result["history"] = [epoch._asdict() for epoch in fitted.history]
    print(json.dumps(result) if as_json else _as_text(result))


@app.command()
def tag(
    model: Annotated[Path, Argument(help="A model saved by `onepass crf fit --model`.")],
    file: Annotated[
        str, Argument(help="The training columns, with or without the label; - for standard input.")
    ],
) -> None:
    """Print a file with one more column: the most probable labels.

    The output is UTF-8. A -DOCSTART- line is kept, and gets the label O.
    """
    from onepass_jax.crf import CRFModel
    from onepass_jax.crf.inputs.columns import ColumnFile

    fitted = CRFModel.load(model)
    lines = ColumnFile(file).with_column(fitted.predict)  # in UTF-8, whatever the locale
    sys.stdout.buffer.writelines(map(_for_terminal, lines) if sys.stdout.isatty() else lines)
    sys.stdout.buffer.flush()


def _for_terminal(line: bytes) -> bytes:
    cells = line.decode().removesuffix("\n").split("\t")
    return "\t".join(map(printable, cells)).encode() + b"\n"


def _as_text(result: dict[str, Any]) -> str:
    lines = []
    if history := result.get("history"):
        names = [name for name, value in history[-1].items() if value is not None]
        rows = [names, *([_spell(epoch[name]) for name in names] for epoch in history)]
        lines = ["".join(f"{cell:>12}" for cell in row) for row in rows] + [""]
    for name, value in (result | {"classes": len(result["classes"])}).items():
        if isinstance(value, str | int | float):
            lines.append(f"{name.replace('_', ' '):<16}{_spell(value)}")
    return "\n".join(lines)


def _spell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.4g}" if abs(value) < 1000 else f"{value:,.0f}"
