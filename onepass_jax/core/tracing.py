"""Tell a user's functions apart by what they compute now, and not by which objects they are.

In a notebook, one function object computes something else once a global, an attribute or an array
that it reads has changed. JAX keeps its traces under the object, and so would any cache of ours. So
each public call traces the user's functions anew, and work is reused under a digest of the trace.
"""

import collections
import functools
import gc
import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash
from jax.extend import core

from onepass_jax.core.arrays import PyTree
from onepass_jax.core.errors import InputError

# Its value is part of the key of each of JAX's caches of traces.
_cache_context = jax.make_user_context()
_contexts = itertools.count(1)
# JAX keeps about 250 kB for each new context for ever, so its caches are emptied after this many.
_MOST_CONTEXTS = 512
# The functions that JAX itself compiles in these folders call none of a user's, except piecewise.
_LIBRARY = re.compile(
    rf"(?!_piecewise)\S+ at {re.escape(str(Path(jax.__file__).parent))}"
    r"[/\\]_src[/\\](numpy|nn|random|scipy|lax[/\\](?!control_flow))"
)


class Trace(NamedTuple):
    """What a function computes at this moment, on arguments of some shapes.

    Attributes:
        jaxpr: Its operations and constants, as a closed jaxpr.
        shapes: The pytree of its results' shapes and dtypes.
        digest: Equal for two traces that compute the same. It changes with JAX's version, so it
            must not be stored.
        nested: Whether it calls a function of the user's by way of `jit`, `scan` or the like.
    """

    jaxpr: Any
    shapes: PyTree
    digest: str
    nested: bool


class Pinned:
    """A user's function, as one object for each thing that it may compute. `pin` makes them.

    A cache may therefore go by this object's identity. Use it only within the public call that
    pinned it: afterwards, the function may have come to compute something else.
    """

    def __init__(self, function: Callable[..., Any], traced: Trace) -> None:
        self.__wrapped__, self.digest, self._nested = function, traced.digest, traced.nested

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._nested:
            return self.__wrapped__(*arguments, **keywords)
        with _cache_context(self.digest):
            return self.__wrapped__(*arguments, **keywords)


_PINNED: weakref.WeakValueDictionary[tuple[str, str], Pinned] = weakref.WeakValueDictionary()
# The latest digests that came out the same each time. A random trace would not hit one of them.
_repeated: collections.deque[tuple[str, int]] = collections.deque(maxlen=256)


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> Trace:
    """Trace `function` anew, past all that JAX remembers. An argument may be just a shape."""

    def once() -> tuple[Any, PyTree]:
        # The lambda is a new object, of which JAX has no trace.
        return jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)

    def past_nested_traces() -> tuple[Any, PyTree]:
        if (context := next(_contexts)) % _MOST_CONTEXTS == 0:
            jax.clear_caches()
        with _cache_context(context):
            return once()

    jaxpr, shapes = once()
    nested = _has_nested_code(jaxpr.jaxpr)
    if nested:
        jaxpr, shapes = past_nested_traces()
    if _refresh_copies(jaxpr):
        jaxpr, shapes = past_nested_traces() if nested else once()
    parts: list[object] = [jax.enable_x64.value, jax.tree.structure((arguments, shapes))]
    if any(each.primitive.name.endswith("_callback") for each in _equations(jaxpr.jaxpr)):
        parts.append(_callback_results(jaxpr))
    return Trace(jaxpr, shapes, digest(jaxpr, *parts), nested)


def repeatable_trace(
    what: str, function: Callable[..., PyTree], *arguments: PyTree, times: int = 2
) -> Trace:
    """As `trace`, but refuse a function that does not give the same trace each time."""
    first = trace(function, *arguments)
    if (first.digest, times) in _repeated:
        return first
    if any(trace(function, *arguments).digest != first.digest for _ in range(times - 1)):
        raise InputError(
            f"{what} computes something else each time that it is traced, as it does if it draws "
            "from NumPy or Python's random. JAX runs that code only once, so every step of every "
            "run would get the same numbers. Draw with jax.random, from a key."
        )
    _repeated.append((first.digest, times))
    return first


def pin(function: Callable[..., Any], traced: Trace, role: str = "") -> Pinned:
    """The one `Pinned` for this trace and role, which from now on calls `function`.

    Args:
        function: The user's function.
        traced: A fresh trace that covers every use that will be made of it.
        role: Tells apart several functions that one trace covers, such as `init` and `update`.
    """
    pinned = _PINNED.setdefault((traced.digest, role), Pinned(function, traced))
    pinned.__wrapped__ = function  # the earlier function may have changed since
    return pinned


def digest(*values: object) -> str:
    """A hash of the content of jaxprs, arrays, numbers and text, and of containers of those."""
    hasher = xxhash.xxh3_128()
    for part in _parts(values):
        hasher.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return hasher.hexdigest()


