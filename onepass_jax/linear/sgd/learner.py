"""`method="sgd"` and `"asgd"`: the talks' schedules, and their search for the first gain."""

import contextlib
import math
from collections.abc import Generator
from concurrent.futures import Future
from types import ModuleType
from typing import ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from onepass_jax.compiled import simd
from onepass_jax.compiled.losses import for_kernels
from onepass_jax.core.errors import DivergenceError
from onepass_jax.core.memory import in_pieces, reserve, touched
from onepass_jax.core.read_ahead import prefetched
from onepass_jax.lazy_sgd.recursion import A_LIMIT, NEVER, Schedule
from onepass_jax.lazy_sgd.search import search_gain
from onepass_jax.linear.common import products
from onepass_jax.linear.common.drift import ORDERED, Drift
from onepass_jax.linear.common.learner import (
    HEAD_ROWS,
    TOO_LARGE,
    Learner,
    Observer,
    Outcome,
    first_intercept,
)
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import (
    Rows,
    csr_arrays,
    float_type,
    kernel_targets,
    padded,
    read_only,
    used_columns,
)
from onepass_jax.linear.common.serialiser import check_shapes
from onepass_jax.linear.settings import Settings
from onepass_jax.linear.sgd import class_kernels, kernels
from onepass_jax.linear.sgd.state import Progress, SGDState
from onepass_jax.linear.sgd.steps import PROGRESS, STEP, STEPS_AT_ONCE, Record

_AVERAGE_DECAY = 2.0  # by default step t has weight about t² in the average, to forget the start
_BOTTOU_INTERCEPT_GAIN = 0.01  # as in his programs
# The progressive loss, in multiples of that of w = 0. A sound run stays near 1 or below, and one
# that diverges grows geometrically, so these need not be exact.
_POOR, _DIVERGED = 10.0, 1e4


def _blank(head: Rows, loss: Loss, plan: Schedule, vectors: int) -> SGDState:
    table = touched(np.zeros((head.width, vectors, loss.outputs), float_type(head.X)))
    bias = np.full((2, loss.outputs), _first_bias(head, loss, plan))
    return SGDState(table, bias, plan, Progress())


def _first_bias(rows: Rows, loss: Loss, plan: Schedule) -> float:
    """0, as in the talks; but not where that could make the first steps wild."""
    if not plan.intercept_gain or (rows.offset is None and not loss.scalar.needs_start):
        return 0.0
    return first_intercept(loss, rows, least_mean=1 / HEAD_ROWS)


def _yardstick(rows: Rows, loss: Loss, plan: Schedule) -> float:
    """About the weighted sum of the losses if w stayed at 0."""
    total = loss.scalar.yardstick(rows.y, rows.weights) * loss.outputs
    if rows.offset is not None:
        z = loss.scalar.capped(rows.offset + _first_bias(rows, loss, plan))
        total += float(rows.weights @ abs(loss.scalar.value(z, rows.y)))
    return total


def _readable(rows: Rows, dtype: DTypeLike) -> Generator[Rows, None, None]:
    """Dense rows as the kernel takes them: in place, or else copied a tile at a time."""
    if rows.array.flags.c_contiguous and rows.array.flags.aligned and rows.X.dtype == dtype:
        yield rows
    else:
        copies = (tile.with_matrix(tile.matrix(dtype)) for _, tile in rows.tiles())
        is_worth_a_thread = rows.size * rows.width > 2**20  # some eight tiles to copy
        yield from prefetched(copies) if is_worth_a_thread else copies


def _kernel_pass(state: SGDState, loss: Loss, rows: Rows) -> bool:
    """Learn from the rows. Returns False at a score that is not finite."""
    progress = np.array(state.progress).view(PROGRESS)[0]
    finite = _run_kernel(state, loss, rows, progress)
    state.progress = Progress(*progress.item())
    return finite


