"""Forecasts without their look ahead and their checks, for tests that need only a few steps."""

from onepass_jax.forecasts.dynamics import MethodTracer
from onepass_jax.methods.method import as_method


def dynamics_of(problem, method, batch_size=1):
    return MethodTracer(problem.snapshot()).dynamics(as_method(method), batch_size)
