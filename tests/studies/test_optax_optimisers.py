"""Every optimiser of optax runs in a study, and is measured at the point that it offers."""

import inspect
import logging
import warnings
from functools import partial
from types import FunctionType

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import onepass_jax as op
from onepass_jax.studies.engine import one_run
from onepass_jax.studies.engine.draws import Draws
from onepass_jax.transforms import read_out
from tests.designs import SMALL, assert_ratio

KEY = jax.random.key(0)
STEPS, BATCH = 23, 3  # 23 ends inside a period of each wrapper
SGD = optax.sgd(0.1)
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.05))
FREE = contrib.schedule_free_sgd(0.1)
slow = pytest.mark.slow

# A value for each argument that a factory requires. A new one fails the test until it is here.
ARGUMENTS = {
    **dict.fromkeys(["learning_rate", "step_size", "eta", "noise_multiplier"], 0.01),
    **dict.fromkeys(["inner", "tx", "optimizer", "base_optimizer", "fast_optimizer"], SGD),
    **dict.fromkeys(["clipping", "max_delta", "threshold", "max_norm", "l2_norm_clip"], 1.0),
    **dict.fromkeys(["decay", "gamma", "slow_step_size"], 0.5),
    **dict.fromkeys(["sync_period", "max_consecutive_errors"], 2),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps"], 3),
    **dict.fromkeys(["mask", "freeze_mask"], True),
    "adv_optimizer": ASCENT,
    "f": lambda updates, params: updates,
    "measure": lambda updates: jnp.sum(updates),
    "measure_name": "sum",
    "measures": {"sum": jnp.sum},
    "param_labels": "all",
    "should_transform_fn": lambda step: step % 2 == 0,
    "step_size_fn": optax.constant_schedule(-0.1),
    "transforms": {"all": SGD},
}
BUILT_BY_HAND = {
    "chain": lambda: optax.chain(optax.clip(1.0), SGD),
    "named_chain": lambda: optax.named_chain(("step", SGD)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.01),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.adam)(0.01),
    "MultiSteps": lambda: optax.MultiSteps(SGD, 2),
}
REFUSED = {optax.monitor: "changes its structure", contrib.scale_by_muon: r"shape \(m, n\)"}
NOT_TRANSFORMS = {
    "__getattr__",
    "matrix_inverse_pth_root",
    "schedule_free_eval_params",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
}


def factories():
    """Whatever is declared to return a transform, or does not say what it returns."""
    for module in (optax, contrib):
        for name, value in vars(module).items():
            if name in BUILT_BY_HAND:
                yield pytest.param(BUILT_BY_HAND[name], id=name)
            elif isinstance(value, FunctionType | partial) and name not in NOT_TRANSFORMS:
                returns = inspect.signature(value).return_annotation
                if returns is inspect.Signature.empty or "GradientTransformation" in str(returns):
                    yield pytest.param(value, id=name)


def build(factory):
    parameters = inspect.signature(factory).parameters
    given = {name: ARGUMENTS[name] for name, p in parameters.items() if p.default is p.empty}
    return factory(**given, **({"key": 0} if "key" in parameters else {}))


def estimates(tx, runs=2, steps=STEPS):
    with warnings.catch_warnings(action="ignore", category=op.OnePassWarning):  # a bare link climbs
        result = op.study(
            SMALL, {"it": tx}, runs=runs, steps=steps, batch_size=BATCH, key=KEY, forecast=False
        )
    return result.estimates["it"]


def by_hand(tx, *, pair=False, keywords=lambda x, y: {}, gradient=None):
    """The parameters after each step of run 0, and the last state, by a plain loop."""
    xs, ys = Draws.of(SMALL, KEY, BATCH).first_examples(STEPS)
    xs, ys = np.asarray(xs)[..., 0].reshape(STEPS, BATCH, 2), np.asarray(ys)[..., 0]
    params = optax.LookaheadParams.init_synced(SMALL.init) if pair else SMALL.init
    state, path = tx.init(params), []

    @jax.jit
    def step(params, state, x, y):
        grads = (gradient or mean_gradient)(params.fast if pair else params, x, y)
        updates, state = tx.update(grads, state, params, **keywords(x, y))
        return optax.apply_updates(params, updates), state

    for x, y in zip(xs, ys.reshape(STEPS, BATCH), strict=True):
        params, state = step(params, state, x, y)
        path.append(params)
    return path, state


def mean_gradient(w, x, y):
    return x.T @ (x @ w - y) / len(y)


def assert_measured(tx, expected):
    np.testing.assert_allclose(estimates(tx)[0], expected, rtol=1e-4, atol=1e-5)


