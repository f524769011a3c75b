"""Runs the implicit Kalman rule (`maths.py`) over rows, for data with many features."""

import math

import numpy as np

from onepass_jax.compiled import simd
from onepass_jax.compiled.losses import for_kernels
from onepass_jax.core.errors import DivergenceError, InputError
from onepass_jax.linear.common.design import AnyMatrix
from onepass_jax.linear.common.learner import TOO_LARGE
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.prior import Prior
from onepass_jax.linear.common.rows import Rows, csr_arrays, kernel_targets, less_offsets, padded
from onepass_jax.linear.common.rule import Answer, Learned, SecondOrderRule
from onepass_jax.linear.common.serialiser import check_shapes
from onepass_jax.linear.kalman import maths
from onepass_jax.linear.kalman.kernels import SCRATCH, kalman_pass, tighten
from onepass_jax.linear.kalman.prior import Profile, block_and_floors
from onepass_jax.linear.kalman.state import WideState
from onepass_jax.linear.settings import Settings

# l2 counts as tiny if the prior that stood in for it is this many times stronger, and its penalty
# is over this share of the losses.
_STRONGER, _PENALTY_SHARE = 3, 0.05


class Wide(SecondOrderRule):
    """Works on a `WideState`. Under the default penalty, its own prior is the penalty."""

    name, knows_curvature = "implicit-kalman", False
    minds_order, rounding = True, maths.ROUNDING

    def __init__(
        self, settings: Settings, loss: Loss, prior: Prior | None, state: WideState
    ) -> None:
        super().__init__(settings, loss, prior)
        self.state = state
        outputs, size = loss.outputs, simd.LANES * (state.block_mean.shape[-1] // simd.LANES)
        check_shapes(
            {
                "table": (state.table, (self.width, 2, outputs)),
                "block": (state.block, (min(len(state.block), size - 1),)),
                "block_mean": (state.block_mean, (outputs, size)),
                "block_covariance": (state.block_covariance, (outputs, size, size)),
                "precision": (state.precision, (self.width,)),
                "block_precision": (state.block_precision, (size,)),
                "offsets": (state.offsets, (min(len(state.offsets), self.width),)),
            }
        )

    @staticmethod
    def blank(
        settings: Settings,
        loss: Loss,
        prior: Prior | None,
        intercept: np.ndarray,
        columns: Profile,
        offsets: np.ndarray,
        rows: int,
    ) -> WideState:
        """For `columns` as the first `rows` have them, once `offsets` are taken off."""
        is_table = prior is not None and not prior.shared
        block, size, floors, typical = block_and_floors(columns, len(intercept), is_table=is_table)
        least = settings.l2 * rows if prior is None else prior.shared
        floors = padded(floors, len(offsets), fill=typical)
        precision = np.maximum(floors, least if prior is None else prior.after(rows, len(floors)))
        table = np.zeros((len(precision), 2, len(intercept)))
        table[:, 1], table[block] = 1 / precision[:, None], 0
        inside = np.r_[max(typical, least), precision[block]]
        # Among many classes a wide prior would throw an intercept far at each class's first row.
        spread = 1.0 if loss.has_many_classes else maths.INTERCEPT_VARIANCE
        variances = np.r_[spread * settings.fit_intercept, 1 / inside[1:]]
        return WideState(
            table=table,
            block=block,
            block_mean=padded(intercept[:, None], size, axis=1),
            block_covariance=np.tile(np.diag(padded(variances, size)), (len(intercept), 1, 1)),
            precision=precision,
            block_precision=padded(inside, size, fill=1),
            offsets=offsets,
        )

    @property
    def width(self) -> int:
        return len(self.state.table)

    @property
    def rows(self) -> int:
        return self.state.rows

    @property
    def mass(self) -> float:
        return self.state.mass

    def _precision(self, prior: Prior) -> np.ndarray:
        return self.state.precision

    def look_at(self, rows: Rows) -> None:
        """A feature that comes later gets the usual precision, whatever its unit."""

    @property
    def _members(self) -> np.ndarray:
        """The rows of θ that are in the block."""
        return np.r_[0, 1 + self.state.block]

    def grow(self, width: int) -> None:
        state, old = self.state, self.width
        if width > old:
            table, unseen = np.zeros((width, 2, self.loss.outputs)), state.block_precision[0]
            table[:old], table[old:, 1] = state.table, 1 / unseen
            state.table, state.precision = table, padded(state.precision, width, fill=unseen)

    def absorb(self, theta: np.ndarray, hessian: AnyMatrix, rows: int, mass: float) -> None:
        """Take over from another rule, given its θ and the Hessian of its losses."""
        state, outputs = self.state, self.loss.outputs
        self.grow(len(theta) - 1)
        members, state.rows, state.mass = self._members, rows, mass
        if rows >= state.due:
            self._next_stage()
        variances = state.table[: len(theta) - 1, 1]
        variances /= 1 + variances * hessian.diagonal().reshape(theta.shape)[1:]
        for k in range(outputs):
            before = state.block_covariance[k, : len(members), : len(members)]
            places = members * outputs + k
            added = hessian[np.ix_(places, places)] @ np.eye(len(members))  # dense in any case
            posterior = np.linalg.solve(np.eye(len(members)) + before @ added, before)
            before[:] = (posterior + posterior.T) / 2
        self.recentre(padded(theta, 1 + self.width))

    def _next_stage(self) -> None:
        state = self.state
        state.due, level = maths.next_stage(state.rows, self.settings.l2 * state.mass)
        tighten(state.table, state.precision, level)
        added = np.maximum(level - state.block_precision, 0)
        if added.any():
            block = maths.tightened_block(state.block_mean, state.block_covariance, added)
            state.block_mean, state.block_covariance = block
            state.block_precision = state.block_precision + added

    def _kernel_pass(self, rows: Rows, slots: np.ndarray) -> float:
        state, (outputs, size) = self.state, self.state.block_mean.shape
        x, u, mean, covariance = (
            simd.zeros(shape, float)
            for shape in [(size,), (outputs, size), (outputs, size), (outputs, size, size)]
        )
        mean[:], covariance[:] = state.block_mean, state.block_covariance
        loss = for_kernels(self.loss.scalar, self.rounding)
        total, scratch = 0.0, np.empty((SCRATCH, outputs))
        in_place = rows.sparse and rows.csr.has_canonical_format and not len(state.offsets)
        for _, tile in [(None, rows)] if in_place else rows.tiles():
            if not in_place:
                tile = tile.with_matrix(self.centred(tile).compressed())
            given = (*csr_arrays(tile), *kernel_targets(tile))
            total += kalman_pass(*given, loss, state.table, slots, mean, covariance, x, u, scratch)
        state.block_mean, state.block_covariance = mean, covariance
        return total

    def learn(self, rows: Rows) -> Learned:
        self.grow(rows.width)
        state, total, count = self.state, 0.0, rows.size
        if self.settings.engine == "jax":
            from onepass_jax.linear.kalman.jax_form import jax_pass

            for _, tile in rows.tiles() if len(state.offsets) else [(None, rows)]:
                total += jax_pass(state, self.loss, self.settings.l2, self.centred(tile))
            rows = rows.take(slice(0))
        slots = state.slots
        while rows.size and not math.isnan(total):
            part = rows.take(slice(state.due - state.rows))
            total += self._kernel_pass(part, slots)
            rows, state.rows = rows.take(slice(part.size, None)), state.rows + part.size
            state.mass += float(part.weights.sum())
            if state.rows == state.due:
                self._next_stage()
        if not math.isfinite(total):
            raise DivergenceError(TOO_LARGE)
        state.losses += total
        return Learned(count, total)

    def forget(self, share: float, span: int) -> None:
        """The whole belief is loosened, and then the prior made up again."""
        state, lost = self.state, 1 - share
        state.table[:, 1] /= share
        state.table /= 1 + lost * state.precision[:, None, None] * state.table[:, 1:]
        state.block_mean, state.block_covariance = maths.tightened_block(
            state.block_mean, state.block_covariance / share, lost * state.block_precision
        )
        state.mass, state.losses = share * state.mass, share * state.losses

    def _merged(self, outside: np.ndarray, inside: np.ndarray) -> np.ndarray:
        theta, members = np.concatenate([inside[:, :1].T, outside]), self._members
        theta[members] = inside[:, : len(members)].T
        return theta

    def estimate(self) -> None:
        return None

    def answer(self) -> Answer:
        state, penalty = self.state, self.settings.l2 * self.state.mass
        doubts = [] if self.loss.scalar.classifies else ["diagonal"]
        if self.prior is not None:
            return Answer(self._merged(state.table[:, 0], state.block_mean), doubts)
        added = maths.final_change(penalty, state.block_precision)
        inside, _ = maths.tightened_block(state.block_mean, state.block_covariance, added)
        table, precision = state.table, state.precision
        added = maths.final_change(penalty, precision)[:, None]
        theta = self._merged(table[:, 0] / (1 + added * table[:, 1]), inside)
        stood_in = precision * (precision > _STRONGER * penalty)
        price = np.einsum("j,jk,jk", stood_in, theta[1:], theta[1:]) / 2
        if price > _PENALTY_SHARE * state.losses:
            return Answer(theta, ["tiny"])
        return Answer(theta, doubts)

    def inverse_times(self, vector: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        inside = padded(vector[self._members], self.state.block_mean.shape[1])
        inside = np.einsum("kij,jk->ki", self.state.block_covariance, inside)
        return self._merged(self.state.table[:, 1] * vector[1:], inside)

    def recentre(self, theta: np.ndarray) -> None:
        state, members = self.state, self._members
        state.table[:, 0] = theta[1:]
        state.table[state.block] = 0
        state.block_mean[:, : len(members)] = theta[members].T

    def centred(self, rows: Rows) -> Rows:
        if rows.width > self.width:
            raise InputError("A later epoch has more features than the first. Give the same rows.")
        return less_offsets(rows, self.state.offsets)

    def uncentred(self, theta: np.ndarray) -> np.ndarray:
        offsets, theta = self.state.offsets, theta.copy()
        theta[0] -= offsets @ theta[1 : 1 + len(offsets)]
        return theta
