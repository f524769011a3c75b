"""`onepass fit`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from onepass_jax.cli.options import (
    Decimal,
    Format,
    Header,
    after_saving,
    as_cell,
    check_destination,
    check_exists,
    l2_values,
)
from onepass_jax.cli.show import records
from onepass_jax.cli.update import model_to_update
from onepass_jax.core.errors import InputError, check_choice, check_level
from onepass_jax.core.tables import Table, printable

if TYPE_CHECKING:
    from onepass_jax.data import Stream
    from onepass_jax.linear import LinearModel

_MEASURES = ("auc", "r2", "deviance")


def _columns(help: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"{help} May be repeated.")


def fit(
    context: typer.Context,
    train: Annotated[
        list[str],
        typer.Argument(help="The training file, its parts or their folder; - for standard input."),
    ],
    test: Annotated[
        str | None, typer.Option(metavar="FILE", help="Report the loss and error on this file.")
    ] = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the model here.")] = None,
    resumable: Annotated[
        bool, typer.Option("--resumable", help="Save what --update needs, with some training rows.")
    ] = False,
    update: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Go on from this model, and save it there or to --model."
        ),
    ] = None,
    loss: Annotated[
        str | None,
        typer.Option(
            help="log, hinge, squared-hinge or smooth-hinge for classes; squared, huber, "
            "poisson, gamma, tweedie or proportion for numbers.  [default: log]"
        ),
    ] = None,
    variance_power: Annotated[
        float | None, typer.Option(help="For tweedie, from 1 to 2.  [default: 1.5]")
    ] = None,
    huber_delta: Annotated[
        float | None, typer.Option(help="Where huber turns straight.  [default: by the residuals]")
    ] = None,
    half_life: Annotated[
        float | None,
        typer.Option(metavar="ROWS", help="A row counts half after so many more, in file order."),
    ] = None,
    frequency_weights: Annotated[
        bool, typer.Option("--frequency-weights", help="Take the weights as numbers of repeats.")
    ] = False,
    l2: Annotated[
        str | None,
        typer.Option(
            metavar="X,Y,...",
            help="The penalty λ, or several to choose from.  "
            "[default: a weak prior in each column's unit; none with intervals]",
        ),
    ] = None,
    method: Annotated[str, typer.Option(help="auto, sgd, asgd, newton or batch.")] = "auto",
    epochs: Annotated[
        int | None,
        typer.Option(
            help="The number of passes.  [default: 1, or more if that is far from enough]"
        ),
    ] = None,
    eta0: Annotated[
        float | None, typer.Option(help="The first gain of sgd or asgd.  [default: searched for]")
    ] = None,
    intercept: Annotated[bool, typer.Option(help="Fit an intercept.")] = True,
    shuffle: Annotated[bool, typer.Option(help="Learn from the rows in a random order.")] = True,
    seed: Annotated[int, typer.Option(help="The seed of that order.")] = 0,
    intervals: Annotated[
        bool, typer.Option("--intervals", help="Print plug-in confidence intervals.")
    ] = False,
    intervals_for: Annotated[
        list[str] | None, _columns("Print intervals for it alone, among any number of levels.")
    ] = None,
    level: Annotated[
        float | None, typer.Option(help="The intervals' coverage.  [default: 0.95]")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save progress here, and resume from it.")
    ] = None,
    checkpoint_seconds: Annotated[
        float | None, typer.Option(help="The time between saves.  [default: 30]")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The column to predict, by name or by number from 0.  [default: the one named "
            "target, label, class or y, or else the last]",
        ),
    ] = None,
    offset: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="A known part of each score, such as log exposure."),
    ] = None,
    weight: Annotated[str | None, typer.Option(metavar="COLUMN", help="Each row's weight.")] = None,
    groups: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Make the intervals robust to clusters with these ids. Give it twice to "
            "cluster two ways.",
        ),
    ] = None,
    ignore: Annotated[list[str] | None, _columns("Leave this column out.")] = None,
    categorical: Annotated[list[str] | None, _columns("Take its cells as categories.")] = None,
    reference: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=LEVEL",
            help="The level that gets no indicator. May be repeated.  [default: the first]",
        ),
    ] = None,
    missing: Annotated[
        str | None,
        typer.Option(
            help="For a missing cell: drop its row, impute, category or error.  [default: drop; "
            "with --update, as in the first fit]"
        ),
    ] = None,
    scale: Annotated[
        str | None, typer.Option(help="standard (each column) or unit (each row).  [default: none]")
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="Every label, if a large file has some only late."),
    ] = None,
    header: Header = None,
    file_format: Format = None,
    decimal: Decimal = None,
    index_base: Annotated[
        int | None, typer.Option(help="The first LIBSVM index.  [default: 0 if it occurs, else 1]")
    ] = None,
    memory: Annotated[float, typer.Option(metavar="MIB", help="Room for shuffling.")] = 256,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Fit a linear model to a file of any size.

    It may be LIBSVM, CSV, Parquet, .npy, .npz or IDX, and compressed with gzip, bzip2 or xz.
    """
    if test == "-" and test in train:
        raise InputError("Standard input can be the training file or the test file, not both.")
    fitted = None if update is None else model_to_update(update, model or update, context)
    if fitted is not None:
        model, resumable, intervals = model or update, True, fitted.stderr is not None
    if resumable and (model is None or method == "batch"):
        raise InputError("--resumable needs --model FILE, and a method other than batch.")
    if level is not None and not (intervals or intervals_for):
        raise InputError("--level is the coverage of intervals. Add --intervals, or leave it out.")
    if groups is not None and not (intervals or intervals_for):
        raise InputError("--groups changes only the intervals. Add --intervals, or leave it out.")
    if frequency_weights and weight is None and fitted is None:
        raise InputError("--frequency-weights has no weights to count. Add --weight COLUMN.")
    if checkpoint_seconds is not None and checkpoint is None:
        raise InputError("--checkpoint-seconds has no file to save to. Add --checkpoint FILE.")
    level = 0.95 if level is None else level
    check_level(level)
    if model is not None:
        check_destination(model, [*train, test, checkpoint])
    check_exists(test)
    l2_values(l2)

    from onepass_jax import linear
    from onepass_jax.core.losses import LOSSES
    from onepass_jax.data import Stream
    from onepass_jax.linear.inputs.files import surveyed
    from onepass_jax.linear.inputs.side import Side

    shared: dict[str, Any] = {
        "missing": missing,
        "header": header,
        "format": file_format,
        "memory": memory,
        "decimal": decimal,
    }
    held_out = None if test is None else Stream(test, **shared)
    if fitted is not None:
        fitted.partial_fit(
            Stream(train, **shared), sample_weight=weight, offset=offset, groups=groups
        )
        return _finish(fitted, model, resumable, held_out, level, as_json, offset)
    stream = Stream(
        train,
        target=target,
        ignore=ignore or (),
        categorical=categorical or (),
        scale=cast(Any, scale),
        index_base=index_base,
        reference=_references(reference or []),
        **shared,
    )
    stream = Side.beside(stream, weight, offset, groups).attached(stream)
    stream, _ = surveyed(stream, check_choice("loss", loss or "log", LOSSES), None)
    print(stream.schema, end="\n\n", file=sys.stderr)
    # What is to be kept is saved before the test file is read. With nothing to keep, `fit` takes
    # that file, and so tells of a fault at its start before the training.
    tests_last = model is not None or checkpoint is not None
    fitted = linear.fit(
        stream,
        loss=loss,
        variance_power=variance_power,
        huber_delta=huber_delta,
        half_life=half_life,
        sample_weight=weight,
        offset=offset,
        groups=groups,
        frequency_weights=frequency_weights,
        l2=l2_values(l2),
        method=cast(Any, method),  # `fit` checks it
        epochs=epochs,
        eta0=eta0,
        fit_intercept=intercept,
        shuffle=shuffle,
        seed=seed,
        classes=None if classes is None else _labels(classes, stream),
        test=None if tests_last else held_out,
        intervals="plug-in" if intervals else None,
        intervals_for=intervals_for or None,
        checkpoint=checkpoint,
        checkpoint_seconds=30 if checkpoint_seconds is None else checkpoint_seconds,
    )
    return _finish(fitted, model, resumable, held_out if tests_last else None, level, as_json)


