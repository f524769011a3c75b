import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.transforms.linalg import solve_damped


def regression(steps, batch, size=4, scales=1.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(steps, batch, size))
    return x * scales, x.sum(axis=-1) + rng.normal(size=(steps, batch))


def iterates(tx, x, y, keyword, l2=None):
    def step(carry, batch):
        w, state = carry

        def loss(w):
            penalty = 0 if l2 is None else jnp.sum(l2 * w**2) / 2
            return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2 + penalty

        keywords = (
            {"value_fn": loss} if keyword == "value_fn" else {"curvature": batch[0], "l2": l2}
        )
        updates, state = tx.update(jax.grad(loss)(w), state, w, **keywords)
        return (w + updates, state), w + updates

    w = jnp.zeros(x.shape[-1])
    return np.asarray(jax.lax.scan(step, (w, tx.init(w)), (x, y))[1])


def ridge_path(x, y, damping, l2=0.0):
    """The optimum of the examples so far, solved afresh at each step."""
    steps, batch, size = x.shape
    grams = np.cumsum(np.einsum("tbi,tbj->tij", x, x), axis=0) / batch
    ridges = (damping + np.arange(1, steps + 1)[:, None] * l2)[:, None] * np.eye(size)
    moments = np.cumsum(np.einsum("tbi,tb->ti", x, y), axis=0) / batch
    return np.linalg.solve(grams + ridges, moments[..., None])[..., 0]


def outputs(tx, updates, **keywords):
    def step(state, inputs):
        scaled, state = tx.update(inputs[0], state, inputs[0], **inputs[1])
        return state, scaled

    return np.asarray(jax.lax.scan(step, tx.init(updates[0]), (updates, keywords))[1])


@pytest.mark.parametrize("keyword", ["value_fn", "curvature"])
@pytest.mark.parametrize(("batch", "size"), [(1, 4), (2, 4), (5, 20)])
def test_online_newton_is_recursive_least_squares_at_every_step(keyword, batch, size, x64):
    x, y = regression(60, batch, size)
    got = iterates(op.newton(damping=0.7), x, y, keyword)
    np.testing.assert_allclose(got, ridge_path(x, y, 0.7), atol=1e-10)


def test_float32_copes_with_unscaled_columns():
    scales = np.array([1e4, 1.0, 1e-2, 1e2])
    x, y = regression(20_000, 1, scales=scales)
    error = (iterates(op.newton(), x, y, "curvature") - ridge_path(x, y, 1.0))[-1] * scales
    assert np.abs(error).max() < 0.05 / np.sqrt(len(x))  # far below the standard error


@pytest.mark.parametrize("offset", [0, 1000])
def test_float32_value_fn_copes_with_columns_far_from_zero(offset):
    x, y = regression(2000, 1)
    x, y = np.float32(x + offset), np.float32(y + 4 * offset)
    expected = ridge_path(np.float64(x), np.float64(y), 1.0)
    error = (iterates(op.newton(), x, y, "value_fn") - expected)[-1]
    assert np.abs(error).max() < 0.05 / np.sqrt(len(x))


def test_float32_newton_descends_on_a_loss_that_is_not_convex():
    def step(carry, _):
        def loss(w):
            return (w[0] ** 2 - 1) ** 2 + (w[1] - w[0]) ** 2

        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0], value_fn=loss)
        return (carry[0] + updates, state), None

    tx = optax.chain(op.scale_by_inverse_hessian(damping=0.1, forgetting=0.2), optax.scale(-0.2))
    w = jnp.array([0.1, 0.1])
    np.testing.assert_allclose(jax.lax.scan(step, (w, tx.init(w)), length=200)[0][0], 1, atol=1e-3)


def test_a_penalty_in_value_fn_is_counted_exactly(x64):
    x, y, l2 = *regression(50, 1), np.array([3.0, 3.0, 0.5, 0.0])
    got = iterates(op.newton(), x, y, "value_fn", l2)
    np.testing.assert_allclose(got, ridge_path(x, y, 1.0, l2), atol=1e-10)


def test_a_penalty_beside_factors_is_counted_and_never_overshoots(x64):
    x, y, l2 = *regression(5000, 1), np.array([30.0, 3.0, 0.5, 0.0])
    got = iterates(op.newton(damping=0.01), x, y, "curvature", l2)
    np.testing.assert_allclose(got[-1], ridge_path(x, y, 0.01, l2)[-1], atol=0.1 / np.sqrt(5000))
    assert np.abs(got[:, 0]).max() < 1


@pytest.mark.parametrize("make", [op.scale_by_inverse_hessian, op.scale_by_inverse_fisher])
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("forgetting", [None, 0.02])
def test_inverts_the_damped_weighted_mean(make, diagonal, forgetting, x64):
    rng = np.random.default_rng(1)
    factors, updates = rng.normal(size=(200, 3, 2, 4)), rng.normal(size=(200, 4))
    tx = make(damping=20.0, forgetting=forgetting, diagonal=diagonal)
    weights = (1 - (forgetting or 0)) ** np.arange(200)[::-1]
    total = np.einsum("t,tbki,tbkj->ij", weights, factors, factors) / 3 + 20 * np.eye(4)
    total = np.diag(np.diag(total)) if diagonal else total
    # With forgetting, the full form restores the damping one entry a step.
    tolerance = 0.02 * 4 * 20 / 100 if forgetting and not diagonal else 1e-10
    expected = np.linalg.solve(total / weights.sum(), updates[-1])
    np.testing.assert_allclose(
        outputs(tx, updates, curvature=factors)[-1], expected, rtol=tolerance
    )


