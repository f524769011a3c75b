"""Remedies for a bad start: late averaging, a batch start, and proximal mini-batches.

The problem is logistic regression with d = 4, from a far start, with 256 runs of 8,000 examples.
The average starts at t = 1,000, the batch start is a fit to 200 examples, and the proximal batches
have 20. The talk asks which batch size to take, and how exactly to solve, so both are varied too.
"""

import functools

import jax
import numpy as np

import onepass_jax as op
from experiments.report import THEORY, Claim, Report, draw, legend, listed, main, panels

PROBLEM = op.problems.logistic_regression(np.geomspace(1, 0.1, 4), init=-5.0)
CONVEXITY = np.linalg.eigvalsh(PROBLEM.hessian)[0]
ETA0, EXAMPLES, FIRST = 0.5, 8000, 200


def proximal(size, iterations):
    """An example's gain ends as SGD's does, but needs no cap at the start."""
    gain = op.gains.power_law((size * ETA0 / CONVEXITY**2) ** (1 / 3), power=2 / 3)
    return op.averaged(op.proximal(gain, iterations=iterations))


def run(quick: bool) -> Report:
    options = {"runs": 128 if quick else 256, "key": jax.random.key(0), "forecast": False}
    gain = op.gains.annealed(ETA0, convexity=CONVEXITY, power=2 / 3)
    methods = {
        "averaged from the start": op.asgd(gain),
        "averaged from t = 1,000": op.asgd(gain, start=1000),
        f"from a batch fit to {FIRST}": op.Method(op.asgd(gain), warm_start=FIRST),
    }
    results = dict(op.study(PROBLEM, methods, steps=EXAMPLES, **options).methods)
    sizes, iterations = ([20], [2, 10]) if quick else ([5, 20, 100, 500], [1, 2, 10])
    ratios = np.empty((2, len(iterations), len(sizes)))
    for j, size in enumerate(sizes):
        sweep = op.sweep(functools.partial(proximal, size), iterations=iterations)
        swept = op.study(PROBLEM, sweep, steps=EXAMPLES // size, batch_size=size, **options)
        for i, m in enumerate(swept.methods.values()):
            ratios[:, i, j] = np.array([m.measured, m.stderr]) / PROBLEM.efficient_limit
        if size == 20:
            results["proximal, batches of 20"] = m

    figure, (left, right) = panels(2)
    for name, m in results.items():
        scale = m.t / PROBLEM.efficient_limit
        draw(left, m.t, scale * m.squared_error, scale * m.squared_error_stderr, label=name)
    for count, ratio, error in zip(iterations, *ratios, strict=True):
        draw(right, sizes, ratio, error, label=f"Newton steps a batch: at most {count}")
    left.set(title="From a far start", xlabel="examples t", xlim=(100, None), ylim=(0.1, None))
    right.set(title=f"Proximal batches, at t = {EXAMPLES:,}", xlabel="batch size")
    for ax in (left, right):
        ax.axhline(1, color="black", **THEORY)
        ax.set(xscale="log", yscale="log", ylabel="t·E|w − w*|² / tr V")
        legend(ax, "the limit")

    plain, *others = results.values()
    texts = ["Averaging late", "A batch start", "A proximal step on mini-batches"]
    claims = {
        key: Claim(
            f"{text} brings the limit nearer.",
            plain.measured - m.measured > 3 * np.hypot(plain.stderr, m.stderr),
            f"{m.measured / PROBLEM.efficient_limit:.2f} ± "
            f"{m.stderr / PROBLEM.efficient_limit:.2f} "
            f"times the limit, against {plain.measured / PROBLEM.efficient_limit:.1f}",
        )
        for key, text, m in zip(["late", "batch start", "proximal"], texts, others, strict=True)
    }
    claims["exactness"] = Claim(
        "A rough solution of each mini-batch is enough.",
        np.allclose(ratios[0, -2], ratios[0, -1], rtol=0.1),
        f"with batches of {listed(sizes)}: "
        + "; ".join(f"{n} steps: {listed(r)}" for n, r in zip(iterations, ratios[0], strict=True)),
    )
    return Report(figure, claims, {"sizes": sizes, "iterations": iterations, "ratios": ratios[0]})


if __name__ == "__main__":
    main(run, __file__)
