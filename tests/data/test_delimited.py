import contextlib
import csv
import dataclasses
import io
import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.data import schema
from onepass_jax.data.schema import Schema

HEADER = "age,income,city,Has Bought\n"
BODY = "34,5200.5,Zürich,yes\n51,61000,Paris,no\n27,-0.125,São Paulo,no\n45,39000.25,Paris,yes\n"
CLEAN = HEADER + BODY
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FEATURES = [[34, 5200.5, 0, 1], [51, 61000, 0, 0], [27, -0.125, 1, 0], [45, 39000.25, 0, 0]]
LABELS = ["yes", "no", "no", "yes"]


def numbered(text, corner):
    lines = text.splitlines(keepends=True)
    return corner + lines[0] + "".join(f"{at},{line}" for at, line in enumerate(lines[1:]))


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "byte-order mark": "\ufeff" + CLEAN,
    "old mac": CLEAN.replace("\n", "\r"),
    "doubled carriage returns": CLEAN.replace("\n", "\r\r\n"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "quotes": '"' + CLEAN[:-1].replace(",", '","').replace("\n", '"\n"') + '"',
    "spaces and quotes": CLEAN.replace(",", ", ").replace("Paris", '"Paris"'),
    "quoted decimal commas": HEADER + '34,"5200,5",Zürich,yes\n51,61000,Paris,no\n'
    '27,"-0,125",São Paulo,no\n45,"39000,25",Paris,yes\n',
    "title": "Customers, by city\nExported on 3 May\n\n" + CLEAN,
    "padded title": "sep=;\nCustomers;;;\n;;;\n" + EUROPEAN,
    "blank lines and padding": CLEAN.replace("no\n", "no\n\n  \n") + ",,,\n,,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter on rows only": HEADER + BODY.replace("\n", ",\n"),
    "pandas row names": numbered(CLEAN, ","),
    "pandas row names, twice saved": numbered(CLEAN, "Unnamed: 0,"),
    "R row names": numbered(CLEAN, '"",'),
    "R row names with no corner": numbered(CLEAN, ""),
    "labels in mixed case": CLEAN.replace("Paris,yes", "Paris, YES"),
    "no header": BODY,
    "title and no header": "Customers\n" + BODY,
}


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them(saved, name):
    X, y = op.data.read(saved(SAVED[name]))
    assert (X.tolist(), y.tolist()) == (FEATURES, LABELS)


def test_training_skips_a_row_of_empty_cells(saved):
    X, y = op.data.read(saved(CLEAN.replace("no\n", "no\n,,,\n")))
    assert (X.tolist(), y.tolist()) == (FEATURES, LABELS)


@pytest.mark.filterwarnings("ignore:.*empty rows")
@pytest.mark.parametrize("name", SAVED)
def test_they_are_read_alike_for_prediction(saved, name):
    train = op.data.read(saved(CLEAN))
    X, y = op.data.read(saved(SAVED[name]), schema=train.schema, labelled=False)
    assert (X.tolist(), y) == (FEATURES, None)


@pytest.mark.parametrize("target", ["AGE", " age ", 0, "0", -4])
def test_the_target_by_name_or_number(saved, target):
    data = op.data.read(saved(CLEAN), target=target)
    assert data.y.tolist() == [34, 51, 27, 45]
    assert data.feature_names == ["income", "city=São Paulo", "city=Zürich", "Has Bought=yes"]


@pytest.mark.parametrize("text", ["1.5,a;b,0\n2.5,c;d,1\n", "1,5;a;0\n2,5;c;1\n"])
def test_a_cell_may_hold_another_delimiter_in_every_row(saved, text):
    assert op.data.read(saved(text)).X.tolist() == [[1.5, 0], [2.5, 1]]


def test_the_default_target_is_one_named_so_or_the_last(saved):
    assert op.data.read(saved("Label,a,b\n1,2,3\n")).y.tolist() == [1]
    assert op.data.read(saved("a,b,c\n1,2,3\n")).y.tolist() == [3]
    assert op.data.read(saved("y,x1,x2\n1,2,3\n")).y.tolist() == [1]
    assert op.data.read(saved("y,x,label\n1,2,3\n")).y.tolist() == [3]
    assert op.data.read(saved("x,y,height\n1,2,3\n")).y.tolist() == [3]  # coordinates


