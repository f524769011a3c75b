import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

import onepass_jax as op

RNG = np.random.default_rng(0)
X = RNG.integers(-40, 40, (3000, 4)) / 16
Y = np.where(RNG.logistic(size=len(X)) < X @ [1, -1, 0.5, 0], 1.0, -1.0)
SMALL = 0.05  # MiB: under half of these rows
ASGD = {"method": "asgd", "l2": 1e-3}


def write(path, X, y):
    frame = pd.DataFrame(X, columns=[*"abcd"]).assign(y=y)
    writers = {
        ".svm": lambda: dump_svmlight_file(X, y, str(path), zero_based=False),
        ".csv": lambda: frame.to_csv(path),
        ".gz": lambda: frame.to_csv(path),
        ".parquet": lambda: frame.to_parquet(path, row_group_size=100),
        ".npy": lambda: np.save(path, frame.to_numpy()),
        ".npz": lambda: np.savez(path, X=X, y=y),
    }
    writers[path.suffix]()
    return path


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".svm", ".csv", ".gz", ".parquet", ".npy", ".npz"])
def test_storage_changes_no_result(tmp_path, suffix):
    path = write(tmp_path / f"rows{suffix}", X, Y)
    expected = op.fit(X, Y, **ASGD, epochs=2, test=(X, Y))
    whole = op.fit(path, **ASGD, epochs=2, test=path)
    np.testing.assert_allclose(whole.coef, expected.coef, rtol=1e-9)
    assert whole.history[-1].test_loss == pytest.approx(expected.history[-1].test_loss)
    np.testing.assert_allclose(expected.decision_function(path), expected.decision_function(X))

    stream = op.data.Stream(path, memory=2 * SMALL)
    streamed = op.fit(stream, **ASGD, epochs=2, shuffle=False, test=stream)
    expected = op.fit(X, Y, **ASGD, epochs=2, shuffle=False)
    np.testing.assert_allclose(streamed.coef, expected.coef, rtol=1e-9)
    assert streamed.history[-1].test_loss == pytest.approx(expected.evaluate(X, Y).loss)


@pytest.mark.parametrize("method", ["auto", "asgd", "batch"])
def test_a_large_sorted_file_is_learned_as_well_as_a_shuffled_one(tmp_path, method):
    order = np.argsort(np.tile(Y, 4)) % len(Y)
    path = write(tmp_path / "sorted.svm", X[order], Y[order])
    first, again = (op.fit(op.data.Stream(path, memory=0.3), method=method) for _ in range(2))
    np.testing.assert_array_equal(first.coef, again.coef)
    assert first.examples == len(order)
    assert first.evaluate(X, Y).cost < 1.01 * op.fit(X, Y, method="batch").evaluate(X, Y).cost


@pytest.mark.filterwarnings("ignore:SGD is probably far")
def test_a_large_sorted_archive_gets_advice(tmp_path):
    path = write(tmp_path / "sorted.gz", X[np.argsort(Y)], np.sort(Y))
    with pytest.raises(op.InputError, match=r"one label.*looks sorted.*shuffle"):
        op.fit(op.data.Stream(path, memory=SMALL / 2), **ASGD)
    with pytest.warns(op.OnePassWarning, match="looks sorted"):
        op.fit(op.data.Stream(path, memory=SMALL / 2), **ASGD, classes=[-1, 1])


def test_a_bad_target_is_named_by_its_line(tmp_path):
    path = write(tmp_path / "late.gz", X, np.append(Y[:-1], 7))
    with pytest.raises(op.InputError, match=r"line 3001: the target is 7.0.* classes="):
        op.fit(op.data.Stream(path, memory=SMALL), **ASGD)
    with pytest.raises(op.InputError, match=r"late.gz, line 3001: the target is 7.0"):
        op.fit(X, Y, **ASGD, test=path)
    (tmp_path / "counts.csv").write_text("x,y\n1,2\n,3\n2,-1\n")
    with pytest.raises(op.InputError, match=r"line 4: the target is -1.0.* negative"):
        op.fit(tmp_path / "counts.csv", loss="poisson")


@pytest.mark.filterwarnings("ignore:SGD is probably far")
def test_a_test_file_has_the_categories_that_training_met_late(tmp_path):
    train, test = tmp_path / "train.gz", tmp_path / "test.csv"
    train.write_bytes(gzip.compress(b"kind,y\n" + b"m,0\nz,1\n" * 2000 + b"a,5\n" * 2000))
    test.write_text("kind,y\na,5\n")
    stream = op.data.Stream(train, memory=SMALL)
    model = op.fit(stream, loss="squared", method="sgd", shuffle=False, test=test)
    assert model.feature_names == ["kind=z", "kind=a"]
    assert model.history[-1].test_loss < 1e-3


def test_going_on_with_another_file(tmp_path):
    first, second = write(tmp_path / "1.csv", X[:1700], Y[:1700]), tmp_path / "2.csv"
    pd.read_csv(write(second, X[1700:], Y[1700:])).iloc[:, ::-1].to_csv(second, index=False)
    op.fit(first, **ASGD, shuffle=False).save(tmp_path / "model")
    model = op.LinearModel.load(tmp_path / "model").partial_fit(second)
    np.testing.assert_allclose(model.coef, op.fit(X, Y, **ASGD, shuffle=False).coef, rtol=1e-9)


def test_a_data_set_brings_its_names_and_scaling(tmp_path):
    path = write(tmp_path / "rows.csv", 100 * X + 7, Y)
    data = op.data.read(path, scale="standard")
    model = op.fit(data, **ASGD, test=data)
    assert model.feature_names == [*"abcd"]
    np.testing.assert_allclose(model.decision_function(path), model.decision_function(data.X))
    np.testing.assert_allclose(
        model.decision_function(pd.read_csv(path)), model.decision_function(path)
    )


def test_arguments_that_do_not_go_with_a_file(tmp_path):
    with pytest.raises(op.InputError, match="holds its own targets"):
        op.fit(write(tmp_path / "rows.csv", X, Y), "y")
    with pytest.raises(op.InputError, match="target names a column of a file"):
        op.fit(X, Y, target="y")


def test_a_stored_model_of_a_table_still_reads_files(tmp_path):
    """The fixture is least squares on rent = 100 + 10·area + 50 in Paris, with scaled areas."""
    model = op.LinearModel.load(Path(__file__).with_name("table_model_v1.npz"))
    (tmp_path / "new.csv").write_text("City;Area\nParis;12,5\nLyon;40\n")
    np.testing.assert_allclose(model.predict(tmp_path / "new.csv"), [275, 500])
