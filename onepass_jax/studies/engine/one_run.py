"""What one run does with a transform: start, step, and be observed. Every engine maps these."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from onepass_jax.core.errors import InputError
from onepass_jax.inference.bootstrap import Copies
from onepass_jax.inference.intervals import IntervalState, conf_int
from onepass_jax.methods.method import Method
from onepass_jax.problems import Problem
from onepass_jax.problems.direction import is_direction
from onepass_jax.transforms import read_out
from onepass_jax.transforms.keywords import with_keywords
from onepass_jax.transforms.states import find_states, with_own_keys

# Optax's line searches refuse a keyword that is not their own unless `value_fn` names it.
_SIGNATURE = inspect.signature(lambda w, obj_fn, grad_fn, example, batch_size, curvature, l2: None)


class Objective(NamedTuple):
    """What a step needs of the problem, as a pytree."""

    init: Any
    loss: Any
    curvature: Any
    l2: Any

    @classmethod
    def of(cls, problem: Problem) -> "Objective":
        return cls(problem.init, problem.loss, *(problem.model.curvature or (None, None)))


def start(tx: Any, params: Any, run: jax.Array) -> tuple[Any, Any]:
    """The first (params, state) of the run with this number. Under lookahead, params is a pair."""
    params, state = read_out.start(tx, params)
    if find_states(find_states(state, optax.MultiStepsState), Copies):
        raise InputError(
            "Inside optax.MultiSteps, the copies of bootstrap would see only the last batch of "
            "each step, and its intervals would be too long. Put bootstrap outside."
        )
    # A random optimiser gets keys for each run, or the runs would not be independent.
    return params, with_own_keys(tx, params, state, run)


def step(tx: Any, objective: Objective, params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
    """The next (params, state), after a batch whose arrays have the examples first."""

    def value_fn(w: Any, **_: Any) -> jax.Array:
        return batch_loss(objective, w, batch)

    point = read_out.gradient_point(params)
    value, grads = jax.value_and_grad(value_fn)(point)
    # Every keyword that optax or this library gives a meaning. Unused ones compile to nothing.
    keywords = {
        "value": value,
        "grad": grads,
        "value_fn": value_fn,
        "obj_fn": value_fn,
        "grad_fn": lambda w, _: jax.grad(value_fn)(w),
        "example": batch,
        "batch_size": len(jax.tree.leaves(batch)[0]),
    }
    if objective.curvature is not None:
        keywords["curvature"] = _each_example(objective.curvature, point, batch)
        keywords["l2"] = objective.l2
    if is_direction(objective.loss):
        del keywords["value"]  # a line search on a constant would go wrong in silence
    value_fn.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
    if find_states(state, optax.contrib.DifferentiallyPrivateAggregateState):
        grads = _gradient_of_each(objective, point, batch)  # it clips them, then takes their mean
    return _update(tx, grads, state, params, keywords)


def batch_loss(objective: Objective, params: Any, batch: Any) -> jax.Array:
    return jnp.mean(_each_example(objective.loss, params, batch))


def observe(method: Method, level: float, params: Any, state: Any) -> dict[str, jax.Array]:
    """What is recorded of the run, as flat arrays."""
    estimate = (method.estimate or read_out.estimate_of)(state, params)
    if jax.tree.map(jnp.shape, estimate) != jax.tree.map(jnp.shape, read_out.iterate_of(params)):
        raise InputError(
            "estimate(state, params) must return a pytree like the parameters, but its "
            f"shapes are {jax.tree.map(jnp.shape, estimate)}. Note the order of its arguments."
        )
    seen = {"estimate": estimate}
    if find_states(state, IntervalState):
        seen |= conf_int(state, level)._asdict()
    return {name: ravel_pytree(tree)[0] for name, tree in seen.items()}


def _update(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    keywords: dict[str, Any],
) -> tuple[optax.Params, optax.OptState]:
    """Apply the transform, or say why it cannot be applied. The checks run only while tracing."""
    try:
        updates, after = with_keywords(tx).update(grads, state, params, **keywords)
        params = optax.apply_updates(params, updates)
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        if "value" not in keywords and "'value'" in str(error):
            raise InputError(
                "This optimiser reads the loss, and a problem with a direction has none."
            ) from error
        if isinstance(params, optax.LookaheadParams):
            raise InputError(f"{error} Note that {read_out.LOOKAHEAD_GOES_OUTSIDE}") from error
        if isinstance(error, ValueError):
            raise InputError(f"The optimiser cannot step on this problem: {error}") from error
        raise
    if jax.tree.structure(after) != jax.tree.structure(state):  # type: ignore[operator]
        raise InputError(
            "The optimiser's state changes its structure in a step, so no compiled loop can run "
            f"it: {jax.tree.structure(state)} becomes {jax.tree.structure(after)}. Make init "
            "return every field that update does."
        )
    return params, after


def _each_example(function: Callable[[Any, Any], Any], params: Any, batch: Any) -> Any:
    if len(jax.tree.leaves(batch)[0]) > 1:
        return jax.vmap(function, in_axes=(None, 0))(params, batch)
    return function(params, jax.tree.map(lambda leaf: leaf[0], batch))[None]


def _gradient_of_each(objective: Objective, params: Any, batch: Any) -> Any:
    return jax.vmap(jax.grad(objective.loss), in_axes=(None, 0))(params, batch)
