"""`method="sgd"` and `"asgd"`: the talks' schedules, and their search for the first gain."""

import contextlib
import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, ClassVar, Self

import numpy as np

from onepass_jax.core.errors import DivergenceError
from onepass_jax.core.memory import in_pieces, reserve, touched
from onepass_jax.data.pipeline import prefetched
from onepass_jax.linear import lazy, products
from onepass_jax.linear.kernels import sgd as kernels
from onepass_jax.linear.kernels import sgd_classes, simd
from onepass_jax.linear.kernels.losses import NAMES
from onepass_jax.linear.kernels.schedule import STEP, STEPS_AT_ONCE, Schedule
from onepass_jax.linear.learner import (
    HEAD_ROWS,
    TOO_LARGE,
    Learner,
    Observer,
    Outcome,
    State,
    check_shapes,
)
from onepass_jax.linear.losses import Loss
from onepass_jax.linear.rows import Rows, csr_arrays, float_type, padded, read_only, used_columns
from onepass_jax.linear.settings import Settings

_NEVER = 2.0**62
_AVERAGE_DECAY = 2.0  # by default step t has weight about t² in the average, to forget the start
_POOR, _DIVERGED = 10.0, 1e4  # progressive loss, in multiples of that of w = 0


def search_gain(cost: Callable[[float], float], first: float) -> float:
    """Halve or double a pair of gains while `cost` improves, and return the smaller of the last."""
    low, low_cost, high_cost = first, cost(first), cost(2 * first)
    descending = not high_cost < low_cost
    for _ in range(200):
        if descending and (low_cost < high_cost or math.isinf(low_cost)):
            low, low_cost, high_cost = low / 2, cost(low / 2), low_cost
        elif not descending and high_cost < low_cost:
            low, low_cost, high_cost = 2 * low, high_cost, cost(4 * low)
        else:
            break
    return low


def _blank(head: Rows, loss: Loss, vectors: int) -> State:
    return {
        "table": touched(np.zeros((head.width, vectors, loss.outputs), float_type(head.X))),
        "bias": np.zeros((2, loss.outputs)),
        "tally": np.array([0.0, 1.0, 0.0, 1.0, 0.0]),
    }


def _readable(rows: Rows, dtype: Any) -> Generator[Rows, None, None]:
    """Dense rows as the kernel takes them: in place, or else copied a tile at a time."""
    if rows.X.flags.c_contiguous and rows.X.flags.aligned and rows.X.dtype == dtype:
        yield rows
    else:
        copies = (tile.with_matrix(tile.matrix(dtype)) for _, tile in rows.tiles())
        yield from prefetched(copies) if rows.size * rows.width > 2**20 else copies


def _numba_pass(state: State, loss: Loss, plan: Schedule, rows: Rows) -> bool:
    table, code, several = state["table"], NAMES.index(loss.name), loss.outputs > 1
    passes: Any = sgd_classes if several else kernels
    scratch = np.empty(STEPS_AT_ONCE, STEP), np.empty(loss.outputs if several else STEPS_AT_ONCE)
    rest = [state["bias"], state["tally"], *scratch]
    if rows.sparse:
        rest += [np.empty(math.prod(table.shape[1:]), table.dtype)] if several else []
        return passes.sparse_pass(*csr_arrays(rows.X), *rows[1:], code, plan, table, *rest)
    by_row = simd.zeros((*table.shape[1:], len(table)), table.dtype)
    by_row[..., : len(table)] = table.transpose(1, 2, 0)
    with contextlib.closing(_readable(rows, table.dtype)) as tiles:
        for tile in tiles:
            if not passes.dense_pass(read_only(tile.X), *tile[1:], code, plan, by_row, *rest):
                return False
    table[:] = by_row[..., : len(table)].transpose(2, 0, 1)
    return True


def _read_out(state: State, room: np.ndarray | None = None) -> tuple[np.ndarray, bool]:
    """θ, in `room` if it fits there, and whether it is finite."""
    table, (b, c) = state["table"], state["tally"][2:4]
    shape = 1 + len(table), table.shape[2]
    theta = room if room is not None and room.shape == shape else np.empty(shape)
    theta[0] = state["bias"][1]
    finite = in_pieces(lambda part: kernels.read_out(table[part], b, c, theta[1:][part]), table)
    return theta, all(finite) and bool(np.isfinite(theta[0]).all())


def _first_gain(head: Rows, loss: Loss, plan: Schedule, first: float) -> float:
    """The gain that `search_gain` finds for one constant-gain pass over `head`."""
    weights = head.weights / head.weights.mean()

    def cost(eta: float) -> float:
        state = _blank(head, loss, vectors=1)
        constant = plan._replace(eta0=eta, rate=0.0, power=1.0, average_start=_NEVER)
        if eta * plan.l2 >= 1:
            return math.inf
        if not _numba_pass(state, loss, constant, head._replace(weights=weights)):
            return math.inf
        theta, _ = _read_out(state)
        with np.errstate(all="ignore"):
            mean = (weights * loss.value(products.scores(head, theta), head.y)).mean()
            total = float(mean + plan.l2 / 2 * (theta[1:] ** 2).sum())
        return math.inf if math.isnan(total) else total

    return search_gain(cost, first)