def _run_kernel(state: SGDState, loss: Loss, rows: Rows, progress: Record) -> bool:
    table, several = state.table, loss.outputs > 1
    passes: ModuleType = class_kernels if several else kernels
    scratch = np.empty(STEPS_AT_ONCE, STEP), np.empty(loss.outputs if several else STEPS_AT_ONCE)
    rule, rest = (for_kernels(loss.scalar), state.plan), [state.bias, progress, *scratch]
    given = 2 if several else 3  # of `kernel_targets`: rows with several scores have no offset
    if rows.sparse:
        rest += [np.empty(math.prod(table.shape[1:]), table.dtype)] if several else []
        return passes.sparse_pass(
            *csr_arrays(rows), *kernel_targets(rows)[:given], *rule, table, *rest
        )
    by_row = simd.zeros((*table.shape[1:], len(table)), table.dtype)
    by_row[..., : len(table)] = table.transpose(1, 2, 0)
    with contextlib.closing(_readable(rows, table.dtype)) as tiles:
        for tile in tiles:
            if not passes.dense_pass(
                read_only(tile.array),
                tile.order,
                *kernel_targets(tile)[:given],
                *rule,
                by_row,
                *rest,
            ):
                return False
    table[:] = by_row[..., : len(table)].transpose(2, 0, 1)
    return True


def _read_out(state: SGDState, room: np.ndarray | None = None) -> tuple[np.ndarray, bool]:
    """θ, in `room` if it fits there, and whether it is finite."""
    table, b, c = state.table, state.progress.b, state.progress.c
    shape = 1 + len(table), table.shape[2]
    theta = room if room is not None and room.shape == shape else np.empty(shape)
    theta[0] = state.bias[1]
    finite = in_pieces(lambda part: kernels.read_out(table[part], b, c, theta[1:][part]), table)
    return theta, all(finite) and bool(np.isfinite(theta[0]).all())


def _first_gain(head: Rows, loss: Loss, plan: Schedule, first: float) -> float:
    """The gain that `search_gain` finds for one constant-gain pass over `head`."""
    weights = head.weights / head.weights.mean()

    def cost(eta: float) -> float:
        constant = plan._replace(eta0=eta, rate=0.0, power=1.0, average_start=NEVER)
        if eta * plan.l2 >= 1:
            return math.inf
        state = _blank(head, loss, constant, vectors=1)
        if not _kernel_pass(state, loss, head._replace(weights=weights)):
            return math.inf
        theta, _ = _read_out(state)
        with np.errstate(all="ignore"):
            mean = (weights * loss.value(products.scores(head, theta), head.y)).mean()
            total = float(mean + plan.l2 / 2 * (theta[1:] ** 2).sum())
        return math.inf if math.isnan(total) else total

    return search_gain(cost, first)


