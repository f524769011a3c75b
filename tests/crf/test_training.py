import subprocess
import sys

import numpy as np
import pytest

from onepass_jax import DivergenceError, InputError, OnePassWarning, crf
from onepass_jax.lazy_sgd.search import search_erratic_gain
from tests.crf.oracle import TEMPLATE_SETS, BruteForce, toy_sentences

SHORT = toy_sentences([3, 1, 4, 2, 3, 4, 1, 3])
TOY = toy_sentences(np.arange(120) % 9 + 1)


@pytest.mark.parametrize("templates", TEMPLATE_SETS.values(), ids=TEMPLATE_SETS)
def test_lbfgs_ends_where_the_enumerated_gradient_vanishes(templates):
    model = crf.fit(SHORT, templates=templates, min_count=2, c=2.0, method="batch")
    oracle, w = BruteForce(model), model.weights
    losses, gradients = zip(*(oracle.loss_and_gradient(w, s) for s in SHORT), strict=True)
    assert np.abs(w).max() > 0.1
    np.testing.assert_allclose(sum(gradients) + w / 2, 0, atol=2e-3)
    assert model.history[-1].cost == pytest.approx(sum(losses) + (w**2).sum() / 4, rel=1e-12)
    assert model.history[-1].train_loss == pytest.approx(np.mean(losses), rel=1e-12)


@pytest.mark.parametrize(
    ("method", "average_start", "c"),
    [("sgd", None, 1.0), ("asgd", None, 1.0), ("asgd", 8, 1.0), ("asgd", 3, 0.0376)],
    ids=["sgd", "asgd", "late average", "penalty strong enough to renormalise"],
)
def test_lazy_steps_equal_the_textbook_ones(method, average_start, c):
    templates = TEMPLATE_SETS["transitions that read the text"]
    options = {"method": method, "average_start": average_start, "c": c, "eta0": 0.3}
    model = crf.fit(SHORT, templates=templates, epochs=4, shuffle=False, **options)
    oracle, l2 = BruteForce(model), 1 / (c * len(SHORT))
    iterates = [np.zeros_like(model.weights)]
    for t, sentence in enumerate(4 * SHORT):
        w, eta = iterates[-1], 0.3 / (1 + l2 * 0.3 * t) ** (1 if method == "sgd" else 0.75)
        iterates.append(w - eta * (l2 * w + oracle.loss_and_gradient(w, sentence)[1]))
    t = np.arange(len(iterates))
    if method == "sgd":
        shares = t == t[-1]
    else:
        shares = t * (t + 1) * (t + 2) if average_start is None else t > average_start
    np.testing.assert_allclose(model.weights, np.average(iterates, 0, shares), atol=1e-9)


@pytest.mark.parametrize("method", ["auto", "sgd", "asgd"])
def test_every_method_nears_the_optimum(method):
    optimum = crf.fit(TOY, method="batch").history[-1].cost
    cost = crf.fit(TOY, method=method, epochs=100).history[-1].cost
    assert optimum * (1 - 1e-5) < cost < optimum * 1.01


def test_one_pass_of_auto_beats_one_of_averaged_sgd():
    test = toy_sentences(200 * [6], seed=1)
    auto, asgd = (crf.fit(TOY, method=method).evaluate(test) for method in ("auto", "asgd"))
    assert auto.loss < asgd.loss
    assert auto.f1 > 97


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "sgd", "asgd", "batch"])
def test_sentences_of_one_token_and_of_5000(method):
    model = crf.fit(TOY + toy_sentences([1, 5000], seed=2), method=method, epochs=10)
    evaluation = model.evaluate(toy_sentences([5000, 1], seed=3))
    assert evaluation.accuracy > 95
    assert 0 < evaluation.loss < 1000


def test_splitting_a_long_sentence_leaves_the_optimum_in_place():
    sentences = TOY + toy_sentences([200], seed=2)
    optimum = crf.fit(sentences, method="batch").history[-1].cost
    assert crf.fit(sentences, method="asgd", epochs=200).history[-1].cost < optimum * 1.002


