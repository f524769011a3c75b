"""A linear model on rows, in the eigenbasis of H, with the fourth moments measured on the rows.

At the error u, the noise of the gradient along each mode is G's diagonal plus terms in u. Modes of
nearly one eigenvalue share a bin, and those terms are tables over the bins. Everything here is
whitened: a mode's error counts as h·u², and its noise as its variance over h.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.theory import work

MOST_MODES = 10_000  # H's eigenvectors take minutes at this size, and grow as its cube
_BINS = 32  # even in log h; the tables' cost grows as the cube of this
_ROWS_AT_ONCE = 2048


class Scores(NamedTuple):
    """Some rows, each with m scores whose Hessian is diagonal. Copies are targets that share modes.

    Attributes:
        along: (rows, m, modes): how a whitened unit of each mode moves each score.
        slope: (rows, m, copies): the loss's derivative in each score, at w*.
        curvature: (rows, m): its second derivative.
        third: (rows, m): its third, or None if the loss is quadratic.
        weights: (rows,): each row's share of the mean.
    """

    along: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray
    third: np.ndarray | None
    weights: np.ndarray


class Nonlinearity(NamedTuple):
    """What a loss that is not quadratic adds.

    Attributes:
        drift: (modes, bins): the mean gradient that a unit of variance in each bin causes.
        score_variance: (bins,): the variance of a typical row's scores, from the same.
        start_factor: By how much the error that is left of the start may be misjudged.
    """

    drift: np.ndarray
    score_variance: np.ndarray
    start_factor: float


class RowModes(NamedTuple):
    """The first six have an entry for each mode. Only these six are not whitened.

    Attributes:
        eigenvalues: h.
        init: w₀.
        optimum: w*.
        noise: G's diagonal.
        from_rows: The part of h that is not the penalty's.
        bins: The number of each mode's bin.
        of_mean: (bins, 1 + bins, 1 + bins): each bin's noise beyond G is this quadratic form in
            (1, c), where the mean error is c times the first one in each bin.
        of_rest: (bins, bins): the same from what c leaves of the mean, by E[z_i²z_j²].
        of_variance: The same from the variance, under each of the two closures.
        nonlinearity: None for least squares.
    """

    eigenvalues: np.ndarray
    init: np.ndarray
    optimum: np.ndarray
    noise: np.ndarray
    from_rows: np.ndarray
    bins: np.ndarray
    of_mean: np.ndarray
    of_rest: np.ndarray
    of_variance: tuple[np.ndarray, np.ndarray]
    nonlinearity: Nonlinearity | None


def require_few_modes(count: int, what: str) -> None:
    if count > MOST_MODES:
        raise InputError(
            f"H is decomposed for at most {MOST_MODES:,} {what}, but here are {count:,}. Keep "
            'fewer columns; or pass optimum="unknown", and a study records the loss.'
        )


def parts_of(rows: int, size: int = _ROWS_AT_ONCE) -> Iterable[slice]:
    for first in range(0, rows, size):
        work.count(min(size, rows - first))
        yield slice(first, first + size)


def one_score_chunks(
    x: np.ndarray,
    eigenvalues: np.ndarray,
    basis: np.ndarray,
    slopes: np.ndarray,
    curvature: np.ndarray,
    third: np.ndarray | None,
) -> list[Scores]:
    """The rows along H's whitened eigenvectors, where float32 holds them whatever their units."""
    whitened, weights = basis / np.sqrt(abs(eigenvalues)), np.full(len(x), 1 / len(x))
    return [
        Scores(
            (x[part] @ whitened).astype(np.float32)[:, None],
            slopes[part, None],
            curvature[part, None],
            None if third is None else third[part, None],
            weights[part],
        )
        for part in parts_of(len(x))
    ]


def start_factor(eigenvalues: np.ndarray, error: np.ndarray, gradient: np.ndarray) -> float:
    """By how much a quadratic may misjudge what is left of the start. All three are by mode.

    One measure is where a Newton step from the start lands. The other is for a start where the
    loss is flatter than at w*, from which a run is late by some time constants.
    """
    risk = eigenvalues @ error**2
    if risk <= 1e-12:  # the gradient is then mostly that of w*'s own rounding
        return 1.0
    misses = (gradient - eigenvalues * error) ** 2 / eigenvalues / risk
    # Slow modes are pushed only while the fast ones last. On softmaxes they showed a third of it.
    felt = np.minimum(1, eigenvalues * risk / (eigenvalues**2 @ error**2))
    miss = np.sqrt(max(misses @ felt**2, misses.sum() / 4))
    delay = risk / max(error @ gradient, 1e-300) - 1
    return float(min(max(1 + miss, np.exp(min(delay, 20))), 1e8))


