"""Problems on Markov chains whose w*, H and long-run G are known in closed form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.csgraph
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError
from onepass_jax.core.matrices import square_matrix
from onepass_jax.core.memory import require_memory
from onepass_jax.core.numbers import check_number
from onepass_jax.problems.catalog.synthetic import squared_distance
from onepass_jax.problems.direction import loss_along
from onepass_jax.problems.models.autoregressive import AutoregressiveNoise
from onepass_jax.problems.models.finite import FiniteChain, FiniteOutcomes, Outcomes
from onepass_jax.problems.parameters import vector
from onepass_jax.problems.problem import Problem, assemble
from onepass_jax.problems.sources.kinds import IndependentDraws, MarkovChain
from onepass_jax.problems.sources.sampling import fast_key, threefry
from onepass_jax.problems.sources.shuffles import rows_at
from onepass_jax.problems.truth import Truth
from onepass_jax.theory.limits import stable_matrix

_RING = 0.2 * np.eye(5) + 0.7 * np.roll(np.eye(5), 1, 1) + 0.1 * np.roll(np.eye(5), -1, 1)


def autoregressive_mean(
    correlation: float, *, mean: ArrayLike = 1.0, std: float = 1.0, init: ArrayLike = 0.0
) -> Problem:
    r"""Estimate the mean of a stationary Gaussian AR(1) series, with the loss :math:`|w - x|^2/2`.

    H = I, and the long-run covariance is :math:`G = \sigma^2 (1 + \rho)/(1 - \rho) I`.

    Args:
        correlation: ρ, between successive examples.
        mean: A number, or a vector for as many independent series.
        std: σ, of an example.
        init: w₀.

    Examples:
        >>> round(autoregressive_mean(0.99).efficient_limit)
        199
    """
    rho, std = check_number("correlation", correlation), check_number("std", std, above=0)
    if not -1 < rho < 1:
        raise InputError(f"correlation must be between -1 and 1, but is {rho}.")
    optimum = vector("mean", mean, np.size(mean))
    transition = Partial(_next_value, optimum, std, rho, np.sqrt(1 - rho**2))
    source = MarkovChain(Partial(_first_deviation, optimum), transition)
    start, model = vector("init", init, len(optimum)), AutoregressiveNoise(optimum, std, rho)
    return assemble(f"AR(1) mean, ρ = {rho:g}", start, squared_distance, source, model)


def temporal_difference(
    transitions: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    *,
    features: ArrayLike | None = None,
    discount: float = 0.8,
    trajectory: bool = False,
    init: ArrayLike = 0.0,
) -> Problem:
    r"""TD(0) on a Markov reward process, with values that are linear in features (Sutton, 1988).

    An example is (φ, r, φ'). The direction :math:`(\phi \cdot w - r - \gamma \phi' \cdot w)\phi`
    is the gradient of no loss. `hessian` is :math:`A = \Phi' D (I - \gamma P) \Phi`, with the
    stationary probabilities in D.

    Args:
        transitions: P, with a row of probabilities for each state. The default is a ring of five
            states: forward with probability 0.7, and back with 0.1.
        rewards: For leaving each state, or a matrix with one for each transition. The default is
            1 in the first state and 0 elsewhere.
        features: Φ, with a row for each state. The default is a table of values, Φ = I.
        discount: γ.
        trajectory: Follow one path through the states. Otherwise each transition is drawn afresh,
            from the stationary distribution.
        init: w₀.

    Examples:
        >>> temporal_difference([[0.5, 0.5], [0.5, 0.5]], [1.0, 0.0], discount=0.5).optimum
        array([1.5, 0.5])

    References:
        [Sutton (1988)](https://doi.org/10.1007/BF00115009).
    """
    p = _RING if transitions is None else _checked_transitions(transitions)
    states, gamma = len(p), check_number("discount", discount, at_least=0)
    if gamma >= 1:
        raise InputError(f"discount must be below 1, but is {gamma}.")
    phi = np.eye(states) if features is None else np.array(features, np.float64)
    if phi.ndim != 2 or len(phi) != states or not np.isfinite(phi).all():
        raise InputError(f"features must be finite, with a row for each of the {states} states.")
    given: Any = np.eye(states)[0] if rewards is None else rewards
    if np.ndim(given) < 2:
        given = np.tile(vector("rewards", given, states)[:, None], states)
    r = square_matrix("rewards", given, states).copy()

    stationary = np.linalg.solve(np.eye(states) - p.T + 1, np.ones(states))
    source, target = np.nonzero(p)
    require_memory(
        64 * len(source) * phi.shape[1],
        f"The features of {len(source):,} transitions",
        "Use fewer features, or a process with fewer possible transitions.",
    )
    chance = stationary[source] * p[source, target]
    here, paid, there = phi[source], r[source, target], phi[target]
    slopes = here - gamma * there
    a = stable_matrix("A, with these features,", (here.T * chance) @ slopes)
    optimum = np.linalg.solve(a, (chance * paid) @ here)
    surprises = slopes @ optimum - paid
    directions = surprises[:, None] * here
    outcomes = Outcomes(chance, here, np.column_stack([slopes, surprises]))
    covariance = (directions.T * chance) @ directions
    start, loss = (
        vector("init", init, len(optimum)),
        loss_along(Partial(_temporal_difference, gamma)),
    )
    if not trajectory:
        draws = IndependentDraws(Partial(_sample_outcomes, _edges(chance), (here, paid, there)))
        truth = Truth(optimum, a, covariance, is_gradient=False)
        return assemble("TD(0)", start, loss, draws, FiniteOutcomes(truth, outcomes))
    # The expected sum of all the directions from each state on solves Poisson's equation.
    from_state = np.zeros(phi.shape)
    np.add.at(from_state, source, p[source, target, None] * directions)
    later = np.linalg.solve(np.eye(states) - p + stationary, from_state)
    lagged = (directions.T * chance) @ later[target]
    memory = 1 / np.abs(np.linalg.eigvals(np.eye(states) - p + stationary)).min()
    truth = Truth(optimum, a, covariance + lagged + lagged.T, is_gradient=False, memory=memory)
    chain = MarkovChain(Partial(_choose, _edges(stationary)), Partial(_move, _edges(p), phi, r))
    model = FiniteChain(truth, outcomes, source, target)
    return assemble("TD(0) on a trajectory", start, loss, chain, model)


def _checked_transitions(transitions: ArrayLike) -> np.ndarray:
    p = square_matrix("transitions", transitions)
    if (p < 0).any() or not np.allclose(p.sum(axis=1), 1, rtol=0, atol=1e-6):
        raise InputError("Each row of transitions must be probabilities with the sum 1.")
    if scipy.sparse.csgraph.connected_components(p > 0, connection="strong")[0] > 1:
        raise InputError(
            "Every state must be reachable from every other. Let an episode's end lead to a start."
        )
    return p / p.sum(axis=1, keepdims=True)


def _edges(probabilities: np.ndarray) -> np.ndarray:
    return np.cumsum(probabilities, axis=-1)[..., :-1]


def _uniform(key: jax.Array, count: int) -> jax.Array:
    """Inside (0, 1). In a loop over steps, `jax.random` takes several times as long."""
    words = threefry(jax.random.key_data(key), jnp.uint32(0), jnp.arange(count, dtype=jnp.uint32))
    return ((words[0] >> 9).astype(jnp.int32).astype(float) + 0.5) * 2.0**-23


def _first_deviation(mean: jax.Array, key: jax.Array) -> jax.Array:
    return np.sqrt(2).item() * jax.lax.erf_inv(2 * _uniform(key, len(mean)) - 1)


def _next_value(
    mean: jax.Array, std: float, rho: float, fresh: float, key: jax.Array, deviation: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return mean + std * deviation, rho * deviation + fresh * _first_deviation(mean, key)


def _temporal_difference(discount: float, w: jax.Array, example: PyTree) -> jax.Array:
    here, reward, there = example
    return (jnp.sum((here - discount * there) * w) - reward) * here


def _sample_outcomes(
    edges: jax.Array, rows: PyTree, key: jax.Array, shape: tuple[int, ...]
) -> PyTree:
    uniform = jax.random.uniform(fast_key(key), shape)
    return rows_at(rows, jnp.searchsorted(edges, uniform, side="right", method="scan_unrolled"))


def _choose(edges: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.sum(_uniform(key, 1) > edges, dtype=jnp.int32)


def _move(
    edges: jax.Array, features: jax.Array, rewards: jax.Array, key: jax.Array, state: jax.Array
) -> PyTree:
    edges, features, rewards = map(jnp.asarray, (edges, features, rewards))
    after = _choose(edges[state], key)
    return (features[state], rewards[state, after], features[after]), after
