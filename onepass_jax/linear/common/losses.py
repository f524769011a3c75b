"""The loss of a row with one score or several, on NumPy or JAX arrays.

Scores have shape (..., outputs). With one output, `y` is the target, or ±1 for a class. With
several it is the class's index: the log loss is then softmax, and the others one against the rest.
"""

from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from onepass_jax.core.arrays import Array
from onepass_jax.core.losses import Log, ScalarLoss, scalar_loss

LOG = Log()
Rounding: TypeAlias = Any  # None, or a number of the same kind as the scores will be


class Loss(NamedTuple):
    scalar: ScalarLoss
    outputs: int = 1
    rounding: Rounding = None  # r, which rounds the corner: ℓ = r·log(1 + exp((1 − yz)/r))

    @classmethod
    def named(cls, name: str | ScalarLoss, outputs: int = 1) -> Self:
        return cls(scalar_loss(name), outputs)

    @property
    def softmax(self) -> bool:
        return self.scalar.is_logistic and self.outputs > 1

    @property
    def has_many_classes(self) -> bool:
        """Whether it is a softmax in which a class hardly feels any one of the others."""
        return self.softmax and self.outputs >= 32

    def smoothed(self, rounding: Rounding) -> Self:
        """A loss with curvature: its corner, if it has one, rounded over this distance."""
        return self._replace(rounding=rounding) if self.scalar.has_corner else self

    def targets(self, z: Array, y: Array) -> Array:
        """The target of each score in z."""
        xp = z.__array_namespace__()
        y = xp.asarray(y, dtype=z.dtype)[..., None]
        if self.outputs == 1:
            return y
        return 2 * (y == xp.arange(self.outputs, dtype=z.dtype)).astype(z.dtype) - 1

    def _derivative(self, order: int, z: Array, y: Array) -> Array:
        y = self.targets(z, y)
        loss = self.scalar if self.rounding is None else LOG
        function = (loss.value, loss.slope, loss.curvature)[order]
        if self.rounding is None:
            return function(z, y)
        return function((z - y) / self.rounding, y) * self.rounding ** (1 - order)

    def value(self, z: Array, y: Array) -> Array:
        if self.softmax and isinstance(z, np.ndarray) and z.ndim == 2:
            return softmax_losses(z, np.asarray(y))[0]
        if self.softmax:
            return -(log_softmax(z) * (self.targets(z, y) > 0)).sum(-1)
        values = self._derivative(0, z, y)
        return values[..., 0] if self.outputs == 1 else values.sum(-1)

    def slope(self, z: Array, y: Array) -> Array:
        if self.softmax:
            return softmax(z) - (self.targets(z, y) > 0)
        return self._derivative(1, z, y)

    def curvature(self, z: Array, y: Array) -> Array:
        """h, where the Hessian in z is diag(h), less hh' for softmax."""
        return softmax(z) if self.softmax else self._derivative(2, z, y)

    def hessian(self, X: Array, weights: Array, curvature: Array) -> Array:
        """The Hessian of the weighted sum of losses of z = Xθ, for θ flattened row by row."""
        xp, size = X.__array_namespace__(), X.shape[1] * self.outputs
        if self.outputs == 1:
            rooted = X * xp.sqrt(weights[:, None] * curvature)
            return rooted.T @ rooted  # in this form NumPy does half the work
        identity = xp.eye(self.outputs, dtype=X.dtype)
        # As a sum of the others, 1 − p keeps its digits where p is near 1, as at an outlier.
        own = curvature * (curvature @ (1 - identity)) if self.softmax else curvature
        roots = xp.sqrt(weights[:, None] * own)
        scaled = (X * roots[:, k, None] for k in range(self.outputs))
        blocks = [part.T @ part for part in scaled]
        total = (xp.stack(blocks, 1)[..., None] * identity[:, None]).reshape(size, size)
        if not self.softmax:
            return total
        outer = X[:, :, None] * (xp.sqrt(weights)[:, None] * curvature)[:, None]
        outer = outer.reshape(len(X), size)
        return total - outer.T @ outer * xp.tile(1 - identity, (X.shape[1], X.shape[1]))

    def bend(self, curvature: Array, move: Array) -> Array:
        """The Hessian in z, given by `curvature`, times `move`."""
        if self.softmax:
            move = move - (curvature * move).sum(-1, keepdims=True)
        return curvature * move


def softmax_losses(z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss and its probabilities, with no other array as large as z."""
    odds = z - z.max(1, keepdims=True)
    own = odds[np.arange(len(z)), y.astype(np.intp)]
    total = np.exp(odds, out=odds).sum(1)
    odds *= 1 / total[:, None]
    return np.log(total) - own, odds


def log_softmax(z: Array) -> Array:
    xp = z.__array_namespace__()
    z = z - z.max(-1, keepdims=True)
    return z - xp.log(xp.exp(z).sum(-1, keepdims=True))


def softmax(z: Array) -> Array:
    odds = z.__array_namespace__().exp(z - z.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)
