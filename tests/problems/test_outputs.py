"""A matrix of parameters: Gaussian regressions that share their inputs."""

import jax
import numpy as np
import optax
import pytest

import onepass_jax as op

H, OPTIMUM = [1.0, 0.5, 0.2], np.array([[1.0, -3.0], [0.5, 2.0], [0.0, 1.0]])


@pytest.mark.slow
@pytest.mark.parametrize("eigenvectors", [None, "random"])
def test_a_linear_optimiser_has_the_sum_of_the_errors_of_each_output(eigenvectors):
    options = {"eigenvectors": eigenvectors, "noise_slope": [0.5, 0.0, 1.0]}
    tx, steps = optax.sgd(0.05, 0.7), [3, 40, 500]
    both = op.problems.gaussian_regression(H, outputs=2, optimum=OPTIMUM, **options)
    each = [op.problems.gaussian_regression(H, optimum=w, **options) for w in OPTIMUM.T]
    found = op.forecast(both, tx, steps=steps)
    assert found.exact
    expected = sum(op.forecast(one, tx, steps=steps).excess_risk for one in each)
    np.testing.assert_allclose(found.excess_risk, expected, rtol=2e-3)


def test_the_noise_of_the_gradient_is_that_of_the_samples():
    problem = op.problems.gaussian_regression(
        H, outputs=2, eigenvectors="random", noise_slope=0.5, optimum=OPTIMUM
    )
    x, y = problem.examples(200_000)
    gradients = (x[:, :, None] * -y[:, None]).reshape(len(x), -1)  # at w = 0
    centred = gradients - gradients.mean(axis=0)
    products = centred[:, :, None] * centred[:, None]
    found = problem.model.affine_gradient(diagonal=False).noise(-OPTIMUM.ravel(), np.zeros((6, 6)))
    assert (abs(found - products.mean(axis=0)) < 5 * products.std(axis=0) / len(x) ** 0.5).all()


@pytest.mark.slow
def test_rmsprop_sees_only_the_residual_of_its_own_output():
    tx, steps = optax.rmsprop(0.01), [1000]
    both = op.problems.gaussian_regression(H, outputs=2, optimum=OPTIMUM)
    each = [op.problems.gaussian_regression(H, optimum=w) for w in OPTIMUM.T]
    expected = sum(op.forecast(one, tx, steps=steps).squared_error for one in each)
    np.testing.assert_allclose(
        op.forecast(both, tx, steps=steps).squared_error, expected, rtol=0.03
    )


@pytest.mark.slow
def test_the_standard_methods_reach_their_limits():
    problem = op.problems.gaussian_regression(H, outputs=3, eigenvectors="random")
    result = op.study(
        problem, ["newton", "batch"], key=jax.random.key(0), runs=256, steps=1000, forecast=False
    )
    for name in ("newton", "batch"):
        last = result[name].t[-1] * result[name].squared_error[-1]
        assert last == pytest.approx(3 * 8.0, rel=0.25)  # 7 standard errors


def test_a_vector_is_no_optimum_for_a_matrix():
    with pytest.raises(op.InputError, match=r"shape \(3, 2\)"):
        op.problems.gaussian_regression(H, outputs=2, optimum=[1.0, 2.0, 3.0])
