"""`fit` as scikit-learn estimators, for pipelines, searches and cross-validation."""

import numbers
from typing import Any, Self

import numpy as np

from onepass_jax.core.errors import check_choice
from onepass_jax.core.losses import LOSSES
from onepass_jax.linear import fit

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
    from sklearn.utils import check_random_state
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'onepass_jax.sklearn needs scikit-learn 1.6 or later: pip install "onepass-jax[sklearn]"'
    ) from error

__all__ = ["OnePassClassifier", "OnePassRegressor"]


def _can_resume(estimator: Any) -> bool:
    return estimator.method != "batch"


class _OnePass(BaseEstimator):
    def __init__(
        self,
        *,
        loss: str = "log",
        l2: float = 1e-4,
        method: str = "auto",
        epochs: int = 1,
        fit_intercept: bool = True,
        shuffle: bool = True,
        eta0: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.loss = loss
        self.l2 = l2
        self.method = method
        self.epochs = epochs
        self.fit_intercept = fit_intercept
        self.shuffle = shuffle
        self.eta0 = eta0
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        if self.loss == "poisson":
            tags.target_tags.positive_only = True
        return tags

    def _checked(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, Any]:
        classifies = is_classifier(self)
        losses = [name for name, loss in LOSSES.items() if loss.classifies == classifies]
        check_choice("loss", self.loss, losses)
        X, y = validate_data(self, X, y, reset=reset, accept_sparse="csr", y_numeric=not classifies)
        if classifies:
            check_classification_targets(y)
        return X, y

    def _start(self, X: Any, y: Any, **overrides: Any) -> Self:
        X, y = self._checked(X, y, reset=True)
        options = self.get_params() | overrides
        seed = options.pop("random_state")
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        self.model_ = fit(X, y, seed=int(seed), **options)
        return self

    def _go_on(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        if not hasattr(self, "model_"):
            return self._start(X, y, sample_weight=sample_weight, classes=classes, epochs=1)
        self.model_.partial_fit(*self._checked(X, y, reset=False), sample_weight=sample_weight)
        return self

    def _rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, accept_sparse="csr")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn afresh."""
        return self._start(X, y, sample_weight=sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """A label, or the mean of y, for each row."""
        X = self._rows(X)
        return self.model_.predict(X)


class OnePassClassifier(ClassifierMixin, _OnePass):
    """A linear classifier. The parameters are those of `fit`, with `random_state` for `seed`.

    Attributes:
        model_: The fitted `LinearModel`.

    Examples:
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> OnePassClassifier(l2=0.1).fit(X, y).score(X, y)
        1.0
    """

    @property
    def classes_(self) -> Any:
        return self.model_.classes

    @property
    def coef_(self) -> np.ndarray:
        return np.atleast_2d(self.model_.coef)

    @property
    def intercept_(self) -> np.ndarray:
        return np.atleast_1d(self.model_.intercept)

    @available_if(_can_resume)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Make one pass over more rows. Name the `classes` if the first call lacks some."""
        named_again = classes is not None and hasattr(self, "model_")
        if named_again and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes must stay {self.classes_}. To change them, call fit.")
        return self._go_on(X, y, sample_weight, classes)

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores: one a row, or one for each of more than two classes."""
        X = self._rows(X)
        return self.model_.decision_function(X)

    @available_if(lambda self: self.loss == "log")
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`."""
        X = self._rows(X)
        return self.model_.predict_proba(X)


class OnePassRegressor(RegressorMixin, _OnePass):
    """Least squares or Poisson regression. Parameters and attributes: see `OnePassClassifier`.

    Examples:
        >>> OnePassRegressor(l2=0).fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]).coef_.round(1)
        array([2.])
    """

    def __init__(
        self,
        *,
        loss: str = "squared",
        l2: float = 1e-4,
        method: str = "auto",
        epochs: int = 1,
        fit_intercept: bool = True,
        shuffle: bool = True,
        eta0: float | None = None,
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            loss=loss,
            l2=l2,
            method=method,
            epochs=epochs,
            fit_intercept=fit_intercept,
            shuffle=shuffle,
            eta0=eta0,
            random_state=random_state,
        )

    @property
    def coef_(self) -> np.ndarray:
        return self.model_.coef

    @property
    def intercept_(self) -> float:
        return self.model_.intercept

    @available_if(_can_resume)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Make one pass over more rows."""
        return self._go_on(X, y, sample_weight)
