"""Feeds chunks to a learner, and holds all that is needed to go on learning."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from onepass_jax.compiled.blas import one_blas_thread
from onepass_jax.compiled.shuffle import permutation
from onepass_jax.core.errors import DivergenceError, InputError
from onepass_jax.core.memory import require_memory
from onepass_jax.linear.choosing.contest import Contest, Entry
from onepass_jax.linear.common import rows
from onepass_jax.linear.common.learner import HEAD_ROWS, Learner, Observer, Outcome
from onepass_jax.linear.common.losses import Loss
from onepass_jax.linear.common.rows import PackedRows, Rows
from onepass_jax.linear.common.serialiser import Stored, restored, stored
from onepass_jax.linear.inputs import labels
from onepass_jax.linear.inputs.arrays import Chunk, check_finite
from onepass_jax.linear.intervals import covariance, parameters
from onepass_jax.linear.intervals.covariance import Intervals
from onepass_jax.linear.intervals.sandwich import Parts, Sandwich, Sums
from onepass_jax.linear.kalman.wide import Wide
from onepass_jax.linear.methods import learner_class
from onepass_jax.linear.settings import Settings
from onepass_jax.linear.training.forgetting import Forgetting

_HELD_ENTRIES = 2**21  # of a short last chunk, past which it is not copied to wait for more rows
_LEARNER = "learner."  # the prefix under which a learner's state is stored


class NoWeightError(InputError):
    """A pass had no row of a weight above 0."""


def _adds_up(head: Rows) -> bool:
    """Whether the entries have a finite sum. In a small sparse matrix, copying them costs most."""
    is_small = head.sparse and head.csr.nnz <= _HELD_ENTRIES // 4
    if is_small and np.isfinite(np.vdot(head.csr.data, head.csr.data)):
        return True
    return all(np.isfinite(tile.matrix().sum()) for _, tile in head.tiles())


class _Position(NamedTuple):
    """What is stored of a `Trainer`, beside its learner."""

    passes: int
    chunks: int
    pass_rows: int
    width: int
    head: PackedRows | None = None
    sandwich: Sums | None = None
    pass_mass: float | None = None  # if it differs from `pass_rows`
    age: int | None = None


@dataclasses.dataclass
class Trainer:
    """A pass is `begin_pass`, `feed` for each chunk, then `end_pass`.

    A learner adapts itself to the first `HEAD_ROWS` rows. They wait in `head` until there are that
    many, so that the cuts between chunks, or between calls to `partial_fit`, change nothing.
    """

    settings: Settings
    classes: np.ndarray | None
    learner: Learner | None = None
    head: Rows | None = None
    passes: int = 0
    chunks: int = 0  # in this pass
    pass_rows: int = 0
    pass_mass: float = 0.0  # the sum of those rows' weights, less what is forgotten
    age: int = 0  # with `half_life`, the rows of all passes
    kept_share: float = 1.0  # of the weight of the rows before this pass, what is not forgotten
    width: int = 0
    epochs: int = 1  # that are planned, for the check of memory
    watched: np.ndarray | None = None  # the columns of (1, X) that `intervals_for` names
    sandwich: Sandwich | None = None
    # For a learner that holds all rows: they and their chunks' groups, in place of the sandwich.
    held: list[tuple[Rows, np.ndarray | None]] = dataclasses.field(default_factory=list)
    least_rows: int = 0  # that the first pass will have, as far as is known
    entries: list[Entry] | None = None  # how each of several values of l2 did

    def begin_pass(self, *, repeat: bool) -> None:
        if repeat and self.head is not None:
            self.learner, self.head = self._started(self.head), None
        if self.learner is not None:
            self.learner.begin_pass(repeat=repeat)
        self.chunks, self.pass_rows, self.pass_mass, self.kept_share = 0, 0, 0.0, 1.0
        in_memory = learner_class(self.settings).holds_rows
        if self.settings.intervals and not in_memory and (repeat or self.sandwich is None):
            self.sandwich = Sandwich(self.settings, self._loss, Sums.blank(self.watched))
        self.held = []

    @property
    def _loss(self) -> Loss:
        return labels.loss_for(self.settings, self.classes)

    def watch(self, names: list[str] | None, width: int) -> None:
        """Before the first pass, look up the columns that `intervals_for` names."""
        if self.settings.intervals_for is not None:
            self.watched = parameters.columns_shown(self.settings, names, width, self._loss.outputs)

    @property
    def _kind(self) -> type[Learner]:
        return Contest if self.settings.l2_values else learner_class(self.settings)

    def _started(self, first: Rows) -> Learner:
        head = first.take(slice(HEAD_ROWS))
        if not _adds_up(head):
            raise DivergenceError("X has values too large to add up. Rescale them.")
        loss = labels.loss_for(self.settings, self.classes)
        learner = self._kind.start(self.settings, loss, head)
        if isinstance(learner, Contest):
            learner.expect(self.least_rows)
        learner.begin_pass(repeat=False)
        learner.learn(first)
        return learner

    def _learn(self, part: Rows, last: bool) -> None:
        if self.learner is not None:
            return self.learner.learn(part)
        if self.head is not None:
            wanted = HEAD_ROWS - self.head.size
            first = rows.concatenate([self.head, part.take(slice(wanted))])
            self.head, rest = None, part.take(slice(wanted, None))
            self._learn(first, last=False)
            return self._learn(rest, last) if rest.size else None
        too_big_to_copy = last and part.X.size > _HELD_ENTRIES
        if part.size >= HEAD_ROWS or too_big_to_copy or learner_class(self.settings).holds_rows:
            self.learner = self._started(part)
        else:
            self.head = rows.concatenate([part])

    def _learn_and_sum(
        self, part: Rows, groups: np.ndarray | None, last: bool, threads: contextlib.ExitStack
    ) -> None:
        if self.sandwich is None:
            self.held += [(part, groups)] if self.settings.intervals else []
            return self._learn(part, last)
        for piece in self.sandwich.pieces(part):
            with one_blas_thread(wanted=self.sandwich.has_small_products):
                self._learn(piece, last)
                self.sandwich.add(piece, groups, self._estimate)
            threads.enter_context(self.sandwich.summing_aside())  # once it is known to be sparse

    def _estimate(self) -> np.ndarray:
        assert self.learner is not None  # the sandwich's first block is longer than the head
        return parameters.usable_estimate(self.learner.current_theta())

    def with_intervals(
        self,
        outcome: Outcome,
        names: list[str] | None,
        chunks: Callable[[], Iterable[Chunk]] | None = None,
    ) -> tuple[Outcome, Intervals | None]:
        """The outcome of `end_pass` less aliased columns, and its intervals, if any are wanted.

        `chunks` gives all the rows again. They are read only if the sums of the pass are too rough.
        """
        if not self.settings.intervals:
            return outcome, None
        theta = outcome.theta

        def exactly(parts: Parts) -> covariance.Inference:
            blank = Sandwich(self.settings, self._loss, Sums.blank(self.watched))
            return covariance.from_sums(blank.summed_at(theta, parts), theta, names)

        if self.sandwich is None:
            found = exactly(lambda: self.held)
        else:
            with one_blas_thread(wanted=self.sandwich.has_small_products):
                found = covariance.from_sums(self.sandwich.finished(theta), theta, names)
        if chunks is not None and not found.is_precise:
            found = exactly(
                lambda: (
                    (part, chunk.groups)
                    for chunk in chunks()
                    for part in labels.rows_of(chunk, self.classes, None)
                )
            )
        return outcome._replace(theta=found.theta), found.intervals

    @property
    def turn(self) -> int:
        """The number of the random order for this pass."""
        return 0 if self.settings.protocol else self.passes  # Bottou shuffles once

    def _parts(self, chunk: Chunk) -> Iterator[Rows]:
        """A chunk's rows in the order of learning. Each part must be learned before the next."""
        settings, size = self.settings, len(chunk.y)
        rng = np.random.default_rng([settings.seed, self.turn, self.chunks])
        if settings.half_life is None:
            order = permutation(size, rng) if settings.shuffle else None
            yield from labels.rows_of(chunk, self.classes, order)
            return
        forgetting = Forgetting(settings.half_life)
        for part in labels.rows_of(chunk, self.classes, None, max(forgetting.span, 2**16)):
            for piece in forgetting.pieces(part, self.age, rng if settings.shuffle else None):
                yield piece
                self.age += piece.size
                if self.age % forgetting.span == 0:
                    self._forget(forgetting.share, forgetting.span)

    def _forget(self, share: float, span: int) -> None:
        self.pass_mass, self.kept_share = share * self.pass_mass, share * self.kept_share
        if self.learner is not None:
            self.learner.forget(share, span)
        elif self.head is not None:
            self.head = self.head._replace(weights=share * self.head.weights)

    def _require_memory(self, width: int, epochs: int) -> None:
        outputs = self._loss.outputs
        require_memory(
            width * self._kind.feature_bytes(self.settings, outputs, epochs),
            f"A fit of {outputs:,} × {width:,} weights",
            'Use fewer features or classes. Of the methods, "sgd" takes the least.',
        )

    def has_room_for(self, epochs: int) -> bool:
        try:
            self._require_memory(self.width, epochs)
        except InputError:
            return False
        return True

    def feed(
        self, chunk: Chunk, *, advance: Callable[[int], object] | None = None, last: bool = False
    ) -> None:
        """Learn from a chunk, shuffled if so set. `advance(rows)` is told of the progress."""
        labels.check_targets(chunk, self.settings, self.classes)
        width, outputs = chunk.X.shape[1], self._loss.outputs
        self._require_memory(width, self.epochs)
        if self.settings.intervals:
            parameters.check_supported(self.settings, outputs, width)
        elif chunk.groups is not None:
            raise InputError(
                'groups is for intervals. Fit with intervals="plug-in", or leave it out.'
            )
        size, holds_rows = len(chunk.y), learner_class(self.settings).holds_rows
        if (
            holds_rows
            or size < HEAD_ROWS
            or (chunk.weights is not None and not chunk.weights.all())
        ):
            check_finite(chunk.X, chunk.first_row)  # no score will show it in time
        if holds_rows:
            owned = chunk if last else chunk._replace(X=chunk.X.copy())  # a stream may reuse it
            parts = labels.rows_of(owned, self.classes, None, max(1, size))
        else:
            parts = self._parts(chunk)
        try:
            with contextlib.ExitStack() as threads:
                for part in parts:
                    self._learn_and_sum(part, chunk.groups, last, threads)
                    self.pass_rows += part.size
                    self.pass_mass += float(part.weights.sum())
                    if advance is not None:
                        advance(part.size)
        except DivergenceError:
            check_finite(chunk.X, chunk.first_row)
            raise
        self.chunks, self.width = self.chunks + 1, max(self.width, width)

    def end_pass(self, observe: Observer) -> Outcome:
        learner = self.learner if self.head is None else self._started(self.head)
        if learner is None or not self.pass_rows:
            raise NoWeightError("There are no rows to learn from, or their weights are all zero.")
        outcome = learner.end_pass(observe)
        if self.settings.intervals and outcome.rule == Wide.name:
            raise InputError(parameters.TOO_LONG)
        self.passes += 1
        if isinstance(learner, Contest):
            self.entries, best = learner.entries, learner.best.learner
            self.settings, self.learner = best.settings, best if self.head is None else None
        return outcome._replace(theta=rows.padded(outcome.theta, 1 + self.width))

    def state(self) -> Stored:
        """Plain arrays, valid between any two calls. They are not copied."""
        head = None if self.head is None else PackedRows.of(self.head, dense=not self.head.sparse)
        sums = self.sandwich.sums if self.sandwich else None
        at = _Position(self.passes, self.chunks, self.pass_rows, self.width, head, sums)
        mass = None if self.pass_mass == self.pass_rows else self.pass_mass
        own = stored(at._replace(pass_mass=mass, age=self.age or None))
        return own | (stored(self.learner.state, _LEARNER) if self.learner else {})

    @classmethod
    def restore(cls, settings: Settings, classes: np.ndarray | None, state: Stored) -> Self:
        """A trainer that goes on from a copy of `state`."""
        trainer, at = cls(settings, classes), restored(_Position, state)
        trainer.passes, trainer.chunks = at.passes, at.chunks
        trainer.pass_rows, trainer.width = at.pass_rows, at.width
        trainer.pass_mass, trainer.age = at.pass_mass or at.pass_rows, at.age or 0
        trainer.head = at.head.unpacked() if at.head else None
        if at.sandwich:
            trainer.sandwich = Sandwich(settings, trainer._loss, at.sandwich)
            trainer.watched = at.sandwich.watched
        if any(name.startswith(_LEARNER) for name in state):
            kind, loss = learner_class(settings), labels.loss_for(settings, classes)
            trainer.learner = kind(settings, loss, restored(kind.state_type, state, _LEARNER))
        return trainer
