"""A fit with plug-in intervals beside statsmodels, and what a fit's checkpoints cost."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import statsmodels.api as sm

import onepass_jax as op
from experiments.benchmarks.harness import Figure, best_seconds, report


def logistic(rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 20))
    return X, 1.0 * (X @ np.linspace(-0.5, 0.5, 20) > rng.logistic(size=rows))


def speed():
    X, y = logistic(10**6)
    with_ones, widths = np.c_[X, np.ones(len(y))], {}

    def ours():
        widths["ours"] = op.fit(X, y, l2=0, intervals="plug-in").stderr

    def theirs():
        widths["theirs"] = sm.Logit(y, with_ones).fit(cov_type="HC0", disp=False).bse

    seconds = best_seconds({"ours": ours, "theirs": theirs}, repeats=2)
    yield Figure("logistic, 10⁶ × 20, with intervals", seconds["ours"], "s")
    ratio = seconds["theirs"] / seconds["ours"]
    yield Figure("speed over statsmodels' `Logit` with HC0", ratio, at_least=2)
    gap = 100 * np.abs(widths["ours"] / widths["theirs"] - 1).max()
    yield Figure("largest difference of the widths", gap, "%", at_most=5)


def memory():
    for count in (10, 100):
        tracemalloc.start()
        chunks = (logistic(20_000, seed) for seed in range(count))
        op.fit(chunks, intervals="plug-in", memory=16)  # both streams fill that buffer
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        yield Figure(f"peak allocation on a stream of {20_000 * count:,} rows", peak, "MiB")


def checkpoints():
    chunks = [logistic(100_000, seed) for seed in range(10)] * 5

    def with_checkpoint():
        with tempfile.TemporaryDirectory() as folder:
            op.fit(chunks, checkpoint=Path(folder) / "state")

    seconds = best_seconds({"plain": lambda: op.fit(chunks), "saved": with_checkpoint}, repeats=5)
    added = 100 * (seconds["saved"] / seconds["plain"] - 1)
    yield Figure(
        "time that checkpoints add to a fit of 5M rows with no parsing", added, "%", at_most=5
    )


if __name__ == "__main__":
    report(figure for part in (speed, memory, checkpoints) for figure in part())
