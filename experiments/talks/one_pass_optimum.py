"""One pass of second-order SGD against the empirical optimum, by examples and by time.

The problem is logistic regression, with the test loss by quadrature. Second-order SGD is
`op.newton()` in a JAX loop, one example a step. The optimum is found by Newton's method, with the
data in memory.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import onepass_jax as op
from experiments.report import THEORY, Claim, Report, legend, main, mean_and_error, panels, timed

METHODS = {
    "batch": "empirical optimum",
    "transform": "second-order SGD",
    "auto": "op.fit's default pass",
    "asgd": "averaged SGD",
}
DAMPING = 1.0  # the same ridge for all, which fades as 1/n
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(100)


def risk(w, best, variances):
    """The expected log loss, by quadrature: w·x and w*·x are Gaussian."""
    spread, best_spread = np.sqrt(variances @ w**2), np.sqrt(variances @ best**2)
    agreement = variances @ (w * best) / best_spread * NODES * expit(best_spread * NODES)
    return np.average(np.logaddexp(0, spread * NODES) - agreement, weights=WEIGHTS)


@jax.jit
def second_order_sgd(x, y, count):
    tx, start = op.newton(damping=DAMPING), jnp.zeros(x.shape[1])

    def step(t, carry):
        w, state = carry
        p = jax.nn.sigmoid(w @ x[t])
        updates, state = tx.update(
            (p - y[t]) * x[t], state, w, curvature=jnp.sqrt(p * (1 - p)) * x[t]
        )
        return w + updates, state

    return jax.lax.fori_loop(0, count, step, (start, tx.init(start)))[0]


def measure(d, sizes, seed):
    """Excess risk and CPU seconds, by method and size."""
    rng, variances = np.random.default_rng([d, seed]), np.geomspace(1, 0.1, d)
    best = 2 / np.sqrt(d * variances)
    x = rng.normal(size=(sizes[-1], d)) * np.sqrt(variances)
    y = x @ best > rng.logistic(size=len(x))
    rows = jax.block_until_ready((jnp.asarray(x), jnp.asarray(y)))

    def fit(method, n):
        if method == "transform":
            return np.asarray(second_order_sgd(*rows, n), float)
        return op.fit(
            x[:n], y[:n], l2=DAMPING / n, method=method, epochs=1, fit_intercept=False
        ).coef

    found = np.empty((2, len(METHODS), len(sizes)))
    for i, method in enumerate(METHODS):
        if seed == 0:
            fit(method, sizes[0])  # compiles
        for j, n in enumerate(sizes):
            w, seconds = timed(fit, method, n)
            found[:, i, j] = risk(w, best, variances) - risk(best, best, variances), seconds
    return found


def run(quick: bool) -> Report:
    runs_by_d = {8: 8, 32: 4} if quick else {8: 16, 32: 6, 128: 3}
    sizes = np.array([20_000] if quick else [3000, 10_000, 30_000, 100_000])
    figure, axes = panels(len(runs_by_d), 2)
    numbers, ratios, savings = {}, {}, {}
    for column, (d, runs) in enumerate(runs_by_d.items()):
        found = np.array([measure(d, sizes, seed) for seed in range(runs)])
        (excess, _), (error, _) = mean_and_error(found)
        seconds = np.median(found[:, 1], axis=0)
        top, bottom = axes[column], axes[len(runs_by_d) + column]
        for i, label in enumerate(METHODS.values()):
            for ax, x in [(top, sizes), (bottom, seconds[i])]:
                ax.errorbar(x, excess[i], 1.96 * error[i], label=label, lw=1)
                ax.set(xscale="log", yscale="log", ylabel="excess test loss")
        top.plot(sizes, d / (2 * sizes), color="black", **THEORY)
        top.set(title=f"d = {d}", xlabel="examples n")
        bottom.set(xlabel="CPU seconds")
        gap, gap_error = mean_and_error(found[:, 0, 1, -1] - found[:, 0, 0, -1])
        ratios[d] = 1 + gap / excess[0, -1], gap_error / excess[0, -1]
        savings[d] = (*seconds[0, -1] / seconds[1:3, -1], seconds[1, -1] / seconds[3, -1])
        numbers[f"d = {d}"] = {"n": sizes, "excess": excess, "stderr": error, "seconds": seconds}
    legend(axes[0], "tr(H⁻¹G)/2n")

    def by_d(values, form):
        return "; ".join(f"d = {d}: {form.format(*value)}" for d, value in values.items())

    claims = {
        "examples": Claim(
            "One pass of second-order SGD generalises as well as the empirical optimum.",
            all(abs(ratio - 1) < 0.1 + 3 * error for ratio, error in ratios.values()),
            f"ratio of excess losses at n = {sizes[-1]:,}: " + by_d(ratios, "{:.2f} ± {:.2f}"),
        ),
        "time": Claim(
            "It gets there in less time.",
            all(saving > 1 for saving, *_ in savings.values()),
            "the optimum's time over its own (and over op.fit's): "
            + by_d(savings, "{0:.1f} ({1:.1f})"),
        ),
        "cost": Claim(
            "Its cost grows with d faster than that of a first-order pass.",
            bool(savings[d][2] > savings[8][2]),
            "its time over that of averaged SGD: " + by_d(savings, "{2:.1f}"),
        ),
    }
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__)
