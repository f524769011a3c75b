"""A sweep: a method for each combination of some hyperparameters."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping

import numpy as np
import optax

from onepass_jax.core.errors import InputError, check_length
from onepass_jax.methods.method import Factory, Method

_MOST_SETTINGS = 10_000
_FEWER_SETTINGS = "Sweep a coarser grid, or search with op.tune."


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What `sweep` returns: a factory of methods, and each setting of its hyperparameters.

    If only the batch size is swept, one method may stand in place of the factory.
    """

    factory: Factory | optax.GradientTransformation | Method | str
    settings: tuple[Mapping[str, float], ...]


def sweep(
    factory: Factory | optax.GradientTransformation | Method | str,
    /,
    **values: Iterable[float],
) -> Sweep:
    """A method for each combination of some numeric hyperparameters.

    Give it to `study` or `forecast` in place of a transform. The results are named as in
    `"asgd[learning_rate=0.1]"`, and each hyperparameter is a column of `to_pandas()`.

    Independent examples are drawn in blocks of up to 200 for each run, and fewer if an example has
    over 81 numbers. Batch sizes that divide the block, such as 1, 2, 4, 5, 8, 10, 20, 25, 40, 50,
    100 and 200, see the same examples in the same order. Others see other examples, so comparisons
    with them are less precise.

    Args:
        factory: Takes the hyperparameters by name, and returns a transform or a `Method`. If it
            takes traced numbers, all settings share one compilation; if not, each has its own.
            To sweep only `batch_size`, a transform, a `Method` or a standard name will do.
        **values: The values of each hyperparameter. `batch_size` sets the method's batches. A
            factory with an argument of that name gets it too, and may return a `Method` with
            another. There may be up to 10,000 combinations.

    Examples:
        >>> import jax, onepass_jax as op
        >>> methods = {"asgd": sweep(op.asgd, learning_rate=[0.1, 0.3])}
        >>> list(op.study(op.problems.gaussian_mean(), methods, steps=50, key=jax.random.key(0)))
        ['asgd[learning_rate=0.1]', 'asgd[learning_rate=0.3]']
    """
    if not values:
        raise InputError("sweep needs a hyperparameter, as in sweep(op.asgd, learning_rate=[0.1]).")
    if not callable(factory) and set(values) != {"batch_size"}:
        raise InputError(
            f"sweep needs a function that makes a method from {', '.join(values)}, as in "
            f"sweep(op.asgd, learning_rate=[0.1]), but got a {type(factory).__name__}."
        )
    grid = {name: _numbers(name, column) for name, column in values.items()}
    if (count := math.prod(map(len, grid.values()))) > _MOST_SETTINGS:
        raise InputError(
            f"A sweep has at most {_MOST_SETTINGS:,} settings, not {count:,}. {_FEWER_SETTINGS}"
        )
    combinations = itertools.product(*grid.values())
    return Sweep(factory, tuple(dict(zip(grid, row, strict=True)) for row in combinations))


def _numbers(name: str, column: Iterable[float] | float) -> list[float]:
    given = column if isinstance(column, Iterable) else [column]
    # Through one array, so that [0, 0.5] is all floats and compiles once.
    array = np.asarray(check_length(f"The sweep's {name}", given, _MOST_SETTINGS, _FEWER_SETTINGS))
    found = array.tolist()
    is_numeric = array.ndim == 1 and all(isinstance(x, numbers.Real) for x in found)
    if not (found and is_numeric and np.isfinite(array).all() and len(set(found)) == len(found)):
        raise InputError(
            f"sweep needs a list of different, finite numbers for {name}, but got {column!r}. "
            "For anything else, give the study one method for each value."
        )
    return found
