"""The standard methods, with gains, starts and horizons worked out from the problem.

docs/studies.md lists the rules. They use H, G and w*, which no learner has: a study asks what a
method can reach, and `op.fit` is there to learn without them.
"""

import weakref

from onepass_jax.core.errors import InputError
from onepass_jax.methods.standard.diagonal import DiagonalMethods
from onepass_jax.methods.standard.irregular import IrregularMethods, without_newton
from onepass_jax.methods.standard.regular import NAMES, Standard, StandardMethods
from onepass_jax.problems import Problem

__all__ = ["NAMES", "Standard", "standard_methods", "without_newton"]

_REMEMBERED: weakref.WeakKeyDictionary[Problem, dict[tuple[int, bool], StandardMethods]] = (
    weakref.WeakKeyDictionary()
)


def standard_methods(problem: Problem, batch_size: int, diagonal: bool = False) -> StandardMethods:
    """Remembered, so that a repeated study gets the same transforms and compiles nothing.

    With `diagonal`, nothing d × d is made, and only `"sgd"` and `"asgd"` are to be had.
    """
    if diagonal and problem.model.diagonals is None:
        raise InputError(
            f"The standard methods take their gains from H and G, which for {problem.size:,} "
            'parameters are not formed. Give your own, such as {"asgd": op.asgd(0.01)}, and steps.'
        )
    known, proxy = _REMEMBERED.setdefault(problem, {}), weakref.proxy(problem)
    if (batch_size, diagonal) not in known:
        found: StandardMethods
        if diagonal and problem.model.gaussian:
            found = DiagonalMethods(proxy, batch_size)
        elif diagonal or without_newton(problem):
            found = IrregularMethods(proxy, batch_size, diagonal)
        else:
            found = StandardMethods(proxy, batch_size)
        known[batch_size, diagonal] = found
    return known[batch_size, diagonal]
