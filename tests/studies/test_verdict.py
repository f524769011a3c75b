"""The rule's error rates, on Gaussian errors drawn by NumPy."""

import numpy as np
import pytest

from onepass_jax.methods.run_counts import gaussian_spread, runs_needed
from onepass_jax.studies.verdict import Evidence, judge
from tests.designs import SPECTRUM

GOOD = Evidence(runs=8000, diverged=0, mean=1.0, early_mean=1.0, sd=2**0.5, tau=2**0.5)


def outcomes(ratio, variances, trials=200):
    rng, tau = np.random.default_rng(0), gaussian_spread(np.diag(variances))
    runs, found = runs_needed(tau), []
    for _ in range(trials):
        z, early = (
            ratio * rng.normal(size=(2, runs, len(variances))) ** 2 @ variances / sum(variances)
        )
        found.append(judge(Evidence(runs, 0, z.mean(), early.mean(), z.std(), tau)).outcome)
    return found


@pytest.mark.parametrize("variances", [1 / SPECTRUM, np.ones(1)], ids=["d=10", "d=1"])
def test_a_right_constant_passes_and_one_20_per_cent_off_never_does(variances):
    assert outcomes(1.0, variances).count("pass") >= 196
    for ratio in (0.8, 1 / 1.2, 1.2, 1.25):
        found = outcomes(ratio, variances)
        assert "pass" not in found
        assert found.count("fail") > 100


def test_runs_needed():
    assert runs_needed(gaussian_spread(np.eye(1))) == 8000
    assert runs_needed(gaussian_spread(np.diag(1 / SPECTRUM))) == pytest.approx(1200, abs=20)


@pytest.mark.parametrize(
    ("changes", "outcome", "reason"),
    [
        ({}, "pass", ""),
        ({"diverged": 1}, "fail", "1 of 8,000 runs diverged"),
        ({"mean": 1.3, "early_mean": 1.3}, "fail", "not closing in"),
        ({"mean": 1.3, "early_mean": 1.3, "transient": True}, "not-yet", "transient"),
        ({"mean": 1.3, "early_mean": 2.0}, "not-yet", "transient"),
        ({"early_mean": 1.2}, "not-yet", "transient"),
        ({"sd": 2.5}, "not-yet", "heavy tails"),
        ({"runs": 500}, "not-yet", "at least 8,000"),
        ({"runs": 1, "sd": np.inf}, "not-yet", "too few runs"),
        ({"limit_stderr": 0.04}, "not-yet", "more samples"),
        ({"optimum_slack": 0.07}, "not-yet", "more samples"),
        ({"exact_mean": 1.15}, "fail", "exact curve"),
        ({"exact_mean": 1.15, "sd": 2.5}, "not-yet", "heavy tails"),
    ],
)
def test_each_line_of_the_rule(changes, outcome, reason):
    verdict = judge(GOOD._replace(**changes))
    assert verdict.outcome == outcome
    assert reason in verdict.reason
