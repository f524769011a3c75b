"""`differentiable_forecast`: the error at a horizon, as a pure JAX function of hyperparameters."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError, check_count
from onepass_jax.forecasts.dynamics import Dynamics, traced_recursion
from onepass_jax.forecasts.horizon import last_step
from onepass_jax.forecasts.leaps.in_jax import leap_to
from onepass_jax.forecasts.network.differentiable import final_change
from onepass_jax.forecasts.network.forecast import is_network
from onepass_jax.forecasts.recursions.interface import Recursion
from onepass_jax.forecasts.trace.counters import Counters
from onepass_jax.forecasts.trace.step import Settings
from onepass_jax.forecasts.traced_cycles import FinalError, TracedCycles
from onepass_jax.methods.method import Factory, as_method
from onepass_jax.methods.resuming import resumed_factory
from onepass_jax.problems import Problem
from onepass_jax.problems.problem import require_problem


def differentiable_forecast(
    problem: Problem,
    factory: Factory,
    *,
    steps: int | None = None,
    batch_size: int = 1,
    examples: int | None = None,
    state: optax.OptState | None = None,
) -> Callable[..., FinalError]:
    """The forecast at a horizon as a function `f(**hyperparameters)`, for `jit`, `grad` and `vmap`.

    Its result has `squared_error` and `excess_risk`, within 0.5% of those of `forecast`. Both are
    infinite, with a gradient of 0, if the error blows up or the schedule is NaN on the way. It
    computes in float64, and returns JAX's default precision. A gradient costs about as much as one
    forecast for each number that it is taken by.

    It serves the optimisers and problems whose forecast is exact. An approximate forecast tries the
    step out on concrete numbers, and refuses settings at which its two closures differ; a traced
    function can do neither.

    On a problem of `local_quadratic` its result has `loss_change` and `from_noise`, and a gradient
    costs a few forecasts however many numbers it is taken by. That is the quadratic model with no
    check of where it gives way, so give the setting that you choose to `forecast`.

    Args:
        problem: What to estimate.
        factory: Takes the hyperparameters by name, and returns a transform or a `Method`. They are
            traced, so it must not branch on them. Each is a number or an array, such as the knots
            of a schedule. Put whole numbers that shape the optimiser in the factory itself.
        steps: The horizon.
        batch_size: The examples in a step, unless the `Method` has its own.
        examples: In place of `steps`: where t ends.
        state: The optimiser's state to go on from, as for `forecast`.

    Examples:
        >>> import jax, optax, onepass_jax as op
        >>> f = differentiable_forecast(op.problems.gaussian_mean(), optax.sgd, steps=1000)
        >>> error, slope = jax.value_and_grad(lambda x: f(learning_rate=x).squared_error)(0.5)
        >>> print(f"{error:.4f} {slope:.4f}")  # η/(2 − η), and its derivative
        0.3333 0.8889
    """
    require_problem(problem, "differentiable_forecast")
    batch_size = check_count("batch_size", batch_size)
    if not callable(factory):
        raise InputError(
            "differentiable_forecast needs a function that makes a method from hyperparameters, "
            f"such as optax.sgd, but got a {type(factory).__name__}."
        )
    last_step(steps, examples, batch_size)  # checks them
    factory = resumed_factory(factory, state)

    def forecast(**hyperparameters: ArrayLike) -> FinalError:
        if not hyperparameters:
            raise InputError("Give the hyperparameters by name, as in f(learning_rate=0.1).")
        given = {name: _as_array(name, value) for name, value in hyperparameters.items()}
        # The recursion is prepared on the host, even if this call is being traced.
        with jax.core.eval_context(), _explaining_traced_settings():
            stand_ins = {name: np.ones(x.shape, x.dtype) for name, x in given.items()}
            now, size = problem.snapshot(), _batch_size(factory, stand_ins, batch_size)
            prepare = final_change if is_network(now) else _final_error
            compiled = prepare(now, factory, stand_ins, size, last_step(steps, examples, size))
        return cast(FinalError, compiled(given))

    return forecast


_COMPILED: weakref.WeakKeyDictionary[Recursion, dict[int, Callable[[Settings], FinalError]]] = (
    weakref.WeakKeyDictionary()
)


def _as_array(name: str, value: ArrayLike) -> jax.Array:
    try:
        return jnp.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a number or an array of numbers, but is {value!r}. Put anything else "
            "in the factory, as with functools.partial."
        ) from error


@contextlib.contextmanager
def _explaining_traced_settings() -> Iterator[None]:
    try:
        yield
    except jax.errors.JAXTypeError as error:
        raise InputError(
            "The factory needs the values of its hyperparameters, to branch on them or to convert "
            "them, and here they are traced. Use jnp.where in place of if, or fix that "
            "hyperparameter in the factory with functools.partial."
        ) from error


def _batch_size(factory: Factory, settings: Settings, batch_size: int) -> int:
    """That of the factory's method."""
    sizes = []
    jax.eval_shape(
        lambda x: sizes.append(as_method(factory(**x)).batch_size_or(batch_size)), settings
    )
    return sizes[0]


