"""The experiment on networks, at its quick size."""

import pytest

from experiments import network_forecasts


@pytest.mark.slow
@pytest.mark.usefixtures("data_dir")
def test_forecasts_are_given_and_follow_the_runs():
    claims = network_forecasts.run(quick=True).claims
    assert [claim for claim in claims.values() if not claim.held] == []
