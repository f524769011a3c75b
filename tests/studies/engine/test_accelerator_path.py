"""The shape that a study takes on a GPU or TPU, forced on any device and held to the CPU's."""

import collections
import contextlib
import dataclasses
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onepass_jax as op
from onepass_jax.studies.engine import draws, empirical, lanes, scheduler, tiles
from onepass_jax.studies.engine.stepping import FixedMethod
from onepass_jax.theory import precision
from tests.designs import SMALL

KEY = jax.random.key(0)
METHODS = {"asgd": op.asgd(0.1), "batch": "batch"}
LOGISTIC = op.problems.logistic_regression([1.0, 0.5])
slow = pytest.mark.slow


@contextlib.contextmanager
def shaped_for(device):
    """Tiles of at most 256 runs and stretches of 2 blocks, so that a small study has several."""
    sizes = {"_ACCELERATOR_BLOCKS": 2, "_MOST_BLOCKS_PER_STRETCH": 2}
    with mock.patch.multiple(scheduler, on_accelerator=lambda: device == "accelerator", **sizes):
        yield


def run(device, methods=METHODS, problem=SMALL, **options):
    with shaped_for(device):
        return op.study(
            problem,
            methods,
            **{"runs": 390, "steps": 1000, "key": KEY, "forecast": False} | options,
        )


def assert_same_runs(found, expected, tolerance=1e-4):
    for name in expected:
        for field in ("t", "estimates", "nonfinite", "diverged_runs"):
            ours, theirs = getattr(found[name], field), getattr(expected[name], field)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        ours, theirs = found[name].squared_error, expected[name].squared_error
        np.testing.assert_allclose(ours, theirs, rtol=10 * tolerance)


@slow
def test_the_two_shapes_give_the_same_runs():
    assert_same_runs(run("accelerator"), run("cpu"))


@slow
@pytest.mark.parametrize(
    ("problem", "method", "options"),
    [
        (SMALL, op.inference.plug_in(op.averaged(op.newton())), {"batch_size": 3, "steps": 211}),
        (SMALL, optax.noisy_sgd(0.05, key=KEY), {"steps": 33}),
        (SMALL, op.asgd(0.1), {"batch_size": 150, "steps": 7}),
        (LOGISTIC, "batch", {"steps": 450}),
        (LOGISTIC, op.Method(op.newton(), warm_start=250), {"steps": 450}),
        (op.problems.cauchy_density(), op.Method(op.sgd(0.1), warm_start=250), {"steps": 450}),
    ],
    ids=["intervals", "own key", "a block a step", "search", "warm start", "first guess"],
)
def test_each_kind_of_lane_gives_the_same_runs(problem, method, options):
    found, expected = (
        run(device, {"it": method}, problem, runs=130, **options)
        for device in ("accelerator", "cpu")
    )
    assert_same_runs(found, expected)
    if expected["it"].coverage is not None:
        np.testing.assert_allclose(
            found["it"].interval_length, expected["it"].interval_length, 1e-3
        )


@slow
def test_float64_and_runs_with_no_optimum(x64):
    problem = op.problems.logistic_regression([1.0], optimum=3.0)
    with warnings.catch_warnings(action="ignore", category=op.OnePassWarning):
        found, expected = (
            run(device, METHODS, problem, runs=128, steps=1) for device in ("accelerator", "cpu")
        )
    assert found["batch"].diverged
    assert_same_runs(found, expected, 1e-9)


@slow
@pytest.mark.parametrize(
    ("first", "second"),
    [("accelerator", "accelerator"), ("cpu", "accelerator"), ("accelerator", "cpu")],
)
def test_either_shape_extends_a_checkpoint_and_does_only_what_is_new(first, second, tmp_path):
    run(first, runs=256, steps=600, checkpoint=tmp_path)
    begun, begin = set(), tiles.begin
    with mock.patch.object(
        tiles, "begin", lambda tile, lane: begun.update(tile.draws.run_blocks) or begin(tile, lane)
    ):
        resumed = run(second, checkpoint=tmp_path)
    assert begun == {2, 3}
    assert_same_runs(resumed, run("cpu"))


@slow
def test_an_interrupted_study_resumes_exactly(tmp_path):
    advance = tiles.advance

    def interrupted(*arguments):
        yield next(advance(*arguments))
        raise KeyboardInterrupt

    with mock.patch.object(tiles, "advance", interrupted), pytest.raises(KeyboardInterrupt):
        run("accelerator", checkpoint=tmp_path, checkpoint_seconds=0)
    assert (tmp_path / "runs-0-255.npz").exists()
    resumed, whole = run("accelerator", checkpoint=tmp_path), run("accelerator")
    np.testing.assert_equal(dataclasses.asdict(resumed), dataclasses.asdict(whole))


