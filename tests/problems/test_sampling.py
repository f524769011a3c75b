import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from onepass_jax.problems.sampling import normal, threefry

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
