import dataclasses
from pathlib import Path

import numpy as np
import pytest

from onepass_jax import InputError, crf
from onepass_jax.core.files import load_archive, save_archive
from tests.crf.oracle import TEMPLATE_SETS, BruteForce, toy_sentences

TRAIN = toy_sentences(40 * [5])
TEST = [*toy_sentences([1, 2, 4], seed=1), [("new", "N", "O"), ("w1", "?", "B-NP")]]


@pytest.fixture(scope="module")
def model():
    return crf.fit(TRAIN, templates=TEMPLATE_SETS["transitions that read the text"], epochs=2)


@pytest.mark.parametrize("scale", [1, 50])
@pytest.mark.parametrize("templates", TEMPLATE_SETS.values(), ids=TEMPLATE_SETS)
def test_predictions_match_enumeration(templates, scale):
    model = crf.fit(TRAIN, templates=templates)
    weights = scale * np.random.default_rng(0).normal(size=model.weights.shape)
    model, oracle, losses = dataclasses.replace(model, weights=weights), BruteForce(model), []
    results = zip(TEST, model.predict(TEST), model.predict_proba(TEST), strict=True)
    for sentence, best, marginals in results:
        paths, _, log_p = oracle.distribution(weights, sentence)
        assert log_p[paths.index(tuple(best))] == pytest.approx(log_p.max())
        one_hot = np.array(paths)[..., None] == np.array(model.classes)
        np.testing.assert_allclose(marginals, np.tensordot(np.exp(log_p), one_hot, 1), atol=1e-10)
        losses.append(oracle.loss_and_gradient(weights, sentence)[0])
    assert model.evaluate(TEST).loss == pytest.approx(np.mean(losses))


def test_absurd_weights_still_give_probabilities(model):
    weights = 1e4 * np.random.default_rng(0).normal(size=model.weights.shape)
    (marginals,) = dataclasses.replace(model, weights=weights).predict_proba(toy_sentences([5000]))
    np.testing.assert_allclose(marginals.sum(axis=1), 1)


def test_labels_are_optional_and_sentences_may_be_empty(model):
    bare = [[token[:-1] for token in sentence] for sentence in TEST]
    assert model.predict([[], *bare, []]) == [[], *model.predict(TEST), []]
    assert model.predict([[]]) == [[]]
    assert model.predict([]) == []
    assert model.evaluate([[], *TEST]) == model.evaluate(TEST)
    with pytest.raises(InputError, match="model reads 2"):
        model.predict([["w1"]])


def test_an_unseen_label_is_an_error_and_has_no_loss(model):
    odd = [("w1", "N", "I-LST"), ("w2", "V", "B-Z")]
    evaluation = model.evaluate([*TEST, odd])
    true = [[token[-1] for token in sentence] for sentence in [*TEST, odd]]
    assert evaluation.unseen_labels == ("I-LST", "B-Z")
    assert evaluation[:2] == model.evaluate(TEST)[:2]
    assert evaluation[2:6] == crf.chunk_scores(true, model.predict([*TEST, odd]))
    assert model.evaluate([odd])[:2] == (None, None)


def test_a_saved_model_is_the_same_model(model, tmp_path):
    model.save(tmp_path / "model")
    assert load_archive(tmp_path / "model", kind="CRF model", newest_version=2).version == 2
    loaded = crf.CRFModel.load(tmp_path / "model")
    for name in ("classes", "templates", "feature_names", "history", "method", "eta0", "l2"):
        assert getattr(loaded, name) == getattr(model, name)
    assert loaded.evaluate(TEST) == model.evaluate(TEST)


def test_format_version_1_opens():
    model = crf.CRFModel.load(Path(__file__).with_name("model_v1.npz"))
    sentence = [("w0", "D"), ("w1", "N"), ("w2", "V"), ("w4", "N")]
    assert model.predict([sentence]) == [["B-NP", "I-NP", "O", "B-NP"]]
    assert model.evaluate(TRAIN).cost == pytest.approx(model.history[-1].cost)


@pytest.mark.parametrize(
    "damage",
    [
        lambda metadata, arrays: arrays.update(weights=arrays["weights"][1:]),
        lambda metadata, arrays: arrays.update(weights=arrays["weights"] * np.nan),
        lambda metadata, arrays: arrays.pop("attributes_1"),
        lambda metadata, arrays: arrays.update(attributes_0=arrays["attributes_0"] + 99),
        lambda metadata, arrays: metadata.update(columns=1),
        lambda metadata, arrays: metadata.update(labels=[1, 2, 3]),
    ],
)
def test_a_damaged_model_is_refused(model, tmp_path, damage):
    model.save(path := tmp_path / "model")
    _, metadata, arrays = load_archive(path, kind="CRF model", newest_version=2)
    damage(metadata, arrays)
    save_archive(path, kind="CRF model", version=2, metadata=metadata, arrays=arrays)
    with pytest.raises(InputError, match="damaged"):
        crf.CRFModel.load(path)
