"""One linear system for all the parameters, whatever masks the optimiser has.

A displacement has two parts. The drift is what the optimiser would do with no gradient, by its
weight decay and the momentum that it starts with: it is followed exactly, leaf by leaf. The rest
is the response to the gradients, which must be the same for all leaves but for a preconditioner.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import Traced
from onepass_jax.core.errors import InputError
from onepass_jax.forecasts.network.holding import Held, hold
from onepass_jax.forecasts.network.optimiser import Group, groups_of
from onepass_jax.forecasts.trace.analysis import OptimiserCode, analyse
from onepass_jax.forecasts.trace.compiling import Compiled
from onepass_jax.forecasts.trace.step import Clock, Settings
from onepass_jax.methods.method import Factory, Method, as_method
from onepass_jax.problems import Problem
from onepass_jax.problems.models.network.model import LocalQuadratic
from onepass_jax.problems.problem import assemble
from onepass_jax.theory.precision import float64_on_cpu

MOST_STEPS = 10**6  # each takes some microseconds, and the model gives way long before
_ROUNDING = 1e-12  # a smaller coefficient of the drift is 0, as an average's weights add up to 1


class Coefficients(NamedTuple):
    """Of one group of leaves, with a row for each step. x is one parameter and its linear state.

    Attributes:
        matrix: [A b], for x' = Ax + b·gradient.
        read_out: The estimate after the step is r'x.
        drift: How far the parameter has gone before the step, and the estimate after it, for each
            array of the first x; then the same for the part that the preconditioner scales.
        response: Where a constant gradient of 1 has taken the parameter after the step.
        unscaled_response: The part of that which passes the preconditioner by.
    """

    matrix: Traced
    read_out: Traced
    drift: Traced
    response: Traced
    unscaled_response: Traced


class Reduction(NamedTuple):
    """How the groups make one system, in the coordinates u for which δ = scale·u.

    Attributes:
        main: The group whose response stands for all.
        ratios: Each group's response over that one's.
        scale: The root of the preconditioner.
        drifts: The vector that each coefficient of the drift multiplies, group after group.
    """

    main: int
    ratios: np.ndarray
    scale: np.ndarray
    drifts: np.ndarray


class LinearOptimiser:
    """A method on a network, for so many steps, with its second moments held.

    Args:
        problem: A snapshot of a network's problem.
        code: From `traced_code`.
        settings: Values that its code can be tried out with.
        batch_size: The examples in a step.
        steps: The horizon.
    """

    def __init__(
        self, problem: Problem, code: OptimiserCode, settings: Settings, batch_size: int, steps: int
    ) -> None:
        if steps > MOST_STEPS:
            raise InputError(
                f"A network's forecast goes at most {MOST_STEPS:,} steps ahead, not {steps:,}. "
                "Forecast again from a later checkpoint."
            )
        model = problem.model
        assert isinstance(model, LocalQuadratic)
        self.model, self.steps, self.batch_size = model, steps, batch_size
        self.step = analyse(code, problem)
        self.groups = groups_of(self.step)
        params = jax.tree.leaves(problem.init)
        edges = np.cumsum([0, *(leaf.size for leaf in params)])
        self.places = [
            np.concatenate([np.arange(edges[i], edges[i + 1]) for i in group.leaves])
            for group in self.groups
        ]
        if any(group.preconditioner for group in self.groups):
            model.watched_gradients(batch_size)  # the network runs in the user's own precision
        with float64_on_cpu():
            first = self.step.first([*params, *jax.tree.leaves(dict(settings))])
            self._first = [np.asarray(leaf).ravel() for leaf in first]
            self.held = self._hold(self.step.first_clock(settings))
        self.coefficients = Compiled(self._coefficients, steps // 10)  # each step is a few numbers

    def _arrays(self, columns: Sequence[Sequence[int]]) -> np.ndarray:
        """The first values of some leaves' state: (arrays, parameters)."""
        return np.hstack([np.stack([self._first[i] for i in column]) for column in columns])

    def _hold(self, clock: Clock) -> list[Held | None]:
        """For each group. Those whose preconditioners have the same code are held together."""
        found: list[Held | None] = [None] * len(self.groups)
        for signature in {group.signature for group in self.groups} - {""}:
            alike = [i for i, group in enumerate(self.groups) if group.signature == signature]
            places = np.concatenate([self.places[i] for i in alike])
            moments = self._arrays([column for i in alike for column in self.groups[i].held])
            order, preconditioner = np.argsort(places), self.groups[alike[0]].preconditioner
            assert preconditioner is not None
            where = places[order], moments[:, order], self.batch_size, self.steps
            held = hold(self.model, self.step, clock, (preconditioner, signature), *where)
            for i in alike:
                own = np.searchsorted(places[order], self.places[i])
                found[i] = held._replace(factors=held.factors[own])
        return found

    def _coefficients(self, settings: Settings) -> list[Coefficients]:
        """Of each group. It is pure, and needs float64 mode."""

        def of_group(
            group: Group, clocks: tuple[Clock, Clock], level: jax.Array, since: jax.Array
        ) -> tuple[jax.Array, Coefficients]:
            """`since` is [A b] of all the steps so far, with the preconditioner at 0 and held."""
            factors = jnp.stack([0 * level, level])
            matrix = jax.vmap(lambda factor: group.matrix(self.step, clocks[0], factor))(factors)
            later = (matrix[..., :-1] @ since).at[..., -1].add(matrix[..., -1])
            read_out = group.read_out(self.step, clocks[1])
            drift = jnp.stack([since[:, 0, :-1], (read_out @ later)[:, :-1]])
            parts = drift[:, 0].at[:, 0].add(-1), drift[:, 1] - drift[:, 0]
            unscaled = later[0, 0, -1] if group.preconditioner else jnp.zeros(())
            found = matrix[-1], read_out, jnp.hstack(parts), later[1, 0, -1], unscaled
            return later, Coefficients(*found)

        def one_step(carry: tuple[Clock, Traced], levels: Traced) -> tuple[Traced, Traced]:
            clocks = carry[0], self.step.tick(carry[0])
            each = zip(self.groups, levels, carry[1], strict=True)
            found = [of_group(group, clocks, level, since) for group, level, since in each]
            return (clocks[1], [later for later, _ in found]), [own for _, own in found]

        sizes = [len(group.columns[0]) for group in self.groups]
        start = self.step.first_clock(settings), [np.stack([np.eye(n, n + 1)] * 2) for n in sizes]
        levels = [np.ones(self.steps) if held is None else held.levels for held in self.held]
        return jax.lax.scan(one_step, start, np.column_stack(levels))[1]

    def reduction(self, coefficients: Sequence[Coefficients]) -> Reduction:
        """From concrete coefficients. It is the same for all schedules of one optimiser."""
        if any(np.any(each.unscaled_response) for each in coefficients):
            raise InputError(
                "This optimiser leaves out its preconditioner in some steps, as RAdam does at "
                "first, so no one basis makes it linear. Measure it with op.study."
            )
        responses = np.array([each.response for each in coefficients])
        main = int(np.argmax(responses.any(axis=1) * np.array([len(x) for x in self.places])))
        first = responses[:, np.argmax(responses[main] != 0)]
        ratios = np.abs(first / first[main]) if first[main] else np.ones(len(first))
        size = sum(map(len, self.places))
        scale, vectors = np.zeros(size), []
        for group, places, held, ratio in zip(
            self.groups, self.places, self.held, ratios, strict=True
        ):
            factors = np.ones(len(places)) if held is None else held.factors
            scale[places] = np.sqrt(ratio * factors)
            arrays = self._arrays(group.columns)
            vectors.append(np.zeros((2 * len(arrays), size)))
            vectors[-1][:, places] = np.vstack([arrays, arrays * factors])
        weights = np.concatenate([each.drift for each in coefficients], axis=-1)
        used = np.vstack(vectors) * (np.abs(weights).max(axis=(0, 1)) > _ROUNDING)[:, None]
        if np.any(used[:, scale == 0]):
            raise InputError(
                "This optimiser moves some parameters that their gradient does not, or not from "
                "the first step on. Measure it with op.study."
            )
        return Reduction(main, ratios, scale, used / np.where(scale > 0, scale, 1))


def traced_code(
    problem: Problem, factory: Factory, settings: Settings, batch_size: int
) -> OptimiserCode:
    """Trace the factory anew, with a stand-in for the loss that is quicker than the network."""
    plain = assemble(problem.name, problem.init, _any_loss, problem.source, problem.model)
    return OptimiserCode.of(plain, functools.partial(_build, factory), settings, batch_size)


def _build(factory: Factory, **settings: jax.Array) -> Method:
    method = as_method(factory(**settings))
    if method.warm_start:
        raise InputError("A network starts at its checkpoint. Leave out warm_start.")
    return method


def _any_loss(params: Traced, example: Traced) -> jax.Array:
    """It depends on both, so that an optimiser that reads the loss is seen to."""
    return jnp.sum(jax.tree.leaves(params)[0]) + jnp.sum(jax.tree.leaves(example)[0])
