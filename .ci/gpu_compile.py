"""Compile the programs of `onepass verify` and `onepass benchmark` for an H100, with no GPU.

The commands run as on a GPU, but for `jax.jit`. A program that is meant for the device goes to
XLA's CUDA compiler, is checked, and returns zeros. What is meant for the host runs as usual.
So this shows what the programs are, and nothing of their results or their speed.
`.ci/gpu-compile` installs what this needs.
"""

import contextlib
import functools
import io
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import buffer_callback, topologies
from jax.extend.core import get_opaque_trace_state
from jax.sharding import SingleDeviceSharding

BUDGET = 512 * 2**20  # bytes, as docs/scaling.md states
LOOP, BRANCH = "a loop of no fixed length", "a branch that the host must wait for"
FLOAT64, MEMORY = "float64", "temporaries beyond the budget"

jax.config.update("jax_num_cpu_devices", 2)
STAND_IN, HOST = jax.devices()  # the first holds the zeros of the GPU
(H100,) = topologies.get_topology_desc(
    platform="cuda",
    topology="1x1x1",
    target_config=Path(__file__).with_name("h100.txtpb").read_text(),
).devices
UNTRACED, usual_jit = get_opaque_trace_state(), jax.jit


def flaws(program: jax.stages.Compiled) -> Iterator[str]:
    text = program.as_text()
    if any("known_trip_count" not in loop for loop in re.findall(r" while\(.*", text)):
        yield LOOP
    if " conditional(" in text:
        yield BRANCH
    if re.search(r"\b(f64|c128)\[", text):
        yield FLOAT64
    if program.memory_analysis().temp_size_in_bytes > BUDGET:
        yield MEMORY


class Program:
    """Compiled for the H100. It stands in for what `lower` and `compile` return, too."""

    def __init__(self, traced: jax.stages.Traced) -> None:
        self.name, self._shapes = traced.fun_name, traced.out_info
        compiled = traced.lower().compile()
        self.flaws, self.loops = list(flaws(compiled)), compiled.as_text().count(" while(")
        self.usage = compiled.memory_analysis()

    def compile(self) -> "Program":
        return self

    def memory_analysis(self) -> Any:
        return self.usage

    def __call__(self, *_: Any) -> Any:
        return self._zeros

    @functools.cached_property
    def _zeros(self) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._shapes)


programs: list[Program] = []


class Jit:
    """In place of `jax.jit`, so that whatever the package compiles passes through here."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._usual = usual_jit(function, **options)
        self._for_h100 = usual_jit(function, **options, in_shardings=SingleDeviceSharding(H100))
        self._known: dict[Any, Program] = {}
        self._program = functools.lru_cache(maxsize=None, typed=True)(self._find_program)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if _is_for_host() or get_opaque_trace_state() != UNTRACED:
            return self._usual(*arguments, **keywords)
        return self.lower(*arguments, **keywords)()

    def lower(self, *arguments: Any, **keywords: Any) -> Any:
        if _is_for_host():
            return self._usual.lower(*arguments, **keywords)
        leaves, structure = jax.tree.flatten((arguments, keywords))
        return self._program(structure, *map(_abstract, leaves))

    def _find_program(self, structure: Any, *leaves: Any) -> Program:
        arguments, keywords = jax.tree.unflatten(structure, leaves)
        traced = self._for_h100.trace(*arguments, **keywords)
        if traced.jaxpr not in self._known:
            self._known[traced.jaxpr] = Program(traced)
            programs.append(self._known[traced.jaxpr])
        return self._known[traced.jaxpr]


def _is_for_host() -> bool:
    return jax.config.jax_default_device == HOST


def _abstract(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array | np.ndarray):
        return leaf
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def as_custom_call(_callback: Any, like: Any) -> Callable[..., Any]:
    """A compiler with no device takes no Python callback, so give it the call that one becomes."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
    call = jax.ffi.ffi_call("xla_buffer_python_gpu_callback", shapes)
    return functools.partial(call, index=np.uint64(0))


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    with (
        mock.patch.multiple(
            jax,
            jit=Jit,
            default_backend=lambda: "gpu",
            local_devices=lambda backend=None: [HOST if backend == "cpu" else STAND_IN],
            device_count=lambda: 1,
            local_device_count=lambda: 1,
        ),
        mock.patch.object(buffer_callback, "buffer_callback", as_custom_call),
        warnings.catch_warnings(action="ignore"),  # of what the zeros seem to show
    ):
        yield


