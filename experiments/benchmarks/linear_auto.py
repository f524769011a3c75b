"""What `fit(method="auto")` costs: against an `asgd` epoch on text, and against batch solvers.

Name cases to run only those: `python -m experiments.benchmarks.linear_auto text a9a`.
"""

import functools
import sys
import time
import tracemalloc
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import onepass_jax as op
from experiments import one_pass_sets
from experiments.benchmarks.harness import Figure, best_seconds, data_folder, report
from experiments.benchmarks.linear import rcv1
from experiments.one_pass_sets import Task

ROWS = 10**6
SAME_LOSS = 1.0001  # a batch solver may stop this far above our test loss


def gaussian(features: int, rows: int = ROWS, seed: int = 0) -> Task:
    """Independent standard columns: the easiest case for a batch solver."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows + rows // 10, features))
    y = np.sign(2 * X.sum(1) / features**0.5 + rng.logistic(size=len(X)))
    return Task(X[:rows], y[:rows], X[rows:], y[rows:], "log", 1e-6)


def resampled(name: str) -> Task:
    task = one_pass_sets.load(data_folder(), name)
    drawn = np.random.default_rng(0).integers(len(task.y), size=ROWS)
    return task._replace(X=task.X[drawn], y=task.y[drawn])


def _fewest_iterations(task: Task, solver: str, goal: float, patience: float) -> Any:
    """A peer that stops at about the first iteration whose test loss is under `goal`.

    It stops short of that once it takes `patience` seconds, which only flatters it.
    """
    peer = LogisticRegression(C=1 / (ROWS * task.l2), solver=solver, tol=0)
    for iterations in (2, 3, 4, 5, 6, 8, 11, 15, 20, 27, 36, 48, 64):
        start = time.perf_counter()
        peer.set_params(max_iter=iterations).fit(task.X, task.y)
        if time.perf_counter() - start > patience:
            break
        if log_loss(task.y_test, peer.predict_proba(task.X_test)) <= goal:
            break
    return peer


def against_batch(name: str, task: Task) -> Iterator[Figure]:
    ours = functools.partial(op.fit, task.X, task.y, l2=task.l2)
    goal = SAME_LOSS * ours().evaluate(task.X_test, task.y_test).loss
    calls = {"ours": ours}
    patience = 2 * best_seconds(calls, repeats=1)["ours"]
    for solver in ("lbfgs", "newton-cholesky"):
        peer = _fewest_iterations(task, solver, goal, patience)
        calls[f"{solver}, {peer.max_iter} iterations"] = functools.partial(peer.fit, task.X, task.y)
    seconds = best_seconds(calls, repeats=1)
    yield Figure(f"{name}: auto", own := seconds.pop("ours"), "s")
    fastest = min(seconds, key=seconds.__getitem__)
    yield Figure(f"{name}: speed-up over {fastest}, at least", seconds[fastest] / own, at_least=1)


def text() -> Iterator[Figure]:
    sets = {name: one_pass_sets.load(data_folder(), name)[:2] for name in ("rcv1_sample", "news20")}
    for name, (X, y) in (sets | {"rcv1_sample repeated to 791,455 rows": rcv1()}).items():
        fit = functools.partial(op.fit, X, y, l2=1e-5)
        seconds = best_seconds({"auto": fit, "asgd": functools.partial(fit, method="asgd")})
        yield Figure(f"{name}: auto over asgd", seconds["auto"] / seconds["asgd"], at_most=4)


def many_classes() -> Iterator[Figure]:
    """Whole numbers that depend on the columns, taken as classes."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((5000, 3))
    y = np.argsort(np.argsort(X @ [1.2, 0.8, 0.5] + rng.standard_normal(5000))) * 900 // 5000
    peer = functools.partial(LogisticRegression().fit, X, y)
    seconds = best_seconds({"ours": functools.partial(op.fit, X, y, loss="log"), "peer": peer})
    ratio = seconds["ours"] / seconds["peer"]
    yield Figure("900 classes on 5,000 × 3 rows: auto over LogisticRegression", ratio, at_most=2)


def memory() -> Iterator[Figure]:
    def peak(chunks: int) -> int:
        tracemalloc.start()
        stream = (gaussian(50, 20_000, seed)[:2] for seed in range(chunks))
        op.fit(stream, memory=16)  # both streams fill that buffer
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    yield Figure(
        "peak memory on a stream of 2M rows over 200,000", peak(100) / peak(10), at_most=1.1
    )


CASES = {
    "text": text,
    "20": lambda: against_batch("Gaussian, d = 20", gaussian(20)),
    "123": lambda: against_batch("Gaussian, d = 123", gaussian(123)),
    "ijcnn1": lambda: against_batch("ijcnn1 resampled, d = 22", resampled("ijcnn1")),
    "a9a": lambda: against_batch("a9a resampled, d = 123", resampled("a9a")),
    "classes": many_classes,
    "memory": memory,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    report(figure for case in sys.argv[1:] or CASES for figure in CASES[case]())
