"""Rows that come in groups. Each group becomes one example, and those are independent again."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.memory import require_memory
from onepass_jax.groups import encode_groups
from onepass_jax.theory.derivatives import Loss, as_partial, count_rows


def groups_as_examples(rows: PyTree, loss: Loss, groups: ArrayLike) -> tuple[PyTree, Loss]:
    """Examples `(rows, weights)`, padded to the largest group, and their loss.

    Every row weighs one over the *mean* size of a group, so the mean loss over the groups is that
    over the rows. Padding repeats a row with weight 0, as zeros might give the loss a NaN.
    """
    _, codes = encode_groups(groups, count_rows(rows), fewest=2)
    sizes = np.bincount(codes)
    row_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(rows))
    require_memory(
        3 * (row_bytes + 16) * len(sizes) * int(sizes.max()),
        f"Padding {len(sizes):,} groups to the {sizes.max():,} rows of the largest",
        "Keep fewer rows of the largest groups.",
    )
    place = np.arange(sizes.max())
    is_real = place < sizes[:, None]
    members = np.argsort(codes, kind="stable")[
        (np.cumsum(sizes) - sizes)[:, None] + place * is_real
    ]
    examples = jax.tree.map(lambda leaf: leaf[members], rows), is_real / sizes.mean()
    return examples, jax.tree_util.Partial(_group_loss, as_partial(loss))


def _group_loss(loss: Loss, params: PyTree, group: PyTree) -> jax.Array:
    rows, weights = group
    return jnp.sum(weights * jax.vmap(loss, in_axes=(None, 0))(params, rows))
