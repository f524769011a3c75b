"""Compile a kernel, and start it on XLA's own buffers and stream.

On a GPU that takes NVRTC and the package `cuda-bindings`. On a CPU the system's C++ compiler gets
the same text, in a loop over the runs. `_on_gpu` cannot run without a GPU, so keep it small.
"""

import ctypes
import functools
import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.studies.fused.elementwise import DEFINITIONS

_THREADS = 32  # in a block: one warp, so that even a few runs spread over many multiprocessors
_KERNELS_KEPT = 256

_CUDA = """#define DEVICE __device__
#define PREFETCH(p) asm volatile("prefetch.global.L2 [%0];" :: "l"(p))
{definitions}
extern "C" __global__ void __launch_bounds__({threads}) take_steps({parameters}) {{
{sizes}
const int run = blockIdx.x * {threads} + threadIdx.x;
if (run < runs) {{
{body}
}}}}
"""
_CPU = """#include <cmath>
#define DEVICE
#define PREFETCH(p)
using namespace std;
static inline int min(int a, int b) {{ return a < b ? a : b; }}
{definitions}
extern "C" void take_steps({parameters}) {{
{sizes}
for (int run = 0; run < runs; run++) {{
{body}
}}}}
"""
_SIZES = "const int first = sizes[0], last = sizes[1], steps = sizes[2]; long long runs = sizes[3];"


class CompilerError(RuntimeError):
    """The compiler refused a kernel. The text is what it printed."""


class Source(NamedTuple):
    """What one run does. It may read `first`, `last`, `steps`, `runs` and `run`."""

    parameters: str  # the pointers after `sizes`
    body: str

    def text(self, architecture: str) -> str:
        return (_CPU if architecture == "cpu" else _CUDA).format(
            definitions=DEFINITIONS,
            threads=_THREADS,
            parameters=f"const int* sizes, {self.parameters}",
            sizes=_SIZES,
            body=self.body,
        )


def require_compiler(device: Any) -> None:
    """Raise if no kernel can be compiled for this device."""
    lack = None
    if device.platform == "cpu":
        if shutil.which("c++") is None:
            lack = "a C++ compiler on a CPU, and there is no c++ on the PATH. Install g++ or clang"
    elif device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        lack = f"an NVIDIA GPU or a CPU, but the device is {device.device_kind}. Change the device"
    elif not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        lack = 'the package cuda-bindings. In a clone, run pip install ".[cuda]"'
    if lack:
        raise InputError(f'The fused engine needs {lack}, or use the engine "xla".')


def architecture_of(device: Any) -> str:
    """What a kernel is compiled for: "cpu", or a GPU's architecture, such as "sm_90"."""
    if device.platform == "cpu":
        return "cpu"
    return f"sm_{device.compute_capability.replace('.', '')}"


def callback(source: Source, architecture: str, runs: int) -> Callable[..., None]:
    """For `jax.experimental.buffer_callback`. The kernel gets the inputs, then the outputs."""
    text = source.text(architecture)
    if architecture == "cpu":
        return _on_cpu(text)
    return functools.partial(_on_gpu(text, architecture), -(-runs // _THREADS))


def compile_cuda(text: str, architecture: str) -> bytes:
    """Needs no GPU. Fast maths stays off, as it would undo the compensated sums."""
    from cuda.bindings import nvrtc

    program = _checked(*nvrtc.nvrtcCreateProgram(text.encode(), b"steps.cu", 0, [], []))
    try:
        options = [f"-arch={architecture}".encode(), b"-w"]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if failed:
            log = b" " * _checked(*nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompilerError(log.decode().rstrip("\0"))
        binary = b" " * _checked(*nvrtc.nvrtcGetCUBINSize(program))
        _checked(*nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(status: Any, *values: Any) -> Any:
    if status:
        raise RuntimeError(f'CUDA reports {status!r}. The engine "xla" does not need this call.')
    return values[0] if values else None


@functools.cache  # the driver keeps each library, and may read its binary as late as a launch
def _on_gpu(text: str, architecture: str) -> Callable[..., None]:
    from cuda.bindings import driver

    binary = compile_cuda(text, architecture)
    # A library, unlike a module, belongs to no context, and so serves all devices of its kind.
    library = _checked(*driver.cuLibraryLoadData(binary, [], [], 0, [], [], 0))
    function = _checked(*driver.cuLibraryGetKernel(library, b"take_steps"))

    def start(blocks: int, context: Any, outputs: Any, *inputs: Any) -> None:
        pointers = tuple(x.__cuda_array_interface__["data"][0] for x in (*inputs, *outputs))
        arguments = pointers, (ctypes.c_void_p,) * len(pointers)
        grid = blocks, 1, 1, _THREADS, 1, 1
        _checked(*driver.cuLaunchKernel(function, *grid, 0, context.stream, arguments, 0))

    start.binary = binary  # type: ignore[attr-defined]
    return start


@functools.lru_cache(maxsize=_KERNELS_KEPT)
def _on_cpu(text: str) -> Callable[..., None]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "steps.so")
        command = ["c++", "-O1", "-w", "-shared", "-fPIC", "-x", "c++", "-", "-o", str(path)]
        compiled = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        if compiled.returncode:
            raise CompilerError(compiled.stderr)
        function = ctypes.CDLL(str(path)).take_steps

    def start(context: Any, outputs: Any, *inputs: Any) -> None:
        function(*(ctypes.c_void_p(np.asarray(x).ctypes.data) for x in (*inputs, *outputs)))

    return start
