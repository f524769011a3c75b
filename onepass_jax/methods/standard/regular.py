"""The standard methods of a smooth loss."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg

from onepass_jax import theory
from onepass_jax.core.errors import InputError
from onepass_jax.methods.method import Method, exact_sgd
from onepass_jax.methods.reference import trace
from onepass_jax.methods.run_counts import gaussian_spread, runs_needed
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.theory.precision import call_in_float64
from onepass_jax.transforms import gains, optimizers
from onepass_jax.transforms.averaging import averaged

NAMES = ("sgd", "asgd", "newton", "natural_gradient", "batch")

# A true ratio of 1.02 passes 99% of the time.
_TRANSIENT = 0.02
_SHORTEST = 10_000
_LONGEST = 1_000_000
_MEMORIES = 200  # of a chain: its variance then falls short of the long-run one by 0.5%
# A default horizon may cost about this many nanoseconds of one core, over all its runs.
_BUDGET = 6e10


class Standard(NamedTuple):
    method: Method | None  # None is the batch optimum
    onset: float  # the steps after which theory expects the limit to hold
    steps: int  # the default horizon: the onset, if that is affordable


class StandardMethods:
    """Each of `NAMES` is a property. Counts are in steps, of `batch_size` examples."""

    def __init__(self, problem: Problem, batch_size: int) -> None:
        self._problem, self._batch_size = problem, batch_size
        self._model, self._v = problem.model, problem.efficient_covariance
        self._h, self._g = problem.truth().invertible_hessian, problem.gradient_covariance
        self._spectrum, self._basis = np.linalg.eigh(self._h)
        self._memory = problem.truth().memory
        error = flatten(problem.init) - flatten(problem.optimum)
        self._noise = float(np.sum(self._h * self._v))  # tr H⁻¹G
        require_noise(problem, self._noise, error @ self._h @ error)
        # Only linear models are known to be safe from a cold start, and only from a near one.
        is_near = self._model.curvature is not None and error @ self._h @ error <= 10 * self._noise
        is_cold = is_near or self._model.gaussian or self._model.additive_noise
        self._warm_steps = 0 if is_cold else math.ceil(max(100, 10 * problem.size) / batch_size)
        self._warm_start = self._warm_steps * batch_size
        if self._warm_start:  # a typical error of the first fit, for planning
            spread = np.diag(self._basis.T @ self._v @ self._basis) / self._warm_start
            error = self._basis @ np.sqrt(np.abs(spread))
        self._error = error

    @property
    def available(self) -> list[str]:
        has_fisher = self._problem.fisher is not None or self._model.curvature is not None
        return [name for name in NAMES if name != "natural_gradient" or has_fisher]

    @property
    def left_out(self) -> dict[str, str]:
        """Why a method is not `available`, where a user would expect it."""
        return {}

    @property
    def default_steps(self) -> int:
        """For a user's own method."""
        return self._second_order(None).steps

    def get(self, name: str) -> Standard:
        if name in self.left_out:
            raise InputError(f"There is no {name!r} for this problem. {self.left_out[name]}")
        found = getattr(self, name)
        if (
            self._problem.source.shuffled and found.method is not None
        ):  # V/t is of independent draws
            return found._replace(method=dataclasses.replace(found.method, limit=None))
        return found

    @functools.cached_property
    def sgd(self) -> Standard:
        gain = 1 / self._spectrum[0]
        t0 = max(self._warm_steps, gain / self._stable_gain - 1)
        options = {"learning_rate": gains.inverse_time(float(gain), t0=float(t0))}
        tx = self._guarded(optimizers.sgd(**options))
        return self._first_order(tx, self._sgd_limit(gain), options)

    @functools.cached_property
    def asgd(self) -> Standard:
        schedule = self._annealed_gain
        start = self._best_start(schedule)
        tx = averaged(self._guarded(optimizers.sgd(schedule)), start=start)
        return self._first_order(tx, self._v, {"learning_rate": schedule, "start": start})

    @functools.cached_property
    def newton(self) -> Standard:
        tx = self._guarded(optimizers.newton(damping=self._damping))
        method = Method(tx, limit="efficient", warm_start=self._warm_start)
        return self._second_order(method)

    @functools.cached_property
    def natural_gradient(self) -> Standard:
        fisher: Any = self._problem.fisher
        if "natural_gradient" not in self.available:
            raise InputError("natural_gradient needs the model's Fisher. Give the problem fisher=.")
        if fisher is None:  # a linear model's Fisher factors are its Hessian factors
            return self.newton
        at_optimum = call_in_float64(fisher, self._problem.optimum) if callable(fisher) else fisher
        matrix = theory.cramer_rao(at_optimum)
        limit = theory.sgd_limit(self._h, self._g, gain=matrix).covariance
        t0 = float(max(self._warm_steps, self._roughness(matrix, self._batch_size) - 1))
        tx = self._guarded(optimizers.natural_gradient(fisher, t0=t0))
        if limit is None:
            return self._second_order(Method(tx, warm_start=self._warm_start))
        options = {"learning_rate": gains.inverse_time(t0=t0), "matrix": matrix}
        return self._first_order(tx, limit, options, is_matrix=True)

    @functools.cached_property
    def batch(self) -> Standard:
        return self._second_order(None)

    @functools.cached_property
    def _annealed_gain(self) -> optax.Schedule:
        # Off least squares, or on a chain, the average has a bias of order η, which t^−½ would not
        # shrink enough.
        power = 1 / 2 if self._model.quadratic and self._memory == 1 else 2 / 3
        return gains.annealed(self._stable_gain, convexity=float(self._spectrum[0]), power=power)

    def _sgd_limit(self, gain: float) -> np.ndarray | None:
        return theory.sgd_limit(self._h, self._g, gain=gain).covariance

    @property
    def _error_by_eigenvalue(self) -> np.ndarray:
        return self._basis.T @ self._error

    @property
    def _examples_for_h(self) -> float:
        """d + 2 for Gaussian inputs."""
        return self._roughness(np.linalg.inv(self._h), 1)

    @functools.cached_property
    def _stable_gain(self) -> float:
        """Half of the largest stable gain on least squares, and less where curvature can grow."""
        caution = 1 if self._model.quadratic else 4
        gain = 1 / (caution * self._roughness(np.eye(len(self._h)), self._batch_size))
        if self._memory == 1 or self._model.additive_noise:
            return gain
        # A chain repeats itself, so that its examples act like fewer and larger ones.
        single = 1 / self._roughness(np.eye(len(self._h)), 1)
        return min(gain, single * self._batch_size / self._memory)

    def _roughness(self, matrix: np.ndarray, batch_size: int) -> float:
        """R², for the gain ηB: the mean square stays bounded if η < 2/R²."""
        single = self._problem.hessian_square(matrix)
        square = (single + (batch_size - 1) * self._h @ matrix @ self._h) / batch_size
        return float(scipy.linalg.eigvalsh(square, self._h)[-1])

    @functools.cached_property
    def _statistical_onset(self) -> float:
        """When the examples pin H down well enough for any method to be at its limit."""
        examples = max(
            _SHORTEST,
            (200 if self._model.quadratic else 2000) * self._examples_for_h,
            2 * self._warm_start / _TRANSIENT,
            _MEMORIES * self._memory * self._examples_for_h * (self._memory > 1),
        )
        return max(100, examples / self._batch_size)

    @property
    def _damping(self) -> float:
        if self._warm_start:
            return float(self._warm_steps * self._spectrum[0])
        # The ridge ρ adds a bias of ρH⁻¹u₀/t and takes 2ρH⁻¹V/t² off the covariance. Keep both
        # to a quarter of the transient allowed. Within that, more is steadier off least squares.
        allowed = _TRANSIENT / 4 * self._statistical_onset * np.trace(self._v)
        pull = np.sum(np.linalg.solve(self._h, self._error) ** 2) * self._batch_size
        shrinkage = 2 * np.trace(np.linalg.solve(self._h, self._v))
        most = min(math.sqrt(allowed / pull) if pull else math.inf, allowed / shrinkage)
        return float(min(most, self._spectrum[0]) if self._model.quadratic else most)

    def _best_start(self, schedule: Any) -> int:
        """Starting at s wastes s/t of the variance, and averages in the error left at s."""
        starts = np.unique(np.geomspace(1, _LONGEST, 200).astype(int)) - 1
        gain = schedule(starts)
        travelled = np.concatenate([[0], np.cumsum(np.diff(starts) * gain[1:])])
        left = self._error_by_eigenvalue * np.exp(-np.outer(travelled, self._spectrum))
        bias = np.sum((left / np.outer(gain, self._spectrum)) ** 2, axis=1) * self._batch_size
        return int(starts[np.argmin(bias + starts * trace(self._v))])

    def _guarded(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        is_curved_linear = self._model.curvature is not None and not self._model.quadratic
        return optax.chain(tx, _shorten_steps()) if is_curved_linear else tx

    def _first_order(
        self, tx: Any, limit: Any, options: dict[str, Any], *, is_matrix: bool = False
    ) -> Standard:
        affordable = self._affordable(limit, is_matrix)
        onset = self._onset(limit, options, affordable)
        method = Method(tx, limit=limit, warm_start=self._warm_start, exact=exact_sgd(**options))
        return Standard(method, onset, int(min(onset, affordable)))

    def _onset(self, limit: Any, options: dict[str, Any], affordable: int) -> float:
        """Where the curve of the nearest Gaussian least squares problem settles."""
        onset, reach = math.inf, round_up(self._statistical_onset)
        while math.isinf(onset) and reach <= 10 * affordable:
            steps = np.unique([round_up(t) for t in np.geomspace(1, reach, 80)])
            steps = steps[(steps >= self._statistical_onset) & (steps <= affordable)]
            if len(steps):
                k = self._model.outputs  # a kth of the risk adds to the noise of each
                curve = theory.sgd_curve(
                    *(self._h, k * self._g, self._error),
                    steps=steps,
                    batch_size=k * self._batch_size,
                    random_inputs=not self._model.additive_noise,
                    **options,
                )
                t = (steps + self._warm_steps) * self._batch_size
                settled = np.abs(t * curve.squared_error / trace(limit) - 1) <= _TRANSIENT
                onset = steps[settled][0] if settled.any() else math.inf
            reach *= 10
        return float(onset)

    def _second_order(self, method: Method | None) -> Standard:
        onset = round_up(self._statistical_onset)
        return Standard(method, onset, min(onset, self._affordable(self._v, is_matrix=True)))

    def _affordable(self, limit: np.ndarray, is_matrix: bool) -> int:
        size, runs = len(limit), max(128, runs_needed(gaussian_spread(limit)))
        per_step = self._batch_size * (20 + 8 * size + is_matrix * size**2)
        return round_up(max(min(_BUDGET / (runs * per_step), _LONGEST), 100, 10 * self._warm_steps))


def require_noise(problem: Problem, noise: float, initial_risk: float) -> None:
    if not noise > 1e-20 * initial_risk:
        raise InputError(
            f"{problem.name} has no gradient noise at its optimum (G = 0), so there is no 1/t "
            "rate to verify. Add noise, or give the study your own methods and steps."
        )


def round_up(steps: float) -> int:
    """To 1, 2, 3, 4, 6 or 8 times a power of ten, whose quarters are recorded anyway."""
    scale = 10 ** math.floor(math.log10(steps))
    return next(digit * scale for digit in (1, 2, 3, 4, 6, 8, 10) if digit * scale >= steps - 1e-6)


def _shorten_steps() -> optax.GradientTransformationExtraArgs:
    """Move no score w·x of the batch by more than 1: beyond that the curvature is another."""

    def update(updates: Any, state: Any, params: Any = None, *, example: Any, **_: Any) -> Any:
        moves = jnp.abs(jnp.sum(example[0] * updates, axis=1))
        return updates / jnp.maximum(1, jnp.max(moves)), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
