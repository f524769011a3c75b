"""A data set as the population, so that w*, H and G are exact."""

import functools
import warnings
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from onepass_jax import data as readers
from onepass_jax import linear
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError, OnePassWarning, check_choice
from onepass_jax.core.losses import ScalarLoss, scalar_loss
from onepass_jax.core.memory import require_memory
from onepass_jax.linear.inputs.labels import loss_to_fit
from onepass_jax.problems.catalog.grouped import groups_as_examples
from onepass_jax.problems.models.base import GradientModel, UnknownOptimum
from onepass_jax.problems.models.linear_loss import linear_loss, outputs_loss
from onepass_jax.problems.models.matrix_rows import SeveralTargets, Softmax
from onepass_jax.problems.models.row_modes import require_few_modes
from onepass_jax.problems.models.rows import LinearRows, Rows
from onepass_jax.problems.parameters import checked_params, matrix, vector
from onepass_jax.problems.problem import Fisher, Problem, assemble, following, is_unknown, kept
from onepass_jax.problems.sources.kinds import RowsWithReplacement, ShuffledPasses, Source
from onepass_jax.theory.derivatives import Loss, as_partial, count_rows
from onepass_jax.transforms.arguments import check_range

_LOSSES = ("squared", "log", "poisson", "gamma", "tweedie", "huber", "proportion", "hinge")
Sampling = Literal["replacement", "reshuffle", "shuffle-once"]


class _Options(NamedTuple):
    """The checked arguments of `from_data` that do not depend on the kind of loss."""

    name: str
    has_optimum: bool
    sampling: Sampling
    groups: np.ndarray | None


