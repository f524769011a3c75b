"""`decompose_error`: approximation, estimation and optimisation error, measured apart."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from onepass_jax.core.compiling import forget_unused
from onepass_jax.core.errors import InputError, OnePassWarning, check_choice, check_count
from onepass_jax.core.progress import progress_bar
from onepass_jax.problems import Problem
from onepass_jax.problems.parameters import flatten, unflatten
from onepass_jax.problems.problem import require_problem
from onepass_jax.studies.decomposition.early_stopping import (
    SOLVERS,
    TrainingSet,
    pinned_solver,
    stops,
)


class Decomposition(NamedTuple):
    """The three errors in each run, which add up to `total`. Average them over the first axis.

    Attributes:
        examples: The sizes n of the training sets.
        accuracies: The accuracies ρ.
        approximation: E(w*) − E(f*), of shape (runs,).
        estimation: E(w_n) − E(w*), of shape (runs, examples).
        optimization: E(w̃_n) − E(w_n), of shape (runs, examples, accuracies). It may be negative,
            as stopping early also regularises.
        gradients: How many gradients of one example it took to reach w̃_n, in the same shape.
            Newton's Hessians are not counted. It is infinite where ρ was not reached.

    Examples:
        >>> import jax, onepass_jax as op
        >>> errors = op.studies.decompose_error(
        ...     op.problems.gaussian_regression([1.0, 0.1]),
        ...     examples=[100], accuracies=[0.1, 1e-6], key=jax.random.key(0), runs=4,
        ... )
        >>> rough, fine = errors.gradients.mean(axis=0)[0]  # the work for each accuracy
        >>> errors.total.shape, bool(rough < fine)
        ((4, 1, 2), True)
    """

    examples: np.ndarray
    accuracies: np.ndarray
    approximation: np.ndarray
    estimation: np.ndarray
    optimization: np.ndarray
    gradients: np.ndarray

    @property
    def total(self) -> np.ndarray:
        """E(w̃_n) − E(f*), of shape (runs, examples, accuracies)."""
        return self.approximation[:, None, None] + self.estimation[..., None] + self.optimization


def decompose_error(
    problem: Problem,
    *,
    examples: ArrayLike,
    accuracies: ArrayLike,
    key: jax.Array,
    solver: str | optax.GradientTransformation = "gradient-descent",
    risk: Callable[[Any], Any] | None = None,
    least_risk: float = 0.0,
    runs: int = 16,
    test_examples: int = 2**15,
    max_passes: int = 10_000,
) -> Decomposition:
    r"""Split the excess risk of a model that is trained on n examples to the accuracy ρ.

    .. math:: E(\tilde w_n) - E(f^*) = [E(w^*) - E(f^*)] + [E(w_n) - E(w^*)]
        + [E(\tilde w_n) - E(w_n)]

    E is the risk, f* the best of all predictors and w* the problem's optimum. w_n minimises the
    mean loss E_n on n examples, and w̃_n is the solver's first iterate with E_n ≤ E_n(w_n) + ρ.
    The problem stands for one family of models: call this once for each size or penalty.

    Each training set must have an optimum.

    Args:
        problem: A smooth loss, and a way to draw examples.
        examples: The sizes n. In a run, each training set is the start of the largest.
        accuracies: The accuracies ρ.
        key: A JAX random key.
        solver: "gradient-descent", "conjugate-gradient", "lbfgs" or "newton", from `op.batch`. Or
            an optax transform, which draws one training example a step, with replacement. It gets
            the keyword `value_fn`, and is looked at whenever its steps have grown by a tenth.
        risk: `risk(params)` is E. Give it if it is known, or if the loss has a penalty that E
            should leave out. The default is the mean loss on fresh test examples in each run.
        least_risk: E(f*). If it is left at 0, the approximation error includes the noise.
        runs: How many times the examples are drawn.
        test_examples: How many the default risk uses.
        max_passes: The solver stops after about this many passes over a training set.

    Examples:
        >>> import onepass_jax as op
        >>> problem = op.problems.gaussian_regression([1.0, 0.1])
        >>> errors = decompose_error(
        ...     problem, examples=[100], accuracies=[0.1, 1e-6], key=jax.random.key(0), runs=4
        ... )
        >>> rough, fine = errors.optimization.mean(axis=0)[0]
        >>> bool(rough > errors.estimation.mean() > abs(fine))
        True

    References:
        [Bottou and Bousquet (2008)](https://leon.bottou.org/papers/bottou-bousquet-2008).
    """
    problem = require_problem(problem, "decompose_error")
    _require_independent_smooth_losses(problem)
    if not (hasattr(solver, "init") and hasattr(solver, "update")):
        check_choice("solver", solver, SOLVERS)
    sizes = np.array([check_count("Each of examples", n) for n in np.ravel(examples).tolist()])
    targets = np.ravel(np.asarray(accuracies, float))
    if not (sizes.size and targets.size and (targets > 0).all()):
        raise InputError("Give at least one number of examples and one accuracy, all above 0.")
    runs, max_passes = check_count("runs", runs), check_count("max_passes", max_passes)
    test_examples = check_count("test_examples", test_examples)
    solve = solver if isinstance(solver, str) else pinned_solver(solver, problem, key)

    best = np.empty(runs)
    exact = np.empty((runs, len(sizes)))
    stopped, gradients = np.empty((2, runs, len(sizes), len(targets)))
    with progress_bar(runs, description="decomposition", unit=" runs") as bar:
        for run in range(runs):
            train_key, test_key, order_key = jax.random.split(jax.random.fold_in(key, run), 3)
            drawn = TrainingSet.draw(problem, train_key, int(sizes.max()))
            measure = _risk(problem, risk, test_key, test_examples)
            best[run] = measure(flatten(problem.optimum))
            for i, n in enumerate(sizes):
                train = drawn.first(n)
                optimum = train.optimum()
                exact[run, i] = measure(optimum)
                costs = train.value(optimum) + targets
                found = stops(solve, train, costs, max_passes, order_key)
                stopped[run, i] = [measure(stop.params) for stop in found]
                gradients[run, i] = [stop.gradients for stop in found]
            bar.update()
    forget_unused()
    if missed := np.isinf(gradients).sum():
        warnings.warn(
            f"The solver missed {missed} of {gradients.size} accuracies, where its last iterate "
            "stands in. Raise max_passes or the accuracies, or check that the gain is stable.",
            OnePassWarning,
            stacklevel=2,
        )
    errors = best - least_risk, exact - best[:, None], stopped - exact[..., None]
    return Decomposition(sizes, targets, *errors, gradients)


def _require_independent_smooth_losses(problem: Problem) -> None:
    if problem.source.sequence is not None:
        raise InputError(
            "decompose_error draws training sets of independent examples, and this problem's "
            'follow a chain or a shuffle. Use sample=, or sampling="replacement".'
        )
    if not problem.has_loss or not problem.truth().is_gradient:
        raise InputError(
            "decompose_error measures losses, and this problem's steps descend none: it has a "
            "direction, or a stop_gradient. Measure it with op.study."
        )
    if problem.truth().has_corner:
        raise InputError(
            "decompose_error needs the exact optimum of each training set, and its solvers a "
            "smooth loss. This one has a corner: round it, as Huber's loss does."
        )


def _risk(
    problem: Problem, risk: Callable[[Any], Any] | None, key: jax.Array, count: int
) -> Callable[[np.ndarray], float]:
    """E, as a function of the flat parameters."""
    if risk is not None:

        def given(flat: np.ndarray) -> float:
            with jax.disable_jit():  # or JAX could answer from a trace made before an edit
                return float(risk(unflatten(flat, problem.init)))

        return given
    test, optimum = TrainingSet.draw(problem, key, count), flatten(problem.optimum)
    # The true slope at w* is 0. That of the test set is noise, and would drown small errors.
    slope = test.value_and_grad(optimum)[1]
    return lambda flat: test.value(flat) - slope @ (flat - optimum)
