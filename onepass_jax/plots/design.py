"""The figures of a search: schedules, a scaling law, and the steps against the batch size."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from onepass_jax.plots.style import axes_or_new, literal, series_style


def plot_schedules(
    t: np.ndarray, gains: Mapping[str, np.ndarray], title: str, ax: Axes | None = None
) -> Axes:
    """The first of `gains` is drawn boldly."""
    ax = axes_or_new(ax)
    for index, (name, gain) in enumerate(gains.items()):
        style = {"lw": 1.1, "ls": "--"} if index else {"lw": 2.4}
        ax.plot(t, gain, color=series_style(index)["color"], label=name, **style)
    ax.set(title=literal(title), xlabel="step", ylabel="learning rate")
    # A curve that falls as 1/t would flatten all the others.
    ax.set_ylim(0, 1.15 * max(np.quantile(gain, 0.95) for gain in gains.values()))
    ax.legend(fontsize="small", frameon=False)
    return ax


def plot_scaling_law(
    budgets: np.ndarray,
    risk: np.ndarray,
    exponent: float,
    unit: str,
    title: str,
    ax: Axes | None = None,
) -> Axes:
    ax, budgets = axes_or_new(ax), budgets.astype(float)
    style = series_style(len(ax.lines) // 2)  # several laws may share the axes
    ax.plot(budgets, risk, ls="", **style)
    law = risk[-1] * (budgets / budgets[-1]) ** -exponent
    ax.plot(budgets, law, color=style["color"], lw=1.2, label=f"exponent {exponent:.3f}")
    ax.set(xscale="log", yscale="log", title=literal(title), xlabel=unit, ylabel="tuned risk")
    ax.legend(fontsize="small", frameon=False)
    return ax


def plot_batch_sizes(
    sizes: np.ndarray, steps: np.ndarray, critical: float | None, title: str, ax: Axes | None = None
) -> Axes:
    ax = axes_or_new(ax)
    ax.plot(sizes, steps, label="steps to the target", **series_style(0))
    ax.plot(sizes, np.min(sizes * steps) / sizes, "k:", label="perfect scaling")
    if critical is not None:
        ax.axvline(critical, color=series_style(1)["color"], lw=1, label="critical batch size")
    ax.set(xscale="log", yscale="log", title=literal(title), xlabel="batch size", ylabel="steps")
    ax.legend(fontsize="small", frameon=False)
    return ax
