"""Every optimiser of optax: its forecast against 4,096 runs, at two rates on three problems.

`python -m experiments.census` takes over an hour, and ends with the table of docs/forecasts.md.
Name some optimisers or problems after it to run only those. With `--out DIR`, each case is kept
there once it is done, and the same command resumes.
"""

import argparse
import inspect
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from optax import contrib

import onepass_jax as op
from onepass_jax.methods.sweeps import Sweep

Factory = Callable[[float], optax.GradientTransformation]

RATES, RUNS, STEPS = (0.01, 0.001), 4096, (10, 30, 100, 300, 1000, 3000)
ALLOWED, STDERRS = 0.15, 3
SPECTRUM = [1, 0.5, 0.1]
PROBLEMS = {
    "vector": lambda: op.problems.gaussian_regression(SPECTRUM, eigenvectors="random"),
    "matrix": lambda: op.problems.gaussian_regression(SPECTRUM, outputs=2),
    "randhie": op.problems.randhie,
}
BATCH_SIZES = {"vector": 1, "matrix": 1, "randhie": 8}
KINDS = "Recursion throughout", "Starts from runs", "Runs throughout", "Refused"
# These need more than a rate.
BY_HAND: dict[str, Factory] = {
    "dpsgd": lambda rate: contrib.dpsgd(rate, l2_norm_clip=1.0, noise_multiplier=1.0, key=0),
    "noisy_sgd": lambda rate: optax.noisy_sgd(rate, key=0),
    "sam": lambda rate: contrib.sam(
        optax.sgd(rate), optax.chain(contrib.normalize(), optax.sgd(0.05))
    ),
    "schedule_free": lambda rate: contrib.schedule_free(optax.sgd(rate), rate),
}


class Case(NamedTuple):
    """One optimiser at one rate. Each table has the MSE and the excess risk, at the `STEPS`."""

    forecast: list[list[float]]  # NaN where none is given
    mean: list[list[float]]
    stderr: list[list[float]]
    reason: str  # for any NaN
    paths_until: int
    seconds: float  # of the processor, for the forecast

    @property
    def given(self) -> np.ndarray:
        return ~np.isnan(self.forecast[0])

    def kind(self, batch_size: int) -> str:
        if not self.given.any():
            return KINDS[3]
        return KINDS[(self.paths_until > 0) + (self.paths_until >= batch_size * STEPS[-1])]

    def gap(self, stderrs: float = STDERRS) -> float:
        """The largest relative gap of a number that is given, beyond so many standard errors."""
        forecast, mean, stderr = map(np.array, self[:3])
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num((np.abs(forecast - mean) - stderrs * stderr) / mean, nan=np.inf)
        return float(gaps[:, self.given].max(initial=0))

    def __str__(self) -> str:
        return f"{self.gap():.0%}" if self.given.any() else "-"


def optimisers() -> dict[str, Factory]:
    """Whatever takes a learning rate and is not just a link of a chain."""
    found = {}
    for name, factory in (vars(optax) | vars(contrib)).items():
        if callable(factory) and not name.startswith(("_", "scale_by")) and name.islower():
            takes = inspect.signature(factory).parameters
            for key in takes.keys() & {"learning_rate", "max_learning_rate"}:
                found[name] = lambda rate, factory=factory, key=key: factory(**{key: rate})
    return dict(sorted((found | BY_HAND).items()))


def swept(factory: Factory, rates: Sequence[float]) -> Sweep:
    """The rates of a sweep share all that is compiled."""
    return op.sweep(lambda rate: factory(rate), rate=list(rates))


def measured(problem: op.Problem, factory: Factory, batch_size: int) -> np.ndarray:
    """For each rate, the means of the two errors and then their standard errors."""
    options = {"runs": RUNS, "record": STEPS, "batch_size": batch_size, "forecast": False}
    options |= {"key": jax.random.key(0), "control": False, "progress": False}
    found = op.study(problem, {"it": swept(factory, RATES)}, **options).methods.values()
    return np.array(
        [
            [[x.squared_error, x.excess_risk], [x.squared_error_stderr, x.excess_risk_stderr]]
            for x in found
        ]
    )


def predicted(problem: op.Problem, method: Sweep, batch_size: int) -> Case:
    """With no runs yet."""
    unknown, began = np.full((2, len(STEPS)), np.nan).tolist(), time.process_time()
    try:
        (found,) = op.forecast(problem, method, steps=STEPS, batch_size=batch_size).values()
        errors = [found.squared_error.tolist(), found.excess_risk.tolist()]
        reason, paths_until = found.reason or "", int(found.paths_until)
    except op.InputError as error:
        errors, reason, paths_until = unknown, str(error), 0
    return Case(errors, unknown, unknown, reason, paths_until, time.process_time() - began)


def at_each_rate(problem: op.Problem, factory: Factory, batch_size: int) -> list[Case]:
    with warnings.catch_warnings(action="ignore"):
        cases = [predicted(problem, swept(factory, [rate]), batch_size) for rate in RATES]
        if not any(case.given.any() for case in cases):
            return cases
        runs = measured(problem, factory, batch_size).tolist()
    return [x._replace(mean=y[0], stderr=y[1]) for x, y in zip(cases, runs, strict=True)]


def census(names: list[str], out: Path | None) -> Iterator[tuple[str, str, list[Case]]]:
    every = optimisers()
    for where in [name for name in names if name in PROBLEMS] or PROBLEMS:
        problem, batch_size = PROBLEMS[where](), BATCH_SIZES[where]
        for name in [name for name in names if name in every] or every:
            kept = out and out / f"{where}-{name}.json"
            if kept and kept.exists():
                cases = [Case(*each) for each in json.loads(kept.read_text())]
            else:
                cases = at_each_rate(problem, every[name], batch_size)
                if kept:
                    kept.write_text(json.dumps(cases))
            yield name, where, cases


def summary(where: str, optimisers: Sequence[list[Case]]) -> str:
    """A row of the table: how many forecasts of each kind there are at each rate, and the gap."""
    kinds = np.array([[case.kind(BATCH_SIZES[where]) for case in each] for each in optimisers])
    counts = [" / ".join(map(str, np.sum(kinds == kind, axis=0))) for kind in KINDS]
    gap = max(case.gap(0) for each in optimisers for case in each)
    return f"| {where} | {' | '.join(counts)} | {gap:.0%} |"


def main(arguments: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="optimisers or problems")
    parser.add_argument("--out", type=Path, help="a folder in which to keep each case")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - {*PROBLEMS, *optimisers()}:
        parser.error(f"No optimiser or problem is called {', '.join(sorted(unknown))}.")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    rows: dict[str, list[Case]] = {}
    by_problem: dict[str, list[list[Case]]] = {}
    for name, where, cases in census(options.names, options.out):
        for rate, case in zip(RATES, cases, strict=True):
            done = f"{case.given.sum()} steps in {case.seconds:.0f} s"
            print(name, where, rate, done, case, case.reason, file=sys.stderr)
        rows.setdefault(name, []).extend(cases)
        by_problem.setdefault(where, []).append(cases)
    for name, cases in rows.items():
        print(f"| `{name}` | {' | '.join(map(str, cases))} |")
    given = sum(cases[0].given.any() for cases in rows.values())
    worst = max(case.gap() for cases in rows.values() for case in cases)
    print(
        f"{given} of {len(rows)} have a forecast in the first column. The worst is {worst:.0%} off."
    )
    print(f"| Problem | {' | '.join(KINDS)} | Gap |")
    print("\n".join(summary(*each) for each in by_problem.items()))
    return worst <= ALLOWED


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
