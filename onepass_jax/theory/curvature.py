"""H of any smooth loss, checked against differences, and what follows from it."""

from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError
from onepass_jax.theory.derivatives import Loss, automatic_hessian, count_rows, gradient_covariance
from onepass_jax.theory.flaws import MOST_PROBED, find_flaws
from onepass_jax.theory.gradients import Gradients
from onepass_jax.theory.limits import sandwich

_MOST_NUMBERS = 2**21  # in the gradients that are compared


def hessian(loss: Loss, params: Any, examples: Any) -> np.ndarray:
    r"""The mean over the examples of :math:`\nabla^2 \ell`: H, if `params` is the optimum.

    It is computed in float64 even in JAX's float32 mode, though constants and loops inside the loss
    keep the mode's precision. Automatic differentiation misses a corner of the loss, and whatever
    `stop_gradient` hides. So a loss is refused if differences of its gradients show either.

    Args:
        loss: `loss(params, example)`, a scalar.
        params: Any pytree. The matrix follows the order of `jax.flatten_util.ravel_pytree`.
        examples: A pytree of arrays with an example in each row.

    Examples:
        >>> hessian(lambda w, x: (w * x) ** 2 / 2, 0.0, np.array([1.0, 3.0]))
        array([[5.]])
    """
    found, whole = automatic_hessian(loss, params, examples), Gradients(loss, params, examples)
    most = min(MOST_PROBED, _MOST_NUMBERS // len(found))
    point = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)], dtype=np.float64)
    flaws = find_flaws(whole.only(slice(None, None, -(-whole.rows // most))), point)
    if flaws.spoil_hessian:
        cause = "The loss has a corner" if flaws.corner else "A stop_gradient hides a slope"
        raise InputError(
            f"{cause}, which JAX's second derivative misses, so that is not H. Take the `hessian` "
            "of op.problems.from_data(...) or of an op.Problem, which measures it by differences."
        )
    return found


def effective_examples(loss: Loss, params: Any, examples: Any, *, groups: ArrayLike) -> np.ndarray:
    """For each parameter, how many independent examples would estimate it as well as these do.

    That is n times its variance if the examples were independent, over its cluster-robust
    variance. It exceeds n where the errors within a group cancel. `params` must be the optimum,
    and the arguments are those of `gradient_covariance`.

    Examples:
        >>> x = np.array([1.0, 1.0, 5.0, 5.0])  # two values, each seen twice
        >>> effective_examples(lambda w, x: (w - x) ** 2 / 2, 3.0, x, groups=list("aabb"))
        array([2.])
    """
    h = hessian(loss, params, examples)
    independent, robust = (
        np.diag(sandwich(h, gradient_covariance(loss, params, examples, groups=ids)))
        for ids in (None, groups)
    )
    if not (robust > 0).all():
        raise InputError(
            f"Parameter {np.argmin(robust)} does not vary from group to group, so there is no "
            "variance to compare. Check the ids, and leave out parameters that fit one group."
        )
    return count_rows(examples) * independent / robust
