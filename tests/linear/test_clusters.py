"""Small-sample factors, Student's t and two-way clustering, against statsmodels and NumPy."""

import itertools
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from statsmodels.stats.sandwich_covariance import cov_cluster_2groups

import onepass_jax as op
from onepass_jax.linear.common.design import DesignSample
from tests.linear.test_intervals import clustered, fit

STORED = Path(__file__).parents[1] / "fixtures" / "linear-v4"
SQUARED = {"loss": "squared", "l2": 0, "intervals": "plug-in"}


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=op.OnePassWarning):
        return op.fit(*arguments, **SQUARED | options)


@pytest.mark.parametrize("options", [{}, {"intervals_for": [0, 1, "intercept"]}])
def test_a_small_table_has_the_tests_and_intervals_of_statsmodels(options):
    X, y, groups = clustered("squared", rows=40, count=5)
    model = quietly(X, y, groups=groups, **options)
    expected = sm.OLS(y, np.c_[X, np.ones(40)]).fit(
        "pinv", "cluster", {"groups": groups}, use_t=True
    )
    np.testing.assert_allclose(model.conf_int(0.9), expected.conf_int(0.1), rtol=1e-6)
    np.testing.assert_allclose(model.summary().to_frame()["p"], expected.pvalues, rtol=1e-6)
    assert "P>|t|" in model.summary()


@pytest.mark.slow
def test_five_groups_cover():
    rng, runs, groups = np.random.default_rng(0), 600, np.arange(100) % 5
    covered = 0
    for _ in range(runs):
        x, y = rng.normal(size=(2, 100))
        y += rng.normal(size=5)[groups] * (1 + x)
        lower, upper = quietly(x[:, None], y, groups=groups).conf_int()[1]
        covered += lower < 0 < upper
    assert covered / runs == pytest.approx(0.95, abs=4 * (0.95 * 0.05 / runs) ** 0.5)


def shops(count, size):
    rng, shop = np.random.default_rng(0), np.arange(count * size) // size
    price = rng.normal(size=len(shop)) + np.sin(shop)
    sales = np.cos(shop) - price / 2 + rng.normal(size=len(shop))
    columns = {
        "price": price,
        "shop": [f"s{k}" for k in shop],
        "week": rng.integers(12, size=len(shop)),
    }
    return pd.DataFrame(columns | {"sales": sales})


@pytest.mark.parametrize("options", [{}, {"intervals_for": "price"}])
@pytest.mark.parametrize("groups", ["shop", "week"])
def test_levels_count_as_weights_unless_they_lie_within_a_group(groups, options):
    frame = shops(60, 8)
    model = quietly(frame[["price", "shop"]], frame["sales"], groups=frame[groups], **options)
    numbers = frame[["price", "sales"]]
    x, y = (numbers - numbers.groupby(frame["shop"]).transform("mean")).to_numpy().T
    errors = pd.Series(x * (y - x * (x @ y) / (x @ x)) / (x @ x)).groupby(frame[groups]).sum()
    count, weights = len(errors), 2 if groups == "shop" else 61
    variance = errors @ errors * count / (count - 1) * 479 / (480 - weights)
    assert model.stderr[0] == pytest.approx(variance**0.5, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (None, {"intervals_for": "price"}),
        ("week", {"intervals_for": "price"}),
        ("shop", {"intervals_for": "price"}),
        ("week", {}),
        ("shop", {}),
    ],
)
def test_rows_that_are_alone_in_their_level_change_no_interval(groups, options):
    frame = shops(12, 10).assign(clerk=np.tile(["a", "b"], 60))
    alone = shops(90, 1).assign(shop=[f"t{k}" for k in range(90)], clerk="a")
    alone.loc[:29, "clerk"] = [f"c{k}" for k in range(30)]  # alone in both factors
    # Once the first of each two is gone, the second is alone with its clerk.
    alone.loc[30:49, "clerk"] = [f"d{k // 2}" for k in range(20)]
    if groups != "shop":
        alone.loc[31:49:2, "shop"] = "s3"

    def interval(rows):
        ids = groups and rows[groups].to_numpy()
        model = quietly(rows[["price", "shop", "clerk"]], rows["sales"], groups=ids, **options)
        return model.conf_int()[0]

    both = pd.concat([frame, alone], ignore_index=True)
    np.testing.assert_allclose(interval(both), interval(frame), rtol=1e-6)


