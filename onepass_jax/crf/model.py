"""A fitted CRF: prediction, evaluation, and its file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onepass_jax.core.errors import InputError
from onepass_jax.core.files import PathLike, load_archive, save_archive
from onepass_jax.crf.attributes import ABSENT
from onepass_jax.crf.batches import AnyFeatures, Batches
from onepass_jax.crf.engines import kernels
from onepass_jax.crf.engines.lattice import new_lattice
from onepass_jax.crf.features import Features, families
from onepass_jax.crf.inputs.corpus import index_of, split
from onepass_jax.crf.inputs.dicts import NamedCorpus
from onepass_jax.crf.inputs.sentences import AnyCorpus, Labels, Sentences, to_corpus
from onepass_jax.crf.named_features import NamedFeatures
from onepass_jax.crf.scores import count_chunks, from_counts
from onepass_jax.crf.templates import parse_templates

_KIND, _VERSION = "CRF model", 2


class Evaluation(NamedTuple):
    """A model's results on labelled sentences. Scores are in per cent, as in `chunk_scores`.

    Attributes:
        cost: The sum over the sentences of their loss plus λ|w|²/2.
        loss: The mean over the sentences of -log P(y | x).
        unseen_labels: Labels that training never saw. They count as errors in the scores. Their
            sentences have no probability, and are left out of `cost` and `loss`, which are None
            if no sentence is left.
    """

    cost: float | None
    loss: float | None
    precision: float
    recall: float
    f1: float
    accuracy: float
    unseen_labels: tuple[str, ...]


class Epoch(NamedTuple):
    """The state after an epoch, or an iteration of L-BFGS. Costs and losses: see `Evaluation`.

    `seconds` is the time spent training so far, with the search for a gain, and without feature
    extraction or evaluation. What was not measured is None.
    """

    epoch: int
    seconds: float
    cost: float | None = None
    train_loss: float | None = None
    test_cost: float | None = None
    test_loss: float | None = None
    test_f1: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class CRFModel:
    """A linear-chain conditional random field, as `fit` returns it.

    Its methods take the path of a column file, or a list of sentences whose tokens have the
    training columns. The label column may be left out, except for `evaluate`. A model that was
    trained on dicts of features takes only those.

    Attributes:
        weights: A row for each of `feature_names`, and a column for each of `classes`.
        method: How it was trained.
        l2: The penalty λ = 1/(cn), for n training sentences.
        eta0: The first gain η0, given or found; None if the method used none.
        history: An `Epoch` for each pass, or for each iteration of L-BFGS. It has `epoch`, and
            `seconds` without feature extraction and measuring. The last has `cost` and
            `train_loss`, as all do with `track_cost`. The option `test` adds `test_cost`,
            `test_loss` and `test_f1`.

    Examples:
        >>> from onepass_jax.crf import fit
        >>> model = fit(5 * [[("the", "B-NP"), ("dog", "I-NP"), ("ran", "B-VP")]])
        >>> model.predict([["the", "cat", "ran"]])
        [['B-NP', 'I-NP', 'B-VP']]
    """

    _features: AnyFeatures
    weights: np.ndarray
    method: str
    l2: float
    eta0: float | None
    history: list[Epoch]

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels seen in training, sorted."""
        return self._features.labels

    @property
    def templates(self) -> list[str]:
        """The feature templates, in the syntax of CRF++; none for dicts of features."""
        if isinstance(self._features, NamedFeatures):
            return []
        return [str(template) for template in self._features.templates]

    @property
    def feature_names(self) -> list[str]:
        """A name for each row of `weights`, such as `U02:dog` or the transitions `B after O`."""
        return self._features.names()

    def predict(self, sentences: Sentences) -> list[list[str]]:
        """The most probable labels of each sentence."""
        paths = self._run(kernels.best_labels, sentences)
        return [[self.classes[label] for label in path.tolist()] for path in paths]

    def predict_proba(self, sentences: Sentences) -> list[np.ndarray]:
        """For each sentence, the probability of each label at each token: (tokens, labels)."""
        return self._run(kernels.marginals, sentences)

    def evaluate(self, sentences: Sentences, y: Labels | None = None) -> Evaluation:
        """Cost, loss and chunk scores on sentences whose labels are their last column, or `y`.

        The result has `cost`, `loss` (the mean over sentences), `precision`, `recall`, `f1`,
        `accuracy` and `unseen_labels`. A label that training never saw counts as an error. Its
        sentences have no probability, so `cost` and `loss` leave them out.
        """
        return Judge(self._features, sentences, y).evaluate(self.weights, self.l2)

    def save(self, path: PathLike) -> None:
        """Write the model atomically, as a versioned NumPy archive that holds no pickle.

        It lists the words of the training file.
        """
        features, arrays = self._features, {"weights": self.weights}
        metadata: dict[str, object] = {
            "templates": self.templates,
            "vocabulary": features.vocabulary,
            "labels": features.labels,
            "method": self.method,
            "l2": self.l2,
            "eta0": self.eta0,
            "history": [epoch._asdict() for epoch in self.history],
        }
        if isinstance(features, Features):
            metadata["columns"] = features.columns
            arrays |= {f"attributes_{i}": known for i, known in enumerate(features.attributes)}
        save_archive(path, kind=_KIND, version=_VERSION, metadata=metadata, arrays=arrays)

    @classmethod
    def load(cls, path: PathLike) -> "CRFModel":
        """Read a model that `save` wrote."""
        _, metadata, arrays = load_archive(path, kind=_KIND, newest_version=_VERSION)
        try:
            features = _stored_features(metadata, arrays)
            weights = np.ascontiguousarray(arrays["weights"], np.float64)
            # The kernels check no bounds, so the shapes must agree before they run.
            if weights.shape != features.shape or not np.isfinite(weights).all():
                raise ValueError("its weights do not fit its features")
            history = [Epoch(**epoch) for epoch in metadata["history"]]
            settings = metadata["method"], float(metadata["l2"]), metadata["eta0"]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}). Fit and save it again.") from error
        return cls(features, weights, *settings, history)

    def __repr__(self) -> str:
        return (
            f"CRFModel(method={self.method!r}, classes={len(self.classes)}, "
            f"weights={self.weights.size})"
        )

    def _run(self, kernel: Callable[..., np.ndarray], sentences: Sentences) -> list[np.ndarray]:
        """For each sentence, what the kernel gives for its tokens."""
        features, width = self._features, len(self.classes)
        corpus = to_corpus(sentences, None, named=isinstance(features, NamedFeatures))
        if not corpus.starts[-1]:
            return [np.empty((0, width))] * len(corpus)
        if isinstance(features, Features) and not isinstance(corpus, NamedCorpus):
            _check_unlabelled(corpus.origin, corpus.columns, features.columns)
        return [
            result
            for _, chains in Batches(features, corpus)
            for result in split(
                kernel(new_lattice(chains, width), chains, self.weights), chains.starts
            )
        ]


