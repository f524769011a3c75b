"""The talks' experiment at full size, against the figures of CRFsuite, CRF++ and Bottou's sgd."""

import pytest
from seqeval.metrics import f1_score

from onepass_jax import crf

pytestmark = pytest.mark.slow
OPTIMUM = 9033.03


@pytest.fixture(scope="module")
def data(data_dir):
    return [crf.read_columns(data_dir / f"conll2000/{name}.txt.gz") for name in ("train", "test")]


def test_one_pass_is_within_a_quarter_point_of_the_optimum(data):
    train, test = data
    model = crf.fit(train)
    evaluation = model.evaluate(test)
    assert model.weights.size == 1_679_700
    assert evaluation.unseen_labels == ("I-LST",)
    assert evaluation.f1 >= 93.5
    assert evaluation.f1 == pytest.approx(100 * f1_score(test.column(-1), model.predict(test)))


def test_averaged_sgd_in_10_epochs(data):
    assert crf.fit(data[0], method="asgd", epochs=10).evaluate(data[1]).f1 >= 93.65


def test_sgd_in_50_epochs(data):
    assert OPTIMUM < crf.fit(data[0], method="sgd", epochs=50).history[-1].cost <= 9110


def test_lbfgs_and_averaged_sgd_meet_at_the_optimum(data):
    sentences = data[0][:300]  # at full size L-BFGS takes minutes; the benchmark runs that
    batch, averaged = (crf.fit(sentences, method=m, epochs=300) for m in ("batch", "asgd"))
    assert len(batch.history) < 300
    assert batch.history[-1].cost == pytest.approx(averaged.history[-1].cost, rel=1e-3)
