"""A few possible examples, each with a gradient of rank one: drawn afresh, or along a chain."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from onepass_jax.problems.models.base import GradientModel, checked
from onepass_jax.problems.truth import Truth


class Outcomes(NamedTuple):
    """One possible example in each row. Its gradient is left·(right·(u, 1))."""

    chance: np.ndarray
    left: np.ndarray
    right: np.ndarray


@dataclasses.dataclass(frozen=True)
class _OutcomeGradient:
    hessian: np.ndarray
    outcomes: Outcomes

    @property
    def work(self) -> float:
        return 2.0 * self.outcomes.left.size * len(self.hessian)

    def noise(self, error: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        chance, left, right = self.outcomes
        slopes, square = right[:, :-1], covariance + error[:, None] * error
        squares = (slopes @ error + right[:, -1]) ** 2 + (slopes @ covariance * slopes).sum(axis=1)
        return (left.T * chance * squares) @ left - self.hessian @ square @ self.hessian.T


@dataclasses.dataclass(frozen=True, eq=False)
class FiniteOutcomes(GradientModel):
    """Each example is drawn independently of the others."""

    values: Truth
    outcomes: Outcomes

    quadratic = True

    @functools.cached_property
    def truth(self) -> Truth:
        return checked(self.values)

    def affine_gradient(self, diagonal: bool) -> _OutcomeGradient | None:
        return None if diagonal else _OutcomeGradient(self.truth.hessian, self.outcomes)


@dataclasses.dataclass(frozen=True, eq=False)
class FiniteChain(FiniteOutcomes):
    """Each outcome is a move of a Markov chain, from a state in `sources` to one in `targets`."""

    sources: np.ndarray
    targets: np.ndarray
