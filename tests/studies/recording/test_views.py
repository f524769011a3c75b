"""Comparisons, figures and exports of one study."""

import dataclasses
import io
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import onepass_jax as op
from onepass_jax.studies.results.exports import StudyTable

FIXTURES = Path(__file__).parents[2] / "fixtures"
MEAN, KEY = op.problems.gaussian_mean(), jax.random.key(0)
GAINS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
A, B = (f"sgd[learning_rate={gain},batch_size=1]" for gain in (0.3, 0.2))


def squared_error(gain, steps, batch_size=1):
    left = (1 - gain) ** (2 * steps)
    return left + gain / (2 - gain) / batch_size * (1 - left)


def sgd(learning_rate):
    def exact(problem, steps, batch_size):
        error = squared_error(learning_rate, steps, batch_size)
        return op.theory.Curve(error, 0 * error, error, error / 2)

    return op.Method(optax.sgd(learning_rate), exact=exact)


@pytest.fixture(scope="module")
def result():
    methods = {"sgd": op.sweep(sgd, learning_rate=GAINS, batch_size=[1, 2]), "plain": sgd(0.05)}
    metrics = {"t": lambda w: w[0], "powers": lambda w: jnp.array([w[0], w[0] ** 2])}
    options = {"runs": 512, "record": [5, 10], "examples": 20, "forecast": False}
    return op.study(MEAN, methods, key=KEY, metrics=metrics, **options)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def drawn(ax, y):
    lines = [np.asarray(line.get_ydata(), float) for line in ax.lines]
    return any(len(line) == len(y) and np.allclose(line, y) for line in lines)


def test_a_comparison_is_a_paired_t_test(result):
    found = result.compare(A, B)
    a, b = ((np.float64(result.estimates[name][:, 0]) - 1) ** 2 for name in (A, B))
    statistic = found.difference[-1] / found.difference_stderr[-1]
    assert statistic == pytest.approx(scipy.stats.ttest_rel(a, b).statistic)
    assert found.difference_stderr[-1] < result[A].squared_error_stderr[-1] / 2
    scaled = result.compare(A, B, scaled=True)
    np.testing.assert_allclose(scaled.difference_stderr, found.t * found.difference_stderr)
    assert scaled.summary().to_pandas()["ratio"].tolist() == found.ratio.tolist()
    assert drawn(found.plot(), found.ratio)


def test_comparisons_of_arrays_and_across_batch_sizes(result):
    other = "sgd[learning_rate=0.3,batch_size=2]"
    found = result.compare(A, other, "powers")
    assert (found.t.tolist(), found.ratio.shape) == ([10, 20], (2, 2))
    means = result[A].metrics["powers"].mean[1:], result[other].metrics["powers"].mean
    np.testing.assert_allclose(found.ratio, means[0] / means[1])
    one = result.compare(A, other, ("powers", 1))
    np.testing.assert_allclose(one.ratio_stderr, found.ratio_stderr[:, 1])
    assert "[1]" in found.summary()


@pytest.mark.slow
def test_the_standard_errors_cover():
    """Each 400 runs give one interval for the difference, and one for the ratio."""
    methods, studies = {"a": optax.sgd(0.3), "b": optax.sgd(0.2)}, 300
    options = {"record": [10], "key": KEY, "forecast": False, "control": False}
    whole = op.study(MEAN, methods, runs=400 * studies, **options)

    def part(method, runs):
        errors = method.errors["squared_error"]
        values = errors.values[:, runs]
        errors = {"squared_error": dataclasses.replace(errors, values=values, mean=values.mean(1))}
        return dataclasses.replace(method, errors=errors, diverged_runs=method.diverged_runs[runs])

    a, b, covered = squared_error(0.3, 10), squared_error(0.2, 10), []
    for runs in np.arange(whole.runs).reshape(studies, -1):
        parts = {name: part(whole[name], runs) for name in methods}
        c = dataclasses.replace(whole, methods=parts).compare("a", "b")
        z = (c.difference - (a - b)) / c.difference_stderr, (c.ratio - a / b) / c.ratio_stderr
        covered.append(np.abs(z)[:, 0, None] < scipy.stats.norm.ppf([0.75, 0.975]))
    for shares in np.mean(covered, axis=0):
        levels = np.array([0.5, 0.95])
        assert (np.abs(shares - levels) < 4 * np.sqrt(levels * (1 - levels) / studies)).all()


def test_a_comparison_says_when_it_cannot_be_made(result):
    with pytest.raises(op.InputError, match="each run's own variance"):
        result.compare(A, B, "variance")
    old = op.StudyResult.load(FIXTURES / "study-v2.npz")
    with pytest.raises(op.InputError, match="before version 3"):
        old.compare(*list(old)[:2])
    zero = result[A].errors["squared_error"]
    zero = dataclasses.replace(zero, mean=0 * zero.mean, values=0 * zero.values)
    flat = dataclasses.replace(result[A], errors={"squared_error": zero}, controlled={})
    with pytest.warns(op.OnePassWarning, match="zero for both"):
        dataclasses.replace(result, methods={"flat": flat}).compare("flat", "flat")


