"""How many runs a verdict needs, which also decides how long a standard method can afford to be."""

import math

import numpy as np

from onepass_jax.methods.reference import trace

_RUNS_PER_TAU_SQUARED = 4000  # a 99% interval is then ±4%, well within a verdict's tolerance


def gaussian_spread(limit: np.ndarray) -> float:
    """τ: the sd of |u|² over its mean, for Gaussian errors of covariance S, or of its diagonal."""
    return math.sqrt(2 * np.sum(limit**2)) / trace(limit)


def runs_needed(tau: float) -> int:
    return math.ceil(_RUNS_PER_TAU_SQUARED * tau**2 - 1e-6)
