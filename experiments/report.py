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
    report.figure.savefig(folder / f"{name}.png", dpi=90)
    claims = {key: claim._asdict() for key, claim in report.claims.items()}
    record = {"settings": arguments, "claims": claims, "numbers": report.numbers}
    text = json.dumps(record, ensure_ascii=False, default=lambda array: np.asarray(array).tolist())
    (folder / f"{name}.json").write_text(text + "\n", "utf-8")
    for claim in report.claims.values():
        print(f"{'Held' if claim.held else 'Did not hold'}: {claim.text}\n    {claim.evidence}")
    print(f"Wrote {folder / name}.png and .json in {time.perf_counter() - start:.0f} s.")
