"""How well a quadratic can stand in for a row's loss while its score z may still move by ± e.

These run on NumPy and on JAX arrays. `kernels/screen.py` has them again for one row.
"""

from typing import Any

import numpy as np

from onepass_jax.linear.losses import Loss, log_softmax

CORNERED = ("hinge", "smooth-hinge")  # losses that are straight on both sides of a bend


def reach(X: Any, sketch: Any) -> Any:
    """e for each row and output: √3 standard deviations of the score."""
    draws = X @ sketch.reshape(len(sketch), -1)
    return reach_of_draws(draws.reshape(*X.shape[:-1], *sketch.shape[1:]))


def reach_of_draws(draws: Any) -> Any:
    xp = draws.__array_namespace__()
    return xp.sqrt(3 * xp.einsum("...s,...s->...", draws, draws))


def hardness(loss: Loss, z: Any, y: Any, e: Any) -> Any:
    """e·(|g(z + e) − g − he| + |g(z − e) − g + he|), for the loss's slope g and curvature h.

    For the hinge that is 0 just out of reach of the corner, so a slower decay is used.
    """
    xp = z.__array_namespace__()
    if loss.name == "hinge":
        return (e * (e / _span(loss, z, y, e)) ** 2).sum(-1)
    if loss.name == "poisson":
        e = xp.minimum(e, 30)
    if loss.softmax:  # each class against the rest, where the label changes no difference
        log_p = xp.minimum(log_softmax(z), -1e-7)
        odds = (log_p - xp.log(-xp.expm1(log_p)))[..., None]
        return _misfit(Loss("log"), odds, xp.ones_like(z), e[..., None]).sum(-1)
    return _misfit(loss, z, y, e)


def _misfit(loss: Loss, z: Any, y: Any, e: Any) -> Any:
    slope, bend = loss.slope(z, y), loss.curvature(z, y) * e
    misfit = abs(loss.slope(z + e, y) - slope - bend) + abs(loss.slope(z - e, y) - slope + bend)
    rounding = 64 * np.finfo(z.dtype).eps * (abs(slope) + bend)
    return (e * misfit * (misfit > rounding)).sum(-1)


def _span(loss: Loss, z: Any, y: Any, e: Any) -> Any:
    """e plus the way to the far side of the corner."""
    return e + abs(z - loss.targets(z, y)) + (loss.width if loss.name == "hinge" else 1)


def folded_curvature(loss: Loss, z: Any, y: Any, e: Any) -> Any:
    """The curvature of the quadratic that replaces a row.

    A straight line would go on pulling θ past the corner without end. So it is bent, enough to stop
    at the corner if that is within reach, and less and less as e shrinks.
    """
    h = loss.curvature(z, y)
    if loss.name not in CORNERED:
        return h
    least = 2 * abs(loss.slope(z, y)) * e / _span(loss, z, y, e) ** 2
    return z.__array_namespace__().maximum(h, least)
