import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from onepass_jax import InputError, crf

LENGTH, LABELS = 4, 3
MASKS = np.array(list(itertools.product([False, True], repeat=LENGTH)))


def enumerate_paths(unary, transitions, mask):
    """Every path over the unmasked positions, with -1 elsewhere, and its log-probability."""
    kept = np.flatnonzero(mask)
    matrices = np.broadcast_to(transitions, (len(unary) - 1, LABELS, LABELS))
    paths = np.full((LABELS ** len(kept), len(unary)), -1)
    paths[:, kept] = list(itertools.product(range(LABELS), repeat=len(kept)))
    scores = [
        sum(unary[t, path[t]] for t in kept)
        + sum(matrices[t - 1, path[s], path[t]] for s, t in itertools.pairwise(kept))
        for path in paths
    ]
    return paths, scores - logsumexp(scores)


@pytest.mark.parametrize("forbid", [False, True])
@pytest.mark.parametrize(
    "shape", [(), pytest.param((len(MASKS), LENGTH - 1), marks=pytest.mark.slow)]
)
def test_inference_matches_enumeration_under_every_mask(x64, shape, forbid):
    rng = np.random.default_rng(0)
    unary = 2 * rng.normal(size=(len(MASKS), LENGTH, LABELS))
    transitions = 2 * rng.normal(size=(*shape, LABELS, LABELS))
    if forbid:  # nothing may enter label 2, so a whole column of scores is -inf
        transitions[..., 2] = unary[:, 1, 0] = -np.inf
    unary[~MASKS] = np.nan
    labels = np.where(MASKS, rng.integers(LABELS, size=MASKS.shape), -1)

    likelihoods = crf.log_likelihood(unary, transitions, labels, mask=MASKS)
    marginals = crf.marginals(unary, transitions, mask=MASKS)
    best = crf.viterbi(unary, transitions, mask=MASKS)
    for i, mask in enumerate(MASKS):
        paths, log_p = enumerate_paths(unary[i], transitions[i] if shape else transitions, mask)
        expected = np.tensordot(np.exp(log_p), paths[..., None] == np.arange(LABELS), 1)
        np.testing.assert_allclose(likelihoods[i], log_p[(paths == labels[i]).all(1)], atol=1e-12)
        np.testing.assert_allclose(marginals[i], expected, atol=1e-12)
        np.testing.assert_array_equal(best[i], paths[log_p.argmax()])


def test_gradient_is_observed_less_expected_counts_even_with_forbidden_moves(x64):
    rng = np.random.default_rng(1)
    unary, transitions = rng.normal(size=(LENGTH, LABELS)), rng.normal(size=(LABELS, LABELS))
    transitions[:, 2], unary[2] = -np.inf, np.nan
    labels, mask = np.array([2, 0, -1, 1]), np.array([True, True, False, True])
    by_unary, by_transitions = jax.grad(crf.log_likelihood, (0, 1))(
        unary, transitions, labels, mask=mask
    )
    paths, log_p = enumerate_paths(unary, transitions, mask)
    surprise = (paths == labels).all(1) - np.exp(log_p)
    expected = np.zeros((LABELS, LABELS))
    for s, t in [(0, 1), (1, 3)]:
        np.add.at(expected, (paths[:, s], paths[:, t]), surprise)
    one_hot = paths[..., None] == np.arange(LABELS)
    np.testing.assert_allclose(by_transitions, expected, atol=1e-12)
    np.testing.assert_allclose(by_unary, np.tensordot(surprise, one_hot, 1), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 5000])
def test_float32_is_accurate_at_any_length(length):
    unary = (20 * np.random.default_rng(2).normal(size=(length, LABELS)) + 50).astype(np.float32)
    transitions, labels = np.full((LABELS, LABELS), 7, np.float32), unary.argmax(1)
    log_p = log_softmax(unary.astype(float), axis=1)  # equal transitions make positions independent
    found = crf.log_likelihood(unary, transitions, labels)
    assert found.dtype == jnp.float32
    np.testing.assert_allclose(found, log_p.max(1).sum(), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(crf.marginals(unary, transitions), np.exp(log_p), atol=1e-4)
    np.testing.assert_array_equal(crf.viterbi(unary, transitions), labels)


@pytest.mark.parametrize("label", [-1, LABELS])
def test_a_label_out_of_range_is_impossible_not_wrapped(label):
    assert crf.log_likelihood(np.zeros((2, LABELS)), np.eye(LABELS), [0, label]) == -np.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: crf.viterbi(np.zeros(3), np.eye(3)), "unary must"),
        (lambda: crf.viterbi(np.zeros((0, 3)), np.eye(3)), "at least one"),
        (lambda: crf.marginals(np.zeros((4, 3)), np.zeros((4, 3, 3))), r"\(3, 3, 3\)"),
        (lambda: crf.marginals(np.zeros((4, 3)), np.eye(3), mask=[True]), "mask must"),
        (lambda: crf.log_likelihood(np.zeros((4, 3)), np.eye(3), np.zeros(4)), "integers"),
    ],
)
def test_wrong_shapes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
