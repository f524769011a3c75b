"""Only samples are known: w*, H and G are estimated from examples, on first use."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.problems.direction import is_direction
from onepass_jax.problems.models.base import GradientModel
from onepass_jax.problems.parameters import count_numbers, unflatten
from onepass_jax.problems.sources.chains import Chains
from onepass_jax.problems.sources.kinds import Source
from onepass_jax.problems.truth import Given, Truth
from onepass_jax.problems.truth.long_run import mean_gradient_of_chains, truth_of_chain
from onepass_jax.problems.truth.population import (
    GROUPS,
    MOST_PROBED,
    Population,
    mean_cost,
    naming_the_way_out,
    truth_of_samples,
)
from onepass_jax.theory import work
from onepass_jax.theory.derivatives import Loss, as_partial, require_room_for_matrices

_PROBED_NUMBERS = 2**21  # in the examples on which derivatives are checked: 16 MiB


@dataclasses.dataclass(frozen=True, eq=False)
class _Sampled(GradientModel):
    name: str
    loss: Loss
    init: PyTree
    source: Source
    given: Given
    samples: int
    _sharper: dict[int, Truth] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def truth(self) -> Truth:
        has_loss = not is_direction(as_partial(self.loss))
        with naming_the_way_out(), work.shown(f"{self.name}: seeking w*, H and G"):
            require_room_for_matrices(count_numbers(self.init))
            return self._estimate(functools.partial(Population, self.loss, self.init, has_loss))

    def sharper_truth(self, samples: int) -> Truth:
        truth = self.truth
        if samples <= truth.optimum_samples:
            return truth
        if samples not in self._sharper:
            with work.shown(f"{self.name}: sharpening w*"):
                step = np.linalg.solve(truth.hessian, self._mean_gradient(truth.optimum, samples))
            self._sharper[samples] = truth._replace(
                optimum=truth.optimum - step, optimum_samples=samples
            )
        return self._sharper[samples]

    @property
    def optimum(self) -> np.ndarray:
        return self.truth.optimum if self.given.optimum is None else self.given.optimum

    @property
    def diagonals(self) -> tuple[np.ndarray, np.ndarray] | None:
        return self.given.diagonals

    @property
    def _group_size(self) -> int:
        return math.ceil(self.samples / GROUPS)

    @property
    def _numbers(self) -> int:
        """The size of an example and its gradient."""
        return count_numbers((self.init, self.source.example_shapes()))

    @abc.abstractmethod
    def _estimate(self, population_of: Callable[..., Population]) -> Truth: ...

    @abc.abstractmethod
    def _mean_gradient(self, point: np.ndarray, samples: int) -> np.ndarray: ...


class SampledDraws(_Sampled):
    """The examples are independent."""

    def _estimate(self, population_of: Callable[..., Population]) -> Truth:
        size, examples = self._group_size, self.source.examples
        probed = max(1024, min(max(size, 8192), MOST_PROBED, _PROBED_NUMBERS // self._numbers))
        groups = functools.partial(self._groups, GROUPS)
        population = population_of(groups, GROUPS * size, examples(size), examples(probed))
        return truth_of_samples(population, self.given.in_full())

    def _mean_gradient(self, point: np.ndarray, samples: int) -> np.ndarray:
        groups = functools.partial(self._groups, math.ceil(samples / self._group_size))
        return mean_cost(self.loss, self.init, groups).gradient(point)

    def _groups(self, count: int) -> Iterator[PyTree]:
        return (self.source.examples(self._group_size, index) for index in range(count))


class SampledChain(_Sampled):
    """The examples follow a Markov chain, and G is their long-run covariance."""

    def _estimate(self, population_of: Callable[..., Population]) -> Truth:
        # A search that was interrupted must not leave its chains half run for the next.
        vars(self).pop("_chains", None)
        samples = GROUPS * self._group_size
        return truth_of_chain(population_of, self._chains, samples, self.given.in_full())

    def _mean_gradient(self, point: np.ndarray, samples: int) -> np.ndarray:
        params = unflatten(point, self.init)
        return mean_gradient_of_chains(self._chains, self.loss, params, samples)

    @functools.cached_property
    def _chains(self) -> Chains:
        """They stay burnt in after the truth is found, to sharpen w*."""
        assert self.source.sequence is not None
        return Chains(self.source.sequence, self._numbers)
