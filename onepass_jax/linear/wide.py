"""Runs the implicit Kalman rule (`kalman.py`) over rows, for data with many features."""

import math

import numpy as np

from onepass_jax.core.errors import DivergenceError
from onepass_jax.linear import kalman
from onepass_jax.linear.kernels import simd
from onepass_jax.linear.kernels.kalman import SCRATCH, kalman_pass, tighten
from onepass_jax.linear.kernels.losses import NAMES
from onepass_jax.linear.learner import TOO_LARGE, State, check_shapes
from onepass_jax.linear.losses import Loss
from onepass_jax.linear.rows import Rows, csr_arrays, padded
from onepass_jax.linear.settings import Settings

# However small λ is, the prior lets the features outside the block give a score this variance at
# most. With a wider prior, the first rows are fitted so hard that one pass cannot undo it.
_SCORE_VARIANCE = 5.0


class Wide:
    """The rule's state, laid out as `kernels/kalman.py` describes."""

    name, minds_order = "implicit-kalman", True

    def __init__(self, settings: Settings, loss: Loss, state: State) -> None:
        self.settings, self.loss, self.state = settings, loss, state
        outputs, size = loss.outputs, simd.LANES * (state["block_mean"].shape[-1] // simd.LANES)
        block = {"block_mean": (outputs, size), "block_covariance": (outputs, size, size)}
        members = (min(len(state["block"]), size - 1),)
        check_shapes(state, block | {"table": (self.width, 2, outputs), "block": members})

    @staticmethod
    def blank(
        settings: Settings, intercept: np.ndarray, squares: np.ndarray, entries: float
    ) -> State:
        """The block takes the columns of largest mean `squares`; more, if rows have many `entries`."""
        size = simd.LANES * int(np.clip(entries / 2 // simd.LANES, 2, 16))
        used = np.flatnonzero(squares)
        ranked = used[np.argsort(-squares[used], kind="stable")]
        block, rest = ranked[: size - 1], squares[ranked[size - 1 :]].sum()
        floor = float(rest or (squares[block[-1]] if len(block) else 1)) / _SCORE_VARIANCE
        precision = max(floor, settings.l2 * kalman.FIRST_STAGE)
        # A vast prior variance of a score would be lost in rounding when it is first reduced.
        variances = 1 / np.maximum(precision, 1e-6 * squares[block])
        variances = padded(
            np.r_[kalman.INTERCEPT_VARIANCE * settings.fit_intercept, variances], size
        )
        return {
            "table": np.zeros((0, 2, len(intercept))),
            "block": block,
            "block_mean": padded(intercept[:, None], size, axis=1),
            "block_covariance": np.tile(np.diag(variances), (len(intercept), 1, 1)),
            "precision": precision,
            "floor": floor,
            "losses": 0.0,
            "rows": 0,
            "mass": 0.0,
            "due": kalman.FIRST_STAGE,
        }

    @property
    def width(self) -> int:
        return len(self.state["table"])

    @property
    def _members(self) -> np.ndarray:
        """The rows of θ that are in the block."""
        return np.r_[0, 1 + self.state["block"]]

    def grow(self, width: int) -> None:
        state, old = self.state, self.width
        if (width := max(width, self._members.max())) > old:
            table = np.zeros((width, 2, self.loss.outputs))
            table[:old], table[old:, 1] = state["table"], 1 / state["precision"]
            table[state["block"]] = 0
            state["table"] = table

    def absorb(self, theta: np.ndarray, hessian: np.ndarray, rows: int, mass: float) -> None:
        """Take over from another rule, given its θ and the Hessian of its losses."""
        state, outputs = self.state, self.loss.outputs
        self.grow(len(theta) - 1)
        members, hessian = self._members, hessian.reshape(len(theta), outputs, len(theta), outputs)
        state |= {"rows": rows, "mass": mass}
        if rows >= state["due"]:
            self._next_stage()
        variances = state["table"][: len(theta) - 1, 1]
        variances /= 1 + variances * np.einsum("jkjk->jk", hessian)[1:]
        for k in range(outputs):
            prior = state["block_covariance"][k, : len(members), : len(members)]
            gained = hessian[:, k, :, k][np.ix_(members, members)]
            posterior = np.linalg.solve(np.eye(len(members)) + prior @ gained, prior)
            prior[:] = (posterior + posterior.T) / 2
        self.recentre(padded(theta, 1 + self.width))

    def _next_stage(self) -> None:
        state = self.state
        penalty = self.settings.l2 * state["mass"]
        state["due"], added = kalman.next_stage(state["rows"], penalty, state["precision"])
        if added:
            tighten(state["table"], added)
            block = kalman.tightened_block(state["block_mean"], state["block_covariance"], added)
            state["block_mean"], state["block_covariance"] = block
            state["precision"] += added

    def _kernel_pass(self, rows: Rows, slots: np.ndarray) -> float:
        state, (outputs, size) = self.state, self.state["block_mean"].shape
        x, u, mean, covariance = (
            simd.zeros(shape, float)
            for shape in [(size,), (outputs, size), (outputs, size), (outputs, size, size)]
        )
        mean[:], covariance[:] = state["block_mean"], state["block_covariance"]
        rule = (NAMES.index(self.loss.name), state["table"], slots, mean, covariance)
        total, scratch = 0.0, (x, u, np.empty((SCRATCH, outputs)))
        in_place = rows.sparse and rows.X.has_canonical_format
        for _, tile in [(None, rows)] if in_place else rows.tiles():
            if not in_place:
                tile = tile.with_matrix(tile.compressed())
            total += kalman_pass(*csr_arrays(tile.X), *tile[1:], *rule, *scratch)
        state["block_mean"], state["block_covariance"] = mean, covariance
        return total

    def learn(self, rows: Rows) -> float:
        """Returns the weighted sum of the rows' losses before learning from them."""
        self.grow(rows.width)
        state, total, slots = self.state, 0.0, np.zeros(self.width, np.uint8)
        slots[state["block"]] = np.arange(1, 1 + len(state["block"]))
        if self.settings.engine == "jax":
            from onepass_jax.linear import jax_engine

            total = jax_engine.kalman_pass(state, slots, self.loss, self.settings.l2, rows)
            rows = rows.take(slice(0))
        while rows.size and not math.isnan(total):
            part = rows.take(slice(state["due"] - state["rows"]))
            total += self._kernel_pass(part, slots)
            rows, state["rows"] = rows.take(slice(part.size, None)), state["rows"] + part.size
            state["mass"] += float(part.weights.sum())
            if state["rows"] == state["due"]:
                self._next_stage()
        if not math.isfinite(total):
            raise DivergenceError(TOO_LARGE)
        state["losses"] += total
        return total

    def _merged(self, outside: np.ndarray, inside: np.ndarray) -> np.ndarray:
        theta, members = np.concatenate([inside[:, :1].T, outside]), self._members
        theta[members] = inside[:, : len(members)].T
        return theta

    def answer(self) -> tuple[np.ndarray, list[str]]:
        """θ for the rows so far, and the reasons to doubt it. The state is left alone."""
        state, penalty = self.state, self.settings.l2 * self.state["mass"]
        added = kalman.final_change(penalty, state["precision"])
        inside, _ = kalman.tightened_block(state["block_mean"], state["block_covariance"], added)
        theta = self._merged(state["table"][:, 0] / (1 + added * state["table"][:, 1]), inside)
        stood_in = state["floor"] > 3 * penalty
        price = state["floor"] * np.vdot(theta[1:], theta[1:]) / 2
        return theta, ["tiny"] if stood_in and price > 0.05 * state["losses"] else []

    def covariance_times(self, vector: np.ndarray) -> np.ndarray:
        inside = padded(vector[self._members], self.state["block_mean"].shape[1])
        inside = np.einsum("kij,jk->ki", self.state["block_covariance"], inside)
        return self._merged(self.state["table"][:, 1] * vector[1:], inside)

    def recentre(self, theta: np.ndarray) -> None:
        """Take `theta`, found by other means, as the mean."""
        state, members = self.state, self._members
        state["table"][:, 0] = theta[1:]
        state["table"][state["block"]] = 0
        state["block_mean"][:, : len(members)] = theta[members].T

    def centred(self, rows: Rows) -> Rows:
        return rows

    def uncentred(self, theta: np.ndarray) -> np.ndarray:
        return theta
