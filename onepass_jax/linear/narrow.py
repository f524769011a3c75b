"""Runs block proximal Newton (`block_newton.py`) over rows, on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from onepass_jax.core.errors import DivergenceError
from onepass_jax.linear import block_newton, products, screening
from onepass_jax.linear.block_newton import Backend, Held, Rule, Summary
from onepass_jax.linear.learner import TOO_LARGE, State, check_shapes
from onepass_jax.linear.losses import Loss
from onepass_jax.linear.rows import Rows, padded
from onepass_jax.linear.settings import Settings


def _while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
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


_NUMPY = Backend(_while_loop, _cholesky, _solve_lower)


class Narrow:
    """The rule's state, as arrays that grow with the features. Its θ is for X less `offsets`."""

    name = "block-newton"

    def __init__(self, settings: Settings, loss: Loss, state: State) -> None:
        self.settings, self.loss, self.state = settings, loss, state
        theta = (1 + self.width, loss.outputs)
        held = (min(len(state["y"]), self.rule.capacity - 1), theta[0])
        check_shapes(state, {"theta": theta, "sketch": (*theta, block_newton.SKETCH), "X": held})

    @staticmethod
    def blank(intercept: np.ndarray, offsets: np.ndarray, keep: int, pace: int) -> State:
        summary = block_newton.blank(padded(intercept[None], 1 + len(offsets)))
        held = Held(np.zeros((0, 1 + len(offsets))), np.zeros(0), np.zeros(0))
        return summary._asdict() | held._asdict() | {"offsets": offsets, "keep": keep, "pace": pace}

    @property
    def width(self) -> int:
        return len(self.state["offsets"])

    @property
    def summary(self) -> Summary:
        return Summary(*(np.asarray(self.state[name]) for name in Summary._fields))

    @property
    def held(self) -> Held:
        return Held(*(self.state[name] for name in Held._fields))

    @property
    def rule(self) -> Rule:
        l2, free = np.full((1 + self.width, 1), self.settings.l2), np.ones((1 + self.width, 1))
        l2[0], free[0] = 0, self.settings.fit_intercept
        keep = self.state["keep"]
        return Rule(self.loss, l2, free, keep, keep + block_newton.KEEP, self.state["pace"], _NUMPY)

    @property
    def sizes(self) -> np.ndarray:
        return self.held.weights @ self.held.X**2

    @property
    def minds_order(self) -> bool:
        """Whether any row has been replaced by a quadratic that is not its loss."""
        return self.loss.name != "squared" and self.state["rows"] > len(self.state["y"])

    def grow(self, width: int) -> None:
        """Add columns, as if they had been there all along and held zeros."""
        state, old, size = self.state, 1 + self.width, (1 + width) * self.loss.outputs
        if width < old:
            return
        for name in ("theta", "gradient"):
            state[name] = padded(state[name], 1 + width)
        state["hessian"] = padded(padded(state["hessian"], size), size, axis=1)
        state["X"] = padded(state["X"], 1 + width, axis=1)
        state["offsets"] = padded(state["offsets"], width)
        rule, penalty = self.rule, self.rule.l2 * state["solved_mass"]
        prior = block_newton.factor(np.zeros((size, size)), penalty, rule, np.zeros(1 + width))
        added = block_newton.sketch_of(prior, rule)[old:] * np.sqrt(state["spread"])
        state["sketch"] = np.concatenate([state["sketch"], added])

    def centred(self, rows: Rows) -> Rows:
        """The rows at this rule's width, less its offsets. Pass a tile, as this may copy."""
        offsets = self.state["offsets"]
        if offsets.any():
            return rows.with_matrix(rows.dense(self.width) - offsets)
        if not rows.sparse:
            return rows.with_matrix(rows.dense(self.width))
        if rows.width == self.width:
            return rows
        X = rows.matrix()
        X.resize((rows.size, self.width))
        return rows.with_matrix(X)

    def uncentred(self, theta: np.ndarray) -> np.ndarray:
        theta = theta.copy()
        theta[0] -= self.state["offsets"] @ theta[1:]
        if self.loss.softmax:
            theta[0] -= theta[0].mean()
        return theta

    def learn(self, rows: Rows) -> float:
        """Returns the weighted sum of the rows' losses before learning from them."""
        state, total = self.state, 0.0
        by_kernel = self.loss.outputs == 1 and self.settings.engine != "jax"
        for _, tile in [(None, rows)] if by_kernel and rows.width == self.width else rows.tiles():
            if self.settings.engine == "jax":
                total += self._jax_pass(self.centred(tile))
                continue
            while tile.size:
                used, losses = self._screen(tile.take(slice(state["due"] - state["rows"])))
                tile, total = tile.take(slice(used, None)), total + losses
                if len(state["y"]) == self.rule.capacity or state["rows"] == state["due"]:
                    summary, held = block_newton.solve(self.summary, self.held, self.rule)
                    state |= summary._asdict() | held._asdict()
        return total

    def _jax_pass(self, rows: Rows) -> float:
        from onepass_jax.linear import jax_engine

        summary, held, total = jax_engine.newton_pass(self.summary, self.held, self.rule, rows)
        if not np.isfinite(total):
            raise DivergenceError(TOO_LARGE)
        self.state |= summary._asdict() | held._asdict()
        return total

    def _screen(self, rows: Rows) -> tuple[int, float]:
        """Fold or hold each row, until no more can be held. Returns their number and losses."""
        state, summary, room = self.state, self.summary, self.rule.capacity - len(self.state["y"])
        offsets = state["offsets"]
        if self.loss.outputs > 1:
            gain = screening.several_outputs(self.centred(rows), summary, self.loss, room)
        elif rows.mostly_zero and not offsets.any():
            gain = screening.sparse(self.centred(rows), summary, self.loss, room)
        else:
            gain = screening.dense(rows, offsets, summary, self.loss, room)
        if np.isnan(gain.losses):
            raise DivergenceError(TOO_LARGE)
        if (new := rows.take(gain.hard)).size:
            added = Held(products.with_ones(self.centred(new)), new.y, new.weights)
            state |= Held(*map(np.concatenate, zip(self.held, added, strict=True)))._asdict()
        for name in ("value", "gradient", "hessian"):
            state[name] = getattr(summary, name) + getattr(gain, name)
        state["rows"] = summary.rows + gain.used
        state["mass"] = summary.mass + rows.weights[: gain.used].sum()
        return gain.used, gain.losses

    def minimum(self) -> tuple[Summary, np.ndarray]:
        """The summary at the answer for the rows so far, and the Cholesky factor there."""
        return block_newton.finish(self.summary, self.held, self.rule)

    def answer(self) -> tuple[np.ndarray, list[str]]:
        """θ for the rows so far, and the reasons to doubt it. The state is left alone."""
        rule, held = self.rule, self.held
        summary, lower = self.minimum()
        theta, penalty = summary.theta, rule.l2 * summary.mass
        if not self.loss.classifies:
            return theta, []
        losses = self.loss.value(held.X @ theta, held.y)
        total, price = summary.value + held.weights @ losses, (penalty * theta**2).sum() / 2
        if not self.settings.l2 and len(losses):
            if self.loss.name == "log" and losses.max() < np.log(2):  # even the hardest are right
                return theta, ["unbounded"]
            if losses.max() < 1e-6:
                return theta, []
        # Weights that the rows, more than the prior, have settled: each bends the fit a little.
        sketch = block_newton.sketch_of(lower, rule)
        settled = (1 - penalty * (sketch**2).sum(2))[self.sizes > 0].sum()
        rests_on_few = settled > 0.25 * total
        rests_on_l2 = price > 0.3 * total and total < 0.05 * summary.mass
        return theta, ["separable"] if self.minds_order and (rests_on_few or rests_on_l2) else []

    def expansion(self) -> tuple[np.ndarray, np.ndarray]:
        """θ and the Hessian of all the losses there, for the columns without their offsets."""
        summary, held = self.summary, self.held
        if len(held.y):
            summary, held = block_newton.solve(summary, held, self.rule)
        hessian = block_newton.fold(summary, self.loss.smoothed(summary.width), held).hessian
        shift: np.ndarray = np.eye(1 + self.width)
        shift[0, 1:] = self.state["offsets"]
        shift = np.kron(shift, np.eye(self.loss.outputs))
        return self.uncentred(summary.theta), shift.T @ hessian @ shift

    def recentre(self, theta: np.ndarray) -> None:
        """Tilt the quadratic so that `theta`, found by other means, is the minimum."""
        summary = self.summary._replace(theta=theta, gradient=np.zeros_like(theta))
        loss, penalty = self.loss.smoothed(summary.width), self.rule.l2 * summary.mass
        _, gradient = block_newton.cost_and_gradient(summary, self.held, loss, penalty)
        self.state |= {"theta": theta.copy(), "gradient": -gradient}
