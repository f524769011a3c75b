"""A file of any format and size as chunks of features and targets."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onepass_jax.core.arrays import Matrix
from onepass_jax.core.errors import InputError, check_count
from onepass_jax.data.blocks import Role
from onepass_jax.data.frames import Frame, is_frame
from onepass_jax.data.passes import Passes
from onepass_jax.data.pieces import DataFile
from onepass_jax.data.pipeline import DEFAULT_MEMORY, sizes
from onepass_jax.data.readers.listing import Paths
from onepass_jax.data.readers.reader import Decimal, Format, Options
from onepass_jax.data.schema import Missing, Scale, Schema


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Features and targets in memory. It unpacks as `X, y`.

    Attributes:
        X: A NumPy array, or a SciPy CSR array for LIBSVM and for tables with many categories.
        y: Floats, or strings for text labels.
        schema: What reads a test file the same way: `read(test_path, schema=train.schema)`.

    Examples:
        >>> from onepass_jax.data import load
        >>> X, y = load("randhie")
        >>> X.shape
        (20190, 9)
    """

    X: Any
    y: Any
    schema: Schema

    @property
    def feature_names(self) -> list[str] | None:
        """A name for each column of `X`, if the file has them."""
        return self.schema.feature_names

    def __iter__(self) -> Iterator[Any]:
        return iter((self.X, self.y))


