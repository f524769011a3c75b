"""`fit`: check the arguments, extract the features, train, and keep the history."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Literal, get_args

import numpy as np

from onepass_jax.core.arrays import Engine
from onepass_jax.core.errors import (
    DivergenceError,
    InputError,
    OnePassWarning,
    check_choice,
    check_count,
)
from onepass_jax.core.files import PathLike
from onepass_jax.core.memory import require_memory
from onepass_jax.core.numbers import check_number
from onepass_jax.crf.batches import AnyFeatures, Batches
from onepass_jax.crf.engines import numba_engine
from onepass_jax.crf.features import Features
from onepass_jax.crf.inputs.dicts import NamedCorpus
from onepass_jax.crf.inputs.sentences import AnyCorpus, Labels, Sentences, to_corpus
from onepass_jax.crf.model import CRFModel, Epoch, Judge, cost_and_loss
from onepass_jax.crf.named_features import NamedFeatures
from onepass_jax.crf.templates import Template, default_templates, parse_templates
from onepass_jax.crf.training import Trainer
from onepass_jax.data.readers.opening import display_name, open_text

MethodName = Literal["auto", "sgd", "asgd", "batch", "lbfgs"]
_METHODS: dict[str, Callable[..., np.ndarray]] = {
    "auto": Trainer.auto,
    "sgd": Trainer.sgd,
    "asgd": Trainer.asgd,
    "batch": Trainer.batch,
    "lbfgs": Trainer.batch,
}
_MOST_LABELS = 2048  # a token costs their square; with more, the last column is probably words
# The final cost, in multiples of that of w = 0, which the optimum cannot exceed. A little above 1
# is the noise of SGD on a few sentences; ten times is not.
_POOR, _DIVERGED = 1.1, 10


def fit(
    sentences: Sentences,
    y: Labels | None = None,
    *,
    templates: PathLike | Iterable[str] | None = None,
    min_count: int = 3,
    c: float = 1.0,
    method: MethodName = "auto",
    epochs: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    engine: Engine = "auto",
    test: Sentences | tuple[Sentences, Labels] | None = None,
    track_cost: bool = False,
    eta0: float | None = None,
    average_start: int | None = None,
) -> CRFModel:
    r"""Train a linear-chain conditional random field, by default in one pass.

    .. math:: \text{cost}(w) = \sum_{i=1}^n -\log P_w(y_i \mid x_i) + \frac{\|w\|^2}{2c}

    Args:
        sentences: The path of a column file of any size, or a list of sentences. A sentence is a
            list of tokens, and a token is a tuple of strings with the label last. A file's tokens
            wait in a scratch file of about twice its size, in the folder that `TMPDIR` names.
            Memory goes to the weights, the counts of attributes and an index of the sentences.
        y: The labels of each sentence, if its tokens lack them. A token may then also be its own
            features, as in sklearn-crfsuite: a dict of strings and numbers, or a list of strings.
            Those sentences may come from a generator, and take 12 bytes a feature. A token that
            is a string or a tuple is read by templates.
        templates: Feature templates in the syntax of CRF++: a path, or a list of lines. The
            default is `default_templates`. Each place beyond a sentence's ends has a value of its
            own, such as `_B-1`. Templates with the same text around their macros share attributes.
        min_count: How often an attribute must occur to get weights.
        c: The inverse strength of the penalty; λ = 1/(cn).
        method: "auto" makes one pass with a gain for each weight, and any further ones by "asgd".
            "sgd" has the gains η0/(1 + λη0·t). "asgd" has η0/(1 + λη0·t)^0.75, and averages the
            iterates. "batch", or "lbfgs", is L-BFGS.
        epochs: The number of passes, by default 1. For "batch" it limits the iterations, which by
            default go on until five of them gain under 10⁻⁵ of the cost.
        shuffle: Whether each epoch takes the sentences in a new random order.
        seed: Fixes the orders and the sample of the search.
        engine: "numba" (which "auto" means) for the CPU kernels in float64, or "jax" for JAX's
            default device and floating-point type. "batch" is always in float64, which a TPU
            leaves to the CPU. Prediction and evaluation always use the CPU kernels.
        test: Labelled sentences, whose cost, loss and F1 join the history after each epoch. If
            `y` is given, a pair (X, y) or a file.
        track_cost: Add the training cost and loss to every line of the history, not only the last.
        eta0: The first gain η0. By default it is searched for on 1,000 sentences: a constant
            gain is doubled or halved from 0.1 while the cost after one pass falls, and half of the
            best is taken.
        average_start: "asgd" averages uniformly over the steps after this one; the talks use the
            number of sentences. By default it averages over all, with weights that grow as t³.

    The one-pass rule:
        It is a Kalman step with a diagonal covariance. Each weight has a precision p, which starts
        at m^(1/3)/4c for an attribute that occurs m times. Let g be the gradient of a label's score
        at a token, and v the sum of 1/p over the weights in that score, each counted as often as
        the sentence uses it. Each of those weights takes the step

            p ← p + ½|g|/(1 + |g|v),    w ← w − g/(p·(1 + ¼|g|v)),

        and is averaged over the occurrences of its own attribute. A feature with the value x takes
        x times that step, and x² times its parts of v and p. If the mean of its x² is above 1, its
        first p is that much larger. The rule aims at accuracy: its weights are larger than the
        optimum's, so "asgd" lowers the training cost faster. It expects shuffled sentences.

    Long sentences:
        SGD visits a sentence of over 8 times the mean length several times an epoch, each time with
        an equal part of its loss, since one whole step would be far too large.

    Raises:
        InputError: An argument, a file or a template cannot be used.
        DivergenceError: The gains were far too large.

    Examples:
        >>> sentences = 5 * [[("the", "B-NP"), ("dog", "I-NP"), ("ran", "B-VP")]]
        >>> model = fit(sentences, method="asgd", epochs=3, test=sentences)
        >>> [(record.epoch, record.test_f1) for record in model.history]
        [(1, 100.0), (2, 100.0), (3, 100.0)]
        >>> X = 5 * [[{"word": "the", "length": 3}, {"word": "dog", "is_last": True}]]
        >>> fit(X, 5 * [["DT", "NN"]]).predict([[{"word": "the"}, {"is_last": True}]])
        [['DT', 'NN']]

    References:
        [Lafferty et al. (2001)](https://repository.upenn.edu/cis_papers/159/).
        The one-pass rule of "auto" is the project's own.
    """
    check_choice("method", method, _METHODS)
    check_choice("engine", engine, get_args(Engine))
    method = "batch" if method == "lbfgs" else method
    if epochs is not None or method != "batch":
        epochs = check_count("epochs", 1 if epochs is None else epochs)
    min_count, seed = check_count("min_count", min_count), check_count("seed", seed, minimum=0)
    c = _check_positive("c", c)
    if average_start is not None:
        average_start = check_count("average_start", average_start, minimum=0)
        if method != "asgd":
            raise InputError("average_start is for the method asgd. Choose it, or leave that out.")
    if eta0 is not None and (method == "batch" or (method, epochs) == ("auto", 1)):
        raise InputError("eta0 is for epochs of sgd or asgd. Choose one, or leave eta0 out.")
    corpus = _training_corpus(to_corpus(sentences, y, named=None if templates is None else False))
    if eta0 is not None:
        eta0 = _check_gain(eta0, limit=c * len(corpus))
    features: AnyFeatures
    if isinstance(corpus, NamedCorpus):
        features = NamedFeatures.learn(corpus, min_count)
    else:
        features = Features.learn(corpus, _templates(templates, corpus.columns - 1), min_count)
    if not features.reads_tokens:
        _warn(
            f"No attribute occurs {min_count} times, so the model ignores the tokens. Lower "
            "min_count, or give more sentences or templates."
        )
    require_memory(
        8 * math.prod(features.shape) * (50 if method == "batch" else 6),  # copies of the weights
        f"Training {math.prod(features.shape):,} weights",
        "Raise min_count, or use fewer templates or labels.",
    )
    judge = None if test is None else _judge(features, test, is_pair=y is not None)
    batches = Batches(features, corpus)
    trainer = Trainer(_engine(engine), batches, c, shuffle, seed, average_start, eta0)
    l2 = 1 / (c * len(corpus))
    recorder = _Recorder(batches, judge, l2, track_cost=track_cost)
    weights = _METHODS[method](trainer, epochs, recorder.after_epoch)
    records = recorder.finish(weights)
    _check_cost(records[-1].cost or 0.0, idle_cost=corpus.starts[-1] * math.log(features.shape[1]))
    return CRFModel(features, weights, method, l2, trainer.eta0, records)


def _judge(features: AnyFeatures, test: Any, *, is_pair: bool) -> Judge:
    if not is_pair or isinstance(test, str | os.PathLike):
        return Judge(features, test, None)
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise InputError("As y is given apart, test must be a pair (X, y), or a file.")
    return Judge(features, *test)


def _engine(name: Engine) -> ModuleType:
    if name != "jax":
        return numba_engine
    from onepass_jax.crf.engines import jax_engine  # JAX takes seconds to load

    return jax_engine


class _Recorder:
    """Keeps the history, against a clock that stops while it measures."""

    def __init__(self, batches: Batches, judge: Judge | None, l2: float, *, track_cost: bool):
        self._batches, self._judge, self._l2, self._track_cost = batches, judge, l2, track_cost
        self._history: list[Epoch] = []
        self._started = time.perf_counter()

    def after_epoch(self, get_weights: Callable[[], np.ndarray]) -> None:
        seconds = time.perf_counter() - self._started
        record = Epoch(len(self._history) + 1, seconds)
        if self._track_cost:
            record = self._with_cost(record, get_weights())
        if self._judge is not None:
            test = self._judge.evaluate(get_weights(), self._l2)
            record = record._replace(test_cost=test.cost, test_loss=test.loss, test_f1=test.f1)
        self._history.append(record)
        self._started = time.perf_counter() - seconds

    def finish(self, weights: np.ndarray) -> list[Epoch]:
        """The history, whose last line has the cost."""
        if not self._history:  # L-BFGS began at the optimum
            self.after_epoch(lambda: weights)
        if not self._track_cost:
            self._history[-1] = self._with_cost(self._history[-1], weights)
        return self._history

    def _with_cost(self, record: Epoch, weights: np.ndarray) -> Epoch:
        cost, loss = cost_and_loss(self._batches, weights, self._l2)
        return record._replace(cost=cost, train_loss=loss)


def _warn(message: str, stacklevel: int = 2) -> None:
    warnings.warn(message, OnePassWarning, stacklevel=stacklevel + 1)


def _check_positive(name: str, value: object) -> float:
    number = check_number(name, value, above=0)
    if not 1e-100 <= number <= 1e100:  # so that products of a few such numbers stay in range
        raise InputError(f"{name} must be between 1e-100 and 1e100, but is {value!r}.")
    return number


def _check_gain(value: object, *, limit: float) -> float:
    gain = _check_positive("eta0", value)
    if gain >= limit:
        raise InputError(
            f"eta0 is {gain:g}, so a step would shrink the weights past zero. Keep it below c "
            f"times the number of sentences, {limit:g}."
        )
    return gain


def _check_cost(cost: float, *, idle_cost: float) -> None:
    summary = f"The cost is {cost:.4g}, against {idle_cost:.4g} with all weights zero."
    remedy = "Lower eta0, make more epochs, or use the method batch."
    if not cost < _DIVERGED * idle_cost:
        raise DivergenceError(f"Training diverged. {summary} {remedy}")
    if cost > _POOR * idle_cost:
        _warn(f"{summary} {remedy}", stacklevel=3)


def _training_corpus(corpus: AnyCorpus) -> AnyCorpus:
    if not corpus.starts[-1]:
        raise InputError("There is no token to train on. Give at least one sentence.")
    if not np.diff(corpus.starts).all():
        corpus = corpus[np.diff(corpus.starts) > 0]
    is_named = isinstance(corpus, NamedCorpus)
    if not isinstance(corpus, NamedCorpus) and corpus.columns < 2:
        raise InputError(
            f"{corpus.origin}: a token has one column, but training needs a word and then a label. "
            "In a file, put a token on each line, and tabs or spaces between its columns."
        )
    if not 2 <= (labels := len(corpus.labels)) <= _MOST_LABELS:
        where = "y" if isinstance(corpus, NamedCorpus) else f"{corpus.origin}: the last column"
        raise InputError(
            f"{where} takes {labels} distinct value(s), but a CRF needs from 2 to {_MOST_LABELS} "
            f"labels. {'Check y' if is_named else 'Put the label in the last column'}."
        )
    return corpus


def _templates(templates: PathLike | Iterable[str] | None, columns: int) -> list[Template]:
    if isinstance(templates, str) and "%x[" in templates:
        templates = templates.splitlines()
    if isinstance(templates, str | os.PathLike):
        with open_text(templates) as file:
            return parse_templates(file, columns=columns, source=display_name(templates))
    if templates is None:
        templates = default_templates(columns)
    return parse_templates(templates, columns=columns, source="templates")
