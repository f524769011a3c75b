"""Identify a method by what it computes now, so that no compiled program outlives an edit."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import optax

from onepass_jax.core import tracing
from onepass_jax.core.arrays import PyTree
from onepass_jax.methods.method import Method, as_method
from onepass_jax.studies.engine import one_run
from onepass_jax.studies.engine.one_run import Objective
from onepass_jax.studies.engine.stepping import Build
from onepass_jax.transforms.keywords import with_keywords

T = TypeVar("T")

_ANY_LEVEL = 0.95  # only the library's own code reads the level


class PinnedBuild(NamedTuple):
    """A `Build` that equals another if the two computed the same when they were pinned."""

    apply_to_build: tracing.Pinned

    @property
    def digest(self) -> str:
        return self.apply_to_build.digest

    def __call__(self, /, **settings: Any) -> Method:
        method = as_method(self.apply_to_build(lambda build: build(**settings)))
        tx, estimate = with_keywords(method.transform), method.estimate
        init, update = self._as_pinned(tx.init), self._as_pinned(tx.update)
        return Method(
            optax.GradientTransformationExtraArgs(init, update),
            estimate=estimate and self._as_pinned(estimate),
        )

    def _as_pinned(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wrap a part of the method, so that JAX uses no trace of it from before an edit."""

        def wrapped(*arguments: Any, **keywords: Any) -> T:
            return self.apply_to_build(lambda _: function(*arguments, **keywords))

        return wrapped


def pin_method(
    build: Build, settings: Mapping[str, float], objective: Objective, batch: PyTree
) -> PinnedBuild:
    """Trace all that a run does with the method. The result serves any values of the settings.

    Args:
        build: Makes the method from its settings, which it gets as traced numbers.
        settings: Any one set of them.
        objective: The problem's part in a step.
        batch: The examples of one step, or their shapes, with the examples first.
    """

    def run(settings: Any, objective: Objective, batch: PyTree, number: jax.Array) -> PyTree:
        with jax.default_matmul_precision("highest"):
            first = one_run.start(as_method(build(**settings)).transform, objective.init, number)
            method = as_method(build(**settings))  # each compiled program builds its own
            after = one_run.step(method.transform, objective, *first, batch)
            return first, after, one_run.observe(method, _ANY_LEVEL, *after)

    traced = tracing.repeatable_trace(
        "The optimiser or its estimate", run, dict(settings), objective, batch, np.int32(0)
    )
    # A compiled program returns its state in the classes that it was traced with, and a rerun
    # cell may have defined those again.
    classes = str([id(each) for each in _node_types(jax.tree.structure(traced.shapes))])
    return PinnedBuild(tracing.pin(lambda action: action(build), traced, classes))


def _node_types(structure: Any) -> Iterator[type]:
    if (node := structure.node_data()) is not None:
        yield node[0]
        for child in structure.children():
            yield from _node_types(child)
