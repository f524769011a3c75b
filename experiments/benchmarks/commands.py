"""Whole commands in new processes, compilation included."""

import sys
import tempfile

from experiments.benchmarks.harness import Figure, measure_process, report


def figures():
    onepass = [sys.executable, "-m", "onepass_jax"]
    seconds = min(measure_process([*onepass, "--help"]).seconds for _ in range(5))
    yield Figure("`onepass --help`", seconds, "s", at_most=0.5)
    for options in ([], ["--problem", "logistic"], ["--problem", "randhie-poisson"]):
        command = ["verify", *options]
        with tempfile.TemporaryDirectory() as folder:
            usage = measure_process([*onepass, *command, "--out", folder])  # raises unless all pass
        yield Figure(f"`onepass {' '.join(command)}`", usage.seconds, "s", at_most=90)


if __name__ == "__main__":
    report(figures())
