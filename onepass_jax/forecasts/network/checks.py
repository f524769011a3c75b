"""Measures where the quadratic model gives way, on the true network and by second approximations.

The shares below were set against runs of perceptrons, convolutional networks and transformers.
"""

from typing import NamedTuple

import numpy as np

from onepass_jax.forecasts.network.path import Path, Reduced
from onepass_jax.forecasts.network.recursion import System
from onepass_jax.forecasts.uncertainty import Check
from onepass_jax.problems.models.network.model import Modes

# Of what the true loss at the forecast's mean differs by. Where it is lower than the model's, the
# true runs go on to gain more; where it is higher, they step around most of the excess.
_OF_A_SHORTFALL, _OF_AN_EXCESS = 1.3, 0.5
_OF_THE_SPREAD = 0.3  # the loss at which noise settles hardly depends on the curvature
_OF_THE_GROWTH = 0.4  # the noise follows the loss only roughly
_OF_THE_PAST = 0.2  # an error outlasts its cause, as a run that was too hot has gone elsewhere
_LEAST_SHARE = 0.2  # that a group of leaves is taken to have in the change
_SPACING, _FEW = 3, 4  # the network is tried at steps so far apart, and at so few that are listed

_FAR = "the weights travel too far for a quadratic model, which is uncertain by {}"
_NOISY = "the noise grows too far from the checkpoint's, and the change is uncertain by {}"
_HELD = "the second moments vary too much to be held, and the change is uncertain by {}"
_UNLIKE = "the layers' optimisers differ by more than a gain, and the change is uncertain by {}"
_UNRESOLVED = "the curvature or the noise is not resolved, and the change is uncertain by {}"
_UNSTABLE = "the gain is unstable at the checkpoint's curvature"


class _Errors(NamedTuple):
    """Of the change of the loss, at each step, by their cause."""

    far: np.ndarray
    noisy: np.ndarray
    unresolved: np.ndarray


def tried_steps(listed: np.ndarray) -> np.ndarray:
    """The steps at which the true network is tried. Between them, the worse neighbour counts."""
    spaced = np.ceil(
        listed[-1] / _SPACING ** np.arange(np.log(listed[-1]) / np.log(_SPACING) + 0.5)
    )
    return np.union1d(spaced.astype(int), listed if len(listed) <= _FEW else listed[-1:])


def checks(
    reduced: Reduced,
    modes: Modes,
    system: System,
    path: Path,
    steps: np.ndarray,
    is_tried: np.ndarray,
    of_lanczos: np.ndarray,
) -> list[Check]:
    """Each has the whole uncertainty at the steps where it is the main cause, and else none."""
    measured = _on_the_network(reduced, modes, system, path, np.flatnonzero(is_tried))
    past = np.maximum.accumulate(np.hypot(measured.far, measured.noisy))
    measured = measured._replace(far=np.maximum(measured.far, _OF_THE_PAST * past))
    far, noisy, of_rows = (_between(path, steps, is_tried, error) for error in measured)
    growth = Path.of(system._replace(growth=0.0), steps).loss_change - path.loss_change
    by_probe = (path.variance * modes.curvatures) @ modes.noise.T / 2 / reduced.optimiser.batch_size
    of_probes = 1.5 * by_probe.std(axis=1, ddof=1) / np.sqrt(len(modes.noise))
    gaps = {
        _FAR: far,
        # A fall of the noise ends at 0, and a rise feeds itself.
        _NOISY: np.hypot(noisy, path.gap(np.where(growth < 0, 1, _OF_THE_GROWTH) * growth)),
        _HELD: _of_holding(reduced, system, path, steps),
        _UNLIKE: _of_the_groups(reduced, steps),
        _UNRESOLVED: np.sqrt(of_rows**2 + of_lanczos**2 + path.gap(of_probes) ** 2),
    }
    each = np.array(list(gaps.values()))
    is_lost = ~(path.loss_change < 1e3 * abs(reduced.optimiser.model.at_checkpoint.loss) + 1e3)
    is_lost = np.maximum.accumulate(is_lost)
    total = np.where(is_lost, 0, np.sqrt(np.sum(each**2, axis=0)))
    found = [Check(np.where(each.argmax(axis=0) == i, total, 0), x) for i, x in enumerate(gaps)]
    return [*found, Check(np.where(is_lost, np.inf, 0), _UNSTABLE)]


