"""A user's function of the estimate, checked once and then compiled for many runs."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from onepass_jax.core import tracing
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted
from onepass_jax.core.errors import InputError
from onepass_jax.problems import Problem
from onepass_jax.problems.models.network.model import LocalQuadratic
from onepass_jax.theory.derivatives import Loss, as_partial

MetricFunction = Callable[[PyTree], ArrayLike]

# What a study records by itself where it knows the optimum.
ERRORS = ("squared_error", "excess_risk", "squared_bias", "variance")

_NUMBERS_AT_ONCE = 2**22  # in a metric's largest array, over the runs that are measured together
_TEST_EXAMPLES, _FEWEST_TEST_EXAMPLES = 4096, 64


class Gauge(NamedTuple):
    """A metric, ready to be read."""

    function: jax.tree_util.Partial
    shape: tuple[int, ...]  # of its value
    runs_at_once: int

    def read(self, init: PyTree, estimates: np.ndarray | jax.Array) -> jax.Array:
        """The flat value of each flat estimate: from (runs, d) to (runs, k)."""
        return jitted(_each_run, "at_once")(self.function, init, estimates, self.runs_at_once)


def gauges(problem: Problem, metrics: Mapping[str, MetricFunction] | None) -> dict[str, Gauge]:
    """`metrics` is the argument of `study`."""
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in metrics.items()
    ):
        raise InputError(
            "metrics must be a dict from names to functions of the estimate, such as "
            f'{{"norm": jnp.linalg.norm}}, but is {metrics!r}.'
        )
    if isinstance(model := problem.model, LocalQuadratic):
        if "loss_change" in metrics:
            raise InputError("The study records loss_change itself. Give the metric another name.")
        metrics = {"loss_change": model.loss_change, **metrics}
    elif not problem.optimum_known:
        metrics = metrics or _default_metric(problem)
    elif taken := [name for name in metrics if name in ERRORS]:
        raise InputError(f"The study records {taken[0]} itself. Give the metric another name.")
    return {name: _gauge(name, as_partial(each), problem.init) for name, each in metrics.items()}


def _default_metric(problem: Problem) -> dict[str, MetricFunction]:
    """On the problem's fixed sample, which no study's key draws."""
    count = np.clip(_NUMBERS_AT_ONCE // problem.example_size, _FEWEST_TEST_EXAMPLES, _TEST_EXAMPLES)
    name, metric = ("loss", _mean_loss) if problem.has_loss else ("direction", _direction_norm)
    return {name: jax.tree_util.Partial(metric, problem.loss, problem.examples(int(count)))}


def _mean_loss(loss: Loss, examples: PyTree, params: PyTree) -> jax.Array:
    return jnp.mean(jax.vmap(loss, in_axes=(None, 0))(params, examples))


def _direction_norm(loss: Loss, examples: PyTree, params: PyTree) -> jax.Array:
    return jnp.linalg.norm(ravel_pytree(jax.grad(_mean_loss, 2)(loss, examples, params))[0])


def _gauge(name: str, function: jax.tree_util.Partial, init: PyTree) -> Gauge:
    arrays, structure = jax.tree.flatten(function)

    def value(arrays: list[Any], params: PyTree) -> jax.Array:
        found = jax.tree.unflatten(structure, arrays)(params)
        if found is None or isinstance(found, Mapping | str) or jnp.iscomplexobj(found):
            raise InputError(
                f"The metric {name!r} must return a real number or an array of them, but returned "
                f"{'complex ones' if isinstance(found, jax.Array) else type(found).__name__}. "
                "Give each quantity a metric of its own."
            )
        return jnp.asarray(found)

    try:
        traced = tracing.trace(value, arrays, init)
    except InputError:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            f"The metric {name!r} cannot be compiled ({type(error).__name__}). Write it with "
            "jax.numpy, and with jnp.where for an if. Or pass keep_paths= and compute it later."
        ) from error
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"The metric {name!r} fails on the problem's init: {error!r}. It is called as "
            "metric(estimate), with one run's estimate, which is shaped like init."
        ) from error
    if not traced.shapes.size:
        raise InputError(f"The metric {name!r} returns an empty array. Return at least one number.")
    largest = max(_sizes(traced.jaxpr.jaxpr), default=1) or 1
    # A power of two divides a tile, so that no second program is needed for a remainder.
    at_once = 2 ** int(math.log2(max(1, _NUMBERS_AT_ONCE / largest)))
    pinned = jax.tree_util.Partial(tracing.pin(value, traced, "metric"), arrays)
    return Gauge(pinned, traced.shapes.shape, at_once)


def _sizes(jaxpr: Any) -> Iterator[int]:
    """Of each array that a traced function makes."""
    for equation in jaxpr.eqns:
        yield from (getattr(variable.aval, "size", 0) for variable in equation.outvars)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _sizes(inner)


def _each_run(
    function: MetricFunction, init: PyTree, estimates: jax.Array, at_once: int
) -> jax.Array:
    flat, unravel = ravel_pytree(init)

    def of_one_run(estimate: jax.Array) -> jax.Array:
        value = jnp.asarray(function(unravel(estimate.astype(flat.dtype)))).astype(float).ravel()
        # An accuracy, say, would make a plausible number of a run that has blown up.
        return jnp.where(jnp.isfinite(estimate).all(), value, jnp.nan)

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(of_one_run, estimates, batch_size=min(at_once, len(estimates)))
