"""The loop over epochs, and the history that it keeps."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from onepass_jax.core.progress import progress_bar
from onepass_jax.linear.common.learner import Outcome
from onepass_jax.linear.evaluation import Evaluation, evaluate
from onepass_jax.linear.inputs.arrays import Chunk
from onepass_jax.linear.inputs.sources import Source
from onepass_jax.linear.training.trainer import Trainer


class Epoch(NamedTuple):
    """A line of a model's history: a pass, or an iteration of a batch solver.

    `seconds` counts all training so far, and leaves out the time spent measuring. What was not
    measured is None.
    """

    epoch: int
    seconds: float
    progressive_loss: float | None
    cost: float | None
    test_loss: float | None
    test_error: float | None


class Recorder:
    """Runs passes against a clock, which starts when it is made."""

    def __init__(self, history: list[Epoch], test: Source | None, track_cost: bool) -> None:
        self.history, self._test, self._track_cost = history, test, track_cost
        self._started = time.perf_counter() - (history[-1].seconds if history else 0.0)
        self.tested: Evaluation | None = None  # the latest scores on the test set

    def finish_pass(self, trainer: Trainer, source: Source, chunks: Iterable[Chunk]) -> Outcome:
        """Feed `chunks`, which are the rest of a pass over `source`, and add to the history."""

        def record(
            theta: np.ndarray,
            cost: float | None,
            progressive: float | None = None,
            price: float = 0.0,
        ) -> None:
            paused, model = time.perf_counter(), (trainer.settings, trainer.classes)
            if cost is None and self._track_cost:
                cost = evaluate(theta, source.chunks(), *model, ranks=False, price=price).cost
            self.tested = (
                evaluate(theta, self._test.chunks(), *model, price=price) if self._test else None
            )
            test = self.tested[:2] if self.tested else (None, None)
            seconds = paused - self._started
            self.history.append(Epoch(len(self.history) + 1, seconds, progressive, cost, *test))
            self._started += time.perf_counter() - paused

        recorded = len(self.history)
        total = source.rows or source.estimated_rows
        with progress_bar(total, description=f"epoch {recorded + 1}", unit=" rows") as bar:
            for chunk in chunks:
                trainer.feed(chunk, advance=bar.update, last=len(chunk.y) == source.rows)
        outcome = trainer.end_pass(record)
        if len(self.history) == recorded:
            progressive = outcome.progressive_loss
            record(
                outcome.theta,
                None,
                None if progressive is None else float(progressive),
                outcome.price,
            )
        return outcome
