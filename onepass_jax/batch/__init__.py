"""Batch solvers, which record cost against time: the optimum to compare one pass with.

Each minimises a function `value_and_grad(w) -> (cost, gradient)` of a flat vector, in float64 on
the host. The function may be NumPy, Numba or `jax.jit(jax.value_and_grad(cost))`.
"""

from onepass_jax.batch.record import Iteration, Solution
from onepass_jax.batch.solvers import conjugate_gradient, gradient_descent, lbfgs, newton

__all__ = ["Iteration", "Solution", "conjugate_gradient", "gradient_descent", "lbfgs", "newton"]
