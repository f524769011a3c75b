"""A fitted linear model."""

import dataclasses
import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # loads scipy.special on first use
from numpy.typing import ArrayLike

from onepass_jax.core.errors import InputError, OnePassWarning, check_level
from onepass_jax.core.files import PathLike
from onepass_jax.core.losses import Proportion
from onepass_jax.data.frames import is_frame
from onepass_jax.data.schema import Schema
from onepass_jax.data.streams import Dataset
from onepass_jax.linear import evaluation, storage, summary
from onepass_jax.linear.choosing.contest import Entry
from onepass_jax.linear.common.learner import Outcome
from onepass_jax.linear.common.losses import softmax
from onepass_jax.linear.common.rows import Rows, padded
from onepass_jax.linear.common.serialiser import Stored
from onepass_jax.linear.evaluation import Evaluation
from onepass_jax.linear.inputs import buffering, files, frames, labels
from onepass_jax.linear.inputs.arrays import as_matrix, as_offset, check_width
from onepass_jax.linear.inputs.series import check_indexes
from onepass_jax.linear.inputs.side import Side
from onepass_jax.linear.inputs.sources import Data
from onepass_jax.linear.intervals import parameters
from onepass_jax.linear.intervals.covariance import Intervals
from onepass_jax.linear.settings import Settings
from onepass_jax.linear.summary import CoefficientTable, Columns
from onepass_jax.linear.training.epochs import Epoch, Recorder
from onepass_jax.linear.training.trainer import NoWeightError, Trainer


class Candidate(NamedTuple):
    """One of several values of `l2`, with its model after the first pass."""

    l2: float
    estimated_test_loss: float
    model: "LinearModel"


