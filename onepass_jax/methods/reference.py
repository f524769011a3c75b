"""What a study knows of its problem: w*, H and V, as matrices or only as their diagonals."""

from typing import NamedTuple

import numpy as np

from onepass_jax.core.memory import require_memory
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.problems.truth import Truth

_LARGEST_IN_FULL = 1000  # parameters of a model that can do without H and G; they take seconds


class Reference(NamedTuple):
    """Of a problem whose optimum is known.

    Attributes:
        problem: The problem.
        diagonal: Whether nothing d × d is made. Each matrix is then given by its diagonal, but
            for the H of a model with a `compact_truth`.
    """

    problem: Problem
    diagonal: bool

    @classmethod
    def of(cls, problem: Problem, covariances: bool) -> "Reference | None":
        if not problem.optimum_known:
            return None
        has_diagonals = problem.model.diagonals is not None
        is_compact = problem.model.has_compact_truth and problem.size > _LARGEST_IN_FULL
        diagonal = (has_diagonals or is_compact) and not covariances
        if not diagonal:
            remedy = 'Give the Problem optimum="unknown", and the study records only metrics.'
            require_memory(
                64 * problem.size**2,
                f"H and G as matrices, for {problem.size:,} parameters,",
                "Pass covariances=False." if has_diagonals or is_compact else remedy,
            )
        return cls(problem, diagonal)

    def truth(self, samples: int = 0) -> Truth:
        """As `Problem.truth`."""
        if not self.diagonal:
            return self.problem.truth(samples)
        if (diagonals := self.problem.model.diagonals) is None:
            return self.problem.model.compact_truth[0]
        return Truth(flatten(self.problem.optimum), *diagonals)

    @property
    def efficient_covariance(self) -> np.ndarray:
        if not self.diagonal:
            return self.problem.efficient_covariance
        if self.problem.model.diagonals is None:
            return self.problem.model.compact_truth[1]
        truth = self.truth()
        return truth.gradient_covariance / truth.hessian**2


def trace(matrix: np.ndarray) -> float:
    """Of a matrix, or of one that is given by its diagonal."""
    return float(np.sum(diagonal_of(matrix)))


def diagonal_of(matrix: np.ndarray) -> np.ndarray:
    return matrix if matrix.ndim == 1 else matrix.diagonal().copy()
