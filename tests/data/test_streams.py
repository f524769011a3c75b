import gzip
import io
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.core.read_ahead import prefetched
from onepass_jax.data import pipeline
from onepass_jax.data.streams import passes_of

ROWS = 3000
SMALL = 0.02  # MiB: some 1,000 of these rows


def libsvm(labels):
    """Each row's one value is its place in the file."""
    return "".join(f"{label} 1:{row}\n" for row, label in enumerate(labels)).encode()


def table(labels):
    rows = "".join(f"{row},{label}\n" for row, label in enumerate(labels))
    return f"A title\nplace,y\n{rows}".encode()


def places(chunks):
    return np.concatenate([X @ np.ones(1) for X, _ in chunks]).astype(int).tolist()


MIXED = np.random.default_rng(0).integers(0, 2, ROWS)
SORTED = np.sort(MIXED)


@pytest.mark.parametrize("memory", [SMALL, 256])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("write", [libsvm, table])
def test_each_row_comes_once_in_an_order_set_by_the_seed(saved, write, compress, memory):
    path = saved(compress(write(MIXED)))
    stream = op.data.Stream(path, memory=memory)
    first = places(stream.shuffled(1))
    assert sorted(first) == places(stream) == list(range(ROWS))
    assert first == places(stream.shuffled(1))
    assert first == places(op.data.Stream(path, memory=memory).shuffled(1))
    assert first != places(stream.shuffled(2))


@pytest.mark.parametrize("write", [libsvm, table])
def test_every_chunk_of_a_large_sorted_file_has_both_labels_in_their_share(saved, write):
    stream = op.data.Stream(saved(write(np.repeat(SORTED, 8))), memory=0.3)
    shares = [y.mean() for _, y in stream.shuffled(0)]
    assert len(shares) > 10
    # A chunk has fewer than 64 pieces: in a uniformly random order they would scatter more.
    assert np.std(shares) < 0.7 * 0.5 / 64**0.5


@pytest.mark.parametrize("labels", [SORTED, np.arange(ROWS) / 7])
def test_a_sorted_archive_too_large_to_shuffle_is_warned_of(saved, labels):
    path = saved(gzip.compress(libsvm(labels)))
    with pytest.warns(op.OnePassWarning, match="looks sorted.* uncompressed"):
        list(op.data.Stream(path, memory=SMALL).shuffled(0))
    assert (
        abs(np.corrcoef(places(op.data.Stream(path).shuffled(0)), range(ROWS))[0, 1])
        < 4 / ROWS**0.5
    )


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_the_rows_of_a_large_file_are_estimated(saved, compress):
    survey = passes_of(op.data.Stream(saved(compress(libsvm(MIXED))), memory=SMALL)).survey()
    assert not survey.fits
    assert survey.rows == pytest.approx(ROWS, rel=0.2)


def test_features_and_categories_may_first_appear_late(saved):
    stream = op.data.Stream(saved(gzip.compress(libsvm(MIXED) + b"1 9:1\n")), memory=SMALL)
    widths = [X.shape[1] for X, _ in stream]
    assert (widths[0], widths[-1]) == (1, 9)

    text = "kind,y\n" + "m,0\nz,1\n" * 2000 + "a,1\n"
    stream = op.data.Stream(saved(gzip.compress(text.encode())), memory=SMALL)
    assert list(stream)[-1][0][-3:].tolist() == [[0, 0], [1, 0], [0, 1]]
    assert stream.schema.feature_names == ["kind=z", "kind=a"]


def test_standard_input_is_read_once(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(table(MIXED))))
    stream = op.data.Stream("-", memory=SMALL)
    assert places(stream) == list(range(ROWS))
    with pytest.raises(op.InputError, match="standard input can be read only once"):
        list(stream)


@pytest.mark.slow
def test_ten_times_the_rows_take_no_more_memory(saved):
    line = b"1 " + b" ".join(b"%d:0.5" % index for index in range(1, 99)) + b"\n"

    def peak(rows):
        stream = op.data.Stream(saved(line * rows), memory=16)
        tracemalloc.start()
        assert sum(len(y) for _, y in stream.shuffled(0)) == rows
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(150_000) < 1.5 * peak(15_000)


def test_the_next_item_is_made_while_the_last_is_in_use():
    second_made, closed = threading.Event(), threading.Event()

    def items():
        try:
            yield 1
            second_made.set()
            yield 2
        finally:
            closed.set()

    ahead = prefetched(items())
    assert next(ahead) == 1
    assert second_made.wait(30)
    ahead.close()
    assert closed.wait(30)


@given(st.lists(st.integers(1, 30)), st.integers(1, 40), st.integers(0, 200), st.booleans())
def test_batches_lose_and_repeat_nothing(sizes, size, buffer, shuffle):
    rng = np.random.default_rng(0) if shuffle else None
    batches = pipeline.batches(
        range(len(sizes)), sizes.__getitem__, size=size, buffer=buffer, rng=rng
    )
    items = [item for batch in batches for item in batch]
    assert (sorted(items) if shuffle else items) == list(range(len(sizes)))
