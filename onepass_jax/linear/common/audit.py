"""Corrects a minimum for what was lost when rows were folded into a quadratic.

A folded row's remainder is its loss less the quadratic that replaced it. A sample of those rows
estimates the sum of all the remainders, which corrects θ. The noise of that estimate says how far
off θ still is. The narrow rule and the Gram rule each bring their own `Cost`.
"""

import abc
from typing import NamedTuple

import numpy as np

from onepass_jax.linear.common.design import AnyMatrix
from onepass_jax.linear.common.losses import Loss

_MOST_STEPS = 8


class Remainders(NamedTuple):
    """Of the sampled rows, as a function of θ."""

    loss: Loss
    X: AnyMatrix  # with the intercept's column
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None
    others: np.ndarray  # the number of rows outside the sample that each stands for
    z: np.ndarray  # the scores at which they were folded in; and there, their quadratics'
    value: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self.X @ theta if self.offset is None else self.X @ theta + self.offset[:, None]

    def quadratics(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and slopes of what replaced the rows."""
        return self._quadratics(self.scores(theta))

    def _quadratics(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        move = z - self.z
        bent = self.loss.bend(self.curvature, move)
        return self.value + ((self.slope + bent / 2) * move).sum(1), self.slope + bent

    def at(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their weighted values and slopes."""
        z = self.scores(theta)
        (value, slope), z = self._quadratics(z), self.loss.scalar.capped(z, self.y[:, None])
        value, slope = self.loss.value(z, self.y) - value, self.loss.slope(z, self.y) - slope
        return self.weights * value, self.weights[:, None] * slope

    def summed(self, counts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The gradient in θ, if each row counts so many times."""
        return self.X.T @ (counts[:, None] * slopes)


class Cost(abc.ABC):
    """The quadratic, the held rows and the penalty, near their minimum."""

    @abc.abstractmethod
    def gradient(self, theta: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def inverse_times(self, vector: np.ndarray) -> np.ndarray:
        """With the Hessian at that minimum."""

    @abc.abstractmethod
    def chance_saving(self, X: AnyMatrix, slopes: np.ndarray) -> float:
        """About the `saving` for the sum of these rows' gradients, if each had a random sign."""

    def well_sampled(self, gradient: np.ndarray) -> np.ndarray:
        """The part of the sample's gradient that is taken whole, however noisy the rest is."""
        return np.zeros_like(gradient)

    def saving(self, gradient: np.ndarray) -> float:
        """What a Newton step promises."""
        return float(np.vdot(self.inverse_times(gradient), gradient)) / 2


class Correction(NamedTuple):
    theta: np.ndarray
    counts: np.ndarray  # with which the sampled remainders were added to the cost
    gradient: np.ndarray  # of that sum, at θ
    left: float  # what one more step would save
    unseen: float  # and what the rows outside the sample would, by estimate


def correct(
    cost: Cost, theta: np.ndarray, remainders: Remainders, *, are_held: bool = False
) -> Correction:
    """From the minimum θ of `cost`, which has the sampled rows' true losses if they `are_held`."""
    others, slopes = remainders.others, remainders.at(theta)[1]
    # What the sample says of the other rows is part signal and part noise. It is shrunk to its
    # share of signal, as in James and Stein's estimate. With many weights that is often none.
    estimated = cost.saving(remainders.summed(others, slopes))
    noise = cost.chance_saving(remainders.X, others[:, None] * slopes)
    trust = 1 - noise / estimated if estimated > noise else 0.0
    unseen = cost.chance_saving(remainders.X, np.sqrt(others)[:, None] * slopes) + trust * noise
    counts = (not are_held) + trust * others

    def at(theta: np.ndarray) -> tuple[Correction, np.ndarray]:
        slopes = remainders.at(theta)[1]
        gradient = cost.gradient(theta) + remainders.summed(counts, slopes)
        gradient += (1 - trust) * cost.well_sampled(remainders.summed(others, slopes))
        if not np.isfinite(gradient).all():
            return Correction(theta, counts, gradient, np.inf, unseen), 0 * theta
        step = -cost.inverse_times(gradient)
        return Correction(theta, counts, gradient, -np.vdot(step, gradient) / 2, unseen), step

    (best, step), length = at(theta), 1.0
    enough = max(1e-3 * best.left, unseen / 10)
    for _ in range(_MOST_STEPS):
        if not best.left > enough:
            break
        # A row that stands for many can bend the cost down without end, so the gradient must fall.
        trial, next_step = at(best.theta + length * step)
        if trial.left < best.left:
            best, step = trial, next_step
        else:
            length /= 2
    return best