class Stream:
    """A data file read in chunks. Iterating gives `X, y` pairs in the order of the file.

    Another thread prepares each chunk while the last is in use. `op.fit` takes a stream, and
    shuffles it. Chunks may grow wider as new features and categories appear.

    Args:
        path: A LIBSVM, CSV, Parquet, .npy, .npz or IDX file, compressed or not, or "-" for
            standard input. Or CSV, LIBSVM or Parquet parts: a list, a folder, or a pattern such as
            "logs/*.csv". Or a frame of pandas, polars or Arrow.
        target: A table's target, by name or by number from 0. A name may have any letter
            case and spacing. The default is the column named target, label, class or y (unless y
            follows x), or else the last. For an array, it may be a file of labels.
        schema: That of a training file, to read this one with the same features. It replaces the
            options `ignore`, `categorical`, `reference`, `scale` and `index_base`.
        missing: For a row with a missing cell: "drop" it, "impute" the column's mean or
            commonest category, or raise an "error". "category" makes a missing category a level of
            its own, and imputes numbers. The default is "drop", or what the `schema` had. A row
            with no target is never imputed.
        ignore: Columns to leave out.
        categorical: Columns whose cells are categories as they stand, though they hold numbers or
            dates, or differ only in letter case or spacing.
        reference: For text columns, the level that gets no indicator, as in `{"city": "Paris"}`.
            The default is the first in sorted order.
        decimal: A CSV file's decimal mark, "." or ",". By default it is told from the content.
        scale: "standard" gives each numeric column mean 0 and variance 1; "unit" gives each row
            the norm 1.
        header: Whether a CSV file has one. By default it is told from the content.
        format: "libsvm", "csv", "parquet", "npy", "npz" or "idx". By default likewise.
        index_base: The first LIBSVM index. The default is 0 if that index occurs, or else 1.
        labelled: False for a file whose targets are absent or not wanted; `y` is then None. A
            column is then left out only if it is named as a target.
        memory: The MiB of parsed rows to hold for shuffling. A chunk is a sixteenth of it.

    CSV:
        The dialect and the kind of each column are settled on the first 200,000 cells. The
        delimiter is a tab, a semicolon, a comma, a bar or runs of spaces. Title rows, empty rows
        and an unnamed first column of row names are skipped; but in a single column, a blank line
        before the last row is a missing cell. With no header, the columns are named `column 0`,
        `column 1` and so on.

        A column with more words than numbers is text. In any other, a word is an error, as are
        thousands separators, units and infinity. The decimal mark is the same throughout, and
        `1,234` alone is a fraction only between semicolons. A cell is missing if it is empty, `?`,
        `NA`, `N/A`, `n/a`, `#N/A`, `<NA>`, `NaN`, `nan`, `null`, `NULL`, or an N after a backslash.

        At prediction, columns are matched by name, and a row of empty cells is predicted too,
        unless it ends a lone file. A model trained with no header expects none, and the columns
        in their training order. Only a first row with words in all numeric columns, and no known
        level, is then skipped, with a warning.

        Text may be UTF-8, UTF-16 or Windows-1252, with any line ends. In a file that mixes
        encodings a word may come out as `ZÃ¼rich`, which as a level still matches `Zürich`.

    Parquet and frames:
        The columns' kinds come from their types. Only nulls and empty strings are missing, so the
        text `NA` is a level. Booleans are text in Parquet, and 0 and 1 in a frame. Categorical
        types and pandas' intervals and periods are categories, and 128-bit integers are numbers.
        Lists must be left out with `ignore`. An index that pandas stored is skipped, and page
        checksums are verified. A polars `LazyFrame` must first be collected, or sunk to Parquet.

    Arrays:
        An .npz file has the features as `X`, `data`, `features` or `images`, or as
        `scipy.sparse.save_npz` writes them; and the labels as `y`, `target`, `labels` or the member
        that `target` names. The labels of an .npy or IDX file are in the file that `target` names,
        in `y_train.npy` beside `X_train.npy`, or in `train-labels-idx1-ubyte` beside
        `train-images-idx3-ubyte`; or else they are a column. Images are flattened, NaN is a missing
        cell, and nothing is ever unpickled.

    Parts:
        Columns are matched by name, and parts with no header follow the first part's order. A part
        that lacks a column, or has one more that is not in `ignore`, is an error. A list keeps its
        order; otherwise `part-2` sorts before `part-10`. Folders are searched to any depth. Empty
        parts are skipped, and so are names that start with `.` or `_`, a README or licence, and
        files such as .crc, .json, .log, .md and .model. Any other file is a part. A part beside its
        own compressed copy is an error, as is a Delta or Hudi table, which keeps deleted rows.

    Limits:
        A line or a quoted cell may have 64 MiB, a table's first line 4 MiB, and a text label 200
        characters. A feature index may reach 100,000,000. A column may have 1,000,000 categories,
        and an array that holds its own target as many columns.

    Examples:
        >>> import pathlib, tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = pathlib.Path(folder.name, "pets.csv")
        >>> _ = path.write_text("weight,kind,barks\\n4.5,cat,no\\n30,dog,yes\\n")
        >>> stream = Stream(path, target="barks")
        >>> [(X.tolist(), y.tolist()) for X, y in stream]
        [([[4.5, 0.0], [30.0, 1.0]], ['no', 'yes'])]
        >>> stream.schema.feature_names
        ['weight', 'kind=dog']
        >>> folder.cleanup()
    """

    def __init__(
        self,
        path: Paths | Frame,
        *,
        target: str | int | None = None,
        schema: Schema | None = None,
        missing: Missing | None = None,
        ignore: Sequence[str | int] = (),
        categorical: Sequence[str | int] = (),
        scale: Scale | None = None,
        header: bool | None = None,
        format: Format | None = None,
        index_base: int | None = None,
        labelled: bool = True,
        memory: float = DEFAULT_MEMORY,
        reference: Mapping[str, str] | None = None,
        decimal: Decimal | None = None,
    ) -> None:
        sizes(memory)  # which refuses a bad one
        ignore, categorical = (
            [x] if isinstance(x, str | int) else x for x in (ignore, categorical)
        )
        columns = (ignore, categorical, missing, scale, index_base, labelled, reference, decimal)
        options = Options(target, format, header, *columns)
        self._path, self._options, self._schema, self._memory = path, options, schema, memory

    @functools.cached_property
    def _passes(self) -> Passes:
        file = DataFile(self._path, self._options, self._schema, self._memory)
        return Passes(file, is_new=self._schema is None, grows=self._schema is None)

    @property
    def schema(self) -> Schema:
        """How the columns become features. For a large file it is complete after one pass.

        It is settled on a sample: a chunk from all over the file if that can be read in any order,
        or else the first `memory` MiB. Later features and categories are added as they appear. The
        features are sparse if there are more than 8 indicators for each text column.

        `7` and `7.0` are one level. So are spellings that differ only in letter case, spacing or
        the letters' width, and the commonest names the level. But case counts in a column that it
        alone divides, as in `AA, Aa, aa`, or that has over six lone letters in both cases. Levels
        that differ only in accents, hyphens or a last dot stay apart, with a warning.

        - Numbers stored as text in Parquet or a frame are numbers; but categories, if some have 16
          digits or more. Ten or more different ones such as `1,200` are an error.
        - Whole numbers padded with zeros, as in `01001`, are categories. A later `1001` matches.
        - Up to 12 recurring amounts with a unit, as in `12 months, 36 months`, are categories.
        - Among short capital codes in CSV, such as `EU, AS`, the cell `NA` is a category too,
          unless only the others are quoted, as R writes.

        A level that training did not have is scored as the mean of the levels' effects, weighted by
        their shares of the sample. Of more than 128 levels, 128 at evenly spaced ranks of frequency
        stand for all, which keeps the rows sparse. A model that was stored without those shares
        weighs its levels equally.

        Groups and labels match only as they are spelled, but for `yes`, `no`, `true` and `false`.
        If `Yes` would sort before `no`, both are put in lower case, so that yes is the positive
        class. As classes, whole numbers such as `007`, or of 16 digits or more, are text.
        """
        return self._passes.survey().schema

    def __iter__(self) -> Iterator[tuple[Matrix, np.ndarray | None]]:
        return ((X, y) for X, y, _ in self._passes.chunks(None))

    def shuffled(self, seed: int) -> Iterator[tuple[Matrix, np.ndarray | None]]:
        """One pass, shuffled as far as the format allows.

        A file whose parsed rows fit in `memory` is shuffled whole. Of a larger one:

        - Uncompressed LIBSVM, CSV, .npy and IDX make each chunk of dozens of pieces from all over
          the file, so each chunk of a sorted file has each label in about its true share. A CSV
          file is first searched from end to end for line breaks in its cells.
        - Parquet takes its row groups in such an order, through a buffer of `memory`. That does as
          well if the row groups are small.
        - Parts are taken as one file. Row groups and compressed parts are read up to 32 at a time.
        - Compressed, piped, UTF-16 and .npz files, and CSV with line breaks in its cells, go
          through a buffer of `memory` alone.

        The order depends on nothing but the file, `memory` and `seed`. Memory does not grow with
        the rows, except that these are held whole: labels stored apart from their array, sparse
        .npz files, column-major arrays in an archive, and Parquet and .npz files that are piped or
        compressed again.
        """
        rng = np.random.default_rng([seed, 0])
        for X, y, _ in self._passes.chunks(np.random.default_rng([seed, 1])):
            order = rng.permutation(X.shape[0])
            yield X[order], None if y is None else y[order]


