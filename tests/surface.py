"""The public surface, as lines of text. `python -m tests.surface` records today's."""

import dataclasses
import inspect
from pathlib import Path

import typer

import onepass_jax as op
import onepass_jax.sklearn
from onepass_jax.cli.app import app
from onepass_jax.crf import model as crf_model
from onepass_jax.crf.scores import ChunkScores
from onepass_jax.linear import evaluation
from onepass_jax.linear.training import epochs
from onepass_jax.studies.results import exports

RECORD = Path(__file__).parent / "fixtures" / "public-surface.txt"


def public_objects(module=op, path="op"):
    """Each public function, class and constant, by its dotted name."""
    for name in sorted({*module.__all__, *["sklearn"] * (module is op)}):
        item = onepass_jax.sklearn if name == "sklearn" else getattr(module, name)
        if inspect.ismodule(item):
            yield from public_objects(item, f"{path}.{name}")
        else:
            yield f"{path}.{name}", item


def parameters(path, function):
    """A line for each parameter, so that a diff of the record shows just what changed."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(found):
        where = f" at {place}" if p.kind <= p.POSITIONAL_OR_KEYWORD else ""
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"{path} takes {p.replace(annotation=p.empty, default=p.empty)}{where}{default}"


def members(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("onepass_jax")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if name[0] != "_" and not name.endswith("_request")):
        member = getattr(cls, name, None)
        yield f"{path}.{name}"
        if inspect.isroutine(member):
            yield from parameters(f"{path}.{name}", member)
    if hasattr(cls, "_fields"):
        yield f"{path} unpacks as {cls._fields}"


def flags(command, path="onepass"):
    for name, child in getattr(command, "commands", {}).items():
        yield from flags(child, f"{path} {name}")
    for place, p in enumerate(command.params):
        if p.param_type_name == "argument":
            yield f"{path} takes {p.name.upper()} at {place}"
        else:
            default = "" if p.default is None else f" = {p.default}"
            yield f"{path} takes {'/'.join(p.opts + p.secondary_opts)}{default}"


# Public functions return these, so their members are promised, though their names are not.
RETURNED = {
    "LinearModel.history[]": epochs.Epoch,
    "LinearModel.evaluate()": evaluation.Evaluation,
    "CRFModel.history[]": crf_model.Epoch,
    "CRFModel.evaluate()": crf_model.Evaluation,
    "StudyResult.summary()": exports.StudyTable,
    "chunk_scores()": ChunkScores,
}


# The library makes these, and users only read them, so their constructors are not promised.
def is_result(cls):
    made_by_users = ("Problem", "Method")
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, tuple | BaseException)
    return is_record and cls.__name__ not in made_by_users


def lines():
    described = set()
    for path, item in sorted(public_objects(), key=lambda pair: pair[0].count(".")):
        yield path
        if item in described:  # under a shorter name
            continue
        described.add(item)
        if inspect.isclass(item):
            yield from members(path, item)
        if callable(item) and not (inspect.isclass(item) and is_result(item)):
            yield from parameters(path, item)
    for path, cls in RETURNED.items():
        yield from members(path, cls)
    yield from flags(typer.main.get_command(app))


def current():
    return sorted(set(lines()))


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in current()), "utf-8")
