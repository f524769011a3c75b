import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import onepass_jax as op
from onepass_jax.problems.sources.sampling import normal, sample_each, threefry

SIZE = 2_000_000
draw = jax.jit(normal, static_argnums=1)


@pytest.fixture(scope="module")
def numbers():
    return np.asarray(draw(jax.random.key(0), (SIZE,)), np.float64)


def test_the_hash_is_that_of_jax():
    words = np.random.default_rng(0).integers(2**32, size=(3, 500), dtype=np.uint32)
    key, counters = jnp.asarray(words[0, :2]), jnp.asarray(words[1:])
    expected = jax.extend.random.threefry_2x32(key, counters)
    np.testing.assert_array_equal(jax.jit(threefry)(key, *counters), expected)


def test_numbers_fall_into_each_interval_as_often_as_normal_ones(numbers):
    edges = np.r_[-np.inf, np.linspace(-4, 4, 161), np.inf]
    expected = SIZE * np.diff(scipy.stats.norm.cdf(edges))
    assert scipy.stats.chisquare(np.histogram(numbers, edges)[0], expected).pvalue > 1e-5


@pytest.mark.parametrize("lag", [1, SIZE // 2])  # neighbours, and the two made from one hash
def test_numbers_are_independent(numbers, lag):
    tenths = np.searchsorted(scipy.stats.norm.ppf(np.arange(1, 10) / 10), numbers)
    pairs = (10 * tenths[:-lag] + tenths[lag:])[::2]
    assert scipy.stats.chisquare(np.bincount(pairs, minlength=100)).pvalue > 1e-5


def test_both_precisions_give_the_same_numbers():
    with jax.enable_x64(False):
        single = np.asarray(draw(jax.random.key(1), (3, 333)))
    with jax.enable_x64(True):
        double = np.asarray(draw(jax.random.key(1), (3, 333)))
    assert (single.dtype, double.dtype, single.shape) == (np.float32, np.float64, (3, 333))
    np.testing.assert_allclose(single, double, atol=5e-4)  # the radius is coarse only near 0


def everyday(key):
    first, second = jax.random.split(jax.random.fold_in(key, 7))
    return {
        "normal": jax.random.normal(first, (2, 3)),
        "bytes": jax.random.bits(second, (5,), jnp.uint8),
        "label": jax.random.bernoulli(second),
        "constant": 1.5,
    }


def unusual(key):
    keys = jax.random.split(key, (2, 3))
    return (
        jax.vmap(jax.random.uniform)(keys[0]),
        jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(3))[2] == keys[0, 2],
        jax.random.gamma(keys[1, 0], 2.0),
        jax.random.poisson(keys[1, 1], 3.0),
        jax.random.permutation(keys[1, 2], 4),
        jnp.arange(8.0).reshape(4, 2)[jax.random.randint(key, (), 0, 4)],
        jax.random.bits(jax.random.key(jax.random.bits(key, dtype=jnp.uint32), impl="philox4x32")),
    )


@pytest.mark.parametrize(
    ("sample", "x64", "partitionable"),
    [
        (jax.random.normal, False, True),
        pytest.param(everyday, False, True, marks=pytest.mark.slow),
        pytest.param(lambda key: jax.random.normal(key, (2,)), True, True, marks=pytest.mark.slow),
        pytest.param(jax.random.uniform, False, False, marks=pytest.mark.slow),
        pytest.param(unusual, False, True, marks=pytest.mark.slow),
    ],
)
def test_a_users_sampler_gives_what_jax_gives_for_each_key(sample, x64, partitionable):
    def plainly(key):
        return jax.vmap(sample, out_axes=-1)(jax.random.split(key, 6))

    with jax.enable_x64(x64), jax.threefry_partitionable(partitionable):
        found = jax.jit(lambda key: sample_each(sample, key, (6,)))(jax.random.key(3))
        expected = jax.jit(plainly)(jax.random.key(3))
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        # The arithmetic of a sampler such as gamma's rounds as XLA happens to fuse it.
        rtol = 1e-5 if sample is unusual and theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=rtol, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["sample", "sample_block"])
def test_a_poisson_sampler_runs_when_the_default_keys_are_rbg(way):
    def sample(key, shape=()):
        return jax.random.poisson(key, 3.0, shape).astype(float)

    with jax.default_prng_impl("rbg"):
        problem = op.Problem(
            loss=lambda w, x: (w - x) ** 2 / 2, init=0.0, samples=2**14, **{way: sample}
        )
        options = {"steps": 100, "runs": 128, "key": jax.random.key(0), "forecast": True}
        result = op.study(problem, op.sgd(op.gains.inverse_time()), **options)["method"]
    assert result.forecast is not None, result.no_forecast_because
    assert abs(result.measured - 3) < 5 * result.stderr