def measure(
    chunks: Callable[[], Iterable[Scores]],
    eigenvalues: np.ndarray,
    init: np.ndarray,
    optimum: np.ndarray,
    start_factor: float = 1.0,
) -> RowModes:
    """The tables, from the rows that `chunks()` gives.

    Args:
        chunks: It is called once if a row has several scores, and else four times.
        eigenvalues: They rise.
        init: (modes, copies).
        optimum: The same.
        start_factor: As in `Nonlinearity`.
    """
    h = eigenvalues
    if not h[0] > 1e-14 * h[-1]:
        raise InputError(
            "The eigenvalues of H span more than float64 can tell apart. Pass "
            'scale="standard", or add a penalty, l2 > 0.'
        )
    logs = np.log(h / h[0])
    places = np.minimum(logs / max(logs[-1], 1e-3) * _BINS, _BINS - 1).astype(int)
    _, starts, bins = np.unique(places, return_index=True, return_inverse=True)
    sums = _Sums(starts, np.sqrt(h)[:, None] * (init - optimum))
    for chunk in chunks():
        sums.add(chunk)

    from_rows = sums.curvature
    mass = np.maximum(np.add.reduceat(from_rows, starts), 1e-12)
    of_rest = (sums.squares - np.diag(np.add.reduceat(from_rows**2, starts))) / mass
    of_variance = of_rest, of_rest
    if sums.scores == 1:
        of_variance = _correlated(chunks, h, starts, from_rows, of_rest)
    means = sums.mean_gradients
    of_mean = sums.products - np.add.reduceat(means @ means.swapaxes(1, 2), starts)
    of_mean[:, 0, 0] = 0
    noise = h * np.maximum(sums.noise - np.sum(means[:, 0] ** 2, axis=1), 0)
    nonlinearity = None
    if sums.drift is not None:
        typical = sums.score_variance / sums.influence / mass
        nonlinearity = Nonlinearity(sums.drift / mass, typical, start_factor)
    modes = _without_copies(h, init, optimum, noise, h * from_rows, bins)
    return RowModes._make([*modes, of_mean, of_rest, of_variance, nonlinearity])


class _Sums:
    """Means over the rows. `starts` has each bin's first mode, and `error` is the first error."""

    def __init__(self, starts: np.ndarray, error: np.ndarray) -> None:
        self._starts, self._error = starts, error
        self._bins = list(map(slice, starts, [*starts[1:], None]))
        (modes, copies), bins = error.shape, len(starts)
        self.scores, self.influence = 0, 0.0
        self.noise, self.curvature = np.zeros(modes), np.zeros(modes)
        self.mean_gradients = np.zeros((modes, 1 + bins, copies))
        self.products, self.squares = np.zeros((bins, 1 + bins, 1 + bins)), np.zeros((bins, bins))
        self.score_variance = np.zeros(bins)
        self.drift: np.ndarray | None = None

    def add(self, chunk: Scores) -> None:
        along, slope, curvature, third, weights = chunk
        rows, self.scores, modes = along.shape
        flat, bins = along.reshape(-1, modes), len(self._bins)
        # The slope at w*, and its change for each bin's first error: (rows, m, 1 + bins, copies).
        moves = np.stack([flat[:, b] @ self._error[b] for b in self._bins], axis=1)
        moves = curvature[..., None, None] * moves.reshape(rows, self.scores, bins, -1)
        slopes = np.concatenate([slope[:, :, None], moves], axis=2)
        weighted = (weights[:, None, None, None] * slopes).reshape(len(flat), -1)
        self.mean_gradients += _product(flat.T, weighted).reshape(self.mean_gradients.shape)

        squares = flat**2
        self.curvature += _product((weights[:, None] * curvature).ravel(), squares)
        variances = _by_bin(squares, self._starts).reshape(rows, self.scores, bins)
        if self.scores == 1:
            self._add_one_score(chunk, squares, variances[:, 0], slopes[:, 0])
        else:
            self._add_scores(chunk, slopes[..., 0])
        if third is not None:
            pulls = (weights[:, None] * third / 2)[..., None] * variances
            drift = _product(flat.T, pulls.reshape(-1, bins))
            self.drift = drift if self.drift is None else self.drift + drift
            # A row counts by its leverage, which is its share of the noise.
            spread = np.einsum("nm,nmb->nb", curvature, variances)
            influence = weights * spread.sum(axis=1)
            self.score_variance += influence / (curvature.sum(axis=1) + 1e-300) @ spread
            self.influence += influence.sum()

    def _add_one_score(
        self, chunk: Scores, squares: np.ndarray, by_bin: np.ndarray, slopes: np.ndarray
    ) -> None:
        weighted = chunk.weights[:, None] * by_bin
        self.noise += _product(chunk.weights * np.sum(slopes[:, 0] ** 2, axis=1), squares)
        pairs = (slopes @ slopes.swapaxes(1, 2)).reshape(len(slopes), -1)
        self.products += (weighted.T @ pairs).reshape(self.products.shape)
        self.squares += weighted.T @ (chunk.curvature**2 * by_bin)

    def _add_scores(self, chunk: Scores, slopes: np.ndarray) -> None:
        along, weights = chunk.along, chunk.weights[:, None, None]
        gradients = slopes[:, None, :, 0].astype(along.dtype) @ along
        self.noise += chunk.weights @ gradients[:, 0] ** 2
        grams = np.stack([along[..., b] @ along[..., b].swapaxes(1, 2) for b in self._bins])
        weighted = (weights * slopes).reshape(-1, slopes.shape[2]).T
        for products, gram in zip(self.products, grams, strict=True):
            products += weighted @ (gram @ slopes).reshape(weighted.shape[::-1])
        both = weights * chunk.curvature[:, :, None] * chunk.curvature[:, None]
        self.squares += (grams * both).reshape(len(grams), -1) @ grams.reshape(len(grams), -1).T


