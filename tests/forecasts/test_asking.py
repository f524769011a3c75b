"""`forecast` and `tune` take what `study` takes, and a rerun cell gets a new answer."""

import dataclasses
import io
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.forecasts import dynamics
from onepass_jax.forecasts.trace.analysis import OptimiserCode
from onepass_jax.problems.models.base import KnownTruth
from onepass_jax.problems.models.gaussian import GaussianGradient
from onepass_jax.problems.problem import assemble
from onepass_jax.problems.sources.kinds import IndependentDraws
from onepass_jax.problems.truth import Truth
from tests.forecasts.helpers import dynamics_of

MEAN = op.problems.gaussian_mean()
slow = pytest.mark.slow


def stationary(gain, batch_size=1):
    """The error at which SGD settles on the mean of a standard Gaussian."""
    return gain / (2 - gain) / batch_size


def test_a_methods_own_batch_size_and_horizon_are_used():
    found = op.forecast(MEAN, op.Method(optax.sgd(0.5), batch_size=10, steps=100))
    assert (found.batch_size, found.t[-1]) == (10, 1000)
    assert found.squared_error[-1] == pytest.approx(stationary(0.5, 10), rel=1e-3)


@slow
def test_tune_uses_the_batch_size_of_the_factorys_method():
    def factory(gain):
        return op.Method(optax.sgd(gain), batch_size=10)

    best = op.tune(MEAN, factory, examples=2000, gain=(0.3, 1.0))
    assert best.forecast.t[-1] == 2000
    assert best.forecast.squared_error[-1] == pytest.approx(stationary(0.3, 10), rel=0.02)
    assert op.tune(MEAN, "sgd", steps=200, learning_rate=(0.3, 1.0)).at_edge


@slow
def test_several_methods_are_named_as_in_a_study_and_agree_with_it():
    problem = op.problems.gaussian_regression([1.0, 0.5])
    rates = op.sweep(optax.sgd, learning_rate=[0.05, 0.1], batch_size=[1, 4])
    methods = {"_$\\bad{": rates, "asgd": "asgd", "batch": "batch"}
    found = op.forecast(problem, methods | {"wild": optax.sgd(5.0)}, examples=400)
    runs = op.study(problem, methods, examples=400, key=jax.random.key(0), forecast=False)
    assert (list(found), list(found.refused)) == (list(runs), ["wild"])
    for name, each in found.items():
        assert each.t[-1] == runs[name].t[-1] == 400
        for quantity in ("squared_error", "variance", "squared_bias"):
            gap = getattr(each, quantity)[-1] - getattr(runs[name], quantity)[-1]
            assert abs(gap) < 4.5 * runs[name].squared_error_stderr[-1]
    with pytest.raises(op.InputError, match="wild has no forecast"):
        found["wild"]
    assert "wild has no forecast" in repr(found)
    ax = found.plot()
    ax.figure.savefig(io.BytesIO(), format="svg")
    assert len(ax.get_legend().get_texts()) == len(found) + 1


@pytest.mark.parametrize("in_place", [False, pytest.param(True, marks=slow)])
def test_a_schedule_that_reads_an_edited_value_is_forecast_anew(in_place):
    held = types.SimpleNamespace(gains=np.array([0.5, 0.0]))
    tx = optax.sgd(lambda count: jnp.sum(jnp.asarray(held.gains)))
    for gain in (0.5, 0.2):
        held.gains = held.gains if in_place else held.gains.copy()
        held.gains[0] = gain
        found = op.forecast(MEAN, tx, steps=[200])
        assert found.squared_error[0] == pytest.approx(stationary(gain), rel=1e-3)


@slow
def test_tune_follows_an_edit_of_its_factory():
    held = types.SimpleNamespace(factor=1.0)

    def factory(gain):
        return optax.sgd(held.factor * gain)

    for held.factor in (1.0, 4.0):
        best = op.tune(MEAN, factory, steps=200, gain=(0.1, 0.2))
        expected = stationary(0.1 * held.factor)
        assert best.forecast.squared_error[-1] == pytest.approx(expected, rel=0.02)


@slow
def test_the_shapes_of_a_batch_follow_an_edited_sampler():
    held = types.SimpleNamespace(draws=3)
    problem = op.Problem(
        loss=lambda w, z: jnp.mean((w - z) ** 2),
        sample=lambda key: jax.random.normal(key, (held.draws,)),
        init=np.zeros(()),
        optimum="unknown",
    )
    for held.draws in (3, 5):
        code = OptimiserCode.of(problem.snapshot(), lambda: op.Method(optax.sgd(0.1)), {}, 2)
        assert code.update.invars[-1].aval.shape == (2, held.draws)


def test_an_equal_method_reuses_what_was_compiled_and_few_are_kept():
    first, again, other = (dynamics_of(MEAN, optax.sgd(gain)) for gain in (0.5, 0.5, 0.25))
    assert first.recursion is again.recursion is not other.recursion
    assert len(dynamics._recursions) <= 16


@dataclasses.dataclass(frozen=True, eq=False)
class UnitNoise(KnownTruth):
    """All that a new problem must write to have an exact forecast."""

    def affine_gradient(self, diagonal):
        ones = np.ones(len(self.optimum))
        return GaussianGradient(ones, ones, random_inputs=False) if diagonal else None


@slow
def test_a_new_model_has_an_exact_forecast_by_coordinate_on_any_pytree():
    init = {"bias": np.ones(()), "matrix": np.ones((3, 3))}

    def loss(params, x):
        return (params["bias"] - x[0]) ** 2 / 2 + jnp.sum(
            (params["matrix"].ravel() - x[1:]) ** 2
        ) / 2

    source = IndependentDraws(lambda key, shape: jax.random.normal(key, (10, *shape)))
    model = UnitNoise(Truth(np.zeros(10), np.eye(10), np.eye(10)))
    problem = assemble("unit noise", init, loss, source, model)
    parts = {"bias": optax.sgd(0.5), "matrix": optax.sgd(0.1, momentum=0.5)}
    tx = optax.partition(parts, {"bias": "bias", "matrix": "matrix"})
    found = op.forecast(problem, tx, steps=[1000])
    heavy_ball = 0.1 * 1.5 / (0.5 * (2 * 1.5 - 0.1))  # η(1 + β)/((1 − β)(2 + 2β − η))
    assert found.exact
    assert dynamics_of(problem, tx).recursion.blocked
    assert found.squared_error[0] == pytest.approx(stationary(0.5) + 9 * heavy_ball, rel=1e-3)
