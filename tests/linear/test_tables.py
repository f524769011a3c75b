"""With no options, an ordinary table gives the right coefficients, or is refused."""

import copy
import io
import shutil
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import onepass_jax as op
from tests.linear import stored_tables

OLS = {"loss": "squared", "l2": 0}


def shops(rows=1200):
    """The price is higher in the shops that sell more, so it needs their fixed effects."""
    rng = np.random.default_rng(0)
    shop, t = rng.integers(40, size=rows), rng.normal(size=rows)
    price = shop / 10 + t / 2 + rng.normal(size=rows)
    y = shop / 5 - price / 2 + t + rng.normal(size=rows) / 10
    return pd.DataFrame({"price": price, "shop": shop, "t": t, "w": 1 + rng.random(rows), "y": y})


SHOPS = shops()


def least_squares(X, y, weights=1):
    root = np.sqrt(np.ones(len(y)) * np.asarray(weights))
    return np.linalg.lstsq(np.c_[X, np.ones(len(y))] * root[:, None], np.asarray(y) * root)[0]


@pytest.mark.parametrize("names", [int, str])
def test_groups_of_a_categorical_type_keep_their_fixed_effects(names):
    table = SHOPS.assign(shop=SHOPS.shop.astype(names).astype("category")).drop(columns="w")
    slope = least_squares(np.c_[table.price, table.t, pd.get_dummies(table.shop)], table.y)[0]
    for groups in ("shop", table.shop, table[["shop"]]):
        model = op.fit(table, target="y", groups=groups, intervals_for="price", **OLS)
        assert model.coef[0] == pytest.approx(slope)
        assert "in 40 groups" in model.summary()


@pytest.mark.parametrize("role", ["y", "sample_weight", "offset", "groups"])
@pytest.mark.parametrize("kind", [float, "category"])
def test_a_series_in_another_order_is_refused(role, kind):
    table = SHOPS.astype({"shop": kind}).sort_values("price")
    X, options = table[["price", "shop"]], OLS | {"intervals": "plug-in"}
    given = {"y": table.y, "sample_weight": table.w, "offset": table.t, "groups": table.shop}
    model, mixed = op.fit(X, **given, **options), given | {role: given[role].sort_index()}
    calls = [
        lambda: op.fit(X, **mixed, **options),
        lambda: model.partial_fit(X, **mixed),
        lambda: model.partial_fit([(X, *mixed.values())]),
    ]
    if role != "y":
        side = {role: mixed[role]}
        calls.append(lambda: op.fit(table, target="y", **side, **options))
        calls.append(lambda: op.fit(op.data.Stream(table), **side, **options))
        calls.append(lambda: op.fit(X.to_numpy(float), table.y, **side, **options))
    if role == "offset":
        calls.append(lambda: model.predict(X, **side))
        calls.append(lambda: model.evaluate(X, table.y, **side))
    for call in calls:
        with pytest.raises(op.InputError, match=rf"and {role} have different indexes"):
            call()


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas])
def test_a_frame_s_own_series_is_no_feature(kind):
    table = kind(SHOPS.drop(columns="shop"))
    y, side = table["y"], {"sample_weight": table["w"], "offset": table["t"]}
    expected = least_squares(SHOPS.price, SHOPS.y - SHOPS.t, SHOPS.w)
    for model in (
        op.fit(table, target="y", **side, **OLS),
        op.fit(op.data.Stream(table), **side, **OLS),
        op.fit(table, y, **side, **OLS),
        op.fit([(table, y, *side.values())] * 2, **OLS),
    ):
        model.partial_fit(table, y, **side)
        assert model.feature_names == ["price"]
        np.testing.assert_allclose([*model.coef, model.intercept], expected)
    assert "t" in op.fit(table, y, offset=2 * table["t"], **OLS).feature_names


