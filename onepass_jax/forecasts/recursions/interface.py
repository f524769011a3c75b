"""The one interface of a recursion, with the parts that all of them share."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax.core.arrays import namespace
from onepass_jax.core.memory import require_memory
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.closures.paths import Paths
from onepass_jax.forecasts.closures.points import Closure
from onepass_jax.forecasts.moments import Errors, Linearisation, StateMoments
from onepass_jax.forecasts.trace.compiling import Compiled
from onepass_jax.forecasts.trace.counters import Counters, CycleFinder
from onepass_jax.forecasts.trace.step import Clock, Findings, Settings, TracedStep
from onepass_jax.forecasts.trace.survey import Survey
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten

Step = Callable[[StateMoments], Linearisation]

_OVERHEAD = 1e6  # of one evaluation of a step, in the time of as many multiplications
_PRODUCTS_IN_A_LEAP = 100  # of matrices: some 25 squarings, for each of a cubic's four terms
_MATRICES_HELD = 60  # by a leap: those squares, its points, and its corrections


class Start(NamedTuple):
    """Where a recursion begins, for one setting of the hyperparameters."""

    origin: np.ndarray  # x for a run that starts at the optimum; means are measured from it
    moments: StateMoments
    clock: Clock
    closure: Closure | None = None  # what an approximate recursion assumes
    step: int = 0  # later than 0, the moments are those of some paths


class Recursion(abc.ABC):
    """How one step of an optimiser moves the mean and the covariance of its state on a problem.

    A subclass says whether it `applies`, and gives `step_at`. It has `first_moments` and `read_out`
    from here. In an exact one, those three are pure, and take traced settings and moments. Call
    them in float64 mode. An object holds all that is compiled, whatever the settings.

    Args:
        problem: A snapshot of the problem.
        step: The optimiser's.
        batch_size: The examples in a step.
        hessian: H, if not the problem's matrix. Its diagonal alone asks for the layout with a
            block for each coordinate.
        work: About how many multiplications a step takes.
        extra: How many numbers are appended to x, to hold what dependent examples remember.

    Attributes:
        exact: Whether it approximates nothing.
        runs_paths: Whether it has `paths`.
        work: About how many multiplications a step takes, together with its leap.
        resolution: A squared bias below this may be only the error of a sample of examples.
    """

    exact: ClassVar[bool]
    runs_paths: ClassVar[bool] = False

    def __init__(
        self,
        problem: Problem,
        step: TracedStep,
        batch_size: int,
        hessian: np.ndarray | None = None,
        work: float = 0.0,
        extra: int = 0,
    ) -> None:
        hessian = problem.hessian if hessian is None else hessian
        self.problem, self.traced, self.batch_size = problem, step, batch_size
        self.hessian, self.blocked, self._extra = hessian, hessian.ndim == 1, extra
        state = sum(step.sizes) + extra
        self._shape = (len(step.sizes), len(hessian)) if self.blocked else (state,)
        if not self.blocked:
            require_room_for_dense_state(state)
        self.work = _OVERHEAD + work + _PRODUCTS_IN_A_LEAP * state * self._shape[0] ** 2
        self.resolution = 0.0
        self.survey = Survey(step)
        self.find_counters = CycleFinder(step, self.survey)
        self._compiled_start, self._estimate = (
            Compiled(self._first_states),
            Compiled(self._affine_estimate, state),
        )
        self._reals = Compiled(self._moved_reals)

    @classmethod
    @abc.abstractmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        """Whether this recursion serves this optimiser on this problem."""

    @abc.abstractmethod
    def step_at(self, start: Start, clock: Clock) -> Step:
        """The step that is taken at this clock, as a function of the moments before it."""

    def first_moments(self, settings: Settings) -> Start:
        clock, (first, origin) = self._compiled_start(dict(settings), self.init_and_optimum())
        xp, own = namespace(first), len(first)
        error, origin = (
            xp.pad(x, (0, self._extra)).reshape(self._shape) for x in (first - origin, origin)
        )
        covariance = moments.outer(xp.zeros(self._shape))
        if self._extra:
            covariance = xp.pad(self.extra_covariance(error[:own]), (own, 0))
        return Start(origin, StateMoments(error, covariance, clock.reals), clock)

    def read_out(self, start: Start, clock: Clock, now: StateMoments) -> Errors:
        """The errors of the estimate, which is affine in x."""
        value, slope = self._estimate(clock, start.origin)
        xp, h = namespace(value), self.hessian
        bias = value - start.origin.ravel()[self.traced.point]
        if self.blocked:
            bias += xp.sum(slope * now.mean, axis=0)
            variances = xp.sum(slope * moments.times_vector(now.covariance, slope), axis=0)
            risk = h @ (bias**2 + variances)
        else:
            bias += slope @ now.mean
            covariance = slope @ now.covariance @ slope.T
            variances, risk = xp.diag(covariance), bias @ h @ bias + xp.sum(h * covariance)
        return Errors(bias @ bias, xp.maximum(variances.sum(), 0), xp.maximum(risk / 2, 0))

    def init_and_optimum(self) -> np.ndarray:
        """w₀ and w*, as two rows in the coordinates that the recursion works in."""
        return np.stack([flatten(self.problem.init), self.problem.model.optimum])

    def point_error(self, now: StateMoments) -> float:
        """E|w − w*|² of the parameters themselves, whose size tells a blow-up."""
        squares = now.mean**2 + abs(moments.diagonal(now.covariance))
        return squares.ravel()[self.traced.point].sum()

    def error_scale(self, start: Start) -> float:
        """The larger of the first squared error and tr V."""
        least = max(self.problem.efficient_limit, 1e-300)
        return namespace(start.origin).maximum(self.point_error(start.moments), least)

    def least_error(self, start: Start) -> np.ndarray:
        """A square that counts as none: a billionth of the start or of the optimum, squared.

        Far along a flat direction, that would swamp all the risk. So each coordinate has its own.
        """
        xp, h = namespace(start.origin), self.hessian
        squares = xp.maximum(xp.maximum(start.moments.mean**2, start.origin**2), 1e-200)
        least = (
            xp.minimum(squares.max(), (h * squares).max() / h) if self.blocked else squares.max()
        )
        return 1e-18 * least

    def try_out(self, start: Start, counters: Counters) -> Findings | None:
        """What the step does on made-up gradients, where the recursion needs to know."""
        return None

    def closures(self, start: Start, findings: Findings | None) -> list[Start]:
        """The start under each assumption. The gap between their forecasts is the uncertainty."""
        return [start]

    @functools.cached_property
    def paths(self) -> Paths | None:
        """Short runs of the optimiser, if they check this recursion and may start it."""
        if not self.runs_paths:
            return None
        return Paths(self.problem, self.traced, self.batch_size, self.hessian)

    def extra_covariance(self, error: np.ndarray) -> np.ndarray:
        """The first covariance of the extra numbers, where x starts this far from the origin."""
        raise NotImplementedError

    def move_reals(self, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
        """How a step changes the clock's reals, and its Jacobian."""
        if not clock.reals.size:
            return clock.reals, np.zeros((0, 0))
        return self._reals(clock)

    def selector(self, size: int) -> np.ndarray:
        """The matrix that picks the parameters out of a dense x of this size."""
        point = self.traced.point
        return np.eye(point.stop - point.start, size, point.start)

    def _first_states(self, settings: Settings, points: jax.Array) -> tuple[Clock, list[jax.Array]]:
        clock = self.traced.first_clock(settings)
        return clock, [self.traced.start(clock, point) for point in points]

    def _moved_reals(self, clock: Clock) -> tuple[jax.Array, jax.Array]:
        def moved(reals: jax.Array) -> jax.Array:
            return self.traced.tick(clock._replace(reals=reals)).reals

        return moved(clock.reals) - clock.reals, jax.jacfwd(moved)(clock.reals)

    def _affine_estimate(self, clock: Clock, origin: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The estimate's value at the origin, and its slope."""
        step = self.traced

        def estimate(x: jax.Array) -> jax.Array:
            return step.estimate(clock, step.split(x.ravel()[: sum(step.sizes)]))

        if not self.blocked:
            return estimate(origin), jax.jacfwd(estimate)(origin)
        by_array = jax.jacfwd(lambda nudge: estimate(origin + nudge[:, None]))
        return estimate(origin), by_array(jnp.zeros(len(origin))).T


def require_room_for_dense_state(size: int) -> None:
    require_memory(
        8 * _MATRICES_HELD * size**2,
        f"A forecast of {size:,} numbers of state",
        "Many parameters need least squares, a diagonal H and a coordinate-wise optimiser.",
    )