def _parts(value: object) -> Iterator[str | memoryview]:
    if hasattr(value, "eqns"):  # an open or a closed jaxpr
        yield from _parts_of_jaxpr(getattr(value, "jaxpr", value))
        yield from _parts(list(getattr(value, "consts", ())))
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.ascontiguousarray(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
        yield f"{value.dtype}{value.shape}"
        yield array.reshape(-1).view(np.uint8).data if array.itemsize else ""
    elif isinstance(value, tuple | list | dict):
        yield f"({len(value)}"
        for each in sorted(value.items()) if isinstance(value, dict) else value:
            yield from _parts(each)
    elif callable(value) and not isinstance(value, type):
        yield "function"  # a rule for derivatives, which shows in the trace where it is used
    else:
        yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))


_name_of_type = functools.lru_cache(1024)(repr)


def _parts_of_jaxpr(jaxpr: Any) -> Iterator[str | memoryview]:
    numbers: dict[int, int] = {}

    def atoms(variables: Any) -> Iterator[str | memoryview]:
        for atom in variables:
            yield _name_of_type(atom.aval)
            if isinstance(atom, core.Literal):
                yield from _parts(atom.val)
            else:
                yield str(numbers.setdefault(id(atom), len(numbers)))

    yield from atoms([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from _parts(dict(equation.params))
        yield from atoms([*equation.invars, *equation.outvars])
    yield from atoms(jaxpr.outvars)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for body in core.jaxprs_in_params(equation.params):
            yield from _equations(body)


def _has_nested_code(jaxpr: Any) -> bool:
    bodies = (body for each in jaxpr.eqns for body in core.jaxprs_in_params(each.params))
    return any(not _LIBRARY.match(body.debug_info.func_src_info) for body in bodies)


def _callback_results(jaxpr: Any) -> list[object]:
    """A callback's code is not in the trace, so its results on fixed inputs stand for it."""
    found: list[object] = []
    for equation in _equations(jaxpr.jaxpr):
        if equation.primitive.name == "pure_callback":
            rng, avals = np.random.default_rng(0), [atom.aval for atom in equation.invars]
            inputs = [rng.uniform(0.1, 0.9, aval.shape).astype(aval.dtype) for aval in avals]
            try:
                found.append([np.asarray(x) for x in equation.params["callback"](*inputs)])
            except Exception as error:  # these inputs may lie outside its domain
                found.append(repr(error))
    return found


def _refresh_copies(jaxpr: Any) -> bool:
    """Bring the trace's 32-bit copies of NumPy arrays up to date, and say whether one was not.

    JAX reuses its copy of a 64-bit array for as long as any trace holds it, even after the array
    has been edited in place.
    """
    changed, candidates = False, functools.cache(_weakly_held_arrays)
    for copy in _host_constants(jaxpr):
        source = _source_of(copy, candidates) if weakref.getweakrefcount(copy) else None
        if source is not None and not np.array_equal(copy, now := source.astype(copy.dtype), True):
            copy.setflags(write=True)
            copy[...], changed = now, True
    return changed


def _host_constants(closed: Any) -> Iterator[np.ndarray]:
    values = list(closed.consts)
    for equation in _equations(closed.jaxpr):
        values += [atom.val for atom in equation.invars if isinstance(atom, core.Literal)]
        values += [x for body in equation.params.values() for x in getattr(body, "consts", ())]
    values += [atom.val for atom in closed.jaxpr.outvars if isinstance(atom, core.Literal)]
    return (
        x
        for x in values
        if isinstance(x, np.ndarray) and x.itemsize == 4 * (1 + (x.dtype.kind == "c"))
    )


# By the id of each copy that has been met: the array that it was made from, if that still exists.
_SOURCES: dict[int, Callable[[], np.ndarray | None]] = {}


def _weakly_held_arrays() -> list[np.ndarray]:
    """JAX holds a weak reference to each array that it has copied, and offers no list of them."""
    held = [each() for each in gc.get_objects() if type(each) is weakref.ref]
    return [each for each in held if isinstance(each, np.ndarray)]


def _source_of(copy: np.ndarray, candidates: Callable[[], list[np.ndarray]]) -> np.ndarray | None:
    if id(copy) not in _SOURCES:
        _SOURCES[id(copy)] = lambda: None
        weakref.finalize(copy, _SOURCES.pop, id(copy), None)
        for source in candidates():
            if (source.shape, source.itemsize) == (copy.shape, 2 * copy.itemsize):
                echo = jax.make_jaxpr(lambda source=source: source)()
                if any(each is copy for each in _host_constants(echo)):
                    _SOURCES[id(copy)] = weakref.ref(source)
    return _SOURCES[id(copy)]()
