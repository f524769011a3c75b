"""What the implicit Kalman rule's two engines share: its constants, and how its prior tightens.

The belief about θ is Gaussian. Its covariance is dense over a block (the intercept and the largest
features) and diagonal elsewhere. The penalty on a sum of t losses is tλ, and t is not known in
advance, so the prior's precision rises in stages, each as if the weights were observed to be zero.
"""

from typing import TYPE_CHECKING, TypeVar

from onepass_jax.core.arrays import Array, Real

if TYPE_CHECKING:
    import jax

Count = TypeVar("Count", int, "jax.Array")

ROUNDING = 0.1  # of the hinge's corner: a tenth of its margin
INTERCEPT_VARIANCE = 100.0  # a prior so wide that the intercept is as good as free
FIRST_STAGE = 1000  # rows, as many as the prior is taken from
TOLERANCE, MAX_STEPS = 1e-7, 200  # of the implicit step, on a score: about float32's ε
SOFTMAX_TOLERANCE = 1e4 * TOLERANCE  # on the last Newton step, whose square is what remains
LEAST_SHARE = 1e-12  # of a variance that a step leaves, so that rounding cannot make it negative
CONTRACTION = 0.75  # of the last step: a longer one of Newton's gives way to bisection
SAFE_REACH = 0.5  # a step that moves no score by more changes no probability by over e times
FAINT = 1e-3  # with several classes, a curvature below this leaves the block's covariance alone


def next_stage(rows: Count, penalty: Real) -> tuple[Count, Real]:
    """The row at which the stage after this ends, and the least precision for it."""
    return rows + rows // 4, 1.25 * penalty  # the penalty as it will be by then


def final_change(penalty: float | Array, precision: Array) -> Array:
    """The precision to add, 0 or less, for the answer.

    A diagonal covariance overstates how far the weights would spring back under a weaker prior. So
    this goes a part of the way to the true `penalty`, and at most halves the precision. That part,
    0.3 on a log scale, is a rule of thumb; docs/linear.md has the accuracy that it gives.
    """
    ratio = (penalty / precision) ** 0.3
    return precision * ((ratio - 0.5) * (ratio > 0.5) - 0.5)


def tightened_block(mean: Array, covariance: Array, added: Array) -> tuple[Array, Array]:
    """The block once `added` is added to the prior precision of each place but the intercept."""
    xp, size = mean.__array_namespace__(), mean.shape[1]
    system = xp.eye(size, dtype=mean.dtype) + covariance * added * (xp.arange(size) > 0)
    both = xp.linalg.solve(system, xp.concatenate([mean[..., None], covariance], axis=2))
    return both[..., 0], (both[..., 1:] + both[..., 1:].mT) / 2