@slow
def test_a_checkpoint_of_the_release_resumes(tmp_path):
    old = Path(__file__).parents[2] / "fixtures" / "study-checkpoint-v1"
    study = {"asgd": op.asgd(0.1), "newton": op.newton()}, op.problems.gaussian_mean()
    folder = shutil.copytree(old, tmp_path / "old")
    resumed = run("accelerator", *study, runs=200, steps=8, checkpoint=folder)
    assert_same_runs(resumed, run("cpu", *study, runs=200, steps=8))


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ([], [(0, 4), (4, 8)]),
        ([(0, 1)], [(0, 1), (1, 4), (4, 8)]),
        ([(0, 1), (0, 6)], [(0, 6), (6, 8)]),
        ([(2, 3), (9, 10)], [(0, 2), (2, 3), (3, 4), (4, 8)]),
        ([(0, 0), (1, 1.5)], [(0, 4), (4, 8)]),
    ],
)
def test_tiles_cover_each_run_once_whatever_was_saved(saved, expected):
    runs = [range(int(128 * first), int(128 * end)) for first, end in saved]
    assert [(tile[0], tile[-1] + 1) for tile in scheduler._cut(7, 4, runs)] == expected


@pytest.fixture
def calls(monkeypatch):
    """Counts the engine's compiled calls, and compiles them with no option, as for a GPU."""
    counts = collections.Counter()

    def jitted(function, *static, **_):
        compiled = jax.jit(function, static_argnames=static)

        def counted(*arguments):
            counts[function.__name__] += 1
            return compiled(*arguments)

        counted.eval_shape, counted.lower = compiled.eval_shape, compiled.lower
        return counted

    for module in (draws, empirical, lanes):
        monkeypatch.setattr(module, "jitted", jitted)
    return counts


def whole_tile(problem, method, records):
    """A tile's work as a function to trace. Tracing fails if the host ever reads a result."""
    truth, build = problem.truth(), FixedMethod.of(op.Method(method))
    both = [
        lanes.TransformLane(problem, truth, records, 0, build, {}, 0.95),
        lanes.BatchLane(problem, truth, records[-2:]),
    ]
    engine = scheduler.Engine(problem, truth, both, draws.Draws.of(problem, KEY, 1), 1024)
    with mock.patch.object(scheduler, "on_accelerator", return_value=True):
        tile = engine.tiles()[0]

    def work():
        progress = [tiles.begin(tile, lane) for lane in both]
        list(tiles.advance(tile, both, progress))
        return [at.observed for at in progress]

    return work


def test_a_tile_makes_few_calls_and_reads_nothing_back(calls):
    jax.eval_shape(whole_tile(SMALL, op.asgd(0.1), (7, 2500, 10_000)))
    assert calls == {
        "draw_many": 2,  # 50 blocks, in stretches of 32
        "begin": 1,
        "advance_fixed": 1 + (12 + 5) + (19 + 5) + 18,  # to step 7, 2,500, 6,400 and 10,000
        "observe": 3,
        "add_block": 50 + 1,  # one block has a record inside it
        "begin_search": 2,
    }


def teacher_problem():
    """Its examples have 6 numbers, and its sampler a 5→512→512 network."""
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=(512, n)).astype(np.float32) / n**0.5 for n in (5, 512))

    def sample(key):
        x = jax.random.normal(key, (5,))
        return x, jnp.tanh(second @ jnp.tanh(first @ x)).mean()

    def loss(w, example):
        return (w @ example[0] - example[1]) ** 2

    return op.Problem(loss=loss, sample=sample, init=np.zeros(5), optimum="unknown")


def tiles_on(memory, problem, runs):
    """The tiles of a long study, on an accelerator that has this many bytes."""
    build = FixedMethod.of(op.Method(optax.sgd(0.1)))
    lane = lanes.TransformLane(problem, None, (10_000,), 0, build, {}, 0.95)
    engine = scheduler.Engine(problem, None, [lane], draws.Draws.of(problem, KEY, 1), runs)
    device = type(jax.local_devices()[0])
    with (
        mock.patch.object(scheduler, "on_accelerator", return_value=True),
        mock.patch.object(device, "memory_stats", return_value={"bytes_limit": memory}),
    ):
        return engine.tiles()


def compiled_bytes(tile):
    own = tile.draws
    shape = own.block_steps, own.batch_size, 128
    arguments = own.sample_block, own.key, own.run_blocks, 0, shape, own.blocks_per_stretch
    program = jax.jit(draws.draw_many, static_argnums=(4, 5)).lower(*arguments).compile()
    usage = program.memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes


@slow
def test_a_stretch_is_sized_by_its_program_and_its_device():
    teacher = teacher_problem()
    for problem, memory, budget in (teacher, 80 * 2**30, 2**29), (SMALL, 2**30, 2**27):
        found = tiles_on(memory, problem, 5000)
        assert budget / 4 < compiled_bytes(found[0]) <= budget
        assert sum(tile.draws.runs for tile in found) >= 5000
    with pytest.raises(op.InputError, match=r"the device has 0\.03 GiB"):
        tiles_on(2**25, teacher, 5000)


