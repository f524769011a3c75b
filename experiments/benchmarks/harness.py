"""What the benchmarks share: fair timing, peak memory, and a table of figures against targets."""

import os
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    unit: str = "×"
    at_least: float | None = None
    at_most: float | None = None


class Usage(NamedTuple):
    seconds: float
    peak_mib: float
    stdout: str


def data_folder() -> Path:
    """The folder of real data sets."""
    if "ONEPASS_DATA" not in os.environ:
        raise SystemExit("Set ONEPASS_DATA to the folder of real data sets.")
    return Path(os.environ["ONEPASS_DATA"])


def best_seconds(calls: Mapping[str, Callable[[], object]], repeats: int = 3) -> dict[str, float]:
    """The best warm time of each call. They take turns, so that a noisy moment hits them all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def measure_process(command: Sequence[str | Path]) -> Usage:
    """Wall time and peak resident memory of a command, on Linux.

    A child inherits its parent's peak, so call this before the benchmark itself grows large.
    """
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Usage(time.perf_counter() - start, usage.ru_maxrss / 1024, stdout)


def report(figures: Iterable[Figure]) -> None:
    """Print a Markdown table, a row as soon as it is measured."""
    print("| what | measured | target |\n| --- | --- | --- |")
    for what, value, unit, at_least, at_most in figures:
        unit = unit if unit in ("×", "%", "") else f" {unit}"
        target = ""
        if at_least is not None:
            target = f"≥ {at_least:g}{unit}" + ("" if value >= at_least else " **missed**")
        if at_most is not None:
            target = f"≤ {at_most:g}{unit}" + ("" if value <= at_most else " **missed**")
        digits = ",.0f" if abs(value) >= 1000 else ".3g"
        print(f"| {what} | {value:{digits}}{unit} | {target} |", flush=True)
