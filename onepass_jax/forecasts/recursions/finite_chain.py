"""An affine optimiser on affine gradients that follow a finite Markov chain. It is exact.

Given the chain's state s, a batch is independent of the past. So let y_s be (x, 1) in state s and 0
in the others: the mean of the next y is then linear in y, as in a Markov jump linear system. The
moments are those of x itself, and then of y_s − π_s·(x, 1), which fades as the chain forgets.
"""

from typing import NamedTuple

import numpy as np

from onepass_jax.core.arrays import namespace
from onepass_jax.core.memory import require_memory
from onepass_jax.forecasts import moments
from onepass_jax.forecasts.moments import Linearisation, StateMoments
from onepass_jax.forecasts.recursions.affine import AffineRecursion
from onepass_jax.forecasts.recursions.interface import Start, Step
from onepass_jax.forecasts.trace.step import Clock, TracedStep
from onepass_jax.problems import Problem
from onepass_jax.problems.models.finite import FiniteChain


class _Path(NamedTuple):
    """Means over the paths from state s that end in t, which are the first two axes.

    The gradients of a path add up to M(u, 1).
    """

    chance: np.ndarray
    first: np.ndarray  # of M, flat
    second: np.ndarray  # of its outer product

    def then(self, other: "_Path") -> "_Path":
        def joined(mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
            return np.einsum("sr...,rt...->st...", mine, theirs, optimize=True)

        cross = np.einsum("sri,rtj->stij", self.first, other.first, optimize=True)
        return _Path(
            self.chance @ other.chance,
            joined(self.first, other.chance) + joined(self.chance, other.first),
            joined(self.second, other.chance)
            + joined(self.chance, other.second)
            + cross
            + cross.swapaxes(2, 3),
        )

    def repeated(self, count: int) -> "_Path":
        if count == 1:
            return self
        doubled = self.then(self).repeated(count // 2)
        return doubled.then(self) if count % 2 else doubled


class FiniteChainExamples(AffineRecursion):
    """The chain starts from its stationary distribution π."""

    exact = True

    @classmethod
    def applies(cls, problem: Problem, step: TracedStep) -> bool:
        return step.affine and isinstance(problem.model, FiniteChain)

    def __init__(self, problem: Problem, step: TracedStep, batch_size: int) -> None:
        model = problem.model
        assert isinstance(model, FiniteChain)
        outcomes, source, target = model.outcomes, model.sources, model.targets
        self._stationary = np.bincount(source, outcomes.chance)
        states, size, own = len(self._stationary), outcomes.left.shape[1], sum(step.sizes)
        require_memory(
            8 * states**2 * (6 * (size + 1) ** 4 + 60 * (own + 1) ** 2),
            f"A forecast along {states:,} states, with {size:,} parameters,",
            "Measure it with op.study.",
        )
        chance, matrices = np.zeros((states, states)), np.zeros((states, states, size * (size + 1)))
        chance[source, target] = outcomes.chance / self._stationary[source]
        each = outcomes.left[:, :, None] * outcomes.right[:, None] / batch_size
        matrices[source, target] = each.reshape(len(each), -1)
        first = chance[..., None] * matrices
        path = _Path(chance, first, first[..., None] * matrices[:, :, None]).repeated(batch_size)
        self._chance, self._first = path.chance, path.first.reshape(states, states, size, -1)
        self._second = path.second.reshape(states, states, size, size + 1, size, size + 1)
        extra = (states - 1) * (own + 1)
        work = float(self._second.size + 10 * (own + extra) ** 3)
        super().__init__(problem, step, batch_size, work=work, extra=extra)

        self._read = np.eye(own + 1)[np.append(np.arange(own)[step.point], own)]  # (u, 1) of (x, 1)
        by_state = np.vstack([np.ones(states), (np.eye(states) - self._stationary[:, None])[:-1]])
        self._from_y = np.kron(by_state, np.eye(own + 1))
        self._to_y = np.kron(np.linalg.inv(by_state), np.eye(own + 1))

    def extra_covariance(self, error: np.ndarray) -> np.ndarray:
        xp, share = namespace(error), self._stationary[:-1]
        return xp.kron(np.diag(share) - moments.outer(share), moments.outer(xp.append(error, 1)))

    def step_at(self, start: Start, clock: Clock) -> Step:
        own, states, read = sum(self.traced.sizes), len(self._stationary), self._read
        kept = np.delete(np.arange(len(self._to_y)), own)  # all but the constant 1
        offset, of_state, of_gradient = self.affine_parts(clock, start.origin[:own])
        xp, below = namespace(offset), ((0, 1), (0, 0))
        free = np.eye(own + 1) + xp.pad(xp.column_stack([of_state, offset]), below)
        entry = xp.pad(of_gradient, below)
        pushed = entry @ self._first @ read
        means = self._chance[..., None, None] * free + pushed  # y_t is this times y_s
        stacked = means.reshape(states, -1, own + 1)
        slope = self._from_y @ xp.hstack(list(stacked)) @ self._to_y - np.eye(len(self._to_y))

        def step(now: StateMoments) -> Linearisation:
            mean = xp.insert(now.mean, own, 1)
            spread = xp.insert(xp.pad(now.covariance[:, :own], ((0, 0), (0, 1))), own, 0, axis=0)
            square = mean[:, None] * mean[: own + 1] + spread
            within = (self._to_y @ square).reshape(states, own + 1, own + 1)  # E y_s y_s'
            within = (within + within.swapaxes(1, 2)) / 2
            after = xp.sum(means @ within[:, None] @ free.T, axis=0)
            after += xp.sum(free @ within[:, None] @ pushed.swapaxes(2, 3), axis=0)
            gradients = xp.einsum("stiajb,sab->tij", self._second, read @ within @ read.T)
            blocks = after + entry @ gradients @ entry.T
            noise = (blocks[:, :, None] * np.eye(states)[:, None, :, None]).reshape(slope.shape)
            noise -= xp.sum(stacked @ within @ stacked.swapaxes(1, 2), axis=0)
            noise, inside = self._from_y @ noise @ self._from_y.T, np.ix_(kept, kept)
            return Linearisation((slope @ mean)[kept], slope[inside], noise[inside])

        return step
