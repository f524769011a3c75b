"""An iterable's chunks are mixed within `memory`, so their order does not harm a fit."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.linear.inputs import buffering
from onepass_jax.linear.inputs.side import Side
from onepass_jax.linear.inputs.sources import as_source

TRUTH = np.array([1, -1, 0.5, 0, 0])


def sorted_by_label(rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 5))
    y = rng.logistic(size=rows) < X @ TRUTH
    return X[np.argsort(y)], np.sort(y)


def in_one_array(X, y, length=1000):
    """Each chunk overwrites the last, as a reader with its own buffer does."""
    block, targets = np.empty((length, X.shape[1])), np.empty(length, y.dtype)
    for start in range(0, len(y), length):
        block[:], targets[:] = X[start : start + length], y[start : start + length]
        yield block, targets


def test_sorted_chunks_give_the_model_of_the_arrays():
    X, y = sorted_by_label(50_000)
    model, whole = op.fit(in_one_array(X, y)), op.fit(X, y)
    np.testing.assert_allclose(model.coef, whole.coef, rtol=1e-9)
    np.testing.assert_allclose(model.coef, TRUTH, atol=5 * 0.012)  # that is the standard error
    model.partial_fit(in_one_array(X, y))
    np.testing.assert_allclose(model.coef, whole.partial_fit(X, y).coef, rtol=1e-9)


@pytest.mark.filterwarnings("ignore:.*(order|optimum)")
def test_sorted_chunks_past_the_buffer_are_told_of():
    X, y = sorted_by_label(20_000)
    with pytest.raises(op.InputError, match="only one class"):
        op.fit(in_one_array(X, y), memory=0.1)
    with pytest.warns(op.OnePassWarning, match="0.1 MiB are too few"):
        op.fit(in_one_array(X, y), classes=[False, True], memory=0.1)


def test_past_the_buffer_a_rare_class_is_found_and_a_bad_row_is_named():
    X, y = np.random.default_rng(0).normal(size=(20_000, 5)), np.arange(20_000) % 2
    y[7] = 2
    assert op.fit(in_one_array(X, y), method="sgd", memory=0.5).classes.tolist() == [0, 1, 2]
    with pytest.raises(op.InputError, match="y is 2 in row 7,"):
        op.fit(in_one_array(X, y), method="sgd", memory=0.5, classes=[0, 1])
    with pytest.raises(op.InputError, match="y is 'a' in row 20000,"):
        op.fit([(X, y), (X[:1], ["a"])], method="sgd")
    X[12_345, 3] = np.nan
    with pytest.raises(op.InputError, match="NaN in row 12345, column 3"):
        op.fit(in_one_array(X, y), method="sgd", memory=0.5)


@pytest.mark.slow
def test_memory_stays_near_that_of_the_buffer():
    X, y = np.random.default_rng(0).normal(size=(5000, 50)), np.arange(5000) % 2
    op.fit(X, y, method="sgd")  # compiling allocates too
    tracemalloc.start()
    op.fit(((X, y) for _ in range(100)), method="sgd", memory=16)  # 200 MB
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 16 * 2**20


CHUNK = st.tuples(st.integers(0, 400), st.integers(1, 4), st.booleans(), st.booleans())


@pytest.mark.filterwarnings("ignore:The chunks look sorted")
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(CHUNK, min_size=1, max_size=6), st.sampled_from([0.001, 0.02, 1]))
def test_every_row_comes_once_with_its_own_columns(shapes, memory):
    chunks, expected = [], []
    for rows, width, is_sparse, is_weighted in shapes:
        y = len(expected) + np.arange(rows)
        X, weights = y[:, None] * np.ones(width), y + 2.0 if is_weighted else None
        chunks.append((sp.csr_array(X) if is_sparse else X, y, weights, -y, 3 * y))
        expected += [(at, at * width, at + 2 if is_weighted else 1, -at, 3 * at, at) for at in y]
    found = []
    for x in buffering.buffered(as_source(chunks, None, Side()), 0, memory).to_learn(0):
        weights = np.ones(len(x.y)) if x.weights is None else x.weights
        found += zip(x.y, x.X.sum(axis=1), weights, x.offset, x.groups, x.first_row, strict=True)
    assert sorted(found) == expected