def _correlated(
    chunks: Callable[[], Iterable[Scores]],
    h: np.ndarray,
    starts: np.ndarray,
    from_rows: np.ndarray,
    uncorrelated: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Tables for errors that are correlated across modes, as a large or a rare row makes them.

    One table is exact for the covariance at which SGD settles under the noise G. That covariance
    causes noise of its own, which leans further towards such rows, and gives another. The first
    closure is their mean. The second adds their gap to it, entry by entry, so that nothing cancels.
    """
    settling = h[:, None] * h / (h[:, None] + h) / h[-1]

    def settled(strengths: list[np.ndarray]) -> np.ndarray:
        noise, largest = np.zeros_like(settling), max(each.max() for each in strengths)
        for chunk, strength in zip(chunks(), strengths, strict=True):
            z, roots = chunk.along[:, 0], np.sqrt(chunk.weights * strength / largest)
            scaled = z * roots[:, None].astype(z.dtype)
            noise += scaled.T @ scaled
        return noise * settling

    def table(covariance: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """With the variance of each row's slope."""
        total, strengths = np.zeros_like(uncorrelated), []
        for chunk in chunks():
            z = chunk.along[:, 0]
            sent = chunk.curvature**2 * _by_bin(z * _product(z, covariance), starts)
            total += (chunk.weights[:, None] * _by_bin(z**2, starts)).T @ sent
            strengths.append(np.abs(sent.sum(axis=1)))
        own = from_rows * np.diag(covariance)
        total -= np.diag(np.add.reduceat(from_rows * own, starts))
        return total / np.maximum(np.add.reduceat(own, starts), 1e-300), strengths

    squares = [np.sum(chunk.slope[:, 0] ** 2, axis=1) for chunk in chunks()]
    # Rows that are fitted exactly keep a little weight, so that every mode has some variance.
    least = 1e-3 * np.concatenate(squares).mean() or 1.0
    first, strengths = table(settled([each + least for each in squares]))
    second = table(settled(strengths))[0]
    return (first + second) / 2, (first + second) / 2 + np.abs(second - first)


def _without_copies(
    h: np.ndarray,
    init: np.ndarray,
    optimum: np.ndarray,
    noise: np.ndarray,
    *others: np.ndarray,
) -> list[np.ndarray]:
    """The mean of all copies of a mode stays in the plane of its first error and its w*."""
    if init.shape[1] == 1:
        return [h, init[:, 0], optimum[:, 0], noise, *others]
    size = np.linalg.norm(init - optimum, axis=1)
    direction = (init - optimum) / np.where(size > 0, size, 1)[:, None]
    along = np.sum(direction * optimum, axis=1)
    rest = np.linalg.norm(optimum - along[:, None] * direction, axis=1)
    kept = rest > 1e-9 * np.linalg.norm(optimum, axis=1)
    firsts = [h, size + along, along, noise, *others]
    seconds = [h, rest, rest, 0 * noise, *others]
    return [np.append(a, b[kept]) for a, b in zip(firsts, seconds, strict=True)]


def _by_bin(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, starts, axis=1).astype(np.float64)


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """In the narrower of the two dtypes, as the whitened rows are float32 for speed."""
    dtype = min(left.dtype, right.dtype)
    return left.astype(dtype, copy=False) @ right.astype(dtype, copy=False)