def test_plots_against_time(result):
    method = result[A]
    assert drawn(result.plot(y="excess_risk", methods=A), squared_error(0.3, method.t) / 2)
    assert drawn(result.plot(y="t", methods=A, scaled=True), method.t * method.metrics["t"].mean)
    ax = result.plot(y=("powers", 1), x="step", methods=[A], quantiles=(0.1, 0.9))
    assert drawn(ax, np.median(method.metrics["powers"].values[..., 1], axis=1))


def test_a_plot_against_a_hyperparameter(result):
    ax = result.plot(y="squared_error", x="learning_rate", t=10)
    assert drawn(ax, squared_error(np.array(GAINS), 5, batch_size=2))
    assert drawn(
        ax, [result[f"sgd[learning_rate={x:g},batch_size=1]"].squared_error[1] for x in GAINS]
    )
    assert drawn(ax, [result["plain"].squared_error[1]] * 2)
    labels = [text.get_text() for text in ax.get_legend().texts]
    assert labels[:3] == ["sgd[batch_size=1]", "sgd[batch_size=2]", "plain"]


def test_twenty_methods_look_different_and_the_legend_covers_none(result):
    ax = result.plot()
    ax.figure.savefig(io.BytesIO())
    handles = ax.get_legend().legend_handles[: len(result)]
    assert len({str(handle.get_color()) for handle in handles}) == len(result) == 21
    legend = ax.get_legend().get_window_extent()
    assert ax.get_window_extent().x1 <= legend.x0 < legend.x1 <= ax.figure.bbox.x1
    assert legend.y0 >= 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "loss"}, "Choose one of: squared_error"),
        ({"y": ("powers", 2)}, "no entry 2"),
        ({"x": "momentum"}, "t, step, learning_rate, batch_size"),
        ({"methods": ["adam"]}, "No method or sweep"),
        ({"x": "learning_rate", "t": 5}, "no record at t = 5"),
        ({"t": 10}, "Name one as x"),
        ({"quantiles": 0.5}, "a pair"),
        ({"quantiles": (10, 90)}, "from 0 to 1"),
    ],
)
def test_a_plot_names_a_bad_argument(result, options, message):
    with pytest.raises(op.InputError, match=message):
        result.plot(**options)


def test_xarray_has_a_dimension_for_each_hyperparameter(result):
    pytest.importorskip("xarray")
    data = result.to_xarray()
    assert data.powers.dims == ("optimizer", "learning_rate", "batch_size", "t", "powers_axis_0")
    one = data.sel(optimizer="sgd", learning_rate=0.3, batch_size=2)
    method = result["sgd[learning_rate=0.3,batch_size=2]"]
    np.testing.assert_array_equal(one.squared_error, [np.nan, *method.squared_error])
    np.testing.assert_array_equal(one.powers_stderr[1:], method.metrics["powers"].stderr)
    assert (data.t_metric.sel(optimizer="plain") == result["plain"].metrics["t"].mean).all()


def test_frames_hold_the_metrics_under_names_of_their_own(result):
    rows = result.to_pandas().query("learning_rate == 0.3 and batch_size == 1")
    assert rows["t"].tolist() == [5, 10, 20]
    np.testing.assert_array_equal(rows["t_metric"], result[A].metrics["t"].mean)
    np.testing.assert_array_equal(
        rows["powers[1]_stderr"], result[A].metrics["powers"].stderr[:, 1]
    )
    row = result.summary().to_pandas().set_index("method").loc[A]
    assert (row["t"], row["measured"], row["learning_rate"]) == (20, result[A].measured, 0.3)


@given(st.text("ab_*`|\\[]()<>&$~!#:", min_size=1, max_size=8))
def test_a_name_stays_text_in_markdown(name):
    text = StudyTable.of_data("", [["method", "t"], [name, "1"]], {}).to_markdown()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    cell = [token.children for token in tokens if token.type == "inline"][2]
    assert [(part.type, part.content) for part in cell] == [("text", name)]


def test_a_name_stays_text_in_latex():
    text = StudyTable.of_data("", [["t·MSE"], [r"[a_b] 5% & \x|"]], {}).to_latex()
    assert r"t$\cdot$MSE" in text
    assert r"{[}a\_b{]} 5\% \& \textbackslash{}x\textbar{}" in text


def test_format_version_3_still_opens():
    old = op.StudyResult.load(FIXTURES / "study-v3.npz")
    for method in old.methods.values():
        assert method.paths.shape == (2, len(method.t), 1)
        np.testing.assert_allclose(method.metrics["first"].values[-1], method.estimates[:, 0])
    assert old["sgd[batch_size=2]"].batch_size == 2
    assert old.compare(*old).t.tolist() == [4, 8]
    assert old.provenance["key"] == [0, 0]


def test_format_version_4_still_opens_and_draws_no_untrusted_step():
    old = op.StudyResult.load(FIXTURES / "study-v4.npz")
    found = old["adam"].forecast
    assert found.t.tolist() == [300, 1500]
    np.testing.assert_allclose(found.squared_error, [np.nan, 0.0421], rtol=1e-3)
    assert found.reason.startswith("No forecast can be trusted")
    assert np.isnan(found.plot().lines[0].get_ydata()[0])
