"""`method="auto"` and `"newton"`: choose a rule, run it, refine its answer, and say how it went."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

import numpy as np

from onepass_jax.compiled.blas import one_blas_thread
from onepass_jax.core.errors import DivergenceError, InputError
from onepass_jax.linear.auto.refine import Refiner, RefinerState
from onepass_jax.linear.common.design import AnyMatrix
from onepass_jax.linear.common.drift import ORDERED, Drift
from onepass_jax.linear.common.learner import (
    HEAD_ROWS,
    LARGE_GAP,
    TOO_LARGE,
    Learner,
    Observer,
    Outcome,
    first_intercept,
)
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.prior import MOST_TRIALS, Prior
from onepass_jax.linear.common.rows import Rows, less_offsets, padded
from onepass_jax.linear.common.rule import SecondOrderRule
from onepass_jax.linear.gram import limits
from onepass_jax.linear.gram.descent import Quadratic
from onepass_jax.linear.gram.rule import Gram
from onepass_jax.linear.gram.state import GramState
from onepass_jax.linear.kalman.prior import Profile, offsets_of, profile
from onepass_jax.linear.kalman.state import WideState
from onepass_jax.linear.kalman.wide import Wide
from onepass_jax.linear.newton import maths
from onepass_jax.linear.newton.narrow import Narrow, NarrowState
from onepass_jax.linear.settings import Settings

# Ordered rows mislead an audit too, so they pass only with a gap that is next to none.
_HARMLESS_GAP = 1e-4
_DOUBTS = {
    "ordered": f"{ORDERED}, or add epochs.",
    "moved": "the estimate moved far after many rows had been summed up, as it does if the rows "
    "drift or are sorted by a feature. Shuffle them (a stream, at its source), or add epochs.",
    "certain": "the target is all but certain in many rows, as with rare events or a column that "
    "gives it away, so the answer rests on the other rows and on l2. Raise l2, or add epochs.",
    "corner": 'a quadratic is a poor summary of the hinge here. Use loss="smooth-hinge", or add '
    "epochs.",
    "outliers": "a column has outliers or a very heavy tail. Look for placeholders such as 99999, "
    "take logarithms, or add epochs.",
    "collinear": "some columns are so nearly collinear that rounding hides how they differ, as "
    "when they share a huge placeholder. Clean them, drop one, or raise l2.",
    "separable": "the classes are all but separable, or the rows few for so many features, so the "
    "answer rests on a few rows and on l2. Raise l2, or add epochs.",
    "unbounded": "the classes are separable and l2 is 0, so the weights have no finite optimum. "
    "Set l2 above 0.",
    "diagonal": "the rows are too long and varied for a matrix of all pairs of features, and "
    "without one a regression can end far above the optimum. Add epochs, or drop features.",
    "thin": "many weights rest on a few rows each, so they moved far after those rows had been "
    "summed up. Add epochs, raise l2, or merge rare levels.",
    "unsolved": "the solver did not converge, as when few rows link the levels of two large "
    "factors. Raise l2, or add epochs.",
    "tiny": "l2 is tiny for so many features and so few rows, so a larger one stood in for it. "
    "Raise l2, or add epochs.",
}
_LASTING = {"unbounded", "collinear"}  # doubts that no number of epochs lifts


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Overflow is expected, and dealt with. The products are too small to be faster on threads."""
    with np.errstate(all="ignore"), one_blas_thread():
        yield


@dataclasses.dataclass
class AutoState:
    unit: float  # the mean weight of the first rows, by which all weights are divided
    drift: Drift
    narrow: NarrowState | None = None  # one of these three is set
    gram: GramState | None = None
    wide: WideState | None = None
    refiner: RefinerState | None = None  # in the epochs after the first
    squares: np.ndarray | None = None  # with `filled`, the first rows' `Profile`, for going wide
    filled: np.ndarray | None = None
    doubts: str = ""  # keys of `_DOUBTS`, with spaces between them
    pass_rows: int = 0  # of the last pass over new rows
    pass_loss: float = 0.0  # their weighted losses, each before learning from its row
    pass_weight: float = 0.0
    prior: Prior | None = None  # the default penalty


