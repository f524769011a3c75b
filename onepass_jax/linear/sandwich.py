"""The sums behind plug-in intervals, H and G, gathered in the pass that learns.

They belong at the final θ, which is not known yet. So a row is summed at the estimate of its time,
unless it is among those whose scores are least certain, which wait until the end.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from onepass_jax.core.losses import LOSSES
from onepass_jax.linear.learner import State
from onepass_jax.linear.losses import POISSON_CAP
from onepass_jax.linear.rows import Rows, padded
from onepass_jax.linear.settings import Settings

BLOCK_ROWS = 4096
_KEPT_ROWS = 2000
_GROWTH = 1.25  # of the number of rows, between two readings of the learner's estimate
_UNSEEN = 1e5  # the doubt in a direction that no row has taken yet
_VECTORS = ("centre", "theta", "gradient", "skew", "pull", "entries")
_MATRICES = ("hessian", "spread", "metric")
_NUMBERS = ("mass", "square_mass", "square_slope", "square_curvature", "drift", "rows", "due")


class Block(NamedTuple):
    X: np.ndarray  # a column of ones, then the features
    y: np.ndarray
    weights: np.ndarray

    def take(self, which: Any) -> "Block":
        return Block(*(array[which] for array in self))


class Sandwich:
    """Sums over rows x of weight w, where the loss has slope g and curvature h.

    Columns have `centre` taken off, so that a date does not drown in rounding.

    The state's entries:
        hessian, spread: Σ w·h·xx' and Σ w²g²·xx'.
        gradient, skew: Σ w·g·x and Σ w²g·x.
        pull, drift: Σ w·h·x·e and Σ w·h·e², where e is the score at which a row was summed less its
            score at `theta`.
        metric: M, such that |Mx|² is the variance of the score of x, up to a factor.
        unit: The first row's weight. All are divided by it, so that their squares stay in range.
        X, y, weights: The rows that wait: first `kept` centred ones, then the block being filled.
    """

    def __init__(self, settings: Settings, state: State | None = None) -> None:
        self.settings = settings
        self.state: State = state or (
            {name: np.zeros(1) for name in _VECTORS}
            | {name: np.zeros((1, 1)) for name in _MATRICES}
            | dict.fromkeys((*_NUMBERS, "kept"), 0)
            | Block(np.zeros((0, 1)), np.zeros(0), np.zeros(0))._asdict()
        )

    def pieces(self, rows: Rows) -> Iterator[Rows]:
        """Cut rows where blocks end, so that how they came in chunks changes nothing."""
        ends = range(BLOCK_ROWS - self.state["rows"] % BLOCK_ROWS, rows.size, BLOCK_ROWS)
        for start, stop in zip([0, *ends], [*ends, rows.size], strict=True):
            yield rows.take(slice(start, stop))

    def add(self, piece: Rows, estimate: Callable[[], np.ndarray]) -> None:
        """Take one of `pieces`, which the learner has just learned from."""
        state = self.state
        waiting = zip(self._waiting(piece.width), self._block(piece), strict=True)
        state |= Block(*map(np.concatenate, waiting))._asdict()
        if state["rows"] % BLOCK_ROWS:
            return
        block = self._centred()
        if state["rows"] >= state["due"]:
            self._move_to(estimate())
            self._measure(block)
            state["due"] = _GROWTH * state["rows"]
        sketch = block.X @ state["metric"].T
        doubt = np.einsum("ij,ij->i", sketch, sketch) * block.weights
        order = np.argpartition(doubt, -_KEPT_ROWS)
        self._sum(block.take(order[:-_KEPT_ROWS]))
        state |= block.take(order[-_KEPT_ROWS:])._asdict() | {"kept": _KEPT_ROWS}

    def finished(self, theta: np.ndarray) -> State:
        """The sums over all rows. More rows may still be added afterwards."""
        copy = Sandwich(self.settings, dict(self.state))
        copy._waiting(len(theta) - 1)
        block = copy._centred()
        copy._move_to(theta)
        copy._sum(block)
        return copy.state

    @classmethod
    def of_held_rows(
        cls, settings: Settings, parts: list[Rows], theta: np.ndarray, groups: np.ndarray | None
    ) -> State:
        """The exact sums at θ. With a group's number for each row of X, also each group's sums."""
        self, count = cls(settings), 0 if groups is None else groups.max() + 1
        gradients, masses = np.zeros((count, len(theta))), np.zeros(count)
        self._waiting(len(theta) - 1)
        for piece in (piece for part in parts for piece in self.pieces(part)):
            self.state |= self._block(piece)._asdict()
            block = self._centred()
            self._move_to(theta)
            slopes = self._sum(block)
            if groups is not None:
                present, places = np.unique(groups[piece.order], return_inverse=True)
                members = scipy.sparse.csr_array((slopes, (places, np.arange(piece.size))))
                gradients[present] += members @ block.X
                masses[present] += np.bincount(places, block.weights)
        by_group = {"group_gradients": gradients[masses > 0], "group_masses": masses[masses > 0]}
        return self.state | (by_group if count else {})

    def _waiting(self, width: int) -> Block:
        """The rows that wait, after making room for `width` features."""
        state, old, size = self.state, len(self.state["theta"]), 1 + width
        if size > old:
            state |= {name: padded(state[name], size) for name in _VECTORS}
            state |= {name: padded(padded(state[name], size), size, 1) for name in _MATRICES}
            state["X"] = padded(state["X"], size, axis=1)
            state["metric"][range(old, size), range(old, size)] = _UNSEEN
        return Block(*(state[name] for name in Block._fields))

    def _block(self, piece: Rows) -> Block:
        X = np.ones((piece.size, len(self.state["theta"])))
        X[:, 1:] = piece.dense(X.shape[1] - 1)
        self.state["entries"] = self.state["entries"] + np.count_nonzero(X, axis=0)
        self.state["rows"] += piece.size
        unit = self.state.setdefault("unit", piece.weights[0])
        return Block(X, piece.y, piece.weights / unit)

    def _centred(self) -> Block:
        state, block = self.state, self._waiting(0)
        if not state["mass"] and self.settings.fit_intercept:
            # A constant column must become exactly zero.
            state["centre"] = block.X[0] + (block.X - block.X[0]).mean(0)
            state["centre"][0] = 0
        X = block.X.copy()
        X[state["kept"] :] -= state["centre"]
        return block._replace(X=X)

    def _move_to(self, estimate: np.ndarray) -> None:
        state = self.state
        theta = padded(estimate[:, 0].copy(), len(state["theta"]))
        theta[0] += state["centre"] @ theta
        move = theta - state["theta"]
        bent = state["hessian"] @ move
        state["drift"] = state["drift"] + move @ (bent - 2 * state["pull"])
        state |= {"pull": state["pull"] - bent, "theta": theta}

    def _derivatives(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        loss, z = LOSSES[self.settings.loss], block.X @ self.state["theta"]
        z = np.minimum(z, POISSON_CAP) if loss.name == "poisson" else z
        return loss.slope(z, block.y), loss.curvature(z, block.y)

    def _measure(self, block: Block) -> None:
        curvature = block.weights * self._derivatives(block)[1]
        hessian = self.state["hessian"] + _gram(block.X, np.sqrt(curvature))
        sizes = np.sqrt(np.diag(hessian))
        sizes = np.where(sizes > 0, sizes, 1)
        values, vectors = np.linalg.eigh(hessian / np.outer(sizes, sizes))
        self.state["metric"] = (vectors / np.sqrt(np.maximum(values, _UNSEEN**-2))).T / sizes

    def _sum(self, block: Block) -> np.ndarray:
        """Add the rows to the sums. Returns their weighted slopes."""
        (slope, curvature), weights = self._derivatives(block), block.weights
        pulls = weights * slope
        terms = {
            "hessian": _gram(block.X, np.sqrt(weights * curvature)),
            "spread": _gram(block.X, pulls),
            "gradient": pulls @ block.X,
            "skew": (weights * pulls) @ block.X,
            "mass": weights.sum(),
            "square_mass": weights @ weights,
            "square_slope": pulls @ slope,
            "square_curvature": weights @ curvature**2,
        }
        self.state |= {name: self.state[name] + term for name, term in terms.items()}
        return pulls


def _gram(X: np.ndarray, factors: np.ndarray) -> np.ndarray:
    scaled = X * factors[:, None]
    return scaled.T @ scaled