@pytest.mark.parametrize("method", ["auto", "sgd", "asgd", "batch"])
def test_history_measures_each_epoch_and_changes_no_weight(method):
    test = toy_sentences(10 * [5], seed=1)
    model = crf.fit(TOY, method=method, epochs=3, test=test, track_cost=True)
    np.testing.assert_array_equal(model.weights, crf.fit(TOY, method=method, epochs=3).weights)
    assert [record.epoch for record in model.history] == [1, 2, 3]
    assert np.all(np.diff([0, *(record.seconds for record in model.history)]) > 0)
    earlier = crf.fit(TOY, method=method, epochs=2)
    trained, tested = earlier.evaluate(TOY), earlier.evaluate(test)
    assert model.history[1][2:] == pytest.approx((*trained[:2], *tested[:2], tested.f1))
    assert earlier.history[0][2:] == 5 * (None,)


def test_the_seed_fixes_the_order():
    first, again, other = (crf.fit(TOY, seed=seed).weights for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    ("best", "limit", "found"), [(0.8, 9, 0.4), (0.1 / 64, 9, 0.1 / 128), (5, 0.03, 0.0125)]
)
def test_the_search_halves_the_best_gain(best, limit, found):
    def cost(eta):  # erratic where it is worse than doing nothing
        return np.log(eta / best) ** 2 if eta < 10 * best else 100 + 1 / eta

    assert search_erratic_gain(cost, limit=limit, idle_cost=50) == pytest.approx(found)


def test_a_wild_gain_is_reported():
    with pytest.raises(DivergenceError, match="Lower eta0"):
        crf.fit(TOY, method="sgd", eta0=1e4, c=1e3)


def test_a_warning_for_a_model_that_ignores_its_input():
    with pytest.warns(OnePassWarning, match="Lower min_count"):
        crf.fit(SHORT, min_count=100)


@pytest.mark.parametrize("column", [2, 6])
def test_the_default_templates_read_a_late_column_that_decides_the_label(column):
    cells = np.random.default_rng(0).choice(list("abc"), size=(400, 6, 7)).tolist()
    sentences = [[(*token, token[column].upper()) for token in sentence] for sentence in cells]
    model = crf.fit(sentences[:300])
    assert model.evaluate(sentences[300:]).f1 > 99
    assert len({line.partition(":")[0] for line in model.templates}) == 7 + 6 * 12 + 1


@pytest.mark.parametrize(
    ("sentences", "options", "message"),
    [
        (TOY, {"method": "adam"}, "Unknown method"),
        (TOY, {"engine": "torch"}, "Unknown engine"),
        (TOY, {"epochs": 0}, "epochs"),
        (TOY, {"c": 0}, "c must"),
        (TOY, {"c": float("nan")}, "c must"),
        (TOY, {"seed": -1}, "seed"),
        (TOY, {"eta0": 0.1}, "eta0 is for"),
        (TOY, {"eta0": 120, "method": "sgd"}, "past zero"),
        (TOY, {"average_start": 5}, "average_start is for"),
        (TOY, {"templates": []}, "no template"),
        (TOY, {"test": [[("a", "O")]]}, "training data has 3"),
        ([[]], {}, "no token"),
        ([["a", "b"]], {}, "one column"),
        ([[("a", "O")]], {}, "1 distinct"),
        ([[("a", str(i)) for i in range(3000)]], {}, "3000 distinct"),
        ([[("a", "O"), ("b",)]], {}, "same columns"),
        ([[("a", 1)]], {}, "str"),
        (["a sentence"], {}, "not a list of tokens"),
    ],
)
def test_bad_arguments(sentences, options, message):
    with pytest.raises(InputError, match=message):
        crf.fit(sentences, **options)


@pytest.mark.slow
def test_the_kernels_do_not_import_jax():
    script = (
        "import sys, onepass_jax as op; op.crf.fit(5 * [[('a', 'X'), ('b', 'Y')]]);"
        "sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
