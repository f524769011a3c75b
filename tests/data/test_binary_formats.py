import contextlib
import gzip
import io
import struct
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op

X = np.random.default_rng(0).integers(0, 256, (300, 6)).astype(float)
Y = np.arange(300) % 3
TABLE = np.column_stack([X, Y])


def written(write, *arguments, **options):
    buffer = io.BytesIO()
    write(buffer, *arguments, **options)
    return buffer.getvalue()


def idx(array):
    shape = struct.pack(f">{array.ndim}I", *array.shape)
    return bytes([0, 0, 8, array.ndim]) + shape + array.astype(np.uint8).tobytes()


FILES = {
    "npy": written(np.save, TABLE),
    "npy by columns": written(np.save, np.asfortranarray(TABLE)),
    "npy of big-endian integers": written(np.save, TABLE.astype(">i4")),
    "npz": written(np.savez, X=X, y=Y),
    "npz compressed, by columns": written(np.savez_compressed, data=np.asfortranarray(X), target=Y),
    "npz of one table": written(np.savez, TABLE),
    "idx": idx(TABLE),
    "parquet": written(pd.DataFrame(TABLE, columns=[*"abcdefg"]).to_parquet, row_group_size=50),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("name", FILES)
def test_whole_in_chunks_and_shuffled(saved, name, compress):
    path = saved(compress(FILES[name]))
    np.testing.assert_array_equal(np.column_stack(tuple(op.data.read(path))), TABLE)
    stream = op.data.Stream(path, memory=0.005)
    np.testing.assert_array_equal(np.vstack([np.column_stack(chunk) for chunk in stream]), TABLE)
    shuffled = np.vstack([np.column_stack(chunk) for chunk in stream.shuffled(1)])
    assert sorted(shuffled.tolist()) == sorted(TABLE.tolist()) != shuffled.tolist()


def test_labels_from_a_file_beside_or_named(saved):
    saved(idx(Y), "a-labels-idx1-ubyte")
    labels = saved(written(np.save, Y), "y_train.npy")
    for data in (
        op.data.read(saved(idx(X.reshape(-1, 2, 3)), "a-images-idx3-ubyte")),
        op.data.read(saved(written(np.save, X), "X_train.npy")),
        op.data.read(saved(written(np.save, X), "features.npy"), target=str(labels)),
    ):
        assert (data.X.tolist(), data.y.tolist()) == (X.tolist(), Y.tolist())
    sparse = saved(written(scipy.sparse.save_npz, scipy.sparse.csc_array(X)))
    assert op.data.read(sparse, target=str(labels)).X.toarray().tolist() == X.tolist()


def test_text_labels_in_an_archive(saved):
    path = saved(written(np.savez, X=X[:2], kind=["cat", "dog"]))
    train = op.data.read(path, target="kind")
    assert train.y.tolist() == op.data.read(path, schema=train.schema).y.tolist() == ["cat", "dog"]


def test_real_mnist(data_dir):
    path = data_dir / "mnist/t10k-images-idx3-ubyte.gz"
    pixels, digits = op.data.read(path)
    expected = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16)
    np.testing.assert_array_equal(pixels, expected.reshape(10_000, 784))
    assert digits[:5].tolist() == [7, 2, 1, 0, 4]


def test_parquet_types_and_row_names_match_csv(saved):
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None, 3], "Int64"),
            "colour": pd.Categorical(["red", "blue", "green"]),
            "flag": [True, False, False],
            "y": ["a", "b", "c"],
        },
        index=[10, 30, 20],
    )
    with pytest.warns(op.OnePassWarning, match="1 in 'count'"):
        table, text = (op.data.read(saved(c)) for c in (frame.to_parquet(), frame.to_csv()))
    assert table.feature_names == text.feature_names == ["count", "colour=red", "flag=true"]
    assert table.X.tolist() == text.X.tolist() == [[1, 1, 1], [3, 0, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILES["npy"][:-9], "truncated"),
        (FILES["npz"][:-90], "truncated"),
        (FILES["parquet"][:-90], "truncated"),
        (written(np.save, np.array([[{}, 1]], object)), "pickled"),
        (written(np.save, np.array([["a", "b"]])), "must be plain numbers"),
        (written(np.save, [[1.0, 0], [np.inf, 1]]), "row 2: the value of 'column 0' is infinite"),
        (written(np.savez, X=X, y=Y[:5]), r"300 rows, but its labels have the shape \(5,\)"),
        (written(np.savez, p=X, q=Y), "holds p.npy, q.npy"),
        (idx(X.reshape(-1, 2, 3)), "has no labels"),
        (bytes([0, 0, 8, 2]) + struct.pack(">2I", 2**32 - 1, 3), "truncated"),
        (bytes([0, 0, 8, 2]) + struct.pack(">2I", 3, 10**7), "the limit is 1,000,000"),
        (pd.DataFrame({"a": [[1]], "y": [1]}).to_parquet(), "the column 'a' holds list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(saved, content, message):
    with pytest.raises(op.InputError, match=f"bad.*{message}"):
        op.data.read(saved(content, "bad"))


@settings(max_examples=150)
@given(
    name=st.sampled_from(list(FILES)),
    changes=st.dictionaries(st.integers(-300, 200), st.integers(0, 255), min_size=1, max_size=3),
)
def test_damaged_bytes_give_finite_features_or_a_message(saved, name, changes):
    damaged = bytearray(FILES[name])
    for position, byte in changes.items():
        damaged[position] = byte
    with contextlib.suppress(op.InputError), warnings.catch_warnings(action="ignore"):
        features, targets = op.data.read(saved(bytes(damaged)))
        assert len(features) == len(targets)
        assert np.isfinite(features).all()