class Auto(Learner[AutoState]):
    """Block proximal Newton while a Gram matrix has room, and else the implicit Kalman rule."""

    state_type = AutoState
    options = ("half_life",)
    most_weights = 1025  # 1,024 features and an intercept; a narrow row costs their square
    keep, pace = maths.KEEP, maths.PACE
    rule: SecondOrderRule
    narrow: Narrow | None  # the rule, while it is that one

    def __init__(self, settings: Settings, loss: Loss, state: AutoState) -> None:
        super().__init__(settings, loss, state)
        self._take_rule()

    def _take_rule(self) -> None:
        """The one whose state is set."""
        state, self.narrow = self.state, None
        common = self.settings, self.loss, state.prior
        if state.narrow is not None:
            self.rule = self.narrow = Narrow(*common, state.narrow, self._widest(self.loss))
        elif state.gram is not None:
            self.rule = Gram(*common, state.gram)
        elif state.wide is not None:
            self.rule = Wide(*common, state.wide)
        else:
            raise InputError("The saved state is damaged: it has no rule.")

    @classmethod
    def feature_bytes(cls, settings: Settings, outputs: int, epochs: int) -> int:
        if epochs == 1:  # means, variances, θ and a copy; and for each feature, its prior
            return 32 * outputs + 32
        return Refiner.weight_bytes(epochs) * outputs + 24

    @classmethod
    def _widest(cls, loss: Loss) -> int:
        return cls.most_weights // loss.outputs - 1

    @classmethod
    def start(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        X = head.compressed()  # so that storage cannot break a tie between columns
        with np.errstate(over="ignore"):
            columns = profile(X)
            if not np.isfinite(columns.squares.sum() + np.square(head.y).sum()):
                raise DivergenceError(TOO_LARGE)
        width = len(columns.squares)
        # Where the intercept starts matters if y is far from 0. A mean of 0 counts as one event.
        start = first_intercept(loss, head, least_mean=1 / HEAD_ROWS)
        intercept = np.full(loss.outputs, start) * settings.fit_intercept
        X.resize((head.size, width))
        head = head.with_matrix(X)
        state = AutoState(float(head.weights.mean()), Drift.blank(loss.outputs, head.y))
        if settings.default_penalty:
            with on_the_host():
                state.prior = Prior.of(settings, loss, head)
        if width <= cls._widest(loss):
            centre = settings.fit_intercept
            state.narrow = NarrowState.blank(intercept, head, centre, cls.keep, cls.pace)
            state.squares, state.filled = columns
            return cls(settings, loss, state)
        cls._allow_wide()
        if limits.suits(columns.filled, loss.outputs):
            with on_the_host():
                state.gram = GramState.blank(intercept, head, centres=settings.fit_intercept)
            return cls(settings, loss, state)
        offsets = offsets_of(X, columns) if settings.fit_intercept else np.zeros(0)
        if len(offsets):
            columns = profile(less_offsets(head, offsets).csr)
        state.wide = Wide.blank(settings, loss, state.prior, intercept, columns, offsets, head.size)
        return cls(settings, loss, state)

    @classmethod
    def _allow_wide(cls) -> None:
        """Raise if this method has no rule for wide rows."""

    def _leave_narrow(self, narrow: Narrow, width: int) -> None:
        """For rows of this width."""
        self._allow_wide()
        state, count = self.state, int(narrow.state.summary.rows)
        assert state.squares is not None
        assert state.filled is not None
        state.narrow, mass = None, float(narrow.state.summary.mass)
        if not limits.suits(padded(state.filled, width), self.loss.outputs):
            columns = Profile(state.squares, state.filled)
            return self._go_wide(*narrow.expansion(), columns, np.zeros(0), count, mass)
        summary, held = narrow.state.summary, narrow.state.held
        past = Quadratic(summary.theta, float(summary.value), summary.gradient, summary.hessian)
        state.gram = GramState.taking_over(
            past, held, narrow.state.offsets, count, mass, intercept=self.settings.fit_intercept
        )
        state.gram.rotation = narrow.state.rotation
        state.gram.least = narrow.state.sample.least if narrow.state.sample else 0.0
        self._take_rule()

    def _leave_gram(self, old: GramState) -> None:
        gram, self.state.gram = Gram(self.settings, self.loss, self.state.prior, old), None
        columns = Profile(old.squares[1:] / old.rows, old.entries[1:] / old.rows)
        theta, hessian, unlearned = gram.handed_over()
        self._go_wide(theta, hessian, columns, old.offsets, old.rows, old.mass)
        if unlearned.size:
            self.rule.learn(unlearned)

    def _go_wide(
        self,
        theta: np.ndarray,
        hessian: AnyMatrix,
        columns: Profile,
        offsets: np.ndarray,
        rows: int,
        mass: float,
    ) -> None:
        state, settings = self.state, self.settings
        state.wide = Wide.blank(
            settings, self.loss, state.prior, theta[0], columns, offsets, HEAD_ROWS
        )
        Wide(settings, self.loss, state.prior, state.wide).absorb(theta, hessian, rows, mass)
        self._take_rule()

    @on_the_host()
    def begin_pass(self, *, repeat: bool) -> None:
        state = self.state
        if repeat:
            state.refiner = state.refiner or RefinerState.blank(
                self._answer()[0], self.rule.rounding
            )
            return Refiner(self.rule, state.refiner).begin_pass(state.pass_rows)
        if state.refiner is not None:
            self.rule.recentre(state.refiner.theta)
        if state.prior is not None:
            state.prior.forget_answers()
        state.refiner, state.pass_rows, state.pass_loss, state.pass_weight = None, 0, 0.0, 0.0

    @on_the_host()
    def learn(self, rows: Rows) -> None:
        state, rows = self.state, rows._replace(weights=rows.weights / self.state.unit)
        if state.refiner is not None:
            return Refiner(self.rule, state.refiner).learn(rows)
        state.drift.update(rows.y)
        state.pass_rows += rows.size
        state.pass_weight += float(rows.weights.sum())
        self.rule.look_at(rows)
        while rows.size:
            count, losses, is_outgrown = self.rule.learn(rows)
            rows, state.pass_loss = rows.take(slice(count, None)), state.pass_loss + losses
            if is_outgrown and self.narrow is not None:
                self._leave_narrow(self.narrow, rows.width)
            elif is_outgrown and state.gram is not None:
                self._leave_gram(state.gram)

    @on_the_host()
    def forget(self, share: float, span: int) -> None:
        self.state.pass_loss *= share
        self.state.pass_weight *= share
        self.rule.forget(share, span)

    @on_the_host()
    def current_theta(self) -> np.ndarray | None:
        refiner = self.state.refiner
        theta = self.rule.estimate() if refiner is None else refiner.theta
        if theta is None or not self.rule.knows_curvature:
            return None
        return self.rule.uncentred(padded(theta, 1 + self.rule.width))

    def _answer(self) -> tuple[np.ndarray, float | None]:
        """θ after the first pass, and its gap. Notes the reasons to doubt it."""
        for _ in range(MOST_TRIALS):
            theta, doubts, gap, cost = self.rule.answer()
            if cost is None or not self.rule.follows(theta, cost / self.rule.mass):
                break
        may_be_harmed = gap is None or gap > _HARMLESS_GAP
        if may_be_harmed and self.rule.minds_order and self.state.drift.is_ordered():
            doubts = ["ordered"]  # the other signs mean little then
        self.state.doubts = " ".join(doubts)
        return theta, gap

    @on_the_host()
    def end_pass(self, observe: Observer) -> Outcome:
        state, progressive, opening = self.state, None, "One pass is probably not enough"
        if state.refiner is None:
            (theta, gap), progressive = self._answer(), state.pass_loss / state.pass_weight
            doubts = state.doubts.split()
        else:
            Refiner(self.rule, state.refiner).end_pass()
            theta, opening = state.refiner.theta, "These epochs are probably not enough"
            gap, settled = state.refiner.gap, state.refiner.promise < LARGE_GAP
            doubts = [name for name in state.doubts.split() if name in _LASTING or not settled]
            gap = None if _LASTING.intersection(doubts) else gap
        if not np.isfinite(theta).all():
            raise DivergenceError(TOO_LARGE)
        theta, mass, price = padded(theta, 1 + self.rule.width), self.rule.mass, 0.0
        if state.prior is not None:
            penalty, solver = self.rule.penalty(mass), functools.partial(self.rule.solver, theta)
            if self.rule.knows_curvature:
                theta = theta + state.prior.correction(theta, penalty, mass, solver)
            price = float(np.einsum("j,jk,jk", penalty[:, 0], theta, theta)) / 2
        warnings = tuple(f"{opening}: {_DOUBTS[name]}" for name in doubts)
        name = self.rule.name if self.settings.method == "auto" else self.settings.method
        wants_more = bool(doubts) and _LASTING.isdisjoint(doubts)
        theta = self.rule.uncentred(theta)
        return Outcome(theta, name, progressive, warnings, None, gap, wants_more, price / mass)


class OnlineNewton(Auto):
    """The narrow rule with no row kept back: a proximal Newton step for each batch of t/50 rows."""

    most_weights, keep, pace = Learner.most_weights, 0, 50

    @classmethod
    def _allow_wide(cls) -> None:
        raise InputError(
            f'method="newton" keeps a full matrix, and so takes at most {cls.most_weights:,} '
            'weights. Use method="auto".'
        )
