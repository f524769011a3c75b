"""A network around its checkpoint."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError, check_choice
from onepass_jax.problems.models.network.model import LocalQuadratic
from onepass_jax.problems.models.network.passes import Network, as_batch, loss_of_one
from onepass_jax.problems.parameters import checked_params, count_numbers
from onepass_jax.problems.problem import Problem, assemble, following
from onepass_jax.problems.sources.kinds import RowsWithReplacement
from onepass_jax.theory.derivatives import count_rows

Model = Callable[[PyTree, PyTree], jax.Array]
ScoreLoss = Callable[[jax.Array, PyTree], jax.Array]

_MOST_PARAMETERS = 10**7  # a forecast keeps about 400 vectors of them, which is 16 GB
_TRIED_ROWS = 5


def local_quadratic(
    model: Model,
    params: PyTree,
    data: tuple[PyTree, PyTree],
    *,
    loss: Literal["squared", "log"] | ScoreLoss,
    name: str = "network",
) -> Problem:
    r"""A network's mean loss on its rows, from a checkpoint on.

    `op.forecast` follows the model :math:`L(w + \delta) = L + g'\delta + \delta'H\delta/2`, with
    the Gauss-Newton matrix H and the gradient noise of the checkpoint, and gives a
    `NetworkForecast`. It needs no optimum, and only products with H, which are taken in batches on
    JAX's default device. `op.study` runs the true network. Both draw rows with replacement.

    The first forecast takes about 300 products with H, on at most 16,384 rows, which are drawn by
    their curvature where there are more. Other schedules of that optimiser reuse them, but another
    batch size or state of Adam needs its own. Each forecast is checked on the true network: at its
    own mean, at draws of its spread, by the optimiser's second moments on real batches, and by one
    run, as true gradients may lead elsewhere.

    Args:
        model: `model(params, inputs)` gives the scores of a batch, as a Flax `apply` does. It
            must treat each row by itself, so turn off dropout and the statistics of a batch.
        params: The checkpoint, any pytree of up to 10⁷ numbers. All of it is trained.
        data: `(X, y)`, with an example in each row. Each may be a pytree of arrays.
        loss: `"squared"` is half the squared distance from the scores to y. `"log"` takes the
            scores' last axis for the classes, and y for their numbers from 0 or their
            probabilities; one score is the logit of a y from 0 to 1. It is the mean over any
            other axes, such as a sentence's words. Or give `loss(scores, targets)` of a batch,
            convex in the scores. The mean of what it returns is taken.
        name: What tables and plots call the problem.

    Examples:
        >>> import optax, onepass_jax as op
        >>> X = np.random.default_rng(0).normal(size=(500, 3))
        >>> problem = local_quadratic(
        ...     lambda w, x: jnp.tanh(x @ w), np.full(3, 0.2), (X, X[:, 0] > 0), loss="log"
        ... )
        >>> op.forecast(problem, optax.sgd(0.01), steps=[10], batch_size=32).loss_change.round(3)
        array([-0.01])
    """
    if not callable(model):
        raise InputError(
            f"model must be a function model(params, inputs), but is a {type(model).__name__}. "
            "For a Flax module, pass its apply."
        )
    params, table = checked_params("params", params), _checked_table(data)
    if (size := count_numbers(params)) > _MOST_PARAMETERS:
        raise InputError(
            f"A network may have {_MOST_PARAMETERS:,} parameters, and this has {size:,}. Pass only "
            "some layers as params, and close over the others in the model."
        )
    inputs, targets = jax.tree.map(lambda column: jnp.asarray(column[:_TRIED_ROWS]), table)
    scores = _tried_scores(model, jax.tree.map(jnp.asarray, params), inputs)
    of_scores = loss if callable(loss) else _named_loss(loss, scores.shape[1:], table[1])
    if callable(loss):
        _require_a_mean_over_rows(loss, scores, targets)

    def network(
        params: PyTree, batch: PyTree, scores: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        scores = model(params, batch[0]) if scores is None else scores
        return scores, _of_each_row(of_scores, scores, batch[1])

    return following({"network": network}, functools.partial(_assembled, name, params, table))


def _assembled(name: str, params: PyTree, table: PyTree, *, network: Network) -> Problem:
    model = LocalQuadratic(name, network, params, table)
    return assemble(name, params, Partial(loss_of_one, network), RowsWithReplacement(table), model)


def _of_each_row(loss: ScoreLoss, scores: jax.Array, targets: PyTree) -> jax.Array:
    return jax.vmap(lambda *row: jnp.mean(loss(*as_batch(row))))(scores, targets)


def _checked_table(data: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
    """A copy, so that a later edit of the user's arrays leaves the problem as it is."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError("data must be a pair (X, y), with an example in each row.")

    def checked(name: str, column: object) -> np.ndarray:
        array = np.array(column)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool) or not array.ndim:
            raise InputError(
                f"{name} must be a dense array of numbers, with an example in each row, but is a "
                f"{type(column).__name__} of {array.dtype}. Encode text as numbers first."
            )
        if not np.isfinite(array).all():
            raise InputError(
                f"{name} has NaN or infinity, first in row {np.argwhere(~np.isfinite(array))[0, 0]}"
                " (counting from 0). Drop those rows, or fill in the values."
            )
        return array

    inputs, targets = (
        jax.tree.map(functools.partial(checked, name), part, is_leaf=_is_listed_numbers)
        for name, part in zip("Xy", data, strict=True)
    )
    count_rows((inputs, targets))
    return inputs, targets


