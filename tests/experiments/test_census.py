"""A few cases of the census."""

import json

import pytest

from experiments import census


def test_it_finds_every_optimiser():
    assert len(census.optimisers()) >= 51


@pytest.mark.slow
def test_it_holds_a_forecast_against_runs_and_judges_kept_cases_again(tmp_path):
    arguments = ["matrix", "nadamw", "--out", str(tmp_path)]
    assert census.main(arguments)
    kept = tmp_path / "matrix-nadamw.json"
    cases = [census.Case(*each) for each in json.loads(kept.read_text())]
    assert [case.given.all() for case in cases] == [True, True]

    cases[1].forecast[1][-1] *= 1.3
    kept.write_text(json.dumps(cases))
    assert not census.main(arguments)
