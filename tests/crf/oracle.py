"""A CRF by brute force, with attributes as strings. It shares no code with the library."""

import itertools
import re
from collections import Counter

import numpy as np
from scipy.special import logsumexp

UNARY = ["U0:%x[0,0]", "U1:%x[-1,0]/%x[0,1]", "U2:%x[2,1]", "U:%x[-1,1]", "U:%x[1,1]"]
TEMPLATE_SETS = {
    "shared transitions": [*UNARY, "B"],
    "transitions that read the text": ["B1:%x[0,1]", *UNARY, "B"],
    "no transitions": UNARY,
    "only transitions": ["B1:%x[0,0]"],
}


def toy_sentences(lengths, seed=0):
    """Tokens (word, tag, label), where the label depends on the tag and on the previous label."""
    rng = np.random.default_rng(seed)
    sentences = []
    for length in lengths:
        sentence, label = [], "O"
        for word in rng.integers(12, size=length):
            tag = "DNV"[word % 3] if rng.random() < 0.9 else "N"
            label = {"D": "B-NP", "N": "B-NP" if label == "O" else "I-NP", "V": "O"}[tag]
            sentence.append((f"w{word}", tag, label))
        sentences.append(sentence)
    return sentences


def attribute(template, sentence, t):
    def fill(match):
        position = t + int(match[1])
        if position < 0:
            return f"_B{position}"
        if position >= len(sentence):
            return f"_B+{position - len(sentence) + 1}"
        return sentence[position][int(match[2])]

    return re.sub(r"%x\[(-?\d+),(\d+)\]", fill, template)


def attribute_counts(templates, sentences):
    return Counter(
        attribute(template, sentence, t)
        for template in templates
        for sentence in sentences
        for t in range(template.startswith("B"), len(sentence))
    )


class BruteForce:
    """Enumerates every path. A path's features are counts, in an array shaped like the weights."""

    def __init__(self, model):
        self.templates, self.labels = model.templates, model.classes
        self.rows = {name: row for row, name in enumerate(model.feature_names)}

    def features(self, sentence, path):
        counts = np.zeros((len(self.rows), len(self.labels)))
        for template, (t, label) in itertools.product(self.templates, enumerate(path)):
            name = attribute(template, sentence, t)
            if template.startswith("B"):
                name = f"{name} after {path[t - 1]}" if t else None
            if name in self.rows:
                counts[self.rows[name], self.labels.index(label)] += 1
        return counts

    def distribution(self, weights, sentence):
        paths = list(itertools.product(self.labels, repeat=len(sentence)))
        features = np.array([self.features(sentence, path) for path in paths])
        scores = np.tensordot(features, weights)
        return paths, features, scores - logsumexp(scores)

    def loss_and_gradient(self, weights, sentence):
        paths, features, log_p = self.distribution(weights, sentence)
        true = paths.index(tuple(token[-1] for token in sentence))
        return -log_p[true], np.tensordot(np.exp(log_p), features, 1) - features[true]
