"""A study that is run again follows any edit, and without one it compiles nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op

KEY = jax.random.key(0)
# The gradient is w − 1, so three steps of gain η from 0 end at 1 − (1 − η)³.
PROBLEM = op.Problem(
    loss=lambda w, x: (w - 1 + 0 * x) ** 2 / 2,
    sample=jax.random.uniform,
    init=0.0,
    optimum="unknown",
)
slow = pytest.mark.slow


def run(method, metric=jnp.sum, **options):
    options = {"runs": 2, "steps": 3, "key": KEY, "metrics": {"m": metric}} | options
    (result,) = op.study(PROBLEM, method, **options).methods.values()
    return result.metrics["m"].mean[-1]


def after_three_steps(gain):
    return pytest.approx(1 - (1 - gain) ** 3, rel=1e-5)


class Cell:
    """Each method reads the gain in a way that leaves the function the same object."""

    def __init__(self):
        self.gain, self.table = 0.1, np.full(4, 0.1)
        self.helper = jax.jit(lambda count: self.gain + 0.0 * count)

    def edit(self, gain):
        self.gain = self.table[:] = gain

    def attribute(self, count):
        return self.gain

    def array(self, count):
        return jnp.asarray(self.table)[count]

    def jitted_helper(self, count):
        return self.helper(count)

    def branch(self, count):
        return jax.lax.cond(count < 9, self.attribute, self.attribute, count)


@pytest.mark.parametrize(
    "way",
    ["attribute", *(pytest.param(x, marks=slow) for x in ("array", "jitted_helper", "branch"))],
)
@pytest.mark.parametrize(
    "where", ["schedule", *(pytest.param(x, marks=slow) for x in ("sweep", "estimate", "metric"))]
)
def test_an_edit_between_two_studies_is_followed(where, way):
    cell, plain = Cell(), optax.sgd(0.5)
    read, zero = getattr(cell, way), np.int32(0)
    arguments = {
        "schedule": [optax.sgd(read)],
        "sweep": [op.sweep(lambda c: optax.sgd(lambda count: c * read(count)), c=[1.0])],
        "estimate": [op.Method(plain, estimate=lambda state, w: 1 - (1 - read(zero)) ** 3 + 0 * w)],
        "metric": [plain, lambda w: 1 - (1 - read(zero)) ** 3 + 0 * w],
    }[where]
    for gain in 0.1, 0.4, 0.1:
        cell.edit(gain)
        assert run(*arguments) == after_three_steps(gain)


def test_an_equal_method_compiles_nothing_and_does_not_inherit_later_edits(compiled):
    cell = Cell()
    run(optax.sgd(cell.attribute), lambda w: w)
    cell.edit(0.4)
    compiled.clear()
    assert run(optax.sgd(lambda count: 0.1), lambda w: w) == after_three_steps(0.1)
    assert not compiled


@slow
def test_a_state_class_may_be_defined_again():
    def cell():
        class State(NamedTuple):
            gain: jax.Array

        def update(grads, state, params=None):
            assert isinstance(state, State)
            return -state.gain * grads, State(state.gain)

        def estimate(state, params):
            assert isinstance(state, State)
            return params

        tx = optax.GradientTransformation(lambda _: State(jnp.float32(0.1)), update)
        return op.Method(tx, estimate=estimate)

    assert run(cell()) == after_three_steps(0.1)
    assert run(cell(), level=0.9) == after_three_steps(0.1)  # which traces only the read-out again


@slow
def test_claims_follow_an_edit():
    cell, problem = Cell(), op.problems.gaussian_mean()
    method = op.Method.sgd(cell.attribute, limit=lambda _: cell.gain / (2 - cell.gain), rate=0)
    for gain in 0.1, 0.4:
        cell.edit(gain)
        result = op.study(problem, method, steps=400, key=KEY, forecast=False)["method"]
        stationary = gain / (2 - gain)
        assert (result.limit, result.exact.squared_error[-1]) == pytest.approx([stationary] * 2)
        assert abs(result.measured - stationary) < 5 * result.stderr


@slow
def test_a_decomposition_follows_an_edit_of_its_solver_and_its_risk():
    cell, problem = Cell(), op.problems.gaussian_mean()

    def decompose(solver, risk):
        options = {"examples": [50], "accuracies": [0.01], "key": KEY, "runs": 2}
        return op.studies.decompose_error(problem, solver=solver, risk=risk, **options)

    edited = optax.sgd(cell.jitted_helper), lambda w: cell.helper(0) * jnp.sum(w**2)
    decompose(*edited)
    cell.edit(0.02)
    expected = decompose(optax.sgd(0.02), lambda w: 0.02 * np.sum(np.asarray(w) ** 2))
    for found, right in zip(decompose(*edited), expected, strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-7)


def test_an_optimiser_that_draws_from_numpy_is_refused():
    rng = np.random.default_rng(0)
    noisy = optax.chain(optax.stateless(lambda g, _: g + rng.normal()), optax.sgd(0.1))
    with pytest.raises(op.InputError, match="NumPy"):
        op.study(op.problems.gaussian_mean(), {"it": noisy}, steps=10, key=jax.random.key(0))
