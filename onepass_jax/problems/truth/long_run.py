"""w*, H and G of a Markov chain. G is the long-run covariance: the sum over all lags.

Sums of b successive gradients have the covariance bG − Γ, once b is well past the chain's memory.
Two lengths then cancel Γ (flat-top batch means; Politis and Romano, 1995). Many chains are run
side by side for ever longer windows, until a window shows such a b. All earlier ones are burn-in.
"""

import collections
import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.problems.parameters import unflatten
from onepass_jax.problems.sources.chains import CHAINS, SHORTEST_BLOCK, Chains
from onepass_jax.problems.truth.population import (
    GROUPS,
    Population,
    estimate_optimum_and_hessian,
    jackknifed,
)
from onepass_jax.problems.truth.values import Given, Truth
from onepass_jax.theory.derivatives import Loss, count_rows
from onepass_jax.theory.precision import call_in_float64

_LONGEST_WINDOW = 2**17
_SETTLED = 0.13  # the most that doubling b may add to a variance; about 10 relaxation times


def gradient_sums(chains: Chains, loss: Loss, params: PyTree, steps: int) -> Iterator[np.ndarray]:
    """The sums of gradients over the shortest batches, in arrays of shape (batches, chains, d)."""
    for block in chains.blocks(steps):
        sums = call_in_float64(_short_sums, loss, params, block)
        if not np.isfinite(sums).all():
            raise InputError(
                f"The gradient is NaN or infinite within {chains.age:,} steps of the chain. "
                "Check that its state stays bounded."
            )
        yield sums


