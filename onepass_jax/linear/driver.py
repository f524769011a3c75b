"""`fit`."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from onepass_jax.core.arrays import Engine
from onepass_jax.core.errors import InputError, check_count
from onepass_jax.core.files import PathLike
from onepass_jax.core.losses import Huber, Proportion
from onepass_jax.core.numbers import check_number
from onepass_jax.data.pipeline import DEFAULT_MEMORY
from onepass_jax.data.schema import Missing, Schema
from onepass_jax.data.streams import Dataset, frame_of
from onepass_jax.linear.common.learner import HEAD_ROWS, Outcome
from onepass_jax.linear.inputs import buffering, files, frames, labels, series
from onepass_jax.linear.inputs.arrays import Chunk, check_width
from onepass_jax.linear.inputs.side import Side
from onepass_jax.linear.inputs.sources import Data, Source
from onepass_jax.linear.methods import learner_class
from onepass_jax.linear.model import LinearModel
from onepass_jax.linear.settings import FIXED_L2, MethodName, Settings, SolverName, listed_l2
from onepass_jax.linear.training import noise
from onepass_jax.linear.training.checkpoints import Checkpoint, allows_buffer
from onepass_jax.linear.training.epochs import Recorder
from onepass_jax.linear.training.trainer import Trainer

_MOST_PASSES = 100  # that a fit makes unasked


def fit(
    X: Data,
    y: ArrayLike | None = None,
    *,
    loss: str | None = None,
    l2: float | Iterable[float] | None = None,
    method: MethodName = "auto",
    epochs: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    engine: Engine = "auto",
    sample_weight: ArrayLike | None = None,
    frequency_weights: bool = False,
    offset: ArrayLike | None = None,
    half_life: float | None = None,
    variance_power: float | None = None,
    huber_delta: float | None = None,
    fit_intercept: bool = True,
    classes: ArrayLike | None = None,
    target: str | int | None = None,
    categorical: Sequence[str | int] | None = None,
    ignore: Sequence[str | int] | None = None,
    missing: Missing | None = None,
    memory: float | None = None,
    test: Data | None = None,
    track_cost: bool = False,
    intervals: Literal["plug-in"] | None = None,
    intervals_for: str | int | Iterable[str | int] | None = None,
    groups: ArrayLike | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 30.0,
    eta0: float | None = None,
    power: float | None = None,
    average_start: int | None = None,
    intercept_gain: float | None = None,
    protocol: Literal["bottou"] | None = None,
    solver: SolverName | None = None,
) -> LinearModel:
    """Fit a linear model: minimise a penalty plus the mean of loss(w·x + b, y).

    Args:
        X: Rows of features: a NumPy or JAX array, a SciPy sparse matrix or a frame. Without
            `y`: the path of a file of any size, or a list, pattern or folder of parts; an
            `op.data.Stream` or `Dataset`; or an iterable of chunks, which may grow wider. A chunk
            is `(X, y)`, which `sample_weight`, `offset` and `groups` may follow, in that order.
            Arrays of any layout, frames of one type and CSR matrices of floats are not copied.
        y: A label (of any type) or a number for each row. A pandas Series, here or as a weight,
            an offset or a group, must have the frame's index, in its order.
        loss: "log", "hinge", "squared-hinge" or "smooth-hinge" for classes; "squared", "huber",
            "poisson", "gamma", "tweedie" or "proportion" for numbers. More than two classes use
            softmax for "log", else one against the rest. "log" takes shares as "proportion" does.
            By default "log", but a target of over 20 different numbers is then refused.
        l2: The λ of a penalty λ/2·‖w‖². The intercept b is not penalised. Given a list, the first
            pass estimates each value's test loss, and the best is kept; see
            `LinearModel.candidates`. By default the penalty is a weak prior in each column's own
            unit, which `LinearModel.l2` describes; with intervals, and for "sgd" and "asgd", there
            is none.
        method: "auto" needs no tuning, and comes near the optimum in one pass. "sgd" and "asgd"
            are plain and averaged SGD, "newton" is online Newton, and "batch" finds the optimum.
            See `LinearModel.rule`.
        epochs: The number of passes. By default one, and up to 100 if that ends far from the
            optimum and the rows can be read again. "batch" takes as many as it needs.
        shuffle: Whether each pass visits the rows in a new random order.
        seed: The seed of those orders.
        engine: "numba" runs CPU kernels, and "auto" takes those, as a sequential pass is faster
            there. "jax" takes the same steps on JAX's default device, though a TPU leaves float64
            to the CPU. The rule "gram-newton" has no JAX form, and runs on the CPU whatever the
            engine. So does "batch", which refuses "jax".
        sample_weight: A weight for each row; the mean loss is then the weighted mean, and a row of
            weight 0 is skipped. Like `offset` and `groups`, it may be the name of a column.
        frequency_weights: Whether a weight is a number of repeats, which narrows the intervals.
        offset: A known part of each row's score, such as the logarithm of its exposure. The model
            then needs the offset of every row that it is given, and looks for it in that column.
            It allows at most two classes.
        half_life: The number of later rows after which a row counts half, in `partial_fit` too. The
            rows must be in time order, and are shuffled only within short spans. It needs "auto"
            or "newton", one epoch and no intervals. Least squares on up to 1,024 features is
            exactly the fit with those weights. Other losses are expanded around the estimate of
            their time, and after a large drift can be a few standard errors from that fit.
        variance_power: For "tweedie", the p from 1 to 2 for which y's variance grows as its mean
            to the power p. By default 1.5.
        huber_delta: For "huber", the residual past which the loss is straight. By default 1.345
            robust standard deviations of the residuals in the first chunk, as in statsmodels'
            `RLM`. The intervals are for that value. With skewed noise the intercept depends on it.
        fit_intercept: If False, b is 0.
        classes: Every label, if the first chunk may lack some.
        target: The column of a frame or a file to predict. `op.data.Stream` has more options.
        categorical: Its columns whose cells are categories as they stand, even if they are numbers.
        ignore: Its columns to leave out.
        missing: For its rows with a missing cell: "drop" (the default), "impute", "category" or
            "error". See `op.data.Stream`.
        memory: The MiB of a file's or an iterable's rows to hold for shuffling. By default 256.
        test: A chunk or a file, whose loss and error are added to the history after each epoch.
        track_cost: Add the training cost to the history too, which takes a pass of its own.
        intervals: "plug-in" gathers H and G in the same pass, at O(d²) a row, for the model's
            `conf_int`, `stderr` and `summary`. They are for the optimum with this `l2`. They are
            refused for the hinge, for "sgd", and for over 1,025 weights (4,096 for methods other
            than "auto") without `intervals_for`.
        intervals_for: Give intervals for these features alone, by name or by place from 0, which
            allows far more features. A text column's name stands for all its levels, and
            "intercept" may be named too.
        groups: An id for each row, if only different groups are independent. The
            intervals are then cluster-robust. To cluster two ways, give two columns: a list of
            their names or of their values, or a frame or an array.
        checkpoint: A file to save the progress in. If it exists, the fit goes on from it.
        checkpoint_seconds: The least time between two saves, which are made between chunks.
        eta0: SGD's gain after t steps is eta0/(1 + l2·eta0·t)^power, and eta0·l2 must be under 1.
            With l2 = 0, t/1000 stands in for l2·eta0·t. By default eta0 is searched for: a pair
            of constant gains near 1/mean ‖x‖² is halved or doubled while that lowers the cost
            after a pass over the first 1,000 rows, and the smaller of the last pair is taken.
        power: By default 1 for "sgd" and 0.75 for "asgd". 0 gives a constant gain.
        average_start: "asgd" averages uniformly over the steps after this one. By default it
            averages over all, with weights that grow as t².
        intercept_gain: The intercept's gain over that of w. By default it is the mean square of
            the entries that are not zero.
        protocol: "bottou" changes the defaults of "sgd" and "asgd" to those of Bottou's `svmsgd`
            and `svmasgd`, which expect rows of unit norm. The search for eta0 starts from 1, the
            average is uniform after the first epoch, `intercept_gain` is 0.01, all epochs share
            one order, and `l2` is 1e-4; with l2 = 0 the gain is constant. This follows the
            programs' description, and has not been compared with their output.
        solver: For "batch": "newton" (the default, truncated past 1,024 weights), "lbfgs",
            "conjugate-gradient" or "gradient-descent". The hinge is solved to about four digits,
            by smoothing its corner less and less.

    Columns by name:
        A column named as the offset, the weight or the groups is no feature, unless it holds the
        groups and is also categorical. A frame's own Series counts as its name; but as groups it
        does so only if it holds numbers and there is no `y`, since groups are often a feature too.
        A row that lacks one of the three is dropped with a warning, and never imputed.

        The model remembers the names. `predict` needs the offset; `evaluate` and `test` also use
        the weight, if the file has it; and `partial_fit` needs all three. Another name, or a
        number, takes the place of a column. A group may be a number, text or a date, and is the
        same in every part, even if one stores 7 and another 7.0, or one a date and another text.

        A frame of nothing but numbers, given with `y`, is an array with names, in which a missing
        cell is an error. An iterable of frames must hold only numbers, under the same names.

    Memory:
        A fit whose weights cannot fit in the memory of the machine, its container or `ulimit` is
        refused before it starts. With two classes it allows 16 bytes a feature for "sgd", 24 for
        "asgd", 64 for "auto" (104 for two epochs, and 264 for eight or more) and 168 for "batch".
        SGD keeps its weights in float32 if `X` is float32; `coef` is always float64.

    Raises:
        InputError: An argument or a row cannot be used, as with NaN, infinity, an index out of
            range, a negative count or weight, or a single class. The message names it.
        DivergenceError: SGD's gain is too large for the data.

    Examples:
        >>> model = fit([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"], l2=0.1, epochs=5)
        >>> model.predict([[-1.0], [4.0]]).tolist()
        ['no', 'yes']

    References:
        The rules of "auto" are the project's own. For "sgd" and "asgd", see
        [Bottou's one-pass talk](https://leon.bottou.org/slides/onepass/onepass.pdf).
        For the intervals, [White (1980)](https://doi.org/10.2307/1912934), and with `groups`
        [Liang and Zeger (1986)](https://doi.org/10.1093/biomet/73.1.13).
    """
    values = listed_l2((FIXED_L2 if protocol else 0.0) if l2 is None else l2)
    general = (
        "log" if loss is None else loss,
        values[0],
        method,
        engine,
        fit_intercept,
        shuffle,
        seed,
    )
    of_methods = (eta0, power, average_start, intercept_gain, protocol, solver)
    settings = Settings(
        *general,
        *of_methods,
        intervals,
        frequency_weights=frequency_weights,
        half_life=half_life,
        variance_power=variance_power,
        huber_delta=huber_delta,
        intervals_for=cast(Any, intervals_for),  # which `Settings` makes a list
        l2_values=values if len(values) > 1 else None,
    )
    if l2 is None and not settings.intervals:
        settings.default_penalty = learner_class(settings).takes_prior
    holds_rows, may_go_on = learner_class(settings).holds_rows, epochs is None and not half_life
    epochs = 1 if epochs is None else check_count("epochs", epochs)
    labels.check_classes(classes)
    seconds = check_number("checkpoint_seconds", checkpoint_seconds, at_least=0)
    if checkpoint is not None and holds_rows:
        raise InputError('A fit with method="batch" holds all rows. Leave checkpoint out.')
    if settings.l2_values and (
        holds_rows or settings.intervals or half_life or checkpoint is not None
    ):
        raise InputError(
            'A list of l2 goes with none of method="batch", intervals, half_life and checkpoint. '
            "Choose l2 by a fit without them, then give that one value."
        )
    if half_life is not None and (epochs > 1 or track_cost):
        raise InputError(
            "half_life is for one pass in time order. Leave out epochs and track_cost."
        )
    if target is not None and not files.holds_targets(X, y, target):
        raise InputError("target names a column of a file or a frame. Give one, and no y.")
    given = {"target": target, "categorical": categorical, "ignore": ignore, "missing": missing}
    options = {name: value for name, value in given.items() if value is not None}
    side = Side.beside(X, sample_weight, offset, groups)
    side = side.by_name(frame_of(X), holds_target=y is None)
    is_loss_assumed = loss is None and classes is None
    if files.holds_targets(X, y, target):
        stream = files.as_stream(X, y, side, memory, **options)
        stream, settings.loss = files.surveyed(stream, settings.loss, classes)
        if is_loss_assumed:
            files.refuse_quantity(stream)
        source = files.training_source(stream, settings, classes)
    else:
        source = frames.source(series.without(X, y), y, side, None, options=options)
    buffers = buffering.needs_buffer(source, settings) and not holds_rows
    if buffers := buffers and allows_buffer(checkpoint):
        source = buffering.buffered(
            source, settings.seed, DEFAULT_MEMORY if memory is None else memory
        )
    if not source.repeatable and not holds_rows and (epochs > 1 or track_cost):
        raise InputError(
            "An iterator or a long pipe can be read only once, but epochs or track_cost asks for "
            "more. Pass a file, a list of chunks, or an object whose __iter__ starts afresh."
        )
    source = source if half_life is None else source._replace(shuffled=None)
    chunks = (chunk for chunk in source.to_learn(0) if len(chunk.y))
    first = next(chunks, None)
    if first is None:
        raise InputError("There are no rows to learn from. Check X.")
    if is_loss_assumed:
        labels.refuse_quantity(first.known_targets, "y")
    _settle(settings, first, has_classes=classes is not None or source.classes is not None)
    classes = (
        labels.find_classes(settings.loss, first, classes)
        if source.classes is None
        else source.classes
    )
    trainer, names = Trainer(settings, classes), first.feature_names
    schema = source.schema or files.plain_schema(first.X.shape[1], names, classes)
    may_grow = not source.rows and (source.schema is not None or issparse(first.X))
    width = None if may_grow else first.X.shape[1]
    test_source = None if test is None else _test_source(test, trainer, schema, width)
    if test_source is not None and not test_source.repeatable and epochs > 1:
        raise InputError("A long test file in a pipe can be read only once. Save it to a file.")

    may_go_on &= source.repeatable and (test_source is None or test_source.repeatable)
    passes = range(epochs, 1 + (_MOST_PASSES if may_go_on else epochs))
    saver, history = None, []
    trainer.watch(schema.feature_names, first.X.shape[1])
    if checkpoint is not None:
        measures = {"test": test is not None, "track_cost": bool(track_cost), "buffered": buffers}
        saver = Checkpoint(checkpoint, seconds, trainer, passes, l2 is not None, **measures)
        trainer, history = saver.trainer, saver.history
    trainer.epochs = epochs
    trainer.least_rows = len(first.y) if first.weights is None else int((first.weights > 0).sum())
    first_pass = itertools.chain(iter([first]), chunks)
    del first  # so that a stream does not hold one chunk more to its end
    recorder = Recorder(history, test_source, track_cost)
    outcome = _run(
        trainer, source, first_pass, range(1, 2) if holds_rows else passes, recorder, saver
    )

    names = schema.feature_names
    # An iterable may give other rows next time; and with no shuffling, parts must equal the whole.
    may_reread = shuffle and source.repeatable and bool(source.rows or source.schema)
    outcome, found = trainer.with_intervals(outcome, names, source.chunks if may_reread else None)
    state = None if holds_rows else trainer.state()
    model = LinearModel(
        trainer.settings,
        outcome,
        state,
        classes,
        names,
        trainer.pass_rows,
        history,
        source.schema,
        found,
    )
    model.test_scores = recorder.tested
    model._count_progress(history[0].progressive_loss, trainer, restarts=True)
    model._take_candidates(trainer.entries or [])
    model._warn()
    return model


def _settle(settings: Settings, first: Chunk, *, has_classes: bool) -> None:
    """Complete the settings with what only the first chunk can tell."""
    settings.has_offset = first.offset is not None
    if not has_classes:
        settings.loss = labels.loss_to_fit(settings.loss, first.known_targets)
    if settings.loss == Huber.name and settings.huber_delta is None:
        settings.huber_delta = noise.huber_delta(first, settings)
    if settings.loss == Proportion.name and settings.frequency_weights and settings.intervals:
        raise InputError(
            "A share of n trials is not n repeats of that share, and its intervals would be far "
            "too short. Give the trials as sample_weight, and leave frequency_weights out."
        )


def _run(
    trainer: Trainer,
    source: Source,
    chunks: Iterable[Chunk],
    passes: range,
    recorder: Recorder,
    saver: Checkpoint | None,
) -> Outcome:
    """Make the passes that are left, to a number in `passes`. `chunks` are those of the first."""
    first_targets, chunks = _peek(chunks)
    outcome = None
    for number in range(passes[-1]):
        is_extra = number >= passes[0] and not (saver is not None and saver.has_begun(number))
        if is_extra and not (outcome and outcome.wants_more and trainer.has_room_for(number + 1)):
            break
        # An iterable may be used up by its first pass, or draw new rows for each.
        is_in_doubt = is_extra and number == 1 and source.schema is None
        if is_in_doubt and not np.array_equal(_peek(source.to_learn(0))[0], first_targets):
            break
        if number:
            chunks = source.to_learn(min(number, trainer.turn))  # a resumed fit is further on
        if saver is None or not saver.has_begun(number):
            trainer.begin_pass(repeat=number > 0)
        if saver is not None:
            chunks = saver.unlearned(number, chunks)
        if number >= trainer.passes:
            outcome = recorder.finish_pass(trainer, source, chunks)
        elif not number or source.schema is None:  # an iterable may count its passes
            collections.deque(chunks, maxlen=0)
    assert outcome is not None  # a checkpoint is saved before its last pass ends
    return outcome


def _peek(chunks: Iterable[Chunk]) -> tuple[np.ndarray, Iterable[Chunk]]:
    """A copy of the first few targets, and the chunks from the first that has any."""
    chunks = iter(chunks)
    for chunk in chunks:
        if len(chunk.y):
            return chunk.y[:HEAD_ROWS].copy(), itertools.chain(iter([chunk]), chunks)
    return np.zeros(0), chunks


def _test_source(test: Data, trainer: Trainer, schema: Schema, width: int | None) -> Source:
    if files.holds_targets(test, None, schema.target):
        stream = files.as_stream(test, None, Side().to_evaluate(schema))
        return files.held_out_source(stream, trainer.settings, trainer.classes, schema)
    test = tuple(test) if isinstance(test, Dataset) else test
    if not isinstance(test, tuple | list) or len(test) not in (2, 3, 4):
        raise InputError("test must be a pair (X, y), or a file.")
    source = frames.source(test[0], test[1], Side(*test[2:]), schema)
    for chunk in source.chunks():  # better now than after the first epoch
        labels.check_targets(chunk, trainer.settings, trainer.classes)
        if width is not None:
            check_width(chunk.X, width)
    return source