def passes_of(
    stream: Stream, schema: Schema | None = None, *, grows: bool = False, **changes: Any
) -> Passes:
    """For models, which need more of a stream than its users do, and may impose their schema.

    If it `grows`, a copy of it takes in new features. `changes` then apply to the options.
    """
    if schema is None:
        return stream._passes
    options = dataclasses.replace(stream._options, **changes)
    schema = copy.deepcopy(schema) if grows else schema
    return Passes(
        DataFile(stream._path, options, schema, stream._memory), is_new=False, grows=grows
    )


def copy_for_fit(stream: Stream, *, classifies: bool) -> Stream:
    """A copy whose schema a fit may change. It takes over the rows read so far, where they serve.

    `classifies` is what the fit takes the targets for: as a class, 007 is not the number 7.
    """
    own = copy.copy(stream)
    own._options = dataclasses.replace(stream._options, classifies=classifies)
    own._schema = copy.deepcopy(stream._schema)
    if passes := vars(own).pop("_passes", None):
        is_coded = passes.layout is not None and passes.layout.coded_target
        is_stale = passes.has_grown or (is_coded and stream._options.classifies != classifies)
        if not (is_stale and passes.repeatable):
            own._passes = passes.handed_over()
    return own


def frame_of(source: object) -> Frame | None:
    """The frame that `source` is, or that it is a stream of."""
    source = source._path if isinstance(source, Stream) else source
    return source if is_frame(source) else None


