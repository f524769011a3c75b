"""w*, H and G of any loss, from a finite population or from a large sample of an infinite one."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onepass_jax import theory
from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError, OnePassWarning
from onepass_jax.core.matrices import symmetric_matrix
from onepass_jax.problems.parameters import flatten, unflatten
from onepass_jax.problems.truth.irregular.differences import measure_hessian
from onepass_jax.problems.truth.irregular.roots import find_root, refine_root
from onepass_jax.problems.truth.optimum import Cost, approach, minimise
from onepass_jax.problems.truth.values import Given, Truth
from onepass_jax.theory.derivatives import (
    Loss,
    automatic_hessian,
    count_rows,
    example_gradient,
    example_value,
    mean_hessian,
    mean_over,
    require_room_for_matrices,
)
from onepass_jax.theory.flaws import MOST_PROBED, Flaws, find_flaws
from onepass_jax.theory.gradients import Gradients
from onepass_jax.theory.limits import is_symmetric, stable_matrix

GROUPS = 32  # of the examples, for a jackknife
_DEAR_HESSIAN = 200  # parameters, from which one Hessian costs about as much as a run of L-BFGS


class Population(NamedTuple):
    """A large sample, and what to compute on it."""

    loss: Loss
    init: PyTree
    has_loss: bool  # False if only the gradient of `loss` means anything
    groups: Callable[[], Iterable[PyTree]]  # equal and independent, and the same at each call
    total: int  # of the examples in all of them
    first: PyTree  # examples for a rough w*
    probe: PyTree  # examples on which the derivatives are checked


class Estimate(NamedTuple):
    optimum: np.ndarray
    hessian: np.ndarray
    by_group: np.ndarray  # H again
    bias: float  # of H, relatively
    flaws: Flaws


def mean_cost(loss: Loss, like: PyTree, groups: Callable[[], Iterable[PyTree]]) -> Cost:
    """The mean loss over equal groups of examples, which `groups()` can yield again and again."""

    def over_groups(mean: Callable[..., Any]) -> Callable[[np.ndarray], Any]:
        return lambda flat: np.mean(
            [mean(loss, unflatten(flat, like), group) for group in groups()], axis=0
        )

    value, gradient = (functools.partial(mean_over, f) for f in (example_value, example_gradient))
    return Cost(over_groups(value), over_groups(gradient), over_groups(mean_hessian))


@contextlib.contextmanager
def naming_the_way_out() -> Iterator[None]:
    """Around a search for w*, H and G, whose refusal then says how to do without them."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"{error} If there is no single optimum, as for a neural network, pass "
            'optimum="unknown": a study then records the loss and your metrics.'
        ) from error