def test_a_stretch_shrinks_until_the_very_program_fits(monkeypatch):
    def quadratic(own):
        return 2**23 * (len(own.run_blocks) * own.blocks_per_stretch) ** 2

    monkeypatch.setattr(draws.Draws, "stretch_bytes", quadratic)
    for runs in 256, 4096:
        assert quadratic(tiles_on(2**40, SMALL, runs)[0].draws) == 2**29


def test_the_cpus_shape_compiles_nothing_to_size_a_stretch():
    with mock.patch.object(draws.Draws, "stretch_bytes") as sized:
        run("cpu")
    assert not sized.mock_calls


def test_records_cross_to_the_host_once_for_each_tile():
    run("accelerator")
    with (
        mock.patch.object(jax, "device_get", wraps=jax.device_get) as transfers,
        mock.patch.object(jax, "block_until_ready", wraps=jax.block_until_ready) as waits,
    ):
        run("accelerator")
    assert (transfers.call_count, waits.call_count) == (2, 2 * 3)  # 2 tiles of 3 stretches
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(transfers.call_args.args))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("platform", ["cuda", pytest.param("tpu", marks=slow)])
def test_a_tile_lowers_to_loops_that_never_wait(platform, calls, assert_lowers):
    work = jax.jit(whole_tile(SMALL, op.averaged(op.newton()), (1, 201)))
    operations = list(equations(work.trace().jaxpr.jaxpr))
    assert not {"while", "cond"} & {each.primitive.name for each in operations}
    scans = [each.params for each in operations if each.primitive.name == "scan"]
    assert {(scan["length"], scan["unroll"]) for scan in scans} == {(200, 4), (20, 4)}
    code = assert_lowers(work, platform)
    assert "optimization_barrier" not in code
    assert all("HIGHEST" in product for product in re.findall(r"dot_general.*", code))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_samplers_products_are_at_the_highest_precision(platform, assert_lowers):
    problem = op.Problem(
        loss=lambda w, x: jnp.sum((w - x) ** 2),
        # Large enough to stay a product: a small one becomes exact sums.
        sample=lambda key: np.ones((2, 3000), np.float32) @ jax.random.normal(key, (3000,)),
        init=np.zeros(2),
    )
    arguments = problem.sample_block, KEY, np.arange(2), 0, (3, 1, 128)
    for draw in (lambda: draws.draw(*arguments)), (lambda: draws.draw_many(*arguments, 2)):
        (product,) = re.findall(r"dot_general.*", assert_lowers(jax.jit(draw), platform))
        assert "HIGHEST" in product


def hide_the_cpu(monkeypatch, devices):
    """As `JAX_PLATFORMS=cuda` does."""

    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return devices

    monkeypatch.setattr(jax, "local_devices", local_devices)


@slow
def test_theory_and_studies_need_no_cpu_backend(monkeypatch):
    hide_the_cpu(monkeypatch, jax.local_devices())
    problem = op.Problem(
        loss=lambda w, x: (w - x) ** 2, sample=jax.random.normal, init=1.0, samples=4096
    )
    assert op.theory.hessian(problem.loss, 0.0, np.ones(3)) == pytest.approx(2)
    assert problem.efficient_limit == pytest.approx(1, abs=0.1)
    assert run("accelerator", {"sgd": op.Method.sgd(0.1)}, runs=1, steps=20)["sgd"].exact


def test_a_tpu_with_no_cpu_is_refused_with_the_remedy(monkeypatch):
    hide_the_cpu(monkeypatch, [SimpleNamespace(platform="tpu")])
    with pytest.raises(op.InputError, match="JAX_PLATFORMS=tpu,cpu"):
        precision.host_cpu()


SCRIPT = """
import sys, jax, onepass_jax as op
from onepass_jax.studies.engine import scheduler
from onepass_jax.studies.fused import launch
jax.config.update("jax_num_cpu_devices", 3)
scheduler.on_accelerator = lambda: True
kernels, callback = set(), launch.callback
launch.architecture_of = lambda device: "new" if device.id else "old"
launch.callback = lambda code, kind, runs: kernels.add(kind) or callback(code, "cpu", runs)
problem = op.problems.gaussian_regression([1.0, 0.5])
methods, key = {"asgd": op.asgd(0.1)}, jax.random.key(0)
op.study(problem, methods, runs=390, steps=1000, key=key, engine="fused").save(sys.argv[1])
assert kernels == {"old", "new"}
"""


@slow
@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_several_devices_share_the_tiles(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "result"]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
    assert_same_runs(
        op.StudyResult.load(tmp_path / "result"), run("cpu", {"asgd": METHODS["asgd"]})
    )
