"""`method="auto"` and `"newton"`: choose a rule, run it, refine its answer, and say how it went."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import threadpoolctl

from onepass_jax.core.errors import DivergenceError, InputError
from onepass_jax.linear import block_newton, drift, products, wide_prior
from onepass_jax.linear.learner import (
    HEAD_ROWS,
    TOO_LARGE,
    Learner,
    Observer,
    Outcome,
    State,
    prefixed,
    section,
)
from onepass_jax.linear.losses import Loss
from onepass_jax.linear.narrow import Narrow
from onepass_jax.linear.refine import Refiner
from onepass_jax.linear.rows import Rows, padded
from onepass_jax.linear.settings import Settings
from onepass_jax.linear.wide import Wide

_DOUBTS = {
    "ordered": "the rows are far from random order, as if sorted by the target. Shuffle them (a "
    "stream, at its source), or add epochs.",
    "separable": "the classes are all but separable, or the rows few for so many features, so the "
    "answer rests on a few rows and on l2. Raise l2, or add epochs.",
    "unbounded": "the classes are separable and l2 is 0, so the weights have no finite optimum. "
    "Set l2 above 0.",
    "tiny": "l2 is tiny for so many features and so few rows, so a larger one stood in for it. "
    "Raise l2, or add epochs.",
}


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  (it brings a pool of its own)

    return threadpoolctl.ThreadpoolController()


def _on_the_host(method: Callable[..., Any]) -> Any:
    """Overflow is expected, and dealt with. The products are too small to gain from threads."""

    @functools.wraps(method)
    def wrapped(self: "Auto", *arguments: Any, **options: Any) -> Any:
        with np.errstate(all="ignore"), _thread_pools().limit(limits=1, user_api="blas"):
            result = method(self, *arguments, **options)
        self.gather()
        return result

    return wrapped


def _first_reaching(rows: Rows, column: int) -> int:
    """The place of the first row with an entry at `column` or beyond, else the number of rows."""
    for where, tile in rows.tiles() if rows.width > column else ():
        reaching = (tile.matrix()[:, max(column, 0) :] != 0).sum(1)
        if reaching.any():
            return where.start + int(np.argmax(reaching > 0))
    return rows.size


def _best_constant(loss: Loss, head: Rows) -> np.ndarray:
    """Where the intercept starts, which matters when y is far from 0."""
    mean = np.average(head.y, weights=head.weights)
    start = {"squared": mean, "poisson": np.log(max(mean, 1e-3))}.get(loss.name, 0.0)
    return np.full(loss.outputs, start)


class Auto(Learner):
    """Block proximal Newton while there are few weights, and else the implicit Kalman rule."""

    most_weights, keep, pace = 1025, block_newton.KEEP, block_newton.PACE
    _PARTS = ("narrow", "wide", "refiner", "drift")

    def __init__(self, settings: Settings, loss: Loss, state: State) -> None:
        super().__init__(settings, loss, state)
        narrow, wide, refiner, self.drift = (section(state, name) for name in self._PARTS)
        self.rule = Narrow(settings, loss, narrow) if narrow else Wide(settings, loss, wide)
        self.refiner = Refiner(self.rule, refiner) if refiner else None

    def gather(self) -> None:
        """Bring `state` up to date with the parts."""
        own = {name: item for name, item in self.state.items() if "." not in name}
        self.state = own | prefixed("drift", self.drift)
        self.state |= prefixed("wide" if isinstance(self.rule, Wide) else "narrow", self.rule.state)
        self.state |= prefixed("refiner", self.refiner.state if self.refiner else {})

    @classmethod
    def _widest(cls, loss: Loss) -> int:
        return cls.most_weights // loss.outputs - 1

    @classmethod
    def start(cls, settings: Settings, loss: Loss, head: Rows) -> Self:
        X = head.compressed()  # so that storage cannot break a tie between columns
        with np.errstate(over="ignore"):
            columns = wide_prior.profile(X)
            if not np.isfinite(columns.squares.sum() + np.square(head.y).sum()):
                raise DivergenceError(TOO_LARGE)
        width, intercept = len(columns.squares), _best_constant(loss, head) * settings.fit_intercept
        X.resize((head.size, width))
        head = head.with_matrix(X)
        state = {"unit": float(head.weights.mean()), "doubts": "", "pass_rows": 0}
        state |= prefixed("drift", drift.blank(loss, head.y))
        if width <= cls._widest(loss):
            offsets = products.far_offsets(head) * settings.fit_intercept
            state |= prefixed("narrow", Narrow.blank(intercept, offsets, cls.keep, cls.pace))
            return cls(settings, loss, state | columns._asdict())  # in case the rows grow wide
        cls._allow_wide()
        offsets = wide_prior.offsets_of(X, columns) if settings.fit_intercept else np.zeros(0)
        if len(offsets):
            columns = wide_prior.profile(wide_prior.less_offsets(head, offsets).X)
        wide = Wide.blank(settings, intercept, columns, offsets, head.size)
        return cls(settings, loss, state | prefixed("wide", wide))

    @classmethod
    def _allow_wide(cls) -> None:
        pass

    def _go_wide(self, narrow: Narrow) -> None:
        self._allow_wide()
        theta, hessian = narrow.expansion()
        columns = wide_prior.Profile(self.state["squares"], self.state["filled"])
        blank = Wide.blank(self.settings, theta[0], columns, np.zeros(0), HEAD_ROWS)
        self.rule = Wide(self.settings, self.loss, blank)
        self.rule.absorb(theta, hessian, int(narrow.state["rows"]), float(narrow.state["mass"]))

    @_on_the_host
    def begin_pass(self, *, repeat: bool) -> None:
        if repeat:
            if self.refiner is None:
                self.refiner = Refiner(self.rule, Refiner.blank(self.rule, self._answer()))
            self.refiner.begin_pass(self.state["pass_rows"])
            return
        if self.refiner is not None:
            self.rule.recentre(self.refiner.state["theta"])
        self.refiner = None
        self.state |= {"pass_rows": 0, "pass_loss": 0.0, "pass_weight": 0.0}

    @_on_the_host
    def learn(self, rows: Rows) -> None:
        state, rows = self.state, rows._replace(weights=rows.weights / self.state["unit"])
        if self.refiner is not None:
            return self.refiner.learn(rows)
        drift.update(self.drift, rows.y)
        state["pass_rows"] += rows.size
        state["pass_weight"] += float(rows.weights.sum())
        if isinstance(self.rule, Narrow):
            widest = self._widest(self.loss)
            fitting = _first_reaching(rows, widest)
            self.rule.grow(min(rows.width, widest))
            state["pass_loss"] += self.rule.learn(rows.take(slice(fitting)))
            if fitting == rows.size:
                return
            self._go_wide(self.rule)
            rows = rows.take(slice(fitting, None))
        state["pass_loss"] += self.rule.learn(rows)

    @_on_the_host
    def current_theta(self) -> np.ndarray | None:
        if isinstance(self.rule, Wide):
            return None
        theta = (
            self.rule.minimum()[0].theta if self.refiner is None else self.refiner.state["theta"]
        )
        return self.rule.uncentred(padded(theta, 1 + self.rule.width))

    def _answer(self) -> np.ndarray:
        """θ after the first pass. Notes the reasons to doubt it."""
        theta, doubts = self.rule.answer()
        if self.rule.minds_order and drift.is_ordered(self.drift):
            doubts = ["ordered"]  # the other signs mean little then
        self.state["doubts"] = " ".join(doubts)
        return theta

    @_on_the_host
    def end_pass(self, observe: Observer) -> Outcome:
        state, progressive, opening = self.state, None, "One pass is probably not enough"
        if self.refiner is None:
            theta, progressive = self._answer(), state["pass_loss"] / state["pass_weight"]
            doubts = state["doubts"].split()
        else:
            self.refiner.end_pass()
            theta, opening = self.refiner.state["theta"], "These epochs are probably not enough"
            settled = self.refiner.state["promise"] < 0.005
            doubts = [
                name for name in state["doubts"].split() if name == "unbounded" or not settled
            ]
        if not np.isfinite(theta).all():
            raise DivergenceError(TOO_LARGE)
        theta = self.rule.uncentred(padded(theta, 1 + self.rule.width))
        warnings = tuple(f"{opening}: {_DOUBTS[name]}" for name in doubts)
        name = self.rule.name if self.settings.method == "auto" else self.settings.method
        return Outcome(theta, name, progressive, warnings)


class OnlineNewton(Auto):
    """The narrow rule with no row kept back: a proximal Newton step for each batch of t/50 rows."""

    most_weights, keep, pace = 4096, 0, 50

    @classmethod
    def _allow_wide(cls) -> None:
        raise InputError(
            f'method="newton" keeps a full matrix, and so takes at most {cls.most_weights:,} '
            'weights. Use method="auto".'
        )
