"""The published laws, at the quick size. Its budgets are too small for the schedule's shape."""

import pytest

from experiments import scaling_laws

pytestmark = pytest.mark.slow


def test_the_exponents_are_the_published_ones_and_runs_bear_the_forecasts_out():
    claims = scaling_laws.run(quick=True).claims
    expected = ["best schedule, easy: exponent", "SGD at B = N^0.4: exponent", "DANA", "study"]
    assert [claims[name] for name in expected if not claims[name].held] == []
