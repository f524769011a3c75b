"""Every optimiser of optax: its forecast against 4,096 runs, at two rates on three problems.

`python -m experiments.census` takes about an hour, and prints the table of docs/forecasts.md. Name
some optimisers or problems after it to run only those.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from optax import contrib

import onepass_jax as op

RATES, RUNS, STEPS = (0.01, 0.001), 4096, (10, 30, 100, 300, 1000, 3000)
ALLOWED, STDERRS = 0.15, 3
SPECTRUM = [1, 0.5, 0.1]
PROBLEMS = {  # each with its batch size
    "vector": lambda: (op.problems.gaussian_regression(SPECTRUM, eigenvectors="random"), 1),
    "matrix": lambda: (op.problems.gaussian_regression(SPECTRUM, outputs=2), 1),
    "randhie": lambda: (op.problems.randhie(), 8),
}
# These need more than a rate.
BY_HAND: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "dpsgd": lambda rate: contrib.dpsgd(rate, l2_norm_clip=1.0, noise_multiplier=1.0, key=0),
    "noisy_sgd": lambda rate: optax.noisy_sgd(rate, key=0),
    "sam": lambda rate: contrib.sam(
        optax.sgd(rate), optax.chain(contrib.normalize(), optax.sgd(0.05))
    ),
    "schedule_free": lambda rate: contrib.schedule_free(optax.sgd(rate), rate),
}


class Outcome(NamedTuple):
    given: int  # how many of the steps have a forecast
    worst: float  # the largest relative gap of an MSE or an excess risk, beyond the runs' own error
    refusal: str = ""

    def __str__(self) -> str:
        return "-" if self.refusal else f"{self.worst:.0%}"


def optimisers() -> dict[str, Callable[[float], optax.GradientTransformation]]:
    """Whatever takes a learning rate and is not just a link of a chain."""
    found = {}
    for name, factory in (vars(optax) | vars(contrib)).items():
        if callable(factory) and not name.startswith(("_", "scale_by")) and name.islower():
            takes = inspect.signature(factory).parameters
            for key in takes.keys() & {"learning_rate", "max_learning_rate"}:
                found[name] = lambda rate, factory=factory, key=key: factory(**{key: rate})
    return dict(sorted((found | BY_HAND).items()))


def measured(problem: op.Problem, tx: optax.GradientTransformation, batch_size: int) -> np.ndarray:
    """The means of the two errors, and then their standard errors."""
    options = {"runs": RUNS, "record": STEPS, "batch_size": batch_size, "forecast": False}
    runs = op.study(problem, {"it": tx}, key=jax.random.key(0), progress=False, **options)["it"]
    means = [runs.squared_error, runs.excess_risk]
    return np.array([means, [runs.squared_error_stderr, runs.excess_risk_stderr]])


def compare(problem: op.Problem, tx: optax.GradientTransformation, batch_size: int) -> Outcome:
    with warnings.catch_warnings(action="ignore"):
        try:
            found = op.forecast(problem, tx, steps=STEPS, batch_size=batch_size)
        except op.InputError as error:
            return Outcome(0, 0.0, str(error))
        mean, stderr = measured(problem, tx, batch_size)
    errors, given = np.array([found.squared_error, found.excess_risk]), ~np.isnan(found.excess_risk)
    gaps = np.nan_to_num((np.abs(errors - mean) - STDERRS * stderr) / mean, nan=np.inf)
    return Outcome(int(given.sum()), float(gaps[:, given].max(initial=0)))


def census(names: list[str]) -> Iterator[tuple[str, str, float, Outcome]]:
    every = optimisers()
    for where in [name for name in names if name in PROBLEMS] or PROBLEMS:
        problem, batch_size = PROBLEMS[where]()
        for name in [name for name in names if name in every] or every:
            for rate in RATES:
                yield name, where, rate, compare(problem, every[name](rate), batch_size)
            jax.clear_caches()


def main(names: list[str]) -> bool:
    rows: dict[str, list[Outcome]] = {}
    for name, where, rate, outcome in census(names):
        print(
            name, where, rate, f"{outcome.given} steps", outcome, outcome.refusal, file=sys.stderr
        )
        rows.setdefault(name, []).append(outcome)
    for name, outcomes in rows.items():
        print(f"| `{name}` | {' | '.join(map(str, outcomes))} |")
    given = sum(not outcomes[0].refusal for outcomes in rows.values())
    worst = max(outcome.worst for outcomes in rows.values() for outcome in outcomes)
    print(
        f"{given} of {len(rows)} have a forecast in the first column. The worst is {worst:.0%} off."
    )
    return worst <= ALLOWED


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
