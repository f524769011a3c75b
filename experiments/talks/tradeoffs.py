"""Approximation, estimation and optimisation error, under a budget of examples and one of time.

The problem is least squares on the first d of 32 inputs, solved by gradient descent, with 24 runs.
"""

import jax
import numpy as np

import onepass_jax as op
from experiments.report import Claim, Report, draw, legend, listed, main, mean_and_error, panels

# The truth has 32 inputs of falling variance. A model of size d sees the first d.
VARIANCES = 1 / np.arange(1, 33)
TRUTH = np.sqrt(VARIANCES) * 2
ACCURACIES = np.geomspace(0.3, 1e-4, 8)


def decompose(d, examples, runs):
    h, best = VARIANCES[:d], TRUTH[:d]
    unseen = VARIANCES[d:] @ TRUTH[d:] ** 2  # to the model, this is more noise
    problem = op.problems.gaussian_regression(h, noise_std=np.sqrt(1 + unseen), optimum=best)
    return op.studies.decompose_error(
        problem,
        examples=examples,
        accuracies=ACCURACIES,
        risk=lambda w: (1 + unseen + h @ (w - best) ** 2) / 2,
        least_risk=0.5,
        runs=runs,
        key=jax.random.key(d),
    )


def run(quick: bool) -> Report:
    sizes = np.array([2, 8, 32] if quick else [2, 4, 8, 16, 32])
    examples = np.array([64, 1024] if quick else [64, 256, 1024, 4096])
    found = [decompose(d, examples, runs=8 if quick else 24) for d in sizes]
    # Each of these is indexed by (size, examples, accuracy), as far as it depends on them.
    approximation, estimation, optimization, total, gradients = (
        np.array([getattr(errors, name).mean(axis=0) for errors in found])
        for name in ("approximation", "estimation", "optimization", "total", "gradients")
    )
    work = gradients * sizes[:, None, None]
    figure, (parts, by_examples, by_accuracy, by_time) = panels(2, 2)

    unseen = 2 * approximation
    exact = (1 + unseen[:, None]) * sizes[:, None] / (2 * (examples - sizes[:, None] - 1))
    stderr = np.array([mean_and_error(errors.estimation)[1] for errors in found])
    draw(parts, sizes, estimation[:, 0], stderr[:, 0], theory=exact[:, 0], label="estimation")
    draw(parts, sizes, approximation, label="approximation")
    draw(parts, sizes, approximation + estimation[:, 0], label="their sum")
    parts.set(title=f"n = {examples[0]}, ρ = 0", xlabel="model size d", ylabel="excess risk")
    for j, n in enumerate(examples):
        draw(by_examples, sizes, approximation + estimation[:, j], label=f"n = {n:,}")
        draw(by_accuracy, ACCURACIES, estimation[2, j] + optimization[2, j], label=f"n = {n:,}")
    by_accuracy.axline((0.01, 0.01), (0.1, 0.1), color="black", linestyle="--", linewidth=1.2)
    by_examples.set(title="A budget of examples", xlabel="model size d", ylabel="excess risk")
    by_accuracy.set(
        title=f"d = {sizes[2]}", xlabel="accuracy ρ", ylabel="estimation + optimisation error"
    )

    budgets, choices = np.geomspace(1e3, work.max(), 30), []
    for d, cost, error in zip(sizes, work, total, strict=True):
        least = [np.min(error[cost <= budget], initial=np.inf) for budget in budgets]
        draw(by_time, budgets, least, label=f"d = {d}")
    for budget in [1e3, 1e4, 1e5, 1e6]:
        i, j, k = np.unravel_index(np.where(work <= budget, total, np.inf).argmin(), total.shape)
        choices.append((budget, sizes[i], examples[j], ACCURACIES[k], total[i, j, k]))
    by_time.set(title="A budget of time: the best n and ρ", ylabel="excess risk")
    by_time.set(xlabel="operations of gradient descent (d × gradients)")
    for ax, theory in zip(figure.axes, ["exact", None, "ρ", None], strict=True):
        ax.set(xscale="log", yscale="linear" if ax is parts else "log")
        legend(ax, theory)
    for ax in (parts, by_examples):
        ax.set(xticks=sizes, xticklabels=sizes)
        ax.set_xticks([], minor=True)

    best_sizes = sizes[(approximation[:, None] + estimation).argmin(axis=0)]
    enough = np.argmax(estimation[..., None] / 3 >= ACCURACIES, axis=2)[..., None]
    gain = 1 - total[..., -1] / np.take_along_axis(total, enough, 2)[..., 0]
    price = work[..., -1] / np.take_along_axis(work, enough, 2)[..., 0]
    claims = {
        "apart": Claim(
            "A larger model has less approximation error, and more estimation error.",
            bool((np.diff(approximation) < 0).all() and (estimation[-1] > estimation[0]).all()),
            f"at n = {examples[0]}: {listed(approximation, '.3f')}; "
            f"and {listed(estimation[:, 0], '.3f')}",
        ),
        "examples": Claim(
            "With a budget of examples, the best size grows with n.",
            bool(best_sizes[-1] > best_sizes[0]),
            f"d = {listed(best_sizes)} for n = {listed(examples, 'd')}",
        ),
        "accuracy": Claim(
            "An accuracy ρ well under the estimation error gains nothing.",
            bool(np.median(gain) < 0.1),
            f"from a third of it to {ACCURACIES[-1]:.0e}, the median fall in excess risk is "
            f"{np.median(gain):.1%} (at most {gain.max():.0%}), "
            f"for {np.median(price):.1f} times the work",
        ),
        "time": Claim(
            "With a budget of time, it is best to stop early, and d and n grow with the budget.",
            bool(choices[1][3] > ACCURACIES[-1] and np.greater(choices[-1], choices[0])[1:3].all()),
            "; ".join("{:.0e} operations: d = {}, n = {}, ρ = {:.0e}".format(*c) for c in choices),
        ),
    }
    numbers = {"d": sizes, "n": examples, "ρ": ACCURACIES, "total": total, "work": work}
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__)
