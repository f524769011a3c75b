"""Compiles the small functions of a forecast, for calls from the host and from traced code."""

from collections.abc import Callable

import jax
import numpy as np

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.compiling import jitted_briefly

# A forecast calls each function a few hundred times, so on short vectors, optimising it would take
# longer than all the calls together.
_FEW_NUMBERS = 1000


class Compiled:
    """`jax.jit`, whose results are NumPy's arrays unless an argument is traced.

    Args:
        function: A pure function.
        numbers: About how long the vectors are that it computes on.
    """

    def __init__(self, function: Callable[..., PyTree], numbers: int = 1) -> None:
        self._traced = jax.jit(function)
        self._on_host = jitted_briefly(function, optimised=numbers > _FEW_NUMBERS)

    def __call__(self, *arguments: PyTree) -> PyTree:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            return self._traced(*arguments)
        return jax.tree.map(np.asarray, self._on_host(*arguments))
