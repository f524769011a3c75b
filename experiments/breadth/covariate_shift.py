"""Taggers trained for average error or for breadth, tested where other words are frequent.

The features are hashed into 1,000 columns, so words compete for weights. Training for breadth draws
a token in proportion to its word's count to the power −½. The shifted test weighs a token by that
count to the power −β, which leaves P(Y | X) alone, and is the very kind of shift that those weights
expect. The natural shift is from speech to writing.
"""

import collections

import numpy as np

from experiments.breadth.evidence import curves, dots, exceeds
from experiments.breadth.sets import by_word, fit_tagger, masc, split, tagging_features
from experiments.report import Report, main, panels

# A token weighs its word's count to the power -β. At β = 1 all words weigh the same.
SHIFTS = np.linspace(0, 1, 5)
AIMS = {"average error": 0.0, "breadth": 0.5}


def run(quick: bool) -> Report:
    seeds, size = (3, 100_000) if quick else (6, 500_000)
    # So few columns that the model cannot suit every word: the talk's approximation error.
    text, X = masc(), tagging_features(columns=1000)
    frequency = np.bincount(text.words)
    shifted, breadth, on_writing = (collections.defaultdict(list) for _ in range(3))

    def drawn(rows: np.ndarray, power: float, seed: int) -> np.ndarray:
        """Drawing by weight suits SGD better than steps of very unequal size."""
        weights = np.bincount(text.words[rows])[text.words[rows]] ** -power
        return np.random.default_rng(seed).choice(rows, size, p=weights / weights.sum())

    for seed in range(seeds):
        train, test = split(text.lines, seed)
        speech, writing = train[text.spoken[train] == 1], test[text.spoken[test] == 0]
        for aim, power in AIMS.items():
            scores = by_word(fit_tagger(X, drawn(train, power, seed)), X, test)
            # Weights that depend on the word alone change P(X), and leave P(Y | X) as it is.
            weights = scores.sizes * frequency[scores.ids] ** -SHIFTS[:, None]
            shifted[aim].append(100 * weights @ (1 - scores.means) / weights.sum(1))
            breadth[aim].append(100 * scores.breadth(0.95))
            scores = by_word(fit_tagger(X, drawn(speech, power, seed)), X, writing)
            on_writing[aim].append(100 * (1 - scores.average))

    figure, axes = panels(2)
    named = {f"trained for {aim}": errors for aim, errors in shifted.items()}
    curves(axes[0], SHIFTS, named, xlabel="shift β towards rare words", ylabel="test error (%)")
    dots(axes[1], on_writing, xlabel="test error (%)", ylabel="trained for")
    axes[0].set_title("A shift made by weights")
    axes[1].set_title("From speech to writing")
    plain, broad = (np.array(shifted[aim]) for aim in AIMS)
    claims = {
        "breadth": exceeds(
            "Training for breadth serves more words.",
            breadth["breadth"],
            breadth["average error"],
            "% of words",
        ),
        "price": exceeds("With no shift, it errs more.", broad[:, 0], plain[:, 0], "error in %"),
        "rare words": exceeds(
            "Training for average error errs more once all words weigh the same.",
            plain[:, -1],
            broad[:, -1],
            "error in %",
        ),
        "writing": exceeds(
            "It also errs more when trained on speech and tested on writing.",
            *on_writing.values(),
            "error in %",
        ),
    }
    numbers = {"shifts": SHIFTS, "errors": shifted, "breadth": breadth, "on_writing": on_writing}
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__)
