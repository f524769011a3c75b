"""Metrics, chosen records and kept paths, against runs that NumPy repeats."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.studies.engine import scheduler
from onepass_jax.studies.engine.draws import Draws
from onepass_jax.studies.engine.measuring import statistics
from tests.designs import SMALL

KEY, SGD = jax.random.key(0), optax.sgd(0.1)
METRICS = {
    "first": lambda w: w[0],
    "outer": lambda w: jnp.outer(w, w),
    "top": lambda w: jnp.linalg.eigvalsh(jnp.outer(w, w))[-1],
    "is_large": lambda w: w[0] > 0.5,
}


def run(methods=None, problem=SMALL, **options):
    defaults = {"runs": 200, "steps": 40, "key": KEY, "forecast": False}
    return op.study(problem, methods or {"sgd": SGD}, **defaults | options)


def numpy_paths(steps, batch_size=1, gain=lambda step: 0.1):
    """Of the first 128 runs: (runs, steps, d)."""
    xs, ys = Draws.of(SMALL, KEY, 1).first_examples(steps * batch_size)
    w, path = np.zeros((2, 128)), []
    for step in range(steps):
        x, y = (z[step * batch_size : (step + 1) * batch_size] for z in (xs, ys))
        w = w - gain(step) * np.mean((np.sum(w * x, axis=1) - y)[:, None] * x, axis=0)
        path.append(w.T)
    return np.stack(path, axis=1)


@pytest.fixture(scope="module")
def result():
    return run(metrics=METRICS, record=[33, 7, 7], keep_paths=150)


def test_paths_are_the_estimates_at_the_chosen_steps_and_the_last(result):
    sgd = result["sgd"]
    assert (sgd.t.tolist(), sgd.paths.shape) == ([7, 33, 40], (150, 3, 2))
    np.testing.assert_allclose(sgd.paths[:128], numpy_paths(40)[:, sgd.t - 1], atol=1e-5)
    np.testing.assert_array_equal(sgd.paths[:, -1], sgd.estimates[:150])


def test_metrics_are_those_of_each_run(result):
    paths = run(record=[7, 33], keep_paths=999)["sgd"].paths.astype(float)
    expected = {
        "first": paths[..., 0],
        "outer": paths[..., None] * paths[..., None, :],
        "top": np.sum(paths**2, axis=-1),
        "is_large": 1.0 * (paths[..., 0] > 0.5),
        "squared_error": np.sum((paths - 1) ** 2, axis=-1),
    }
    for name, values in expected.items():
        found = {**result["sgd"].metrics, **result["sgd"].errors}[name]
        np.testing.assert_allclose(found.mean, values.mean(axis=0), atol=1e-5)
        np.testing.assert_allclose(found.stderr, values.std(axis=0, ddof=1) / 200**0.5, atol=1e-5)
        quantiles = np.quantile(values, [0.1, 0.5], axis=0)
        np.testing.assert_allclose(found.quantile([0.1, 0.5]), quantiles, atol=1e-5)


def test_the_means_count_runs_past_those_that_are_kept(result, monkeypatch):
    monkeypatch.setattr(statistics, "MOST_KEPT_RUNS", 100)
    cut, whole = run(metrics=METRICS, record=[7, 33])["sgd"].metrics, result["sgd"].metrics
    np.testing.assert_array_equal(cut["outer"].values, whole["outer"].values[:, :100])
    np.testing.assert_array_equal(cut["outer"].mean, whole["outer"].mean)


@pytest.mark.slow
def test_a_checkpoint_serves_metrics_that_come_later_and_a_file_keeps_them(result, tmp_path):
    run(record=[7, 33], checkpoint=tmp_path / "runs")
    resumed = run(metrics=METRICS, record=[7, 33], keep_paths=150, checkpoint=tmp_path / "runs")
    resumed.save(tmp_path / "result")
    loaded = op.StudyResult.load(tmp_path / "result")
    np.testing.assert_equal(dataclasses.asdict(loaded), dataclasses.asdict(result))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_the_accelerators_shape_records_the_same(result, engine, monkeypatch):
    monkeypatch.setattr(scheduler, "on_accelerator", lambda: True)
    found = run(metrics=METRICS, record=[7, 33], keep_paths=150, engine=engine)["sgd"]
    assert found.engine == engine
    np.testing.assert_allclose(found.paths, result["sgd"].paths, atol=1e-5)
    np.testing.assert_allclose(
        found.metrics["top"].values, result["sgd"].metrics["top"].values, atol=1e-4
    )


@pytest.mark.slow
def test_chosen_records_leave_the_verdict_as_it_was():
    options = {"problem": op.problems.gaussian_mean(), "runs": None, "steps": 160}
    wrong = op.Method(op.sgd(op.gains.inverse_time()), limit=2.0)
    usual, chosen = (
        run({"sgd": "sgd", "wrong": wrong}, record=x, **options) for x in (None, [150])
    )
    assert chosen["sgd"].t.tolist() == [150, 160]
    np.testing.assert_allclose(chosen["sgd"].exact.squared_error, [1 / 150, 1 / 160])
    assert [x[name].verdict for x in (usual, chosen) for name in x] == ["pass", "fail"] * 2


def test_a_metric_that_is_not_finite_is_warned_of_and_spoils_no_other():
    with pytest.warns(op.OnePassWarning, match="'root' is NaN or infinite in"):
        found = run(metrics={"root": lambda w: jnp.sqrt(w[0] - 0.1), **METRICS})["sgd"]
    assert np.isinf(found.metrics["root"].mean[0])
    assert np.isfinite(found.metrics["first"].mean).all()


def test_the_result_says_how_to_make_it_again(result):
    made = result.provenance
    key = jax.random.wrap_key_data(np.uint32(made["key"]), impl=made["key_impl"])
    np.testing.assert_array_equal(run(key=key).estimates["sgd"], result.estimates["sgd"])
    assert (made["dtype"], made["platform"]) == ("float32", jax.default_backend())
    assert made["versions"]["optax"] == optax.__version__
    assert run(key=jax.random.PRNGKey(7)).provenance["key"] == [0, 7]


@pytest.mark.slow
def test_batch_sizes_share_one_stream_and_resume(tmp_path):
    methods = {
        "own": op.Method(SGD, batch_size=4),
        "swept": op.sweep(SGD, batch_size=[1, 4]),
        "scaled": op.sweep(
            lambda batch_size: op.Method(optax.sgd(0.02 * batch_size), batch_size=batch_size),
            batch_size=[4],
        ),
    }
    found, again = (run(methods, steps=None, examples=40, checkpoint=tmp_path) for _ in range(2))
    for name, size, gain in [
        ("own", 4, 0.1),
        ("swept[batch_size=1]", 1, 0.1),
        ("swept[batch_size=4]", 4, 0.1),
        ("scaled[batch_size=4]", 4, 0.08),
    ]:
        expected = numpy_paths(40 // size, size, lambda _, gain=gain: gain)[:, -1]
        np.testing.assert_allclose(found.estimates[name][:128], expected, atol=1e-5)
        assert (found[name].t[-1], found[name].batch_size) == (40, size)
    np.testing.assert_equal(dataclasses.asdict(again), dataclasses.asdict(found))


def test_a_factory_that_cannot_be_traced_compiles_for_each_value():
    sweep = op.sweep(lambda end: optax.sgd(optax.cosine_decay_schedule(0.1, end)), end=[10, 40])
    found = run({"cosine": sweep})
    for end in (10, 40):
        path = numpy_paths(40, gain=lambda t, end=end: 0.05 * (1 + np.cos(np.pi * min(t / end, 1))))
        method = found[f"cosine[end={end}]"]
        np.testing.assert_allclose(method.estimates[:128], path[:, -1], atol=1e-5)
        assert method.hyperparameters == {"end": end}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": [jnp.sum]}, "dict from names to functions"),
        ({"metrics": {"squared_error": jnp.sum}}, "another name"),
        ({"metrics": {"m": lambda w: float(w[0])}}, "cannot be compiled"),
        ({"metrics": {"m": lambda w: w["bias"]}}, "'m' fails"),
        ({"metrics": {"m": lambda w, x: w}}, "called as metric"),
        ({"metrics": {"m": lambda w: {"a": w}}}, "must return a real number"),
        ({"record": []}, "must list steps"),
        ({"record": 10}, "must list steps"),
        ({"record": [0, 5]}, "Each step in record"),
        ({"record": [41]}, "runs end at step 40"),
        ({"keep_paths": -1}, "keep_paths"),
        ({"examples": 10}, "not both"),
        ({"batch_size": 10**9}, "smaller batch_size"),
        ({"methods": {"m": op.Method(SGD, batch_size=10**9)}}, "smaller batch_size"),
        ({"methods": op.sweep(SGD, batch_size=[0.5])}, "whole number"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(op.InputError, match=message):
        run(**options)
