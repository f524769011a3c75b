"""The sandwich, with running estimates of H and G plugged in."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from onepass_jax.core.errors import InputError
from onepass_jax.inference import critical_values
from onepass_jax.inference.efficiency import is_known_efficient
from onepass_jax.inference.intervals import Step, outer, whole_average, with_statistics
from onepass_jax.transforms.arguments import ravel
from onepass_jax.transforms.averaging import MovingAverageState
from onepass_jax.transforms.linalg import solve_positive, zeros_for_matrix
from onepass_jax.transforms.measures import measure_hessian
from onepass_jax.transforms.preconditioners import HessianState
from onepass_jax.transforms.read_out import gradient_point, iterate_of
from onepass_jax.transforms.running_mean import RunningMean
from onepass_jax.transforms.states import find_states


class Sandwich(NamedTuple):
    num_steps: jax.Array
    hessian: RunningMean
    noise: RunningMean  # of a step's gradient: G over the batch size
    squared_weights: RunningMean  # Σp², for the weights p of the steps in the estimate

    def spread(self) -> jax.Array:
        h, g = self.hessian.value, self.noise.value
        if h.ndim == 1:
            sandwich = jnp.where(h > 0, g / h**2, jnp.inf)
        else:
            solve = jax.vmap(self.solve)
            sandwich = solve(solve(g).T)
        return sandwich * self.squared_weights.value

    def solve(self, vector: jax.Array) -> jax.Array:
        """Ĥ⁻¹v, which is not finite if Ĥ is singular."""
        h = self.hessian.value
        if h.ndim == 1:
            return vector / h
        # A pivot that is only rounding must count as zero.
        return solve_positive(h - 16 * jnp.finfo(h.dtype).eps * jnp.diag(jnp.diagonal(h)), vector)

    def critical_value(self, level: float) -> float:
        return critical_values.normal(level)

    def why_unknown(self) -> str:
        return (
            "the Hessian is singular. Columns may be collinear, or examples too few. A loss with "
            "no curvature, such as the hinge, needs random_scaling or bootstrap."
        )


class WidenedSandwich(NamedTuple):
    """The sandwich, plus the square of the estimate's distance from an efficient one.

    Near w*, a step's gradient is H(w − w*) plus noise. So whatever chose the points w, the Newton
    step w̄ − H⁻¹ḡ from the means of the points and of their gradients misses w* by the mean noise
    alone, and has the sandwich for its covariance.
    """

    sandwich: Sandwich
    points: RunningMean
    gradients: RunningMean
    estimate: jax.Array

    def spread(self) -> jax.Array:
        gap = self.estimate - self.points.value + self.sandwich.solve(self.gradients.value)
        spread = self.sandwich.spread()
        return spread + outer(gap, spread)

    def critical_value(self, level: float) -> float:
        return self.sandwich.critical_value(level)

    def why_unknown(self) -> str:
        return self.sandwich.why_unknown()


def plug_in(
    inner: optax.GradientTransformation, *, diagonal: bool = False, assume_efficient: bool = False
) -> optax.GradientTransformationExtraArgs:
    r"""Intervals :math:`w \pm z \sqrt{\hat H^{-1} \hat G \hat H^{-1} / t}`, the shortest of all.

    Ĥ and Ĝ are means along the path, with step s weighted by s so that the start fades. `update`
    needs `value_fn` or `curvature`, as `op.scale_by_inverse_hessian` does, and the plain gradient.
    A late or decaying average widens the intervals as theory says. The loss must be smooth.

    The sandwich is right for `op.newton()`, and for an average of linear steps (SGD, momentum)
    with a gain slower than 1/t. Any other chain, with clipping, signs, noise or Adam's scaling,
    may be less efficient. Its intervals are widened by the distance from its estimate to an
    efficient one, which the same path gives. With w̄ and ḡ the means of the points and of their
    gradients, w̄ − Ĥ⁻¹ḡ is efficient whatever chose the points. If b is the distance from there to
    the estimate, the sandwich plus bb' estimates the mean squared error, bias included, and covers
    a little more than the level.

    `optax.MultiSteps` may go inside this wrapper or around it.

    Args:
        inner: A whole chain that holds an average, or online Newton.
        diagonal: Use Ĝⱼⱼ/Ĥⱼⱼ², in O(d) memory. It is right only if H is diagonal.
        assume_efficient: Accept any transform on your word, and never widen. It suits Newton with
            a given H, or the natural gradient of a correct model.

    Examples:
        >>> import onepass_jax as op
        >>> tx, w = plug_in(op.newton(damping=1e-6)), jnp.array(0.0)
        >>> state, update = tx.init(w), jax.jit(tx.update)
        >>> for x in [8.0, 12.0] * 200:  # a mean: H = 1 and G = 4, so its standard error is 0.1
        ...     updates, state = update(w - x, state, w, curvature=1.0)
        ...     w = optax.apply_updates(w, updates)
        >>> [round(float(end), 1) for end in op.inference.conf_int(state)]
        [9.8, 10.2]

    References:
        [Chen et al. (2016)](https://arxiv.org/abs/1610.08637).
        The widening is the project's own.
    """

    def start(params: Any, inner_state: optax.OptState) -> Sandwich | WidenedSandwich:
        if not assume_efficient:
            _require_average_or_newton(params, inner_state)
        zeros = zeros_for_matrix(iterate_of(params), diagonal)
        means = map(RunningMean.starting_at, (zeros, zeros, jnp.ones((), zeros.dtype)))
        sandwich = Sandwich(jnp.zeros((), jnp.int32), *means)
        if assume_efficient or is_known_efficient(inner, params, inner_state):
            return sandwich
        vector = zeros_for_matrix(iterate_of(params), True)
        points, gradients = RunningMean.starting_at(vector), RunningMean.starting_at(vector)
        return WidenedSandwich(sandwich, points, gradients, vector)

    def add(old: Sandwich | WidenedSandwich, step: Step) -> Sandwich | WidenedSandwich:
        before = old if isinstance(old, Sandwich) else old.sandwich
        count = jnp.asarray(optax.safe_increment(before.num_steps))
        gradient, point = ravel(step.gradient)[0], gradient_point(step.params)
        t = count.astype(gradient.dtype)
        curvature = measure_hessian(
            "plug_in", diagonal, step.gradient, point, step.keywords, seed=t
        )
        mu = _latest_weight(step, t)
        # Σp² ← (1 − μ)²Σp² + μ² is a move of μ(2 − μ) towards μ/(2 − μ).
        sandwich = Sandwich(
            count,
            before.hessian.moved_towards(curvature.summed(diagonal), 2 / (t + 1)),
            before.noise.moved_towards(outer(gradient, before.noise.value), 2 / (t + 1)),
            before.squared_weights.moved_towards(mu / (2 - mu), mu * (2 - mu)),
        )
        if isinstance(old, Sandwich):
            return sandwich
        points = old.points.moved_towards(ravel(point)[0], mu)
        gradients = old.gradients.moved_towards(gradient, mu)
        return WidenedSandwich(sandwich, points, gradients, ravel(step.estimate)[0])

    return with_statistics("plug_in", inner, start, add)


def _require_average_or_newton(params: optax.Params, inner_state: optax.OptState) -> None:
    if find_states(inner_state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise InputError(
            "plug_in() takes one gradient a step, and a private optimiser takes one for each "
            "example. Use random_scaling."
        )
    is_newton = any(s.from_factors is not None for s in find_states(inner_state, HessianState))
    is_moving = bool(find_states(inner_state, MovingAverageState))
    if is_moving or not (is_newton or whole_average(inner_state, params)):
        raise InputError(
            "The sandwich is the covariance of an efficient method only, and would be too "
            "narrow for this one. Wrap op.averaged(tx), with no forgetting, or op.newton(); use "
            "bootstrap; or pass assume_efficient=True."
        )


def _latest_weight(step: Step, t: jax.Array) -> jax.Array:
    """The weight μ of step t in the estimate."""
    average = whole_average(step.inner_state, step.params)
    if average is None:
        return 1 / t
    # Under `optax.MultiSteps`, k steps share the weight of one iterate.
    share = jnp.maximum(average.num_iterates, 1).astype(t.dtype) / t
    return average.latest_weight.astype(t.dtype) * share
