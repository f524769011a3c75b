"""Tagging the words of MASC: what each doubling of the training set adds.

The talk says: "Accuracy improvements are subject to diminishing returns. Breadth improvements are
not." The tagger sees the word alone, or also its spelling and its neighbours, and 3,600 to 460,800
tokens. The test lines have about 14,700 words, which bounds the count of those served. Many occur
once, and a guess can serve those.
"""

import collections

import numpy as np

from experiments.breadth.evidence import curves, exceeds
from experiments.breadth.sets import by_word, fit_tagger, masc, split, tagging_features
from experiments.report import Report, main, panels


def run(quick: bool) -> Report:
    seeds, doublings = (4, 4) if quick else (5, 7)
    text, sizes = masc(), 3600 * 2 ** np.arange(doublings + 1)
    accuracy = collections.defaultdict(lambda: np.zeros((seeds, len(sizes))))
    served = collections.defaultdict(accuracy.default_factory)
    for name, context in ("the word alone", False), ("with spelling and neighbours", True):
        X = tagging_features(context=context)
        for seed in range(seeds):
            train, test = split(text.lines, seed)
            eta0 = None  # searched for once, and kept for the larger sets
            for column, size in enumerate(sizes):
                model = fit_tagger(X, train[:size], seed=seed, eta0=eta0)
                scores, eta0 = by_word(model, X, test), model.eta0
                accuracy[name][seed, column] = 100 * scores.average
                served[name][seed, column] = len(scores.served(0.95))

    figure, axes = panels(2)
    axis = {"xscale": "log", "xlabel": "training tokens"}
    curves(axes[0], sizes, accuracy, ylabel="test tokens tagged correctly (%)", **axis)
    curves(axes[1], sizes, served, ylabel="words served at 95%", **axis)
    claims = {}
    for name in accuracy:
        points, words = np.diff(accuracy[name]), np.diff(served[name])
        claims[f"accuracy, {name}"] = exceeds(
            f"Accuracy gains more from the first doubling than the last ({name}).",
            points[:, 0],
            points[:, -1],
            "points",
        )
        claims[f"growth, {name}"] = exceeds(
            f"The last doubling still adds words ({name}).",
            served[name][:, -1],
            served[name][:, -2],
            "words served",
            digits=0,
        )
        claims[f"breadth, {name}"] = exceeds(
            f"It adds more words than the first did ({name}).",
            words[:, -1],
            words[:, 0],
            "words added",
            digits=0,
        )
    numbers = {"tokens": sizes, "accuracy": accuracy, "served": served, "words": len(scores.ids)}
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__)
