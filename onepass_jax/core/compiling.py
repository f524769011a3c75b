"""`jax.jit`, with options that suit many small runs side by side, and a memory that is bounded."""

import collections
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

_CPU_OPTIONS: dict[str, Any] = {
    # XLA would hand sums to a library that is 20 times slower on arrays of these shapes.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # It would drop a sampler's barriers before fusing, and then draw each number several times.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # Drawing is a sixth faster with AVX-512, where there is any.
    "xla_cpu_prefer_vector_width": 512,
}
# XLA's own kernels for products fail to compile for the batch optimum (jax 0.10.2), so use cuBLAS.
_GPU_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
_SPARE_PROGRAMS = 32  # beside those of the last study; a method takes three, of a few MB each
# Each tile has a thread already, so handing half a short loop to another only makes both wait.
_ONE_THREAD = {"xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner"}
# Each halves the time to compile a small program. Only jax 0.10 has both kinds of emitter.
_ONE_MODULE = {"xla_cpu_parallel_codegen_split_count": 1}
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}


@functools.cache
def _options(one_thread: bool) -> dict[str, Any]:
    on_cpu = _CPU_OPTIONS | _ONE_THREAD if one_thread else _CPU_OPTIONS
    return _known({"cpu": on_cpu, "gpu": _GPU_OPTIONS}.get(jax.default_backend(), {}))


@functools.cache
def _brief_options() -> dict[str, Any]:
    older = _OLDER_EMITTERS if jax.__version_info__[:2] == (0, 10) else {}
    return _known(_CPU_OPTIONS | _ONE_THREAD | _ONE_MODULE | older)


def _known(options: dict[str, Any]) -> dict[str, Any]:
    """The options change no result, so a release of JAX that drops one must still work."""
    if not options or _compiles_with(options):
        return options
    return {name: value for name, value in options.items() if _compiles_with({name: value})}


def _compiles_with(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda x: x, compiler_options=options).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


