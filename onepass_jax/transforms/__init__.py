"""Optax transforms and gain schedules. The top level of the package exports them."""

from onepass_jax.transforms import gains

__all__ = ["gains"]
