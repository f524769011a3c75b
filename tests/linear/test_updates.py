"""Going on from yesterday's model: `partial_fit`, `--update` and `half_life`."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm

import onepass_jax as op
from onepass_jax.linear.auto.learner import Auto
from onepass_jax.sklearn import OnePassClassifier


def drifting(size=30_000, loss="log"):
    """The first slope goes from −1 to 1."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(size, 3))
    z = X[:, 0] * np.linspace(-1, 1, size) + X[:, 1] / 2
    return X, z + rng.normal(size=size) if loss == "squared" else 1 * (z > rng.logistic(size=size))


def theta(model):
    return np.r_[model.coef, model.intercept]


def faded(X, y, loss, half_life):
    """The fit with each row's true weight, and its standard errors."""
    family = sm.families.Binomial() if loss == "log" else sm.families.Gaussian()
    weights = 0.5 ** (np.arange(len(y))[::-1] / half_life)
    found = sm.GLM(y, sm.add_constant(X, prepend=False), family, var_weights=weights)
    found = found.fit(cov_type="HC0")
    return found.params, found.bse


@pytest.mark.parametrize("engine", ["numba", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("loss", "half_life", "rule"),
    [
        *[("log", 3000, rule) for rule in ("narrow", "gram", "kalman")],
        *[("squared", 3000, rule) for rule in ("narrow", "gram")],
        ("log", 100, "narrow"),
    ],
)
def test_half_life_gives_the_fit_with_fading_weights(loss, half_life, rule, engine, monkeypatch):
    monkeypatch.setattr(Auto, "most_weights", Auto.most_weights if rule == "narrow" else 2)
    monkeypatch.setattr("onepass_jax.linear.gram.limits.suits", lambda *_, **__: rule == "gram")
    X, y = drifting(loss=loss)
    model = op.fit(X, y, loss=loss, l2=0, half_life=half_life, engine=engine)
    estimates, errors = faded(X, y, loss, half_life)
    # Other losses are expanded where the estimate stood at the time, and here it moves far.
    allowed = 1e-6 if loss == "squared" else 1
    np.testing.assert_allclose((theta(model) - estimates) / errors, 0, atol=allowed)


@pytest.mark.slow
def test_half_life_reads_a_long_file_in_its_order(onepass, tmp_path):
    X, y = drifting(loss="squared")
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(tmp_path / "a.csv", index=False)
    flags = "--half-life", 3000, "--l2", 0, "--memory", 0.5, "--model", tmp_path / "m"
    assert onepass("fit", tmp_path / "a.csv", "--loss", "squared", *flags).status == 0
    estimates, errors = faded(X, y, "squared", 3000)
    found = theta(op.LinearModel.load(tmp_path / "m"))
    np.testing.assert_allclose((found - estimates) / errors, 0, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"half_life": 700}, {"method": "asgd"}])
def test_saved_updates_give_the_model_and_the_progressive_loss_of_the_whole(options, tmp_path):
    (X, y), weights = drifting(6000), np.linspace(1, 1 if "method" in options else 5, 6000)
    whole = op.fit(X, y, sample_weight=weights, shuffle=False, **options)
    model = op.fit(X[:300], y[:300], sample_weight=weights[:300], shuffle=False, **options)
    for at in np.split(np.arange(300, 6000), [200, 2200]):
        model.save(tmp_path / "m")
        model = op.LinearModel.load(tmp_path / "m")
        model.partial_fit(X[at], y[at], sample_weight=weights[at])
    np.testing.assert_allclose(theta(model), theta(whole), atol=1e-6)
    assert model.progressive_loss == pytest.approx(whole.progressive_loss)
    assert model.progressive_loss != pytest.approx(model.history[0].progressive_loss)


def test_a_batch_of_weight_zero_changes_nothing():
    X, y = drifting(3000)
    skipped, plain = OnePassClassifier(), OnePassClassifier()
    for at in np.split(np.arange(3000), 2):
        skipped.partial_fit(X[:50], y[:50], sample_weight=np.zeros(50)).partial_fit(X[at], y[at])
        plain.partial_fit(X[at], y[at])
    np.testing.assert_array_equal(skipped.coef_, plain.coef_)
    assert (skipped.model_.examples, len(skipped.model_.history)) == (3000, 2)
    with pytest.raises(op.InputError, match="no rows"):
        plain.model_.partial_fit(iter([]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "asgd"}, "no use for half_life"),
        ({"method": "batch"}, "no use for half_life"),
        ({"epochs": 2}, "one pass in time order"),
        ({"intervals": "plug-in"}, "stands still"),
        ({"half_life": 7}, "counts rows"),
    ],
)
def test_what_cannot_forget_says_so(options, message):
    with pytest.raises(op.InputError, match=message):
        op.fit(scipy.sparse.eye_array(2), [0, 1], **{"half_life": 100} | options)


