"""Density estimation by maximum likelihood. The model is right, so H = G = F, and V = F⁻¹.

Each problem has the model's Fisher information as a function of the parameters, and a first guess
from moments or a median: a gain of 1/t travels too slowly to start from `init`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import jax.scipy.stats
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.core.matrices import positive_definite
from onepass_jax.problems.models.base import KnownTruth, checked
from onepass_jax.problems.parameters import vector
from onepass_jax.problems.problem import FirstGuess, Problem, assemble
from onepass_jax.problems.sources.kinds import IndependentDraws, SampleBlock
from onepass_jax.problems.sources.sampling import fast_key, normal
from onepass_jax.problems.truth import Truth
from onepass_jax.theory.derivatives import Loss
from onepass_jax.theory.precision import call_in_float64
from onepass_jax.transforms.arguments import check_range


def gaussian_density(mean: float = 0.0, std: float = 1.0) -> Problem:
    """N(m, σ²), with the parameters (m, log σ) and F = diag(1/σ², 2).

    Examples:
        >>> gaussian_density(2.0, 3.0).efficient_covariance.diagonal().round(6)
        array([9. , 0.5])
    """
    check_range("std", std, above=0)
    return _density(
        "Gaussian density",
        [mean, np.log(std)],
        loss=lambda w, x: w[1] + (x - w[0]) ** 2 * jnp.exp(-2 * w[1]) / 2,
        sample_block=lambda key, shape: mean + std * normal(key, shape),
        fisher=lambda w: jnp.diag(jnp.stack([jnp.exp(-2 * w[1]), 2.0])),
        first_guess=lambda x: jnp.stack([jnp.mean(x), jnp.log(jnp.std(x))]),
    )


def multivariate_gaussian_density(mean: ArrayLike, covariance: ArrayLike) -> Problem:
    """N(m, Σ), from N(0, I). The natural gradient is (r, rr' − Σ), with r = x − m.

    The parameters are m, then the upper triangle of Σ by rows, with the entries off the diagonal
    times √2. The squared error is then |Δm|² plus the squared Frobenius norm of ΔΣ.

    Examples:
        >>> multivariate_gaussian_density([1.0, 2.0], np.eye(2)).optimum
        array([1., 2., 1., 0., 1.])
    """
    sigma = positive_definite("covariance", covariance)
    size, root = len(sigma), np.linalg.cholesky(sigma)
    centre = vector("mean", mean, size)
    rows, columns = np.triu_indices(size)
    basis = np.zeros((len(rows), size, size))  # orthonormal, of the symmetric matrices
    basis[range(len(rows)), rows, columns] = np.where(rows == columns, 1, 0.5**0.5)
    basis = np.maximum(basis, basis.transpose(0, 2, 1))

    def pack(m: Any, matrix: Any, xp: Any = jnp) -> Any:
        return xp.concatenate([m, xp.sum(basis * matrix, axis=(1, 2))])

    def matrix_of(w: jax.Array) -> jax.Array:
        return jnp.sum(w[size:, None, None] * basis, axis=0)

    def loss(w: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.negative(jax.scipy.stats.multivariate_normal.logpdf(x, w[:size], matrix_of(w)))

    def fisher(w: jax.Array) -> jax.Array:
        precision = jnp.linalg.inv(matrix_of(w))
        shaped = precision @ basis
        return jax.scipy.linalg.block_diag(precision, jnp.einsum("aij,bji", shaped, shaped) / 2)

    def sample_block(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        noise = normal(key, (*shape, size))
        return jnp.moveaxis(centre + jnp.matmul(noise, root.T, precision="highest"), -1, 0)

    return _density(
        "multivariate Gaussian density",
        pack(centre, sigma, np),
        loss=loss,
        sample_block=sample_block,
        fisher=fisher,
        first_guess=lambda x: pack(jnp.mean(x, axis=0), jnp.cov(x, rowvar=False)),
        init=pack(np.zeros(size), np.eye(size), np),
    )


def poisson_density(mean: float) -> Problem:
    """Poisson counts of mean m, with the parameter log m and F = m.

    Examples:
        >>> poisson_density(5.0).efficient_covariance.round(6)
        array([[0.2]])
    """
    check_range("mean", mean, above=0)
    return _density(
        "Poisson density",
        [np.log(mean)],
        loss=lambda w, x: jnp.exp(w[0]) - x * w[0],
        sample_block=lambda key, shape: jax.random.poisson(key, mean, shape).astype(float),
        fisher=lambda w: jnp.exp(w)[None],
        first_guess=lambda x: jnp.log((jnp.sum(x) + 0.5) / len(x))[None],
    )


def categorical_density(probabilities: ArrayLike) -> Problem:
    """K classes, with the logits against the last as parameters, and F = diag(p) − pp'.

    Examples:
        >>> categorical_density([0.5, 0.5]).efficient_covariance.round(6)
        array([[4.]])
    """
    p = np.array(probabilities, np.float64)
    if p.ndim != 1 or len(p) < 2 or not (p > 0).all() or abs(p.sum() - 1) > 1e-6:
        raise InputError(f"probabilities must be two or more, positive, with sum 1, but are {p}.")
    classes = np.arange(len(p))

    def log_probabilities(w: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(jnp.append(w, 0))

    def fisher(w: jax.Array) -> jax.Array:
        q = jnp.exp(log_probabilities(w))[:-1]
        return jnp.diag(q) - jnp.outer(q, q)

    def first_guess(labels: jax.Array) -> jax.Array:
        counts = jnp.sum(labels[:, None] == classes, axis=0) + 0.5  # a rare class may be unseen
        return jnp.log(counts[:-1] / counts[-1])

    return _density(
        "categorical density",
        np.log(p[:-1] / p[-1]),
        loss=lambda w, label: -jnp.sum(jnp.where(classes == label, log_probabilities(w), 0)),
        sample_block=lambda key, shape: jax.random.choice(fast_key(key), len(p), shape, p=p),
        fisher=fisher,
        first_guess=first_guess,
    )


def gamma_density(shape: float, rate: float = 1.0) -> Problem:
    """Gamma(a, b), with the parameters (log a, log b) and F = ((a²ψ'(a), −a), (−a, a)).

    Examples:
        >>> round(float(np.trace(gamma_density(3.0, 2.0).efficient_covariance)), 4)
        3.9408
    """
    check_range("shape", shape, above=0)
    check_range("rate", rate, above=0)

    def fisher(w: jax.Array) -> jax.Array:
        a = jnp.exp(w[0])
        return jnp.array([[a**2 * jax.scipy.special.polygamma(1, a), -a], [-a, a]])

    def loss(w: jax.Array, x: jax.Array) -> jax.Array:
        a = jnp.exp(w[0])
        return jax.scipy.special.gammaln(a) - a * (w[1] + jnp.log(x)) + jnp.exp(w[1]) * x

    return _density(
        "Gamma density",
        np.log([shape, rate]),
        loss=loss,
        sample_block=lambda key, block: jax.random.gamma(key, shape, block) / rate,
        fisher=fisher,
        first_guess=lambda x: jnp.log(jnp.stack([jnp.mean(x) ** 2, jnp.mean(x)]) / jnp.var(x)),
    )


def cauchy_density(location: float = 0.0) -> Problem:
    """The location of a standard Cauchy law, with F = ½. The loss is not convex.

    Examples:
        >>> cauchy_density(10.0).efficient_covariance
        array([[2.]])
    """
    return _density(
        "Cauchy density",
        [location],
        loss=lambda w, x: jnp.log1p((x - w[0]) ** 2),
        sample_block=lambda key, shape: location + jax.random.cauchy(fast_key(key), shape),
        fisher=lambda w: jnp.full((1, 1), 0.5),
        first_guess=lambda x: jnp.median(x)[None],
    )


def _density(
    name: str,
    optimum: ArrayLike,
    *,
    loss: Loss,
    sample_block: SampleBlock,
    fisher: Callable[[jax.Array], jax.Array],
    first_guess: FirstGuess,
    init: np.ndarray | None = None,
) -> Problem:
    w = vector(f"The {name}'s parameters", optimum, np.size(optimum))
    information = call_in_float64(fisher, w)
    model = KnownTruth(checked(Truth(w, information, information)))
    start, source = (
        np.zeros_like(w) if init is None else init,
        IndependentDraws(Partial(sample_block)),
    )
    return assemble(name, start, loss, source, model, fisher=fisher, first_guess=first_guess)
