"""`method="batch"`: hold every row, and solve for the optimum."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from onepass_jax import batch
from onepass_jax.core.errors import DivergenceError, InputError
from onepass_jax.linear.common import products
from onepass_jax.linear.common.basis import Rotation, basis_for
from onepass_jax.linear.common.learner import HEAD_ROWS, Learner, Observer, Outcome, first_intercept
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.prior import MOST_TRIALS, Prior
from onepass_jax.linear.common.rows import Rows, concatenate, less_offsets
from onepass_jax.linear.exact import outliers
from onepass_jax.linear.exact.cost import BatchCost
from onepass_jax.linear.settings import Settings, SolverName

# The hinge is approached through ever narrower roundings of its corner, each from the last optimum.
_ROUNDINGS = (0.5, 0.1, 0.02, 4e-3, 1e-3, 2e-4)
_SOLVERS: dict[SolverName, Callable[..., batch.Solution]] = {
    "newton": batch.newton,
    "lbfgs": batch.lbfgs,
    "conjugate-gradient": batch.conjugate_gradient,
    "gradient-descent": batch.gradient_descent,
}
# The float64 arrays as large as θ that each solver holds at its peak, as measured.
_COPIES = {"newton": 16, "lbfgs": 44, "conjugate-gradient": 18, "gradient-descent": 11}
_MOST_LEAPS = 10  # a guard only: one leap frees every column that is stalled by then
_WORTHWHILE = 1e-9  # of the cost: ten times the loosest of the solvers' tolerances


class _Problem(NamedTuple):
    cost: BatchCost
    offsets: np.ndarray  # that were taken off its columns
    rotation: Rotation | None  # of some of them, after that
    units: dict[int, float]  # the typical entry of each column that has huge cells
    prior: Prior | None


class Optimum(Learner[None]):
    """It has no state to store, as it cannot go on from one."""

    options = ("solver",)
    holds_rows = True
    _parts: list[Rows]

    @classmethod
    def feature_bytes(cls, settings: Settings, outputs: int, epochs: int) -> int:
        return 8 * _COPIES[settings.solver or "newton"] * outputs + 56  # and scales and offsets

    @classmethod
    def start(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        if settings.engine == "jax":
            raise InputError('method="batch" solves in float64 on the host. Leave engine unset.')
        return cls(settings, loss, None)

    def begin_pass(self, *, repeat: bool) -> None:
        self._parts = []

    def learn(self, rows: Rows) -> None:
        self._parts.append(rows)

    def _problem(self, solver: str) -> _Problem:
        settings, parts = self.settings, self._parts
        rows, self._parts = parts[0] if len(parts) == 1 else concatenate(parts), []
        given, scale = rows, np.ones(1 + rows.width)
        with np.errstate(over="ignore", invalid="ignore"):
            offsets, rotation = basis_for(rows, settings.fit_intercept)
        if offsets.any() or rotation is not None:
            X = less_offsets(rows, offsets).X
            rows = rows.with_matrix(X if rotation is None else rotation.of_rows(X))
        with np.errstate(over="ignore"):
            squares = products.column_squares(rows, np.full((rows.size, 1), 1 / rows.size))[:, 0]
        if not np.isfinite(squares).all():
            raise DivergenceError("The squares of a column overflow. Rescale it.")
        prior, l2 = None, np.full(rows.width, settings.l2)
        if settings.default_penalty:
            spaced = given.take(slice(None, None, -(-rows.size // HEAD_ROWS)))
            prior = Prior.of(settings, self.loss, spaced)
            prior.look_at(given)
            l2 = prior.after(rows.size, rows.width) * spaced.weights.mean() / rows.weights.sum()
            l2 = l2 if rotation is None else rotation.of_precision(l2)
        sizes = outliers.typical_sizes(rows, np.sqrt(squares))
        units = {int(j): sizes[j] for j in np.flatnonzero(sizes < np.sqrt(squares))}
        if solver == "newton":  # the others are left as the textbooks have them
            # With 100λ added, a rare column, whose curvature is mostly λ, is not blown up.
            size = np.sqrt(np.r_[1 + 100 * settings.l2, sizes**2 + 100 * l2])
            scale = 1 / np.where(size > 0, size, 1)
        scale[0] *= settings.fit_intercept
        return _Problem(BatchCost(rows, self.loss, l2, scale), offsets, rotation, units, prior)

    def end_pass(self, observe: Observer) -> Outcome:
        name = self.settings.solver or "newton"
        exact, offsets, rotation, units, prior = self._problem(name)
        cornered, scale = self.loss.scalar.has_corner, exact.scale[:, 0]

        def as_given(theta: np.ndarray) -> np.ndarray:
            theta = theta.copy() if rotation is None else rotation.undone(theta.copy())
            theta[0] -= offsets @ theta[1:]
            if self.loss.softmax:  # only their differences matter
                theta[0] -= theta[0].mean()
            return theta

        def solve(cost: BatchCost, theta: np.ndarray) -> tuple[np.ndarray, batch.Solution]:
            def report(params: np.ndarray, iteration: batch.Iteration) -> None:
                theta = cost.theta(params)
                value = exact.value(exact.params(theta)) if cornered else iteration.cost
                observe(as_given(theta), value)

            options: dict[str, object] = {"hessian": cost.hessian} if name == "newton" else {}
            if cornered:  # a rounded cost is itself off by up to its rounding; a thousandth will do
                options["tolerance"] = cost.loss.rounding * 1e-3
            found = _SOLVERS[name](
                cost.value_and_grad, cost.params(theta), callback=report, **options
            )
            return cost.theta(found.params), found

        theta = np.zeros((len(scale), self.loss.outputs))
        # A quadratic is solved as fast from any start.
        if self.settings.fit_intercept and not self.loss.scalar.is_quadratic:
            theta[0, 0] = first_intercept(self.loss, exact.rows, least_mean=1e-8)
        others = scale.copy()
        others[[1 + column for column in units]] = 0
        for rounding in _ROUNDINGS if cornered else [None]:
            terms = exact.rows, self.loss.smoothed(rounding), exact.penalty[1:, 0]
            cost = BatchCost(*terms, scale)
            theta, solution = solve(cost, theta)
            for _turn in range(_MOST_LEAPS if units else 0):
                # A huge cell also bars steps in the other columns, so those go on without it.
                theta, _ = solve(BatchCost(*terms, others, theta), theta)
                theta = outliers.leap(cost, theta, units)
                saved = solution.cost - cost.value(cost.params(theta))
                if saved <= _WORTHWHILE * abs(solution.cost):
                    break
                theta, solution = solve(cost, theta)
        precision = exact.penalty[1:, 0] * exact.rows.size  # beside the sum of the losses
        for _ in range(MOST_TRIALS):
            if prior is None or not prior.follows(precision, theta, solution.cost, prior.rows):
                break
            exact.penalty = cost.penalty = prior.penalty(precision) / exact.rows.size
            theta, solution = solve(cost, theta)
        if prior is not None:
            solver = functools.partial(cost.solver, theta)
            theta = theta + prior.correction(theta, exact.penalty, exact.rows.size, solver)
        price = float(np.vdot(exact.penalty * theta, theta)) / 2 if prior else 0.0
        warning = (
            f"The {name} solver stopped short of the optimum. Standardise the columns, raise l2, "
            "or choose another solver."
        )
        if solution.converged:
            return Outcome(as_given(theta), name, gap=0.0, price=price)
        return Outcome(as_given(theta), name, warnings=(warning,), price=price)
