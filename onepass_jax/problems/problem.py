"""The `Problem`: a loss, a start, a source of examples, and a model of the gradient."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from onepass_jax import theory
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError, OnePassWarning, check_choice, check_count
from onepass_jax.problems.direction import is_direction, loss_along
from onepass_jax.problems.following import Follower
from onepass_jax.problems.models.base import GradientModel, UnknownOptimum
from onepass_jax.problems.models.sampled import SampledChain, SampledDraws
from onepass_jax.problems.parameters import checked_params, count_numbers, shapes_of, unflatten
from onepass_jax.problems.sources import sequences
from onepass_jax.problems.sources.kinds import (
    IndependentDraws,
    MarkovChain,
    Sample,
    SampleBlock,
    Source,
    sample_one,
)
from onepass_jax.problems.truth import Given, Truth
from onepass_jax.problems.truth.irregular.differences import secant_square
from onepass_jax.problems.truth.population import hessian_square
from onepass_jax.problems.truth.values import checked_truth
from onepass_jax.theory.derivatives import Loss, as_partial, mean_over
from onepass_jax.theory.gradients import Gradients

Fisher = Callable[[PyTree], ArrayLike] | ArrayLike | None
FirstGuess = Callable[[PyTree], PyTree] | None

_ROUGHNESS_SAMPLES = 8192  # they give E[H_z M H_z] to a few per cent, which is enough to set a gain


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Problem:
    r"""Minimise :math:`C(w) = E\,\ell(w, z)` over examples z that can be drawn at will.

    Whichever of w*, H and G is not given is estimated, in float64 and on first use, from
    `samples` examples. A study widens its verdicts by the uncertainty that this leaves. H is held
    against differences of the gradient, and taken from them where JAX's second derivative is
    wrong: at a corner, or behind `stop_gradient`.

    A problem is frozen, but follows its functions: if a global or an array that they read changes,
    w*, H and G are estimated anew. If you gave one of those, the changed problem is refused.

    A study refines an estimated w* on up to 500 times its horizon, and takes the error of tr V from
    a jackknife. A chain's G is estimated by batch means, whose batches grow until it settles, so
    its start need not be stationary.

    Args:
        loss: `loss(params, example)`, a scalar, with any penalty included.
        direction: In place of a loss, `direction(params, example)` stands in for its gradient. w*
            is then where its mean is zero, and H the Jacobian A of that mean.
        init: The starting parameters w₀, any pytree of floating-point arrays.
        sample: `sample(key)` draws one example, any pytree.
        sample_block: `sample_block(key, shape)` draws many, with `shape` as the trailing axes of
            every array. It is several times faster than `sample`. Give either, or both.
        start: For dependent examples, in place of those two: `start(key)` gives the first state
            of a Markov chain, any pytree. Each run has its own chain.
        transition: `transition(key, state)` gives `(example, next_state)`. G is then the long-run
            covariance of the gradients.
        fisher: The model's Fisher information, a matrix or a function of the parameters.
        first_guess: `first_guess(examples)` is a rough estimate, such as a median, from a few
            examples stacked on a leading axis. A warm start uses it in place of a batch fit.
        optimum: w*, like `init`. With `"unknown"`, as for a neural network, no w*, H or G is
            sought, and a study records only its metrics.
        hessian: H, over the parameters as `jax.flatten_util.ravel_pytree` orders them.
        gradient_covariance: G, in the same order. If w* is given, and H and G as vectors, which
            stand for diagonal matrices, then nothing d × d is made until it is asked for.
        samples: How many examples the estimates use. A slow chain gets more.
        name: What tables and plots call the problem.

    Attributes:
        size: How many parameters there are.
        example_size: How many numbers an example holds.
        has_loss: False with a `direction`. The gradient of `loss` is then that, and its value 0.
        optimum_known: False with `optimum="unknown"`.
        source: Where its examples come from.
        model: What is known of its gradient, such as that the loss is quadratic.

    Examples:
        >>> problem = Problem(
        ...     loss=lambda w, x: (w - x) ** 2 / 2,
        ...     sample=lambda key: 2 * jax.random.exponential(key),
        ...     init=0.0,
        ... )
        >>> print(problem.optimum.round(1), problem.efficient_covariance.round())
        2.0 [[4.]]
    """

    name: str
    init: PyTree
    loss: Partial
    source: Source
    first_guess: FirstGuess
    _model: GradientModel
    _fisher: Fisher
    _sample: Sample | None
    _follower: "Follower[Problem] | None"

    def __init__(
        self,
        *,
        loss: Loss | None = None,
        direction: Loss | None = None,
        init: PyTree,
        sample: Sample | None = None,
        sample_block: SampleBlock | None = None,
        start: sequences.Start | None = None,
        transition: sequences.Transition | None = None,
        fisher: Fisher = None,
        first_guess: FirstGuess = None,
        optimum: PyTree = None,
        hessian: ArrayLike | None = None,
        gradient_covariance: ArrayLike | None = None,
        samples: int = 2**20,
        name: str = "problem",
    ) -> None:
        if (loss is None) == (direction is None):
            raise InputError("A Problem needs either loss= or direction=, and not both.")
        is_chain = start is not None or transition is not None
        if is_chain == (sample is not None or sample_block is not None):
            raise InputError(
                "A Problem must draw examples in one way. Pass sample= or sample_block= for "
                "independent ones, or start= and transition= for a Markov chain."
            )
        if is_chain and (start is None or transition is None):
            raise InputError("A Markov chain needs both start= and transition=.")
        init, samples = checked_params("init", init), check_count("samples", samples, minimum=1000)
        truth = {"optimum": optimum, "hessian": hessian, "gradient_covariance": gradient_covariance}
        stated = tuple(each for each, value in truth.items() if value is not None)
        given = None
        if not is_unknown(optimum):
            given = checked_truth(init, optimum, hessian, gradient_covariance)
        elif len(stated) > 1:
            raise InputError('H and G belong to an optimum. Leave them out with optimum="unknown".')

        named: dict[str, object] = {"loss": loss, "direction": direction, "sample": sample}
        named |= {"sample_block": sample_block, "start": start, "transition": transition}
        named |= {"fisher": fisher, "first_guess": first_guess}
        functions = {each: value for each, value in named.items() if callable(value)}
        for each in named.keys() - functions.keys() - {"fisher"}:
            if named[each] is not None:
                raise InputError(f"{each} must be a function, but is {named[each]!r}.")
        make = functools.partial(_of_functions, name, init, given, samples, fisher=kept(fisher))
        vars(self).update(vars(following(functions, make, () if given is None else stated)))
        _warn_of_an_ignored_key(sample, start, transition)

    def __repr__(self) -> str:
        return f"<Problem {self.name!r} with {self.size} parameters>"

    def snapshot(self) -> "Problem":
        """This problem as its functions now stand. Each public call works on one such snapshot."""
        return self if self._follower is None else self._follower.snapshot()

    @property
    def model(self) -> GradientModel:
        return self.snapshot()._model

    @property
    def size(self) -> int:
        return count_numbers(self.init)

    @property
    def example_size(self) -> int:
        return count_numbers(self._example_shapes)

    @functools.cached_property
    def _example_shapes(self) -> PyTree:
        return self.source.example_shapes()

    @property
    def has_loss(self) -> bool:
        return not is_direction(self.loss)

    @property
    def optimum_known(self) -> bool:
        return self._model.has_optimum

    @property
    def sample_block(self) -> Partial:
        """`sample_block(key, shape)` draws many examples, with `shape` as their last axes."""
        return self.source.sample_block

    @property
    def sample(self) -> Sample:
        """`sample(key)` draws one example."""
        return self._sample or Partial(sample_one, self.sample_block)

    @property
    def fisher(self) -> Fisher:
        """The Fisher information, as a matrix or a function of the parameters; None if unknown."""
        return self.model.fisher if self._fisher is None else self._fisher

    @property
    def optimum(self) -> PyTree:
        """w*, shaped like `init`."""
        return unflatten(self.model.optimum.copy(), self.init)

    @property
    def hessian(self) -> np.ndarray:
        """H, the Jacobian of the mean gradient at w*: the Hessian of the expected loss, if any."""
        return self.model.truth.hessian.copy()

    @property
    def gradient_covariance(self) -> np.ndarray:
        """G, the covariance of one example's gradient at w*; of a chain, the long-run one."""
        return self.model.truth.gradient_covariance.copy()

    @property
    def efficient_covariance(self) -> np.ndarray:
        """V = H⁻¹GH⁻¹, the limit of t times the covariance of the batch optimum."""
        return self.model.efficient_covariance

    @property
    def efficient_limit(self) -> float:
        """tr V, the limit of t·E|w − w*|² for an efficient method."""
        return self.model.efficient_limit

    def truth(self, samples: int = 0) -> Truth:
        """w* as a flat vector, H and G, and how well they are known.

        Args:
            samples: Sharpen an estimated w* by one Newton step on this many examples.
        """
        return self.model.sharper_truth(samples)

    def hessian_square(self, middle: np.ndarray) -> np.ndarray:
        """E[H_z' M H_z], for the Hessians H_z of single examples at w*: what limits a gain."""
        now = self.snapshot()
        if (known := now.model.hessian_square(middle)) is not None:
            return known
        examples, truth = now.examples(_ROUGHNESS_SAMPLES), now.truth()
        if truth.is_gradient and not truth.has_corner:
            return mean_over(hessian_square, now.loss, now.optimum, examples, middle)
        sample = Gradients(now.loss, now.init, examples)
        single = theory.gradient_covariance(now.loss, now.optimum, examples)
        return secant_square(sample, truth.optimum, theory.sandwich(truth.hessian, single), middle)

    def examples(self, count: int, index: int = 0) -> PyTree:
        """A fixed sample, with an example in each row. Each `index` gives an independent one.

        Those of a Markov chain come from many chains, each after 1,024 steps.
        """
        return self.snapshot().source.examples(count, index)


