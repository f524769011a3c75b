"""The standard methods, with gains, starts and horizons worked out from the problem.

They use H, G and w*, which no learner has: a study asks what a method can reach, and `op.fit` is
there to learn without them.

Let R² be the largest eigenvalue of H⁻¹E[H_z²], for one batch's Hessian H_z. The first gain η0 is
1/R² on least squares, and a quarter of that on other losses.

- `sgd` has the gain c/(t + t0), with c = 1/h_min, from η0. It claims its row of the gain table.
- `asgd` has η0(1 + η0·h_min·t)^−½, or ^−⅔ on other losses. Its average starts where bias and waste
  balance. It claims V.
- `newton` is online, with a damping that costs at most 1%. It claims V.
- `natural_gradient` uses the model's Fisher, if the problem has one, and claims its row of the gain
  table. For the log and Poisson losses it is `newton`.
- `batch` is the optimum of the same draws. It claims V.

They start from `init` on the synthetic regressions and means, and on linear models whose `init` is
near. Otherwise they start from a fit to the first max(100, 10d) examples. On the log and Poisson
losses, no step may move a score by more than 1. Each runs until the exact curve of the nearest
Gaussian problem is within 2% of the limit, for at least 10,000 examples, and for at most about a
minute of one core.

At a corner or with no loss, `sgd` and `asgd` begin at `init`, and hold their first gain until a far
start is forgotten.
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
