"""A small seeded part of the coverage simulations. `python -m simulations.coverage` runs them in full."""

import pytest
from scipy import stats

from simulations.coverage import measure
from simulations.scenarios import SCENARIOS

REPETITIONS = 150


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.title)
def test_auto_covers(scenario):
    found = measure(scenario, "auto", REPETITIONS)
    given = round(REPETITIONS * (1 - found.withheld))
    assert given > REPETITIONS / 5
    assert found.covered >= stats.binom.ppf(0.01, given, scenario.floor) / given
