"""A network's forecast in a new process: the first call, each further schedule, and peak memory."""

import sys

from experiments.benchmarks.harness import Figure, measure_process, report

SCRIPT = """
import time, optax, onepass_jax as op
from experiments import networks
network, data = networks.Perceptron(128), networks.digits(60_000)
start = networks.trained(network, data, {optimiser}({gain}), 3000, 64)
began = time.perf_counter()
problem = op.problems.local_quadratic(network.apply, start.params, data, loss="log")
for gain in (
    {gain} / 3,
    optax.linear_schedule({gain}, 0, 500),
    optax.cosine_decay_schedule({gain}, 500),
    optax.linear_schedule({gain} / 2, 0, 100, 400),
):
    op.forecast(problem, {optimiser}(gain), steps=500, batch_size=64, state=start.state)
    print(time.perf_counter() - began)
    began = time.perf_counter()
"""
CASES = {"SGD": ("optax.sgd", 0.1), "Adam": ("optax.adam", 1e-3)}


def figures():
    for case, (optimiser, gain) in CASES.items():
        usage = measure_process(
            [sys.executable, "-c", SCRIPT.format(optimiser=optimiser, gain=gain)]
        )
        first, *further = map(float, usage.stdout.split())
        yield Figure("first forecast", first, "s", at_most=60, case=case)
        yield Figure("slowest of three more schedules", max(further), "s", at_most=1, case=case)
        yield Figure("peak memory", usage.peak_mib, "MiB", at_most=2048, case=case)


if __name__ == "__main__":
    report(figures())
