"""The models behind scaling laws: a power-law spectrum of any size, and random features."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError, check_count
from onepass_jax.core.memory import require_memory
from onepass_jax.core.numbers import check_number
from onepass_jax.problems.catalog.synthetic import sample_regression
from onepass_jax.problems.models.gaussian import GaussianInputs
from onepass_jax.problems.models.linear_loss import linear_loss
from onepass_jax.problems.models.power_law import PowerLaw
from onepass_jax.problems.problem import Problem, assemble
from onepass_jax.problems.sources.kinds import IndependentDraws

_LARGEST_DIMENSION = 10**12
_SMALLEST_POWER = 1e-100  # of dim; a forecast multiplies three such numbers in float64
_WORST_CONDITION = 1e24  # of H: the square of what a singular value decomposition resolves
_MOST_DECOMPOSITION_WORK = 2e12  # multiplications: some minutes


def power_law(dim: int, *, capacity: float, source: float, noise_std: float = 1.0) -> Problem:
    r"""Gaussian least squares whose spectrum and whose optimum fall as powers, from a start at 0.

    For j = 1, ..., `dim`, :math:`h_j = j^{-capacity}` and
    :math:`h_j w_j^{*2} = j^{-(1 + source \cdot capacity)}`. It holds no array of `dim` numbers
    until a study needs one, so a linear optimiser is forecast at any size.

    Args:
        dim: The number of parameters, up to 10¹².
        capacity: The larger, the fewer directions matter. Above 1, tr H stays bounded.
        source: The larger, the more of the optimum lies along the first directions.
        noise_std: Of the labels.

    Examples:
        >>> import optax, onepass_jax as op
        >>> problem = power_law(10**9, capacity=2.0, source=1.0)
        >>> print(f"{op.forecast(problem, optax.sgd(0.1), steps=[10**6]).excess_risk[0]:.4f}")
        0.0483
    """
    dim = check_count("dim", dim)
    if dim > _LARGEST_DIMENSION:
        raise InputError(f"dim must be at most {_LARGEST_DIMENSION:,}, but is {dim:,}.")
    capacity = check_number("capacity", capacity, at_least=0)
    source, std = (
        check_number("source", source, above=0),
        check_number("noise_std", noise_std, at_least=0),
    )
    if float(dim) ** -capacity < _SMALLEST_POWER:
        raise InputError(
            f"The least eigenvalue, dim^−capacity, is below {_SMALLEST_POWER:g}, which float64 "
            "cannot compute with. Lower dim: directions so flat are never learned."
        )
    model, start = PowerLaw(dim, capacity, source, std), np.broadcast_to(0.0, dim)
    draws = _PowerLawDraws(Partial(_sampler(dim), capacity, source, std), dim)
    return assemble("power law", start, linear_loss("squared"), draws, model)


def random_features(
    dim: int, *, alpha: float, beta: float, latent_dim: int, key: jax.Array
) -> Problem:
    r"""Power-law random features: least squares on a random projection of a larger input.

    For j = 1, ..., `latent_dim`, :math:`x_j \sim N(0, j^{-2\alpha})` and
    :math:`y = \sum_j j^{-\beta} x_j`. The features are W'x, for a fixed W with N(0, 1/dim) entries.
    What they cannot explain of y acts as Gaussian noise, and examples are drawn in that form. The
    excess risk is above that of the best w, which is `problem.model.noise_std**2 / 2`.

    Args:
        dim: The number of features.
        alpha: α.
        beta: β.
        latent_dim: At least `dim`. Making the problem takes `latent_dim`·`dim`² multiplications.
        key: A JAX random key, for W.

    Examples:
        >>> problem = random_features(20, alpha=1.0, beta=0.5, latent_dim=80, key=jax.random.key(0))
        >>> problem.hessian.shape
        (20, 20)

    References:
        [Paquette et al. (2024)](https://arxiv.org/abs/2405.15074).
    """
    dim = check_count("dim", dim)
    latent_dim = check_count("latent_dim", latent_dim, minimum=dim)
    alpha, beta = check_number("alpha", alpha, at_least=0), check_number("beta", beta)
    what, remedy = (
        f"A projection from {latent_dim:,} inputs to {dim:,}",
        "Lower both, or use power_law.",
    )
    require_memory(8 * dim * (4 * latent_dim + 6 * dim), what, remedy)
    if 4.0 * latent_dim * dim**2 > _MOST_DECOMPOSITION_WORK:
        raise InputError(f"{what} would take too long to decompose. {remedy}")
    try:
        normal = jax.random.normal(key, (latent_dim, dim), jnp.float32)  # the same in either mode
    except TypeError as error:
        raise InputError(
            f"key must be a JAX key, as jax.random.key(0) is, but is {key!r}."
        ) from error
    j = np.arange(1.0, latent_dim + 1)
    projection, target = (
        j[:, None] ** -alpha * np.asarray(normal) / np.sqrt(dim),
        j ** -(alpha + beta),
    )
    left, roots, right = np.linalg.svd(projection, full_matrices=False)
    if not roots[0] ** 2 < _WORST_CONDITION * roots[-1] ** 2:
        raise InputError("These features are collinear in float64. Lower alpha or dim.")
    explained = left.T @ target
    std = float(np.linalg.norm(target - left @ explained))
    model = GaussianInputs(right.T @ (explained / roots), roots**2, right.T, std)
    draws = IndependentDraws(Partial(sample_regression, model.root, model.weights, std, None))
    return assemble("random features", np.zeros(dim), linear_loss("squared"), draws, model)


@dataclasses.dataclass(frozen=True, eq=False)
class _PowerLawDraws(IndependentDraws):
    dim: int

    def example_shapes(self) -> PyTree:
        """They are stated, as a block of such examples may be too large even to trace."""
        dtype = jax.dtypes.canonicalize_dtype(float)
        return jax.ShapeDtypeStruct((self.dim,), dtype), jax.ShapeDtypeStruct((), dtype)


@functools.cache  # one function object for each size, so that problems share compilations
def _sampler(dim: int) -> Partial:
    def sample(
        capacity: float, source: float, std: float, key: jax.Array, shape: tuple[int, ...]
    ) -> PyTree:
        j = jnp.arange(1, dim + 1, dtype=float)
        optimum = j ** ((capacity - 1 - source * capacity) / 2)
        return sample_regression(j ** (-capacity / 2), optimum, jnp.asarray(std), None, key, shape)

    return Partial(sample)
