"""Studies without covariances, and without a known optimum."""

import dataclasses
import gzip
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.methods.standard import standard_methods
from onepass_jax.studies.engine import scheduler, tiles

KEY = jax.random.key(0)
WIDE = op.problems.gaussian_regression(1 / np.arange(1, 102))  # its records are reduced at once
METHODS, METRICS = {"sgd": optax.sgd(0.05)}, {"first": lambda w: w[0]}


def run(problem=WIDE, methods=METHODS, **options):
    defaults = {"runs": 130, "steps": 8, "key": KEY, "forecast": False}
    defaults |= {"covariances": False, "metrics": METRICS, "keep_paths": 2}
    return op.study(problem, methods, **defaults | options)


def assert_close(found, expected, atol=1e-12):
    for name in ("squared_error", "excess_risk_stderr", "bias", "variances", "estimates", "paths"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=atol)
    np.testing.assert_allclose(*(x.metrics["first"].values for x in (found, expected)), atol=atol)


@pytest.mark.slow
def test_without_covariances_all_else_is_the_same():
    light, full = run(), run(covariances=True)
    assert light["sgd"].covariance is None
    assert_close(light["sgd"], full["sgd"])
    np.testing.assert_allclose(light.efficient_covariance, np.diag(full.efficient_covariance))


@pytest.mark.slow
def test_the_accelerators_shape_reduces_the_same(monkeypatch):
    expected = run()["sgd"]
    monkeypatch.setattr(scheduler, "on_accelerator", lambda: True)
    assert_close(run()["sgd"], expected, atol=1e-4)


@pytest.mark.parametrize(
    "problem",
    [
        op.problems.gaussian_regression([0.3, 1.0, 0.5], noise_slope=[1.0, 0.0, 2.0], init=-2.0),
        pytest.param(op.problems.gaussian_mean([1.0, 4.0], noise_std=3), marks=pytest.mark.slow),
    ],
)
def test_standard_methods_need_only_the_diagonals(problem):
    for name in ("sgd", "asgd"):
        light, full = (getattr(standard_methods(problem, 4, x), name) for x in (True, False))
        assert light[1:] == full[1:]
        np.testing.assert_allclose(light.method.limit, np.diag(full.method.limit))
        curves = (x.method.exact(problem, np.array([3, 300]), 4) for x in (light, full))
        np.testing.assert_allclose(*curves)


@pytest.mark.slow
def test_covariances_that_cannot_fit_are_left_out_or_refused():
    huge = op.problems.gaussian_mean(np.ones(200_000))
    found = run(huge, {"sgd": op.Method.sgd(0.5)}, covariances=None, runs=2, steps=1)["sgd"]
    assert found.covariance is None
    assert abs(found.squared_error[0] / 200_000 - 0.5) < 0.01  # 10 standard errors
    for options, message in [
        ({"covariances": True}, "Pass covariances=False"),
        ({"methods": ["newton"]}, "Hessian"),
        ({"methods": {"mine": op.newton()}}, "diagonal=True"),
    ]:
        with pytest.raises(op.InputError, match=message):
            run(huge, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then", "redone"),
    [
        ({}, {}, set()),
        ({}, {"steps": 20}, set()),
        ({}, {"steps": 4}, {0, 128}),
        ({}, {"runs": 140}, {128}),
        ({"covariances": True}, {"steps": 20}, set()),
    ],
)
def test_reduced_records_resume(first, then, redone, tmp_path, monkeypatch):
    expected, begun, begin = run(**then), set(), tiles.begin
    run(checkpoint=tmp_path, **first)
    monkeypatch.setattr(tiles, "begin", lambda *a: begun.add(a[0].draws.first_run) or begin(*a))
    found = run(checkpoint=tmp_path, **then)
    np.testing.assert_equal(dataclasses.asdict(found), dataclasses.asdict(expected))
    assert begun == redone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"metrics": {"first": lambda w: w[1]}}, "another metric 'first'"),
        ({"metrics": {}}, "another set of metrics"),
        ({"keep_paths": 3}, "keep_paths"),
        ({"covariances": True}, "covariances=False"),
    ],
)
def test_reduced_records_refuse_what_they_cannot_give(other, message, tmp_path):
    run(checkpoint=tmp_path)
    with pytest.raises(op.InputError, match=message):
        run(checkpoint=tmp_path, **other)


def test_checkpoint_version_2_still_resumes(tmp_path, monkeypatch):
    old = Path(__file__).parents[2] / "fixtures" / "study-checkpoint-v2"
    expected = run(runs=2, record=[8])["sgd"]
    monkeypatch.setattr(tiles, "begin", None)
    found = run(runs=2, record=[8], checkpoint=shutil.copytree(old, tmp_path / "old"))["sgd"]
    assert_close(found, expected, atol=1e-4)


