"""Forecasts on real tables: their time with the set-up, and their gap to runs written in NumPy.

Name some of the cases to run only those, as in `python -m experiments.benchmarks.real_data w8a`.
"""

import sys
import time
import warnings

import jax
import numpy as np
import optax
import scipy.special

import onepass_jax as op
from experiments.benchmarks.harness import Figure, data_folder, report

# A few modes carry most of a run's error, so each check is a mean over some steps from these on.
WINDOWS = np.outer([30, 200, 1000], np.linspace(1, 1.5, 16)).round().astype(int)
LAST = WINDOWS.max()


def table(name):
    """X and y."""
    if name == "mnist":
        found = op.data.load("mnist")
        return np.asarray(found.X, float) / np.max(found.X), np.asarray(found.y).astype(int)
    if name == "diamonds":  # some of its values lie over 40 deviations out
        import pandas as pd

        frame = pd.read_csv(data_folder() / "diamonds" / "diamonds.csv.gz")
        y, numbers = np.log(frame.pop("price").to_numpy()), frame[["carat", "table"]]
        numbers = ((numbers - numbers.mean()) / numbers.std()).to_numpy()
        x = pd.get_dummies(frame, drop_first=True).to_numpy(float)
        x = np.hstack([x, (x[:, :, None] * numbers[:, None]).reshape(len(x), -1)])
        return (x - x.mean(axis=0)) / x.std(axis=0), y - y.mean()
    found = op.data.read(data_folder() / name / f"{name}.bz2")
    x = found.X.toarray().astype(float)
    if name == "ijcnn1":  # with all products of two columns
        first, second = np.triu_indices(x.shape[1], 1)
        x = np.hstack([x, x[:, first] * x[:, second]])
    return x, np.where(found.y == np.max(found.y), 1.0, -1.0)


def settings(gain):
    """The name, the gain at each step, the momentum, whether it is Nesterov's, and the batch."""
    yield "SGD", optax.constant_schedule(gain), 0.0, False, 1
    yield "average", optax.constant_schedule(gain), 0.0, False, 1
    yield "cosine", optax.cosine_decay_schedule(gain, LAST), 0.9, False, 16
    yield "Nesterov", optax.constant_schedule(gain), 0.9, True, 16
    yield "momentum", optax.constant_schedule(4 * gain), 0.9, False, 256


def risks_of_runs(problem, loss, l2, more_runs, name, schedule, momentum, nesterov, batch_size):
    """(windows, runs). Of the problem, only its rows, w₀, w* and H are used."""
    runs, rng = more_runs * {1: 128, 16: 32, 256: 8}[batch_size], np.random.default_rng(0)
    x, y = (np.asarray(each, np.float32) for each in problem.source.rows)
    best = problem.optimum.reshape(x.shape[1], -1)
    w = np.tile(problem.init.reshape(best.shape).astype(np.float32), (runs, 1, 1))
    is_softmax, model = loss == "log" and best.shape[1] > 1, problem.model
    y = np.eye(best.shape[1], dtype=x.dtype)[y.astype(int)] if is_softmax else y.reshape(len(y), -1)
    hessian = model.compact_truth[0].hessian if model.has_compact_truth else problem.hessian
    velocity, average, risks = np.zeros_like(w), w.copy(), {}
    for step, gain in enumerate(np.asarray(jax.vmap(schedule)(np.arange(LAST)), np.float32), 1):
        rows = rng.integers(len(x), size=(runs, batch_size))
        inputs = x[rows]
        scores = inputs @ w
        if loss == "log":
            scores = scipy.special.softmax(scores, axis=2) if is_softmax else np.tanh(scores / 2)
        halved = 2 if loss == "log" and not is_softmax else 1  # as the labels are ±1
        gradient = inputs.swapaxes(1, 2) @ ((scores - y[rows]) / (halved * batch_size))
        gradient[:, :-1] += l2 * w[:, :-1]
        velocity = momentum * velocity + gradient
        w -= gain * (gradient + momentum * velocity if nesterov else velocity)
        average += (w - average) / step
        if step in WINDOWS:
            error = ((average if name == "average" else w) - best).reshape(runs, -1)
            risks[step] = np.sum(error @ hessian * error, axis=1) / 2
    return np.mean([[risks[step] for step in window] for window in WINDOWS], axis=1)


