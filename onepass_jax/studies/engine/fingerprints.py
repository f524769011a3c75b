"""What tells a checkpoint's study from another.

It is mostly numbers, so it outlives an upgrade of JAX. They may differ by rounding, as on another
machine. There are three kinds: the results of a few steps, the constants, with a data set's rows
among them, and the schedules up to the step that was saved. These are compared:

- The key, the batch size, the level, `init`, w* and the first examples, to 10⁻⁵.
- Each number that the sampler, the loss or a method reads, to 10⁻⁵.
- Each array that they read, by 1,024 weighted sums with each column in its own units, to 10⁻⁵.
- Each schedule at every step already taken, by its means over t/256 steps, to 10⁻⁴.
- Five steps of each method, with its counters at 0, 1, 2, 4 and so on, to 10⁻³.
- The operations of the sampler, the loss and each method, by the checksum of `formulas`.

An upgrade of JAX, optax or this library may change operations, and add or drop constants of its
own. So after one, the operations are not compared, and only an array, a schedule or a short decimal
that was replaced by another is refused. Files before version 3 have only the first comparison and
the five steps, both to 10⁻⁵.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xxhash

import onepass_jax
from onepass_jax.core import tracing
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.runs_last import is_value
from onepass_jax.methods.method import as_method
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.problems.sources import sequences
from onepass_jax.studies.engine import one_run
from onepass_jax.studies.engine.constants import Array, Schedules, SplitStep, constants_of, weights
from onepass_jax.studies.engine.formulas import formula_of
from onepass_jax.studies.engine.lanes import PROBED_COUNTS, PROBED_STEPS, Lane, Tile, TransformLane
from onepass_jax.studies.engine.measuring.recording import Recording

T = TypeVar("T")

_ROUNDING = 1e-5  # relative
_PROBE_ROUNDING = 1e-3  # an ill-conditioned step magnifies rounding; the constants show the rest
_SCHEDULE_ROUNDING = 1e-4  # Adam's 1 − 0.999ᵗ magnifies the last bit of a power this much
_SUMS_OF_AN_ARRAY = 1024
_SUMS_PER_DOUBLING = 180  # of the steps, in a schedule


class Constants(NamedTuple):
    """The sizes of the scalars, leaving out 0 and 1, and a `_sketch` of each array."""

    floats: np.ndarray
    integers: np.ndarray
    arrays: list[np.ndarray]

    @classmethod
    def of(cls, values: Sequence[Array]) -> "Constants":
        arrays = [_as_real(value) for value in values]
        scalars = [x.ravel()[0] for x in arrays if x.size == 1]
        scalars = [x for x in scalars if abs(float(x)) not in (0, 1) and np.isfinite(x)]
        floats = [abs(float(x)) for x in scalars if x.dtype.kind == "f"]
        integers = [abs(float(x)) for x in scalars if x.dtype.kind != "f"]
        return cls(np.sort(floats), np.sort(integers), [_sketch(x) for x in arrays if x.size > 1])

    def differs(self, saved: "Constants", same_libraries: bool) -> bool:
        """Another release may add or drop constants of its own, so then only a replaced one counts.

        It must also look like the user's: an array of the same shape, or a short decimal.
        """
        gone, new = _unmatched(saved.arrays, self.arrays, _same_sketch)
        if same_libraries:
            return bool(gone or new) or not (
                np.array_equal(saved.integers, self.integers)
                and saved.floats.shape == self.floats.shape
                and np.allclose(saved.floats, self.floats, rtol=_ROUNDING, atol=0)
            )
        before, now = _typed(saved.floats), _typed(self.floats)
        is_replaced = bool(before - now and now - before)
        return is_replaced or any(np.array_equal(a[:2], b[:2]) for a in gone for b in new)


class Fingerprint:
    """Describes a study to its checkpoint, and compares it with what a file holds."""

    def __init__(
        self,
        problem: Problem,
        lanes: Mapping[str, Lane],
        tile: Tile,
        level: float,
        recording: Recording,
    ) -> None:
        self.names = list(lanes)
        self._first_steps = {name: lane.first_step for name, lane in lanes.items()}
        self.reduces = recording.reduces_at_once(problem.size)
        with jax.default_device(tile.device):
            self._settings = _settings(problem, lanes, tile, level)
            sampler, loss = _traced_problem(problem, tile)
            self._constants = {
                "row of data, or constant in its sampler": Constants.of(constants_of(sampler)),
                "constant in its loss": Constants.of(constants_of(loss)),
            }
            self._formulas = {"its sampler": formula_of(sampler), "its loss": formula_of(loss)}
            self._schedules: dict[str, Schedules] = {}
            for name, constants, formula, schedules in _traced_methods(lanes, tile):
                self._constants[f"constant in the method {name!r}"] = constants
                self._formulas[f"the method {name!r}"] = formula
                self._schedules[name] = schedules
        # Whole records serve any metric, but reduced ones only those that made them.
        self._metric_settings, self._metric_constants, self._metric_formulas = {}, {}, {}
        if self.reduces:
            self._metric_settings = recording.probe(problem.init)
            for name, gauge in recording.metrics.items():
                metric = tracing.trace(gauge.function, problem.init).jaxpr
                found = Constants.of(constants_of(metric))
                self._metric_constants[f"constant in the metric {name!r}"] = found
                self._metric_formulas[f"the metric {name!r}"] = formula_of(metric)

    def stored(self, steps: Mapping[str, int]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The metadata and the arrays for a file whose methods have reached these steps."""
        settings = self._settings | self._metric_settings
        constants = self._constants | self._metric_constants
        arrays = {f"setting {i}": value for i, value in enumerate(settings.values())}
        for i, each in enumerate(constants.values()):
            arrays |= {f"floats {i}": each.floats, f"integers {i}": each.integers}
            arrays |= {f"array {i} {j}": sketch for j, sketch in enumerate(each.arrays)}
        for i, (name, schedules) in enumerate(self._schedules.items()):
            arrays[f"schedules {i}"] = schedules.means(steps[name] - self._first_steps[name])
        metadata = {
            "settings": list(settings),
            "constants": {what: len(each.arrays) for what, each in constants.items()},
            "schedules": list(self._schedules),
            "formulas": self._formulas | self._metric_formulas,
            "libraries": libraries(),
        }
        return metadata, arrays

    def difference(
        self,
        metadata: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        steps: Mapping[str, int],
    ) -> str | None:
        """Name a thing in which the file's study is another. Early files have only the settings."""
        is_reduced = "basis" in arrays
        taken = {name: steps[name] - self._first_steps[name] for name in self._schedules}
        saved = {what: arrays[f"setting {i}"] for i, what in enumerate(metadata["settings"])}
        # Where the file has the schedules, what a method would do at later steps is free to change.
        past = {_probe_name(name): taken[name] for name in taken if "schedules" in metadata}
        for what, value in (self._settings | (self._metric_settings if is_reduced else {})).items():
            rows, rounding = slice(None), _ROUNDING
            if what in past:
                rows = slice(max(1, sum(t + PROBED_STEPS <= past[what] for t in PROBED_COUNTS)))
                rounding = _PROBE_ROUNDING
            if what not in saved or not _agree(saved[what][rows], value[rows], rounding):
                return what

        same_libraries = metadata.get("libraries") == libraries()
        constants = self._constants | self._metric_constants
        for i, (what, count) in enumerate(metadata.get("constants", {}).items()):
            sketches = [arrays[f"array {i} {j}"] for j in range(count)]
            old = Constants(arrays[f"floats {i}"], arrays[f"integers {i}"], sketches)
            if what in constants and constants[what].differs(old, same_libraries):
                return what
        for i, name in enumerate(metadata.get("schedules", ())):
            means = self._schedules[name].means(taken[name])
            gone, new = _unmatched(list(arrays[f"schedules {i}"]), list(means), _same_schedule)
            # Another release may pass on 1/t for t. An edit that the probe missed begins alike.
            is_edited = any(_begin_alike(a, b) for a in gone for b in new)
            if is_edited or (same_libraries and (gone or new)):
                return f"schedule or setting of the method {name!r} up to step {steps[name]:,}"
        formulas = self._formulas | self._metric_formulas
        for what, formula in metadata["formulas"].items() if same_libraries else ():
            if formulas.get(what, formula) != formula:
                return f"formula in {what}"
        return None


