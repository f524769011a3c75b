"""A network's change of the loss at a horizon, as a pure JAX function of hyperparameters."""

import collections
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core import tracing
from onepass_jax.core.errors import InputError
from onepass_jax.core.memory import require_memory
from onepass_jax.forecasts.network.path import DEPTHS, Reduced
from onepass_jax.forecasts.network.recursion import System, follow
from onepass_jax.forecasts.network.system import LinearOptimiser, traced_code
from onepass_jax.forecasts.trace.step import Settings
from onepass_jax.methods.method import Factory
from onepass_jax.problems import Problem

_BLOWN_UP = 1e6  # times the checkpoint's loss, or 1
_KEPT = 8


class FinalChange(NamedTuple):
    """What a network's differentiable forecast returns. It is a pytree of JAX scalars.

    Attributes:
        loss_change: The expected loss at the horizon, less the checkpoint's.
        from_noise: The part of that which the spread of the runs adds.
    """

    loss_change: jax.Array
    from_noise: jax.Array


Compiled = Callable[[Settings], FinalChange]
_compiled: weakref.WeakKeyDictionary[Problem, collections.OrderedDict[str, Compiled]] = (
    weakref.WeakKeyDictionary()
)


def final_change(
    problem: Problem, factory: Factory, settings: Settings, batch_size: int, steps: int
) -> Compiled:
    """For a snapshot. Only the shapes and dtypes of the settings matter."""
    rng = np.random.default_rng(0)
    # Small and all different, so that no coefficient vanishes or overflows by chance.
    trials = [
        {
            name: rng.uniform(1e-3, 2e-3, np.shape(x)).astype(np.result_type(x))
            for name, x in settings.items()
        }
        for _ in range(2)
    ]
    code = traced_code(problem, factory, trials[0], batch_size)
    known = _compiled.setdefault(problem, collections.OrderedDict())
    if (key := tracing.digest(code.digest, batch_size, steps)) not in known:
        optimiser = LinearOptimiser(problem, code, trials[0], batch_size, steps)
        _require_one_subspace(optimiser)
        reduced = Reduced(optimiser, trials[0])
        if (
            len(optimiser.groups) > 1
            and Reduced(optimiser, trials[1]).subspace is not reduced.subspace
        ):
            _refuse("the gain of some layers against that of others")
        known[key] = _with_its_gradient(reduced, reduced.system(reduced.subspace.modes(DEPTHS[0])))
        if len(known) > _KEPT:
            known.popitem(last=False)
    return known[key]


def _require_one_subspace(optimiser: LinearOptimiser) -> None:
    step = optimiser.step
    of_first = [facts.sources & step.settings_of(step.first) for facts in step.first.facts()]
    for group in optimiser.groups:
        reads = group.preconditioner.reads if group.preconditioner else frozenset()
        starts = [of_first[i] for i in (*reads, *group.columns[0]) if i < len(of_first)]
        if reads & step.settings_of(step.update) or any(starts):
            _refuse("the second moments or the first state")


def _refuse(what: str) -> None:
    raise InputError(
        f"A hyperparameter changes {what}, so each of its values needs other products with the "
        "network's curvature. Fix it in the factory with functools.partial, or use op.tune."
    )


def _with_its_gradient(reduced: Reduced, system: System) -> Compiled:
    """A rule holds the gradients, as JAX would otherwise take them outside float64 mode."""
    optimiser, (steps, size) = reduced.optimiser, system.read_out.shape
    require_memory(
        16 * steps * len(system.curvatures) * size * (size + 1),
        f"The gradient through {steps:,} steps",
        "Use a shorter horizon.",
    )
    slots = np.arange(steps) < steps - 1
    ceiling = _BLOWN_UP * max(1, abs(optimiser.model.at_checkpoint.loss))

    def both(settings: Settings) -> jax.Array:
        matrix, read_out, drift = reduced.steps_of(optimiser.coefficients(settings))
        now = system._replace(matrix=matrix, read_out=read_out, drift=drift)
        mean, variance = follow(now, slots.astype(int), 1)[0]
        from_noise = variance @ (system.noise * system.curvatures) / 2
        return jnp.stack([system.loss_change(mean, variance), from_noise])

    def evaluated(settings: Settings, with_jacobian: bool) -> tuple[FinalChange, Settings | None]:
        dtype = jax.dtypes.canonicalize_dtype(float)
        with jax.enable_x64(True):
            wide = {name: jnp.asarray(value, jnp.float64) for name, value in settings.items()}
            jacobian = None
            if with_jacobian:
                jacobian, values = jax.jacrev(lambda x: (both(x),) * 2, has_aux=True)(wide)
            else:
                values = both(wide)
            is_sound = values[0] <= ceiling
            jacobian = jax.tree.map(lambda x: jnp.where(is_sound, x, 0).astype(dtype), jacobian)
            return FinalChange(*jnp.where(is_sound, values, jnp.inf).astype(dtype)), jacobian

    def mapped_by_a_loop(with_jacobian: bool) -> Callable[[Settings], tuple[FinalChange, Settings]]:
        compiled = jax.jit(lambda settings: evaluated(settings, with_jacobian))
        return jax.jit(jax.custom_batching.sequential_vmap(lambda settings: compiled(settings)))

    value, value_and_jacobian = mapped_by_a_loop(False), mapped_by_a_loop(True)

    def rule(
        primals: tuple[Settings], tangents: tuple[Settings]
    ) -> tuple[FinalChange, FinalChange]:
        found, jacobian = value_and_jacobian(*primals)
        terms = (jnp.tensordot(jacobian[name], x, jnp.ndim(x)) for name, x in tangents[0].items())
        return found, FinalChange(*jnp.asarray(sum(terms)))

    function = jax.custom_jvp(lambda settings: value(settings)[0])
    function.defjvp(rule)
    return function
