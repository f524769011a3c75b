"""Density estimation: the natural gradient and second-order SGD reach the Cramér-Rao bound.

Each of 4,096 runs starts from a rough estimate on 100 examples. A ratio to the bound counts as 1
within 0.04 plus three standard errors. Second-order SGD uses the true, fixed H, which is slow to
close in where a class has the probability 0.05.
"""

import jax
import numpy as np

import onepass_jax as op
from experiments.report import THEORY, Claim, Report, draw, legend, main, panels

FIRST = 100  # a gain of 1/t travels only log t, so these examples give a rough start


def run(quick: bool) -> Report:
    families = {"Gaussian(2, 3²)": op.problems.gaussian_density(2.0, 3.0)}
    if not quick:
        families["Cauchy at 10"] = op.problems.cauchy_density(10.0)
        families["Poisson(5)"] = op.problems.poisson_density(5.0)
        families["4 classes"] = op.problems.categorical_density([0.5, 0.3, 0.15, 0.05])
        families["Gamma(3, 2)"] = op.problems.gamma_density(3.0, 2.0)
    runs, steps = (2048, 1500) if quick else (4096, 3000)
    figure, axes = panels(2)
    ratios = {"natural gradient": {}, "second-order SGD": {}}
    for family, problem in families.items():
        bound = np.trace(op.theory.cramer_rao(problem.fisher(problem.optimum)))
        transforms = (
            op.natural_gradient(problem.fisher, t0=FIRST),
            op.newton(problem.hessian, t0=FIRST),
        )
        methods = {
            name: op.Method(tx, warm_start=FIRST)
            for name, tx in zip(ratios, transforms, strict=True)
        }
        result = op.study(
            problem, methods, runs=runs, steps=steps, key=jax.random.key(0), forecast=False
        )
        for ax, (name, m) in zip(axes, result.methods.items(), strict=True):
            scale = m.t / bound
            draw(ax, m.t, scale * m.squared_error, scale * m.squared_error_stderr, label=family)
            ratios[name][family] = m.measured / bound, m.stderr / bound
    for ax, title in zip(axes, ["Natural gradient, F(θ)⁻¹/t", "Second order, H⁻¹/t"], strict=True):
        ax.axhline(1, color="black", **THEORY)
        ax.set(title=title, xscale="log", xlabel="examples t", ylabel="t·E|θ − θ*|² / tr F⁻¹")
        ax.set_ylim(0.9, 1.5)
        legend(ax, "Cramér-Rao")
    claims = {
        name: Claim(
            f"{name.capitalize().replace('sgd', 'SGD')} reaches the Cramér-Rao bound.",
            all(abs(ratio - 1) < 0.04 + 3 * error for ratio, error in found.values()),
            "; ".join(f"{family}: {r:.3f} ± {e:.3f}" for family, (r, e) in found.items()),
        )
        for name, found in ratios.items()
    }
    return Report(figure, claims, ratios)


if __name__ == "__main__":
    main(run, __file__)