def libraries() -> str:
    """Names the code, other than the user's, that a trace comes from."""
    return f"jax {jax.__version__}, optax {optax.__version__}, {jax.default_backend()}, {_source()}"


@functools.cache
def _source() -> str:
    """A checksum of this library, which can change without a new version, as in a git checkout."""
    files = sorted(Path(onepass_jax.__file__).parent.rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in files))


def _settings(
    problem: Problem, lanes: Mapping[str, Lane], tile: Tile, level: float
) -> dict[str, np.ndarray]:
    """The study's arguments and the results of a few steps, by what an error should call them."""
    examples = [np.ravel(leaf[..., 0, 0, :2]) for leaf in jax.tree.leaves(tile.draws.block(0))]
    settings = {
        "key": jax.random.key_data(tile.draws.key),
        "batch_size": [tile.draws.batch_size],
        "precision": [leaf.dtype.itemsize for leaf in jax.tree.leaves(tile.objective.init)],
        "level": [level],
        "problem": flatten([problem.init, *_landmarks(problem)]),
        "sampler": flatten(examples),
    }
    if problem.source.sequence is not None:
        later = jax.tree.map(lambda leaf: leaf[:4, ..., :2], tile.draws.first_examples(4))
        state = jax.tree.leaves(tile.draws.state_shapes())
        settings["transition"] = flatten(later)
        settings["sampling"] = [problem.source.reshuffled, *(leaf.size for leaf in state)]
    for name, lane in lanes.items():
        sizes = [leaf.size for leaf in jax.tree.leaves(lane.shapes(tile))]
        settings[f"kind of method {name!r}"] = [lane.first_step, *sizes]
        settings[_probe_name(name)] = lane.probe(tile)
    return {what: np.asarray(value) for what, value in settings.items()}


