"""What a study estimates: a loss on one example, a way to draw examples, and w*, H and G."""

from onepass_jax.problems.catalog.datasets import from_data, randhie
from onepass_jax.problems.catalog.densities import (
    categorical_density,
    cauchy_density,
    gamma_density,
    gaussian_density,
    multivariate_gaussian_density,
    poisson_density,
)
from onepass_jax.problems.catalog.markov import autoregressive_mean, temporal_difference
from onepass_jax.problems.catalog.network import local_quadratic
from onepass_jax.problems.catalog.scaling import power_law, random_features
from onepass_jax.problems.catalog.synthetic import (
    gaussian_mean,
    gaussian_regression,
    logistic_regression,
    quantile_regression,
)
from onepass_jax.problems.problem import Problem

__all__ = [
    "Problem",
    "autoregressive_mean",
    "categorical_density",
    "cauchy_density",
    "from_data",
    "gamma_density",
    "gaussian_density",
    "gaussian_mean",
    "gaussian_regression",
    "local_quadratic",
    "logistic_regression",
    "multivariate_gaussian_density",
    "poisson_density",
    "power_law",
    "quantile_regression",
    "randhie",
    "random_features",
    "temporal_difference",
]
