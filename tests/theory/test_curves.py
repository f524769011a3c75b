import numpy as np
import pytest

import onepass_jax as op
from onepass_jax import theory
from tests.designs import A_HET, A, schedule_x

inverse_time, power_law = op.gains.inverse_time, op.gains.power_law
NEWTON = np.linalg.inv(A.hessian)


@pytest.mark.parametrize(
    ("problem", "schedule", "options", "limit", "ratios"),
    [
        (A, inverse_time(10, t0=50), {}, 65.3799, [1.0047, 1.0006]),
        (A, inverse_time(10), {}, 65.3799, [5.90e11, 5.69e10]),
        (A, inverse_time(t0=10), {"matrix": NEWTON}, 40.8695, [1.0160, 1.0019]),
        (A, inverse_time(), {"matrix": NEWTON}, 40.8695, [1.9106, 1.0914]),
        (A, schedule_x(), {"start": 0}, 40.8695, [1.1402, 1.0381]),
        (A, schedule_x(0.5), {"start": 0}, 40.8695, [1.1250, 1.0323]),
        (A, schedule_x(0.75), {"start": 0}, 40.8695, [1.1817, 1.0609]),
        (A, power_law(0.5, power=0.6), {"start": 0}, 40.8695, [3.3872, 1.3279]),
        (A, power_law(0.5, power=0.75), {"start": 0}, 40.8695, [42.289, 35.945]),
        (A_HET, inverse_time(10, t0=50), {}, 85.3799, [1.0017, 1.0002]),
        (A_HET, inverse_time(t0=10), {"matrix": NEWTON}, 60.8695, [1.0112, 1.0013]),
    ],
)
def test_reference_ratios(problem, schedule, options, limit, ratios):
    t, matrices = np.array([10**4, 10**5]), (problem.hessian, problem.gradient_covariance)
    curve = theory.sgd_curve(*matrices, -np.ones(10), learning_rate=schedule, steps=t, **options)
    tolerance = 1e-3 if ratios[0] > 1e9 else 6e-5  # the digits given
    np.testing.assert_allclose(t * curve.squared_error / limit, ratios, rtol=tolerance)


def test_batch_reference_ratios():
    t = np.array([10**4, 10**5])
    curve = theory.batch_curve(A.hessian, noise_std=1, steps=t)
    np.testing.assert_allclose(t * curve.squared_error / 40.8695, [1.0011, 1.0001], atol=5e-5)


def test_a_general_matrix_batches_and_a_late_decaying_average_against_numpy():
    rng, runs, batch = np.random.default_rng(0), 200_000, 2
    h, b = np.array([[1.0, 0.4], [0.4, 0.5]]), np.array([[1.0, 0.6], [-0.2, 0.7]])
    u = average = np.tile([1.0, -2.0], (runs, 1))
    for t in range(1, 9):
        x = rng.multivariate_normal([0, 0], h, (runs, batch))
        residual = np.einsum("rbi,ri->rb", x, u) - 2 * rng.normal(size=(runs, batch))
        u = u - 0.3 * np.mean(residual[..., None] * x, axis=1) @ b.T
        average = average + (u - average) * 2 / (max(1, t - 3) + 1)
    curve = theory.sgd_curve(
        h, 4 * h, [1, -2], learning_rate=0.3, matrix=b, start=3, decay=1, batch_size=2, steps=[8]
    )
    centred = average - average.mean(axis=0)
    for values, expected in [
        (np.sum(average**2, axis=1), curve.squared_error),
        (np.sum(centred**2, axis=1), curve.variance),
        (np.sum(average @ h * average, axis=1) / 2, curve.excess_risk),
    ]:
        assert values.mean() == pytest.approx(expected[0], abs=4 * values.std() / np.sqrt(runs))


def test_an_unstable_gain_gives_infinity_and_no_nan():
    curve = theory.sgd_curve(1.0, 1.0, 1.0, learning_rate=5.0, steps=[4000])
    assert np.isposinf(curve).all()
