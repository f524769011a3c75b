"""The experiments on breadth and transfer at their quick sizes, and the arithmetic under them."""

import importlib
import itertools

import numpy as np
import pytest
import scipy.special
import scipy.stats

from experiments.breadth.evidence import exceeds
from experiments.breadth.sets import split
from experiments.transfer.faces import one_shot_accuracy
from experiments.transfer.label_bias import best_path

# Whether each claim should hold. Those that are too close to call at this size are left out.
EXPECTED = {
    "breadth.zipf": {
        "accuracy, with spelling and neighbours": True,
        "growth, with spelling and neighbours": True,
        "breadth, the word alone": True,
    },
    "breadth.effective_examples": {"dependent": True, "robust": True, "variety": True},
    "breadth.writers": {
        "satisfied, training writers": True,
        "price, training writers": True,
        "satisfied, new writers": False,
    },
    "breadth.covariate_shift": {"breadth": True, "price": True, "rare words": True},
    "breadth.skipping": {"skip the known": True, "easy first": False},
    "transfer.two_stages": {"sequential": True, "global": True},
    "transfer.label_bias": {"bias": True, "look-ahead": True},
    "transfer.pretraining": {"100 labels": True},
    "transfer.clusters": {"clusters": True, "classes": True},
    "transfer.faces": {"transfer": True},
    "transfer.word_ranking": {"1000 labels": True},
}


@pytest.mark.slow
@pytest.mark.usefixtures("data_dir")
@pytest.mark.parametrize("name", EXPECTED)
def test_claims(name):
    claims = importlib.import_module(f"experiments.{name}").run(quick=True).claims
    print(*claims.values(), sep="\n")
    assert {key: claims[key].held for key in EXPECTED[name]} == EXPECTED[name]


def test_a_claim_is_a_paired_t_test():
    pairs = np.random.default_rng(0).normal([[1], [0]], size=(100, 2, 5))
    expected = scipy.stats.ttest_rel(*pairs.T.swapaxes(0, 1), alternative="greater").pvalue < 0.025
    assert 0 < expected.sum() < len(pairs)
    assert [exceeds("", *pair, "").held for pair in pairs] == expected.tolist()


def test_a_split_keeps_groups_whole():
    groups = np.random.default_rng(0).integers(50, size=1000)
    train, test = split(groups, seed=0)
    assert sorted([*train, *test]) == list(range(1000))
    assert len(set(groups[test])) == 10
    assert not set(groups[train]) & set(groups[test])


def test_the_local_chain_is_decoded_by_its_own_probabilities():
    rng, tags, differs = np.random.default_rng(0), np.arange(5)[:, None], []
    for _ in range(10):
        unary, transitions = rng.normal(size=(5, 3)), rng.normal(0, 2, (3, 3))
        steps = scipy.special.log_softmax(unary[1:, None] + transitions, axis=-1)
        paths = np.array(list(itertools.product(range(3), repeat=5)))
        scores = unary[0, paths[:, 0]] + steps[range(4), paths[:, :-1], paths[:, 1:]].sum(1)
        params = {"unary": unary, "transitions": transitions}
        assert best_path(params, tags, True).tolist() == paths[scores.argmax()].tolist()
        differs.append(best_path(params, tags, False).tolist() != paths[scores.argmax()].tolist())
    assert any(differs)


def test_one_shot_accuracy_never_tests_on_the_example_itself():
    noise = np.random.default_rng(0).normal(size=(2, 10, 10))
    assert one_shot_accuracy(noise + np.array([0, 100])[:, None, None]) == 100
    # Each image is far from its own person's others, and equally near the other person's.
    codes = np.stack([10 * np.eye(10), np.zeros((10, 10))])
    assert one_shot_accuracy(codes) == 50
