"""A study's checkpoint: a folder with a file for each tile.

Each is an archive `runs-FIRST-LAST.npz` of the kind `study checkpoint`. It holds the numbers of
`fingerprints`, the state of each run's chain or pass and, for each method and for the control
variates, the step, the leaves of the state and every run's records. Methods with a batch size of
their own are in `batch-size-N/`.

Whole records can serve metrics that are added later. Without covariances and past 100 parameters,
records are reduced as they are made. Other metrics are then refused, and a tile starts again if its
number of runs or an estimated w* changes, or the horizon shrinks.

Runs that were saved together stay in one tile, so a study begun on a CPU keeps its narrow tiles on
a GPU. Several hosts cut their tiles without looking at the folder, and use only the files that
match.
"""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.core.files import discard_drafts, exclusive, load_archive, save_archive
from onepass_jax.core.runs_last import Value
from onepass_jax.studies.engine import hosts
from onepass_jax.studies.engine.draws import Bookmark
from onepass_jax.studies.engine.fingerprints import Fingerprint
from onepass_jax.studies.engine.lanes import Lane, Tile
from onepass_jax.studies.engine.tiles import Progress, fetch
from onepass_jax.transforms.preconditioners import HessianState

_KIND = "study checkpoint"
_VERSION = 4

_log = logging.getLogger(__name__)


def exclusive_use(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Make the folder, and wait until no other study has it.

    Of several hosts, the first holds it for all: the others wait for that one before they write.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not hosts.is_first_process() or not os.access(folder, os.W_OK):
        return contextlib.nullcontext()
    message = "Waiting for another study that is using %s."
    return exclusive(folder / "study", on_wait=lambda: _log.warning(message, folder))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Each file says which study it belongs to, so it is whole in itself.

    Attributes:
        folder: Where the files are.
        seconds: The least time between two saves of a tile.
        fingerprint: Of this study's methods. A lane after theirs is that of the controls.
    """

    folder: Path
    seconds: float
    fingerprint: Fingerprint

    def check_folder(self) -> bool:
        """Refuse a folder of another study before any work, and before writing into it.

        Returns whether the study can have controls, which it cannot if a file has none.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = sorted(self.folder.glob("runs-*.npz"))  # each may have reached another step
        return not [path for path in paths if "controls" not in self._read(path)[0]]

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
        names, lanes = self.fingerprint.names, []
        metadata, arrays = self.fingerprint.stored(
            {x: progress[i].step for i, x in enumerate(names)}
        )
        for i, at in enumerate(progress):
            for j, leaf in enumerate(jax.tree.leaves(at.state)):
                arrays[f"{i} state {j}"] = _to_numpy(leaf)
            records = list(at.observed.values())
            kinds = list(records[0]) if records else []
            for kind in kinds:
                arrays[f"{i} {kind}"] = np.stack([record[kind] for record in records])
            lanes.append({"index": i, "step": at.step, "records": [*at.observed], "kinds": kinds})
        metadata["lanes"] = dict(zip(names, lanes, strict=False))
        if len(lanes) > len(names):
            metadata["controls"] = lanes[-1]
        if self.fingerprint.reduces:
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
        entries = [metadata["lanes"][name] for name in self.fingerprint.names]
        if len(lanes) > len(entries):
            entries.append(metadata["controls"])
        for saved, lane in zip(entries, lanes, strict=True):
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
        if set(metadata["lanes"]) != set(self.fingerprint.names):
            raise InputError(
                f"{path} is of a study of the methods {list(metadata['lanes'])}, and this one has "
                f"{self.fingerprint.names}. {remedy}"
            )
        if "basis" in arrays and not self.fingerprint.reduces:
            raise InputError(f"{path} is of a study with covariances=False. {remedy}")
        steps = {name: lane["step"] for name, lane in metadata["lanes"].items()}
        if what := self.fingerprint.difference(metadata, arrays, steps):
            raise InputError(f"{path} is of a study with another {what}. {remedy}")
        return metadata, arrays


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
