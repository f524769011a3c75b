"""The standard methods where no batch fit can start them: at a corner, or with no loss."""

import functools
import math

import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg

from onepass_jax import theory
from onepass_jax.methods.method import Method
from onepass_jax.methods.reference import Reference
from onepass_jax.methods.standard.diagonal import DiagonalMethods
from onepass_jax.methods.standard.regular import NAMES, Standard, require_noise, round_up
from onepass_jax.problems import Problem
from onepass_jax.problems.models.quantile import QuantileCorner
from onepass_jax.problems.parameters import flatten
from onepass_jax.theory.gradients import Gradients
from onepass_jax.transforms import gains, optimizers
from onepass_jax.transforms.averaging import averaged

_PULL_NUMBERS = 2**21  # in the examples that measure the mean gradient at the start
_SLOW_START = 1.5  # times slower than H promises; less may be that measurement's noise


def without_newton(problem: Problem) -> str:
    """Why Newton's method cannot fit this problem's examples; empty if it can."""
    if problem.model.has_corner:
        return "The loss has a corner, so the Hessians of its examples do not add up to H."
    if not problem.model.is_gradient:
        return "The steps descend no loss, so there is nothing to minimise, and no Hessian."
    return ""


class IrregularMethods(DiagonalMethods):
    """`"sgd"` and `"asgd"` from `init`, with their first gain held until the start is forgotten.

    Gains and horizons are planned on a stand-in: Gaussian least squares whose spectrum is the real
    parts of H's eigenvalues. The claims are the problem's own.
    """

    def __init__(self, problem: Problem, batch_size: int, diagonal: bool) -> None:
        self._problem, self._batch_size, self._model = problem, batch_size, problem.model
        reference = Reference(problem, diagonal)
        self._truth, self._efficient = reference.truth(), reference.efficient_covariance
        self._warm_steps, self._warm_start, self._memory = 0, 0, self._truth.memory
        h, v = self._truth.hessian, self._efficient
        error = flatten(problem.init) - self._truth.optimum
        self._slowdown = self._measured_slowdown(error)
        if not diagonal:
            triangle, basis = scipy.linalg.schur(h, output="complex")
            h, v = np.diag(triangle).real, np.sum(basis.conj() * (v @ basis), axis=0).real
            error = np.abs(error @ basis)
        self._h, self._v, self._g = h, np.abs(v), np.abs(v) * h**2
        self._order, self._spectrum = np.argsort(h), np.sort(h)
        require_noise(problem, h @ self._v, h @ error**2)
        self._held_steps, self._error = 0, error
        if self._slowdown > _SLOW_START:  # bounded gradients cross a distance, not a share of it
            steps = 2 * (self._slowdown - 1) / (self._stable_gain * self._spectrum[0])
            self._held_steps, self._error = min(math.ceil(steps), 10**9), error / self._slowdown

    @property
    def available(self) -> list[str]:
        return ["sgd", "asgd"]

    @property
    def left_out(self) -> dict[str, str]:
        if self._truth.hessian.ndim == 1 and not isinstance(self._model, QuantileCorner):
            return {}
        names = [name for name in NAMES if name not in self.available]
        return dict.fromkeys(names, without_newton(self._problem))

    @functools.cached_property
    def sgd(self) -> Standard:
        gain, (_, h, g) = float(1 / self._spectrum[0]), self._truth[:3]
        schedule = gains.inverse_time(gain, t0=max(0, gain / self._stable_gain - 1))
        planned = self._sgd_limit(gain)
        limit = planned if h.ndim == 1 else theory.sgd_limit(h, g, gain=gain).covariance
        method = Method(optimizers.sgd(self._held(schedule)), limit=limit)
        return self._planned(method, planned, {"learning_rate": schedule})

    @functools.cached_property
    def asgd(self) -> Standard:
        schedule = self._annealed_gain
        start = self._best_start(schedule)
        tx = averaged(optimizers.sgd(self._held(schedule)), start=start + self._held_steps)
        options = {"learning_rate": schedule, "start": start}
        return self._planned(Method(tx, limit=self._efficient), self._v, options)

    def _planned(self, method: Method, limit: np.ndarray, options: dict[str, object]) -> Standard:
        affordable = self._affordable(limit, is_matrix=False)
        onset = self._onset(limit, options, affordable)
        return Standard(method, onset, int(min(onset, affordable)))

    def _held(self, schedule: optax.Schedule) -> optax.Schedule:
        steps = self._held_steps
        return (lambda count: schedule(jnp.maximum(count - steps, 0))) if steps else schedule

    def _measured_slowdown(self, error: np.ndarray) -> float:
        """How many times weaker the pull towards w* is at the start than H would make it."""
        problem, h = self._problem, self._truth.hessian
        if self._model.quadratic or not error.any():
            return 1.0
        count = int(np.clip(_PULL_NUMBERS // problem.example_size, 64, 4096))
        sample = Gradients(problem.loss, problem.init, problem.examples(count))
        found = sample.mean(self._truth.optimum + error) - sample.mean(self._truth.optimum)
        promised = h * error if h.ndim == 1 else h @ error
        # Along the error, unless H turns it, which may leave nothing there.
        along = error if self._truth.is_gradient else promised
        return float(along @ promised / (along @ found)) if along @ found > 0 else 1.0

    @functools.cached_property
    def _statistical_onset(self) -> float:
        return round_up(max(super()._statistical_onset, 50 * self._held_steps))

    @functools.cached_property
    def _stable_gain(self) -> float:
        """Half of the gain up to which a step lowers the mean of u'Pu, where H'P + PH = I."""
        h, size = self._truth.hessian, self._batch_size
        caution = (1 if self._model.quadratic else 4) / min(1, self._slowdown)
        if h.ndim == 1:
            return super()._stable_gain / caution
        norm = scipy.linalg.solve_continuous_lyapunov(h.T, np.eye(len(h)))
        single = self._problem.hessian_square(norm)
        square = (single + (size - 1) * h.T @ norm @ h) / size
        of_batch, of_one = (1 / (2 * np.linalg.eigvalsh(x)[-1]) for x in (square, single))
        return float(min(of_batch / caution, of_one * size / self._memory))
