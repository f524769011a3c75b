"""The numbers of rows and of weights, n and k, for the small-sample factors. They follow fixest.

A row that is alone in its level is fitted exactly and tells nothing of any other weight, so neither
it nor its level counts. With groups, nor does a level that lies within one group.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from onepass_jax.linear.intervals.clusters import GroupSums
from onepass_jax.linear.intervals.sandwich import Sandwich

_MOST_ROUNDS = 50  # of removing rows that are alone; each can leave others so, but ever fewer
_ROUNDING = 1e-9  # of a sum that would be 0 but for centring or cancellation, beside its scale


class Freedom(NamedTuple):
    rows: float  # n
    weights: float  # k
    weights_across_groups: float  # k, less the levels that lie within a group
    singletons: int  # the rows that were alone
    is_spent: np.ndarray  # for each column, whether only those rows have it


def counted(
    sandwich: Sandwich, rows: int, aliased: np.ndarray, groupings: list[GroupSums]
) -> Freedom:
    """For a fit to so many `rows`, which left out the columns `aliased`."""
    settings, loss, columns = sandwich.settings, sandwich.loss, sandwich.columns
    curvature = sandwich.sums.hessian.diagonal().reshape(columns, -1)
    penalty = settings.l2 * sandwich.sums.mass * (np.arange(columns) > 0)[:, None]
    # A penalised weight takes up only a share of a degree of freedom.
    shares = (curvature > 0) * (
        1 - (penalty / np.where(curvature > 0, curvature + penalty, 1)) ** 2
    )
    alone, is_spent = _singletons(sandwich)
    counts = shares.sum(1) * (1 - loss.softmax / loss.outputs) * ~is_spent
    counts[0] *= settings.fit_intercept
    counts[aliased] = 0
    is_across = np.ones(columns, bool)
    for groups in groupings:
        is_across[1:] &= _groups_with(sandwich, groups)[1:] > 1
    rest = rows - float(shares[alone].mean(1).sum())
    return Freedom(rest, float(counts.sum()), float(counts @ is_across), len(alone), is_spent)


def _singletons(sandwich: Sandwich) -> tuple[np.ndarray, np.ndarray]:
    """A column for each row that is alone, and which columns no other row has.

    If one row alone has column j, row j of H is a multiple of that row. So it can be taken off H
    and off the columns' counts, which may leave another row alone.
    """
    left, found = sandwich.sums.entries.copy(), [np.zeros(0, int)]
    if not (left[1:] == 1).any():
        return found[0], left == 0
    hessian = sandwich.hessian_of_columns()
    sizes = np.sqrt(abs(hessian.diagonal()))
    if isinstance(hessian, np.ndarray):  # in a sparse one, no rare column is centred
        uncentre = np.eye(len(hessian))
        uncentre[:, 0] += sandwich.sums.centre
        hessian = scipy.sparse.csr_array(uncentre @ hessian @ uncentre.T)
    for _ in range(_MOST_ROUNDS):
        alone = 1 + np.flatnonzero(left[1:] == 1)
        if not len(alone):
            break
        block = hessian[alone].tocoo()
        is_entry = abs(block.data) > _ROUNDING * sizes[alone[block.row]] * sizes[block.col]
        # A row that is alone in two factors must be taken once, by the first of its columns.
        is_earlier = is_entry & (left[block.col] == 1) & (block.col < alone[block.row])
        own = hessian.diagonal()[alone]
        is_first = np.bincount(block.row[is_earlier], minlength=len(alone)) == 0
        is_entry &= (is_first & (own > 0))[block.row]
        row, column = block.row[is_entry], block.col[is_entry]
        roots = block.data[is_entry] / np.sqrt(own[row])
        taken = scipy.sparse.csr_array((roots, (row, column)), shape=block.shape)
        hessian = hessian - taken.T @ taken
        left -= np.bincount(column, minlength=len(left))
        left[alone] = 0
        found.append(alone[is_first])
    return np.concatenate(found), left <= 0


def _groups_with(sandwich: Sandwich, groups: GroupSums) -> np.ndarray:
    """For each column, the number of groups whose rows have it, as their gradients show."""
    outputs, gradients = sandwich.loss.outputs, groups.gradients
    if isinstance(gradients, np.ndarray):
        centred = gradients.reshape(len(gradients), -1, outputs)
        width = centred.shape[1]
        plain = centred + sandwich.sums.centre[:width, None] * centred[:, :1]
        sizes = np.sqrt(abs(sandwich.sums.spread.diagonal())).reshape(-1, outputs)[:width]
        columns = np.nonzero((abs(plain) > _ROUNDING * sizes).any(2))[1]
    else:
        columns = gradients[:, ::outputs].indices
    return np.bincount(columns, minlength=sandwich.columns)
