"""`fit` as scikit-learn estimators, for pipelines, searches and cross-validation."""

import numbers
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from onepass_jax import crf
from onepass_jax.core.errors import check_choice
from onepass_jax.core.losses import LOSSES
from onepass_jax.crf.inputs.sentences import Labels, Sentences
from onepass_jax.linear import fit
from onepass_jax.linear.inputs import frames
from onepass_jax.linear.inputs.arrays import Features
from onepass_jax.linear.inputs.labels import check_classes
from onepass_jax.linear.settings import MethodName

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(
        'onepass_jax.sklearn needs scikit-learn 1.6 or later. In a clone: pip install ".[sklearn]"'
    ) from error

__all__ = ["OnePassCRF", "OnePassClassifier", "OnePassRegressor"]


def _seed(random_state: int | np.random.RandomState | None) -> int:
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _can_resume(estimator: "_OnePass") -> bool:
    return estimator.method != "batch"


def _gives_probabilities(estimator: "_OnePass") -> bool:
    return any(loss.is_logistic and name == estimator.loss for name, loss in LOSSES.items())


class _OnePass(BaseEstimator):
    def __init__(
        self,
        *,
        loss: str = "log",
        l2: float | Sequence[float] | None = None,
        method: MethodName = "auto",
        epochs: int | None = None,
        fit_intercept: bool = True,
        shuffle: bool = True,
        eta0: float | None = None,
        random_state: int | np.random.RandomState | None = 0,
        half_life: float | None = None,
    ) -> None:
        self.loss = loss
        self.l2 = l2
        self.method = method
        self.epochs = epochs
        self.fit_intercept = fit_intercept
        self.shuffle = shuffle
        self.eta0 = eta0
        self.random_state = random_state
        self.half_life = half_life

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        loss = LOSSES.get(self.loss) if isinstance(self.loss, str) else None  # `fit` refuses others
        if loss is not None and loss.bad_targets(np.array([-1.0]))[0].all():
            tags.target_tags.positive_only = True
        return tags

    def _checked(self, X: Features, y: ArrayLike, *, reset: bool) -> tuple[Features, np.ndarray]:
        classifies = is_classifier(self)
        losses = [name for name, loss in LOSSES.items() if loss.classifies == classifies]
        check_choice("loss", self.loss, losses)
        if frames.needs_schema(X, None if reset else self.model_.schema):
            X, y = validate_data(self, X, y, reset=reset, skip_check_array=True)
            y = column_or_1d(y, warn=True)
        else:
            options = {"accept_sparse": "csr", "y_numeric": not classifies}
            X, y = validate_data(self, X, y, reset=reset, **options)
        if classifies:
            check_classification_targets(y)
        return X, np.asarray(y)

    def _start(self, X: Features, y: ArrayLike, **overrides: object) -> Self:
        X, y = self._checked(X, y, reset=True)
        options = self.get_params() | overrides
        options["frequency_weights"] = True  # to scikit-learn, a weight of 2 is a row twice over
        self.model_ = fit(X, y, seed=_seed(options.pop("random_state")), **options)
        return self

    def _go_on(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
        classes: ArrayLike | None = None,
    ) -> Self:
        if not hasattr(self, "model_"):
            if sample_weight is not None and not np.asarray(sample_weight).any():
                return self
            return self._start(
                X, y, sample_weight=sample_weight, offset=offset, classes=classes, epochs=1
            )
        X, y = self._checked(X, y, reset=False)
        self.model_.partial_fit(X, y, sample_weight=sample_weight, offset=offset)
        return self

    def _rows(self, X: Features) -> Features:
        check_is_fitted(self)
        as_it_is = frames.needs_schema(X, self.model_.schema)
        return validate_data(self, X, reset=False, accept_sparse="csr", skip_check_array=as_it_is)

    def fit(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Learn afresh. A model that is given an `offset` needs one to predict, too."""
        return self._start(X, y, sample_weight=sample_weight, offset=offset)

    def predict(self, X: Features, *, offset: ArrayLike | None = None) -> np.ndarray:
        """A label, or the mean of y, for each row."""
        X = self._rows(X)
        return self.model_.predict(X, offset=offset)


class OnePassClassifier(ClassifierMixin, _OnePass):
    """A linear classifier. The parameters are those of `fit`, with `random_state` for `seed`.

    `fit`, `partial_fit` and the predictions take `offset=`. It passes `check_estimator`, as does
    the regressor. With "sgd" or "asgd" the two checks of `sample_weight` against repeated rows
    fail, because SGD takes two steps on a repeated row and one longer step on a weighted row.

    Attributes:
        model_: The fitted `LinearModel`. If `l2` is a list, `model_.l2` is the value that won.

    Examples:
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> OnePassClassifier(l2=0.1).fit(X, y).score(X, y)
        1.0
    """

    @property
    def classes_(self) -> np.ndarray | None:
        return self.model_.classes

    @property
    def coef_(self) -> np.ndarray:
        return np.atleast_2d(self.model_.coef)

    @property
    def intercept_(self) -> np.ndarray:
        return np.atleast_1d(self.model_.intercept)

    @available_if(_can_resume)
    def partial_fit(
        self,
        X: Features,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Make one pass over more rows. Name the `classes` if the first call lacks some."""
        check_classes(classes)
        named_again = classes is not None and hasattr(self, "model_")
        if named_again and not np.array_equal(
            np.unique(np.asarray(classes)), np.asarray(self.classes_)
        ):
            raise ValueError(f"classes must stay {self.classes_}. To change them, call fit.")
        return self._go_on(X, y, sample_weight, offset, classes)

    def decision_function(self, X: Features, *, offset: ArrayLike | None = None) -> np.ndarray:
        """The scores: one a row, or one for each of more than two classes."""
        X = self._rows(X)
        return self.model_.decision_function(X, offset=offset)

    @available_if(_gives_probabilities)
    def predict_proba(self, X: Features, *, offset: ArrayLike | None = None) -> np.ndarray:
        """The probability of each of `classes_`."""
        X = self._rows(X)
        return self.model_.predict_proba(X, offset=offset)


class OnePassRegressor(RegressorMixin, _OnePass):
    """Regression with any loss for numbers. Parameters and attributes: see `OnePassClassifier`.

    Examples:
        >>> OnePassRegressor(l2=0).fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]).coef_.round(1)
        array([2.])
    """

    def __init__(
        self,
        *,
        loss: str = "squared",
        l2: float | Sequence[float] | None = None,
        method: MethodName = "auto",
        epochs: int | None = None,
        fit_intercept: bool = True,
        shuffle: bool = True,
        eta0: float | None = None,
        random_state: int | np.random.RandomState | None = 0,
        half_life: float | None = None,
        variance_power: float | None = None,
        huber_delta: float | None = None,
    ) -> None:
        self.variance_power = variance_power
        self.huber_delta = huber_delta
        super().__init__(
            loss=loss,
            l2=l2,
            method=method,
            epochs=epochs,
            fit_intercept=fit_intercept,
            shuffle=shuffle,
            eta0=eta0,
            random_state=random_state,
            half_life=half_life,
        )

    @property
    def coef_(self) -> np.ndarray:
        return self.model_.coef

    @property
    def intercept_(self) -> float:
        return float(self.model_.intercept)

    @available_if(_can_resume)
    def partial_fit(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Make one pass over more rows."""
        return self._go_on(X, y, sample_weight, offset)


class OnePassCRF(BaseEstimator):
    """`op.crf.fit` in the manner of sklearn-crfsuite: X has a dict of features for each token.

    The parameters are those of `op.crf.fit`; but every feature is kept, as CRFsuite does by
    default. Every feature gets a weight for every label, and every pair of labels a transition, as
    with CRFsuite's `all_possible_states` and `all_possible_transitions`. Its `c2` is 1/(2c), and
    there is no `c1`. `predict_marginals` gives a dict of probabilities for each token.

    Attributes:
        model_: The `CRFModel`, with the weights and their names.
        classes_: The sorted labels.

    Examples:
        >>> X = 5 * [[{"word": "the", "length": 3}, {"word": "dog", "is_last": True}]]
        >>> tagger = OnePassCRF().fit(X, 5 * [["DT", "NN"]])
        >>> tagger.predict([[{"word": "the"}, {"word": "dog"}]])
        [['DT', 'NN']]
    """

    def __init__(
        self,
        *,
        c: float = 1.0,
        method: str = "auto",
        epochs: int | None = None,
        min_count: int = 1,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.c = c
        self.method = method
        self.epochs = epochs
        self.min_count = min_count
        self.random_state = random_state

    def fit(self, X: Sentences, y: Labels) -> Self:
        """Train on sentences, and a list of labels for each."""
        options = self.get_params()
        self.model_ = crf.fit(X, y, seed=_seed(options.pop("random_state")), **options)
        self.classes_ = list(self.model_.classes)
        return self

    def predict(self, X: Sentences) -> list[list[str]]:
        """The most probable labels of each sentence."""
        check_is_fitted(self)
        return self.model_.predict(X)

    def predict_marginals(self, X: Sentences) -> list[list[dict[str, float]]]:
        """For each token of each sentence, the probability of each label."""
        check_is_fitted(self)
        sentences = (shares.tolist() for shares in self.model_.predict_proba(X))
        return [[dict(zip(self.classes_, row, strict=True)) for row in rows] for rows in sentences]

    def score(self, X: Sentences, y: Labels) -> float:
        """The share of the tokens that get their label."""
        check_is_fitted(self)
        return self.model_.evaluate(X, y).accuracy / 100
