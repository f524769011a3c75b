"""Names for the kinds of array that the library passes around."""

from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:  # a fit on the CPU kernels never loads JAX
    import jax

# For code that runs on both kinds, and gives back the kind that it got. It is checked for each.
Array = TypeVar("Array", np.ndarray, "jax.Array")
Real = TypeVar("Real", float, "jax.Array")  # a number in Python or in a kernel, or JAX's

PyTree: TypeAlias = Any  # JAX takes any nest of containers, and so no narrower type is true
# A tracer, where it goes through code that is written once for NumPy's arrays and for JAX's, and is
# annotated with NumPy's. The two types have nothing in common to name.
Traced: TypeAlias = Any
Carry = TypeVar("Carry")  # a pytree that a loop gives back in the same form


class Sparse(Protocol):
    """What the learners use of a SciPy array or matrix in CSR form. SciPy declares no types."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]
    dtype: np.dtype
    size: int
    nnz: int
    has_canonical_format: bool

    def __ne__(self, other: object) -> Self: ...  # type: ignore[override]
    def __getitem__(self, which: object) -> Self: ...
    def copy(self) -> Self: ...
    def resize(self, shape: tuple[int, int]) -> None: ...
    def sum(self, axis: int | None = None) -> np.ndarray: ...
    def toarray(self) -> np.ndarray: ...


Matrix: TypeAlias = np.ndarray | Sparse  # rows of features
Index: TypeAlias = int | np.integer  # in a kernel, often unsigned, which needs no test for a sign
Engine = Literal["auto", "numba", "jax"]  # what computes with them: kernels, or JAX


def namespace(array: object) -> ModuleType:
    """`jax.numpy` for JAX arrays and tracers, else `numpy`, without importing JAX."""
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else np
