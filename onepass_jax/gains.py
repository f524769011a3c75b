"""Gain schedules η_t, for any optax `learning_rate`.

Optax counts steps from 0. In the formulas, t is that count plus 1: the number of the step being
taken.
"""

from onepass_jax.transforms.gains import annealed, constant, inverse_time, power_law

__all__ = ["annealed", "constant", "inverse_time", "power_law"]
