"""The numerical parts of a network's model, against dense NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onepass_jax.problems.models.network.lanczos import BlockLanczos
from onepass_jax.problems.models.network.passes import Sample


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 5), st.integers(0, 1000))
def test_lanczos_gives_functions_of_a_matrix_of_any_rank(size, rank, width, seed):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(size, rank)) / np.arange(1, rank + 1)
    matrix, start = factor @ factor.T, rng.normal(size=(width, size))
    lanczos = BlockLanczos(lambda block: block @ matrix, np.vstack([start, 2 * start[:1]]))
    for _ in range(40):
        lanczos.step()
    values, vectors, _ = lanczos.ritz_pairs(40)
    modes = lanczos.combined(vectors.T)
    exact, directions = np.linalg.eigh(matrix)
    expected = start @ directions * np.exp(-exact) @ directions.T
    np.testing.assert_allclose(start @ modes.T * np.exp(-values) @ modes, expected, atol=2e-3)


def test_a_sample_by_importance_has_its_size_and_no_bias():
    rng = np.random.default_rng(0)
    importance, values = rng.pareto(1.0, 500) + 0.1, rng.uniform(size=500)
    samples = [Sample.of(importance, 50, rng) for _ in range(400)]
    means = [values[rows] @ weights for rows, weights in samples]
    assert {len(np.unique(rows)) for rows, _ in samples} == {50}
    assert all(importance.argmax() in rows for rows, _ in samples)
    assert np.mean(means) == pytest.approx(values.mean(), abs=4.5 * np.std(means) / 20)
