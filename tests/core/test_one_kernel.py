import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onepass_jax.core.one_kernel import in_one_kernel

TABLE = np.linspace(0, 1, 50_000, dtype=np.float32)
STEPS = {  # each with whether it fits
    "arithmetic": (lambda xp, x: x * xp.tanh(x).mean(axis=0) + xp.exp(-xp.abs(x)), True),
    "a large constant": (lambda xp, x: x + xp.asarray(TABLE)[(x > 0).sum(axis=0) * 999], True),
    "a sum so far": (lambda xp, x: xp.cumsum(x, axis=0) / 9, True),
    "NaN": (lambda xp, x: xp.maximum(xp.sqrt(x), 0.5), True),
    "a sort": (lambda xp, x: xp.sort(x, axis=0)[::-1] * 0.9, False),
    "a large array": (lambda xp, x: (x[..., None] * xp.ones(100, "f")).max(axis=-1), False),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_loop_gives_numpys_numbers(name):
    step, fits = STEPS[name]
    expected = x = np.random.default_rng(0).normal(size=(10, 128)).astype(np.float32)
    with np.errstate(invalid="ignore"):
        for _ in range(3):
            expected = step(np, expected)

    def loop(x, turns):
        return jax.lax.fori_loop(0, turns, lambda _, x: step(jnp, x), x)

    program = jax.jit(lambda *arguments: in_one_kernel(loop, *arguments))
    np.testing.assert_allclose(program(x, 3), expected, rtol=1e-4, atol=1e-5)
    applies = jax.default_backend() == "cpu" and jax.__version_info__[:2] == (0, 10)
    assert ("small_call" in program.lower(x, 3).as_text()) == (fits and applies)