def panel(rows=6000):
    rng = np.random.RandomState(0)  # whose numbers never change, as the stored files need
    firm, year = rng.randint(40, size=rows), 1990 + rng.randint(25, size=rows)
    x, noise = rng.normal(size=(2, 40))[:, firm] + rng.normal(size=(2, 25))[:, year - 1990]
    x += rng.normal(size=rows)
    columns = {"x": x, "firm": [f"firm {k}" for k in firm], "year": year}
    return pd.DataFrame(columns | {"y": x + noise + rng.normal(size=rows)})


def two_way(frame):
    """The bounds, from statsmodels' three sums with fixest's factor: that of the fewer groups."""
    ols = sm.OLS(frame["y"].to_numpy(), np.c_[frame["x"], np.ones(len(frame))]).fit()
    ids = np.column_stack([pd.factorize(frame[name])[0] for name in ("firm", "year")])
    covariance = cov_cluster_2groups(ols, ids, use_correction=False)[0]
    covariance *= 25 / 24 * (len(frame) - 1) / (len(frame) - 2)
    half = scipy.stats.t.ppf(0.975, 24) * np.sqrt(np.diag(covariance))
    return np.c_[ols.params - half, ols.params + half]


@pytest.mark.slow
@pytest.mark.parametrize("absorbed", [[], ["firm"], ["firm", "year"]])
def test_two_ways_beside_fixed_effects_are_those_of_pyfixest(absorbed):
    frame = panel()
    model = quietly(frame, target="y", groups=["firm", "year"], categorical=absorbed)
    with warnings.catch_warnings(action="ignore"):
        formula = f"y ~ x | {' + '.join(absorbed)}" if absorbed else "y ~ x"
        peer = pytest.importorskip("pyfixest").feols(formula, frame, vcov={"CRV1": "firm+year"})
    np.testing.assert_allclose(model.conf_int()[0], peer.confint().loc["x"], rtol=1e-6)


