"""Forecasts against those that release 0.2.0 gave."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.forecasts import recorded_cases

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "forecasts.json").read_text())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No forecast can be trusted")
@pytest.mark.parametrize("case", recorded_cases.CASES, ids=str)
def test_it_is_within_a_thousandth_if_exact_and_else_within_its_uncertainty(case):
    found, old = recorded_cases.forecast(*case), RECORDED[", ".join(map(str, case))]
    assert found.exact == old["exact"]
    # The leaps of an approximate forecast are coarse, and add up to one per cent of their own.
    allowed = (1e-3 if found.exact else 1e-2) + np.array(old["uncertainty"])
    is_given = np.array(old["uncertainty"]) <= 0.12  # the others are now NaN
    for name in ("squared_error", "excess_risk"):
        assert np.all((np.abs(getattr(found, name) / old[name] - 1) <= allowed)[is_given])
    if found.exact or old["rate"] is not None:
        assert found.rate == old["rate"]
        assert found.limit == (old["limit"] and pytest.approx(old["limit"], rel=4e-3 + allowed[-1]))
