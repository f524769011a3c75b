"""What the three rules of `method="auto"` implement: `Narrow`, `Gram` and `Wide`."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.prior import Prior
from onepass_jax.linear.common.rows import Rows
from onepass_jax.linear.settings import Settings


class Answer(NamedTuple):
    """What a rule makes of the rows so far."""

    theta: np.ndarray  # in the rule's own coordinates
    doubts: list[str]  # the names of the reasons to doubt it
    gap: float | None = None  # as `LinearModel.gap`
    cost: float | None = None  # summed over the rows, above that of perfect scores


class Learned(NamedTuple):
    """How far a rule got with some rows."""

    taken: int  # the number of rows that it took, which are the first
    losses: float  # their weighted sum, each before learning from its row
    is_outgrown: bool = False  # whether a rule for wider rows must take over


class SecondOrderRule(abc.ABC):
    """Works on a state that its caller stores. Costs are sums over rows.

    θ is in the rule's own coordinates, in which `centred` gives the rows.
    """

    name: ClassVar[str]
    # Whether later epochs add up the Hessian, and so take Newton's steps and not those of L-BFGS.
    sums_hessian: ClassVar[bool] = False
    # Whether `inverse_times` is near enough to the true inverse to tell what a step will save.
    knows_curvature: ClassVar[bool] = True

    def __init__(self, settings: Settings, loss: Loss, prior: Prior | None) -> None:
        self.settings, self.loss, self.prior = settings, loss, prior

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The number of features."""

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """The number of rows so far."""

    @property
    @abc.abstractmethod
    def mass(self) -> float:
        """The sum of their weights."""

    @property
    @abc.abstractmethod
    def rounding(self) -> float:
        """The distance over which the loss's corner is rounded."""

    @property
    @abc.abstractmethod
    def minds_order(self) -> bool:
        """Whether any row has been replaced by a quadratic that is not its loss."""

    def penalty(self, mass: float) -> np.ndarray:
        """For each row of θ, the p of its p·θ²/2, beside losses whose weights add up to `mass`."""
        if self.prior is not None:
            return self.prior.penalty(self._precision(self.prior))
        penalty = np.full((1 + self.width, 1), self.settings.l2 * mass)
        penalty[0] = 0
        return penalty

    def _precision(self, prior: Prior) -> np.ndarray:
        return prior.after(self.rows, self.width)

    def follows(self, theta: np.ndarray, mean_cost: float) -> bool:
        """Let the default penalty adapt to an answer. Returns whether it has changed."""
        prior = self.prior
        return prior is not None and prior.follows(
            self._precision(prior), theta, mean_cost, self.rows
        )

    def look_at(self, rows: Rows) -> None:
        """Show the prior the next rows, once and before they are learned."""
        if self.prior is not None:
            self.prior.look_at(rows)

    @abc.abstractmethod
    def learn(self, rows: Rows) -> Learned:
        """Learn from the first rows: at least one, unless it is outgrown."""

    @abc.abstractmethod
    def forget(self, share: float, span: int) -> None:
        """See `Learner.forget`."""

    @abc.abstractmethod
    def estimate(self) -> np.ndarray | None:
        """A rough θ for the rows so far, or None if it has no cheap one."""

    @abc.abstractmethod
    def answer(self) -> Answer:
        """The audited θ for the rows so far. The state is left alone."""

    @abc.abstractmethod
    def centred(self, rows: Rows) -> Rows:
        """The rows in this rule's coordinates. Pass a tile, as this may copy."""

    @abc.abstractmethod
    def uncentred(self, theta: np.ndarray) -> np.ndarray:
        """θ for the columns as they were given."""

    @abc.abstractmethod
    def inverse_times(self, vector: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """About the inverse of the cost's Hessian, times a vector shaped as θ.

        `hessian` is that of the losses if the rule `sums_hessian`, and else empty.
        """

    def solver(self, theta: np.ndarray, penalty: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The product with the inverse of the cost's Hessian at θ, if it `knows_curvature`."""
        raise NotImplementedError

    @abc.abstractmethod
    def recentre(self, theta: np.ndarray) -> None:
        """Take `theta`, found by other means, as the minimum for the rows so far."""