WAYS = {
    "names": lambda f: fit(f, target="y", groups=["firm", "year"], loss="squared"),
    "own columns": lambda f: fit(f[["x"]], f["y"], groups=f[["firm", "year"]], loss="squared"),
    "name and array": lambda f: fit(
        f[["x", "firm"]], f["y"], groups=("firm", f["year"].to_numpy()), loss="squared"
    ),
    "batch": lambda f: fit(
        f[["x"]], f["y"], groups=[f["firm"], f["year"]], method="batch", **SQUARED
    ),
    "wide": lambda f: fit(
        f[["x"]],
        f["y"],
        groups=f[["firm", "year"]].to_numpy(),
        intervals_for=[0, "intercept"],
        **SQUARED,
    ),
    "chunks": lambda f: fit(
        [(p[["x"]], p["y"], None, None, p[["firm", "year"]]) for p in (f[:2500], f[2500:])],
        **SQUARED,
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_two_columns_of_groups_however_they_are_given(way):
    model = WAYS[way](frame := panel())
    np.testing.assert_allclose(model.conf_int(), two_way(frame), atol=1e-5)
    assert "in 40 and 25 groups" in model.summary()


@pytest.mark.parametrize("is_file", [False, True])
def test_rows_are_summed_again_where_the_sample_is_too_thin(is_file, tmp_path, monkeypatch):
    add = DesignSample.add  # a sample of 10 rows stands in for the usual one of far more rows
    monkeypatch.setattr(DesignSample, "add", lambda *given: add(*given[:-1], 10))
    monkeypatch.setattr("onepass_jax.linear.intervals.covariance._PRECISE", 1e-3)
    frame = panel(20_000).eval("twice = 2 * x")
    frame.to_parquet(path := tmp_path / "t.parquet")
    options = {"target": "y", "groups": ["firm", "year"]}
    exact = quietly(path if is_file else frame, **options)
    np.testing.assert_allclose(exact.conf_int()[::2], two_way(frame), atol=1e-6)
    assert exact.aliased == ["twice"]
    rough = quietly(frame, shuffle=False, **options)
    assert abs(rough.stderr[0] / exact.stderr[0] - 1) > 1e-4


@pytest.mark.slow
def test_a_saved_model_goes_on_clustering_a_file_two_ways(tmp_path):
    frame = panel(100_000).sort_values("year")  # most rows are summed early, and not sampled
    frame[:60_000].to_csv(tmp_path / "old.csv", index=False)
    frame[60_000:].to_parquet(tmp_path / "new.parquet", index=False)
    fit(tmp_path / "old.csv", groups=["firm", "year"], loss="squared").save(tmp_path / "model")
    model = op.LinearModel.load(tmp_path / "model")
    with pytest.raises(op.InputError, match="earlier rows had two columns of groups"):
        model.partial_fit(tmp_path / "new.parquet", groups="firm")
    model.partial_fit(tmp_path / "new.parquet")
    np.testing.assert_allclose(np.diff(model.conf_int()), np.diff(two_way(frame)), rtol=0.02)
    assert model.predict(frame[["x"]][:3]).shape == (3,)


@pytest.mark.slow
def test_the_command_clusters_two_ways(onepass, tmp_path):
    (frame := panel()).to_csv(tmp_path / "t.csv", index=False)
    flags = [
        "--loss",
        "squared",
        "--l2",
        "0",
        "--intervals",
        "--groups",
        "firm",
        "--groups",
        "year",
        "--json",
    ]
    rows = json.loads(onepass("fit", tmp_path / "t.csv", *flags).stdout)["intervals"]
    np.testing.assert_allclose([[x["lower"], x["upper"]] for x in rows], two_way(frame), atol=1e-5)


def test_a_negative_two_way_variance_gives_way_to_the_larger_one_way_variance():
    first, second = np.divmod(np.arange(144), 12)
    y = (-1.0) ** (first + second) + np.sin(first) / 10  # which nearly cancels in every group
    X = np.empty((144, 0))
    with pytest.warns(op.OnePassWarning, match="comes out negative.*intercept"):
        model = fit(X, y, groups=[first, second], loss="squared")
    assert model.stderr == pytest.approx(fit(X, y, groups=first, loss="squared").stderr)


def test_two_ids_for_two_rows_are_not_taken_for_names():
    frame = panel(300)
    model = fit(frame[["x"]], frame["y"], groups=list(frame["firm"]), loss="squared")
    model.partial_fit(frame[["x"]][:2], frame["y"][:2], groups=["new", "newer"])
    assert "in 42 groups" in model.summary()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (lambda f: ["firm", "year", "x"], "one column, or two different"),
        (lambda f: f[["firm", "year", "x"]], "has 3 columns"),
        (lambda f: ["firm", "firm"], "one column, or two different"),
        (lambda f: ["firm", "yaer"], "yaer"),
        (lambda f: [f["firm"], f["year"][::-1]], "different indexes"),
        (lambda f: [f["firm"], f["year"][1:]], "each of the 300 rows"),
    ],
)
def test_groups_that_cannot_be_used_are_refused(groups, message):
    with pytest.raises(op.InputError, match=message):
        fit(frame := panel(300), target="y", groups=groups(frame), loss="squared")


def stored_chunks(*ends):
    """The stored model learned the first 4,200 of these rows, and the checkpoint the first 300."""
    frame = panel()
    for part in (frame[start:end] for start, end in itertools.pairwise(ends)):
        yield np.outer(part["x"], [1, 2]), part["y"], None, None, part[["firm", "year"]]


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_model_of_version_4_and_a_checkpoint_of_version_3_go_on_two_ways(tmp_path):
    model = op.LinearModel.load(STORED / "two-way.npz")
    assert model.aliased == ["x1"]
    np.testing.assert_allclose(model.conf_int()[::2], two_way(panel()[:4200]), atol=1e-5)
    model.partial_fit(stored_chunks(4200, 6000))
    path = shutil.copy(STORED / "checkpoint-two-way.npz", tmp_path)
    resumed = op.fit(stored_chunks(0, 300, 6000), checkpoint=path, shuffle=False, **SQUARED)
    for each in (model, resumed):
        np.testing.assert_allclose(each.conf_int()[::2], two_way(panel()), atol=1e-5)
