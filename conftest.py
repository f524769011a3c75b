"""Fixtures and settings for the tests and the doctests."""

import importlib.metadata
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """The quick tests are mostly compilation, so hurry it. The slow ones compile as users do."""
    if config.option.markexpr == "not slow":
        flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
        release = tuple(map(int, importlib.metadata.version("jaxlib").split(".")[:2]))
        if release == (0, 10):
            flags += " --xla_cpu_use_fusion_emitters=false"
        if release <= (0, 12):  # a flag that XLA does not know ends the process
            os.environ.setdefault("XLA_FLAGS", flags)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests on real data, and those that lower for accelerators, belong to the slow tier."""
    for item in items:
        if {"data_dir", "assert_lowers"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    """Many tests, and the processes that they start, build the same programs anew."""
    import jax

    options = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


class DataFolder(type(Path())):
    """A folder of data sets. A test that asks it for a set that it lacks is skipped."""

    def __truediv__(self, name):
        if not Path(self, folder := Path(name).parts[0]).exists():
            pytest.skip(f"ONEPASS_DATA has no folder {folder}")
        return Path(self, name)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets named by ONEPASS_DATA; without it the test is skipped."""
    folder = os.environ.get("ONEPASS_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set ONEPASS_DATA to the folder of real data sets")
    return DataFolder(folder)


@pytest.fixture
def x64():
    """Run the test with JAX in float64 mode."""
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture
def compiled():
    """The names of the programs that XLA has been asked for so far, by any thread."""
    import jax

    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def onepass(capsys):
    """Run the `onepass` command in this process: `onepass("verify", "--json").status`."""
    from onepass_jax.cli.app import main

    def run(*arguments):
        with warnings.catch_warnings(action="default"), pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def assert_lowers():
    """Check that a jitted function lowers for an accelerator, and could run well on it."""
    import jax

    def check(function, platform, *arguments):
        text = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
        code = "\n".join(line for line in text.splitlines() if not line.startswith("#loc"))
        assert "callback" not in code
        assert "f64" not in re.sub(r'"0x\w+"', "", code)
        return code

    return check
