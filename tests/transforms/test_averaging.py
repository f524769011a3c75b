import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.inference.intervals import IntervalState
from onepass_jax.transforms import read_out
from onepass_jax.transforms.states import find_states


@jax.jit
def average_of(iterates, start, decay, forgetting=None):
    """Steer the iterate through the given values."""
    tx = op.averaged(optax.identity(), start=start, decay=decay, forgetting=forgetting)

    def step(state, w):
        return tx.update(w, state, jnp.zeros_like(w))[1], None

    return op.averaged_params(jax.lax.scan(step, tx.init(iterates[0] + 1e9), iterates)[0])


@given(st.integers(0, 40), st.integers(0, 4), st.integers(0, 2**31))
def test_weights_are_a_rising_polynomial_after_the_start(start, decay, seed):
    iterates = np.random.default_rng(seed).normal(size=30).astype(np.float32)
    kept = iterates[min(start, 29) :]
    weights = [np.prod(np.arange(i, i + decay)) for i in range(1, len(kept) + 1)]
    expected = np.average(kept, weights=weights)
    assert average_of(iterates, start, decay) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("forgetting", "start"), [(0.1, 0), (0.5, 25), (1e-7, 3)])
def test_a_moving_average_has_geometric_weights_that_sum_to_one(forgetting, start):
    iterates = np.random.default_rng(0).normal(size=30).astype(np.float32)
    expected = np.average(iterates[start:], weights=(1 - forgetting) ** np.arange(30 - start)[::-1])
    assert average_of(iterates, start, 0, forgetting) == pytest.approx(expected, abs=1e-6)


def test_float32_average_is_right_after_ten_million_steps():
    # The drift is what a stalled mean would miss.
    count = 10**7
    iterates = np.random.default_rng(0).normal(1.5, 0.1, count) + np.linspace(0, 0.1, count)
    standard_error = 0.1 / np.sqrt(count)
    got = average_of(iterates.astype(np.float32), 0, 0)
    assert got == pytest.approx(iterates.mean(), abs=0.05 * standard_error)


def test_half_precision_parameters_are_averaged_in_float32():
    iterates = jnp.linspace(1, 2, 5000).astype(jnp.bfloat16)
    assert average_of(iterates, 0, 0) == pytest.approx(np.float64(iterates).mean(), rel=1e-6)


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        (op.gains.constant(0.3), lambda t: 0.3),
        (op.gains.inverse_time(10, t0=50), lambda t: 10 / (t + 50)),
        (op.gains.power_law(0.5, power=0.6, t0=2), lambda t: 0.5 * (t + 2) ** -0.6),
        (op.gains.annealed(2, convexity=3, power=1), lambda t: 2 / (1 + 6 * (t - 1))),
    ],
)
def test_gains_in_float64_up_to_the_last_count(schedule, formula, x64):
    for count in (0, 6, 2**31 - 1):
        assert float(schedule(jnp.int32(count))) == pytest.approx(formula(count + 1), rel=1e-14)


ASGD, DECAY = op.asgd(0.5), optax.add_decayed_weights(-0.5)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(ASGD, DECAY),
        optax.named_chain(("step", ASGD), ("decay", DECAY)),
        optax.chain(optax.chain(optax.clip(1), ASGD), optax.keep_params_nonnegative()),
        optax.apply_if_finite(optax.chain(optax.masked(ASGD, True), DECAY), 1),
        optax.chain(op.inference.random_scaling(ASGD), optax.masked(DECAY, True)),
    ],
)
def test_a_mean_that_later_links_have_bypassed_is_refused(tx):
    w = jnp.ones(2)
    readers = [op.averaged_params, lambda state: read_out.estimate_of(state, w)]
    if find_states(state := tx.init(w), IntervalState):
        readers.append(op.inference.conf_int)
    for read in readers:
        with pytest.raises(op.InputError, match="around the whole chain"):
            read(state)


def test_links_before_the_mean_or_under_other_masks_leave_it_right():
    w = {"a": jnp.float32(8), "b": jnp.float32(8)}
    only_a, only_b = {"a": True, "b": False}, {"a": False, "b": True}
    masked = optax.chain(optax.masked(ASGD, only_a), optax.masked(optax.sgd(0.5), only_b))
    for tx in optax.chain(optax.clip(9), ASGD), masked:
        updates, state = tx.update(w, tx.init(w), w)
        now = optax.apply_updates(w, updates)
        assert op.averaged_params((state, jnp.ones(())), now) == {"a": 4, "b": 4}


def test_bad_input_is_named():
    w = jnp.ones(2)
    with pytest.raises(op.InputError, match="params=None"):
        op.asgd(0.1).update(w, op.asgd(0.1).init(w))
    with pytest.raises(op.InputError, match="no average"):
        op.averaged_params(optax.adam(0.1).init(w))
    with pytest.raises(op.InputError, match="several averages"):
        op.averaged_params({name: op.asgd(0.1).init(w) for name in "ab"})
    with pytest.raises(op.InputError, match="start must be at least 0"):
        op.asgd(0.1, start=-1)
    for options, message in [
        ({"forgetting": 0}, "greater than 0"),
        ({"forgetting": 1}, "pass 1/n"),
        ({"forgetting": 0.1, "decay": 1}, "only one"),
    ]:
        with pytest.raises(op.InputError, match=message):
            op.averaged(optax.sgd(0.1), **options)
    with pytest.raises(op.InputError, match="gain must be a finite number"):
        op.gains.inverse_time(float("nan"))


def test_a_factory_and_a_share_of_the_training_are_refused():
    with pytest.raises(op.InputError, match="call it first"):
        op.averaged(optax.adam)
    with pytest.raises(op.InputError, match="start counts steps"):
        op.averaged(optax.adam(0.1), start=0.75)
