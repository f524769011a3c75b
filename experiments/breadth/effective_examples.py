"""MNIST's 60,000 digits come from 539 writers. How many independent examples is that?

A logistic regression on 20 principal components tells the digits 5 to 9 from the rest. The variance
of its coefficients over 150 resamplings of the writers is held against the predictions for
independent digits and for clusters. Test errors compare 1,000 digits of about nine writers with
1,000 of any.
"""

import collections
from typing import Any

import jax.numpy as jnp
import numpy as np

import onepass_jax as op
from experiments.breadth.evidence import curves, exceeds
from experiments.breadth.sets import mnist, principal_components, split
from experiments.report import THEORY, Claim, Report, main, panels

DIMENSION = 20


def log_loss(w: Any, row: Any) -> Any:
    x, is_large = row
    score = x @ w[:-1] + w[-1]
    return jnp.logaddexp(0, score) - is_large * score


def optimum(X: np.ndarray, y: np.ndarray, weights: Any = None) -> np.ndarray:
    model = op.fit(X, y, l2=0, method="batch", sample_weight=weights)
    return np.append(model.coef, model.intercept)


def run(quick: bool) -> Report:
    resamples, seeds, sizes = (
        (12, 12, [500]) if quick else (150, 30, [1000, 2000, 4000, 8000, 16_000])
    )
    pixels, digits, writers = mnist()
    X, y = principal_components(pixels, DIMENSION).astype(float), 1.0 * (digits >= 5)
    at = log_loss, optimum(X, y), (X, y)
    effective = op.theory.effective_examples(*at, groups=writers)
    h, rng = op.theory.hessian(*at), np.random.default_rng(0)
    predicted = {
        name: np.diag(op.theory.sandwich(h, op.theory.gradient_covariance(*at, groups=groups)))
        / len(y)
        for name, groups in (("independent digits", None), ("independent writers", writers))
    }
    # The measurement knows no G: it draws as many writers again, with replacement, and refits.
    ids, places = np.unique(writers, return_inverse=True)
    draws = rng.multinomial(len(ids), np.full(len(ids), 1 / len(ids)), resamples)
    squares = (np.array([optimum(X, y, counts[places]) for counts in draws]) - at[1]) ** 2
    ratios = {name: (squares / variances).mean(1) for name, variances in predicted.items()}

    errors = collections.defaultdict(lambda: np.zeros((seeds, len(sizes))))
    for seed in range(seeds):
        train, test = split(writers, seed)
        for name, rows in ("whole writers", train), ("from any writer", rng.permutation(train)):
            for column, size in enumerate(sizes):
                model = op.fit(X[rows[:size]], y[rows[:size]], l2=0, method="batch")
                errors[name][seed, column] = 100 * np.mean(model.predict(X[test]) != y[test])

    figure, axes = panels(2)
    order, axis = np.argsort(effective), np.arange(len(effective))
    measured = len(y) * predicted["independent digits"] / squares.mean(0)
    bars = measured * squares.std(0, ddof=1) / squares.mean(0) / np.sqrt(resamples)
    axes[0].errorbar(axis, measured[order], bars[order], linestyle="", label="resampling writers")
    axes[0].plot(axis, effective[order], label="cluster-robust G", **THEORY)
    for count, what in (len(y), "digits"), (len(ids), "writers"):
        axes[0].axhline(count, color="0.4", linewidth=0.8)
        axes[0].text(0, 1.08 * count, f"{count:,} {what}", fontsize=8)
    axes[0].set(
        yscale="log",
        xlabel="coefficient, sorted",
        ylabel="effective examples",
        ylim=(400, 1e5),
        xticks=axis[::5],
    )
    axes[0].legend(fontsize=8, loc=(0.5, 0.15))
    curves(
        axes[1],
        sizes,
        errors,
        xscale="log",
        xlabel="training digits",
        ylabel="error on new writers (%)",
    )

    robust = ratios["independent writers"]
    error = robust.std(ddof=1) / np.sqrt(resamples)
    claims = {
        "dependent": exceeds(
            "The digits are not independent.",
            ratios["independent digits"],
            np.ones(resamples),
            "measured variance over that predicted for independent digits",
        ),
        "robust": Claim(
            "The cluster-robust G predicts the variance.",
            bool(abs(robust.mean() - 1) < 4 * error),
            f"measured over predicted: {robust.mean():.2f} ± {error:.2f}; effective examples: "
            f"{effective.min():,.0f} to {effective.max():,.0f}, median {np.median(effective):,.0f}",
        ),
        "variety": exceeds(
            f"{sizes[0]:,} digits from a few writers teach less than as many from all.",
            *(values[:, 0] for values in errors.values()),
            "error in %",
        ),
    }
    return Report(
        figure,
        claims,
        {"effective": effective, "measured": measured, "digits": sizes, "errors": errors},
    )


if __name__ == "__main__":
    main(run, __file__)
