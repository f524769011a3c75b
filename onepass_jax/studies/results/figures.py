"""From a study's results to the arrays that `plots` draws.

That package is imported on use, because matplotlib is slow to load.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import numpy as np

from onepass_jax.core.errors import InputError, check_choice, check_count
from onepass_jax.inference import critical_values
from onepass_jax.methods.reference import diagonal_of
from onepass_jax.problems.parameters import flatten
from onepass_jax.studies.results.quantities import Name, entries, quantity, sweep_of, text_of
from onepass_jax.studies.results.records import MethodResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from onepass_jax.plots.curves import Curve

_Z_95 = 1.96
_MOST_ENTRIES = 20  # of a metric that is an array, each of which is a curve
_FORMULAS = {
    "squared_error": r"E\,|w_t - w^*|^2",
    "excess_risk": r"E\,(w_t - w^*)'H(w_t - w^*)/2",
    "squared_bias": r"|E\,w_t - w^*|^2",
    "variance": r"\mathrm{tr}\,\mathrm{Cov}\,w_t",
}


class Study(Protocol):
    """What the figures read of a `StudyResult`."""

    @property
    def problem(self) -> str: ...
    @property
    def runs(self) -> int: ...
    @property
    def level(self) -> float: ...
    @property
    def optimum(self) -> Any: ...
    @property
    def efficient_covariance(self) -> np.ndarray: ...
    @property
    def efficient_limit(self) -> float: ...
    @property
    def methods(self) -> Mapping[str, MethodResult]: ...


class View(NamedTuple):
    """The arguments of `StudyResult.plot` that say what to draw."""

    y: Name
    x: str
    scaled: bool
    t: int | None
    quantiles: tuple[float, float] | None

    @property
    def shows_limits(self) -> bool:
        return self.y == "squared_error" and self.quantiles is None


def curves(result: Study, methods: Sequence[MethodResult], view: View, ax: "Axes | None") -> "Axes":
    from onepass_jax.plots.curves import Labels, plot_curves
    from onepass_jax.plots.style import literal

    swept = dict.fromkeys(name for method in methods for name in method.hyperparameters)
    check_choice("x", view.x, list(dict.fromkeys(["t", "step", *swept])))
    if view.quantiles is not None and np.shape(view.quantiles) != (2,):
        raise InputError(f"quantiles must be a pair, such as (0.1, 0.9), but is {view.quantiles}.")
    title, x_label = result.problem, "examples seen, $t$" if view.x == "t" else literal(view.x)
    if view.x in swept and view.x != "t":
        drawn = list(_against_setting(methods, view))
        ends = {view.t or int(method.t[-1]) for method in methods}
        title += f", at t = {ends.pop():,}" if len(ends) == 1 else ", each at its own horizon"
    elif view.t is not None:
        raise InputError("t picks the record to draw against a hyperparameter. Name one as x.")
    else:
        drawn = [curve for method in methods for curve in _against_time(method, view)]
    reference = None
    has_limit = result.optimum is not None and result.efficient_limit > 0
    if view.shows_limits and view.scaled and has_limit:
        reference = result.efficient_limit
        drawn = [_without_limit_at(reference, curve) for curve in drawn]
    labels = Labels(
        title,
        x_label,
        _y_label(view, methods[0], has_band=drawn[0].band is not None),
        "forecast" if any(method.forecast for method in methods) else "exact curve",
        rf"tr $H^{{-1}}GH^{{-1}}$ = {reference or 0:.4g}",
    )
    settles = view.scaled and view.x in ("t", "step") and view.y in ("squared_error", "excess_risk")
    of_runs = (quantity(method, view.y).runs for method in methods)
    is_signed = any(runs is not None and (runs.values < 0).any() for runs in of_runs)
    return plot_curves(
        drawn, labels, reference=reference, frame_the_ends=settles, is_signed=is_signed, ax=ax
    )


def ratio(
    label: str, name: str, t: np.ndarray, ratios: np.ndarray, stderr: np.ndarray, ax: "Axes | None"
) -> "Axes":
    from onepass_jax.plots.curves import Curve, Labels, plot_curves

    drawn = [
        Curve(entry, t, ratios[:, *at], _band(ratios[:, *at], stderr[:, *at]))
        for entry, at in entries(label, ratios.shape[1:]).items()
    ]
    labels = Labels(name, "examples seen, $t$", "ratio, with 95% band", reference="equal")
    return plot_curves(drawn, labels, reference=1, ax=ax)


def _against_time(method: MethodResult, view: View) -> Iterator["Curve"]:
    """A curve for each entry of the quantity."""
    from onepass_jax.plots.curves import Curve

    found, scale = quantity(method, view.y), method.t if view.scaled else 1
    if found.mean[0].size > _MOST_ENTRIES:
        name = text_of(view.y)
        raise InputError(f"{name} has {found.mean[0].size:,} entries. Pick one: y=({name!r}, 0).")
    middle, band = found.mean, None if found.stderr is None else _band(found.mean, found.stderr)
    expected = [scale * x for x in (found.exact, found.forecast) if x is not None]
    if view.quantiles is not None:
        if found.runs is None:
            raise InputError(
                f"This result has no {text_of(view.y)} of single runs. Omit quantiles."
            )
        middle, band, expected = found.runs.median, found.runs.quantile(view.quantiles), []
    limit: Any = None
    if view.shows_limits and method.limit:
        is_level = view.scaled and method.rate == 1
        limit = method.limit if is_level else scale * method.limit * method.t**-method.rate
    for entry, at in entries("", middle.shape[1:]).items():
        yield Curve(
            label=f"{method.name} {entry}".rstrip(),
            x=method.t if view.x == "t" else method.t // method.batch_size,
            y=scale * middle[:, *at],
            band=None if band is None else scale * band[:, :, *at],
            expected=expected,
            limit=limit,
            diverged=bool(method.diverged),
            family=sweep_of(method),
        )


def _against_setting(methods: Sequence[MethodResult], view: View) -> Iterator["Curve"]:
    """A curve for each setting of a sweep's other hyperparameters; a level for the rest."""
    from onepass_jax.plots.curves import Curve

    points = collections.defaultdict(list)
    for method in methods:
        if view.t is not None and view.t not in method.t:
            raise InputError(f"{method.name} has no record at t = {view.t}. It has {method.t}.")
        row = -1 if view.t is None else int(np.searchsorted(method.t, view.t))
        others = dict(method.hyperparameters)
        setting = others.pop(view.x, None)
        for curve in _against_time(method, view):
            entry = curve.label.removeprefix(method.name)
            points[curve.family, tuple(others.items()), entry].append((setting, row, curve))
    for (family, fixed, entry), line in points.items():
        settings, rows, found = zip(*sorted(line, key=lambda point: point[0] or 0), strict=True)
        label = f"[{','.join(f'{k}={v:g}' for k, v in fixed)}]" if fixed else ""
        is_level, pairs = settings[0] is None, list(zip(found, rows, strict=True))
        expected = np.array([x.expected[-1][row] if x.expected else np.nan for x, row in pairs])
        yield Curve(
            label=family + label + entry,
            x=np.array(settings, float),
            y=np.array([x.y[row] for x, row in pairs]),
            band=None
            if found[0].band is None
            else np.array([x.band[:, row] for x, row in pairs]).T,
            expected=[expected] if np.isfinite(expected).any() and not is_level else [],
            diverged=found[0].diverged if is_level else np.array([x.diverged for x in found]),
            family=family,
            is_level=is_level,
        )


