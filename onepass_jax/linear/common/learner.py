"""What every method of `fit` implements."""

import abc
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows
from onepass_jax.linear.settings import Settings

State = TypeVar("State")
Observer = Callable[[np.ndarray, float], None]  # is shown θ and its cost
HEAD_ROWS = 1000  # that a learner adapts itself to; the talks search for a gain on as many
LARGE_GAP = 0.005  # the share of the cost by which a fit may miss the optimum's with no warning
TOO_LARGE = "X or y has values so large that their squares overflow. Rescale them."


def first_intercept(loss: Loss, rows: Rows, least_mean: float) -> float:
    """Where an intercept starts, so that the first scores are of the size that y asks for."""
    score = loss.scalar.first_score(float(np.average(rows.y, weights=rows.weights)), least_mean)
    if rows.offset is None:
        return score
    return score - loss.scalar.typical_score(rows.offset, rows.weights)


class Outcome(NamedTuple):
    """How a pass went."""

    theta: np.ndarray  # (1 + features, outputs): the intercepts, then the coefficients
    rule: str
    progressive_loss: float | None = None
    warnings: tuple[str, ...] = ()
    eta0: float | None = None
    gap: float | None = None  # as `LinearModel.gap`
    wants_more: bool = False  # whether more passes over the same rows may lift its warnings
    price: float = 0.0  # what the default penalty adds to the mean loss


class Learner(abc.ABC, Generic[State]):
    """Learns from passes over rows: `begin_pass`, `learn` any number of times, then `end_pass`.

    How the rows are cut into calls changes nothing but rounding, and their width may vary. Between
    any two calls, `state` is all there is: a learner built from a copy of it carries on alike.
    Rows may hold NaN or infinity. A learner then raises `DivergenceError`, and its caller looks
    for the cause.
    """

    state_type: ClassVar[type]  # a record, as `serialiser` takes it
    options: ClassVar[tuple[str, ...]] = ()  # the optional settings that it reads
    holds_rows: ClassVar[bool] = False  # whether it keeps all rows, and so needs and allows no more
    takes_prior: ClassVar[bool] = True  # whether it can penalise each weight in its own unit
    most_weights: ClassVar[int] = 4096  # for a full matrix, which then takes 128 MiB

    def __init__(self, settings: Settings, loss: Loss, state: State) -> None:
        self.settings, self.loss, self.state = settings, loss, state

    @classmethod
    @abc.abstractmethod
    def feature_bytes(cls, settings: Settings, outputs: int, epochs: int) -> int:
        """The most memory that a fit takes for each feature. Tests hold it to the measured peak."""

    @classmethod
    @abc.abstractmethod
    def start(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        """A new learner, adapted to the first `HEAD_ROWS` rows. It has yet to learn from them."""

    @abc.abstractmethod
    def begin_pass(self, *, repeat: bool) -> None:
        """`repeat` says that the rows will be those of the last pass, in any order."""

    @abc.abstractmethod
    def learn(self, rows: Rows) -> None:
        """Learn from the next rows, of which there is at least one."""

    @abc.abstractmethod
    def end_pass(self, observe: Observer) -> Outcome:
        """Finish the pass. A batch solver calls `observe` after each of its iterations."""

    def forget(self, share: float, span: int) -> None:
        """For `half_life`: multiply the weight of every row so far by `share`.

        The next call comes after `span` more rows, and the estimate must keep up with them.
        """
        raise NotImplementedError

    def current_theta(self) -> np.ndarray | None:
        """The estimate from the rows so far, as in `Outcome`, or None if it has no cheap one.

        It is not audited, and the state is left alone. Columns that the learner has yet to meet
        may be missing.
        """
        return None
