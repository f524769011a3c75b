"""Everything that a fit was asked for, checked once."""

import dataclasses
from collections.abc import Iterable
from typing import Literal, get_args

import numpy as np

from onepass_jax.core.arrays import Engine
from onepass_jax.core.errors import InputError, check_choice, check_count
from onepass_jax.core.losses import LOSSES, ScalarLoss, scalar_loss
from onepass_jax.core.numbers import check_number

MethodName = Literal["auto", "sgd", "asgd", "newton", "batch"]
SolverName = Literal["newton", "lbfgs", "conjugate-gradient", "gradient-descent"]
SOLVERS = get_args(SolverName)
_MOST_L2_VALUES = 100
FIXED_L2 = 1e-4  # with a `protocol`, whose gains need one; and the default of older checkpoints
_LEAST_HALF_LIFE = 10  # over the first thousand rows, weights then span 10³⁰


def listed_l2(l2: float | Iterable[float]) -> list[float]:
    """The distinct values to choose from, in rising order."""
    given = l2 if isinstance(l2, Iterable) and np.iterable(l2) and not isinstance(l2, str) else [l2]
    values = sorted({check_number("l2", value, at_least=0) for value in given})
    if not 1 <= len(values) <= _MOST_L2_VALUES:
        raise InputError(f"l2 lists {len(values)} values. Give from 1 to {_MOST_L2_VALUES}.")
    return values


def _columns_named(given: object) -> list[str | int]:
    columns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not columns:
        raise InputError("intervals_for is empty. Name a column, or leave it out.")
    return [
        str(x) if isinstance(x, str) else check_count("A place in intervals_for", x, minimum=0)
        for x in columns
    ]


@dataclasses.dataclass
class Settings:
    """See `fit`. The values are plain, so that they can be stored as JSON."""

    loss: str
    l2: float
    method: MethodName
    engine: Engine = "auto"
    fit_intercept: bool = True
    shuffle: bool = True
    seed: int = 0
    eta0: float | None = None
    power: float | None = None
    average_start: int | None = None
    intercept_gain: float | None = None
    protocol: Literal["bottou"] | None = None
    solver: SolverName | None = None
    intervals: Literal["plug-in"] | None = None
    has_offset: bool = False  # `fit` sets it from the first chunk
    frequency_weights: bool = False
    half_life: float | None = None
    variance_power: float | None = None
    huber_delta: float | None = None  # if it was not given, `fit` sets it from the first chunk
    l2_values: list[float] | None = None  # to choose from, until the end of the first pass
    intervals_for: list[str | int] | None = None
    default_penalty: bool = False  # whether `common/prior.py` stands in for l2, which is then 0

    @property
    def scalar_loss(self) -> ScalarLoss:
        return scalar_loss(
            self.loss, variance_power=self.variance_power, huber_delta=self.huber_delta
        )

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, LOSSES)
        if self.variance_power is not None:
            self.variance_power = check_number("variance_power", self.variance_power, at_least=1)
        if self.huber_delta is not None:
            self.huber_delta = check_number("huber_delta", self.huber_delta, above=0)
        _ = self.scalar_loss  # which refuses a parameter that is not the loss's
        check_choice("engine", self.engine, get_args(Engine))
        self.l2 = check_number("l2", self.l2, at_least=0)
        self.seed = check_count("seed", self.seed, minimum=0)
        self.fit_intercept, self.shuffle = bool(self.fit_intercept), bool(self.shuffle)
        if self.eta0 is not None:
            self.eta0 = check_number("eta0", self.eta0, above=0)
            if self.eta0 * (l2 := max(self.l2_values or [self.l2])) >= 1:
                raise InputError(
                    f"eta0 × l2 is {self.eta0 * l2:g}, but must be under 1, or a step would "
                    f"shrink the weights past zero. Choose eta0 below {1 / l2:g}."
                )
        if self.power is not None:
            self.power = check_number("power", self.power, at_least=0)
        if self.average_start is not None:
            self.average_start = check_count("average_start", self.average_start, minimum=0)
        if self.intercept_gain is not None:
            self.intercept_gain = check_number("intercept_gain", self.intercept_gain, at_least=0)
        if self.protocol is not None:
            check_choice("protocol", self.protocol, ("bottou",))
        if self.solver is not None:
            check_choice("solver", self.solver, SOLVERS)
        if self.intervals_for is not None:
            self.intervals_for = _columns_named(self.intervals_for)
            self.intervals = self.intervals or "plug-in"
        self.frequency_weights = bool(self.frequency_weights)
        if self.half_life is not None:
            self.half_life = check_number("half_life", self.half_life)
            if self.half_life < _LEAST_HALF_LIFE:
                raise InputError(
                    f"half_life counts rows, and must be at least {_LEAST_HALF_LIFE}, but is "
                    f"{self.half_life:g}. Multiply a number of days by the rows in a day."
                )
        if self.half_life is not None and self.intervals:
            raise InputError(
                "Intervals are for a truth that stands still, and half_life is for one that moves. "
                "Leave one out, or weigh the rows with sample_weight."
            )
        if self.intervals not in (None, "plug-in"):
            raise InputError(
                f'intervals must be "plug-in" or None, but is {self.intervals!r}. Random scaling, '
                "batch means and the bootstrap are in op.inference, for optax chains."
            )
