"""Epochs after the first: each is one step of a batch solver, from where the first pass ended.

A pass adds up the exact cost and gradient at θ. The narrow rule adds the Hessian too, and takes a
Newton step. The wide rule takes an L-BFGS step, preconditioned by its covariance. No step can be
checked before the next pass, so its length is tried on a sample of rows, and one that still raised
the cost is cut back. Memory does not depend on the number of rows.
"""

import numpy as np

from onepass_jax.core.errors import DivergenceError, InputError
from onepass_jax.linear import block_newton, kalman, products
from onepass_jax.linear import rows as row_tools
from onepass_jax.linear.learner import TOO_LARGE, State, prefixed, section
from onepass_jax.linear.narrow import Narrow
from onepass_jax.linear.rows import Rows
from onepass_jax.linear.wide import Wide

_SAMPLE_ROWS, _MEMORY, _LEAST_WIDTH = 1000, 6, 1e-4
_LENGTHS = 0.7 ** np.arange(60)


class Refiner:
    """Costs are sums over rows, and θ is in the rule's own coordinates."""

    def __init__(self, rule: Narrow | Wide, state: State) -> None:
        self.rule, self.state = rule, state

    @staticmethod
    def blank(rule: Narrow | Wide, theta: np.ndarray) -> State:
        history = np.zeros((0, *theta.shape))
        return {
            "theta": theta,
            "best": theta,
            "best_cost": np.inf,
            "best_gradient": np.zeros_like(theta),
            "steps": history,
            "changes": history,
            "width": rule.state["width"] if isinstance(rule, Narrow) else kalman.HINGE_WIDTH,
            "promise": np.inf,  # what the last step should gain, as a fraction of the cost
            "seen": 0,
        }

    def begin_pass(self, rows: int) -> None:
        state, size = self.state, self.state["theta"].size * isinstance(self.rule, Narrow)
        state |= {"cost": 0.0, "mass": 0.0, "seen": 0, "stride": -(-rows // _SAMPLE_ROWS)}
        state |= {"gradient": np.zeros(state["theta"].shape), "hessian": np.zeros((size, size))}
        for key in prefixed("sample", section(state, "sample")):
            del state[key]

    def learn(self, rows: Rows) -> None:
        state, loss = self.state, self.rule.loss.smoothed(self.state["width"])
        if isinstance(self.rule, Wide) and rows.width > self.rule.width:
            raise InputError("A later epoch has more features than the first. Give the same rows.")
        for _, tile in rows.tiles():
            tile = self.rule.centred(tile)
            z = loss.capped(products.scores(tile, state["theta"]))
            if not np.isfinite(z).all():
                raise DivergenceError(TOO_LARGE)
            state["cost"] += float(tile.weights @ loss.value(z, tile.y))
            products.add_gradient(
                tile, tile.weights[:, None] * loss.slope(z, tile.y), state["gradient"]
            )
            if state["hessian"].size:
                state["hessian"] += products.hessian(tile, loss, loss.curvature(z, tile.y))
        picked = rows.take(slice(-state["seen"] % state["stride"], None, state["stride"]))
        if picked.size:
            earlier = [row_tools.from_arrays(old)] if (old := section(state, "sample")) else []
            state |= prefixed(
                "sample", row_tools.to_arrays(row_tools.concatenate([*earlier, picked]))
            )
        state["seen"], state["mass"] = state["seen"] + rows.size, state["mass"] + rows.weights.sum()

    def _remember(self, step: np.ndarray, change: np.ndarray) -> None:
        if np.vdot(step, change) > 0:
            for name, item in (("steps", step), ("changes", change)):
                self.state[name] = np.concatenate([self.state[name][1 - _MEMORY :], item[None]])

    def _direction(self, gradient: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        rule, pairs = self.rule, list(zip(self.state["steps"], self.state["changes"], strict=True))
        if isinstance(rule, Narrow):
            lower = block_newton.factor(self.state["hessian"], penalty, rule.rule, rule.sizes)
            return block_newton.newton_step(lower, gradient, rule.rule)
        shares = []
        for step, change in reversed(pairs):
            shares.append(np.vdot(step, gradient) / np.vdot(step, change))
            gradient = gradient - shares[-1] * change
        direction = rule.covariance_times(gradient)
        if pairs:
            step, change = pairs[-1]
            direction *= np.vdot(step, change) / np.vdot(change, rule.covariance_times(change))
        for (step, change), share in zip(pairs, reversed(shares), strict=True):
            direction += (share - np.vdot(change, direction) / np.vdot(step, change)) * step
        return -direction

    def _length(self, direction: np.ndarray, slope: float, penalty: np.ndarray) -> float:
        """The slope along `direction` is exact. How the cost bends away from it is sampled."""
        state, loss = self.state, self.rule.loss.smoothed(self.state["width"])
        sample = self.rule.centred(row_tools.from_arrays(section(state, "sample")))
        z, move = (products.scores(sample, theta) for theta in (state["theta"], direction))
        z, weights = loss.capped(z), sample.weights * state["mass"] / sample.weights.sum()
        level, tangent = loss.value(z, sample.y), (loss.slope(z, sample.y) * move).sum(1)
        stiffness = np.vdot(penalty * direction, direction) / 2

        def change(length: float) -> float:
            bend = loss.value(z + length * move, sample.y) - level - length * tangent
            return length * slope + length**2 * stiffness + weights @ bend

        scaled = isinstance(self.rule, Narrow) or len(state["steps"])
        if scaled and change(1) <= 0.1 * slope:
            return 1.0
        return _LENGTHS[np.argmin(np.nan_to_num([change(s) for s in _LENGTHS], nan=np.inf))]

    def end_pass(self) -> None:
        state, theta = self.state, self.state["theta"]
        if not state["seen"]:
            return
        penalty = self.rule.settings.l2 * state["mass"] * (np.arange(len(theta)) > 0)[:, None]
        cost = state["cost"] + np.vdot(penalty * theta, theta) / 2
        gradient, step = state["gradient"] + penalty * theta, theta - state["best"]
        if isinstance(self.rule, Wide) and np.isfinite(state["best_cost"]):
            self._remember(step, gradient - state["best_gradient"])
        if not cost <= state["best_cost"] + 1e-14 * abs(cost):
            slope = np.vdot(state["best_gradient"], step)
            lowest = -slope / (2 * (cost - state["best_cost"] - slope))  # of the parabola
            state["theta"] = state["best"] + np.clip(np.nan_to_num(lowest), 0.1, 0.5) * step
            return
        direction = self._direction(gradient, penalty)
        slope = float(np.vdot(gradient, direction))
        length = self._length(direction, slope, penalty)
        state |= {"best": theta, "best_cost": cost, "best_gradient": gradient}
        state |= {"theta": theta + length * direction, "promise": -slope / 2 / (abs(cost) or 1.0)}
        settled = state["promise"] < 0.02 * state["width"]
        if self.rule.loss.name == "hinge" and settled and state["width"] > _LEAST_WIDTH:
            state |= {"width": state["width"] / 2, "best_cost": np.inf}  # a new, sharper cost
