"""The file of a study's results. `StudyResult.save` describes the format."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from onepass_jax import theory
from onepass_jax.core.errors import InputError
from onepass_jax.core.files import PathLike, load_archive, save_archive
from onepass_jax.forecasts import Forecast, NetworkForecast
from onepass_jax.studies.results.metric import Metric
from onepass_jax.studies.results.records import MethodResult

_KIND = "study result"
_VERSION = 5  # earlier versions lack the fields that have defaults


def save(path: PathLike, result: Any) -> None:
    arrays: dict[str, np.ndarray] = {}
    metadata = {"result": _encode(result, arrays)}
    save_archive(path, kind=_KIND, version=_VERSION, metadata=metadata, arrays=arrays)


def load(path: PathLike) -> dict[str, Any]:
    """The fields of a `StudyResult`."""
    archive = load_archive(path, kind=_KIND, newest_version=_VERSION)
    try:
        fields = _decode(archive.metadata["result"], archive.arrays)
        fields["methods"] = {
            name: _method(method, fields["batch_size"])
            for name, method in fields["methods"].items()
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Run the study again.") from error
    return fields


def _method(fields: dict[str, Any], batch_size: int) -> MethodResult:
    if "variances" not in fields:  # before version 3
        variances = np.diagonal(fields["covariance"], 0, 1, 2).copy()
        fields |= {"batch_size": batch_size, "variances": variances}
    for kind in ("metrics", "errors", "controlled"):
        fields[kind] = {name: Metric(**each) for name, each in fields.get(kind, {}).items()}
    fields["exact"] = fields["exact"] and theory.Curve(**fields["exact"])
    if forecast := fields.get("forecast"):
        fields["forecast"] = (NetworkForecast if "loss" in forecast else Forecast)(**forecast)
    return MethodResult(**fields)


def _encode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for a tree, with each container or array as {its kind: its contents}."""
    if node is None or isinstance(node, str | int | float):
        return node
    if isinstance(node, np.ndarray):
        name = str(len(arrays))
        arrays[name] = node
        return {"array": name}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_encode(child, arrays) for child in node]}
    return {"dict": [[key, _encode(child, arrays)] for key, child in _items(node).items()]}


def _items(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return {k if isinstance(k, int | str) else str(k): child for k, child in node.items()}
    if dataclasses.is_dataclass(node) and not jax.tree_util.is_tree_node(type(node)):
        return vars(node)
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _decode(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, contents),) = node.items()
    if kind == "array":
        return arrays[contents]
    if kind == "dict":
        return {key: _decode(child, arrays) for key, child in contents}
    return {"list": list, "tuple": tuple}[kind](_decode(child, arrays) for child in contents)
