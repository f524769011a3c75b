import dataclasses
import io
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import onepass_jax as op
from tests.designs import SMALL

NAME = "_<b>$1 & $\\bad{</b>"


@pytest.fixture(scope="module")
def result():
    methods = {"sgd": "sgd", NAME: op.sweep(op.asgd, learning_rate=[0.1, 0.2])}
    return op.study(SMALL, methods, runs=20, steps=100, key=jax.random.key(0))


def test_saving_keeps_everything(result, tmp_path):
    result.save(tmp_path / "study")
    loaded = op.StudyResult.load(tmp_path / "study")
    np.testing.assert_equal(dataclasses.asdict(loaded), dataclasses.asdict(result))
    assert repr(loaded) == repr(result)


def test_saving_keeps_the_shape_of_the_parameters(result, tmp_path):
    class Layer(NamedTuple):
        w: np.ndarray

    one = np.ones((20, 1))
    tree = {"a": [one, (2 * one, None)], "b": {3: Layer(3 * one)}}
    method = dataclasses.replace(result["sgd"], estimates=tree)
    dataclasses.replace(result, methods={"sgd": method}).save(tmp_path / "study")
    loaded = op.StudyResult.load(tmp_path / "study").estimates["sgd"]
    np.testing.assert_equal(loaded, tree | {"b": {3: {"w": 3 * one}}})


def test_format_version_1_still_opens():
    old = op.StudyResult.load(Path(__file__).parents[1] / "fixtures" / "study-v1.npz")
    assert (old.problem, old.runs, old.efficient_limit) == ("Gaussian regression", 4, 3.0)
    for method in old.methods.values():
        squares = np.sum((method.estimates - 1.0) ** 2, axis=1)
        assert method.squared_error[-1] == pytest.approx(squares.mean())
    assert old["asgd[learning_rate=0.1]"].hyperparameters == {"learning_rate": 0.1}
    assert old["sgd"].exact.squared_error.shape == old["sgd"].t.shape
    assert "not-yet" in old.summary()


def test_names_stay_text_in_tables_and_plots(result):
    assert NAME in result.summary()
    assert "<b>" not in result._repr_html_()
    assert "&lt;b&gt;" in result.summary()._repr_html_()
    ax = result.plot()
    ax.figure.savefig(io.BytesIO())  # would fail if the name were parsed as a formula
    assert sum("<b>" in text.get_text() for text in ax.get_legend().texts) == 2


def test_the_plot_shows_t_times_the_error_the_curve_and_the_limits(result):
    sgd, lines = result["sgd"], [np.asarray(line.get_ydata()) for line in result.plot().lines]
    for expected in (
        sgd.t * sgd.squared_error,
        sgd.t * sgd.exact.squared_error,
        [sgd.limit] * 2,
        [3, 3],
    ):
        assert any(len(y) == len(expected) and np.allclose(y, expected) for y in lines)


def test_to_pandas(result):
    frame = result.to_pandas()
    rows = frame[frame["learning_rate"] == 0.2]
    np.testing.assert_array_equal(
        rows["squared_error"], result[f"{NAME}[learning_rate=0.2]"].squared_error
    )
    np.testing.assert_allclose(frame.squared_bias + frame.variance * 19 / 20, frame.squared_error)