def test_forgetting_keeps_the_damping_where_there_is_no_curvature():
    tx = op.scale_by_inverse_hessian(damping=5.0, forgetting=0.01)
    scaled = outputs(
        tx, jnp.ones((20_000, 2)), curvature=jnp.tile(jnp.array([1.0, 0]), (20_000, 1))
    )
    np.testing.assert_allclose(scaled[-1], [100 / 105, 100 / 5], rtol=0.02)


@pytest.mark.slow
def test_diagonal_from_value_fn_with_its_own_keyword():
    tx, w = op.scale_by_inverse_hessian(diagonal=True, damping=0.5), jnp.ones(100)
    a = np.random.default_rng(0).normal(size=(3, 100))
    got, _ = tx.update(w, tx.init(w), w, value_fn=lambda w, a: jnp.sum((a @ w) ** 2) / 2, a=a)
    np.testing.assert_allclose(got, 1 / (np.sum(a**2, axis=0) + 0.5), rtol=1e-5)


def test_empirical_fisher_estimates_g_and_not_g_over_b():
    steps, batch = 4000, 16
    means = np.random.default_rng(0).normal(0, 2.0, (steps, batch, 1)).mean(axis=1)
    scaled = outputs(op.scale_by_inverse_fisher(), means, batch_size=np.full(steps, batch))
    assert means[-1] / scaled[-1] == pytest.approx(4.0, rel=4 * np.sqrt(2 / steps))


@pytest.mark.parametrize("diagonal", [False, True])
def test_given_matrices(diagonal):
    matrix, g = np.array([[2.0, 1.0], [1.0, 3.0]]), jnp.array([1.0, -1.0])
    used = (np.diag(np.diag(matrix)) if diagonal else matrix) + 0.5 * np.eye(2)
    options = {"damping": 0.5, "diagonal": diagonal}
    for tx in (
        op.scale_by_inverse_hessian(matrix, **options),
        op.scale_by_inverse_fisher(matrix, **options),
        op.scale_by_inverse_fisher(lambda w: matrix * w[0], **options),
    ):
        np.testing.assert_allclose(tx.update(g, tx.init(g), g)[0], np.linalg.solve(used, g), 1e-5)


def test_model_fisher_is_averaged_only_with_forgetting():
    w = jnp.array([[1.0], [4.0]])
    assert outputs(op.scale_by_inverse_fisher(lambda w: w), w)[1] == pytest.approx(1)
    smoothed = outputs(op.scale_by_inverse_fisher(lambda w: w, forgetting=0.5), w)[1]
    assert smoothed == pytest.approx(4 / ((0.5 * 1 + 4) / 1.5))


@settings(max_examples=30)
@given(st.integers(0, 2**31), st.sampled_from([3, 20]), st.sampled_from([1e-3, 1.0]))
def test_an_indefinite_matrix_gives_a_bounded_descent_step(seed, size, damping):
    rng = np.random.default_rng(seed)
    a, g = rng.normal(size=(size, size)), rng.normal(size=size)
    step = jax.jit(solve_damped)(a + a.T, g, np.float32(damping))
    assert step @ g > 0
    assert np.linalg.norm(step) <= 2.001 * np.linalg.norm(g) / damping


def test_nan_curvature_shows():
    assert np.isnan(solve_damped(jnp.full((2, 2), jnp.nan), jnp.ones(2), jnp.float32(1))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: op.newton().update(w, op.newton().init(w), w), "value_fn"),
        (lambda w: op.newton().update(w, op.newton().init(w), value_fn=jnp.sum), "params=None"),
        (lambda w: op.newton().update(w, op.newton().init(w), curvature=w[:1]), "shape"),
        (lambda w: op.newton().update(w, op.newton().init(w), curvature=[w]), "pytree"),
        (lambda w: op.newton().init(jnp.zeros(10**6)), "diagonal=True"),
        (lambda w: op.newton(np.ones((2, 2))), "singular"),
        (lambda w: op.newton(np.diag([1.0, -1.0])), "indefinite"),
        (lambda w: op.newton(np.eye(3)).update(w, op.newton(np.eye(3)).init(w)), "2 parameters"),
        (lambda w: op.newton(damping=0.0), "damping"),
        (lambda w: op.newton(forgetting=1.0), "forgetting"),
        (lambda w: op.natural_gradient("model"), "empirical"),
        (lambda w: op.proximal(0.1).update(w, op.proximal(0.1).init(w), w), "value_fn"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(op.InputError, match=message):
        call(jnp.ones(2))


@pytest.mark.parametrize(("batch", "gain"), [(1, 0.5), (1, 1e4), (10, 10.0)])
def test_proximal_step_on_least_squares(batch, gain, x64):
    x, y = regression(3, batch)
    w = np.zeros(4)
    for rows, targets in zip(x, y, strict=True):
        w -= rows.T @ np.linalg.solve(
            rows @ rows.T + batch / gain * np.eye(batch), rows @ w - targets
        )
    np.testing.assert_allclose(iterates(op.proximal(gain), x, y, "value_fn")[-1], w, atol=1e-8)


@pytest.mark.parametrize("gain", [0.1, 1e6])
def test_proximal_step_solves_its_equation_where_an_explicit_one_overflows(gain):
    tx, w = optax.chain(optax.add_decayed_weights(0.5), op.proximal(gain)), jnp.array(-9.0)

    def loss(w):
        return jnp.exp(w) - 300 * w

    step = float(tx.update(jax.grad(loss)(w), tx.init(w), w, value_fn=loss)[0])
    assert np.exp(-9 + step) - 300 + 0.5 * -9 + step / gain == pytest.approx(0, abs=2e-3)
