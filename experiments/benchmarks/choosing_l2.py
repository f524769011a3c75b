"""A list of `l2` in one pass, beside 5-fold cross-validation of the same fit.

Name sets to run only those: `python -m experiments.benchmarks.choosing_l2 mnist mushrooms`.
"""

import sys
import warnings

from sklearn.model_selection import KFold

import onepass_jax as op
from experiments.benchmarks.harness import Figure, best_seconds, data_folder, report
from experiments.one_pass_sets import load

VALUES = [1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
WIDE = ("rcv1_sample", "news20")
NARROW = ("a9a", "w8a", "ijcnn1", "skin_nonskin", "california_housing", "diamonds", "randhie")


def cross_validated(task):
    """The value with the least mean loss on the folds that were left out."""
    X, y, losses = task.X, task.y, {}
    for l2 in VALUES:
        losses[l2] = sum(
            op.fit(X[train], y[train], loss=task.loss, l2=l2, epochs=1)
            .evaluate(X[test], y[test])
            .deviance
            for train, test in KFold(5, shuffle=True, random_state=0).split(y)
        )
        if losses[l2] > 1.02 * min(losses.values()):  # larger values only lose more
            break
    return min(losses, key=losses.get)


def figures(name):
    task = load(data_folder(), name)

    def fit(l2):
        return op.fit(task.X, task.y, loss=task.loss, l2=l2, epochs=1)

    ours, theirs = fit(VALUES), fit(cross_validated(task))
    # The deviance, as Poisson's loss has no natural zero to take a percentage from.
    found, goal = (model.evaluate(task.X_test, task.y_test).deviance for model in (ours, theirs))
    yield Figure("l2 chosen", ours.l2, "", case=name)
    yield Figure("by cross-validation", theirs.l2, "", case=name)
    yield Figure(
        "test loss above its", round(100 * (found / goal - 1), 2) + 0.0, "%", at_most=0.5, case=name
    )
    seconds = best_seconds({"list": lambda: fit(VALUES), "one": lambda: fit(ours.l2)}, repeats=2)
    ratio, most = seconds["list"] / seconds["one"], None if name in WIDE else 2
    yield Figure("time over one fit's", ratio, at_most=most, case=name)


if __name__ == "__main__":
    warnings.simplefilter("ignore", op.OnePassWarning)  # of the values that are far too small
    report(figure for name in sys.argv[1:] or NARROW + WIDE for figure in figures(name))
