"""The fits behind `tests/fixtures/linear-v5`, which have the default penalty.

They are models of version 5 and a checkpoint of version 4. `write` made that folder, and
`expected.npz` has what going on from each file gave.
"""

import contextlib
import shutil

import numpy as np
import scipy.sparse

import onepass_jax as op
from tests.linear import stored_cases

FOLDER = stored_cases.FOLDER.with_name("linear-v5")
LOSSES = {"narrow": "log", "gram-rotated": "squared", "checkpoint": "poisson"}


def chunks(name):
    """Two of them. RandomState's numbers never change."""
    random, size = np.random.RandomState(0), 2400
    x, other = random.normal(size=(2, size)).round(1)
    X = np.c_[x, 1e3 * other * (np.arange(size) > 1100)]
    if "gram" in name:
        levels = scipy.sparse.eye_array(1100, format="csr")[random.randint(1100, size=size)]
        X = scipy.sparse.hstack([np.c_[x, x + 1e-6 * other], levels], format="csr")
    y = random.poisson(np.exp(x / 2))
    y = y > 0 if LOSSES[name] == "log" else y
    return [(X[part], y[part]) for part in (slice(1200), slice(1200, None))]


def interrupted(name):
    yield chunks(name)[0]
    raise KeyboardInterrupt


def going_on(name, path):
    """From the file at `path`, which may be changed."""
    if name == "checkpoint":
        model = op.fit(iter(chunks(name)), loss=LOSSES[name], shuffle=False, checkpoint=path)
    else:
        model = op.LinearModel.load(path).partial_fit(*chunks(name)[1])
    X, y = chunks(name)[0]
    scores = model.evaluate(X, y)
    return np.r_[model.decision_function(X[:20]), np.log(scores.cost - scores.loss)]


def write(folder):
    folder.mkdir()  # which refuses to write the fixtures again
    for name in "narrow", "gram-rotated":
        op.fit(*chunks(name)[0], loss=LOSSES[name]).save(folder / f"{name}.npz")
    saving = {"checkpoint": folder / "checkpoint.npz", "checkpoint_seconds": 0, "shuffle": False}
    with contextlib.suppress(KeyboardInterrupt):
        op.fit(interrupted("checkpoint"), loss=LOSSES["checkpoint"], **saving)
    copy = folder / "copy"
    expected = {name: going_on(name, shutil.copy(folder / f"{name}.npz", copy)) for name in LOSSES}
    copy.unlink()
    np.savez_compressed(folder / "expected.npz", **expected)
