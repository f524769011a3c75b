"""The talks' classification tasks, their stand-ins, and the figures that Bottou published.

The stand-ins are read from the folder `ONEPASS_DATA`, and their results cannot be compared with
Bottou's:

- `rcv1_sample`, for RCV1, has 22,613 Reuters stories, or 3% of it. The topic CCAT is positive.
- `news20`, for Webspam, has 12,748 posts, four fifths of LIBSVM's file. Groups 1 to 10 are
  positive.
- `mnist`, for Alpha, has 60,000 digits. Those from 5 to 9 are positive.

`rcv1`, `alpha` and `webspam` load the originals into memory, and print Bottou's figures first. That
path has been run only on a small imitation of RCV1's files.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

import onepass_jax as op
from experiments import one_pass_sets


class Task(NamedTuple):
    X: Any
    y: np.ndarray
    test: tuple[Any, np.ndarray]
    title: str


# λ for the log loss and for the hinge. The first three are the talks' own sets.
PENALTIES = {
    "rcv1": {"log": 1e-5, "hinge": 1e-4},
    "alpha": {"log": 1e-6, "hinge": 1e-6},
    "webspam": {"log": 1e-7, "hinge": 1e-7},
    "rcv1_sample": {"log": 1e-5, "hinge": 1e-4},
    "news20": {"log": 1e-5, "hinge": 1e-4},
    "mnist": {"log": 1e-6, "hinge": 1e-5},
}
STANDS_FOR = {"rcv1_sample": "RCV1", "news20": "Webspam", "mnist": "Alpha"}
# Training cost and test error, from the second talk and from the notes of his sgd-2.0 programs.
PUBLISHED = {
    "rcv1": [
        "hinge, λ = 1e-4: SVMLight 0.2275, 6.02%, 23,642 s; SVMPerf 0.2278, 6.03%, 66 s; "
        "SGD 0.2275, 6.02%, 1.4 s; averaged SGD 0.227558, 6.03% after 3 epochs",
        "log, λ = 1e-5: TRON (0.01) 0.18907, 5.68%, 30 s; TRON (0.001) 0.18890, 5.70%, 44 s; "
        "SGD 0.18893, 5.66%, 2.3 s",
    ],
    "alpha": [
        "log, λ = 1e-6: SGD 0.480462, 22.79% after 20 epochs; averaged SGD 0.471346 (with the "
        "iterate's penalty), 21.86% after 5"
    ],
    "webspam": [
        "log, λ = 1e-7: SGD 0.023038, 0.509% after 10 epochs; averaged SGD 0.022331 (with the "
        "iterate's penalty), 0.551% after 10"
    ],
}


def _for_liblinear(X: Any) -> Any:
    """It takes only 32-bit indices."""
    if hasattr(X, "indices") and X.nnz < 2**31:
        X.indices, X.indptr = (
            array.astype(np.int32, copy=False) for array in (X.indices, X.indptr)
        )
    return X


def load(name: str) -> Task:
    """A set in memory, with rows of unit norm. Prints what its results may be compared with."""
    if name not in PENALTIES:
        raise SystemExit(f"Unknown data set {name!r}. Choose one of: {', '.join(PENALTIES)}.")
    if name in STANDS_FOR:
        folder = Path(os.environ.get("ONEPASS_DATA", "."))
        if not (folder / name).is_dir():
            raise SystemExit(f"Set ONEPASS_DATA to the folder that holds the folder {name}.")
        print(f"{name} stands in for {STANDS_FOR[name]}: do not compare its figures with Bottou's.")
        X, y, *test = one_pass_sets.load(folder, name)[:4]
        return Task(_for_liblinear(X), y, tuple(test), f"{name}, a stand-in for {STANDS_FOR[name]}")
    print(f"Bottou's figures on his own preparation of {name}:", *PUBLISHED[name], sep="\n    ")
    train, test = (op.data.load(name, split=split) for split in ("train", "test"))
    X, X_test = (_for_liblinear(normalize(part.X, copy=False)) for part in (train, test))
    return Task(X, train.y, (X_test, test.y), name)
