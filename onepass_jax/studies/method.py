"""A method: an optax transform, together with what theory predicts for it."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import optax
from numpy.typing import ArrayLike

from onepass_jax import theory
from onepass_jax.core.errors import InputError, check_length
from onepass_jax.problems import Problem
from onepass_jax.transforms import optimizers
from onepass_jax.transforms.arguments import check_range, require_transform

Claim = Literal["efficient"] | ArrayLike | theory.SgdLimit | None
Limit = Claim | Callable[[Problem], Claim]
ExactCurve = Callable[[Problem, np.ndarray, int], theory.Curve | None]

_MOST_SETTINGS = 10_000
_FEWER_SETTINGS = "Sweep a coarser grid, or search with op.tune."


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    r"""An optax transform with a claim for a study to judge: that its covariance tends to S/t.

    Or to S·t^−rate, or that it follows an exact curve. Here t counts examples.

    Attributes:
        transform: Any optax transform.
        limit: The claim. `"efficient"` is S = H⁻¹GH⁻¹. Otherwise give the matrix S, or just its
            trace, or a `theory.SgdLimit`, which brings its rate; or a function from the problem to
            any of these.
        rate: The claimed power of 1/t, if it is not 1; 0 claims a stationary error. With no
            `limit`, only the rate is claimed, and the constant is taken from the forecast.
        estimate: `estimate(state, params)` reads out what to measure. The default is the average
            if the transform keeps one, else the iterate.
        steps: This method's own horizon, in place of the study's.
        warm_start: Begin at a rough fit to this many first examples, not at the problem's `init`.
            They count towards t, while the transform's own counter starts after them.
        exact: `exact(problem, steps, batch_size)` gives the `theory.Curve` that the runs must
            follow, or None. It is judged even with no limit. `Method.sgd`
            and `Method.asgd` fill it in.
        batch_size: This method's own, in place of the study's.

    Examples:
        >>> import jax, onepass_jax as op
        >>> method = Method(op.sgd(op.gains.inverse_time()), limit="efficient", steps=400)
        >>> op.study(op.problems.gaussian_mean(), {"1/t": method}, key=jax.random.key(0)).passed
        True
    """

    transform: optax.GradientTransformation
    _: dataclasses.KW_ONLY
    limit: Limit = None
    estimate: Callable[[Any, Any], Any] | None = None
    steps: int | None = None
    warm_start: int = 0
    exact: ExactCurve | None = None
    rate: float | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_transform("A method", self.transform)
        if self.rate is not None:
            check_range("rate", self.rate, at_least=0)

    @classmethod
    def sgd(
        cls,
        learning_rate: optax.ScalarOrSchedule,
        *,
        matrix: ArrayLike | None = None,
        limit: Limit = None,
        rate: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
    ) -> "Method":
        """`op.sgd`, held against the exact curve on the problems that have one."""
        options: dict[str, Any] = {"learning_rate": learning_rate, "matrix": matrix}
        tx, exact = optimizers.sgd(**options), exact_sgd(**options)
        return cls(tx, limit=limit, rate=rate, steps=steps, exact=exact, batch_size=batch_size)

    @classmethod
    def asgd(
        cls,
        learning_rate: optax.ScalarOrSchedule,
        *,
        start: int = 0,
        decay: float = 0.0,
        matrix: ArrayLike | None = None,
        limit: Limit = None,
        rate: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
    ) -> "Method":
        """`op.asgd`, held against the exact curve on the problems that have one."""
        options: dict[str, Any] = {"learning_rate": learning_rate, "matrix": matrix}
        options |= {"start": start, "decay": decay}
        tx, exact = optimizers.asgd(**options), exact_sgd(**options)
        return cls(tx, limit=limit, rate=rate, steps=steps, exact=exact, batch_size=batch_size)


def exact_sgd(**options: Any) -> ExactCurve:
    """The exact curve of SGD with these arguments of `theory.sgd_curve`, where it holds."""

    def exact(problem: Problem, steps: np.ndarray, batch_size: int) -> theory.Curve | None:
        if problem.structure.inputs is None:
            return None
        is_diagonal = np.ndim(options.get("matrix", 1)) < 2
        diagonals = problem.structure.diagonals if is_diagonal else None
        return theory.sgd_curve(
            *(diagonals or (problem.hessian, problem.gradient_covariance)),
            problem.init - problem.optimum,
            steps=steps,
            batch_size=batch_size,
            random_inputs=problem.structure.inputs == "gaussian",
            **options,
        )

    return exact


def as_method(method: Any) -> Method:
    return method if isinstance(method, Method) else Method(method)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What `sweep` returns: a factory of methods, and each setting of its hyperparameters."""

    factory: Any  # or one method, if only the batch size is swept
    settings: tuple[Mapping[str, float], ...]


def sweep(
    factory: Callable[..., Any] | optax.GradientTransformation | Method | str,
    /,
    **values: Iterable[float],
) -> Sweep:
    """A method for each combination of some numeric hyperparameters.

    Give it to `study` in place of a transform. The results are named as in
    `"asgd[learning_rate=0.1]"`, and each hyperparameter is a column of `to_pandas()`.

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


def _numbers(name: str, column: Any) -> list[float]:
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
