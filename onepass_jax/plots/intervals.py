"""How intervals behave as t grows, and whether errors are as normal as they assume."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from onepass_jax.plots.style import axes_or_new, literal, series_style


class Series(NamedTuple):
    label: str
    t: np.ndarray
    mean: np.ndarray
    stderr: np.ndarray


def plot_coverage(
    series: Sequence[Series], *, level: float, title: str, ax: Axes | None = None
) -> Axes:
    ax = _plot_against_t(series, level, f"nominal level, {level:.4g}", title, ax)
    lowest = min(level, *(each.mean[-1] for each in series))
    ax.set(ylabel="coverage, with 95% band", ylim=(max(0, lowest - 0.25), 1.005))
    return ax


def plot_lengths(series: Sequence[Series], *, title: str, ax: Axes | None = None) -> Axes:
    ax = _plot_against_t(series, 1, "the interval of a known $H^{-1}GH^{-1}$", title, ax)
    ends = [each.mean[-1] for each in series if np.isfinite(each.mean[-1])]
    ax.set(ylabel="mean length, relative, with 95% band", ylim=(0, 1.8 * max([1, *ends])))
    return ax


def plot_qq(errors: Mapping[str, np.ndarray], *, title: str, ax: Axes | None = None) -> Axes:
    """Each sample's order statistics against those of the standard normal law."""
    ax = axes_or_new(ax)
    handles = []
    for index, sample in enumerate(errors.values()):
        expected = scipy.special.ndtri((np.arange(len(sample)) + 0.5) / len(sample))
        handles += ax.plot(expected, np.sort(sample), ls="none", ms=2, **series_style(index))
    handles.append(ax.axline((0, 0), slope=1, color="black", ls="--", lw=1.1))
    ax.set(xlabel="normal quantile", ylabel="error over its predicted sd", title=literal(title))
    ax.legend(handles, [*map(literal, errors), "normal law"], fontsize="small", frameon=False)
    return ax


def _plot_against_t(
    series: Sequence[Series], ideal: float, ideal_label: str, title: str, ax: Axes | None
) -> Axes:
    ax = axes_or_new(ax)
    handles = []
    for index, (_, t, mean, stderr) in enumerate(series):
        style = series_style(index)
        handles += ax.plot(t, mean, lw=1, ms=3.5, **style)
        with np.errstate(invalid="ignore"):
            band = mean + np.outer([-1.96, 1.96], stderr)
        ax.fill_between(t, *band, color=style["color"], alpha=0.2, lw=0)
    handles.append(ax.axhline(ideal, color="black", ls="--", lw=1.1, zorder=1))
    ax.set(xscale="log", xlabel="examples seen, $t$", title=literal(title))
    ax.xaxis.set_minor_formatter(NullFormatter())
    labels = [literal(each.label) for each in series]
    ax.legend(handles, [*labels, ideal_label], fontsize="small", frameon=False)
    return ax
