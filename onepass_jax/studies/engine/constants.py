"""The numbers that a traced function computes with: its constants, and its schedules' values.

A checkpoint stores these to tell its study from another. A trace falls into two parts. One depends
only on constants and on the optimiser's counters; the other sees the examples and the parameters.
Whatever passes from the first part to the second is a constant, or else a schedule: a value for
each step. So a schedule is known by its values, however it is written and whatever it does later.
"""

import bisect
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from onepass_jax.core import tracing
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted
from onepass_jax.core.replay import bind, replay
from onepass_jax.studies.engine.formulas import formula_of
from onepass_jax.theory.precision import host_cpu

# A schedule is kept as its means over intervals, of which the one at step t is t/256 steps long.
_INTERVALS_PER_STEP_COUNT = 256
_INTERVALS_AT_ONCE = 512
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

Array = np.ndarray | jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Known:
    """A value that does not depend on the examples. None stands for one that does."""

    array: Any
    made_of: frozenset["_Known"] = frozenset()  # the constants, if it is computed from those alone
    changes: bool = False  # whether it depends on a counter


class _Split(NamedTuple):
    outputs: list[_Known | None]
    constants: list[Array]
    schedules: list[jax.Array]


def _split(jaxpr: Any, counters: Sequence[Any]) -> _Split:
    """Evaluate what needs no examples. `counters` has an entry or None for each input."""
    passed: dict[_Known, None] = {}  # a set that keeps its order
    nested: list[Array] = []

    def apply(equation: Any, operands: list[_Known | None]) -> Sequence[_Known | None]:
        known = [each for each in operands if each is not None]
        bodies = [_Known(each) for each in _nested_constants(equation)]
        if len(known) < len(operands) or equation.effects:
            passed.update(dict.fromkeys(known))
            nested.extend(each.array for each in bodies)
            return [None] * len(equation.outvars)
        changes = any(each.changes for each in known)
        made_of = frozenset(() if changes else _sources([*known, *bodies]))
        arrays = bind(equation, *(each.array for each in known))
        return [_Known(array, made_of, changes) for array in arrays]

    inputs = [None if each is None else _Known(each, changes=True) for each in counters]
    outputs = replay(jaxpr, inputs, constant=lambda value, _: _Known(value), apply=apply)
    pairs = zip(outputs, [*counters, *[None] * len(outputs)], strict=False)
    passed |= {output: None for output, counter in pairs if output is not None and counter is None}
    fixed = _sources([each for each in passed if not each.changes])
    constants = [each.array for each in fixed] + nested
    return _Split(outputs, constants, [each.array for each in passed if each.changes])


def _sources(values: Sequence[_Known]) -> set[_Known]:
    """The trace's own constants behind these values. One such as `arange(3)` has none."""
    own = {each for each in values if not isinstance(each.array, jax.core.Tracer)}
    return own.union(*(each.made_of for each in values))


def _nested_constants(equation: Any) -> Iterator[Array]:
    """The constants inside a loop or a branch."""
    for closed in jax.tree.leaves(dict(equation.params)):
        yield from getattr(closed, "consts", ())
    for body in core.jaxprs_in_params(equation.params):
        atoms = [*body.outvars, *(atom for inner in body.eqns for atom in inner.invars)]
        yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
        for inner in body.eqns:
            yield from _nested_constants(inner)


def _abstract_split(jaxpr: Any, counters: Sequence[Any]) -> _Split:
    """As `_split`, with nothing computed: only the constants of the result have values."""
    found = []
    jax.make_jaxpr(lambda counters: found.append(_split(jaxpr, counters)))(counters)
    return found[0]


def constants_of(jaxpr: Any) -> list[Array]:
    """Every number and array that a traced function reads, besides its arguments."""
    return _abstract_split(jaxpr, [None] * len(jaxpr.in_avals)).constants


