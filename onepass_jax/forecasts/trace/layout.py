"""How the arrays of the parameters and of the optimiser's state are laid out in x."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Piece(NamedTuple):
    leaf: int | None  # its place among the leaves of (parameters, state); None is a gap of zeros
    size: int


class Layout(NamedTuple):
    """x is a list of flat arrays, each of which joins some leaves.

    Attributes:
        arrays: The pieces of each array.
        coordinatewise: Whether each array is as long as the parameters, and entry j of one depends
            on no other entry than j of any.
    """

    arrays: tuple[tuple[Piece, ...], ...]
    coordinatewise: bool

    @classmethod
    def leaf_by_leaf(
        cls, leaves: Sequence[int], shapes: Sequence[jax.ShapeDtypeStruct]
    ) -> "Layout":
        return cls(tuple((Piece(i, shapes[i].size),) for i in leaves), coordinatewise=False)

    @classmethod
    def by_coordinate(
        cls, groups: Mapping[int, Collection[int]], shapes: Sequence[jax.ShapeDtypeStruct]
    ) -> "Layout":
        """`groups` has, for each leaf of the parameters, itself and the leaves of its state."""
        columns = [[own, *sorted(set(group) - {own})] for own, group in groups.items()]
        sizes = [shapes[own].size for own in groups]
        rows = itertools.zip_longest(*columns)
        return cls(tuple(tuple(map(Piece, row, sizes)) for row in rows), coordinatewise=True)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for array in self.arrays for piece in array]

    @property
    def sizes(self) -> list[int]:
        return [sum(piece.size for piece in array) for array in self.arrays]

    def place_of(self, leaf: int) -> int:
        """Where in the flat x this leaf begins."""
        before = itertools.takewhile(lambda piece: piece.leaf != leaf, self.pieces)
        return sum(piece.size for piece in before)

    def split(self, x: jax.Array) -> list[jax.Array]:
        """The arrays that make up a flat x."""
        return jnp.split(x, np.cumsum(self.sizes)[:-1], axis=-1)

    def leaves_of(self, arrays: Sequence[jax.Array]) -> dict[int, jax.Array]:
        """The flat leaves by their places."""
        found: dict[int, jax.Array] = {}
        for array, pieces in zip(arrays, self.arrays, strict=True):
            parts = jnp.split(array, np.cumsum([piece.size for piece in pieces])[:-1])
            pairs = zip(pieces, parts, strict=True)
            found |= {piece.leaf: part for piece, part in pairs if piece.leaf is not None}
        return found

    def arrays_of(self, leaves: Mapping[int, jax.Array]) -> list[jax.Array]:
        """The reverse of `leaves_of`."""

        def flat(piece: Piece) -> jax.Array:
            return jnp.zeros(piece.size) if piece.leaf is None else jnp.ravel(leaves[piece.leaf])

        return [jnp.concatenate([flat(piece) for piece in pieces]) for pieces in self.arrays]
