"""One pass with no tuning against the batch optimum, beside scikit-learn and Vowpal Wabbit.

Name sets to run only those: `python -m experiments.one_pass_table a9a "diamonds, unscaled"`.
"""

import io
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import SGDClassifier, SGDRegressor

import onepass_jax as op
from experiments.benchmarks.harness import data_folder
from experiments.one_pass_sets import Task, load

SHUFFLES = 5


class Target(NamedTuple):
    """Per cent above the batch optimum."""

    test_loss: float  # in the worst shuffle
    cost: float = 0.1  # in the median one


TARGETS = {
    "rcv1_sample": Target(0, 8),
    "news20": Target(0, 12),
    "a9a": Target(0.05),
    "w8a": Target(1.5, 0.3),
    "ijcnn1": Target(0.15),
    "skin_nonskin": Target(0.01),
    "mnist": Target(0.4),
    "california_housing": Target(0.01),
    "diamonds": Target(0.01),
    "randhie": Target(0.02),
    "california_housing, unscaled": Target(0.01),
    "diamonds, unscaled": Target(0.01),
    "skin_nonskin, unscaled": Target(0.01),
}


class Run(NamedTuple):
    scores: np.ndarray  # of the test rows
    seconds: float
    cost: float = np.nan


def held_out_loss(task: Task, run: Run) -> float:
    """For counts it is half the mean deviance, so that a perfect fit has 0."""
    y, z = task.y_test, run.scores
    if task.loss == "log":
        return np.logaddexp(0, -y * z).mean()
    if task.loss == "poisson":
        return scipy.special.kl_div(y, np.exp(z)).mean()
    return ((z - y) ** 2).mean() / 2


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def ours(task: Task, **options: Any) -> Run:
    model, seconds = _timed(partial(op.fit, task.X, task.y, loss=task.loss, l2=task.l2, **options))
    return Run(model.decision_function(task.X_test), seconds, model.evaluate(task.X, task.y).cost)


def default_penalty(task: Task) -> dict[str, str]:
    """The passes of a fit with no options, and its test loss over that with a fixed penalty."""
    default, fixed = (op.fit(task.X, task.y, loss=task.loss, l2=l2) for l2 in (None, 1e-4))
    own, other = (
        held_out_loss(task, Run(model.decision_function(task.X_test), np.nan))
        for model in (default, fixed)
    )
    return {"passes": str(default.passes), "test loss over that of l2=1e-4": f"{own / other:.3f}"}


def scikit_learn(task: Task, *, average: bool) -> list[Run]:
    if task.loss == "poisson":  # its SGD has no such loss
        return []
    X, runs = task.X, []
    if scipy.sparse.issparse(X):  # it refuses 64-bit indices
        X = scipy.sparse.csr_array((X.data, X.indices.astype("i"), X.indptr.astype("i")), X.shape)
    make = partial(SGDClassifier, loss="log_loss") if task.loss == "log" else SGDRegressor
    for seed in range(SHUFFLES):
        peer = make(alpha=task.l2, average=average, max_iter=1, tol=None, random_state=seed)
        _, seconds = _timed(partial(peer.fit, X, task.y))
        runs.append(Run(task.X_test @ peer.coef_.ravel() + peer.intercept_, seconds))
    return runs


def _vw_lines(X: Any, y: np.ndarray) -> list[bytes]:
    text = io.BytesIO()
    dump_svmlight_file(X.toarray() if X.shape[1] < 1000 and hasattr(X, "nnz") else X, y, text)
    return [line.replace(b" ", b" | ", 1) for line in text.getvalue().splitlines(keepends=True)]


def vowpal_wabbit(task: Task) -> list[Run]:
    """Its defaults, with no penalty, which suits it better. Its time includes reading its text."""
    from vowpalwabbit import Workspace

    def vw(*arguments: Any) -> None:
        Workspace(arg_list=["--quiet", *map(str, arguments)]).finish()

    lines, loss, runs = _vw_lines(task.X, task.y), task.loss.replace("log", "logistic"), []
    with tempfile.TemporaryDirectory() as folder:
        train, test, model, scores = (Path(folder) / name for name in "abcd")
        test.write_bytes(b"".join(_vw_lines(task.X_test, task.y_test)))
        for seed in range(SHUFFLES):
            order = np.random.default_rng(seed).permutation(len(lines))
            train.write_bytes(b"".join(lines[row] for row in order))
            _, seconds = _timed(partial(vw, "-d", train, "--loss_function", loss, "-f", model))
            vw("-d", test, "--testonly", "-i", model, "-p", scores)
            runs.append(Run(np.loadtxt(scores), seconds))
    return runs


def worst_gap(task: Task, runs: list[Run], optimum: Run) -> float:
    worst = np.max([held_out_loss(task, run) for run in runs])
    return 100 * (worst / held_out_loss(task, optimum) - 1)


def median_excess(runs: list[Run], optimum: Run) -> float:
    return 100 * (np.median([run.cost for run in runs]) - optimum.cost) / abs(optimum.cost)


def _per_cent(value: float, target: float | None = None) -> str:
    text = "0" if abs(value) < 1e-3 else f"{value:,.0f}" if value > 99 else f"{value:.2g}"
    text = text.replace("-", "−") if value < 1e4 else "diverges"
    return text if target is None else f"{text} ({target:g}{'' if value <= target else ', missed'})"


def _print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    columns = list(next(iter(rows.values())))
    lines = [[title, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *cells.values()] for name, cells in rows.items()]
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n")


def main(names: list[str]) -> None:
    gaps, times, defaults = {}, {}, {}
    for name in names:
        task, target = load(data_folder(), name), TARGETS[name]
        ours(task._replace(X=task.X[:1200], y=task.y[:1200]), method="batch")  # loads the kernels
        optimum, own = (
            ours(task, method="batch"),
            [ours(task, epochs=1, seed=s) for s in range(SHUFFLES)],
        )
        peers = {
            "scikit-learn SGD": scikit_learn(task, average=False),
            "the same, averaged": scikit_learn(task, average=True),
            "Vowpal Wabbit": vowpal_wabbit(task),
        }
        gaps[name] = {
            peer: _per_cent(worst_gap(task, runs, optimum)) if runs else ""
            for peer, runs in peers.items()
        } | {
            "`auto` (target)": _per_cent(worst_gap(task, own, optimum), target.test_loss),
            "`auto`, training cost (target)": _per_cent(median_excess(own, optimum), target.cost),
        }
        times[name] = {
            method: f"{1000 * np.median([run.seconds for run in runs]):,.0f}" if runs else ""
            for method, runs in (peers | {"`auto`": own, "`batch`": [optimum]}).items()
        }
        defaults[name] = default_penalty(task)
    _print_table("% above the optimum", gaps)
    _print_table("milliseconds", times)
    _print_table("the default penalty", defaults)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:] or list(TARGETS))
