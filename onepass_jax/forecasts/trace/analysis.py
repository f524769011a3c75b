"""Traces an optimiser, and finds from its code which parts of its state the examples affect."""

import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax

from onepass_jax.core import tracing
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.trace.layout import Layout
from onepass_jax.forecasts.trace.step import Settings, TracedStep
from onepass_jax.methods.method import Method
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import shapes_of
from onepass_jax.problems.sources.kinds import Source
from onepass_jax.programs.facts import RANDOM_NUMBERS
from onepass_jax.programs.program import Program
from onepass_jax.transforms import read_out
from onepass_jax.transforms.curvature import InverseRoot, MeanCurvature
from onepass_jax.transforms.keywords import with_keywords
from onepass_jax.transforms.running_mean import RunningMean
from onepass_jax.transforms.sketches import LowRankMean
from onepass_jax.transforms.states import find_states

# Optax's line searches refuse a keyword that is not their own unless `value_fn` names it.
_SIGNATURE = inspect.signature(lambda w, obj_fn, grad_fn, example, batch_size, curvature, l2: None)

_known_shapes: weakref.WeakKeyDictionary[Source, dict[bool, PyTree]] = weakref.WeakKeyDictionary()


class OptimiserCode(NamedTuple):
    """The three programs of a `TracedStep`, which say all that an optimiser does."""

    first: Program
    update: Program
    read: Program

    @classmethod
    def of(
        cls, problem: Problem, build: Callable[..., Method], settings: Settings, batch_size: int
    ) -> "OptimiserCode":
        """Trace `build(**settings)` anew. Only the settings' shapes and dtypes matter."""
        params, settings = shapes_of(problem.init), dict(settings)

        def first(params: PyTree, settings: Settings) -> PyTree:
            return read_out.start(build(**settings).transform, params)

        def read(carry: PyTree, settings: Settings) -> PyTree:
            estimate = (build(**settings).estimate or read_out.estimate_of)(carry[1], carry[0])
            if jax.tree.map(jnp.shape, estimate) != jax.tree.map(lambda x: x.shape, params):
                raise InputError(
                    "estimate(state, params) must return a pytree like the parameters, but its "
                    f"shapes are {jax.tree.map(jnp.shape, estimate)}. Note the order of its "
                    "arguments."
                )
            return estimate

        start, batch = Program.of(first, params, settings), _batch_shapes(problem, batch_size)
        step = functools.partial(_update, problem, build)
        inputs = start.shapes, params, batch, settings
        update = Program.of(step, *inputs, what="The optimiser")
        return cls(start, update, Program.of(read, start.shapes, settings))

    @property
    def digest(self) -> str:
        return tracing.digest([program.digest for program in self])


def analyse(code: OptimiserCode, problem: Problem, warm_start: int = 0) -> TracedStep:
    """Sort the state into x, the clock and what is held, and refuse what moments cannot follow."""
    carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), code.first.shapes)
    leaves, per_batch = jax.tree.leaves(carry), len(jax.tree.leaves(_example_shapes(problem)))
    point = _places(carry, read_out.gradient_point(carry[0]))
    # The inputs are the leaves, the gradient's, the batch's, and the settings.
    state, gradient = set(range(len(leaves))), range(len(leaves), len(leaves) + len(point))
    for_keywords = set(range(gradient.stop, gradient.stop + per_batch))
    if len(code.update.outvars) != len(leaves):
        _refuse("This optimiser's state changes its structure in a step, so it cannot be followed.")

    # A compensated mean carries its rounding over, and float64 has too little to count.
    unused = _places(carry, [mean.roundoff for mean in find_states(carry, RunningMean)])
    sources = [facts.sources for facts in code.update.facts()]
    read_by = [facts.sources & state for facts in code.read.facts()]
    live = _reachable({*point}.union(*read_by), lambda i: sources[i] & state, without=unused)
    reached = set().union(*(sources[i] for i in live))
    keys = {i for i in live if _is_key(leaves[i])} if RANDOM_NUMBERS in reached else set()
    if RANDOM_NUMBERS in reached and not keys:
        _refuse(
            "This optimiser draws random numbers from no key in its state, so every run gets the "
            "same ones, and a forecast cannot leap over them."
        )
    estimates: list[PyTree] = find_states(carry, (MeanCurvature, InverseRoot, LowRankMean))
    curvature = live & set(_places(carry, [each._replace(weight=None) for each in estimates]))

    def affected_by(inputs: Iterable[int]) -> set[int]:
        return _reachable(inputs, lambda i: {j for j in live if i in sources[j]}, without=unused)

    drawn = affected_by({*gradient, *for_keywords, *point, *keys, *curvature})
    for i, facts in enumerate(code.first.facts(range(len(point)))):
        if facts.degree and i in live:  # a copy of the first parameters, which is never updated
            drawn |= affected_by([i])
    drawn_or_held, live = drawn, live - keys - curvature
    drawn = drawn - keys - curvature
    is_real = {i for i in live if jnp.issubdtype(leaves[i].dtype, jnp.floating)}
    if live & drawn - is_real:
        _refuse(
            "This optimiser counts events that depend on the gradients, so its runs part ways "
            "in a manner that a mean and a covariance cannot follow."
        )
    random = sorted(live & drawn)
    of_random = code.update.only(random)
    of_step, of_estimate = of_random.facts(drawn_or_held), code.read.facts(random)
    if any(each.degree > 1 or each.sources & (keys | curvature) for each in of_estimate):
        _refuse(
            "A forecast needs an estimate that is linear in the parameters and the state, as "
            "an average is, and this one is not."
        )
    reads_batch = bool(reached & for_keywords)
    if reads_batch and not problem.has_loss:
        raise InputError(
            "This optimiser reads the loss or the examples, and a problem with a direction "
            "has no loss. A forecast there needs a step that reads only the direction."
        )

    layout = Layout.leaf_by_leaf(random, leaves)
    estimate_mixes = any(each.mixes for each in of_estimate)
    if not (
        reads_batch or keys or curvature or estimate_mixes or any(each.mixes for each in of_step)
    ):
        reads = zip(point, gradient, read_by, strict=True)
        groups = {own: affected_by({own, g, *read & drawn}) & live for own, g, read in reads}
        if _are_apart(groups, random, leaves):
            layout = Layout.by_coordinate(groups, leaves)
    first = layout.place_of(point[0])
    estimated_from = set().union(*read_by) & drawn
    # An estimate that is one array or another in turn, as SAM's is, can stand in for neither.
    is_kept = estimate_mixes or any(each.primitive.name == "select_n" for each in code.read.eqns)
    return TracedStep(
        *code,
        layout,
        counters=tuple(sorted(live - is_real)),
        reals=tuple(sorted(is_real - drawn)),
        point=slice(first, first + problem.size),
        affine=all(each.degree < 2 for each in of_step) and not reads_batch,
        reads_batch=reads_batch,
        replaced=None if is_kept else _beside_the_point(layout, point, estimated_from),
        keys=tuple(sorted(keys)),
        curvature=tuple(sorted(curvature)),
        warm_start=warm_start,
    )


