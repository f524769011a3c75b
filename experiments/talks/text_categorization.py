"""SGD beside LIBLINEAR, and beside conjugate gradient on growing subsets of the training set.

LIBLINEAR is scikit-learn's copy: TRON for the log loss, and dual coordinate descent for the hinge,
where the talk had SVMLight and SVMPerf. No model has an intercept, which LIBLINEAR would penalise.
Conjugate gradient runs in SciPy and SGD in a compiled kernel, which favours SGD.

`--data` picks one of the sets of `tasks`. The stand-ins are small: one epoch of RCV1 has as many
steps as 35 of its sample. Test errors count as equal within two standard errors.
"""

import time

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

import onepass_jax as op
from experiments.report import COLOURS, Claim, Report, draw, legend, main, panels, timed
from experiments.talks import tasks

LOSSES = {"hinge": lambda m: np.maximum(0, 1 - m), "log": lambda m: np.logaddexp(0, -m)}
TOLERANCES = [0.1, 0.01, 0.001]


# Nothing here has an intercept: LIBLINEAR would penalise it, and so minimise another cost.
def liblinear(X, y, loss, l2, tolerance):
    options = {"C": 1 / (l2 * len(y)), "tol": tolerance, "fit_intercept": False, "random_state": 0}
    if loss == "hinge":
        return LinearSVC(loss="hinge", max_iter=10**5, **options).fit(X, y).coef_[0]
    return LogisticRegression(solver="liblinear", **options).fit(X, y).coef_[0]


def sgd(X, y, loss, l2, epochs):
    return op.fit(X, y, loss=loss, l2=l2, method="sgd", epochs=epochs, fit_intercept=False).coef


def table(task, loss, l2, epochs):
    """CPU seconds, primal cost and test error, by solver and by tolerance or epochs."""

    def row(solver, setting):
        w, seconds = timed(solver, task.X, task.y, loss, l2, setting)
        cost = LOSSES[loss](task.y * (task.X @ w)).mean() + l2 * w @ w / 2
        return seconds, cost, 100 * np.mean(task.test[1] * (task.test[0] @ w) <= 0)

    for solver in (sgd, liblinear):  # loads the code
        solver(task.X[:500], task.y[:500], loss, l2, 1)
    return {
        "LIBLINEAR": {tolerance: row(liblinear, tolerance) for tolerance in TOLERANCES},
        "SGD": {count: row(sgd, count) for count in epochs},
    }


def conjugate_gradient(X, y, l2):
    """The CPU seconds and the weights after iterations 1, 2, 4, ..."""

    def cost(w):
        margins = y * (X @ w)
        slopes = -y * expit(-margins) / len(y)
        return LOSSES["log"](margins).mean() + l2 * w @ w / 2, X.T @ slopes + l2 * w

    def record(w, _):
        if next(counter).bit_count() == 1:
            path.append((time.process_time() - start, w.copy()))

    path, counter, start = [], iter(range(1, 33)), time.process_time()
    op.batch.conjugate_gradient(cost, np.zeros(X.shape[1]), max_iterations=32, callback=record)
    return path


def envelope(task, l2):
    """Curves of test loss against CPU seconds. SGD's begins with parts of its first epoch."""

    def test_loss(w):
        return LOSSES["log"](task.test[1] * (task.test[0] @ w)).mean()

    n, curves = len(task.y), {}
    order = np.random.default_rng(0).permutation(n)
    subsets = [(task.X[order[: n // k]], task.y[order[: n // k]]) for k in (64, 16, 4, 1)]
    for X, y in subsets:
        path = timed(conjugate_gradient, X, y, l2)[0]
        curves[f"CG, n = {len(y):,}"] = [(seconds, test_loss(w)) for seconds, w in path]
    stages = [(subset, 1) for subset in subsets] + [(subsets[-1], k) for k in (2, 4, 8, 16)]
    fits = [timed(sgd, *subset, "log", l2, epochs) for subset, epochs in stages]
    return curves, [(seconds, test_loss(w)) for w, seconds in fits]


def run(quick: bool, data: str = "rcv1_sample") -> Report:
    task, epochs = tasks.load(data), [1, 5, 25] if quick else [1, 2, 5, 12, 25, 50]
    figure, axes = panels(3)
    figure.suptitle(task.title)
    claims, numbers = {}, {}
    for ax, (loss, l2) in zip(axes, tasks.PENALTIES[data].items(), strict=False):
        found = numbers[loss] = table(task, loss, l2, epochs)
        least = min(cost for rows in found.values() for _, cost, _ in rows.values())
        print(f"{loss}, λ = {l2:g}: solver, tolerance or epochs, CPU seconds, cost, test error")
        for name, rows in found.items():
            seconds, costs, _ = np.transpose(list(rows.values()))
            draw(ax, seconds, 100 * (costs / least - 1), label=name)
            for setting, row in rows.items():
                print("    {:10}{:>6}{:8.2f}{:10.5f}{:7.2f}%".format(name, setting, *row))
        ax.set_yscale("symlog", linthresh=0.01)
        ax.set(title=f"{loss} loss, λ = {l2:g}", ylabel="cost over the least found (%)")
        exact, rough, long = found["LIBLINEAR"][0.001], found["SGD"][5], found["SGD"][epochs[-1]]
        noise = np.sqrt(exact[2] * (100 - exact[2]) / len(task.test[1]))
        claims[f"{loss}: error"] = Claim(
            f"With the {loss} loss, SGD reaches the batch solver's test error.",
            bool(long[2] < exact[2] + 2 * noise),
            f"{rough[2]:.2f}% after 5 epochs and {long[2]:.2f}% after {epochs[-1]}, against "
            f"{exact[2]:.2f}% ± {noise:.2f}",
        )
        first = {
            name: min((s for s, cost, _ in rows.values() if cost < 1.001 * least), default=np.inf)
            for name, rows in found.items()
        }
        claims[f"{loss}: time"] = Claim(
            f"With the {loss} loss, SGD is the first to come within 0.1% of the least cost.",
            bool(first["SGD"] < first["LIBLINEAR"]),
            ", ".join(f"{name} {seconds:.2f} s" for name, seconds in first.items()),
        )

    batch, online = numbers["envelope"] = envelope(task, tasks.PENALTIES[data]["log"])
    for colour, (name, curve) in zip(COLOURS[2:], batch.items(), strict=False):
        draw(axes[2], *np.transpose(curve), label=name, color=colour, marker=".")
    draw(axes[2], *np.transpose(online), label="SGD", color=COLOURS[1], marker="s", linewidth=2)
    axes[2].set(title="Conjugate gradient on subsets", ylabel="test log loss")
    for ax in axes:
        ax.set(xscale="log", xlabel="CPU seconds")
        legend(ax)
    points = [point for curve in batch.values() for point in curve]
    ratios = [loss / min([np.log(2)] + [b for t, b in points if t <= s]) for s, loss in online[3:]]
    claims["envelope"] = Claim(
        "SGD is near or under the envelope of conjugate gradient.",
        bool(max(ratios) < 1.1),
        f"from one epoch on, its test loss is "
        f"{min(ratios):.2f} to {max(ratios):.2f} of the envelope's",
    )
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__, data="rcv1_sample")
