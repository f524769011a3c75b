"""A method: an optax transform, together with what theory predicts for it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import optax
from numpy.typing import ArrayLike

from onepass_jax import theory
from onepass_jax.core.errors import check_count
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten
from onepass_jax.transforms import optimizers
from onepass_jax.transforms.arguments import check_range, require_transform

Claim = Literal["efficient"] | ArrayLike | theory.SgdLimit | None
Limit = Claim | Callable[[Problem], Claim]
ExactCurve = Callable[[Problem, np.ndarray, int], theory.Curve | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    r"""An optax transform with a claim for a study to judge: that its covariance tends to S/t.

    Or to S·t^−rate, or that it follows an exact curve. Here t counts examples.

    A study passes these keywords to `update`: `value`, `grad`, `value_fn`, `grad_fn`, `obj_fn`,
    `batch_size`, `example` (the batch, on a leading axis) and, for linear models, `curvature` and
    `l2`. `dpsgd` is given the gradient of each example. Each run folds its number into every random
    key of the state. A key in a closure cannot be reached, so keep it in the state.

    What is measured, and what an interval is centred on, is the point that the optimiser offers:

    - `op.averaged` offers the mean of the iterates; around `lookahead`, that of the slow weights.
    - `lookahead` offers the slow weights, or an average kept inside it. It must wrap the whole
      chain.
    - `schedule_free` offers its evaluation point x, not the point y of the gradient.
    - `sam` offers what its optimiser does, at the last point that was not adversarial.
    - `partition` and `masked` offer, for each parameter, what its own optimiser does.
    - Any other offers the iterate.

    Where that is not clear, give `estimate`, or the method is refused. That is so for an average
    inside `schedule_free` or `mechanize`, an average around `sam` (unless `opaque_mode=True`), and
    `schedule_free` inside `lookahead`.

    Attributes:
        transform: Any optax transform.
        limit: The claim. `"efficient"` is S = H⁻¹GH⁻¹. Otherwise give the matrix S, or just its
            trace, or a `theory.SgdLimit`, which brings its rate; or a function from the problem to
            any of these.
        rate: The claimed power of 1/t, if it is not 1; 0 claims a stationary error. With no
            `limit`, only the rate is claimed, and the constant is taken from the forecast.
        estimate: `estimate(state, params)` reads out what to measure. The default is the average
            if the transform keeps one, else the iterate.
        steps: This method's own horizon, in place of the study's. A forecast takes it if it is
            given none.
        warm_start: Begin at a rough fit to this many first examples, not at the problem's `init`.
            They count towards t, while the transform's own counter starts after them.
        exact: `exact(problem, steps, batch_size)` gives the `theory.Curve` that the runs must
            follow, or None. It is judged even with no limit. `Method.sgd`
            and `Method.asgd` fill it in.
        batch_size: This method's own, in place of that of the study or the forecast.

    Examples:
        >>> import jax, onepass_jax as op
        >>> method = Method(op.sgd(op.gains.inverse_time()), limit="efficient", steps=400)
        >>> op.study(op.problems.gaussian_mean(), {"1/t": method}, key=jax.random.key(0)).passed
        True
    """

    transform: optax.GradientTransformation
    _: dataclasses.KW_ONLY
    limit: Limit = None
    estimate: Callable[[optax.OptState, optax.Params], optax.Params] | None = None
    steps: int | None = None
    warm_start: int = 0
    exact: ExactCurve | None = None
    rate: float | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_transform("A method", self.transform)
        if self.rate is not None:
            check_range("rate", self.rate, at_least=0)

    def batch_size_or(self, default: int) -> int:
        """Its own batch size, which goes before that of a study or a forecast."""
        return default if self.batch_size is None else check_count("batch_size", self.batch_size)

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
        asked = options | {"steps": steps, "batch_size": batch_size}
        return problem.model.sgd_curve(flatten(problem.init), asked)

    return exact


Factory = Callable[..., optax.GradientTransformation | Method]  # takes hyperparameters by name


def as_method(method: optax.GradientTransformation | Method) -> Method:
    return method if isinstance(method, Method) else Method(method)