class _Programs:
    """A `jax.jit` for each use of a function, so that those long unused can be dropped.

    JAX keeps all that it has compiled of a function for as long as that function lives.
    """

    def __init__(self) -> None:
        self._by_last_use: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._recent: set[Hashable] = set()
        self._lock = threading.Lock()
        self.shortcuts: dict[Hashable, Any] = {}  # what a study asks for again and again

    def get(self, use: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if use not in self._by_last_use:
                self._by_last_use[use] = make()
            self._by_last_use.move_to_end(use)
            self._recent.add(use)
            return self._by_last_use[use]

    def forget_unused(self) -> None:
        """Drop the oldest programs, but none that was used since the last call."""
        with self._lock:
            while len(self._by_last_use) > len(self._recent) + _SPARE_PROGRAMS:
                self._by_last_use.popitem(last=False)
            self._recent.clear()
            self.shortcuts.clear()


_PROGRAMS = _Programs()
forget_unused = _PROGRAMS.forget_unused


class Needs(NamedTuple):
    """What a compiled program needs in order to run."""

    temporary_bytes: int
    calls_lapack: bool


class _Program:
    """A `jax.jit` that JAX sees only arrays of, and a number that stands for everything else.

    JAX's own caches would keep a user's functions alive, with any data that they close over.
    """

    def __init__(
        self, function: Callable[..., Any], static: list[int], options: dict[str, Any] | None
    ) -> None:
        numbers: dict[Any, int] = {}

        def flat(number: int, *leaves: Any) -> Any:
            structure, *constants = list(numbers)[number]
            arguments = list(jax.tree.unflatten(structure, leaves))
            for place, constant in zip(static, constants, strict=True):
                arguments[place] = constant
            return function(*arguments)

        flat.__name__ = getattr(function, "__name__", "function")
        self.jit = jax.jit(flat, static_argnums=0, compiler_options=options)
        self._static, self._numbers, self._lock = static, numbers, threading.Lock()
        self.needs: dict[Hashable, Needs] = {}
        self._first_call, self._was_called = threading.Lock(), False

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        if self._was_called:
            return self.jit(*self.flatten(arguments))
        with self._first_call:  # or each thread would compile it for itself
            result, self._was_called = self.jit(*self.flatten(arguments)), True
        return result

    def flatten(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments of `jit`."""
        leaves, form = _split(arguments, self._static)
        with self._lock:
            return self._numbers.setdefault(form, len(self._numbers)), *leaves


def _split(arguments: tuple[Any, ...], static: list[int]) -> tuple[list[Any], Hashable]:
    """The arrays, and the rest. A user's functions are static, or in a `Partial`'s structure."""
    traced = list(arguments)
    for place in static:
        traced[place] = None
    leaves, structure = jax.tree.flatten(traced)
    return leaves, (structure, *[arguments[place] for place in static])


class _Jitted:
    """Takes its arguments by position."""

    def __init__(
        self, function: Callable[..., Any], static: tuple[str, ...], one_thread: bool
    ) -> None:
        self._function, self._options = function, _options(one_thread) or None
        self._static = [list(inspect.signature(function).parameters).index(x) for x in static]

    def __call__(self, *arguments: Any) -> Any:
        return self._program(arguments)(arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        program = self._program(arguments)
        return program.jit.lower(*program.flatten(arguments))

    def compile(self, *arguments: Any) -> Needs:
        """Ahead of the first call, whose arguments must be on the same devices as these."""
        known, key = self._program(arguments).needs, (jax.enable_x64.value, self._use(arguments))
        if key not in known:
            lowered = self.lower(*arguments)
            usage: Any = lowered.compile().memory_analysis()
            known[key] = Needs(usage.temp_size_in_bytes, "lapack" in lowered.as_text())
        return known[key]

    def eval_shape(self, *arguments: Any) -> Any:
        """Remembered, as JAX takes milliseconds over it and every tile asks."""
        key = "shapes", jax.enable_x64.value, self._use(arguments)
        if (found := _PROGRAMS.shortcuts.get(key)) is None:
            program = self._program(arguments)
            found = _PROGRAMS.shortcuts[key] = program.jit.eval_shape(*program.flatten(arguments))
        return found

    def _program(self, arguments: tuple[Any, ...]) -> _Program:
        # Each program is right for any arguments: a key only says which are dropped together.
        function = arguments[0] if callable(arguments[0]) else None
        key = self, id(function), *(arguments[i] for i in self._static)
        if (found := _PROGRAMS.shortcuts.get(key)) is None:
            program = _PROGRAMS.get(self._use(arguments), self._make)
            found = _PROGRAMS.shortcuts[key] = program, function  # or its id could be used again
        return found[0]

    def _use(self, arguments: tuple[Any, ...]) -> Hashable:
        leaves, form = _split(arguments, self._static)
        return self, form, tuple(map(_type_of, leaves))

    def _make(self) -> _Program:
        return _Program(self._function, self._static, self._options)


def _type_of(leaf: Any) -> object:
    if not hasattr(leaf, "dtype"):
        return type(leaf)
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return leaf.shape, dtype, getattr(leaf, "weak_type", False)


@functools.cache
def jitted(function: Callable[..., Any], *static_argnames: str, one_thread: bool = False) -> Any:
    """Made on first use, because asking for the backend at import would initialise it."""
    return _Jitted(function, static_argnames, one_thread)


def jitted_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jitted`, but dropped with its owner."""
    return jax.jit(function, compiler_options=_options(one_thread=False) or None)


def jitted_briefly(function: Callable[..., Any], *, optimised: bool) -> Callable[..., Any]:
    """As `jitted_once`, for a program of the host that runs for about as long as it compiles."""
    level = {"xla_backend_optimization_level": int(optimised)}
    return jax.jit(function, compiler_options=_brief_options() | level)
