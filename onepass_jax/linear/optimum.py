"""`method="batch"`: hold every row, and solve for the optimum."""

import functools
from typing import Any, Self

import numpy as np

from onepass_jax import batch
from onepass_jax.core.errors import DivergenceError, InputError
from onepass_jax.linear import products
from onepass_jax.linear.learner import Learner, Observer, Outcome
from onepass_jax.linear.losses import Loss
from onepass_jax.linear.objective import Objective
from onepass_jax.linear.rows import Rows, concatenate
from onepass_jax.linear.settings import Settings

# The hinge is approached through ever narrower roundings of its corner, each from the last optimum.
_HINGE_WIDTHS = (0.5, 0.1, 0.02, 4e-3, 1e-3, 2e-4)


class Optimum(Learner):
    options = ("solver",)
    holds_rows = True
    _parts: list[Rows]

    @classmethod
    def start(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        if settings.engine == "jax":
            raise InputError('method="batch" solves in float64 on the host. Leave engine unset.')
        return cls(settings, loss, {})

    def begin_pass(self, *, repeat: bool) -> None:
        self._parts = []

    def learn(self, rows: Rows) -> None:
        self._parts.append(rows)

    def _problem(self, solver: str) -> tuple[Objective, np.ndarray]:
        """The cost, and the offsets that were taken off its columns."""
        settings, parts = self.settings, self._parts
        rows, self._parts = parts[0] if len(parts) == 1 else concatenate(parts), []
        offsets, scale = np.zeros(rows.width), np.ones(1 + rows.width)
        if settings.fit_intercept and (not rows.sparse or rows.width <= 1000):
            offsets = products.far_offsets(rows)
        if offsets.any():
            rows = rows.with_matrix(rows.dense(rows.width) - offsets)
        with np.errstate(over="ignore"):
            squares = products.column_squares(rows, np.full((rows.size, 1), 1 / rows.size))[:, 0]
        if not np.isfinite(squares).all():
            raise DivergenceError("The squares of a column overflow. Rescale it.")
        if solver == "newton":  # the others are left as the textbooks have them
            size = np.sqrt(np.r_[1.0, squares] + 100 * settings.l2)
            scale = 1 / np.where(size > 0, size, 1)
        scale[0] *= settings.fit_intercept
        return Objective(rows, self.loss, settings.l2, scale), offsets

    def end_pass(self, observe: Observer) -> Outcome:
        name = self.settings.solver or "newton"
        exact, offsets = self._problem(name)
        hinge = self.loss.name == "hinge"

        def theta(params: np.ndarray) -> np.ndarray:
            theta = exact.theta(params)
            theta[0] -= offsets @ theta[1:]
            if self.loss.softmax:  # only their differences matter
                theta[0] -= theta[0].mean()
            return theta

        def report(params: np.ndarray, iteration: batch.Iteration) -> None:
            observe(theta(params), exact.value(params) if hinge else iteration.cost)

        params = np.zeros(len(exact.scale) * self.loss.outputs)
        if self.loss.name == "poisson" and self.settings.fit_intercept:
            params[0] = np.log(max(exact.rows.weights @ exact.rows.y, 1e-8)) / exact.scale[0, 0]
        for width in _HINGE_WIDTHS if hinge else [None]:
            smooth = Objective(
                exact.rows, self.loss.smoothed(width), self.settings.l2, exact.scale[:, 0]
            )
            solve: Any = getattr(batch, name.replace("-", "_"))
            if name == "newton":
                solve = functools.partial(solve, hessian=smooth.hessian)
            if width is not None:
                solve = functools.partial(solve, tolerance=width * 1e-3)
            solution = solve(smooth.value_and_grad, params, callback=report)
            params = solution.params
        warning = (
            f"The {name} solver stopped short of the optimum. Standardise the columns, raise l2, "
            "or choose another solver."
        )
        return Outcome(theta(params), name, warnings=() if solution.converged else (warning,))
