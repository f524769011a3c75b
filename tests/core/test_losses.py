import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onepass_jax import InputError
from onepass_jax.core.losses import LOSSES, scalar_loss


@pytest.mark.parametrize(
    ("name", "z", "y", "value"),
    [
        ("log", 0.0, 1.0, np.log(2)),
        ("log", 1000.0, -1.0, 1000.0),
        ("hinge", -1.0, 1.0, 2.0),
        ("squared-hinge", 2.0, -1.0, 4.5),
        ("smooth-hinge", 0.5, 1.0, 0.125),
        ("smooth-hinge", -2.0, 1.0, 2.5),
        ("squared", 1.0, 4.0, 4.5),
        ("poisson", 1.0, 2.0, np.e - 2),
    ],
)
def test_values(name, z, y, value):
    assert scalar_loss(name).value(z, y) == pytest.approx(value)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("y", [-1.0, 1.0])
def test_derivatives_match_autodiff(loss, y, x64):
    z = np.linspace(-3.05, 3.05, 14)
    slope = jax.grad(lambda z: loss.value(z, y))
    for convert in (np.asarray, jnp.asarray):
        np.testing.assert_allclose(loss.slope(convert(z), y), jax.vmap(slope)(z))
        np.testing.assert_allclose(loss.curvature(convert(z), y), jax.vmap(jax.grad(slope))(z))


def test_unknown_loss_lists_the_choices():
    with pytest.raises(InputError, match="squared-hinge"):
        scalar_loss("logistic")