def assemble(
    name: str,
    init: PyTree,
    loss: Loss,
    source: Source,
    model: GradientModel,
    *,
    fisher: Fisher = None,
    first_guess: FirstGuess = None,
    sample: Sample | None = None,
) -> Problem:
    """A problem from parts that are already checked, and whose functions never change."""
    for leaf in jax.tree.leaves(init):
        leaf.setflags(write=False)
    fields = {"name": name, "init": init, "loss": as_partial(loss), "source": source}
    fields |= {"first_guess": first_guess, "_model": model, "_fisher": fisher, "_sample": sample}
    return _with_fields(fields | {"_follower": None})


def following(
    functions: Mapping[str, Callable[..., Any]],
    make: Callable[..., Problem],
    given: tuple[str, ...] = (),
    rows: PyTree = None,
) -> Problem:
    """The problem `make(**functions)`, which is made anew whenever those compute something else.

    Args:
        functions: The user's, by the name of their argument of `Problem`.
        make: Assembles the problem, and leaves all that is slow until it is asked for.
        given: The arguments that state w*, H or G, and so cannot follow a change.
        rows: What the user's loss takes one of, if an example may be a group of those.
    """
    problem = make(**functions)

    def shapes() -> tuple[PyTree, PyTree]:
        if rows is None:
            return shapes_of(problem.init), problem.source.example_shapes()
        return shapes_of(problem.init), jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], rows))

    example = problem.source.example_shapes()
    value = jax.eval_shape(lambda *each: problem.loss(*each), shapes_of(problem.init), example)
    if getattr(value, "shape", None) != ():
        raise InputError(
            f"loss(params, example) must return one number, but returned {value}. "
            "Write it for a single example, and sum over the outputs."
        )
    follower = Follower(functions, make, shapes, given) if functions else None
    return _with_fields(vars(problem) | {"_follower": follower})