def _is_key(leaf: jax.ShapeDtypeStruct) -> bool:
    is_old_style = leaf.dtype == jnp.uint32 and leaf.shape[-1:] == (2,)
    return is_old_style or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _are_apart(
    groups: Mapping[int, set[int]], random: Sequence[int], leaves: Sequence[jax.ShapeDtypeStruct]
) -> bool:
    """Whether each leaf belongs to one leaf of the parameters alone, and has its shape."""
    alike = all(
        leaves[i].shape == leaves[own].shape for own, group in groups.items() for i in group
    )
    return alike and sorted(i for group in groups.values() for i in group) == list(random)


def _beside_the_point(layout: Layout, point: Collection[int], read: set[int]) -> int | None:
    """The array of x which, together with the parameters, is all that the estimate reads."""
    for place, pieces in enumerate(layout.arrays):
        own = {piece.leaf for piece in pieces}
        if len(own) == len(point) and own.isdisjoint(point) and read == own.union(point):
            return place
    return None


def _update(
    problem: Problem,
    build: Callable[..., Method],
    carry: PyTree,
    gradient: PyTree,
    batch: PyTree,
    settings: Settings,
) -> PyTree:
    """One step, with every keyword that optax or this library gives a meaning."""
    params, state = carry
    point = read_out.gradient_point(params)

    def each(function: Callable[[PyTree, PyTree], PyTree], w: PyTree) -> PyTree:
        return jax.vmap(function, in_axes=(None, 0))(w, batch)

    def value_fn(w: PyTree, **_: object) -> jax.Array:
        return jnp.mean(each(problem.loss, w))

    value_fn.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
    keywords = {"grad": gradient, "value": value_fn(point), "example": batch}
    keywords |= {"value_fn": value_fn, "obj_fn": value_fn}
    keywords |= {"grad_fn": lambda w, _: jax.grad(value_fn)(w)}
    keywords |= {"batch_size": len(jax.tree.leaves(batch)[0])}
    if (curvature := problem.model.curvature) is not None:
        keywords |= {"curvature": each(curvature.factor, point), "l2": curvature.l2}
    if find_states(state, optax.contrib.DifferentiallyPrivateAggregateState):
        gradient = each(jax.grad(problem.loss), point)  # it clips them, then takes their mean
    tx = with_keywords(build(**settings).transform)
    updates, state = tx.update(gradient, state, params, **keywords)
    return optax.apply_updates(params, updates), state


def _batch_shapes(problem: Problem, batch_size: int) -> PyTree:
    example = _example_shapes(problem)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype), example)


def _example_shapes(problem: Problem) -> PyTree:
    """Traced once for each snapshot, whose source is another one once its sampler is edited."""
    source = problem.snapshot().source
    by_precision, is_float64 = _known_shapes.setdefault(source, {}), jax.enable_x64.value
    if is_float64 not in by_precision:
        by_precision[is_float64] = source.example_shapes()
    return by_precision[is_float64]


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"{cause} Measure it with op.study.")


def _places(tree: PyTree, part: PyTree) -> list[int]:
    """Which leaves of `tree` are those of `part`."""
    own = set(map(id, jax.tree.leaves(part)))
    return [i for i, leaf in enumerate(jax.tree.leaves(tree)) if id(leaf) in own]


def _reachable(
    start: Iterable[int], neighbours: Callable[[int], Iterable[int]], without: Sequence[int]
) -> set[int]:
    found, waiting = set(), list(start)
    while waiting:
        if (i := waiting.pop()) not in found and i not in without:
            found.add(i)
            waiting.extend(neighbours(i))
    return found