def _band(mean: np.ndarray, stderr: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return mean + np.multiply.outer([-_Z_95, _Z_95], stderr)


def _without_limit_at(level: float, curve: "Curve") -> "Curve":
    is_same = isinstance(curve.limit, float) and np.isclose(curve.limit, level, rtol=1e-3, atol=0)
    return curve._replace(limit=None) if is_same else curve


def _y_label(view: View, method: MethodResult, has_band: bool) -> str:
    from onepass_jax.plots.style import literal

    name = text_of(view.y)
    if name in _FORMULAS and name not in method.metrics and view.quantiles is None:
        label = "$" + r"t \cdot " * view.scaled + _FORMULAS[name] + "$"
    else:
        label = r"$t$ · " * view.scaled + literal(name)
    if view.quantiles is not None:
        return "{}: median, and quantiles {:g} to {:g}".format(label, *view.quantiles)
    return label + ", with 95% band" * has_band


def coverage(result: Study, parameter: int, ax: "Axes | None") -> "Axes":
    from onepass_jax.plots.intervals import Series, plot_coverage

    title, series = _title(result, parameter), []
    for method in _with_intervals(result):
        share = method.coverage[:, parameter]
        series.append(
            Series(method.name, method.t, share, np.sqrt(share * (1 - share) / result.runs))
        )
    return plot_coverage(series, level=result.level, title=title, ax=ax)


def length(result: Study, parameter: int, ax: "Axes | None") -> "Axes":
    from onepass_jax.plots.intervals import Series, plot_lengths

    title, series = _title(result, parameter), []
    for method in _with_intervals(result):
        sd = np.sqrt(diagonal_of(result.efficient_covariance)[parameter] / method.t)
        ideal = 2 * critical_values.normal(result.level) * sd
        both = method.interval_length, method.interval_length_stderr
        series.append(Series(method.name, method.t, *(x[:, parameter] / ideal for x in both)))
    return plot_lengths(series, title=title, ax=ax)


def qq(result: Study, parameter: int, ax: "Axes | None") -> "Axes":
    from onepass_jax.plots.intervals import plot_qq

    title, errors = _title(result, parameter), {}
    for method in result.methods.values():
        columns = [leaf.reshape(result.runs, -1) for leaf in jax.tree.leaves(method.estimates)]
        error = np.hstack(columns)[:, parameter] - flatten(result.optimum)[parameter]
        limit = method.limit_covariance
        variance = diagonal_of(result.efficient_covariance if limit is None else limit)[parameter]
        label = method.name + (f" ({method.diverged:,} diverged)" if method.diverged else "")
        errors[label] = error / np.sqrt(variance / method.t[-1] ** method.rate)
    return plot_qq(errors, title=title, ax=ax)


def _title(result: Study, parameter: int) -> str:
    if result.optimum is None:
        raise InputError("This figure needs w*, and the optimum is unknown. Use plot().")
    size = len(result.efficient_covariance)
    if check_count("parameter", parameter, minimum=0) >= size:
        raise InputError(f"parameter must be from 0 to {size - 1}, but is {parameter}.")
    return f"{result.problem}, parameter {parameter}"


def _with_intervals(result: Study) -> list[Any]:
    methods = [method for method in result.methods.values() if method.coverage is not None]
    if not methods:
        raise InputError("No method here has intervals. Wrap one, as in op.inference.plug_in(tx).")
    return methods
