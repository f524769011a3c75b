"""A forecast's squared error against t, with its parts and its limit, or beside others."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from onepass_jax.core.formatting import power_law
from onepass_jax.plots.style import axes_or_new, literal, series_style


def plot_forecast(
    t: np.ndarray,
    squared_bias: np.ndarray,
    variance: np.ndarray,
    uncertainty: np.ndarray,
    law: tuple[float, float] | None,
    efficient_limit: float,
    title: str,
    ax: Axes | None = None,
) -> Axes:
    """`law` is (rate, limit)."""
    ax, order = axes_or_new(ax), np.argsort(t)
    t, bias, variance, doubt = (x[order] for x in (t, squared_bias, variance, 1 + uncertainty))
    total, (blue, red, green) = bias + variance, (series_style(i)["color"] for i in range(3))
    ax.plot(t, total, color=blue, lw=2, marker="o" if len(t) == 1 else "", label="squared error")
    ax.fill_between(t, total / doubt, total * doubt, color=blue, alpha=0.2, lw=0)
    ax.plot(t, bias, color=green, lw=1, label="squared bias")
    ax.plot(t, variance, color=red, lw=1, label="variance")
    if law is not None:
        rate, limit = law
        ax.plot(t, limit * t**-rate, color=blue, ls=":", label=f"tends to {power_law(rate, limit)}")
    return _finished(ax, t, total, efficient_limit, title)


def plot_forecasts(
    curves: Mapping[str, tuple[np.ndarray, np.ndarray, np.ndarray]],
    efficient_limit: float,
    title: str,
    ax: Axes | None = None,
) -> Axes:
    """`curves` has each method's t, squared error and uncertainty."""
    ax = axes_or_new(ax)
    for index, (name, (t, error, uncertainty)) in enumerate(curves.items()):
        order, style = np.argsort(t), series_style(index)
        t, error, doubt = t[order], error[order], 1 + uncertainty[order]
        ax.plot(t, error, lw=1.8, ms=4, markevery=max(1, len(t) // 8), label=literal(name), **style)
        ax.fill_between(t, error / doubt, error * doubt, color=style["color"], alpha=0.2, lw=0)
    t, errors, _ = map(np.concatenate, zip(*curves.values(), strict=True))
    return _finished(ax, np.unique(t), errors, efficient_limit, title)


def _finished(
    ax: Axes, t: np.ndarray, total: np.ndarray, efficient_limit: float, title: str
) -> Axes:
    """Add the efficient limit, the labels and the legend."""
    if efficient_limit > 0:
        ax.plot(t, efficient_limit / t, "k--", lw=1.1, label=r"tr $H^{-1}GH^{-1}/t$")
    ax.set(xscale="log", yscale="log", title=literal(title), xlabel="examples seen, $t$")
    ax.set_ylabel(r"$E\,|w_t - w^*|^2$")
    total = total[np.isfinite(total)]  # an optimum of too few examples has no finite error
    if len(total) and total.min() > 0:  # the bias may fall by hundreds of powers of ten
        least = min(total.min(), efficient_limit / t[-1] or np.inf)
        ax.set_ylim(least / 10, total.max() * 10)
    ax.legend(
        ax.lines, [str(line.get_label()) for line in ax.lines], fontsize="small", frameon=False
    )
    return ax
