"""Several epochs: what the order of the rows does to each of the two diagrams.

The problem is least squares with d = 2 on 100 rows, which are drawn with replacement or in shuffled
passes. SGD has the gain 6/t. Second-order SGD finishes the optimisation in one pass, which is the
talk's point.
"""

import jax
import numpy as np

import onepass_jax as op
from experiments.report import Claim, Report, draw, legend, listed, main, panels, slope

POPULATION = op.problems.gaussian_regression([1.0, 0.5])
ROWS = 100
SAMPLINGS = ("replacement", "reshuffle", "shuffle-once")
SGD = op.sgd(op.gains.inverse_time(6.0, t0=20))


def run(quick: bool) -> Report:
    key, epochs = jax.random.key(0), 200 if quick else 2000
    rows = POPULATION.examples(ROWS)
    ends = np.unique(np.geomspace(1, epochs, 20).round().astype(int))
    figure, (inner, outer, paths) = panels(3)

    to_set, to_truth, slopes = {}, {}, {}
    for sampling in SAMPLINGS:
        problem = op.problems.from_data(rows, fit_intercept=False, sampling=sampling)
        found = op.study(problem, SGD, runs=256, record=ROWS * ends, key=key, forecast=False)
        m, gap = found["method"], problem.optimum - POPULATION.optimum
        to_set[sampling] = m.squared_error
        to_truth[sampling] = m.squared_error + (2 * m.bias + gap) @ gap
        late = ends >= epochs / 10
        slopes[sampling] = slope(ends[late], m.squared_error[late])
        draw(inner, ends, m.squared_error, m.squared_error_stderr, label=sampling)
        draw(outer, ends, to_truth[sampling], label=sampling)
    floor = gap @ gap
    outer.axhline(floor, color="black", linestyle="--", linewidth=1.2)
    for ax, title in (inner, "To the optimum of the rows"), (outer, "To w*"):
        ax.set(xscale="log", yscale="log", xlabel="epochs", ylabel="mean squared distance")
        ax.set_title(title)
    legend(inner)
    legend(outer, "between the two optima")

    # The second diagram: the batch path, and second-order SGD beside it.
    steps, methods = (
        np.arange(20, 4 * ROWS + 1, 10),
        {"online": op.newton(damping=1e-3), "batch": "batch"},
    )
    found = op.study(problem, methods, runs=512, record=steps, key=key, forecast=False)
    law = problem.efficient_limit * op.theory.shuffle_inflation(ROWS, steps)
    ratios = {name: steps * found[name].squared_error for name in methods}
    for name, scaled in ratios.items():
        draw(
            paths,
            steps / ROWS,
            scaled,
            steps * found[name].squared_error_stderr,
            theory=law,
            label=name,
        )
    paths.set(xlabel="epochs", ylabel="t × mean squared distance", title="The two paths")
    legend(paths, "first-order theory")
    gap_to_law = max(np.abs(scaled - law)[steps >= ROWS].max() for scaled in ratios.values())

    last = np.array([to_truth[sampling][-1] for sampling in SAMPLINGS])
    claims = {
        "rate": Claim(
            "Shuffled passes beat the rate 1/t towards the optimum of the rows.",
            abs(slopes["replacement"] + 1) < 0.2 and max(map(slopes.get, SAMPLINGS[1:])) < -1.8,
            f"slopes for {', '.join(SAMPLINGS)}: {listed(slopes.values())}",
        ),
        "floor": Claim(
            "No order takes SGD nearer to w* than that optimum is.",
            np.allclose(last, floor, rtol=0.2),
            f"the squared distances end at {listed(last)}, and the optima are {floor:.3g} apart",
        ),
        "paths": Claim(
            "After one pass both paths are at that optimum, and they return to it after each.",
            gap_to_law < 0.05 * problem.efficient_limit,
            f"t·MSE is within {gap_to_law:.2g} of theory; tr V is {problem.efficient_limit:.3g}",
        ),
    }
    return Report(figure, claims, {"epochs": ends, "to the set": to_set, "to w*": to_truth})


if __name__ == "__main__":
    main(run, __file__)