def mean_gradient_of_chains(chains: Chains, loss: Loss, params: PyTree, samples: int) -> np.ndarray:
    """The mean gradient over the next examples. The chains stay where they are."""
    sums = gradient_sums(copy.copy(chains), loss, params, -(-samples // CHAINS))
    return np.mean([each.mean(axis=(0, 1)) for each in sums], axis=0) / SHORTEST_BLOCK


class _Window(NamedTuple):
    mean: np.ndarray  # of the gradients
    batch_means: np.ndarray  # Cov(a sum of b)/b, of shape (lengths, groups, d, d); b doubles

    def flat_top(self) -> np.ndarray:
        return 2 * self.batch_means[1:] - self.batch_means[:-1]


def truth_of_chain(
    population_of: Callable[..., Population], chains: Chains, samples: int, given: Given
) -> Truth:
    """`population_of(groups, count, probe)` binds the loss. `samples` sets the precision.

    G rests on samples/32 sums, each longer than the memory, so a slow chain takes more examples.
    """
    chains.burn_in()
    steps, estimate, is_last = 1024, None, False
    needs_precision = given.optimum is None or given.gradient_covariance is None
    while True:
        if estimate is None:
            burnt, population = chains.age, _population(population_of, chains, samples)
            estimate = estimate_optimum_and_hessian(population, given)
            params, hessian = unflatten(estimate.optimum, population.init), estimate.hessian
        window = _window(gradient_sums(chains, population.loss, params, steps))
        level = _settled_level(window, hessian)
        if level is None and steps < _LONGEST_WINDOW:
            steps, is_last = min(4 * steps, _LONGEST_WINDOW), False
            continue
        if level is None and given.gradient_covariance is None:
            raise InputError(
                f"The gradients are still correlated over {steps // 4:,} steps, so their long-run "
                "covariance G cannot be estimated. The chain may never forget its start, or be "
                "periodic. If it is only slow, pass gradient_covariance=."
            )
        length = steps if level is None else 2 * SHORTEST_BLOCK * 2**level
        wanted = 2 ** math.ceil(math.log2(length * samples / (32 * CHAINS)))
        wanted = min(wanted, _LONGEST_WINDOW * max(1, samples // 2**20)) if needs_precision else 0
        if burnt < length and (given.optimum is None or given.hessian is None):
            estimate = None  # the start had not been forgotten
        elif steps >= wanted or is_last:
            break
        steps, is_last = max(steps, wanted), True

    optimum, optimum_samples = estimate.optimum, np.inf
    if given.optimum is None:
        optimum, optimum_samples = optimum - np.linalg.solve(hessian, window.mean), steps * CHAINS
    if given.gradient_covariance is None:
        covariances = _nearest_covariance(window.flat_top()[level])
    else:
        covariances = given.gradient_covariance[None]
    truth = jackknifed(estimate._replace(optimum=optimum), covariances, optimum_samples)
    return truth._replace(memory=length / 10)


def _population(
    population_of: Callable[..., Population], chains: Chains, samples: int
) -> Population:
    rows = chains.rows(min(max(samples, 8 * CHAINS), chains.most_kept * CHAINS))
    groups = [jax.tree.map(lambda x, i=i: x[i::GROUPS].copy(), rows) for i in range(GROUPS)]
    # A group holds few chains. The probe has all of them, and as many rows where that will do.
    count = count_rows(rows)
    probe = jax.tree.map(lambda x: x[: max(count // GROUPS, 8 * CHAINS)].copy(), rows)
    return population_of(lambda: groups, count, probe, probe)


def _window(short_sums: Iterator[np.ndarray]) -> _Window:
    products: dict[int, np.ndarray] = {}
    counts: collections.Counter[int] = collections.Counter()
    waiting: dict[int, np.ndarray] = {}  # a sum that has yet to meet its second half
    total = np.zeros(())
    for sums in short_sums:
        total, level = total + sums.sum(axis=(0, 1)), 0
        while True:
            by_group = sums.reshape(-1, GROUPS, sums.shape[-1]).swapaxes(0, 1)
            products[level] = products.get(level, 0) + by_group.swapaxes(1, 2) @ by_group
            counts[level] += by_group.shape[1]
            if len(sums) == 1:
                if level not in waiting:
                    waiting[level] = sums
                    break
                sums = np.concatenate([waiting.pop(level), sums])
            sums, level = sums[::2] + sums[1::2], level + 1
    mean = total / (counts[0] * GROUPS * SHORTEST_BLOCK)
    lengths = {level: SHORTEST_BLOCK * 2**level for level in products}
    spreads = [products[i] / (counts[i] * b) - b * np.outer(mean, mean) for i, b in lengths.items()]
    return _Window(mean, np.array(spreads))


def _settled_level(window: _Window, hessian: np.ndarray) -> int | None:
    """The first length at which the parameters' variances have settled, and stay so."""
    inverse = np.linalg.inv(hessian)
    plain, flat = (
        np.sum(inverse @ each * inverse, axis=-1)
        for each in (window.batch_means, window.flat_top())
    )
    variances, traces = flat.mean(axis=1), flat.sum(axis=-1)
    for level in range(len(flat) - 2):
        growth = np.abs((plain[level + 1] - plain[level]).mean(axis=0))
        scale = np.maximum(variances[level], 0.1 * variances[level].mean())
        gaps = traces[level + 1 :] - traces[level]
        allowed = 4 * gaps.std(axis=1) / np.sqrt(GROUPS - 1) + 0.01 * traces[level].mean()
        if np.all(growth <= _SETTLED * scale) and np.all(np.abs(gaps.mean(axis=1)) <= allowed):
            return level
    return None


def _nearest_covariance(by_group: np.ndarray) -> np.ndarray:
    """Shifted so that their mean has no negative eigenvalue, which a difference may have."""
    values, vectors = np.linalg.eigh(by_group.mean(axis=0))
    return by_group - (vectors * np.minimum(values, 0)) @ vectors.T


def _short_sums(loss: Loss, params: PyTree, block: PyTree) -> jax.Array:
    def gradient(example: PyTree) -> jax.Array:
        return ravel_pytree(jax.grad(loss)(params, example))[0]

    each = jax.vmap(jax.vmap(gradient, in_axes=-1), in_axes=-2)(block)
    return jnp.sum(each.reshape(-1, SHORTEST_BLOCK, *each.shape[1:]), axis=1)
