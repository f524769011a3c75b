"""Reads the law E|u|² → limit·t^−rate off the far end of a curve, if the curve has settled."""

from typing import NamedTuple

import numpy as np

from onepass_jax.forecasts import moments

# Rates that theory gives are round. One this near to a round number is taken to be it.
_ROUND_RATES = np.union1d(np.arange(61) / 20, np.arange(37) / 12)
_STEADY = 0.002  # the most that a local rate may still have to go
_MOST_EXTRAPOLATED = 0.25  # of a limit
_FORGOTTEN = 30  # t times the rate at which a mode decays, beyond which its start is no matter


class Law(NamedTuple):
    rate: float
    limit: float


def settled_law(
    t: np.ndarray, squared_bias: np.ndarray, variance: np.ndarray, jitter: float
) -> Law | None:
    """From values at t, 4t, 16t and so on, which the leaps leave uneven by `jitter`, relatively.

    Bias and variance are read apart: a bias that falls as 1/t may still hide a variance at the end.
    """
    total = squared_bias + variance
    laws: list[Law] = []
    for part in (variance, squared_bias):
        if not part[-1]:
            continue
        if not part[-4:].all():  # it is only now rising out of the rounding
            return None
        law, rates = _power_law(t, part, jitter), _local_rates(t, part)
        # Noise lets no error fall faster than 1/t for ever, so such a law is a transient's.
        if law is not None and law.rate <= 1:
            laws.append(law)
            continue
        is_small = part[-1] <= (0.01 if part is variance else 0.001) * total[-1]
        falls_faster = bool(laws) and rates[-2:].min() > laws[0].rate + 0.1
        if not (falls_faster or (is_small and rates[-1] >= _local_rates(t, total)[-1] - 0.1)):
            return None
    if not laws:
        return None
    rate = min(law.rate for law in laws)
    return Law(rate, sum(law.limit for law in laws if law.rate == rate))


def is_still_forgetting(earlier: tuple[int, np.ndarray], later: tuple[int, np.ndarray]) -> bool:
    """From (time, Jacobian) twice: whether some direction has hardly begun to move, and yet will.

    The error then stands still, and would pass for a limit.
    """
    speeds = [
        time * np.sort(1 - np.abs(np.linalg.eigvals(moments.as_stack(jacobian))), axis=-1)
        for time, jacobian in (earlier, later)
    ]
    is_slow = (speeds[1] > 1e-5) & (speeds[1] < _FORGOTTEN)  # below that it is rounding
    return bool(np.any(is_slow & (speeds[1] > 1.03 * speeds[0])))


def _local_rates(t: np.ndarray, values: np.ndarray) -> np.ndarray:
    return -np.diff(np.log(values[-4:])) / np.diff(np.log(t[-4:]))


def _power_law(t: np.ndarray, values: np.ndarray, jitter: float) -> Law | None:
    rates = _local_rates(t, values)
    final = _extrapolated(rates, noise=1.5 * _STEADY)
    if final is None:
        return None
    nearest = float(_ROUND_RATES[np.argmin(np.abs(_ROUND_RATES - final))])
    is_steady = abs(final - rates[-1]) <= _STEADY
    if is_steady and abs(final - nearest) > 1.5 * _STEADY:
        rate = round(final, 3)
        return Law(rate, float(values[-1] * t[-1] ** rate)) if rate > 0 else None
    if abs(final - nearest) > 0.02:
        return None
    scaled = (values * t**nearest)[-4:]
    before, limit = (
        _extrapolated(each, 4 * jitter * each[-1]) for each in (scaled[:3], scaled[1:])
    )
    if limit is None or before is None or abs(before - limit) > 0.02 * limit:
        return None
    return Law(nearest, limit) if abs(limit - scaled[-1]) <= _MOST_EXTRAPOLATED * limit else None


def _extrapolated(values: np.ndarray, noise: float) -> float | None:
    """Aitken's limit of three values, if their differences shrink."""
    first, second = np.diff(values)
    ratio = second / first if first else np.inf
    if 0 < ratio < 0.95:
        return float(values[-1] + second * ratio / (1 - ratio))
    is_noise = abs(second) <= noise / 4 or (ratio <= 0 and abs(second) <= noise)
    return float(values[-1]) if is_noise else None