def from_data(
    data: PyTree,
    *,
    loss: str | Loss = "squared",
    l2: float = 0.0,
    fit_intercept: bool = True,
    scale: str | None = None,
    init: PyTree = None,
    fisher: Fisher = None,
    groups: ArrayLike | None = None,
    sampling: Sampling = "replacement",
    optimum: Literal["unknown"] | None = None,
    variance_power: float | None = None,
    huber_delta: float | None = None,
    name: str = "data",
) -> Problem:
    r"""Minimise :math:`\lambda |w|^2/2` plus the mean loss on a data set, drawing its rows.

    Where the loss has flat directions, V uses the pseudo-inverse of H. The orders of shuffled
    passes are computed from a keyed permutation, so no table of runs × rows exists.

    Args:
        data: `(X, y)` for a named loss, with X dense or sparse. For your own loss, any pytree of
            arrays with an example in each row. With the squared loss, y may have a column for
            each of k targets. With the log loss, it may have k > 2 classes, for a softmax over
            them in sorted order. The parameters are then a d × k matrix. If the loss is flat along
            some mix of those, as with a constant column or a shift of all classes, w* is the
            optimum nearest to `init`, and errors leave the flat directions out.
        loss: `loss(params, example)`; or for a linear model, any loss of `fit` but the squared and
            the smooth hinge. Of two classes, the larger is the positive.
        l2: λ. A linear model's intercept is not penalised; all of your own parameters are.
        fit_intercept: Give a linear model an intercept, as its last parameter or row.
        scale: `"standard"` gives each column of a linear model's X mean 0 and variance 1 first.
        init: w₀. Zeros for a linear model by default; your own loss needs it.
        fisher: The model's Fisher information, as for `Problem`.
        groups: An id for each row, if only different groups are independent. An example is then
            a whole group, and t counts groups. w* and H stay as they are, and G is the
            cluster-robust one over the mean size of a group.
        sampling: Rows are drawn with `"replacement"`, or in passes: each run takes a new order
            for each pass with `"reshuffle"`, and keeps its first with `"shuffle-once"`. The
            gradients of a pass add up to zero, so the error then has no limit V/t.
        optimum: `"unknown"` seeks no w*, H or G, as for `Problem`.
        variance_power: For `"tweedie"`, as in `fit`.
        huber_delta: For `"huber"`. By default, the one that `fit` finds.
        name: What tables and plots call the problem.

    Examples:
        >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 4.0, 4.0, 7.0])
        >>> from_data((X, y)).optimum.round(6)  # the slope, then the intercept
        array([1.8, 1.3])
    """
    check_range("l2", l2, at_least=0)
    if optimum is not None and not is_unknown(optimum):
        raise InputError('The rows decide the optimum. Leave it out, or pass optimum="unknown".')
    check_choice("sampling", sampling, get_args(Sampling))
    options = _Options(
        name, optimum is None, sampling, None if groups is None else np.array(groups)
    )
    functions = {"fisher": fisher} if callable(fisher) else {}
    if callable(loss):
        if scale or not fit_intercept or variance_power is not None or huber_delta is not None:
            raise InputError(
                "fit_intercept, scale, variance_power and huber_delta are for the named losses. "
                "Leave them out."
            )
        rows, start = _own_rows(data, init)
        make = functools.partial(_of_rows, options, rows, start, l2=l2, fisher=kept(fisher))
        return _with_truth(following(functions | {"loss": loss}, make, rows=rows))

    x, y = _inputs_and_targets(data, check_choice("loss for a study", loss, _LOSSES))
    loss = loss if y.ndim == 2 else loss_to_fit(loss, y)
    scalar = scalar_loss(loss, variance_power=variance_power, huber_delta=huber_delta)
    y = _checked_targets(y, scalar)  # a matrix for several targets or classes
    if scale is not None:
        check_choice("scale", scale, ("standard",))
        x = (x - x.mean(axis=0)) / np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)
    if loss == "huber" and huber_delta is None:
        found = linear.fit(x, y, loss=loss, l2=l2, fit_intercept=fit_intercept)
        scalar = scalar_loss(loss, huber_delta=found.huber_delta)
    penalty = np.full(x.shape[1], float(l2))
    if fit_intercept:
        x, penalty = np.column_stack([x, np.ones(len(x))]), np.append(penalty, 0)
    elif scale is None:  # nothing has copied it yet, and the user may change it
        x = x.copy()
    model: GradientModel | None = None
    has_closed_forms, init = options.has_optimum and groups is None, 0.0 if init is None else init
    if y.ndim == 2:
        start = matrix("init", init, (len(penalty), y.shape[1]))
        of_row = outputs_loss("squared" if scalar.is_quadratic else "log", penalty if l2 else None)
        if has_closed_forms and scalar.is_quadratic:
            require_few_modes(len(start), "columns")
            model = SeveralTargets(name, x, y, penalty, start)
        elif has_closed_forms:
            require_few_modes(start.size, "parameters of a softmax")
            model = Softmax(name, x, y, penalty, start)
        elif options.has_optimum and not (scalar.is_quadratic or penalty.all()):
            raise InputError(
                "With groups, a softmax needs a penalty on every parameter. Pass l2 > 0, "
                "fit_intercept=False and a column of ones."
            )
        y = y if scalar.is_quadratic else y.argmax(axis=1).astype(np.int32)
    else:
        start = vector("init", init, len(penalty))
        of_row = linear_loss(scalar, penalty if l2 else None)
        if has_closed_forms and not scalar.has_corner:
            model = LinearRows(name, x, y, scalar, penalty, start)
    make = functools.partial(_of_rows, options, (x, y), start, loss=of_row, fisher=kept(fisher))
    make = functools.partial(make, model=model, least_squares=scalar.is_quadratic)
    return _with_truth(following(functions, make))


def randhie(*, loss: str = "squared") -> Problem:
    """Doctor visits in the RAND Health Insurance Experiment: 20,190 rows, 9 standardised inputs.

    The data is in the public domain, and comes with the package, by way of Cameron and Trivedi
    (2005) and statsmodels.

    Args:
        loss: `"squared"` fits log(1 + visits). `"poisson"` fits the visits, which are so
            over-dispersed that tr H⁻¹GH⁻¹ is 6.7 times tr H⁻¹.

    Examples:
        >>> round(float(np.trace(randhie().efficient_covariance)), 4)
        8.4907
    """
    check_choice("loss for randhie", loss, ("squared", "poisson"))
    x, visits = readers.load("randhie")
    y = np.log1p(visits) if loss == "squared" else visits
    return from_data((x, y), loss=loss, scale="standard", name=f"RAND health data, {loss} loss")


def _own_rows(data: PyTree, init: PyTree) -> tuple[PyTree, PyTree]:
    """Checked copies of the rows and of the start."""
    if init is None:
        raise InputError("Your own loss needs starting parameters. Pass init=.")
    init, rows = checked_params("init", init), jax.tree.map(np.array, data)
    count_rows(rows)
    for path, leaf in jax.tree.leaves_with_path(rows):
        _check_finite(f"data{jax.tree_util.keystr(path)}", leaf)
    return rows, init


