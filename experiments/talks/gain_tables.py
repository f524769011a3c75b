"""The gain tables: how fast bias and variance fall for each kind of gain, plain and averaged.

The problem is least squares with d = 2, and the gain is B(t + 5)^−α; β is the least eigenvalue of
BH. A rate is the log-log slope over the last decade. An exponential has no one slope, so its law is
fitted over the same decade. The talk has no row for β < ½, and averages only for ½ < α < 1.
"""

import jax
import jax.numpy as jnp
import numpy as np

import onepass_jax as op
from experiments.report import Claim, Report, draw, legend, main, panels, slope

H, T0, STEPS = np.array([1.0, 0.5]), 5, 10_000
# The diagonal of B, and α, in the gain B(t + T0)^−α. β is the least eigenvalue of BH.
ROWS = {
    "constant": ([0.04, 0.04], 0.0),
    "α = 2/3": ([1.0, 1.0], 2 / 3),
    "α = 1, β = 3/2": ([3.0, 3.0], 1.0),
    "α = 1, β = 1/4": ([0.5, 0.5], 1.0),
    "H⁻¹/t": (1 / H, 1.0),
    "α = 3/2": ([2.0, 2.0], 1.5),
}
GAINS, POWERS = (np.array(column) for column in zip(*ROWS.values(), strict=True))


def sweep_rows(method):
    def of_row(row):
        gain = op.gains.power_law(1.0, power=jnp.asarray(POWERS)[row], t0=T0)
        return method(gain, matrix=jnp.asarray(GAINS)[row])

    return op.sweep(of_row, row=range(len(ROWS)))


def predicted(limit, t, averaged):
    """The size of the mean error, and the variance, each up to a constant."""
    bias, variance = limit.mean_decay(t + T0), t**-limit.rate
    if averaged and (limit.power < 1 or (limit.power == 1 and limit.beta > 0.5)):
        return (np.log1p(t / T0) if limit.beta == limit.power == 1 else 1) / t, 1 / t
    return bias, variance


def run(quick: bool) -> Report:
    # The green term is the mean of the runs from afar, and the red term is their spread from w*.
    far = op.problems.gaussian_regression(H, noise_std=0, optimum=0, init=1)
    near = op.problems.gaussian_regression(H, optimum=0, init=0)
    methods = {"plain": sweep_rows(op.sgd), "averaged": sweep_rows(op.asgd)}
    options = {"steps": STEPS, "key": jax.random.key(0), "forecast": False}
    green = op.study(far, methods, runs=128 if quick else 1024, **options)
    red = op.study(near, methods, runs=1024 if quick else 4096, **options)

    figure, axes = panels(2, 2)
    slopes = {}
    for column, kind in enumerate(methods):
        for row, name in enumerate(ROWS):
            limit = op.theory.sgd_limit(H, H, gain=GAINS[row], power=POWERS[row])
            label = f"{kind}[row={row}]"
            t = red[label].t.astype(float)
            bias = np.linalg.norm(green[label].bias, axis=1)
            variance = np.trace(red[label].covariance, axis1=1, axis2=2)
            laws = predicted(limit, t, kind == "averaged")
            for term, (y, law) in enumerate(zip((bias, variance), laws, strict=True)):
                end = t[law > 1e-7][-1]  # beyond it, too few runs carry the mean
                shown, fitted = (t >= 10) & (t <= end), (t >= end / 10) & (t <= end)
                law = law * y[shown][-1] / law[shown][-1]
                draw(axes[2 * term + column], t[shown], y[shown], theory=law[shown], label=name)
                found = [slope(t[fitted], curve[fitted]) for curve in (y, law)]
                slopes[kind, ("bias", "variance")[term], name] = found
        axes[column].set(
            title=f"{kind.capitalize()} SGD", ylabel="bias |E(w − w*)|", ylim=(1e-7, 3)
        )
        axes[2 + column].set(ylabel="variance tr Cov w", ylim=(2e-4, 1))
    for ax in axes:
        ax.set(xscale="log", yscale="log", xlabel="examples t")
    legend(axes[1], "the table's rate", loc="lower left", ncols=2)

    claims = {}
    for kind, term in dict.fromkeys(key[:2] for key in slopes):
        pairs = {name: slopes[kind, term, name] for name in ROWS}
        claims[f"{kind} {term}"] = Claim(
            f"The {term} of {kind} SGD falls at the table's rate.",
            all(abs(a - b) < 0.2 * max(1, abs(b)) for a, b in pairs.values()),
            "; ".join(f"{name}: {a:.2f} ({b:.2f})" for name, (a, b) in pairs.items()),
        )
    frozen = slopes["plain", "variance", "α = 3/2"][0]
    claims["α > 1"] = Claim("For α > 1 the variance is 1/t.", frozen < -0.8, f"slope {frozen:.2f}")
    efficient = [red[label].measured for label in ("plain[row=4]", "averaged[row=1]")]
    claims["constant"] = Claim(
        "H⁻¹/t, and the average for α = 2/3, reach tr H⁻¹GH⁻¹.",
        np.allclose(efficient, red.efficient_limit, rtol=0.25),
        f"t·MSE {efficient[0]:.2f} and {efficient[1]:.2f} against {red.efficient_limit:.2f}",
    )
    scalar, (lower, upper) = red["plain[row=2]"], op.theory.sgd_bounds(H, H, gain=3.0)
    claims["bounds"] = Claim(
        "For B/t, the extreme eigenvalues in tr(BGB)/(2λ − 1) bound t times the variance.",
        lower < scalar.measured < upper,
        f"{lower:.2f} < {scalar.measured:.2f} ± {scalar.stderr:.2f} < {upper:.2f}; the limit is "
        f"{np.trace(op.theory.sgd_limit(H, H, gain=3.0).covariance):.2f}",
    )
    return Report(figure, claims, {": ".join(key): pair for key, pair in slopes.items()})


if __name__ == "__main__":
    main(run, __file__)