def _probe_name(method: str) -> str:
    return f"setting of the method {method!r}"


def _landmarks(problem: Problem) -> list[Any]:
    """w* and the diagonal of H, where the problem has them."""
    if not problem.optimum_known:
        return []
    if problem.model.has_compact_truth:
        return [problem.optimum]
    diagonals = problem.model.diagonals
    return [problem.optimum, np.diag(problem.hessian) if diagonals is None else diagonals[0]]


def _traced_problem(problem: Problem, tile: Tile) -> tuple[Any, Any]:
    """The jaxprs of the sampler, and of the loss with its gradient."""

    def draw(key: jax.Array) -> PyTree:
        if problem.source.sequence is None:
            return problem.sample_block(key, (2,))
        state = sequences.begin(problem.source.sequence, key, jnp.arange(2))
        return sequences.take(problem.source.sequence, state, 2)

    batch = tile.draws.batch_shapes()
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)
    loss = tracing.trace(jax.value_and_grad(problem.loss), problem.init, example)
    return tracing.trace(draw, tile.draws.key).jaxpr, loss.jaxpr


def _traced_methods(
    lanes: Mapping[str, Lane], tile: Tile
) -> Iterator[tuple[str, Constants, str, Schedules]]:
    steps: dict[Any, SplitStep] = {}  # a sweep is traced once
    for name, lane in lanes.items():
        if not isinstance(lane, TransformLane):
            continue
        values, structure = jax.tree.flatten(lane.begin(tile), is_leaf=is_value)
        # A sweep's settings join the state, as counters that stand still.
        state = [value.of_one_run() for value in values]
        state += [jnp.asarray(value) for value in lane.settings.values()]
        is_shared = [not value.varies for value in values] + [True] * len(lane.settings)
        if lane.build not in steps:
            step = functools.partial(_step, lane, structure)
            inputs = tile.objective, tile.draws.batch_shapes()
            steps[lane.build] = SplitStep(step, state, is_shared, inputs)
        traced = steps[lane.build]
        kinds = zip(state, is_shared, traced.is_counter, strict=True)
        held = [leaf for leaf, shared, is_counter in kinds if shared and not is_counter]
        constants = Constants.of([*traced.constants, *held])
        yield name, constants, traced.formula, Schedules(traced, state)


