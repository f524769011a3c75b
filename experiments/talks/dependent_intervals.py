"""Which confidence intervals still cover when the examples are an AR(1) series.

The intervals are around averaged SGD. Those that take G from single gradients are too short by the
root of (1 + ρ)/(1 − ρ). `batch_means` falls short by the same amount at each ρ, as its batches of
4,000 steps are short for this gain: batch_length·η is near 4 at the end.
"""

import jax
import numpy as np
from scipy.special import erf

import onepass_jax as op
from experiments.report import Claim, Report, draw, legend, listed, main, panels

AVERAGED = op.asgd(op.gains.power_law(0.5, power=0.55))


def run(quick: bool) -> Report:
    key, runs = jax.random.key(0), 256 if quick else 512
    correlations = np.array([0.8] if quick else [0.5, 0.9, 0.99])
    methods = {
        "plug_in": op.inference.plug_in(AVERAGED),
        "bootstrap": op.inference.bootstrap(AVERAGED, key=key, copies=20),
        "random_scaling": op.inference.random_scaling(AVERAGED),
        "batch_means": op.inference.batch_means(AVERAGED, batch_length=1000 if quick else 4000),
    }
    options = {"runs": runs, "steps": 20_000 if quick else 100_000, "key": key, "forecast": False}
    results = [
        op.study(op.problems.autoregressive_mean(x), methods, **options) for x in correlations
    ]
    coverage = {name: np.array([r[name].coverage[-1, 0] for r in results]) for name in methods}
    # An interval that takes G to be the variance of one gradient is too short by √inflation.
    inflation = np.array([op.theory.correlation_inflation(x) for x in correlations])
    naive = erf(1.96 / np.sqrt(2 * inflation))

    figure, (ax,) = panels(1)
    for name, found in coverage.items():
        theory = naive if name == "plug_in" else 0.95 if name == "random_scaling" else None
        draw(ax, inflation, found, np.sqrt(found * (1 - found) / runs), theory=theory, label=name)
    ax.set(xscale="log", xlabel="(1 + ρ)/(1 − ρ)", ylabel="coverage of 95% intervals")
    legend(ax, "theory")

    def claim(text: str, names: list[str], expected: np.ndarray, slack: float) -> Claim:
        allowed = 4 * np.sqrt(expected * (1 - expected) / runs) + slack
        held = all(np.all(np.abs(coverage[name] - expected) <= allowed) for name in names)
        return Claim(text, held, "; ".join(f"{name}: {listed(coverage[name])}" for name in names))

    nominal = np.full(len(correlations), 0.95)
    claims = {
        "path": claim("Random scaling covers.", ["random_scaling"], nominal, 0.005),
        "gradients": claim(
            "Those from single gradients miss G.", ["plug_in", "bootstrap"], naive, 0.03
        ),
    }
    return Report(figure, claims, {"correlations": correlations, "naive": naive, **coverage})


if __name__ == "__main__":
    main(run, __file__)
