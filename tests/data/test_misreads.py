"""Tables as people write them give the clean result, or a message that names the cause."""

import gzip
import io
import string
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.data import levels
from onepass_jax.data.readers import delimited, parquet


def lines(text):
    return text.replace(" / ", "\n") + "\n"


def column(*cells):
    return "x,y / " + " / ".join(f"{cell},{at}" for at, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("area;rent / 50;500 / 90;900 / 120;1.200 / 150;1.500", "line 4: '1.200'.*thousands"),
        ("area;rent / 50;500 / 120;1,200", "line 3: '1,200'.*thousands"),
        ("area\trent / 50\t500 / 120\t1.200", "line 3: '1.200'.*option decimal"),
        (
            'x,k,y / 1,a,0 / 2,"b,1 / 3,a,0 / 4,a,1 / 5,"b,0 / 6,a,1',
            "line 3: a quote opens.* 3 line",
        ),
        ('x,k,y / 1,a,0 / 2,",1 / 3,",0 / 4,b,1', "line 3: a quote opens.*ditto"),
        ('k,y / a,no / ",yes / ",no / b,yes', "line 3: a quote opens"),
        ('x,k,y / 1,"a,0 / 2,b,1 / 3,12" single,0 / 4,b,1', "line 2: a quote opens"),
        ('x,k,y / 1,"a,0 / 2,b,1 / 3,12",0 / 4,b,1', "line 2: a quote opens"),
        ('x,k,y / 1,12" single,0 / 2,b,1 / 3,a,0 / 4,"b,1', "line 5: a quote is opened"),
        (column("42 yrs", "35 yrs", "1 yr"), "'x' holds numbers with a unit"),
        (column("₹800", "₹950", "₹70"), "'x' holds numbers with a unit, such as '₹70'"),
        (column("5kg", "7kg", "300g", "2"), "'x' holds numbers with a unit"),
        *(
            (column(m, m, 3, m, 5), f"'x' holds numbers, and also '{m}'")
            for m in ("-", ".", "None")
        ),
        *(
            (column(day, day), f"'x' holds dates, such as '{day}'.*days since")
            for day in ("2024-01-05", "05/01/2024", "5 Jan 2024", "2024-01-05T10:00:00Z", "2024-01")
        ),
        ("city,x,y / Lyon,50,500 / Nice,60,600 / Total,110,1100 / ,,", "line 4: .*'Total'"),
        ("city,x,y / Lyon,5,50 / Grand total,5,50 / ,, / Source: us,,", "line 3: .*'Grand total'"),
        ("city,2019,2020,2021 / Lyon,5,6,7 / Nice,3,9,4", "line 1: this may be a header"),
        ("city,2019 / Lyon,5 / Nice,3", "line 1: this may be a header"),
        ("city,1,2,3 / Lyon,5,6,9 / Nice,3,9,4", "line 1: this may be a header"),
        ("x,y / 1,spam / 2,Spam / 3,ham", "labels 'spam' and 'Spam'"),
        ("x,y / 1,yes / 2,1 / 3,no", "labels 'yes' and '1'"),
        ("1 | 3:0.88 6:0.88 / -1 | 2:0.5", "Vowpal Wabbit"),
        ("1 |words a:1 b:2 / -1 |words c:1 d", "Vowpal Wabbit"),
        ("1, 5 3:0.88 6:0.88 / 2, 3 2:0.5", "line 1: the label '1,'"),
    ],
)
def test_the_cause_is_named(saved, text, message):
    with pytest.raises(op.InputError, match=message):
        op.data.read(saved(lines(text)))


