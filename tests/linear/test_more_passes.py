"""Unless `epochs` is given, a fit that is far from the optimum reads the rows again."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import onepass_jax as op


def long_rows(rows=25_000, entries=60, features=8000):
    rng = np.random.default_rng(0)
    places = np.arange(rows).repeat(entries), rng.integers(features, size=rows * entries)
    X = scipy.sparse.csr_array((rng.normal(size=rows * entries), places), shape=(rows, features))
    return X, X @ rng.normal(size=features) + 0.37 * rng.normal(size=rows)


@pytest.mark.parametrize("l2", [None, 1e-6])
def test_least_squares_on_long_sparse_rows_goes_on_to_the_optimum(l2):
    X, y = long_rows(30_000)
    best = scipy.sparse.linalg.lsqr(X[:25_000], y[:25_000])[0]
    model = op.fit(X[:25_000], y[:25_000], loss="squared", l2=l2)
    errors = model.predict(X[25_000:]) - y[25_000:], X[25_000:] @ best - y[25_000:]
    assert np.mean(errors[0] ** 2) < 1.05 * np.mean(errors[1] ** 2)
    assert 1 < model.passes < 30
    assert f"passes={model.passes}" in repr(model)


class Rereadable:
    """It looks so, but each pass takes the next of these lists of chunks."""

    def __init__(self, *passes):
        self._passes = iter(passes)

    def __iter__(self):
        return iter(next(self._passes, []))


def test_rows_that_cannot_be_read_again_get_one_pass_and_a_warning():
    X, y = long_rows(3000)
    for given, options in [
        ([(X, y)], {"epochs": 1}),
        (iter([(X, y)]), {}),
        (Rereadable([(X, y)]), {}),
        (Rereadable([(X, y)], [(X, -y)], [(X, -y)]), {}),
    ]:
        with pytest.warns(op.OnePassWarning, match="One pass is probably not enough"):
            assert op.fit(given, loss="squared", **options).passes == 1


def test_a_checkpoint_in_a_later_pass_resumes(tmp_path):
    X, y = long_rows(3000)
    whole = op.fit([(X, y)], loss="squared", checkpoint=tmp_path / "state", checkpoint_seconds=0)
    again = op.fit([(X, y)], loss="squared", checkpoint=tmp_path / "state")
    assert again.passes == whole.passes > 2
    np.testing.assert_array_equal(again.coef, whole.coef)