@pytest.fixture
def days(tmp_path):
    X, y = drifting(4000)
    city = np.where(X[:, 2] > 0, "Oslo", np.where(np.arange(4000) < 3000, "Rome", "Bern"))
    table = pd.DataFrame({"late": np.where(y, "yes", "no"), "x": X[:, 0], "city": city})
    table[:2000].to_csv(tmp_path / "1.csv", index=False)
    table[2000:].to_csv(tmp_path / "2.csv", index=False)
    return tmp_path / "1.csv", tmp_path / "2.csv", tmp_path / "m.model"


def test_update_equals_partial_fit(onepass, days):
    first, second, path = days
    onepass("fit", first, "--target", "late", "--model", path, "--resumable", "--intervals")
    done = onepass("fit", second, "--update", path, "--target", "late", "--test", first, "--json")
    expected = op.fit(first, target="late", intervals="plug-in").partial_fit(second)
    model, report = op.LinearModel.load(path), json.loads(done.stdout)
    assert model.summary() == expected.summary()
    assert "city=Bern" in model.feature_names
    assert (report["examples"], report["progressive_loss"]) == (4000, expected.progressive_loss)
    assert report["test_auc"] == expected.evaluate(first).auc
    assert onepass("fit", first, "--update", path).status == 0  # and the day after


def test_an_update_remembers_what_to_do_about_missing_cells(onepass, days):
    first, second, path = days
    onepass("fit", first, "--target", "late", "--model", path, "--resumable", "--missing", "impute")
    second.write_text(second.read_text() + "yes,,Oslo\n")
    for flags, rows in (([], 4001), (["--missing", "drop"], 6001), ([], 8002)):
        done = onepass("fit", second, "--update", path, "--json", *flags)
        assert json.loads(done.stdout)["examples"] == rows


@pytest.mark.slow
def test_two_updates_at_once_lose_no_rows(onepass, days):
    first, second, path = days
    onepass("fit", first, "--target", "late", "--model", path, "--resumable")
    path.with_name("link").symlink_to(path)
    command = [sys.executable, "-m", "onepass_jax", "fit"]
    with subprocess.Popen([*command, "-", "--update", path], stdin=subprocess.PIPE) as early:
        # More than a pipe holds, so the write ends only once the model has been loaded.
        early.stdin.write(second.read_bytes() + b"\n" * 2**21)
        arguments = [*command, first, "--update", path.with_name("link")]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as late:
            told = late.stderr.readline()
            early.stdin.close()
            late.communicate()
    assert (early.returncode, late.returncode) == (0, 0)
    assert op.LinearModel.load(path).examples == 6000
    assert told.startswith("Waiting for another update")


def test_a_refused_update_leaves_the_model_as_it_was(onepass, days):
    first, second, path = days
    onepass("fit", first, "--target", "late", "--model", path)
    assert "--resumable" in onepass("fit", second, "--update", path).stderr
    onepass("fit", first, "--target", "late", "--model", path, "--resumable")
    saved = path.read_bytes()
    assert "--l2 was settled" in onepass("fit", second, "--update", path, "--l2", 1).stderr
    second.write_text(second.read_text() + "maybe,1,Oslo\n")
    assert "maybe" in onepass("fit", second, "--update", path).stderr
    assert path.read_bytes() == saved


def test_an_update_may_repeat_the_options_of_the_first_day(onepass, days):
    first, second, path = days
    same = ["--target", "late", "--ignore", "x", "--categorical", "city", "--l2", "1e-3"]
    same += ["--reference", "city=Rome", "--loss", "log", "--model", path, "--resumable"]
    assert onepass("fit", first, *same).status == 0
    assert onepass("fit", second, *same, "--update", path).status == 0
    for other in ("--ignore", "city"), ("--reference", "city=Oslo"), ("--categorical", "x"):
        assert f"{other[0]} was settled" in onepass("fit", second, "--update", path, *other).stderr
