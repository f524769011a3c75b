"""From the many ways in which a user may name methods to a plain list of them."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import optax

from onepass_jax.core.errors import InputError, check_choice, check_count
from onepass_jax.core.memory import require_memory
from onepass_jax.methods import standard
from onepass_jax.methods.method import Factory, Method, as_method
from onepass_jax.methods.reference import Reference
from onepass_jax.methods.sweeps import Sweep
from onepass_jax.problems import Problem

One: TypeAlias = optax.GradientTransformation | Method | str  # a string names a standard method
Methods: TypeAlias = One | Sweep | Mapping[str, One | Sweep] | Sequence[str] | None

_FIRST_ORDER = ("sgd", "asgd")  # the standard methods that need nothing d × d
_FEWEST_RUNS = 128  # that a study steps side by side


class Entry(NamedTuple):
    """A method as the user gave it, or one setting of a sweep."""

    name: str
    given: Method | str
    batch_size: int
    factory: Factory | None = None
    settings: Mapping[str, float] = {}
    hyperparameters: Mapping[str, float] = {}


def entries_of(reference: Reference | None, methods: Methods, batch_size: int) -> list[Entry]:
    """One entry for each method, with each setting of a sweep as a method of its own.

    `reference` is None if the problem's optimum is unknown.
    """
    entries = list(_expand(_by_name(reference, methods, batch_size), batch_size))
    names = [entry.name for entry in entries]
    if len(set(names)) < len(names):
        raise InputError(f"Two methods have one name: {names}.")
    return entries


def require_optimum(reference: Reference | None, what: str, remedy: str) -> Reference:
    if reference is None:
        raise InputError(f'{what}, as the problem has optimum="unknown". {remedy}.')
    return reference


def standard_method(reference: Reference | None, name: str, batch_size: int) -> standard.Standard:
    check_choice("method", name, standard.NAMES)
    remedy = "Give a transform, such as op.asgd(0.1)"
    problem, diagonal = require_optimum(
        reference, f"{name!r} cannot take its settings from H", remedy
    )
    if name not in _FIRST_ORDER:
        require_room_for_hessians(problem, repr(name), 'Study "sgd", "asgd" or a diagonal method.')
    methods = standard.standard_methods(problem, batch_size, diagonal and name in _FIRST_ORDER)
    return methods.get(name)


def require_room_for_hessians(problem: Problem, what: str, remedy: str) -> None:
    needed = 12 * _FEWEST_RUNS * problem.size**2
    require_memory(needed, f"{what}, with a Hessian of {problem.size:,}² for each run,", remedy)


def _by_name(
    reference: Reference | None, methods: Methods, batch_size: int
) -> Mapping[str, One | Sweep]:
    if methods is None:
        remedy = 'Give your own, such as {"adam": optax.adam(1e-3)}'
        problem, diagonal = require_optimum(reference, "There are no standard methods", remedy)
        available = _FIRST_ORDER if diagonal else None
        methods = available or standard.standard_methods(problem, batch_size).available
    if isinstance(methods, Method | Sweep) or hasattr(methods, "init"):
        return {"sweep" if isinstance(methods, Sweep) else "method": methods}
    if isinstance(methods, str):
        methods = [methods]
    if isinstance(methods, list | tuple) and all(isinstance(name, str) for name in methods):
        methods = {name: name for name in methods}
    if not (isinstance(methods, Mapping) and methods and all(isinstance(k, str) for k in methods)):
        raise InputError(
            'methods must be a dict from names to transforms, such as {"mine": optax.sgd(0.1)}, '
            f"or a list of some of {standard.NAMES}, but is {methods!r}."
        )
    return methods


def _expand(methods: Mapping[str, One | Sweep], batch_size: int) -> Iterator[Entry]:
    for name, given in methods.items():
        if isinstance(given, Sweep):
            yield from _swept(name, given, batch_size)
        else:
            yield _entry(name, given, batch_size)


def _entry(name: str, given: One, batch_size: int) -> Entry:
    if isinstance(given, str):
        return Entry(name, given, batch_size)
    method = as_method(given)
    return Entry(name, method, method.batch_size_or(batch_size))


def _swept(name: str, sweep: Sweep, batch_size: int) -> Iterator[Entry]:
    labels = [",".join(f"{k}={v:g}" for k, v in each.items()) for each in sweep.settings]
    if len(set(labels)) < len(labels):
        labels = [",".join(f"{k}={v!r}" for k, v in each.items()) for each in sweep.settings]
    sets_batch = "batch_size" in sweep.settings[0] and not _takes_batch_size(sweep.factory)
    for label, each in zip(labels, sweep.settings, strict=True):
        settings = {k: v for k, v in each.items() if not (sets_batch and k == "batch_size")}
        made = as_method(sweep.factory(**settings)) if callable(sweep.factory) else sweep.factory
        entry = _entry(f"{name}[{label}]", made, batch_size)._replace(hyperparameters=each)
        if sets_batch or ("batch_size" in each and as_method(made).batch_size is None):
            entry = entry._replace(batch_size=check_count("batch_size", each["batch_size"]))
        if settings and callable(sweep.factory):
            entry = entry._replace(factory=sweep.factory, settings=settings)
        yield entry


def _takes_batch_size(factory: object) -> bool:
    if not callable(factory):
        return False
    parameters = inspect.signature(factory).parameters
    return "batch_size" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
