"""A system Ax = b of d equations, solved roughly in O(d²) by passes of averaged SGD.

The coefficients are Gaussian, as they are or, for a well-conditioned system, plus 3√d·I.
"""

import numpy as np

import onepass_jax as op
from experiments.report import Claim, Report, draw, legend, listed, main, panels, slope, timed

PASSES = [1, 2, 4, 8, 16]


def solve(a, b, passes):
    """On rows of unit norm, a gain of 1 satisfies each equation in turn, as Kaczmarz does."""
    options = {"method": "asgd", "eta0": 1.0, "power": 0.0, "fit_intercept": False}
    return op.fit(a, b, loss="squared", l2=0, epochs=passes, **options).coef


def run(quick: bool) -> Report:
    sizes, rng = [250, 1000] if quick else [500, 1000, 2000, 4000], np.random.default_rng(0)
    solve(np.eye(2), np.ones(2), 1)  # loads the kernels
    # Random entries have a condition number of order d. Adding 3√d·I brings it to about 3.
    shifts = {"random": 0, "well conditioned": 3}
    residuals, errors = ({kind: [] for kind in shifts} for _ in range(2))
    seconds = {"Gaussian elimination": [], "one pass": []}
    for d in sizes:
        for kind, shift in shifts.items():
            a, x = rng.normal(size=(d, d)) + shift * np.sqrt(d) * np.eye(d), rng.normal(size=d)
            a /= np.linalg.norm(a, axis=1, keepdims=True)
            b = a @ x
            gaps = np.array([solve(a, b, passes) - x for passes in PASSES])
            residuals[kind].append(np.linalg.norm(gaps @ a.T, axis=1) / np.linalg.norm(b))
            errors[kind].append(np.linalg.norm(gaps, axis=1) / np.linalg.norm(x))
        seconds["Gaussian elimination"].append(timed(np.linalg.solve, a, b)[1])
        seconds["one pass"].append(timed(solve, a, b, 1)[1])

    figure, (by_passes, by_size, times) = panels(3)
    for kind in shifts:
        for name, found in [("residual", residuals[kind]), ("error in x", errors[kind])]:
            draw(by_passes, PASSES, found[-1], label=f"{kind}: {name}")
            draw(by_size, sizes, np.array(found)[:, 0])
    for name, found in seconds.items():
        draw(times, sizes, found, label=name)
    by_passes.set(title=f"d = {d:,}", xlabel="passes", ylabel="relative norm", yscale="log")
    by_size.set(title="After one pass", xlabel="equations d", ylabel="relative norm", ylim=(0, 1))
    times.set(xlabel="equations d", ylabel="CPU seconds", yscale="log")
    for ax, ticks in [(by_passes, PASSES), (by_size, sizes), (times, sizes)]:
        ax.set(xscale="log", xticks=ticks, xticklabels=ticks)
        ax.set_xticks([], minor=True)
    legend(by_passes)
    legend(times)

    random, tame = np.array(residuals["random"]), np.array(errors["well conditioned"])
    claims = {
        "rough": Claim(
            "A fixed number of passes, O(d²), solves the system roughly at any d.",
            bool(random[:, -1].max() < 0.2 and abs(slope(sizes, random[:, 0])) < 0.2),
            f"for d = {listed(sizes, 'd')} the residual is {listed(random[:, 0], '.2f')} after one "
            f"pass, and {listed(random[:, -1], '.3f')} after {PASSES[-1]}",
        ),
        "meaning": Claim(
            '"Roughly" is about the residual: x is accurate only if A is well conditioned.',
            bool(errors["random"][-1][-1] > 10 * tame[-1, -1]),
            f"after {PASSES[-1]} passes x is off by {errors['random'][-1][-1]:.2f} of its norm, "
            f"against {tame[-1, -1]:.4f}",
        ),
    }
    numbers = {"d": sizes, "residuals": residuals, "errors": errors, "seconds": seconds}
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__)