def _check_unlabelled(origin: str, found: int, columns: int) -> None:
    if found not in (columns, columns + 1):
        raise InputError(
            f"{origin}: a token has {found} column(s), but the model reads {columns}, or "
            f"{columns + 1} with a label. Give the columns of the training data, and wrap a single "
            "sentence in a list."
        )


def cost_and_loss(
    batches: Batches, weights: np.ndarray, l2: float
) -> tuple[float | None, float | None]:
    """As in `Evaluation`."""
    total, count = 0.0, 0
    for _, chains in batches:
        unseen_so_far = np.concatenate([[0], np.cumsum(chains.labels == ABSENT)])[chains.starts]
        known = np.flatnonzero((np.diff(unseen_so_far) == 0) & (np.diff(chains.starts) > 0))
        losses = kernels.losses(new_lattice(chains, weights.shape[1]), chains, known, weights)
        total, count = total + float(losses.sum()), count + len(known)
    if not count:
        return None, None
    return total + count * l2 / 2 * float(np.vdot(weights, weights)), total / count


class Judge:
    """Labelled sentences with their features, on which to evaluate any weights."""

    def __init__(self, features: AnyFeatures, sentences: Sentences, y: Labels | None) -> None:
        corpus = to_corpus(sentences, y, named=isinstance(features, NamedFeatures))
        check_labelled(corpus, features.columns if isinstance(features, Features) else 0)
        self._batches, known = Batches(features, corpus), set(features.labels)
        self._unseen = tuple(label for label in corpus.labels if label not in known)
        self._tags = features.labels + self._unseen

    def evaluate(self, weights: np.ndarray, l2: float) -> Evaluation:
        counts = []
        for batch, chains in self._batches:
            path = kernels.best_labels(new_lattice(chains, weights.shape[1]), chains, weights)
            true = batch.label_indices(index_of(self._tags), ABSENT)
            counts.append(count_chunks(self._tags, true, path, chains.starts))
        scores = from_counts(np.sum(counts, axis=0))
        return Evaluation(*cost_and_loss(self._batches, weights, l2), *scores, self._unseen)


def check_labelled(corpus: AnyCorpus, columns: int) -> None:
    """Check that there are tokens with labels; and so many columns, if they have columns."""
    if not corpus.starts[-1]:
        raise InputError("There is no token to evaluate on. Give at least one sentence.")
    if isinstance(corpus, NamedCorpus):
        if not corpus.labels:
            raise InputError("Dicts of features hold no labels. Give y too; as test, give (X, y).")
    elif corpus.columns != columns + 1:
        raise InputError(
            f"{corpus.origin}: a token has {corpus.columns} column(s), but the training data has "
            f"{columns + 1}. Give the same columns, with the label last."
        )


def _stored_features(metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> AnyFeatures:
    vocabulary, labels = metadata["vocabulary"], metadata["labels"]
    if not labels or not all(isinstance(word, str) for word in vocabulary + labels):
        raise ValueError("its labels or words are not text")
    if "columns" not in metadata:
        return NamedFeatures(vocabulary, tuple(labels))
    columns = metadata["columns"]
    templates = parse_templates(metadata["templates"], columns=columns, source="its templates")
    attributes = []
    for i, (template, *_) in enumerate(families(templates)):
        attributes.append(known := arrays[f"attributes_{i}"].astype(np.int32, casting="equiv"))
        if known.shape[1:] != (len(template.macros),) or (known >= len(vocabulary)).any():
            raise ValueError("its attributes do not fit its templates")
    return Features(templates, columns, vocabulary, attributes, tuple(labels))