def truth_of_rows(loss: Loss, init: PyTree, rows: PyTree) -> Truth:
    """For draws with replacement from `rows`. It is exact, unless the loss has a corner."""
    require_room_for_matrices(len(flatten(init)))
    count = count_rows(rows)
    probe = jax.tree.map(lambda leaf: leaf[:: -(-count // MOST_PROBED)], rows)
    whole = Gradients(loss, init, rows)
    optimum, flaws = _first_optimum(whole, whole._replace(examples=probe), None, has_loss=True)
    params = unflatten(optimum, init)
    covariance = theory.gradient_covariance(loss, params, rows)
    if flaws.corner:
        parts = min(GROUPS, count)
        order = np.random.default_rng(0).permutation(count)[: count // parts * parts]
        groups = [whole.only(part) for part in order.reshape(parts, -1)]
        hessians, bias = measure_hessian(whole, lambda: groups, count, optimum, True)
    elif flaws.hidden_slope:
        hessians, bias = measure_hessian(whole, lambda: [whole], count, optimum, False)
    else:
        hessians, bias = automatic_hessian(loss, params, rows)[None], 0.0
    return jackknifed(_checked(optimum, hessians, bias, flaws), covariance[None], np.inf)


def truth_of_samples(population: Population, given: Given) -> Truth:
    """Estimate whichever of the three is not given, from independent examples."""
    estimate = estimate_optimum_and_hessian(population, given)
    params, covariances = unflatten(estimate.optimum, population.init), [given.gradient_covariance]
    if given.gradient_covariance is None:
        loss, groups = population.loss, population.groups()
        covariances = [theory.gradient_covariance(loss, params, group) for group in groups]
    samples = population.total if given.optimum is None else np.inf
    return jackknifed(estimate, np.array(covariances), samples)


def estimate_optimum_and_hessian(population: Population, given: Given) -> Estimate:
    """By Newton's method and autodiff, unless differences show that those would be wrong."""
    loss, init, has_loss, groups, count = population[:5]
    probe, optimum = Gradients(loss, init, population.probe), given.optimum
    if optimum is not None:
        flaws = (
            find_flaws(probe, optimum, given.hessian)
            if has_loss
            else _of_direction(probe, optimum, given.hessian)
        )
    else:
        first = probe._replace(examples=population.first)
        rough, flaws = _first_optimum(first, probe, given.hessian, has_loss)
        cost = mean_cost(loss, init, groups)
        if flaws.spoil_hessian or flaws.no_loss:
            optimum = refine_root(probe, cost.gradient, count, rough)
        else:
            h = _invertible(automatic_hessian(loss, unflatten(rough, init), population.first))
            # The first group's Hessian is close enough to steer by, and far cheaper than them all.
            optimum = minimise(cost._replace(hessian=lambda _: h), rough)
    if given.hessian is not None:
        if not flaws.no_loss:  # only behind a stop_gradient may it lack symmetry
            symmetric_matrix("The Hessian H of a loss", given.hessian)
        if flaws.mismatch is not None:
            warnings.warn(
                f"Differences of the gradient show {flaws.mismatch:.2g} times the curvature of the "
                "hessian that was given. Check it and the optimum, or leave it out to have it "
                "measured.",
                OnePassWarning,
                stacklevel=2,
            )
        return Estimate(optimum, given.hessian, given.hessian[None], 0.0, flaws)
    if flaws.spoil_hessian:

        def samples() -> Iterator[Gradients]:
            return (probe._replace(examples=group) for group in groups())

        return _checked(
            optimum, *measure_hessian(probe, samples, count, optimum, flaws.corner), flaws
        )
    hessians = [automatic_hessian(loss, unflatten(optimum, init), group) for group in groups()]
    return _checked(optimum, np.array(hessians), 0.0, flaws)


def jackknifed(estimate: Estimate, covariances: np.ndarray, optimum_samples: float) -> Truth:
    """From H and G of each group. One that is known exactly comes as a single group."""
    hessians, covariances = np.broadcast_arrays(estimate.by_group, covariances)
    count, h, g, stderr = len(hessians), estimate.hessian, covariances.mean(axis=0), 0.0
    if count > 1:
        traces = []
        for own_h, own_g in zip(hessians, covariances, strict=True):
            inverse = np.linalg.inv(h + (h - own_h) / (count - 1))
            traces.append(np.vdot(inverse @ (g + (g - own_g) / (count - 1)), inverse))
        stderr = np.sqrt(count - 1) * np.std(traces) / (np.mean(traces) or 1)
    flaws = estimate.flaws
    return Truth(
        estimate.optimum,
        h,
        g,
        optimum_samples,
        limit_stderr=float(np.hypot(stderr, estimate.bias)),
        has_corner=flaws.corner,
        is_gradient=not (flaws.hidden_slope or flaws.no_loss) and is_symmetric(h),
    )


def _first_optimum(
    sample: Gradients, probe: Gradients, hessian: np.ndarray | None, has_loss: bool
) -> tuple[np.ndarray, Flaws]:
    """The optimum of `sample`, and the flaws that `probe` shows there."""
    loss, init, rows = sample
    start, larger = flatten(init), max(sample, probe, key=lambda each: each.rows)
    if not has_loss:
        root = find_root(larger, start)
        return root, _of_direction(probe, root, hessian)
    try:
        cost, is_dear = mean_cost(loss, init, lambda: [rows]), len(start) >= _DEAR_HESSIAN
        point = minimise(cost, approach(cost, start) if is_dear else start)
    except InputError:
        # Newton's method needs a smooth loss. Far from a corner, only a long segment meets it.
        if not np.isfinite(sample.with_values(start)).all():
            raise
        if not any(any(find_flaws(probe, start, reach=x)[:3]) for x in (0.02, 0.5)):
            raise
        point = find_root(larger, start)
        flaws = find_flaws(probe, point, hessian)
        # With no flaw here, differences still give H where the loss could not be minimised.
        return point, flaws._replace(hidden_slope=flaws.hidden_slope or not flaws.corner)
    return point, find_flaws(probe, point, hessian)


def _of_direction(probe: Gradients, point: np.ndarray, hessian: np.ndarray | None) -> Flaws:
    return find_flaws(probe, point, hessian)._replace(hidden_slope=True, no_loss=True)


def _checked(optimum: np.ndarray, hessians: np.ndarray, bias: float, flaws: Flaws) -> Estimate:
    if not flaws.no_loss:  # differences are symmetric only up to their noise
        hessians = (hessians + hessians.swapaxes(1, 2)) / 2
    hessian = _invertible(hessians.mean(axis=0))
    if flaws.corner:
        _require_sure_curvature(hessian, hessians)
    return Estimate(optimum, hessian, hessians, bias, flaws)


def _require_sure_curvature(hessian: np.ndarray, by_group: np.ndarray) -> None:
    """The noise of differences can make a flat direction look curved."""
    units = np.sqrt(np.abs(np.diag(hessian))) + 1e-300
    left, values, right = np.linalg.svd(hessian / np.outer(units, units))
    each = (left[:, -1] / units) @ by_group @ (right[-1] / units)
    if values[-1] < 4 * each.std() / np.sqrt(len(each)):
        raise InputError(
            "The Hessian H cannot be told from a singular one: the loss is flat, or nearly so, "
            "along some mix of the parameters. Add a penalty, or use more examples."
        )


def _invertible(hessian: np.ndarray) -> np.ndarray:
    if not hessian.any():
        raise InputError(
            "The Hessian H is zero, and so singular: the loss is flat around this point. Check "
            "that it is the optimum, or add a penalty."
        )
    return stable_matrix("The Hessian H", hessian)


def hessian_square(
    loss: Callable[[jax.Array], jax.Array], flat: jax.Array, middle: jax.Array
) -> jax.Array:
    """H_z M H_z for one example's Hessian H_z. Its mean tells how rough the examples are."""
    hessian = jax.hessian(loss)(flat)
    return jnp.linalg.multi_dot([hessian, middle, hessian])