def _step(lane: TransformLane, structure: Any, state: list[Any], inputs: PyTree) -> PyTree:
    leaves, settings = state[: structure.num_leaves], state[structure.num_leaves :]
    method = as_method(lane.build(**dict(zip(lane.settings, settings, strict=True))))
    objective, batch = inputs
    params, optimiser_state = jax.tree.unflatten(structure, leaves)
    after = one_run.step(method.transform, objective, params, optimiser_state, batch)
    return after, settings, one_run.observe(method, lane.level, *after)


def _as_real(value: Any) -> np.ndarray:
    is_key = hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # as bfloat16 is


def _sketch(array: np.ndarray) -> np.ndarray:
    """Its numbers of rows and columns, then sums that rounding hardly moves and an edit does."""
    rows = np.moveaxis(array, int(np.argmax(array.shape)), 0)
    shape = [len(rows), rows[0].size]
    if array.dtype.kind != "f":
        checksum = xxhash.xxh3_64_intdigest(np.ascontiguousarray(rows, np.int64).data)
        return np.array([*shape, *divmod(checksum, 2**32)], float)

    def blocks() -> Iterator[np.ndarray]:
        for block in np.array_split(rows, min(len(rows), _SUMS_OF_AN_ARRAY)):
            yield np.nan_to_num(
                block.reshape(len(block), -1).astype(float), nan=3, posinf=5, neginf=7
            )

    def signed_sum(values: np.ndarray) -> float:
        signs = 1 - 2 * (np.arange(values.size) % 2)
        return values.ravel() @ (signs * weights(values.size)) / math.sqrt(values.size)

    # Each column is measured in its own units, so that a large one cannot hide an edit of another.
    units = np.sum([np.abs(block).sum(axis=0) for block in blocks()], axis=0) / len(rows)
    units = np.maximum(units, 1e-9 * units.max() or 1)
    sums = [signed_sum(block / units) for block in blocks()]
    return np.array([*shape, np.log(units).mean(), signed_sum(np.log(units)), *sums])


def _same_sketch(saved: np.ndarray, value: np.ndarray) -> bool:
    if saved.shape != value.shape:
        return False
    return np.allclose(saved, value, rtol=0, atol=_ROUNDING) or (
        len(saved) > 4 and np.allclose(saved[2:], value[2:], rtol=_ROUNDING, atol=_ROUNDING)
    )


def _same_schedule(saved: np.ndarray, value: np.ndarray) -> bool:
    """Allow for rounding relative to the values since t/2, as a cosine loses digits at its end."""
    if saved.shape != value.shape:
        return False
    padded = np.pad(saved, (_SUMS_PER_DOUBLING, 0))
    recent = np.lib.stride_tricks.sliding_window_view(padded, _SUMS_PER_DOUBLING + 1).max(axis=1)
    tolerance = _SCHEDULE_ROUNDING * saved + 1e-6 * recent
    return bool(np.isclose(saved, value, rtol=0, atol=tolerance, equal_nan=True).all())


def _begin_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two schedules are in proportion over their first two steps."""
    return len(first) < 2 or math.isclose(
        float(first[0]) * second[1], float(first[1]) * second[0], rel_tol=_SCHEDULE_ROUNDING
    )


def _typed(numbers: np.ndarray) -> set[float]:
    """Those of at most four digits, other than the ½ and 2 of which any formula has some."""
    short = {x: float(f"{x:.4g}") for x in numbers.tolist()}
    return {y for x, y in short.items() if math.isclose(x, y, rel_tol=1e-7)} - {0.5, 2}


def _unmatched(
    saved: Sequence[T], found: Sequence[T], same: Callable[[T, T], bool]
) -> tuple[list[T], list[T]]:
    """What each list has and the other lacks."""
    gone = [a for a in saved if not any(same(a, b) for b in found)]
    return gone, [b for b in found if not any(same(a, b) for a in saved)]


def _agree(saved: np.ndarray, value: np.ndarray, rounding: float) -> bool:
    if saved.shape != value.shape or value.dtype.kind != "f":
        return np.array_equal(saved, value)
    scale = np.abs(np.where(np.isfinite(value), value, 0)).max(axis=-1, keepdims=True, initial=0)
    return bool(np.isclose(saved, value, rtol=0, atol=rounding * scale, equal_nan=True).all())
