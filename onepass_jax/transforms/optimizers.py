"""The first talk's four methods, ready made. Each is a short chain of the other transforms."""

import optax
from jax.typing import ArrayLike

from onepass_jax.transforms.arguments import Number, check_range
from onepass_jax.transforms.averaging import averaged
from onepass_jax.transforms.gains import inverse_time
from onepass_jax.transforms.preconditioners import (
    Fisher,
    scale_by_inverse_fisher,
    scale_by_inverse_hessian,
    scale_by_matrix,
)
from onepass_jax.transforms.roundoff import carry_roundoff


class OnlineNewton(optax.GradientTransformationExtraArgs):
    """Its own class, so that a wrapper can tell the efficient method from a chain built on it."""


def sgd(
    learning_rate: optax.ScalarOrSchedule, *, matrix: ArrayLike | None = None
) -> optax.GradientTransformationExtraArgs:
    r"""Plain stochastic gradient descent, :math:`w \leftarrow w - \eta_t B \nabla\ell`.

    Args:
        learning_rate: η_t, a number or a schedule such as those in `op.gains`.
        matrix: A fixed gain matrix B, or its diagonal. The default is the identity.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, w = sgd(inverse_time()), jnp.array(0.0)
        >>> state = tx.init(w)
        >>> for x in [1.0, 2.0, 6.0]:  # the gain 1/t on (w - x)**2 / 2 gives the sample mean
        ...     updates, state = tx.update(w - x, state)
        ...     w = optax.apply_updates(w, updates)
        >>> float(w)
        3.0

    References:
        [Robbins and Monro (1951)](https://doi.org/10.1214/aoms/1177729586).
    """
    if not callable(learning_rate):
        check_range("learning_rate", learning_rate, at_least=0)
    links = [] if matrix is None else [scale_by_matrix(matrix)]
    return optax.chain(*links, optax.scale_by_learning_rate(learning_rate), carry_roundoff())


def asgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    start: Number = 0,
    decay: Number = 0,
    matrix: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Averaged SGD: `averaged(sgd(learning_rate, matrix=matrix), start=start, decay=decay)`.

    With :math:`\eta_t \sim t^{-\alpha}` and ½ < α < 1, the covariance of the average tends to
    :math:`H^{-1} G H^{-1} / t`.

    Examples:
        >>> import jax.numpy as jnp, onepass_jax as op
        >>> tx, w = asgd(op.gains.power_law(1.0, power=0.6)), jnp.array(0.0)
        >>> state = tx.init(w)
        >>> for x in [8.0, 12.0] * 20:  # the iterate keeps jumping about the mean, 10
        ...     updates, state = tx.update(w - x, state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> round(float(w), 1), round(float(op.averaged_params(state)), 1)
        (10.1, 10.0)

    References:
        [Polyak and Juditsky (1992)](https://doi.org/10.1137/0330046).
    """
    return averaged(sgd(learning_rate, matrix=matrix), start=start, decay=decay)


def newton(
    hessian: ArrayLike | None = None,
    *,
    t0: Number = 0.0,
    damping: Number | None = None,
    forgetting: Number | None = None,
    diagonal: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Second-order SGD, :math:`w \leftarrow w - H^{-1} \nabla\ell / (t + t_0)`.

    It is `scale_by_inverse_hessian`, whose arguments and keywords it takes, and then that gain.
    Online, on least squares, it is recursive least squares: each iterate is the ridge optimum of
    the examples so far. With a fixed `hessian`, take `t0` near the number of parameters, or the
    first steps blow up.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, w = newton(damping=1e-6), jnp.zeros(2)
        >>> state = tx.init(w)
        >>> for x, y in [(jnp.array([1.0, 0.0]), 2.0), (jnp.array([1.0, 1.0]), 5.0)]:
        ...     updates, state = tx.update((w @ x - y) * x, state, w, curvature=x)
        ...     w = optax.apply_updates(w, updates)
        >>> w.round(1)
        Array([2., 3.], dtype=float32)

    References:
        [Bottou and LeCun (2005)](http://leon.bottou.org/papers/bottou-lecun-2004a).
    """
    tx = optax.chain(
        scale_by_inverse_hessian(
            hessian, damping=damping, forgetting=forgetting, diagonal=diagonal
        ),
        optax.scale_by_learning_rate(inverse_time(t0=t0)),
        carry_roundoff(),
    )
    return OnlineNewton(*tx) if hessian is None and forgetting is None and not diagonal else tx


def natural_gradient(
    fisher: Fisher = None,
    *,
    t0: Number = 0.0,
    damping: Number | None = None,
    forgetting: Number | None = None,
    diagonal: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""The natural gradient, :math:`w \leftarrow w - F^{-1} \nabla\ell / (t + t_0)`.

    It is `scale_by_inverse_fisher`, whose arguments and keywords it takes, and then that gain.
    A gain of 1/t travels only log t, so start from a rough estimate on the first n examples
    (100 will do) and pass `t0=n`.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, log_mean = natural_gradient(jnp.exp, t0=99), jnp.log(4.0)  # a Poisson model
        >>> updates, _ = tx.update(jnp.exp(log_mean) - 6, tx.init(log_mean), log_mean)
        >>> round(float(updates), 4)  # (6/4 - 1) / 100
        0.005

    References:
        [Amari (1998)](https://doi.org/10.1162/089976698300017746).
    """
    return optax.chain(
        scale_by_inverse_fisher(fisher, damping=damping, forgetting=forgetting, diagonal=diagonal),
        optax.scale_by_learning_rate(inverse_time(t0=t0)),
        carry_roundoff(),
    )
