"""A mean and a regression in one pass, and the slightly biased estimators that beat them.

There are 10 parameters, and 4,096 or 8,192 runs. The biased estimators are James and Stein's, and a
small ridge. What they gain fades as t grows.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.stats

import onepass_jax as op
from experiments.report import THEORY, Claim, Report, draw, legend, main, panels

D, MEAN, EARLY = 10, 0.2, 100


def james_stein(state, w):
    return (1 - (D - 2) / (optax.tree.get(state, "count") * jnp.sum(w**2))) * w


def james_stein_risk(t):
    """t·MSE = d − (d − 2)² E[1/χ²], for the noncentral χ² of the sample mean."""
    terms = np.arange(2000)[:, None]
    weights = scipy.stats.poisson.pmf(terms, t * D * MEAN**2 / 2)
    return D - (D - 2) ** 2 * np.sum(weights / (D - 2 + 2 * terms), axis=0)


def beats(text, biased, unbiased, t):
    at = [(m, list(m.t).index(t)) for m in (biased, unbiased)]
    low, high = (t * m.squared_error[i] for m, i in at)
    error = t * np.hypot(*(m.squared_error_stderr[i] for m, i in at))
    evidence = f"t·MSE at t = {t}: {low:.2f} against {high:.2f} (± {error:.2f})"
    return Claim(text, bool(high - low > 3 * error), evidence)


def run(quick: bool) -> Report:
    key, runs = jax.random.key(0), 4096
    sgd = op.sgd(op.gains.inverse_time())
    methods = {
        "sample mean": "batch",
        "SGD, gain 1/t": sgd,
        "James-Stein": op.Method(sgd, estimate=james_stein),
    }
    problem = op.problems.gaussian_mean(np.full(D, MEAN))
    mean = op.study(problem, methods, runs=runs, steps=500, key=key, forecast=False)
    gap = np.abs(mean.estimates["sample mean"] - mean.estimates["SGD, gain 1/t"]).max()

    h, steps = np.geomspace(1, 0.1, D), 5000 if quick else 10_000
    problem = op.problems.gaussian_regression(h)
    oracle = op.Method.sgd(op.gains.inverse_time(t0=D), matrix=1 / h, limit="efficient")
    second = op.study(
        problem, oracle, runs=1024 if quick else runs, steps=steps, key=key, forecast=False
    )["method"]
    # With weights of size 1 and unit noise, the best ridge is 1.
    methods = {"least squares": "batch", "ridge": op.newton(damping=1.0)}
    batch = op.study(
        problem, methods, runs=2 * runs, steps=EARLY if quick else 2000, key=key, forecast=False
    )
    regression = {**batch.methods, "SGD, gain H⁻¹/(t + d)": second}

    figure, (left, right) = panels(2)
    for name in ["SGD, gain 1/t", "James-Stein"]:
        m = mean[name]
        exact = james_stein_risk(m.t) if name == "James-Stein" else D
        draw(
            left, m.t, m.t * m.squared_error, m.t * m.squared_error_stderr, theory=exact, label=name
        )
    for name, m in regression.items():
        exact = m.t * m.exact.squared_error if m.exact else None
        draw(
            right,
            m.t,
            m.t * m.squared_error,
            m.t * m.squared_error_stderr,
            theory=exact,
            label=name,
        )
    right.axhline(second.limit, color="black", **THEORY | {"linestyle": ":"}, label="limit")
    left.set(title=f"A mean, d = {D}", ylim=(0, 11))
    right.set(title=f"A regression, d = {D}", xlim=(90, 1.2 * steps), ylim=(38, 56))
    for ax in (left, right):
        ax.set(xscale="log", xlabel="examples t", ylabel="t·E|w − w*|²")
        legend(ax, "exact")

    claims = {
        "sample mean": Claim(
            "SGD with the gain 1/t is the sample mean.",
            bool(gap < 1e-5),
            f"they differ by at most {gap:.0e} in float32",
        ),
        "James-Stein": beats(
            "Shrinking it is better.", mean["James-Stein"], mean["SGD, gain 1/t"], 10
        ),
        "second order": Claim(
            "SGD with the gain H⁻¹/t has the variance of least squares.",
            abs(second.measured - second.limit) < 0.06 * second.limit + 3 * second.stderr,
            f"t·MSE at t = {steps:,}: {second.measured:.1f} ± {second.stderr:.1f} against "
            f"the limit of {second.limit:.2f}",
        ),
        "ridge": beats(
            "A small ridge is better.", regression["ridge"], regression["least squares"], EARLY
        ),
    }
    numbers = {
        name: {"t": m.t, "squared_error": m.squared_error}
        for name, m in {**mean.methods, **regression}.items()
    }
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__)
