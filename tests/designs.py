"""The reference designs: d = 10, Σ geometric from 1 to 0.1, w* = ones, w₀ = 0."""

import numpy as np

import onepass_jax as op

SPECTRUM = np.geomspace(1, 0.1, 10)
A = op.problems.gaussian_regression(SPECTRUM)
A_HET = op.problems.gaussian_regression(SPECTRUM, noise_std=0, noise_slope=np.eye(10)[-1] * 10**0.5)
A_LOG = op.problems.logistic_regression(SPECTRUM)
SMALL = op.problems.gaussian_regression([1.0, 0.5])


def schedule_x(power=2 / 3):
    return op.gains.annealed(0.25, convexity=0.1, power=power)


def assert_ratio(method, expected, stderr=0.0, *, limit=None):
    """Within 4 combined standard errors, which must be small enough to notice 20%."""
    limit = limit or method.limit
    tolerance = 4 * np.hypot(method.stderr / limit, stderr)
    assert abs(method.measured / limit - expected) < tolerance < 0.16 * expected
