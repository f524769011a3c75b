"""Label bias: the same chain, normalised at each token or over the whole path (a CRF).

Both chains chunk from parts of speech, with the same weights and Viterbi decoding. In the one that
is normalised at each token, later evidence can hardly revise a label.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import onepass_jax as op
from experiments.breadth.evidence import curves, exceeds
from experiments.report import Report, main, panels
from experiments.transfer.chunking import conll, windows
from experiments.transfer.networks import log_loss, train

TX = op.averaged(optax.adam(0.1), decay=3)
RUN_LENGTH = 24


def unary_scores(params: Any, tags: Any) -> jax.Array:
    return params["unary"][tags].sum(-2)


def crf_loss(params: Any, tags: Any, labels: Any) -> jax.Array:
    unary = unary_scores(params, tags)
    return -op.crf.log_likelihood(unary, params["transitions"], labels).mean() / RUN_LENGTH


def local_loss(params: Any, tags: Any, labels: Any) -> jax.Array:
    scores = unary_scores(params, tags[:, 1:]) + params["transitions"][labels[:, :-1]]
    return log_loss(scores, labels[:, 1:])


@jax.jit
def best_path(params: Any, tags: Any, local: bool) -> jax.Array:
    """A local model's normaliser depends on the previous label, so it joins that label's score."""
    unary = unary_scores(params, tags)
    normalisers = jnp.log(jnp.exp(unary[1:]) @ jnp.exp(params["transitions"]).T)
    return op.crf.viterbi(unary.at[:-1].add(-normalisers * local), params["transitions"])


def features(tags: np.ndarray, count: int, ahead: int) -> np.ndarray:
    """The parts of speech at offsets -1 to 2, each with its own rows. Hidden ones read as 0."""
    visible = np.arange(-1, 3) <= ahead
    return windows(tags, 5)[:, 1:] * visible + count * np.arange(4)


def run(quick: bool) -> Report:
    seeds, steps, look_ahead = (3, 150, [0, 2]) if quick else (5, 1000, [0, 1, 2])
    task, f1 = conll(), collections.defaultdict(lambda: np.zeros((seeds, len(look_ahead))))
    count, labels = task.parts_of_speech, len(task.chunk_names)
    start = {"unary": np.zeros((4 * count, labels)), "transitions": np.zeros((labels, labels))}
    runs = np.arange(len(task.train.chunks) // RUN_LENGTH * RUN_LENGTH).reshape(-1, RUN_LENGTH)
    for column, ahead in enumerate(look_ahead):
        inputs, test = (features(t.parts_of_speech, count, ahead) for t in (task.train, task.test))
        data = inputs[runs], task.train.chunks[runs]
        for seed in range(seeds):
            for name, loss in ("CRF", crf_loss), ("locally normalised", local_loss):
                params = train(loss, TX, start, *data, seed=seed, steps=steps, batch=16)
                f1[name][seed, column] = task.f1(best_path(params, test, loss is local_loss))

    figure, (ax,) = panels(1)
    axis = "tokens ahead that the features see"
    curves(ax, look_ahead, f1, xlabel=axis, xticks=look_ahead, ylabel="test chunk F1 (%)")
    crf, local = f1.values()
    claims = {
        "bias": exceeds(
            "With no look-ahead, the CRF beats the local chain.", crf[:, 0], local[:, 0], "F1"
        ),
        "look-ahead": exceeds(
            "The gap narrows when the features look ahead, as label bias predicts.",
            (crf - local)[:, 0],
            (crf - local)[:, -1],
            "gap in F1",
        ),
    }
    return Report(figure, claims, {"look_ahead": look_ahead, "f1": f1})


if __name__ == "__main__":
    main(run, __file__)
