"""Points that stand for the distribution of x, of which only the mean and covariance are known.

A step that is not affine needs the whole distribution, so its shape has to be assumed. Sums of
squares, such as Adam's second moments, are skewed and positive. Given them, the rest is normal. A
large gradient raises a momentum and its sum of squares together, so the momentum's variance is
taken to be in proportion to that sum. Each forecast of this kind is made under two different
shapes, and their gap is its uncertainty.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from onepass_jax.core.arrays import PyTree, namespace
from onepass_jax.forecasts import moments

# A sum of squares is at least this share of its mean. Nearer 0, a momentum over its root would
# grow without bound, which the real ones cannot.
_FLOOR = 0.03


Numbers = np.ndarray | jax.Array


class Shape(NamedTuple):
    """An assumed shape.

    Attributes:
        bell_shaped: Whether the standardised points ξ are normal. If not, they lie near ±1.
        rarity: Where large gradients are rare, most runs have seen none, and their sums of squares
            lie far below a log-normal's. This widens the logarithm by as much, times a share that
            nears 1 once a sum's standard deviation exceeds its mean.
        tied: Whether a momentum's variance is in proportion to its sum of squares.
    """

    bell_shaped: bool
    rarity: float
    tied: bool


SHAPES = (
    Shape(bell_shaped=True, rarity=0.0, tied=True),
    Shape(bell_shaped=False, rarity=1.0, tied=False),
)


class Roles(NamedTuple):
    """Of each entry of x."""

    positive: np.ndarray  # whether it is a sum of squares
    partner: np.ndarray  # the flat index of the sum of squares that scales it, or else its own


class Closure(NamedTuple):
    """One way to close the recursion: a shape, and which entries of x it treats as what."""

    which: int  # its place in `SHAPES`, which also picks its sample of points and of examples
    roles: Roles
    held: Sequence[PyTree] = ()  # the step's held leaves in a few runs, which are the first axis

    @property
    def shape(self) -> Shape:
        return SHAPES[self.which]


class Cloud(NamedTuple):
    """factor·ξ is the logarithm of a sum of squares, and for the rest what those leave open."""

    centre: np.ndarray
    factor: np.ndarray
    regression: np.ndarray  # of the rest, on the sums of squares over their means
    roles: Roles
    tied: bool


def roles(positive: np.ndarray, sizes: list[int], point: slice) -> Roles:
    """The first sum of squares that is like the parameters scales the signed arrays that are."""
    size, partner = point.stop - point.start, np.arange(positive.size)
    starts = [
        at for at, length in zip(np.cumsum([0, *sizes]), sizes, strict=False) if length == size
    ]
    squares = [at for at in starts if positive.ravel()[at : at + size].any()]
    for at in starts:
        if squares and at not in squares and at != point.start:
            own = partner[at : at + size]
            own[:] = np.where(positive.ravel()[own], own, squares[0] + np.arange(size))
    return Roles(positive, partner)


def standardised(
    shape: Shape, weights: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Rows ξ that, together with −ξ, have exactly the weighted mean 0 and covariance I."""
    draws = rng.normal(size=(len(weights), size))
    if not shape.bell_shaped:
        draws = np.sign(draws) + 0.2 * draws
    values, vectors = np.linalg.eigh((draws.T * weights) @ draws)
    return draws @ (vectors / np.sqrt(values)) @ vectors.T


def cloud(centre: np.ndarray, covariance: np.ndarray, closure: Closure) -> Cloud:
    """With this mean and covariance, in either layout."""
    of = closure.roles
    positive = of.positive & (centre > 0)
    both_positive, both_signed = moments.outer(positive), moments.outer(~positive)
    relative = covariance / moments.outer(np.where(positive, centre, 1))
    regression = np.zeros_like(covariance)
    if positive.any():
        inverse = _function_of(np.where(both_positive, relative, 0), inverse=True)
        regression = moments.times_matrix(relative, inverse) * ~positive[:, None]
    left_open = relative - moments.times_matrix(regression, relative)
    spread = moments.diagonal(relative * both_positive) ** 2
    of_logs = np.log1p(np.maximum(relative * both_positive, -0.9))
    of_logs *= moments.outer(1 + closure.shape.rarity * spread / (1 + spread))
    factor = _function_of(np.where(both_signed, left_open, of_logs), inverse=False)
    return Cloud(centre, factor, regression, of._replace(positive=positive), closure.shape.tied)


def _function_of(covariance: np.ndarray, inverse: bool) -> np.ndarray:
    """A root or an inverse that changes smoothly with the covariance, even a singular one."""
    sd = np.sqrt(np.maximum(moments.diagonal(covariance), 0))
    unit = 1 / np.where(sd > 0, sd, np.inf)
    correlation = np.nan_to_num(np.clip(covariance * moments.outer(unit), -1, 1))
    values, vectors = np.linalg.eigh(moments.as_stack(correlation))
    values = np.maximum(values, 0)
    values = 1 / (values + 1e-6) if inverse else np.sqrt(values)
    found = (vectors * values[:, None]) @ vectors.mT
    found = np.moveaxis(found, 0, -1) if moments.is_blocked(covariance) else found[0]
    return found * (moments.outer(unit) if inverse else sd[:, None])


def points(of: Cloud, state: Numbers, weights: Numbers) -> tuple[jax.Array, jax.Array]:
    """x at each ξ and then at each −ξ; and how far each moves when the centre moves by 1."""
    xp = namespace(state)

    def times(matrix: Numbers, vectors: Numbers) -> jax.Array:
        return (
            xp.sum(matrix * vectors[:, None], axis=2)
            if matrix.ndim == 3
            else xp.matmul(vectors, matrix.T)
        )

    def mean(values: jax.Array) -> jax.Array:
        return xp.tensordot(xp.tile(weights, 2) / 2, values, 1)

    half = times(of.factor, state[..., None] if of.factor.ndim > state.ndim else state)
    offsets = xp.concatenate([half, -half])
    own = xp.exp(xp.where(of.roles.positive, offsets, 0))
    own = _FLOOR + (1 - _FLOOR) * own / mean(own)
    growth = own.reshape(len(own), -1)[:, of.roles.partner].reshape(own.shape)
    signed = times(of.regression, own - 1) + offsets * xp.where(of.tied, xp.sqrt(growth), 1)
    x = xp.where(of.roles.positive, of.centre * own, of.centre + signed - mean(signed))
    return x, xp.where(of.roles.positive | of.tied, growth, 1)
