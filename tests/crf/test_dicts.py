import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.model_selection import GridSearchCV

from onepass_jax import InputError, OnePassWarning, crf
from onepass_jax.sklearn import OnePassCRF
from tests.crf.oracle import toy_sentences

SENTENCES = toy_sentences([3, 1, 4, 2] * 6)
Y = [[label for _, _, label in sentence] for sentence in SENTENCES]


def as_dicts(sentences, unit=1.0):
    def features(word, tag, _):
        size = {"size": unit * (int(word[1:]) - 4.5) / 3} if tag != "V" else {}
        return {f"tag={tag}": True, "is_first_word": word == "w0", **size}

    return [[features(*token) for token in sentence] for sentence in sentences]


X = as_dicts(SENTENCES)


def enumerated(model, sentence, labels):
    """The loss and its gradient, from every path."""
    rows = {name: row for row, name in enumerate(model.feature_names)}
    paths = list(itertools.product(model.classes, repeat=len(sentence)))
    sums = np.zeros((len(paths), *model.weights.shape))
    for (p, path), (t, token) in itertools.product(enumerate(paths), enumerate(sentence)):
        for name, value in (token | ({f"B after {path[t - 1]}": 1} if t else {})).items():
            sums[p, rows[name], model.classes.index(path[t])] += value
    log_p = np.tensordot(sums, model.weights)
    log_p, true = log_p - logsumexp(log_p), paths.index(tuple(labels))
    return -log_p[true], np.tensordot(np.exp(log_p), sums, 1) - sums[true]


@pytest.mark.parametrize("unit", [1, 1000])
def test_lbfgs_ends_where_the_enumerated_gradient_vanishes(unit):
    X = as_dicts(SENTENCES, unit)
    model = crf.fit(X, Y, method="batch", min_count=1)
    losses, gradients = zip(*map(enumerated, itertools.repeat(model), X, Y), strict=False)
    gradient = sum(gradients) + model.weights
    gradient[model.feature_names.index("size")] /= unit
    assert abs(gradient).max() < 0.02
    assert model.evaluate(X, Y).loss == pytest.approx(np.mean(losses))


@pytest.mark.parametrize("method", ["sgd", "asgd"])
def test_sgd_nears_the_optimum(method):
    best = crf.fit(X, Y, method="batch").history[-1].cost
    assert best <= crf.fit(X, Y, method=method, epochs=100).history[-1].cost < 1.005 * best


def test_one_pass_does_not_depend_on_a_large_unit():
    first, second = (crf.fit(as_dicts(SENTENCES, unit), Y).history[0] for unit in (10, 1e6))
    assert first.train_loss == pytest.approx(second.train_loss)
    with pytest.warns(OnePassWarning, match="'size' has values of about"):
        crf.fit(as_dicts(SENTENCES, 100), Y, epochs=2)


@pytest.mark.parametrize("method", ["auto", "asgd"])
def test_dicts_lists_and_columns_give_one_model(method):
    expected = crf.fit(SENTENCES, templates=["U:%x[0,0]", "B"], method=method)
    forms = [lambda word: {"U": word}, lambda word: [f"U:{word}"], lambda word: {"U": {word: 1.0}}]
    for form in forms:
        X = ([form(token[0]) for token in sentence] for sentence in SENTENCES)
        model = crf.fit(X, iter(Y), method=method)
        order = [model.feature_names.index(name) for name in expected.feature_names]
        np.testing.assert_allclose(model.weights[order], expected.weights, atol=1e-12)
    words = [[token[0] for token in sentence] for sentence in SENTENCES]
    model = crf.fit(words, Y, templates=expected.templates, method=method, test=(words, Y))
    assert model.history[0].test_loss == pytest.approx(expected.evaluate(SENTENCES).loss)


def test_features_are_named_as_crfsuite_names_them():
    token = {"a": "x", "b": np.float32(2), "c": {"d": "y", "e": True}, "f": ["p"], "g": {"q"}}
    model = crf.fit(20 * [[token | {"zero": 0}, {}], []], 20 * [["A", "B"], []])
    assert model.feature_names[:-2] == ["a:x", "b", "c:d:y", "c:e", "f:p", "g:q"]
    assert model.predict([[], [token, {"unseen": 3}]]) == [[], ["A", "B"]]


@pytest.mark.slow
def test_the_engines_agree(x64):
    numba, by_jax = (crf.fit(X, Y, engine=name, epochs=2, eta0=0.1) for name in ("numba", "jax"))
    np.testing.assert_allclose(by_jax.weights, numba.weights, atol=1e-10)


def test_a_saved_model_is_the_same_model(tmp_path):
    model = crf.fit(X, Y)
    model.save(tmp_path / "m")
    assert crf.CRFModel.load(tmp_path / "m").evaluate(X, Y) == model.evaluate(X, Y)
    with pytest.raises(InputError, match="a file has none"):
        model.predict(tmp_path / "sentences.txt")


def test_format_version_2_opens():
    model = crf.CRFModel.load(Path(__file__).with_name("model_v2.npz"))
    losses = [enumerated(model, *pair)[0] for pair in zip(X, Y, strict=True)]
    assert model.evaluate(X, Y).loss == pytest.approx(np.mean(losses))
    assert model.history[0].train_loss == pytest.approx(np.mean(losses))


@pytest.mark.slow
def test_the_estimator_goes_into_a_search():
    search = GridSearchCV(OnePassCRF(), {"c": [1e-4, 1.0]}, cv=2).fit(X, Y)
    tagger = pickle.loads(pickle.dumps(search.best_estimator_))
    assert search.best_params_ == {"c": 1.0}
    assert tagger.score(X, Y) == np.mean(np.concatenate(tagger.predict(X)) == np.concatenate(Y))
    shares = tagger.predict_marginals(X)[1][0]
    assert shares[Y[1][0]] == pytest.approx(np.exp(-enumerated(tagger.model_, X[1], Y[1])[0]))


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[{"a": 1}]], None, r"go with fit\(X, y\)"),
        ([{"a": 1}], ["A"], "wrap a single sentence"),
        ([[{"a": 1}]], ["A"], "a list of labels"),
        ([[{"a": 1}]], [[1]], "not a string"),
        ([[{"a": 1}]], [["A"], ["B"]], "X has 1 sentences"),
        ([[{"a": 1}]], [["A", "B"]], "1 tokens, but y has 2"),
        ([[{"a": 1}]], [["A"]], "y takes 1 distinct"),
        ([[{}, {"a": np.nan}]], [["A", "B"]], "Sentence 0, token 1: the feature 'a' is nan"),
        ([[{"a": None}]], [["A"]], "'a' is None"),
        ([[{"a": [0.5, 1]}]], [["A"]], "a list of strings"),
        ([[{1: 1}]], [["A"]], "name 1 is not a string"),
        ([[{}, "word"]], [["A", "B"]], "the token is 'word'"),
        ("train.txt", [["A"]], "Leave y out"),
    ],
)
def test_bad_input(X, y, message):
    with pytest.raises(InputError, match=message):
        crf.fit(X, y)
