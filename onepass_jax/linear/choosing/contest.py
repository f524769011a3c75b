"""A learner for several values of `l2`, which estimates each one's test loss and picks the least.

What the narrow rule keeps of the rows does not hold the penalty, so one such learner serves all the
values. Its own `l2` follows a guess at the best, so that rows are folded in near the final answer.
Then `path` finds each value's answer, and `leave_one_out` judges it.

Any other rule is run once for each value. From time to time its answer is set aside, and scored on
the rows that come next.
"""

import copy
import functools
import math
from typing import NamedTuple, Self

import numpy as np

from onepass_jax.core.errors import DivergenceError, InputError
from onepass_jax.linear.auto.learner import Auto, on_the_host
from onepass_jax.linear.choosing.leave_one_out import Thinned, estimated_test_loss
from onepass_jax.linear.choosing.path import Path
from onepass_jax.linear.common import products
from onepass_jax.linear.common.learner import TOO_LARGE, Learner, Observer, Outcome
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import Rows
from onepass_jax.linear.methods import learner_class
from onepass_jax.linear.newton.narrow import Narrow
from onepass_jax.linear.settings import Settings

_GROWTH = 1.25  # of the number of rows, between two answers that are set aside
_FIRST_LEAD, _LEAD_GROWTH = 1000, 1.5  # the rows at which the shared learner's own l2 is set
# The best l2 falls as rows come, and rows folded in under too large a one hold every answer back.
_LEAD_MARGIN = 3
_SEPARATING_ROWS = 8  # to a weight; fewer rows may be separable by chance
_FEW_SCORED = 100  # rows, under which the estimates are mostly noise


class Entry(NamedTuple):
    """How one value did."""

    learner: Learner
    outcome: Outcome
    test_loss: float


def _best(entries: list[Entry]) -> Entry:
    return min(
        entries,
        key=lambda entry: (math.isnan(entry.test_loss), entry.test_loss),
    )


def _for(settings: Settings, l2: float) -> Settings:
    settings = copy.copy(settings)  # `replace` would check them all again
    settings.l2, settings.l2_values = l2, None
    return settings


def _with_l2(learner: Learner, l2: float, state: object) -> Learner:
    return type(learner)(_for(learner.settings, l2), learner.loss, state)


def _likely_l2(rule: Narrow) -> float:
    """MacKay's guess: the number of weights that the rows have settled, over their squared norm."""
    summary, held = rule.state.summary, rule.state.held
    variances = (summary.sketch[1:] ** 2).sum(2) / summary.spread
    settled = (1 - rule.settings.l2 * summary.solved_mass * variances).sum()
    norm = (summary.theta[1:] ** 2).sum()
    losses = summary.value + held.weights @ rule.loss.value(held.scores(summary.theta), held.y)
    if rule.loss.scalar.classifies and 2 * losses < settled < summary.rows / _SEPARATING_ROWS:
        return 0.0  # the classes are separable, and a larger norm costs nothing
    return max(settled, 1) * summary.spread / (norm * summary.mass) if norm else np.inf


