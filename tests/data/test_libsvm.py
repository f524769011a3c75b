import bz2
import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_svmlight_file

import onepass_jax as op
from onepass_jax.data.readers import lines

CLEAN = "1 1:0.5 3:2\n-1 2:-0.001\n1\n"
MATRIX = [[0.5, 0, 2], [0, -0.001, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "# made by hand, café\n1 1:0.5 3:2 # one\n-1 2:-0.001#two: 7:7\n1 #\n",
        "1 qid:7 1:0.5 3:2\n-1 qid:7 2:-0.001\n1 qid:8\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\t"),
        "\n\n  1  1:0.5 3:2  \n \t\n-1 2:-0.001\n1\n\n",
        CLEAN[:-1],
        "1 3:2 1:0.5\n-1 2:-0.001\n1\n",
        "+1.0 1:5E-1 3:+.2e+1\n-1.0 2:-1e-3\n1.\n",
        "1 0:0.5 2:2\n-1 1:-0.001\n1\n",
    ],
)
def test_files_as_people_save_them(saved, content):
    X, y = op.data.read(saved(content))
    assert X.toarray().tolist() == MATRIX
    assert y.tolist() == [1, -1, 1]
    assert X.has_canonical_format


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("spam 1:2", "the label 'spam'"),
        ("1,2 1:2", "the label '1,2'"),
        ("3:1 4:1", "the label is missing"),
        ("1 7", "'7' is not index:value"),
        ("1 -3:1", "'-3:1' is not index:value"),
        ("1 2.5:1", "'2.5:1' is not index:value"),
        ("1 2:", "the value in '2:'"),
        ("1 2:0,5", "the value in '2:0,5'"),
        ("1 2:nan", "the value in '2:nan'"),
        ("1 2:1e", "the value in '2:1e'"),
        ("1 2:1e999", "1e999 is too large"),
        ("1 2:1 5:1 2:3", "the index 2 occurs twice"),
        ("1 100000001:1", "the index in .* limit of 100,000,000"),
        (f"1 {2**64 + 5}:1", "the index in .* limit of 100,000,000"),
    ],
)
def test_a_malformed_line_is_named(saved, line, message):
    with pytest.raises(op.InputError, match=f"bad.svm, line 4: {message}"):
        op.data.read(saved(f"1 1:1\n# note\n\n{line}\n-1 2:1\n", "bad.svm"))


@pytest.mark.parametrize("compress", [bytes, bz2.compress])
def test_line_numbers_hold_deep_in_a_shuffled_stream(saved, compress):
    path = saved(compress(b"1 1:1\n-1 2:1\n" * 1500 + b"1 oops\n" + b"1 1:1\n" * 700))
    with pytest.raises(op.InputError, match="line 3001: 'oops'"):
        list(op.data.Stream(path, memory=0.01).shuffled(0))


def test_an_endless_line_is_refused(saved, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 2**20)
    with pytest.raises(op.InputError, match=r"line 2: .* limit of 1 MiB"):
        op.data.read_libsvm(saved("1 1:1\n1" + " 1:1" * 2**19))


@pytest.mark.parametrize("content", ["", "\n \n", "# only this\n", bytes(range(256)) * 4])
@pytest.mark.parametrize("read", [op.data.read, op.data.read_libsvm])
def test_an_empty_or_binary_file(saved, read, content):
    with pytest.raises(op.InputError, match=r"file, line 1: .*(empty|no rows|binary)"):
        read(saved(content))


def test_a_test_file_never_shifts(saved):
    train = op.data.read(saved("1 0:1 2:3\n-1 1:1\n"))
    X, _ = op.data.read(saved("1 1:5 9:1\n"), schema=train.schema)
    assert X.toarray().tolist() == [[0, 5, 0]]
    X, _ = op.data.read_libsvm(saved("1 1:5\n"), n_features=3, index_base=0)
    assert X.toarray().tolist() == [[0, 5, 0]]

    train = op.data.read(saved("1 1:1 2:3\n"))
    with pytest.warns(op.OnePassWarning, match="ignored 1 values with the index 0"):
        X, _ = op.data.read(saved("1 0:7 1:5\n"), schema=train.schema)
    assert X.toarray().tolist() == [[5, 0]]


def test_training_refuses_an_index_0_that_comes_after_the_base_was_settled(saved):
    path = saved(bz2.compress(b"1 1:1\n-1 2:1\n" * 30_000 + b"1 0:7\n"))
    with pytest.raises(op.InputError, match="Train with the index base 0"):
        op.fit(path, memory=0.25)
    assert op.fit(op.data.Stream(path, memory=0.25, index_base=0)).coef[0] > 0
    with pytest.raises(op.InputError, match="Train with the index base 0"):
        op.fit(saved("1 1:1\n-1 2:1\n")).partial_fit(saved("1 0:7\n"))


@pytest.mark.parametrize("name", ["a9a/a9a.t.bz2", "rcv1_sample/test.svm.bz2"])
def test_real_files_equal_scikit_learn(data_dir, name):
    X, y = op.data.read_libsvm(data_dir / name)
    content = io.BytesIO(bz2.decompress((data_dir / name).read_bytes()))
    expected, labels = load_svmlight_file(content)
    assert X.shape == expected.shape
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(X, part), getattr(expected, part))
    np.testing.assert_array_equal(y, labels)


NUMBERS = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
    st.builds(
        "{}{}.{}{}".format,
        st.sampled_from(["", "+", "-", "00"]),
        st.integers(0, 10**22),
        st.text("0123456789", max_size=22),
        st.just("") | st.integers(-30, 30).map("e{}".format),
    ),
)


@given(st.lists(st.tuples(NUMBERS, st.dictionaries(st.integers(1, 30), NUMBERS)), min_size=1))
def test_every_number_is_rounded_as_python_rounds_it(saved, rows):
    text = "".join(
        " ".join([label, *(f"{index}:{value}" for index, value in row.items())]) + "\n"
        for label, row in rows
    )
    X, y = op.data.read_libsvm(saved(text), n_features=30)
    assert y.tolist() == [float(label) for label, _ in rows]
    expected = [[float(row.get(index, 0)) for index in range(1, 31)] for _, row in rows]
    assert X.toarray().tolist() == expected


def plain_parse(text):
    """The format in plain Python: (label, {index: value}) rows, or ValueError."""
    rows = []
    for tokens in filter(None, (line.partition("#")[0].split() for line in text.split("\n"))):
        pairs = [token.split(":") for token in tokens[1:] if not token.startswith("qid:")]
        row = {int(index): float(value) for index, value in pairs if index.isdigit()}
        finite = all(map(math.isfinite, [float(tokens[0]), *row.values()]))
        if len(row) != len(pairs) or not finite or max(row, default=0) > 10**8:
            raise ValueError
        rows.append((float(tokens[0]), row))
    if not rows:
        raise ValueError
    return rows


FRAGMENTS = ["1", "0", "25", " ", " ", "\t", "\n1 ", "\n", ":", " 3:", " 7:1", "#", "qid:", *"-+.e"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map(lambda parts: "1" + "".join(parts)))
def test_fuzzed_text_is_read_or_refused_as_plain_python_does(saved, text):
    try:
        expected = plain_parse(text)
    except ValueError:
        with pytest.raises(op.InputError, match="line"):
            op.data.read_libsvm(saved(text))
    else:
        X, y = op.data.read_libsvm(saved(text), index_base=0)
        spans = map(slice, X.indptr, X.indptr[1:])
        rows = [dict(zip(X.indices[span], X.data[span], strict=True)) for span in spans]
        assert list(zip(y, rows, strict=True)) == expected