class SGD(Learner):
    """Plain stochastic gradient descent."""

    options: ClassVar[tuple[str, ...]] = ("eta0", "power", "intercept_gain", "protocol")
    averages = False
    _room: Future[np.ndarray] | None = None  # for a large θ, made ready during the pass

    def __init__(self, settings: Settings, loss: Loss, state: State) -> None:
        super().__init__(settings, loss, state)
        table = (len(state["table"]), 1 + self.averages, loss.outputs)
        check_shapes(state, {"table": table, "bias": (2, loss.outputs), "tally": (5,)})

    @classmethod
    def start(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        state = _blank(head, loss, vectors=2 if cls.averages else 1)
        X = head.matrix(float_type(head.X))
        if head.sparse and X.shape[1] > X.nnz:  # so that a trial gain does not cost O(d)
            X = used_columns(X)[1]
        head, entries = head.with_matrix(X), X.data if head.sparse else X.ravel()
        squares = float(np.einsum("i,i", entries, entries, dtype=np.float64))
        plan = cls._plan(settings, squares / max(1, int(np.count_nonzero(entries))) or 1.0)
        plan = plan._replace(a_limit=lazy.A_LIMIT[state["table"].dtype.name])
        eta0 = settings.eta0
        if eta0 is None:
            norm = min(squares / head.size + plan.intercept_gain + settings.l2, 1e300) or 1.0
            first = 1.0 if settings.protocol else 2.0 ** round(-math.log2(norm))
            eta0 = _first_gain(head, loss, plan, first)
        # Without a penalty the talks' gain would never fall. It then falls past the rows searched.
        rate = settings.l2 * eta0 if settings.l2 or settings.protocol else 1 / HEAD_ROWS
        state["plan"] = np.array(plan._replace(eta0=eta0, rate=rate))
        return cls(settings, loss, state | {"weight": 0.0, "pass_weight": 0.0, "null_loss": 0.0})

    @classmethod
    def _plan(cls, settings: Settings, mean_square: float) -> Schedule:
        power, start, gain = settings.power, settings.average_start, settings.intercept_gain
        if power is None:
            power = 0.75 if cls.averages else 1.0
        if gain is None:  # the intercept learns as fast as a typical feature
            gain = 0.01 if settings.protocol else mean_square
        waits = not cls.averages or (settings.protocol and start is None)
        return Schedule(
            l2=settings.l2,
            eta0=math.nan,
            rate=math.nan,
            power=power,
            average_start=_NEVER if waits else float(start or 0),
            average_decay=_AVERAGE_DECAY if start is None and not waits else 0.0,
            intercept_gain=gain if settings.fit_intercept else 0.0,
            a_limit=math.nan,
        )

    @property
    def plan(self) -> Schedule:
        return Schedule(*self.state["plan"].tolist())

    def begin_pass(self, *, repeat: bool) -> None:
        state = self.state
        if repeat and self.averages and self.plan.average_start == _NEVER:
            state["plan"] = np.array(self.plan._replace(average_start=state["tally"][0]))
        state["tally"][4] = state["pass_weight"] = state["null_loss"] = 0.0
        self._room = reserve((1 + len(state["table"]), self.loss.outputs))

    def _relative(self, weights: np.ndarray) -> np.ndarray:
        """Weights over their running mean, so that their unit does not act as a gain."""
        steps, before = self.state["tally"][0], self.state["weight"]
        if before == steps and (weights == 1).all():
            self.state["weight"] += len(weights)
            return weights
        totals = np.cumsum(np.concatenate([[before], weights]))[1:]
        self.state["weight"] = float(totals[-1])
        return weights * (steps + np.arange(1, len(weights) + 1)) / totals

    def learn(self, rows: Rows) -> None:
        state, run = self.state, _numba_pass
        state["table"] = padded(state["table"], rows.width)
        rows = rows._replace(weights=self._relative(rows.weights))
        weight = float(rows.weights.sum())
        state["pass_weight"] += weight
        if self.loss.classifies:
            state["null_loss"] += weight * self.loss.outputs
        else:
            with np.errstate(over="ignore"):
                squares = (rows.weights * rows.y**2).sum()
            if math.isinf(squares):
                raise DivergenceError(TOO_LARGE)
            state["null_loss"] += squares + (weight if self.loss.name == "poisson" else 0)
        if self.settings.engine == "jax":
            from onepass_jax.linear.jax_engine import sgd_pass as run
        if not run(state, self.loss, self.plan, rows):
            raise self._divergence()

    def current_theta(self) -> np.ndarray:
        return _read_out(self.state)[0]

    def _remedy(self) -> str:
        return (
            f'Standardise the columns, set eta0 below {self.plan.eta0:.3g}, or use method="auto".'
        )

    def _divergence(self) -> DivergenceError:
        steps = int(self.state["tally"][0])
        return DivergenceError(f"SGD diverged within {steps:,} steps. {self._remedy()}")

    def end_pass(self, observe: Observer) -> Outcome:
        room, self._room = self._room, None
        theta, finite = _read_out(self.state, room.result() if room else None)
        total, null = self.state["tally"][4], self.state["null_loss"]
        if not (finite and total <= _DIVERGED * null):
            raise self._divergence()
        warnings = []
        if total > _POOR * null:
            warnings.append(f"SGD did far worse than predicting zero. {self._remedy()}")
        mean = float(total / self.state["pass_weight"])
        return Outcome(theta, self.settings.method, mean, tuple(warnings), self.plan.eta0)


class AveragedSGD(SGD):
    """SGD that answers with the average of its iterates."""

    options = (*SGD.options, "average_start")
    averages = True
