"""What a few products with a matrix tell of it, at O(d) each: its top directions, or its diagonal.

A set of directions is an array with one in each row.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from onepass_jax.transforms.arguments import Number
from onepass_jax.transforms.linalg import matmul, next_weight

Products = Callable[[jax.Array], jax.Array]  # multiplies each row by a symmetric matrix

_DIAGONAL_PROBES = 8
# The share of its weight that a mean keeps when its directions change. What it knew of the old
# ones is only a guess for the new, but one that steadies the first steps along them.
_KEPT_AT_A_TURN = 0.25


def random_signs(seed: jax.Array | int, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    """Vectors z with E[zz'] = I. Any number will do as the seed."""
    bits = jax.lax.bitcast_convert_type(jnp.asarray(seed, jnp.float32), jnp.uint32)
    key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), bits)
    # jax.random.rademacher would give other signs in float64 mode.
    return 1 - 2 * (jax.random.bits(key, shape, jnp.uint32) >> 31).astype(dtype)


def without(directions: jax.Array, rows: jax.Array) -> jax.Array:
    """The part of a vector, or of each row, that is orthogonal to these orthonormal directions."""
    return rows - matmul(matmul(directions, rows.T).T, directions)


def orthonormal(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gram-Schmidt: directions, and how long each row is along its own. Needless rows become 0."""

    def add(j: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        directions, lengths = carry
        scale = jnp.maximum(jnp.max(jnp.abs(rows[j])), jnp.finfo(rows.dtype).tiny)
        once = without(directions, rows[j] / scale)
        twice = without(directions, once)  # the first leaves rounding errors along the others
        length = jnp.linalg.norm(twice)
        is_new = length > jnp.linalg.norm(once) / 2
        direction = jnp.where(is_new, twice / jnp.where(is_new, length, 1), 0)
        return directions.at[j].set(direction), lengths.at[j].set(scale * length)

    return jax.lax.fori_loop(0, len(rows), add, (jnp.zeros_like(rows), jnp.zeros_like(rows[:, 0])))


def estimate_diagonal(
    times: Products, size: int, dtype: jnp.dtype, seed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """An estimate of a matrix's diagonal, and its standard error, from 24 products.

    The mean of z·Hz over random z, entry by entry, has no error if H is diagonal. Taking it only
    outside 8 large directions, and the exact part inside, leaves none if H has rank 8 or less.
    Both are unbiased, and the steadier is returned.
    """
    finders, probes = random_signs(seed, (2, _DIAGONAL_PROBES, size), dtype)
    found = times(finders)
    directions = orthonormal(found)[0]
    within = jnp.sum(directions * times(directions), axis=0)
    plain, deflated = finders * found, within + probes * without(directions, times(probes))
    is_steadier = jnp.sum(plain.std(axis=0)) <= jnp.sum(deflated.std(axis=0))
    samples = jnp.where(is_steadier, plain, deflated)
    return samples.mean(axis=0), samples.std(axis=0, ddof=1) / _DIAGONAL_PROBES**0.5


class LowRankMean(NamedTuple):
    """A running mean H of curvatures, as its size along k directions and its mean size elsewhere.

    Whatever the directions, the inverse P of that picture has tr PH = d at most, so the same gain
    is stable all along. At steps k, 2k, 4k… the directions U turn to HU, which draws them to the
    top eigenvectors (orthogonal iteration). That costs O(dk²), so O(dk) a step at most.
    """

    steps_to_turn: jax.Array
    period: jax.Array
    weight: jax.Array
    directions: jax.Array
    products: jax.Array  # H times each direction
    rest: jax.Array  # the trace of H, less its part along the directions

    @classmethod
    def empty(cls, size: int, rank: int, dtype: jnp.dtype) -> "LowRankMean":
        rank = min(rank, size)
        # The axes keep the rows independent, as a few short rows of signs may not be.
        start = random_signs(0, (rank, size), dtype) + jnp.pi * jnp.eye(rank, size, dtype=dtype)
        # Each field has an array of its own, since one buffer cannot be donated twice.
        return cls(
            steps_to_turn=jnp.array(rank, jnp.int32),
            period=jnp.array(rank, jnp.int32),
            weight=jnp.zeros((), dtype),
            directions=orthonormal(start)[0],
            products=jnp.zeros_like(start),
            rest=jnp.zeros((), dtype),
        )

    def add_factors(
        self, factors: jax.Array, diagonal: jax.Array | None, forgetting: Number | None
    ) -> "LowRankMean":
        """Add the matrix F'F + diag(`diagonal`), for the rows F of `factors`."""
        products = matmul(matmul(self.directions, factors.T), factors)
        rest = jnp.sum(without(self.directions, factors) ** 2)
        if diagonal is not None:
            products += self.directions * diagonal[None, :]
            rest += jnp.sum(diagonal * (1 - jnp.sum(self.directions**2, axis=0)))
        return self._add(products, rest, forgetting)

    def add_products(self, times: Products, forgetting: Number | None) -> "LowRankMean":
        """Add a matrix by k + 1 products. The last is with a random vector, for the rest."""
        seed = self.period + self.steps_to_turn
        signs = random_signs(seed, self.directions.shape[1:], self.directions.dtype)
        probe = without(self.directions, signs)
        products = times(jnp.concatenate([self.directions, probe[None]]))
        return self._add(products[:-1], jnp.sum(probe * products[-1]), forgetting)

    def solve(self, vector: jax.Array, damping: Number) -> jax.Array:
        elsewhere = self._elsewhere(damping)
        # The directions are the large ones, even where a mean of few steps does not show it.
        sizes = jnp.abs(jnp.sum(self.directions * self.products, axis=1)) + self._shift(damping)
        along = matmul(self.directions, vector) / jnp.maximum(sizes, elsewhere)
        beyond = without(self.directions, without(self.directions, vector))
        return matmul(along, self.directions) + beyond / elsewhere

    def turned_if_due(self, damping: Number, forgetting: Number | None) -> "LowRankMean":
        def turn() -> tuple[jax.Array, jax.Array]:
            # The shift keeps a direction in which there has been no curvature yet.
            shifted = self.products + self._elsewhere(damping) / 8 * self.directions
            directions, lengths = orthonormal(shifted)
            return directions, directions * lengths[:, None]

        is_due, rank = self.steps_to_turn == 0, len(self.directions)
        directions, products = jax.lax.cond(is_due, turn, lambda: (self.directions, self.products))
        memory = 2**29 if forgetting is None else 1 / jnp.maximum(forgetting, 2.0**-29)
        longer = jnp.clip(2 * self.period, max=jnp.maximum(memory, rank)).astype(jnp.int32)
        return LowRankMean(
            jnp.where(is_due, self.period, self.steps_to_turn),
            jnp.where(is_due, longer, self.period),
            jnp.where(is_due, _KEPT_AT_A_TURN, 1).astype(self.weight.dtype) * self.weight,
            directions,
            products,
            self.rest,
        )

    def _add(
        self, products: jax.Array, rest: jax.Array, forgetting: Number | None
    ) -> "LowRankMean":
        weight = next_weight(self.weight, forgetting)
        return self._replace(
            steps_to_turn=self.steps_to_turn - 1,
            weight=weight,
            products=self.products + (products - self.products) / weight,
            rest=self.rest + (rest - self.rest) / weight,
        )

    def _shift(self, damping: Number) -> jax.Array:
        return (damping / self.weight).astype(self.rest.dtype)

    def _elsewhere(self, damping: Number) -> jax.Array:
        rank, size = self.directions.shape
        return jnp.abs(self.rest) / max(size - rank, 1) + self._shift(damping)
