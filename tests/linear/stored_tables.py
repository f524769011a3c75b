"""The fits behind `tests/fixtures/linear-tables`, which each version's own code wrote.

`spellings-v3` is `spellings` by 6506bc7. `spellings-v4` and `buffered-v3` are by the commit that
added them.
"""

from pathlib import Path

import numpy as np

import onepass_jax as op

FOLDER = Path(__file__).parents[1] / "fixtures/linear-tables"
# The rent is 10 in Paris and 0 in Lyon, plus the area.
ROWS = "".join(
    f"{area},{city},{code},{area + effect}\n"
    for area in (1, 2)
    for code in ("01001", "02134")
    for city, effect in (("Lyon", 0), ("Lyon", 0), ("Paris", 10), ("Paris", 10), ("PARIS", 4))
)


def spellings(scratch):
    (path := Path(scratch, "rents.csv")).write_text("area,city,zip,rent\n" + ROWS)
    return op.fit(op.data.Stream(path, missing="impute"), loss="squared", l2=0)


def buffered(checkpoint=None, epochs=1):
    row = np.arange(2400)
    X, y = np.c_[row % 7, row % 5 / 4], row % 3 > 0
    chunks = [(X[:1200], y[:1200]), (X[1200:], y[1200:])]
    return op.fit(chunks, method="asgd", l2=1e-3, memory=0.05, epochs=epochs, checkpoint=checkpoint)