def with_side_columns(
    stream: Stream,
    side: Mapping[Role, str],
    given: Mapping[Role, np.ndarray],
    may_lack: Sequence[Role] = (),
) -> Stream:
    """A stream whose passes also give offsets, weights and groups. See `Options`."""
    options = dataclasses.replace(stream._options, side=side, given=given, may_lack=may_lack)
    if stream._options.side == side and not given and not stream._options.given:
        return stream
    if (passes := vars(stream).get("_passes")) and not passes.repeatable:
        raise InputError(
            f"{passes.name} has begun to be read, so it is too late to name its offset, weight or "
            "group. Give the stream to fit before you ask for its schema."
        )
    stream = copy.copy(stream)
    stream._options = options
    vars(stream).pop("_passes", None)
    if stream._schema is not None:
        stream._schema = dataclasses.replace(stream._schema, side=dict(side))
    return stream


def read(path: Paths | Frame, **options: Any) -> Dataset:
    """Read a whole file of any format, its parts, or a frame. The options are those of `Stream`.

    Examples:
        >>> import pathlib, tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = pathlib.Path(folder.name, "rents.csv")
        >>> _ = path.write_text("Rent;Area\\n850;41,5\\n1200;63\\n")
        >>> X, y = read(path, target="rent")
        >>> X.tolist(), y.tolist()
        ([[41.5], [63.0]], [850.0, 1200.0])
        >>> folder.cleanup()
    """
    passes = passes_of(Stream(path, **options))
    return Dataset(*passes.read()[:2], passes.survey().schema)


def read_libsvm(
    path: Paths, *, n_features: int | None = None, index_base: int | None = None
) -> tuple[Matrix, np.ndarray]:
    """Read a whole LIBSVM (SVMlight) file as a float64 CSR array and its labels.

    A line is `label index:value index:value ...`. Comments after `#`, `qid:` (which is ignored),
    tabs, blank lines, rows with no feature and unsorted indices are fine. An index that occurs
    twice in a row is an error. Numbers are rounded exactly as Python's `float` rounds them.

    The index base is settled on the training file. In a later file, features that training never
    had count as zero. The index 0 then gives a warning, as that file may count from 0.

    Args:
        path: The file, compressed or not, or "-" for standard input.
        n_features: The number of columns, such as the training file's. Features beyond it are
            left out. By default, just enough.
        index_base: The first index. The default is 0 if that index occurs, or else 1.

    Examples:
        >>> import pathlib, tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = pathlib.Path(folder.name, "tiny.svm")
        >>> _ = path.write_text("+1 1:0.5 3:2\\n-1 2:1e-3  # a comment\\n")
        >>> X, y = read_libsvm(path)
        >>> X.toarray().tolist(), y.tolist()
        ([[0.5, 0.0, 2.0], [0.0, 0.001, 0.0]], [1.0, -1.0])
        >>> folder.cleanup()
    """
    schema = None if n_features is None else Schema(check_count("n_features", n_features))
    X, y = read(path, format="libsvm", schema=schema, index_base=index_base)
    return X, y
