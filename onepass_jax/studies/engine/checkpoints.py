"""A study's checkpoint: a folder with a file for each tile. docs/scaling.md has the format."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.core.files import discard_drafts, load_archive, save_archive
from onepass_jax.core.runs_last import Value
from onepass_jax.problems import Problem
from onepass_jax.problems.population import flatten
from onepass_jax.studies.engine.draws import Bookmark
from onepass_jax.studies.engine.lanes import Lane, Tile
from onepass_jax.studies.engine.tiles import Progress, fetch
from onepass_jax.transforms.preconditioners import HessianState

_KIND = "study checkpoint"
_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Each file says which settings it belongs to, so it is whole in itself.

    Attributes:
        folder: Where the files are.
        seconds: The least time between two saves of a tile.
        names: Of the lanes.
        settings: Numbers that tell this study from another, by what an error should call them.
        reduction: More of them, if each record is reduced at once; None if records are whole.
    """

    folder: Path
    seconds: float
    names: Sequence[str]
    settings: Mapping[str, np.ndarray]
    reduction: Mapping[str, np.ndarray] | None = None

    def check_folder(self) -> None:
        """Refuse a folder of other settings before any work, and before writing into it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in sorted(self.folder.glob("runs-*.npz"))[:1]:
            self._read(path)

    def saved_runs(self) -> list[range]:
        """The runs of each file in the folder."""
        names = (
            re.fullmatch(r"runs-(\d+)-(\d+)\.npz", path.name) for path in self.folder.iterdir()
        )
        return [range(int(name[1]), int(name[2]) + 1) for name in names if name]

    def save(
        self, tile: Tile, progress: Sequence[Progress], basis: np.ndarray, bookmark: Bookmark
    ) -> None:
        """`basis` has what reduced records depend on, and a longer or wider study may change."""
        fetch(progress)
        settings = {**self.settings, **(self.reduction or {})}
        arrays = {f"setting {i}": value for i, value in enumerate(settings.values())}
        lanes = {}
        for i, (name, at) in enumerate(zip(self.names, progress, strict=True)):
            for j, leaf in enumerate(jax.tree.leaves(at.state)):
                arrays[f"{i} state {j}"] = _to_numpy(leaf)
            records = list(at.observed.values())
            kinds = list(records[0]) if records else []
            for kind in kinds:
                arrays[f"{i} {kind}"] = np.stack([record[kind] for record in records])
            lanes[name] = {"index": i, "step": at.step, "records": [*at.observed], "kinds": kinds}
        metadata = {"settings": list(settings), "lanes": lanes}
        if self.reduction is not None:
            arrays["basis"] = basis
        if bookmark.state is not None:
            arrays["sequence step"] = np.array(bookmark.step)
            for j, leaf in enumerate(jax.tree.leaves(bookmark.state)):
                arrays[f"sequence state {j}"] = _to_numpy(leaf)
        save_archive(
            self._path(tile), kind=_KIND, version=_VERSION, metadata=metadata, arrays=arrays
        )

    def load(
        self, tile: Tile, lanes: Sequence[Lane], basis: np.ndarray, bookmark: Bookmark
    ) -> list[Any]:
        """Each lane's progress, or None where it must start afresh. It moves the bookmark."""
        discard_drafts(self._path(tile))
        if not self._path(tile).exists():
            return [None] * len(lanes)
        metadata, arrays = self._read(self._path(tile))
        if "basis" in arrays and not np.allclose(arrays["basis"], basis, rtol=1e-9, atol=1e-12):
            return [None] * len(lanes)
        if "sequence step" in arrays:
            likes, structure = jax.tree.flatten(tile.draws.state_shapes())
            leaves = [_from_numpy(arrays[f"sequence state {j}"], x) for j, x in enumerate(likes)]
            bookmark.step = int(arrays["sequence step"])
            bookmark.state = jax.tree.unflatten(structure, leaves)
        found = []
        for name, lane in zip(self.names, lanes, strict=True):
            saved = metadata["lanes"][name]
            i, (likes, structure) = saved["index"], jax.tree.flatten(lane.shapes(tile))
            leaves = [_from_numpy(arrays[f"{i} state {j}"], like) for j, like in enumerate(likes)]
            observed = {
                step: {kind: arrays[f"{i} {kind}"][row] for kind in saved["kinds"]}
                for row, step in enumerate(saved["records"])
            }
            state = _with_packed_hessians(jax.tree.unflatten(structure, leaves))
            at = Progress(saved["step"], state, observed)
            found.append(at if at.can_serve(lane) else None)
        return found

    def _path(self, tile: Tile) -> Path:
        first = tile.draws.first_run
        return self.folder / f"runs-{first}-{first + tile.draws.runs - 1}.npz"

    def _read(self, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            _, metadata, arrays = load_archive(path, kind=_KIND, newest_version=_VERSION)
        except InputError as error:
            raise InputError(
                f"{error} Deleting this one file makes its runs start again."
            ) from error
        remedy = "Run it as it was first run, or give it another checkpoint folder."
        if set(metadata["lanes"]) != set(self.names):
            raise InputError(
                f"{path} is of a study of the methods {list(metadata['lanes'])}, and this one has "
                f"{list(self.names)}. {remedy}"
            )
        saved = {what: arrays[f"setting {i}"] for i, what in enumerate(metadata["settings"])}
        settings = dict(self.settings)
        if "basis" in arrays:
            if self.reduction is None:
                raise InputError(f"{path} is of a study with covariances=False. {remedy}")
            settings |= self.reduction
        for what, value in settings.items():
            if what not in saved or not _agree(saved[what], value):
                raise InputError(f"{path} is of a study with another {what}. {remedy}")
        return metadata, arrays


def fingerprint(
    problem: Problem, lanes: Mapping[str, Lane], tile: Tile, level: float
) -> dict[str, np.ndarray]:
    """What a study does, in numbers. Unlike a hash of its code, it outlives an upgrade of JAX."""
    with jax.default_device(tile.device):
        examples = [np.ravel(leaf[..., 0, 0, :2]) for leaf in jax.tree.leaves(tile.draws.block(0))]
        settings = {
            "key": jax.random.key_data(tile.draws.key),
            "batch_size": [tile.draws.batch_size],
            "precision": [leaf.dtype.itemsize for leaf in jax.tree.leaves(tile.objective.init)],
            "level": [level],
            "problem": flatten([problem.init, *_landmarks(problem)]),
            "sampler": flatten(examples),
        }
        if problem.sequence is not None:
            later = jax.tree.map(lambda leaf: leaf[:4, ..., :2], tile.draws.first_examples(4))
            state = jax.tree.leaves(tile.draws.state_shapes())
            settings["transition"] = flatten(later)
            settings["sampling"] = [problem.structure.reshuffled, *(leaf.size for leaf in state)]
        for name, lane in lanes.items():
            sizes = [leaf.size for leaf in jax.tree.leaves(lane.shapes(tile))]
            settings[f"kind of method {name!r}"] = [lane.first_step, *sizes]
            settings[f"setting of the method {name!r}"] = lane.probe(tile)
    return {what: np.asarray(value) for what, value in settings.items()}


def _landmarks(problem: Problem) -> list[Any]:
    """w* and the diagonal of H, where the problem has them."""
    if not problem.optimum_known:
        return []
    diagonals = problem.structure.diagonals
    return [problem.optimum, np.diag(problem.hessian) if diagonals is None else diagonals[0]]


def _agree(saved: np.ndarray, value: np.ndarray) -> bool:
    """Floats may differ by rounding, as on another machine."""
    if saved.shape != value.shape or value.dtype.kind != "f":
        return np.array_equal(saved, value)
    scale = np.abs(np.where(np.isfinite(value), value, 0)).max(axis=-1, keepdims=True, initial=0)
    return bool(np.isclose(saved, value, rtol=0, atol=1e-5 * scale, equal_nan=True).all())


def _with_packed_hessians(state: PyTree) -> PyTree:
    """Convert each float32 mean Hessian that an early file holds as a plain symmetric matrix.

    Such a state has counted no steps. Newton's method now keeps a basis above the diagonal, and
    zeros there stand for the standard basis.
    """

    def packed(node: Any) -> Any:
        if not isinstance(node, HessianState) or node.from_factors is None:
            return node
        counted: Any = node.from_factors.num_added
        mean: Any = node.from_matrices.mean
        if mean.array.dtype != np.float32 or np.any(counted.array):
            return node
        is_lower = np.tri(mean.array.shape[-2], dtype=bool)
        lower = jnp.where(is_lower[..., None] if mean.varies else is_lower, mean.array, 0)
        converted: Any = Value(lower, mean.varies)
        return node._replace(from_matrices=node.from_matrices._replace(mean=converted))

    return jax.tree.map(packed, state, is_leaf=lambda node: isinstance(node, HessianState))


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _to_numpy(leaf: Any) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # as bfloat16 is


def _from_numpy(array: np.ndarray, like: Any) -> jax.Array:
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype)
    return jnp.asarray(array, jax.dtypes.canonicalize_dtype(like.dtype))
