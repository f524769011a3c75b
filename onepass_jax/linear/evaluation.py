"""How well parameters do on a set of rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.linear.common import products
from onepass_jax.linear.common.rows import Rows
from onepass_jax.linear.inputs import labels
from onepass_jax.linear.inputs.arrays import Chunk, RowNumbers, check_finite
from onepass_jax.linear.settings import Settings

_EXACT_SCORES = 2**18  # distinct ones, past which neighbours are merged; they take 6 MiB
_MERGED_SCORES = 2**14  # runs of them for each class, so that a run has a tiny share of the pairs


class _Means(NamedTuple):
    loss: float
    error: float | None
    cost: float


class Evaluation(_Means):
    """Weighted scores on some rows. It unpacks as `loss, error, cost`; what does not apply is None.

    Attributes:
        loss, error: The mean loss, and a classifier's error rate.
        cost: `loss` plus the penalty.
        auc: For two classes, the area under the ROC curve, if both occur.
        r2: For numbers, the share of y's variance that the predictions explain, if y varies.
        deviance: The mean deviance, for a loss that is a likelihood.
    """

    auc: float | None = None
    r2: float | None = None
    deviance: float | None = None

    def __repr__(self) -> str:
        more = {name: value for name, value in vars(self).items() if value is not None}
        return f"Evaluation({', '.join(f'{k}={v!r}' for k, v in (self._asdict() | more).items())})"


class _Ranking:
    """The weight of each of two classes at each score, in bounded memory."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []  # of shape (3, n): scores, negatives and positives

    def add(self, z: np.ndarray, rows: Rows) -> None:
        positive = rows.weights * (rows.y > 0)
        self._parts.append(np.array([z, rows.weights - positive, positive]))
        if sum(part.shape[1] for part in self._parts) > _EXACT_SCORES:
            table = self._sorted()
            if table.shape[1] > _EXACT_SCORES // 2:
                shares = (table[1:] / np.maximum(table[1:].sum(1, keepdims=True), 1e-300)).sum(0)
                ends = np.r_[0, np.cumsum(shares) * _MERGED_SCORES].astype(int)
                table = self._merged(table, ends[:-1] + ends[1:])  # a common score stays by itself
            self._parts = [table]

    def _sorted(self) -> np.ndarray:
        table = np.hstack(self._parts)
        table = table.take(np.argsort(table[0]), axis=1)
        return self._merged(table, table[0])

    @staticmethod
    def _merged(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Each run of equal keys as one entry, at its middle score."""
        starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
        middles = (starts + np.r_[starts[1:], len(keys)]) // 2
        return np.vstack([table[0, middles], np.add.reduceat(table[1:], starts, axis=1)])

    def auc(self) -> float | None:
        _, negative, positive = self._sorted()
        if not (negative.any() and positive.any()):
            return None
        negative, positive = negative / negative.sum(), positive / positive.sum()
        return float(positive @ (np.cumsum(negative) - negative / 2))


class _Errors:
    """The sums behind R². y is taken about its first value, so that a large one loses no digits."""

    def __init__(self) -> None:
        self._origin: float | None = None
        self._sums = np.zeros(4)

    def add(self, predicted: np.ndarray, rows: Rows) -> None:
        self._origin = rows.y[0] if self._origin is None else self._origin
        y, weights = rows.y - self._origin, rows.weights
        self._sums += (
            weights.sum(),
            weights @ y,
            weights @ y**2,
            weights @ (predicted - rows.y) ** 2,
        )

    def r2(self) -> float | None:
        mass, total, squares, errors = self._sums
        spread = squares - total * (total / mass)
        return float(1 - errors / spread) if spread > 0 else None


def checked_scores(rows: Rows, theta: np.ndarray, first_row: RowNumbers = 0) -> np.ndarray:
    z = products.scores(rows, theta)
    if not np.isfinite(z).all():
        check_finite(rows.X, first_row)
        raise InputError("X has values so large that a score overflows. Rescale or drop them.")
    return z


def class_indices(z: np.ndarray) -> np.ndarray:
    return (z[:, 0] > 0).astype(np.intp) if z.shape[1] == 1 else z.argmax(1)


def evaluate(
    theta: np.ndarray,
    chunks: Iterable[Chunk],
    settings: Settings,
    classes: np.ndarray | None,
    *,
    ranks: bool = True,
    price: float = 0.0,
) -> Evaluation:
    """Without `ranks` there is no AUC, whose sorting can take longer than all the rest.

    `price` is that of the default penalty, as in `Outcome`.
    """
    loss = labels.loss_for(settings, classes)
    scalar, ranking, errors = loss.scalar, _Ranking(), _Errors()
    ranks = ranks and scalar.classifies and loss.outputs == 1
    total = least = wrong = weight = 0.0
    for chunk in chunks:
        labels.check_targets(chunk, settings, classes)
        for rows in labels.rows_of(chunk, classes, order=None):
            z = checked_scores(rows, theta, chunk.first_row)
            total += float(rows.weights @ loss.value(z, rows.y))
            weight += float(rows.weights.sum())
            if scalar.classifies:
                wrong += float(rows.weights @ (class_indices(z) != np.maximum(rows.y, 0)))
            else:
                least += float(rows.weights @ scalar.least_value(rows.y))
                with np.errstate(over="ignore"):  # R² is then −∞
                    errors.add(scalar.mean(z[:, 0]), rows)
            if ranks:
                ranking.add(z[:, 0], rows)
    if not weight:
        raise InputError("There are no rows to evaluate on, or their weights are all zero.")
    penalty = price + settings.l2 / 2 * float(np.vdot(theta[1:], theta[1:]))
    error = wrong / weight if scalar.classifies else None
    found = Evaluation(total / weight, error, total / weight + penalty)
    found.auc = ranking.auc() if ranks else None
    found.r2 = None if scalar.classifies else errors.r2()
    found.deviance = 2 * max(total - least, 0.0) / weight if scalar.is_likelihood else None
    return found
