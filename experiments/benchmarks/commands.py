"""Whole commands in new processes, compilation included."""

import sys
import tempfile

from experiments.benchmarks.harness import Figure, measure_process, report


def figures():
    onepass = [sys.executable, "-m", "onepass_jax"]
    seconds = min(measure_process([*onepass, "--help"]).seconds for _ in range(5))
    yield Figure("`onepass --help`", seconds, "s", at_most=0.5)
    with tempfile.TemporaryDirectory() as folder:
        usage = measure_process([*onepass, "verify", "--out", folder])  # raises unless all pass
    yield Figure("`onepass verify`", usage.seconds, "s", at_most=90)


if __name__ == "__main__":
    report(figures())