class Contest(Learner[None]):
    """It makes the first pass only, and cannot be stored. The `best` entry's learner goes on."""

    def __init__(self, settings: Settings, loss: Loss, head: Rows) -> None:
        super().__init__(settings, loss, None)
        self._values, start = settings.l2_values or [settings.l2], learner_class(settings).start
        self._learners = [start(_for(settings, self._values[0]), loss, head)]
        self._is_shared = self._can_share(head)
        if not self._is_shared:
            self._learners += [start(_for(settings, l2), loss, head) for l2 in self._values[1:]]
        self._sample, self._rows, self._due = Thinned(), 0, 1
        self._lead_due = _FIRST_LEAD
        self._aside: list[np.ndarray] = []  # each value's θ
        self._losses, self._mass, self._scored = np.zeros(len(self._values)), 0.0, 0
        self.entries: list[Entry] = []

    @classmethod
    def feature_bytes(cls, settings: Settings, outputs: int, epochs: int) -> int:
        one = learner_class(settings).feature_bytes(settings, outputs, epochs)
        return len(settings.l2_values or ()) * (one + 16 * outputs)  # and two answers set aside

    @classmethod
    def start(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        return cls(settings, loss, head)

    def expect(self, rows: int) -> None:
        """The pass will have at least this many rows, so its first ones need not be scored."""
        self._due = max(1, rows // 3)

    def begin_pass(self, *, repeat: bool) -> None:
        for learner in self._learners:
            learner.begin_pass(repeat=repeat)

    def _can_share(self, rows: Rows) -> bool:
        """A hinge has too little curvature to tell what leaving a row out would do."""
        first, loss = self._learners[0], self.loss
        if not (isinstance(first, Auto) and first.narrow is not None):
            return False
        fits = (1 + rows.width) * loss.outputs <= first.most_weights
        is_audited = loss.scalar.is_quadratic or first.narrow.state.sample is not None
        return fits and is_audited and not loss.scalar.has_flat_side

    def learn(self, rows: Rows) -> None:
        if self._is_shared and not self._can_share(rows):
            first, self._is_shared, self._due = self._learners[0], False, max(self._due, self._rows)
            self._learners = [
                _with_l2(first, l2, copy.deepcopy(first.state)) for l2 in self._values
            ]
        if self._is_shared:
            return self._learn_shared(rows)
        while rows.size:
            if self._rows == self._due:
                self._aside = [each.end_pass(lambda *_: None).theta for each in self._learners]
                self._due = int(_GROWTH * self._due) + 1
            part = rows.take(slice(self._due - self._rows))
            if self._aside:
                self._score(part)
            for learner in self._learners:
                learner.learn(part)
            rows, self._rows = rows.take(slice(part.size, None)), self._rows + part.size

    @property
    def _narrow(self) -> Narrow:
        first = self._learners[0]
        assert isinstance(first, Auto)
        assert first.narrow is not None
        return first.narrow

    def _learn_shared(self, rows: Rows) -> None:
        self._sample.add(rows)
        while rows.size:
            if self._rows == self._lead_due:
                first, self._lead_due = self._learners[0], int(_LEAD_GROWTH * self._lead_due)
                lead = np.clip(
                    _likely_l2(self._narrow) / _LEAD_MARGIN, self._values[0], self._values[-1]
                )
                self._learners = [_with_l2(first, float(lead), first.state)]
            part = rows.take(slice(self._lead_due - self._rows))
            self._learners[0].learn(part)
            rows, self._rows = rows.take(slice(part.size, None)), self._rows + part.size

    def _score(self, rows: Rows) -> None:
        """Later rows count for more, as their answers are more like the last."""
        loss, weights = self.loss, rows.weights * (float(self._rows) + np.arange(rows.size)) ** 2
        for k, theta in enumerate(self._aside):
            z = loss.scalar.capped(products.scores(rows, theta))
            if not np.isfinite(z).all():
                raise DivergenceError(TOO_LARGE)
            self._losses[k] += weights @ loss.value(z, rows.y)
        self._mass, self._scored = self._mass + weights.sum(), self._scored + rows.size

    def _shared_entries(self, observe: Observer) -> list[Entry]:
        """The best value's answer is then found in full, and audited."""
        first, rule, entries = self._learners[0], self._narrow, []
        judge = functools.partial(estimated_test_loss, rule, self._sample.rows())
        with on_the_host():
            for l2, theta, test_loss in Path(rule).through(self._values, judge):
                outcome = Outcome(rule.uncentred(theta), rule.name)
                entries.append(Entry(_with_l2(first, l2, first.state), outcome, test_loss))
        best = _best(entries)
        outcome = best.learner.end_pass(observe)
        entries = [
            entry._replace(
                outcome=outcome if entry is best else entry.outcome._replace(rule=outcome.rule)
            )
            for entry in entries
        ]
        return sorted(entries, key=lambda entry: entry.learner.settings.l2)

    @property
    def best(self) -> Entry:
        return _best(self.entries)

    def end_pass(self, observe: Observer) -> Outcome:
        """The outcome of the best value."""
        if self._is_shared:
            self.entries = self._shared_entries(observe)
            return self.best.outcome
        if not self._scored:
            raise InputError("One row is too few to choose l2 by. Give l2 one value.")
        self.entries = [
            Entry(learner, learner.end_pass(observe), float(total / self._mass))
            for learner, total in zip(self._learners, self._losses, strict=True)
        ]
        outcome = self.best.outcome
        if self._scored >= _FEW_SCORED:
            return outcome
        doubt = f"l2 was chosen on only {self._scored} rows. Cross-validate it, or use more rows."
        return outcome._replace(warnings=(*outcome.warnings, doubt))
