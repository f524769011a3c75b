"""The steps at which a forecast reports, from the arguments that say so."""

from collections.abc import Sized

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError, check_count
from onepass_jax.forecasts.trace.counters import LAST_STEP

_GRID = (1, 1.5, 2, 2.5, 3, 4, 5, 7.5)  # in each decade, as a study records
_MOST_LISTED = 100_000  # each takes up to a millisecond to read out


def reported_steps(
    steps: int | ArrayLike | None, examples: int | ArrayLike | None, batch_size: int
) -> list[int]:
    """A list is taken as it is, and one horizon gets eight steps a decade before it."""
    if (steps is None) == (examples is None):
        raise InputError("Give steps or examples, and not both: each sets the horizon.")
    name, given = ("steps", steps) if examples is None else ("examples", examples)
    # A range is counted before it is listed, as it may be far too long for that.
    if isinstance(given, Sized) and np.iterable(given) and len(given) > _MOST_LISTED:
        raise InputError(
            f"{name} lists {len(given):,} numbers, and a forecast reports at most at "
            f"{_MOST_LISTED:,}. Give the horizon alone, or fewer, as from np.geomspace."
        )
    listed = [check_count(name, each) for each in np.ravel(given).tolist()]  # type: ignore[arg-type]
    if not listed:
        raise InputError(f"{name} is empty. Give a horizon, or the steps at which to report.")
    if examples is not None:
        if min(listed) < batch_size:
            raise InputError(
                f"examples is {min(listed):,}, which is less than one batch of {batch_size:,}. "
                "Use more examples, or smaller batches."
            )
        listed = [each // batch_size for each in listed]
    if max(listed) > LAST_STEP:
        raise InputError(f"steps must be at most {LAST_STEP:,}, where optax stops counting.")
    if np.ndim(given):  # type: ignore[arg-type]
        return listed
    grid = {int(digit * 10**power) for power in range(10) for digit in _GRID}
    return [*sorted(each for each in grid if each < listed[0]), listed[0]]


def last_step(steps: int | None, examples: int | None, batch_size: int) -> int:
    """The horizon, where a list of steps makes no sense."""
    for name, given in (("steps", steps), ("examples", examples)):
        if given is not None:
            check_count(name, given)
    return reported_steps(steps, examples, batch_size)[-1]
