"""Runs block proximal Newton (`maths.py`) over rows, on the host."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Self

import numpy as np
import scipy

from onepass_jax.core.arrays import Carry
from onepass_jax.core.errors import DivergenceError
from onepass_jax.linear.common import products
from onepass_jax.linear.common.basis import Rotation, basis_for
from onepass_jax.linear.common.learner import TOO_LARGE
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.prior import Prior
from onepass_jax.linear.common.rows import DenseRows, Rows, first_reaching, padded
from onepass_jax.linear.common.rule import Answer, Learned, SecondOrderRule
from onepass_jax.linear.common.serialiser import INLINE, check_shapes
from onepass_jax.linear.newton import audit, maths, screening, turning
from onepass_jax.linear.newton.maths import Backend, FoldedRows, Rule
from onepass_jax.linear.newton.sample import AuditSample
from onepass_jax.linear.newton.screening import Screened
from onepass_jax.linear.settings import Settings


def _while_loop(
    condition: Callable[[Carry], bool], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    while condition(carry):
        carry = body(carry)
    return carry


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrix).all():
        raise DivergenceError(TOO_LARGE)
    for extra in np.logspace(-10, 0, 11):  # rounding may have eaten the damping
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            matrix = matrix + np.diag(np.abs(np.diagonal(matrix))) * extra
    raise DivergenceError("The curvature is lost in rounding. Standardise the columns.")


def _solve_lower(lower: np.ndarray, right: np.ndarray, trans: int = 0) -> np.ndarray:
    return scipy.linalg.lapack.dtrtrs(lower.T, right, trans=1 - trans)[0]  # the wrapper is slow


_NUMPY = Backend(
    _while_loop, lambda test, one, other: one if test else other, _cholesky, _solve_lower
)


@dataclasses.dataclass
class NarrowState:
    summary: Annotated[FoldedRows[np.ndarray], INLINE]
    held: Annotated[DenseRows[np.ndarray], INLINE]  # the rows that are not folded in yet
    offsets: np.ndarray  # taken off the columns; θ, the summary and the held rows are for the rest
    keep: int  # with `pace`: see `Rule`
    pace: int
    rotation: Rotation | None = None  # of some columns, after their offsets are taken off
    sample: AuditSample | None = None  # None if there is no audit: see `Narrow._needs_sample`

    @classmethod
    def blank(cls, intercept: np.ndarray, head: Rows, centre: bool, keep: int, pace: int) -> Self:
        offsets, rotation = basis_for(head, centre)
        summary = maths.blank(padded(intercept[None], 1 + head.width))
        return cls(summary, DenseRows.empty(1 + head.width), offsets, keep, pace, rotation)


class Narrow(SecondOrderRule):
    """Works on a `NarrowState`, whose arrays grow with the features, up to `widest`."""

    name, sums_hessian = "block-newton", True

    def __init__(
        self, settings: Settings, loss: Loss, prior: Prior | None, state: NarrowState, widest: int
    ) -> None:
        super().__init__(settings, loss, prior)
        self.state, self._widest = state, widest
        if state.sample is None and self._needs_sample:
            state.sample = AuditSample.blank(1 + self.width, loss.outputs)
        shape, most = (1 + self.width, loss.outputs), self._capacity - 1
        check_shapes(
            {
                "theta": (state.summary.theta, shape),
                "sketch": (state.summary.sketch, (*shape, maths.SKETCH)),
                "X": (state.held.X, (min(len(state.held.y), most), 1 + self.width)),
            }
        )
        if state.sample is not None:
            state.sample.check(*shape)

    @property
    def _needs_sample(self) -> bool:
        """Least squares needs no audit, and a state stored without a sample cannot begin one."""
        state = self.state
        return state.keep > 0 and not (self.loss.scalar.is_quadratic or state.summary.rows)

    @property
    def width(self) -> int:
        return len(self.state.offsets)

    @property
    def rounding(self) -> float:
        return float(self.state.summary.rounding)

    @property
    def rows(self) -> int:
        return int(self.state.summary.rows)

    @property
    def mass(self) -> float:
        return float(self.state.summary.mass)

    @property
    def _capacity(self) -> int:
        return self.state.keep + maths.KEEP

    def _precision(self, prior: Prior) -> np.ndarray:
        precision, rotation = super()._precision(prior), self.state.rotation
        return precision if rotation is None else rotation.of_precision(precision)

    @property
    def rule(self) -> Rule[np.ndarray]:
        """For the rows so far."""
        l2 = self.penalty(1.0) / (self.mass if self.prior and self.mass else 1)
        free = np.ones((1 + self.width, 1))
        free[0] = self.settings.fit_intercept
        return Rule(self.loss, l2, free, self.state.keep, self._capacity, self.state.pace, _NUMPY)

    @property
    def minds_order(self) -> bool:
        has_folded = int(self.state.summary.rows) > len(self.state.held.y)
        return has_folded and not self.loss.scalar.is_quadratic

    def grow(self, width: int) -> None:
        """Add columns, as if they had been there all along and held zeros."""
        state, old, size = self.state, 1 + self.width, (1 + width) * self.loss.outputs
        if width < old:
            return
        state.held = state.held._replace(X=padded(state.held.X, 1 + width, axis=1))
        state.offsets = padded(state.offsets, width)
        if (sample := state.sample) is not None:
            sample.rows = sample.rows._replace(X=padded(sample.rows.X, 1 + width, axis=1))
        summary, rule = state.summary, self.rule
        penalty = rule.l2 * summary.solved_mass
        prior = maths.factor(np.zeros((size, size)), penalty, rule, np.zeros(1 + width))
        added = maths.sketch_of(prior, rule)[old:] * np.sqrt(summary.spread)
        state.summary = summary._replace(
            theta=padded(summary.theta, 1 + width),
            gradient=padded(summary.gradient, 1 + width),
            hessian=padded(padded(summary.hessian, size), size, axis=1),
            sketch=np.concatenate([summary.sketch, added]),
        )

    def centred(self, rows: Rows) -> Rows:
        offsets, rotation = self.state.offsets, self.state.rotation
        if rotation is not None:
            return rows.with_matrix(rotation.of_rows(rows.dense(self.width) - offsets))
        if offsets.any():
            return rows.with_matrix(rows.dense(self.width) - offsets)
        if not rows.sparse:
            return rows.with_matrix(rows.dense(self.width))
        if rows.width == self.width:
            return rows
        X = rows.compressed()
        X.resize((rows.size, self.width))
        return rows.with_matrix(X)

    def uncentred(self, theta: np.ndarray) -> np.ndarray:
        theta, rotation = theta.copy(), self.state.rotation
        theta = theta if rotation is None else rotation.undone(theta)
        theta[0] -= self.state.offsets @ theta[1:]
        if self.loss.softmax:
            theta[0] -= theta[0].mean()
        return theta

    def learn(self, rows: Rows) -> Learned:
        self.grow(min(rows.width, self._widest))
        given, rows = rows.size, rows.take(slice(first_reaching(rows, self._widest)))
        by_kernel = self.loss.outputs == 1 and self.settings.engine != "jax"
        tiles = [(None, rows)] if by_kernel and rows.width == self.width else rows.tiles()
        return Learned(rows.size, sum(self._learn(tile) for _, tile in tiles), rows.size < given)

    def _learn(self, rows: Rows) -> float:
        state, sample, capacity = self.state, self.state.sample, self._capacity
        done, total, candidates = 0, 0.0, []
        while done < rows.size:
            before = state.summary
            part = rows.take(slice(done, done + before.due - before.rows))
            found = self._screen(part, capacity - len(state.held.y))
            if sample is not None and len(found.hard) < found.used:
                easy = part.weights[: found.used].copy()
                easy[found.hard] = 0
                places, folds = sample.candidates(before, int(before.rows), easy, *found[-2:])
                candidates.append((done + places, folds))
            done, total = done + found.used, total + found.losses
            if len(state.held.y) == capacity or state.summary.rows == state.summary.due:
                self._solve()
        if sample is not None and candidates:
            sample.add(candidates, lambda places: self._copy(rows.take(places)))
        if sample is not None and not self.loss.scalar.classifies:
            sample.least += float(rows.weights @ self.loss.scalar.least_value(rows.y))
        return total

    def _solve(self) -> None:
        state, solve, rule = self.state, maths.solve, self.rule
        if self.prior is not None:
            penalty = self.prior.penalty(self._precision(self.prior), state.summary.theta)
            rule = rule._replace(l2=penalty / self.mass)
        if self.settings.engine == "jax":
            from onepass_jax.linear.newton.jax_form import solve
        state.summary, state.held, folded = solve(state.summary, state.held, rule)
        if not np.isfinite(state.summary.hessian).all():
            raise DivergenceError(TOO_LARGE)
        if (sample := state.sample) is not None and len(folded.z):
            # Negative numbers keep these rows' draws apart from those of the rows that were easy.
            (rows, z, e), first = folded, -int(state.summary.rows)
            candidates = sample.candidates(state.summary, first, rows.weights, z, e**2 / 3)
            sample.add([candidates], rows.take)

    def _copy(self, rows: Rows) -> DenseRows[np.ndarray]:
        return DenseRows(products.with_ones(self.centred(rows)), rows.y, rows.weights, rows.offset)

    def _screened(self, rows: Rows, room: int) -> Screened:
        """Which rows to hold, until there is no room for more, and the sums of the others."""
        state, summary = self.state, self.state.summary
        if self.settings.engine == "jax":
            from onepass_jax.linear.newton import jax_form

            found = jax_form.screen(self.centred(rows), summary, self.loss, room)
        elif self.loss.outputs > 1:
            found = screening.several_outputs(self.centred(rows), summary, self.loss, room)
        elif state.rotation is not None:
            tile = self.centred(next(rows.tiles())[1])
            found = screening.dense(tile, 0 * state.offsets, summary, self.loss, room)
        elif rows.mostly_zero and not state.offsets.any():
            found = screening.sparse(self.centred(rows), summary, self.loss, room)
        else:
            found = screening.dense(rows, state.offsets, summary, self.loss, room)
        if np.isnan(found.losses):
            raise DivergenceError(TOO_LARGE)
        return found

    def _first_swamping(self, rows: Rows, z: np.ndarray) -> tuple[int, Rotation] | None:
        """The place of the first row that needs a rotation, and that rotation."""
        summary, held = self.state.summary, self.state.held
        places = turning.odd_places(z, summary, held)
        for where, tile in rows.take(places).tiles() if len(places) else ():
            X = self.centred(tile).dense(self.width)
            huge = turning.swamped(X, summary, held)
            for i in np.flatnonzero(huge.sum(1) > 1):
                return int(places[where][i]), turning.rotation_for(
                    X[i], np.flatnonzero(huge[i]), held
                )
        return None

    def _rotate(self, rotation: Rotation) -> None:
        state = self.state
        state.rotation = rotation.after(state.rotation)
        state.summary = turning.turned(state.summary, rotation.undone(np.eye(1 + self.width)).T)
        for rows in [state.held, *([state.sample.rows] if state.sample else [])]:
            rotation.of_rows(rows.X[:, 1:])

    def _screen(self, rows: Rows, room: int) -> Screened:
        """Fold or hold the first rows, at least one."""
        found = self._screened(rows, room)
        if swamping := self._first_swamping(rows, found.z):
            place, rotation = swamping
            if not place:
                self._rotate(rotation)
            found = self._screened(rows.take(slice(max(place, 1))), room)
        state, summary = self.state, self.state.summary
        if len(found.hard):
            state.held = state.held.followed_by(self._copy(rows.take(found.hard)))
        state.summary = summary._replace(
            value=summary.value + found.value,
            gradient=summary.gradient + found.gradient,
            hessian=summary.hessian + found.hessian,
            rows=summary.rows + found.used,
            mass=summary.mass + rows.weights[: found.used].sum(),
        )
        return found

    def forget(self, share: float, span: int) -> None:
        state, summary = self.state, self.state.summary
        state.held = state.held._replace(weights=share * state.held.weights)
        if state.sample is not None:
            state.sample.forget(share)
        state.summary = summary._replace(
            value=share * summary.value,
            gradient=share * summary.gradient,
            hessian=share * summary.hessian,
            mass=share * summary.mass,
            due=np.minimum(summary.due, summary.rows + span),
        )

    def inverse_times(self, vector: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        rule, sizes = self.rule, maths.moments(self.state.held).sizes
        lower = maths.factor(hessian, self.penalty(self.mass), rule, sizes)
        return -maths.newton_step(lower, vector, rule)

    def solver(self, theta: np.ndarray, penalty: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        held, loss, rule = self.state.held, self.loss.smoothed(self.rounding), self.rule
        curvature = loss.curvature(loss.scalar.capped(held.scores(theta)), held.y)
        hessian = self.state.summary.hessian + loss.hessian(held.X, held.weights, curvature)
        lower = maths.factor(hessian, penalty, rule, maths.moments(held).sizes)
        return lambda vector: -maths.newton_step(lower, vector, rule)

    def estimate(self) -> np.ndarray:
        return maths.finish(self.state.summary, self.state.held, self.rule)[0].theta

    def answer(self) -> Answer:
        state, for_intervals = self.state, bool(self.settings.intervals)
        return audit.answer(state.summary, state.held, state.sample, self.rule, for_intervals)

    def expansion(self) -> tuple[np.ndarray, np.ndarray]:
        """θ and the Hessian of all the losses there, for the columns without their offsets."""
        summary, held = self.state.summary, self.state.held
        if len(held.y):
            summary, held, _ = maths.solve(summary, held, self.rule)
        loss = self.loss.smoothed(summary.rounding)
        hessian = maths.fold(summary, loss, maths.scored(summary, held)).hessian
        shift: np.ndarray = np.eye(1 + self.width)
        shift[0, 1:] = self.state.offsets
        if self.state.rotation is not None:
            shift = self.state.rotation.undone(np.eye(len(shift))).T @ shift
        shift = np.kron(shift, np.eye(self.loss.outputs))
        return self.uncentred(summary.theta), shift.T @ hessian @ shift

    def recentre(self, theta: np.ndarray) -> None:
        """Tilt the quadratic so that `theta`, found by other means, is the minimum."""
        if (sample := self.state.sample) is not None:  # the tilt stands for its rows' remainders
            blank = AuditSample.blank(*theta.shape)
            self.state.sample = dataclasses.replace(blank, least=sample.least, is_whole=False)
        summary = maths.moved(self.state.summary, theta)._replace(gradient=np.zeros_like(theta))
        loss, penalty = self.loss.smoothed(summary.rounding), self.penalty(self.mass)
        _, gradient = maths.cost_and_gradient(summary, self.state.held, loss, penalty)
        self.state.summary = summary._replace(theta=theta.copy(), gradient=-gradient)
