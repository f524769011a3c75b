"""From H and G to predictions: limits and finite-time curves. Nothing here runs an optimiser.

H is the Hessian of the expected loss at its optimum w*, and G the covariance of one example's
gradient there. Results are NumPy arrays in float64.
"""

from onepass_jax.theory.curvature import effective_examples, hessian
from onepass_jax.theory.curves import Curve, batch_curve, sgd_curve
from onepass_jax.theory.dependence import correlation_inflation, shuffle_inflation
from onepass_jax.theory.derivatives import gradient_covariance
from onepass_jax.theory.limits import (
    SgdLimit,
    averaging_inflation,
    condition_number,
    constant_gain_inflation,
    cramer_rao,
    excess_risk,
    sandwich,
    sgd_bounds,
    sgd_limit,
)

__all__ = [
    "Curve",
    "SgdLimit",
    "averaging_inflation",
    "batch_curve",
    "condition_number",
    "constant_gain_inflation",
    "correlation_inflation",
    "cramer_rao",
    "effective_examples",
    "excess_risk",
    "gradient_covariance",
    "hessian",
    "sandwich",
    "sgd_bounds",
    "sgd_curve",
    "sgd_limit",
    "shuffle_inflation",
]