@pytest.mark.slow
def test_with_no_optimum_the_default_metric_is_the_loss_on_fresh_examples(tmp_path):
    problem = op.Problem(
        loss=lambda w, x: (w["a"] * w["b"] - x) ** 2 / 2,
        sample=lambda key: 2 + jax.random.normal(key),
        init={"a": 1.0, "b": 0.5},
        optimum="unknown",
    )
    methods = {"sgd": optax.sgd(0.05), "wild": optax.sgd(5.0)}
    with pytest.warns(op.OnePassWarning, match="of wild diverged"):
        result = op.study(problem, methods, steps=50, key=KEY, checkpoint=tmp_path / "runs")
    sgd, ends = result["sgd"], result.estimates["sgd"]
    risk = ((ends["a"] * ends["b"] - 2) ** 2 + 1) / 2
    assert abs(sgd.metrics["loss"].mean[-1] - risk.mean()) < 5 * np.sqrt(0.6 / 4096)
    assert (sgd.squared_error, sgd.verdict, result["wild"].verdict) == (None, None, "fail")
    result.save(tmp_path / "result")
    assert "loss" in op.StudyResult.load(tmp_path / "result").summary()
    for options, message in [
        ({"methods": ["asgd"], "steps": 5}, "Give a transform"),
        ({"methods": methods}, "Pass steps="),
        ({"methods": op.Method(op.sgd(0.1), limit="efficient"), "steps": 5}, "Omit limit"),
    ]:
        with pytest.raises(op.InputError, match=message):
            op.study(problem, key=KEY, **options)


@pytest.mark.slow
def test_a_flax_student_learns_its_teacher():
    nn = pytest.importorskip("flax.linen")
    net = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(1)])
    teacher, student = (net.init(jax.random.key(seed), jnp.ones(3)) for seed in (1, 2))

    def sample(key):
        z = jax.random.normal(key, (4,))
        return z[:3], net.apply(teacher, z[:3])[0] + 0.1 * z[3]

    def loss(params, example):
        return (net.apply(params, example[0])[0] - example[1]) ** 2 / 2

    problem = op.Problem(loss=loss, sample=sample, init=student, optimum="unknown")
    result = op.study(problem, {"adam": optax.adam(0.01)}, steps=500, batch_size=8, key=KEY)
    losses = result["adam"].metrics["loss"].mean
    assert problem.size == 21
    assert 0.0045 < losses[-1] < losses[0] / 5  # the noise alone leaves 0.005


@pytest.mark.slow
@pytest.mark.parametrize(("sampling", "accelerated"), [("replacement", True), ("reshuffle", False)])
def test_a_few_runs_of_a_large_model_are_the_first_of_many(
    sampling, accelerated, tmp_path, monkeypatch
):
    monkeypatch.setattr(scheduler, "on_accelerator", lambda: accelerated)
    problem = op.problems.from_data(
        np.random.default_rng(0).normal(size=(5, 1000)),
        loss=lambda w, x: jnp.sum((w - x) ** 2),
        init=np.zeros(1000),
        optimum="unknown",
        sampling=sampling,
    )
    run(problem, runs=3, steps=4, checkpoint=tmp_path)
    few, many = run(problem, runs=3, checkpoint=tmp_path), run(problem, runs=128)
    assert [path.name for path in tmp_path.glob("*runs-*")] == ["runs-0-2.npz"]
    np.testing.assert_allclose(few.estimates["sgd"], many.estimates["sgd"][:3], atol=1e-6)


@pytest.mark.slow
def test_an_mlp_learns_mnist(data_dir):
    def read(name, offset):
        return np.frombuffer(gzip.decompress((data_dir / "mnist" / name).read_bytes()), "u1")[
            offset:
        ]

    images = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 784) / np.float32(255)
    digits = read("t10k-labels-idx1-ubyte.gz", 8).astype(np.int32)
    nn = pytest.importorskip("flax.linen")
    net = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
    problem = op.problems.from_data(
        (images[:8000], digits[:8000]),
        loss=lambda w, z: -jax.nn.log_softmax(net.apply(w, z[0]))[z[1]],
        init=net.init(KEY, images[0]),
        optimum="unknown",
    )
    metrics = {"right": lambda w: jnp.mean(net.apply(w, images[8000:]).argmax(1) == digits[8000:])}
    result = run(problem, optax.adam(3e-3), runs=4, steps=200, batch_size=32, metrics=metrics)
    assert result["method"].metrics["right"].mean[-1] > 0.85