def _final_error(
    problem: Problem, factory: Factory, settings: Settings, batch_size: int, steps: int
) -> Callable[[Settings], FinalError]:
    recursion = traced_recursion(problem, factory, settings, batch_size)
    if not recursion.exact:
        raise InputError(
            "Only an exact forecast can be differentiated: that of a linear optimiser, on least "
            "squares or on a built-in chain. This one is approximate, and its checks need "
            "concrete settings. Use op.forecast or op.tune."
        )
    if recursion.traced.counts_by_settings:
        raise InputError(
            "This optimiser's counters depend on a hyperparameter, so their cycle cannot be known "
            "ahead. Fix that hyperparameter in the factory with functools.partial."
        )
    counters = Dynamics(recursion, settings).counters
    counters.require(steps)
    known = _COMPILED.setdefault(recursion, {})
    if steps not in known:
        known[steps] = _compiled(weakref.proxy(recursion), counters, steps)
    return known[steps]


def _compiled(
    recursion: Recursion, counters: Counters, steps: int
) -> Callable[[Settings], FinalError]:
    """The leaps differentiate only forwards. A rule that holds their Jacobian can be reversed."""

    def in_float64(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Derivatives too must be taken inside that mode, as their rules trace new operations."""

        def wrapped(*settings: Settings) -> PyTree:
            dtype = jax.dtypes.canonicalize_dtype(float)
            with jax.enable_x64(True):
                found = function(*jax.tree.map(lambda x: jnp.asarray(x, jnp.float64), settings))
                return jax.tree.map(lambda x: x.astype(dtype), found)

        return _one_by_one(wrapped)

    def final_error(settings: Settings) -> FinalError:
        cycles = TracedCycles(recursion, counters, recursion.first_moments(settings))
        return cycles.after(steps, leap_to)

    @in_float64
    def with_jacobian(moving: Settings, fixed: Settings) -> tuple[FinalError, FinalError]:
        """One direction after another: newer JAX would batch them later, outside float64 mode."""
        flat, unravel = ravel_pytree(moving)

        def along(direction: jax.Array) -> tuple[FinalError, FinalError]:
            return jax.jvp(lambda x: final_error({**fixed, **unravel(x)}), (flat,), (direction,))

        values, slopes = jax.lax.map(along, jnp.eye(len(flat)))
        return FinalError(*map(unravel, slopes)), FinalError(*(x[0] for x in values))

    def rule(primals: tuple[Settings], tangents: tuple[Settings]) -> tuple[FinalError, FinalError]:
        is_zero = jax.custom_derivatives.SymbolicZero
        moves = {name: x for name, x in tangents[0].items() if not isinstance(x, is_zero)}
        fixed = {name: x for name, x in primals[0].items() if name not in moves}
        jacobian, value = with_jacobian({name: primals[0][name] for name in moves}, fixed)
        slopes = (sum(jnp.vdot(each[name], moves[name]) for name in moves) for each in jacobian)
        return value, FinalError(*map(jnp.asarray, slopes))

    function = jax.custom_jvp(in_float64(final_error))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _one_by_one(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Compiled, and mapped by a loop: each setting has leaps of its own."""
    compiled = jax.jit(function)
    return jax.jit(jax.custom_batching.sequential_vmap(lambda *arguments: compiled(*arguments)))
