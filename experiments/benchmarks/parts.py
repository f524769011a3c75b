"""A Poisson fit with an offset and robust intervals, from Parquet parts to a table, beside glum.

Usage: python -m experiments.benchmarks.parts [ROWS]
It writes 160 MB to the temporary folder. glum reads text columns as categories, and needs several
GiB.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from experiments.benchmarks.harness import Figure, measure_process, report

PARTS = 20
LEVELS = {"region": 20, "vehicle": 10, "cover": 4}
# Text is read as categories, which is the quickest and smallest form for glum.
GLUM = """
import json, sys, glum, pandas
X = pandas.read_parquet(sys.argv[1], read_dictionary=sys.argv[2:])
y, offset = X.pop("claims"), X.pop("log_exposure")
for name in sys.argv[2:]:
    X[name] = X[name].cat.reorder_categories(sorted(X[name].cat.categories))
model = glum.GeneralizedLinearRegressor(
    family="poisson", alpha=0, drop_first=True, categorical_format="{name}={category}"
)
table = model.fit(X, y, offset=offset, store_covariance_matrix=True).coef_table()
print(json.dumps({name: [row.coef, row.se] for name, row in table.iterrows()}))
"""


def write_claims(folder: Path, rows: int) -> None:
    """Motor policies: six numbers in their own units, three text columns, overdispersed counts."""
    rng, size = np.random.default_rng(0), rows // PARTS
    effects = {name: rng.normal(0, 0.2, count) for name, count in LEVELS.items()}
    for part in range(PARTS):
        age = rng.integers(18, 90, size)
        columns = {
            "age": age,
            "licence_years": (rng.random(size) * (age - 17)).astype(int),
            "car_age": rng.poisson(7, size),
            "power": rng.gamma(9, 10, size).round(),
            "log_density": rng.normal(6, 1.8, size).round(3),
            "bonus": rng.integers(50, 150, size),
        }
        slopes = [-0.005, -0.01, -0.02, 0.002, 0.05, 0.01]
        score = np.column_stack(list(columns.values())) @ slopes - 2.5
        for name, count in LEVELS.items():
            level = (count * rng.random(size) ** 2).astype(int)
            columns[name] = pa.array([f"{name[0]}{at:02}" for at in range(count)]).take(level)
            score += effects[name][level]
        columns["log_exposure"] = np.log(rng.uniform(0.05, 1, size))
        mean = np.exp(score + columns["log_exposure"]) * rng.gamma(2, 0.5, size)
        table = pa.table(columns | {"claims": rng.poisson(mean)})
        pq.write_table(table, folder / f"part-{part}.parquet")


def figures(rows: int) -> Iterator[Figure]:
    flags = "--target claims --loss poisson --offset log_exposure --l2 0 --intervals --json"
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            [sys.executable, "-m", "onepass_jax", "fit", folder, *flags.split()],
            [sys.executable, "-c", GLUM, folder, *LEVELS],
        ]
        write_claims(Path(folder), 200_000)
        for command in commands:  # fills the caches of compiled code
            measure_process(command)
        write_claims(Path(folder), rows)
        ours, theirs = map(measure_process, commands)
    for name, usage, limit in (("`onepass fit`", ours, 500), ("glum", theirs, None)):
        yield Figure("from files to table", usage.seconds, "s", case=name)
        yield Figure("CPU time", usage.cpu_seconds, "s", case=name)
        yield Figure("peak memory", usage.peak_mib, "MiB", at_most=limit, case=name)
    yield Figure("speed over glum", theirs.seconds / ours.seconds, at_least=2)

    table, exact = json.loads(ours.stdout)["intervals"], json.loads(theirs.stdout)
    assert len(table) == len(exact)
    found = np.array([[row["coef"], row["stderr"]] for row in table])
    estimates, errors = np.array([exact[row["name"]] for row in table]).T
    distance, width = abs(found[:, 0] - estimates) / errors, abs(found[:, 1] / errors - 1)
    yield Figure("largest distance from its estimates", distance.max(), "s.e.", at_most=0.25)
    yield Figure("largest difference from its widths", 100 * width.max(), "%", at_most=2)


if __name__ == "__main__":
    report(figures(int(float(sys.argv[1])) if sys.argv[1:] else 10**7))