class SplitStep:
    """One step of a run, split into its constants and its schedules.

    Attributes:
        constants: The numbers and arrays that it reads other than through a schedule.
        is_counter: For each leaf of the state, whether it moves on whatever the examples are.
        formula: A checksum of what it does with its constants and its schedules.
    """

    def __init__(
        self,
        step: Callable[..., PyTree],
        state: Sequence[Any],
        is_shared: Sequence[bool],
        inputs: PyTree,
    ) -> None:
        """Trace `step(state, inputs)`, whose result begins with the next leaves of the state.

        Only a scalar that all runs share can be a counter.
        """
        traced = tracing.trace(step, list(state), inputs)
        jaxpr, rest = traced.jaxpr, [None] * len(jax.tree.leaves(inputs))
        pairs = zip(state, is_shared, strict=True)
        counters = [x if shared and not x.shape and not _is_key(x) else None for x, shared in pairs]
        while True:
            split = _abstract_split(jaxpr, counters + rest)
            after = split.outputs[: len(state)]
            kept = [None if new is None else x for x, new in zip(counters, after, strict=True)]
            if len(jax.tree.leaves(kept)) == len(jax.tree.leaves(counters)):
                break
            counters = kept
        self.constants, self.schedules = split.constants, len(split.schedules)
        self.is_counter = [each is not None for each in counters]
        self.formula = formula_of(jaxpr, self.is_counter)

        def tick(counters: list[Any]) -> tuple[list[Any], jax.Array]:
            outputs, _, values = _split(jaxpr, counters + rest)
            after = [
                None if old is None or new is None else jnp.asarray(new.array, old.dtype)
                for old, new in zip(counters, outputs, strict=False)
            ]
            return after, jnp.stack([_magnitude(value) for value in values])

        self.tick = tracing.pin(tick, traced, f"counters {self.is_counter}")


class Schedules:
    """The values of a step's schedules from the first step on, computed as far as is asked."""

    def __init__(self, step: SplitStep, state: Sequence[Array]) -> None:
        self._step, self._lock = step, threading.Lock()
        pairs = zip(state, step.is_counter, strict=True)
        self._counters = [[np.asarray(x) if is_counter else None for x, is_counter in pairs]]
        self._starts = [0]  # of the intervals, at each of which `_counters` has an entry
        self._means: list[np.ndarray] = []

    def means(self, steps: int) -> np.ndarray:
        """A row for each schedule: its mean size over intervals that cover so many steps."""
        if not (self._step.schedules and steps):
            return np.zeros((0, 0), np.float32)
        with self._lock:
            while lengths := _next_lengths(self._starts[-1], steps):
                counters, means = self._run(self._counters[-1], lengths)
                self._starts += (self._starts[-1] + np.cumsum(lengths)).tolist()
                self._counters += counters
                self._means += means
            whole = bisect.bisect_right(self._starts, steps) - 1
            means = self._means[:whole]
            if rest := steps - self._starts[whole]:
                means += self._run(self._counters[whole], [rest])[1]
        return np.array(means, np.float32).T

    def _run(self, counters: list[Any], lengths: list[int]) -> tuple[list[Any], list[np.ndarray]]:
        padded = np.pad(np.array(lengths, np.int32), (0, _INTERVALS_AT_ONCE - len(lengths)))
        with jax.default_device(host_cpu()):
            arguments = self._step.tick, counters, padded, self._step.schedules
            ends, sums = jax.device_get(jitted(_sum_intervals, "tick", "count")(*arguments))
        states = [[x if x is None else x[i] for x in ends] for i in range(len(lengths))]
        return states, [total / length for total, length in zip(sums, lengths, strict=False)]


def weights(count: int) -> np.ndarray:
    """Fixed numbers from 1 to 2, all different, so that a weighted sum shows any edit or swap."""
    return 1 + np.arange(count) * _GOLDEN_RATIO % 1


def _next_lengths(start: int, stop: int) -> list[int]:
    lengths: list[int] = []
    while len(lengths) < _INTERVALS_AT_ONCE:
        length = max(1, start // _INTERVALS_PER_STEP_COUNT)
        if (start := start + length) > stop:
            break
        lengths.append(length)
    return lengths


def _sum_intervals(tick: Any, counters: list[Any], lengths: jax.Array, count: int) -> PyTree:
    def step(_: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        after, values = tick(carry[0])
        return after, carry[1] + values

    def interval(counters: list[Any], length: jax.Array) -> tuple[Any, PyTree]:
        after, total = jax.lax.fori_loop(0, length, step, (counters, jnp.zeros(count)))
        return after, (after, total)

    return jax.lax.scan(interval, counters, lengths)[1]


def _magnitude(value: jax.Array) -> jax.Array:
    flat = jnp.ravel(jax.random.key_data(value) if _is_key(value) else value)
    sizes = jnp.nan_to_num(jnp.abs(flat).astype(float), posinf=0)
    return jnp.sum(sizes * weights(flat.size)) / max(1, flat.size)


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