@pytest.mark.parametrize(
    ("text", "options", "y"),
    [
        ("a;y / 50;500 / 120;1.200", {"decimal": "."}, [500, 1.2]),
        ("a\ty / 5\t1.234 / 6\t2.500", {}, [1.234, 2.5]),
        ('x,k,y / 1,12" single,0 / 2,b,1 / 3,7" single,2', {}, [0, 1, 2]),
        ('k,y / "well, you / there",a / hi,b', {}, ["a", "b"]),
        (column("2024-01-05", "2024-01-06"), {"categorical": "x"}, [0, 1]),
        (column("1st", "2nd", "3rd", "4th"), {}, [0, 1, 2, 3]),
        (column("Q1", "Q2", "Q3", "14C"), {}, [0, 1, 2, 3]),
        (column("A", "a", "A-", "A+"), {}, [0, 1, 2, 3]),
        (column("average", "good", "average"), {}, [0, 1, 2]),
        ("Lyon,2019 / Nice,2003 / Pau,2011", {}, [2019, 2003, 2011]),
        ("c,2019,2020 / Lyon,5,6", {"header": True}, [6]),
        ("x,y / 1,spam / 2,Spam", {"categorical": "y"}, ["spam", "Spam"]),
        ("1 | 12:30 | 4 / 2 | 13:00 | 5", {}, [4, 5]),
        ("?,Lyon,1 / 10,Paris,2 / 50,Paris,3", {"ignore": 0}, [1, 2, 3]),
        (f"x,k,y / 1,{'w' * 200_000},0 / 2,b,1", {}, [0, 1]),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_only_resembles_a_fault_is_read(saved, text, options, y):
    assert op.data.read(saved(lines(text)), **options).y.tolist() == y


SPELLINGS = ["new york", "NEW  YORK", "Ｎew York", "New\xa0York", "NewYork", "New York\u200b"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_case_spacing_and_width_make_no_other_level(saved, spelling):
    text = lines(column(spelling, "New York", "New York", "Lyon"))
    frame = pd.read_csv(io.StringIO(text))
    clean = op.data.read(saved(lines(column("New York", "Lyon"))))
    for source in (saved(text), frame, frame.astype({"x": "category"})):
        for data in (op.data.read(source), op.data.read(source, schema=clean.schema)):
            assert (data.feature_names, data.X[:, 0].tolist()) == (["x=New York"], [1, 1, 1, 0])
    assert op.data.read(frame, categorical="x").X.shape[1] == 2


@pytest.mark.filterwarnings("ignore:.*count as two categories")
def test_case_counts_where_it_is_all_that_differs(saved):
    for cells, count in ((["AA", "Aa", "aa"], 3), (string.ascii_letters, 52), ("mMfF", 2)):
        data = op.data.read(saved(lines(column(*cells, *cells))))
        assert len(np.unique(sp.csr_array(data.X).toarray(), axis=0)) == count


def test_a_late_spelling_joins_its_level_and_so_does_the_reference(saved):
    cells = ["Lyon", "Paris"] * 300 + ["PARIS", "Nice", "nice"] * 100
    path = saved(lines(column(*cells)))
    stream = op.data.Stream(path, memory=0.01, reference={"x": "paris"})
    assert sum(X.sum() for X, _ in stream) == 500
    assert [name.lower() for name in stream.schema.feature_names] == ["x=lyon", "x=nice"]


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["01001", "02134", "90210"], ["x=02134", "x=90210"]),
        (["EU", "NA", "AS"], ["x=EU", "x=NA"]),
        (["12 months", "36 months", "60 months"], ["x=36 months", "x=60 months"]),
        (["1 23", "12 3", "a", "b", "c"], ["x=12 3", "x=a", "x=b", "x=c"]),
        (["07", "7", "12"], ["x"]),
        (["01.5", "02", "-3"], ["x"]),
        (["1.5", " 2", "3e1"], ["x"]),
    ],
)
def test_a_column_has_one_kind_in_a_file_and_as_text_in_a_frame(saved, cells, names):
    frame = pd.DataFrame({"x": cells * 2, "y": range(2 * len(cells))})
    expected = op.data.read(saved(frame.to_csv(index=False)))
    assert expected.feature_names == names
    for source in (frame, frame.astype(object), pl.from_pandas(frame), saved(frame.to_parquet())):
        for data in (op.data.read(source), op.data.read(source, schema=expected.schema)):
            assert (data.feature_names, data.X.tolist()) == (names, expected.X.tolist())


def test_codes_are_found_in_any_part_and_without_their_zeros(saved):
    parts = [saved("x,y\n90210,1\n", "west"), saved("x,y\n02134,2\n01001,3\n", "east")]
    schema = op.data.read(parts).schema
    frame = pd.read_csv(parts[1])  # which makes numbers of them
    assert op.data.read(frame, schema=schema).X.tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("others", [("M", "F"), ("YES", "NO"), ("Lyon", "NY"), ('"EU"', '"AS"')])