def _on_the_network(
    reduced: Reduced, modes: Modes, system: System, path: Path, tried: np.ndarray
) -> _Errors:
    """At the forecast's mean, and at two opposite draws of its spread."""
    model, rng = reduced.optimiser.model, np.random.default_rng(0)
    sample, found = model.checked_rows, []
    noise_now = model.at_checkpoint.slope_squares[sample.rows] @ sample.weights
    mean, variance = path.mean[tried], path.variance[tried]
    draw = np.sqrt(np.abs(variance * system.noise)) * rng.choice([-1, 1], len(system.noise))
    both = reduced.subspace.displacements(np.vstack([mean, draw]) @ modes.vectors.T)
    for i, centre, step in zip(tried, *np.split(both, 2), strict=True):
        rows = model.passes.departures(sample, np.stack([centre, centre + step, centre - step]))
        remainder, slope_square = (
            rows.remainder @ sample.weights,
            rows.slope_square @ sample.weights,
        )
        linear = rows.linear_remainder @ sample.weights
        far = max(
            -_OF_A_SHORTFALL * min(linear[0], remainder[0]),
            _OF_AN_EXCESS * max(linear[0], remainder[0]),
        )
        far = np.hypot(far, _OF_THE_SPREAD * (remainder[1:].mean() - remainder[0]))
        level = max(1 + system.growth * path.loss_change[i], 0.1)
        ratio = slope_square[1:].mean() / (level * noise_now) if noise_now else 1.0
        # If H comes from a sample, other rows show its error, as far as that exceeds their own.
        terms = rows.quadratic[0] * sample.weights
        own_error = np.sqrt(
            np.sum(terms**2 * np.maximum(1 - 1 / (sample.weights * model.passes.count), 0))
        )
        of_rows = abs(terms.sum() - path.mean[i] ** 2 @ system.curvatures / 2) - 3 * own_error
        found.append([far, (ratio - 1) * path.from_noise[i], max(of_rows, 0)])
    return _Errors(*np.nan_to_num(np.abs(found), nan=np.inf, posinf=np.inf).T)


def _between(path: Path, steps: np.ndarray, is_tried: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The gap at every step, from the errors at those that were tried."""
    errors = np.zeros(len(steps))
    errors[is_tried] = error
    gaps, tried = path.gap(errors)[is_tried], steps[is_tried]
    before = np.maximum(np.searchsorted(tried, steps, side="right") - 1, 0)
    return np.maximum(gaps[before], gaps[np.searchsorted(tried, steps)])


def _of_holding(reduced: Reduced, system: System, path: Path, steps: np.ndarray) -> np.ndarray:
    """Follow the path again, with the gain and the noise that real second moments let through."""
    held = reduced.optimiser.held[reduced.reduction.main]
    if held is None:
        return np.zeros(len(steps))
    count = np.arange(1, len(held.gain) + 1)
    gain, noise, unevenness = (
        np.cumsum(x) / count for x in (held.gain, held.noise, held.unevenness)
    )
    # The gradients shrink or grow on the way, and real second moments follow them.
    squares = np.sum((system.gradient + system.curvatures * path.mean) ** 2, axis=1)
    squares += path.variance @ (system.noise * system.curvatures**2)
    squares += system.noise.sum() * np.maximum(1 + system.growth * path.loss_change, 0)
    first = np.sum(system.gradient**2 + system.noise)
    since = np.cumsum(np.interp(count, np.r_[0, steps], np.r_[1, squares / (first or 1)])) / count
    matrix = system.matrix.copy()
    matrix[:, :, -1] *= (gain * since ** (-held.power / 2))[:, None]
    other = Path.of(system._replace(matrix=matrix), steps)
    # A larger gain descends further and is noisier. The two may cancel here, and not in the runs.
    error = np.hypot(
        other.loss_change - other.from_noise - (path.loss_change - path.from_noise),
        (noise / gain**2)[steps - 1] * other.from_noise - path.from_noise,
    )
    # This share of a real step is not linear in the gradient, as in the first steps of a fresh
    # Adam, which are signs. Its noise may lie in any direction.
    astray = (1 - gain**2 / noise)[steps - 1] * path.from_noise
    return np.hypot(path.gap(np.hypot(error, astray)), unevenness[steps - 1])


def _of_the_groups(reduced: Reduced, steps: np.ndarray) -> np.ndarray:
    """How far each group's response to a gradient is from a multiple of the main group's."""
    reduction, found = reduced.reduction, np.zeros(len(steps))
    main = reduced.coefficients[reduction.main].response[steps - 1]
    squares = reduction.scale**2 * np.mean(reduced.optimiser.model.probes**2, axis=0)
    for own, ratio, places in zip(
        reduced.coefficients, reduction.ratios, reduced.optimiser.places, strict=True
    ):
        pair = np.array([own.response[steps - 1], ratio * main])
        misfit = np.abs(pair[0] - pair[1]) / (np.abs(pair).max(axis=0) + 1e-300)
        found += misfit * max(squares[places].sum() / (squares.sum() or 1), _LEAST_SHARE)
    return found
