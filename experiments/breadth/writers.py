"""MNIST's writers are satisfied at 95%: training for average error, or to satisfy more of them.

The slide trades 10% error and no user satisfied for 12% and three. Here a quadratic classifier of
the ten digits makes one pass, and four more in which each writer has a weight. To satisfy writers,
the weight is the slope of a smooth step at 95%, so it neglects the hopeless and the content alike.
"""

import collections

import numpy as np
from scipy.special import expit

import onepass_jax as op
from experiments.breadth.evidence import exceeds
from experiments.breadth.sets import mnist, principal_components, split
from experiments.report import Report, main, mean_and_error, panels

LEVEL, SOFTNESS = 0.95, 0.02


def slope_of_satisfaction(accuracy: np.ndarray) -> np.ndarray:
    """The slope of a smooth step at the level: it drops the hopeless and the content alike."""
    satisfied = expit((accuracy - LEVEL) / SOFTNESS)
    return satisfied * (1 - satisfied)


# From a writer's accuracy so far, to the weight of that writer's digits.
AIMS = {
    "average error": np.ones_like,
    "writers satisfied": slope_of_satisfaction,
    "the worst writers": lambda accuracy: 1.02 - accuracy,
}


def run(quick: bool) -> Report:
    seeds, rounds = (5, 2) if quick else (12, 4)
    pixels, digits, writers = mnist()
    # A quadratic classifier, so small that its error is near the level.
    z, (i, j) = principal_components(pixels, 16), np.triu_indices(16)
    X = np.column_stack([z, z[:, i] * z[:, j] / 2])
    found = {who: collections.defaultdict(list) for who in ("training writers", "new writers")}

    def by_writer(model: op.LinearModel, rows: np.ndarray) -> op.groups.GroupScores:
        return op.groups.scores(model.predict(X[rows]) == digits[rows], writers[rows])

    for seed in range(seeds):
        train, test = split(writers, seed, test_share=1 / 3)
        data = X[train], digits[train]
        for aim, weigh in AIMS.items():
            model = op.fit(*data, method="asgd", l2=1e-5, seed=seed)
            for _ in range(rounds):
                scores = by_writer(model, train)
                weights = weigh(scores.means)[np.searchsorted(scores.ids, writers[train])]
                model = model.partial_fit(*data, sample_weight=weights / weights.mean())
            for who, rows in zip(found, (train, test), strict=True):
                scores = by_writer(model, rows)
                found[who][aim].append((100 * (1 - scores.average), 100 * scores.breadth(LEVEL)))

    (figure, axes), claims = panels(2), {}
    for ax, (who, results) in zip(axes, found.items(), strict=True):
        for aim, points in results.items():  # paired by seed, as the splits differ far more
            mean, error = mean_and_error(np.subtract(points, results["average error"]))
            ax.errorbar(*mean, *error[::-1], label=f"for {aim}", capsize=2, markersize=6)
        ax.set(title=who.capitalize(), xlabel="change in average error (points)")
        ax.set_ylabel("change in writers satisfied (points)")
        plain, aimed, _ = (np.transpose(points) for points in results.values())
        claims[f"satisfied, {who}"] = exceeds(
            f"Aiming at the level satisfies more {who}.", aimed[1], plain[1], "% satisfied"
        )
        claims[f"price, {who}"] = exceeds(
            f"It raises the average error on {who}.", aimed[0], plain[0], "error in %"
        )
    axes[0].legend(fontsize=8)
    return Report(figure, claims, {"error_and_satisfied": found})


if __name__ == "__main__":
    main(run, __file__)
