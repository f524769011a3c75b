"""CoNLL-2000 chunking with python-crfsuite, from the text files to the test F1.

It has the same 1,679,700 weights and the same cost as `onepass crf fit`.
Usage: python -m experiments.benchmarks.crf_peer TRAIN TEST EPOCHS
"""

import gzip
import json
import statistics
import sys
import tempfile
from collections import Counter

import pycrfsuite

from onepass_jax.crf import chunk_scores

MIN_COUNT = 3


def read(path):
    with gzip.open(path, "rt") as file:
        blocks = file.read().strip().split("\n\n")
    return [list(zip(*map(str.split, block.splitlines()), strict=True)) for block in blocks]


def attributes(words, tags):
    w, p = (["_B-2", "_B-1", *column, "_B+1", "_B+2"] for column in (words, tags))
    return [
        [
            *(f"a{w[t]}", f"b{w[t + 1]}", f"c{w[t + 2]}", f"d{w[t + 3]}", f"e{w[t + 4]}"),
            *(f"f{w[t + 1]} {w[t + 2]}", f"g{w[t + 2]} {w[t + 3]}"),
            *(f"h{p[t]}", f"i{p[t + 1]}", f"j{p[t + 2]}", f"k{p[t + 3]}", f"l{p[t + 4]}"),
            *(f"m{p[t]} {p[t + 1]}", f"n{p[t + 1]} {p[t + 2]}"),
            *(f"o{p[t + 2]} {p[t + 3]}", f"p{p[t + 3]} {p[t + 4]}"),
            f"q{p[t]} {p[t + 1]} {p[t + 2]}",
            f"r{p[t + 1]} {p[t + 2]} {p[t + 3]}",
            f"s{p[t + 2]} {p[t + 3]} {p[t + 4]}",
        ]
        for t in range(len(words))
    ]


def main(train_path, test_path, epochs):
    train = [(attributes(words, tags), labels) for words, tags, labels in read(train_path)]
    counts = Counter(name for tokens, _ in train for token in tokens for name in token)
    trainer = pycrfsuite.Trainer("l2sgd", verbose=False)
    for tokens, labels in train:
        trainer.append([[a for a in token if counts[a] >= MIN_COUNT] for token in tokens], labels)
    dense = {"feature.possible_states": True, "feature.possible_transitions": True}
    trainer.set_params({"c2": 0.5, "max_iterations": int(epochs), **dense})
    with tempfile.NamedTemporaryFile() as model:
        trainer.train(model.name)
        tagger = pycrfsuite.Tagger()
        tagger.open(model.name)
        test = read(test_path)
        predicted = [tagger.tag(attributes(words, tags)) for words, tags, _ in test]
    log = trainer.logparser
    result = {
        "parameters": log.featgen_num_features,
        "epoch_seconds": statistics.median(epoch["time"] for epoch in log.iterations),
        "test_f1": chunk_scores([labels for _, _, labels in test], predicted).f1,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