def test_many_numbers_become_classes_only_if_that_is_asked(tmp_path):
    table = pd.DataFrame({"area": np.arange(210.0), "rent": 500 + np.arange(210) % 21})
    table.to_csv(tmp_path / "rents.csv", index=False)
    X, y = table[["area"]], table.rent
    for data in ((X, y), (X, y.astype(str)), ([(X, y)],), (tmp_path / "rents.csv",)):
        with pytest.raises(op.InputError, match="has 21 different numbers"):
            op.fit(*data)
    assert len(op.fit(X, y, loss="log", method="sgd").classes) == 21
    assert len(op.fit(X, y, classes=y.unique(), method="sgd").classes) == 21
    assert len(op.fit(X, y.clip(501), method="sgd").classes) == 20


def test_fit_takes_the_options_of_a_table(tmp_path):
    table = SHOPS.assign(t=SHOPS.t.where(SHOPS.index != 3))
    table.to_csv(tmp_path / "shops.csv", index=False)
    filled = np.c_[table.price, table.t.fillna(table.t.mean()), pd.get_dummies(table.shop)]
    options = {"categorical": "shop", "ignore": ["w"], "missing": "impute", **OLS}
    with pytest.warns(op.OnePassWarning, match="filled missing cells in 1 of 1,200"):
        models = (
            op.fit(tmp_path / "shops.csv", **options),
            op.fit(table, target="y", **options),
            op.fit(table.drop(columns="y"), table.y, **options | {"ignore": -1}),
        )
    for model in models:
        np.testing.assert_allclose(model.coef[:2], least_squares(filled, table.y)[:2])
    assert repr(models[0]).startswith("LinearModel(target='y', loss='squared'")
    with pytest.raises(op.InputError, match="categorical is for the columns of one file or frame"):
        op.fit(filled, table.y, **options)
    with pytest.raises(op.InputError, match="Give categorical to it"):
        op.fit(op.data.Stream(table), **options)


@pytest.mark.parametrize("form", ["file", "pipe", "by schema"])
def test_a_fit_leaves_its_stream_as_it_was(form, tmp_path, monkeypatch):
    labels = ("no", "yes") if form == "pipe" else ("007", "009")
    text = "x,y\n" + "".join(f"{at},{labels[at % 2]}\n" for at in range(9))
    (tmp_path / "rows.csv").write_text(text)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    schema = op.data.read(tmp_path / "rows.csv").schema if form == "by schema" else None
    stream = op.data.Stream("-" if form == "pipe" else tmp_path / "rows.csv", schema=schema)
    before = copy.deepcopy(vars(stream.schema))
    model = op.fit(stream, classes=["No", "Yes"] if form == "pipe" else None)
    assert model.examples == 9
    assert vars(stream.schema) == before
    if form != "pipe":
        assert next(iter(stream))[1][:2].tolist() == [7, 9]


@pytest.mark.parametrize(
    ("version", "columns", "rents"), [(3, ["area", "zip"], [11, 5, 5.8]), (4, ["area"], [9, 9, 9])]
)
@pytest.mark.filterwarnings("ignore:.*average level")
def test_a_stored_model_reads_a_table_as_it_was_trained_to(version, columns, rents):
    model = op.LinearModel.load(stored_tables.FOLDER / f"spellings-v{version}.npz")
    rows = pd.DataFrame({"area": 1, "city": ["Paris", "PARIS", "paris"], "zip": "01001"})
    assert model.schema.numeric == columns
    assert model.schema.missing == {3: "drop", 4: "impute"}[version]
    np.testing.assert_allclose(model.predict(rows), rents, rtol=1e-6)


def test_a_stored_checkpoint_of_buffered_chunks_resumes(tmp_path):
    saved = shutil.copy(stored_tables.FOLDER / "buffered-v3.npz", tmp_path)
    resumed = stored_tables.buffered(saved, epochs=2)
    np.testing.assert_allclose(resumed.coef, stored_tables.buffered(epochs=2).coef, rtol=1e-6)
