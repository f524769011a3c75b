"""The loss of a row with one score or several, on NumPy or JAX arrays.

Scores have shape (..., outputs). With one output, `y` is the target, or ±1 for a class. With
several it is the class's index: the log loss is then softmax, and the others one against the rest.
"""

from typing import Any, NamedTuple

from onepass_jax.core.losses import LOSSES

POISSON_CAP = 60.0


class Loss(NamedTuple):
    name: str
    outputs: int = 1
    width: Any = None  # rounds the hinge's corner: ℓ = width·log(1 + exp((1 − yz)/width))

    @property
    def classifies(self) -> bool:
        return LOSSES[self.name].classifies

    @property
    def softmax(self) -> bool:
        return self.name == "log" and self.outputs > 1

    def smoothed(self, width: Any) -> "Loss":
        """A loss with curvature: the hinge rounded over `width`, and any other as it is."""
        return self._replace(width=width) if self.name == "hinge" else self

    def capped(self, z: Any) -> Any:
        """Scores whose loss cannot overflow."""
        return z.__array_namespace__().minimum(z, POISSON_CAP) if self.name == "poisson" else z

    def targets(self, z: Any, y: Any) -> Any:
        """The target of each score in z."""
        xp = z.__array_namespace__()
        y = xp.asarray(y, dtype=z.dtype)[..., None]
        if self.outputs == 1:
            return y
        return 2 * (y == xp.arange(self.outputs, dtype=z.dtype)).astype(z.dtype) - 1

    def _derivative(self, order: int, z: Any, y: Any) -> Any:
        y = self.targets(z, y)
        loss = LOSSES[self.name if self.width is None else "log"]
        function = (loss.value, loss.slope, loss.curvature)[order]
        if self.width is None:
            return function(z, y)
        return function((z - y) / self.width, y) * self.width ** (1 - order)

    def value(self, z: Any, y: Any) -> Any:
        if self.softmax:
            return -(log_softmax(z) * (self.targets(z, y) > 0)).sum(-1)
        return self._derivative(0, z, y).sum(-1)

    def slope(self, z: Any, y: Any) -> Any:
        if self.softmax:
            return softmax(z) - (self.targets(z, y) > 0)
        return self._derivative(1, z, y)

    def curvature(self, z: Any, y: Any) -> Any:
        """h, where the Hessian in z is diag(h), less hh' for softmax."""
        return softmax(z) if self.softmax else self._derivative(2, z, y)

    def hessian(self, X: Any, weights: Any, curvature: Any) -> Any:
        """The Hessian of the weighted sum of losses of z = Xθ, for θ flattened row by row."""
        xp, size = X.__array_namespace__(), X.shape[1] * self.outputs
        roots = xp.sqrt(weights[:, None] * curvature)
        scaled = (X * roots[:, k, None] for k in range(self.outputs))
        blocks = [part.T @ part for part in scaled]  # in this form NumPy does half the work
        if self.outputs == 1:
            return blocks[0]
        identity = xp.eye(self.outputs, dtype=X.dtype)
        total = (xp.stack(blocks, 1)[..., None] * identity[:, None]).reshape(size, size)
        if not self.softmax:
            return total
        outer = X[:, :, None] * (xp.sqrt(weights)[:, None] * curvature)[:, None]
        outer = outer.reshape(len(X), size)
        return total - outer.T @ outer

    def bend(self, curvature: Any, move: Any) -> Any:
        """The Hessian in z, given by `curvature`, times `move`."""
        if self.softmax:
            move = move - (curvature * move).sum(-1, keepdims=True)
        return curvature * move


def log_softmax(z: Any) -> Any:
    xp = z.__array_namespace__()
    z = z - z.max(-1, keepdims=True)
    return z - xp.log(xp.exp(z).sum(-1, keepdims=True))


def softmax(z: Any) -> Any:
    odds = z.__array_namespace__().exp(z - z.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)