def check_the_check() -> None:
    """Each flaw must be found in a program that has it, or XLA's text has changed its form."""
    small, long = np.ones(8, np.float32), jax.ShapeDtypeStruct((2**28,), np.float32)
    cases = {
        LOOP: (lambda x: jax.lax.while_loop(lambda x: x[0] < 9, jnp.exp, x), small),
        BRANCH: (lambda x: jax.lax.cond(x[0] < 9, jnp.cumsum, jnp.sort, x), small),
        FLOAT64: (lambda x: jnp.exp(x.astype(np.float64)).astype(x.dtype), small),
        MEMORY: (lambda x: jax.lax.optimization_barrier(x + 1).sum(), long),
    }
    for flaw, (function, argument) in cases.items():
        with jax.enable_x64(flaw == FLOAT64):
            found = Jit(function).lower(argument).flaws
        if found != [flaw]:
            sys.exit(f"In a program with {flaw}, this check finds {found or 'nothing'}.")


def command(*arguments: str, statuses: tuple[int, ...] = (0,)) -> None:
    from onepass_jax.cli.app import main

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            main(list(arguments))
        except SystemExit as stop:
            if (stop.code or 0) not in statuses:
                sys.exit(f"{printed.getvalue()}onepass {arguments[0]} ended with {stop.code}.")


def verify() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command("verify", "--out", folder, statuses=(0, 1))  # zeros pass no verdict


def benchmark() -> None:
    """NVRTC compiles the fused kernels. The peer is not unrolled, which would take minutes."""
    from onepass_jax.studies.benchmark import agreement, speed
    from onepass_jax.studies.fused import launch

    @functools.cache
    def compile_only(text: str, architecture: str) -> Callable[..., None]:
        launch.compile_cuda(text, architecture)
        return lambda *_: None

    with (
        mock.patch.object(speed, "_UNROLLINGS", (1,)),
        mock.patch.object(
            agreement, "study_on_cpu", functools.partial(agreement.small_study, "xla")
        ),
        mock.patch.multiple(
            launch,
            require_compiler=lambda _: None,
            architecture_of=lambda _: "sm_90",
            _on_gpu=compile_only,
        ),
    ):
        command("benchmark", "--seconds", "1e-9")


def heavy_sampler() -> None:
    """Its examples have 6 numbers, and come of a 5→512→512 network."""
    import onepass_jax as op

    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=(512, n)).astype(np.float32) for n in (5, 512))

    def sample(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jax.random.normal(key, (5,))
        return x, jnp.tanh(second @ jnp.tanh(first @ x)).mean()

    problem = op.Problem(
        loss=lambda w, z: (w @ z[0] - z[1]) ** 2, sample=sample, init=np.zeros(5), optimum="unknown"
    )
    op.study(problem, {"sgd": op.sgd(0.1)}, runs=5000, steps=10_000, key=jax.random.key(0))


def report(name: str) -> bool:
    """Print what is known of the programs so far, and say whether all is well."""
    loops = sum(each.loops for each in programs)
    print(f"{name}: {len(programs)} programs, {loops} loops. The most MiB of temporaries, by name:")
    most = dict(sorted((each.name, each.usage.temp_size_in_bytes) for each in programs))
    print("  " + ", ".join(f"{each} {size / 2**20:.0f}" for each, size in most.items()))
    failures = [f"{each.name} has {flaw}" for each in programs for flaw in each.flaws]
    for failure in failures if loops else ["no loop reached the compiler"]:
        print(f"  FAILED: {failure}")
    return bool(loops) and not failures


if __name__ == "__main__":
    check_the_check()
    passed = True
    for subject in verify, benchmark, heavy_sampler:
        programs.clear()
        with as_on_a_gpu():
            subject()
        passed &= report(subject.__name__)
    sys.exit(not passed)
