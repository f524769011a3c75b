"""`onepass fit --update`: going on from a saved model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from onepass_jax.cli.options import l2_values
from onepass_jax.core.errors import InputError
from onepass_jax.core.tables import printable

if TYPE_CHECKING:
    from onepass_jax.linear import LinearModel

# The options that are about today's files and output. All the others were settled by the first fit.
_FREE = ("train", "update", "model", "resumable", "test", "level", "as_json")
_COLUMNS = ("offset", "weight", "groups")
_FREE_IN_READING = ("missing", "header", "file_format", "decimal", "memory", *_COLUMNS)


def model_to_update(path: Path, destination: Path, context: typer.Context) -> "LinearModel":
    """The saved model. An option that it would ignore is refused, unless it says what is so.

    Other updates of `destination` wait until this command ends.
    """
    from onepass_jax.core.files import exclusive
    from onepass_jax.linear import LinearModel

    def on_wait() -> None:
        print(printable(f"Waiting for another update of {destination} to end."), file=sys.stderr)

    if path.exists():  # else loading says so, and a mistyped name leaves no lock behind
        context.with_resource(exclusive(destination, on_wait))
    model = LinearModel.load(path)
    if not model.resumable:
        raise InputError(
            f"{path} cannot go on learning. Fit it again with --resumable, and with a method other "
            "than batch."
        )
    for option in context.command.params:
        name = option.name or ""
        source = context.get_parameter_source(name)
        if source is None or source.name == "DEFAULT" or name in _FREE + _FREE_IN_READING:
            continue
        if not _is_so(model, name, context.params[name]):
            raise InputError(
                f"{option.opts[0]} was settled when {path} was first fitted, and --update cannot "
                "change it. Leave it out."
            )
    return model


def _is_so(model: "LinearModel", option: str, value: Any) -> bool:
    """Whether the model agrees with an option, so that a daily job can repeat its first command."""
    settings, schema = model.settings, model.schema
    match option:
        case "l2":
            return l2_values(value) == [model.l2]
        case "loss":
            return value == model.loss or (value, model.loss) == ("log", "proportion")
        case "ignore":
            used = {*(schema.numeric or ()), *schema.categories, *schema.added, schema.target}
            return {*value} <= {*(schema.columns or ())} - used
        case "categorical":
            return {*value} <= {*schema.categories}
        case "reference":
            pairs = (pair.partition("=") for pair in value)
            return all(schema.categories.get(name, {}).get(level) == -1 for name, _, level in pairs)
    settled = settings | {"target": schema.target, "scale": schema.scale, "epochs": 1}
    settled |= {"intercept": settings["fit_intercept"], "intervals": bool(settings["intervals"])}
    settled["intervals_for"] = tuple(settings["intervals_for"] or ())
    return bool(value == settled.get(option))
