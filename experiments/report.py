"""What the experiments share: the form of a result, its figure, and the command line."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cycler import cycler
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter
from PIL import Image
from threadpoolctl import threadpool_limits

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666")
THEORY = {"linestyle": "--", "linewidth": 1.2, "marker": ""}  # measurements have markers


class Claim(NamedTuple):
    text: str
    held: bool
    evidence: str


class Report(NamedTuple):
    figure: Figure
    claims: dict[str, Claim]
    numbers: dict[str, Any]


def panels(columns: int, rows: int = 1) -> tuple[Figure, list[Any]]:
    """A figure and its axes, row by row."""
    figure = Figure((4.4 * columns, 3.5 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).ravel())
    for ax in axes:
        ax.set_prop_cycle(cycler(color=COLOURS, marker=list("osD^vPX"), markersize=[3.5] * 7))
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.2)
    return figure, axes


def mean_and_error(samples: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis (seeds or runs), and its standard error."""
    samples = np.asarray(samples, float)
    return samples.mean(0), samples.std(0, ddof=1) / np.sqrt(len(samples))


def slope(x: Any, y: Any) -> float:
    """The least-squares slope of log y against log x."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def listed(values: Any, spec: str = ".3g") -> str:
    return ", ".join(format(value, spec) for value in values)


def draw(ax: Any, x: Any, y: Any, stderr: Any = None, *, theory: Any = None, **style: Any) -> None:
    """Measurements as markers with 95% bars, and their theory as a dashed line of that colour."""
    bars = None if stderr is None else 1.96 * np.asarray(stderr)
    style = {"linewidth": 1.0 if theory is None else 0, "elinewidth": 0.8} | style
    line = ax.errorbar(x, y, bars, **style)[0]
    if theory is not None:
        ax.plot(
            x, np.broadcast_to(theory, np.shape(x)), color=line.get_color(), markersize=0, **THEORY
        )


def legend(ax: Any, theory: str | None = None, **options: Any) -> None:
    """`theory` says what the dashed lines are."""
    handles = ax.get_legend_handles_labels()[0]
    key = [Line2D([], [], color="black", label=theory, **THEORY)] if theory else []
    ax.legend(handles=handles + key, fontsize=8, framealpha=0.7, edgecolor="none", **options)


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    """A call's result and its CPU seconds on one thread, which other jobs hardly disturb."""
    with threadpool_limits(1):
        start = time.process_time()
        return function(*arguments, **options), time.process_time() - start


def _label_short_log_axes(figure: Figure) -> None:
    """Over a decade or so, matplotlib labels the minor ticks, and those labels collide."""
    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        low, high = sorted(axis.get_view_interval())
        if isinstance(axis.get_major_locator(), LogLocator) and 4 < high / low < 100:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 30 else (1, 3)))
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter(NullFormatter())


def main(run: Callable[..., Report], script: str, **options: Any) -> None:
    """Run an experiment, print its claims, and write NAME.png and NAME.json.

    Each of `options` is a flag with its default, and is passed on to `run`.
    """
    parser = argparse.ArgumentParser(description=run.__globals__["__doc__"])
    parser.add_argument("--quick", action="store_true", help="the small size that CI runs")
    parser.add_argument("--out", type=Path, default=Path("results"), help=f"the docs use {FIGURES}")
    for option, default in options.items():
        parser.add_argument(f"--{option}", type=type(default), default=default)
    arguments = vars(parser.parse_args())
    folder, start = arguments.pop("out"), time.perf_counter()
    report = run(**arguments)
    changed = [str(arguments[name]) for name in options if arguments[name] != options[name]]
    name = "-".join([Path(script).stem, *changed])
    folder.mkdir(parents=True, exist_ok=True)
    _label_short_log_axes(report.figure)
    report.figure.savefig(folder / f"{name}.png", dpi=90)
    with Image.open(folder / f"{name}.png") as image:  # a palette makes it a third of the size
        small = image.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
    small.save(folder / f"{name}.png", optimize=True)
    claims = {key: claim._asdict() for key, claim in report.claims.items()}
    record = {"settings": arguments, "claims": claims, "numbers": report.numbers}
    text = json.dumps(record, ensure_ascii=False, default=lambda array: np.asarray(array).tolist())
    (folder / f"{name}.json").write_text(text + "\n", "utf-8")
    for claim in report.claims.values():
        print(f"{'Held' if claim.held else 'Did not hold'}: {claim.text}\n    {claim.evidence}")
    print(f"Wrote {folder / name}.png and .json in {time.perf_counter() - start:.0f} s.")
