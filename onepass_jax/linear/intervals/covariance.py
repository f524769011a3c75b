"""From the sums H and G to a fit's covariance, and the reasons to doubt it."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.special on first use

from onepass_jax.core.errors import DivergenceError, OnePassWarning, check_level
from onepass_jax.core.numbers import normal_quantile
from onepass_jax.linear.common.design import AnyMatrix
from onepass_jax.linear.common.learner import TOO_LARGE
from onepass_jax.linear.intervals import aliasing, freedom, parameters
from onepass_jax.linear.intervals.bread import solved, uncentring
from onepass_jax.linear.intervals.clusters import GroupSums
from onepass_jax.linear.intervals.correction import Correction
from onepass_jax.linear.intervals.freedom import Freedom
from onepass_jax.linear.intervals.sandwich import Sandwich

_FEW = 10  # rows to a parameter, the usual rule of thumb; and groups
# The shares by which a variance may be off: before a warning, and before rows are read again.
_ROUGH, _PRECISE = 0.1, 0.03
_DOUBTS_OF_COLUMNS = (
    "Left out, as constant or a linear combination of other columns: {}. Their coefficients are "
    "set to 0, and the others are those of a fit without them.",
    "So nearly collinear that rounding hides how they differ, or where the loss has no curvature, "
    "so given infinite intervals: {}. Centre them, or drop some.",
    "Collinear, so told apart by l2 alone, and their intervals say nothing of each one's own "
    "effect: {}. Drop the redundant columns.",
    f"Not zero in under {_FEW} rows, so their intervals are too short: {{}}. Merge or drop them.",
    "No finite estimate, as where a category has one class only or no count above 0, so given "
    "infinite intervals: {}. Merge or drop them, or set l2 above 0.",
    "Over a standard error from the optimum, so their intervals cover too little: {}. Add epochs, "
    'or use method="auto".',
    "The penalty moves these estimates by over half a standard error, so their intervals are not "
    "for the usual coefficients: {}. Pass l2=0 (--l2 0) for those.",
    "The estimate moved far during the pass, as it does if the rows are sorted, so the widths of "
    "these intervals are off: {}. Shuffle the rows, or add an epoch.",
    "Their variance by two columns of groups comes out negative, so they have the larger of those "
    "by each column alone: {}.",
)


class Intervals(NamedTuple):
    """For some columns: as a rule the features, then the intercept. Classes come one by one."""

    # Its diagonal is infinite where the rows settle nothing, and NaN for a column that is left out.
    covariance: np.ndarray
    effective_examples: np.ndarray
    groups: int | None  # how many
    doubts: list[str]
    columns: list[int]  # of (1, X)
    second_groups: int | None = None  # how many by the second column of ids

    @property
    def degrees_of_freedom(self) -> int | None:
        """Of Student's t: one less than the fewer groups. None stands for the normal law."""
        if self.groups is None:
            return None
        return max(min(self.groups, self.second_groups or self.groups) - 1, 1)

    @property
    def stderr(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    @property
    def aliased(self) -> list[int]:
        """Those of `columns` that are left out."""
        return [j for j, error in zip(self.columns, self.stderr, strict=False) if np.isnan(error)]

    def bounds(self, estimates: np.ndarray, level: float) -> np.ndarray:
        if check_level(level) < 0.5:
            message = f"level is the coverage, and is {level:g}. Did you mean {1 - level:g}?"
            warnings.warn(message, OnePassWarning, stacklevel=3)
        df = self.degrees_of_freedom
        factor = scipy.special.stdtrit(df, (1 + level) / 2) if df else normal_quantile(level)
        return np.column_stack([estimates - factor * self.stderr, estimates + factor * self.stderr])

    def p_values(self, statistics: np.ndarray) -> np.ndarray:
        """Two-sided, for estimates over their standard errors."""
        df, low = self.degrees_of_freedom, -abs(statistics)
        return 2 * (scipy.special.stdtr(df, low) if df else scipy.special.ndtr(low))


class Inference(NamedTuple):
    theta: np.ndarray  # with the aliased columns left out
    intervals: Intervals
    is_precise: bool  # whether summing every row at the final θ would hardly change the intervals


class _Variances(NamedTuple):
    covariance: np.ndarray
    independent: np.ndarray  # its diagonal, were the rows independent
    slack: np.ndarray  # the share by which each variance may be off, as rows were summed early
    is_negative: np.ndarray  # whether clustering two ways made it so


def from_sums(sandwich: Sandwich, theta: np.ndarray, features: Sequence[str] | None) -> Inference:
    """H⁻¹GH⁻¹ for the penalised cost, from a sandwich that was finished at `theta`."""
    sums, settings, outputs = sandwich.sums, sandwich.settings, sandwich.loss.outputs
    hessian = sums.hessian
    if not np.isfinite([hessian.sum(), sums.spread.sum()]).all():
        raise DivergenceError(TOO_LARGE)
    shown = parameters.columns_shown(settings, features, sandwich.columns - 1, outputs)
    places = (shown * outputs + np.arange(outputs)[:, None]).ravel()
    l2 = settings.l2 * (np.arange(len(sums.theta)) >= outputs)
    shrink, contrasts = l2 * sums.theta, uncentring(sandwich, shown)
    free_bread, collinear = solved(sandwich, 0 * l2, contrasts)
    is_aliased = np.zeros(len(shown), bool)
    if collinear.any():
        is_aliased, contrasts, move = aliasing.left_out(sandwich, shown)
        free_bread, collinear = solved(sandwich, 0 * l2, contrasts)
        theta = theta + move[: len(theta)]
        theta[0] -= sums.centre @ move
        theta[shown[is_aliased]] = 0
    bread, unsettled = free_bread, collinear
    if settings.l2:
        bread, unsettled = solved(sandwich, l2 * sums.mass, contrasts)
    aliased = np.tile(is_aliased, outputs)
    unsettled = (unsettled | (hessian.diagonal()[places] == 0)) & ~aliased

    endless = _endless(sandwich, bread)
    covariance, independent, slack, negative = _variances(sandwich, bread, l2)
    rows = round(sums.mass * (sums.unit or 1)) if settings.frequency_weights else sums.rows
    groupings = GroupSums.merged(sums.by_group).by_each_column() if sums.by_group else []
    free = freedom.counted(sandwich, rows, shown[is_aliased], groupings)
    others = bread[~np.tile(free.is_spent[shown], outputs)]
    counts = [_count(groups, others, free.singletons) for groups in groupings]
    # Residuals are too small, by the share of the rows that the weights take up.
    widening = max(free.rows, 1) / max(free.rows - free.weights, 1) if sandwich.is_wide else 1
    independent = independent * widening
    covariance = covariance * (_widening_for_groups(free, min(counts)) if counts else widening)
    is_saturated = not settings.l2 and free.rows * outputs <= free.weights  # no residual is left
    infinite = unsettled | endless | (1 in counts) | is_saturated
    variances = np.where(infinite, np.inf, np.maximum(np.diag(covariance), 0))
    variances[aliased] = np.nan
    covariance[infinite] = covariance[:, infinite] = 0
    np.fill_diagonal(covariance, variances)
    ratio = np.divide(independent, variances, out=np.ones(len(places)), where=variances > 0)

    names = parameters.column_names(features, sandwich.columns - 1)
    rare = (np.tile(sums.entries[shown], outputs) < _FEW) & ~collinear & ~aliased & (rows > _FEW)
    step = bread @ (sums.gradient - sums.pull + sums.mass * shrink)
    astray = (step**2 > variances) & (settings.method == "asgd")  # the others say so themselves
    # The move is that of a Newton step to the optimum with no penalty.
    shrunk = ((free_bread @ (sums.mass * shrink)) ** 2 > variances / 4) & ~collinear
    flags = [aliased, unsettled, collinear & ~unsettled, rare, endless & ~unsettled, astray, shrunk]
    flags += [(slack > _ROUGH) & ~infinite, negative & ~infinite]
    doubts = [
        doubt.format(_listed([names[j] for j in shown[flag.reshape(outputs, -1).any(0)]]))
        for doubt, flag in zip(_DOUBTS_OF_COLUMNS, flags, strict=True)
        if flag.any()
    ]
    doubts += _doubts_of_rows(
        sandwich, rows, int((~aliased).sum()), free, min(counts, default=None)
    )
    first, second = [*counts, None, None][:2]
    effective = rows * np.maximum(ratio, 0)
    found = Intervals(covariance, effective, first, doubts, shown.tolist(), second)
    return Inference(theta, found, not ((slack > _PRECISE) & ~infinite).any())


def _count(groups: GroupSums, bread: np.ndarray, singletons: int) -> int:
    """The groups, less those whose rows are all alone in their levels, and so move no estimate."""
    if not singletons or not len(bread):
        return len(groups.ids)
    squares = _errors(groups, bread, np.zeros(len(bread))) ** 2
    idle = int((squares <= 1e-12 * squares.mean(0)).all(1).sum())
    # A factor's reference level has no column, and so it may be one more that is alone.
    return max(len(groups.ids) - min(idle, singletons + 1), 1)


def _widening_for_groups(free: Freedom, count: int) -> float:
    """K/(K − 1) · (n − 1)/(n − k)."""
    of_rows = max(free.rows - 1, 1) / max(free.rows - free.weights_across_groups, 1)
    return count / max(count - 1, 1) * of_rows


def _errors(groups: GroupSums, bread: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Each group's part in the error of each estimate."""
    return groups.gradients @ bread.T[: groups.gradients.shape[1]] + np.outer(groups.masses, shift)


def _through(bread: np.ndarray, matrix: AnyMatrix) -> np.ndarray:
    return bread @ (matrix @ bread.T)


def _variances(sandwich: Sandwich, bread: np.ndarray, l2: np.ndarray) -> _Variances:
    sums, shrink = sandwich.sums, l2 * sandwich.sums.theta
    correction = Correction(sandwich) if sums.sample and sums.sample.parts else None
    if correction:
        inverse = _through(bread, sums.hessian) + bread * (l2 * sums.mass) @ bread.T
        bread = correction.bread(bread, inverse)
    shift = bread @ shrink  # the penalty's part in the gradient of a row of weight 1
    cross = np.outer(bread @ sums.skew, shift)
    covariance = _through(bread, sums.spread) + cross + cross.T
    covariance += sums.square_mass * np.outer(shift, shift)
    missed, slack = None, np.full(len(bread), float(sums.sample is None and _has_drifted(sandwich)))
    if correction:
        sizes = np.where(np.diag(inverse) > 0, np.diag(inverse), 1)
        missed = correction.missed(bread, np.diag(covariance) / sizes)
        covariance += missed.spread
        rounding = 1e-11 * sums.theta @ (sums.hessian @ sums.theta)  # all there is in an exact fit
        floor = rounding / sums.mass * sizes + np.finfo(float).tiny
        slack = _slack(missed.error, covariance, floor)
    independent, is_negative = np.diag(covariance).copy(), np.zeros(len(bread), bool)
    if not sums.by_group:
        return _Variances(covariance, independent, slack, is_negative)
    groups = GroupSums.merged(sums.by_group + (missed.by_group if missed else []))
    errors = [_errors(each, bread, shift) for each in groups.by_each_column()]
    noise = missed.group_noise if missed else 0
    one_way = [each.T @ each - noise for each in errors]
    covariance = one_way[0]
    if len(one_way) == 2:  # rows that share both groups are in both sums (Cameron et al., 2011)
        both = _errors(groups, bread, shift)
        covariance = one_way[0] + one_way[1] - (both.T @ both - noise)
        is_negative = np.diag(covariance) < 0
        larger = np.maximum(*map(np.diag, one_way))
        np.fill_diagonal(covariance, np.where(is_negative, larger, np.diag(covariance)))
    if missed:
        # That noise is taken off as it is on average. What is left of it shrinks with many groups.
        squares = min(errors, key=len) ** 2
        shares = squares / np.maximum(squares.sum(0), np.finfo(float).tiny)
        error = 2 * np.sqrt(np.diag(missed.group_noise) * abs(np.diag(covariance)))
        error *= np.linalg.norm(shares, axis=0)
        slack = np.maximum(slack, _slack(error, covariance, floor))
    return _Variances(covariance, independent, slack, is_negative)


def _slack(error: np.ndarray, covariance: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Two standard errors of each variance, as a share of it. It is infinite for a negative one."""
    variances = np.diag(covariance) + floor
    return np.divide(2 * error, variances, out=np.full(len(error), np.inf), where=variances > 0)


def _has_drifted(sandwich: Sandwich) -> bool:
    """For sums with no sample: whether summing at earlier estimates added a tenth to Σg²."""
    sums = sandwich.sums
    rounding = 1e-12 * (sums.theta @ (sums.hessian @ sums.theta))  # all there is in an exact fit
    is_large = sums.drift * sums.square_curvature > 0.1 * sums.square_slope * sums.hessian[0, 0]
    return bool(sums.drift > rounding and is_large)


def _endless(sandwich: Sandwich, bread: np.ndarray) -> np.ndarray:
    """Which parameters run off to infinity. Along them G ~ p² vanishes faster than H ~ p."""
    sums = sandwich.sums
    if sandwich.settings.l2 or not sandwich.loss.scalar.has_endless_tail:
        return np.zeros(len(bread), bool)
    inverse, variances = (np.diag(_through(bread, sum_)) for sum_ in (sums.hessian, sums.spread))
    usual = inverse * sums.square_slope * sums.square_mass / sums.mass
    # The ratio is near 1 where the model fits, and near p for these; a thousandth lies between.
    return variances * sums.hessian.diagonal()[: sandwich.loss.outputs].sum() < 1e-3 * usual


def _listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _doubts_of_rows(
    sandwich: Sandwich, rows: int, shown: int, free: Freedom, groups: int | None
) -> list[str]:
    doubts = []
    if rows < _FEW * shown:
        doubts.append(
            f"{rows:,} rows are few for {shown:,} parameters, so the intervals are too short. Use "
            "more rows or fewer features."
        )
    elif free.rows < _FEW * free.weights and sandwich.loss.scalar.classifies:
        doubts.append(
            f"{rows:,} rows are few for {free.weights:,.0f} weights, which biases a classifier's "
            'estimates. Merge rare levels, or use loss="squared" on 0 and 1.'
        )
    if groups == 1:
        doubts.append(
            "All the rows are in one group, so the intervals are infinite. Check the ids."
        )
    elif groups is not None and groups < _FEW:
        doubts.append(
            f"{groups} groups are few. The intervals allow for that, but are still too short if "
            "the groups differ much in size."
        )
    return doubts