def test_a_file_with_no_labels_keeps_its_last_column(saved):
    for text, X in {"a,b,c": [1, 2, 3], "a,label,c": [1, 3], "a,x,y": [1, 2, 3]}.items():
        data = op.data.read(saved(f"{text}\n1,2,3\n"), labelled=False)
        assert (data.X.tolist(), data.y) == ([X], None)
    assert op.data.read(saved("a\n1\n2\n"), labelled=False).X.tolist() == [[1], [2]]
    assert op.data.read(saved("a,b\n1,2\n"), labelled=False, target="a").X.tolist() == [[2]]


def test_what_numpy_and_pandas_write(saved):
    table = np.random.default_rng(0).normal(size=(6, 4))
    path = saved("")
    for write in (
        lambda: np.savetxt(path, table),
        lambda: np.savetxt(path, table, fmt="%28.18e", header="a b c d"),
        lambda: np.savetxt(path, table, delimiter=",", header="a,b,c,d"),
        lambda: pd.DataFrame(table).to_csv(path),
        lambda: pd.DataFrame(table).to_csv(path, index=False, sep=";", decimal=","),
    ):
        write()
        np.testing.assert_array_equal(np.column_stack(tuple(op.data.read(path))), table)


def test_columns_may_come_in_another_order_with_others_or_without_the_target(saved):
    stored = json.dumps(dataclasses.asdict(op.data.read(saved(CLEAN)).schema))
    options = {"schema": Schema(**json.loads(stored)), "labelled": False}
    for text in ("note,CITY,Income,age\nhello,Zürich,7,30\n", "30,7,Zürich\n", "30,7,Zürich,?\n"):
        assert op.data.read(saved(text), **options).X.tolist() == [[30, 7, 0, 1]]
    with pytest.raises(op.InputError, match=r"no column 'income'.* Is it 'incom'"):
        op.data.read(saved("age,incom,city\n1,2,Paris\n"), **options)
    with pytest.warns(op.OnePassWarning, match="training did not have .1 in 'city'"):
        assert op.data.read(saved("30,7,Oslo\n"), **options).X.tolist() == [[30, 7, 0.25, 0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("61000", "unknown"), "line 3: 'unknown' in the numeric column 'income'"),
        (CLEAN.replace("61000", '"61,000"'), "line 3: '61,000'.* no thousands separator"),
        (EUROPEAN.replace("61000", "61.000"), "line 3: '61.000'.* decimal comma"),
        ('a,b\n"1,200",1\n"3,400",0\n', "line 2: '1,200'.* no thousands separator"),
        ("a,b\n$12,1\n$15,0\n", r"line 2: '\$12'.* unit"),
        (CLEAN.replace("61000", "inf"), "line 3: the value of 'income' is infinite"),
        (CLEAN.replace("\n27,", "\n\n,,,\n"), "line 6: the row has 3 cells"),
        ('a,b,c\n1,"two\nlines",0\n2,x,1\nthree,x,1\n', "line 5: 'three'"),
        (CLEAN.replace("São", '"São'), "line 4: a quote is opened and not closed"),
        (BODY.replace("5200.5", "high"), "line 1: this may be a header"),
        (CLEAN.replace("income", "age"), "columns 0 and 1 of the header are both named 'age'"),
        ("a,b\n" + BODY, "line 1: the header has 2 names"),
        (HEADER, "no rows of data"),
        ("a\n1\n2\n", "no column for a feature"),
        ("a,b,c\n1,,0\n2,,1\n", "every row has a missing cell .2 in 'b'"),
        ("a,b\n1,no\n2," + "o" * 300, "line 3: the label .* limit of 200"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(saved, text, message):
    with pytest.raises(op.InputError, match=f"bad.csv.*{message}"):
        op.data.read(saved(text, "bad.csv"))


def test_options_settle_what_is_ambiguous(saved):
    path = saved("id,2019,2020,rooms\n7,1,2,3\n8,3,4,5+\n9,5,6,3\n")
    data = op.data.read(path, header=True, ignore="id", categorical=["rooms"], target="2020")
    assert data.feature_names == ["2019", "rooms=5+"]
    assert (data.X.tolist(), data.y.tolist()) == ([[1, 0], [3, 1], [5, 0]], [2, 4, 6])


GAPS = "x,kind,y\n1,b,1\nNA,a,2\n5,,3\n6,b,\n3,b,5\n"


def test_missing_cells_are_dropped_imputed_or_refused(saved):
    with pytest.warns(op.OnePassWarning, match="left out 3 of 5 rows"):
        assert op.data.read(saved(GAPS)).y.tolist() == [1, 5]
    with pytest.warns(op.OnePassWarning) as caught:
        X, y = op.data.read(saved(GAPS), missing="impute")
    assert (X.tolist(), y.tolist()) == ([[1, 1], [3, 0], [5, 1], [3, 1]], [1, 2, 3, 5])
    assert "filled missing cells in 2 of 5 rows" in str(caught[1].message)
    with pytest.raises(op.InputError, match="line 3: the cell in 'x' is missing"):
        op.data.read(saved(GAPS), missing="error")


def test_scaling_is_that_of_the_training_file(saved):
    train = op.data.read(saved("a,b,c,y\n1,5,p,0\n5,5,q,1\n"), scale="standard")
    assert train.X.tolist() == [[-1, 0, 0], [1, 0, 1]]
    assert op.data.read(saved("9,6,q,1\n"), schema=train.schema).X.tolist() == [[3, 1, 1]]
    for text in ("3,4,1\n0,0,0\n", "1 1:3 2:4\n0\n"):
        X = op.data.read(saved(text), scale="unit").X
        np.testing.assert_allclose(X @ np.eye(2), [[0.6, 0.8], [0, 0]])


def test_many_categories_are_sparse_then_warned_of_then_refused(saved, monkeypatch):
    path = saved("x,name,y\n" + "".join(f"{at},n{at:03},{at % 2}\n" for at in range(100)))
    with pytest.warns(op.OnePassWarning, match="'name' has 100 categories in 100 rows"):
        X = op.data.read(path).X
    expected = np.column_stack([np.arange(100), np.eye(100)[:, 1:]])
    np.testing.assert_array_equal(X.toarray(), expected)
    monkeypatch.setattr(schema, "MAX_CATEGORIES", 99)
    with pytest.raises(op.InputError, match="'name' has more than the limit of 99"):
        op.data.read(path)


def test_real_table_equals_pandas(data_dir):
    path = data_dir / "diamonds/diamonds.csv.gz"
    frame = pd.read_csv(path)
    expected = pd.get_dummies(frame.drop(columns="price"), prefix_sep="=", drop_first=True)
    data = op.data.read(path, target="price")
    assert data.feature_names == list(expected)
    np.testing.assert_array_equal(data.X, expected.to_numpy(float))


WORDS = st.text('abé ,;"\n|', max_size=6).map(lambda text: f"w{text}z")
ROWS = st.lists(st.tuples(st.floats(-1e9, 1e9), WORDS, st.integers(-99, 99)), min_size=2)


@settings(max_examples=40)
@given(
    rows=ROWS,
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_whatever_the_csv_module_writes_comes_back(saved, rows, delimiter, quoting, encoding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([("x", "word", "y"), *rows, *rows, *rows])
    path = saved(text.getvalue().encode(encoding))
    stream = op.data.Stream(path, target="y", categorical="word", memory=0.02)
    found = []
    for X, y in stream:
        X = X @ np.eye(X.shape[1])
        words = {index: word for word, index in stream.schema.categories["word"].items()}
        found += [
            (x[0], words[x[1:].argmax() if x[1:].any() else -1], t)
            for x, t in zip(X, y, strict=True)
        ]
    assert len(found) == 3 * len(rows)
    for (x, word, y), expected in zip(found, rows * 3, strict=True):
        assert (x, y) == (expected[0], expected[2])
        assert "\n" in expected[1] or word == expected[1]


FRAGMENTS = [
    *',,,;\t "\n\n\n\r#.-:',
    "1",
    "2",
    "0,5",
    "a",
    "b",
    "NA",
    "é",
    "1e999",
    '""',
    "1,2,3\n",
]


@settings(max_examples=250)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join),
    st.sampled_from([None, True, False]),
)
def test_fuzzed_text_gives_finite_features_or_a_message(saved, text, header):
    with contextlib.suppress(op.InputError), warnings.catch_warnings(action="ignore"):
        X, y = op.data.read(saved(text), header=header)
        assert X.shape[0] == len(y) > 0
        assert np.isfinite(X.sum())