def _of_rows(
    options: _Options,
    rows: PyTree,
    init: PyTree,
    *,
    loss: Loss,
    fisher: Fisher,
    l2: float = 0.0,
    model: GradientModel | None = None,
    least_squares: bool = False,
) -> Problem:
    """`l2` is added to the loss. With no `model`, autodiff finds the truth."""
    loss = Partial(_penalised, as_partial(loss), float(l2)) if l2 else as_partial(loss)
    if options.groups is not None:
        rows, loss = groups_as_examples(rows, loss, options.groups)
    if not options.has_optimum:
        model = UnknownOptimum(options.name)
    model = model or Rows(options.name, loss, init, rows, least_squares)
    source: Source = RowsWithReplacement(rows)
    if options.sampling != "replacement":
        source = ShuffledPasses(rows, reshuffle=options.sampling == "reshuffle")
    return assemble(options.name, init, loss, source, model, fisher=fisher)


def _penalised(loss: Loss, l2: float, params: PyTree, example: PyTree) -> jax.Array:
    squares = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))
    return loss(params, example) + l2 * squares / 2


def _with_truth(problem: Problem) -> Problem:
    """Seek w*, H and G at once, so that rows which have none are refused where they are given."""
    if problem.optimum_known and problem.model.optimum.size and problem.model.has_corner:
        warnings.warn(
            f"The loss has a corner, so its mean over {count_rows(problem.source.rows):,} rows has "
            "no Hessian. H is that of the distribution behind them, and the limits hold only "
            "while a run's error spans the corners of many rows.",
            OnePassWarning,
            stacklevel=3,
        )
    return problem


def _inputs_and_targets(data: PyTree, loss: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        x, y = data
    except (TypeError, ValueError):
        raise InputError(f"With loss={loss!r}, data must be a pair (X, y).") from None
    fits = np.shape(y)[:1] == np.shape(x)[:1] and np.ndim(y) in (1, 1 + (loss == "squared"))
    if np.ndim(x) != 2 or not fits or not np.size(y):
        raise InputError(
            f"X must have shape (rows, columns) and y (rows,), with at least one row, but they "
            f"have {np.shape(x)} and {np.shape(y)}. Only the squared loss takes y (rows, targets)."
        )
    rows, columns = np.shape(x)
    require_memory(
        8 * columns * (4 * rows + 16 * columns),
        f"A study of {rows:,} rows and {columns:,} columns, with H and G as full matrices,",
        "Keep fewer columns. op.fit learns from wide data without H.",
    )
    x = _check_finite("X", _as_floats("X", x.toarray() if scipy.sparse.issparse(x) else x))
    y = np.asarray(y)
    return x, np.array(y.tolist()) if y.dtype == object else y


def _checked_targets(y: np.ndarray, loss: ScalarLoss) -> np.ndarray:
    if not loss.classifies:
        y = _check_finite("y", _as_floats("y", y)).copy()
        bad, why = loss.bad_targets(y)
        if bad.any():
            raise InputError(f"y is {y[bad][0]} in row {np.argmax(bad)}, but {why}")
        return y
    labels = np.unique(y if y.dtype.kind in "SU" else _check_finite("y", _as_floats("y", y)))
    if len(labels) > 2 and loss.is_logistic:
        if y.dtype.kind == "f" and (labels % 1).any():
            raise InputError(
                f"The log loss needs classes, but y has {len(labels):,} values that are not whole "
                "numbers. For a quantity, choose the squared loss."
            )
        require_memory(32 * len(y) * len(labels), f"{len(labels):,} classes", "Merge some of them.")
        return (y[:, None] == labels).astype(np.float64)
    if len(labels) != 2:
        raise InputError(
            f"A study with the {loss.name} loss needs two classes, but y has {len(labels)} values. "
            "Make it one class against the rest, or choose the squared loss."
        )
    return np.where(y == labels[1], 1.0, -1.0)


def _as_floats(name: str, array: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(array, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers ({error}). Encode text first.") from error


def _check_finite(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {array.dtype}. Encode text first.")
    bad_rows = np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))
    if len(bad_rows):
        raise InputError(
            f"{name} has NaN or infinity in {len(bad_rows):,} of its rows, first in row "
            f"{bad_rows[0]} (counting from 0). Drop those rows, or fill in the values."
        )
    return array
