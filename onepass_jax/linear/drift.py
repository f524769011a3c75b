"""Notices rows that are far from random order, by how the targets differ between runs of rows."""

import numpy as np

from onepass_jax.linear.learner import State
from onepass_jax.linear.losses import Loss

_RUN = 250
# In random order, runs explain about 1/_RUN of the targets' variance; if sorted, all of it.
_SUSPECT_SHARE = 0.05


def blank(loss: Loss, head_y: np.ndarray) -> State:
    """Sums of the target less an origin, or with several classes of each one's indicator."""
    sums = {name: np.zeros(loss.outputs) for name in ("open", "closed")}
    origin = float(head_y.mean()) if loss.outputs == 1 else 0.0
    return sums | {"origin": origin, "squares": 0.0, "run_squares": 0.0, "rows": 0}


def update(state: State, y: np.ndarray) -> None:
    outputs, runs = len(state["open"]), (state["rows"] % _RUN + np.arange(len(y))) // _RUN
    full = (state["rows"] % _RUN + len(y)) // _RUN
    if outputs == 1:
        places, values = runs, y - state["origin"]
    else:
        places, values = runs * outputs + y.astype(int), np.ones(len(y))
    sums = np.bincount(places, values, (full + 1) * outputs).reshape(-1, outputs)
    sums[0] += state["open"]
    state["open"], state["closed"] = sums[full], state["closed"] + sums[:full].sum(0)
    state["run_squares"] += float((sums[:full] ** 2).sum()) / _RUN
    state["squares"] += float(np.square(values).sum())
    state["rows"] += len(y)


def is_ordered(state: State) -> bool:
    common = ((state["closed"] + state["open"]) ** 2).sum() / state["rows"]
    between = state["run_squares"] + (state["open"] ** 2).sum() / max(1, state["rows"] % _RUN)
    variance = state["squares"] - common
    return bool(between - common > _SUSPECT_SHARE * variance + 1e-9 * state["squares"])
