"""The fused engine gives XLA's runs, says when it is not used, and compiles for a GPU."""

import inspect
import json
import logging
import re
import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.studies.engine import scheduler
from onepass_jax.studies.fused import elementwise, launch
from tests.designs import SMALL

pytestmark = pytest.mark.usefixtures("compiler")
slow = pytest.mark.slow
KEY = jax.random.key(0)
ASGD = op.asgd(0.1)
WARM_NEWTON = op.Method(op.newton(), warm_start=20)


def run(engine, methods, problem=SMALL, **options):
    options = {"runs": 130, "steps": 230, "key": KEY, "engine": engine, "forecast": False} | options
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* runs of ", op.OnePassWarning)  # divergence
        return op.study(problem, methods, **options)


def engines(result):
    return {name: result[name].engine for name in result}


def assert_same_runs(found, expected, tolerance=1e-4):
    for name in expected:
        ours, theirs = (jax.tree.leaves(each[name].estimates) for each in (found, expected))
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
        ours, theirs = found[name].squared_error, expected[name].squared_error
        np.testing.assert_allclose(ours, theirs, rtol=10 * tolerance)


def assert_fused_as_xla(methods, problem=SMALL, tolerance=1e-4, **options):
    found = run("fused", methods, problem, **options)
    assert set(engines(found).values()) == {"fused"}
    assert_same_runs(found, run("xla", methods, problem, **options), tolerance)


@pytest.fixture
def kernels(monkeypatch):
    """The source of each kernel that is traced during the test."""
    sources, callback = set(), launch.callback
    monkeypatch.setattr(launch, "callback", lambda *a: sources.add(a[0]) or callback(*a))
    return sources


@slow
def test_one_kernel_serves_a_sweep_and_compiles_for_a_gpu(kernels, nvrtc, monkeypatch):
    monkeypatch.setattr(scheduler, "on_accelerator", lambda: True)
    methods = {"it": op.sweep(lambda rate: op.asgd(rate), rate=[0.05, 0.1])}
    assert_fused_as_xla(methods)
    (source,) = kernels  # the one that was checked on 128 runs is the one that ran on 256
    nvrtc(source)


def test_each_gpu_loads_a_binary_of_its_own_architecture(nvrtc, monkeypatch):
    from cuda.bindings import driver

    loaded = []
    monkeypatch.setattr(driver, "cuLibraryLoadData", lambda x, *_: loaded.append(x) or (0, None))
    monkeypatch.setattr(driver, "cuLibraryGetKernel", lambda *_: (0, None))
    source = launch.Source("float* out", "out[run] = first;")
    for capability in "8.0", "9.0", "8.0":
        device = SimpleNamespace(platform="gpu", compute_capability=capability)
        launch.callback(source, launch.architecture_of(device), 128)
    assert [re.search(rb"-arch (sm_\d+)", binary)[1] for binary in loaded] == [b"sm_80", b"sm_90"]


@slow
def test_the_result_says_which_engine_each_method_had(caplog, tmp_path):
    methods = {"asgd": ASGD, "noisy": optax.noisy_sgd(0.05, key=KEY), "batch": "batch"}
    with caplog.at_level(logging.INFO, "onepass_jax"):
        found = run("fused", methods)
    assert engines(found) == {"asgd": "fused", "noisy": "xla", "batch": "xla"}
    assert "noisy runs on XLA, as it needs numbers of type key" in caplog.text
    expected = run("xla", methods)
    assert_same_runs(found, expected)
    assert "engine" in found.summary()
    assert "engine" not in expected.summary()
    found.save(tmp_path / "result")
    assert engines(op.StudyResult.load(tmp_path / "result")) == engines(found)


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        pytest.param("sub", "{0} - 1.01f * {1}", "128 of 128 runs differ", id="wrong"),
        pytest.param("mul", "{0} times {1}", "error", id="refused by the compiler", marks=slow),
    ],
)
def test_a_faulty_kernel_is_not_used(name, wrong, message, monkeypatch):
    monkeypatch.setitem(elementwise._FORMS, name, wrong)
    holds_a_huge_number = optax.GradientTransformation(lambda _: 1e30, lambda g, s, _: (g, s))
    methods = {"mine": optax.chain(holds_a_huge_number, optax.sgd(0.1))}
    with pytest.warns(op.OnePassWarning, match=f"(?s)mine runs on XLA.*{message}"):
        found = run("fused", methods)
    assert engines(found) == {"mine": "xla"}
    assert_same_runs(found, run("xla", methods), tolerance=0)


