"""What a study knows of its problem: w*, H and V, as matrices or only as their diagonals."""

from typing import NamedTuple

import numpy as np

from onepass_jax.core.memory import require_memory
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.problems.truth import Truth


class Reference(NamedTuple):
    """Of a problem whose optimum is known.

    Attributes:
        problem: The problem.
        diagonal: Whether every matrix is given by its diagonal, so that nothing d × d is made.
    """

    problem: Problem
    diagonal: bool

    @classmethod
    def of(cls, problem: Problem, covariances: bool) -> "Reference | None":
        if not problem.optimum_known:
            return None
        has_diagonals = problem.model.diagonals is not None
        diagonal = has_diagonals and not covariances
        if not diagonal:
            remedy = 'Give the Problem optimum="unknown", and the study records only metrics.'
            require_memory(
                64 * problem.size**2,
                f"H and G as matrices, for {problem.size:,} parameters,",
                "Pass covariances=False." if has_diagonals else remedy,
            )
        return cls(problem, diagonal)

    def truth(self, samples: int = 0) -> Truth:
        """As `Problem.truth`."""
        diagonals = self.problem.model.diagonals
        if self.diagonal and diagonals is not None:
            return Truth(flatten(self.problem.optimum), *diagonals)
        return self.problem.truth(samples)

    @property
    def efficient_covariance(self) -> np.ndarray:
        if not self.diagonal:
            return self.problem.efficient_covariance
        truth = self.truth()
        return truth.gradient_covariance / truth.hessian**2


def trace(matrix: np.ndarray) -> float:
    """Of a matrix, or of one that is given by its diagonal."""
    return float(np.sum(diagonal_of(matrix)))


def diagonal_of(matrix: np.ndarray) -> np.ndarray:
    return matrix if matrix.ndim == 1 else np.diag(matrix).copy()