def test_the_search_for_optimisers_finds_them():
    found = {each.id for each in factories()}
    assert found >= {"adam", "nadam", "lbfgs", "lookahead", "dog", "sam", "sophia", "MultiSteps"}


def is_link(factory):
    """A part of a chain, as opposed to a whole optimiser or a wrapper of one."""
    wraps = any(ARGUMENTS.get(name) is SGD for name in inspect.signature(factory).parameters)
    module = getattr(factory, "__module__", "")
    is_part = module.startswith("optax.transforms") or module == "optax._src.transform"
    return not wraps and (is_part or getattr(factory, "__name__", "").startswith("scale_by"))


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("factory", list(factories()))
def test_every_transform_of_optax_runs_or_is_refused_with_a_reason(factory):
    tx = build(factory)
    if factory in REFUSED:
        with pytest.raises(op.InputError, match=REFUSED[factory]):
            estimates(tx, steps=4)
    elif is_link(factory):  # the optimisers made of it are run, so save the compilation
        seen = jax.eval_shape(partial(one_step, tx), jnp.ones((BATCH, 2)), jnp.ones(BATCH))
        assert seen["estimate"].shape == (2,)
    else:
        assert np.isfinite(estimates(tx, steps=4)).all()


def one_step(tx, *batch):
    carry = one_run.start(tx, jnp.zeros(2), 0)
    carry = one_run.step(tx, one_run.Objective.of(SMALL), *carry, batch)
    return one_run.observe(op.Method(tx), 0.95, *carry)


@slow
def test_schedule_free_is_measured_at_its_evaluation_point():
    path, state = by_hand(FREE)
    assert_measured(FREE, contrib.schedule_free_eval_params(state, path[-1]))


def test_lookahead_is_measured_at_its_slow_weights(caplog):
    tx = optax.lookahead(SGD, 5, 0.5)
    with caplog.at_level(logging.WARNING):
        assert_measured(tx, by_hand(tx, pair=True)[0][-1].slow)
    assert not caplog.messages


def test_sam_is_not_measured_at_an_adversarial_point():
    tx = contrib.sam(SGD, ASCENT)
    assert_measured(optax.chain(optax.identity(), tx), by_hand(tx)[0][-2])


@slow
def test_multi_steps_hands_newton_its_curvature():
    tx = optax.MultiSteps(op.newton(), 4)
    assert_measured(tx, by_hand(tx, keywords=lambda x, y: {"curvature": x})[0][-1])


@slow
def test_other_optimisers_follow_a_plain_loop():
    for tx in (optax.adam(0.1), optax.lion(0.1), contrib.prodigy(), contrib.mechanize(SGD)):
        assert_measured(tx, by_hand(tx)[0][-1])
    sam = contrib.sam(SGD, ASCENT, opaque_mode=True)
    path, _ = by_hand(sam, keywords=lambda x, y: {"grad_fn": lambda w, _: mean_gradient(w, x, y)})
    assert_measured(sam, path[-1])
    assert_measured(op.averaged(sam), np.mean(path, axis=0))
    private = contrib.dpsgd(0.1, l2_norm_clip=1.0, noise_multiplier=0.0, key=0)
    path, _ = by_hand(private, gradient=lambda w, x, y: x * (x @ w - y)[:, None])
    assert_measured(private, path[-1])


@slow
def test_averages_around_and_inside_other_read_outs():
    ahead = optax.lookahead(SGD, 5, 0.5)
    slow_weights = [params.slow for params in by_hand(ahead, pair=True)[0]]
    assert_measured(op.averaged(ahead), np.mean(slow_weights, axis=0))
    for wrap in (op.inference.random_scaling, op.inference.plug_in, bootstrap, batch_means):
        step = partial(one_step, wrap(op.averaged(ahead)))
        assert jax.eval_shape(step, jnp.ones((BATCH, 2)), jnp.ones(BATCH))["lower"].shape == (2,)
    inside = optax.lookahead(op.averaged(SGD), 5, 0.5)
    path, state = by_hand(inside, pair=True)
    assert_measured(inside, op.averaged_params(state, path[-1]))
    assert_measured(op.averaged(FREE), np.mean(by_hand(FREE)[0], axis=0))
    sam_points = by_hand(contrib.sam(SGD, ASCENT))[0][1::2]
    assert_measured(contrib.sam(op.averaged(SGD), ASCENT), np.mean(sam_points, axis=0))
    fast = op.Method(ahead, estimate=lambda state, params: params.fast)
    assert_measured(fast, by_hand(ahead, pair=True)[0][-1].fast)


def bootstrap(tx):
    return op.inference.bootstrap(tx, key=KEY, copies=3)


