"""The JAX forms of the rules: equal to the kernels, efficient in a study, and fit for a device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import onepass_jax as op
from onepass_jax.linear import implicit_kalman, lazy_asgd, proximal_newton, proximal_newton_params
from onepass_jax.linear.training.trainer import Trainer
from tests.designs import A_LOG, assert_ratio


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("loss", "classes", "features", "store"),
    [
        ("log", 2, 9, np.array),
        ("log", 2, 1100, scipy.sparse.csr_array),
        slow("hinge", 2, 20, scipy.sparse.csr_array),
        slow("log", 3, 9, np.array),
        slow("poisson", 2, 1100, scipy.sparse.csr_array),
        slow("log", 3, 400, np.array),
    ],
)
@pytest.mark.filterwarnings("ignore:One pass is probably not enough")
@pytest.mark.usefixtures("kalman")
def test_the_engines_agree(sample, loss, classes, features, store):
    X, y = sample(loss, rows=3300, features=features, classes=classes)
    X[:, 1] += 500
    options = {"loss": loss, "l2": 1e-3, "sample_weight": 1 + np.arange(len(y)) % 3}
    kernel, pure = (op.fit(store(X), y, engine=engine, **options) for engine in ("numba", "jax"))
    assert kernel.rule == ("block-newton" if features < 100 else "implicit-kalman")
    np.testing.assert_allclose(pure.decision_function(X), kernel.decision_function(X), atol=1e-5)
    assert pure.progressive_loss == pytest.approx(kernel.progressive_loss, rel=1e-5)


@pytest.mark.slow
def test_the_transform_in_float32_gives_the_answer_of_fit_before_its_audit(sample):
    X, y = sample(rows=6000)
    tx, start = proximal_newton(loss="log", l2=np.r_[0, np.full(9, 1e-3)]), jnp.zeros(10)
    example = (np.column_stack([np.ones(len(y)), X]), 2 * y - 1)
    answer = proximal_newton_params(tx.update(start, tx.init(start), start, example=example)[1])
    model = op.fit(X, y, l2=1e-3, shuffle=False)
    learner = Trainer.restore(model._settings, model.classes, model._state).learner
    unaudited, standard_error = learner.current_theta()[:, 0], 2 / len(y) ** 0.5
    np.testing.assert_allclose(answer, unaudited, atol=0.02 * standard_error)


@pytest.mark.slow
def test_the_kalman_pair_is_ridge_regression_when_the_block_holds_every_feature(sample, x64):
    X, y = sample("squared", rows=200)
    rule = implicit_kalman(loss="squared", l2=0.0, block=np.arange(9), precision=3.0)
    state, _ = jax.lax.scan(lambda s, row: rule.update(s, None, *row), rule.init(9), (X, y))
    ones = np.column_stack([np.ones(200), X])
    prior = np.diag([0.01] + 9 * [1.5])  # the answer relaxes a prior that l2 does not ask for
    coef, intercept = rule.weights(state)
    np.testing.assert_allclose(
        [*intercept, *coef[:, 0]], np.linalg.solve(ones.T @ ones + prior, ones.T @ y)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "loss", "runs"),
    [(lambda: A_LOG, "log", 320), (op.problems.randhie, "squared", 320)],
    ids=["A-log", "randhie"],
)
def test_a_study_finds_it_efficient(problem, loss, runs):
    tx = proximal_newton(loss=loss, keep=100)  # so that nearly every row is folded in
    method = op.Method(tx, limit="efficient", estimate=proximal_newton_params)
    size = {"runs": runs, "steps": 50, "batch_size": 100}
    result = op.study(problem(), {"auto": method}, **size, key=jax.random.key(0), forecast=False)
    assert_ratio(result["auto"], 1)
    assert result["auto"].diverged == 0


def by_rows(rule):
    def run(indices, values, y):
        state, _ = jax.lax.scan(
            lambda state, row: rule.update(state, *row), rule.init(7), (indices, values, y)
        )
        return rule.weights(state)

    return run


def by_transform(loss, outputs):
    def run(_, values, y):
        tx, start = proximal_newton(loss=loss, l2=1e-3, keep=8), jnp.zeros((4, outputs))
        return proximal_newton_params(
            tx.update(start, tx.init(start), start, example=(values, y))[1]
        )

    return run


FORMS = {
    "lazy_asgd": lambda loss, k: by_rows(lazy_asgd(loss=loss, l2=1e-3, eta0=0.1, outputs=k)),
    "kalman": lambda loss, k: by_rows(implicit_kalman(loss=loss, l2=1e-3, block=[0], outputs=k)),
    "newton": by_transform,
}


@pytest.mark.parametrize(("loss", "outputs"), [("log", 1), slow("log", 3), slow("hinge", 1)])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("form", FORMS)
def test_lowers_for_accelerators(assert_lowers, form, platform, loss, outputs):
    rows = (jnp.zeros((2, 5, 4), jnp.int32), jnp.ones((2, 5, 4)), jnp.ones((2, 5)))
    code = assert_lowers(jax.jit(jax.vmap(FORMS[form](loss, outputs))), platform, *rows)
    products = [line for line in code.splitlines() if "stablehlo.dot_general" in line]
    assert all("HIGHEST" in line for line in products)
