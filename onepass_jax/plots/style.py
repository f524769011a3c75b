"""What all figures share: colours, markers, plain-text labels, and saving."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onepass_jax.core.files import PathLike, atomic_write
from onepass_jax.core.tables import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers repeat the message.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666")
MARKERS = "osD^vP"
PANEL_INCHES = (6.0, 4.4)


def series_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def axes_or_new(ax: Axes | None) -> Axes:
    ax = ax or plt.subplots(figsize=PANEL_INCHES, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2)
    return ax


def literal(text: str) -> str:
    """A user's name as plain text: no formula, and no character that an SVG file forbids."""
    lines = "\n".join(map(printable, text.split("\n")))
    return lines.translate({ord("$"): r"\$", 0xFFFE: r"\ufffe", 0xFFFF: r"\uffff"})


def panels(count: int) -> tuple[Figure, Sequence[Axes]]:
    """Panels side by side, in a figure that opens no window."""
    figure = Figure((PANEL_INCHES[0] * count, PANEL_INCHES[1]), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def save_figure(figure: Figure, path: PathLike) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:], dpi=130)
