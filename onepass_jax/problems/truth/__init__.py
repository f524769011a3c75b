"""Finds w*, H and G where they are not given. `population` is the place to start."""

from onepass_jax.problems.truth.values import Given, Truth

__all__ = ["Given", "Truth"]