def of_case(case, name, loss, l2, gain, more_runs=1):
    """A log loss starts at its optimum, and least squares at 0."""
    (x, y), options = table(name), {"loss": loss, "l2": l2}
    y = np.eye(10)[y] if name == "mnist" and loss == "squared" else y
    init = op.problems.from_data((x, y), **options).optimum if loss == "log" else None
    start, seconds = time.perf_counter(), 0.0
    problem, gaps = op.problems.from_data((x, y), init=init, **options), []
    for setting in settings(gain):
        method, schedule, momentum, nesterov, batch_size = setting
        tx = optax.sgd(schedule, momentum or None, nesterov)
        tx = op.averaged(tx) if method == "average" else tx
        try:
            found = op.forecast(problem, tx, steps=WINDOWS.ravel(), batch_size=batch_size)
        except op.InputError as error:
            print(f"{case}, {method}: {error}", file=sys.stderr)
            continue
        seconds = seconds or time.perf_counter() - start
        risks = risks_of_runs(problem, loss, l2, more_runs, *setting)
        ratios = found.excess_risk.reshape(WINDOWS.shape).mean(axis=1) / risks.mean(axis=1)
        stderrs = risks.std(axis=1, ddof=1) / risks.mean(axis=1) / risks.shape[1] ** 0.5
        print(f"{case}, {method}: {ratios.round(3)} ± {stderrs.round(3)}", file=sys.stderr)
        gaps += [(abs(r - 1), s) for r, s in zip(ratios, stderrs, strict=True) if np.isfinite(r)]
    most_seconds, most_gap = (20, 10) if loss == "squared" else (None, 15)
    yield Figure("parameters", problem.size, "", case=case)
    yield Figure("set-up and one forecast", seconds, "s", at_most=most_seconds, case=case)
    yield Figure("given, of 15", len(gaps), "", case=case)
    gap, stderr = max(gaps, default=(np.nan, np.nan))
    yield Figure("largest gap", 100 * gap, "%", at_most=most_gap, case=case)
    yield Figure("its standard error", 100 * stderr, "%", case=case)


def own_loss():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 500))
    y = np.sign(x @ rng.normal(size=500) / 22 + rng.logistic(size=5000))
    start = time.perf_counter()
    op.problems.from_data(
        (x, y), loss=lambda w, row: jax.nn.softplus(-row[1] * (row[0] @ w)), init=np.zeros(500)
    )
    what = "`from_data` with a loss of one's own: 500 parameters, 5,000 rows"
    yield Figure(what, time.perf_counter() - start, "s", at_most=20)


CASES = {  # the data, the loss, l2, the gain, and a factor on the runs where they are noisy
    "mnist": ("mnist", "squared", 0.0, 0.005, 2),
    "a9a": ("a9a", "squared", 1e-4, 0.02, 4),
    "ijcnn1": ("ijcnn1", "squared", 1e-4, 0.05),
    "diamonds": ("diamonds", "squared", 1e-3, 2e-4, 4),
    "w8a": ("w8a", "squared", 1e-4, 0.01),
    "w8a-logistic": ("w8a", "log", 1e-3, 0.01, 12),
    "mnist-softmax": ("mnist", "log", 1e-3, 0.003, 2),
}


def figures(names):
    warnings.simplefilter("ignore", op.OnePassWarning)  # steps with no forecast are counted
    for name in names:
        yield from own_loss() if name == "own-loss" else of_case(name, *CASES[name])


if __name__ == "__main__":
    report(figures(sys.argv[1:] or [*CASES, "own-loss"]))