def batch_means(tx):
    return op.inference.batch_means(tx, batch_length=4)


def test_each_part_of_a_partition_offers_its_own_estimate():
    parts = {"free": FREE, "mean": op.averaged(SGD), "plain": SGD}

    def estimate(tx, params):
        def step(_, carry):  # the gradient of |w|²/2 is w
            updates, state = tx.update(carry[0], carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        params, state = jax.lax.fori_loop(0, 3, step, read_out.start(tx, params))
        return read_out.estimate_of(state, params)

    ones = np.ones((1, 2), np.float32)
    params = {name: {"w": ones} for name in parts}
    found = jax.jit(estimate, static_argnums=0)(
        optax.partition(parts, {name: name for name in parts}), params
    )
    # Schedule-free: z is 0.9, 0.81 and then 0.81 − 0.1·y, with y = 0.9·0.855 + 0.1·0.81.
    expected = {"free": (0.9 + 0.81 + 0.72495) / 3, "mean": 0.813, "plain": 0.729}
    for name, value in expected.items():
        np.testing.assert_allclose(found[name]["w"], value * ones, rtol=1e-5)
    flat = jax.jit(estimate, static_argnums=0)(optax.flatten(FREE), ones)
    np.testing.assert_allclose(flat, expected["free"] * ones, rtol=1e-5, strict=True)


def strict_link():
    def update(updates, state, params=None, *, value):
        return updates, state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (contrib.schedule_free(op.averaged(SGD), 0.1), "op.averaged inside a schedule-free"),
        (contrib.mechanize(op.averaged(SGD)), "op.averaged inside optax.contrib.mechanize"),
        (optax.lookahead(FREE, 2, 0.5), "schedule-free method inside optax.lookahead"),
        (optax.chain(op.averaged(SGD), FREE), "op.averaged beside a schedule-free"),
        (op.averaged(contrib.sam(SGD, ASCENT)), "adversarial points"),
    ],
)
def test_an_unclear_estimate_is_refused(tx, reason):
    params, state = jax.eval_shape(lambda: read_out.start(tx, jnp.zeros(2)))
    with pytest.raises(op.InputError, match=reason):
        jax.eval_shape(read_out.estimate_of, state, params)


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (optax.lookahead(optax.lookahead(SGD, 2, 0.5), 2, 0.5), "Use it once"),
        (optax.chain(optax.scale_by_adam(), optax.lookahead(SGD, 2, 0.5)), "the whole chain"),
        (contrib.schedule_free(optax.lookahead(SGD, 2, 0.5), 0.1), "the whole chain"),
        (optax.chain(strict_link(), SGD), r"\*\*extra_args"),
        (optax.MultiSteps(bootstrap(SGD), 2), "Put bootstrap outside"),
        (bootstrap(contrib.dpsgd(0.1, 1.0, 1.0, key=0)), "gradient of each example"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(tx, reason):
    with pytest.raises(op.InputError, match=reason):
        estimates(tx)


def noise_from(first_state):
    def update(updates, key, params=None):
        key, own = jax.random.split(key[0] if jnp.shape(key)[:1] == (3,) else key)
        kept = jnp.stack([key] * 3) if jnp.shape(first_state)[:1] == (3,) else key
        return 0.01 * jax.random.normal(own, (2,)), kept

    return optax.GradientTransformation(lambda params: first_state, update)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jax.random.PRNGKey(0),
        pytest.param(lambda: jax.random.split(jax.random.PRNGKey(0), 3), marks=slow),
        pytest.param(lambda: jax.random.split(KEY, 3), marks=slow),
    ],
    ids=["old-style", "old-style array", "typed array"],
)
def test_each_run_gets_its_own_keys(make):
    assert len(np.unique(estimates(noise_from(make()), runs=130, steps=2), axis=0)) == 130


def test_a_counter_that_looks_like_an_old_style_key_is_left_alone():
    counter = optax.GradientTransformation(lambda w: jnp.zeros(w.shape, jnp.uint32), None)
    sophia = contrib.sophia(0.1)
    np.testing.assert_array_equal(one_run.start(counter, jnp.zeros(2), 5)[1], 0)
    keys = [optax.tree.get(one_run.start(sophia, jnp.zeros(2), run)[1], "key") for run in (0, 1)]
    assert not np.array_equal(*keys)


@slow
def test_newton_on_accumulated_gradients_is_efficient():
    method = op.Method(optax.MultiSteps(op.newton(), 4), limit="efficient")
    assert_ratio(
        op.study(SMALL, {"it": method}, runs=2048, steps=20_000, key=KEY, forecast=False)["it"],
        1,
        0.02,
    )
