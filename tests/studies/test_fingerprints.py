"""A checkpoint resumes its own study, and refuses any other."""

import concurrent.futures
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass_jax as op
from onepass_jax.studies.engine import fingerprints, tiles
from tests.studies import stored_study

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = np.random.default_rng(0).normal(size=5000)
REMEMBERING = optax.sgd(1e-3)  # so that a rare example still shows at the end
slow = pytest.mark.slow


def drop(step):
    return optax.piecewise_constant_schedule(0.1, {step: 0.1})


def loss(w, x):
    return (w - x) ** 2 / 2


def of_rows(rows, loss=loss, **options):
    return op.problems.from_data(rows, loss=loss, init=0.0, optimum="unknown", **options)


def closing_over(rows):
    def sample(key):
        return jax.random.choice(key, jnp.asarray(rows))

    return op.Problem(loss=loss, sample=sample, init=0.0, optimum="unknown")


def edited(by):
    return ROWS + by * np.isin(np.arange(len(ROWS)), [7, 2000, 4001])


def decaying(pulse):
    """Its clock is a float, which no probe of the counters moves."""

    def update(grads, time, params=None):
        return -jnp.where(time == pulse, 0.5, 0.1) * grads, time + 1

    return optax.GradientTransformation(lambda _: jnp.float32(0), update)


def in_a_branch(step):
    def update(grads, count, params=None):
        def scaled(grads):
            return -drop(step)(count) * grads

        return jax.lax.cond(jnp.isfinite(grads), scaled, jnp.zeros_like, grads), count + 1

    return optax.GradientTransformation(lambda _: jnp.int32(0), update)


def clipped(threshold):
    return optax.chain(optax.clip(threshold), optax.sgd(0.1))


def run(folder, method=None, problem=None, **options):
    options = {"runs": 2, "steps": 400, "key": jax.random.key(0), "checkpoint": folder} | options
    result = op.study(problem or of_rows(ROWS), method or optax.sgd(0.1), **options)
    return next(iter(result.estimates.values()))


def case(name, make, first, second, message, marks=slow):
    return pytest.param(make, first, second, message, id=name, marks=marks)


EDITS = [
    case("drop", lambda x: {"method": optax.sgd(drop(x))}, 300, 390, "schedule", ()),
    case(
        "drop by one",
        lambda x: {"method": optax.sgd(drop(x)), "steps": 10**5},
        9e4,
        9e4 + 1,
        "schedule",
    ),
    case("float clock", lambda x: {"method": decaying(x)}, 300, 390, "schedule"),
    case("branch", lambda x: {"method": in_a_branch(x)}, 300.0, 390.0, "constant in the method"),
    case("clip", lambda x: {"method": clipped(x)}, 5.0, 500.0, "constant in the method"),
    case(
        "sweep",
        lambda x: {"method": op.sweep(lambda a: optax.sgd(drop(a * x)), a=[1, 2])},
        300,
        390,
        "schedule",
    ),
    case("rows", lambda x: {"problem": of_rows(edited(x))}, 0, 0.01, "row of data"),
    case(
        "passes",
        lambda x: {"problem": of_rows(edited(x), sampling="reshuffle")},
        0,
        1,
        "row of data",
    ),
    case("closure", lambda x: {"problem": closing_over(edited(x))}, 0, 1, "row of data"),
    case(
        "loss",
        lambda x: {"problem": of_rows(ROWS, lambda w, z: optax.huber_loss(w, z, delta=x))},
        3.5,
        9.0,
        "constant in its loss",
    ),
]


@pytest.mark.parametrize(("make", "first", "second", "message"), EDITS)
def test_an_edit_is_refused_also_after_an_upgrade(
    tmp_path, monkeypatch, make, first, second, message
):
    expected = run(tmp_path, **make(first))
    monkeypatch.setattr(tiles, "advance", lambda *_: ())
    for _ in range(2):
        with pytest.raises(op.InputError, match=f"another {message}"):
            run(tmp_path, **make(second))
        monkeypatch.setattr(fingerprints, "libraries", lambda: "later ones")
    np.testing.assert_array_equal(run(tmp_path, **make(first)), expected)


def between(low, high):
    bound = optax.stateless(lambda grads, _: jnp.clip(grads, low, high))
    return {"method": optax.chain(bound, REMEMBERING)}


def between_arrays(below, above):
    def bounded(grads, _):
        return jnp.clip(grads, -jnp.asarray([below] * 2), np.float32([above] * 2)).mean()

    return {"method": optax.chain(optax.stateless(bounded), REMEMBERING)}


def rarely(change, x):
    """No probe meets a number this large, and the whole study meets several."""
    return jnp.where(jnp.abs(x) > 3.3, change(x), x)


def in_a_loop(change):
    def update(grads, _):
        return jax.lax.fori_loop(0, 1, lambda _, g: rarely(change, g), grads)

    return {"method": optax.chain(optax.stateless(update), REMEMBERING)}


def sampling(change):
    def sample(key):
        return rarely(change, jax.random.normal(key))

    return {"problem": op.Problem(loss=loss, sample=sample, init=0.0, optimum="unknown")}


def losing(change):
    return {"problem": of_rows(ROWS, lambda w, x: loss(w, rarely(change, x)))}


