"""How a study scales, and what intervals and checkpoints cost it. Averaged SGD at d = 10.

Parts: runs, extras, hosts. `hosts` needs Linux and two cores. Checkpoints cost less than the noise
of the timing, and may even seem to save time, so the plain study is timed twice to show that noise.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time

from experiments.benchmarks.harness import Figure, best_seconds, report


def make_study():
    import jax
    import numpy as np

    import onepass_jax as op

    problem = op.problems.gaussian_regression(np.geomspace(1, 0.1, 10))
    asgd = op.asgd(op.gains.annealed(0.1, convexity=0.1, power=0.5))

    def study(tx=asgd, **options):
        return op.study(
            problem, {"it": tx}, key=jax.random.key(0), progress=False, forecast=False, **options
        )

    return study, op.inference.random_scaling(asgd)


def runs():
    study, _ = make_study()
    counts = [10**3, 10**4, 10**5]
    seconds = best_seconds({n: lambda n=n: study(runs=n, steps=500) for n in counts}, repeats=1)
    for n in counts:
        yield Figure(f"time for each run of 500 steps, {n:,} runs", seconds[n] / n * 1e6, "µs")


def extras():
    study, with_intervals = make_study()
    size = {"runs": 1024, "steps": 20_000}

    def with_checkpoint():
        with tempfile.TemporaryDirectory() as folder:
            study(checkpoint=folder, **size)

    seconds = best_seconds(
        {
            "plain": lambda: study(**size),
            "checkpoint": with_checkpoint,
            "plain again": lambda: study(**size),
            "intervals": lambda: study(with_intervals, **size),
        },
        repeats=5,
    )
    yield Figure("time with checkpoints", seconds["checkpoint"] / seconds["plain"], at_most=1.05)
    yield Figure("time with no change, which is noise", seconds["plain again"] / seconds["plain"])
    slowdown = seconds["intervals"] / seconds["plain"]
    yield Figure("time with diagonal random scaling", slowdown, at_most=1.5)


def host(address, count, index):
    """One process on one core. Prints its best warm time."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index]})
    import jax

    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, count, index, **options)
    study, _ = make_study()
    times = []
    for _ in range(4):
        start = time.perf_counter()
        study(runs=2048, steps=10_000)
        times.append(time.perf_counter() - start)
    print(min(times[1:]))


def hosts():
    def seconds(count):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        calls = [f"from {__spec__.name} import host; host{address, count, i}" for i in range(count)]
        processes = [
            subprocess.Popen([sys.executable, "-c", c], stdout=subprocess.PIPE) for c in calls
        ]
        return max(float(process.communicate()[0].split()[-1]) for process in processes)

    yield Figure("two one-core processes against one", seconds(1) / seconds(2), at_least=1.7)


if __name__ == "__main__":
    parts = {"hosts": hosts, "runs": runs, "extras": extras}
    report(figure for part in sys.argv[1:] or parts for figure in parts[part]())