def test_among_other_words_na_is_missing(saved, others):
    with pytest.warns(op.OnePassWarning, match="left out 1 of 3"):
        op.data.read(saved(lines(column(*others, "NA"))))


def test_na_among_codes_is_a_class_and_a_group(saved):
    path = saved("x,g,y\n" + "".join(f"{at},{k},{k}\n" for at, k in enumerate(["EU", "NA"] * 9)))
    assert op.data.read(path, ignore="g").y[:2].tolist() == ["EU", "NA"]
    with warnings.catch_warnings(action="ignore"):
        assert op.fit(path, groups="g", l2=1, intervals="plug-in").examples == 18


def test_ranges_and_periods_are_categories():
    ages, months = pd.Series([5, 15, 25, 15]), pd.period_range("2024-01", periods=2, freq="M")
    for x, names in (
        (pd.cut(ages, [0, 10, 30]), ["x=(10, 30]"]),
        (pd.cut(ages, [0, 10, 30]).astype("interval"), ["x=(10, 30]"]),
        (pd.qcut(ages, [0, 0.25, 1]), ["x=(4.999, 12.5]"]),
        (pd.Series(months[[0, 1, 1, 1]]), ["x=2024-02"]),
    ):
        frame = pd.DataFrame({"x": x, "y": [1.0, 3, 3, 3]})
        model = op.fit(frame, target="y", loss="squared", l2=0)
        assert model.feature_names == names
        np.testing.assert_allclose(model.predict(frame), frame.y)
        assert len(op.fit(frame[["y"]], frame.x, method="sgd").classes) == 2


@pytest.mark.parametrize("large", [7, 2**100])
def test_polars_int128_is_a_number(saved, large):
    frame = pl.DataFrame({"x": pl.Series([-2, large], dtype=pl.Int128), "k": ["a", "b"], "y": 1})
    frame.write_parquet(path := saved(""))
    for source in (frame, path, saved(gzip.compress(path.read_bytes()), "packed")):
        assert op.data.read(source).X.tolist() == [[-2, 0], [float(large), 1]]


def test_categories_of_numbers_stay_so_in_parquet(saved):
    frame = pd.DataFrame({"shop": pd.Categorical([3, 5]), "y": [0, 1]})
    assert op.data.read(saved(frame.to_parquet())).feature_names == ["shop=5"]


def test_a_quoted_cell_keeps_its_spaces(saved):
    text = 'x,y\n1, "say, ""no"""\n2,"a, ""b"", ""c"""\n'
    assert op.data.read(saved(text)).y.tolist() == ['say, "no"', 'a, "b", "c"']


@pytest.mark.parametrize("twin", ["New York.", "New_York", "New Yörk"])
def test_two_spellings_of_a_category_are_warned_of(saved, twin):
    with pytest.warns(op.OnePassWarning, match="in the column 'x' count as two categories"):
        op.data.read(saved(lines(column("New York", twin, "Pau"))))


CELLS = st.sampled_from(["a", "b", '"', '"b', '12"', '12" single', '"a"', '"a,b"', '"a""b"'])


@settings(max_examples=100)
@given(st.lists(CELLS, min_size=2, max_size=8))
def test_quotes_swallow_no_row(saved, cells):
    text = "x,k,y\n" + "0,a,0\n" * 3 + "".join(f"1,{cell},1\n" for cell in cells)
    try:
        y = op.data.read(saved(text), categorical="k").y
    except op.InputError:
        assert {'"', '"b'} & set(cells)
    else:
        assert y.tolist() == [0] * 3 + [1] * len(cells)


def test_a_late_line_break_in_a_cell_of_a_shuffled_file(saved, monkeypatch):
    monkeypatch.setattr("onepass_jax.data.readers.dialect._SAMPLE_CELLS", 10)
    rows = [f"{at},k,{at % 2}\n" for at in range(1500)]
    rows[1200] = '1200,"long' + "\nline" * 200 + '",0\n'
    stream = op.data.Stream(saved("x,k,y\n" + "".join(rows)), memory=0.05)
    assert sorted(x for X, _ in stream.shuffled(0) for x in X[:, 0]) == list(range(1500))


