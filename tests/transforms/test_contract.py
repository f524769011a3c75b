"""Every transform is a pure optax citizen: any pytree, both dtypes, jit, scan, vmap, wrappers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import onepass_jax as op

MATRIX = np.diag([1.0, 2.0, 3.0, 4.0]) + 0.1
SCHEDULE = op.gains.annealed(0.1, convexity=0.5, power=0.6)

# name -> (transform, the keyword that it gets its curvature from)
TRANSFORMS = {
    "sgd": (op.sgd(op.gains.power_law(0.1, power=0.5, t0=1), matrix=MATRIX), None),
    "asgd": (op.asgd(SCHEDULE, start=1, decay=2), None),
    "moving-average": (op.averaged(op.sgd(SCHEDULE), forgetting=0.1), None),
    "given-hessian": (op.newton(MATRIX, t0=4), None),
    "hessian-value_fn": (op.newton(), "value_fn"),
    "hessian-factors": (op.newton(forgetting=0.1), "curvature"),
    "hessian-diagonal": (op.newton(diagonal=True, t0=2), "value_fn"),
    "hessian-rank": (optax.chain(op.scale_by_inverse_hessian(rank=2), op.sgd(0.1)), "curvature"),
    "model-fisher": (op.natural_gradient(lambda p: MATRIX + p["b"] ** 2, t0=4), None),
    "empirical-fisher": (op.natural_gradient(), None),
    "fisher-diagonal": (op.natural_gradient(diagonal=True), "curvature"),
    "proximal": (op.proximal(SCHEDULE), "value_fn"),
}
each_transform = pytest.mark.parametrize(("tx", "keyword"), TRANSFORMS.values(), ids=TRANSFORMS)


def nested(flat):
    return {"b": flat[0], "layer": (flat[1:3].reshape(2, 1), flat[3:])}


def examples(dtype, *leading):
    return jnp.asarray(np.random.default_rng(0).normal(size=(*leading, 5)), dtype)


def step(tx, keyword, carry, row, shape=nested):
    params, state = carry

    def loss(p):
        return (ravel_pytree(p)[0] @ row[:4] - row[4]) ** 2 / 2

    extra = {"value_fn": loss, "curvature": shape(row[:4])}
    keywords = {keyword: extra[keyword]} if keyword else {}
    updates, state = tx.update(jax.grad(loss)(params), state, params, unknown=1, **keywords)
    return optax.apply_updates(params, updates), state


def train(tx, keyword, rows, shape=nested):
    params = shape(jnp.ones(4, rows.dtype))

    def body(carry, row):
        return step(tx, keyword, carry, row, shape), None

    return jax.lax.scan(body, (params, tx.init(params)), rows)[0]


@pytest.mark.slow
@each_transform
def test_vmapped_scan_on_a_pytree_equals_a_loop_on_a_vector(tx, keyword, x64):
    rows = examples("float64", 2, 4)
    scanned = jax.jit(jax.vmap(lambda r: train(tx, keyword, r)[0]))(rows)

    def shape(flat):  # the model's Fisher above reads "b"
        return {"b": flat[0], "rest": flat[1:]}

    one_step = jax.jit(lambda carry, row: step(tx, keyword, carry, row, shape))
    for run in range(2):
        carry = shape(jnp.ones(4)), tx.init(shape(jnp.ones(4)))
        for row in rows[run]:
            carry = one_step(carry, row)
        got = ravel_pytree(jax.tree.map(lambda leaf, run=run: leaf[run], scanned))[0]
        np.testing.assert_allclose(got, ravel_pytree(carry[0])[0], rtol=1e-9)
        assert not np.allclose(got, 1)


@pytest.mark.slow
@each_transform
def test_float32_agrees_with_float64(tx, keyword):
    single = train(tx, keyword, examples("float32", 6))[0]
    with jax.enable_x64(True):
        double = jax.tree.map(np.asarray, train(tx, keyword, examples("float64", 6))[0])
    chex.assert_trees_all_close(single, double, atol=1e-4)


@pytest.mark.slow
@each_transform
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dtypes_follow_the_inputs_and_never_change(tx, keyword, dtype, x64):
    params, row = nested(jnp.ones(4, dtype)), examples(dtype)
    before = params, tx.init(params)
    after = jax.eval_shape(lambda: step(tx, keyword, before, row))
    chex.assert_trees_all_equal_shapes_and_dtypes(before, after)
    updates = jax.eval_shape(
        lambda: tx.update(params, before[1], params, value_fn=lambda p: p["b"] ** 2)[0]
    )
    chex.assert_trees_all_equal_dtypes(updates, params)
    if dtype == "float32":
        assert "float64" not in {str(leaf.dtype) for leaf in jax.tree.leaves(after)}


KEY = jax.random.key(0)
ESTIMATORS = {
    "plug-in": (op.inference.plug_in(op.newton()), "curvature"),
    "widened plug-in": (op.inference.plug_in(op.averaged(optax.sign_sgd(0.1))), "curvature"),
    "random scaling": (op.inference.random_scaling(op.asgd(0.1)), None),
    "batch means": (op.inference.batch_means(op.asgd(0.1), batch_length=jnp.int32(2)), None),
    "bootstrap": (op.inference.bootstrap(op.asgd(0.1), key=KEY, copies=2), "value_fn"),
}
EVERYTHING = TRANSFORMS | ESTIMATORS


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_fresh_state_and_its_parameters_can_be_donated(name):
    tx, _ = EVERYTHING[name]
    donate = jax.jit(lambda carry: jax.tree.map(jnp.copy, carry), donate_argnums=0)
    for _ in range(2):  # the second state must not need a buffer that the first gave away
        params = nested(jnp.ones(4))
        donate((params, tx.init(params)))
        assert params["b"].is_deleted()


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERYTHING)
def test_complex_parameters_step_as_their_parts_do_or_are_refused(name):
    tx, keyword = EVERYTHING[name]

    def first_step(flat):
        params = nested(flat)
        return ravel_pytree(tx.update(params, tx.init(params), params)[0])[0]

    real, imaginary = examples("float32", 2)[:, :4]
    if name in ("sgd", "asgd", "moving-average", "given-hessian"):  # these are linear
        expected = first_step(real) + 1j * first_step(imaginary)
        np.testing.assert_allclose(first_step(real + 1j * imaginary), expected, rtol=1e-5)
    else:
        with pytest.raises(op.InputError, match="complex numbers in the parameters"):
            train(tx, keyword, examples("complex64", 1))


@pytest.mark.parametrize(
    "use",
    [
        lambda z, w: op.sgd(0.1, matrix=z),
        lambda z, w: op.newton(z),
        lambda z, w: (tx := op.natural_gradient(lambda _: z)).update(w, tx.init(w), w),
        lambda z, w: (tx := op.newton()).update(w, tx.init(w), w, curvature=z),
    ],
)
def test_complex_curvature_does_not_lose_its_imaginary_part_in_silence(use):
    with pytest.raises(op.InputError, match="complex numbers"):
        use(np.array([1 + 1j, 1]), jnp.ones(2))


@pytest.mark.parametrize("name", ["proximal", *ESTIMATORS])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_refused_where_its_rounding_would_decide(name, dtype):
    with pytest.raises(op.InputError, match=f"{dtype}.*in float32"):
        EVERYTHING[name][0].init({"a": jnp.ones(2), "b": jnp.ones(2, dtype)})


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (op.sgd(op.gains.inverse_time()), "bfloat16"),
        (op.newton(damping=1e-3), "bfloat16"),
        (op.newton(damping=1e-3), "float16"),
        (op.natural_gradient(1.0), "bfloat16"),
        (op.averaged(optax.sgd(op.gains.inverse_time()), forgetting=0.5), "bfloat16"),
    ],
)
def test_small_steps_add_up_in_half_precision(tx, dtype):
    """The gain 1/t gives the mean of x, though each late step is under half a unit of rounding."""
    x = np.r_[np.full(2000, 2.0), np.full(2000, 3.0)]

    def body(carry, x):
        params, state = carry
        grads = jax.tree.map(lambda w: w - x.astype(w.dtype), params)
        factors = {"half": jnp.array([[1.0, 0.0]]), "full": jnp.array([[0.0, 1.0]])}
        updates, state = tx.update(grads, state, params, curvature=factors)
        return (optax.apply_updates(params, updates), state), None

    params = {"half": jnp.zeros((), dtype), "full": jnp.zeros(())}
    (params, state), _ = jax.lax.scan(body, (params, tx.init(params)), x)
    assert float(params["half"]) == pytest.approx(x.mean(), abs=2 * float(jnp.finfo(dtype).eps))
    assert float(params["full"]) == pytest.approx(x.mean(), abs=1e-3)
    with pytest.raises(op.InputError, match=r"state, params\)"):
        tx.update(params, state, curvature=params)


WRAPPERS = {
    "chain": lambda tx: optax.chain(optax.identity(), tx),
    "masked": lambda tx: optax.masked(tx, True, mask_compatible_extra_args=True),
    "partition": lambda tx: optax.partition(
        {"all": tx}, lambda p: jax.tree.map(lambda _: "all", p)
    ),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
}


@functools.cache
def trained(keyword, wrap=None):
    tx = op.averaged(op.newton())
    return jax.jit(lambda rows: train(wrap(tx) if wrap else tx, keyword, rows))(
        examples("float32", 5)
    )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("keyword", ["value_fn", "curvature"])
def test_neutral_wrappers_change_nothing(wrap, keyword):
    bare, wrapped = trained(keyword), trained(keyword, wrap)
    chex.assert_trees_all_close(wrapped[0], bare[0], atol=1e-5)
    chex.assert_trees_all_close(*(op.averaged_params(s) for _, s in (wrapped, bare)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "numbers", "static", "keyword"),
    [
        (op.asgd, {"learning_rate": 0.1, "start": 2, "decay": 1.0}, (), None),
        (op.newton, {"t0": 1, "damping": 2.0, "forgetting": 0.1}, ("diagonal",), "curvature"),
        (op.newton, {"hessian": jnp.asarray(MATRIX), "t0": 4.0}, ("diagonal",), None),
        (op.natural_gradient, {"damping": 0.5}, ("diagonal",), None),
        (op.proximal, {"learning_rate": 2.0, "iterations": 3}, (), "value_fn"),
    ],
)
def test_hyperparameters_may_be_traced(factory, numbers, static, keyword):
    injected, rows = optax.inject_hyperparams(factory, static)(**numbers), examples("float32", 5)
    got, expected = train(injected, keyword, rows), train(factory(**numbers), keyword, rows)
    chex.assert_trees_all_close(got[0], expected[0], atol=1e-5)


def test_flattened_average_gets_its_shape_back():
    rows, tx = examples("float32", 5), op.asgd(0.1)
    params, state = train(optax.flatten(tx), None, rows)
    expected = op.averaged_params(train(tx, None, rows)[1])
    chex.assert_trees_all_close(op.averaged_params(state, params), expected, atol=1e-6)


def test_masks_leave_holes_that_params_fill_and_partitions_are_merged():
    rows, mask = examples("float32", 5), {"b": True, "layer": (False, False)}
    labels = jax.tree.map(str, mask)
    whole = op.averaged_params(train(op.asgd(0.1), None, rows)[1])
    _, state = train(
        optax.partition({"True": op.asgd(0.1), "False": op.asgd(0.1)}, labels), None, rows
    )
    chex.assert_trees_all_close(op.averaged_params(state), whole, atol=1e-6)

    params, state = train(
        optax.partition({"True": op.asgd(0.1), "False": op.sgd(0.1)}, labels), None, rows
    )
    chex.assert_trees_all_close(
        op.averaged_params(state, params), params | {"b": whole["b"]}, atol=1e-6
    )
    with pytest.raises(op.InputError, match="unaveraged"):
        op.averaged_params(state)


@pytest.mark.parametrize("masks_keywords", [False, True])
def test_masked_preconditioner_is_block_diagonal(masks_keywords):
    mask = {"a": True, "b": False}
    tx = optax.masked(
        op.scale_by_inverse_hessian(), mask, mask_compatible_extra_args=masks_keywords
    )
    params = {"a": jnp.array(1.0), "b": jnp.array(1.0)}
    updates, _ = tx.update(params, tx.init(params), params, curvature={"a": 2.0, "b": 5.0})
    assert updates == pytest.approx({"a": 1 / (1 + 2**2), "b": 1.0})


def test_a_mask_gives_the_hessian_of_its_block_at_all_the_parameters():
    tx = optax.masked(op.scale_by_inverse_hessian(), {"a": True, "b": False})
    params, ones = (
        {"a": jnp.array(1.0), "b": jnp.array(3.0)},
        {"a": jnp.ones(()), "b": jnp.ones(())},
    )

    def update(tx, **keywords):
        keywords["value_fn"] = lambda p: (p["a"] * p["b"]) ** 2 / 2
        return tx.update(ones, tx.init(params), params, **keywords)[0]

    expected = pytest.approx({"a": 1 / (1 + 3**2), "b": 1.0})
    assert update(tx, all_params=params) == expected
    assert update(op.averaged(tx)) == expected
    with pytest.raises(op.InputError, match="all_params=params"):
        update(tx)


def test_skipped_steps_are_not_averaged():
    rows = examples("float32", 4)
    spoiled = jnp.insert(rows, 2, jnp.nan, axis=0)
    expected = op.averaged_params(train(op.asgd(0.1), None, rows)[1])
    guarded = train(optax.apply_if_finite(op.asgd(0.1), 3), None, spoiled)[1]
    accumulated = train(optax.MultiSteps(op.asgd(0.1), 2), None, jnp.repeat(rows, 2, axis=0))[1]
    for state in (guarded, accumulated):
        chex.assert_trees_all_close(op.averaged_params(state), expected, atol=1e-6)


def test_lookahead_takes_those_that_need_no_keyword():
    tx = optax.lookahead(op.averaged(op.natural_gradient()), sync_period=5, slow_step_size=0.5)
    params = optax.LookaheadParams.init_synced(jnp.array(1.0))
    updates, state = tx.update(jnp.array(2.0), tx.init(params), params)
    assert updates.fast == pytest.approx(-2 / (1 + 2**2))
    assert op.averaged_params(state) == pytest.approx(1 - 2 / 5)


@each_transform
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators(tx, keyword, platform, assert_lowers):
    assert_lowers(jax.jit(lambda rows: train(tx, keyword, rows)), platform, examples("float32", 3))
