"""What users stored with a release opens, and goes on learning to nearly the same weights."""

import shutil

import numpy as np
import pytest

import onepass_jax as op
from onepass_jax.core.files import load_archive, save_archive
from onepass_jax.linear.training.trainer import Trainer
from tests.linear import stored_later, stored_priors
from tests.linear.stored_cases import CHECKPOINTS, FOLDER, MODELS, going_on, rows_of


@pytest.mark.parametrize("name", MODELS | CHECKPOINTS)
def test_going_on_from_a_file_of_version_1_ends_near_the_weights_of_the_release(name, tmp_path):
    """SGD and the Kalman rule are unchanged, and must match to rounding.

    Block Newton has changed since that release, and must come within 0.001, where a standard
    error is 0.03 or more.
    """
    found = going_on(name, shutil.copy(FOLDER / f"{name}.npz", tmp_path))
    slack = 1e-8 if "wide" in name or "asgd" in name else 1e-3
    with np.load(FOLDER / "expected.npz") as expected:  # processors round differently
        np.testing.assert_allclose(found, expected[name], rtol=1e-6, atol=slack)


@pytest.mark.parametrize("name", stored_later.MODELS | stored_later.CHECKPOINTS)
def test_a_model_of_version_3_and_a_checkpoint_of_version_2_open_whole(name, tmp_path):
    path = shutil.copy(stored_later.FOLDER / f"{name}.npz", tmp_path)
    with np.load(stored_later.FOLDER / "expected.npz") as expected:
        if name in stored_later.MODELS:
            model = op.LinearModel.load(path)
            np.testing.assert_allclose(stored_later.numbers(model), expected[f"{name}, as saved"])
            again = Trainer.restore(model._settings, model.classes, model._state).state()
            np.testing.assert_equal({key: again[key] for key in model._state}, model._state)
        # A standard error here is 0.01 or more.
        np.testing.assert_allclose(stored_later.going_on(name, path), expected[name], atol=1e-3)


@pytest.mark.parametrize("name", stored_priors.LOSSES)
def test_a_file_with_the_default_penalty_goes_on_with_it(name, tmp_path):
    path = shutil.copy(stored_priors.FOLDER / f"{name}.npz", tmp_path)
    with np.load(stored_priors.FOLDER / "expected.npz") as expected:
        np.testing.assert_allclose(stored_priors.going_on(name, path), expected[name], atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_typed_state_is_stored_as_the_arrays_that_it_was_read_from(name):
    model = op.LinearModel.load(FOLDER / f"{name}.npz")
    again = Trainer.restore(model._settings, model.classes, model._state).state()
    np.testing.assert_equal({key: again[key] for key in model._state}, model._state)


@pytest.mark.parametrize(
    ("name", "key", "array"),
    [
        ("narrow", "learner.narrow.hessian", None),
        ("narrow", "learner.narrow.theta", np.zeros((9, 1))),
        ("wide", "learner.wide.rows", np.zeros(2)),
        ("asgd-classes", "learner.tally", np.zeros(4)),
    ],
)
def test_a_damaged_state_is_named(name, key, array, tmp_path):
    _, metadata, arrays = load_archive(
        FOLDER / f"{name}.npz", kind="linear model", newest_version=1
    )
    del arrays[f"state.{key}"]
    arrays |= {} if array is None else {f"state.{key}": array}
    save_archive(tmp_path / "m", kind="linear model", version=1, metadata=metadata, arrays=arrays)
    with pytest.raises(op.InputError, match=f"damaged.*{key.rpartition('.')[2]}"):
        op.LinearModel.load(tmp_path / "m").partial_fit(*rows_of(MODELS[name], 10))