@pytest.mark.parametrize(
    ("make", "first", "second", "where"),
    [
        case("bounds", lambda x: between(*x), (-3.0, 9.0), (-9.0, 3.0), "the method", ()),
        case("whole bounds", lambda x: between(*x), (-3, 9), (-9, 3), "the method"),
        case("arrays", lambda x: between_arrays(*x), (3.0, 9.0), (9.0, 3.0), "the method"),
        case("loop", in_a_loop, jnp.sin, jnp.cos, "the method"),
        case("power", in_a_loop, lambda x: x**2, lambda x: x**-2, "the method"),
        case("sampler", sampling, jnp.sin, jnp.cos, "its sampler"),
        case("loss", losing, jnp.sin, jnp.cos, "its loss"),
    ],
)
def test_an_edit_that_keeps_every_constant_is_refused(tmp_path, make, first, second, where):
    options = {"runs": 16, "steps": 2000, "method": REMEMBERING}
    old = run(tmp_path, **options | make(first))
    assert not np.array_equal(run(None, **options | make(second)), old)
    with pytest.raises(op.InputError, match=f"another formula in {where}"):
        run(tmp_path, **options | make(second))


@slow
def test_names_and_the_order_of_statements_are_free_to_change(tmp_path, monkeypatch):
    def first(w, x):
        penalty = 0.3 * w**2
        return loss(w, x) + penalty

    def second(weight, row):
        fit = loss(weight, row)
        return fit + 0.3 * weight**2

    expected = run(tmp_path, problem=of_rows(ROWS, first))
    monkeypatch.setattr(tiles, "begin", None)
    np.testing.assert_array_equal(run(tmp_path, problem=of_rows(ROWS, second)), expected)


@slow
def test_a_link_that_has_not_yet_shown_in_a_probe_is_refused(tmp_path):
    run(tmp_path)
    with pytest.raises(op.InputError, match="another constant in the method"):
        run(tmp_path, clipped(3.5))


@slow
@pytest.mark.parametrize(
    "later",
    [drop(600), lambda count: jnp.asarray(np.repeat([0.1, 0.01], 400))[count], jax.jit(drop(500))],
    ids=["moved", "a table", "compiled"],
)
def test_a_schedule_may_change_at_steps_not_yet_taken(tmp_path, monkeypatch, later):
    run(tmp_path, optax.sgd(drop(500)))
    expected = run(None, optax.sgd(later), steps=800)
    monkeypatch.setattr(tiles, "begin", None)
    np.testing.assert_allclose(run(tmp_path, optax.sgd(later), steps=800), expected, rtol=1e-5)


@slow
def test_an_upgrade_may_change_how_a_step_is_computed(tmp_path, monkeypatch):
    def scaled_by(function):
        def update(grads, count, params=None):
            return -function(grads, count + 1.0), count + 1

        return optax.GradientTransformation(lambda _: jnp.int32(0), update)

    expected = run(tmp_path, scaled_by(lambda g, t: g / t / 2))
    monkeypatch.setattr(fingerprints, "libraries", lambda: "later ones")
    rewritten = scaled_by(lambda g, t: jnp.minimum(g, 3e38) * (1 / t) * 0.5)
    np.testing.assert_array_equal(run(tmp_path, rewritten), expected)


@slow
@pytest.mark.parametrize(("fixture", "offset"), [("study-rows-v1", 0.0), ("study-rows-v3", 100.0)])
def test_stored_studies_resume(tmp_path, monkeypatch, fixture, offset):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "old")
    expected = stored_study.run(80, offset=offset)
    monkeypatch.setattr(tiles, "begin", None)
    for name, found in stored_study.run(80, folder, offset=offset).estimates.items():
        np.testing.assert_allclose(found, expected.estimates[name], rtol=1e-2, atol=1e-4)


@slow
@pytest.mark.parametrize("edit", [{"drop": 50}, {"clip": 70.0}, {"edited": 1.0}], ids=str)
def test_a_stored_study_refuses_an_edit(tmp_path, edit):
    folder = shutil.copytree(FIXTURES / "study-rows-v3", tmp_path / "old")
    with pytest.raises(op.InputError, match="of a study with another"):
        stored_study.run(80, folder, **edit)


@slow
def test_two_studies_on_one_folder_take_turns(tmp_path, monkeypatch):
    options = {"runs": 256, "steps": 4000}
    expected, begun, begin = run(None, **options), [], tiles.begin
    monkeypatch.setattr(tiles, "begin", lambda *xs: begun.append(1) or begin(*xs))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: run(tmp_path, checkpoint_seconds=0, **options), range(2)):
            np.testing.assert_array_equal(found, expected)
    assert len(begun) == 2  # each of the two tiles, by only one of the studies


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(2, 300), st.integers(1, 5), st.integers(0, 2**32))
def test_an_array_is_known_through_rounding_and_not_through_an_edit(rows, columns, seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-3, 4, columns)
    array = np.float32(rng.normal(size=(rows + columns, columns)) * units)
    changed, column = array.copy(), rng.integers(columns)
    changed[rng.integers(rows), column] += 0.01 * units[column]
    saved, rounded, other = (
        fingerprints.Constants.of([x]) for x in (array, np.nextafter(array, np.inf), changed)
    )
    assert not rounded.differs(saved, same_libraries=True)
    assert other.differs(saved, same_libraries=False)
