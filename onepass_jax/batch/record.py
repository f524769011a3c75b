"""What a batch solver returns, and the clock and stopping rule that all of them share."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError

ValueAndGrad = Callable[[np.ndarray], tuple[Any, Any]]
_PATIENCE = 5  # iterations over which progress is judged, as a single one can be slow by chance


class Iteration(NamedTuple):
    """A point on the curve of cost against time. Time spent in the callback is left out.

    Examples:
        >>> from onepass_jax.batch import lbfgs
        >>> lbfgs(lambda w: (w @ w, 2 * w), [3.0]).history[0].cost
        9.0
    """

    cost: float
    seconds: float
    evaluations: int


class Solution(NamedTuple):
    """The last iterate, its cost, and a `history` whose first entry is the starting point.

    Examples:
        >>> from onepass_jax.batch import lbfgs
        >>> lbfgs(lambda w: (w @ w, 2 * w), [3.0]).converged
        True
    """

    params: np.ndarray
    cost: float
    converged: bool
    history: list[Iteration]


Callback = Callable[[np.ndarray, Iteration], object]


class Run:
    """One run of a solver: counts evaluations, and records each accepted iterate."""

    def __init__(
        self, value_and_grad: ValueAndGrad, init: ArrayLike, callback: Callback | None
    ) -> None:
        self._value_and_grad, self._callback = value_and_grad, callback
        self._evaluations, self._started = 0, time.perf_counter()
        self._latest: tuple[np.ndarray, float, np.ndarray] | None = None
        self.params = np.array(init, dtype=np.float64)
        if self.params.ndim != 1:
            raise InputError(f"init has shape {self.params.shape}. Flatten it to a vector.")
        cost, gradient = self.evaluate(self.params)
        if gradient.shape != self.params.shape:
            raise InputError(
                f"The gradient has shape {gradient.shape}, but init has {self.params.shape}."
            )
        if not (np.isfinite(cost) and np.isfinite(gradient).all()):
            raise InputError("The cost or its gradient is not finite at init. Start elsewhere.")
        self.history = [Iteration(cost, self._seconds(), self._evaluations)]

    def _seconds(self) -> float:
        return time.perf_counter() - self._started

    def evaluate(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        """Cost and gradient. Asking again for the latest point is free."""
        if self._latest is None or not np.array_equal(self._latest[0], params):
            with np.errstate(over="ignore", invalid="ignore"):  # a trial step may go too far
                cost, gradient = self._value_and_grad(params)
            self._evaluations += 1
            cost = np.inf if np.isnan(cost) else float(cost)
            self._latest = (params.copy(), cost, np.array(gradient, np.float64))
        return self._latest[1:]

    def accept(self, params: np.ndarray, cost: float) -> None:
        self.params = params.copy()
        self.history.append(Iteration(float(cost), self._seconds(), self._evaluations))
        if self._callback is not None:
            paused = time.perf_counter()
            self._callback(self.params, self.history[-1])
            self._started += time.perf_counter() - paused

    def negligible(self, decrease: float, tolerance: float) -> bool:
        """Whether `decrease` is under `tolerance` times the cost, which may be tending to 0."""
        scale = max(abs(self.history[-1].cost), 1e-6 * abs(self.history[0].cost))
        return decrease <= tolerance * scale

    def stalled(self, tolerance: float) -> bool:
        if len(self.history) <= _PATIENCE:
            return False
        return self.negligible(self.history[-1 - _PATIENCE].cost - self.history[-1].cost, tolerance)

    def solution(self, converged: bool) -> Solution:
        return Solution(self.params, self.history[-1].cost, converged, self.history)