def test_what_a_device_lacks_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(op.InputError, match=r"there is no c\+\+"):
        launch.require_compiler(SimpleNamespace(platform="cpu"))
    with pytest.raises(op.InputError, match="the device is TPU v4"):
        launch.require_compiler(SimpleNamespace(platform="tpu", device_kind="TPU v4"))
    monkeypatch.setattr(launch.importlib.util, "find_spec", lambda name: None)
    gpu = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version="cuda 13000"))
    with pytest.raises(op.InputError, match=r"\.\[cuda\]"):
        launch.require_compiler(gpu)
    with pytest.raises(op.InputError, match="Unknown engine 'cuda'"):
        run("cuda", {"asgd": ASGD})


def optimisers():
    """Optax's whole optimisers, as opposed to the links of a chain."""
    return [
        name
        for name, factory in vars(optax).items()
        if inspect.isfunction(factory) and factory.__module__ == optax.sgd.__module__
    ]


NO_KERNEL = {"noisy_sgd"}  # it holds a random key


@slow
@pytest.mark.parametrize("name", optimisers())
def test_each_optimiser_of_optax(name, kernels, nvrtc, x64):
    factory = getattr(optax, name)
    parameters = inspect.signature(factory).parameters
    given = {"learning_rate": 0.03, "key": KEY}
    methods = {name: factory(**{key: x for key, x in given.items() if key in parameters})}
    options = {"runs": 8, "steps": 12, "batch_size": 2}
    if name in NO_KERNEL:
        assert engines(run("fused", methods, **options)) == {name: "xla"}
    else:
        # Some of them keep a schedule or a moment in float32, even in float64 mode.
        assert_fused_as_xla(methods, tolerance=1e-6, **options)
        nvrtc(*kernels)


@slow
@pytest.mark.parametrize(
    "method",
    [
        op.inference.random_scaling(ASGD),
        op.inference.plug_in(op.averaged(op.newton())),
        optax.MultiSteps(optax.rmsprop(0.01), 3),
        optax.lookahead(optax.sgd(0.1), 5, 0.5),
        optax.apply_if_finite(optax.adam(optax.cosine_decay_schedule(0.02, 100)), 2),
    ],
    ids=["random scaling", "plug-in", "MultiSteps", "lookahead", "apply_if_finite"],
)
def test_wrappers_and_batches(method):
    assert_fused_as_xla({"it": method}, batch_size=3)


PROBLEMS = {
    "gaussian_mean": lambda: op.problems.gaussian_mean([1.0, 2.0]),
    "gaussian_regression": lambda: SMALL,
    "logistic_regression": lambda: op.problems.logistic_regression([1.0, 0.5]),
    "randhie": op.problems.randhie,
    "from_data": lambda: op.problems.from_data(
        (np.linspace(-1, 1, 40)[:, None], np.arange(40) % 3), loss="poisson", l2=0.1
    ),
    "gaussian_density": op.problems.gaussian_density,
    "multivariate_gaussian_density": lambda: op.problems.multivariate_gaussian_density(
        [0.3, 0.0], [[1.0, 0.2], [0.2, 1.0]]
    ),
    "poisson_density": lambda: op.problems.poisson_density(2.0),
    "categorical_density": lambda: op.problems.categorical_density([0.2, 0.3, 0.5]),
    "gamma_density": lambda: op.problems.gamma_density(3.0),
    "cauchy_density": op.problems.cauchy_density,
}


@slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_each_built_in_problem(name, kernels, nvrtc):
    methods = {"asgd": op.asgd(0.005)}
    if name in ("randhie", "gamma_density"):  # curvature from factors, and from the loss itself
        methods["newton"] = op.newton(damping=50.0)
    assert_fused_as_xla(methods, PROBLEMS[name](), runs=16, steps=40)
    for source in kernels:
        nvrtc(source)


@slow
@pytest.mark.filterwarnings("ignore:Differences of the gradient")  # of the stand-in for H
def test_a_pytree_of_parameters_and_a_loss_that_indexes_by_label():
    def sample(key):
        label_key, input_key = jax.random.split(key)
        label = jax.random.randint(label_key, (), 0, 3)
        return {"x": jax.random.normal(input_key, (2,)) + label, "label": label}

    def loss(params, example):
        scores = jax.nn.log_softmax(params["w"] @ example["x"] + params["b"])
        return optax.tree.norm(params, squared=True) / 10 - scores[example["label"]]

    init = {"w": np.zeros((3, 2)), "b": np.zeros(3)}
    # Only the runs are compared, so spare the search for the true w*, H and G.
    stand_ins = {"optimum": init, "hessian": np.eye(9), "gradient_covariance": np.eye(9)}
    problem = op.Problem(loss=loss, sample=sample, init=init, **stand_ins)
    assert_fused_as_xla({"asgd": ASGD}, problem, runs=8, steps=30)


@slow
def test_float64(x64):
    assert_fused_as_xla({"newton": op.averaged(op.newton())}, tolerance=1e-12)


@slow
def test_the_same_runs_diverge_and_turn_to_nan():
    def sample_block(key, shape):
        x = jax.random.normal(key, shape)
        return jnp.where(x > 2.7, jnp.nan, x)

    known = {"optimum": 0.0, "hessian": 1.0, "gradient_covariance": 1.0, "init": 1.0}
    gaps = op.Problem(loss=lambda w, x: (w - x) ** 2 / 2, sample_block=sample_block, **known)
    clipped = optax.chain(optax.clip(1.0), optax.sgd(0.1))  # C's own fmin would drop the NaN
    for problem, method in (gaps, clipped), (SMALL, optax.sgd(20.0)):
        found, expected = (run(e, {"it": method}, problem)["it"] for e in ("fused", "xla"))
        assert found.engine == "fused"
        assert found.nonfinite[0] < found.nonfinite[-1] == expected.nonfinite[-1]
        np.testing.assert_array_equal(np.isnan(found.estimates), np.isnan(expected.estimates))
        np.testing.assert_array_equal(found.diverged_runs, expected.diverged_runs)


@slow
def test_a_large_step_runs_on_xla():
    problem = op.problems.gaussian_regression(np.ones(80))
    found = run("fused", {"asgd": op.asgd(0.01), "newton": op.newton()}, problem, runs=2, steps=3)
    assert engines(found) == {"asgd": "fused", "newton": "xla"}


@slow
@pytest.mark.parametrize("order", [("xla", "fused"), ("fused", "xla")])
def test_either_engine_resumes_the_others_checkpoint(order, tmp_path):
    methods = {"asgd": ASGD, "newton": WARM_NEWTON}
    run(order[0], methods, steps=100, checkpoint=tmp_path)
    resumed = run(order[1], methods, steps=400, checkpoint=tmp_path)
    assert_same_runs(resumed, run("xla", methods, steps=400))


@slow
def test_verify_takes_the_engine(onepass, tmp_path, monkeypatch):
    def two_methods(problem, methods, **options):  # which are compiled already
        return study(SMALL, {"asgd": ASGD, "batch": "batch"}, **options)

    study = op.study
    monkeypatch.setattr(sys.modules["onepass_jax.studies"], "study", two_methods)
    options = "verify", "--problem", "mean", "--runs", 128, "--steps", 50, "--out", tmp_path
    (report,) = json.loads(onepass(*options, "--engine", "fused", "--json").stdout)["studies"]
    had = {method["method"]: method["engine"] for method in report["methods"]}
    assert had == {"asgd": "fused", "batch": "xla"}
    assert onepass(*options, "--engine", "gpu").status == 2