def _finish(
    fitted: "LinearModel",
    model: Path | None,
    resumable: bool,
    held_out: "Stream | None",
    level: float,
    as_json: bool,
    offset: str | None = None,
) -> None:
    """Save the model, test it, and report."""
    if model is not None:
        fitted.save(model, resumable=resumable)
    if held_out is not None:
        with after_saving(model):
            fitted.test_scores = scores = fitted.evaluate(held_out, offset=offset)
        last = fitted.history[-1]
        fitted.history[-1] = last._replace(test_loss=scores.loss, test_error=scores.error)
        if model is not None:
            fitted.save(model, resumable=resumable)  # now with these scores in its history
    report, intervals = _report(fitted), fitted.stderr is not None
    if as_json:
        tried = [dict(zip(each._fields[:2], each[:2], strict=True)) for each in fitted.candidates]
        report |= {"candidates": tried or None}
        print(json.dumps(report | {"intervals": records(fitted, level) if intervals else None}))
        return
    print(_as_text(report) + (f"\n\n{fitted.summary(level)}" if intervals else ""))
    if fitted.candidates:
        rows = [[f"{l2:g}", f"{loss:.6g}"] for l2, loss, _ in fitted.candidates]
        print(Table.of("", [["l2", "estimated test loss"], *rows], text=[0]))


def _references(pairs: list[str]) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"--reference must be like city=Paris, but is {bad[0]!r}.")
    return {column: level for column, _, level in (pair.partition("=") for pair in pairs)}


def _labels(listed: str, stream: "Stream") -> list[str] | list[float]:
    words = [word.strip() for word in listed.split(",")]
    if stream.schema.labels is not None:
        return words
    try:
        return [float(word) for word in words]
    except ValueError:
        raise InputError(f"The labels are numbers, but --classes is {listed!r}.") from None


def _report(model: "LinearModel") -> dict[str, Any]:
    last = model.history[-1]
    return {
        "examples": model.examples,
        "features": model.coef.shape[-1],
        "target": model.schema.target,
        "classes": None if model.classes is None else model.classes.tolist(),
        "loss": model.loss,
        "l2": model.l2,
        "huber_delta": model.huber_delta,
        "rule": model.rule,
        "passes": None if model.method == "batch" else model.passes,
        "seconds": last.seconds,
        "progressive_loss": model.progressive_loss,
        "gap": model.gap,
        "test_loss": last.test_loss,
        "test_error": last.test_error,
        **{f"test_{name}": getattr(model.test_scores, name, None) for name in _MEASURES},
    }


def _as_text(report: dict[str, Any]) -> str:
    def show(key: str, value: Any) -> str:
        if key == "classes":
            return ", ".join(map(as_cell, value)) if len(value) <= 10 else str(len(value))
        if key in ("gap", "test_error"):
            return f"{value:.2%}"
        if isinstance(value, float):
            return f"{value:.2f}" if key == "seconds" else f"{value:.6g}"
        return f"{value:,}" if isinstance(value, int) else value

    known = ((key, value) for key, value in report.items() if value is not None)
    lines = (f"{key.replace('_', ' '):<18}{show(key, value)}" for key, value in known)
    return "\n".join(map(printable, lines))
