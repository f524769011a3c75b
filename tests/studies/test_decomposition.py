"""The error decomposition, against the closed forms of Gaussian least squares."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onepass_jax as op
from onepass_jax.studies import decompose_error
from onepass_jax.studies.decomposition.early_stopping import TrainingSet

H, N = np.array([1.0, 0.5, 0.1]), 100
PROBLEM = op.problems.gaussian_regression(H)


def risk(w):
    return (1 + H @ (w - 1) ** 2) / 2


def decompose(problem=PROBLEM, **options):
    defaults = {"examples": [N], "accuracies": [1e-2, 1e-4], "runs": 2, "risk": risk}
    return decompose_error(problem, key=jax.random.key(0), **defaults | options)


def assert_mean_is(samples, expected):
    assert abs(samples.mean() - expected) < 4 * samples.std(ddof=1) / np.sqrt(len(samples))


def test_a_model_without_one_input_has_the_known_errors():
    narrow = op.Problem(
        loss=lambda w, row: (w["a"] @ row[0][:2] - row[1]) ** 2 / 2,
        sample_block=PROBLEM.sample_block,
        init={"a": jnp.zeros(2)},
        optimum={"a": jnp.ones(2)},
        hessian=H[:2],
        gradient_covariance=1.1 * H[:2],
    )
    errors = decompose(
        narrow, risk=None, least_risk=0.5, runs=30, test_examples=4000, accuracies=[9, 1e-12]
    )
    assert_mean_is(errors.approximation, H[2] / 2)
    assert_mean_is(errors.estimation, 1.1 * 2 / (2 * (N - 3)))
    assert_mean_is(errors.total[..., 0], H.sum() / 2)  # the start is accurate enough
    assert (errors.gradients[..., 0] == 0).all()
    np.testing.assert_allclose(errors.optimization[..., 1], 0, atol=1e-6)


def test_the_test_sets_slope_does_not_drown_a_small_error():
    measured = decompose(risk=None, test_examples=4000, runs=8).estimation
    np.testing.assert_allclose(measured, decompose(runs=8).estimation, rtol=0.2)


@pytest.mark.parametrize(
    "solver", ["gradient-descent", "conjugate-gradient", "lbfgs", "newton", op.asgd(0.1)]
)
def test_each_solver_stops_within_the_accuracy(solver):
    seen = []
    errors = decompose(solver=solver, runs=1, risk=lambda w: seen.append(w) or risk(w))
    _, optimum, *stopped = seen
    for w, accuracy in zip(stopped, errors.accuracies, strict=True):
        assert H @ (w - optimum) ** 2 / 2 < 2 * accuracy  # the sample's Hessian is near H
    rough, fine = errors.gradients[0, 0]
    assert rough == fine == N if solver == "newton" else 0 < rough <= fine < np.inf


@pytest.mark.parametrize("solver", ["gradient-descent", op.sgd(50.0)])
def test_a_missed_accuracy_is_reported(solver):
    with pytest.warns(op.OnePassWarning, match="missed 2 of 2"):
        errors = decompose(solver=solver, accuracies=[1e-12], max_passes=2)
    assert np.isinf(errors.gradients).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"problem": (H, H)}, "needs a Problem"),
        ({"solver": "adam"}, "Unknown solver"),
        ({"examples": [2.5]}, "Each of examples"),
        ({"examples": []}, "at least one"),
        ({"accuracies": [0.0]}, "above 0"),
        ({"problem": op.problems.logistic_regression([1.0]), "examples": 1}, "no optimum"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(op.InputError, match=message):
        decompose(**{"risk": np.sum} | options)


def test_examples_are_drawn_at_the_highest_precision():
    seen = set()

    def sample(key):
        seen.add(jax.default_matmul_precision.value)
        return jax.random.normal(key)

    problem = op.Problem(loss=lambda w, x: (w - x) ** 2 / 2, sample=sample, init=0.0)
    seen.clear()
    TrainingSet.draw(problem, jax.random.key(0), 4)
    assert seen == {"highest"}