def test_seven_is_seven_however_it_was_stored(saved):
    whole, real = "k,y\n5,0\n7,1\n", "k,y\n5.0,0\n7.0,1\n"
    for train, test in ((whole, real), (real, whole)):
        schema = op.data.read(saved(train), categorical="k").schema
        for content in (test, pd.read_csv(io.StringIO(test)).to_parquet()):
            assert op.data.read(saved(content), schema=schema).X.tolist() == [[0], [1]]


def stored(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def test_parquet_keeps_its_index_apart_and_its_text_as_text(saved):
    frame = pd.DataFrame({"id": [7, 3], "land": ["DE", "NA"], "y": [1, 2]}).set_index("id")
    views = pa.table({"land": pa.array(["DE", "NA"], pa.string_view()), "y": [1, 2]})
    for content in (frame.to_parquet(), stored(views)):
        data = op.data.read(saved(content))
        assert (data.feature_names, data.y.tolist()) == (["land=NA"], [1, 2])
    assert op.data.read(saved("land,y\nNA,1\n"), schema=data.schema).X.tolist() == [[1]]


def test_parquet_dates_and_damaged_pages_are_named(saved):
    days = saved(pd.DataFrame({"d": pd.date_range("2024", periods=2), "y": [0, 1]}).to_parquet())
    with pytest.raises(op.InputError, match=r"'d' holds timestamp.*days since"):
        op.data.read(days)
    assert op.data.read(days, categorical="d").X.tolist() == [[0], [1]]
    options = {"write_page_checksum": True, "compression": None, "write_statistics": False}
    content = stored(pa.table({"x": [1234.5], "y": [1]}), **options)
    damaged = content.replace(np.float64(1234.5).tobytes(), np.float64(1.5).tobytes())
    with pytest.raises(op.InputError, match="damaged"):
        op.data.read(saved(damaged))


def test_wide_tables_are_read_as_narrow_ones_are(saved, monkeypatch):
    text = 'a;k;b;y\n1,5;"p;q";?;u\n2;r;−3;v\n\n' * 1 + '4;"s""t";1e2;u\n' * 40
    frame = pd.read_csv(io.StringIO(text.replace("−", "-")), sep=";", decimal=",", na_values="?")

    def both():
        with pytest.warns(op.OnePassWarning, match="filled missing cells in 1 of 42"):
            return [
                [part.tolist() for part in op.data.read(saved(c), missing="impute", memory=0.01)]
                for c in (text, frame.to_parquet())
            ]

    monkeypatch.setattr(parquet, "_FEWEST_ROWS", 1)
    narrow = both()
    monkeypatch.setattr(parquet, "_FEWEST_ROWS", 256)
    monkeypatch.setattr(delimited, "_WIDE", 2)
    assert both() == narrow == [narrow[0]] * 2
    with pytest.raises(op.InputError, match="line 3: 'x' in the numeric column 'b'"):
        op.data.read(saved(text.replace("−3", "x")))


def test_a_level_is_one_in_a_file_that_mixes_encodings(saved):
    content = "k,y\nZürich,1\n".encode() + "Zürich,2\nBâle,3\n".encode("cp1252")
    data = op.data.read(saved(content))
    assert (data.feature_names, data.X.tolist()) == (["k=Zürich"], [[1], [1], [0]])
    with pytest.raises(op.InputError, match="would be two classes"):
        op.data.read(saved(content), target="k")


def test_the_average_of_many_levels_is_near_the_true_one_whatever_their_names():
    rng = np.random.default_rng(0)
    counts, effects = rng.integers(1, 50, 5000), rng.normal(size=5000)
    shares = levels.shares(dict(enumerate(counts)))
    assert len(shares) == 128
    found = sum(share * effects[level] for level, share in shares.items())
    assert abs(found - np.average(effects, weights=counts)) < 5 / np.sqrt(128)
    assert list(levels.shares({-at: n for at, n in enumerate(counts)})) == [-at for at in shares]
