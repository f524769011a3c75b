"""The forecast change of a network's loss against t."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from onepass_jax.plots.style import axes_or_new, literal, series_style


def plot_loss_changes(
    curves: Mapping[str, tuple[np.ndarray, np.ndarray, np.ndarray]],
    title: str,
    ax: Axes | None = None,
) -> Axes:
    """`curves` has each method's t, change and margin. NaN leaves a gap."""
    ax, lines = axes_or_new(ax), []
    for index, arrays in enumerate(curves.values()):
        t, change, margin = (array[np.argsort(arrays[0])] for array in arrays)
        style = series_style(index)
        lines += ax.plot(t, change, lw=1.8, ms=3, markevery=max(1, len(t) // 24), **style)
        ax.fill_between(t, change - margin, change + margin, color=style["color"], alpha=0.15, lw=0)
    ax.set(title=literal(title), xlabel="examples since the checkpoint, $t$")
    ax.set_ylabel("expected change of the loss")
    ax.legend(lines, list(map(literal, curves)), fontsize="small", frameon=False)
    return ax