class SGD(Learner[SGDState]):
    """Plain stochastic gradient descent."""

    options: ClassVar[tuple[str, ...]] = ("eta0", "power", "intercept_gain", "protocol")
    state_type = SGDState
    averages = takes_prior = False
    _room: Future[np.ndarray] | None = None  # for a large θ, made ready during the pass

    def __init__(self, settings: Settings, loss: Loss, state: SGDState) -> None:
        super().__init__(settings, loss, state)
        table = (len(state.table), 1 + self.averages, loss.outputs)
        check_shapes({"table": (state.table, table), "bias": (state.bias, (2, loss.outputs))})

    @classmethod
    def feature_bytes(cls, settings: Settings, outputs: int, epochs: int) -> int:
        # W and θ; U, when averaging; and the θ of the epoch before.
        return 8 * outputs * (2 + cls.averages + (epochs > 1))

    @classmethod
    def start(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        X, whole = head.matrix(float_type(head.X)), head
        if not isinstance(X, np.ndarray) and X.shape[1] > X.nnz:
            X = used_columns(X)[1]  # so that a trial gain does not cost O(d)
        head, entries = head.with_matrix(X), X.ravel() if isinstance(X, np.ndarray) else X.data
        squares = float(np.einsum("i,i", entries, entries, dtype=np.float64))
        plan = cls._plan(settings, squares / max(1, int(np.count_nonzero(entries))) or 1.0)
        plan = plan._replace(a_limit=A_LIMIT[X.dtype.name])
        eta0 = settings.eta0
        if eta0 is None:
            # A gain near 1/|x|² moves a score by about 1. The cap keeps that gain above 0.
            norm = min(squares / head.size + plan.intercept_gain + settings.l2, 1e300) or 1.0
            first = 1.0 if settings.protocol else 2.0 ** round(-math.log2(norm))
            eta0 = _first_gain(head, loss, plan, first)
        # Without a penalty the talks' gain would never fall. It then falls past the rows searched.
        rate = settings.l2 * eta0 if settings.l2 or settings.protocol else 1 / HEAD_ROWS
        plan = plan._replace(eta0=eta0, rate=rate)
        return cls(settings, loss, _blank(whole, loss, plan, vectors=1 + cls.averages))

    @classmethod
    def _plan(cls, settings: Settings, mean_square: float) -> Schedule:
        power, start, gain = settings.power, settings.average_start, settings.intercept_gain
        if power is None:
            power = 0.75 if cls.averages else 1.0
        if gain is None:  # the intercept learns as fast as a typical feature
            gain = _BOTTOU_INTERCEPT_GAIN if settings.protocol else mean_square
        waits = not cls.averages or (settings.protocol and start is None)
        return Schedule(
            l2=settings.l2,
            eta0=math.nan,
            rate=math.nan,
            power=power,
            average_start=NEVER if waits else float(start or 0),
            average_decay=_AVERAGE_DECAY if start is None and not waits else 0.0,
            intercept_gain=gain if settings.fit_intercept else 0.0,
        )

    def begin_pass(self, *, repeat: bool) -> None:
        state = self.state
        if repeat and self.averages and state.plan.average_start == NEVER:
            state.plan = state.plan._replace(average_start=state.progress.steps)
        state.progress = state.progress._replace(losses=0.0)
        state.drift = None if repeat else state.drift
        state.pass_weight = state.null_loss = 0.0
        self._room = reserve((1 + len(state.table), self.loss.outputs))

    def _relative(self, weights: np.ndarray) -> np.ndarray:
        """Weights over their running mean, so that their unit does not act as a gain."""
        steps, before = self.state.progress.steps, self.state.weight
        if before == steps and (weights == 1).all():
            self.state.weight += len(weights)
            return weights
        totals = np.cumsum(np.concatenate([[before], weights]))[1:]
        self.state.weight = float(totals[-1])
        return weights * (steps + np.arange(1, len(weights) + 1)) / totals

    def learn(self, rows: Rows) -> None:
        state, run = self.state, _kernel_pass
        state.table = padded(state.table, rows.width)
        rows = rows._replace(weights=self._relative(rows.weights))
        state.pass_weight += float(rows.weights.sum())
        with np.errstate(over="ignore"):
            yardstick = _yardstick(rows, self.loss, state.plan)
        if math.isinf(yardstick):
            raise DivergenceError(TOO_LARGE)
        state.null_loss += yardstick
        state.drift = state.drift or Drift.blank(self.loss.outputs, rows.y[:1])
        state.drift.update(rows.y)
        if self.settings.engine == "jax":
            from onepass_jax.linear.sgd.jax_form import jax_pass as run
        if not run(state, self.loss, rows):
            raise self._divergence()

    def current_theta(self) -> np.ndarray:
        return _read_out(self.state)[0]

    def _remedy(self) -> str:
        eta0 = self.state.plan.eta0
        return f'Standardise the columns, set eta0 below {eta0:.3g}, or use method="auto".'

    def _divergence(self) -> DivergenceError:
        steps = int(self.state.progress.steps)
        return DivergenceError(f"SGD diverged within {steps:,} steps. {self._remedy()}")

    def end_pass(self, observe: Observer) -> Outcome:
        room, self._room = self._room, None
        theta, finite = _read_out(self.state, room.result() if room else None)
        total, null = self.state.progress.losses, self.state.null_loss
        if not (finite and total <= _DIVERGED * null):
            raise self._divergence()
        warnings = []
        if total > _POOR * null:
            warnings.append(f"SGD did far worse than predicting zero. {self._remedy()}")
        if self.state.drift is not None and self.state.drift.is_ordered():
            warnings.append(f"SGD is probably far from the optimum: {ORDERED}.")
        mean = float(total / self.state.pass_weight)
        return Outcome(theta, self.settings.method, mean, tuple(warnings), self.state.plan.eta0)


class AveragedSGD(SGD):
    """SGD that answers with the average of its iterates."""

    options = (*SGD.options, "average_start")
    averages = True
