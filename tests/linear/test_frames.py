"""A frame is as good as a file, and both treat labels and levels as their user means them."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import onepass_jax as op
from onepass_jax.sklearn import OnePassRegressor

EXACT = {"loss": "squared", "l2": 0, "method": "batch"}
SGD = {"loss": "squared", "method": "sgd", "eta0": 0.01, "shuffle": False, "intercept_gain": 1}
EFFECTS = {"Lyon": 0, "Nice": 8, "Paris": 4}
CITIES = ["Lyon", "Nice", "Paris", "Paris"] * 5
RENTS = pd.DataFrame({"area": np.arange(20.0) % 7, "city": CITIES})
RENTS["rent"] = 1 + 2 * RENTS.area + RENTS.city.map(EFFECTS)
KINDS = {
    "pandas": lambda frame: frame,
    "pandas objects": lambda frame: frame.astype(object),
    "pandas categories": lambda frame: frame.astype({"city": "category"}),
    "arrow": pa.table,
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
    "polars categories": lambda frame: KINDS["polars"](frame).cast({"city": pl.Categorical}),
}


@pytest.fixture
def csv(tmp_path):
    def write(content):
        text = content if isinstance(content, str) else content.to_csv(index=False)
        (tmp_path / "rows.csv").write_text(text)
        return tmp_path / "rows.csv"

    return write


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_frames_and_files_give_and_take_the_same_model(kind, csv):
    X, y = kind(RENTS[["area", "city"]]), RENTS.rent
    for model in (
        op.fit(kind(RENTS), target="rent", test=kind(RENTS), **EXACT),
        op.fit(X, y, test=(X, y), **EXACT),
        op.fit(csv(RENTS), test=(X, y), **EXACT),
    ):
        assert model.feature_names == ["area", "city=Nice", "city=Paris"]
        np.testing.assert_allclose(model.coef, [2, 8, 4])
        for rows in (kind(RENTS.iloc[:, ::-1]), csv(RENTS)):
            np.testing.assert_allclose(model.predict(rows), y)
        assert model.evaluate(X, y + 1).loss == pytest.approx(0.5)
        assert model.history[-1].test_loss < 1e-12


@pytest.mark.parametrize("kind", [KINDS["polars"], pa.table])
def test_frames_of_numbers_are_matched_by_name(kind):
    X = pd.DataFrame({"a": [0, 1, 0, 2], "b": [0.0, 0, 1, 5]})
    model = op.fit(kind(X), X.a + 10 * X.b, **EXACT)
    np.testing.assert_allclose(model.predict(kind(X[["b", "a"]])), [0, 1, 10, 52], atol=1e-9)
    with pytest.raises(op.InputError, match="some name is repeated"):
        model.predict(X[["b", "a", "a"]])


def test_every_method_scales_a_frame_as_it_does_a_file(csv):
    path, X, y = csv(RENTS), RENTS[["city", "area"]], RENTS.rent
    models = [op.fit(op.data.Stream(path, scale="standard"), **SGD) for _ in range(3)]
    for rows in ((RENTS,), (X, y), ([(X, y)],)):
        assert models[0].evaluate(*rows) == models[0].evaluate(path)
    for model, rows in zip(models, [(path,), (RENTS,), (X, y)], strict=True):
        np.testing.assert_array_equal(model.partial_fit(*rows).coef, models[0].coef)
    assert models[0].predict(X[:0]).shape == (0,)


def test_a_dropped_row_takes_its_target_weight_and_group_along():
    X, y, w = RENTS[["area", "city"]].copy(), RENTS.rent + np.arange(20) % 3, 1 + np.arange(20)
    X.loc[0, "city"], options = None, EXACT | {"intervals": "plug-in"}
    with pytest.warns(op.OnePassWarning) as caught:
        found, expected = (
            op.fit(X[at:], y[at:], sample_weight=w[at:], groups=w[at:] // 2, **options)
            for at in (0, 1)
        )
    assert "left out 1 of 20 rows" in str(caught[0].message)
    np.testing.assert_allclose([found.coef, found.stderr[:3]], [expected.coef, expected.stderr[:3]])


@pytest.mark.parametrize("first", [["area"], ["area", "city"]])
@pytest.mark.parametrize("late", [np.arange(20.0) % 3, ["old", "new"] * 10])
def test_partial_fit_adds_columns(first, late, tmp_path):
    X, y = RENTS[first].assign(late=late), RENTS.rent
    op.fit(X[first], y, **SGD).partial_fit(X.iloc[:, ::-1], y).save(tmp_path / "model")
    model = op.LinearModel.load(tmp_path / "model")
    encoded = pd.get_dummies(X, prefix_sep="=", dtype=float)[model.feature_names]
    assert any(name.startswith("late") for name in model.feature_names)
    before = encoded * [not name.startswith("late") for name in encoded]
    expected = op.fit(np.vstack([before, encoded]), np.tile(y, 2), **SGD)
    np.testing.assert_allclose(model.coef, expected.coef)
    np.testing.assert_allclose(model.predict(X), expected.predict(encoded.to_numpy()))


def test_partial_fit_adds_no_target_and_drops_no_column_in_silence():
    X, y = RENTS[["area"]], RENTS.rent.to_numpy()
    model = op.fit(X, y, **SGD).partial_fit(RENTS[["area", "rent"]], y)
    assert model.feature_names == ["area"]
    with pytest.raises(op.InputError, match="a column that the model lacks"):
        model.partial_fit([(X.assign(floor=1), y)])


def test_columns_with_no_names_are_matched_by_position(csv):
    path = csv(RENTS[["rent", "area", "city"]].to_csv(header=False, index=False))
    frame = pd.read_csv(path, header=None)
    X, y = frame[[1, 2]].set_axis([0, 1], axis=1), frame[0]
    for model in (op.fit(path, target=0, **EXACT), op.fit(X, y, **EXACT)):
        for rows in (X, RENTS[["area", "city"]]):
            np.testing.assert_allclose(model.predict(rows), y)
            assert model.evaluate(rows, y).loss < 1e-12


@pytest.mark.parametrize("name", ["Lyon", "Zug"])
def test_an_unseen_level_is_the_average_one_whatever_the_others_are_called(name):
    model = op.fit(RENTS.replace("Lyon", name), target="rent", **EXACT)
    with pytest.warns(op.OnePassWarning, match="average level"):
        found = model.predict(pd.DataFrame({"area": [0], "city": ["Oslo"]}))
    assert found == pytest.approx(1 + RENTS.city.map(EFFECTS).mean())


def test_the_reference_level_may_be_chosen_and_missing_may_be_a_level(csv):
    gaps = RENTS.assign(city=RENTS.city.where(RENTS.city != "Nice"))
    stream = op.data.Stream(csv(gaps), missing="category", reference={"City": "Paris"})
    model = op.fit(stream, **EXACT)
    assert model.feature_names == ["area", "city=Lyon", "city=(missing)"]
    np.testing.assert_allclose(model.coef, [2, -4, 4])
    np.testing.assert_allclose(model.predict(gaps), RENTS.rent)
    assert model.evaluate(gaps).loss < 1e-12
    for reference, message in (({"city": "Rome"}, "'Rome' is not in"), ({"area": 1}, "not a text")):
        with pytest.raises(op.InputError, match=message):
            op.data.read(RENTS, reference=reference)


def test_labels_keep_their_meaning(csv):
    def fitted(*labels, **options):
        rows = "".join(f"{at},{label}\n" for at, label in enumerate(labels))
        return op.fit(csv("x,y\n" + rows), method="batch", **options)

    model = fitted("no", "no", "Yes", "no", "yes", "yes")
    assert (model.classes.tolist(), model.coef[0] > 0) == (["no", "yes"], True)
    assert fitted("no", "yes", classes=["No", "Yes"]).classes.tolist() == ["No", "Yes"]
    for labels in (["007", "7"], ["1234567890123456789", "1234567890123456790"]):
        assert fitted(*labels).predict([[-1], [2]]).tolist() == labels
    assert fitted("007", "009", loss="squared", l2=0).coef == pytest.approx(2)
    assert fitted("01", "02", classes=[1, 2]).classes.tolist() == [1, 2]
    with pytest.raises(op.InputError, match="30 rows have 30 different labels"):
        fitted(*(f"w{at}" for at in range(30)))
    with pytest.raises(op.InputError, match="so many digits"):
        op.fit(pa.table({"x": [0, 1], "y": [2**62, 2**62 + 1]}), target="y")


@pytest.mark.parametrize("kind", [object, "string"])
def test_numbers_stored_as_text_are_numbers(kind):
    X, y = pd.DataFrame({"x": np.arange(20) / 2}), np.arange(20)
    text = X.astype(str).astype(kind)
    for model in (op.fit(X, y, **EXACT), op.fit(text, y, **EXACT), op.fit([(text, y)], **EXACT)):
        assert model.coef == pytest.approx([2])
        np.testing.assert_allclose(model.predict(text), y, atol=1e-9)
    assert op.fit(X, y, **SGD).partial_fit(X.assign(z=text.x), y).feature_names == ["x", "z"]
    assert op.fit(text.assign(y=["0", "1"] * 10), target="y").classes.tolist() == ["0", "1"]
    with pytest.raises(op.InputError, match="such as '0,0', which may have a thousands separator"):
        op.fit(text.x.str.replace(".", ",").to_frame(), y, **EXACT)
    with pytest.raises(op.InputError, match="Column 'x' of X does not hold numbers"):
        op.fit(X, y, **EXACT).predict(text + " kg")


def test_an_estimator_takes_a_frame_with_text():
    X = RENTS[["area", "city"]]
    assert OnePassRegressor(l2=0, method="batch").fit(X, RENTS.rent).score(X, RENTS.rent) > 0.999


def test_a_stored_model_of_version_2():
    """Least squares on `RENTS` with Nice missing, as a level, and Paris as the reference."""
    model = op.LinearModel.load(Path(__file__).parents[1] / "fixtures/linear-v2/table.npz")
    with pytest.warns(op.OnePassWarning, match="average level"):
        found = model.predict(pd.DataFrame({"area": 1, "city": ["Lyon", None, "Oslo"]}))
    np.testing.assert_allclose(found, [3, 11, 7])
    assert "city (3 levels)" in str(model.schema)
