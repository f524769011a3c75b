"""Confidence intervals from one pass: wrappers for an optax transform, and their read-outs."""

from onepass_jax.inference.bootstrap import bootstrap
from onepass_jax.inference.intervals import Interval, conf_int, covariance
from onepass_jax.inference.path_statistics import batch_means, random_scaling
from onepass_jax.inference.plug_in import plug_in

__all__ = [
    "Interval",
    "batch_means",
    "bootstrap",
    "conf_int",
    "covariance",
    "plug_in",
    "random_scaling",
]