def _is_listed_numbers(node: object) -> bool:
    return isinstance(node, list) and all(isinstance(x, int | float | str | list) for x in node)


def _tried_scores(model: Model, params: PyTree, inputs: PyTree) -> jax.Array:
    """The scores of a few rows, after checking that each is what it would be alone."""

    def together_and_alone(params: PyTree, inputs: PyTree) -> tuple[jax.Array, jax.Array]:
        scores, rows = model(params, inputs), count_rows(inputs)
        is_real = isinstance(scores, jax.Array) and jnp.issubdtype(scores.dtype, jnp.floating)
        if not is_real or scores.shape[:1] != (rows,):
            raise InputError(
                "model(params, inputs) must return one array of real scores, with a row for each "
                f"example. For {rows} examples it returned {jax.tree.map(jax.typeof, scores)}."
            )
        return scores, model(params, jax.tree.map(lambda leaf: leaf[:1], inputs))

    with jax.default_matmul_precision("highest"):
        scores, alone = jax.jit(together_and_alone)(params, inputs)
    if alone.shape != scores[:1].shape or _differ(scores[:1], alone):
        raise InputError(
            "The model's scores for a row depend on the rest of its batch, as with batch norm in "
            "training, or a squeeze of the batch's axis. Make it treat each row by itself."
        )
    return scores


def _require_a_mean_over_rows(loss: ScoreLoss, scores: jax.Array, targets: PyTree) -> None:
    def both_ways(scores: jax.Array, targets: PyTree) -> tuple[jax.Array, jax.Array]:
        return jnp.mean(loss(scores, targets)), jnp.mean(_of_each_row(loss, scores, targets))

    if _differ(*jax.jit(both_ways)(scores, targets)):
        raise InputError(
            "loss(scores, targets) of a batch is not the mean of its rows' own losses. It gets a "
            "whole batch: return a loss for each row, or their mean, and not their sum. Check also "
            "that the scores and the targets do not broadcast, as (n, 1) and (n,) do."
        )


def _differ(a: jax.Array, b: jax.Array) -> bool:
    """By more than rounding. NaN is reported later, with its row."""
    return bool(np.abs(np.subtract(a, b)).max() > jnp.finfo(a.dtype).eps ** 0.5 * np.abs(a).max())


def _named_loss(name: str, shape: tuple[int, ...], y: PyTree) -> ScoreLoss:
    """`shape` is that of one row's scores."""
    check_choice("loss for a network", name, ("squared", "log"))
    if not isinstance(y, np.ndarray):
        raise InputError(f"With loss={name!r}, y must be one array, but is a {type(y).__name__}.")
    is_alike = shape in (y.shape[1:], (*y.shape[1:], 1)) or y.shape[1:] == (*shape, 1)
    if name == "squared" and is_alike:
        return lambda z, y: jnp.sum((z - y.reshape(z.shape)) ** 2) / 2
    if name == "log" and is_alike and shape[-1:] in ((), (1,)):
        _require_targets(y, (y >= 0) & (y <= 1), "with one score, it must be from 0 to 1")
        return lambda z, y: optax.sigmoid_binary_cross_entropy(z, y.reshape(z.shape))
    if name == "log" and shape == y.shape[1:]:
        are_chances = (y >= 0) & (np.abs(y.sum(axis=-1, keepdims=True) - 1) < 1e-3)
        _require_targets(y, are_chances, "shaped like the scores, it must hold probabilities")
        return lambda z, y: optax.softmax_cross_entropy(z, y.astype(z.dtype))
    if name == "log" and shape[:-1] == y.shape[1:]:
        classes = f"with {shape[-1]} scores, it must be a whole number from 0 to {shape[-1] - 1}"
        _require_targets(y, np.isin(y, np.arange(shape[-1])), classes)
        return lambda z, y: optax.softmax_cross_entropy_with_integer_labels(z, y.astype(int))
    raise InputError(
        f"A row's scores have the shape {shape} and its target {y.shape[1:]}, which do not fit "
        f"the {name} loss. For classes, use the log loss, with their numbers in y."
    )


def _require_targets(y: np.ndarray, are_good: np.ndarray, rule: str) -> None:
    if not are_good.all():
        row = np.argwhere(~are_good)[0, 0]
        raise InputError(f"y is {y[~are_good][0]} in row {row}, but for the log loss {rule}.")
