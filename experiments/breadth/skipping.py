"""One pass over MASC that skips what it knows: breadth against the number of updates.

The pass covers 460,000 tokens in 15 growing blocks, and the model scores each block before it
learns from it. So skipping saves updates, but must still read and score every token. The target is
the breadth of plain training halfway.

With p the probability of the true tag, a token is known if p ≥ 0.9, and far if p ≤ 0.05. It is
unsure if no tag has 0.9, which needs no label. In the easy-first order, frequent words tend to come
earlier.
"""

import collections
from typing import Any

import numpy as np

from experiments.breadth.evidence import exceeds
from experiments.breadth.sets import by_word, fit_tagger, masc, split, tagging_features
from experiments.report import Claim, Report, main, mean_and_error, panels

FIRST = 4000  # tokens that are learned before any is skipped
# From the probabilities of the true tag and of the likeliest, to whether to learn the token.
FILTERS = {
    "every token": None,
    "skip the known": lambda true, best: true < 0.9,
    "skip the known and the far": lambda true, best: (true < 0.9) & (true > 0.05),
    "only the unsure (active)": lambda true, best: best < 0.9,
    "easy first": None,
}


def learning_curve(
    X: Any, blocks: list[np.ndarray], test: np.ndarray, keep: Any, eta0: Any
) -> np.ndarray:
    """The updates so far, the breadth and the accuracy, after each block but the first."""
    tags, model = masc().tags, fit_tagger(X, blocks[0], eta0=eta0)
    updates, curve = len(blocks[0]), []
    for block in blocks[1:]:
        if keep:
            p = model.predict_proba(X[block])
            block = block[keep(p[model.classes == tags[block, None]], p.max(1))]
        model, updates = model.partial_fit(X[block], tags[block]), updates + len(block)
        scores = by_word(model, X, test)
        curve.append((updates, 100 * scores.breadth(0.95), 100 * scores.average))
    return np.transpose(curve)


def updates_to_reach(level: float, curve: np.ndarray) -> float | None:
    """By interpolation. None if the curve never gets there."""
    updates, breadth = curve[0], np.maximum.accumulate(curve[1])
    if level > breadth[-1]:
        return None
    return float(np.exp(np.interp(level, breadth, np.log(updates))))


def run(quick: bool) -> Report:
    seeds, size, count = (3, 60_000, 7) if quick else (5, 460_000, 15)
    text, X = masc(), tagging_features(columns=2**13 if quick else 2**15)
    edges, found = np.geomspace(FIRST, size, count).astype(int)[:-1], collections.defaultdict(list)
    for seed in range(seeds):
        rng, (train, test) = np.random.default_rng(seed), split(text.lines, seed)
        train, test = rng.permutation(train[:size]), test[: size // 4]
        # A frequent word is an easy one, and its tokens tend to come earlier.
        difficulty = rng.random(size) / np.sqrt(np.bincount(text.words[train])[text.words[train]])
        eta0 = fit_tagger(X, train[:FIRST]).eta0  # the same gain for all
        for name, keep in FILTERS.items():
            order = train[np.argsort(difficulty)] if name == "easy first" else train
            found[name].append(learning_curve(X, np.split(order, edges), test, keep, eta0))

    figure, axes = panels(2)
    for name, runs in found.items():
        mean, error = mean_and_error(runs)
        for row, ax in enumerate(axes, 1):
            ax.errorbar(mean[0], mean[row], error[row], label=name)
    axes[0].set(xscale="log", xlabel="updates", ylabel="words served at 95% (%)")
    axes[1].set(xscale="log", xlabel="updates", ylabel="test tokens tagged correctly (%)")
    axes[0].legend(fontsize=8)
    # The target is the breadth that plain training has after half of the tokens.
    levels = [np.interp(np.log(size / 2), np.log(c[0]), c[1]) for c in found["every token"]]
    needed = {name: list(map(updates_to_reach, levels, runs)) for name, runs in found.items()}
    plain, *others = needed
    claims = {}
    for name in others:
        claim = f"Plain training needs more updates for the same breadth than this: {name}."
        if None in needed[name]:
            claims[name] = Claim(claim, False, f"{needed[name].count(None)} runs never got there")
        else:
            claims[name] = exceeds(claim, needed[plain], needed[name], "updates", digits=0)
    return Report(figure, claims, {"curves": found, "levels": levels, "updates_needed": needed})


if __name__ == "__main__":
    main(run, __file__)
