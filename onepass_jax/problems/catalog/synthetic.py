"""Means and regressions with Gaussian inputs, whose w*, H and G are known in closed form."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy
import scipy.special
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError, check_choice, check_count
from onepass_jax.core.matrices import square_matrix
from onepass_jax.core.numbers import check_number
from onepass_jax.problems.models.base import KnownTruth
from onepass_jax.problems.models.gaussian import GaussianInputs, GaussianMean
from onepass_jax.problems.models.linear_loss import linear_curvature, linear_loss, outputs_loss
from onepass_jax.problems.models.outputs import GaussianOutputs
from onepass_jax.problems.models.quantile import QuantileCorner
from onepass_jax.problems.parameters import matrix, vector
from onepass_jax.problems.problem import Problem, assemble
from onepass_jax.problems.sources.kinds import IndependentDraws
from onepass_jax.problems.sources.sampling import fast_key, normal
from onepass_jax.problems.truth import Truth
from onepass_jax.theory.derivatives import require_room_for_matrices
from onepass_jax.theory.limits import positive_diagonal

Eigenvectors = ArrayLike | Literal["random"] | None


def gaussian_mean(
    mean: ArrayLike = 1.0, *, noise_std: ArrayLike = 1.0, init: ArrayLike = 0.0
) -> Problem:
    r"""Estimate the mean of :math:`x \sim N(m, \sigma^2)` with the loss :math:`|w - x|^2/2`.

    H = I and G = diag(σ²). The gain 1/t gives the sample mean.

    Args:
        mean: m, a number or a vector. The parameters are a vector in either case.
        noise_std: σ, one number or one for each coordinate.
        init: w₀.

    Examples:
        >>> gaussian_mean([1.0, 2.0], noise_std=3.0).efficient_covariance
        array([[9., 0.],
               [0., 9.]])
    """
    size = max(np.size(mean), np.size(noise_std))
    optimum, std = vector("mean", mean, size), _noise("noise_std", noise_std, size)
    start, source = (
        vector("init", init, size),
        IndependentDraws(Partial(_sample_mean, optimum, std)),
    )
    return assemble("Gaussian mean", start, squared_distance, source, GaussianMean(optimum, std))


def gaussian_regression(
    eigenvalues: ArrayLike,
    *,
    eigenvectors: Eigenvectors = None,
    outputs: int | None = None,
    noise_std: float = 1.0,
    noise_slope: ArrayLike | None = None,
    optimum: ArrayLike = 1.0,
    init: ArrayLike = 0.0,
) -> Problem:
    r"""Least squares, :math:`(w \cdot x - y)^2/2`, with x ~ N(0, Σ) and y = w*·x + noise.

    H = Σ. With Gaussian noise of variance σ² + (v·x)², G = (σ² + v'Σv)Σ + 2Σvv'Σ.

    For a covariance matrix M, pass `h, Q = np.linalg.eigh(M)` as `eigenvalues=h, eigenvectors=Q`.

    Args:
        eigenvalues: Of Σ. Their number is the dimension.
        eigenvectors: Of Σ, as the columns of an orthogonal matrix; or `"random"`, for one that
            is the same at every call. The default is the axes, which flatters methods that scale
            each parameter by itself.
        outputs: k, for a d × k matrix of parameters, which Muon and Shampoo treat as one. The
            loss is summed over k targets, each with noise of its own, so H = Σ ⊗ I. `optimum`
            and `init` are then numbers or d × k matrices.
        noise_std: σ.
        noise_slope: v, which makes the noise heteroscedastic, so that G is no multiple of H.
        optimum: w*.
        init: w₀.

    Examples:
        >>> problem = gaussian_regression([1.0, 0.5, 0.1])
        >>> round(float(np.trace(problem.efficient_covariance)), 6)  # σ² tr H⁻¹
        13.0
        >>> gaussian_regression([1.0, 0.5, 0.1], outputs=2).optimum.shape
        (3, 2)
    """
    h = _input_variances(eigenvalues)
    size, std = len(h), _noise("noise_std", noise_std, 1)[0]
    slope = None if noise_slope is None else vector("noise_slope", noise_slope, size)
    basis = _basis(size, eigenvectors)
    if outputs is not None:
        shape = size, check_count("outputs", outputs)
        w, start = matrix("optimum", optimum, shape), matrix("init", init, shape)
        first = GaussianInputs(w[:, 0], h, basis, std, slope)
        source = IndependentDraws(Partial(_sample_outputs, first.root, w, std, slope))
        loss = outputs_loss("squared")
        return assemble("Gaussian regression", start, loss, source, GaussianOutputs(first, w))
    w, start = vector("optimum", optimum, size), vector("init", init, size)
    model = GaussianInputs(w, h, basis, std, slope)
    source = IndependentDraws(Partial(sample_regression, model.root, w, std, slope))
    return assemble("Gaussian regression", start, linear_loss("squared"), source, model)


def logistic_regression(
    eigenvalues: ArrayLike,
    *,
    eigenvectors: Eigenvectors = None,
    optimum: ArrayLike = 1.0,
    init: ArrayLike = 0.0,
) -> Problem:
    r"""The log loss, with x ~ N(0, Σ) and a label of +1 with probability p = 1/(1 + exp(−w*·x)).

    The model is right, so G = H = E[p(1 − p)xx'], which reduces to two integrals in one
    dimension. The arguments are those of `gaussian_regression`.

    Examples:
        >>> logistic_regression([2.0], optimum=0.0).hessian.round(6)  # p = ½ everywhere
        array([[0.5]])
    """
    root, sigma = _input_covariance(_input_variances(eigenvalues), eigenvectors)
    require_room_for_matrices(len(sigma))
    w, sigma = vector("optimum", optimum, len(sigma)), np.diag(sigma) if sigma.ndim == 1 else sigma
    spread = np.sqrt(w @ sigma @ w)

    def moment(power: int) -> float:
        def integrand(z: float) -> float:
            p = scipy.special.expit(spread * z)
            return z**power * p * (1 - p) * np.exp(-(z**2) / 2) * np.sqrt(2 / np.pi)

        return scipy.integrate.quad(integrand, 0, 40 / max(spread, 4), epsabs=0)[0]

    along = sigma @ w / (spread or 1)
    h = moment(0) * sigma + (moment(2) - moment(0)) * np.outer(along, along)
    start, source = (
        vector("init", init, len(h)),
        IndependentDraws(Partial(_sample_logistic, root, w)),
    )
    model = KnownTruth(Truth(w, h, h), linear_curvature("log"))
    return assemble("logistic regression", start, linear_loss("log"), source, model)


def quantile_regression(
    eigenvalues: ArrayLike,
    *,
    quantile: float = 0.5,
    eigenvectors: Eigenvectors = None,
    noise_std: float = 1.0,
    optimum: ArrayLike = 1.0,
    init: ArrayLike = 0.0,
) -> Problem:
    r"""The pinball loss :math:`\max(\tau r, (\tau - 1) r)` of the residual r = y − w·x.

    The inputs are N(0, Σ), and the noise is Gaussian, shifted so that w*·x is the τ-quantile of y.
    With f its density at 0, H = fΣ and G = τ(1 − τ)Σ (Koenker and Bassett, 1978). `quantile` is τ,
    and the other arguments are those of `gaussian_regression`.

    Examples:
        >>> round(quantile_regression([1.0]).efficient_limit, 4)  # π/2, as for a median
        1.5708

    References:
        [Koenker and Bassett (1978)](https://doi.org/10.2307/1913643).
    """
    tau, std = check_number("quantile", quantile), check_number("noise_std", noise_std, above=0)
    if not 0 < tau < 1:
        raise InputError(f"quantile must be between 0 and 1, but is {tau}.")
    h, z = _input_variances(eigenvalues), float(scipy.special.ndtri(tau))
    root, sigma = _input_covariance(h, eigenvectors)
    w, start = vector("optimum", optimum, len(h)), vector("init", init, len(h))
    source = IndependentDraws(Partial(_sample_shifted, root, w, std, -std * z))
    model = QuantileCorner(w, sigma, tau, std)
    return assemble("quantile regression", start, Partial(_pinball, tau), source, model)


def _noise(name: str, std: ArrayLike, size: int) -> np.ndarray:
    checked = vector(name, std, size)
    if (checked < 0).any():
        raise InputError(f"{name} must be at least 0, but is {checked}.")
    return checked


def _input_variances(eigenvalues: ArrayLike) -> np.ndarray:
    if np.ndim(eigenvalues) > 1:
        raise InputError(
            "eigenvalues must be a list of numbers. For a matrix M, take h, Q = np.linalg.eigh(M), "
            "and pass eigenvalues=h, eigenvectors=Q."
        )
    return positive_diagonal("The Hessian H, with these eigenvalues,", eigenvalues).copy()


def _input_covariance(h: np.ndarray, eigenvectors: Eigenvectors) -> tuple[np.ndarray, np.ndarray]:
    """R with RR' = Σ, and Σ. Both are given by their diagonals if the inputs lie along the axes."""
    if (q := _basis(len(h), eigenvectors)) is None:
        return np.sqrt(h), h
    root = q * np.sqrt(h)
    return root, root @ root.T


def _basis(size: int, eigenvectors: Eigenvectors) -> np.ndarray | None:
    if eigenvectors is None:
        return None
    require_room_for_matrices(size)
    if isinstance(eigenvectors, str):
        check_choice("eigenvectors", eigenvectors, ["random"])
        # NumPy's legacy generator is frozen, so checkpoints outlive an upgrade.
        q, r = np.linalg.qr(np.random.RandomState(0).standard_normal((size, size)))
        q *= np.sign(np.diag(r))
    else:
        q = square_matrix("eigenvectors", eigenvectors, size).copy()
        if np.abs(q.T @ q - np.eye(size)).max() > 1e-4:
            raise InputError(
                "The columns of eigenvectors must be orthogonal and of length 1, as those of "
                "np.linalg.eigh(M)[1] or np.linalg.qr(M)[0] are."
            )
    return q


def squared_distance(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.sum((w - x) ** 2) / 2


def _column(values: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    return jnp.reshape(jnp.asarray(values), (-1,) + (1,) * len(shape))


def _pinball(quantile: float, w: jax.Array, example: tuple[jax.Array, jax.Array]) -> jax.Array:
    residual = example[1] - jnp.sum(w * example[0])
    return jnp.where(residual > 0, quantile, quantile - 1) * residual


def _scaled(root: jax.Array, numbers: jax.Array) -> jax.Array:
    """By a matrix, or by its diagonal."""
    if np.ndim(root) == 1:
        return _column(root, numbers.shape[1:]) * numbers
    return jnp.tensordot(root, numbers, 1, precision="highest")


def _gaussian_inputs(std: jax.Array, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _scaled(std, normal(key, (len(std), *shape)))


def _sample_mean(
    mean: jax.Array, std: jax.Array, key: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    return _column(mean, shape) + _gaussian_inputs(std, key, shape)


def sample_regression(
    std: jax.Array,
    w: jax.Array,
    noise_std: jax.Array,
    slope: jax.Array | None,
    key: jax.Array,
    shape: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    numbers = normal(key, (len(std) + 1, *shape))
    x = _scaled(std, numbers[1:])
    if slope is not None:
        noise_std = jnp.hypot(noise_std, jnp.sum(_column(slope, shape) * x, axis=0))
    return x, jnp.sum(_column(w, shape) * x, axis=0) + noise_std * numbers[0]


def _sample_outputs(
    std: jax.Array,
    w: jax.Array,
    noise_std: jax.Array,
    slope: jax.Array | None,
    key: jax.Array,
    shape: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    numbers = normal(key, (sum(w.shape), *shape))
    x = _scaled(std, numbers[: len(w)])
    if slope is not None:
        noise_std = jnp.hypot(noise_std, jnp.sum(_column(slope, shape) * x, axis=0))
    return x, _scaled(w.T, x) + noise_std * numbers[len(w) :]


def _sample_shifted(
    std: jax.Array,
    w: jax.Array,
    noise_std: jax.Array,
    shift: jax.Array,
    key: jax.Array,
    shape: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    x, y = sample_regression(std, w, noise_std, None, key, shape)
    return x, y + shift


def _sample_logistic(
    std: jax.Array, w: jax.Array, key: jax.Array, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    input_key, label_key = jax.random.split(key)
    x = _gaussian_inputs(std, input_key, shape)
    chance = jax.nn.sigmoid(jnp.sum(_column(w, shape) * x, axis=0))
    positive = jax.random.bernoulli(fast_key(label_key), chance)
    return x, jnp.where(positive, 1, -1).astype(x.dtype)
