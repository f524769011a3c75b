"""A linear model's file, to and from the fields of a `LinearModel`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.files import PathLike, load_archive, save_archive
from onepass_jax.data.schema import Schema
from onepass_jax.linear.common.learner import Outcome
from onepass_jax.linear.inputs.labels import loss_for
from onepass_jax.linear.intervals.covariance import Intervals
from onepass_jax.linear.intervals.parameters import every_column
from onepass_jax.linear.methods import learner_class
from onepass_jax.linear.settings import Settings
from onepass_jax.linear.training.epochs import Epoch

_KIND, _VERSION = "linear model", 5  # each version adds fields, which have defaults
_STATE = "state."  # the prefix of the trainer's arrays


def save(path: PathLike, fields: Mapping[str, Any]) -> None:
    outcome, schema, found = fields["_outcome"], fields["_schema"], fields["_intervals"]
    arrays = {_STATE + name: array for name, array in (fields["_state"] or {}).items()}
    arrays["theta"] = outcome.theta
    if fields["classes"] is not None:
        arrays["classes"] = fields["classes"]
    metadata = {
        "settings": dataclasses.asdict(fields["_settings"]),
        "rule": outcome.rule,
        "eta0": outcome.eta0,
        "gap": outcome.gap,
        "price": outcome.price,
        "feature_names": fields["feature_names"],
        "examples": fields["examples"],
        "history": [epoch._asdict() for epoch in fields["history"]],
        "schema": schema and vars(schema),
        "progressive": fields["_progressive"],
    }
    if found is not None:
        facts = metadata["intervals"] = found._asdict()
        arrays |= {name: facts.pop(name) for name in ("covariance", "effective_examples")}
    save_archive(path, kind=_KIND, version=_VERSION, metadata=metadata, arrays=arrays)


def load(path: PathLike) -> dict[str, Any]:
    _, metadata, arrays = load_archive(path, kind=_KIND, newest_version=_VERSION)
    try:
        return _fields(metadata, arrays)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Save the model again.") from error


def _fields(metadata: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    settings = Settings(**metadata["settings"])
    learner_class(settings)  # which refuses options that do not go together
    theta, classes = arrays["theta"].astype(np.float64, copy=False), arrays.get("classes")
    outputs = loss_for(settings, classes).outputs
    if theta.shape[1:] != (outputs,) or not (theta.size and np.isfinite(theta).all()):
        raise ValueError("its weights do not fit its classes")
    state = {name.removeprefix(_STATE): arrays[name] for name in arrays if name.startswith(_STATE)}
    found = None
    if "intervals" in metadata:
        matrices = arrays["covariance"], arrays["effective_examples"]
        every = {"columns": every_column(len(theta) - 1, settings.fit_intercept)}  # in older files
        found = Intervals(*matrices, **every | metadata["intervals"])
        if theta[found.columns].size != len(found.covariance):
            raise ValueError("its intervals do not fit its weights")
    return {
        "_settings": settings,
        "_outcome": Outcome(
            theta,
            metadata["rule"],
            eta0=metadata["eta0"],
            gap=metadata.get("gap"),
            price=metadata.get("price", 0.0),
        ),
        "_state": state or None,
        "classes": classes,
        "feature_names": metadata["feature_names"],
        "examples": metadata["examples"],
        "history": [Epoch(**epoch) for epoch in metadata["history"]],
        "_schema": Schema(**metadata["schema"]) if metadata.get("schema") else None,
        "_intervals": found,
        "_progressive": metadata.get("progressive") and tuple(metadata["progressive"]),
    }