def is_unknown(optimum: PyTree) -> bool:
    """Whether this is the one word that `optimum=` takes."""
    return isinstance(optimum, str) and bool(check_choice("optimum", optimum, ["unknown"]))


def kept(fisher: Fisher) -> Fisher:
    """A matrix is copied, so that a later edit of the user's array leaves the problem as it is."""
    return fisher if fisher is None or callable(fisher) else np.array(fisher)


def require_problem(problem: object, caller: str) -> Problem:
    """The snapshot that a public call works on."""
    if not isinstance(problem, Problem):
        raise InputError(
            f"{caller} needs a Problem, but got {type(problem).__name__}. "
            "For arrays, use op.problems.from_data((X, y))."
        )
    return problem.snapshot()


def _with_fields(fields: Mapping[str, object]) -> Problem:
    problem = object.__new__(Problem)
    vars(problem).update(fields)
    return problem


def _of_functions(
    name: str, init: PyTree, given: Given | None, samples: int, **functions: Any
) -> Problem:
    """A user's problem. `given` is None if its optimum is unknown."""
    loss = functions["loss"] if "loss" in functions else loss_along(functions["direction"])
    source: Source
    if "start" in functions:
        source = MarkovChain(functions["start"], functions["transition"])
    elif "sample_block" in functions:
        source = IndependentDraws(as_partial(functions["sample_block"]))
    else:
        source = IndependentDraws.one_by_one(functions["sample"])
    model: GradientModel = UnknownOptimum(name)
    if given is not None:
        kind = SampledChain if "start" in functions else SampledDraws
        model = kind(name, as_partial(loss), init, source, given, samples)
    extras = {each: functions.get(each) for each in ("fisher", "first_guess", "sample")}
    return assemble(name, init, loss, source, model, **extras)


def _warn_of_an_ignored_key(
    sample: Sample | None, start: sequences.Start | None, transition: sequences.Transition | None
) -> None:
    message = ""
    if sample is not None and _ignores_key(sample):
        message = "sample(key) ignores its key, so every example is the same."
    if start and transition and _ignores_key(lambda key: transition(key, start(key))):
        message = "start and transition ignore their keys, so every run is the same."
    if message:
        warnings.warn(f"{message} Draw with jax.random.", OnePassWarning, stacklevel=3)


def _ignores_key(sample: Sample) -> bool:
    program = jax.make_jaxpr(lambda key: sample(key))(jax.random.key(0, impl="threefry2x32")).jaxpr
    read = [*program.outvars, *(value for step in program.eqns for value in step.invars)]
    return not any(value is program.invars[0] for value in read)
