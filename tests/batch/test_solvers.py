import time
from functools import partial

import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

from onepass_jax import InputError, batch

RNG = np.random.default_rng(0)
A = RNG.normal(size=(40, 6))
B = RNG.normal(size=40)
OPTIMUM = np.linalg.lstsq(A, B)[0]


def least_squares(w):
    return np.sum((A @ w - B) ** 2) / 2, A.T @ (A @ w - B)


SOLVERS = {
    "gradient descent": batch.gradient_descent,
    "conjugate gradient": batch.conjugate_gradient,
    "lbfgs": batch.lbfgs,
    "newton": partial(batch.newton, hessian=lambda w: A.T @ A),
    "newton-cg": partial(batch.newton, hessian=lambda w: aslinearoperator(A.T @ A)),
}
each_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


@each_solver
def test_finds_the_optimum_and_records_a_falling_cost(solve):
    solution = solve(least_squares, np.zeros(6))
    assert solution.converged
    np.testing.assert_allclose(solution.params, OPTIMUM, atol=1e-5)
    costs, seconds, evaluations = np.array(solution.history).T
    assert costs[0] == pytest.approx(B @ B / 2)
    assert costs[-1] == solution.cost == pytest.approx(least_squares(solution.params)[0])
    assert (np.diff(costs) <= 0).all()
    assert (np.diff(seconds) >= 0).all()
    assert (np.diff(evaluations) >= 0).all()


@each_solver
def test_says_when_it_ran_out_of_iterations(solve):
    solution = solve(least_squares, np.zeros(6), max_iterations=1)
    assert not solution.converged
    assert len(solution.history) == 2


@pytest.mark.parametrize("solve", [batch.gradient_descent, batch.conjugate_gradient, batch.lbfgs])
def test_recovers_from_a_trial_step_that_overflows(solve):
    def cost(w):
        return np.sum(np.exp(2000 * w) - 6000 * w), 2000 * np.exp(2000 * w) - 6000

    assert solve(cost, [0.0]).params == pytest.approx(np.log(3) / 2000, rel=1e-4)


def test_newton_copes_with_a_singular_hessian():
    def cost(w):
        return (w.sum() - 2) ** 2 / 2, np.full(2, w.sum() - 2)

    solution = batch.newton(cost, np.zeros(2), hessian=lambda w: np.ones((2, 2)))
    np.testing.assert_allclose(solution.params, [1, 1], atol=1e-4)


def test_the_clock_stops_during_the_callback(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def dawdle(params, iteration):
        assert iteration.cost == pytest.approx(least_squares(params)[0])
        clock[0] += 1

    solution = batch.lbfgs(least_squares, np.zeros(6), callback=dawdle)
    assert clock[0] == len(solution.history) - 1 > 0
    assert solution.history[-1].seconds == 0


def test_refuses_a_start_that_is_not_finite():
    with pytest.raises(InputError, match="not finite at init"):
        batch.lbfgs(least_squares, np.full(6, np.nan))
