"""What the implicit Kalman rule takes from the first rows: offsets, a block and a prior."""

from typing import NamedTuple

import numpy as np

from onepass_jax.compiled import simd
from onepass_jax.core.arrays import Sparse

# However small λ is, the prior lets the features outside the block give a score this variance at
# most, and all features twice this. With a wider prior, the first rows are fitted so hard that one
# pass cannot undo it.
_SCORE_VARIANCE = 5.0
_SAME_UNIT = np.log(10)  # mean squares within this factor of the usual one count as equal to it
_BLOCK_ENTRIES = 2**20  # of the covariances of all outputs: 8 MiB
# The share of a column's mean square that its mean makes up: past these, it lies to one side of
# zero (by 0.6 standard deviations), or very far out (by 10).
_ONE_SIDED, _FAR_OUT = 0.25, 0.99


class Profile(NamedTuple):
    """For each column up to the last one used."""

    squares: np.ndarray  # the mean square
    filled: np.ndarray  # the share of rows in which it is not zero


def profile(X: Sparse) -> Profile:
    """Of a CSR matrix with no duplicate entries."""
    stored = X.data != 0
    indices, values = X.indices[stored], X.data[stored]
    return Profile(np.bincount(indices, values**2) / X.shape[0], np.bincount(indices) / X.shape[0])


def offsets_of(X: Sparse, columns: Profile) -> np.ndarray:
    """The means of the columns that lie to one side of zero, and 0 for the others.

    Such columns are correlated through their means. The block copes with a few, unless they lie
    very far out, and then the rows need not be copied.
    """
    common = np.flatnonzero(columns.filled > 0.5)  # centring at most doubles their entries
    means = X[:, common].sum(0) / X.shape[0]
    share = means**2 / np.maximum(columns.squares[common], np.finfo(float).tiny)
    moved = share > (_ONE_SIDED if (share > _ONE_SIDED).sum() > simd.LANES else _FAR_OUT)
    return np.bincount(common[moved], means[moved]).astype(float)


def block_and_floors(
    columns: Profile, outputs: int, *, is_table: bool
) -> tuple[np.ndarray, int, np.ndarray, float]:
    """The block's columns and its size, then the least precision of each column and of a new one.

    The floors follow the columns' units. The block takes the columns that are largest in those.
    Like units count as one, unless the default penalty has found that this `is_table`.
    """
    used = np.flatnonzero(columns.squares)
    if not len(used):
        return used, 2 * simd.LANES, np.zeros(0), 1 / _SCORE_VARIANCE
    logs = np.log(columns.squares[used] / columns.filled[used])
    usual = np.median(logs)
    far = logs - usual
    merged = 0 if is_table else far * _SAME_UNIT**2 / np.maximum(far**2, _SAME_UNIT**2)
    units = np.exp(usual + far - merged)
    shares = columns.squares[used] / units

    # Half as many places as a row has entries, but 32 to 256; or all the columns, if they fit.
    size = simd.LANES * int(np.clip(columns.filled.sum() / 2 // simd.LANES, 2, 16))
    whole = simd.LANES * (len(used) // simd.LANES + 1)
    if whole <= 16 * simd.LANES and outputs * whole**2 <= _BLOCK_ENTRIES:
        size = max(size, whole)
    ranked = np.argsort(-shares.astype(np.float32), kind="stable")  # rounding must not break a tie
    strength = max(shares[ranked[size - 1 :]].sum(), shares.sum() / 2) / _SCORE_VARIANCE
    floors = np.full(len(columns.squares), typical := float(strength * np.exp(usual)))
    floors[used] = strength * units
    return used[ranked[: size - 1]], size, floors, typical