@dataclasses.dataclass(repr=False, eq=False)
class LinearModel:
    """What `fit` returns: scores z = x·coef + intercept, and how they were learned.

    If it was fitted with an `offset`, that is part of z, and every method that takes rows needs
    theirs. `offset=0` gives what is predicted without one, such as a rate. Where training named
    columns for the offset, weights or groups, those of a later file or frame are found by name.

    A frame's columns are matched by name. In a sparse matrix, features that only the model or only
    the rows have count as zero. A dense array of another width is refused.

    Attributes:
        classes: The sorted labels, or None for regression. Of two, the second is positive.
        feature_names: The names of the columns, if they had any.
        examples: The number of rows learned from, each counted once however many epochs.
        history: An `Epoch` for each pass, or for each iteration of a batch solver. It has
            `epoch`, `seconds` (of training alone, so far) and `progressive_loss`. The option
            `track_cost` adds `cost`, and `test` adds `test_loss` and `test_error`.
        test_scores: What `evaluate` gave on the `test` of `fit`. They are not saved.
        candidates: If `fit` was given a list of `l2`, a `Candidate` for each value, in rising
            order. They are not saved, and `partial_fit` drops them and goes on with the winner.
            With "auto", up to 1,024 weights and a loss other than the hinges, the values share one
            pass, and the estimates are leave-one-out, by a Newton step for each row. Only the
            winner is then audited; the others are rougher, above all if the classes are nearly
            separable. Otherwise each value is fitted side by side and scored on the rows that
            came next, which errs a little high. Both ways suppose independent rows, so repeated or
            clustered rows favour too small a value. A list does not go with `intervals`,
            `half_life`, `checkpoint` or "batch".

    Examples:
        >>> from onepass_jax import fit
        >>> model = fit([[0], [1], [2]], [1, 3, 5], loss="squared", l2=0, method="batch")
        >>> model.predict([[3.0]]).round(6)
        array([7.])
    """

    _settings: Settings
    _outcome: Outcome
    _state: Stored | None  # the trainer's, if the model can go on learning
    classes: np.ndarray | None
    feature_names: list[str] | None
    examples: int
    history: list[Epoch]
    _schema: Schema | None = None  # if it was fitted to a file, or to a frame with text
    _intervals: Intervals | None = None
    _progressive: tuple[float, float] | None = None  # that loss, and the mass of its rows
    test_scores: Evaluation | None = None
    candidates: list[Candidate] = dataclasses.field(default_factory=list)

    @property
    def schema(self) -> Schema:
        """How a table is read for this model. Printed, it says what training read.

        Every method that takes `X` also takes a path, a `Stream` or a frame, and reads it so. An
        array is taken as it is: it must hold the features, scaled if the training file was.
        """
        width = self.coef.shape[-1]
        return self._schema or files.plain_schema(width, self.feature_names, self.classes)

    @property
    def coef(self) -> np.ndarray:
        """Shape (features,), or (classes, features) for more than two classes."""
        W = self._outcome.theta[1:]
        return W[:, 0] if W.shape[1] == 1 else W.T

    @property
    def intercept(self) -> float | np.ndarray:
        """A float, or shape (classes,) for more than two classes."""
        intercepts = self._outcome.theta[0]
        return float(intercepts[0]) if len(intercepts) == 1 else intercepts

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the options that it learns by, as given or found, with `has_offset`."""
        return dataclasses.asdict(self._settings)

    @property
    def resumable(self) -> bool:
        """Whether it holds what `partial_fit` needs."""
        return self._state is not None

    @property
    def loss(self) -> str:
        return self._settings.loss

    @property
    def l2(self) -> float | None:
        """The λ of the penalty, or None for the default one, which has a λ for each column.

        The default is a normal prior on each weight, under which the score has a standard
        deviation of 2.5 for one unit of the column. The units come from the first 1,000 rows, or
        from a later column's first entry, so rescaling a table's column changes no prediction.

        - A number's unit is its standard deviation, less its outliers, and at most 3.2 times what
          the other numbers leave unexplained, so that a year and its square are told apart.
        - An indicator, or any column that is mostly 0, has a typical entry as its unit. For
          "squared", "huber" and "gamma" it has its standard deviation, which absorbs a large
          factor exactly.
        - Text, which is rows with many rare columns or of very unlike lengths, has a typical row
          as one shared unit. So have numbers that outnumber the rows.

        For "squared" and "huber" the score is counted in standard deviations of y, and the prior is
        weighed against the noise that the fit leaves. A common column's prior gives way to a large
        weight, as Student's does. Shrunken levels would bias a column that goes with them, so
        common columns are corrected to where the levels do not pull on them. With few rows to a
        level, a classifier's unpenalised slope is itself too large, and this one lies between it
        and the truth.

        The penalty fades as 1/n. Here n counts rows, whatever the unit of `sample_weight`; but it
        counts repeats with `frequency_weights` and in the scikit-learn estimators, and trials for
        "proportion".
        """
        return None if self._settings.default_penalty else self._settings.l2

    @property
    def huber_delta(self) -> float | None:
        """The δ of the Huber loss, as given or found."""
        return self._settings.huber_delta

    @property
    def method(self) -> str:
        return self._settings.method

    @property
    def rule(self) -> str:
        """What ran: the method, the rule that `"auto"` chose, or the batch solver.

        "auto" chooses by the first 1,000 rows and by the number of weights, which is features + 1,
        times the classes if they are more than two. A stream that grows too wide changes rule.

        - "block-newton", for up to 1,025 weights, is `op.linear.proximal_newton`. It holds up to
          2,000 rows, which it revisits, and up to 5,000 for `gap`. Near 1,000 weights it costs as
          much as a batch solver, and on a few thousand rows "batch" is faster.
        - "gram-newton" is the same with far longer blocks, on a sparse matrix of the features that
          meet in a row. It is for up to 4,097 weights; or for up to 2²⁰, if a row has at most 160
          entries, and at most 8 in columns that under 1% of the rows have. (With K > 2 classes an
          entry counts K times.) Least squares sums the matrix, and solves it exactly by conjugate
          gradients. Other losses hold the hardest rows: about 8 for each weight, from 65,536 rows
          up to 4 million entries, or 4 for each weight if the rows are dense. As many again wait
          in the next block, so a smaller table is held whole. Two large factors that cross freely
          add an entry for each pair of levels that occurs, and intervals keep two more such
          matrices. Rows that are sorted by level and not shuffled begin under "block-newton".
        - "implicit-kalman" is `op.linear.implicit_kalman`, with the 31 to 255 most used features
          in its dense block. It takes all other rows, and any fit whose sparse matrix passes 2²⁵
          entries. It gives no intervals and no `gap`. Its prior has a floor, because a wider one
          fits the first rows so hard that one pass cannot undo it. So with a tiny λ its answer is
          that of a larger one.

        The two Newton rules take a column's size from its typical entries, so that a cell of 10¹²
        sets no ridge. They and "batch" rotate nearly collinear columns onto their principal axes,
        such as the powers of a year, which leaves the answer as it is. Those columns are looked
        for in the first 1,000 rows, among the 200 most correlated. A placeholder such as 999999999
        is data, and flattens its column's slope as it does in any solver.

        Each later epoch adds up the exact gradient, and takes one step of Newton's method or, past
        1,025 weights, of preconditioned L-BFGS. It holds 1,000 rows to choose the step's length.
        """
        return self._outcome.rule

    @property
    def gap(self) -> float | None:
        """How far the training cost is above the optimum's, as a fraction, by the fit's own audit.

        Both costs are taken less that of perfect predictions, so for counts they are deviances. It
        is 0 for "batch". It is None where the fit cannot tell: for SGD, for the implicit Kalman
        rule, for "newton" except on least squares, and for a model stored without an audit.

        The audit keeps a sample of the rows whose loss was replaced by a quadratic: 5,000, or down
        to 1,000 past 100 columns, with more chance for rows of high leverage. The sample estimates
        what the quadratics miss of the gradient, and Newton's method corrects the answer as far as
        that estimate stands above its own noise. The noise, and any step left untaken, give the
        gap, which is usually right within a few times. After more epochs it is what the last step
        promised.

        A fit makes more passes, or warns if it cannot, when the gap is over 0.5% or, with
        intervals, half a standard error. It does so too when the fit is all but perfect, with under
        1% of the cost of an intercept alone, and when runs of 250 rows explain over 5% of the
        target's variance, unless the gap is under 0.01%.

        Examples:
            >>> from onepass_jax import fit
            >>> x, noise = np.random.default_rng(0).logistic(size=(2, 20_000))
            >>> fit(x[:, None], x > noise).gap < 1e-4
            True
        """
        return self._outcome.gap

    @property
    def passes(self) -> int:
        """The number of passes, those of `partial_fit` included; or a batch solver's iterations.

        Examples:
            >>> from onepass_jax import fit
            >>> fit([[0], [1], [2]], [1, 3, 4], loss="squared").passes
            1
        """
        return len(self.history)

    @property
    def eta0(self) -> float | None:
        """The first gain of `"sgd"` or `"asgd"`, as given or found."""
        return self._outcome.eta0

    @property
    def progressive_loss(self) -> float | None:
        """The mean loss on each row just before first learning from it, in `partial_fit` too.

        It estimates the test loss without a test set, a little high, as the model was still
        improving. For `"asgd"` it is that of the iterate, not of its average. With
        `half_life` it fades as the rows do, and the half-life that makes it least is a good one.
        """
        return self._progressive[0] if self._progressive else self.history[0].progressive_loss

    def _count_progress(self, loss: float | None, trainer: Trainer, *, restarts: bool) -> None:
        """Take in a pass over new rows. If it `restarts`, its loss is of the earlier rows too."""
        if loss is None:
            return
        # An older file has no mass, so its rows are taken to weigh as these do.
        earlier = (self.examples - trainer.pass_rows) * trainer.pass_mass / trainer.pass_rows
        old, mass = self._progressive or (self.progressive_loss or 0.0, earlier)
        mass = mass * trainer.kept_share + trainer.pass_mass
        self._progressive = (
            loss if restarts else old + (loss - old) * trainer.pass_mass / mass,
            mass,
        )

    @property
    def stderr(self) -> np.ndarray | None:
        """The coefficients' standard errors, then the intercept's; None without intervals.

        With `intervals_for` it has those columns, in that order. With more than two classes it has
        a row for each. It is NaN for the columns in `aliased`, and infinite where the rows settle
        no value: for a category with one class only or no count above 0, and for columns that agree
        to 5 digits but differ in a way that the fit rests on.

        H and G belong at the final estimate. Each block of 4,096 rows is summed at the estimate of
        its time, except for the 2,000 rows whose scores are least certain, which wait for the end.
        A sample of some 32,000 rows then moves the sums to the final estimate. If that may leave a
        width 1.5% off, an array or a file is read once more; but not with `shuffle=False`, where
        parts must give what the whole does. Of several epochs the last is used.

        The small-sample factors are fixest's. For n rows and k weights, `intervals_for`
        multiplies the variance by n/(n − k), and K groups by K/(K − 1) · (n − 1)/(n − k). A
        row that is alone in its level counts in none of n, k and K, and a level that lies within
        one group does not count in k.

        With two columns of groups, G is the sum by the first plus that by the second, less that by
        their pairs, and K is the smaller count. A variance that comes out negative is replaced by
        the larger one-way variance. Each group, or pair, takes the memory of one gradient.
        """
        return None if self._intervals is None else self._by_class(self._intervals.stderr)

    @property
    def aliased(self) -> list[str]:
        """The columns that a fit with intervals left out, as combinations of earlier ones.

        Their coefficients are 0, and the others are those of a fit without them, as in R. With `l2`
        above 0, only constant columns are left out.
        """
        names = parameters.column_names(self.feature_names, len(self._outcome.theta) - 1)
        return [names[j] for j in self._intervals.aliased] if self._intervals else []

    def _by_class(self, values: np.ndarray) -> np.ndarray:
        outputs = self._outcome.theta.shape[1]
        return values if outputs == 1 else values.reshape(outputs, -1, *values.shape[1:])

    @property
    def covariance(self) -> np.ndarray | None:
        """H⁻¹GH⁻¹/n, in the order of `stderr.ravel()`; None without intervals.

        Softmax settles only the differences between classes, so each coefficient is measured from
        its mean over the classes. For the contrast with a base class that statsmodels' `MNLogit`
        prints, subtract that class.

        Examples:
            >>> from onepass_jax import fit
            >>> x, noise = np.random.default_rng(0).normal(size=(2, 3000))
            >>> model = fit(x[:, None], np.digitize(x + noise, [-1, 1]), intervals="plug-in")
            >>> contrast = np.array([[-1, 0], [0, 0], [1, 0]]).ravel()  # third class less first
            >>> round(float(np.sqrt(contrast @ model.covariance @ contrast)), 1)
            0.1
        """
        return None if self._intervals is None else self._intervals.covariance

    @property
    def effective_examples(self) -> np.ndarray | None:
        """For each entry of `stderr`, how many independent rows would make it as small.

        Without `groups` that is the number of rows.
        """
        found = self._intervals
        return None if found is None else self._by_class(found.effective_examples)

    def _inference(self) -> tuple[Intervals, np.ndarray]:
        if self._intervals is None:
            raise InputError('This model has no intervals. Fit it with intervals="plug-in".')
        return self._intervals, self._outcome.theta[self._intervals.columns].T.ravel()

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """The bounds estimate ± z·stderr: a pair for each entry of `stderr`.

        With K groups, z is a quantile of Student's t with K − 1 degrees of freedom.

        Examples:
            >>> from onepass_jax import fit
            >>> x, noise = np.random.default_rng(0).normal(size=(2, 10_000))
            >>> model = fit(x[:, None], 2 * x + noise, loss="squared", l2=0, intervals="plug-in")
            >>> model.conf_int(0.95).round(2)
            array([[ 1.97,  2.01],
                   [-0.02,  0.02]])
        """
        found, estimates = self._inference()
        return self._by_class(found.bounds(estimates, level))

    def estimates(self, level: float = 0.95) -> Columns:
        """The summary's columns by heading, as lists with an entry for each parameter."""
        theta, found, intercept = self._outcome.theta, self._intervals, self._settings.fit_intercept
        shown = found.columns if found else parameters.every_column(len(theta) - 1, intercept)
        every_name = parameters.column_names(self.feature_names, len(theta) - 1)
        names, estimates = [every_name[j] for j in shown], theta[shown].T.ravel()
        columns = {"name": names * theta.shape[1], "coef": estimates.tolist()}
        if self.classes is not None and theta.shape[1] > 1:
            columns = {"class": self.classes.repeat(len(names)).tolist()} | columns
        if self._intervals is None:
            return columns
        return columns | summary.interval_columns(self._intervals, estimates, level)

    @property
    def notes(self) -> list[str]:
        """What the summary says below its table, such as reasons to doubt an interval."""
        return self._intervals.doubts if self._intervals else []

    def summary(self, level: float = 0.95) -> CoefficientTable:
        """A table of the estimates; with intervals, also their standard errors and tests.

        Its `to_frame()` gives a pandas frame.
        """
        found, level = self._intervals, check_level(level)
        title = "Estimates" if found is None else "Plug-in intervals"
        penalty = "default penalty" if self.l2 is None else f"l2 = {self.l2:g}"
        title += f": {self.loss} loss, {penalty}, {self.examples:,} rows"
        if found is not None and found.groups is not None:
            second = f" and {found.second_groups:,}" if found.second_groups else ""
            title += f" in {found.groups:,}{second} groups"
        if self.schema.scale:
            title += f", features scaled ({self.schema.scale})"
        return summary.table(title, self.estimates(level), level, found)

    def _take_candidates(self, entries: list[Entry]) -> None:
        for learner, outcome, test_loss in entries:
            outcome = outcome._replace(theta=padded(outcome.theta, len(self._outcome.theta)))
            line = Epoch(1, self.history[0].seconds, outcome.progressive_loss, None, None, None)
            known = self.classes, self.feature_names, self.examples, [line], self._schema
            model = LinearModel(learner.settings, outcome, None, *known)
            self.candidates.append(Candidate(learner.settings.l2, test_loss, model))

    def _warn(self) -> None:
        for message in (*self._outcome.warnings, *self.notes):
            warnings.warn(message, OnePassWarning, stacklevel=3)

    def __repr__(self) -> str:
        l2 = None if self.l2 is None else f"{self.l2:g}"
        facts = f"loss={self.loss!r}, l2={l2}, rule={self.rule!r}, examples={self.examples}"
        if self.schema.target is not None:
            facts = f"target={self.schema.target!r}, {facts}"
        if self.passes > 1:
            facts += f", passes={self.passes}"
        if self.progressive_loss is not None:
            facts += f", progressive_loss={self.progressive_loss:.5g}"
        return f"LinearModel({facts}, features={self.coef.shape[-1]})"

    def _scores(self, X: Data, offset: ArrayLike | None) -> np.ndarray:
        has_columns = files.is_file(X) or is_frame(X)
        offset = self.schema.side.get("offset") if offset is None and has_columns else offset
        labels.check_offset(offset is not None, self._settings)
        if isinstance(offset, str) and has_columns:
            if is_frame(X) and not X.shape[0]:
                return self._products(X)
            chunks = files.to_predict(X, self.schema, offset)
            return np.concatenate([self._scores(x.X, x.side["offset"]) for x in chunks])
        check_indexes(X=X, offset=offset)
        z = self._products(X)
        return z if offset is None else z + as_offset(offset, len(z))[:, None]

    def _products(self, X: Data) -> np.ndarray:
        if files.is_file(X):
            chunks = files.to_predict(X, self.schema, None)
            return np.concatenate([self._products(chunk.X) for chunk in chunks])
        if frames.needs_schema(X, self.schema):
            X = frames.features(X, self.schema)
        X = as_matrix(X, self.feature_names)
        check_width(X, self.coef.shape[-1])
        unused = np.empty(X.shape[0])
        rows = Rows(X, np.arange(X.shape[0]), unused, unused)
        return evaluation.checked_scores(rows, self._outcome.theta)

    def decision_function(self, X: Data, *, offset: ArrayLike | None = None) -> np.ndarray:
        """The scores: shape (rows,), or (rows, classes) for more than two classes."""
        z = self._scores(X, offset)
        return z[:, 0] if z.shape[1] == 1 else z

    def predict(self, X: Data, *, offset: ArrayLike | None = None) -> np.ndarray:
        """A label for each row, or the mean of y, such as exp(z) for Poisson."""
        z = self._scores(X, offset)
        if self.classes is not None:
            return self.classes[evaluation.class_indices(z)]
        return self._settings.scalar_loss.mean(z[:, 0])

    def predict_proba(self, X: Data, *, offset: ArrayLike | None = None) -> np.ndarray:
        """The probability of each of `classes`: shape (rows, classes)."""
        loss = self._settings.scalar_loss
        if not (loss.is_logistic or isinstance(loss, Proportion)):
            raise InputError(f'loss="{self.loss}" gives no probabilities. Fit with loss="log".')
        z = self._scores(X, offset)
        return scipy.special.expit(z * [-1, 1]) if z.shape[1] == 1 else softmax(z)

    def evaluate(
        self,
        X: Data,
        y: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Evaluation:
        """The mean `loss`, the `error` rate and the penalised `cost` on these rows.

        The result unpacks as those three. It also has `auc`, `r2` and `deviance`, where they apply.
        All are weighted. `auc` is for two classes; past 2¹⁸ rows, close scores are merged to keep
        memory flat. `r2` is for numbers, and `deviance` for all losses but the hinges and "huber".
        """
        side = Side(sample_weight, offset)
        if files.holds_targets(X, y, self.schema.target):
            stream = files.as_stream(X, y, side.to_evaluate(self.schema))
            source = files.held_out_source(stream, self._settings, self.classes, self.schema)
        else:
            source = frames.source(X, y, side, self.schema).of_width(self.coef.shape[-1])
        theta, price = self._outcome.theta, self._outcome.price
        return evaluation.evaluate(
            theta, source.chunks(), self._settings, self.classes, price=price
        )

    def partial_fit(
        self,
        X: Data,
        y: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Go on learning, by one pass over more rows. If it fails, the model is as it was.

        With `shuffle=False`, parts in turn give the same model as the whole. A frame's new columns
        are added as features, which were 0 in the earlier rows and are not scaled; a file's are
        left out. Rows whose weights are all zero change nothing.
        """
        if self._state is None:
            raise InputError(
                'This model cannot go on learning: it was fitted with method="batch", or '
                "saved with resumable=False, as `onepass fit` does without --resumable. Fit again "
                "on all the rows."
            )
        recorder = Recorder(list(self.history), test=None, track_cost=False)
        side = Side.beside(X, sample_weight, offset, groups)
        schema = frames.with_new_columns(X, y, side, self.schema)
        if files.holds_targets(X, y, schema.target):
            stream = files.as_stream(X, y, side.to_learn(schema))
            source = files.training_source(stream, self._settings, self.classes, schema)
        else:
            source = frames.source(X, y, side, schema, grows=True)
        was_read = source.schema is not None and not isinstance(X, Dataset)
        if not was_read:  # the schema has a frame's new columns
            source = source.of_width(max(self.coef.shape[-1], schema.features))
        if buffering.needs_buffer(source, self._settings):
            source = buffering.buffered(source, self._settings.seed)
        trainer = Trainer.restore(self._settings, self.classes, self._state)
        trainer.begin_pass(repeat=False)
        restarts = trainer.learner is None  # the rows so far are few, and wait to be learned anew
        chunks = source.chunks() if self._settings.half_life else source.to_learn(trainer.turn)
        try:
            outcome = recorder.finish_pass(trainer, source, chunks)
        except NoWeightError:
            if not trainer.chunks:
                raise
            return self
        schema = source.schema if source.schema is not None and was_read else schema
        names = schema.feature_names
        self._outcome, self._intervals = trainer.with_intervals(outcome, names)
        self._schema, self.feature_names = schema if was_read or self._schema else None, names
        self._state, self.history = trainer.state(), recorder.history
        self.examples, self.candidates = self.examples + trainer.pass_rows, []
        self.test_scores = None
        self._count_progress(self.history[-1].progressive_loss, trainer, restarts=restarts)
        self._warn()
        return self

    def save(self, path: PathLike, *, resumable: bool = True) -> None:
        """Write the model atomically, to a versioned archive with no pickle.

        A resumable file has what `partial_fit` needs, which can include thousands of training rows.
        Pass `resumable=False` for a smaller file that holds none.
        """
        storage.save(path, vars(self) | ({} if resumable else {"_state": None}))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a model that `save` wrote."""
        return cls(**storage.load(path))
